"""The copy of the state that a background save writes."""

import copy
import io
import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

from precision_kit._values import is_dense, view_key
from precision_kit.checkpoint.formats.encoding import find_tensors, map_leaves

_ALIGNMENT = 64

logger = logging.getLogger(__name__)


def _fits_buffer(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.numel() > 0


def _padded_bytes(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


def _copy_of_other(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if type(value) is Tensor:
        return value if value.is_meta else value.to("cpu", copy=True)
    stream = io.BytesIO()  # A subclass, such as a quantized moment, need not know how to clone itself.
    torch.save(value, stream)
    stream.seek(0)
    return torch.load(stream, "cpu", weights_only=False)


def _new_block(needed: int, remaining: int, pinned: bool) -> np.ndarray:
    """Memory for a tensor of `needed` bytes, and for all or most of the `remaining` bytes that include it."""
    if pinned:  # torch rounds pinned memory up to a power of two, so several such blocks waste less than one.
        size = max(1 << (needed - 1).bit_length(), 1 << (remaining.bit_length() - 1))
        try:
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
        except RuntimeError as error:
            logger.warning("Background saves will be slower, as memory cannot be pinned: %s", str(error))
    return np.empty(remaining, np.uint8)  # NumPy asks for huge pages, which torch does not.


class HostBuffer:
    """Memory for the copy of a state. It is used again, since new pages cost more than the copy."""

    def __init__(self) -> None:
        self._blocks: list[np.ndarray] = []
        self._pinned = False

    def _places(self, sizes: list[int], pinned: bool) -> list[np.ndarray]:
        """A piece of memory for each size. The sizes descend."""
        blocks = self._blocks if self._pinned or not pinned else []
        self._pinned |= pinned
        used, places, remaining = [0] * len(blocks), [], sum(sizes)
        for size in sizes:
            number = next((n for n, block in enumerate(blocks) if used[n] + size <= len(block)), len(blocks))
            if number == len(blocks):
                blocks.append(_new_block(size, remaining, self._pinned))
                used.append(0)
            places.append(blocks[number][used[number] : used[number] + size])
            used[number] += size
            remaining -= size
        self._blocks = [block for block, size in zip(blocks, used, strict=True) if size]
        return places

    def copy(self, state: Any) -> Any:
        """Return a copy that shares nothing with `state`, with tensors on the CPU. Tied tensors stay tied.

        The next call overwrites it.
        """
        tensors = {view_key(tensor): tensor for tensor in find_tensors(state).values()}
        sizes = {key: _padded_bytes(tensor) for key, tensor in tensors.items() if _fits_buffer(tensor)}
        copies = {key: _copy_of_other(tensor) for key, tensor in tensors.items() if key not in sizes}
        keys = sorted(sizes, key=sizes.__getitem__, reverse=True)
        gpus = {tensors[key].device for key in keys if tensors[key].is_cuda}
        for key, place in zip(keys, self._places([sizes[key] for key in keys], bool(gpus)), strict=True):
            tensor = tensors[key]
            # Each gets a storage of its own, or torch.save would write the whole block as one.
            flat = torch.from_numpy(place[: tensor.nbytes]).view(tensor.dtype)
            target = flat.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())
            # torch would conjugate or negate on the host, before the values have arrived.
            source = tensor.resolve_conj().resolve_neg()
            copies[key] = target.copy_(source, non_blocking=tensor.is_cuda)
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()
        return map_leaves(
            state,
            lambda value, _: copies[view_key(value)] if isinstance(value, Tensor) else _copy_of_other(value),
        )
