"""Keeps a save from losing the experts of other ranks."""

import collections
import datetime
import os
from pathlib import Path

import torch.distributed as dist
from torch import nn

from precision_kit._torch_private import default_store
from precision_kit.clipping.experts import expert_marks, module_mark

_WAIT = datetime.timedelta(seconds=30)
_saves: collections.Counter[tuple[int, ...]] = collections.Counter()  # By the ranks that made them together.


def expert_ranks(model: nn.Module) -> tuple[int, ...]:
    """The ranks, this one too, over which the model's experts are spread. Empty if they are not."""
    marks = {*expert_marks(list(model.parameters())), *map(module_mark, model.modules())}
    groups = [
        mark.group or dist.group.WORLD
        for mark in marks
        if mark and mark.ranks() > 1 and dist.is_initialized()
    ]
    return tuple(sorted({rank for group in groups for rank in dist.get_process_group_ranks(group)}))


def check_own_path(model: nn.Module, path: Path) -> None:
    """Raise unless each rank with other experts is saving too, to another path.

    They meet in the store, because a collective would hang if only one rank were saving.
    """
    if not (ranks := expert_ranks(model)):
        return
    store, keys = default_store(), {r: f"precision_kit/save_int8/{ranks}/{_saves[ranks]}/{r}" for r in ranks}
    store.set(keys[dist.get_rank()], os.path.realpath(path))
    try:
        store.wait(list(keys.values()), _WAIT)
    except RuntimeError:
        store.delete_key(keys[dist.get_rank()])
        problem = f"not all of them began to save within {_WAIT.seconds} seconds"
    else:
        _saves[ranks] += 1
        if len({store.get(key) for key in keys.values()}) == len(ranks):
            return
        problem = "some of them save to the same path"
    raise ValueError(
        f"Cannot save {path}: the model's experts are spread over {len(ranks)} ranks, and {problem}, so "
        "experts would be lost. Call save_int8 on every rank, each with its own path, or use save_checkpoint."
    )
