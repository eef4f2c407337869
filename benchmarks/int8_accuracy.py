"""How far each int8 method moves a pretrained model's predictions from those of fp32.

    python benchmarks/int8_accuracy.py [MODEL ...]

Every method converts the same layers: those that `convert_to_int8` chooses. The models come from the
model hub. The text is Python's language reference, and the photographs ship with scikit-learn and matplotlib.
Calibration sees other data: the licence that comes with Python, or a third photograph.
ResNet-50 gets a table of its own, since only `convolutions=True` converts any of it.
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
RESNET = "ResNet-50"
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


def image_inputs(transform):
    """Two photographs, each whole and in nine overlapping parts, and a third to calibrate on."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image
    from sklearn.datasets import load_sample_images

    crops = []
    for photo in map(Image.fromarray, load_sample_images().images):
        x, y = photo.width // 4, photo.height // 4
        boxes = [(i * x, j * y, (i + 2) * x, (j + 2) * y) for i in range(3) for j in range(3)]
        crops += [photo, *map(photo.crop, boxes)]
    pixels = torch.stack([*map(transform, [*crops, Image.open(get_sample_data("grace_hopper.jpg"))])])
    return pixels[:-1], torch.ones(len(crops), dtype=torch.bool), pixels[-1:]


def load(label):
    """The fp32 model, its inputs, which of them are scored, and the calibration's input."""
    if label == RESNET:
        import timm

        model = timm.create_model("resnet50.a1_in1k", pretrained=True)
        return model, *image_inputs(timm.data.create_transform(**timm.data.resolve_model_data_config(model)))
    hub_name, auto_class = MODELS[label]
    model = getattr(transformers, auto_class).from_pretrained(hub_name, dtype=torch.float32)
    if label != "ViT":
        return model, *text_inputs(hub_name, label == "BERT")
    processor = transformers.AutoImageProcessor.from_pretrained(hub_name)
    return model, *image_inputs(lambda image: processor(image, return_tensors="pt").pixel_values[0])


def as_linears(model, names):
    """The peers know only nn.Linear, so GPT-2's Conv1D layers become that."""
    for name in names:
        if not isinstance(old := model.get_submodule(name), nn.Linear):
            new = nn.Linear(*old.weight.shape)
            new.load_state_dict({"weight": old.weight.t(), "bias": old.bias})
            model.set_submodule(name, new)


def with_ours(model, names, calibrate=None, **recipe):
    pk.convert_to_int8(model, include=names, convolutions=True, config=pk.Int8Config(**recipe))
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
    'precision_kit, `rotate="convrot"`': functools.partial(with_ours, rotate="convrot"),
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
    """The column's title, and each method's mean KL divergence from fp32 with its standard error."""
    original, inputs, scored, other = load(label)

    def predict(model):
        output = model.eval()(inputs.to(next(model.parameters()).dtype) if label == RESNET else inputs)
        return getattr(output, "logits", output)[scored].float().log_softmax(-1)

    expected, cells = predict(original), {}
    names = pk.convert_to_int8(copy.deepcopy(original), convolutions=label == RESNET).converted
    calibrated = functools.partial(with_ours, calibrate=lambda model: model(other))
    for method, convert in {CALIBRATED: calibrated, **METHODS}.items():
        if label == RESNET and method.startswith(("torchao", "bitsandbytes")):
            continue
        convert(model := copy.deepcopy(original), names)
        terms = F.kl_div(predict(model), expected, log_target=True, reduction="none").sum(1)
        cells[method] = f"{terms.mean():.5f} ±{terms.std() / terms.mean() / len(terms) ** 0.5:.0%}"
    return f"{label} ({len(names)} layers)", cells


def print_table(labels):
    titles, columns = zip(*map(measure, labels), strict=True)
    rows = [["Mean KL from fp32, nats", *titles], ["---"] * (len(titles) + 1)]
    rows += [[method, *(column[method] for column in columns)] for method in columns[0]]
    print("".join(f"| {' | '.join(row)} |\n" for row in rows), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*MODELS, RESNET]
    parser.add_argument("models", nargs="*", default=known, help=f"any of {', '.join(known)}")
    labels = parser.parse_args().models
    if unknown := set(labels) - set(known):
        parser.error(f"unknown model {unknown.pop()!r}: choose from {', '.join(known)}")
    warnings.filterwarnings("ignore", "MatMul8bitLt")
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    for table in ([label for label in labels if label != RESNET], set(labels) & {RESNET}):
        if table:
            print_table(table)


if __name__ == "__main__":
    main()
