"""The recipe of an int8 layer."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Int8Config:
    """Which of a layer's three matrix products run in int8, and how their operands are quantized.

    The forward product always does.

    Attributes:
        rotate: Rotate each block of 64 values before rounding, which spreads outliers and cuts the error.
        grad_input: Compute the input's gradient in int8.
        grad_weight: Compute the weight's gradient in int8.
        weight_scale: "row" for one scale per row of the weight, "tensor" for one in all.
        save_int8_input: Keep the input for the backward pass as int8, in half the memory of fp16.
    """

    rotate: bool = True
    grad_input: bool = True
    grad_weight: bool = False
    weight_scale: Literal["row", "tensor"] = "row"
    save_int8_input: bool = False

    def __post_init__(self) -> None:
        for name in ("rotate", "grad_input", "grad_weight", "save_int8_input"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} is {value!r}: pass True or False.")
        if self.weight_scale not in ("row", "tensor"):
            raise ValueError(f"weight_scale is {self.weight_scale!r}: use 'row' or 'tensor'.")
