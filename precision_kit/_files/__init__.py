"""The file layer under checkpoints and int8 files.

| Module | Job |
|---|---|
| `paths` | Checks the paths that users give |
| `atomic` | Replaces a file whole or not at all |
| `reader` | Opens a file once, verifies it and parses it |
| `archives`, `safetensors_io` | The two kinds of file, with their checksums |
| `unpickling` | Decides which pickled types load |
| `state_dicts` | Finds the weights in another tool's file or folder |
"""

from precision_kit._files.atomic import atomic_path, fsync_path, leftover_of
from precision_kit._files.errors import DamagedFileError, FileChangedError, FileError
from precision_kit._files.paths import FilePath, check_links, checked_path

__all__ = [
    "DamagedFileError",
    "FileChangedError",
    "FileError",
    "FilePath",
    "atomic_path",
    "check_links",
    "checked_path",
    "fsync_path",
    "leftover_of",
]
