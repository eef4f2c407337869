"""Lets an optimizer's step hooks read and edit the model's weights, while the step itself updates masters."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch.optim import Optimizer

from precision_kit._masters import masters_among, optimizer_params, weights_of
from precision_kit._tensors import copy_, take_changes_
from precision_kit._torch_private import own_step_hooks, run_post_hook_first
from precision_kit.optim.masters.copies import write_weights


@contextlib.contextmanager
def weights_follow_hooks(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """In this block a post-hook finds the weights updated, and a hook's edit of them is kept."""
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            if any(own_step_hooks(optimizer)):
                _surround_hooks(optimizer, stack)
        yield


def _surround_hooks(optimizer: Optimizer, stack: contextlib.ExitStack) -> None:
    if not (masters := masters_among(optimizer_params(optimizer))):
        return
    weights, (before, after) = weights_of(masters), own_step_hooks(optimizer)
    shown = [weight.detach().clone() for weight in weights]  # Only values tell of an edit through `.data`.

    def take_edits(*_: object) -> None:
        take_changes_(masters, weights, shown)
        copy_(shown, weights)

    def show_update(*_: object) -> None:
        write_weights(masters)
        copy_(shown, weights)

    if before:
        stack.enter_context(optimizer.register_step_pre_hook(torch.no_grad()(take_edits)))
    if after:
        run_post_hook_first(optimizer, stack.enter_context(optimizer.register_step_post_hook(show_update)))
        stack.enter_context(optimizer.register_step_post_hook(torch.no_grad()(take_edits)))
