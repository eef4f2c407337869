"""How a quantized matrix appears in a state dict: under our keys, or under those of bitsandbytes."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_kit import kernels
from precision_kit.int8.config import ROTATIONS, Int8Config
from precision_kit.kernels.arithmetic import CONVROT_GROUPS, Rotation

INPUT_SCALE = "_input_scale"
SUFFIXES = ("_int8", "_scale", "_rotation", INPUT_SCALE)

# What stands under `NAME_rotation` for each rotation. An input scale adds 1.
_MARKERS = {0: 0, 1: kernels.BLOCK} | {group: 1000 + group for group in CONVROT_GROUPS}


class Quantized(NamedTuple):
    codes: Tensor  # int8, (out, in), with each row padded to a multiple of 64.
    scale: Tensor  # fp32, (out,).
    rotate: Rotation
    # fp32, (in,), from calibration. Inputs are multiplied by it, and the weight's columns were divided by it.
    input_scale: Tensor | None = None

    def marker(self) -> Tensor:
        """Says how to read the codes. A release refuses each value that it does not know."""
        value = _MARKERS[self.rotate] + (self.input_scale is not None)
        with torch.inference_mode(False):  # A later load writes to it.
            return torch.full((), value, dtype=torch.int32, device=self.codes.device)

    def entries(self, key: str) -> dict[str, Tensor]:
        """The state-dict entries that stand in for the float matrix `key`."""
        tensors = self.codes, self.scale, self.marker(), self.input_scale
        return {key + suffix: t for suffix, t in zip(SUFFIXES, tensors, strict=True) if t is not None}

    @torch.inference_mode(False)
    def copy_to(self, device: torch.device) -> "Quantized":
        codes, scale = (t.to(device, copy=True, memory_format=torch.contiguous_format) for t in self[:2])
        input_scale = None if self.input_scale is None else self.input_scale.to(device, copy=True)
        return Quantized(codes, scale, self.rotate, input_scale)


def placeholder(dtype: torch.dtype, device: torch.device) -> Tensor:
    """What stands under a float weight's key. Readers refuse its shape, and would only warn of a missing key.

    It is not finite, in case one broadcasts it, and no NaN, so that equal state dicts compare equal.
    """
    return torch.full((1,), torch.inf, dtype=dtype, device="cpu" if device.type == "meta" else device)


def is_placeholder(value: object) -> bool:
    return isinstance(value, Tensor) and value.shape == (1,)


def coded_matrices(state: Mapping[str, Any]) -> dict[str, list[str]]:
    """By module, the weights that `state` seems to hold as int8."""
    found: dict[str, list[str]] = {}
    for key, value in state.items():
        if getattr(value, "dtype", None) == torch.int8:
            module, _, name = key.rpartition(".")
            if name in ("weight", "W_int8") or name.endswith("_int8"):
                found.setdefault(module, []).append(
                    "weight" if name == "W_int8" else name.removesuffix("_int8")
                )
    return found


def pop_quantized(state: dict[str, Any], prefix: str, name: str, shape: tuple[int, int]) -> Quantized | None:
    """Take the matrix `name` out of `state` if it is stored as int8. Raises ValueError if it does not fit."""
    key, (rows, length) = prefix + name, shape
    if any(key + suffix in state for suffix in ("_int8", "_rotation")):
        codes = _pop(state, key + "_int8", "codes", [(rows, kernels.padded(length))], torch.int8)
        scale = _pop(state, key + "_scale", "scales", [(rows,)], torch.float32)
        if is_placeholder(state.get(key)):
            del state[key]
        marker = int(_pop(state, key + "_rotation", "rotation", [()], torch.int32))
        rotate = {value: rotate for rotate, value in _MARKERS.items()}.get(marker - marker % 2)
        if rotate is None:
            raise ValueError(
                f"{key}_rotation is {marker}, which this release does not know: upgrade precision_kit."
            )
        rotate = rotate if rotate > 1 else bool(rotate)
        if marker % 2 == 0:
            return Quantized(codes, scale, rotate)
        input_scale = _pop(state, key + INPUT_SCALE, "input scales", [(length,)], torch.float32)
        return Quantized(codes, scale, rotate, input_scale)
    if prefix + "comfy_quant" in state:
        raise ValueError(f"{key} is in ComfyUI's format: read its file with load_int8(model, path).")
    if name == "weight" and prefix + "W_int8" in state:  # SwitchBack.
        return _pop_absmax(state, prefix + "W_int8", prefix + "state_W", shape)
    if getattr(state.get(key), "dtype", None) == torch.int8:  # Linear8bitLt.
        layout = state.pop(prefix + "weight_format", 0)
        if layout not in (0, "row"):
            raise ValueError(
                f"{prefix}weight_format is {layout}, a tiled layout of old bitsandbytes releases: "
                "save the layer again in the row layout, 0."
            )
        return _pop_absmax(state, key, prefix + "SCB", shape)
    return None


def _pop_absmax(state: dict[str, Any], codes_key: str, absmax_key: str, shape: tuple[int, int]) -> Quantized:
    rows, length = shape
    codes = _pop(state, codes_key, "codes", [shape], torch.int8)
    absmax = _pop(state, absmax_key, "scales", [(rows,), (1,), ()], None)
    if length % kernels.BLOCK:
        codes = torch.nn.functional.pad(codes, (0, kernels.padded(length) - length))
    return Quantized(codes, absmax.float().expand(rows) / 127, False)


def _pop(
    state: dict[str, Any], key: str, what: str, shapes: list[tuple[int, ...]], dtype: torch.dtype | None
) -> Tensor:
    if key not in state:
        raise ValueError(f"{key} is missing: an int8 weight cannot be used without its {what}.")
    tensor = state.pop(key)
    if not isinstance(tensor, Tensor) or tensor.dtype != (dtype or tensor.dtype):
        raise ValueError(
            f"{key} is {getattr(tensor, 'dtype', type(tensor).__name__)}, not {dtype or 'a tensor'}: "
            "do not cast the state of an int8 layer."
        )
    if tensor.shape not in shapes:
        raise ValueError(
            f"{key} has shape {tuple(tensor.shape)}, and the layer needs {shapes[0]}: "
            "build the model with the sizes that it was saved with."
        )
    return tensor.detach()


def pop_layer(
    state: dict[str, Any], prefix: str, shapes: Mapping[str, tuple[int, int]], takes_convrot: bool
) -> dict[str, Quantized]:
    """`pop_quantized` for every matrix of a layer. Empty if the layer is not stored as int8."""
    found = {name: pop_quantized(state, prefix, name, shape) for name, shape in shapes.items()}
    matrices = {name: matrix for name, matrix in found.items() if matrix is not None}
    if matrices and len(matrices) != len(shapes):
        missing = ", ".join(f"{prefix}{name}_int8" for name in shapes if name not in matrices)
        raise ValueError(f"{missing} is missing: all the matrices of an int8 layer are stored as int8.")
    if not takes_convrot and any(matrix.rotate > 1 for matrix in matrices.values()):
        raise ValueError(f"The matrices under {prefix!r} are rotated by ConvRot, which experts cannot use.")
    config_of_codes(Int8Config(), matrices, shapes, prefix)
    return matrices


def config_of_codes(
    config: Int8Config, matrices: Mapping[str, Quantized], shapes: Mapping[str, Any], prefix: str = ""
) -> Int8Config:
    """`config`, with a `rotate` under which matrices of these shapes are rotated as the codes were."""
    for rotate in (config.rotate, *ROTATIONS):
        found = dataclasses.replace(config, rotate=rotate)
        with contextlib.suppress(ValueError):  # Its groups do not fit.
            if all(found.rotation(shapes[name][1]) == matrix.rotate for name, matrix in matrices.items()):
                return found
    raise ValueError(
        f"The matrices under {prefix!r} have different rotations, or one that does not fit their width."
    )
