"""Converts a model to int8 training layers, to int8 inference layers, and back to float."""

import collections
import itertools
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from precision_kit._modules import check_module, names_by_module
from precision_kit._warnings import warn_caller
from precision_kit.int8.calibration import calibrated_input_scales
from precision_kit.int8.config import Int8Config
from precision_kit.int8.fast_paths import disable_fused_paths, restore_fused_paths
from precision_kit.int8.layers.base import Int8Layer, checked_config
from precision_kit.int8.layers.registry import kind_of, to_float, to_int8, why_not_restorable
from precision_kit.int8.progress import layer_progress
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

    Each becomes a *training layer*, which keeps its float weights and rounds them to int8 in every pass. It
    stays the same object, with the same Parameters and state-dict keys. Output heads, the routers of
    mixture-of-experts layers, LoRA adapters and tied weights stay in float unless `include` names them. If
    nothing is converted, a warning says why.

    Args:
        model: A model, or a single layer.
        config: The recipe of every converted layer. By default it is `Int8Config()`.
        include: Convert only these layers. It is a glob pattern over full names, a list of patterns, or a
            function of `(module, name)` that returns whether to select the layer.
        exclude: Leave these layers in float, even if `include` selects them. It takes the same forms.
        min_features: Leave in float each layer with fewer inputs or outputs than this.
        experts: Convert the experts that transformers' mixture-of-experts models stack in 3-D weights.
        convolutions: Also convert 1x1 convolutions and patch embeddings.

    Returns:
        What was converted, and why the rest was not. Print it for a table.

    Raises:
        ValueError: If a pattern matches no layer. Nothing has changed then.

    Example:
        >>> model = nn.ModuleDict({"body": nn.Linear(64, 64), "head": nn.Linear(64, 10)})
        >>> report = pk.convert_to_int8(model)
        >>> report.converted, report.skipped
        (['body'], {'head': 'output head'})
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
    """Turn a model's int8 layers into *inference layers*, which store their weights only as int8.

    The layers are converted in place and one at a time, so the model is never held twice. Their weights can
    no longer be trained. `model.eval()` is not called. On a terminal, a long conversion shows its progress.

    Any other module that has a method `prepare_for_eval`, such as a SwitchBack layer, has it called. Each of
    these, and each module whose weight is int8 already, gets the attribute `int8_original_dtype` that
    open_clip reads.

    Args:
        model: A model after `convert_to_int8` or `replace_linear`.
        dtype: The value for `int8_original_dtype`. By default it is each layer's own float dtype.
        calibrate: A function that is given the model, and runs it on one typical batch. It is called once,
            in eval mode and without gradients. Each layer that runs gets a scale for each input channel,
            which lowers the error. Without calibration, the outputs stay exactly as they were.

    Returns:
        The same model.

    Raises:
        ValueError: If a weight is sharded, parametrized or offloaded, or if calibration finds no training
            layer or meets an inf or a NaN. Nothing has changed then.

    Example:
        >>> model, batch = nn.Sequential(nn.Linear(64, 64)), torch.randn(32, 64)
        >>> report = pk.convert_to_int8(model)
        >>> model = pk.convert_int8_model_to_inference_mode(model, calibrate=lambda model: model(batch))
        >>> model.state_dict()["0.weight_int8"].dtype
        torch.int8
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype is {dtype!r}: pass a floating-point torch.dtype, or None.")
    layers = int8_layers(model)
    for name, layer in layers.items():
        layer._check_quantizable(f"The layer {name!r}")
    input_scales = {} if calibrate is None else calibrated_input_scales(model, layers, calibrate)
    for name, layer in layers.items():
        layer._layer_name = name
    scales_of: dict[nn.Module, dict[str, Tensor]] = {layers[name]: own for name, own in input_scales.items()}
    modules: list[Any] = [m for m in model.modules() if _prepares(m) or _weight_dtype(m) == torch.int8]
    if not modules:
        warn_caller("The model has no int8 layer, and is unchanged: call convert_to_int8 first.")
    with layer_progress("Converting to int8", len(modules)) as advance:
        for module in modules:
            if module in scales_of:
                module._set_quantized(module._quantized(scales_of[module]))
            original = dtype or _float_dtype(module, modules, model)
            prepared = "int8_original_dtype" in vars(module) and _weight_dtype(module) in (None, torch.int8)
            if _prepares(module) and not prepared:
                module.prepare_for_eval()
            if dtype or not isinstance(module, Int8Layer):
                module.int8_original_dtype = original
            advance()
    return model


def _prepares(module: nn.Module) -> bool:
    # Asked of the class, because wrappers such as `torch.compile`'s forward attributes to their child.
    return callable(getattr(type(module), "prepare_for_eval", vars(module).get("prepare_for_eval")))


def _weight_dtype(module: nn.Module) -> torch.dtype | None:
    tensors = dict((*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)))
    return tensors["weight"].dtype if "weight" in tensors else None


def _float_dtype(module: nn.Module, peers: list[nn.Module], model: nn.Module) -> torch.dtype:
    """Find a layer's float dtype. A quantized one without a bias takes its peers', or else the model's."""
    nearest = (p.dtype for owner in (module, *peers, model) for p in owner.parameters())
    known = itertools.chain([_weight_dtype(module), vars(module).get("int8_original_dtype")], nearest)
    return next((dtype for dtype in known if dtype and dtype.is_floating_point), torch.float16)


def convert_to_float(model: Model) -> Model:
    """Give every int8 layer its float class back, in place.

    A training layer keeps its Parameters. An inference layer gets new ones, which are computed from its int8
    weights and so keep their rounding error. On a terminal, a long conversion shows its progress.

    Args:
        model: A model, or a single layer.

    Returns:
        The same model.

    Raises:
        ValueError: If a layer was sharded, parametrized or given another `forward` after its conversion to
            int8. Nothing has changed then.

    Example:
        >>> pk.convert_to_float(pk.Int8Linear(64, 8))
        Linear(in_features=64, out_features=8, bias=True)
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
    with layer_progress("Converting to float", len(layers)) as advance:
        for layer in layers.values():
            to_float(layer)
            advance()
    restore_fused_paths(model, layers.values())
    return model
