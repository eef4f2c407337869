"""Takes over the int8 layers of a model that diffusers loaded from one of ComfyUI's files."""

from typing import Any

import torch
from torch import nn

from precision_kit._modules import imported_class
from precision_kit.int8.config import Int8Config
from precision_kit.int8.files.comfy_layer import FORMAT, from_comfy
from precision_kit.int8.layers.codes import Quantized, config_of_codes
from precision_kit.int8.layers.linear import Int8Linear
from precision_kit.int8.layers.registry import change_class, to_int8, why_not_convertible


def is_comfy_layer(module: nn.Module) -> bool:
    return isinstance(module, imported_class("diffusers.quantizers.comfy.utils", "ComfyLinear"))


def codes_of(layer: Any, name: str) -> Quantized:
    """The codes of one of diffusers' layers. Raises ValueError if we cannot take it over."""
    weight = layer.weight
    if weight.is_meta or why_not_convertible(layer, Int8Linear, ()):
        raise ValueError("it is offloaded, or has other hooks of diffusers: convert before you enable them.")
    parts = {"pre_quant_scale": weight.pre_quant_scale}
    if weight.comfy_quant.get("format") == FORMAT:
        parts["weight"], parts["weight_scale"] = weight.layout_cls.get_plain_tensors(weight)
    try:
        return from_comfy(name, weight.comfy_quant, parts)
    except ValueError as error:
        raise ValueError(f"{error} Or leave the layer to diffusers, for inference, with exclude.") from None


def take_over(layer: Any, name: str, config: Int8Config) -> None:
    """Make one of diffusers' layers an inference layer of ours, in place."""
    weight = layer.weight
    matrices = {"weight": codes_of(layer, name).copy_to(weight.device)}
    config = config_of_codes(config, matrices, {"weight": weight.shape})
    layer.weight = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), False)
    change_class(layer, nn.Linear)
    to_int8(layer, Int8Linear, config, name, ("weight",))
    layer.set_codes(matrices)


def drop_quantizers(model: nn.Module) -> None:
    """Once none of its layers is left, diffusers' quantizer would only refuse to cast or save the model."""
    for module in model.modules():
        if vars(module).get("quantization_method") == "comfy" and not any(
            map(is_comfy_layer, module.modules())
        ):
            for name in ("hf_quantizer", "is_quantized", "quantization_method"):
                vars(module).pop(name, None)
