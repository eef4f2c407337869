"""One layer in ComfyUI's int8 format: its marker and its tensors, to our codes and back."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from precision_kit import kernels
from precision_kit.int8.layers.codes import Quantized
from precision_kit.kernels.arithmetic import CONVROT_GROUPS, Rotation

FORMAT = "int8_tensorwise"  # The name also covers a scale for each row.
MARKER = "comfy_quant"
PARTS = ("weight", "weight_scale", "pre_quant_scale", "input_scale")  # No reader uses the last for int8.

# `orig_dtype` and `per_row` only describe what the tensors show.
_OPTIONS = ("format", "params", "convrot", "convrot_groupsize", "orig_dtype", "per_row")
_DAMAGED = "The file is damaged or inconsistent: use another copy."


def _rotation(name: str, marker: Any) -> Rotation:
    if not isinstance(marker, dict) or not isinstance(marker.get("params", {}), dict):
        raise ValueError(f"the marker of {name!r} is {marker!r:.80}, not an object of options. {_DAMAGED}")
    if marker.get("format") != FORMAT:
        raise ValueError(
            f"{name!r} has the format {marker.get('format')!r}, and precision_kit reads only {FORMAT!r}: "
            "use a file in which every quantized layer is int8."
        )
    options = marker.get("params", {}) | marker
    for option, value in options.items():
        if option not in _OPTIONS and (option != "full_precision_matrix_mult" or value):
            raise ValueError(
                f"{name!r} has the option {option}={value!r}, which precision_kit does not implement: "
                "use a file without it."
            )
    rotated, group = options.get("convrot", False), options.get("convrot_groupsize", 256)
    if not isinstance(rotated, bool):
        raise ValueError(f"{name!r} has convrot={rotated!r}, which is neither true nor false. {_DAMAGED}")
    if rotated and (type(group) is not int or group not in CONVROT_GROUPS):
        raise ValueError(
            f"{name!r} has convrot_groupsize={group!r}, and precision_kit implements {CONVROT_GROUPS}: "
            "use a file with one of these."
        )
    return rotated and group


def _describe(value: object) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else "missing"


def _are_valid(scales: Tensor) -> bool:
    return bool((scales.isfinite() & (scales > 0)).all())


def from_comfy(name: str, marker: Any, parts: Mapping[str, Any]) -> Quantized:
    """The layer's codes as they are, but for padding. Raises ValueError for all that we cannot run."""
    rotate = _rotation(name, marker)
    codes, scale, input_scale = (parts.get(part) for part in PARTS[:3])

    def misfit(part: str, wanted: str) -> ValueError:
        found = _describe(parts.get(part))
        return ValueError(f"{name}.{part} is {found}, and its marker calls for {wanted}. {_DAMAGED}")

    if not isinstance(codes, Tensor) or codes.dtype != torch.int8 or codes.dim() != 2:
        raise misfit("weight", "an int8 matrix")
    rows, length = codes.shape
    if rotate and length % rotate:
        raise misfit("weight", f"a width that its convrot_groupsize of {rotate} divides")
    shapes = [(rows,), (rows, 1), *([] if rotate else [(), (1,)])]
    if not isinstance(scale, Tensor) or scale.dtype != torch.float32 or scale.shape not in shapes:
        raise misfit("weight_scale", "a float32 scale for each row" + ("" if rotate else ", or one for all"))
    if not _are_valid(scale):
        raise misfit("weight_scale", "values that are finite and positive")
    if input_scale is not None:
        if not isinstance(input_scale, Tensor) or input_scale.shape not in [(length,), (1, length)]:
            raise misfit("pre_quant_scale", f"one value for each of {length} inputs")
        if not _are_valid(input_scale := input_scale.float().flatten()):
            raise misfit("pre_quant_scale", "values that are finite and positive")
    if length % kernels.BLOCK:
        codes = torch.nn.functional.pad(codes, (0, kernels.padded(length) - length))
    return Quantized(codes, scale.flatten().expand(rows), rotate, input_scale)


def why_not_writable(matrix: Quantized, length: int) -> str | None:
    """Why the format cannot hold a matrix with `length` inputs, and the way out, or None if it can."""
    again = "Start from the float weights, or call convert_to_float(model), and convert again"
    if matrix.rotate == 1:
        return f"it has no place for rotate=True. {again} with Int8Config(rotate='convrot')"
    if matrix.rotate and length % matrix.rotate:
        way = "with rotate='convrot'" if length % 16 == 0 else "with those layers excluded, or rotate=False"
        return f"it needs ConvRot's group of {matrix.rotate} to divide the {length} inputs. {again} {way}"
    if matrix.input_scale is not None:  # diffusers would apply a `pre_quant_scale`.
        return f"ComfyUI would ignore the input scales of a calibrated layer. {again} without calibrate"
    if not _are_valid(matrix.scale):
        return "the weight has an inf or a NaN. Go back to weights that are finite"
    return None


def to_comfy(matrix: Quantized, length: int) -> dict[str, Tensor]:
    """The tensors that stand under the layer's name."""
    options = {"convrot": True, "convrot_groupsize": matrix.rotate} if matrix.rotate else {}
    text = json.dumps({"format": FORMAT, **options}).encode()
    marker = torch.tensor(list(text), dtype=torch.uint8, device="cpu")
    return {"weight": matrix.codes[:, :length], "weight_scale": matrix.scale[:, None], MARKER: marker}
