"""Time and peak memory, on a CPU and on a CUDA GPU."""

import json
import os
import tempfile
import time
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch

from precision_kit.cli.bench.case import Timing, Trial

_NOISE = 1.1  # Calls made back to back may take this much longer than one alone, as the GPU's clock falls.


class Sample(NamedTuple):
    """The time of one call."""

    seconds: float
    host_bound: bool = False  # The GPU waited for the host, so this is not the GPU's own time.


class CpuClock:
    """Wall-clock time, with warm caches."""

    def sample(self, trial: Trial, calls: int, timing: Timing) -> Sample:
        """Time one call. `calls` are averaged, unless each needs to be prepared."""
        if trial.prepare:
            trial.prepare()
            calls = 1
        start = time.perf_counter()
        for _ in range(calls):
            trial.run()
        return Sample((time.perf_counter() - start) / calls)

    def peak_bytes(self, trial: Trial) -> int:
        """The most that one call holds at once, beyond what was allocated before it."""
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler writes to the terminal.
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
            trial.run()
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "trace.json")
            profile.export_chrome_trace(str(path))
            events = [e for e in json.loads(path.read_bytes())["traceEvents"] if e.get("name") == "[memory]"]
        return max(accumulate(event["args"]["Bytes"] for event in sorted(events, key=lambda e: e["ts"])))

    def is_alive(self) -> bool:
        return True

    def release(self) -> None:
        """A CPU's allocator keeps nothing."""


class CudaClock:
    """Time between CUDA events on the current stream of `device`, which must be the current device."""

    def __init__(self, device: torch.device) -> None:
        size = max(4 * torch.cuda.get_device_properties(device).L2_cache_size, 256 << 20)
        self._filler = torch.zeros(size // 4, dtype=torch.float32, device=device)

    def sample(self, trial: Trial, calls: int, timing: Timing) -> Sample:
        """Time one call. Only the "kernel" timing can prepare each."""
        if timing == "kernel":
            return self._cold(trial)
        steady = self._back_to_back(trial, calls)
        if timing == "host":
            return Sample(steady, host_bound=True)
        cold = self._cold(trial)
        return Sample(max(steady, cold.seconds), cold.host_bound or steady > _NOISE * cold.seconds)

    def _cold(self, trial: Trial) -> Sample:
        # Reading the filler empties L2, and leaves no dirty lines for the trial to write back. It also keeps
        # the GPU busy while the host queues the trial, so that no gap between launches is timed.
        for reads in (2, 8, 32):
            start, end = _events()
            if trial.prepare:
                trial.prepare()
            for _ in range(reads):
                self._filler.sum()
            start.record()
            trial.run()
            end.record()
            host_was_ahead = not start.query()
            end.synchronize()
            if host_was_ahead:
                break
        return Sample(start.elapsed_time(end) / 1e3, not host_was_ahead)

    def _back_to_back(self, trial: Trial, calls: int) -> float:
        start, end = _events()
        trial.run()  # So that the GPU is not idle when the clock starts.
        start.record()
        for _ in range(calls):
            trial.run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    def peak_bytes(self, trial: Trial) -> int:
        """The most that one call holds at once, beyond what was allocated before it."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        trial.run()
        return torch.cuda.max_memory_allocated() - before

    def is_alive(self) -> bool:
        """False after a fault such as an illegal address, from which a CUDA process cannot recover."""
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            return False
        return True

    def release(self) -> None:
        torch.cuda.empty_cache()


def _events() -> tuple[torch.cuda.Event, torch.cuda.Event]:
    return torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)


Clock = CpuClock | CudaClock
