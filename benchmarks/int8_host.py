"""What int8 layers cost the host on the Triton path, with and without launch plans, beside nn.Linear.

Needs no GPU. Each launch is prepared for sm_90 as usual, and only the launch itself is left out. The layers
are too small for nn.Linear's arithmetic to count.
"""

import statistics
import time
import timeit
from collections.abc import Callable
from unittest import mock

import torch
from torch import nn

from precision_kit import Int8Config, Int8Linear, int8_backend
from precision_kit.kernels import plans
from precision_kit.kernels.triton.compile_only import compile_only


def call_of(layer: nn.Module, training: bool) -> Callable[[], object]:
    x = torch.zeros(16, 64, requires_grad=training)
    leaves, grad = (x, *layer.requires_grad_(training).parameters()), torch.zeros_like(x)
    return (lambda: torch.autograd.grad(layer(x), leaves, grad)) if training else (lambda: layer(x))


def microseconds(call: Callable[[], object], planned: bool) -> float:
    plans.forget_plans()
    with mock.patch.object(plans, "MAX_PLANS", plans.MAX_PLANS if planned else 0):
        timeit.timeit(call, number=3)
        return timeit.timeit(call, timer=time.process_time, number=100) * 1e4


def main() -> None:
    inference = Int8Linear(64, 64)
    inference.prepare_for_eval()
    cases = {
        "inference": (inference, False),
        "training": (Int8Linear(64, 64), True),
        "training, grad_weight": (Int8Linear(64, 64, config=Int8Config(grad_weight=True)), True),
    }
    print(f"{'microseconds a call':<24}{'nn.Linear':>10}{'planned':>10}{'unplanned':>10}")
    with compile_only(90), int8_backend("triton"):
        for name, (layer, training) in cases.items():
            ours, theirs = call_of(layer, training), call_of(nn.Linear(64, 64), training)
            turns = (theirs, True), (ours, True), (ours, False)
            rounds = [[microseconds(*turn) for turn in turns] for _ in range(15)]
            medians = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name:<24}" + "".join(f"{median:>10.0f}" for median in medians))


if __name__ == "__main__":
    main()
