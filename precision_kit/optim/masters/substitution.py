"""Puts masters wherever an optimizer holds their weights, and lets a weight find its master's state."""

import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from precision_kit._masters import weight_of
from precision_kit._tensors import HALF_DTYPES


def _optimizers_in(value: object, seen: set[int]) -> Iterator[Optimizer]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Optimizer):
        yield value
        value = [item for name, item in vars(value).items() if name not in ("state", "param_groups")]
    if isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _optimizers_in(item, seen)


def with_nested(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and all those that it holds, directly or in containers."""
    return list(_optimizers_in(optimizer, set()))


def check_replaceable(optimizer: Optimizer, weights: Collection[Tensor]) -> None:
    """Raise if a nested optimizer lists one of `weights` in a group that it does not share."""
    shared, ids = {id(group["params"]) for group in optimizer.param_groups}, set(map(id, weights))
    for nested in with_nested(optimizer):
        lists = [group["params"] for group in nested.param_groups if id(group["params"]) not in shared]
        if any(id(param) in ids for params in lists for param in params):
            raise ValueError(
                f"{type(optimizer).__name__} updates its parameters through another optimizer, which would "
                "never see fp32 masters. Pass AmpOptimizer the inner optimizers as a list, keep the model's "
                "weights in fp32, or pass master_weights=False."
            )


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF_DTYPES else value


def _substituted(value: Any, masters: Mapping[int, Tensor]) -> Any:
    """A plain container with masters for its weights and their ids. It is `value` itself if it has none."""
    if isinstance(value, Tensor):
        return masters.get(id(value), value)
    if type(value) is int:
        return id(masters[value]) if value in masters else value
    if type(value) not in (list, tuple, set, frozenset, dict):
        return value
    items = list(value.items() if type(value) is dict else value)
    replaced = [_substituted(item, masters) for item in items]
    return (
        value if all(new is old for new, old in zip(replaced, items, strict=True)) else type(value)(replaced)
    )


def substitute(optimizer: Optimizer, pairs: Collection[tuple[Tensor, Tensor]]) -> None:
    """Replace the first of each pair by the second in the groups, the state and the attributes."""
    masters = {id(old): new for old, new in pairs}
    for group in optimizer.param_groups:
        group["params"][:] = [masters.get(id(param), param) for param in group["params"]]
    for each in with_nested(optimizer):
        for old, new in pairs:
            if old in each.state:
                each.state[new] = {key: _widened(value) for key, value in each.state.pop(old).items()}
        for name, value in list(vars(each).items()):  # Such as a set of the parameters to leave undecayed.
            if name not in ("state", "param_groups", "defaults"):
                vars(each)[name] = _substituted(value, masters)


class StateByWeight(defaultdict[Any, Any]):
    """An optimizer's `state` in which a weight is another key for its master's entry."""

    masters: Mapping[int, Tensor] = {}  # By the id of the weight.

    def _key(self, key: Any) -> Any:
        return self.masters.get(id(key), key)

    def __missing__(self, key: Any) -> Any:
        return super().__missing__(key) if self._key(key) is key else self[self._key(key)]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(self._key(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(self._key(key), value)

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(self._key(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(self._key(key), default)

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(self._key(key), *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return super().setdefault(self._key(key), default)

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (self.default_factory,), None, None, iter(self.items())


def alias_state(optimizer: Optimizer, masters: Mapping[int, Tensor]) -> None:
    """Make `state[weight]` the entry of `masters[id(weight)]`. Loading a state undoes this."""
    current = vars(optimizer).get("state")
    if isinstance(current, StateByWeight) and current.masters is masters:
        return
    aliased: dict[int, StateByWeight] = {}  # Nested optimizers may share one state.
    for each in with_nested(optimizer):
        state = vars(each).get("state")
        if isinstance(state, defaultdict) and type(state) in (defaultdict, StateByWeight):
            new = state if isinstance(state, StateByWeight) else StateByWeight(state.default_factory, state)
            each.state = new = aliased.setdefault(id(state), new)
            new.masters = masters


def share_bitsandbytes_overrides(optimizer: Optimizer, masters: Sequence[Tensor]) -> None:
    """Give masters the settings that bitsandbytes' `GlobalOptimManager` holds for their weights."""
    manager: Any = getattr(optimizer, "mng", None)
    if not hasattr(manager, "pid2config"):
        return
    triples: list[tuple[nn.Module, str, Any]] = manager.module_weight_config_triple
    by_module = {id(getattr(module, name)): config for module, name, config in triples}
    for master in masters:
        weight_id = id(weight_of(master))
        if config := by_module.get(weight_id) or manager.pid2config.get(weight_id):
            if id(master) not in manager.pid2config:  # Another tensor may get this id later.
                weakref.finalize(master, manager.pid2config.pop, id(master), None)
            manager.pid2config[id(master)] = config
