"""What a backend provides. To add one, write a class of `Backend` and give it a name in `selection.py`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Codes = tuple[Tensor, Tensor]
"""The int8 form of a matrix: contiguous (rows, padded length) codes, and one fp32 scale for each row."""

CodesBothWays = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]
"""The `Codes` of a matrix, the `Codes` of its transpose, and its fp32 column sums if they were asked for."""

Tensors = Sequence[Tensor | None]


class Ops(Protocol):
    """The int8 ops. A backend gets only arguments that `ops.py` has validated, and no empty tensor."""

    def quantize(self, x: Tensor, rotate: bool, per_tensor: bool) -> Codes:
        """Quantize each row of a (rows, length) matrix of any strides.

        A scale is its row's absmax / 127, or with `per_tensor` the largest of these. It is not finite
        where a value is not.
        """

    def quantize_both(self, x: Tensor, rotate: bool, sums: bool) -> CodesBothWays:
        """Quantize `x` and `x.T` together, and with `sums` also return `x.sum(0)`."""

    def dequantize(
        self, codes: Tensor, scale: Tensor, length: int, rotate: bool, dtype: torch.dtype
    ) -> Tensor:
        """Return the (rows, length) values that the codes stand for, with the rotation undone."""

    def transpose_codes(
        self, codes: Tensor, scale: Tensor, length: int, rotate: bool, per_tensor: bool, dtype: torch.dtype
    ) -> Codes:
        """Quantize the transpose of the matrix that `dequantize` would return in `dtype`."""

    def matmul(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Return `A @ B.T + bias` in `dtype`, from the exact integer product of the codes."""


class Recording(NamedTuple):
    """The outcome of `Backend.record`."""

    results: Tensors
    # Makes the same launches on other tensors, given the address of each (0 for None). None if it cannot.
    replay: Callable[[list[int]], Tensors] | None = None
    # Whether a later recording could differ, for example because tuning was put off.
    provisional: bool = False


class Backend(Ops, Protocol):
    """One implementation of the ops."""

    name: str

    def record(self, computation: Callable[[Ops], Tensors], inputs: Tensors) -> Recording:
        """Run `computation`, which reads `inputs`, and keep what is needed to repeat it more cheaply."""
