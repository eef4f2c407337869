"""How the stand-in for apex's DistributedDataParallel sums the ranks' gradients."""

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from precision_kit._tensors import buckets, copy_, outside_autocast
from precision_kit._torch_private import after_backward
from precision_kit.distributed import collective_device
from precision_kit.samples import tensors_in


@dataclasses.dataclass
class Reduction:
    in_fp32: bool
    average: bool
    predivide: float
    message_size: float
    enabled: bool = True


def _all_reduce(how: Reduction, grads: Tensor) -> torch.futures.Future[Tensor]:
    message = grads.to(torch.promote_types(grads.dtype, torch.float32)) if how.in_fp32 else grads
    if how.predivide != 1:
        message.div_(how.predivide)
    divisor = dist.get_world_size() / how.predivide if how.average else 1

    def finish(done: torch.futures.Future[list[Tensor]]) -> Tensor:
        total = done.value()[0]
        return (total if divisor == 1 else total.div_(divisor)).to(grads.dtype)

    return dist.all_reduce(message, async_op=True).get_future().then(finish)


def reduce_bucket(how: Reduction, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Reduce one of DDP's buckets of gradients, unless `disable_allreduce` has switched that off.

    It is a communication hook, because apex read that switch in the backward pass and torch reads its own
    in the forward pass.
    """
    grads = bucket.buffer()
    if how.enabled:
        return _all_reduce(how, grads)
    untouched: torch.futures.Future[Tensor] = torch.futures.Future(
        devices=[grads.device] if grads.is_cuda else None
    )
    untouched.set_result(grads)
    return untouched


def _reduce_now(how: Reduction, params: Sequence[Tensor]) -> None:
    dense = []
    for param in params:
        if param.grad is None:  # Only another rank used it.
            param.grad = torch.zeros_like(param)
        if param.grad.is_sparse:
            param.grad = _all_reduce(how, param.grad).wait()
        else:
            dense.append(param.grad)
    for grads in buckets(dense, how.message_size, Tensor.numel):
        total = _all_reduce(how, torch.cat([grad.reshape(-1) for grad in grads])).wait()
        pieces = total.split([grad.numel() for grad in grads])
        copy_(grads, [piece.view(grad.shape) for piece, grad in zip(pieces, grads, strict=True)])


class LateReducer:
    """Reduces whatever gradients a backward pass has made, when it ends.

    torch's buckets serve one backward pass for each forward pass, in which each of a fixed set of
    parameters gets exactly one gradient. apex asked for none of that, so this serves all other passes.

    Attributes:
        regular: Whether some pass, on every rank, was of the kind that torch's buckets serve.
        overlapped: Whether they are serving the next one.
    """

    def __init__(self, how: Reduction) -> None:
        self.regular = self.overlapped = self._expected = self._queued = False
        self._how = how
        self._counts: dict[Tensor, int] = {}  # Each parameter's gradients since the last reduction.

    def watch(self, params: Sequence[Tensor]) -> None:
        for param in params:
            if param not in self._counts:
                self._counts[param] = 0
                param.register_post_accumulate_grad_hook(functools.partial(self._count, weakref.ref(self)))

    def expect_backward(self, output: Any, overlapped: bool) -> None:
        """Hook the model's outputs to notice when their backward pass begins.

        Those hooks run before any inner pass, such as that of a reentrant checkpoint.
        """
        self._expected, self._queued, self.overlapped = True, False, overlapped
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._queue)

    @staticmethod
    def _count(reference: "weakref.ref[LateReducer]", param: Tensor) -> None:
        if (self := reference()) is not None:
            self._counts[param] += 1
            if self._expected:  # The loss may come from tensors that are not among the outputs.
                self._queue(param)

    def _queue(self, _: Tensor) -> None:
        if not self._queued:
            self._queued = True
            after_backward(self._finish)

    @torch.no_grad()
    @outside_autocast()
    def _finish(self) -> None:
        self._queued = False
        if not any(self._counts.values()):  # As after torch.autograd.grad.
            return
        overlapped, self.overlapped, self._expected = self.overlapped, False, False
        if not self._how.enabled:
            return
        params, counts = list(self._counts), list(self._counts.values())
        self._counts = dict.fromkeys(params, 0)
        if overlapped:
            return
        used = [bool(count) and param.grad is not None for param, count in zip(params, counts, strict=True)]
        irregular = not all(used) or set(counts) != {1}
        device = collective_device(None, params[0].device)
        flags = torch.tensor([*used, irregular], dtype=torch.int32, device=device)
        dist.all_reduce(flags)
        *used, irregular = flags.tolist()
        self.regular = self.regular or not irregular
        _reduce_now(self._how, [param for param, flag in zip(params, used, strict=True) if flag])
