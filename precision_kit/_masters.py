"""The link from an fp32 master to its weight.

A master takes its half weight's place in the optimizer's `param_groups` and points back to it, so the
optimizer itself is the only record of which masters exist.
"""

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

_WEIGHT = "_precision_kit_weight"


def link_master(master: Tensor, weight: Tensor) -> None:
    setattr(master, _WEIGHT, weight)


def weight_of(param: Tensor) -> Tensor:
    """The model's weight behind an fp32 master, or else the parameter itself."""
    return param.__dict__.get(_WEIGHT, param)


def weights_of(params: Iterable[Tensor]) -> list[Tensor]:
    return [param.__dict__.get(_WEIGHT, param) for param in params]


def masters_among(params: Iterable[Tensor]) -> list[Tensor]:
    return [param for param in params if _WEIGHT in param.__dict__]


def optimizer_params(optimizer: Optimizer) -> list[Tensor]:
    """The tensors that the optimizer updates, in the order of its state dict."""
    return [param for group in optimizer.param_groups for param in group["params"]]
