"""The optimizer wrapper that runs a mixed-precision step."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_kit._modules import check_module
from precision_kit._tensors import (
    HALF_DTYPES,
    is_capturing,
    is_dtensor,
    local,
    multiply_,
    outside_autocast,
    send,
)
from precision_kit.clipping.clip import check_max_norm, clip_factor
from precision_kit.clipping.layout import Layout, check_expert_options, plan_layout
from precision_kit.clipping.parameters import weight_of
from precision_kit.clipping.total import measure_gradients, norm_dtype
from precision_kit.optim import inner_step, masters
from precision_kit.optim.batch_norm_guard import BatchNormGuard
from precision_kit.optim.gradients import GradientState, gradients_of
from precision_kit.optim.overflow import OverflowReport, SkipRecord
from precision_kit.optim.scaler import LossScaler, make_scaler
from precision_kit.optim.state import pack_state, unpack_state


def _shared(name: str) -> Any:
    """An attribute of the wrapped optimizer, looked up each time because loading a state replaces it."""
    return property(
        lambda self: getattr(self.optimizer, name), lambda self, value: setattr(self.optimizer, name, value)
    )


def _compute_device_type(optimizer: Optimizer) -> str:
    """Where the forward pass runs: not on the CPU just because some parameters are offloaded to it."""
    for group in optimizer.param_groups:
        for weight in map(weight_of, group["params"]):
            kind = weight.device_mesh.device_type if is_dtensor(weight) else weight.device.type  # type: ignore[attr-defined]
            if kind != "cpu":
                return kind
    return "cpu"


class AmpOptimizer(Optimizer):
    """Adds autocast, loss scaling, fp32 masters, clipping and overflow handling to any torch optimizer.

    Args:
        optimizer: The optimizer to wrap. The two share `param_groups` and `state`.
        model: Gives names to messages, and keeps BatchNorm's running statistics finite.
        dtype: What `autocast()` computes in: float16, bfloat16, or float32 for no autocast.
        loss_scale: "auto" (dynamic for float16, else none), a number (static), or a `LossScaler`.
        max_grad_norm: Clip the true gradients to this L2 norm in every step.
        master_weights: Unless False, each trainable half-precision parameter gets an fp32 master.
        experts: "include" or "exclude" experts in the norm, as in `clip_grad_norm_`.
        expert_group: The group of experts whose marker names none.

    Attributes:
        optimizer: The wrapped optimizer.
        scaler: The `LossScaler`, or None without loss scaling.
    """

    param_groups = _shared("param_groups")
    state = _shared("state")
    defaults = _shared("defaults")

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module | None = None,
        *,
        dtype: torch.dtype = torch.float16,
        loss_scale: str | float | LossScaler = "auto",
        max_grad_norm: float | None = None,
        master_weights: bool | None = None,
        experts: str = "include",
        expert_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, AmpOptimizer):
            raise TypeError(
                f"optimizer must be a plain torch.optim.Optimizer, got {type(optimizer).__name__}: "
                "write AmpOptimizer(torch.optim.AdamW(model.parameters()), model)."
            )
        if model is not None:
            check_module(model)
        if dtype not in (*HALF_DTYPES, torch.float32):
            error = ValueError if isinstance(dtype, torch.dtype) else TypeError
            raise error(f"dtype must be torch.float16, torch.bfloat16 or torch.float32, got {dtype!r}.")
        if master_weights is not None and not isinstance(master_weights, bool):
            raise TypeError(f"master_weights must be True, False or None, got {master_weights!r}.")
        check_expert_options(experts, expert_group)
        self.max_grad_norm = max_grad_norm
        self.scaler = make_scaler(loss_scale, dtype)
        self.optimizer, self.dtype = optimizer, dtype
        self._model, self._use_masters = model, master_weights is not False
        self._experts, self._expert_group = experts, expert_group
        params = self._params()
        device = params[0].device
        self._gradients, self._skips, self._guard = GradientState(), SkipRecord(device), BatchNormGuard(model)
        self._grad_norm = torch.zeros((), dtype=norm_dtype(params), device=device)
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "step" and "_hooks" not in key}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # This sets up the base class without new groups. State-dict hooks run in the wrapped optimizer.
        hooks = {key: value for key, value in vars(self.optimizer).items() if "state_dict_p" in key}
        super().__setstate__(hooks)

    def __repr__(self) -> str:
        return (
            f"AmpOptimizer(dtype={self.dtype}, loss_scale={self.loss_scale:g}, "
            f"max_grad_norm={self.max_grad_norm}, optimizer={self.optimizer!r})"
        )

    @property
    def max_grad_norm(self) -> float | None:
        """The limit applied in every step, or None. It may be changed between steps."""
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        self._max_grad_norm = check_max_norm("max_grad_norm", value)

    @property
    def loss_scale(self) -> float:
        """The current scale; 1.0 without scaling. Reading it waits for the device."""
        return 1.0 if self.scaler is None else self.scaler.get_scale()

    @property
    def grad_norm(self) -> Tensor:
        """The last step's true norm before clipping, as a 0-d tensor."""
        return self._grad_norm.clone()

    @property
    def step_was_skipped(self) -> bool:
        """Whether the last step found a non-finite gradient. Reading it waits for the device."""
        in_a_row = int(self._skips.in_a_row)
        if self._skips.captured:  # A replayed graph runs no Python, so this is the only place to raise.
            self._skips.raise_if_stuck(in_a_row, self.overflow_report)
        return in_a_row > 0

    def overflow_report(self) -> OverflowReport:
        """Which gradients overflowed in the last skipped step, and whether the loss had. Print it."""
        known = {} if self._model is None else {id(p): name for name, p in self._model.named_parameters()}
        names = []
        for number, group in enumerate(self.param_groups):
            for index, param in enumerate(group["params"]):
                given = group["param_names"][index] if "param_names" in group else None
                names.append(known.get(id(weight_of(param))) or given or f"param_groups[{number}][{index}]")
        return self._skips.report(names)

    def _params(self) -> list[Tensor]:
        """The optimizer's parameters, with masters for any that were added, cast or unfrozen meanwhile."""
        masters.check_listed_once(masters.optimizer_params(self.optimizer))
        if self._use_masters:
            masters.create_masters(self.optimizer)
        return masters.optimizer_params(self.optimizer)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the wrapped optimizer. Its half-precision parameters get masters."""
        self.optimizer.add_param_group(param_group)
        masters.check_added_group(self.optimizer)
        self._params()

    def autocast(self, *, cache_enabled: bool = False) -> torch.autocast:
        """A context for the forward pass and the loss, on the parameters' device.

        torch's cache of cast weights is off by default. Filled under `no_grad` it can cut weights off
        from their gradients, and CUDA graphs cannot use it.
        """
        if torch.is_grad_enabled() and not torch.compiler.is_compiling() and not self._gradients.losses:
            self._guard.remember()
        device_type = _compute_device_type(self.optimizer)
        if self.dtype == torch.float32:
            return torch.autocast(device_type, enabled=False)
        return torch.autocast(device_type, self.dtype, cache_enabled=cache_enabled)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Scale the loss and run its backward pass. Repeated calls sum. `kwargs` go to `Tensor.backward`."""
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss must be a tensor, got {type(loss).__name__}: pass it without .item().")
        if loss.numel() != 1 and kwargs.get("gradient") is None:
            raise ValueError(f"loss must have one element, got shape {tuple(loss.shape)}: pass loss.mean().")
        if not loss.requires_grad:
            raise ValueError(
                "loss does not require a gradient: compute it outside no_grad, without detach()."
            )
        if self.scaler is not None and kwargs.get("create_graph"):
            raise ValueError(
                "create_graph=True cannot be used with loss scaling, because the second derivatives would "
                "stay scaled. Use dtype=torch.bfloat16 or loss_scale=1; for a gradient penalty, call "
                "torch.autograd.grad on the unscaled output."
            )
        params, gradients = self._params(), self._gradients
        gradients.begin_backward(params, self.scaler)
        gradients.losses.append(local(loss.detach()).sum(dtype=torch.float64))
        with outside_autocast():
            if gradients.scale is not None:
                loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
                loss = loss * send(gradients.scale, loss.device)
            loss.backward(**kwargs)
        gradients.stamp(params)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, and cancel a pending clip or unscale. `model.zero_grad()` does as well."""
        params = masters.optimizer_params(self.optimizer)
        for master in masters.masters_among(params):
            weight, master.grad = weight_of(master), None
            if weight.grad is not None:
                weight.grad = None if set_to_none else weight.grad.detach().zero_()
        if set_to_none:  # Some optimizers take no argument.
            self.optimizer.zero_grad()
        else:
            self.optimizer.zero_grad(set_to_none=False)
        self._gradients.reset()
        self._gradients.stamp(params)

    def unscale_(self) -> None:
        """Put the true gradients on `param_groups`, to read or edit. It is safe to repeat."""
        params = self._params()
        self._gradients.check(params, self.scaler)
        self._gradients.unscale(params)

    def clip_grad_norm_(self, max_norm: float | None) -> Tensor:
        """Return the true gradient norm, and have the next `step` clip to `max_norm`."""
        limit = check_max_norm("max_norm", max_norm)
        params, gradients = self._params(), self._gradients
        gradients.check(params, self.scaler)
        norm, _ = self._measure(params, plan_layout(params, self._experts, self._expert_group))
        gradients.max_norm = min(filter(None, (limit, gradients.max_norm)), default=None)
        gradients.stamp(params)
        return norm

    @outside_autocast()
    def _measure(self, params: list[Tensor], layout: Layout) -> tuple[Tensor, Tensor]:
        """The true total norm, and each gradient's norm as it is stored."""
        total, norms = measure_gradients(self._gradients.holders(params), layout, 2.0, params[0].device)
        if (scale := self._gradients.carried_scale) is not None:
            total = total / scale
        return total.to(norm_dtype(params)), norms

    def _divisor(self, norm: Tensor) -> Tensor | None:
        """The one number that unscales and clips the gradients, or None if they need neither."""
        scale = self._gradients.carried_scale
        limit = min(filter(None, (self.max_grad_norm, self._gradients.max_norm)), default=None)
        if limit is None:
            return scale
        return (1.0 if scale is None else scale) / clip_factor(norm, limit)

    def _record(self, norm: Tensor, norms: Tensor) -> Tensor:
        skipped = ~norm.isfinite()
        self._skips.add(skipped, norms, self._gradients.losses, self._gradients.scale)
        self._set_grad_norm(norm)
        return skipped

    def _set_grad_norm(self, norm: Tensor) -> None:
        self._grad_norm = self._grad_norm.to(norm).copy_(norm)  # In place, for CUDA graphs.

    def _hand_over_gradients(self, params: list[Tensor], divisor: Tensor | None) -> None:
        if not self._gradients.unscaled:
            masters.collect_gradients(masters.masters_among(params))
        if divisor is not None:
            multiply_(gradients_of(params), divisor.reciprocal())

    def _update(self, params: list[Tensor]) -> int | None:
        """Check, then update or skip. Returns the number of skips in a row if it had to be read."""
        self._gradients.check(params, self.scaler)
        device, holders = params[0].device, self._gradients.holders(params)
        layout = plan_layout(params, self._experts, self._expert_group)
        if not layout.groups and not gradients_of(holders):
            self._skips.in_a_row.zero_()
            self._grad_norm.zero_()
            return 0
        on_device = inner_step.can_skip_on_device(self.optimizer, holders, device)
        if not on_device and is_capturing(device):
            raise RuntimeError(
                f"This {type(self.optimizer).__name__} step must read the overflow flag, which a CUDA graph "
                "cannot capture. Use a torch optimizer with fused=True and capturable=True, and take a "
                "step that is not skipped before capturing."
            )
        norm, norms = self._measure(params, layout)
        skipped = self._record(norm, norms)
        in_a_row = None if on_device else int(self._skips.in_a_row)
        if not in_a_row:
            wide, divisor = masters.masters_among(params), self._divisor(norm)
            masters.follow_weights(wide)
            self._hand_over_gradients(params, None if on_device else divisor)
            if on_device:
                inner_step.step_on_device(self.optimizer, divisor, skipped)
            else:
                self.optimizer.step()
            masters.write_weights(wide)
        if self.scaler is not None:
            self.scaler.update(skipped)
        return in_a_row

    def _update_with_closure(self, params: list[Tensor], closure: Callable[[], Any]) -> Any:
        wide, layout = masters.masters_among(params), plan_layout(params, self._experts, self._expert_group)
        measured: list[tuple[Tensor, Tensor]] = []

        def evaluate() -> tuple[Any, bool]:
            masters.write_weights(wide)
            with torch.enable_grad():
                loss = closure()
            self._gradients.check(params, None)
            measured[:] = [self._measure(params, layout)]
            self._hand_over_gradients(params, self._divisor(measured[0][0]))
            return loss, bool(measured[0][0].isfinite())

        masters.follow_weights(wide)
        self._hand_over_gradients(params, None)  # Some use the gradients at hand before they evaluate.
        loss = inner_step.step_with_rollback(self.optimizer, params, evaluate)
        masters.write_weights(wide)
        self._record(*(measured[0] if measured else self._measure(params, layout)))
        return loss

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Unscale, check, clip and update; or, if any gradient is not finite, change nothing but the scale.

        Args:
            closure: Computes the loss and its gradients again. It needs loss scaling to be off.

        Raises:
            NonFiniteGradientsError: After 50 to 100 skipped steps in a row.
        """
        if closure is not None and self.scaler is not None:
            raise ValueError(
                "step(closure) cannot be used with loss scaling. Call optimizer.backward(loss) and then "
                "step(), or turn scaling off with dtype=torch.bfloat16 or loss_scale=1."
            )
        params, loss, in_a_row = self._params(), None, None
        if closure is not None and not inner_step.calls_closure_once(self.optimizer):
            loss = self._update_with_closure(params, closure)
        else:
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            with outside_autocast():
                in_a_row = self._update(params)
        inner_step.note_step_attempt(self.optimizer)
        self._gradients.finish_step(params)
        self._guard.remember(repair=True)
        torch.clear_autocast_cache()  # An autocast block round the whole loop holds casts of the old weights.
        if self._skips.check_is_due:
            in_a_row = int(self._skips.in_a_row) if in_a_row is None else in_a_row
            self._skips.raise_if_stuck(in_a_row, self.overflow_report)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's state dict, with the scaler and the masters under "amp"."""
        self._params()
        return pack_state(self.optimizer, self.scaler)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state or a plain optimizer's, before or after the model's weights."""
        self._params()
        unpack_state(self.optimizer, self.scaler, state_dict)
        self._guard.remember()
