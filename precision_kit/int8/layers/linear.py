"""The int8 form of `nn.Linear`."""

from typing import Any

import torch
from torch import Tensor, nn

from precision_kit import kernels
from precision_kit.int8.config import Int8Config, checked_config
from precision_kit.int8.fast_paths import disable_fused_path
from precision_kit.int8.layers.registry import register
from precision_kit.int8.layers.standard import StandardLayer
from precision_kit.int8.layers.weight_uses import Use


@register
class Int8Linear(StandardLayer, nn.Linear):
    """An `nn.Linear` whose matrix products run in int8.

    It trains ordinary float Parameters, under the usual state-dict keys, and follows autocast. After
    training, `prepare_for_eval()` drops the float weight and keeps it only as int8.

    Args:
        in_features: The size of the input's last dimension.
        out_features: The size of the output's last dimension.
        bias: Whether the layer adds a bias, which stays in float.
        device: The device of the parameters.
        dtype: The dtype of the parameters: float32, float16 or bfloat16.
        config: The layer's recipe, which is also its attribute `config`. By default it is `Int8Config()`.

    Example:
        >>> layer = pk.Int8Linear(64, 32)
        >>> layer(torch.randn(8, 64)).sum().backward()
        >>> layer.weight.grad.shape
        torch.Size([32, 64])
    """

    float_class = nn.Linear
    int8_uses = Use.LINEAR | Use.MATMUL

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        config: Int8Config | None = None,
    ) -> None:
        config = checked_config(config)
        if dtype is not None and dtype not in kernels.FLOAT_DTYPES:
            raise TypeError(f"dtype is {dtype}: an int8 layer's weights are float32, float16 or bfloat16.")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.config, self.lends_weights = config, type(self).lends_weights
        disable_fused_path(self)

    @staticmethod
    def _standard_classes() -> tuple[type, ...]:
        return (nn.Linear,)

    @classmethod
    def count_matrix_weights(cls, module: Any) -> int:
        return module.in_features * module.out_features  # Reading the weight could run a parametrization.

    def forward(self, input: Tensor) -> Tensor:
        if getattr(input, "is_nested", False) and input.layout == torch.strided:  # An encoder's.
            return torch.nested.as_nested_tensor([self.forward(tokens) for tokens in input.unbind()])
        own = self._parameters  # Asking for the attribute would cost two Python calls.
        return self.multiply(input, "weight", self.bias if "bias" not in own else own["bias"])  # noqa: SIM401
