"""The memory and the step time of each way to train SmolLM2-135M with AdamW.

    python benchmarks/compact_cost.py [--only memory | speed] [--rounds 3]

Memory is in bytes a parameter, with no activations: the gradients come from a loss on the weights themselves.
The time is that of `step`, taken in turns. The first step of torchao's optimizer compiles for a minute or so.
It needs the `bench` and `bnb` extras.
"""

import argparse
import functools
import gc
import importlib
import statistics
import time

import torch
import transformers

import precision_kit as pk
from precision_kit.cli.bench.case import Trial
from precision_kit.cli.bench.clocks import CpuClock, CudaClock

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
BF16, FP32 = torch.bfloat16, torch.float32


def peer(module, name, **options):
    return lambda params: getattr(importlib.import_module(module), name)(params, lr=1e-3, **options)


def wrapped(make):
    return lambda params: pk.AmpOptimizer(make(params), max_grad_norm=1.0)


FUSED, OURS = "AdamW, fused, fp32 weights", "CompactAdamW"
WAYS = {
    FUSED: (FP32, functools.partial(torch.optim.AdamW, fused=True)),
    "AdamW in AmpOptimizer": (BF16, wrapped(torch.optim.AdamW)),
    "optimi AdamW, Kahan sums": (BF16, peer("optimi", "AdamW", triton=False, foreach=False)),
    "bitsandbytes AdamW8bit, fp32 weights": (FP32, peer("bitsandbytes.optim", "AdamW8bit")),
    "bitsandbytes AdamW8bit": (BF16, peer("bitsandbytes.optim", "AdamW8bit")),
    "torchao AdamW8bit, stochastic": (BF16, peer("torchao.optim", "AdamW8bit", bf16_stochastic_round=True)),
    OURS: (BF16, pk.CompactAdamW),
    "CompactAdamW in AmpOptimizer": (BF16, wrapped(pk.CompactAdamW)),
}
TIMED = (FUSED, "bitsandbytes AdamW8bit", "torchao AdamW8bit, stochastic", OURS)


class Probe(torch.autograd.Function):
    """A loss whose backward pass makes one gradient at a time, as a model's does."""

    @staticmethod
    def forward(ctx, weight):
        ctx.weight = weight
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx, _):
        return ctx.weight.detach() * 1e-3


def build(name, shapes):
    dtype, make = WAYS[name]
    params = [
        torch.empty(shape, dtype=dtype, device=DEVICE).uniform_(-0.1, 0.1).requires_grad_()
        for shape in shapes
    ]
    return params, make(params)


def backward(params, optimizer):
    getattr(optimizer, "backward", torch.Tensor.backward)(sum(map(Probe.apply, params)))


def held(params, optimizer):
    """The bytes of the weights, the gradients, the masters and the state."""
    tensors = [*params, *(param.grad for param in params), *optimizer.param_groups[0]["params"]]
    for value in (value for entry in optimizer.state.values() for value in entry.values()):
        if hasattr(value, "__tensor_flatten__"):
            tensors += [getattr(value, part) for part in value.__tensor_flatten__()[0]]
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
    return sum({id(tensor): tensor.nbytes for tensor in tensors}.values())


def sizes(name, shapes, micro_batches):
    """The bytes held after a second step, and the most at any time until then."""
    after = []

    def train():
        params, optimizer = build(name, shapes)
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(micro_batches):
                backward(params, optimizer)
            optimizer.step()
        after.append(held(params, optimizer))

    gc.collect()
    peak = (CpuClock() if DEVICE.type == "cpu" else CudaClock(DEVICE)).peak_bytes(Trial(train, check=id))
    return [*after, peak]


def memory(shapes, names):
    count = sum(map(torch.Size.numel, shapes))
    print("| Bytes a parameter | Held | Peak | Peak with micro-batches |\n|---|---|---|---|")
    for name in names:
        cells = sizes(name, shapes, 1)
        if "AmpOptimizer" in name:  # The others leave micro-batches to autograd, which sums in `.grad`.
            cells.append(sizes(name, shapes, 2)[1])
        print(f"| {name} | {' | '.join(f'{size / count:.2f}' for size in cells)} |", flush=True)


def seconds(optimizer):
    start = time.perf_counter()
    optimizer.step()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def speed(shapes, rounds):
    runs = {name: build(name, shapes) for name in TIMED}
    for params, optimizer in runs.values():
        backward(params, optimizer)
        seconds(optimizer)
    times = [{name: seconds(optimizer) for name, (_, optimizer) in runs.items()} for _ in range(rounds)]
    print(f"| A step on {DEVICE}, {torch.get_num_threads()} threads | ms | Over {OURS}'s |\n|---|---|---|")
    for name in runs:
        median, ratio = (
            statistics.median(t[name] / unit(t) for t in times)
            for unit in (lambda _: 1e-3, lambda t: t[OURS])
        )
        print(f"| {name} | {median:.2f} | {ratio:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["memory", "speed"])
    parser.add_argument(
        "--ways", nargs="+", choices=list(WAYS), default=list(WAYS), help="rows of the memory table"
    )
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(MODEL))
    shapes = [param.shape for param in model.parameters()]
    if args.only != "speed":
        memory(shapes, args.ways)
    if args.only != "memory":
        speed(shapes, args.rounds)


if __name__ == "__main__":
    main()
