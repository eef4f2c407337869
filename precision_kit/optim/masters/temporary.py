"""fp32 copies that stand in for half weights without masters, for the length of one step or load."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_kit._masters import link_master, optimizer_params
from precision_kit._tensors import HALF_DTYPES, copy_
from precision_kit.optim.compact.state import is_compact
from precision_kit.optim.masters.substitution import substitute


def needs_fp32_state(optimizer: Optimizer) -> bool:
    """Whether it would divide by an `eps` that is 0 in its fp16 weights, so that they became inf or NaN.

    One that compensates for half precision itself, as by Kahan summation, is left to do so.
    """
    return any(
        isinstance(eps := group.get("eps"), float)
        and 0 < eps <= 2**-25
        and not (group.get("capturable") and group.get("fused"))
        and "kahan_sum" not in group
        and not is_compact(group)
        and torch.float16 in [param.dtype for param in group["params"] if param.requires_grad]
        for group in optimizer.param_groups
    )


@contextlib.contextmanager
def in_fp32(optimizer: Optimizer, params: Iterable[Tensor]) -> Iterator[dict[Tensor, Tensor]]:
    """Put an fp32 copy in each half parameter's place, since torch gives the moments the same dtype.

    In fp16 the second moment of a gradient of 1e-3 is 0, and the update is then divided by `eps` alone.
    """
    copies = {param: param.detach().float() for param in params if param.dtype in HALF_DTYPES}
    for param, copy in copies.items():
        vars(copy).update(vars(param))  # Some optimizers read options from attributes.
        link_master(copy, param)  # So that an expert's copy counts as an expert.
    substitute(optimizer, copies.items())
    try:
        yield copies
    finally:
        substitute(optimizer, [(copy, param) for param, copy in copies.items()])


@contextlib.contextmanager
def updating_in_fp32(optimizer: Optimizer) -> Iterator[list[Tensor]]:
    """Let the block update fp32 copies of the half parameters that have gradients, and round them back."""
    with in_fp32(optimizer, (p for p in optimizer_params(optimizer) if p.grad is not None)) as copies:
        for param, copy in copies.items():
            grad = cast(Tensor, param.grad).detach()
            copy.requires_grad_().grad = (
                grad.float() if grad.is_sparse else torch.empty_like(copy).copy_(grad)
            )
        yield list(copies.values())
        copy_(list(copies), list(copies.values()))
