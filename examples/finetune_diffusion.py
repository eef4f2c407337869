"""Train a LoRA on a diffusion transformer from one of ComfyUI's int8 files, merge it, and serve the result.

    python examples/finetune_diffusion.py

A tiny Flux first learns to draw digits, and is saved in that format. The LoRA then teaches it to draw them
upside down, once in int8 and once in float. It needs the `diffusers` and `examples` extras, and no download.
"""

import argparse
from pathlib import Path

import torch
from diffusers import ComfyQuantizationConfig, FluxTransformer2DModel
from peft import LoraConfig
from sklearn.datasets import load_digits
from torch import Tensor, nn

import precision_kit as pk

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RECIPE = pk.Int8Config(rotate="convrot")


def flow_loss(model: nn.Module, images: Tensor, labels: Tensor, seed: int, batch_size: int) -> Tensor:
    """Flow matching on a random batch. Each 2x2 patch is a token, and the label is the prompt."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(len(images), (batch_size,), generator=generator)
    clean = nn.functional.unfold(images[rows, None], 2, stride=2).mT
    noise, time = torch.randn(clean.shape, generator=generator), torch.rand(batch_size, generator=generator)
    prompt = nn.functional.one_hot(labels[rows], 16)
    inputs = {
        "hidden_states": clean.lerp(noise, time[:, None, None]),
        "encoder_hidden_states": prompt[:, None],
        "pooled_projections": prompt,
        "timestep": time,
        "img_ids": torch.cartesian_prod(torch.arange(1), torch.arange(4), torch.arange(4)),
        "txt_ids": torch.zeros(1, 3),
    }
    velocity = model(**{name: value.to(DEVICE, model.dtype) for name, value in inputs.items()}).sample
    return nn.functional.mse_loss(velocity.float(), (noise - clean).to(DEVICE))


def train(model: nn.Module, images: Tensor, labels: Tensor, steps: int) -> list[float]:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    losses = []
    for step in range(steps):
        loss = flow_loss(model, images, labels, seed=step + 1, batch_size=32)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def add_lora(model: FluxTransformer2DModel) -> None:
    torch.manual_seed(1)
    targets = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2", "proj_mlp"]
    model.add_adapter(LoraConfig(r=8, lora_alpha=8, target_modules=targets))


def open_in_diffusers(path: Path) -> FluxTransformer2DModel:
    config = ComfyQuantizationConfig(compute_dtype=torch.bfloat16)
    return FluxTransformer2DModel.from_single_file(
        str(path), config=str(path.parent), quantization_config=config, device=DEVICE
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=100, help="for each of the three runs")
    parser.add_argument("--output", type=Path, default=Path("outputs/flux-digits"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float() / 8 - 1, torch.tensor(digits.target)
    upside_down = images.flip(1)

    @torch.no_grad()
    def show_loss(label: str, model: nn.Module) -> None:
        print(f"{label}: {flow_loss(model, upside_down, labels, seed=0, batch_size=256):.4f}")

    # A stand-in for a published model and its int8 file.
    torch.manual_seed(0)
    original = FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=32, num_attention_heads=2,
        joint_attention_dim=16, pooled_projection_dim=16, axes_dims_rope=(8, 12, 12),
    ).to(DEVICE)  # fmt: skip
    train(original, images, labels, args.steps)
    original.save_config(args.output)
    pk.convert_to_int8(original, config=RECIPE, include="*transformer_blocks.*")
    pk.save_int8(original, args.output / "base.safetensors", format="comfy")
    pk.convert_to_float(original)  # Training layers kept their float weights, so this loses nothing.

    model = open_in_diffusers(args.output / "base.safetensors")
    show_loss("Loss before", model)
    layers = pk.convert_to_int8(model).converted
    add_lora(model.float())  # The codes stay as they are. All else trains in fp32, as the float run does.
    add_lora(original)
    curves = [train(each, upside_down, labels, args.steps) for each in (original, model)]
    print("Step  Float   Int8")
    for step in range(0, args.steps, max(args.steps // 10, 1)):
        print(f"{step:4} {curves[0][step]:.4f} {curves[1][step]:.4f}")
    show_loss("Loss with the float LoRA", original)
    show_loss("Loss with the int8 LoRA", model)

    # Only the layers with an adapter are rounded again. The others keep the file's codes.
    for name in layers:
        if hasattr(layer := model.get_submodule(name), "base_layer"):
            pk.convert_to_float(layer)
    model.fuse_lora()
    model.unload_lora()
    pk.convert_to_int8(model, config=RECIPE, include=layers)
    pk.save_int8(model, args.output / "merged.safetensors", format="comfy")
    show_loss("Loss merged, served by diffusers", open_in_diffusers(args.output / "merged.safetensors"))


if __name__ == "__main__":
    main()
