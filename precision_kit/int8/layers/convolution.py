"""The int8 form of convolutions that are one matrix product: 1x1 convolutions and patch embeddings."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from precision_kit._torch_private import has_own_convolution
from precision_kit.int8.layers.registry import register
from precision_kit.int8.layers.standard import StandardLayer

_PLAIN = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
CONVOLUTIONS = (*_PLAIN, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

_PATCH = 16  # A window with this many values to a channel, and no more channels than that, is a patch.


@register
class Int8Convolution(StandardLayer):
    """Mixed into a convolution whose windows do not overlap. Each window of the input is one token."""

    convert_option = "convolutions"

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    in_channels: int

    @staticmethod
    def _standard_classes() -> tuple[type, ...]:
        return CONVOLUTIONS

    @classmethod
    def why_unsupported(cls, module: Any) -> str | None:
        if module.transposed:
            return "transposed convolution"
        if module.groups != 1:
            return "grouped convolution"
        windows = list(zip(module.kernel_size, module.stride, module.dilation, strict=True))
        if any(size > stride for size, stride, _ in windows):
            return "convolution whose windows overlap"
        if any(size > 1 and dilation > 1 for size, _, dilation in windows):
            return "dilated convolution"
        if (
            module.padding != "valid" and module.padding != "same" and any(module.padding)
        ):  # "same" is 1x1 here.
            return "padded convolution"
        if has_own_convolution(module, _PLAIN):
            return f"{type(module).__name__} has its own forward"
        return super().why_unsupported(module)

    @staticmethod
    def to_matrix(module: Any, weight: Tensor) -> Tensor:
        return weight.flatten(1)

    def multiply(
        self, x: Tensor, name: str, bias: Tensor | None, rows: Any = None, values: Tensor | None = None
    ) -> Tensor:
        """Multiply a patch's mean colour apart from the rest of it.

        That colour is most of a patch's size, and would set its rounding steps. The filters answer mostly to
        the small remainder, which those steps would drown.
        """
        channels, window = self.in_channels, math.prod(self.kernel_size)
        if window < max(_PATCH, channels) or not x.is_floating_point():
            return super().multiply(x, name, bias, rows, values)
        patches = x.unflatten(-1, (channels, window))
        means = patches.mean(-1, keepdim=True)
        out = super().multiply((patches - means).flatten(-2), name, bias, rows, values)
        colours = torch.eye(channels, dtype=x.dtype, device=x.device)[:, :, None].expand(-1, -1, window)
        return out + means.squeeze(-1).to(out.dtype) @ super().multiply(
            colours.flatten(1), name, None, rows, values
        )

    def forward(self, input: Tensor) -> Tensor:
        dims = len(self.kernel_size)
        self._check_input(input, dims)
        x = input if input.dim() == dims + 2 else input[None]
        windows = x
        for dim, (size, stride) in enumerate(zip(self.kernel_size, self.stride, strict=True), 2):
            # Slices, because the backward pass of `unfold` is slow.
            count = (x.shape[dim] - size) // stride + 1
            before = (slice(None),) * (2 * dim - 2)
            if size == 1:
                windows = windows[(*before, slice(None, None, stride), None)]
            elif size == stride:
                windows = windows[(*before, slice(count * size))].unflatten(len(before), (count, size))
            else:
                windows = windows.unfold(len(before), size, stride).movedim(-1, len(before) + 1)
        # From (batch, channels, count, size, count, size, ...) to (batch, *counts, channels * sizes).
        tokens = windows.permute(0, *range(2, 2 * dims + 2, 2), *range(1, 2 * dims + 2, 2)).flatten(dims + 1)
        out = self.multiply(tokens, "weight", self.bias).movedim(-1, 1)
        channels_last = dims > 1 and x.stride(1) == 1 and not x.is_contiguous()
        out = out if channels_last else out.contiguous(memory_format=torch.contiguous_format)
        return out if x is input else out[0]

    def _check_input(self, x: Tensor, dims: int) -> None:
        if (
            x.dim() not in (dims + 1, dims + 2)
            or x.shape[-dims - 1] != self.in_channels
            or any(length < size for length, size in zip(x.shape[-dims:], self.kernel_size, strict=True))
        ):
            raise ValueError(
                f"The input has shape {tuple(x.shape)}: this convolution takes an optional batch size, "
                f"{self.in_channels} channels, and then sizes of at least {self.kernel_size}."
            )
