"""Checking an implementation against the reference, on random data that leaves the global RNG alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from precision_kit.kernels import reference


class MismatchError(RuntimeError):
    """An implementation's result is not the reference's."""


def _values(shape: Sequence[int], dtype: torch.dtype, transposed: bool, finite: bool) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    x = torch.empty(*shape, dtype=torch.float32, device="cpu").normal_(generator=generator)
    x *= x.new_empty(shape[0], 1).uniform_(0.1, 10, generator=generator)
    x[1] = 0
    if not finite:
        x[2, 0], x[3, -1] = float("nan"), float("-inf")
    return (x.t().contiguous().t() if transposed else x).to(dtype)


def _require_close(what: str, actual: Tensor, expected: Tensor, rtol: float, atol: float = 0) -> None:
    actual, finite = actual.to(expected.device), expected.isfinite()
    close = (actual.float() - expected.float()).abs() <= atol + rtol * expected.float().abs()
    if wrong := int(torch.where(finite, ~close, actual.isfinite()).sum()):
        raise MismatchError(f"{wrong} of {expected.numel()} {what} differ from the reference")


def _require_same_codes(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    _require_close("scales", actual[1], expected[1], rtol=1e-2)
    # A rotation summed in another order, or in tf32, moves a few values across a rounding boundary.
    finite = expected[1].isfinite()
    difference = (actual[0].cpu().float() - expected[0])[finite].abs()
    if difference.max() > 1 or difference.mean() > 0.1:
        raise MismatchError(f"codes differ from the reference by up to {int(difference.max())}")


def check_quantize(
    quantize: Callable[[Tensor], Sequence[Any]],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    *,
    rotate: bool,
    per_tensor: bool = False,
    transposed: bool = False,
) -> None:
    """Raise a MismatchError unless `quantize(x)` gives the reference's `quantize`, or its `quantize_both`."""
    x = _values(shape, dtype, transposed, finite=per_tensor)
    actual = quantize(x.to(device))
    _require_same_codes(actual, reference.quantize(x, rotate, per_tensor))
    if len(actual) > 2:
        _require_same_codes(actual[2:], reference.quantize(x.t(), rotate, False))
    if len(actual) > 2 and actual[4] is not None:
        _require_close("sums", actual[4], x.float().sum(0), rtol=1e-4, atol=1e-4 * shape[0])


def check_dequantize(
    dequantize: Callable[..., Tensor], length: int, dtype: torch.dtype, device: torch.device, *, rotate: bool
) -> None:
    """Raise a MismatchError unless `dequantize` gives what the reference's does."""
    codes, scale = reference.quantize(_values((67, length), dtype, False, True), rotate, False)
    actual = dequantize(codes.to(device), scale.to(device), length, rotate, dtype)
    expected = reference.dequantize(codes, scale, length, rotate, dtype)
    _require_close("values", actual, expected, rtol=2 * torch.finfo(dtype).eps, atol=1e-6)


def check_transpose_codes(
    transpose_codes: Callable[..., Sequence[Tensor]],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    *,
    rotate: bool,
    per_tensor: bool = False,
) -> None:
    """Raise a MismatchError unless `transpose_codes` gives what the reference's does."""
    codes, scale = reference.quantize(_values(shape, dtype, False, True), rotate, per_tensor)
    options = shape[1], rotate, per_tensor, dtype
    actual = transpose_codes(codes.to(device), scale.to(device), *options)
    _require_same_codes(actual, reference.transpose_codes(codes, scale, *options))


class MatmulProbe:
    """Random arguments for `matmul`, with the exact result for a sample of rows that meets every tile."""

    def __init__(
        self, m: int, n: int, k: int, bias: torch.dtype | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def codes(rows: int) -> Tensor:
            return torch.randint(-127, 128, (rows, k), generator=generator, dtype=torch.int8, device=device)

        def floats(size: int) -> Tensor:
            return torch.rand(size, generator=generator, dtype=torch.float32, device=device) + 0.5

        a, a_scale = codes(m), floats(m) / (5000 * k**0.5)  # Results near 1.
        rest = codes(n), floats(n), None if bias is None else floats(n).to(bias), dtype
        self.arguments: tuple[Any, ...] = a, a_scale, *rest
        self._rows = slice((m - 1) % 13, None, 13) if m > 256 else slice(None)
        self._expected = reference.matmul(a[self._rows], a_scale[self._rows], *rest)

    def check(self, matmul: Callable[..., Tensor]) -> None:
        """Raise a MismatchError unless `matmul` gives the exact product, to the rounding of the result."""
        actual = matmul(*self.arguments)[self._rows]
        _require_close("products", actual, self._expected, rtol=torch.finfo(actual.dtype).eps, atol=1e-6)
