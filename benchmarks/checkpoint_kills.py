"""Kill a process at random moments of saving, and check that its last finished checkpoint still loads."""

import argparse
import itertools
import multiprocessing
import random
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import nn

import precision_kit as pk

WAYS = ("background", "blocking", "overwrite")


def save_for_ever(folder: Path, model: nn.Module, first: int, way: str, finished: Connection) -> None:
    """Send each step once its save is known to have finished."""
    manager = pk.CheckpointManager(folder, keep=1)
    for step in itertools.count(first):
        for param in model.parameters():
            param.data.fill_(step)
        if way == "background":  # The weights change, above, while the last step is still being written.
            manager.save(step, model=model, background=True)
        elif way == "blocking":
            manager.save(step, model=model)
        else:
            pk.save_checkpoint(folder / "last.pt", model=model, step=step)
        finished.send(step - 1 if way == "background" else step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--megabytes", type=int, default=64)
    parser.add_argument(
        "--ways",
        nargs="+",
        choices=WAYS,
        default=["background"],
        help="Taken in turn: the manager's two ways to save, and save_checkpoint over one file.",
    )
    args = parser.parse_args()
    torch.set_num_threads(1)  # A forked process must not inherit a pool of threads.
    model = nn.ParameterList(torch.zeros(1 << 18) for _ in range(args.megabytes))
    context, chance = multiprocessing.get_context("fork"), random.Random(0)
    step = lost = interrupted = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kill in range(args.kills):
            way = args.ways[kill % len(args.ways)]
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=save_for_ever, args=(folder, model, step + 1, way, sender))
            process.start()
            sender.close()
            receiver.recv()
            start, finished = time.perf_counter(), receiver.recv()
            time.sleep(chance.uniform(0, 2 * (time.perf_counter() - start)))
            process.kill()
            process.join()
            try:
                while True:
                    finished = receiver.recv()
            except (EOFError, OSError):
                pass
            for partial in folder.glob(".*.partial"):
                interrupted += 1
                partial.unlink()
            manager = pk.CheckpointManager(folder)
            path = manager.path(manager.steps[-1]) if way != "overwrite" else folder / "last.pt"
            step = pk.load_checkpoint(path, model=model).step
            lost += step < finished or not all(param.eq(step).all() for param in model.parameters())
    print(f"{args.kills} kills, {interrupted} in the middle of a write, {lost} lost")
    raise SystemExit(bool(lost))


if __name__ == "__main__":
    main()
