"""Checking a saved scheduler against the live one."""

import contextlib
import copy
import inspect
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from precision_kit._files import FileError
from precision_kit._messages import format_names
from precision_kit._torch_private import INNER_STATES_KEY, NOT_BY_GROUP_KEYS, inner_schedulers
from precision_kit.checkpoint.arguments import class_name
from precision_kit.checkpoint.restore.class_check import WEIGHTS_ONLY_HINT, check_class

_PROGRESS = {"last_epoch", "last_step", "verbose"}  # Arguments that are not part of the schedule.


def _regrouped(state: Mapping[str, Any], order: Sequence[int]) -> dict[str, Any]:
    """The state of one of torch's schedulers, with its per-group lists in another order."""
    result = dict(state)
    for key, value in state.items():
        if key == INNER_STATES_KEY:
            result[key] = [_regrouped(inner, order) for inner in value]
        elif isinstance(value, list) and len(value) == len(order) and key not in NOT_BY_GROUP_KEYS:
            result[key] = [value[number] for number in order]
    return result


def _check_parts(scheduler: Any, live: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    """`SequentialLR` and `ChainedScheduler` would give each of their parts whatever state is in its place."""
    ours, theirs = live.get(INNER_STATES_KEY, ()), state.get(INNER_STATES_KEY, ())
    if len(ours) != len(theirs):
        raise FileError(
            f"its scheduler has {len(theirs)} parts, and this one {len(ours)}. "
            f"{WEIGHTS_ONLY_HINT.format('scheduler')}"
        )
    for own, saved in zip(ours, theirs, strict=True):
        check_class("scheduler", scheduler, None, own, saved)
        _check_parts(scheduler, own, saved)


def _changed_settings(scheduler: Any, live: Mapping[str, Any], state: Mapping[str, Any]) -> list[str]:
    """Describe each argument of the scheduler's constructor that has another value in the saved state."""
    arguments = set(inspect.signature(type(scheduler).__init__).parameters) - _PROGRESS
    changed = [
        f"{key.lstrip('_')}={state[key]!r} in place of {live[key]!r}"
        for key in live
        if isinstance(key, str) and key.lstrip("_") in arguments and key in state
        if _is_setting(live[key]) and _is_setting(state[key]) and live[key] != state[key]
    ]
    parts = (inner_schedulers(scheduler), live.get(INNER_STATES_KEY, ()), state.get(INNER_STATES_KEY, ()))
    return changed + [line for part in zip(*parts, strict=False) for line in _changed_settings(*part)]


def _is_setting(value: Any) -> bool:
    items = value if isinstance(value, (list, tuple, Counter)) else [value]
    return all(isinstance(item, (int, float, str, type(None))) for item in items)


def scheduler_state(
    scheduler: Any, state: Any, saved_class: str | None, groups: list[Any] | None, notes: list[str]
) -> Any:
    """The state to load into `scheduler`. `groups` is its optimizer's, if that is loaded too."""
    state, live = copy.deepcopy(state), scheduler.state_dict()
    if not (isinstance(state, Mapping) and isinstance(live, Mapping)):
        return state
    check_class("scheduler", scheduler, saved_class, live, state)
    _check_parts(scheduler, live, state)
    regrouped = groups is not None and groups != list(range(len(groups)))
    resized = len(state.get("base_lrs", ())) != len(live.get("base_lrs", state.get("base_lrs", ())))
    if resized or (regrouped and (None in (groups or ()) or class_name(scheduler) is None)):
        raise FileError(
            f"its scheduler was made for other parameter groups. {WEIGHTS_ONLY_HINT.format('scheduler')}"
        )
    state = _regrouped(state, groups) if groups and regrouped else state
    if changed := _changed_settings(scheduler, live, state):
        notes.append(
            f"the scheduler takes the file's {format_names(changed)}: to change that, set it after loading"
        )
    return state


def knows_its_rates(scheduler: Any) -> bool:
    """Whether `restore_rates` can serve it. A subclass of torch's need not have set up what that uses."""
    try:
        return isinstance(scheduler, LRScheduler) and len(scheduler.get_last_lr()) == len(
            scheduler.optimizer.param_groups
        )
    except AttributeError:
        return False


def restore_rates(scheduler: LRScheduler, undo: contextlib.ExitStack) -> None:
    """Give an optimizer that was not loaded the rates of its loaded scheduler, which builds on them."""
    for group, rate in zip(scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=True):
        undo.callback(_set_rate, group, float(group["lr"]))
        _set_rate(group, float(rate))


def _set_rate(group: dict[str, Any], rate: float) -> None:
    group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
