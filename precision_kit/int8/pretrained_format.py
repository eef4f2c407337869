"""What an int8 model adds to a Hugging Face folder. docs/int8-format.md defines it."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from precision_kit._files import DamagedFileError, FileError
from precision_kit.int8.config import Int8Config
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
    calibrated: list[str]  # The matrices that have an input scale.
    inference: bool  # Otherwise it is a training layer, and is stored in float.


class Description(NamedTuple):
    """The `quantization_config` of a saved model."""

    layers: dict[str, StoredLayer]
    buffers: list[str]  # Those that a state dict leaves out, which a model built on meta lacks.

    def to_json(self) -> dict[str, Any]:
        """Layers that are alike share an entry, which keeps a large model's config.json short."""
        groups: dict[str, list[str]] = {}
        for name, layer in self.layers.items():
            plain = {"config": dataclasses.asdict(layer.config), "dtype": str(layer.dtype).split(".")[1]}
            groups.setdefault(json.dumps(layer._asdict() | plain), []).append(name)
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
                name: StoredLayer(
                    Int8Config(**entry["config"]),
                    _DTYPES[entry["dtype"]],
                    {matrix: tuple(shape) for matrix, shape in entry["shapes"].items()},
                    list(entry["calibrated"]),
                    bool(entry["inference"]),
                )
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
