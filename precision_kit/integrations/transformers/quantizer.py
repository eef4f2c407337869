"""`from_pretrained` in int8: from float weights, one layer at a time, or from a folder that holds codes."""

import ctypes
import dataclasses
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from precision_kit._files import FileError
from precision_kit._messages import format_names
from precision_kit._tensors import is_dtensor
from precision_kit._warnings import warn_caller
from precision_kit.int8 import Int8Config, convert_to_float, convert_to_int8
from precision_kit.int8.interface import (
    QUANT_METHOD,
    READER_NOTE,
    Description,
    Int8Layer,
    adapt_parents,
    as_names,
    check_options,
    checked_config,
    int8_layers,
    kind_of,
    stored_kind,
    to_float,
    to_int8,
    wrap_from_pretrained,
)

wrap_from_pretrained(PreTrainedModel)

FloatWeights = dict[str, tuple[Int8Layer, str]]  # By key, the layer and name of each weight to quantize.


_RENAMED_HINT = (
    "If layers were wrapped when it was saved, as by peft or torch.compile, or named otherwise by another "
    "release of transformers, build the model as it was then, and call load_int8(model, folder)."
)


@register_quantization_config(QUANT_METHOD)
class Int8QuantizationConfig(QuantizationConfigMixin):
    """Makes `from_pretrained` return an int8 inference model, without ever holding the float one.

    The result is that of `convert_to_int8` and `convert_int8_model_to_inference_mode` on the loaded model.
    The options are `convert_to_int8`'s, as plain data.

    Args:
        config: The recipe of every converted layer: an `Int8Config`, or a dict of its fields.
        include: Glob patterns over full names. Only these layers convert.
        exclude: Likewise, the layers to leave in float. It wins over `include`.
        min_features: Leave in float each layer with fewer inputs or outputs than this.
        experts: Convert stacked experts.
        convolutions: Also convert 1x1 convolutions and patch embeddings.

    Example:
        >>> config = Int8QuantizationConfig(exclude="*.down_proj")
        >>> model = AutoModelForCausalLM.from_pretrained(name, quantization_config=config)  # doctest: +SKIP
    """

    _description: Description | None = None  # Of a saved model. It takes the place of the options.

    def __init__(
        self,
        *,
        config: Int8Config | Mapping[str, Any] | None = None,
        include: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        min_features: int = 0,
        experts: bool = True,
        convolutions: bool = False,
    ) -> None:
        check_options(min_features, {"experts": experts, "convolutions": convolutions})
        hint = ". A function cannot be stored: load the float model, and call convert_to_int8"
        self.quant_method: Any = QUANT_METHOD
        self.config = checked_config(Int8Config(**config) if isinstance(config, Mapping) else config)
        self.include = None if include is None else as_names(include, "include", hint)
        self.exclude = None if exclude is None else as_names(exclude, "exclude", hint)
        self.min_features, self.experts, self.convolutions = int(min_features), experts, convolutions

    def _options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "quant_method"}

    def to_dict(self) -> dict[str, Any]:
        if self._description is not None:
            return self._description.to_json()
        return super().to_dict() | {"config": dataclasses.asdict(self.config)}

    @classmethod
    def from_dict(
        cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        saved = "version" in config_dict
        options = {} if saved else {k: v for k, v in config_dict.items() if k != "quant_method"}
        config, unused = super().from_dict(options, True, **kwargs)
        if saved:
            try:
                config._description = Description.from_json(config_dict)
            except FileError as error:
                raise ValueError(f"Cannot load the int8 model: {error}") from error
        return (config, unused) if return_unused_kwargs else config


@register_quantizer(QUANT_METHOD)
class Int8Quantizer(HfQuantizer):
    """Turns the layers into int8 ones while the model is on the meta device, and checks what was loaded."""

    quantization_config: Int8QuantizationConfig
    quantized_element_size = 1
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: Int8QuantizationConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.pre_quantized: bool = self.pre_quantized and quantization_config._description is not None
        self._float_weights: FloatWeights = {}
        self._awaited: dict[str, tuple[int, ...]] = {}  # By key, the shapes of tensors that must be loaded.
        self._unmatched: list[str] = []  # The names of saved layers that the model does not have.
        self._training: list[Int8Layer] = []  # The layers that were saved while they trained.

    def is_serializable(self) -> bool:
        return True

    def update_attn_implementation(self, config: Any) -> Any:
        """The only hook that sees the config before the files are looked for."""
        if getattr(config, "transformers_weights", None) == READER_NOTE:
            del config.transformers_weights
        return config

    def _process_model_before_weight_loading(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        config = self.quantization_config
        tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}
        if config._description is not None:
            self._convert_as_described(model, config._description)
        else:
            convert_to_int8(model, **config._options())
        if self.pre_quantized:
            return
        for name, layer in int8_layers(model).items():
            weights = {f"{name}.{matrix}": (layer, matrix) for matrix in layer.matrix_names}
            if tied.isdisjoint(weights):
                self._float_weights |= weights
            elif config.include is None and config._description is None:
                to_float(layer)  # It is not tied yet, so `convert_to_int8` could not tell.

    def _convert_as_described(self, model: Any, description: Description) -> None:
        modules = dict(model.named_modules(remove_duplicate=False))
        names = _names_in_model(list(description.layers), modules, model.base_model_prefix + ".")
        unused = list(description.buffers)
        for name, (stored_name, stored) in zip(names, description.layers.items(), strict=True):
            unused += [f"{stored_name}.{matrix}" for matrix in stored.shapes if stored.inference]
            if name not in modules:
                self._unmatched.append(name)
                continue
            layer, matrices = modules[name], tuple(stored.shapes)
            to_int8(layer, stored_kind(layer, name, matrices, stored.shapes), stored.config, name, matrices)
            if self.pre_quantized and stored.inference:
                self._await_codes(model, layer, name, stored)
            elif self.pre_quantized:
                self._training.append(layer)
        if not int8_layers(model):
            raise ValueError(
                f"{type(model).__name__} has none of the int8 layers that were saved, such as "
                f"{format_names(description.layers, 2)}: load the class that was saved. {_RENAMED_HINT}"
            )
        adapt_parents(model)
        if self.pre_quantized:
            self._awaited |= _weights_beside(self._unmatched, modules, model.all_tied_weights_keys)
            _untie(model)
            self._hook = model.register_state_dict_post_hook(_without_placeholders)
            ignored = {f"^{re.escape(key)}$" for key in unused}
            model._keys_to_ignore_on_load_unexpected = {
                *(model._keys_to_ignore_on_load_unexpected or ()),
                *ignored,
            }

    def _await_codes(self, model: Any, layer: Int8Layer, name: str, stored: Any) -> None:
        scales = {
            m: torch.empty(stored.shapes[m][1], dtype=torch.float32, device="meta") for m in stored.calibrated
        }
        matrices = layer.quantized_matrices(scales)
        layer.set_codes(matrices)
        for matrix, quantized in matrices.items():
            self._awaited |= {key: tuple(t.shape) for key, t in quantized.entries(f"{name}.{matrix}").items()}
            for pattern, dtype in model._get_dtype_plan(layer.int8_original_dtype).items():
                if re.search(pattern.replace("*", ".*"), f"{name}.{matrix}"):  # T5 keeps some layers in fp32.
                    layer.int8_original_dtype = dtype

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        """A saved int8 model has its tensors under the model's own names."""
        return [] if self.pre_quantized else weight_conversions

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> torch.dtype | None:
        """The only hook that sees each stored tensor. transformers would leave garbage for a missing one."""
        key = converter.target_patterns[0]
        if self._awaited.get(key) == tuple(param.shape if isinstance(param, Tensor) else param.get_shape()):
            del self._awaited[key]
        return super().get_new_dtype(converter, param, dtype)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        if param_name not in self._float_weights:
            return False
        layer, name = self._float_weights[param_name]
        if is_dtensor(layer.read_weight(name)):
            raise ValueError(
                f"{param_name} is sharded, and an int8 inference layer cannot be: use device_map in place of "
                "distributed_config, or load the float model and call convert_to_int8."
            )
        return True

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self._float_weights)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if hook := vars(self).pop("_hook", None):
            hook.remove()
        if self._awaited and self._unmatched:
            raise ValueError(
                f"The files lack {format_names(self._awaited, 2)}, and hold int8 layers that the model does "
                f"not have, such as {format_names(self._unmatched, 2)}. {_RENAMED_HINT}"
            )
        if self._awaited:
            raise ValueError(
                f"The config says that the model is stored in int8, and the files lack "
                f"{format_names(self._awaited, 3)}, or hold them in another shape. Use the files and the "
                "config of one save. To quantize float weights, pass quantization_config=."
            )
        _settle_unloaded_layers(model, self._float_weights, self._training)
        self._float_weights, self._training = {}, []
        hooks = (vars(m).get("_hf_hook") for m in int8_layers(model).values() if m.is_inference)
        if any(hook and getattr(hook, "offload", False) and not hook.offload_buffers for hook in hooks):
            warn_caller(
                "device_map offloads int8 layers, but their codes are buffers, which stay on the device that "
                "runs them. To offload the codes, pass offload_buffers=True."
            )
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for layer in int8_layers(model).values():
            if layer.is_inference and dtype not in (None, model.config.dtype):
                layer.int8_original_dtype = dtype
        return convert_to_float(model)


def _names_in_model(stored: list[str], modules: Mapping[str, nn.Module], prefix: str) -> list[str]:
    """As in transformers, a model with a head and its body, which lies under `prefix`, share their files."""
    spellings = stored, [name.removeprefix(prefix) for name in stored], [prefix + name for name in stored]
    return max(spellings, key=lambda names: sum(name in modules for name in names))


def _weights_beside(
    unmatched: list[str], modules: Mapping[str, nn.Module], tied: Mapping[str, str]
) -> dict[str, tuple[int, ...]]:
    """The shapes of the float layers' weights in each module that lacks a saved layer.

    If the files lack one of these in turn, a layer has been renamed, and would get random weights. The root
    does not count, since there one head may be exchanged for another.
    """
    owners = set()
    for name in unmatched:
        while name not in modules:
            name = name.rpartition(".")[0]
        owners.add(name)
    return {
        key: tuple(weight.shape)
        for owner in sorted(owners - {""})
        for name, module in modules[owner].named_modules(prefix=owner)
        if kind_of(module) and not isinstance(module, Int8Layer)
        for key, weight in module.named_parameters(name, recurse=False)
        if key not in tied and key not in tied.values()
    }


def _coded_keys(model: nn.Module) -> set[str]:
    layers = (pair for pair in model.named_modules(remove_duplicate=False) if isinstance(pair[1], Int8Layer))
    return {
        f"{name}.{matrix}" for name, layer in layers if layer.is_inference for matrix in layer.matrix_names
    }


def _without_placeholders(model: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """While it loads, transformers takes each key of the state dict for a tensor that it must fill."""
    for key in _coded_keys(model):
        state.pop(prefix + key, None)


def _untie(model: Any) -> None:
    """An inference layer has no Parameter that transformers could tie to another."""
    for owner in model.modules():
        if ties := vars(owner).get("all_tied_weights_keys"):
            coded = _coded_keys(owner)
            owner.all_tied_weights_keys = {a: b for a, b in ties.items() if coded.isdisjoint((a, b))}


def _settle_unloaded_layers(model: Any, wanted: FloatWeights, training: list[Int8Layer]) -> None:
    """Quantize the layers whose weights are tied, and leave in float those that transformers initialized."""
    new = {layer: key.rpartition(".")[0] for key, (layer, _) in wanted.items() if not layer.is_inference}
    if wanted and len(new) == len({layer for layer, _ in wanted.values()}):
        raise ValueError(
            f"The files hold no float weight for any layer to quantize, such as {format_names(wanted, 2)}. "
            "If they hold an int8 model without its config, restore its config.json, or use load_int8."
        )
    if new:
        warn_caller(
            f"The files hold no weights for {format_names(new.values(), 3)}. These layers stay in float, so "
            "that they can be trained."
        )
    for layer in int8_layers(model).values():
        if layer in new:
            to_float(layer)
        elif layer not in training:
            layer.prepare_for_eval()
    adapt_parents(model, new)
    _untie(model)


def _return_free_memory() -> None:
    """glibc keeps the pages of freed tensors that lie between codes, up to half the float model."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


class _Quantize(ConversionOps):
    """Replaces a layer's float weights by their codes, as soon as all of them have been read."""

    def __init__(self, float_weights: FloatWeights) -> None:
        self.float_weights = float_weights

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        result = {}
        for key, value in input_dict.items():
            value = value[0] if isinstance(value, list) else value
            if key not in self.float_weights:
                result[key] = value
                continue
            layer, name = self.float_weights[key]
            if value.shape != (shape := layer.read_weight(name).shape):
                raise ValueError(
                    f"{key} has shape {tuple(value.shape)} in the files and {tuple(shape)} in the model. To "
                    "have it initialized anew, name its layer in Int8QuantizationConfig(exclude=...)."
                )
            kwargs["missing_keys"].discard(key)
            if layer.is_inference:  # A layer with several names.
                continue
            weight: Any = nn.Parameter(value)
            weight._is_hf_initialized = True
            setattr(layer, name, weight)
            if not any(layer.read_weight(other).is_meta for other in layer.matrix_names):
                layer.prepare_for_eval()
                _return_free_memory()
                for other, quantized in layer.quantized_matrices().items():
                    result |= quantized.entries(key.removesuffix(name) + other)
        return result
