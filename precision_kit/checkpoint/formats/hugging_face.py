"""The keys in the files of transformers and diffusers, which are not always the model's.

Each library's own rules do the renaming. A library is imported only for a model that is already one of its.
"""

import copy
import re
import types
from collections.abc import Mapping
from typing import Any

from precision_kit._files import FileError
from precision_kit._modules import imported_class
from precision_kit._wrappers import ModelNames
from precision_kit.checkpoint.formats.adapters import ADAPTER_STEM
from precision_kit.checkpoint.formats.contents import Contents
from precision_kit.checkpoint.formats.stored_shards import StoredShards


def rename_as_the_library_does(contents: Contents, names: ModelNames) -> None:
    """Give another tool's weights the model's keys, and drop those that the model's library ignores."""
    source, model = contents.source, names.model
    if source is not None and source.name.startswith(ADAPTER_STEM):
        if not names.state.keys() >= contents.model.keys():
            raise FileError("it holds a peft adapter. Give the model one with get_peft_model first.")
        return
    if isinstance(model, imported_class("transformers.modeling_utils", "PreTrainedModel")):
        rename = _rename_for_transformers
    elif isinstance(model, imported_class("diffusers.models.modeling_utils", "ModelMixin")):
        rename = _rename_for_diffusers
    else:
        return
    pretrained = source is not None and source.with_name("config.json").is_file()
    if pretrained or not (contents.nested or names.state.keys() >= set(names.match(contents.model).values())):
        rename(contents, names)


def _rename_for_transformers(contents: Contents, names: ModelNames) -> None:
    """Apply the rules of `from_pretrained`. Calling that would build a second model, and cast the values."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key
    except ImportError:  # Before version 5, its files had the model's keys.
        return
    model: Any = names.model
    keys = [names.clean(key) for key in names.state]
    # An int8 inference layer loads the float weight that its codes stand for.
    live = dict.fromkeys([*keys, *(key.removesuffix("_int8") for key in keys)], True)
    rules = get_model_conversion_mapping(model)
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings: list[Any] = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    values, unknown = {}, {}
    pending: dict[str, Any] = {}  # The converters, by the first key that each makes.
    for key in sorted(contents.model, key=dot_natural_key):
        value = contents.model[key]
        new, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, live)
        if new not in live and key in live:
            new, pattern = key, None
        if new not in live or (pattern is None and new in values):
            unknown[key] = new
        elif pattern is None:
            values[new] = value
        else:
            if new not in pending:
                pending[new] = copy.deepcopy(by_pattern[pattern])
            whole = copy.deepcopy(value) if isinstance(value, StoredShards) else value
            pending[new].add_tensor(new, key, pattern, whole)
    for name, converter in pending.items():
        try:
            converted = converter.convert(name, model=model, config=model.config)
        except (RuntimeError, ValueError) as error:
            raise FileError(f"transformers cannot make {name} from its weights ({error!s:.300}).") from error
        values |= {key: value[0] if isinstance(value, list) else value for key, value in converted.items()}
    report = types.SimpleNamespace(missing_keys=set(keys), unexpected_keys=set(unknown.values()))
    model._adjust_missing_and_unexpected_keys(report)
    modules = {key.rpartition(".")[0] for key in keys}
    for key, new in unknown.items():
        if new in report.unexpected_keys:  # A module's own load may know the new name.
            known = new.rpartition(".")[0] in modules and new not in values
            values[new if known else key] = contents.model[key]
    contents.model, contents.optional_keys = _like(contents.model, values), set(keys) - report.missing_keys


def _like(saved: Mapping[str, Any], values: dict[str, Any]) -> Mapping[str, Any]:
    """`values` with the metadata of a saved state dict."""
    result: Any = copy.copy(saved)
    result.clear()
    result.update(values)
    return result


def _rename_for_diffusers(contents: Contents, names: ModelNames) -> None:
    model: Any = names.model
    state = dict(contents.model)
    model._fix_state_dict_keys_on_load(state)
    ignored, live = model._keys_to_ignore_on_load_unexpected or (), names.state
    kept = {k: v for k, v in state.items() if k in live or not any(re.search(rule, k) for rule in ignored)}
    contents.model = _like(contents.model, kept)
