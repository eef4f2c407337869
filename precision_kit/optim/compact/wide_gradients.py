"""True gradients for fp16 weights that have no masters. fp16 would round the small ones to zero."""

from collections.abc import Sequence

import torch
from torch import Tensor

from precision_kit._tensors import is_dtensor


def widen(weights: Sequence[Tensor]) -> None:
    """Give each fp16 weight its gradient in fp32, before that is unscaled."""
    pairs = [(w, w.grad) for w in weights if w.grad is not None and w.grad.dtype == torch.float16]
    if any(is_dtensor(weight) for weight, _ in pairs):
        raise RuntimeError(
            "CompactAdamW's sharded fp16 weights cannot hold their true gradients, so only step() can "
            "unscale them, and only if no hook or wrapper runs in it. Clip with max_grad_norm or "
            "optimizer.clip_grad_norm_, or train in bfloat16."
        )
    while pairs:  # Each fp16 gradient is freed in its turn.
        weight, grad = pairs.pop()
        weight.grad = alias = grad.detach()
        alias.data = grad.float()  # An assignment to `grad` may not change the dtype.


def narrow(weights: Sequence[Tensor]) -> None:
    """Undo `widen`, once the gradients have been scaled again for another backward pass."""
    for weight in weights:
        if weight.dtype == torch.float16 and weight.grad is not None and weight.grad.dtype == torch.float32:
            weight.grad = weight.grad.half()
