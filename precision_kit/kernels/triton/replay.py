"""Recording a computation's launches, and making them again on other addresses without Triton's JIT."""

import copy
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_kit.kernels.placement import layouts_of, place, share_an_address
from precision_kit.kernels.protocol import Recording, Tensors
from precision_kit.kernels.triton import private
from precision_kit.kernels.triton.launcher import INTERPRETED, Launcher, launching_on, start_driver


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


class Recorder(Launcher):
    """A `Launcher` that also notes what it does, for one computation on `inputs`."""

    def __init__(self, inputs: Tensors) -> None:
        super().__init__(next(tensor.device for tensor in inputs if tensor is not None))
        self._inputs = inputs
        self._buffers: list[Tensor] = []  # They stay alive, so no address is used twice.
        self._launches: list[_Recorded] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        buffer = super().empty(shape, dtype)
        self._buffers.append(buffer)
        return buffer

    def launch(self, kernel: Any, programs: int, *arguments: object, **options: object) -> Any:
        compiled = super().launch(kernel, programs, *arguments, **options)
        self._launches.append(_Recorded(kernel, compiled, programs, arguments, options))
        return compiled

    def finish(self, results: Tensors) -> Recording:
        """Turn the notes into a `Replay`, if kernels alone led from the inputs to `results`."""
        if self.provisional or share_an_address(self._inputs):
            return Recording(results, provisional=True)
        used = [map(_tensor_of, launch.arguments) for launch in self._launches]
        placement = place(self._inputs, results, self._buffers, used)
        if placement is None:
            return Recording(results)
        launches = [_prepare(launch, placement.places) for launch in self._launches]
        return Recording(results, Replay(self.device, launches, results, placement.workspace).run)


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
        self._layouts = layouts_of(results)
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
