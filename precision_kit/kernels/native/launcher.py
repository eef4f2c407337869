"""Launching the C kernels one by one, and recording those launches so that one call makes them all again."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from precision_kit._tensors import has_memory
from precision_kit.kernels.native import library
from precision_kit.kernels.placement import Placement, layouts_of, place, share_an_address
from precision_kit.kernels.protocol import Recording, Tensors

Argument = Tensor | torch.dtype | int | None

_CPU = torch.device("cpu")


def address_of(tensor: Tensor) -> int:
    """Where a kernel finds the tensor's values."""
    if tensor.numel() and not has_memory(tensor):
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} has no memory. If it is a parameter that FSDP has "
            "freed, call the model itself, so that FSDP gathers it first."
        )
    return tensor.data_ptr()


def _as_integer(argument: Argument) -> int:
    if isinstance(argument, Tensor):
        return address_of(argument)
    return library.DTYPES[argument] if isinstance(argument, torch.dtype) else argument or 0


class Launcher:
    """Allocates buffers and launches kernels."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A new contiguous buffer, which only kernels may write."""
        return torch.empty(shape, dtype=dtype, device=_CPU)

    def launch(self, kernel: str, *arguments: Argument) -> None:
        """Run `kernel`. The arguments are the fields of its struct in `csrc/`."""
        library.run(library.assemble([(kernel, [(library.NO_SLOT, _as_integer(a)) for a in arguments])]))


class Recorder(Launcher):
    """A `Launcher` that also notes what it does, for one computation on `inputs`."""

    def __init__(self, inputs: Tensors) -> None:
        self._inputs = inputs
        self._buffers: list[Tensor] = []  # They stay alive, so no address is used twice.
        self._launches: list[tuple[str, Sequence[Argument]]] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self._buffers.append(super().empty(shape, dtype))
        return self._buffers[-1]

    def launch(self, kernel: str, *arguments: Argument) -> None:
        super().launch(kernel, *arguments)
        self._launches.append((kernel, arguments))

    def finish(self, results: Tensors) -> Recording:
        """Turn the notes into a `Replay`, if kernels alone led from the inputs to `results`."""
        if share_an_address(self._inputs):
            return Recording(results, provisional=True)
        placement = place(self._inputs, results, self._buffers, [used for _, used in self._launches])
        if placement is None:
            return Recording(results)
        launches = [(kernel, [_placed(a, placement) for a in used]) for kernel, used in self._launches]
        program = library.assemble(launches, placement.workspace)
        return Recording(results, Replay(program, results, placement.workspace_slot).run)


def _placed(argument: Argument, placement: Placement) -> tuple[int, int]:
    if not isinstance(argument, Tensor):
        return library.NO_SLOT, _as_integer(argument)
    slot, offset = placement.places[argument.data_ptr()]
    return library.WORKSPACE_SLOT if slot == placement.workspace_slot else slot, offset


class Replay:
    """Recorded launches. It holds no tensor: each run allocates its results, and makes one native call."""

    def __init__(self, program: bytes, results: Tensors, slots: int) -> None:
        self._program, self._layouts = program, layouts_of(results)
        self._pack = struct.Struct(f"{slots}q").pack

    def run(self, addresses: list[int]) -> Tensors:
        """Launch, given the address of each input. The list is used up."""
        results: list[Tensor | None] = []
        for layout in self._layouts:
            if layout is None:
                results.append(None)
            else:
                result = torch.empty_strided(layout[0], layout[1], dtype=layout[2], device=_CPU)
                results.append(result)
                addresses.append(result.data_ptr())
        library.run(self._program, self._pack(*addresses))
        return results
