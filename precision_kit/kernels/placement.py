"""Where the tensors of recorded launches lie when a plan makes those launches again.

A slot is a position in a replay's list of addresses: the inputs, then the results, then one workspace.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from precision_kit.kernels.arithmetic import cdiv
from precision_kit.kernels.protocol import Tensors

_ALIGNMENT = 512  # As torch's CUDA allocator aligns a tensor.


class Placement(NamedTuple):
    places: dict[int, tuple[int, int]]  # For each recorded address, its slot and its offset from that.
    workspace_slot: int
    workspace: int  # In bytes.


def share_an_address(inputs: Tensors) -> bool:
    """Whether a recording could not tell two inputs apart. A later call may pass two different ones."""
    addresses = [tensor.data_ptr() for tensor in inputs if tensor is not None]
    return len(set(addresses)) < len(addresses)


def layouts_of(results: Tensors) -> list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype] | None]:
    """The shape, the strides and the dtype with which a replay allocates each result."""
    return [r if r is None else (tuple(r.shape), r.stride(), r.dtype) for r in results]


def _pack(buffers: Sequence[tuple[int, int, int]]) -> tuple[list[int], int]:
    """Place buffers of (bytes, first launch, last launch) in one workspace. Return the offsets and its size.

    Launches run in order, so two buffers may share bytes if no launch lies in both spans.
    """
    offsets, placed = [0] * len(buffers), list[tuple[int, int, int, int]]()
    for index in sorted(range(len(buffers)), key=lambda index: -buffers[index][0]):
        size, first, last = buffers[index]
        size, offset = cdiv(size, _ALIGNMENT) * _ALIGNMENT, 0
        for start, end, other_first, other_last in sorted(placed):
            if first <= other_last and other_first <= last and start < offset + size:
                offset = max(offset, end)
        offsets[index] = offset
        placed.append((offset, offset + size, first, last))
    return offsets, max((end for _, end, _, _ in placed), default=0)


def place(
    inputs: Tensors, results: Tensors, buffers: Iterable[Tensor], launches: Iterable[Iterable[object]]
) -> Placement | None:
    """Place the tensors among each launch's arguments. None unless kernels alone led to the results.

    `buffers` are the tensors that were allocated for the kernels to write.
    """
    sizes = {buffer.data_ptr(): buffer.nbytes for buffer in buffers}
    places = {tensor.data_ptr(): (slot, 0) for slot, tensor in enumerate(inputs) if tensor is not None}
    outputs = [result for result in results if result is not None]
    for slot, output in enumerate(outputs, len(inputs)):
        if sizes.pop(output.data_ptr(), None) != output.nbytes:
            return None
        places[output.data_ptr()] = slot, 0

    uses: dict[int, list[int]] = {}
    for number, arguments in enumerate(launches):
        for tensor in arguments:
            if isinstance(tensor, Tensor) and tensor.data_ptr() not in places:
                uses.setdefault(tensor.data_ptr(), []).append(number)
    if not uses.keys() <= sizes.keys():  # A torch op made one: a copy, or another library's product.
        return None
    offsets, size = _pack([(sizes[address], used[0], used[-1]) for address, used in uses.items()])
    slot = len(inputs) + len(outputs)
    places |= {address: (slot, offset) for address, offset in zip(uses, offsets, strict=True)}
    return Placement(places, slot, size)
