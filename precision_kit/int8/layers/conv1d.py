"""The int8 form of transformers' `Conv1D`, GPT-2's linear layer, which stores its weight as (in, out)."""

from typing import Any

from torch import Tensor, nn

from precision_kit._modules import imported_class
from precision_kit.int8.layers.registry import register
from precision_kit.int8.layers.standard import StandardLayer
from precision_kit.int8.layers.weight_uses import Use


@register
class Int8Conv1D(StandardLayer):
    """Mixed into `Conv1D` by `convert_to_int8`."""

    stores_transposed = True
    int8_uses = Use.TRANSPOSED_MATMUL

    @staticmethod
    def _standard_classes() -> tuple[type, ...]:
        return imported_class("transformers.pytorch_utils", "Conv1D")

    @staticmethod
    def to_matrix(module: Any, weight: Tensor) -> Tensor:
        return weight.t()

    def from_matrix(self, matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
        return matrix.t().contiguous()

    def forward(self, x: Tensor) -> Tensor:
        own = self._parameters  # Asking for the attribute would cost two Python calls.
        return self.multiply(x, "weight", self.bias if "bias" not in own else own["bias"])  # noqa: SIM401

    def extra_repr(self) -> str:
        out_features, in_features = self.matrix_shapes(self)["weight"]
        return ", ".join(filter(None, [f"nf={out_features}, nx={in_features}", super().extra_repr()]))

    __repr__ = nn.Module.__repr__
