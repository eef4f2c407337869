"""apex's `FP16_Optimizer`, the forerunner of amp's O2."""

import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_kit._masters import masters_among, optimizer_params
from precision_kit.amp.larc import without_larc
from precision_kit.amp.loss import scaled_block
from precision_kit.amp.optimizer import ApexOptimizerState, apex_state_of, check_optimizer
from precision_kit.amp.scalers import Scaler, dynamic_loss_scaler
from precision_kit.clipping import clip_grad_norm_
from precision_kit.compat import pickled
from precision_kit.optim.scaler import check_scale


def _dynamic_scaler(
    init_scale: float = 2.0**16,
    scale_factor: float = 2.0,
    scale_window: int = 2000,
    min_loss_scale: float | None = None,
    max_loss_scale: float | None = None,
) -> Scaler:
    ceiling = max(init_scale, 2.0**24) if max_loss_scale is None else max_loss_scale
    rule = {
        "growth_factor": scale_factor,
        "backoff_factor": 1 / scale_factor,
        "growth_interval": scale_window,
    }
    return Scaler(dynamic_loss_scaler(init_scale, min_loss_scale, ceiling, **rule))


class FP16_Optimizer:
    """fp32 masters and loss scaling for a half model. Call `backward(loss)` in place of `loss.backward()`.

    It has its own loss scale, and does not need `amp.initialize`.

    Attributes:
        optimizer: The optimizer that was given, changed in place. Build schedulers on it.
        overflow: Whether the gradients were not finite when they last went to the masters.
    """

    def __init__(
        self,
        init_optimizer: Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        check_optimizer(without_larc(init_optimizer), use_masters=True)
        known = list(inspect.signature(_dynamic_scaler).parameters)
        if unknown := [name for name in dynamic_loss_args or {} if name not in known]:
            raise ValueError(f"dynamic_loss_args has {unknown}, and takes only {known}.")
        if dynamic_loss_scale:
            self.loss_scaler = _dynamic_scaler(**(dynamic_loss_args or {}))
        else:
            self.loss_scaler = Scaler(check_scale("static_loss_scale", static_loss_scale))
        self.optimizer, self.dynamic_loss_scale, self.overflow = init_optimizer, dynamic_loss_scale, False
        self._attach(SimpleNamespace(loss_scalers=[self.loss_scaler], verbosity=int(verbose)))
        self._loss = torch.zeros((), device="cpu")

    def _attach(self, owner: SimpleNamespace) -> None:
        self._amp_stash = ApexOptimizerState(without_larc(self.optimizer), owner, None, use_masters=True)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_amp_stash": SimpleNamespace(_owner=self._amp_stash._owner)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copied or unpickled optimizer has its own `step` back, which would never update the model."""
        vars(self).update(state)
        if (shared := apex_state_of(without_larc(self.optimizer))) is None:
            self._attach(self._amp_stash._owner)
        else:  # A shallow copy shares the optimizer.
            self._amp_stash = shared

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler._loss_scale = value

    def zero_grad(self, set_grads_to_None: bool = False, *, set_to_none: bool = False) -> None:
        self.optimizer.zero_grad(set_to_none=set_grads_to_None or set_to_none)
        self._amp_stash.overflowed = None

    def backward(self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        """Scale the loss and add its gradients to the model's."""
        with scaled_block(loss, [self._amp_stash], self.loss_scaler, delay=True) as scaled:
            scaled.backward(retain_graph=retain_graph)
        self._loss = loss.detach()
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        """Give the masters the true gradients, set `overflow`, and update the scale."""
        state = self._amp_stash
        if state.accumulation.is_scaled:
            state.overflowed = None  # The sum is checked as a whole, earlier passes included.
            with scaled_block(self._loss, [state], self.loss_scaler):
                pass
            self.overflow = bool(state.overflowed)

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Tensor | int:
        """Clip the true gradients and return their norm, or -1 after an overflow."""
        if self._amp_stash.accumulation.is_scaled:
            raise RuntimeError("The gradients are still scaled: call update_master_grads() before clipping.")
        if self.overflow:
            return -1
        return clip_grad_norm_(optimizer_params(self.optimizer), max_norm, norm_type=norm_type)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the masters and the model, unless the gradients overflowed."""
        return self.optimizer.step(closure)

    def _masters_by_group(self) -> list[list[Tensor]]:
        self._amp_stash.params()
        return [[m.detach() for m in masters_among(group["params"])] for group in self.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """apex's keys, with plain data in place of its pickled scaler."""
        return {
            "loss_scaler": self.loss_scaler.state_dict(),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": self._masters_by_group(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load our state or apex's, before or after the model's weights."""
        keys = ("loss_scaler", "dynamic_loss_scale", "optimizer_state_dict", "fp32_from_fp16")
        if missing := [key for key in keys if key not in state_dict]:
            raise ValueError(
                f"This state has no {missing}, so it is not FP16_Optimizer's. Load a plain optimizer's state "
                "with optimizer.optimizer.load_state_dict."
            )
        own, saved = self._masters_by_group(), state_dict["fp32_from_fp16"]
        if [[m.shape for m in group] for group in own] != [[m.shape for m in group] for group in saved]:
            raise ValueError(
                "The saved master weights do not have this optimizer's shapes. Build it from the same "
                "parameters, in the same order and dtypes, as the saved one."
            )
        scaler = state_dict["loss_scaler"]
        scaler = scaler.state() if isinstance(scaler, pickled.LossScaler) else scaler
        self.loss_scaler.check_state(scaler)
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        if bool(state_dict["dynamic_loss_scale"]) == self.loss_scaler.dynamic:
            self.loss_scaler.load_state_dict(scaler)
        for masters, values in zip(own, saved, strict=True):
            for master, value in zip(masters, values, strict=True):
                master.copy_(value.detach())
        self._amp_stash.master_edits.accept_values()
        self.overflow = False
