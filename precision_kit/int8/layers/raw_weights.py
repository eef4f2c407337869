"""The int8 form of a module that passes its own Parameters to `F.linear`, as open_clip's attention does."""

from typing import Any

from torch import nn

from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.layers.registry import register
from precision_kit.int8.layers.weight_uses import Use, uses_of


@register
class Int8RawWeights(Int8Layer):
    """Mixed into the module by `convert_to_int8`. Its own forward pass runs, and reads operands."""

    int8_uses = Use.LINEAR | Use.MATMUL

    @classmethod
    def recognises(cls, module: nn.Module) -> bool:
        return bool(cls.find_matrices(module))

    @classmethod
    def keeps_forward(cls, float_class: type) -> bool:
        return True

    @staticmethod
    def find_matrices(module: Any) -> tuple[str, ...]:
        if isinstance(module, Int8Layer):
            return module._weight_names
        return tuple(
            name
            for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
            if not nn.parameter.is_lazy(weight) and weight.dim() == 2 and uses_of(module, name) == Use.LINEAR
        )
