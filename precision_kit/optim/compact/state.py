"""One parameter's entry in `CompactAdamW`'s state: making it, checking it, and converting it for AdamW.

This is a stored format, which docs/compact-format.md describes.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from precision_kit._tensors import HALF_DTYPES, PLAIN_TYPES, has_memory, local_shard, local_shards
from precision_kit.kernels import compact_codes as codes
from precision_kit.kernels.compact_rows import load_moments, master_value, pieces, store_moments
from precision_kit.optim.compact.sharding import placed, resharded, state_placements, zeros

VERSION_KEY, VERSION = "compact_version", 1  # In each group, since torch.distributed.checkpoint keeps those.

Entry = dict[str, Tensor]

CODED, PLAIN = ("mean", "square", "blocks"), ("exp_avg", "exp_avg_sq")
_DTYPES = {"residual": torch.int8, "mean": torch.int8, "square": torch.uint8, "blocks": torch.uint8}
_MIN_SIZE, _MIN_WIDTH = 4096, 64


def is_compact(group: Mapping[str, Any]) -> bool:
    """Whether a parameter group, live or saved, is `CompactAdamW`'s."""
    return VERSION_KEY in group


def is_worth_coding(shape: torch.Size) -> bool:
    return len(shape) > 1 and math.prod(shape) >= _MIN_SIZE and math.prod(shape[1:]) >= _MIN_WIDTH


def low_name(coded: bool) -> str:
    """The key of what a half weight's rounding has lost."""
    return "residual" if coded else "master"


@functools.lru_cache(maxsize=4096)
def layout(shape: torch.Size, half: bool, coded: bool) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and the dtype of each tensor of an entry."""
    names = [*(CODED if coded else PLAIN), *[low_name(coded)] * half]
    shapes = {name: codes.blocks_shape(shape) if name == "blocks" else tuple(shape) for name in names}
    return {name: (size, _DTYPES.get(name, torch.float32)) for name, size in {"step": (), **shapes}.items()}


def is_ready(entry: Mapping[str, Any], param: Tensor) -> bool:
    """Whether the kernels can take the entry as it is."""
    device, coded = param.device, "blocks" in entry
    placements = state_placements(param, coded)
    for name, (shape, dtype) in layout(param.shape, param.dtype in HALF_DTYPES, coded).items():
        value = entry.get(name)
        if not isinstance(value, Tensor) or value.shape != shape or value.dtype != dtype:
            return False
        if value.device != device or not value.is_contiguous() or value.is_neg():
            return False
        if getattr(value, "placements", None) != (None if name == "step" else placements):
            return False
    return True


def is_backed(tensor: Tensor, lazy_zeros: bool = False) -> bool:
    """Whether its storage holds all its elements. Even torch's own ops crash on one that was shrunk."""
    if type(tensor) not in PLAIN_TYPES:
        tensor = local_shard(tensor)
    if type(tensor) not in PLAIN_TYPES or not (size := tensor.numel()) or tensor.is_meta:
        return True
    if not tensor.is_contiguous():
        size = 1 + sum(
            (length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    fits = (tensor.storage_offset() + size) * tensor.itemsize <= tensor.untyped_storage().nbytes()
    return bool(fits) and (lazy_zeros or has_memory(tensor))


def check_entry(entry: Mapping[str, Any], shape: torch.Size, label: str) -> None:
    """Raise unless the entry is ours or AdamW's, for a weight of this shape."""
    coded = "blocks" in entry
    wanted = layout(shape, low_name(coded) in entry, coded)
    if "master" in entry:  # Beside codes, it is one that a wrapper kept.
        wanted = wanted | {"master": (tuple(shape), torch.float32)}
    if set(entry) != set(wanted):
        raise ValueError(
            f"The state of {label} has {sorted(entry)}, so it is neither CompactAdamW's nor that of AdamW "
            "without amsgrad. Load it into the kind of optimizer that saved it."
        )
    for name, (size, dtype) in wanted.items():
        if name == "step":
            continue
        if (found := tuple(getattr(entry[name], "shape", ()))) != size:
            raise ValueError(
                f"The state of {label} has a {name!r} of shape {found}, and a weight of shape {tuple(shape)} "
                f"needs {size}. Build the model and the groups as they were when that state was made."
            )
        if entry[name].dtype != dtype and not (
            dtype.is_floating_point and entry[name].dtype.is_floating_point
        ):
            raise ValueError(
                f"The state of {label} has a {name!r} in {entry[name].dtype}, not {dtype}: casting ruins the "
                "codes. Load the state as state_dict() returned it."
            )


def _encoded(entry: Entry, param: Tensor, floor: int) -> Entry:
    """Codes for a plain entry that has the coded one's placements. Without moments, they are zero."""
    placements = state_placements(param, True)
    like = entry["exp_avg"] if "exp_avg" in entry else resharded(param.detach(), placements)
    made = {"step": entry["step"], **{name: zeros(like, _DTYPES[name]) for name in ("mean", "square")}}
    made["blocks"] = placed(codes.new_blocks(param.shape, param.device), param, placements)
    if "exp_avg" in entry:
        *tensors, blocks = local_shards([*map(entry.__getitem__, PLAIN), *map(made.__getitem__, CODED)])
        for first, second, *piece in pieces(tensors, blocks):
            store_moments((first.float(), second.float()), piece, made["step"], floor)
    return made


def _residual(master: Tensor, dtype: torch.dtype) -> Tensor:
    residual = zeros(master, torch.int8)
    for source, target in pieces(local_shards([master, residual])):
        target.copy_(codes.residual_of(source.float(), dtype))
    return residual


@torch.no_grad()
def fitted(saved: Mapping[str, Any], param: Tensor, floor: int) -> Entry:
    """The entry to step on, from one that `check_entry` passes, or from none.

    A "master" beside codes becomes their residual. Tensors that are right already are not copied.
    """
    coded = "blocks" in saved or is_worth_coding(param.shape)
    placements = state_placements(param, coded)
    entry = {name: placed(value, param, placements) for name, value in saved.items() if name != "step"}
    step = saved.get("step", 0)
    if isinstance(step, Tensor):
        entry["step"] = local_shard(step).to(param.device, torch.float32).resolve_neg().reshape(())
    else:
        entry["step"] = torch.full((), step, dtype=torch.float32, device=param.device)
    master, residual = entry.pop("master", None), entry.pop("residual", None)
    if not coded:
        entry |= {
            name: entry[name].float() if name in entry else zeros(param, torch.float32) for name in PLAIN
        }
    elif "blocks" not in entry:
        entry = _encoded(entry, param, floor)
    if param.dtype not in HALF_DTYPES:
        return entry
    if not coded:
        return {**entry, "master": (param.detach() if master is None else master).float().contiguous()}
    if master is not None:
        residual = _residual(master, param.dtype)
    return {**entry, "residual": zeros(entry["mean"], torch.int8) if residual is None else residual}


@torch.no_grad()
def master_of(entry: Mapping[str, Tensor], param: Tensor) -> Tensor:
    """The weight with its low bits, as a new fp32 tensor that rounds to it and is laid out like it."""
    low = entry.get("residual", entry.get("master"))
    if low is None or param.dtype not in HALF_DTYPES:
        return param.detach().to(torch.float32, copy=True)
    weight = (
        resharded(param.detach(), state_placements(param, "residual" in entry)).resolve_neg().contiguous()
    )
    master = zeros(weight, torch.float32)
    for half, rest, target in pieces(local_shards([weight, low.to(param.device), master])):
        target.copy_(master_value(half, rest, break_ties=True))
    return _like(master, param)


def _like(value: Tensor, param: Tensor) -> Tensor:
    value = resharded(value, state_placements(param, False))
    return value if param.is_contiguous() else torch.empty_like(param, dtype=value.dtype).copy_(value)


def decoded_moments(mean: Tensor, square: Tensor, blocks: Tensor) -> list[Tensor]:
    moments = [zeros(mean, torch.float32), zeros(mean, torch.float32)]
    for first, second, *piece in pieces(local_shards([*moments, mean, square]), local_shard(blocks)):
        for target, source in zip((first, second), load_moments(*piece), strict=True):
            target.copy_(source)
    return moments


@torch.no_grad()
def as_adamw(entry: Mapping[str, Tensor], param: Tensor) -> Entry:
    """AdamW's entry, in new fp32 tensors that are laid out like the weight."""
    if "blocks" in entry:
        moments = decoded_moments(*map(entry.__getitem__, CODED))
    else:
        moments = [entry[name].clone() for name in PLAIN]
    laid_out = {name: _like(moment, param) for name, moment in zip(PLAIN, moments, strict=True)}
    return {"step": entry["step"].to("cpu", copy=True), **laid_out}
