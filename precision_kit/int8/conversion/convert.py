"""Converts a model to int8 training layers, to int8 inference layers, and back to float."""

import collections
import itertools
import numbers
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from precision_kit._modules import check_module, names_by_module
from precision_kit._warnings import warn_caller
from precision_kit.int8.config import Int8Config, checked_config
from precision_kit.int8.conversion.calibration import calibrated_input_scales
from precision_kit.int8.conversion.progress import layer_progress
from precision_kit.int8.conversion.report import ConversionReport, make_report
from precision_kit.int8.conversion.selection import Selector, layers_used_in_float, select
from precision_kit.int8.fast_paths import disable_fused_paths, restore_fused_paths
from precision_kit.int8.interop.diffusers_layers import codes_of, drop_quantizers, is_comfy_layer, take_over
from precision_kit.int8.interop.diffusers_methods import check_no_group_offloading, guard_methods
from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.layers.registry import kind_of, scope_parents, to_float, to_int8, why_not_restorable
from precision_kit.int8.layers.storage import is_offloaded

Model = TypeVar("Model", bound=nn.Module)


def int8_layers(model: nn.Module) -> dict[str, Int8Layer]:
    check_module(model)
    return {name: module for name, module in model.named_modules() if isinstance(module, Int8Layer)}


def quantizable_layers(model: nn.Module) -> dict[str, Int8Layer]:
    """`int8_layers`, after a check that all of them can be stored as codes."""
    layers = int8_layers(model)
    for name, layer in layers.items():
        layer.check_quantizable(f"The layer {name!r}")
        if isinstance(layer, nn.MultiheadAttention) and name.endswith("base_layer"):
            raise ValueError(
                f"peft writes to the weights of the attention {name!r} in each call, so it cannot be stored "
                "as int8: call merge_and_unload() first, or convert_to_float on that layer."
            )
    return layers


def adapt_parents(model: nn.Module, restored: Collection[nn.Module] = ()) -> bool:
    """Make parents leave their products to the int8 layers, and not to `restored`. True if one is new."""
    restore_fused_paths(model, restored)
    disable_fused_paths(model, set(int8_layers(model).values()))
    guard_methods(model)
    return scope_parents(model)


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

    In a model that diffusers loaded from one of ComfyUI's int8 files, the int8 layers become inference layers
    with the same codes and rotation. The others stay in float unless `include` names them.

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
        ValueError: If a pattern matches no layer, ConvRot's fixed groups do not fit one, or diffusers holds
            one in a format that we cannot run. Nothing has changed then.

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
    kinds = {module: kind for module, reason in reasons.items() if not reason and (kind := kind_of(module))}
    if any(map(is_comfy_layer, kinds)):
        check_no_group_offloading(model)
    for module, kind in kinds.items():
        try:
            if is_comfy_layer(module):
                codes_of(module, names[module][0])
            else:
                kind.fitted_config(module, config)
        except ValueError as error:
            raise ValueError(f"Cannot convert {names[module][0]!r}: {error}") from None
    for module, kind in kinds.items():
        if is_comfy_layer(module):
            take_over(module, names[module][0], config)
        else:
            to_int8(module, kind, config, names[module][0], kind.find_matrices(module))
    drop_quantizers(model)
    new_parents = adapt_parents(model)
    report = make_report(names, reasons)
    if not report.converted and not new_parents:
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
    layers = quantizable_layers(model)
    if not all(layer.is_inference for layer in layers.values()):
        check_no_group_offloading(model)
    scope_parents(model)
    input_scales = {} if calibrate is None else calibrated_input_scales(model, layers, calibrate)
    for name, layer in layers.items():
        to_int8(layer, type(layer), layer.int8_config, name, layer.matrix_names)  # For its name in errors.
    scales_of: dict[nn.Module, dict[str, Tensor]] = {layers[name]: own for name, own in input_scales.items()}
    modules: list[Any] = [m for m in model.modules() if _prepares(m) or _weight_dtype(m) == torch.int8]
    if not modules:
        warn_caller("The model has no int8 layer, and is unchanged: call convert_to_int8 first.")
    with layer_progress("Converting to int8", len(modules)) as advance:
        for module in modules:
            if module in scales_of:
                module.set_codes(module.quantized_matrices(scales_of[module]))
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
    weights and so keep their rounding error. Under peft's adapters they are frozen, as the rest of the base
    is. On a terminal, a long conversion shows its progress.

    Args:
        model: A model, or a single layer.

    Returns:
        The same model.

    Raises:
        ValueError: If a layer was sharded, parametrized or given another `forward` after its conversion to
            int8, or is an offloaded inference layer. Nothing has changed then.

    Example:
        >>> pk.convert_to_float(pk.Int8Linear(64, 8))
        Linear(in_features=64, out_features=8, bias=True)
    """
    layers = int8_layers(model)
    if any(layer.is_inference for layer in layers.values()):
        check_no_group_offloading(model)
    for name, layer in layers.items():
        if reason := why_not_restorable(layer):
            raise ValueError(
                f"The layer {name!r} cannot be converted to float, because {reason}. "
                "Load its state dict into a float model instead."
            )
        if layer.is_inference and is_offloaded(layer):
            raise ValueError(
                f"The layer {name!r} is offloaded by accelerate, which has no float weight to load for it. "
                "Load the model without offloading, convert it to float, and dispatch it afterwards."
            )
    if not layers:
        warn_caller("The model has no int8 layer of precision_kit's, and is unchanged.")
    widened = any(layer.is_inference for layer in layers.values()) and _was_widened(model)
    # peft freezes a base through its Parameters, and so could not freeze the inference layers.
    adapted = any(type(module).__module__.startswith("peft.") for module in model.modules())
    try:
        with layer_progress("Converting to float", len(layers)) as advance:
            for layer in layers.values():
                if layer.is_inference and widened:
                    layer.int8_original_dtype = torch.float32
                frozen = layer.matrix_names if layer.is_inference and adapted else ()
                to_float(layer)
                for name in frozen:
                    getattr(layer, name).requires_grad_(False)
                advance()
    finally:
        adapt_parents(model, [layer for layer in layers.values() if not isinstance(layer, Int8Layer)])
    return model


def _was_widened(model: nn.Module) -> bool:
    """Whether not just norms and adapters are fp32, but all parameters, as after peft's k-bit preparation."""
    wrappers = [module for module in model.modules() if "base_layer" in dict(module.named_children())]
    adapters = {p for m in wrappers for name, p in m.named_parameters() if not name.startswith("base_layer.")}
    biases = {p for layer in int8_layers(model).values() for p in layer.parameters(recurse=False)}
    own = [p for p in model.parameters() if p not in adapters and p.is_floating_point()]
    return all(p.dtype == torch.float32 for p in own) and any(p.ndim > 1 or p in biases for p in own)
