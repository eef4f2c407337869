"""The base of the kinds that stand in for a well-known float class, such as `nn.Linear`."""

from typing import Any

from torch import nn

from precision_kit.int8.config import Int8Config
from precision_kit.int8.layers.base import Int8Layer


class StandardLayer(Int8Layer):
    """A kind that is recognised by a well-known float class, whose forward pass it replaces.

    Where the kind has `int8_uses`, a subclass keeps a `forward` of its own.
    """

    @staticmethod
    def _standard_classes() -> tuple[type, ...]:
        raise NotImplementedError

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        return isinstance(module, cls._standard_classes())

    @classmethod
    def keeps_forward(cls, float_class: type) -> bool:
        owner = next(base for base in float_class.__mro__ if "forward" in vars(base))
        return owner not in (cls, *cls._standard_classes())

    @classmethod
    def why_unsupported(cls, module: Any) -> str | None:
        unusable = cls.keeps_forward(type(module)) and not cls.int8_uses
        return f"{type(module).__name__} has its own forward" if unusable else None

    @property
    def config(self) -> Int8Config:
        """The layer's recipe. It can be set, except that an inference layer's `rotate` cannot change."""
        return self.int8_config

    @config.setter
    def config(self, value: Int8Config) -> None:
        self.int8_config = value
