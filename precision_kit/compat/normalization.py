"""apex's `FusedLayerNorm` and `SyncBatchNorm`, on torch's."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from precision_kit._modules import check_module, names_by_module, replace_modules
from precision_kit._torch_private import is_batch_norm


class FusedLayerNorm(nn.LayerNorm):
    """`nn.LayerNorm`. `memory_efficient` chose what apex saved for the backward pass, and is ignored."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
        self.memory_efficient = memory_efficient


class SyncBatchNorm(nn.SyncBatchNorm):
    """`nn.SyncBatchNorm`, which needs GPUs to train on several ranks.

    Args:
        channel_last: The channels are the input's last dimension, whatever its memory format.
        fuse_relu: Apply a ReLU to the result, after adding `forward`'s residual `z`.
    """

    channel_last = fuse_relu = False

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: "dist.ProcessGroup | None" = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, process_group)
        self.channel_last, self.fuse_relu = channel_last, fuse_relu

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        if self.channel_last:
            output = super().forward(input.movedim(-1, 1)).movedim(1, -1)
        else:
            output = super().forward(input)
        if z is not None:
            output = output + z
        return output.relu() if self.fuse_relu else output


def convert_syncbn_model(
    module: nn.Module, process_group: "dist.ProcessGroup | None" = None, channel_last: bool = False
) -> nn.Module:
    """Replace each BatchNorm by a `SyncBatchNorm` with the same tensors and mode, and return the model."""
    check_module(module, "module")
    replacements = {}
    for layer, names in names_by_module(module).items():
        if not is_batch_norm(layer):
            continue
        if type(layer).forward not in (
            nn.BatchNorm2d.forward,
            nn.SyncBatchNorm.forward,
            SyncBatchNorm.forward,
        ):
            raise ValueError(
                f"{names[0] or 'The model'} is a {type(layer).__name__} with its own forward, which "
                "SyncBatchNorm would drop. Convert it yourself; for timm's layers, call "
                "timm.layers.convert_sync_batchnorm."
            )
        new = replacements[layer] = nn.SyncBatchNorm.convert_sync_batchnorm(layer, process_group)
        new.__class__ = SyncBatchNorm
        new.channel_last = channel_last or getattr(layer, "channel_last", False)
        new.fuse_relu = getattr(layer, "fuse_relu", False)
    return replace_modules(module, replacements)


def create_syncbn_process_group(group_size: int) -> "dist.ProcessGroup | None":
    """This rank's group of `group_size` consecutive ranks, or None for 0. Every rank must call it."""
    return None if group_size == 0 else dist.new_subgroups(group_size)[0]
