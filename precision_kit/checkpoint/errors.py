"""What goes wrong with a checkpoint, and how it is put into words."""

from precision_kit._files import FileError, format_names


class CheckpointError(ValueError):
    """A checkpoint cannot be saved or loaded. The message names the file and the cause."""


class DamagedError(CheckpointError):
    """The stored bytes are not what was written, so an older checkpoint is the remedy."""


Refusal, some = FileError, format_names
