"""Runs in int8 the products that other code computes with an int8 layer's weight.

Some models never call a layer, and pass its weight to `F.linear` themselves. While a weight is lent, it and
its transposes, rows and casts are *operands*, which hand their matrix products to the layer. Every other
operation is torch's own, on the real tensor, with a warning if a float product may follow.
"""

import itertools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_kit import kernels
from precision_kit._tensors import PLAIN_TYPES
from precision_kit._torch_private import map_tensors, run_while_tracing, without_subclass_overrides
from precision_kit._warnings import warn_caller
from precision_kit.int8.layers.calls import function_name, is_in_place, is_view, trace_python_methods, written
from precision_kit.int8.layers.scope import LentParameter, Loan, is_plain, last_through_recomputation, scope
from precision_kit.int8.layers.weight_view import METADATA, WeightView, read_only_error

_PRODUCTS = ("linear", "matmul", "mm", "addmm", "__matmul__", "__rmatmul__")
_VIEWS = ("T", "mT", "t", "transpose", "__getitem__", "chunk", "split")
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "contiguous")
_LEAD_TO_NO_PRODUCT = METADATA | {
    "__repr__", "__set__", "_base", "amax", "amin", "expand_as", "linalg_norm", "linalg_vector_norm", "max",
    "mean", "min", "norm", "std", "stride", "sum", "var", "view_as",
}  # fmt: skip


class _Part(NamedTuple):
    """What an operand is of: rows `start` to `stop` of the `total` in a weight's (out, in) matrix."""

    layer: Any
    name: str
    start: int
    stop: int
    total: int
    transposed: bool
    coded: bool  # Whether its values are an inference layer's own, so that the codes can stand for them.
    matrix: bool = True  # False for any other view of such values, which is followed only to refuse writes.


class Operand(Tensor):
    """An alias of the tensor `_plain`, so that kernels and autograd functions can take it in its place."""

    _part: _Part
    _plain: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, result = function_name(func), kwargs or {}, None
        if name in METADATA and len(args) == 1 and not kwargs:
            return func(args[0]._plain)
        if name in _PRODUCTS:
            result = _product(name, args, kwargs)
        elif (name in _VIEWS or name in _CASTS) and args and _is_matrix(args[0]):
            result = (_view if name in _VIEWS else _cast)(args[0], func, name, args[1:], kwargs)
        return _in_float(func, name, args, kwargs) if result is None else result


trace_python_methods(Operand)


class _LazyOperand(Operand, WeightView):
    """The operand of a tensor that can have no alias: an inference weight, a DTensor or a fake tensor."""


class _WithGradient(torch.autograd.Function):
    """Makes a `_LazyOperand` pass on the gradient that an autograd function gives it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return _LazyOperand(lambda: weight, weight.shape, weight.dtype, weight.device, "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class OperandParameter(LentParameter):
    """The class of a Parameter while it is lent."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs, stand_ins = function_name(func), kwargs or {}, []

        def as_operand(weight: Tensor) -> Tensor:
            stand_in = plain(weight)
            for loan in Loan.running.get(id(weight), [])[-1:]:
                stand_in = _whole(loan.layer, loan.name, stand_in)
            stand_ins.append((weight, stand_in))
            return stand_in

        if name in (*_PRODUCTS, *_VIEWS, *_CASTS) or not set(types) <= {cls, Tensor}:
            args, kwargs = map_tensors(cls, as_operand, (args, kwargs))
            result = func(*args, **kwargs)
            return next((weight for weight, stand_in in stand_ins if result is stand_in), result)
        with without_subclass_overrides():
            result = func(*args, **kwargs)
        if scope.loans is not None and _may_lead_to_product(name, args, result):
            map_tensors(cls, as_operand, (args, kwargs))
            for part in (operand._part for _, operand in stand_ins if isinstance(operand, Operand)):
                _warn_of_float_use(part.layer._layer_name, part.name, name)
        return result


def plain(value: Any) -> Any:
    """The ordinary tensor behind an operand or a lent Parameter."""
    if isinstance(value, Operand):
        return value._plain
    return value.as_subclass(Tensor) if isinstance(value, LentParameter) else value


def lend(layer: Any, name: str, weight: Tensor, everywhere: bool) -> Tensor:
    """What reading the layer's weight `name` gives: `weight` itself, unless it is lent and no Parameter."""
    if torch.compiler.is_dynamo_compiling():
        return _whole(layer, name, plain(weight))
    key = id(layer), id(layer._parameters.get(name)), name
    if scope.loans is not None and key not in scope.loans:
        scope.loans[key] = Loan(layer, name, OperandParameter)
    lent = everywhere or id(layer) in Loan.running
    return _whole(layer, name, weight) if lent and not is_plain(weight) else weight


def _whole(layer: Any, name: str, weight: Tensor) -> Tensor:
    if not hasattr(layer, "int8_config"):  # It has gone back to float since it was lent.
        return weight
    rows = weight.shape[-1 if layer.stores_transposed else 0]
    coded = layer.is_inference and (torch.compiler.is_dynamo_compiling() or isinstance(weight, WeightView))
    return _operand(_Part(layer, name, 0, rows, rows, layer.stores_transposed, coded), weight)


def _operand(part: _Part, values: Tensor) -> Tensor:
    operand: Any
    if torch.compiler.is_dynamo_compiling() or type(values) in PLAIN_TYPES:
        operand = values.as_subclass(Operand)
    elif isinstance(values, WeightView):
        operand = _LazyOperand(values._compute, values.shape, values.dtype, values.device, values._label)
    else:
        operand = _WithGradient.apply(values)
    operand._part, operand._plain = part, values
    return operand


def _is_matrix(value: Any, transposed: bool | None = None) -> bool:
    """Whether this is an operand with two dimensions, and so no convolution's weight and no stack."""
    is_matrix = isinstance(value, Operand) and value._part.matrix and len(value._plain.shape) == 2
    return is_matrix and transposed in (None, value._part.transposed)


def _linear_arguments(input: Tensor, weight: Any, bias: Tensor | None = None) -> tuple[Tensor, Any, Any]:
    """The arguments of `F.linear`, by position or by name. torch 2.9 cannot compile a `zip(strict=False)`."""
    return input, weight, bias


def _product(name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result in int8, if this call is a product that sums over a weight's inputs."""
    if name == "linear":
        x, weight, bias = _linear_arguments(*args, **kwargs)
        return _linear(plain(x), weight, plain(bias)) if _is_matrix(weight, transposed=False) else None
    if kwargs or len(args) != 2 + (name == "addmm") or not all(isinstance(arg, Tensor) for arg in args):
        return None
    left, right = args[::-1] if name == "__rmatmul__" else args[-2:]
    if name in ("mm", "addmm") and not plain(left).dim() == plain(right).dim() == 2:
        return None
    if _is_matrix(right, transposed=True):
        return _linear(plain(left), right, plain(args[0]) if name == "addmm" else None)
    if name == "addmm" or not _is_matrix(left, transposed=False):
        return None
    if (x := plain(right)).dim() < 2:
        return _linear(x, left, None)
    out = _linear(x.transpose(-1, -2), left, None)
    return None if out is None else out.transpose(-1, -2).contiguous()


def _linear(x: Tensor, operand: Operand, bias: Tensor | None) -> Tensor | None:
    part, values = operand._part, operand._plain
    dense = x.layout == torch.strided and not x.is_nested
    if not dense or x.dtype not in kernels.FLOAT_DTYPES or not hasattr(part.layer, "int8_config"):
        return None
    if not torch.compiler.is_dynamo_compiling():
        last_through_recomputation(part.layer, part.name, OperandParameter)
    fused = bias if bias is not None and bias.shape == (part.stop - part.start,) else None
    rows = None if part.stop - part.start == part.total else slice(part.start, part.stop)
    matrix = None if part.coded else values.t() if part.transposed else values
    out = part.layer.multiply(x, part.name, fused, rows, matrix)
    return out if bias is None or fused is not None else out + bias.to(out.dtype)


def _view(operand: Operand, func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result as operands, if this call transposes a matrix or takes whole rows of it."""
    part, values = operand._part, operand._plain
    spans, transposed = [(part.start, part.stop)], part.transposed
    if name in ("T", "mT", "t") or (name == "transpose" and len(args) == 2 and (args[0] - args[1]) % 2):
        transposed = not transposed
    elif name == "__getitem__" and isinstance(args[0], slice) and args[0].step is None and not transposed:
        rows = range(part.start, part.stop)[args[0]]
        spans = [(rows.start, max(rows.start, rows.stop))]
    elif name not in ("chunk", "split") or (args[1] if args[1:] else kwargs.get("dim", 0)) % 2 != transposed:
        return None
    several = name in ("chunk", "split")

    def of(tensor: Tensor) -> Any:
        result = tensor.t() if name in ("T", "mT") else func(tensor, *args, **kwargs)
        return result if several else (result,)

    def lazily(index: int, shape: torch.Size, whole: Any = values) -> Tensor:
        return WeightView(lambda: of(whole._compute())[index], shape, whole.dtype, whole.device, whole._label)

    if isinstance(values, WeightView):  # Nothing is dequantized until it is needed.
        views = [lazily(i, view.shape) for i, view in enumerate(of(torch.empty(values.shape, device="meta")))]
    else:
        views = of(values)
    if several:
        sizes = [view.shape[int(transposed)] for view in views]
        spans = list(itertools.pairwise(itertools.accumulate([part.start, *sizes])))
    parts = [_Part(part.layer, part.name, *span, part.total, transposed, part.coded) for span in spans]
    operands = tuple(_operand(parts[i], view) for i, view in enumerate(views))
    return operands if several else operands[0]


def _cast(operand: Operand, func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The operand itself where torch would copy nothing, and otherwise an operand of the real copy."""
    part, values = operand._part, operand._plain
    if part.coded:  # Ask a small tensor that is laid out alike, so that nothing is dequantized for nothing.
        stored = part.layer.stores_transposed
        probe = torch.empty(2, 2, dtype=values.dtype, device=values.device)
        if part.transposed != stored or (stored and part.stop - part.start != part.total):
            probe = probe.t()
        if func(probe, *args, **kwargs) is probe:
            return operand
    result = func(values._compute() if isinstance(values, WeightView) else values, *args, **kwargs)
    if result is values:
        return operand
    if not isinstance(result, Tensor) or result.dtype not in kernels.FLOAT_DTYPES or result.is_meta:
        return result
    return _operand(_Part(*part[:-2], False), result)


def _in_float(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    operands, first = [], args[0] if args else None

    def unwrapped(operand: Operand) -> Tensor:
        operands.append(operand)
        return operand._plain

    if isinstance(target := written(name, args, kwargs), Operand) and target._part.coded:
        return _rescale(target, name, args, kwargs)
    plain_args, kwargs = map_tensors(Operand, unwrapped, (args, kwargs))
    result = func(*plain_args, **kwargs)
    if isinstance(first, Operand) and is_in_place(name) and result is not None:
        return first
    if _may_lead_to_product(name, args, result):
        for part in [operand._part for operand in operands if operand._part.matrix]:
            _warn_of_float_use(getattr(part.layer, "_layer_name", ""), part.name, name)
    if isinstance(first, Operand) and first._part.coded and not isinstance(first._plain, WeightView):
        # The compiler has made these values, and no `WeightView` guards their views.
        view, values = _Part(*first._part[:-1], False), first._plain

        def guarded(tensor: Tensor) -> Tensor:
            return _operand(view, tensor.detach()) if is_view(name, tensor, values) else tensor

        return map_tensors(Tensor, guarded, result)
    return result


def _may_lead_to_product(name: str, args: Any, result: Any) -> bool:
    of_weight = len(args) > 0 and isinstance(args[0], (Operand, LentParameter))
    if name in _CASTS:  # Not `x.to(weight)`, nor accelerate's move of an offloaded weight to "meta".
        return of_weight and isinstance(result, Tensor) and not result.is_meta
    only_looks = name in _LEAD_TO_NO_PRODUCT or name.startswith("new_") or name.endswith("_like")
    if only_looks or (of_weight and is_in_place(name)):
        return False
    return isinstance(result, (Tensor, tuple, list)) or name == "data_ptr"


def _rescale(operand: Operand, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Multiply an inference weight by a positive number, as RWKV does. Any other write is refused."""
    part, factor = operand._part, args[-1] if args else None
    positive = isinstance(factor, (int, float)) and 0 < factor < math.inf
    if name not in ("mul_", "div_") or kwargs or not positive or not part.matrix:
        raise read_only_error(f"{part.layer._layer_name}.{part.name}")
    scale = part.layer._codes(part.name)[1]
    getattr(scale[part.start : part.stop] if _is_matrix(operand) else scale, name)(factor)
    return operand


@run_while_tracing
def _warn_of_float_use(layer: str, weight: str, operation: str) -> None:
    pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", layer)  # One warning for all the blocks of a stack.
    fix = f"convert_to_int8(model, exclude={pattern!r})" if layer else "convert_to_float(layer)"
    warn_caller(
        f"The forward pass gives {f'{pattern}.{weight}'.lstrip('.')}, the weight of an int8 layer, to "
        f"`{operation}`. If a product follows, it runs in float and not in int8. To keep the whole layer in "
        f"float, use {fix}."
    )
