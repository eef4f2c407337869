"""The names under which optimizer.py imports from stored_shards.py."""

from precision_kit.checkpoint import stored_shards
from precision_kit.checkpoint.stored_shards import Saved, copy_like, fill, replicate
from precision_kit.checkpoint.stored_shards import StoredShards as Pieces

__all__ = ["Pieces", "Saved", "copy_like", "fill", "fill_precisely", "replicate"]

fill_precisely = stored_shards.copy_preferring_master
