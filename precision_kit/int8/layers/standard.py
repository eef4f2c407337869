"""The base of the kinds that stand in for a well-known float class, such as `nn.Linear`."""

from typing import Any

from torch import nn

from precision_kit.int8.config import Int8Config
from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.weight_uses import uses_of


class StandardLayer(Int8Layer):
    """A kind that is recognised by a well-known float class, whose forward pass it replaces.

    A subclass keeps a `forward` of its own, and converts only if that multiplies by the weight as it is.
    """

    @staticmethod
    def _standard_classes() -> tuple[type, ...]:
        raise NotImplementedError

    @classmethod
    def _recognises(cls, module: nn.Module) -> bool:
        return isinstance(module, cls._standard_classes())

    @classmethod
    def _has_own_forward(cls, module_class: type) -> bool:
        owner = next(base for base in module_class.__mro__ if "forward" in vars(base))
        return owner not in (cls, *cls._standard_classes())

    @classmethod
    def _why_unsupported(cls, module: Any) -> str | None:
        if cls._has_own_forward(type(module)) and not cls._int8_uses & uses_of(module, "weight"):
            return f"{type(module).__name__} has its own forward"
        return None

    @classmethod
    def _keeps_forward(cls, float_class: type) -> bool:
        return cls._has_own_forward(float_class)

    @property
    def config(self) -> Int8Config:
        """The layer's recipe. It can be set, except that an inference layer's `rotate` cannot change."""
        return self.int8_config

    @config.setter
    def config(self, value: Int8Config) -> None:
        self.int8_config = value
