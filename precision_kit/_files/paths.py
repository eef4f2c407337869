"""Checks of the paths that users give."""

import errno
import os
import re
from pathlib import Path

FilePath = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
# pathlib turns "s3://bucket" into "s3:/bucket".
_URL_AS_PATH = re.compile(r"(s3a?|gs|gcs|az|abfss?|hdfs|hf|https?|file):[/\\]")


def checked_path(path: object, argument: str = "path") -> Path:
    """Return the place that `path` names now, whatever later becomes of the working directory or of a link.

    A link to a file is not followed, because its name and its neighbours count, as in the hub's cache.

    Raises:
        TypeError: If it is neither a string nor a path.
        ValueError: If it is empty or a URL.
        FileNotFoundError: If it lies behind a link that leads nowhere.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"{argument} must be a string or a Path, got {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text or _URL.search(text) or _URL_AS_PATH.match(text):
        raise ValueError(
            f"{argument} must be a place on a mounted disk, got {path!r}. For remote storage, mount it or "
            "use a local copy."
        )
    given = Path(os.path.expanduser(text))
    check_links(given.parent)
    place = Path(os.path.realpath(given.parent), given.name)
    return Path(os.path.realpath(place)) if os.path.isdir(place) else place


def check_links(directory: Path) -> None:
    """Raise FileNotFoundError if `directory` lies behind a link that leads nowhere."""
    for path in (directory, *directory.parents):
        if path.exists():
            return
        if path.is_symlink():
            cause = f"It links to {os.readlink(path)}, which does not exist. Mount or create that"
            raise FileNotFoundError(errno.ENOENT, cause, str(path))
