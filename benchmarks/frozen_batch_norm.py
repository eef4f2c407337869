"""Time FrozenBatchNorm2d beside torchvision's, on a GPU if there is one. Run with no arguments."""

import random
import statistics
import time
from collections import Counter
from collections.abc import Callable

import torch
import torchvision
from torch import Tensor, nn

import precision_kit as pk

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPES = [(8, 64, 56, 56), (8, 512, 7, 7), (1, 64, 7, 7)]
CASES = [
    (torch.float32, torch.contiguous_format),
    (torch.float32, torch.channels_last),
    (torch.float16, torch.contiguous_format),
    (torch.bfloat16, torch.channels_last),
]


def timed(work: Callable[[], Tensor]) -> tuple[Tensor, float]:
    start = time.perf_counter()
    result = work()
    if result.is_cuda:
        torch.cuda.synchronize()
    return result, (time.perf_counter() - start) * 1e6


def forward_and_backward(layer: nn.Module, x: Tensor) -> tuple[float, float]:
    y, forward = timed(lambda: layer(x))
    grad, _ = timed(lambda: torch.ones_like(y))
    return forward, timed(lambda: torch.autograd.grad(y, x, grad)[0])[1]


def medians(layers: list[nn.Module], x: Tensor) -> list[float]:
    """In shuffled order, or one layer would always pay for the pages that the other has just freed."""
    times: dict[nn.Module, list[tuple[float, float]]] = {layer: [] for layer in layers}
    for layer in random.Random(0).sample(layers * 200, 200 * len(layers)):
        times[layer].append(forward_and_backward(layer, x))
    return [statistics.median(column) for rows in times.values() for column in zip(*rows[10:], strict=True)]


def resnet50_shapes(batch: int) -> Counter[tuple[int, ...]]:
    """The inputs of its 53 norms."""
    shapes: Counter[tuple[int, ...]] = Counter()
    with torch.device("meta"):
        model = torchvision.models.resnet50()
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.register_forward_pre_hook(lambda _, args: shapes.update([tuple(args[0].shape)]))
        model(torch.empty(batch, 3, 224, 224))
    return shapes


def totals(shapes: Counter[tuple[int, ...]], dtype: torch.dtype, layout: torch.memory_format) -> list[float]:
    total = torch.zeros(4)
    for shape, count in shapes.items():
        kinds = pk.FrozenBatchNorm2d, torchvision.ops.FrozenBatchNorm2d
        x = torch.randn(shape).to(DEVICE, dtype, memory_format=layout).requires_grad_()
        total += count * torch.tensor(medians([kind(shape[1]).to(DEVICE) for kind in kinds], x))
    return total.tolist()


def main() -> None:
    where = (
        torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    )
    print(f"{where}. Median microseconds, precision_kit / torchvision.\n")
    print("| Input | dtype | Layout | Forward | Backward | Speed-up of both |\n|---|---|---|---|---|---|")
    inputs = {"x".join(map(str, shape)): Counter([shape]) for shape in SHAPES}
    for label, shapes in {"ResNet-50's norms, batch 2": resnet50_shapes(2), **inputs}.items():
        for dtype, layout in CASES:
            forward, backward, peer_forward, peer_backward = totals(shapes, dtype, layout)
            cells = [
                label,
                str(dtype).removeprefix("torch."),
                "NHWC" if layout == torch.channels_last else "NCHW",
                f"{forward:.0f} / {peer_forward:.0f}",
                f"{backward:.0f} / {peer_backward:.0f}",
                f"{(peer_forward + peer_backward) / (forward + backward):.2f}",
            ]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
