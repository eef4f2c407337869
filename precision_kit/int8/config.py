"""The recipe of an int8 layer."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Int8Config:
    """The recipe of an int8 layer: which of its three matrix products run in int8, and how they round.

    A layer computes one product in the forward pass, which always runs in int8, and two in the backward
    pass. Each operand is rounded to 8-bit integers, with float *scales* that map those back to its values.

    Attributes:
        rotate: Rotate each block of 64 values before rounding it. That spreads a large value over its block,
            and lowers the error.
        grad_input: Compute the gradient of the input in int8.
        grad_weight: Compute the gradient of the weight in int8.
        weight_scale: "row" gives each row of the weight its own scale, and "tensor" gives one to all.
        save_int8_input: Keep the input for the backward pass as int8, in half the memory of fp16.

    Raises:
        ValueError: If `weight_scale` is neither "row" nor "tensor".

    Example:
        >>> pk.Int8Linear(64, 64, config=pk.Int8Config(grad_weight=True))
        Int8Linear(in_features=64, out_features=64, bias=True, grad_weight=True)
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
