"""Saving and resuming training, in one process or on many ranks."""

from precision_kit.checkpoint.errors import CheckpointError
from precision_kit.checkpoint.formats.scalers import convert_scaler_state
from precision_kit.checkpoint.load import LoadResult, load_checkpoint
from precision_kit.checkpoint.manager import CheckpointManager
from precision_kit.checkpoint.save import save_checkpoint

__all__ = [
    "CheckpointError",
    "CheckpointManager",
    "LoadResult",
    "convert_scaler_state",
    "load_checkpoint",
    "save_checkpoint",
]
