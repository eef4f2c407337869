"""Checking an implementation against the reference, on random data that leaves the global RNG alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from precision_kit.kernels import reference
from precision_kit.kernels.arithmetic import Rotation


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
    quantize: Callable[..., Sequence[Any]],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    *,
    rotate: Rotation,
    per_tensor: bool = False,
    transposed: bool = False,
    scaled: bool = False,
) -> None:
    """Raise a MismatchError unless `quantize(x)` gives the reference's `quantize`, or its `quantize_both`.

    With `scaled`, the call is `quantize(x, input_scale)`.
    """
    x = _values(shape, dtype, transposed, finite=per_tensor)
    input_scale = [torch.arange(shape[1], dtype=torch.float32, device="cpu") % 7 + 0.3] if scaled else []
    actual = quantize(*(tensor.to(device) for tensor in (x, *input_scale)))
    _require_same_codes(actual, reference.quantize(x, rotate, per_tensor, *input_scale))
    if len(actual) > 2:
        _require_same_codes(actual[2:], reference.quantize(x.t(), bool(rotate), False))
    if len(actual) > 2 and actual[4] is not None:
        _require_close("sums", actual[4], x.float().sum(0), rtol=1e-4, atol=1e-4 * shape[0])


def check_dequantize(
    dequantize: Callable[..., Tensor],
    length: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    rotate: Rotation,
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
    rotate: Rotation,
    per_tensor: bool = False,
) -> None:
    """Raise a MismatchError unless `transpose_codes` gives what the reference's does."""
    codes, scale = reference.quantize(_values(shape, dtype, False, True), rotate, per_tensor)
    options = shape[1], rotate, per_tensor, dtype
    actual = transpose_codes(codes.to(device), scale.to(device), *options)
    _require_same_codes(actual, reference.transpose_codes(codes, scale, *options))


def require_equal(what: str, actual: Tensor, expected: Tensor) -> None:
    """Raise a MismatchError unless the values are the same, as tuning promises of every product."""
    if wrong := int((actual.to(expected.device) != expected).sum()):
        raise MismatchError(f"{wrong} of {expected.numel()} {what} differ from the reference")


def random_operands(
    m: int, n: int, k: int, bias: torch.dtype | None, device: torch.device
) -> tuple[Any, ...]:
    """The codes and scales of both operands of `matmul`, and the bias, for results near 1."""
    generator = torch.Generator(device).manual_seed(0)

    def codes(rows: int) -> Tensor:
        return torch.randint(-127, 128, (rows, k), generator=generator, dtype=torch.int8, device=device)

    def floats(size: int) -> Tensor:
        return torch.rand(size, generator=generator, dtype=torch.float32, device=device) + 0.5

    a = codes(m), floats(m) / (5000 * k**0.5)
    return *a, codes(n), floats(n), None if bias is None else floats(n).to(bias)


class MatmulProbe:
    """Random arguments for `matmul`, with the exact result for a sample of rows that meets every tile."""

    def __init__(
        self, m: int, n: int, k: int, bias: torch.dtype | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.arguments: tuple[Any, ...] = *random_operands(m, n, k, bias, device), dtype
        a, a_scale, *rest = self.arguments
        self._rows = slice((m - 1) % 13, None, 13) if m > 256 else slice(None)
        self._expected = reference.matmul(a[self._rows], a_scale[self._rows], *rest)

    def check(self, matmul: Callable[..., Tensor]) -> None:
        """Raise a MismatchError unless `matmul` gives the reference's bits."""
        require_equal("products", matmul(*self.arguments)[self._rows], self._expected)


_REFERENCE = reference.ReferenceBackend()
# Groups that fill more than a tile, have no row, one row and a block, and then rows that are in none.
_ENDS, _ROWS = (131, 131, 132, 196), 201


def _run_both(
    op: Callable[..., Any], expected: Callable[..., Any], device: torch.device, *arguments: object
) -> tuple[Any, Any]:
    return op(*(x.to(device) if isinstance(x, Tensor) else x for x in arguments)), expected(*arguments)


def _ends(groups: int) -> Tensor:
    """`_ENDS`, after as many empty groups as make `groups`."""
    return torch.tensor((0,) * (groups - len(_ENDS)) + _ENDS, dtype=torch.int32, device="cpu")


def check_quantize_columns(
    op: Callable[..., Sequence[Tensor]],
    length: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    rotate: bool,
    per_tensor: bool = False,
    from_codes: bool = False,
) -> None:
    """Raise a MismatchError unless `op` gives what the reference's `quantize_columns` does."""
    x = _values((2 * 200, length), dtype, False, True)
    source = reference.quantize(x, rotate, False) if from_codes else (x, None)
    options = 2, length, rotate, per_tensor, dtype
    _require_same_codes(*_run_both(op, _REFERENCE.quantize_columns, device, *source, *options))


def check_grouped_matmul(
    op: Callable[..., Tensor],
    groups: int,
    n: int,
    bias: torch.dtype | None,
    dtype: torch.dtype,
    device: torch.device,
    *,
    gathered: bool = False,
) -> None:
    """Raise a MismatchError unless `op` has the bits of `grouped_matmul`, or of `gathered_matmul`."""
    ends, tokens = _ends(groups), 50 if gathered else _ROWS
    a, a_scale, *rest = random_operands(tokens, len(ends) * n, 576, bias, torch.device("cpu"))
    index = [torch.arange(_ROWS, device="cpu") * 7 % tokens] if gathered else []
    expected = _REFERENCE.gathered_matmul if gathered else _REFERENCE.grouped_matmul
    require_equal("products", *_run_both(op, expected, device, a, a_scale, *index, *rest, ends, dtype))


def _require_close_sums(actual: Tensor, expected: Tensor, share: float) -> None:
    """For sums in another order, whose error goes with the size of their terms and not with their own."""
    atol = share * float(expected.float().std())
    _require_close("products", actual, expected, rtol=torch.finfo(expected.dtype).eps, atol=atol)


def check_grouped_float_matmul(
    op: Callable[..., Tensor],
    groups: int,
    shape: tuple[int, int],
    dtypes: tuple[torch.dtype, torch.dtype],
    device: torch.device,
    *,
    transposed: bool = False,
) -> None:
    """Raise a MismatchError unless `op` is `grouped_float_matmul`. `dtypes` are those taken and returned."""
    (k, n), ends = shape, _ends(groups)
    a, b = _values((_ROWS, k), dtypes[0], False, True), _values((len(ends) * k, n), dtypes[0], False, True)
    b = (b.view(-1, n, k).mT if transposed else b.view(-1, k, n)) / 16
    _require_close_sums(*_run_both(op, _REFERENCE.grouped_float_matmul, device, a, b, ends, dtypes[1]), 1e-2)


def check_grouped_outer(
    op: Callable[..., Tensor],
    shape: tuple[int, int],
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    device: torch.device,
    *,
    int8: bool,
    rotate: bool,
) -> None:
    """Raise a MismatchError unless `op` is `grouped_outer`. `dtypes` are the operands' and the result's."""
    a = _values((_ROWS, shape[0]), dtypes[0], False, True)
    b = _values((_ROWS, shape[1]), dtypes[1], False, True).flip(0) / 16
    results = _run_both(op, _REFERENCE.grouped_outer, device, a, b, _ends(0), int8, rotate, dtypes[2])
    _require_close_sums(*results, 0.1 if int8 else 1e-2)  # In int8, a rare code differs by one.
