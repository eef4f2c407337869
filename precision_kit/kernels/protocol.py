"""What a backend provides. To add one, write a class of `Backend` and give it a name in `selection.py`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from precision_kit.kernels.arithmetic import Rotation

Codes = tuple[Tensor, Tensor]
"""The int8 form of a matrix: contiguous (rows, padded length) codes, and one fp32 scale for each row."""

CodesBothWays = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]
"""The `Codes` of a matrix, the `Codes` of its transpose, and its fp32 column sums if they were asked for."""

Tensors = Sequence[Tensor | None]


class Ops(Protocol):
    """The int8 ops. A backend gets only arguments that `ops.py` has validated, and no empty tensor."""

    def quantize(
        self, x: Tensor, rotate: Rotation, per_tensor: bool, input_scale: Tensor | None = None
    ) -> Codes:
        """Quantize each row of a (rows, length) matrix of any strides.

        A scale is its row's absmax / 127, or with `per_tensor` the largest of these. It is not finite
        where a value is not. With an fp32 `input_scale` of shape (length,), the matrix that is quantized is
        `x * input_scale`, rounded to `arithmetic.scaled_dtype`.
        """

    def quantize_both(self, x: Tensor, rotate: Rotation, sums: bool) -> CodesBothWays:
        """Quantize `x` and `x.T` together, and with `sums` also return `x.sum(0)`."""

    def dequantize(
        self, codes: Tensor, scale: Tensor, length: int, rotate: Rotation, dtype: torch.dtype
    ) -> Tensor:
        """Return the (rows, length) values that the codes stand for, with the rotation undone."""

    def transpose_codes(
        self,
        codes: Tensor,
        scale: Tensor,
        length: int,
        rotate: Rotation,
        per_tensor: bool,
        dtype: torch.dtype,
    ) -> Codes:
        """Quantize the transpose of the matrix that `dequantize` would return in `dtype`."""

    def matmul(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Return `A @ B.T + bias` in `dtype`, from the exact integer product of the codes."""

    def quantize_matmul(
        self, x: Tensor, rotate: Rotation, input_scale: Tensor | None, b: Tensor, b_scale: Tensor,
        bias: Tensor | None, dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        """`matmul` of the codes that `quantize` makes of the rows of `x`, to the bit."""

    def quantize_columns(
        self, x: Tensor, scale: Tensor | None, groups: int, length: int, rotate: bool, per_tensor: bool,
        dtype: torch.dtype,
    ) -> Codes:  # fmt: skip
        """Quantize the transpose of each of `groups` equal matrices that lie one below another in `x`.

        The results lie one below another too. The rows of `x` have `length` values. If it comes with a
        `scale` it holds codes, which stand for their values in `dtype`.
        """

    def grouped_matmul(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, ends: Tensor,
        dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        """`matmul` of each group of rows of `A` with that group's own matrix and bias.

        Group `i` is the rows from `ends[i - 1]` up to `ends[i]`, and may be empty. Rows after the last
        group give zeros. The groups' matrices lie one below another in `B`, and their biases end to end.
        """

    def gathered_matmul(
        self, a: Tensor, a_scale: Tensor, index: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None,
        ends: Tensor, dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        """`grouped_matmul` of the rows `A[index]`. The index is int64, and is clamped to the rows of `A`."""

    def grouped_float_matmul(self, a: Tensor, b: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
        """Return `a[group i] @ b[i]` for each group, summed in fp32. Rows after the last give zeros."""

    def grouped_outer(
        self, a: Tensor, b: Tensor, ends: Tensor, int8: bool, rotate: bool, dtype: torch.dtype
    ) -> Tensor:
        """Return the stack of `a[group i].T @ b[group i]`. An empty group gives zeros.

        It is summed in fp32, or with `int8` as `matmul` does, from the codes of each group's columns.
        """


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
