"""Sums the gradients of micro-batches in fp32, where autograd would sum them in half precision.

From the second backward pass on, each half weight has an fp32 total, and its `.grad` is
that total, rounded. `.grad` stays the truth: the step reads it, and a total follows whatever is done to it.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from precision_kit._tensors import (
    HALF_DTYPES,
    PLAIN_TYPES,
    copy_,
    gradients_of,
    is_capturing,
    is_dtensor,
    local_shard,
    multiply_,
    take_changes_,
)
from precision_kit._torch_private import FsdpGroup, version_of
from precision_kit.distributed import get_world_size
from precision_kit.optim.compact import remainders

# The ids of the weights in a pass that is being summed. A second optimizer of theirs must not add it again.
_claimed: set[int] = set()


def _is_summable(grad: Tensor | None) -> bool:
    return grad is None or (grad.layout == torch.strided and not grad.requires_grad)


def _layout(grad: Tensor) -> object:
    return getattr(grad, "placements", None)


class Fp32Sums:
    """The totals of one accumulation.

    Under DDP a total is this rank's own, even if every pass is averaged: `.grad` is then the average of
    the ranks' rounded totals. Adding to that average instead would round the sum in every pass.

    Attributes:
        lean: The ids of the weights that keep only a half remainder beside `.grad`, if there is one rank.
        lean_size: How many elements those have.
    """

    def __init__(self) -> None:
        self._totals: dict[Tensor, Tensor] = {}  # By weight.
        self._averages: dict[Tensor, Tensor] = {}  # On several ranks: `.grad` as the last pass left it.
        self._remainders: dict[Tensor, Tensor] = {}
        self._hooked_lean: set[Tensor] = set()  # During a pass.
        self.lean: Collection[int] = ()
        self.lean_size = 0
        self._captured = False
        self._hook_later: Callable[[Tensor], None] | None = None  # Set during a pass.

    def clear(self) -> None:
        self._totals, self._averages, self._remainders = {}, {}, {}

    def multiply_(self, factor: Tensor) -> None:
        """Keep up with gradients that were all multiplied by `factor`."""
        multiply_([*self._totals.values(), *self._averages.values()], factor)

    @contextlib.contextmanager
    def adding(self, weights: Sequence[Tensor], first: bool, fsdp: Sequence[FsdpGroup]) -> Iterator[None]:
        """Sum in fp32 the gradients of the backward pass in this block. A step's `first` needs no sum."""
        for group in fsdp:
            group.widen_unreduced_sums()
        halves = [weight for weight in weights if weight.requires_grad and weight.dtype in HALF_DTYPES]
        weights = [weight for weight in halves if id(weight) not in _claimed]
        ids, reached = set(map(id, weights)), set[Tensor]()
        with contextlib.ExitStack() as stack:
            _claimed.update(ids)
            stack.callback(_claimed.difference_update, ids)
            if weights and self._captured != is_capturing(weights[0].device):
                self._captured = not self._captured  # A graph must not write to memory that we free.
                self.clear()
            if first or not gradients_of(weights):
                self.clear()
            else:
                summable = [weight for weight in weights if _is_summable(weight.grad)]
                sharded = [w for w in summable if type(w) not in PLAIN_TYPES and is_dtensor(w)]
                plain = [w for w in summable if type(w) in PLAIN_TYPES or not is_dtensor(w)]
                sharded = [weight for weight in sharded if weight.grad is not None]
                self.follow_gradients([*(w for w in plain if not self._is_lean(w)), *sharded])
                if get_world_size() > 1:
                    stack.enter_context(self._offering_own_totals(plain, reached))
                for weight in plain:
                    self._hook(stack, reached, weight)
                stack.enter_context(self._adding_afterwards(sharded, fsdp))
            if len(weights) == len(halves):
                self._hook_later = functools.partial(self._hook, stack, reached)
                stack.callback(setattr, self, "_hook_later", None)
            yield

    def _is_lean(self, weight: Tensor) -> bool:
        return id(weight) in self.lean and get_world_size() == 1

    def _hook(self, stack: contextlib.ExitStack, reached: set[Tensor], weight: Tensor) -> None:
        with torch.enable_grad():
            node = get_gradient_edge(weight).node
        add = functools.partial(self._add, weight, reached)
        if self._is_lean(weight):
            add = functools.partial(self._add_lean, weight)
            self._hooked_lean.add(weight)
            stack.callback(self._hooked_lean.discard, weight)
        stack.enter_context(node.register_prehook(add))
        stack.callback(id, node)  # Keeps the node, and so the hook, for the length of the pass.

    def reached_again(self, leaf: Tensor) -> None:
        """From a leaf's hook: nested passes are about to add to its gradient a second time in this one."""
        grad = leaf.grad
        if self._hook_later is None or leaf in self._totals or leaf.dtype not in HALF_DTYPES:
            return
        if grad is not None and _is_summable(grad) and not is_dtensor(grad) and leaf not in self._hooked_lean:
            if not self._is_lean(leaf):
                self._totals[leaf] = grad.float()
            self._hook_later(leaf)

    @torch.no_grad()
    def follow_gradients(self, weights: Sequence[Tensor]) -> None:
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
        copy_(self._totals_of(fresh), gradients_of(fresh))
        take_changes_(self._totals_of(rounded), gradients_of(rounded))
        take_changes_(
            self._totals_of(averaged), gradients_of(averaged), [self._averages[w] for w in averaged]
        )

    def has_total(self, weight: Tensor) -> bool:
        return weight in self._totals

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

    @torch.no_grad()
    def _add_lean(self, weight: Tensor, grads: Sequence[Tensor | None]) -> object:
        (new,), grad = grads, weight.grad
        if new is None:
            return None
        if grad is None or grad.dtype not in HALF_DTYPES or not _is_summable(new) or not _is_summable(grad):
            self._remainders.pop(weight, None)
            return None
        if weight not in self._remainders:
            self._remainders[weight] = remainders.new_remainder(grad)
        remainders.add_(grad, self._remainders[weight], new, self.lean_size)
        return (new.new_zeros(()).expand_as(new),)

    @torch.no_grad()
    def _remember_averages(self, weights: Sequence[Tensor]) -> None:
        weights = [weight for weight in weights if weight.grad is not None and weight in self._totals]
        known = self._averages
        self._averages = {w: known[w] if w in known else torch.empty_like(w) for w in weights}
        copy_(list(self._averages.values()), gradients_of(weights))

    @contextlib.contextmanager
    def _offering_own_totals(self, weights: Sequence[Tensor], reached: set[Tensor]) -> Iterator[None]:
        """For a pass in which DDP may average, put this rank's own totals back in the gradients.

        The average needs that total even for a weight that the pass does not reach on this rank.
        """
        self._remember_averages(weights)
        offered = list(self._averages)
        copy_(gradients_of(offered), self._totals_of(offered))
        versions = [(grad, version_of(grad)) for grad in gradients_of(offered)]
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
    def _adding_afterwards(self, weights: Sequence[Tensor], fsdp: Sequence[FsdpGroup]) -> Iterator[None]:
        """Set sharded gradients aside for a pass, and then add the new ones to their fp32 totals.

        Otherwise FSDP2 would add to them by itself, in half precision.
        """
        aside = gradients_of(weights)
        for weight in weights:
            weight.grad = None
        try:
            yield
        finally:
            for group in fsdp if weights else ():
                group.wait_for_reduction()
            self.add_new_gradients(weights, aside)

    @torch.no_grad()
    def add_new_gradients(self, weights: Sequence[Tensor], aside: Sequence[Tensor]) -> None:
        """Add to each weight's new gradient the one that was set `aside` after `follow_gradients`."""
        summed = []
        for weight, earlier in zip(weights, aside, strict=True):
            if weight not in self._totals:  # `zero_grad` ran meanwhile.
                continue
            if weight.grad is None:
                weight.grad = earlier
            elif _is_summable(weight.grad) and _layout(weight.grad) == _layout(earlier):
                self._totals[weight].add_(local_shard(weight.grad))
                summed.append(weight)
            else:  # One is a partial sum, and the other was redistributed for a norm.
                weight.grad = earlier + weight.grad
                del self._totals[weight]
        copy_(gradients_of(summed), self._totals_of(summed))
