"""Pretrained models by name, and the inputs on which the model suite runs them."""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

DEFAULT_MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-bert/bert-base-uncased",
    "google/vit-base-patch16-224",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "timm/resnet50.a1_in1k",
)
DECODED_TOKENS = 8

_SAMPLES = 4  # The error is taken over at least this many texts or images.
_SMALL = 50e6  # On a CPU, a batch or a training step of a model with more parameters takes too long.


class Workload(NamedTuple):
    """A job for a model. The first of its `inputs` is timed, and the error is taken over them all."""

    label: str
    job: Literal["forward", "decoding", "training"]
    inputs: tuple[Tensor, ...]


class FirstOutput(nn.Module):
    """A transformers model as a function of one tensor: its logits, or else its last hidden state."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        options: dict[str, Any] = {"use_cache": False} if self.inner.can_generate() else {}
        if self.inner.config.is_encoder_decoder:
            options["decoder_input_ids"] = x
        elif "logits_to_keep" in inspect.signature(self.inner.forward).parameters:
            options["logits_to_keep"] = _SAMPLES  # A prefill needs only the last token's.
        return self.inner(x, **options)[0]


def _photographs(count: int, size: tuple[int, int], mean: Any, std: Any) -> Tensor:
    """Square crops of scikit-learn's two photographs, normalised for a model."""
    from sklearn.datasets import load_sample_images

    images = torch.stack([torch.tensor(image) for image in load_sample_images().images]).permute(0, 3, 1, 2)
    crops = torch.cat([images[..., left : left + images.shape[2]] for left in (0, 200)]) / 255
    crops = nn.functional.interpolate(crops, size, mode="bilinear", antialias=True)
    crops = crops[:, torch.arange(len(mean)) % 3]
    crops = (crops - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
    return crops[torch.arange(count) % len(crops)]


def _image_workloads(gpu: bool, size: tuple[int, int], mean: Any, std: Any) -> list[Workload]:
    batch = 64 if gpu else 1
    images = _photographs(max(batch, _SAMPLES), size, mean, std).contiguous(memory_format=torch.channels_last)
    return [Workload(f"{batch} x {size[0]} x {size[1]} pixels", "forward", images.split(batch))]


def _text_workloads(name: str, model: Any, gpu: bool) -> Iterator[Workload]:
    import transformers
    from transformers.utils import has_file

    config = model.config.get_text_config()
    generates = model.can_generate() and not config.is_encoder_decoder
    length, limit = 256 if generates else 128, getattr(config, "max_position_embeddings", None) or 0
    length = limit if 0 < limit < length else length
    rows, unit = 64 if gpu else 16, "tokens"
    if any(has_file(name, file) for file in ("tokenizer.json", "tokenizer_config.json")):
        # Python's own manual is English prose that is on every machine.
        tokenizer, text = transformers.AutoTokenizer.from_pretrained(name), "\n".join(topics.values())
        pieces = [text[start : start + 4000] for start in range(0, rows * 4000, 4000)]
        ids = tokenizer(pieces, truncation=True, max_length=length, return_tensors="pt").input_ids
    else:
        ids, unit = torch.randint(config.vocab_size, (rows, length)), "random tokens"

    if generates:
        prompts = ids[:16].split(8 if gpu else 1)  # Each gives only a few logits, whose error varies much.
        yield Workload(f"prefill of {len(prompts[0])} x {length} {unit}", "forward", prompts)
        yield Workload(f"decoding {DECODED_TOKENS} {unit}", "decoding", (ids[:1, : 64 + DECODED_TOKENS],))
        return
    yield Workload(f"1 x {length} {unit}", "forward", ids[:_SAMPLES].split(1))
    if gpu or model.num_parameters() < _SMALL:
        yield Workload(f"{rows} x {length} {unit}", "forward", (ids,))
        yield Workload(f"a training step on {rows // 2} x {length} {unit}", "training", (ids[: rows // 2],))


def _from_timm(name: str, gpu: bool) -> tuple[nn.Module, list[Workload]]:
    import timm

    model = timm.create_model(name, pretrained=True)
    data = timm.data.resolve_model_data_config(model)
    return model, _image_workloads(gpu, data["input_size"][1:], data["mean"], data["std"])


def _from_transformers(name: str, gpu: bool) -> tuple[nn.Module, list[Workload]]:
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    saved_as = (config.architectures or [""])[0]
    is_served = not saved_as.endswith(("ForMaskedLM", "ForPreTraining"))  # Nobody serves those heads.
    kind = getattr(transformers, saved_as if is_served else "", transformers.AutoModel)
    model = kind.from_pretrained(name, dtype=torch.float32)
    if model.main_input_name == "input_ids":
        return FirstOutput(model), list(_text_workloads(name, model, gpu))
    if model.main_input_name != "pixel_values" or config.is_encoder_decoder:
        raise ValueError(
            f"{saved_as or name} is no model of text or of images, which are all that this runs."
        )
    size, channels = getattr(config, "image_size", 224), getattr(config, "num_channels", 3)
    size = (size, size) if isinstance(size, int) else tuple(size)
    return FirstOutput(model), _image_workloads(gpu, size, [0.5] * channels, [0.5] * channels)


def load(name: str, gpu: bool) -> tuple[nn.Module, list[Workload]]:
    """The fp32 model of a hub name, a timm name or a folder, on the CPU, and the jobs that suit it."""
    torch.manual_seed(0)
    folder = Path(name).expanduser()
    if folder.is_dir():
        is_timm = "pretrained_cfg" in json.loads((folder / "config.json").read_bytes())
        model, jobs = (
            _from_timm(f"local-dir:{folder}", gpu) if is_timm else _from_transformers(str(folder), gpu)
        )
    elif folder.exists() or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"{name} is no folder: give the one that holds the model's config.json.")
    elif name.startswith("timm/"):
        model, jobs = _from_timm(f"hf-hub:{name}", gpu)
    else:
        model, jobs = (_from_timm if _is_timm_name(name) else _from_transformers)(name, gpu)
    return nn.utils.convert_conv2d_weight_memory_format(model.eval(), torch.channels_last), jobs


def _is_timm_name(name: str) -> bool:
    try:
        import timm
    except ImportError:
        return False
    return name.startswith(("hf-hub:", "local-dir:")) or timm.is_model(name)
