"""Parts of a step, and of loading a state, that the stand-ins for apex's optimizers share."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_kit._tensors import HALF_DTYPES, copy_
from precision_kit.clipping.parameters import link_master, weight_of
from precision_kit.optim.masters import optimizer_params


def complete_groups(defaults: dict[str, Any], state: dict[str, Any]) -> None:
    """Give each group the settings that it lacks. torch's own defaults would turn apex's AdamW into Adam."""
    for group in state["param_groups"]:
        for key, value in state.get("defaults", defaults).items():
            group.setdefault(key, value)


def evaluate(closure: Callable[[], Any] | None) -> Any:
    """Return the closure's result, computed with gradients on, or None if there is no closure."""
    with torch.enable_grad():
        return None if closure is None else closure()


def params_to_clip(params: Iterable[Tensor]) -> list[Tensor]:
    """Return what to give `clip_grad_norm_`, which refuses a master whose weight alone has a gradient.

    Other parameters without a gradient stay, so that a rank whose experts got none still joins the sum.
    """
    return [param for param in params if param.grad is not None or weight_of(param).grad is None]


def _replace_params(optimizer: Optimizer, replacements: dict[Tensor, Tensor]) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [replacements.get(param, param) for param in group["params"]]
    for old, new in replacements.items():
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)


@contextlib.contextmanager
def in_fp32(optimizer: Optimizer, params: Iterable[Tensor]) -> Iterator[dict[Tensor, Tensor]]:
    """Put an fp32 copy in each half parameter's place, since torch gives the moments the same dtype.

    In fp16 the second moment of a gradient of 1e-3 is 0, and the update is then divided by `eps` alone.
    """
    copies = {param: param.detach().float() for param in params if param.dtype in HALF_DTYPES}
    for param, copy in copies.items():
        link_master(copy, param)  # So that an expert's copy counts as an expert.
    _replace_params(optimizer, copies)
    try:
        yield copies
    finally:
        _replace_params(optimizer, {copy: param for param, copy in copies.items()})


@contextlib.contextmanager
def updating_in_fp32(optimizer: Optimizer) -> Iterator[None]:
    """Let the block update fp32 copies of the half parameters that have gradients, and round them back."""
    with in_fp32(optimizer, (p for p in optimizer_params(optimizer) if p.grad is not None)) as copies:
        for param, copy in copies.items():
            copy.grad = torch.empty_like(copy).copy_(cast(Tensor, param.grad).detach())
        yield
        copy_(list(copies), list(copies.values()))


class ApexZeroGrad(Optimizer):
    """A mixin for apex's `zero_grad`, whose default is the constructor's argument `set_grad_none`."""

    set_grad_none: bool

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)


class Fp32State(Optimizer):
    """A mixin that loads the state of half parameters in fp32. torch would cast it to their dtype."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with in_fp32(self, optimizer_params(self)):
            super().load_state_dict(state_dict)
