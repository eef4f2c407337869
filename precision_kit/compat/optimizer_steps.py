"""Parts of a step, and of loading a state, that the stand-ins for apex's optimizers share."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_kit._masters import optimizer_params, weight_of
from precision_kit.optim.masters.temporary import in_fp32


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
