"""Export distilgpt2 and a ViT in int8 to ONNX, and compare onnxruntime with PyTorch at other input sizes.

A value that lies halfway between two codes may round either way, and later layers spread that difference.
So each layer is also compared alone, with PyTorch's layer given the input that it had in onnxruntime.
"""

from pydoc_data.topics import topics

import onnxruntime
import torch
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

import precision_kit as pk
from precision_kit.int8.conversion.convert import int8_layers


class WithLayers(nn.Module):
    """Returns the logits, then the input and the output of each int8 layer."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> list[Tensor]:
        seen: dict[nn.Module, list[Tensor]] = {layer: [] for layer in int8_layers(self.model).values()}
        hooks = [m.register_forward_hook(lambda m, args, out: seen[m].extend((args[0], out))) for m in seen]
        logits = self.model(x).logits
        for hook in hooks:
            hook.remove()
        return [logits, *(tensor for pair in seen.values() for tensor in pair)]


def error(actual: Tensor, expected: Tensor, dim: int | None = None) -> Tensor:
    return (actual - expected).norm(dim=dim) / expected.norm(dim=dim)


@torch.no_grad()
def compare(name: str, model: nn.Module, example: Tensor, x: Tensor) -> None:
    in_float = model(x).logits
    pk.convert_to_int8(model, convolutions=True)
    pk.convert_int8_model_to_inference_mode(model)
    sizes = {dim: torch.export.Dim.DYNAMIC for dim in range(x.dim()) if x.shape[dim] != example.shape[dim]}
    proto = torch.onnx.export(
        WithLayers(model).eval(), (example,), dynamic_shapes=(sizes,), verbose=False
    ).model_proto

    def run() -> list[Tensor]:
        session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
        return [torch.from_numpy(y) for y in session.run(None, {session.get_inputs()[0].name: x.numpy()})]

    _, *seen = run()
    layers = zip(int8_layers(model).values(), seen[::2], seen[1::2], strict=True)
    rows = torch.cat(
        [error(out, m(given), 1 if out.dim() == 4 else -1).flatten() for m, given, out in layers]
    )
    del proto.graph.output[1:]  # Now the optimizer is free to fuse anything.
    (logits,), expected = run(), model(x).logits
    print(
        f"{name}: {int((rows > 1e-5).sum())} of {len(rows)} rows of layers differ by more than 1e-5, "
        f"and the worst by {rows.max():.1e}. The logits differ by {error(logits, expected):.1e}. From fp32, "
        f"they differ by {error(logits, in_float):.1e} in onnxruntime "
        f"and {error(expected, in_float):.1e} in PyTorch."
    )


def main() -> None:
    name = "distilbert/distilgpt2"
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(topics["class"]).input_ids[:192]).view(3, 64)
    compare(name, AutoModelForCausalLM.from_pretrained(name, use_cache=False), tokens[:2, :8].clone(), tokens)

    name = "google/vit-base-patch16-224"
    photos = torch.stack([torch.tensor(image) for image in load_sample_images().images]).permute(0, 3, 1, 2)
    crops = torch.cat([photos[..., 100:324, 200:424], photos[:1, :, :224, :224]]).contiguous() / 127.5 - 1
    compare(name, AutoModelForImageClassification.from_pretrained(name), crops[:2], crops)


if __name__ == "__main__":
    main()
