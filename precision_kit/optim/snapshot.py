"""Copies of what a step may change, for the steps that can only be judged after they have begun."""

import copy
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_kit._tensors import copy_, local_shards


class Values:
    """The values of some parameters."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self.params, self._saved = params, [param.detach().clone() for param in params]

    @torch.no_grad()
    def distance(self) -> float:
        """How far the element that has moved the most is from its saved value. This waits for the device."""
        pairs = zip(local_shards(self.params), local_shards(self._saved), strict=True)
        gaps = [(now - old).abs().nan_to_num(torch.inf).masked_fill(now == old, 0) for now, old in pairs]
        return max((float(gap.max()) for gap in gaps if gap.numel()), default=0.0)

    def restore(self) -> None:
        copy_(self.params, self._saved)


class State:
    """The state of some optimizers, their groups' settings, and the counters among their attributes."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._same = {id(p): p for each in optimizers for group in each.param_groups for p in group["params"]}
        self._states = [
            (each.state, copy.deepcopy(dict(each.state), dict(self._same))) for each in optimizers
        ]
        self._groups = [(group, dict(group)) for each in optimizers for group in each.param_groups]
        self._numbers: list[tuple[dict[str, Any], dict[str, Any]]] = [
            (
                vars(each),
                {key: value for key, value in vars(each).items() if isinstance(value, numbers.Number)},
            )
            for each in optimizers
        ]

    def restore(self) -> None:
        for state, saved in self._states:
            state.clear()
            state.update(copy.deepcopy(saved, dict(self._same)))
        for group, settings in self._groups:
            group.clear()
            group.update(settings)
        for attributes, values in self._numbers:
            attributes.update(values)
