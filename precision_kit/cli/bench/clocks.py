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
from precision_kit.kernels.timing import l2_filler, time_from_cold, timing_events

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
        self._filler = l2_filler(device)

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
        milliseconds, host_bound = time_from_cold(trial.run, self._filler, trial.prepare)
        return Sample(milliseconds / 1e3, host_bound)

    def _back_to_back(self, trial: Trial, calls: int) -> float:
        start, end = timing_events()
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


Clock = CpuClock | CudaClock
