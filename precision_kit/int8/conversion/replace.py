"""Swaps named Linear layers for any other class, under open_clip's calling convention."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from precision_kit._modules import check_module, names_by_module, replace_modules, suggest_names
from precision_kit._torch_private import move_hooks
from precision_kit._warnings import warn_caller
from precision_kit.clipping.experts import mark_experts, module_mark
from precision_kit.int8.conversion.convert import Model, adapt_parents
from precision_kit.int8.conversion.selection import BYPASSED, Names, as_names
from precision_kit.int8.fast_paths import disable_fused_paths
from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.layers.linear import Int8Linear
from precision_kit.int8.layers.registry import kind_of, why_weights_are_computed
from precision_kit.int8.layers.scope import is_plain
from precision_kit.int8.layers.storage import marks_on
from precision_kit.int8.layers.weight_uses import bypassed_children

_OPEN_CLIP_NAMES = ("c_fc", "c_proj")


def replace_linear(
    model: Model,
    linear_replacement: Callable[[int, int, bool], nn.Module],
    include_modules: str | Iterable[str] = _OPEN_CLIP_NAMES,
    copy_weights: bool = True,
) -> Model:
    """Replace `nn.Linear` layers by layers of any class, in place, as open_clip's function of this name does.

    Each new layer takes the old one's device, dtype, training mode and hooks. A layer that cannot be replaced
    safely, such as one with a `forward` of its own, is left with a warning. For this package's own layers,
    `convert_to_int8` is simpler and reaches more of a model.

    Args:
        model: The model.
        linear_replacement: A class or a function, which is called with `(in_features, out_features, bias)`
            to make each new layer. `bias` is a bool.
        include_modules: The last parts of the names of the layers to replace. Each must belong to a layer,
            except that one of the two default names is enough.
        copy_weights: Give the new layers the old weights. They get the very same Parameters if their class
            allows it.

    Returns:
        The same model.

    Raises:
        ValueError: If a name belongs to no `nn.Linear`, no layer can be replaced, or the old weights do not
            fit a new layer.

    Example:
        >>> model = nn.ModuleDict({"up": nn.Linear(64, 256), "down": nn.Linear(256, 64)})
        >>> pk.replace_linear(model, pk.Int8Linear, ["up"]).up
        Int8Linear(in_features=64, out_features=256, bias=True)
    """
    check_module(model)
    if not callable(linear_replacement) or isinstance(linear_replacement, nn.Module):
        raise TypeError(
            f"linear_replacement is {linear_replacement!r}: "
            "pass a class, or a function of (in_features, out_features, has_bias)."
        )
    layers = _named_linears(names_by_module(model), as_names(include_modules, "include_modules"))
    # Initial values that are about to be overwritten must not use up the caller's random numbers.
    with torch.random.fork_rng(_started_gpus(), enabled=copy_weights):
        replacements: dict[Any, nn.Module] = {
            old: _replacement(old, linear_replacement, copy_weights) for old in layers
        }
    for old, new in replacements.items():
        move_hooks(old, new)
        if mark := module_mark(old):
            mark_experts(new, mark.group, replica_group=mark.replica_group)
        for name, parameter in new.named_parameters():  # Any other parameter belongs with the weight.
            vars(parameter).update(
                marks_on(old.bias if name == "bias" and old.bias is not None else old.weight)
            )
    replace_modules(model, replacements)
    disable_fused_paths(model, set(replacements.values()))
    adapt_parents(model)
    return model


def _started_gpus() -> list[int]:
    return [torch.cuda.current_device()] if torch.cuda.is_initialized() else []


def _named_linears(names: Names, wanted: list[str]) -> list[nn.Linear]:
    last_names = {m: {name.rpartition(".")[2] for name in names[m]} for m in names if kind_of(m)}
    linears = {m: last for m, last in last_names.items() if isinstance(m, nn.Linear)}
    known = sorted(set().union(*linears.values()))
    some_defaults = tuple(wanted) == _OPEN_CLIP_NAMES and not set(wanted).isdisjoint(known)
    for name in () if some_defaults else wanted:
        if name not in known:
            hint = suggest_names(name, known)
            if any(name in last for last in last_names.values()):
                hint = "It names another kind of layer, which convert_to_int8 can convert."
            raise ValueError(f"include_modules has {name!r}, which is the last name of no nn.Linear. {hint}")

    uncalled = _uncalled(names)
    chosen, skipped = [], []
    for layer in (layer for layer, last in linears.items() if last.intersection(wanted)):
        reason = uncalled.get(layer) or _own_behaviour(layer)
        if isinstance(layer, Int8Layer) and layer.is_inference:
            reason = "an int8 inference layer: call convert_to_float first"
        if reason:
            skipped.append(f"{names[layer][0]} ({reason})")
        else:
            chosen.append(layer)
    if not chosen:
        raise ValueError(f"No layer can be replaced: {', '.join(skipped) or 'include_modules is empty'}.")
    if skipped:
        warn_caller(f"replace_linear left these as they were: {', '.join(skipped)}.")
    return chosen


def _uncalled(names: Names) -> dict[nn.Module, str]:
    """The layers whose parent would read a replacement's weight, and never run its forward pass."""
    parents: list[Any] = [m for m in names if not isinstance(m, nn.MultiheadAttention)]
    children = [child for child, _ in bypassed_children(parents)]
    # timm's attention layers choose at run time, by these two attributes.
    fused_bias = (m for m in parents if getattr(m, "qkv_bias_separate", None) is False)
    children += [m.qkv for m in fused_bias if getattr(m, "q_bias", None) is not None and m.qkv is not None]
    return {layer: BYPASSED for child in children for layer in child.modules()} | {
        m.out_proj: "its attention never calls it"
        for m in names
        if isinstance(m, nn.MultiheadAttention) and not isinstance(m, Int8Layer)
    }


def _own_behaviour(layer: nn.Linear) -> str | None:
    """What this layer does that another class, given its weights, would not."""
    if Int8Linear.keeps_forward(type(layer)):
        return f"{type(layer).__name__} has its own forward"
    if "forward" in vars(layer):
        return "its forward has been replaced"
    return why_weights_are_computed(layer, ("weight",))


def _replacement(old: Any, factory: Callable[[int, int, bool], nn.Module], copy_weights: bool) -> nn.Module:
    new = factory(old.in_features, old.out_features, old.bias is not None)
    check_module(new, "The result of linear_replacement")
    if not copy_weights:
        return _placed_like(new, old)
    sources = {name: getattr(old, name) for name in ("weight", "bias")}
    for name, source in sources.items():
        target = getattr(new, name, None)
        if getattr(target, "shape", None) != getattr(source, "shape", None):
            raise ValueError(
                f"The {name} of the new {type(new).__name__} is {getattr(target, 'shape', None)}, and the "
                f"old one's is {getattr(source, 'shape', None)}: make them fit, or pass copy_weights=False."
            )
        if source is None:
            continue
        if not target.is_floating_point():  # type: ignore[union-attr]
            raise TypeError(
                f"The new {type(new).__name__} is quantized already, so weights cannot be copied into it: "
                "do not move it to a device in linear_replacement."
            )
        if not is_plain(target):  # bitsandbytes' Int8Params, which quantizes itself when it is moved.
            _fill(new, name, source)
    _placed_like(new, old)
    for name, source in sources.items():
        if is_plain(getattr(new, name, None)):
            setattr(new, name, source)
    return new


def _fill(new: nn.Module, name: str, source: nn.Parameter) -> None:
    target = getattr(new, name)
    if source.is_meta:
        raise ValueError(f"The model is on meta, so it has no values for a {type(target).__name__}: load it.")
    target.data = source.detach().to(target.device)
    target.requires_grad_(target.requires_grad and source.requires_grad)


def _placed_like(new: nn.Module, old: Any) -> nn.Module:
    # Only what differs: any move at all, even to "cpu", makes a Linear8bitLt quantize itself.
    if any(p.is_floating_point() and p.dtype != old.weight.dtype for p in new.parameters()):
        new.to(old.weight.dtype)
    if any(p.device != old.weight.device for p in new.parameters()):
        new.to(old.weight.device)
    for name, parameter in new.named_parameters(recurse=False):
        if is_plain(parameter) and (source := getattr(old, name, None)) is not None:
            parameter.requires_grad_(source.requires_grad)
    return new.train(old.training)
