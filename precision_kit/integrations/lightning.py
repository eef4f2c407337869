"""`AmpOptimizer` in Lightning's `Trainer`."""

from precision_kit.integrations._extras import require_extra

require_extra("lightning")

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_kit import AmpOptimizer
from precision_kit.integrations._averaging import WideAverages
from precision_kit.integrations._optimizers import (
    AmpOptimizers,
    ScalerView,
    refuse_engine,
    refuse_experts,
    refuse_masters,
)

__all__ = ["AmpPrecision"]

_NAMES: dict[torch.dtype, Any] = {
    torch.float16: "16-mixed",
    torch.bfloat16: "bf16-mixed",
    torch.float32: "32-true",
}
_TOGGLES = ("toggle_optimizer", "untoggle_optimizer")


def _toggle_weights(module: LightningModule, name: str, optimizer: Optimizer) -> None:
    """Lightning freezes what `param_groups` lists. So for this call they list weights, and not masters."""
    originals = []
    for each in module.trainer.optimizers:
        if isinstance(each, AmpOptimizer):
            weights = iter(each.model_parameters())
            for group in each.param_groups:
                originals.append((group, group["params"]))
                group["params"] = [next(weights) for _ in group["params"]]
    try:
        getattr(type(module), name)(module, optimizer)
    finally:
        for group, params in originals:
            group["params"] = params


def _looks_at_gradients(module: LightningModule) -> bool:
    """Whether the user's code runs between the backward pass and the step."""
    hooked = [module, *module.trainer.callbacks]  # type: ignore[attr-defined]
    return is_overridden("configure_gradient_clipping", module) or any(
        is_overridden("on_before_optimizer_step", each) for each in hooked
    )


def _takes_closure(optimizer: AmpOptimizer) -> bool:
    """Whether to pass the closure on. Under loss scaling that is refused, so only if it is required."""
    closures = (inspect.signature(each.step).parameters.get("closure") for each in optimizer.optimizers)
    return any(c is not None and (optimizer.scaler is None or c.default is c.empty) for c in closures)


class AmpPrecision(Precision):
    """A precision plugin that wraps each optimizer in an `AmpOptimizer`. They share one loss scale.

    It does not cast the weights: call `half()` or `bfloat16()` on the module to train those with masters.

    Args:
        **amp: `AmpOptimizer`'s keyword arguments. Without `dtype`, it follows the module's weights.

    Example:
        >>> from precision_kit.integrations.lightning import AmpPrecision
        >>> plugin = AmpPrecision(dtype=torch.bfloat16)
        >>> lightning.Trainer(plugins=[plugin], gradient_clip_val=1.0).fit(module, loader)  # doctest: +SKIP
    """

    _module: LightningModule | None = None
    _averages: WideAverages | None = None
    _clip_in_step = _has_gradients = False
    _device_type = "cpu"

    def __init__(self, **amp: Any) -> None:
        self._amp = AmpOptimizers(amp)

    @property
    def precision(self) -> Any:  # type: ignore[override]
        """Lightning's name for the dtype."""
        return _NAMES[self._amp.dtype]

    def convert_module(self, module: nn.Module) -> nn.Module:
        """The first hook of a run: refuses what conflicts, and leaves the module's dtype alone."""
        if not isinstance(module, LightningModule):
            raise TypeError(
                "AmpPrecision is a plugin for Lightning's Trainer. With Fabric, leave precision at its "
                "default and call an AmpOptimizer's autocast() and scale() yourself."
            )
        trainer = module.trainer
        if isinstance(trainer.strategy, DeepSpeedStrategy):
            raise refuse_engine("DeepSpeed", "strategy= from the Trainer")
        half = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in module.parameters())
        finetunes = any(isinstance(each, BaseFinetuning) for each in trainer.callbacks)  # type: ignore[attr-defined]
        if half and finetunes and self._amp.options.get("master_weights") is not False:
            raise ValueError(
                "A finetuning callback looks up the optimizer's parameters in the module, where fp32 masters "
                "are not. Keep the weights in fp32, or unfreeze layers in on_train_epoch_start."
            )
        if isinstance(trainer.strategy, DDPStrategy) and trainer.world_size > 1:
            refuse_experts(module, "Lightning's DDP")
        self._amp.follow(module)
        self._forget_averages()
        if (
            half
            and trainer.state.fn == "fit"
            and (averages := WideAverages(trainer, self._master_of)).averages
        ):
            self._averages = averages
            trainer.callbacks.insert(0, averages)  # type: ignore[attr-defined]
        self._device_type, self._module = trainer.strategy.root_device.type, module
        return module

    def _master_of(self, weight: Tensor) -> Tensor:
        masters = (member.master(weight) for member in self._amp.members)
        return next((master for master in masters if master is not weight), weight)

    def _forget_averages(self) -> None:
        if self._averages is not None and self._module is not None:
            self._averages.release()
            callbacks = self._module.trainer.callbacks  # type: ignore[attr-defined]
            callbacks[:] = [each for each in callbacks if each is not self._averages]
        self._averages = None

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        self._amp.members = [member for member in self._amp.members if member in optimizers]
        self._amp.follow(*optimizers)
        # If `configure_optimizers` returns None, Lightning makes one without groups.
        wrapped = [self._amp.wrap(each, self._module) if each.param_groups else each for each in optimizers]
        if self._module is not None and isinstance(self._module.trainer.strategy, ModelParallelStrategy):
            for each in wrapped:
                refuse_masters(each, "ModelParallelStrategy")
        if self._module is not None and len(wrapped) > 1:
            for name in _TOGGLES:
                setattr(self._module, name, functools.partial(_toggle_weights, self._module, name))
        return model, wrapped, lr_schedulers

    @property
    def scaler(self) -> ScalerView | None:
        """What `trainer.scaler` returns. Its `get_scale()` reads the loss scale."""
        return self._amp.scaler_view

    def state_dict(self) -> dict[str, Any]:
        return {} if self.scaler is None else self.scaler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler is not None and state_dict:
            self.scaler.load_state_dict(state_dict)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.load_state_dict(checkpoint.get("MixedPrecision", {}))  # From a run with precision="16-mixed".
        if self._averages is not None:
            self._averages.reload(checkpoint)

    def teardown(self) -> None:
        self._forget_averages()
        self._amp.report_idle_run()
        if self._module is not None:
            for name in _TOGGLES:
                vars(self._module).pop(name, None)

    def _follow_optimizers(self, module: LightningModule) -> None:
        """`strategy.setup_optimizers`, called during a run, replaces the optimizers without `connect`."""
        if [each for each in module.trainer.optimizers if each.param_groups] != self._amp.members:
            module.trainer.strategy.setup_precision_plugin()

    def _wrapper_of(self, optimizer: Any) -> AmpOptimizer | None:
        return self._amp.find(optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer)

    def forward_context(self) -> contextlib.AbstractContextManager:
        if self._amp.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self._device_type, self._amp.dtype, cache_enabled=False)

    def backward(  # type: ignore[override]
        self, tensor: Tensor, model: LightningModule, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._follow_optimizers(model)
        self._has_gradients = True
        with torch.autocast(self._device_type, enabled=False):  # `manual_backward` runs inside the step's.
            super().backward(self._amp.scale(tensor), model, optimizer, *args, **kwargs)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        self._follow_optimizers(model)
        if (wrapper := self._wrapper_of(optimizer)) is None:
            if optimizer.param_groups:
                raise ValueError(
                    f"This {type(optimizer).__name__} is not among trainer.optimizers, so its gradients "
                    "would stay scaled. Return it from configure_optimizers."
                )
            return super().optimizer_step(optimizer, model, closure, **kwargs)

        def evaluate() -> Any:
            result = closure()
            if (
                model.automatic_optimization and not self._has_gradients
            ):  # As in weight averaging's last epoch.
                wrapper.zero_grad()
            if watched := _looks_at_gradients(model):
                wrapper.unscale_(weights=True)
            self._clip_in_step = not watched  # The step clips for free, but nobody could see the result.
            try:
                self._after_closure(model, wrapper)
            finally:
                self._clip_in_step = False
            return result

        if _takes_closure(wrapper):
            result = wrapper.step(evaluate, **kwargs)
        else:
            result = evaluate()
            wrapper.step(**kwargs)
        self._has_gradients = False
        return result

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        """Put this optimizer's true gradients on the module, to read or edit in manual optimization."""
        if (wrapper := self._wrapper_of(optimizer)) is not None:
            wrapper.unscale_(weights=True)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        if (wrapper := self._wrapper_of(optimizer)) is None:
            super().clip_grad_by_norm(optimizer, clip_val)
        elif self._clip_in_step:
            wrapper.clip_grad_norm_(clip_val)
        else:
            self._amp.clip_by_norm(wrapper.model_parameters(), clip_val)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        if (wrapper := self._wrapper_of(optimizer)) is None:
            super().clip_grad_by_value(optimizer, clip_val)
        else:
            self._amp.clip_by_value(wrapper.model_parameters(), clip_val)
