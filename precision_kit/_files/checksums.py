"""CRC-32 checksums of large blocks of memory."""

import os
import threading
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_THREADS = min(8, os.cpu_count() or 1)
_PARALLEL_BYTES = 16 << 20


def crc32_each(blocks: Sequence[Any]) -> list[int]:
    """The checksum of each contiguous block of bytes."""
    # A background save leaves the cores to training, and may outlive the right to start a pool.
    if sum(map(len, blocks)) < _PARALLEL_BYTES or threading.current_thread() is not threading.main_thread():
        return [zlib.crc32(block) for block in blocks]
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(zlib.crc32, blocks))
