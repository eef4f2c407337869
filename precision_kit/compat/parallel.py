"""apex's `DistributedDataParallel`, on torch's."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from precision_kit._checks import check_number
from precision_kit._modules import check_module
from precision_kit._torch_private import forward_without_reducer
from precision_kit.compat.reduction import LateReducer, Reduction, reduce_bucket


def _trainable(module: nn.Module) -> list[Tensor]:
    return [param for param in module.parameters() if param.requires_grad]


@contextlib.contextmanager
def _something_trainable(module: nn.Module) -> Iterator[None]:
    """Let a frozen model, such as a teacher, pass for trainable in the block. torch's DDP refuses one."""
    lent = [] if _trainable(module) else [p for p in module.parameters() if p.is_floating_point()][:1]
    for param in lent:
        param.requires_grad_()
    try:
        yield
    finally:
        for param in lent:
            param.requires_grad_(False)


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """torch's DDP over all ranks, with apex's arguments: inputs are not moved, and buffers stay per rank.

    As in apex, the first backward pass is reduced when it ends. Later ones overlap with their reduction,
    if every trainable parameter got one gradient and while the same ones are trainable.

    Args:
        message_size: The number of elements in a bucket.
        delay_allreduce: Never overlap, for a model that uses different parameters in different passes.
        allreduce_always_fp32: Sum half gradients in fp32.
        gradient_average: False sums the ranks' gradients.
        gradient_predivide_factor: The part of the division that comes before the sum.

    `allreduce_trigger_params`, `num_allreduce_streams`, `allreduce_communicators` and `prof` only
    scheduled apex's work, and are ignored.
    """

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10_000_000,
        delay_allreduce: bool = False,
        shared_param: object = None,
        allreduce_trigger_params: object = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: object = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: object = None,
        prof: bool = False,
    ) -> None:
        check_module(module, "module")
        if shared_param is not None:
            raise ValueError("shared_param was retired by apex itself: pass delay_allreduce=True.")
        if gradient_average_split_factor is not None:
            raise ValueError("gradient_average_split_factor has a new name: gradient_predivide_factor.")
        if retain_allreduce_buffers:
            raise ValueError("precision_kit does not provide retain_allreduce_buffers: read each param.grad.")
        size = check_number("message_size", message_size, lambda x: 0 <= x < 2**60, "a number of elements")
        predivide = check_number(
            "gradient_predivide_factor", gradient_predivide_factor, lambda x: x > 0, "a positive number"
        )
        renamed = "forward_sync_buffers" in inspect.signature(super().__init__).parameters
        buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        element_size = next((param.element_size() for param in module.parameters()), 4)
        with _something_trainable(module):
            super().__init__(module, bucket_cap_mb=max(1, round(size * element_size / 2**20)), **buffers)
        self.delay_allreduce = delay_allreduce
        self._reduction = Reduction(allreduce_always_fp32, gradient_average, predivide, size)
        self._add_hooks()

    def _add_hooks(self) -> None:
        self.register_comm_hook(self._reduction, reduce_bucket)
        self._late, self._in_buckets = LateReducer(self._reduction), _trainable(self.module)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)  # So that `module` can be found.
        with _something_trainable(self.module):
            super().__setstate__(state)
        self._add_hooks()  # A copy has new parameters and new buckets.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.module(*args, **kwargs)
        params = _trainable(self.module)
        self._late.watch(params)
        same = list(map(id, params)) == list(map(id, self._in_buckets))
        overlap = self._late.regular and same and not self.delay_allreduce
        output = (
            super().forward(*args, **kwargs) if overlap else forward_without_reducer(self, *args, **kwargs)
        )
        if self.require_backward_grad_sync:
            self._late.expect_backward(output, overlap)
        return output

    def disable_allreduce(self) -> None:
        """Let each rank keep its own gradients from the next backward pass on."""
        self._reduction.enabled = False

    def enable_allreduce(self) -> None:
        """Reduce the gradients again, those that were kept included."""
        self._reduction.enabled = True
