"""The int8 ops, registered with PyTorch so that they compile, export and run on meta tensors.

None is differentiable: `precision_kit.int8.ops.linear` builds the layer's gradients from them.
`protocol.Ops` says what each does. Each takes a `backend` name, which by default is the one in force
when it runs. Exported programs store these schemas, so an op may gain only arguments with defaults.
That is why a `Rotation` comes in two parts: `rotate`, and ConvRot's `group` or else 0.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_kit.kernels.arithmetic import BLOCK, CONVROT_GROUPS, FLOAT_DTYPES, Rotation, group_of, padded
from precision_kit.kernels.protocol import Codes, CodesBothWays
from precision_kit.kernels.reference import widening_mm
from precision_kit.kernels.selection import backend_for
from precision_kit.kernels.sharing import share_in_graphs
from precision_kit.kernels.tiles import FEW_ROWS, FEW_VALUES

_library = torch.library.Library("precision_kit", "FRAGMENT")


def _check_values(x: Tensor, input_scale: Tensor | None = None) -> None:
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"Cannot quantize a {x.dtype} tensor: cast it to float32, float16 or bfloat16.")
    if x.dim() != 2:
        raise ValueError(f"Cannot quantize a tensor of shape {tuple(x.shape)}: reshape it to (rows, length).")
    if input_scale is None:
        return
    if (input_scale.dtype, input_scale.shape, input_scale.device) != (torch.float32, x.shape[1:], x.device):
        raise ValueError(
            f"The input scale is {input_scale.dtype} of shape {tuple(input_scale.shape)} on "
            f"{input_scale.device}: it must be float32 of shape {tuple(x.shape[1:])} on {x.device}."
        )


def _rotation(rotate: bool, group: int, length: int) -> Rotation:
    if group and not (rotate and group in CONVROT_GROUPS and padded(length) % group == 0):
        raise ValueError(
            f"Rows of {length} values cannot take ConvRot in groups of {group} with rotate={rotate}: "
            f"pass rotate=True, and one of {CONVROT_GROUPS} that divides {padded(length)}."
        )
    return group or rotate


def _check_codes(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> None:
    if codes.dtype != torch.int8 or scale.dtype != torch.float32:
        raise TypeError(f"Codes must be int8 and scales float32, not {codes.dtype} and {scale.dtype}.")
    if codes.dim() != 2 or codes.shape[1] % BLOCK or scale.shape != codes.shape[:1]:
        raise ValueError(
            f"Codes of shape {tuple(codes.shape)} and scales of shape {tuple(scale.shape)} do not fit: "
            f"they must be (rows, a multiple of {BLOCK}) and (rows,)."
        )
    if scale.device != codes.device:
        raise ValueError(f"Codes are on {codes.device} and scales on {scale.device}: move them together.")
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"The result cannot be {dtype}: ask for float32, float16 or bfloat16.")


def _check_dequantize(codes: Tensor, scale: Tensor, length: int, dtype: torch.dtype) -> None:
    _check_codes(codes, scale, dtype)
    if length < 0 or padded(length) != codes.shape[1]:
        raise ValueError(f"Rows of {length} values have {padded(length)} codes, not {codes.shape[1]}.")


def _check_matmul(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> None:
    _check_codes(a, a_scale, out_dtype)
    _check_operand(tuple(a.shape), a.device, b, b_scale, bias, out_dtype)


def _check_operand(
    shape: tuple[int, ...], device: torch.device, b: Tensor, b_scale: Tensor, bias: Tensor | None,
    out_dtype: torch.dtype,
) -> None:  # fmt: skip
    """Check the second operand of a product whose first is codes of this shape and device."""
    _check_codes(b, b_scale, out_dtype)
    if shape[1] != b.shape[1]:
        raise ValueError(f"Cannot multiply codes {shape} and {tuple(b.shape)}: the widths differ.")
    if device != b.device:
        raise ValueError(f"The operands are on {device} and {b.device}: move them to one device.")
    if bias is None:
        return
    if bias.dtype not in FLOAT_DTYPES:
        raise TypeError(f"The bias is {bias.dtype}: cast it to float32, float16 or bfloat16.")
    if bias.shape != b_scale.shape or bias.device != b.device:
        raise ValueError(
            f"The bias has shape {tuple(bias.shape)} on {bias.device}: "
            f"it must be {tuple(b_scale.shape)} on {b.device}."
        )


def _zero_codes(x: Tensor) -> tuple[Tensor, Tensor]:
    rows, length = x.shape
    return x.new_zeros(rows, padded(length), dtype=torch.int8), x.new_zeros(rows, dtype=torch.float32)


def _quantize_fake(
    x: Tensor,
    rotate: bool,
    per_tensor: bool = False,
    backend: str | None = None,
    input_scale: Tensor | None = None,
    group: int = 0,
) -> tuple[Tensor, Tensor]:
    _check_values(x, input_scale)
    return _zero_codes(x)


def _quantize(
    x: Tensor,
    rotate: bool,
    per_tensor: bool = False,
    backend: str | None = None,
    input_scale: Tensor | None = None,
    group: int = 0,
) -> tuple[Tensor, Tensor]:
    _check_values(x, input_scale)
    if not x.numel():
        return _zero_codes(x)
    return backend_for(x.device, backend).quantize(
        x, _rotation(rotate, group, x.shape[1]), per_tensor, input_scale
    )


def _quantize_both_fake(
    x: Tensor, rotate: bool, backend: str | None = None, sums: bool = True, group: int = 0
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    _check_values(x)
    return *_zero_codes(x), *_zero_codes(x.t()), x.new_zeros(x.shape[1] if sums else 0, dtype=torch.float32)


def _quantize_both(
    x: Tensor, rotate: bool, backend: str | None = None, sums: bool = True, group: int = 0
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    _check_values(x)
    if not x.numel():
        return _quantize_both_fake(x, rotate, sums=sums)
    both = backend_for(x.device, backend).quantize_both(x, _rotation(rotate, group, x.shape[1]), sums)
    return *both[:4], x.new_empty(0, dtype=torch.float32) if both[4] is None else both[4]


def _dequantize_fake(
    codes: Tensor,
    scale: Tensor,
    length: int,
    rotate: bool,
    dtype: torch.dtype,
    backend: str | None = None,
    group: int = 0,
) -> Tensor:
    _check_dequantize(codes, scale, length, dtype)
    return codes.new_empty(codes.shape[0], length, dtype=dtype)


def _dequantize(
    codes: Tensor,
    scale: Tensor,
    length: int,
    rotate: bool,
    dtype: torch.dtype,
    backend: str | None = None,
    group: int = 0,
) -> Tensor:
    _check_dequantize(codes, scale, length, dtype)
    if not codes.numel():
        return _dequantize_fake(codes, scale, length, rotate, dtype)
    rotation = _rotation(rotate, group, length)
    return backend_for(codes.device, backend).dequantize(codes, scale, length, rotation, dtype)


def _transpose_codes_fake(
    codes: Tensor,
    scale: Tensor,
    length: int,
    rotate: bool,
    per_tensor: bool,
    dtype: torch.dtype,
    backend: str | None = None,
    group: int = 0,
) -> tuple[Tensor, Tensor]:
    return _zero_codes(_dequantize_fake(codes, scale, length, rotate, dtype).t())


def _transpose_codes(
    codes: Tensor,
    scale: Tensor,
    length: int,
    rotate: bool,
    per_tensor: bool,
    dtype: torch.dtype,
    backend: str | None = None,
    group: int = 0,
) -> tuple[Tensor, Tensor]:
    _check_dequantize(codes, scale, length, dtype)
    if not codes.numel():
        return _transpose_codes_fake(codes, scale, length, rotate, per_tensor, dtype)
    options = length, _rotation(rotate, group, length), per_tensor, dtype
    return backend_for(codes.device, backend).transpose_codes(codes, scale, *options)


def _matmul_fake(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    backend: str | None = None,
) -> Tensor:
    _check_matmul(a, a_scale, b, b_scale, bias, out_dtype)
    return a.new_empty(a.shape[0], b.shape[0], dtype=out_dtype)


def _matmul(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    backend: str | None = None,
) -> Tensor:
    _check_matmul(a, a_scale, b, b_scale, bias, out_dtype)
    if not a.numel() or not b.numel():
        out = a.new_zeros(a.shape[0], b.shape[0], dtype=out_dtype)
        return out if bias is None else out.copy_(bias)
    return backend_for(a.device, backend).matmul(a, a_scale, b, b_scale, bias, out_dtype)


def _quantize_matmul_fake(
    x: Tensor, rotate: int, input_scale: Tensor | None, b: Tensor, b_scale: Tensor, bias: Tensor | None,
    out_dtype: torch.dtype, backend: str | None = None,
) -> Tensor:  # fmt: skip
    return _matmul_fake(*_quantize_fake(x, rotate > 0, input_scale=input_scale), b, b_scale, bias, out_dtype)


def _quantize_matmul(
    x: Tensor, rotate: int, input_scale: Tensor | None, b: Tensor, b_scale: Tensor, bias: Tensor | None,
    out_dtype: torch.dtype, backend: str | None = None,
) -> Tensor:  # fmt: skip
    _check_values(x, input_scale)
    if not x.numel() or not b.numel():
        return _matmul(*_zero_codes(x), b, b_scale, bias, out_dtype)
    _check_operand((x.shape[0], padded(x.shape[1])), x.device, b, b_scale, bias, out_dtype)
    rotation = _rotation(rotate > 0, group_of(rotate), x.shape[1])
    return backend_for(x.device, backend).quantize_matmul(
        x, rotation, input_scale, b, b_scale, bias, out_dtype
    )


def _has_few_rows(x: Tensor) -> bool:
    """Whether a GEMM might quantize `x` itself. A size that is free in a graph stays free, and is not few."""
    rows, length = x.shape
    if not torch.compiler.is_compiling() and isinstance(rows * length, int):
        return rows <= FEW_ROWS and rows * length <= FEW_VALUES
    from torch.fx.experimental.symbolic_shapes import (
        statically_known_true,  # It imports SymPy, which is slow.
    )

    return statically_known_true(rows <= FEW_ROWS) and not statically_known_true(rows * length > FEW_VALUES)


def _mm_fp32_fake(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1], dtype=torch.float32)


def _without_grad(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        if not torch.is_grad_enabled():
            return function(*args)
        with torch.no_grad():
            return function(*args)

    return run


def _define(name: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # Not `torch.library.custom_op`, whose Python wrappers cost more than a kernel launch.
    schema = torch.library.infer_schema(function, mutates_args=())
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, _without_grad(function), "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"precision_kit::{name}", _without_grad(fake), lib=_library)
    return getattr(torch.ops.precision_kit, name).default


quantize = _define("quantize", _quantize, _quantize_fake)
quantize_both = _define("quantize_both", _quantize_both, _quantize_both_fake)  # No sums: an empty tensor.
dequantize = _define("dequantize", _dequantize, _dequantize_fake)
transpose_codes = _define("transpose_codes", _transpose_codes, _transpose_codes_fake)
matmul = _define("matmul", _matmul, _matmul_fake)
quantize_matmul = _define(
    "quantize_matmul", _quantize_matmul, _quantize_matmul_fake
)  # It takes a `Rotation`.
share_in_graphs(quantize, _library)

mm_fp32 = _define("mm_fp32", widening_mm, _mm_fp32_fake)
"""`mm_fp32(a, b)`: the product of two 16-bit matrices as fp32, never rounded to 16 bits on the way.

It is an op of ours because only some devices have this form of `torch.mm`, and not every torch compiles it.
"""


class RegisteredOps(NamedTuple):
    """The `Ops` of one backend through PyTorch's dispatcher, where compilers and dispatch modes see them."""

    backend: str | None

    def quantize(
        self, x: Tensor, rotate: Rotation, per_tensor: bool, input_scale: Tensor | None = None
    ) -> Codes:
        return quantize(x, rotate > 0, per_tensor, self.backend, input_scale, group_of(rotate))

    def quantize_both(self, x: Tensor, rotate: Rotation, sums: bool) -> CodesBothWays:
        both = quantize_both(x, rotate > 0, self.backend, sums, group_of(rotate))
        return both[0], both[1], both[2], both[3], both[4] if sums else None

    def dequantize(
        self, codes: Tensor, scale: Tensor, length: int, rotate: Rotation, dtype: torch.dtype
    ) -> Tensor:
        return dequantize(codes, scale, length, rotate > 0, dtype, self.backend, group_of(rotate))

    def transpose_codes(
        self,
        codes: Tensor,
        scale: Tensor,
        length: int,
        rotate: Rotation,
        per_tensor: bool,
        dtype: torch.dtype,
    ) -> Codes:
        return transpose_codes(
            codes, scale, length, rotate > 0, per_tensor, dtype, self.backend, group_of(rotate)
        )

    def matmul(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return matmul(a, a_scale, b, b_scale, bias, dtype, self.backend)

    def quantize_matmul(
        self, x: Tensor, rotate: Rotation, input_scale: Tensor | None, b: Tensor, b_scale: Tensor,
        bias: Tensor | None, dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        # Only Triton has one kernel for both. As two ops, they let a graph share the codes among layers.
        if (x.is_cuda or self.backend == "triton") and _has_few_rows(x):
            return quantize_matmul(x, int(rotate), input_scale, b, b_scale, bias, dtype, self.backend)
        return self.matmul(*self.quantize(x, rotate, False, input_scale), b, b_scale, bias, dtype)

    # `grouped_ops.py` registers these five.

    def quantize_columns(self, *arguments: Any) -> Codes:
        return torch.ops.precision_kit.quantize_columns.default(*arguments, self.backend)

    def grouped_matmul(self, *arguments: Any) -> Tensor:
        return torch.ops.precision_kit.grouped_matmul.default(*arguments, self.backend)

    def gathered_matmul(self, *arguments: Any) -> Tensor:
        return torch.ops.precision_kit.gathered_matmul.default(*arguments, self.backend)

    def grouped_float_matmul(self, *arguments: Any) -> Tensor:
        return torch.ops.precision_kit.grouped_float_matmul.default(*arguments, self.backend)

    def grouped_outer(self, *arguments: Any) -> Tensor:
        return torch.ops.precision_kit.grouped_outer.default(*arguments, self.backend)
