"""Which parameters are experts, and across which ranks their values differ."""

import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from precision_kit._masters import weight_of
from precision_kit._tensors import is_dtensor
from precision_kit.clipping.parameters import Parameters, unique_parameters
from precision_kit.distributed import get_world_size

_MARK = "_precision_kit_expert"


@dataclass(frozen=True)
class ExpertMark:
    """Across which ranks an expert's values differ.

    Attributes:
        unknown: Why the group is not known. If this is empty, a `group` of None is the default group.
        size: The size of the group, where another library's marker gives that and no more.
    """

    group: "dist.ProcessGroup | None" = None
    replica_group: "dist.ProcessGroup | None" = None
    unknown: str = ""
    on_mesh: bool = False
    size: int | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExpertMark":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        had_groups = self.group is not None or self.replica_group is not None
        lost = "its mark was pickled, and a process group cannot be" if had_groups else ""
        return ExpertMark, (None, None, self.unknown or lost)

    def ranks(self) -> int:
        """The size of the group. One that is not known is taken to be the default group."""
        return self.size or get_world_size(self.group)

    def resolve(self, expert_group: "dist.ProcessGroup | None") -> "dist.ProcessGroup | None":
        """The ranks that hold different values. None if no others do, or if a DTensor's mesh says so."""
        if self.on_mesh or self.size == 1:
            return None
        if expert_group is not None and self.size not in (None, expert_group.size()):
            raise ValueError(
                f"An expert has DeepSpeed's group_name='ep_size_{self.size}', but expert_group has "
                f"{expert_group.size()} ranks. Call mark_experts(layer, group) for each layer, with the "
                "group of that name."
            )
        for group in (self.group, expert_group):
            if group is not None:
                return group
        if self.unknown:
            raise ValueError(
                f"A parameter is an expert, but its process group is not known: {self.unknown}. "
                "Pass expert_group=, or call mark_experts(module, group)."
            )
        return dist.group.WORLD


class _MarkedModule:
    """Kept on a module that `mark_experts` was given, so that the mark outlasts its Parameter objects.

    `deepcopy`, `to_empty`, `load_state_dict(assign=True)` and FSDP2 all make new Parameters without
    their attributes. Every look-up therefore first marks the present parameters of each live module.
    """

    def __init__(self, module: nn.Module, mark: ExpertMark) -> None:
        self.module, self.mark = weakref.ref(module), mark
        _marked_modules[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _MarkedModule, (self.module(), self.mark)


_marked_modules: "weakref.WeakValueDictionary[int, _MarkedModule]" = weakref.WeakValueDictionary()


def _restore_marks() -> None:
    for marked in list(_marked_modules.values()):
        if (module := marked.module()) is not None:
            for param in module.parameters(recurse=False):
                param.__dict__.setdefault(_MARK, marked.mark)


def _foreign_marker(attributes: dict[str, Any]) -> str | None:
    if attributes.get("_tutel_expert") or attributes.get("skip_allreduce"):
        return "Tutel's marker"
    if attributes.get("dp_comm") == "none":
        return "FastMoE's dp_comm='none'"
    if not attributes.get("allreduce", True):
        return "DeepSpeed's or Megatron's allreduce=False"
    return None


def _mark_of(param: Tensor) -> ExpertMark | None:
    attributes = param.__dict__
    if _MARK in attributes:
        return attributes[_MARK]
    if is_dtensor(param) and "ep" in (param.device_mesh.mesh_dim_names or ()):  # type: ignore[attr-defined]
        return ExpertMark(on_mesh=True)
    if attributes.get("expert") or attributes.get("base_expert"):  # fairseq
        return ExpertMark()
    if (marker := _foreign_marker(attributes)) is None:
        return None
    named = re.fullmatch(r"ep_size_(\d+)", str(attributes.get("group_name")))  # DeepSpeed
    return ExpertMark(unknown=f"{marker} does not hold it", size=int(named[1]) if named else None)


def expert_marks(params: Sequence[Tensor]) -> list[ExpertMark | None]:
    """Each parameter's mark, or None where it is not an expert. A master has its weight's."""
    _restore_marks()
    return [_mark_of(weight_of(param)) for param in params]


def module_mark(module: nn.Module) -> ExpertMark | None:
    """The mark of a module that was marked whole, so that its own buffers belong to an expert too."""
    marked = module.__dict__.get(_MARK)
    # An int8 inference layer keeps the mark of the weight that its buffers have replaced.
    return module.__dict__.get("_buffers_expert_mark") if marked is None else marked.mark


def check_group(name: str, group: object) -> None:
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"{name} must be None or a ProcessGroup that this rank belongs to, got {group!r}: "
            "pass this rank's group from torch.distributed.new_group or DeviceMesh.get_group."
        )


def mark_experts(
    module_or_params: Parameters,
    group: "dist.ProcessGroup | None" = None,
    *,
    replica_group: "dist.ProcessGroup | None" = None,
) -> None:
    """Mark parameters as *experts*: under one name, each rank of `group` holds different values.

    Clipping, `AmpOptimizer`, `ExpertDataParallel` and checkpoints read the mark. Without it, they take such
    parameters for copies of each other.

    Args:
        module_or_params: A module, a parameter, or an iterable of parameters. Prefer the module, because
            its mark survives `deepcopy`, `to_empty` and `load_state_dict(assign=True)`.
        group: The ranks across which the experts are spread. By default they are spread across all.
        replica_group: The ranks that hold copies of this rank's experts, if there are any.

    Raises:
        ValueError: If there are no parameters to mark.

    Example:
        >>> layer = nn.ModuleDict({"router": nn.Linear(4, 2), "expert": nn.Linear(4, 4)})
        >>> pk.mark_experts(layer.expert)
        >>> pk.is_expert(layer.expert.weight), pk.is_expert(layer.router.weight)
        (True, False)
    """
    check_group("group", group)
    check_group("replica_group", replica_group)
    params = unique_parameters(module_or_params, "module_or_params")
    if not params:
        raise ValueError(
            f"mark_experts found no parameters in the {type(module_or_params).__name__} it was given: "
            "pass the module that holds the experts."
        )
    mark = ExpertMark(group, replica_group)
    for param in params:
        setattr(weight_of(param), _MARK, mark)
    if isinstance(module_or_params, nn.Module):
        for module in module_or_params.modules():
            module.__dict__[_MARK] = _MarkedModule(module, mark)


def is_expert(param: Tensor) -> bool:
    """Tell whether a parameter is an expert, which has different values on different ranks.

    Args:
        param: A parameter, or its fp32 master.

    Returns:
        True if `mark_experts`, fairseq, Tutel, FastMoE, DeepSpeed or Megatron has marked it, or if it is a
            DTensor on a mesh that has a dimension named "ep".
    """
    if not isinstance(param, Tensor):
        raise TypeError(f"is_expert takes one parameter, got {type(param).__name__}: pass module.weight.")
    return _mark_of(weight_of(param)) is not None or expert_marks([param])[0] is not None
