"""The int8 ops, registered with PyTorch so that they compile, export and run on meta tensors.

None is differentiable: `precision_kit.int8.functional` builds the layer's gradients from them.
`protocol.Ops` says what each does. Each takes a `backend` name, which by default is the one in force
when it runs. Exported programs store these schemas, so an op may gain only arguments with defaults.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_kit._torch_private import has_widening_mm
from precision_kit.kernels.arithmetic import BLOCK, FLOAT_DTYPES, padded
from precision_kit.kernels.protocol import Codes, CodesBothWays
from precision_kit.kernels.selection import backend_for

_library = torch.library.Library("precision_kit", "FRAGMENT")


def _check_values(x: Tensor) -> None:
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"Cannot quantize a {x.dtype} tensor: cast it to float32, float16 or bfloat16.")
    if x.dim() != 2:
        raise ValueError(f"Cannot quantize a tensor of shape {tuple(x.shape)}: reshape it to (rows, length).")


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
    _check_codes(b, b_scale, out_dtype)
    if a.shape[1] != b.shape[1]:
        raise ValueError(f"Cannot multiply codes {tuple(a.shape)} and {tuple(b.shape)}: the widths differ.")
    if a.device != b.device:
        raise ValueError(f"The operands are on {a.device} and {b.device}: move them to one device.")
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
    x: Tensor, rotate: bool, per_tensor: bool = False, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    _check_values(x)
    return _zero_codes(x)


def _quantize(
    x: Tensor, rotate: bool, per_tensor: bool = False, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    _check_values(x)
    return backend_for(x.device, backend).quantize(x, rotate, per_tensor) if x.numel() else _zero_codes(x)


def _quantize_both_fake(
    x: Tensor, rotate: bool, backend: str | None = None, sums: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    _check_values(x)
    return *_zero_codes(x), *_zero_codes(x.t()), x.new_zeros(x.shape[1] if sums else 0, dtype=torch.float32)


def _quantize_both(
    x: Tensor, rotate: bool, backend: str | None = None, sums: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    _check_values(x)
    if not x.numel():
        return _quantize_both_fake(x, rotate, sums=sums)
    both = backend_for(x.device, backend).quantize_both(x, rotate, sums)
    return *both[:4], x.new_empty(0, dtype=torch.float32) if both[4] is None else both[4]


def _dequantize_fake(
    codes: Tensor, scale: Tensor, length: int, rotate: bool, dtype: torch.dtype, backend: str | None = None
) -> Tensor:
    _check_dequantize(codes, scale, length, dtype)
    return codes.new_empty(codes.shape[0], length, dtype=dtype)


def _dequantize(
    codes: Tensor, scale: Tensor, length: int, rotate: bool, dtype: torch.dtype, backend: str | None = None
) -> Tensor:
    _check_dequantize(codes, scale, length, dtype)
    if not codes.numel():
        return _dequantize_fake(codes, scale, length, rotate, dtype)
    return backend_for(codes.device, backend).dequantize(codes, scale, length, rotate, dtype)


def _transpose_codes_fake(
    codes: Tensor,
    scale: Tensor,
    length: int,
    rotate: bool,
    per_tensor: bool,
    dtype: torch.dtype,
    backend: str | None = None,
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
) -> tuple[Tensor, Tensor]:
    _check_dequantize(codes, scale, length, dtype)
    if not codes.numel():
        return _transpose_codes_fake(codes, scale, length, rotate, per_tensor, dtype)
    return backend_for(codes.device, backend).transpose_codes(codes, scale, length, rotate, per_tensor, dtype)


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


def _mm_fp32_fake(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1], dtype=torch.float32)


def _mm_fp32(a: Tensor, b: Tensor) -> Tensor:
    if a.numel() and b.numel() and has_widening_mm(a.device, a.dtype):
        return torch.mm(a, b, out_dtype=torch.float32)
    return torch.mm(a.float(), b.float(), out=_mm_fp32_fake(a, b))  # Autocast leaves `out=` calls alone.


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

mm_fp32 = _define("mm_fp32", _mm_fp32, _mm_fp32_fake)
"""`mm_fp32(a, b)`: the product of two 16-bit matrices as fp32, never rounded to 16 bits on the way.

It is an op of ours because only some devices have this form of `torch.mm`, and not every torch compiles it.
"""


class RegisteredOps(NamedTuple):
    """The `Ops` of one backend through PyTorch's dispatcher, where compilers and dispatch modes see them."""

    backend: str | None

    def quantize(self, x: Tensor, rotate: bool, per_tensor: bool) -> Codes:
        return quantize(x, rotate, per_tensor, self.backend)

    def quantize_both(self, x: Tensor, rotate: bool, sums: bool) -> CodesBothWays:
        both = quantize_both(x, rotate, self.backend, sums)
        return both[0], both[1], both[2], both[3], both[4] if sums else None

    def dequantize(
        self, codes: Tensor, scale: Tensor, length: int, rotate: bool, dtype: torch.dtype
    ) -> Tensor:
        return dequantize(codes, scale, length, rotate, dtype, self.backend)

    def transpose_codes(
        self, codes: Tensor, scale: Tensor, length: int, rotate: bool, per_tensor: bool, dtype: torch.dtype
    ) -> Codes:
        return transpose_codes(codes, scale, length, rotate, per_tensor, dtype, self.backend)

    def matmul(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return matmul(a, a_scale, b, b_scale, bias, dtype, self.backend)
