"""Sums a half gradient's micro-batches in 2 more bytes, where an fp32 total takes 4."""

import torch
from torch import Tensor

from precision_kit._tensors import outside_autocast

_OTHER_HALF = {torch.bfloat16: torch.float16, torch.float16: torch.bfloat16}


def new_remainder(grad: Tensor) -> Tensor:
    """In the other half dtype, so that torch computes with the two in fp32."""
    return torch.zeros_like(grad, dtype=_OTHER_HALF[grad.dtype])


@outside_autocast()  # CUDA's refuses to mix the two half dtypes.
def add_(grad: Tensor, remainder: Tensor, new: Tensor, model_size: int) -> None:
    """Add to the total `grad * (1 + remainder)`, which has 19 bits, so that `grad` is that total, rounded.

    The remainder is relative, so it follows a scaling or a clearing of `grad` with no check, and any other
    edit to within the last place. The fp32 copies are small beside a model of `model_size` elements.
    """
    tensors = torch.atleast_1d(grad, remainder, new)
    size = 1 << 17 if grad.is_cpu else max(model_size >> 7, 1 << 20)  # Cached, or few launches.
    height = max(size * len(tensors[0]) // max(grad.numel(), 1), 1)
    for rounded, rest, term in zip(*(tensor.split(height) for tensor in tensors), strict=True):
        total = torch.addcmul(rounded, rounded, rest).add_(term)
        rounded.copy_(total)
        torch.sub(total.div_(rounded), 1, out=rest).nan_to_num_(0.0, 0.0, 0.0)
        del total  # Before the next is made.
