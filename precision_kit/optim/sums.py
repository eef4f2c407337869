"""Sums the gradients of micro-batches in fp32, where autograd would sum them in half precision.

From the second backward pass on, each weight that has a master also has an fp32 total, and its `.grad` is
that total, rounded. `.grad` stays the truth: the step reads it, and a total follows whatever is done to it.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from precision_kit._tensors import (
    HALF_DTYPES,
    copy_,
    is_capturing,
    is_dtensor,
    local_shard,
    multiply_,
    take_changes_,
)
from precision_kit._torch_private import fsdp_groups, version_of
from precision_kit._warnings import warn_caller
from precision_kit.distributed import get_world_size


def _is_summable(grad: Tensor | None) -> bool:
    return grad is None or (grad.layout == torch.strided and not grad.requires_grad)


def _gradients(weights: Sequence[Tensor]) -> list[Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]


class Fp32Sums:
    """The totals of one accumulation.

    Under DDP a total is this rank's own, even if every pass is averaged: `.grad` is then the average of
    the ranks' rounded totals. Adding to that average instead would round the sum in every pass.
    """

    def __init__(self) -> None:
        self._totals: dict[Tensor, Tensor] = {}  # By weight.
        self._averages: dict[Tensor, Tensor] = {}  # On several ranks: `.grad` as the last pass left it.
        self._warned = self._captured = False

    def clear(self) -> None:
        self._totals, self._averages = {}, {}

    def multiply_(self, factor: Tensor) -> None:
        """Keep up with gradients that were all multiplied by `factor`."""
        multiply_([*self._totals.values(), *self._averages.values()], factor)

    @contextlib.contextmanager
    def adding(self, weights: Sequence[Tensor], first: bool) -> Iterator[None]:
        """Sum in fp32 the gradients of the backward pass in this block. A step's `first` needs no sum."""
        weights = [weight for weight in weights if weight.requires_grad and weight.dtype in HALF_DTYPES]
        sharded = [weight for weight in weights if is_dtensor(weight)]
        if sharded:
            sharded = self._summed_by_us(sharded)
        if first or not _gradients(weights):
            self.clear()
            yield
            return
        if self._captured != is_capturing(
            weights[0].device
        ):  # A graph must not write to memory that we free.
            self._captured = not self._captured
            self.clear()
        plain = [weight for weight in weights if not is_dtensor(weight) and _is_summable(weight.grad)]
        sharded = [weight for weight in sharded if weight.grad is not None and _is_summable(weight.grad)]
        self._follow_gradients([*plain, *sharded])
        with self._adding_in_hooks(plain), self._adding_afterwards(sharded):
            yield

    def _summed_by_us(self, sharded: Sequence[Tensor]) -> list[Tensor]:
        """Leave out what FSDP2 sums for itself, or is still reducing when the pass ends."""
        remaining = dict.fromkeys(sharded)
        for group in fsdp_groups():
            theirs = [] if group.reduces and group.finishes else [p for p in group.params if p in remaining]
            for param in theirs:
                del remaining[param]
            if theirs and not group.reduces and group.reduce_dtype != torch.float32 and not self._warned:
                self._warned = True
                warn_caller(
                    "With its gradient sync off, FSDP2 sums micro-batches itself, here in half precision, "
                    "which loses small gradients. Pass fully_shard "
                    "mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32)."
                )
        return list(remaining)

    @torch.no_grad()
    def _follow_gradients(self, weights: Sequence[Tensor]) -> None:
        """Give each weight a total that stands for its gradient as it is now."""
        totals, self._totals = self._totals, {}
        fresh: list[Tensor] = []
        rounded: list[Tensor] = []
        averaged: list[Tensor] = []
        for weight in weights:
            if weight.grad is None:  # Another rank may have one, which an average will bring here.
                self._totals[weight] = torch.zeros_like(weight, dtype=torch.float32)
            elif weight not in totals or totals[weight].shape != local_shard(weight.grad).shape:
                self._totals[weight] = torch.empty_like(local_shard(weight.grad), dtype=torch.float32)
                fresh.append(weight)
            else:
                self._totals[weight] = totals[weight]
                (averaged if weight in self._averages else rounded).append(weight)
        copy_(self._totals_of(fresh), _gradients(fresh))
        take_changes_(self._totals_of(rounded), _gradients(rounded))
        take_changes_(self._totals_of(averaged), _gradients(averaged), [self._averages[w] for w in averaged])

    def _totals_of(self, weights: Sequence[Tensor]) -> list[Tensor]:
        return [self._totals[weight] for weight in weights]

    @torch.no_grad()
    def _add(self, weight: Tensor, reached: set[Tensor], grads: Sequence[Tensor | None]) -> object:
        """Runs before autograd adds `grads[0]` to `weight.grad`, and so before DDP reads the sum."""
        (new,), total = grads, self._totals.get(weight)
        if new is None or total is None:
            return None
        reached.add(weight)
        if not _is_summable(new) or not _is_summable(weight.grad):
            del self._totals[weight]
        elif weight.grad is None:
            total.copy_(new)
        else:
            weight.grad.copy_(total.add_(new))
            return (new.new_zeros(()).expand_as(new),)
        return None

    @contextlib.contextmanager
    def _adding_in_hooks(self, weights: Sequence[Tensor]) -> Iterator[None]:
        reached: set[Tensor] = set()
        with contextlib.ExitStack() as stack:
            if get_world_size() > 1:
                stack.enter_context(self._offering_own_totals(weights, reached))
            with torch.enable_grad():
                accumulators = [get_gradient_edge(weight).node for weight in weights]
            for weight, node in zip(weights, accumulators, strict=True):
                stack.enter_context(node.register_prehook(functools.partial(self._add, weight, reached)))
            yield

    @torch.no_grad()
    def _remember_averages(self, weights: Sequence[Tensor]) -> None:
        weights = [weight for weight in weights if weight.grad is not None and weight in self._totals]
        known = self._averages
        self._averages = {w: known[w] if w in known else torch.empty_like(w) for w in weights}
        copy_(list(self._averages.values()), _gradients(weights))

    @contextlib.contextmanager
    def _offering_own_totals(self, weights: Sequence[Tensor], reached: set[Tensor]) -> Iterator[None]:
        """For a pass in which DDP may average, put this rank's own totals back in the gradients.

        The average needs that total even for a weight that the pass does not reach on this rank.
        """
        self._remember_averages(weights)
        offered = list(self._averages)
        copy_(_gradients(offered), self._totals_of(offered))
        versions = [(grad, version_of(grad)) for grad in _gradients(offered)]
        try:
            yield
        finally:
            for weight, (grad, version) in zip(offered, versions, strict=True):
                idle = weight not in reached and weight.grad is grad and version_of(grad) == version
                if idle and weight in self._totals:  # If no average was taken, the earlier one holds.
                    untouched = (grad == self._totals[weight].to(grad.dtype)).all()
                    torch.where(untouched, self._averages[weight], grad, out=grad)
            self._remember_averages(weights)

    @contextlib.contextmanager
    def _adding_afterwards(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """Set sharded gradients aside for a pass, and then add the new ones to their fp32 totals.

        Otherwise FSDP2 would add to them by itself, in half precision.
        """
        aside = _gradients(weights)
        for weight in weights:
            weight.grad = None
        try:
            yield
        except GeneratorExit:  # The pass failed long ago, and the gradients may have been cleared since.
            weights, aside = [], []
            raise
        finally:
            self._add_new_gradients(weights, aside)

    @torch.no_grad()
    def _add_new_gradients(self, weights: Sequence[Tensor], aside: Sequence[Tensor]) -> None:
        summed = []
        for weight, earlier in zip(weights, aside, strict=True):
            if weight not in self._totals:  # `zero_grad` ran meanwhile.
                continue
            if weight.grad is None:
                weight.grad = earlier
            elif weight.grad.placements == earlier.placements:  # type: ignore[attr-defined]
                self._totals[weight].add_(local_shard(weight.grad))
                summed.append(weight)
            else:  # One is a partial sum, and the other was redistributed for a norm.
                weight.grad = weight.grad + earlier
                del self._totals[weight]
        copy_(_gradients(summed), self._totals_of(summed))
