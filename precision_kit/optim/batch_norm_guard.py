"""Keeps one overflowing batch from ruining BatchNorm's running statistics for good."""

import torch
from torch import Tensor, nn

from precision_kit._tensors import copy_, indices_by_device_and_dtype, outside_autocast


class BatchNormGuard:
    """Remembers each statistic's last finite value, and puts it back where one is inf or NaN.

    The forward pass writes the statistics, so skipping the step does not protect them. The work is a
    few kernels for the whole model, and nothing is read.
    """

    def __init__(self, model: nn.Module | None) -> None:
        modules = () if model is None else model.modules()
        self._layers = [module for module in modules if getattr(module, "track_running_stats", False)]
        self._last_finite: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        self.snapshot()

    def _statistics(self) -> list[tuple[Tensor, float]]:
        """Each statistic with its initial value. Through `.data`, since a live graph may have saved it."""
        return [
            (buffer.data.view(-1), initial)
            for layer in self._layers
            for name, initial in (("running_mean", 0.0), ("running_var", 1.0))
            if isinstance(buffer := getattr(layer, name, None), Tensor) and not nn.parameter.is_lazy(buffer)
        ]

    @outside_autocast()
    def snapshot(self, restore_nonfinite: bool = False) -> None:
        """Record each finite element. With `restore_nonfinite`, the others get their last finite value."""
        statistics = self._statistics()
        for key, indices in indices_by_device_and_dtype(buffer for buffer, _ in statistics).items():
            buffers = [statistics[index][0] for index in indices]
            now, last = torch.cat(buffers), self._last_finite.get(key)
            if last is None or last.shape != now.shape:
                last = self._last_finite[key] = torch.cat([torch.full_like(*statistics[i]) for i in indices])
            torch.where(now.isfinite(), now, last, out=last)
            if restore_nonfinite:
                copy_(buffers, last.split([len(buffer) for buffer in buffers]))
