"""The errors of the public checkpoint functions."""


class CheckpointError(ValueError):
    """Raised when a checkpoint cannot be saved or loaded. The message names the file and the cause."""


class DamagedError(CheckpointError):
    """The stored bytes are not what was written, so an older checkpoint is the remedy."""


class ChangedError(CheckpointError):
    """The checkpoint was replaced or rewritten during the load, so a second try may work."""
