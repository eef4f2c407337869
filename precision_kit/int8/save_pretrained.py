"""Makes transformers' `save_pretrained` write a folder that cannot be mistaken for a float model's.

Left alone, it would write the codes under names that `from_pretrained` ignores, and that would then give
random weights. A layer does not know which model holds it, and a program need not import our integration
to save one. So the method is wrapped, once an inference layer exists. Other models pass straight through.
"""

import contextlib
import functools
import inspect
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from precision_kit._modules import imported_class
from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.pretrained_format import READER_NOTE, Description, StoredLayer, is_ours
from precision_kit.int8.state_dict import INPUT_SCALE, placeholder


@functools.cache
def watch_for_transformers() -> None:
    """Wrap `save_pretrained` now, or when the first model is built after transformers has been imported."""
    if not _wrap_if_imported():

        def on_new_child(*_: object) -> None:
            _wrap_if_imported()

        register_module_module_registration_hook(on_new_child)


def _wrap_if_imported() -> bool:
    return any(map(_wrap, imported_class("transformers.modeling_utils", "PreTrainedModel")))


@functools.cache
def _wrap(model_class: Any) -> bool:
    original = model_class.save_pretrained

    @functools.wraps(original)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        modules = model.named_modules(remove_duplicate=False)
        layers = {name: module for name, module in modules if isinstance(module, Int8Layer)}
        _forget_descriptions(model)
        if not any(layer._inference_weights for layer in layers.values()):
            _forget_quantization(model)
        elif not getattr(model, "_hf_peft_config_loaded", False):  # With adapters, it saves only those.
            return _save(original, inspect.signature(original).bind(model, *args, **kwargs), model, layers)
        return original(model, *args, **kwargs)

    model_class.save_pretrained = save_pretrained
    return True


def _forget_quantization(model: Any) -> None:
    """After `convert_to_float`, the model must no longer say that it is stored in int8."""
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and is_ours(quantizer.quantization_config):
        quantizer.remove_quantization_config(model)
    if is_ours(getattr(model.config, "quantization_config", None)):
        del model.config.quantization_config


def _forget_descriptions(model: Any) -> None:
    """A part that was saved alone left its description in its config, and the whole model's includes that."""
    for module in model.modules():
        config: Any = vars(module).get("config")
        if config is not model.config and is_ours(getattr(config, "quantization_config", None)):
            del config.quantization_config


def _save(original: Any, call: inspect.BoundArguments, model: Any, layers: Mapping[str, Int8Layer]) -> Any:
    options = call.arguments
    if not hasattr(model, "should_save_on_this_rank"):
        raise RuntimeError(
            "This release of transformers is too old to save an int8 model: "
            "run pip install -U transformers, or use save_int8."
        )
    if options.get("distributed_checkpoint"):
        raise ValueError("An int8 inference model is not sharded: leave out distributed_checkpoint=True.")
    if (other := getattr(model.config, "quantization_config", None)) and not is_ours(other):
        raise ValueError(
            "The model has int8 layers, and its config has the quantization_config of another library. A "
            "folder can name only one: use save_int8, or delete model.config.quantization_config if it is "
            "stale."
        )
    own = model.state_dict()
    state = dict(own if options.get("state_dict") is None else options["state_dict"])
    buffers = {
        name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name not in own
    }
    state |= {name: buffer.clone() for name, buffer in buffers.items()}
    seen: set[nn.Module] = set()
    for name, layer in layers.items():
        for matrix, quantized in layer._quantized().items() if layer._inference_weights else ():
            state[f"{name}.{matrix}"] = placeholder(layer.int8_original_dtype)
            for key in quantized.entries(f"{name}.{matrix}"):
                if key not in state:
                    raise ValueError(f"state_dict lacks {key}: pass the state dict of this int8 model.")
                if layer in seen:  # safetensors refuses two names for one tensor.
                    state[key] = state[key].clone()
        seen.add(layer)

    description = Description({name: _describe(layer) for name, layer in layers.items()}, list(buffers))
    model.config.quantization_config = description.to_json()
    # The original format splits, joins and renames float weights, by rules that do not fit codes.
    options.update(state_dict=state, save_original_format=False)
    finish = functools.partial(_finish, Path(options["save_directory"]), options.get("variant"))
    upload = model._upload_modified_files

    def finish_and_upload(*args: Any, **kwargs: Any) -> Any:
        finish()
        return upload(*args, **kwargs)

    # A quantizer would replace the state dict, and `load_int8` needs every tensor.
    with _attributes(
        model, hf_quantizer=None, _keys_to_ignore_on_save=None, _upload_modified_files=finish_and_upload
    ):
        result = original(*call.args, **call.kwargs)
    if model.should_save_on_this_rank(options.get("is_main_process", True)):
        finish()
    return result


def _describe(layer: Int8Layer) -> StoredLayer:
    shapes = layer._shapes(layer)
    calibrated = [name for name in shapes if name + INPUT_SCALE in layer._buffers]
    dtype = layer._weight(next(iter(shapes))).dtype
    return StoredLayer(layer.int8_config, dtype, shapes, calibrated, bool(layer._inference_weights))


def _finish(folder: Path, variant: str | None) -> None:
    # transformers drops this key from each config that it saves, so it is added to the file.
    config = json.loads((folder / "config.json").read_bytes()) | {"transformers_weights": READER_NOTE}
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    # It deletes the shards of an earlier save, but not its single file, which it prefers to the new shards.
    stem = "model" if variant is None else f"model.{variant}"
    if any(path.name.startswith(f"{stem}-00001-of-") for path in folder.glob("*.safetensors")):
        (folder / f"{stem}.safetensors").unlink(missing_ok=True)


@contextlib.contextmanager
def _attributes(model: nn.Module, **values: object) -> Iterator[None]:
    before = {name: vars(model)[name] for name in values if name in vars(model)}
    vars(model).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(model)[name]
        vars(model).update(before)
