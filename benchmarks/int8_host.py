"""What int8 layers cost the host: Python time per call on the Triton path.

Needs no GPU. Triton prepares each launch for sm_90 as usual, and only the launch itself is left out.
"""

import statistics
import timeit

import torch

from precision_kit import Int8Config, Int8Linear, int8_backend, kernels
from precision_kit.kernels.gpu.compile_only import compile_only


def medians(functions, number, rounds=15):
    """Seconds per call, measured in turns."""
    times = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            times[name].append(timeit.timeit(function, number=number) / number)
    return {name: statistics.median(values) for name, values in times.items()}


def python_time():
    x = torch.zeros(16, 64, dtype=torch.bfloat16, requires_grad=True)
    grad = torch.zeros_like(x)
    inference, all_int8 = (
        Int8Linear(64, 64, dtype=x.dtype, config=Int8Config(grad_weight=True)) for _ in "ab"
    )
    default = Int8Linear(64, 64, dtype=x.dtype)
    inference.prepare_for_eval()

    def step(layer):
        return lambda: torch.autograd.grad(layer(x), (x, layer.weight, layer.bias), grad)

    @torch.library.custom_op("benchmark::quantize", mutates_args=())
    def as_custom_op(x: torch.Tensor, rotate: bool) -> tuple[torch.Tensor, torch.Tensor]:
        return kernels.backend.implementation(None, x.device).quantize(x, rotate, False)

    with compile_only(90), int8_backend("triton"):
        with torch.no_grad():
            calls = {
                "quantize, without the dispatcher": lambda: kernels.backend.implementation(
                    None, x.device
                ).quantize(x, True, False),
                "quantize": lambda: kernels.quantize(x, True),
                "quantize, as a torch.library.custom_op": lambda: as_custom_op(x, True),
                "inference layer": lambda: inference(x),
            }
            times = medians(calls, 200)
        times |= medians({"training step": step(default), "training step, grad_weight": step(all_int8)}, 50)
    for name, seconds in times.items():
        print(f"{name:<42}{seconds * 1e6:6.0f} us")


if __name__ == "__main__":
    python_time()
