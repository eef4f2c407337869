"""The int8 arithmetic in plain PyTorch: the oracle of the other backends. It runs on any device."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from precision_kit.kernels.arithmetic import BLOCK, MAX_INT32_TERMS, MIN_SCALE, ROTATION_SIGNS, padded
from precision_kit.kernels.protocol import Codes, CodesBothWays, Ops, Recording, Tensors

_MAX_FP32_TERMS = 1024  # 1024 * 128 * 128 = 2^24, up to which fp32 holds every integer.


@functools.cache
def _host_rotation(pinned: bool) -> Tensor:
    signs = [
        [(-1) ** ((i & j).bit_count() + (ROTATION_SIGNS >> i & 1)) for j in range(BLOCK)]
        for i in range(BLOCK)
    ]
    with torch.inference_mode(False):
        matrix = torch.tensor(signs, dtype=torch.float32, device="cpu") / 8
        return matrix.pin_memory() if pinned else matrix


def rotation_matrix(device: torch.device) -> Tensor:
    """The orthogonal matrix `D @ H / 8` by which each block of a row is multiplied."""
    # Copied per call: a cached device tensor could be born in a CUDA graph's private pool.
    return _host_rotation(device.type == "cuda").to(device, non_blocking=True)


def _fp32_mm(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out=a.new_empty(a.shape[0], b.shape[1]))  # Autocast leaves `out=` calls alone.


def _multiply_blocks(values: Tensor, matrix: Tensor) -> Tensor:
    return _fp32_mm(values.view(-1, BLOCK), matrix).view(values.shape)


def quantize(x: Tensor, rotate: bool, per_tensor: bool) -> Codes:
    rows, length = x.shape
    if length % BLOCK:
        x = torch.nn.functional.pad(x, (0, padded(length) - length))
    values = x.contiguous().float()
    if rotate:
        values = _multiply_blocks(values, rotation_matrix(x.device))
    absmax = torch.maximum(values.amax(1), values.amin(1).neg_())  # Each of these keeps a NaN.
    if per_tensor:
        absmax = absmax.amax().expand(rows)
    # A tensor as the divisor: CUDA would multiply by a number's reciprocal, and round differently.
    scale = (absmax / absmax.new_full((), 127)).clamp_min_(MIN_SCALE)
    inverse = scale.reciprocal()[:, None]
    scaled = values * inverse if values is x else values.mul_(inverse)
    return scaled.round_().to(torch.int8), scale.masked_fill_(absmax == 0, 0)


def quantize_both(x: Tensor, rotate: bool, sums: bool) -> CodesBothWays:
    total = x.sum(0, dtype=torch.float32) if sums else None
    return *quantize(x, rotate, False), *quantize(x.t(), rotate, False), total


def dequantize(codes: Tensor, scale: Tensor, length: int, rotate: bool, dtype: torch.dtype) -> Tensor:
    values = codes.contiguous().float()
    if rotate:  # Exact: sums of 64 eighths of small integers.
        values = _multiply_blocks(values, rotation_matrix(codes.device).t())
    return (values[:, :length] * scale[:, None]).to(dtype)


def transpose_codes(
    codes: Tensor, scale: Tensor, length: int, rotate: bool, per_tensor: bool, dtype: torch.dtype
) -> Codes:
    return quantize(dequantize(codes, scale, length, rotate, dtype).t(), rotate, per_tensor)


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


class ReferenceBackend:
    """The functions of this module as a `Backend`. Others inherit from it what they do not speed up."""

    name = "reference"

    quantize = staticmethod(quantize)
    quantize_both = staticmethod(quantize_both)
    dequantize = staticmethod(dequantize)
    transpose_codes = staticmethod(transpose_codes)

    def matmul(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return matmul(a, a_scale, b, b_scale, bias, dtype)

    def record(self, computation: Callable[[Ops], Tensors], inputs: Tensors) -> Recording:
        return Recording(computation(self))
