"""How a list of parameters is spread over the ranks. It depends on no gradient, so ranks agree on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor

from precision_kit._tensors import is_dtensor
from precision_kit.clipping.experts import ExpertMark, check_group, expert_marks
from precision_kit.distributed import get_world_size

Ranks = frozenset[int]


@dataclass
class Layout:
    """Which all-reduces the norm needs, and what each one sums.

    Attributes:
        parts: Positions of the parameters that count, keyed by the groups across which they differ.
        groups: Every group that the parameters span, replicas included, in the order of the all-reduces.
        stage_group: The ranks that hold the other pipeline stages, across which the last all-reduce runs.
    """

    parts: dict[frozenset[Ranks], list[int]] = field(default_factory=dict)
    groups: dict[Ranks, "dist.ProcessGroup"] = field(default_factory=dict)
    stage_group: "dist.ProcessGroup | None" = None

    @property
    def spans_ranks(self) -> bool:
        return bool(self.groups) or self.stage_group is not None

    def _join(self, group: "dist.ProcessGroup | None") -> set[Ranks]:
        if group is None or group.size() == 1:
            return set()
        ranks = frozenset(dist.get_process_group_ranks(group))
        self.groups.setdefault(ranks, group)
        return {ranks}

    def _spread(
        self, sharding: Any, mark: ExpertMark | None, expert_group: "dist.ProcessGroup | None"
    ) -> frozenset[Ranks]:
        """Join the groups of one kind of parameter, and return those across which its values differ."""
        differs: set[Ranks] = set()
        if sharding is not None and sharding[0].get_coordinate() is not None:
            mesh, placements = sharding
            for dimension, placement in enumerate(placements):
                joined = self._join(mesh.get_group(dimension))
                if not placement.is_replicate():
                    differs |= joined
        if mark is not None:
            differs |= self._join(mark.resolve(expert_group))
            self._join(mark.replica_group)
        # A sum over a group already covers each group inside it.
        differs = {ranks for ranks in differs if not any(ranks < other for other in differs)}
        if any(len(one & other) > 1 for one in differs for other in differs - {one}):
            raise ValueError(
                f"An expert's group and its mesh overlap in part (ranks {[sorted(r) for r in differs]}), so "
                "some shards would count twice. Mark it with the group that its mesh does not cover."
            )
        return frozenset(differs)


def check_layout_options(experts: str, expert_group: object, stage_group: object) -> None:
    if experts not in ("include", "exclude"):
        raise ValueError(f"experts must be 'include' or 'exclude', got {experts!r}.")
    check_group("expert_group", expert_group)
    check_group("stage_group", stage_group)


def _data_parallel_ranks(mesh: Any, placements: Sequence[Any]) -> set[int]:
    """This rank's peers along a mesh's leading dimensions, which are the ones that `fully_shard` adds."""
    ranks: set[int] = set()
    for dimension, placement in enumerate(placements):
        ranks.update(dist.get_process_group_ranks(mesh.get_group(dimension)))
        if not placement.is_replicate():
            break
    return ranks


def _refuse_unmarked_experts(shardings: Sequence[Any]) -> None:
    """Raise if some parameters lie on a mesh that leaves out data-parallel ranks.

    Their gradients are not averaged with those ranks, so they are probably experts that lost their mark.
    """
    shardings = [(mesh, placements) for mesh, placements in shardings if mesh.get_coordinate() is not None]
    peers = [_data_parallel_ranks(*sharding) for sharding in shardings]
    for mesh, _ in shardings:
        ranks = mesh.mesh.flatten().tolist()
        if missing := set().union(*peers).difference(ranks):
            raise ValueError(
                f"Some parameters are sharded over ranks {ranks} only, and others over {sorted(missing)} "
                "too, so each rank would clip by another norm. The first look like experts: fully_shard "
                "drops markers such as param.expert. Call mark_experts(module, group) on their module."
            )


def _plan(
    params: Sequence[Tensor],
    marks: Sequence[ExpertMark | None],
    experts: str,
    expert_group: "dist.ProcessGroup | None",
) -> Layout:
    layout, alone = Layout(), get_world_size() == 1
    if not alone and expert_group is not None:  # Joined even by a rank that holds no expert.
        layout.parts[frozenset(layout._join(expert_group))] = []
    spreads: dict[tuple[Any, ExpertMark | None], frozenset[Ranks]] = {}
    for position, (param, mark) in enumerate(zip(params, marks, strict=True)):
        sharding = (param.device_mesh, param.placements) if is_dtensor(param) else None  # type: ignore[attr-defined]
        if (sharding, mark) not in spreads:
            spreads[sharding, mark] = frozenset() if alone else layout._spread(sharding, mark, expert_group)
        if mark is None or experts == "include":
            layout.parts.setdefault(spreads[sharding, mark], []).append(position)
    unmarked = [sharding for sharding, mark in spreads if sharding is not None and mark is None]
    if len({mesh for mesh, _ in unmarked}) > 1:
        _refuse_unmarked_experts(unmarked)
    return layout


def plan_layout(
    params: Sequence[Tensor],
    experts: str = "include",
    expert_group: "dist.ProcessGroup | None" = None,
    stage_group: "dist.ProcessGroup | None" = None,
) -> Layout:
    """The layout for the norm of the whole model. The arguments are `clip_grad_norm_`'s."""
    if get_world_size() == 1 and experts == "include":
        return Layout({frozenset(): list(range(len(params)))})
    layout = _plan(params, expert_marks(params), experts, expert_group)
    if stage_group is not None and stage_group.size() > 1:
        layout.stage_group = stage_group
    return layout


def plan_overflow_layout(params: Sequence[Tensor]) -> Layout:
    """A layout that only tells whether the norm is finite. For that, all ranks can stand for any group."""
    if get_world_size() == 1:
        return plan_layout(params)
    marks = [ExpertMark() if mark and mark.unknown else mark for mark in expert_marks(params)]
    return _plan(params, marks, "include", None)
