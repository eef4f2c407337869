"""ComfyUI's int8 files, as state dicts of ours and back. docs/int8-format.md has the format."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from precision_kit._files import DamagedFileError
from precision_kit._messages import format_names
from precision_kit.int8.files.comfy_layer import MARKER, PARTS, from_comfy, to_comfy, why_not_writable
from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.layers.codes import SUFFIXES

_HEADER_KEY = "_quantization_metadata"
_CHECKPOINT_PREFIX = "model.diffusion_model."  # ComfyUI's own saves put it before every key.


def _key(layer: str, part: str) -> str:
    return f"{layer}.{part}" if layer else part


def pop_markers(state: dict[str, Any], metadata: Mapping[str, str]) -> dict[str, Any]:
    """Each layer's marker, from the header or from a tensor. Empty if the file is not ComfyUI's."""
    key = _HEADER_KEY
    try:
        markers = {**json.loads(metadata[key])["layers"]} if key in metadata else {}
        for key in [key for key in state if key.rpartition(".")[2] == MARKER]:
            if (text := state.pop(key)).dtype != torch.uint8 or text.dim() != 1:
                raise TypeError(f"it is {text.dtype} of shape {tuple(text.shape)}")
            markers[key.rpartition(".")[0]] = json.loads(text.numpy().tobytes())
    except (ValueError, RecursionError, AttributeError, KeyError, TypeError) as error:
        raise DamagedFileError(
            f"{key} is not the JSON of ComfyUI's markers ({error!r:.200}): use another copy."
        ) from error
    return markers


def as_our_state(
    state: Mapping[str, Any], markers: Mapping[str, Any], modules: Mapping[str, nn.Module]
) -> dict[str, Any]:
    """The file's tensors under the keys of our inference layers. Raises ValueError if they do not fit."""
    prefix = "" if _CHECKPOINT_PREFIX[:-1] in modules else _CHECKPOINT_PREFIX
    state, markers = ({k.removeprefix(prefix): v for k, v in table.items()} for table in (state, markers))
    matrices, shapes = {}, {}
    for name, marker in markers.items():
        parts = {part: state.pop(_key(name, part), None) for part in PARTS}
        matrices[name], shapes[name] = from_comfy(name, marker, parts), tuple(parts["weight"].shape)
    weights = (key for key, t in state.items() if key.endswith(".weight") and isinstance(t, Tensor))
    if unmarked := [key for key in weights if state[key].element_size() == 1]:
        raise ValueError(
            f"{format_names(unmarked, 3)} is {state[unmarked[0]].dtype}, and has no {MARKER} marker that "
            "says how to read it. The file is damaged or inconsistent: use another copy."
        )
    if unknown := [name for name in matrices if name not in modules]:
        raise ValueError(
            f"it holds the layers {format_names(unknown, 3)}, which the model lacks. If it has the names of "
            "the original model, load it with diffusers' from_single_file and a ComfyQuantizationConfig, "
            "which renames them, and call convert_to_int8."
        )
    for name, matrix in matrices.items():
        if _key(name, "base_layer") in modules:
            raise ValueError(f"the model has an adapter on {name!r}: load the file before you add adapters.")
        if not isinstance(layer := modules[name], nn.Linear):
            raise ValueError(
                f"it holds {name!r} as int8, which is a {type(layer).__name__}, and precision_kit reads only "
                "nn.Linear layers from ComfyUI's files: use a file that has it in float."
            )
        if shapes[name] != (wanted := (layer.out_features, layer.in_features)):
            raise ValueError(
                f"{name}.weight has shape {shapes[name]}, and the layer needs {wanted}: "
                "build the model with the sizes that it was saved with."
            )
        state |= matrix.entries(_key(name, "weight"))
    return state


def _why_not_served(module: nn.Module) -> str | None:
    """Why a reader's model would not have this module's keys."""
    if isinstance(module, Int8Layer) and not isinstance(module, nn.Linear):
        return "it holds only nn.Linear layers as int8. Call convert_to_float on the others, or exclude them"
    children = dict(module.named_children())
    if "base_layer" in children:
        return "it has no place for adapters. Merge them into float weights, unload them, and convert again"
    if getattr(module, "fused_projections", False) and "to_k" in children:
        return "it would hold the fused projections twice. Call unfuse_qkv_projections() first"
    return None


def as_comfy_state(state: Mapping[str, Tensor], modules: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    """A model's state dict in ComfyUI's form. Raises ValueError if that cannot hold the model."""
    state, refused = dict(state), dict[str, list[str]]()
    for name, module in modules.items():
        reason = _why_not_served(module)
        if not reason and isinstance(module, Int8Layer) and isinstance(module, nn.Linear):
            matrix = module.quantized_matrices()["weight"]
            reason = why_not_writable(matrix, module.in_features)
            for suffix in SUFFIXES:
                state.pop(_key(name, "weight" + suffix), None)
            state |= {_key(name, part): t for part, t in to_comfy(matrix, module.in_features).items()}
        if reason:
            refused.setdefault(reason, []).append(repr(name))
    if refused:
        reason, names = next(iter(refused.items()))
        raise ValueError(f"ComfyUI's format cannot hold {format_names(names, 3)}: {reason}.")
    return state
