"""Frozen BatchNorm and intermediate features."""

from precision_kit.vision.features import capture_features
from precision_kit.vision.freeze import freeze_batch_norm_2d, unfreeze_batch_norm_2d
from precision_kit.vision.indices import feature_take_indices, out_indices_as_tuple

__all__ = [
    "capture_features",
    "feature_take_indices",
    "freeze_batch_norm_2d",
    "out_indices_as_tuple",
    "unfreeze_batch_norm_2d",
]


def __getattr__(name: str) -> object:
    if name == "FrozenBatchNorm2d":  # It needs torchvision, so it loads on first use.
        from precision_kit.vision.frozen_batch_norm import FrozenBatchNorm2d

        return FrozenBatchNorm2d
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
