"""The time that a GPU takes for some launches, without the time that the host takes to make them."""

from collections.abc import Callable

import torch
from torch import Tensor


def l2_filler(device: torch.device) -> Tensor:
    """A tensor that is several times the size of the card's L2 cache."""
    size = max(4 * torch.cuda.get_device_properties(device).L2_cache_size, 256 << 20)
    return torch.zeros(size // 4, dtype=torch.float32, device=device)


def timing_events() -> tuple[torch.cuda.Event, torch.cuda.Event]:
    """Two new events, for the start and the end."""
    return torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)


def time_from_cold(
    run: Callable[[], object], filler: Tensor, prepare: Callable[[], object] | None = None
) -> tuple[float, bool]:
    """The milliseconds of `run` on the current stream, and whether the GPU still had to wait for the host.

    Reading `filler` empties L2, and leaves no dirty lines for `run` to write back. It also keeps the GPU busy
    while the host queues `run`, so that no gap between launches is timed. `prepare` comes before each try.
    """
    for reads in (2, 8, 32):
        start, end = timing_events()
        if prepare:
            prepare()
        for _ in range(reads):
            filler.sum()
        start.record()
        run()
        end.record()
        host_was_ahead = not start.query()
        end.synchronize()
        if host_was_ahead:
            break
    return start.elapsed_time(end), not host_was_ahead
