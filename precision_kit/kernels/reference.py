"""The int8 arithmetic in plain PyTorch: the oracle of the other backends. It runs on any device."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from precision_kit._tensors import is_capturing
from precision_kit._torch_private import has_widening_mm
from precision_kit.kernels.arithmetic import (
    BLOCK,
    MAX_INT32_TERMS,
    MIN_SCALE,
    ROTATION_SIGNS,
    Rotation,
    padded,
    scaled_dtype,
)
from precision_kit.kernels.protocol import Codes, CodesBothWays, Ops, Recording, Tensors

_MAX_FP32_TERMS = 1024  # 1024 * 128 * 128 = 2^24, up to which fp32 holds every integer.


def rotation_rows(rotate: Rotation = True) -> list[list[float]]:
    """The values of `rotation_matrix`."""
    if rotate == 1:
        return [
            [(-1) ** ((i & j).bit_count() + (ROTATION_SIGNS >> i & 1)) / 8 for j in range(BLOCK)]
            for i in range(BLOCK)
        ]
    # Each digit in base 4 in which the row and the column add up to 3 changes the sign.
    by_xor = [(-1) ** (xor & xor >> 1 & 0x55).bit_count() / rotate**0.5 for xor in range(rotate)]
    return [[by_xor[i ^ j] for j in range(rotate)] for i in range(rotate)]


@functools.cache
def _host_rotation(rotate: Rotation, pinned: bool) -> Tensor:
    with torch.inference_mode(False):
        matrix = torch.tensor(rotation_rows(rotate), dtype=torch.float32, device="cpu")
        return matrix.pin_memory() if pinned else matrix


def rotation_matrix(device: torch.device, rotate: Rotation = True) -> Tensor:
    """The orthogonal matrix by which each block of a row is multiplied. Ours is `D @ H / 8`."""
    # Copied per call: a cached device tensor could be born in a CUDA graph's private pool.
    return _host_rotation(rotate, device.type == "cuda").to(device, non_blocking=True)


def _fp32_mm(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out=a.new_empty(a.shape[0], b.shape[1]))  # Autocast leaves `out=` calls alone.


def widening_mm(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` as fp32, never rounded to 16 bits on the way."""
    if a.numel() and b.numel() and has_widening_mm(a.device, a.dtype):
        return torch.mm(a, b, out_dtype=torch.float32)
    return _fp32_mm(a.float(), b.float())


def _multiply_blocks(values: Tensor, matrix: Tensor) -> Tensor:
    return _fp32_mm(values.view(-1, len(matrix)), matrix).view(values.shape)


def quantize(x: Tensor, rotate: Rotation, per_tensor: bool, input_scale: Tensor | None = None) -> Codes:
    if input_scale is not None:
        x = (x * input_scale).to(scaled_dtype(x.dtype))
    rows, length = x.shape
    if length % BLOCK:
        x = torch.nn.functional.pad(x, (0, padded(length) - length))
    values = x.contiguous().float()
    if rotate:
        values = _multiply_blocks(values, rotation_matrix(x.device, rotate))
    absmax = torch.maximum(values.amax(1), values.amin(1).neg_())  # Each of these keeps a NaN.
    if per_tensor:
        absmax = absmax.amax().expand(rows)
    # A tensor as the divisor: CUDA would multiply by a number's reciprocal, and round differently.
    scale = (absmax / absmax.new_full((), 127)).clamp_min_(MIN_SCALE)
    inverse = scale.reciprocal()[:, None]
    scaled = values * inverse if values is x else values.mul_(inverse)
    return scaled.round_().to(torch.int8), scale.masked_fill_(absmax == 0, 0)


def quantize_both(x: Tensor, rotate: Rotation, sums: bool) -> CodesBothWays:
    total = x.sum(0, dtype=torch.float32) if sums else None
    return *quantize(x, rotate, False), *quantize(x.t(), bool(rotate), False), total


def dequantize(codes: Tensor, scale: Tensor, length: int, rotate: Rotation, dtype: torch.dtype) -> Tensor:
    values = codes.contiguous().float()
    if rotate:  # Exact: short sums of small integers over a power of two.
        values = _multiply_blocks(values, rotation_matrix(codes.device, rotate).t())
    return (values[:, :length] * scale[:, None]).to(dtype)


def transpose_codes(
    codes: Tensor, scale: Tensor, length: int, rotate: Rotation, per_tensor: bool, dtype: torch.dtype
) -> Codes:
    return quantize(dequantize(codes, scale, length, rotate, dtype).t(), bool(rotate), per_tensor)


def product_in_pieces(
    a: Tensor, b: Tensor, terms: int, product: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """The exact `a @ b.T`, from a `product` that is exact for sums of up to `terms` terms."""
    length = a.shape[1]
    if length <= terms:
        return product(a, b)
    wide = torch.int32 if length <= MAX_INT32_TERMS else torch.int64
    total = product(a[:, :terms], b[:, :terms]).to(wide)
    for start in range(terms, length, terms):
        total += product(a[:, start : start + terms], b[:, start : start + terms]).to(wide)
    return total


def exact_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T` of two matrices of codes, in a dtype that holds it exactly."""
    return product_in_pieces(a, b, _MAX_FP32_TERMS, lambda a, b: _fp32_mm(a.float(), b.float().t()))


def rescale(product: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None) -> Tensor:
    """Turn an integer product into the fp32 output."""
    # The scales meet first, so that a huge operand times a tiny one does not overflow on the way.
    out = torch.outer(a_scale, b_scale).mul_(product)
    if bias is not None:
        out += bias
    return out


def matmul(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return rescale(exact_product(a, b), a_scale, b_scale, bias).to(dtype)


def _occupied_groups(ends: Tensor) -> list[tuple[int, slice]]:
    """The number and the rows of each group that has any. On a GPU, this waits for `ends`."""
    if is_capturing(ends.device):
        raise RuntimeError(
            "Without the Triton kernels, int8 experts read their token counts on the host, which a CUDA "
            "graph cannot capture: `precision-kit doctor` says why Triton is not in use."
        )
    bounds = itertools.pairwise([0, *ends.tolist()])
    return [(group, slice(first, last)) for group, (first, last) in enumerate(bounds) if first < last]


class ReferenceBackend:
    """The functions of this module as a `Backend`. Others inherit from it what they do not speed up."""

    name = "reference"

    def quantize(
        self, x: Tensor, rotate: Rotation, per_tensor: bool, input_scale: Tensor | None = None
    ) -> Codes:
        return quantize(x, rotate, per_tensor, input_scale)

    def quantize_both(self, x: Tensor, rotate: Rotation, sums: bool) -> CodesBothWays:
        return quantize_both(x, rotate, sums)

    def dequantize(
        self, codes: Tensor, scale: Tensor, length: int, rotate: Rotation, dtype: torch.dtype
    ) -> Tensor:
        return dequantize(codes, scale, length, rotate, dtype)

    def transpose_codes(
        self,
        codes: Tensor,
        scale: Tensor,
        length: int,
        rotate: Rotation,
        per_tensor: bool,
        dtype: torch.dtype,
    ) -> Codes:
        return transpose_codes(codes, scale, length, rotate, per_tensor, dtype)

    def matmul(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return matmul(a, a_scale, b, b_scale, bias, dtype)

    def quantize_matmul(
        self, x: Tensor, rotate: Rotation, input_scale: Tensor | None, b: Tensor, b_scale: Tensor,
        bias: Tensor | None, dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        return self.matmul(*self.quantize(x, rotate, False, input_scale), b, b_scale, bias, dtype)

    def quantize_columns(
        self, x: Tensor, scale: Tensor | None, groups: int, length: int, rotate: bool, per_tensor: bool,
        dtype: torch.dtype,
    ) -> Codes:  # fmt: skip
        values = x if scale is None else dequantize(x, scale, length, rotate, dtype)
        return quantize(values.unflatten(0, (groups, -1)).mT.flatten(0, 1), rotate, per_tensor)

    def grouped_matmul(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, ends: Tensor,
        dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        n = b.shape[0] // ends.shape[0]
        out = a.new_zeros(a.shape[0], n, dtype=dtype)
        for group, rows in _occupied_groups(ends):
            own = slice(group * n, (group + 1) * n)
            own_bias = None if bias is None else bias[own]
            out[rows] = self.matmul(a[rows], a_scale[rows], b[own], b_scale[own], own_bias, dtype)
        return out

    def gathered_matmul(
        self, a: Tensor, a_scale: Tensor, index: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None,
        ends: Tensor, dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        index = index.clamp(0, a.shape[0] - 1)
        return self.grouped_matmul(a[index], a_scale[index], b, b_scale, bias, ends, dtype)

    def grouped_float_matmul(self, a: Tensor, b: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
        out = a.new_zeros(a.shape[0], b.shape[2], dtype=dtype)
        for group, rows in _occupied_groups(ends):
            out[rows] = widening_mm(a[rows], b[group])
        return out

    def grouped_outer(
        self, a: Tensor, b: Tensor, ends: Tensor, int8: bool, rotate: bool, dtype: torch.dtype
    ) -> Tensor:
        out = a.new_zeros(ends.shape[0], a.shape[1], b.shape[1], dtype=dtype)
        for group, rows in _occupied_groups(ends):
            left, right = a[rows].t(), b[rows].t()
            if int8:
                codes = *self.quantize(left, rotate, False), *self.quantize(right, rotate, False)
                out[group] = self.matmul(*codes, None, dtype)
            else:
                out[group] = widening_mm(left, right.t())
        return out

    def record(self, computation: Callable[[Ops], Tensors], inputs: Tensors) -> Recording:
        return Recording(computation(self))
