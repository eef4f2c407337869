"""Time move_to_cpu as the sample grows, beside a hand-written loop. Uses a GPU if there is one."""

import statistics
import time
from collections.abc import Callable

import torch

import precision_kit as pk

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_sample(count: int) -> list[dict[str, torch.Tensor]]:
    tensor = torch.ones(16, dtype=torch.float16, device=DEVICE)
    return [{str(key): tensor.clone() for key in range(10)} for _ in range(count // 10)]


def by_hand(sample: list[dict[str, torch.Tensor]]) -> object:
    return [{key: tensor.cpu().float() for key, tensor in item.items()} for item in sample]


def milliseconds(move: Callable, sample: object) -> float:
    start = time.perf_counter()
    move(sample)
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    print(f"From {DEVICE}: fp16 tensors of 16 elements, ten to a dict. Medians.\n")
    print("| Tensors | move_to_cpu, ms | Per tensor, us | Hand-written loop, ms |\n|---|---|---|---|")
    counts = (1_000, 3_000, 10_000)
    cases = [(move, make_sample(count)) for count in counts for move in (pk.move_to_cpu, by_hand)]
    rounds = [[milliseconds(*case) for case in cases] for _ in range(31)]
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for count, ours, loop in zip(counts, medians[::2], medians[1::2], strict=True):
        print(f"| {count:,} | {ours:.1f} | {ours / count * 1e3:.1f} | {loop:.1f} |")


if __name__ == "__main__":
    main()
