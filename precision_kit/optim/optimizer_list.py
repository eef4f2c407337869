"""Several optimizers with the groups, the state and the state dict of one."""

import itertools
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from torch.optim import Optimizer

from precision_kit._masters import optimizer_params, weights_of
from precision_kit._torch_private import state_dict_hooks

# The entry of the state dict that holds, for each optimizer, whatever belongs to no parameter or group.
_REST = "optimizers"
_ADDED_BY_LOAD = {"differentiable"}  # torch puts it in `defaults`, though no group may have it.


class _JointState(MutableMapping[Any, Any]):
    """A live view of all the optimizers' `state`."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._owners: dict[int, tuple[Any, Optimizer]] = {}  # By the id of a parameter, which it keeps alive.

    def _state_with(self, key: Any) -> Any:
        for optimizer in self._optimizers:
            if key in optimizer.state:
                return optimizer.state
        owner = self._owners.get(id(key))
        if owner is None:  # It is new, or no parameter at all.
            self._owners.clear()
            for optimizer in self._optimizers:
                params = optimizer_params(optimizer)
                self._owners.update({id(each): (each, optimizer) for each in (*params, *weights_of(params))})
            owner = self._owners.get(id(key))
        if owner is not None:
            return owner[1].state
        raise KeyError("None of the optimizers has this parameter.")

    def __getitem__(self, key: Any) -> Any:
        return self._state_with(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._state_with(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._state_with(key)[key]

    def __contains__(self, key: object) -> bool:
        return any(key in optimizer.state for optimizer in self._optimizers)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(optimizer.state for optimizer in self._optimizers)

    def __len__(self) -> int:
        return sum(len(optimizer.state) for optimizer in self._optimizers)


def _keys(groups: Sequence[Mapping[str, Any]]) -> list[Any]:
    return [key for group in groups for key in group["params"]]


def _renumbered(groups: Sequence[Mapping[str, Any]], state: Mapping[Any, Any], first: int) -> dict[str, Any]:
    """The state dict of these groups alone, with their parameters numbered from `first`."""
    numbers = {key: number for number, key in enumerate(_keys(groups), first)}
    return {
        "state": {number: state[key] for key, number in numbers.items() if key in state},
        "param_groups": [{**group, "params": [numbers[key] for key in group["params"]]} for group in groups],
    }


class OptimizerList(Optimizer):
    """Lists the groups of `optimizers` in order. The step engine steps them one by one."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.__setstate__({"optimizers": tuple(optimizers)})

    optimizers: tuple[Optimizer, ...]

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers}

    def __repr__(self) -> str:
        return repr(list(self.optimizers))

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        for optimizer, own in zip(self.optimizers, self._assign_params(groups), strict=True):
            optimizer.param_groups = own

    @property
    def state(self) -> Any:  # type: ignore[override]
        return vars(self).setdefault("_state", _JointState(self.optimizers))

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The settings that all the optimizers have, with the first one's values."""
        first, *others = (optimizer.defaults for optimizer in self.optimizers)
        return {name: value for name, value in first.items() if all(name in other for other in others)}

    def _assign_params(self, groups: Sequence[dict[str, Any]]) -> list[list[dict[str, Any]]]:
        ours, theirs = ([len(group["params"]) for group in each] for each in (self.param_groups, groups))
        if ours != theirs:
            raise ValueError(
                f"These optimizers have groups of {ours} parameters, not of {theirs}. Build the same "
                "optimizers, in the same order."
            )
        remaining = iter(groups)
        return [[next(remaining) for _ in optimizer.param_groups] for optimizer in self.optimizers]

    def _check_order(self, optimizer: Optimizer, saved: Sequence[Mapping[str, Any]]) -> None:
        for group in saved:
            fitting = [
                each for each in self.optimizers if each.defaults.keys() - _ADDED_BY_LOAD <= group.keys()
            ]
            if fitting and optimizer not in fitting:
                raise ValueError(
                    f"The state has a group of {type(fitting[0]).__name__}'s where this list has "
                    f"{type(optimizer).__name__}. Build the same optimizers, in the same order."
                )

    def state_dict(self) -> dict[str, Any]:
        """The state dict that one optimizer with all these groups would have."""
        for hook in state_dict_hooks(self, "state_dict_pre"):
            hook(self)
        joint: dict[str, Any] = {"state": {}, "param_groups": []}
        rests = []
        for optimizer in self.optimizers:
            rest = dict(optimizer.state_dict())
            if not {"state", "param_groups"} <= rest.keys():
                raise ValueError(
                    f"{type(optimizer).__name__}'s state dict has no 'state' and 'param_groups', so it "
                    "cannot be joined to the others'. Save each of .optimizers, and .scaler."
                )
            groups, state = rest.pop("param_groups"), rest.pop("state")
            own = _renumbered(groups, state, len(_keys(joint["param_groups"])))
            joint["state"].update(own["state"])
            joint["param_groups"] += own["param_groups"]
            listed = set(_keys(groups))
            unlisted = {key: value for key, value in state.items() if key not in listed}
            rests.append({**rest, "state": unlisted} if unlisted else rest)
        if any(rests):
            joint[_REST] = rests
        for hook in state_dict_hooks(self, "state_dict_post"):
            joint = hook(self, joint) or joint
        return joint

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = dict(state_dict)
        for hook in state_dict_hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, state_dict) or state_dict
        rests = state_dict.get(_REST) or [{}] * len(self.optimizers)
        shares = list(
            zip(self.optimizers, self._assign_params(state_dict["param_groups"]), rests, strict=True)
        )
        for optimizer, groups, _ in shares:
            self._check_order(optimizer, groups)
        for optimizer, groups, rest in shares:
            own = _renumbered(groups, state_dict["state"], 0)
            optimizer.load_state_dict({**rest, **own, "state": {**rest.get("state", {}), **own["state"]}})
        for hook in state_dict_hooks(self, "load_state_dict_post"):
            hook(self)
