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
    """
    Attributes:
        parts: Positions of the parameters that count, keyed by the groups across which they differ.
        groups: Every group that the parameters span, replicas included, in the order of the all-reduces.
    """

    parts: dict[frozenset[Ranks], list[int]] = field(default_factory=dict)
    groups: dict[Ranks, "dist.ProcessGroup"] = field(default_factory=dict)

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


def check_expert_options(experts: str, expert_group: object) -> None:
    if experts not in ("include", "exclude"):
        raise ValueError(f"experts must be 'include' or 'exclude', got {experts!r}.")
    check_group("expert_group", expert_group)


def plan_layout(params: Sequence[Tensor], experts: str, expert_group: "dist.ProcessGroup | None") -> Layout:
    layout, alone = Layout(), get_world_size() == 1
    if alone and experts == "include":
        layout.parts[frozenset()] = list(range(len(params)))
        return layout
    if not alone and expert_group is not None:  # Joined even by a rank that holds no expert.
        layout.parts[frozenset(layout._join(expert_group))] = []
    spreads: dict[object, frozenset[Ranks]] = {}
    for position, (param, mark) in enumerate(zip(params, expert_marks(params), strict=True)):
        sharding = (param.device_mesh, param.placements) if is_dtensor(param) else None  # type: ignore[attr-defined]
        if (sharding, mark) not in spreads:
            spreads[sharding, mark] = frozenset() if alone else layout._spread(sharding, mark, expert_group)
        if mark is None or experts == "include":
            layout.parts.setdefault(spreads[sharding, mark], []).append(position)
    return layout
