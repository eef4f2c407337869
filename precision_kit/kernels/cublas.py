"""The product through cuBLASLt (`torch._int_mm`), and all else in plain PyTorch. It needs no Triton."""

import torch
from torch import Tensor

from precision_kit.kernels import reference
from precision_kit.kernels.arithmetic import MAX_INT32_TERMS, cdiv

quantize = reference.quantize
quantize_both = reference.quantize_both
dequantize = reference.dequantize


def _operand(codes: Tensor, rows: int) -> Tensor:
    """`codes` with zero rows added up to `rows`, dense, and at an address that cuBLASLt accepts."""
    if rows == codes.shape[0] and codes.is_contiguous() and codes.data_ptr() % 16 == 0:
        return codes
    operand = codes.new_zeros(rows, codes.shape[1])
    operand[: codes.shape[0]] = codes
    return operand


def _int32_product(a: Tensor, b: Tensor) -> Tensor:
    # CUDA wants more than 16 rows, and columns in multiples of 8. The codes' width is one already.
    m, n = a.shape[0], b.shape[0]
    return torch._int_mm(_operand(a, m if m > 16 else 32), _operand(b, cdiv(n, 8) * 8).t())[:m, :n]


def exact_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T` of two matrices of codes, as int32, or as int64 where that could overflow."""
    return reference.product_in_pieces(a, b, MAX_INT32_TERMS, _int32_product)


def matmul(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    return reference.rescale(exact_product(a, b), a_scale, b_scale, bias, out_dtype)
