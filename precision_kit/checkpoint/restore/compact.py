"""Resuming a run of AdamW with CompactAdamW, and the other way round, one parameter at a time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_kit._files import FileError
from precision_kit._masters import weight_of
from precision_kit._tensors import HALF_DTYPES, copy_
from precision_kit.checkpoint.formats.stored_shards import Saved, copy_like
from precision_kit.checkpoint.restore.class_check import WEIGHTS_ONLY_HINT
from precision_kit.kernels.compact_codes import floor_for
from precision_kit.optim.compact import state as entries
from precision_kit.optim.compact.optimizer import ADAMW_OPTIONS, settings_of
from precision_kit.optim.compact.state import VERSION_KEY, is_compact


def check_groups(live: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Raise a FileError unless a saved group can go on in the live one, where either is CompactAdamW's."""
    if not is_compact(live) and not is_compact(saved):
        return
    hint = WEIGHTS_ONLY_HINT.format("optimizer")
    if not all(is_compact(group) or "amsgrad" in group for group in (live, saved)):
        raise FileError(f"only a run of AdamW can go on with CompactAdamW, and the other way round. {hint}")
    try:
        settings_of({**live, "amsgrad": False, **saved})
    except ValueError as error:
        raise FileError(f"{error} {hint}") from None


def settings_for(live: Mapping[str, Any], saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """The saved group's settings, as the live group's optimizer names them."""
    if is_compact(live) or not is_compact(saved):
        return saved
    return {**ADAMW_OPTIONS, **{key: value for key, value in saved.items() if key != VERSION_KEY}}


class SavedWeight(NamedTuple):
    """What a file has of one parameter, beside its entry."""

    value: Saved | None  # The model's. `amp` widens a half one to fp32, which adds no precision.
    master: Saved | None
    dtype: torch.dtype | None  # That of the parameter which the optimizer held.


def _low_bits(entry: entries.Entry) -> entries.Entry:
    return {key: entry[key] for key in entry.keys() & {"residual", "master"}}


def _precise(low: entries.Entry, param: Tensor, saved: SavedWeight) -> Tensor:
    weight = param.detach() if saved.value is None else copy_like(param, saved.value)
    return entries.master_of(low, weight.to(saved.dtype))


class Conversions:
    """Converts entries, and keeps the low bits that are for a parameter itself until that has been loaded."""

    def __init__(self) -> None:
        self._kept: list[tuple[entries.Entry, Tensor, SavedWeight]] = []

    def _as_saved(self, entry: entries.Entry, param: Tensor, saved: SavedWeight) -> entries.Entry:
        """A CompactAdamW's entry for a half weight, placed like `param`, which is a weight or a master."""
        entry = entries.fitted(entry, param.detach().to(saved.dtype), 0)
        if param.dtype != saved.dtype and weight_of(param).dtype in (saved.dtype, param.dtype):
            self._kept.append((_low_bits(entry), param, saved))
        return entry

    def to_compact(
        self, entry: entries.Entry, param: Tensor, group: Mapping[str, Any], saved: SavedWeight
    ) -> entries.Entry:
        entries.check_entry(entry, param.shape, "a parameter")
        best = saved.value if saved.master is None else saved.master
        if _low_bits(entry):
            if saved.dtype in HALF_DTYPES and saved.dtype != param.dtype:
                low = _low_bits(self._as_saved(entry, param, saved))
                if param.dtype in HALF_DTYPES and saved.value is not None:
                    entry = {**entry, "master": _precise(low, param, saved)}
        elif best is not None and best.dtype == torch.float32 and best.shape == param.shape:
            entry = {**entry, "master": copy_like(param, best)}
        settings = settings_of(group)
        return entries.fitted(entry, param, floor_for(settings.beta2, settings.eps))

    def to_adamw(self, entry: entries.Entry, param: Tensor, saved: SavedWeight) -> entries.Entry:
        entries.check_entry(entry, param.shape, "a parameter")
        half = saved.dtype in HALF_DTYPES
        fitted = self._as_saved(entry, param, saved) if half else entries.fitted(entry, param, 0)
        return entries.as_adamw(fitted, param)

    def add_low_bits(self) -> None:
        """Give them to the masters, and to the weights of another dtype, once those have been loaded."""
        for low, param, saved in self._kept:
            copy_([param], [_precise(low, param, saved)])
        self._kept.clear()
