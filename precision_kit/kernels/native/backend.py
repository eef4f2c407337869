"""The native backend: the ops as launches of the C kernels."""

import copy
import ctypes
from collections.abc import Callable

import torch
from torch import Tensor

from precision_kit.kernels import reference
from precision_kit.kernels.arithmetic import BLOCK, Rotation, group_of, padded
from precision_kit.kernels.native.launcher import Launcher, Recorder
from precision_kit.kernels.protocol import Codes, CodesBothWays, Ops, Recording, Tensors

# The rotation is these factors and then a Hadamard transform, whose first column is all ones.
_SIGNS = (ctypes.c_float * BLOCK)(*(row[0] for row in reference.rotation_rows()))


def _rotation(rotate: Rotation) -> tuple[int | None, int]:
    """A `Rotation` of `csrc/rotation.h`."""
    return ctypes.addressof(_SIGNS) if rotate == 1 else None, group_of(rotate)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


class NativeBackend(reference.ReferenceBackend):
    """The ops in C."""

    name = "native"

    def __init__(self) -> None:
        self._launcher = Launcher()

    def _quantize_stack(
        self, x: Tensor, rotate: Rotation, per_tensor: bool, input_scale: Tensor | None, sums: Tensor | None
    ) -> Codes:
        """Quantize the rows of a matrix, or of each matrix in a stack."""
        if 1 not in x.stride()[-2:]:
            x = x.clone(memory_format=torch.contiguous_format)
        (groups, rows, length), strides = (1, *x.shape)[-3:], (0, *x.stride())[-3:]
        codes = self._launcher.empty((groups * rows, padded(length)), torch.int8)
        scale = self._launcher.empty((groups * rows,), torch.float32)
        recipe = *_rotation(rotate), _dense(input_scale), per_tensor
        self._launcher.launch(
            "quantize", x, x.dtype, groups, rows, length, *strides, *recipe, codes, scale, sums
        )
        return codes, scale

    def quantize(
        self, x: Tensor, rotate: Rotation, per_tensor: bool, input_scale: Tensor | None = None
    ) -> Codes:
        return self._quantize_stack(x, rotate, per_tensor, input_scale, None)

    def quantize_both(self, x: Tensor, rotate: Rotation, sums: bool) -> CodesBothWays:
        total = self._launcher.empty(x.shape[1:], torch.float32) if sums else None
        return (
            *self.quantize(x, rotate, False),
            *self._quantize_stack(x.t(), rotate > 0, False, None, total),
            total,
        )

    def dequantize(
        self, codes: Tensor, scale: Tensor, length: int, rotate: Rotation, dtype: torch.dtype
    ) -> Tensor:
        rows = codes.shape[0]
        out = self._launcher.empty((rows, length), dtype)
        self._launcher.launch(
            "dequantize", _dense(codes), _dense(scale), rows, length, *_rotation(rotate), out, dtype
        )
        return out

    def transpose_codes(
        self,
        codes: Tensor,
        scale: Tensor,
        length: int,
        rotate: Rotation,
        per_tensor: bool,
        dtype: torch.dtype,
    ) -> Codes:
        return self.quantize(self.dequantize(codes, scale, length, rotate, dtype).t(), rotate > 0, per_tensor)

    def quantize_columns(
        self, x: Tensor, scale: Tensor | None, groups: int, length: int, rotate: bool, per_tensor: bool,
        dtype: torch.dtype,
    ) -> Codes:  # fmt: skip
        values = x if scale is None else self.dequantize(x, scale, length, rotate, dtype)
        return self._quantize_stack(values.unflatten(0, (groups, -1)).mT, rotate, per_tensor, None, None)

    def matmul(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return self.grouped_matmul(a, a_scale, b, b_scale, bias, None, dtype)

    def grouped_matmul(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None,
        ends: Tensor | None, dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        (m, k), groups = a.shape, 1 if ends is None else ends.shape[0]
        n = b.shape[0] // groups
        out = self._launcher.empty((m, n), dtype)
        operands = *map(_dense, (a, a_scale, b, b_scale, bias)), None if bias is None else bias.dtype
        self._launcher.launch("matmul", *operands, out, dtype, m, n, k, _dense(ends), groups)
        return out

    def record(self, computation: Callable[[Ops], Tensors], inputs: Tensors) -> Recording:
        recording = copy.copy(self)
        recording._launcher = recorder = Recorder(inputs)
        return recorder.finish(computation(recording))
