"""Checking a saved optimizer against the live one, and then loading it."""

import contextlib
import copy
import dataclasses
import math
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy
from torch.optim import Optimizer

from precision_kit._files import FileError
from precision_kit._masters import optimizer_params, weight_of
from precision_kit._messages import format_names
from precision_kit._tensors import HALF_DTYPES, is_dtensor
from precision_kit.checkpoint.arguments import class_name
from precision_kit.checkpoint.formats.contents import Contents
from precision_kit.checkpoint.formats.foreign import is_flat, listed_names, unflattened
from precision_kit.checkpoint.formats.parameters import parameter_names
from precision_kit.checkpoint.formats.scalers import apex_form
from precision_kit.checkpoint.formats.stored_shards import (
    Saved,
    StoredShards,
    copy_like,
    placed_like,
    preload,
    replicate,
)
from precision_kit.checkpoint.restore import compact
from precision_kit.checkpoint.restore.class_check import IMPLEMENTATION, WEIGHTS_ONLY_HINT, check_class
from precision_kit.checkpoint.restore.parameters import ParametersPlan
from precision_kit.optim.compact.state import is_compact
from precision_kit.optim.state import STATE_VERSION

_NOT_SETTINGS = ("params", "param_names", *IMPLEMENTATION)
_SHAPED_LIKE_THE_PARAMETER = ("exp_avg", "momentum_buffer", "square_avg", "sum")


def _setting(saved: Any, live: Any) -> Any:
    """Return a saved hyperparameter in the form of the live one: a number, or a tensor on its device."""
    if isinstance(live, Tensor) and isinstance(saved, (Tensor, float, int)):
        return torch.as_tensor(saved, dtype=live.dtype, device=live.device).clone()
    if isinstance(live, float) and isinstance(saved, Tensor):
        return saved.item()
    return copy.deepcopy(saved)


def _settings_key(group: dict[str, Any]) -> str:
    settings = ((key, value) for key, value in sorted(group.items()) if key not in _NOT_SETTINGS)
    return repr([(key, value.tolist() if isinstance(value, Tensor) else value) for key, value in settings])


def _placed(key: str, value: Any, param: Tensor) -> Any:
    """A copy of one entry of a parameter's state, beside the parameter and sharded as it is."""
    sharded = isinstance(value, StoredShards)
    if not (sharded or isinstance(value, Tensor)) or (key == "step" and not sharded) or is_lazy(param):
        return copy.deepcopy(value)
    if not sharded and type(value) not in (Tensor, Parameter):
        # A quantized moment, say. It must keep its class, which need not know how to clone itself.
        return pickle.loads(pickle.dumps(value)).to(param.device)
    if value.shape == param.shape and (sharded or value.layout == torch.strided) and key != "step":
        return copy_like(param, value)
    whole = copy.deepcopy(value).to(param.device) if sharded else value.to(param.device, copy=True)
    return replicate(whole, param) if is_dtensor(param) and (sharded or whole.dim()) else whole


def _dtype_of_moments(state: dict[str, Any]) -> torch.dtype | None:
    """Guess a saved parameter's dtype from the largest tensor of its state, for files that do not say it."""
    tensors = [value for name, value in state.items() if name != "step" and isinstance(value, Saved)]
    floats = [value for value in tensors if value.dtype.is_floating_point]
    largest = max(floats, key=lambda value: (math.prod(value.shape), -value.dtype.itemsize), default=None)
    return None if largest is None else largest.dtype


def _load(
    optimizer: Optimizer,
    loaded: dict[str, Any],
    may_cast: Callable[[Tensor, Tensor], bool] = lambda *_: False,
) -> set[tuple[torch.dtype, torch.dtype]]:
    """Load a state into the optimizer, and undo the casts that torch makes while loading.

    torch casts all state to its parameter's dtype, even state that the optimizer keeps in another. A cast is
    kept only where `may_cast(param, value)` is true. Returns the dtypes before and after each of those.
    """
    optimizer.load_state_dict(loaded)
    ids = [key for group in loaded.get("param_groups", ()) for key in group["params"]]
    casts = set()
    for key, param in zip(ids, optimizer_params(optimizer), strict=False):
        state = optimizer.state.get(param, {})
        if not state and param in optimizer.state:
            del optimizer.state[param]
        for name, value in loaded.get("state", {}).get(key, {}).items():
            cast = state.get(name)
            both_tensors = isinstance(cast, Tensor) and isinstance(value, Tensor)
            if name != "step" and both_tensors and cast.dtype != value.dtype:
                if may_cast(param, value):
                    casts.add((value.dtype, cast.dtype))
                else:
                    state[name] = value
    return casts


class OptimizerPlan:
    """A checked load of an optimizer's state. Building it raises if the state does not fit; `apply` loads.

    Attributes:
        groups: For each live parameter group, the number of the saved one, or None if it is new.
        loads_own_masters: Whether the optimizer is not ours and has a layout of its own, masters included.
        used_scalers: Whether all of another tool's loss scalers will be loaded.
    """

    def __init__(
        self, optimizer: Optimizer, weights: ParametersPlan, contents: Contents, strict: bool
    ) -> None:
        self._before, self._params = optimizer.state_dict(), optimizer_params(optimizer)
        self._was_flat = is_flat(contents.optimizer) and "param_groups" in self._before
        if self._was_flat:
            state = unflattened(contents.optimizer)
            contents = dataclasses.replace(contents, optimizer=state, parameter_names=listed_names(state))
        self._optimizer, self._saved, self._notes = optimizer, contents.optimizer, contents.notes
        preload(self._saved, self._params)
        self._masters, self._weights = contents.masters, weights.weights
        self._conversions = compact.Conversions()
        self.groups: list[int | None] = list(range(len(optimizer.param_groups)))
        self.used_scalers = False
        self._amp = self._amp_entry(contents)
        self._ids: list[Any] = []  # For each live parameter, its key in the saved state or None.
        self._dtypes: dict[Tensor, torch.dtype | None] = {}  # For each live weight, the saved parameter's.
        # A state that has not torch's layout is passed to the optimizer as it is.
        self._is_standard = all("param_groups" in state for state in (self._before, self._saved))
        self.loads_own_masters = not self._is_standard and self._amp is None
        if not self._is_standard:
            check_class("optimizer", optimizer, None, self._before, self._saved)
            if "param_groups" in self._before:
                raise FileError(
                    f"its optimizer state has no 'param_groups'. {WEIGHTS_ONLY_HINT.format('optimizer')}"
                )
            return
        labels = parameter_names(weights.parameters, optimizer)
        if contents.parameter_names is None:
            self._match_by_position()
        else:
            listed = [name and weights.live_name(name) for name in contents.parameter_names]
            self._match_by_name(weights.pair(optimizer, contents.parameter_names), listed, labels, strict)
        for group, number in zip(optimizer.param_groups, self.groups, strict=True):
            if number is not None:
                theirs = self._saved["param_groups"][number]
                check_class("optimizer", optimizer, contents.optimizer_class, group, theirs)
                compact.check_groups(group, theirs)
        self._check_state(labels)
        saved_ids = [key for group in self._saved["param_groups"] for key in group["params"]]
        self._saved_groups = {key: group for group in self._saved["param_groups"] for key in group["params"]}
        dtypes = dict(zip(saved_ids, contents.parameter_dtypes or (), strict=False))
        for key, param in zip(self._ids, self._params, strict=True):
            self._dtypes[weight_of(param)] = dtypes.get(key) or _dtype_of_moments(self._saved_state(key))
            if key in self._masters:  # Those of a file without names are known only now.
                weights.masters[id(weight_of(param))] = self._masters[key]

    @property
    def scheduler_groups(self) -> list[int | None] | None:
        """`groups` for a scheduler, or None if the file does not say in which order they were."""
        return None if self._was_flat else self.groups

    def _amp_entry(self, contents: Contents) -> dict[str, Any] | None:
        """The "amp" entry to load. The masters are filled in place later, so that none is held twice."""
        saved = {"version": STATE_VERSION, "scaler": None, **contents.amp, "master_weights": {}}
        live = self._before.get("amp") or {}
        foreign = [] if saved["scaler"] else contents.scalers
        if foreign:
            saved["scaler"] = foreign[0]
        if len(foreign) > 1 and "loss_scalers" in live:
            saved["loss_scalers"] = [{**apex_form(scaler), "dynamic": True} for scaler in foreign]
        ours, theirs = live.get("scaler"), saved["scaler"]
        count, room = len(saved.get("loss_scalers", foreign)), len(live.get("loss_scalers", [ours]))
        if ours is not None and ours["min_scale"] < ours["max_scale"]:
            self.used_scalers = 0 < len(foreign) <= room
            if theirs is not None and count > room:
                self._notes.append(f"this run has room for only {room} of its {count} loss scales")
        elif theirs is not None and theirs["scale"] != (1 if ours is None else ours["scale"]):
            reason = "scales no loss" if ours is None else "has a static one"
            self._notes.append(f"its loss scale of {theirs['scale']:g} is not used, as this run {reason}")
        return copy.deepcopy(saved) if live else None

    def _match_by_position(self) -> None:
        groups = self._saved["param_groups"]
        theirs = [len(group["params"]) for group in groups]
        ours = [len(group["params"]) for group in self._optimizer.param_groups]
        if theirs != ours:
            raise FileError(
                f"its optimizer has groups of {theirs} parameters, and this one of {ours}. The file has no "
                f"names for them, so build the optimizer as it was saved. "
                + WEIGHTS_ONLY_HINT.format("optimizer")
            )
        self._ids = [key for group in groups for key in group["params"]]

    def _match_by_name(
        self, found: list[int | None], listed: list[str | None], labels: list[str | None], strict: bool
    ) -> None:
        """`found` has the place among the saved parameters of each live one."""
        groups = self._saved["param_groups"]
        slots = [(number, key) for number, group in enumerate(groups) for key in group["params"]]
        taken = set(found)
        fresh = [
            label or "a parameter outside the model"
            for label, at in zip(labels, found, strict=True)
            if at is None
        ]
        dropped = [
            name or "a parameter outside the model" for at, name in enumerate(listed) if at not in taken
        ]
        problems = [f"its optimizer lacks {format_names(fresh)}"] if fresh else []
        problems += [f"this optimizer lacks {format_names(dropped)}"] if dropped else []
        if problems and strict:
            raise FileError(f"{', and '.join(problems)}. To load the state of the rest, pass strict=False.")
        self._notes += problems
        self._ids = [None if at is None else slots[at][1] for at in found]
        remaining, earlier = iter(found), set[int]()
        for index, group in enumerate(self._optimizer.param_groups):
            members = [next(remaining) for _ in group["params"]]
            sources = {slots[at][0] for at in members if at is not None}
            if not members and index < len(groups) and not groups[index]["params"]:
                sources = {index}
            if self._was_flat:  # Each parameter is a group of its own, so those with equal settings are one.
                sources = set({_settings_key(groups[number]): number for number in sources}.values())
            if len(sources) > 1 or not sources.isdisjoint(earlier):
                raise FileError(
                    f"its optimizer groups the parameters of group {index} otherwise, so their settings "
                    f"cannot be restored. Build the same groups. {WEIGHTS_ONLY_HINT.format('optimizer')}"
                )
            earlier |= sources
            self.groups[index] = sources.pop() if sources else None

    def _saved_state(self, key: Any) -> dict[str, Any]:
        return self._saved.get("state", {}).get(key, {})

    def _check_state(self, labels: list[str | None]) -> None:
        for index, (key, param) in enumerate(zip(self._ids, self._params, strict=True)):
            state, master = self._saved_state(key), self._masters.get(key)
            for value in (master, *map(state.get, _SHAPED_LIKE_THE_PARAMETER)):
                if (
                    isinstance(value, (Tensor, StoredShards))
                    and not is_lazy(param)
                    and value.shape != param.shape
                ):
                    raise FileError(
                        f"its optimizer state for {labels[index] or f'parameter {index}'} has shape "
                        f"{tuple(value.shape)}, not {tuple(param.shape)}. Build it as it was saved."
                    )

    def _note_masters(self) -> None:
        """Note for the log where only one of the saved run and this one has fp32 masters.

        Call this after the load, which gives a master to a frozen layer that was trained in the saved run.
        """
        if any(map(is_compact, (*self._before["param_groups"], *self._saved["param_groups"]))):
            return  # The low bits carry over.
        changes = set()
        for key, param in zip(self._ids, optimizer_params(self._optimizer), strict=True):
            master, has_master = self._masters.get(key), weight_of(param) is not param
            if key is not None and has_master and master is None:
                changes.add("the fp32 master weights are made anew from its weights")
            elif master is not None and not has_master:
                changes.add(f"its fp32 master weights become the model's {param.dtype} weights")
        self._notes += sorted(changes)

    def _converted(
        self, entry: dict[str, Any], key: Any, param: Tensor, group: dict[str, Any]
    ) -> dict[str, Any]:
        """The entry as the live optimizer needs it, if that or the saved one is a `CompactAdamW`."""
        weight, theirs = weight_of(param), self._saved_groups[key]
        saved = compact.SavedWeight(
            self._weights.get(id(weight)), self._masters.get(key), self._dtypes[weight]
        )
        if is_compact(group):
            return self._conversions.to_compact(entry, param, {**group, **theirs}, saved)
        if not is_compact(theirs):
            return entry
        self._dtypes[weight] = torch.float32  # That of the decoded moments.
        return self._conversions.to_adamw(entry, param, saved)

    def _state_dict(self) -> dict[str, Any]:
        saved = self._saved
        live_ids = [key for group in self._before["param_groups"] for key in group["params"]]
        all_state = saved.get("state", {})
        ids = {key for group in saved["param_groups"] for key in group["params"]}
        state = {key: copy.deepcopy(value) for key, value in all_state.items() if key not in ids}
        live_groups = [group for group in self._before["param_groups"] for _ in group["params"]]
        for live_id, key, param, group in zip(live_ids, self._ids, self._params, live_groups, strict=True):
            # Any entry, even an empty one, gets a frozen half weight its master back.
            if key in all_state or (key in self._masters and self._amp and param.dtype in HALF_DTYPES):
                entry = self._saved_state(key)
                state[live_id] = {name: _placed(name, value, param) for name, value in entry.items()}
                if entry:
                    state[live_id] = self._converted(state[live_id], key, param, group)
        groups = []
        for group, number in zip(self._before["param_groups"], self.groups, strict=True):
            theirs = {} if number is None else compact.settings_for(group, saved["param_groups"][number])
            groups.append(
                {
                    **group,
                    **{k: _setting(v, group.get(k)) for k, v in theirs.items() if k not in _NOT_SETTINGS},
                }
            )
            if "step" in theirs and class_name(self._optimizer) in ("Adam", "AdamW"):
                for key in state.keys() & group["params"]:  # apex's FusedAdam counts steps by group.
                    state[key].setdefault("step", torch.tensor(float(theirs["step"]), device="cpu"))
        rest = {key: value for key, value in saved.items() if key not in ("state", "param_groups", "amp")}
        return {**copy.deepcopy(rest), "state": state, "param_groups": groups}

    def apply(self, undo: contextlib.ExitStack) -> None:
        undo.callback(_load, self._optimizer, self._before)
        if self._is_standard:
            state = self._state_dict()
        else:
            state = placed_like(
                {key: value for key, value in self._saved.items() if key != "amp"}, self._before
            )
        state = state if self._amp is None else {**state, "amp": self._amp}
        casts = _load(self._optimizer, state, lambda p, value: value.dtype == self._dtypes[weight_of(p)])
        if self._is_standard:
            self._note_masters()
        self._notes += sorted(f"the optimizer's state is cast from {old} to {new}" for old, new in casts)

    def refresh_after_load(self) -> None:
        """Have one of our optimizers load its own state again, now that the model's weights are in place.

        When it loads, it takes note of the model's weights and BatchNorm statistics. This copies nothing.
        """
        self._conversions.add_low_bits()
        if self._amp is not None:
            _load(self._optimizer, self._optimizer.state_dict())
