"""What a contender must pass before it is timed."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from precision_kit._torch_private import TorchDispatchMode

# Rounding two Gaussian operands to int8 costs their product about 1.3%, and its worst row under 2%.
INT8_LIMIT = 0.03


class WrongResult(Exception):
    """The result is too far from the float one."""


class Missing(Exception):
    """A model cannot be loaded."""


class NotInt8(Exception):
    """A contender did not multiply in int8 as often as its name says."""


def float_limit(dtype: torch.dtype) -> float:
    """The error allowed to a product that only rounds to `dtype`."""
    return max(2 * torch.finfo(dtype).eps, 1e-3)  # cuBLAS may round partial sums, and TF32 may be on.


def _worst_row(actual: Tensor, expected: Tensor) -> float:
    # By row, because one wrong tile would vanish in the norm of a large matrix.
    actual, expected = (tensor.detach().reshape(-1, tensor.shape[-1]) for tensor in (actual, expected))
    pieces = zip(actual.split(2048), expected.split(2048), strict=True)
    errors = torch.cat([(piece.float() - wanted).norm(dim=1) for piece, wanted in pieces])
    norms = expected.norm(dim=1)
    return (errors / norms.clamp_min(norms.square().mean().sqrt())).max().item()


def compare(actual: Iterable[Tensor], expected: Iterable[Tensor], limit: float) -> float:
    """The relative error of the worst row of any tensor. Raises `WrongResult` above `limit`."""
    worst = 0.0
    for number, (tensor, wanted) in enumerate(zip(actual, expected, strict=True)):
        if tensor.shape != wanted.shape:
            raise WrongResult(f"result {number} has shape {tuple(tensor.shape)}, not {tuple(wanted.shape)}")
        error = _worst_row(tensor, wanted)
        if not error <= limit:
            raise WrongResult(f"result {number} is off by {error:.2%}, and the limit is {limit:.2%}")
        worst = max(worst, error)
    return worst


class _Int8Products(TorchDispatchMode):
    """Counts the ops that made a wider matrix of two 8-bit ones. Libraries differ in the ops' names."""

    supports_higher_order_operators = True  # On CUDA, torchao multiplies through `out_dtype`.
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))  # First, because torchao retries a failed product in float.
        matrices = [arg for arg in args if isinstance(arg, Tensor) and arg.dim() >= 2]
        if isinstance(result, Tensor) and result.element_size() > 1:
            self.count += sum(matrix.dtype in (torch.int8, torch.uint8) for matrix in matrices) == 2
        # These quantize their input inside.
        self.count += any(name in str(func) for name in ("quantized.linear_dynamic", "quantize_matmul"))
        return result


def require_int8(run: Callable[[], object], products: int) -> None:
    """Call `run`, and raise `NotInt8` unless it multiplied int8 matrices exactly `products` times."""
    with _Int8Products() as seen:
        run()
    if seen.count != products:
        raise NotInt8(f"it ran {seen.count} int8 products, not {products}")
