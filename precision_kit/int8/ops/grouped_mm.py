"""`torch._grouped_mm` in int8, for models that multiply their stacked experts themselves."""

import itertools

import torch
from torch import Tensor

from precision_kit._tensors import is_dtensor
from precision_kit.int8.config import Int8Config, checked_config
from precision_kit.int8.ops.grouped import int8_grouped_linear
from precision_kit.int8.ops.modes import autocast_dtype
from precision_kit.kernels.arithmetic import FLOAT_DTYPES, MAX_INT32_TERMS


def int8_grouped_mm(
    x: Tensor, weight: Tensor, offs: Tensor | None = None, *, config: Int8Config | None = None
) -> Tensor:
    """Multiply each group of rows by its own expert's matrix in int8, in place of `torch._grouped_mm`.

    Gradients flow to `x` and `weight`. Both are quantized in each call, as in a layer that trains.

    Args:
        x: Floats of shape (rows, in), sorted by expert.
        weight: Floats of shape (experts, in, out), such as a stack's `transpose(-2, -1)`. Outside autocast,
            they must have the dtype of `x`.
        offs: The row at which each expert's group ends, as int32 on the device of `x`. A group may be empty.
            On a GPU the host never reads them, so their values are not checked.
        config: The recipe. No codes are stored, so "convrot" takes the default rotation.

    Returns:
        The (rows, out) products, in the dtype of `x`. Rows past the last offset, and their gradients, are 0.

    Raises:
        TypeError: If an argument is no plain tensor of such a dtype.
        ValueError: If the shapes or devices do not fit, as in `torch._grouped_mm`'s three other forms. On a
            CPU and outside `torch.compile`, also if the offsets fall or pass the last row.

    Example:
        >>> x, weight = torch.randn(10, 64), torch.randn(3, 64, 32)
        >>> pk.int8_grouped_mm(x, weight, torch.tensor([4, 4, 10], dtype=torch.int32)).shape
        torch.Size([10, 32])
    """
    config = checked_config(config)
    _check_operands(x, weight)
    ends = _checked_offsets(offs, x, weight)
    stack = weight.mT
    if not weight.is_contiguous():  # The kernels read a dense stack in place, in either layout.
        stack = stack.contiguous()
    return int8_grouped_linear(x, stack, None, None, ends, config, dtype=x.dtype)


def _check_plain(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}: int8_grouped_mm takes a tensor.")
    if is_dtensor(tensor):
        raise TypeError(f"{name} is a DTensor: pass this rank's part, which is {name}.to_local().")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} is a nested or sparse tensor: int8_grouped_mm takes a dense one.")


def _check_operands(x: Tensor, weight: Tensor) -> None:
    for name, tensor in ("x", x), ("weight", weight):
        _check_plain(name, tensor)
        if tensor.dtype not in FLOAT_DTYPES:
            raise TypeError(f"{name} is {tensor.dtype}: int8_grouped_mm takes float32, float16 or bfloat16.")
    if x.dim() != 2 or weight.dim() != 3:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}: int8_grouped_mm takes only "
            "(rows, in) times (experts, in, out). Use torch._grouped_mm for its other forms."
        )
    if x.shape[1] != weight.shape[1]:
        raise ValueError(
            f"x has {x.shape[1]} features, and weight has shape {tuple(weight.shape)}: it must be (experts, "
            f"{x.shape[1]}, out). Pass a stack of (experts, out, in) as weight.transpose(-2, -1)."
        )
    if weight.numel() == 0 or weight.shape[1] > MAX_INT32_TERMS or weight.shape[2] > MAX_INT32_TERMS:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}: int8_grouped_mm takes at least one expert, with 1 to "
            f"{MAX_INT32_TERMS} inputs and outputs. Use torch._grouped_mm for this one."
        )
    if x.dtype != weight.dtype and not autocast_dtype(x):
        raise TypeError(f"x is {x.dtype} and weight is {weight.dtype}: cast one of them, or use autocast.")


def _checked_offsets(offs: Tensor | None, x: Tensor, weight: Tensor) -> Tensor:
    way_out = "pass tokens_per_expert.cumsum(0, dtype=torch.int32)."
    if offs is None:
        raise TypeError(f"offs is missing: {way_out}")
    _check_plain("offs", offs)
    if offs.dtype != torch.int32:
        raise TypeError(f"offs is {offs.dtype}: {way_out}")
    if offs.shape != weight.shape[:1]:
        raise ValueError(
            f"offs has shape {tuple(offs.shape)}, and each of {weight.shape[0]} experts needs one end: "
            f"{way_out}"
        )
    if not x.device == weight.device == offs.device:
        raise ValueError(
            f"x, weight and offs are on {x.device}, {weight.device} and {offs.device}: use one device."
        )
    if not torch.compiler.is_compiling() and offs.is_cpu and type(offs) is Tensor:  # A fake has no values.
        for expert, (start, end) in enumerate(itertools.pairwise([0, *offs.tolist()])):
            if not start <= end <= x.shape[0]:
                raise ValueError(
                    f"offs[{expert}] is {end}, but its group starts at row {start} of {x.shape[0]}: {way_out}"
                )
    return offs.contiguous()
