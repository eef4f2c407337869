"""Train a small vision transformer on scikit-learn's digits with fp16 AMP, clipping and int8, beside fp32.

Nothing is downloaded. Run `make demo`, or `python examples/digits_vit.py --help`.
"""

import argparse
import copy
import importlib.util
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.torch_version import TorchVersion
from tqdm import trange

import precision_kit as pk

Data = tuple[Tensor, Tensor]
History = dict[str, list[float]]


def load_data(device: torch.device) -> tuple[Data, Data]:
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=device).unsqueeze(1) / 8 - 1
    labels = torch.tensor(digits.target, device=device)
    train, test = train_test_split(range(len(labels)), test_size=0.25, random_state=0, stratify=digits.target)
    return (images[train], labels[train]), (images[test], labels[test])


def build_model() -> nn.Module:
    return timm.models.VisionTransformer(
        img_size=8, patch_size=4, in_chans=1, num_classes=10, embed_dim=64, depth=2, num_heads=4
    )


def train(model: nn.Module, data: Data, dtype: torch.dtype, steps: int, seed: int, title: str) -> History:
    images, labels = data
    # A scale that starts high and grows often, so that a short run shows overflows and recovery.
    scale = pk.LossScaler(2.0**20, growth_interval=40) if dtype == torch.float16 else "auto"
    adamw = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer = pk.AmpOptimizer(adamw, model, dtype=dtype, loss_scale=scale, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    generator = torch.Generator().manual_seed(seed)
    history: History = {"loss": [], "loss scale": [], "gradient norm": []}
    for _ in (progress := trange(steps, desc=title, mininterval=0.5)):
        batch = torch.randint(len(labels), (64,), generator=generator)
        with optimizer.autocast():
            loss = F.cross_entropy(model(images[batch]), labels[batch])
        optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

        # These reads wait for the device. A real loop would make them less often.
        history["loss"].append(loss.item())
        history["loss scale"].append(optimizer.loss_scale)
        history["gradient norm"].append(
            math.nan if optimizer.step_was_skipped else optimizer.grad_norm.item()
        )
        progress.set_postfix(loss=f"{history['loss'][-1]:.3f}", refresh=False)
    return history


@torch.no_grad()
def accuracy(model: nn.Module, data: Data) -> float:
    images, labels = data
    return (model.eval()(images).argmax(1) == labels).float().mean().item()


def skipped_steps(history: History) -> list[int]:
    return [step for step, norm in enumerate(history["gradient norm"]) if math.isnan(norm)]


def plot(histories: dict[str, History], path: Path) -> None:
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    for axes, quantity in zip(figure.subplots(1, 3), ("loss", "loss scale", "gradient norm"), strict=True):
        for color, (title, history) in enumerate(histories.items()):
            if quantity != "loss scale" or max(history[quantity]) > 1:
                axes.plot(history[quantity], f"C{color}", label=title, linewidth=1)
            if quantity == "loss scale" and (skips := skipped_steps(history)):
                axes.plot(skips, [history[quantity][step] for step in skips], "kx", label="skipped step")
        axes.set_yscale("log", base=2 if quantity == "loss scale" else 10)
        axes.set(title=quantity.capitalize(), xlabel="step")
        axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def compare_kernels(weights: Path) -> None:
    """Run one batch through the Triton kernels, and check each layer. Needs TRITON_INTERPRET=1."""
    model = build_model()
    model.load_state_dict(torch.load(weights))  # A training layer's state is a float layer's.
    converted = pk.convert_to_int8(model).converted
    (images, labels), _ = load_data(torch.device("cpu"))

    def forward() -> Tensor:
        with pk.int8_backend("triton"):
            return F.cross_entropy(model(images[:8]), labels[:8])

    # A layer's first call is validated, its second is recorded as a launch plan, and later ones replay that.
    first, _, planned = (torch.autograd.grad(forward(), list(model.parameters())) for _ in range(3))
    print(f"  launch plans give the first call's bits: {all(map(torch.equal, first, planned))}")

    calls = []
    for name in converted:
        model.get_submodule(name).register_forward_hook(lambda layer, x, y: calls.append((layer, *x, y)))
    loss = forward()

    # The reference gets the same input and output gradient. End to end, one near tie that the two round
    # differently would change the rounding in every later layer.
    differences = []
    output_gradients = torch.autograd.grad(loss, [y for _, _, y in calls], retain_graph=True)
    for (layer, x, y), gradient in zip(calls.copy(), output_gradients, strict=True):
        with pk.int8_backend("reference"):
            exact = layer(x)
        both = [(out, *torch.autograd.grad(out, (x, layer.weight), gradient)) for out in (y, exact)]
        differences.append([((a - b).norm() / b.norm()).item() for a, b in zip(*both, strict=True)])
    outputs, *gradients = torch.tensor(differences).amax(0)
    print(
        f"  worst layer's relative difference from the reference: outputs {outputs:.1e}, "
        f"gradients {torch.stack(gradients).max():.1e}"
    )


def run_interpreter(model: nn.Module) -> None:
    if importlib.util.find_spec("triton") is None:
        print("Triton is not installed, so its kernels were not run. It comes with CUDA builds of torch.")
        return
    triton, numpy = (TorchVersion(importlib.import_module(name).__version__) for name in ("triton", "numpy"))
    if triton < "3.7" and numpy >= "2.4":
        print(
            f"Triton {triton} cannot interpret its kernels with NumPy {numpy}. Install 'numpy<2.4' for that."
        )
        return
    print(
        "One batch, forward and backward, through the planned Triton kernels in the interpreter:", flush=True
    )
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.state_dict(), weights := Path(folder, "weights.pt"))
        # A new process, because Triton reads this variable when it is imported.
        command = [sys.executable, __file__, "--compare-kernels", str(weights)]
        subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("outputs/digits_vit.png"))
    parser.add_argument("--compare-kernels", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.compare_kernels:
        compare_kernels(args.compare_kernels)
        return
    if args.steps < 10:
        parser.error(f"--steps is {args.steps}: give at least 10")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train_data, test_data = load_data(device)
    torch.manual_seed(args.seed)
    baseline = build_model().to(device)
    model = copy.deepcopy(baseline)
    print(pk.convert_to_int8(model))
    print(f"Device: {device}. int8 backend: {pk.int8_backend_for(device)}.", flush=True)

    runs = {"fp32": (baseline, torch.float32), "int8 + fp16": (model, torch.float16)}
    histories = {
        title: train(net, train_data, dtype, args.steps, args.seed, title)
        for title, (net, dtype) in runs.items()
    }
    if device.type == "cpu":
        run_interpreter(model)
    pk.convert_int8_model_to_inference_mode(model)

    print(f"\n{'':12} {'accuracy':>8} {'skipped steps':>14} {'size':>9}")
    for title, (net, _) in runs.items():
        size = sum(tensor.nbytes for tensor in net.state_dict().values()) / 1000
        skips = len(skipped_steps(histories[title]))
        print(f"{title:12} {accuracy(net, test_data):8.1%} {skips:14} {size:6.0f} kB")
    plot(histories, args.plot)
    print(f"\nPlot: {args.plot}")


if __name__ == "__main__":
    main()
