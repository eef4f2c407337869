"""Keeps the averages of Lightning's callbacks in fp32. In half precision they would stall."""

import itertools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from precision_kit._tensors import copy_, widen
from precision_kit._torch_private import convert_tensors


def _tensors(model: nn.Module) -> list[Tensor]:
    return list(itertools.chain(model.parameters(), model.buffers()))


class WideAverages(Callback):
    """Goes first among the callbacks for the length of a fit.

    Args:
        master_of: Gives a weight's fp32 master, or else the weight.
    """

    def __init__(self, trainer: Trainer, master_of: Callable[[Tensor], Tensor]) -> None:
        kinds = (WeightAveraging, StochasticWeightAveraging)
        callbacks: list[Any] = [each for each in trainer.callbacks if isinstance(each, kinds)]  # type: ignore[attr-defined]
        self.averages = {each: each._average_model for each in callbacks if each._average_model is not None}
        self._master_of = master_of
        self._swapped: list[Tensor] = []
        self._kept: list[Tensor] = []
        for average in self.averages.values():
            convert_tensors(average, widen)

    def _feed_masters(self, average: AveragedModel) -> None:
        def update_parameters(model: nn.Module) -> None:
            wide: Any = SimpleNamespace(
                parameters=lambda: (widen(self._master_of(weight)) for weight in model.parameters()),
                buffers=lambda: map(widen, model.buffers()),
            )
            type(average).update_parameters(average, wide)

        vars(average)["update_parameters"] = update_parameters

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for average in self.averages.values():
            if isinstance(average, AveragedModel):
                self._feed_masters(average)

    def release(self) -> None:
        for average in self.averages.values():
            vars(average).pop("update_parameters", None)

    def reload(self, checkpoint: Mapping[str, Any]) -> None:
        """Lightning has loaded the averages while they were still in half precision."""
        for callback, average in self.averages.items():
            if isinstance(callback, WeightAveraging) and "averaging_state" in checkpoint:
                average.module.load_state_dict(checkpoint["state_dict"])
            elif (
                state := checkpoint.get("callbacks", {})
                .get(callback.state_key, {})
                .get("average_model_state")
            ):
                average.load_state_dict(state)

    # For validation the average is swapped into the half model and back, which rounds it.

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        averages = (each for each in self.averages.values() if isinstance(each, AveragedModel))
        self._swapped = [t for each in averages for t in _tensors(each) if t.dtype == torch.float32]
        self._kept = [tensor.detach().clone() for tensor in self._swapped]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        copy_(self._swapped, self._kept)
        self._swapped, self._kept = [], []
