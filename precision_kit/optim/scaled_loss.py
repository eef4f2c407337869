"""The two ways in which a loss meets the loss scale: `AmpOptimizer.backward` and `scale`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from precision_kit._tensors import at_least_fp32, local_shard, outside_autocast, to_device
from precision_kit._torch_private import inside_backward, not_compiled
from precision_kit.optim.accumulation import Accumulation
from precision_kit.optim.guards import refusals


def _summed(loss: Tensor) -> Tensor:
    return local_shard(loss.detach()).sum(dtype=torch.float64)


def _times(value: Tensor, scale: Tensor | None) -> Tensor:
    return value if scale is None else at_least_fp32(value) * to_device(scale, value.device)


class _ScaledLoss(torch.autograd.Function):
    """Multiplies a loss by the loss scale, and tells the optimizers when its backward pass begins.

    The backward pass uses the scale in force when it runs, since a step may have changed it meanwhile.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, users: Sequence[Accumulation]) -> Tensor:
        ctx.users, ctx.loss = users, _summed(loss)
        scale = users[0].coming_scale(shared=len(users) > 1)
        return loss.clone() if scale is None else _times(loss, scale)

    @staticmethod
    @not_compiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        for user in ctx.users:
            passes = user.engine.passes
            if passes.reached is None:
                partners = [each for each in ctx.users if each is not user]
                root = ctx.next_functions[0][0] if user is ctx.users[0] else None
                passes.begin_inside_backward(user.own_pass(root, partners))
            elif user.scaler is not None and user.in_backward:
                raise ValueError(refusals.SCALED_TWICE)
            user.join_open_pass(ctx.loss)
        return _times(grad, ctx.users[0].scale), None


def scale(loss: Tensor, users: Sequence[Accumulation]) -> Tensor:
    """The loss times the scale that all of `users` share."""
    if users[0].scaler is not None and users[0] in getattr(loss.grad_fn, "users", ()):
        raise ValueError(refusals.SCALED_TWICE)
    for user in users:
        user.refuse_inside_step()  # On CUDA, the backward pass begins in another thread.
        user.engine.passes.close_failed()
    return _ScaledLoss.apply(loss if users[0].scaler is None else at_least_fp32(loss), users)


@outside_autocast()
def backward(accumulation: Accumulation, loss: Tensor, **kwargs: Any) -> None:
    passes = accumulation.engine.passes
    passes.close_failed()
    if passes.reached is not None and inside_backward():  # It is part of the pass round it.
        accumulation.join_open_pass(_summed(loss))
        with torch.enable_grad():
            _times(loss, accumulation.scale).backward(**kwargs)
        return
    with torch.enable_grad():
        root = torch.autograd.graph.get_gradient_edge(loss).node
    with passes.running(accumulation.own_pass(root)):
        accumulation.losses.append(_summed(loss))
        accumulation.in_backward = True
        try:
            with torch.enable_grad():
                scaled = _times(loss, accumulation.scale)
            scaled.backward(**kwargs)
        finally:
            accumulation.in_backward = False
