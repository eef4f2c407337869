"""The recipe of an int8 layer."""

import dataclasses
from typing import Literal

from precision_kit.kernels.arithmetic import CONVROT_GROUPS, Rotation, padded

_GROUPS = {f"convrot{group}": group for group in CONVROT_GROUPS}
ROTATIONS: tuple[bool | str, ...] = (False, True, "convrot", *_GROUPS)  # The values of `rotate`.


@dataclasses.dataclass(frozen=True)
class Int8Config:
    """The recipe of an int8 layer: which of its three matrix products run in int8, and how they round.

    A layer computes one product in the forward pass, which always runs in int8, and two in the backward
    pass. Each operand is rounded to 8-bit integers, with float *scales* that map those back to its values.

    Attributes:
        rotate: Rotate each block of 64 values before rounding it. That spreads a large value over its block,
            and lowers the error. "convrot" takes ComfyUI's rotation for the forward product, in the largest
            groups that divide a layer's inputs. "convrot16", "convrot64" and "convrot256" fix their size.
            Rows are padded to a multiple of 64, so groups of 16 and 64 fit every layer.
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

    rotate: bool | str = True
    grad_input: bool = True
    grad_weight: bool = False
    weight_scale: Literal["row", "tensor"] = "row"
    save_int8_input: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.rotate, bool) and self.rotate not in ROTATIONS[2:]:
            raise TypeError(f"rotate is {self.rotate!r}: pass True or False, or 'convrot'.")
        for name in ("grad_input", "grad_weight", "save_int8_input"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} is {value!r}: pass True or False.")
        if self.weight_scale not in ("row", "tensor"):
            raise ValueError(f"weight_scale is {self.weight_scale!r}: use 'row' or 'tensor'.")

    def rotation(self, in_features: int) -> Rotation:
        """Say how the forward product of a layer rotates its rows.

        Args:
            in_features: The layer's number of inputs.

        Returns:
            `rotate` if that is a bool, and otherwise the size of ConvRot's groups.

        Raises:
            ValueError: If a fixed group does not divide the padded rows.
        """
        if isinstance(self.rotate, bool):
            return self.rotate
        if self.rotate == "convrot":  # Where none divides the inputs, the last group takes in the padding.
            return max([group for group in CONVROT_GROUPS if in_features % group == 0] or [64])
        if padded(in_features) % _GROUPS[self.rotate]:
            raise ValueError(
                f"rotate is {self.rotate!r}, whose groups do not divide a layer's {in_features} inputs: "
                "pass 'convrot', with which each layer takes the largest that do."
            )
        return _GROUPS[self.rotate]


def checked_config(config: object) -> Int8Config:
    if config is not None and not isinstance(config, Int8Config):  # torch 2.9 cannot compile a union here.
        raise TypeError(f"config is {config!r}: pass an Int8Config, or None for the default.")
    return config or Int8Config()
