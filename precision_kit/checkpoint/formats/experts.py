"""Where a rank's experts lie in their group."""

from typing import Any

import torch.distributed as dist

from precision_kit._tensors import is_dtensor
from precision_kit._wrappers import ModelNames
from precision_kit.clipping.experts import ExpertMark, expert_marks, module_mark
from precision_kit.distributed import get_rank, get_world_size
from precision_kit.optim.amp_optimizer import expert_group_of

Experts = dict[str, tuple[int, int]]  # By clean name: this rank's place in the expert group, and its size.


def _position(tensor: Any, mark: ExpertMark, expert_group: Any) -> tuple[int, int] | None:
    if mark.on_mesh:
        return None
    # An unknown group is taken to be all ranks, which loses nothing.
    group = mark.group or expert_group or dist.group.WORLD
    if is_dtensor(tensor):
        mesh = tensor.device_mesh.mesh.flatten().tolist()
        if set(dist.get_process_group_ranks(group)) <= set(mesh):
            return None
    return (get_rank(group), get_world_size(group)) if get_world_size(group) > 1 else None


def expert_positions(names: ModelNames, optimizer: Any) -> Experts:
    """The tensors that have one name on several ranks but other values on each.

    An expert whose marker names no group is placed by the `expert_group` of `optimizer`, as in its step.
    """
    if get_world_size() == 1:
        return {}
    params = names.parameters
    marked = dict(
        zip(params, zip(params.values(), expert_marks(list(params.values())), strict=True), strict=True)
    )
    for prefix, module in names.model.named_modules(remove_duplicate=False):
        for name, buffer in module.named_buffers(prefix, recurse=False, remove_duplicate=False):
            marked[names.clean(name)] = buffer, module_mark(module)
    group = expert_group_of(optimizer)
    positions = {name: _position(tensor, mark, group) for name, (tensor, mark) in marked.items() if mark}
    return {name: position for name, position in positions.items() if position}


def names_expert_groups(names: ModelNames) -> bool:
    """Whether the marker of every expert in the model says in which group it lies."""
    marks = expert_marks(list(names.parameters.values()))
    return all(mark.on_mesh or mark.group is not None for mark in marks if mark)
