"""What the int8 products do under torch's modes: autocast, export, tracing and the transforms."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from precision_kit._torch_private import inside_func_transform, jit_tracing_state
from precision_kit.int8.config import Int8Config
from precision_kit.int8.ops import onnx

_library = torch.library.Library("precision_kit", "FRAGMENT")
_RECIPE = "bool rotate, bool grad_input, bool grad_weight, str weight_scale, bool save_int8_input"


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype to which autocast would cast this input of a product, or None if it is off."""
    if not isinstance(x, Tensor):
        raise TypeError(f"The input is a {type(x).__name__}: an int8 layer takes a tensor.")
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # The last takes a microsecond.
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def define_exported_op(name: str, operands: str, function: Callable[..., Tensor]) -> None:
    """Register `function(config, input_scale, *operands)` as an op, which takes `recipe(config)` instead.

    torch.export keeps only the forward pass of an autograd function. It keeps an op whole, gradients and all.
    """
    count = operands.count(",") + 1

    def with_config(
        given: Any, rotate: bool, grad_input: bool, grad_weight: bool, weight_scale: Any,
        save_int8_input: bool, input_scale: Tensor | None = None, group: int = 0,
    ) -> Tensor:  # fmt: skip
        rest = grad_input, grad_weight, weight_scale, save_int8_input
        return function(Int8Config(f"convrot{group}" if group else rotate, *rest), input_scale, *given)

    schema = f"{name}({operands}, {_RECIPE}, Tensor? input_scale=None, int group=0) -> Tensor"
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, lambda *args: with_config(args[:count], *args[count:]), "CompositeImplicitAutograd")


def recipe(config: Int8Config) -> tuple[Any, ...]:
    """A config as the arguments of an exported op. ConvRot's group is apart, after the input scale."""
    rest = config.grad_input, config.grad_weight, config.weight_scale, config.save_int8_input
    return bool(config.rotate), *rest


def refuse_unsupported_modes(*tensors: Tensor | None) -> None:
    """Raise where a derivative would silently be lost, and in the TorchScript exporter to ONNX."""
    if inside_func_transform() and torch.is_grad_enabled():
        raise RuntimeError(
            "int8 layers have no derivatives under torch.func. For vmap alone, use torch.no_grad(). "
            "Otherwise call convert_to_float(model) first."
        )
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise RuntimeError("int8 layers have no forward-mode derivative: call convert_to_float(model) first.")
    if jit_tracing_state() and onnx.is_exporting_to_onnx():
        raise RuntimeError(
            "int8 layers export to ONNX only through torch.export: call torch.onnx.export with dynamo=True."
        )
