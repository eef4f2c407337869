"""The SwitchBack layers of bitsandbytes, as `Int8Linear` with SwitchBack's recipe."""

import functools
from typing import Any

import torch
from torch import nn

from precision_kit.int8 import Int8Config, Int8Linear


class SwitchBackLinear(Int8Linear):
    """int8 for the output and the input's gradient, and float for the weight's, without a rotation.

    Args:
        vector_wise_quantization: One scale for each row of the weight, and not one in all.
        mem_efficient: Keep the input for the backward pass as int8.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        vector_wise_quantization: bool = False,
        mem_efficient: bool = False,
    ) -> None:
        config = Int8Config(
            rotate=False,
            weight_scale="row" if vector_wise_quantization else "tensor",
            save_int8_input=bool(mem_efficient),
        )
        super().__init__(in_features, out_features, bias, device, dtype, config=config)

    @property
    def vector_wise_quantization(self) -> bool:
        return self.config.weight_scale == "row"


SwitchBackLinearGlobal = functools.partial(SwitchBackLinear, vector_wise_quantization=False)
SwitchBackLinearGlobalMemEfficient = functools.partial(SwitchBackLinearGlobal, mem_efficient=True)
SwitchBackLinearVectorwise = functools.partial(SwitchBackLinear, vector_wise_quantization=True)

StandardLinear = nn.Linear  # The float baseline.


class SwitchBackLinearBnb(Int8Linear):
    """int8 for the output alone. `memory_efficient_backward` and `index` are ignored."""

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        has_fp16_weights: bool = True,
        memory_efficient_backward: bool = False,
        threshold: float = 0.0,
        index: object = None,
        device: Any = None,
    ) -> None:
        if threshold != 0:
            raise ValueError(
                f"precision_kit does not provide threshold={threshold!r}: leave it at 0, or use "
                "precision_kit.Int8Linear, whose rotation deals with outliers."
            )
        if not has_fp16_weights:
            raise ValueError(
                "precision_kit does not provide has_fp16_weights=False: load the weights, and then call "
                "prepare_for_eval() to keep only their int8 codes."
            )
        config = Int8Config(rotate=False, grad_input=False)
        super().__init__(input_features, output_features, bias, device, config=config)
