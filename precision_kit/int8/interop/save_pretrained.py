"""Makes transformers' `save_pretrained` describe a model's int8 layers, so that `from_pretrained` opens it.

A layer does not know which model holds it, and a program need not import our integration to save one. So
the method is wrapped. Models without inference layers pass straight through.
"""

import contextlib
import functools
import inspect
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from precision_kit.int8.files.description import READER_NOTE, Description, StoredLayer, is_ours
from precision_kit.int8.files.ranks import expert_ranks
from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.layers.codes import placeholder

_LONG_AGO = 10**9  # A time that every file system can store.


@functools.cache
def wrap_save_pretrained(model_class: Any) -> None:
    original = model_class.save_pretrained

    @functools.wraps(original)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        modules = model.named_modules(remove_duplicate=False)
        layers = {name: module for name, module in modules if isinstance(module, Int8Layer)}
        coded = any(layer.is_inference for layer in layers.values())
        _forget_descriptions(model, coded)
        if coded and not getattr(model, "_hf_peft_config_loaded", False):  # Then it saves only adapters.
            return _save(original, inspect.signature(original).bind(model, *args, **kwargs), model, layers)
        return original(model, *args, **kwargs)

    model_class.save_pretrained = save_pretrained


def _forget_descriptions(model: Any, coded: bool) -> None:
    """Drop what an earlier save or load left in the config of a part, or of a model that is float again."""
    quantizer = getattr(model, "hf_quantizer", None)
    if not coded and quantizer is not None and is_ours(quantizer.quantization_config):
        quantizer.remove_quantization_config(model)
    for module in model.modules():
        config: Any = vars(module).get("config")
        if not (coded and config is model.config) and is_ours(getattr(config, "quantization_config", None)):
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
    if expert_ranks(model):
        raise ValueError(
            "The model's experts are spread over several ranks, and save_pretrained writes only one rank's. "
            "Call save_int8 on every rank, each with a path of its own."
        )
    if (other := getattr(model.config, "quantization_config", None)) and not is_ours(other):
        raise ValueError(
            "The model has int8 layers, and its config has the quantization_config of another library. A "
            "folder can name only one: use save_int8, or delete model.config.quantization_config if it is "
            "stale."
        )
    own = model.state_dict()
    state = dict(own if options.get("state_dict") is None else options["state_dict"])
    buffers = {name: t for name, t in model.named_buffers(remove_duplicate=False) if name not in own}
    state |= {name: buffer.clone() for name, buffer in buffers.items()}
    seen: set[nn.Module] = set()
    for name, layer in layers.items():
        for matrix, quantized in layer.quantized_matrices().items() if layer.is_inference else ():
            state[f"{name}.{matrix}"] = placeholder(layer.int8_original_dtype, quantized.codes.device)
            for key in quantized.entries(f"{name}.{matrix}"):
                if key not in state:
                    raise ValueError(f"state_dict lacks {key}: pass the state dict of this int8 model.")
                if layer in seen:  # safetensors refuses two names for one tensor.
                    state[key] = state[key].clone()
        seen.add(layer)

    description = Description({name: StoredLayer.of(layer) for name, layer in layers.items()}, list(buffers))
    model.config.quantization_config = description.to_json()
    # The original format splits, joins and renames float weights, by rules that do not fit codes.
    options.update(state_dict=state, save_original_format=False)
    folder, variant = Path(options["save_directory"]), f".{v}" if (v := options.get("variant")) else ""
    index = folder / f"model.safetensors.index{variant}.json"
    saves = model.should_save_on_this_rank(options.get("is_main_process", True))
    if saves and index.exists():
        os.utime(index, (_LONG_AGO, _LONG_AGO))  # So that `_finish` can tell whether this save wrote it.
    finish = functools.partial(_finish, index, folder / f"model{variant}.safetensors")
    upload = model._upload_modified_files

    def finish_and_upload(*args: Any, **kwargs: Any) -> Any:
        finish()
        return upload(*args, **kwargs)

    # A quantizer would replace the state dict, and `load_int8` needs every tensor.
    with _attributes(
        model, hf_quantizer=None, _keys_to_ignore_on_save=None, _upload_modified_files=finish_and_upload
    ):
        result = original(*call.args, **call.kwargs)
    if saves:
        finish()
    return result


def _finish(index: Path, single_file: Path) -> None:
    # transformers drops this key from each config that it saves, so it is added to the file.
    path = index.with_name("config.json")
    config = json.loads(path.read_bytes()) | {"transformers_weights": READER_NOTE}
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    # It deletes the shards of an earlier save, but not its single file, which it prefers to the new shards.
    if index.exists() and index.stat().st_mtime > _LONG_AGO:
        single_file.unlink(missing_ok=True)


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
