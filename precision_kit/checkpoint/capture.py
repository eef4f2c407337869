"""The name under which optimizer.py imports from snapshot.py."""

from precision_kit.checkpoint.snapshot import parameter_names as parameter_names
