"""Time and memory of saving and loading a checkpoint, beside plain torch's, and of a background save.

Linux only.
"""

import argparse
import ctypes
import os
import re
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import precision_kit as pk


def private_megabytes() -> float:
    """Memory that the process owns. The pages of a mapped file are the kernel's cache, and do not count."""
    found = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else float("nan")


def measure(function: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the peak of memory above what is held before or after, whichever is more."""
    samples, done = [private_megabytes()], threading.Event()

    def sample() -> None:
        while not done.wait(0.01):
            samples.append(private_megabytes())

    (sampler := threading.Thread(target=sample)).start()
    start = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    done.set()
    sampler.join()
    return seconds, max(0.0, max(samples) - max(samples[0], private_megabytes()))


def compare_background(run: dict[str, Any], repeats: int, folder: Path) -> str:
    """For how long a save stops training, blocking and in the background."""
    manager = pk.CheckpointManager(folder, keep=1)
    stopped: dict[bool, list[float]] = {False: [], True: []}
    for step in range(2 * repeats):
        start = time.perf_counter()
        manager.save(step, **run, background=step % 2 == 1)
        stopped[step % 2 == 1].append(time.perf_counter() - start)
        manager.wait()
    blocking, background = map(statistics.median, stopped.values())
    return (
        f"a background save stops training for {background:.2f} s against a blocking one's {blocking:.2f} s "
        f"({background / blocking:.2f}x; the target is 0.33x or less), and the first for "
        f"{stopped[True][0]:.2f} s"
    )


def compare(dtype: torch.dtype, gigabytes: float, repeats: int, folder: Path) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = round(gigabytes * 1e9 / (12 if dtype == torch.float32 else 14) / 1024**2)
    model = nn.Sequential(*(nn.Linear(1024, 1024, device=device, dtype=dtype) for _ in range(layers)))
    optimizer = pk.AmpOptimizer(torch.optim.AdamW(model.parameters()), model, loss_scale=1)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    optimizer.zero_grad()
    ours, theirs = folder / "ours.pt", folder / "torch.pt"

    def torch_save() -> None:
        with open(theirs, "wb") as file:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())

    def torch_load() -> None:
        stored = torch.load(theirs, "cpu", weights_only=True)
        model.load_state_dict(stored["model"])
        optimizer.load_state_dict(stored["optimizer"])

    for name, pair in (
        ("save", (lambda: pk.save_checkpoint(ours, model=model, optimizer=optimizer), torch_save)),
        ("load", (lambda: pk.load_checkpoint(ours, model=model, optimizer=optimizer), torch_load)),
    ):
        results: tuple[list[tuple[float, float]], ...] = ([], [])
        for _ in range(repeats):
            for function, measured in zip(pair, results, strict=True):
                if name == "load":
                    optimizer.state.clear()  # As in a process that has just started.
                measured.append(measure(function))
        seconds = [statistics.median(time for time, _ in measured) for measured in results]
        memory = [max(peak for _, peak in measured) for measured in results]
        print(
            f"{dtype}, {ours.stat().st_size / 1e9:.2f} GB, {name}: {seconds[0]:.2f} s against torch's "
            f"{seconds[1]:.2f} s ({seconds[0] / seconds[1]:.2f}x); extra memory {memory[0]:.0f} MB "
            f"against {memory[1]:.0f} MB"
        )
    print(f"{dtype}: {compare_background({'model': model, 'optimizer': optimizer}, repeats, folder / 'run')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--directory", help="Where to write. By default, the temporary directory.")
    args = parser.parse_args()
    ctypes.CDLL(None).mallopt(-3, 1 << 17)  # M_MMAP_THRESHOLD: freed tensors go back to the system at once.
    for dtype in (torch.float32, torch.float16):
        with tempfile.TemporaryDirectory(dir=args.directory) as folder:
            compare(dtype, args.gigabytes, args.repeats, Path(folder))


if __name__ == "__main__":
    main()
