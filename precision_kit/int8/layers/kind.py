"""What a kind of int8 layer says about the float modules that it stands in for."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from precision_kit.int8.config import Int8Config
from precision_kit.int8.layers.weight_uses import Use


class LayerKind(nn.Module):
    """The part of `Int8Layer` that a new kind overrides: `recognises`, and whatever else does not fit.

    These methods are asked of float modules too, which is why they take the module as an argument. Each
    weight is quantized as one (rows, in) matrix. A stack of shape (experts, out, in) has experts * out rows.
    """

    float_class: type[nn.Module]
    convert_option: str | None = None  # The keyword of `convert_to_int8` that switches this kind on and off.
    stores_transposed = False  # Whether 2-D weights are stored as (in, out).
    takes_convrot = True  # Otherwise our own rotation stands in for it.
    int8_uses = Use.NONE  # The products with a weight that run in int8 when other code computes them.

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        """Whether a float module is of this kind."""
        raise NotImplementedError

    @classmethod
    def why_unsupported(cls, module: Any) -> str | None:
        """Why a float module of this kind must stay in float, apart from the reasons that all kinds share."""
        return None

    @classmethod
    def keeps_forward(cls, float_class: type) -> bool:
        """Whether the float class's `forward` runs, and multiplies by the weights itself."""
        return False

    @staticmethod
    def find_matrices(module: Any) -> tuple[str, ...]:
        """The attributes that hold the weights."""
        return ("weight",)

    @staticmethod
    def to_matrix(module: Any, weight: Tensor) -> Tensor:
        """A float weight as (rows, in)."""
        return weight

    def from_matrix(self, matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The inverse of `to_matrix`: a contiguous weight of `shape`."""
        return matrix.reshape(shape)

    @classmethod
    def count_matrix_weights(cls, module: Any) -> int:
        """How many values the weights have, also in a module that cannot convert."""
        weights = (getattr(module, name, None) for name in cls.find_matrices(module))
        return sum(w.numel() for w in weights if isinstance(w, Tensor) and not nn.parameter.is_lazy(w))

    @classmethod
    def matrix_shapes(cls, module: nn.Module, names: Iterable[str] = ()) -> dict[str, Any]:
        """The (rows, in) of each weight's matrix."""
        return {
            name: tuple(cls.to_matrix(module, torch.empty(getattr(module, name).shape, device="meta")).shape)
            for name in names or cls.find_matrices(module)
        }

    @classmethod
    def fitted_config(cls, module: nn.Module, config: Int8Config, names: Iterable[str] = ()) -> Int8Config:
        """The config that `module` takes when it is given this one. Raises ValueError if it cannot."""
        if not cls.takes_convrot:
            return dataclasses.replace(config, rotate=bool(config.rotate))
        for _, length in cls.matrix_shapes(module, names).values() if isinstance(config.rotate, str) else ():
            config.rotation(length)
        return config

    def takes_input_scale(self, name: str) -> bool:
        """Whether calibration gives the weight `name` an input scale."""
        return True
