"""A progress bar for work on each layer of a model. It shows only on a terminal, and only for long work."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from tqdm import tqdm

from precision_kit.distributed import is_main_process

_DELAY = 1.0  # Seconds before the bar first appears.


class _Bar(tqdm):
    """tqdm without its lasting effects: a monitor thread, and a lock that fixes how processes are started."""

    monitor_interval = 0
    _lock = threading.RLock()


@contextlib.contextmanager
def layer_progress(description: str, total: int) -> Iterator[Callable[[], object]]:
    """Yield a function to call as each of `total` layers is done. The bar is erased when the block ends."""
    on_terminal = (
        hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    )  # Scripts put their own loggers there.
    if not on_terminal or not is_main_process():
        yield lambda: None
        return
    with _Bar(desc=description, total=total, unit="layer", delay=_DELAY, leave=False, miniters=1) as bar:
        yield bar.update
