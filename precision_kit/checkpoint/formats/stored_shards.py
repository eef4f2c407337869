"""Saved tensors that lie in several pieces, and the copying of saved values into live tensors."""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from precision_kit._files import FileError
from precision_kit._tensors import HALF_DTYPES, is_dtensor, local_shard
from precision_kit._torch_private import local_chunks
from precision_kit.checkpoint.formats.encoding import KeyPath, find_tensors, map_leaves


@dataclass(eq=False)
class StoredShards:
    """A saved DTensor. Each row of `table` is a piece's file, slot in that file, offsets and sizes."""

    shape: torch.Size
    dtype: torch.dtype
    table: Tensor
    fetch: Callable[[int, int], Tensor]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Assemble the whole tensor on the CPU, so that the copy does not depend on the files."""
        return fill(torch.empty(self.shape, dtype=self.dtype, device="cpu"), self)

    def overlaps(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[tuple[Tensor, list[int]]]:
        """The stored values within a block of the whole tensor, each with its offsets in that block."""
        found = []
        for file, slot, *extent in self.table.tolist():
            at, lengths = np.array(extent, np.int64).reshape(2, len(self.shape))
            starts = np.maximum(at, offsets)
            common = np.minimum(at + lengths, np.add(offsets, sizes)) - starts
            if (common > 0).all():
                values = _block(self.fetch(file, slot), (starts - at).tolist(), common.tolist())
                found.append((values, (starts - offsets).tolist()))
        return found

    def copy_into(self, part: Tensor, offsets: Sequence[int]) -> None:
        """Fill the block of the whole tensor that begins at `offsets`, reading no other."""
        for values, at in self.overlaps(offsets, part.shape):
            _block(part, at, values.shape).copy_(values)


Saved = Tensor | StoredShards


def meta_like(value: Saved) -> Tensor:
    """A tensor on the meta device with the shape and dtype of `value`."""
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def preload(saved: Any, live: Iterable[Any]) -> None:
    """Open and verify the files that this rank will read for `saved`, so that no read fails halfway.

    A saved tensor is expected to go into live tensors of its shape, or else to be read whole.
    """
    blocks = defaultdict(set)
    for tensor in live:
        if isinstance(tensor, Tensor) and not is_lazy(tensor):
            blocks[tensor.shape].add((offsets_of(tensor), local_shard(tensor).shape))

    def read(value: Any, _: KeyPath) -> None:
        if isinstance(value, StoredShards):
            for offsets, sizes in blocks.get(value.shape) or [((0,) * len(value.shape), value.shape)]:
                if offsets is not None:
                    value.overlaps(offsets, sizes)

    map_leaves(saved, read)


def _block(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))]


def offsets_of(tensor: Any, name: str = "a tensor") -> tuple[int, ...] | None:
    """Where this rank's part lies in the whole tensor, or None if it holds nothing of it."""
    if not is_dtensor(tensor):
        return (0,) * tensor.dim()
    if any(placement.is_partial() for placement in tensor.placements):
        raise FileError(f"{name} is a partial sum over ranks: redistribute it to Shard or Replicate first.")
    if tensor.device_mesh.get_coordinate() is None or not local_shard(tensor).numel():
        return None
    chunks = local_chunks(tensor)
    if len(chunks) != 1 or chunks[0].sizes != local_shard(tensor).shape:
        raise FileError(f"this rank's part of {name} is not one block of it: use Shard or Replicate.")
    return tuple(chunks[0].offsets)


@torch.no_grad()
def fill(target: Tensor, value: Saved) -> Tensor:
    """Copy this rank's part of a saved value into `target`, with no collective."""
    if (offsets := offsets_of(target)) is not None:
        part = local_shard(target)
        if isinstance(value, StoredShards):
            value.copy_into(part, offsets)
        else:
            part.copy_(_block(value, offsets, part.shape) if is_dtensor(target) else value)
    return target


def copy_like(like: Tensor, value: Saved) -> Tensor:
    """A saved value in its own dtype, on the device and in the layout of `like`."""
    return fill(torch.empty_like(like, dtype=value.dtype, requires_grad=False), value)


def placed_like(saved: Any, live_state: Any) -> Any:
    """A copy of a saved state, with each tensor on the device and in the layout of the live one."""
    live = find_tensors(live_state)

    def place(value: Any, key_path: KeyPath) -> Any:
        like = live.get(key_path)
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


def replicate(whole: Tensor, like: Any) -> Tensor:
    """`whole` as a DTensor on the mesh of `like`."""
    tensors, mesh = sys.modules["torch.distributed.tensor"], like.device_mesh
    return tensors.DTensor.from_local(whole, mesh, [tensors.Replicate()] * mesh.ndim, run_check=False)


@torch.no_grad()
def copy_preferring_master(target: Tensor, weight: Saved, master: Saved) -> None:
    """Give `target` the master's value, or the weight's wherever the master is stale."""
    narrow, wide = local_shard(copy_like(target, weight)), local_shard(copy_like(target, master))
    # apex's O2 models widen their state dicts, which hides the dtype that the weight had.
    first, *others = [weight.dtype] if weight.dtype in HALF_DTYPES else HALF_DTYPES
    fresh = wide.to(first) == narrow
    for dtype in others:
        fresh |= wide.to(dtype) == narrow
    local_shard(target).copy_(torch.where(fresh, wide, narrow))
