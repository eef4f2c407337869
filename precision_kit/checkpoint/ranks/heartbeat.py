"""Telling a rank that has died from one that is still writing to a slow disk."""

import contextlib
import threading
from collections.abc import Iterable

import torch.distributed as dist

_BEATS_PER_TIMEOUT = 20
_MISSED_BEATS = 14  # With the beat before the first look and the one after the last, this is 0.8 timeouts.


class Heartbeat:
    """A thread that raises this rank's counter in the store, and watches those of other ranks.

    Attributes:
        silent: The watched ranks whose counters have stood still for most of `timeout` seconds.
    """

    def __init__(self, store: "dist.Store", rank: int, timeout: float) -> None:
        self.silent: list[int] = []
        self._store, self._rank, self._interval = store, rank, timeout / _BEATS_PER_TIMEOUT
        self._watched: list[int] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="precision_kit heartbeat", daemon=True)
        self._thread.start()

    def watch(self, ranks: Iterable[int]) -> None:
        """Start to watch ranks that are known to have started their own heartbeats."""
        self._watched = list(ranks)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _beat(self) -> None:
        last: dict[int, tuple[int, int]] = {}  # By rank: its counter, and for how many beats it has stood.
        with contextlib.suppress(dist.DistError):  # The store's host has died. The caller meets that too.
            while not self._stopped.wait(self._interval):
                self._store.add(f"heartbeat/{self._rank}", 1)
                for rank in self._watched:
                    count, (before, missed) = self._store.add(f"heartbeat/{rank}", 0), last.get(rank, (-1, 0))
                    last[rank] = count, missed + 1 if count == before else 0
                self.silent = [rank for rank, (_, missed) in last.items() if missed >= _MISSED_BEATS]
