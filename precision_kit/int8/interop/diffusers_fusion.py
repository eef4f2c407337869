"""Keeps the projections in int8 when diffusers fuses them: it builds a float layer from their weights."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from precision_kit._values import same_values
from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.layers.linear import Int8Linear
from precision_kit.int8.layers.registry import to_int8

# Each layer that diffusers may add to an attention module, and those whose rows it stacks.
_PARTS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


def _stacks(attention: nn.Module) -> Iterator[tuple[str, list[Any]]]:
    """The fused layers that `attention` may get with int8 among their parts."""
    for name, parts in _PARTS.items():
        layers = [getattr(attention, part, None) for part in parts]
        layers = [getattr(layer, "base_layer", layer) for layer in layers]  # Also inside peft's wrappers.
        is_made = not (name == "to_qkv" and getattr(attention, "is_cross_attention", False))
        if is_made and None not in layers and any(isinstance(layer, Int8Layer) for layer in layers):
            yield name, layers


def _are_alike(a: nn.Module, b: nn.Module) -> bool:
    if not (isinstance(a, Int8Layer) and isinstance(b, Int8Layer)):
        return False
    if (a.is_inference, a.int8_config) != (b.is_inference, b.int8_config):
        return False
    first, second = (getattr(layer, "weight_input_scale", None) for layer in (a, b))
    return first is second if first is None or second is None else same_values(first, second)


def fuse(method: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run `fuse_projections` or `fuse_qkv_projections`, and make each new layer int8, as its parts are."""
    stacks = [(path, a, *stack) for path, a in module.named_modules() for stack in _stacks(a)]
    for path, _, name, layers in stacks:
        if not all(_are_alike(layers[0], layer) for layer in layers):
            raise ValueError(
                f"Cannot fuse {', '.join(_PARTS[name])} of {path or type(module).__name__} in int8, as they "
                "differ in their recipe or calibration, or not all are int8. Fuse the float model, and then "
                "convert it."
            )
    before = set(module.modules())
    result = method(module, *args, **kwargs)
    for path, attention, name, layers in stacks:
        fused: Any = getattr(attention, name, None)
        if fused is None or fused in before or isinstance(fused, Int8Layer):
            continue
        to_int8(fused, Int8Linear, layers[0].int8_config, f"{path}.{name}".lstrip("."), ("weight",))
        if layers[0].is_inference:
            parts = [layer.quantized_matrices()["weight"] for layer in layers]
            codes, scale = (torch.cat([part[i] for part in parts]) for i in range(2))
            fused.set_codes({"weight": parts[0]._replace(codes=codes, scale=scale).copy_to(codes.device)})
    return result
