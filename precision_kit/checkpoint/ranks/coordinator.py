"""Steps that succeed or fail on all ranks together.

The ranks talk through the process group's key-value store, not through collectives. So a wait can end
with an explanation and leave the group usable, and a slow disk cannot trip NCCL's watchdog.
"""

import datetime
import io
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from precision_kit._checks import check_number
from precision_kit._files import DamagedFileError, FileChangedError, FileError
from precision_kit._messages import format_names
from precision_kit._torch_private import default_store, process_group_timeout
from precision_kit.checkpoint.errors import ChangedError, CheckpointError, DamagedError, NotFiniteError
from precision_kit.checkpoint.ranks.heartbeat import Heartbeat
from precision_kit.checkpoint.ranks.writer import join_writer
from precision_kit.distributed import get_rank, get_world_size

Timeout = float | datetime.timedelta | None

_VALUE_BYTES = 4 << 20  # TCPStore refuses a value of over 8 MiB.
_WORK_SECONDS = 3600.0
_HINT_SECONDS = 60.0
_RULE = "Under a process group every rank must make this call. To act on one rank, pass collective=False."

logger = logging.getLogger(__name__)


# The error that all ranks raise is the last of these that any met: a writer's change explains what looks like
# damage, and damage explains the rest.
_ERRORS = {
    FileError: CheckpointError,
    NotFiniteError: NotFiniteError,
    DamagedFileError: DamagedError,
    FileChangedError: ChangedError,
}


class _Failure(NamedTuple):
    message: str
    error_type: type[CheckpointError] = CheckpointError


def _public_type(error: Exception) -> type[CheckpointError]:
    matches = [public for pair in _ERRORS.items() for public in pair[1:] if isinstance(error, pair)]
    return matches[-1] if matches else CheckpointError


class RankCoordinator:
    """The ranks that take part in one call: all of them, or this process alone.

    It is a context manager. Creating one waits for a background save, which uses the same store.

    Args:
        call: What is being done, in words that follow "Cannot". It must be the same on every rank.
    """

    def __init__(self, call: str, collective: bool, timeout: Timeout) -> None:
        if not isinstance(collective, bool):
            raise TypeError(f"collective must be True or False, got {collective!r}.")
        if isinstance(timeout, datetime.timedelta):
            timeout = timeout.total_seconds()
        if timeout is not None:
            timeout = check_number("timeout", timeout, lambda x: x > 0, "a positive number of seconds")
        self.call, self.collective, self._timeout, self._steps = call, collective, timeout, 0
        self.rank, self.size = (get_rank(), get_world_size()) if collective else (0, 1)
        join_writer()
        if self.size > 1:
            # A background save goes on with these, even if the process group is destroyed meanwhile.
            self._store = dist.PrefixStore("precision_kit/checkpoint", default_store())
            self._group_timeout = process_group_timeout()
            self._heartbeat = Heartbeat(self._store, self.rank, self._group_timeout)

    def __enter__(self) -> "RankCoordinator":
        return self

    def __exit__(self, *_: object) -> None:
        if self.size > 1:
            self._heartbeat.stop()

    def run(self, work: Callable[[], Any], decide: Callable[[list[Any]], Sequence[Any]] | None = None) -> Any:
        """Run `work` on every rank, then `decide` on rank 0 with the results. Returns this rank's answer."""
        if self.size == 1:
            result = self._named(work)
            return None if decide is None else self._named(decide, [result])[0]
        errors: list[Exception] = []

        def attempt(function: Callable[..., Any], *args: Any) -> Any:
            try:
                return self._named(function, *args)
            except Exception as error:
                errors.append(error)
                message = f"Rank {self.rank} failed, so all ranks stop. {type(error).__name__}: {error}"
                return _Failure(message, _public_type(error))

        def answer(messages: list[Any]) -> Sequence[Any]:
            outcome = self._first_failure(messages)
            if outcome is None and decide is not None:
                outcome = attempt(decide, [result for _, _, result in messages])
            return [outcome] * self.size if outcome is None or isinstance(outcome, _Failure) else outcome

        result = attempt(work)
        try:
            reply = self._exchange((self.call, self._steps, result), answer)
        except TimeoutError:
            if errors:
                raise errors[0] from None
            raise
        self._steps += 1
        if not isinstance(reply, _Failure):
            return reply
        if errors and _public_type(errors[0]) is reply.error_type:
            raise errors[0]
        raise reply.error_type(reply.message)

    def share(self, work: Callable[[], Any]) -> Any:
        """Run `work` on rank 0 once all ranks are here, and return its result on each."""
        return self.run(lambda: None, lambda _: [work()] * self.size)

    def _named(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except FileError as error:
            raise _public_type(error)(f"Cannot {self.call}: {error}") from error.__cause__

    def _first_failure(self, messages: list[Any]) -> _Failure | None:
        for rank, (call, steps, _) in enumerate(messages):
            if (call, steps) != (self.call, self._steps):
                return _Failure(f"Rank 0 is to {self.call}, but rank {rank} is to {call}. {_RULE}")
        failures = [result for _, _, result in messages if isinstance(result, _Failure)]
        order = list(_ERRORS.values())
        return max(failures, key=lambda failure: order.index(failure.error_type), default=None)

    def _seconds(self) -> float:
        if self._timeout is not None:
            return self._timeout
        # Ranks that went on are waiting in a collective, and its timeout would end the job unexplained.
        arrival = 0.9 * self._group_timeout
        return max(arrival, _WORK_SECONDS) if self._steps else arrival

    def _wait(self, ready: Callable[[], bool], seconds: float) -> bool:
        start, hinted = time.monotonic(), self._steps > 0
        while not ready():
            if (waited := time.monotonic() - start) > seconds or self._heartbeat.silent:
                return False
            if waited > _HINT_SECONDS and not hinted:
                hinted = True
                logger.warning("Still waiting for other ranks to %s. %s", self.call, _RULE)
            time.sleep(min(0.001 + waited / 10, 0.5, self._group_timeout / 50))
        return True

    def _exchange(self, message: Any, answer: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """Gather the messages on rank 0 and scatter its answers, or raise TimeoutError on all who came."""
        root = self._store
        if not self.rank and not _StoreRound.swept:
            _StoreRound(root).end("stale")
            _StoreRound.swept = True
        current, seconds, ranks = _StoreRound(root), self._seconds(), range(self.size)
        store, arrivals = current.store, [f"from/{rank}" for rank in ranks]
        current.put(arrivals[self.rank], message)
        if self.rank:
            self._wait(current.is_over, seconds)
        elif (
            self._wait(lambda: store.check(arrivals) or current.is_over(), seconds) and not current.is_over()
        ):
            for rank, reply in enumerate(answer([current.get(key) for key in arrivals])):
                current.put(f"to/{rank}", reply)
            current.end("done")
        silent = format_names(self._heartbeat.silent)
        if (outcome := current.end(f"rank {silent}" if silent else "timeout")) == "stale":
            return self._exchange(message, answer)
        if outcome == "timeout":
            absent = format_names(rank for rank in ranks if not store.check([arrivals[rank]])) or 0
            cause = "did not finish. Pass a longer timeout=." if self._steps else f"did not join. {_RULE}"
            raise TimeoutError(f"Cannot {self.call}: within {seconds:g} s, rank {absent} {cause}")
        if outcome != "done":
            raise TimeoutError(
                f"Cannot {self.call}: {outcome} stopped answering, so it has probably died. Restart the job."
            )
        reply = current.get(f"to/{self.rank}")
        current.remove(arrivals[self.rank], f"to/{self.rank}")
        store.add("left", 1)
        self._heartbeat.watch([0] if self.rank else range(1, self.size))
        # Rank 0 may be the store's host, so it must not exit before the others have read their answers.
        if not self.rank and self._wait(lambda: store.add("left", 0) == self.size, seconds):
            store.delete_key("left")
            store.delete_key("outcome")
        return reply


class _StoreRound:
    """The keys of one exchange. The store counts the rounds, so ranks that missed one stay in step.

    Attributes:
        swept: Whether this process has ended the round that it found open. torchrun's store outlives
            its workers, so that one may hold the messages of killed ranks.
    """

    swept = False

    def __init__(self, root: "dist.Store") -> None:
        self._counter = root
        self._number = int(self._counter.compare_set("meeting", "", "0"))
        self.store = dist.PrefixStore(str(self._number), self._counter)

    def put(self, key: str, value: Any) -> None:
        buffer = io.BytesIO()
        torch.save(value, buffer)
        data = buffer.getvalue()
        starts = range(0, len(data), _VALUE_BYTES)
        for index, start in enumerate(starts):
            self.store.set(f"{key}/{index}", data[start : start + _VALUE_BYTES])  # type: ignore[arg-type]
        self.store.set(key, str(len(starts)))

    def _parts(self, key: str) -> list[str]:
        return [f"{key}/{index}" for index in range(int(self.store.get(key)))]

    def get(self, key: str) -> Any:
        data = b"".join(map(self.store.get, self._parts(key)))
        return torch.load(io.BytesIO(data), "cpu", weights_only=False)  # From a rank of this job, not a file.

    def remove(self, *keys: str) -> None:
        for key in keys:
            for part in (*self._parts(key), key):
                self.store.delete_key(part)

    def is_over(self) -> bool:
        return self.store.check(["outcome"])

    def end(self, outcome: str) -> str:
        """Propose an outcome, and return the first that any rank proposed."""
        self._counter.compare_set("meeting", str(self._number), str(self._number + 1))
        return self.store.compare_set("outcome", "", outcome).decode()
