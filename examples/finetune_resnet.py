"""Fine-tune a pretrained ResNet-18 with frozen BatchNorm under mixed precision, and draw its feature maps.

    python examples/finetune_resnet.py                  # scikit-learn's handwritten digits
    python examples/finetune_resnet.py --data pets/     # your own images, in one folder per class

It needs the `examples` extra, and downloads 47 MB of weights on the first run.
"""

import argparse
from pathlib import Path

import timm
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split
from torchvision import datasets, transforms

import precision_kit as pk

STAGES = ["act1", "layer1", "layer2", "layer3", "layer4"]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
normalize = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="a folder with one subfolder of images per class")
    parser.add_argument("--size", type=int, help="image side in pixels (digits: 64, your images: 224)")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument(
        "--dtype", choices=["float16", "bfloat16", "float32"], help="default: float16 on a GPU, else bfloat16"
    )
    parser.add_argument("--stages", type=int, nargs="+", default=[0, 1, 2], help=f"indices into {STAGES}")
    parser.add_argument("--no-pretrained", action="store_true", help="start from random weights")
    parser.add_argument("--output", type=Path, default=Path("outputs/feature_maps.png"))
    return parser.parse_args()


def load_images(folder: Path | None, size: int | None) -> tuple[Dataset, list[str]]:
    """RGB images from 0 to 1 with their labels, and the class names."""
    if folder is None:
        digits = load_digits()
        pixels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
        images = F.interpolate(pixels, size or 64, mode="bilinear").expand(-1, 3, -1, -1)
        return TensorDataset(images, torch.tensor(digits.target)), list("0123456789")
    crop = [transforms.Resize(size or 224), transforms.CenterCrop(size or 224), transforms.ToTensor()]
    dataset = datasets.ImageFolder(folder, transforms.Compose(crop))
    return dataset, dataset.classes


@torch.no_grad()
def accuracy(model: nn.Module, optimizer: pk.AmpOptimizer, loader: DataLoader) -> float:
    model.eval()
    correct = pk.SmoothedValue()
    for batch in loader:
        images, labels = pk.move_to_device(batch, DEVICE)
        with optimizer.autocast():
            correct.update((model(normalize(images)).argmax(1) == labels).float().mean(), n=len(labels))
    return correct.global_avg


def draw(image: Tensor, features: dict[str, Tensor], title: str, path: Path, columns: int = 6) -> None:
    """One row per stage: the image, then the channels that vary most across it."""
    figure = Figure(figsize=(1.5 * (columns + 1), 1.6 * len(features) + 0.4), layout="constrained")
    figure.suptitle(title)
    rows = figure.subplots(len(features), columns + 1, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for (first, *others), (name, (maps,)) in zip(rows, features.items(), strict=True):
        first.imshow(image.permute(1, 2, 0))
        first.set_ylabel(f"{name}\n{' x '.join(map(str, maps.shape))}")
        channels = maps.var(dim=(1, 2), correction=0).topk(columns).indices.tolist()
        for axes, channel in zip(others, channels, strict=True):
            axes.imshow(maps[channel], cmap="magma")
            axes.set_title(f"channel {channel}", fontsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    args = parse_arguments()
    pk.feature_take_indices(len(STAGES), args.stages)  # A bad index should fail before the training does.
    torch.manual_seed(0)
    dataset, classes = load_images(args.data, args.size)
    held_out = max(1, len(dataset) // 5)
    train_set, test_set = random_split(dataset, [len(dataset) - held_out, held_out])
    train_loader = DataLoader(train_set, args.batch_size, shuffle=True, pin_memory=DEVICE.type == "cuda")
    test_loader = DataLoader(test_set, args.batch_size)

    model = timm.create_model("resnet18.a1_in1k", pretrained=not args.no_pretrained, num_classes=len(classes))
    pk.freeze_batch_norm_2d(model).to(DEVICE, memory_format=torch.channels_last)
    dtype = args.dtype or ("float16" if DEVICE.type == "cuda" else "bfloat16")
    adamw = torch.optim.AdamW(model.parameters(), args.lr, fused=True)
    optimizer = pk.AmpOptimizer(adamw, model, dtype=getattr(torch, dtype), max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(train_loader))
    print(f"Training {pk.count_parameters(model):,} weights on {len(train_set):,} images: {dtype}, {DEVICE}")

    for epoch in range(1, args.epochs + 1):
        model.train()
        metrics = pk.MetricLogger(delimiter="  ")
        for batch in metrics.log_every(train_loader, 15, f"Epoch {epoch}"):
            images, labels = pk.move_to_device(batch, DEVICE)
            with optimizer.autocast():
                loss = F.cross_entropy(model(normalize(images)), labels)
            optimizer.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            metrics.update(loss=loss, grad_norm=optimizer.grad_norm)
        print(f"Accuracy on {held_out} held-out images: {accuracy(model, optimizer, test_loader):.1%}")

    image, label = test_set[0]
    with pk.capture_features(model, STAGES, args.stages) as features, torch.no_grad(), optimizer.autocast():
        guess = model(normalize(image[None].to(DEVICE))).argmax()
    title = f"Label {classes[label]}, predicted {classes[guess]}"
    draw(image, pk.move_to_cpu(features), title, args.output)
    print(f"Drew {', '.join(features)} in {args.output}")


if __name__ == "__main__":
    main()
