"""Checking a saved scheduler against the live one."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from precision_kit.checkpoint.contents import Contents
from precision_kit.checkpoint.errors import Refusal
from precision_kit.checkpoint.kinds import WITHOUT, check_kind, class_name


def _regrouped(state: Mapping[str, Any], order: Sequence[int]) -> dict[str, Any]:
    """The state of one of torch's schedulers, with its per-group lists in another order."""
    result = dict(state)
    for key, value in state.items():
        if key == "_schedulers":
            result[key] = [_regrouped(inner, order) for inner in value]
        elif (
            isinstance(value, list)
            and len(value) == len(order)
            and key not in ("_milestones", "_schedule_phases")
        ):
            result[key] = [value[number] for number in order]
    return result


def _check_parts(scheduler: Any, live: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    """`SequentialLR` and `ChainedScheduler` would give each of their parts whatever state is in its place."""
    ours, theirs = live.get("_schedulers", ()), state.get("_schedulers", ())
    if len(ours) != len(theirs):
        raise Refusal(
            f"its scheduler has {len(theirs)} parts, and this one {len(ours)}. {WITHOUT.format('scheduler')}"
        )
    for own, saved in zip(ours, theirs, strict=True):
        check_kind("scheduler", scheduler, None, own, saved)
        _check_parts(scheduler, own, saved)


def scheduler_state(scheduler: Any, contents: Contents, groups: list[Any] | None) -> Any:
    """The state to load into `scheduler`. `groups` is the optimizer's, if it is loaded too."""
    state, live = copy.deepcopy(contents.scheduler), scheduler.state_dict()
    if not (isinstance(state, Mapping) and isinstance(live, Mapping)):
        return state
    check_kind("scheduler", scheduler, contents.scheduler_class, live, state)
    _check_parts(scheduler, live, state)
    regrouped = groups is not None and groups != list(range(len(groups)))
    resized = len(state.get("base_lrs", ())) != len(live.get("base_lrs", state.get("base_lrs", ())))
    if resized or (regrouped and (None in (groups or ()) or class_name(scheduler) is None)):
        raise Refusal(f"its scheduler was made for other parameter groups. {WITHOUT.format('scheduler')}")
    return _regrouped(state, groups) if groups and regrouped else state
