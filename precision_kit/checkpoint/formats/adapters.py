"""peft's adapters. The one named "default" is saved in the folder itself, and any other in a subfolder."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from precision_kit._files import FileError
from precision_kit._files.reader import FileReader
from precision_kit._messages import format_names
from precision_kit._wrappers import ModelNames
from precision_kit.checkpoint.formats.contents import Contents
from precision_kit.checkpoint.formats.meta_clone import meta_clone

ADAPTER_STEM = "adapter_model"
# The settings by which an adapter's output is multiplied. No weight's name or shape shows them.
_SCALES = ("lora_alpha", "alpha", "alpha_pattern", "use_rslora", "scaling")


def _weights_in(folder: Path) -> Path | None:
    files = (folder / f"{ADAPTER_STEM}{suffix}" for suffix in (".safetensors", ".bin"))
    return next(filter(Path.is_file, files), None)


def adapter_files(path: Path, model: Any) -> dict[str, Path]:
    """The file at or under `path` for each of the model's adapters that has one."""
    if not (configs := getattr(model, "peft_config", None)):
        return {}
    if path.is_dir():
        main, found = (
            _weights_in(path),
            {name: file for name in configs if (file := _weights_in(path / name))},
        )
    else:
        main, found = path if path.name.startswith(ADAPTER_STEM) else None, {}
    if main is not None:
        active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
        names = ["default"] if found else [main.parent.name, *active]
        if name := next((name for name in names if name in configs), None):
            found.setdefault(name, main)
    return found


def _check_scale(reader: FileReader, file: Path, name: str, config: Any) -> None:
    if not (path := file.with_name("adapter_config.json")).is_file():
        return
    saved = reader.read_json(path)
    if changed := [
        f"{key}={saved[key]!r}, not {own!r}"
        for key in _SCALES
        if key in saved and (saved[key] or None) != ((own := getattr(config, key, saved[key])) or None)
    ]:
        raise FileError(
            f"its adapter {name!r} has {format_names(changed)}, so its weights would have another effect "
            "here. Build the adapter as it was saved, or pass strict=False to keep this one's settings."
        )


def _with_the_models_keys(model: Any, name: str, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Let peft load the adapter into a copy of the model that has no memory, and see what it passes on."""
    from peft import set_peft_model_state_dict

    twin = meta_clone(model)
    values: dict[str, Any] = {}

    def capture(prefix: str, state: Mapping[str, Any], **_: Any) -> None:
        if prefix:  # A prompt goes to the whole model under a key of its own, and then to its encoder.
            for key in [key for key, old in values.items() if any(old is new for new in state.values())]:
                del values[key]
        values.update({prefix + key: value for key, value in state.items()})

    for place, module in twin.named_modules():
        vars(module)["load_state_dict"] = functools.partial(capture, place and f"{place}.")
    try:
        set_peft_model_state_dict(twin, dict(saved), name)
    except (KeyError, RuntimeError, ValueError) as error:
        raise FileError(f"peft cannot load it as {name!r} ({error!r:.300}). Build that as it was.") from error
    return values


def use_adapters(
    contents: Contents, reader: FileReader, files: Mapping[str, Path], names: ModelNames, strict: bool
) -> None:
    """Make the adapters in `files` the contents' weights. The model's frozen ones need not be among them."""
    model: Any = names.model
    values: dict[str, Any] = {}
    for name, file in files.items():
        if strict:
            _check_scale(reader, file, name, model.peft_config[name])
        saved = contents.model if file == contents.source else reader.read(file).value
        values |= _with_the_models_keys(model, name, saved)
    needed = {
        key for key, param in names.parameters.items() if param.requires_grad or files.keys() & key.split(".")
    }
    contents.model, contents.optional_keys = values, {names.clean(key) for key in names.state} - needed
