"""Converts a model to int8 training layers, to int8 inference layers, and back to float."""

import collections
import itertools
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from precision_kit._modules import check_module, names_by_module
from precision_kit._warnings import warn_caller
from precision_kit.int8.calibration import calibrated_input_scales
from precision_kit.int8.config import Int8Config
from precision_kit.int8.fast_paths import disable_fused_paths, restore_fused_paths
from precision_kit.int8.layers.base import Int8Layer, checked_config
from precision_kit.int8.layers.registry import kind_of, to_float, to_int8, why_not_restorable
from precision_kit.int8.report import ConversionReport, make_report
from precision_kit.int8.selection import Selector, layers_used_in_float, select

Model = TypeVar("Model", bound=nn.Module)


def int8_layers(model: nn.Module) -> dict[str, Int8Layer]:
    check_module(model)
    return {name: module for name, module in model.named_modules() if isinstance(module, Int8Layer)}


def check_options(min_features: int, options: dict[str, bool]) -> None:
    if isinstance(min_features, bool) or not isinstance(min_features, numbers.Integral):
        raise TypeError(f"min_features is {min_features!r}: pass a whole number.")
    if min_features < 0:
        raise ValueError(f"min_features is {min_features}: pass 0 or more.")
    for option, value in options.items():
        if not isinstance(value, bool):
            raise TypeError(f"{option} is {value!r}: pass True or False.")


def convert_to_int8(
    model: nn.Module,
    *,
    config: Int8Config | None = None,
    include: Selector = None,
    exclude: Selector = None,
    min_features: int = 0,
    experts: bool = True,
    convolutions: bool = False,
) -> ConversionReport:
    """Make a model's linear layers and attention projections multiply in int8, in place.

    The layers stay the same objects, with the same Parameters and state-dict keys. Output heads,
    MoE routers, LoRA adapters and tied weights stay in float unless `include` names them.

    Args:
        model: A model, or a single layer.
        config: The recipe of every converted layer.
        include: Glob patterns over full names, or a function of `(module, name)`. Only these layers convert.
        exclude: Likewise, the layers to leave in float. It wins over `include`.
        min_features: Leave in float each layer with fewer inputs or outputs than this.
        experts: Convert the stacked experts of transformers' mixture-of-experts models.
        convolutions: Also convert 1x1 convolutions and patch embeddings.

    Returns:
        What was converted, and why the rest was not.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 64, 4, stride=4), nn.Flatten(), nn.Linear(256, 64))
        >>> pk.convert_to_int8(model, convolutions=True).converted
        ['0', '2']
    """
    check_module(model)
    config = checked_config(config)
    options = {"experts": experts, "convolutions": convolutions}
    check_options(min_features, options)
    names = names_by_module(model)
    reasons = select(names, include, exclude, min_features, options)
    bypassed = layers_used_in_float(names)
    if forced := [names[layer][0] for layer, reason in reasons.items() if not reason and layer in bypassed]:
        warn_caller(
            f"include selects {len(forced)} layer(s), such as {forced[0]!r}, whose parent seems to use the "
            "weight without calling the layer. Their products would stay in float: check with "
            "int8_error_report, or exclude them."
        )
    for module, reason in reasons.items():
        if reason is None and (kind := kind_of(module)):
            to_int8(module, kind, config, names[module][0])
    disable_fused_paths(model, set(int8_layers(model).values()))
    report = make_report(names, reasons)
    if not report.converted:
        counts = collections.Counter(report.skipped.values()).most_common(5)
        why = "; ".join(f"{reason} ({count})" for reason, count in counts)
        why = why or f"{type(model).__name__} has no Linear, Conv1D or MultiheadAttention layer"
        warn_caller(f"convert_to_int8 converted nothing: {why}.")
    return report


def convert_int8_model_to_inference_mode(
    model: Model, dtype: torch.dtype | None = None, *, calibrate: Callable[[Model], object] | None = None
) -> Model:
    """Replace the float weights of int8 layers by their codes, in place and one layer at a time.

    Any other module with a `prepare_for_eval` method has it called. Each of these, and each module
    whose weight is int8 already, gets the attribute `int8_original_dtype` that open_clip reads.
    `model.eval()` is not called.

    Args:
        model: A model after `convert_to_int8` or `replace_linear`.
        dtype: The value for `int8_original_dtype`. By default, each layer's own float dtype.
        calibrate: A function that runs the model on one typical batch. It is called once, in eval mode and
            without gradients. Each layer that it reaches gets a scale for each input channel, which lowers
            the error. Without it, the outputs stay exactly as they were.

    Example:
        >>> model, batch = nn.Sequential(nn.Linear(64, 64)), torch.randn(32, 64)
        >>> _ = pk.convert_to_int8(model)
        >>> _ = pk.convert_int8_model_to_inference_mode(model, calibrate=lambda model: model(batch))
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype is {dtype!r}: pass a floating-point torch.dtype, or None.")
    layers = int8_layers(model)
    for name, layer in layers.items():
        layer._check_quantizable(f"The layer {name!r}")
    input_scales = {} if calibrate is None else calibrated_input_scales(model, layers, calibrate)
    for name, layer in layers.items():
        layer._layer_name = name
        if name in input_scales:
            layer._set_quantized(layer._quantized(input_scales[name]))
    modules: list[Any] = [m for m in model.modules() if _prepares(m) or _weight_dtype(m) == torch.int8]
    if not modules:
        warn_caller("The model has no int8 layer, and is unchanged: call convert_to_int8 first.")
    for module in modules:
        original = dtype or _float_dtype(module, modules, model)
        prepared = "int8_original_dtype" in vars(module) and _weight_dtype(module) in (None, torch.int8)
        if _prepares(module) and not prepared:
            module.prepare_for_eval()
        if dtype or not isinstance(module, Int8Layer):
            module.int8_original_dtype = original
    return model


def _prepares(module: nn.Module) -> bool:
    # Asked of the class, because wrappers such as `torch.compile`'s forward attributes to their child.
    return callable(getattr(type(module), "prepare_for_eval", vars(module).get("prepare_for_eval")))


def _weight_dtype(module: nn.Module) -> torch.dtype | None:
    tensors = dict((*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)))
    return tensors["weight"].dtype if "weight" in tensors else None


def _float_dtype(module: nn.Module, peers: list[nn.Module], model: nn.Module) -> torch.dtype:
    """A quantized layer with no bias has forgotten its dtype: take that of its peers, or of the model."""
    nearest = (p.dtype for owner in (module, *peers, model) for p in owner.parameters())
    known = itertools.chain([_weight_dtype(module), vars(module).get("int8_original_dtype")], nearest)
    return next((dtype for dtype in known if dtype and dtype.is_floating_point), torch.float16)


def convert_to_float(model: Model) -> Model:
    """Give every int8 layer its float class back, in place.

    A training layer keeps its Parameters. An inference layer gets new ones, dequantized from its codes.
    """
    layers = int8_layers(model)
    for name, layer in layers.items():
        if reason := why_not_restorable(layer):
            raise ValueError(
                f"The layer {name!r} cannot be converted to float, because {reason}. "
                "Load its state dict into a float model instead."
            )
    if not layers:
        warn_caller("The model has no int8 layer of precision_kit's, and is unchanged.")
    for layer in layers.values():
        to_float(layer)
    restore_fused_paths(model, layers.values())
    return model
