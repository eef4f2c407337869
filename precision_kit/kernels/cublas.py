"""The product through cuBLASLt (`torch._int_mm`), and all else in plain PyTorch. It needs no Triton."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from precision_kit._warnings import FallbackWarning, warn_caller
from precision_kit.kernels import onednn, reference
from precision_kit.kernels.arithmetic import MAX_INT32_TERMS, cdiv

_CHUNK = 1 << 23


def _sums_at_once(device: torch.device) -> int:
    """How many int32 sums may exist at one time: 32 MB of them, or 1/512 of a larger card's memory.

    A large card is a fast one too, and would end a smaller chunk before the host had launched the next.
    """
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    return max(_CHUNK, memory // 512 // 4)


def _operand(codes: Tensor, rows: int) -> Tensor:
    """`codes` with zero rows added up to `rows`, dense, and at an address that cuBLASLt accepts."""
    if rows == codes.shape[0] and codes.is_contiguous() and codes.data_ptr() % 16 == 0:
        return onednn.row_major(codes)
    operand = codes.new_zeros(rows, codes.shape[1])
    operand[: codes.shape[0]] = codes
    return operand


def _int32_product(a: Tensor, b: Tensor) -> Tensor:
    m = a.shape[0]  # CUDA wants more than 16 rows.
    return torch._int_mm(_operand(a, m if m > 16 else 32), _operand(b, b.shape[0]).t())[:m]


def products_by_rows(a: Tensor, b: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield `a @ b.T` in chunks of rows: as int32, or as int64 where that could overflow."""
    n = b.shape[0]
    b = _operand(b, cdiv(n, 8) * 8)  # CUDA wants columns in multiples of 8. The codes' width is one already.
    height = cdiv(_sums_at_once(a.device), 256 * n) * 256
    for top in range(0, a.shape[0], height):
        rows = slice(top, top + height)
        yield rows, reference.product_in_pieces(a[rows], b, MAX_INT32_TERMS, _int32_product)[:, :n]


@functools.cache
def _warn_of_the_loop(device: torch.device) -> None:
    warn_caller(
        f"On {device} without Triton, int8 experts wait for the GPU in every product and run one expert at a "
        "time. They save memory, but are slow and cannot be captured in a CUDA graph. To leave them in "
        "float, pass experts=False to convert_to_int8.",
        FallbackWarning,
    )


class CublasBackend(reference.ReferenceBackend):
    """The reference's quantizers, with the product in `torch._int_mm`."""

    name = "cublas"

    def matmul(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        if a.device.type == "cpu" and not onednn.is_exact():
            return reference.matmul(a, a_scale, b, b_scale, bias, dtype)
        out = a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)
        for rows, product in products_by_rows(a, b):
            out[rows] = reference.rescale(product, a_scale[rows], b_scale, bias)
        return out

    def grouped_matmul(self, a: Tensor, *arguments: Any) -> Tensor:  # type: ignore[override]
        if a.is_cuda:
            _warn_of_the_loop(a.device)
        return super().grouped_matmul(a, *arguments)
