"""The errors of the public checkpoint functions."""


class CheckpointError(ValueError):
    """Raised when a checkpoint cannot be saved or loaded. The message names the file and the cause."""


class NotFiniteError(CheckpointError):
    """The checkpoint is whole, but of a run that had diverged, so an older one is the remedy."""


class DamagedError(CheckpointError):
    """The stored bytes are not what was written, so an older checkpoint is the remedy."""


class ChangedError(CheckpointError):
    """The checkpoint was replaced or rewritten during the load, so a second try may work."""
