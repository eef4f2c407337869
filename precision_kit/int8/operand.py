"""Runs in int8 the products that other code computes with an int8 layer's weight.

Many models never call a layer, and pass its weight to `F.linear` themselves. So while any module's forward
pass runs, reading an int8 layer's weight gives an operand: a tensor that stands for the weight, and hands
its matrix products back to the layer. Every other operation gets the weight itself, with a warning if a
float product may follow. Outside a forward pass, and in hooks, the weight is an ordinary Parameter.
"""

import itertools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from precision_kit import kernels
from precision_kit._torch_private import map_tensors, run_while_tracing
from precision_kit._warnings import warn_caller
from precision_kit.int8.weight_view import METADATA, WeightView, function_name

if TYPE_CHECKING:
    from precision_kit.int8.layers.base import Int8Layer

_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "contiguous")
_LEAD_TO_NO_PRODUCT = METADATA | {
    "__repr__", "__set__", "_base", "amax", "amin", "expand_as", "linalg_norm", "linalg_vector_norm", "max",
    "mean", "min", "norm", "std", "stride", "sum", "var", "view_as",
}  # fmt: skip


class _Part(NamedTuple):
    """What an operand stands for: rows `start` to `stop` of a weight's (out, in) matrix."""

    layer: "Int8Layer"
    name: str
    start: int
    stop: int
    transposed: bool
    dtype: torch.dtype
    is_matrix: bool  # Otherwise it is a whole convolution or stack, whose products stay with the caller.


class Operand(Tensor):
    """An alias of a float weight, so that kernels and autograd functions can take it in its place."""

    _part: _Part

    def __hash__(self) -> int:
        part = self.__dict__.get("_part")
        return id(self if part is None else part.layer._parameters.get(part.name, self))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        result = _product(name, args, kwargs)
        if result is None and args and _is_matrix(args[0]):
            result = _view(args[0], func, name, args[1:], kwargs)
        return _in_float(func, name, args, kwargs) if result is None else result


class _LazyOperand(Operand, WeightView):
    """The operand of a weight that can have no alias: an inference layer's, a DTensor or a fake tensor."""


class _WithGradient(torch.autograd.Function):
    """Makes a `_LazyOperand` pass on the gradient that an autograd function gives it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return _LazyOperand(lambda: weight, weight.shape, weight.dtype, weight.device, "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def operand_for(layer: "Int8Layer", name: str, weight: Tensor) -> Tensor:
    """The operand that stands for `weight`, which is the layer's whole weight `name`."""
    rows = weight.shape[-1 if layer._transposed else 0]
    return _operand(_Part(layer, name, 0, rows, layer._transposed, weight.dtype, weight.dim() == 2), weight)


def _operand(part: _Part, values: Tensor) -> Tensor:
    operand: Any
    if torch.compiler.is_dynamo_compiling() or type(values) in (Tensor, nn.Parameter):
        operand = values.as_subclass(Operand)
    elif isinstance(values, WeightView):
        operand = _LazyOperand(values._compute, values.shape, values.dtype, values.device, values._label)
    else:
        operand = _WithGradient.apply(values)
    operand._part = part
    return operand


def _values(part: _Part) -> Tensor:
    """The float tensor that an operand stands for. For a whole weight, that is the weight itself."""
    layer = part.layer
    weight = layer._weight(part.name)
    whole = part.stop - part.start == weight.shape[-1 if layer._transposed else 0]
    if whole and part.transposed == layer._transposed and part.dtype == weight.dtype:
        return weight

    def select() -> Tensor:
        rows = layer._matrix(part.name)[part.start : part.stop].to(part.dtype)
        return rows.t() if part.transposed else rows

    if not isinstance(weight, WeightView):
        return select()
    shape = part.stop - part.start, weight.shape[0 if layer._transposed else 1]
    return WeightView(
        select, shape[::-1] if part.transposed else shape, part.dtype, weight.device, weight._label
    )


def _is_matrix(value: object, transposed: bool | None = None) -> bool:
    return (
        isinstance(value, Operand) and value._part.is_matrix and transposed in (None, value._part.transposed)
    )


def _linear_arguments(input: Tensor, weight: Any, bias: Tensor | None = None) -> tuple[Tensor, Any, Any]:
    """The arguments of `F.linear`, by position or by name. torch 2.9 cannot compile a `zip(strict=False)`."""
    return input, weight, bias


def _product(name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result in int8, if this call is a product that sums over a weight's inputs."""
    if name == "linear":
        x, weight, bias = _linear_arguments(*args, **kwargs)
        if _is_matrix(weight, transposed=False):
            return _linear(x, weight._part, bias)
    elif name in ("matmul", "mm", "addmm", "__matmul__", "__rmatmul__") and not kwargs:
        left, right = args[::-1] if name == "__rmatmul__" else args[-2:]
        bias = args[0] if name == "addmm" else None
        if _is_matrix(right, transposed=True):
            return _linear(left, right._part, bias)
        if _is_matrix(left, transposed=False) and bias is None:
            if right.dim() == 1:
                return _linear(right, left._part, None)
            return _linear(right.transpose(-1, -2), left._part, None).transpose(-1, -2).contiguous()
    return None


def _linear(x: Tensor, part: _Part, bias: Tensor | None) -> Tensor:
    layer, rows = part.layer, slice(part.start, part.stop)
    x = _values(x._part) if isinstance(x, Operand) else x
    dtype = part.dtype if part.dtype == x.dtype else None  # After a cast, it need not be the weight's.
    fused = bias if bias is not None and bias.shape == (part.stop - part.start,) else None
    if part.stop - part.start == layer._weight(part.name).shape[-1 if layer._transposed else 0]:
        out = layer._linear(x, part.name, fused, None, dtype=dtype)
    elif layer.int8_config.weight_scale == "row":
        out = layer._linear(x, part.name, fused, rows, dtype=dtype)
    else:  # Some of the rows would get a scale of their own.
        out, fused = layer._linear(x, part.name, None, None, dtype=dtype)[..., rows].contiguous(), None
    return out if bias is None or fused is not None else out + bias.to(out.dtype)


def _view(operand: Operand, func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result as operands, if this call transposes or casts a matrix, or takes whole rows of it."""
    part = operand._part

    def changed(start: int, stop: int, transposed: bool, dtype: torch.dtype) -> Tensor:
        new = _Part(part.layer, part.name, start, stop, transposed, dtype, True)
        return _operand(new, _values(new))

    if name in ("T", "mT", "t") or (name == "transpose" and len(args) == 2 and (args[0] - args[1]) % 2):
        return changed(part.start, part.stop, not part.transposed, part.dtype)
    if name in _CASTS:
        cast = func(torch.empty(0, dtype=part.dtype, device=operand.device), *args, **kwargs)
        if isinstance(cast, Tensor) and cast.device == operand.device and cast.dtype in kernels.FLOAT_DTYPES:
            return changed(part.start, part.stop, part.transposed, cast.dtype)
    if name == "__getitem__" and isinstance(args[0], slice) and args[0].step is None and not part.transposed:
        rows = range(part.start, part.stop)[args[0]]
        return changed(rows.start, max(rows.start, rows.stop), False, part.dtype)
    if name in ("chunk", "split") and (args[1] if args[1:] else kwargs.get("dim", 0)) % 2 == part.transposed:
        rows_alone = torch.empty(
            (0, part.stop - part.start) if part.transposed else (part.stop - part.start, 0)
        )
        sizes = [piece.shape[int(part.transposed)] for piece in func(rows_alone, *args, **kwargs)]
        edges = itertools.pairwise(itertools.accumulate([part.start, *sizes]))
        return tuple(changed(start, stop, part.transposed, part.dtype) for start, stop in edges)
    return None


def _in_float(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    parts = []

    def values(operand: Operand) -> Tensor:
        parts.append(operand._part)
        return _values(operand._part)

    first = args[0] if args else None
    if name in ("mul_", "div_") and isinstance(first, _LazyOperand) and _rescale(first, name, args, kwargs):
        return first
    args, kwargs = map_tensors(Operand, values, (args, kwargs))
    if name in ("eq", "__eq__") and len(parts) == 1 and len(args) == 2 and args[0] is args[1]:
        return True  # A dict whose keys are the Parameters is looking it up, as an optimizer's state would.
    result = func(*args, **kwargs)
    writes = isinstance(first, Operand) and name.endswith("_") and not name.endswith("__")
    only_looks = name.startswith("new_") or name.endswith("_like") or name in _LEAD_TO_NO_PRODUCT
    if name in _CASTS:  # `x.to(weight)`, or accelerate's move of an offloaded weight to "meta".
        only_looks = not isinstance(first, Operand) or not isinstance(result, Tensor) or result.is_meta
    if not (writes or only_looks) and (isinstance(result, (Tensor, tuple, list)) or name == "data_ptr"):
        for part in parts:
            _warn_of_float_use(part.layer._layer_name, part.name, name)
    return result


def _rescale(operand: Operand, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Try to multiply an inference weight by a positive number, as RWKV does. Only its scales change."""
    part, factor = operand._part, args[-1]
    if not part.layer._inference_weights or kwargs or not (isinstance(factor, (int, float)) and factor > 0):
        return False
    scale = part.layer._codes(part.name)[1]
    getattr(scale[part.start : part.stop] if part.is_matrix else scale, name)(factor)
    return True


@run_while_tracing
def _warn_of_float_use(layer: str, weight: str, operation: str) -> None:
    pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", layer)  # One warning for all the blocks of a stack.
    fix = f"convert_to_int8(model, exclude={pattern!r})" if layer else "convert_to_float(layer)"
    warn_caller(
        f"The forward pass gives {f'{pattern}.{weight}'.lstrip('.')}, the weight of an int8 layer, to "
        f"`{operation}`. If a product follows, it runs in float and not in int8. To keep the whole layer in "
        f"float, use {fix}."
    )
