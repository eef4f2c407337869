"""The int8 forms of `nn.Linear` and of transformers' `Conv1D`."""

from typing import Any

import torch
from torch import Tensor, nn

from precision_kit import kernels
from precision_kit.int8.config import Int8Config
from precision_kit.int8.fast_paths import insist_on_calls
from precision_kit.int8.layer import Int8Layer, checked_config


class Int8Linear(Int8Layer, nn.Linear):
    """An `nn.Linear` whose matrix products run in int8.

    It trains ordinary float Parameters, under the usual state-dict keys, and follows autocast.
    `prepare_for_eval()` then replaces the weight by its int8 codes.
    """

    _float_class = nn.Linear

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
        self.config = config
        insist_on_calls(self)

    def forward(self, input: Tensor) -> Tensor:
        return self._linear(input, "weight", self.bias)


class Int8Conv1D(Int8Layer):
    """Mixed into GPT-2's `Conv1D`, a linear layer that stores its weight as (in, out)."""

    _transposed = True

    def forward(self, x: Tensor) -> Tensor:
        return self._linear(x, "weight", self.bias)

    def extra_repr(self) -> str:
        out_features, in_features = self._shapes(self)["weight"]
        return ", ".join(filter(None, [f"nf={out_features}, nx={in_features}", super().extra_repr()]))

    __repr__ = nn.Module.__repr__
