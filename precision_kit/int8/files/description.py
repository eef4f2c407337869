"""How a file or a folder describes its int8 layers, and how a model takes such a description."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from precision_kit._files import DamagedFileError, FileError
from precision_kit.int8.config import Int8Config
from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.layers.raw_weights import Int8RawWeights
from precision_kit.int8.layers.registry import Kind, kind_of, why_not_convertible
from precision_kit.kernels import FLOAT_DTYPES

QUANT_METHOD = "precision_kit"
VERSION = 1

# transformers only warns of a `quant_method` that it does not know, and goes on with random weights. But it
# refuses this value of `transformers_weights`, and quotes it. Our quantizer takes it out of the config first.
READER_NOTE = "this model is stored in int8, so run `import precision_kit.integrations.transformers` first"

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}


class StoredLayer(NamedTuple):
    config: Int8Config
    dtype: torch.dtype  # Of its float weights.
    shapes: dict[str, tuple[int, int]]  # The (rows, in) of each matrix.
    calibrated: Sequence[str] = ()  # The matrices that have an input scale. Only a folder says so.
    inference: bool = True  # Otherwise it is a training layer, which a folder stores in float.

    @classmethod
    def of(cls, layer: Int8Layer) -> "StoredLayer":
        matrices = layer.quantized_matrices() if layer.is_inference else {}
        calibrated = [name for name, matrix in matrices.items() if matrix.input_scale is not None]
        dtype = layer.read_weight(layer.matrix_names[0]).dtype
        return cls(layer.int8_config, dtype, layer.matrix_shapes(layer), calibrated, layer.is_inference)

    def to_json(self) -> dict[str, Any]:
        """The fields that a file and a folder have in common."""
        dtype = str(self.dtype).removeprefix("torch.")
        return {"config": dataclasses.asdict(self.config), "dtype": dtype, "shapes": self.shapes}

    @classmethod
    def from_json(cls, entry: Any, *others: Any) -> "StoredLayer":
        shapes = {matrix: tuple(shape) for matrix, shape in entry["shapes"].items()}
        return cls(Int8Config(**entry["config"]), _DTYPES[entry["dtype"]], shapes, *others)


def stored_kind(module: nn.Module, name: str, matrices: tuple[str, ...], shapes: object = None) -> Kind:
    """The kind that `module` takes when these weights of it were saved in int8, whatever its source says.

    Raises:
        ValueError: If it cannot convert, or its matrices do not have the `shapes` that were saved.
    """
    kind, layer = kind_of(module) or Int8RawWeights, module if isinstance(module, Int8Layer) else None
    if kind is Int8RawWeights:
        fits = bool(matrices) and all(getattr(getattr(module, m, None), "ndim", 0) == 2 for m in matrices)
    else:
        fits = set(kind.find_matrices(module)) == set(matrices)
    reason = None if fits else f"a {type(module).__name__} does not multiply by {', '.join(matrices)} in int8"
    if reason := reason or (None if layer is not None else why_not_convertible(module, kind, matrices)):
        raise ValueError(f"{name!r} was saved as an int8 layer, and cannot convert here: {reason}.")
    if shapes not in (None, found := kind.matrix_shapes(module, matrices)):
        raise ValueError(
            f"the matrices of {name!r} have the shapes {shapes} in the file and {found} in the model. "
            "Build the model with the sizes that it was saved with."
        )
    return kind


class Description(NamedTuple):
    """The `quantization_config` of a saved model."""

    layers: dict[str, StoredLayer]
    buffers: list[str]  # Those that a state dict leaves out, which a model built on meta lacks.

    def to_json(self) -> dict[str, Any]:
        """Layers that are alike share an entry, which keeps a large model's config.json short."""
        groups: dict[str, list[str]] = {}
        for name, layer in self.layers.items():
            entry = layer.to_json() | {"calibrated": layer.calibrated, "inference": layer.inference}
            groups.setdefault(json.dumps(entry), []).append(name)
        layers = [json.loads(entry) | {"names": names} for entry, names in groups.items()]
        return {"quant_method": QUANT_METHOD, "version": VERSION, "layers": layers, "buffers": self.buffers}

    @classmethod
    def from_json(cls, value: Any) -> "Description":
        """The inverse of `to_json`. Raises FileError if `value` is damaged or too new."""
        try:
            if value["version"] not in range(1, VERSION + 1):
                raise FileError(
                    f"its quantization_config has format version {value['version']!r}, and this release "
                    f"reads up to {VERSION}: upgrade precision_kit."
                )
            layers = {
                name: StoredLayer.from_json(entry, list(entry["calibrated"]), bool(entry["inference"]))
                for entry in value["layers"]
                for name in entry["names"]
            }
            return cls(layers, list(value["buffers"]))
        except (AttributeError, KeyError, TypeError) as error:
            raise DamagedFileError(
                f"the quantization_config in its config.json is damaged ({error!r}): restore the "
                "config.json that save_pretrained wrote."
            ) from error


def is_ours(quantization_config: Any) -> bool:
    """Whether the `quantization_config` of a transformers config, a dict or an object, names this library."""
    fields = getattr(quantization_config, "__dict__", quantization_config)
    return isinstance(fields, Mapping) and fields.get("quant_method") == QUANT_METHOD
