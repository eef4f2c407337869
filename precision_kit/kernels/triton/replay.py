"""Recording a computation's launches, and making them again on other addresses without Triton's JIT."""

import copy
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_kit.kernels.arithmetic import cdiv
from precision_kit.kernels.protocol import Recording, Tensors
from precision_kit.kernels.triton import private
from precision_kit.kernels.triton.launcher import INTERPRETED, Launcher, launching_on, start_driver

_ALIGNMENT = 512  # As torch's CUDA allocator aligns a tensor.


class _Recorded(NamedTuple):
    kernel: Any
    compiled: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, object]


class _Address(int):
    """An address in the place of a TMA descriptor's tensor, of which a launch asks nothing more."""

    def data_ptr(self) -> int:
        return int(self)


def _tensor_of(argument: object) -> Tensor | None:
    """The tensor that a kernel's argument is, or that it describes for TMA."""
    tensor = argument if isinstance(argument, Tensor) else getattr(argument, "base", None)
    return tensor if isinstance(tensor, Tensor) else None


def _rebased(descriptor: Any, base: object) -> Any:
    descriptor = copy.copy(descriptor)
    descriptor.base = base
    return descriptor


def _pack(buffers: Sequence[tuple[int, int, int]]) -> tuple[list[int], int]:
    """Place buffers of (bytes, first launch, last launch) in one workspace. Return the offsets and its size.

    Launches on a stream run in order, so two buffers may share bytes if no launch lies in both spans.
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


class Recorder(Launcher):
    """A `Launcher` that also notes what it does, for one computation on `inputs`."""

    def __init__(self, inputs: Tensors) -> None:
        super().__init__(next(tensor.device for tensor in inputs if tensor is not None))
        self._inputs = inputs
        self._buffers: dict[int, Tensor] = {}  # By address. They stay alive, so no address is used twice.
        self._launches: list[_Recorded] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        buffer = super().empty(shape, dtype)
        self._buffers[buffer.data_ptr()] = buffer
        return buffer

    def launch(self, kernel: Any, programs: int, *arguments: object, **options: object) -> Any:
        compiled = super().launch(kernel, programs, *arguments, **options)
        self._launches.append(_Recorded(kernel, compiled, programs, arguments, options))
        return compiled

    def finish(self, results: Tensors) -> Recording:
        """Turn the notes into a `Replay`, if kernels alone led from the inputs to `results`."""
        inputs = [(tensor.data_ptr(), slot) for slot, tensor in enumerate(self._inputs) if tensor is not None]
        # Two inputs at one address cannot be told apart. A later call may pass two different ones.
        if self.provisional or len(dict(inputs)) < len(inputs):
            return Recording(results, provisional=True)

        # A slot is a position in the list of addresses: the inputs, then the results, then the workspace.
        places = {address: (slot, 0) for address, slot in inputs}
        outputs = [result for result in results if result is not None]
        for slot, output in enumerate(outputs, len(self._inputs)):
            buffer = self._buffers.pop(output.data_ptr(), None)
            if buffer is None or buffer.nbytes != output.nbytes:
                return Recording(results)
            places[output.data_ptr()] = slot, 0

        uses: dict[int, list[int]] = {}
        for number, launch in enumerate(self._launches):
            for tensor in map(_tensor_of, launch.arguments):
                if tensor is not None and tensor.data_ptr() not in places:
                    uses.setdefault(tensor.data_ptr(), []).append(number)
        if not uses.keys() <= self._buffers.keys():  # A torch op made one: a copy, or cuBLASLt's product.
            return Recording(results)
        offsets, size = _pack([(self._buffers[at].nbytes, used[0], used[-1]) for at, used in uses.items()])
        workspace_slot = len(self._inputs) + len(outputs)
        places |= {address: (workspace_slot, offset) for address, offset in zip(uses, offsets, strict=True)}

        launches = [_prepare(launch, places) for launch in self._launches]
        return Recording(results, Replay(self.device, launches, results, size).run)


class _Launch(NamedTuple):
    run: Callable[..., None]
    arguments: list[Any]  # With gaps for the stream and the addresses.
    pointers: list[tuple[int, int, int]]  # The position of each address, its slot, and an offset from that.
    descriptors: list[tuple[int, Any]]  # The positions at which the address goes inside a TMA descriptor.
    compiled: Any  # Triton unloads a kernel once nothing refers to it.


def _prepare(launch: _Recorded, places: dict[int, tuple[int, int]]) -> _Launch:
    run, arguments = (
        _interpreted(launch) if INTERPRETED else private.direct_launch(launch.compiled, launch.programs)
    )
    pointers, descriptors = [], []
    for position, argument in enumerate(launch.arguments, len(arguments)):
        tensor = _tensor_of(argument)
        arguments.append(argument if tensor is None else None)
        if tensor is not None:
            pointers.append((position, *places[tensor.data_ptr()]))
            if tensor is not argument:
                descriptors.append((position, _rebased(argument, None)))
    return _Launch(run, arguments, pointers, descriptors, launch.compiled)


class Replay:
    """Recorded launches. It holds no tensor: each run allocates its results and one workspace."""

    def __init__(
        self, device: torch.device, launches: list[_Launch], results: Tensors, workspace: int
    ) -> None:
        self._device, self._launches, self._workspace = device, launches, workspace
        self._layouts = [r if r is None else (tuple(r.shape), r.stride(), r.dtype) for r in results]
        self._current_device: Callable[[], int] = int if INTERPRETED else start_driver().get_current_device
        self._current_stream: Callable[[int], int] = int if INTERPRETED else start_driver().get_current_stream
        with launching_on(device):
            self._index = self._current_device()

    def run(self, addresses: list[int]) -> Tensors:
        """Launch on the current stream, given the address of each input. The list is used up."""
        if self._current_device() != self._index:
            with torch.cuda.device(self._index):
                return self.run(addresses)
        device = self._device
        results: list[Tensor | None] = []
        for layout in self._layouts:
            if layout is None:
                results.append(None)
            else:
                result = torch.empty_strided(layout[0], layout[1], dtype=layout[2], device=device)
                results.append(result)
                addresses.append(result.data_ptr())
        workspace = torch.empty(self._workspace, dtype=torch.uint8, device=device)
        addresses.append(workspace.data_ptr())
        stream = self._current_stream(self._index)
        for run, template, pointers, descriptors, _ in self._launches:
            arguments = template.copy()  # Another thread may be running the same plan.
            arguments[private.STREAM_POSITION] = stream
            for position, slot, offset in pointers:
                arguments[position] = addresses[slot] + offset
            for position, descriptor in descriptors:
                arguments[position] = _rebased(descriptor, _Address(arguments[position]))
            run(*arguments)
        return results


def _interpreted(launch: _Recorded) -> tuple[Callable[..., None], list[Any]]:
    """`private.direct_launch` for Triton's interpreter, which wants a CPU tensor at each address."""
    layouts = [t if t is None else (t.shape, t.stride(), t.dtype) for t in map(_tensor_of, launch.arguments)]
    start = functools.partial(launch.kernel[(launch.programs,)], **launch.options)
    header = [None] * (private.STREAM_POSITION + 1)

    def restore(argument: Any, layout: Any) -> Any:
        if layout is None:
            return argument
        if not isinstance(argument, int):
            return _rebased(argument, restore(argument.base, layout))
        shape, strides, dtype = layout
        count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(argument)
        return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)

    def run(*arguments: Any) -> None:
        with launching_on(torch.device("cpu")):
            start(*map(restore, arguments[private.STREAM_POSITION + 1 :], layouts))

    return run, header
