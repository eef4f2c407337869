"""What can be wrong with a file."""


class FileError(ValueError):
    """A state cannot be saved or loaded.

    The message gives only the cause and the fix. The public function puts "Cannot load PATH:" before it.
    """


class DamagedFileError(FileError):
    """The stored bytes are not those that were written, so another copy is the remedy."""


class FileChangedError(FileError):
    """A writer changed or removed the file during the load, so a second try may work."""
