"""The ways to run the wrapped optimizer's own step."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

# Exact classes only. Others that claim `_step_supports_amp_scaling` mean different things by it.
_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)


def can_skip_on_device(optimizer: Optimizer, holders: Sequence[Tensor], device: torch.device) -> bool:
    """Whether the optimizer can unscale and skip in its own kernel, and leave no trace when it skips.

    `holders` has the gradient of each parameter, in order. A step that creates state always leaves a
    trace: fused SGD would keep an uninitialized momentum buffer.
    """
    if type(optimizer) not in _FUSABLE:
        return False
    remaining = iter(holders)
    for group in optimizer.param_groups:
        if not group.get("fused"):
            return False
        stateless = type(optimizer) is torch.optim.SGD and group["momentum"] == 0
        for param, holder in zip(group["params"], remaining, strict=False):
            if param.device != device:
                return False
            if holder.grad is not None and not stateless and not optimizer.state.get(param):
                return False
    return True


def step_on_device(optimizer: Optimizer, divisor: Tensor | None, skipped: Tensor) -> None:
    """Step through the protocol that torch's fused optimizers share with GradScaler."""
    # From a bool, because the kernels skip only when found_inf is exactly 1.
    vars(optimizer).update(grad_scale=None if divisor is None else divisor.float(), found_inf=skipped.float())
    try:
        optimizer.step()
    finally:
        del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]


def note_step_attempt(optimizer: Optimizer) -> None:
    """Keep a scheduler on the wrapped optimizer from warning of the wrong order after a skipped step."""
    vars(optimizer)["_opt_called"] = True


def calls_closure_once(optimizer: Optimizer) -> bool:
    """Whether the optimizer is known to evaluate a closure once, before it changes anything."""
    return type(optimizer).__module__.startswith("torch.optim.") and not isinstance(
        optimizer, torch.optim.LBFGS
    )


class _Overflow(Exception):
    pass


def step_with_rollback(
    optimizer: Optimizer, params: Sequence[Tensor], evaluate: Callable[[], tuple[Any, bool]]
) -> Any:
    """Step an optimizer that may evaluate at many points, such as LBFGS. Any overflow undoes the step.

    `evaluate` returns the loss, and whether its gradients were finite.
    """
    values = [param.detach().clone() for param in params]
    state = copy.deepcopy(dict(optimizer.state), {id(param): param for param in params})
    losses = []

    def closure() -> Any:
        loss, finite = evaluate()
        losses.append(loss)
        if not finite:
            raise _Overflow
        return loss

    try:
        return optimizer.step(closure)
    except _Overflow:
        with torch.no_grad():
            for param, value in zip(params, values, strict=True):
                param.copy_(value)
        optimizer.state.clear()
        optimizer.state.update(state)
        return losses[0]
