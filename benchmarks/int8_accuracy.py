"""How far each int8 method moves a pretrained model's predictions from those of fp32.

    python benchmarks/int8_accuracy.py [MODEL ...]

Every method converts the same layers: those that `convert_to_int8` chooses. The models come from the
model hub. The text is Python's language reference, and the photographs ship with scikit-learn and matplotlib.
Calibration sees other data: the licence that comes with Python, or an icon that ships with matplotlib.
"""

import argparse
import copy
import functools
import logging
import sysconfig
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import precision_kit as pk

MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "BERT": ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
    "ViT": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
}
TOPICS = ("execmodel", "objects", "exceptions", "import")  # 256 tokens of each.


def text_inputs(hub_name, masked):
    """The tokens, which of them are scored, and 512 tokens of another kind of text to calibrate on."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_name)
    licence = Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text(encoding="utf-8")
    texts = [*(topics[name] for name in TOPICS), licence, licence[len(licence) // 2 :]]
    texts = [" ".join(text.split()) for text in texts]
    tokens = torch.tensor(tokenizer(texts, max_length=256, truncation=True).input_ids)
    scored = torch.ones_like(tokens, dtype=torch.bool)
    if masked:
        tokens[:, 3:-1:7] = tokenizer.mask_token_id
        scored = tokens == tokenizer.mask_token_id
    return tokens[:-2], scored[:-2], tokens[-2:]


def image_inputs(hub_name):
    """Three photographs, each whole and in four overlapping corners, and an image to calibrate on."""
    from matplotlib.cbook import get_sample_data
    from matplotlib.image import imread
    from sklearn.datasets import load_sample_images

    crops = []
    for photo in (*load_sample_images().images, imread(get_sample_data("grace_hopper.jpg"))):
        height, width = (size * 2 // 3 for size in photo.shape[:2])
        rows, columns = (slice(height), slice(-height, None)), (slice(width), slice(-width, None))
        crops += [photo.copy(), *(photo[row, column].copy() for row in rows for column in columns)]
    other = (imread(get_sample_data("Minduka_Present_Blue_Pack.png"))[..., :3] * 255).astype("uint8")
    processor = transformers.AutoImageProcessor.from_pretrained(hub_name)
    pixels = processor([*crops, other], return_tensors="pt").pixel_values
    return pixels[:-1], torch.ones(len(crops), dtype=torch.bool), pixels[-1:]


def as_linears(model, names):
    """The peers know only nn.Linear, so GPT-2's Conv1D layers become that."""
    for name in names:
        if not isinstance(old := model.get_submodule(name), nn.Linear):
            new = nn.Linear(*old.weight.shape)
            new.load_state_dict({"weight": old.weight.t(), "bias": old.bias})
            model.set_submodule(name, new)


def with_ours(model, names, calibrate=None, **recipe):
    pk.convert_to_int8(model, include=names, config=pk.Int8Config(**recipe))
    pk.convert_int8_model_to_inference_mode(model, calibrate=calibrate)


def with_torchao(model, names, config):
    import torchao.quantization as ao

    as_linears(model, names)
    ao.quantize_(model, getattr(ao, config)(), filter_fn=lambda module, name: name in names)
    if any(type(model.get_submodule(name).weight) is nn.Parameter for name in names):
        raise RuntimeError("torchao left a layer in float.")


def with_torchao_fp8(model, names):
    """torchao's e4m3 rounding of both operands, with a scale for each row. Its fp8 product needs a GPU."""
    from torchao.quantization import Float8Tensor, PerRow

    def rounded(tensor):
        return Float8Tensor.from_hp(tensor, granularity=PerRow()).dequantize()

    as_linears(model, names)
    for layer in map(model.get_submodule, names):
        layer.weight.copy_(rounded(layer.weight))
        layer.register_forward_pre_hook(lambda layer, args: rounded(args[0]))


def with_bitsandbytes(model, names, threshold):
    from bitsandbytes.nn import Linear8bitLt

    as_linears(model, names)
    for name in names:
        old = model.get_submodule(name)
        new = Linear8bitLt(*old.weight.shape[::-1], old.bias is not None, False, threshold)
        new.load_state_dict(old.state_dict())
        model.set_submodule(name, new.to("cpu"))  # The move quantizes it.


CALIBRATED = "precision_kit, with `calibrate`"
METHODS = {
    "precision_kit": with_ours,
    "precision_kit, `rotate=False` (plain row-wise)": functools.partial(with_ours, rotate=False),
    "precision_kit, SwitchBack's recipe": functools.partial(with_ours, rotate=False, weight_scale="tensor"),
    "torchao, int8 activations and weights": functools.partial(
        with_torchao, config="Int8DynamicActivationInt8WeightConfig"
    ),
    "torchao, fp8 activations and weights": with_torchao_fp8,
    "bitsandbytes, threshold 0": functools.partial(with_bitsandbytes, threshold=0.0),
    "bitsandbytes, threshold 6 (outliers in float)": functools.partial(with_bitsandbytes, threshold=6.0),
    "torchao, int8 weights only (products in float)": functools.partial(
        with_torchao, config="Int8WeightOnlyConfig"
    ),
    "`model.bfloat16()` (no quantization)": lambda model, names: model.bfloat16(),
}


@torch.no_grad()
def measure(label):
    """The number of layers, and each method's mean KL divergence from fp32."""
    hub_name, auto_class = MODELS[label]
    original = getattr(transformers, auto_class).from_pretrained(hub_name, dtype=torch.float32)
    inputs, scored, other = (
        image_inputs(hub_name) if label == "ViT" else text_inputs(hub_name, label == "BERT")
    )

    def predict(model):
        return model.eval()(inputs).logits[scored].float().log_softmax(-1)

    expected, names = predict(original), pk.convert_to_int8(copy.deepcopy(original)).converted
    calibrated, divergences = functools.partial(with_ours, calibrate=lambda model: model(other)), {}
    for method, convert in {CALIBRATED: calibrated, **METHODS}.items():
        convert(model := copy.deepcopy(original), names)
        terms = F.kl_div(predict(model), expected, log_target=True, reduction="none")
        divergences[method] = terms.sum(1).mean().item()
    return len(names), divergences


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"any of {', '.join(MODELS)}")
    labels = parser.parse_args().models
    if unknown := set(labels) - set(MODELS):
        parser.error(f"unknown model {unknown.pop()!r}: choose from {', '.join(MODELS)}")
    warnings.filterwarnings("ignore", "MatMul8bitLt")
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    counts, columns = zip(*map(measure, labels), strict=True)
    rows = [["Mean KL from fp32, nats", *(f"{a} ({b} layers)" for a, b in zip(labels, counts, strict=True))]]
    rows += [["---"] * len(rows[0])]
    rows += [[method, *(f"{column[method]:.5f}" for column in columns)] for method in columns[0]]
    ours, row_wise = list(METHODS)[:2]
    rows += [["Plain row-wise over precision_kit", *(f"{c[row_wise] / c[ours]:.1f}x" for c in columns)]]
    rows += [["Without `calibrate` over with it", *(f"{c[ours] / c[CALIBRATED]:.1f}x" for c in columns)]]
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
