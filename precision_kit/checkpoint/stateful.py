"""Restoring the objects of `stateful=`, such as an EMA or a data loader."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from precision_kit._files import FileError, format_names
from precision_kit._tensors import is_dtensor
from precision_kit._torch_private import make_next_iterator_without_draws
from precision_kit._wrappers import ModelNames
from precision_kit.checkpoint.contents import Contents
from precision_kit.checkpoint.encoding import KeyPath, find_tensors, map_leaves, map_tensors
from precision_kit.checkpoint.scheduler import scheduler_state
from precision_kit.checkpoint.snapshot import LOADER_GENERATOR
from precision_kit.checkpoint.stored_shards import Saved, copy_like, preload
from precision_kit.checkpoint.weights import WeightsPlan
from precision_kit.distributed import get_world_size
from precision_kit.optim.masters import optimizer_params


def _placed(saved: Any, target: Any, live_state: Any) -> Any:
    """A copy of a saved state, with each tensor on the device and in the layout of the live one."""
    live = find_tensors(live_state)
    params = optimizer_params(target) if isinstance(target, Optimizer) else []

    def place(value: Any, key_path: KeyPath) -> Any:
        like = live.get(key_path)
        if (
            like is None
            and len(key_path) == 3
            and key_path[0] == "state"
            and key_path[1] in range(len(params))
        ):
            like = params[key_path[1]]  # A new optimizer has no state yet.
        dense = isinstance(value, Saved) and (not isinstance(value, Tensor) or value.layout == torch.strided)
        if (
            dense
            and like is not None
            and like.shape == value.shape
            and (is_dtensor(like) or type(like) is Tensor)
        ):
            return copy_like(like, value)
        return copy.deepcopy(value)

    return map_leaves(saved, place)


def _belongs_to_rank(target: Any, differed: bool) -> bool:
    """Whether an object's state is valid only on the rank that saved it.

    A loader's always is, because ranks at the same position read different samples. A module's never is,
    because its replicas differ only in their buffers. Any other's is if it `differed` between the ranks.
    """
    return isinstance(target, DataLoader) or (differed and not isinstance(target, nn.Module))


def _load(name: str, target: Any, state: Any) -> None:
    try:
        target.load_state_dict(state)
    except Exception as error:
        raise FileError(f"stateful[{name!r}] refused its state ({error!r:.300}).") from error


class StatefulPlan:
    """A checked load of the `stateful` objects. Building it raises if a state does not fit them.

    Nothing changes until `apply_undoable` and `apply_modules` are called.

    Args:
        optimizer, groups: The run's optimizer and `OptimizerPlan.groups`, for a scheduler among `targets`.
    """

    def __init__(
        self,
        targets: Mapping[str, Any],
        contents: Contents,
        strict: bool,
        optimizer: Any,
        groups: list[Any] | None,
    ) -> None:
        self._module_plans: list[WeightsPlan] = []
        self._loaders: list[tuple[str, DataLoader[Any], Any]] = []
        self._others: list[tuple[str, Any, Any, Any]] = []  # Name, object, new state and present state.
        self._notes, self._strict = contents.notes, strict
        available = {**contents.extra, **contents.stateful}  # Other tools keep an EMA beside the model.
        resized = contents.world_size not in (None, get_world_size())
        for name, target in targets.items():
            if name not in available:
                has = format_names(map(repr, contents.stateful or contents.extra)) or "none"
                self._skip(f"it has no state for stateful[{name!r}] (it has {has})")
            elif resized and _belongs_to_rank(target, name in contents.stateful_by_rank):
                self._skip(
                    f"each rank had its own stateful[{name!r}], and the world size was "
                    f"{contents.world_size}, not {get_world_size()}"
                )
            else:
                own_groups = groups if getattr(target, "optimizer", None) is optimizer else None
                try:
                    self._add(name, target, available[name], own_groups)
                except FileError as error:
                    raise type(error)(f"for stateful[{name!r}], {error}") from error

    def _skip(self, problem: str) -> None:
        if self._strict:
            raise FileError(f"{problem}. To start that afresh, leave it out or pass strict=False.")
        self._notes.append(f"{problem}, so that starts afresh")

    def _add(self, name: str, target: Any, saved: Any, groups: list[Any] | None) -> None:
        if isinstance(target, nn.Module):
            if not isinstance(saved, Mapping):
                raise FileError(f"it holds a {type(saved).__name__}, not the state dict of a module.")
            names = ModelNames(target)
            preload(saved, names.state.values())
            self._module_plans.append(plan := WeightsPlan(names, Contents(saved), self._strict))
            if left := plan.missing + plan.unexpected:
                self._notes.append(f"{format_names(left)} of stateful[{name!r}] are not loaded")
            return
        if isinstance(target, LRScheduler):
            saved = scheduler_state(target, Contents({}, scheduler=saved, notes=self._notes), groups)
        if isinstance(target, DataLoader):  # Asking for its state would start its workers.
            self._loaders.append((name, target, _placed(saved, target, {})))
            return
        live = target.state_dict()
        before = map_tensors(live, lambda tensor, _: tensor.detach().clone())
        self._others.append((name, target, _placed(saved, target, live), before))

    def apply_undoable(self, undo: contextlib.ExitStack) -> None:
        """Load the objects that are not modules. Their own code may refuse, so `undo` can put them back."""
        for name, target, state, before in self._others:
            undo.callback(target.load_state_dict, before)
            _load(name, target, state)
        for name, loader, state in self._loaders:
            generator = state.pop(LOADER_GENERATOR, None) if isinstance(state, dict) else None
            _load(name, loader, state)
            # The saved run drew this epoch's seed before its generators were saved. Drawing it again would
            # shift every later draw. The iterator cannot be made now: the script has yet to call set_epoch.
            make_next_iterator_without_draws(loader, generator)

    def apply_modules(self) -> None:
        for plan in self._module_plans:
            plan.apply()
