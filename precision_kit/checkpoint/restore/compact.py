"""Resuming a run of AdamW with CompactAdamW, and the other way round, one parameter at a time."""

from collections.abc import Mapping
from typing import Any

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


def to_compact(
    entry: entries.Entry, param: Tensor, group: Mapping[str, Any], best: Saved | None
) -> entries.Entry:
    """`best` is the saved weight at the best precision that the file has."""
    entries.check_entry(entry, param.shape, "a parameter")
    if best is not None and best.dtype == torch.float32 and best.shape == param.shape:
        entry = {**entry, "master": copy_like(param, best)}
    settings = settings_of(group)
    return entries.fitted(entry, param, floor_for(settings.beta2, settings.eps))


class LowBits:
    """What a saved CompactAdamW knows of its weights beyond their dtype, until those have been loaded."""

    def __init__(self) -> None:
        self._kept: list[tuple[Tensor, torch.dtype, entries.Entry]] = []

    def to_adamw(self, entry: entries.Entry, param: Tensor, dtype: torch.dtype | None) -> entries.Entry:
        """AdamW's entry for `param`, which is a weight or a master. The saved weight had `dtype`."""
        entries.check_entry(entry, param.shape, "a parameter")
        if dtype in HALF_DTYPES:
            entry = entries.fitted(entry, param.detach().to(dtype), 0)
            if param.dtype == torch.float32 and weight_of(param).dtype in (dtype, torch.float32):
                self._kept.append(
                    (param, dtype, {k: entry[k] for k in entry.keys() & {"residual", "master"}})
                )
        else:
            entry = entries.fitted(entry, param, 0)
        return entries.as_adamw(entry, param)

    def apply(self) -> None:
        """Add them to the fp32 masters and fp32 weights, which hold the saved half weights by now."""
        for param, dtype, low in self._kept:
            copy_([param], [entries.master_of(low, param.detach().to(dtype))])
        self._kept.clear()
