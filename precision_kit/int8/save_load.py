"""Saves an int8 model to one file, and loads one into a freshly built model."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from precision_kit._files import FileError, FilePath, checked_path, format_names
from precision_kit._files.reader import FileReader
from precision_kit._files.values import cast_problem, fill_ties, same_values
from precision_kit._modules import imported_class, names_by_module
from precision_kit._warnings import warn_caller
from precision_kit._wrappers import ModelNames
from precision_kit.clipping.experts import expert_marks, module_mark
from precision_kit.distributed import get_rank
from precision_kit.int8 import file_format
from precision_kit.int8.config import Int8Config
from precision_kit.int8.convert import Model, int8_layers
from precision_kit.int8.fast_paths import disable_fused_paths
from precision_kit.int8.file_format import Contents, Recipe
from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.layers.registry import kind_of, to_int8, why_not_convertible
from precision_kit.int8.state_dict import SUFFIXES, Quantized, placeholder, pop_layer
from precision_kit.kernels import FLOAT_DTYPES


def _modules(view: ModelNames) -> Iterator[tuple[nn.Module, list[str]]]:
    """Each module, with its names as a file has them."""
    for module, names in names_by_module(view.model).items():
        yield module, [view.clean_module(name) for name in names]


def _prefix(name: str) -> str:
    return name + "." if name else ""


def _tensors(view: ModelNames) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The state dict, and the buffers that it leaves out."""
    state = {view.clean(key): value for key, value in view.model.state_dict(keep_vars=True).items()}
    for key, value in state.items():
        if getattr(type(value), "__torch_dispatch__", None) is not Tensor.__torch_dispatch__:
            raise ValueError(
                f"{key} is a {type(value).__name__}, and an int8 file holds only whole, plain tensors. "
                "Gather a sharded model first. For other objects, use torch.save(model.state_dict())."
            )
    buffers = {view.clean(name): buffer for name, buffer in view.model.named_buffers(remove_duplicate=False)}
    return state, {name: buffer for name, buffer in buffers.items() if name not in state}


def save_int8(model: nn.Module, path: FilePath) -> None:
    """Write a model to one safetensors file, with the weights of its int8 layers stored as int8.

    Training layers are quantized for the file, and stay as they are in the model. The file has checksums,
    and it replaces an earlier one only after it has been written in full and read back.

    Args:
        model: A model after `convert_to_int8`. It may be inside DDP or `torch.compile`.
        path: The file to write.

    Raises:
        ValueError: If the model has no int8 layer, or holds a tensor that is sharded, sparse or on the meta
            device, or if the file does not read back.

    Example:
        >>> model, x = nn.Sequential(pk.Int8Linear(64, 64)), torch.randn(8, 64)
        >>> pk.save_int8(model, "model.safetensors")
        >>> served = pk.load_int8(nn.Sequential(nn.Linear(64, 64, device="meta")), "model.safetensors")
        >>> torch.equal(served(x), model(x))
        True
    """
    view, path = ModelNames(model), checked_path(path)
    layers = int8_layers(view.model)
    if not layers:
        raise ValueError("The model has no int8 layer of precision_kit's: call convert_to_int8(model) first.")
    for name, layer in layers.items():
        layer._check_quantizable(f"The layer {name!r}")
    contents = Contents(*_tensors(view), {})
    marks = expert_marks(list(view.model.parameters())) + [module_mark(m) for m in view.model.modules()]
    if any(mark and mark.ranks() > 1 for mark in marks):
        warn_caller(
            f"This model's experts are spread over several ranks, and {path} gets only those of rank "
            f"{get_rank()}. Give each rank its own path, or gather the experts into one model first."
        )
    from_transformers = isinstance(
        view.model, imported_class("transformers.modeling_utils", "PreTrainedModel")
    )
    for key, tensor in (contents.state | contents.buffers).items():
        if tensor.is_meta or tensor.layout != torch.strided:
            raise ValueError(f"{key} is sparse or on the meta device: only dense values can be saved.")
    for module, names in _modules(view):
        if isinstance(module, Int8Layer):
            shapes = module._shapes(module)
            recipe = Recipe(module.int8_config, getattr(module, next(iter(shapes))).dtype, shapes)
            contents.recipes |= dict.fromkeys(names, recipe)
            for matrix, quantized in module._quantized().items():
                for key in (_prefix(name) + matrix for name in names):
                    contents.state.pop(key, None)
                    contents.state |= quantized.entries(key)
                    if from_transformers:  # The file may end up beside a config.json.
                        contents.state[key] = placeholder(recipe.dtype)
    try:
        file_format.write(path, contents)
    except FileError as error:
        raise ValueError(f"Cannot save {path}: {error}") from error


@dataclasses.dataclass
class _LayerLoad:
    name: str
    kind: type[Int8Layer]
    matrices: dict[str, Quantized]  # Empty for a training layer, which `save_pretrained` stores in float.
    config: Int8Config
    dtype: torch.dtype | None  # Of the float weights, if the file tells.


def load_int8(model: Model, path: FilePath, *, device: torch.device | str | None = None) -> Model:
    """Load an int8 file into a model, in place. The layers that it holds as int8 become inference layers.

    Build the model on the meta device to load it without ever holding its float weights.

    Args:
        model: The architecture that was saved, converted or not. Its tensors keep their device and dtype,
            except that those on the meta device take the file's dtype.
        path: A file from `save_int8`, or a folder from transformers' `save_pretrained`. It may also be a
            state dict in safetensors or in `torch.save`'s format, whose int8 layers are ours,
            `Linear8bitLt`s or SwitchBack's.
        device: Where the tensors that are on the meta device go. By default it is the CPU.

    Returns:
        The same model.

    Raises:
        ValueError: If the file is damaged or too new, or does not fit the model. Everything is checked
            first, so the model is left as it was.
    """
    view, reader = ModelNames(model), FileReader(checked_path(path))
    root, device = view.model, torch.device("cpu" if device is None else device)
    torch.empty(0, device=device)  # A device that is not there must fail before anything changes.
    state, buffers = _tensors(view)
    try:
        contents = _without_wrappers(file_format.read(reader), view)
        layers = _take_layers(view, contents, state)
        conflicts = fill_ties(state, contents.state)
        _check_tensors(state, contents.state)
        if conflicts:
            raise ValueError(f"{conflicts[0]} are tied in the model, and differ in the file. {_BUILD_HINT}")
        buffers = {name: buffer for name, buffer in buffers.items() if buffer.is_meta}
        _check_tensors(buffers, {k: v for k, v in contents.buffers.items() if k in buffers}, _META_HINT)
    except ValueError as error:
        raise ValueError(f"Cannot load {reader.root}: {error}") from error

    with torch.inference_mode(False), torch.no_grad():
        for module, load in layers.items():
            _load_layer(module, load, device)
        values = contents.state | contents.buffers
        _materialize(root, {id(t): values[key] for key, t in (state | buffers).items() if t.is_meta}, device)
        _copy_in(view, contents.state)
    reader.check_unchanged()
    disable_fused_paths(root, layers.keys())
    in_file = {module for module, names in _modules(view) if names[0] in contents.recipes}
    if contents.recipes and (extra := [name for name, m in int8_layers(root).items() if m not in in_file]):
        warn_caller(
            f"The file holds {format_names(extra, 3)} in float, and this model runs them in int8, so its "
            "outputs will differ from the saved model's: load into a model that has not been converted."
        )
    _warn_of_meta_attributes(view)
    return model


_BUILD_HINT = "Build the model that was saved."
_META_HINT = "A plain state dict leaves out such buffers: build the model on a real device."


def _without_wrappers(contents: Contents, view: ModelNames) -> Contents:
    """The file's entries under the model's clean names, whatever wrappers the saved model had."""
    state, buffers = (
        {view.clean(target): entries[key] for key, target in view.match(entries).items()}
        for entries in (contents.state, contents.buffers)
    )
    modules = view.match_modules(contents.recipes)
    recipes = {
        view.clean_module(modules.get(name, name)): recipe for name, recipe in contents.recipes.items()
    }
    return dataclasses.replace(contents, state=state, buffers=buffers, recipes=recipes)


def _take_layers(view: ModelNames, contents: Contents, state: dict[str, Any]) -> dict[nn.Module, _LayerLoad]:
    """Find the layers stored as int8, and take their matrices out of the file's state and the model's."""
    if not contents.recipes and not any(map(_is_codes, contents.state.values())):
        raise ValueError("it holds no int8 layer. Load float weights with model.load_state_dict.")
    layers: dict[nn.Module, _LayerLoad] = {}
    parameters = (value for key, value in contents.state.items() if isinstance(state.get(key), nn.Parameter))
    dtypes = collections.Counter(getattr(value, "dtype", None) for value in parameters)
    usual_dtype = next((dtype for dtype, _ in dtypes.most_common() if dtype in FLOAT_DTYPES), None)
    for module, names in _modules(view):
        if not (kind := kind_of(module)):
            continue
        reason = None if isinstance(module, Int8Layer) else why_not_convertible(module, kind)
        if reason:
            if any(name in contents.recipes for name in names):
                raise ValueError(f"it holds {names[0]!r} as int8, which cannot convert here: {reason}.")
            continue
        shapes, recipe = kind._shapes(module), contents.recipes.get(names[0])
        if recipe and recipe.shapes != shapes:
            raise ValueError(
                f"the matrices of {names[0]!r} have the shapes {recipe.shapes} in the file and {shapes} in "
                "the model. Build the model with the sizes that it was saved with."
            )
        first, *others = (pop_layer(contents.state, _prefix(name), shapes) for name in names)
        if not first and isinstance(module, Int8Layer) and _holds_floats(contents.state, module, names):
            # An earlier release left this inference layer in float, say.
            first, *others = (module._pop_float(contents.state, _prefix(name)) for name in names)
        if not all(_same(first, other) for other in others):
            raise ValueError(f"{format_names(names, 3)} are one layer in the model, and differ in the file.")
        if first:
            if isinstance(module, Int8Layer):
                module._check_quantizable(f"The layer {names[0]!r}")
            if recipe:
                layers[module] = _LayerLoad(names[0], kind, first, recipe.config, recipe.dtype)
            else:
                bias = contents.state.get(_prefix(names[0]) + "bias")
                config = getattr(module, "int8_config", Int8Config())
                layers[module] = _LayerLoad(
                    names[0], kind, first, config, getattr(bias, "dtype", usual_dtype)
                )
            for key in (_prefix(name) + matrix for name in names for matrix in shapes):
                for suffix in ("", *SUFFIXES):
                    state.pop(key + suffix, None)
        elif recipe:
            layers[module] = _LayerLoad(names[0], kind, {}, recipe.config, recipe.dtype)
    for module, names in _modules(view):
        if isinstance(module, nn.MultiheadAttention) and module not in layers and module.out_proj in layers:
            raise ValueError(f"it holds {_prefix(names[0])}out_proj as int8, in a float attention layer.")
    return layers


def _holds_floats(state: dict[str, Any], layer: Int8Layer, names: list[str]) -> bool:
    """Whether `layer` is an inference layer, and `state` has all of its weights in float."""
    values = [state.get(_prefix(name) + matrix) for name in names for matrix in layer._inference_weights]
    return bool(values) and all(isinstance(value, Tensor) and value.dtype in FLOAT_DTYPES for value in values)


def _is_codes(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.int8


def _same(a: dict[str, Quantized], b: dict[str, Quantized]) -> bool:
    first, second = ({k: t for name in m for k, t in m[name].entries(name).items()} for m in (a, b))
    return first.keys() == second.keys() and all(same_values(first[key], second[key]) for key in first)


def _check_tensors(wanted: dict[str, Tensor], stored: dict[str, Any], hint: str = _BUILD_HINT) -> None:
    problems = [
        f"it {verb} {format_names(keys, 3)}{remark}"
        for verb, keys, remark in (
            ("lacks", [key for key in wanted if key not in stored], ""),
            ("holds", [key for key in stored if key not in wanted], ", for which the model has no place"),
        )
        if keys
    ]
    if problems:
        raise ValueError(f"{'; '.join(problems)}. {hint}")
    for key, tensor in wanted.items():
        value = stored[key]
        if not isinstance(value, Tensor) or value.is_meta or value.layout != torch.strided:
            raise ValueError(f"{key} is not a dense tensor with values.")
        if value.shape != tensor.shape:
            raise ValueError(f"{key} has shape {tuple(value.shape)}, not {tuple(tensor.shape)}. {hint}")
        if value.is_floating_point() != tensor.is_floating_point():
            raise ValueError(f"{key} is {value.dtype} in the file and {tensor.dtype} in the model. {hint}")
        if not tensor.is_meta and (problem := cast_problem(key, value, tensor)):
            raise ValueError(f"{problem}. Build the model in {value.dtype}.")


def _load_layer(module: Any, load: _LayerLoad, device: torch.device) -> None:
    weight = getattr(module, load.kind._matrix_names(module)[0])
    on_meta, device = weight.is_meta, device if weight.is_meta else weight.device
    to_int8(module, load.kind, load.config, load.name)
    if not load.matrices:
        return
    module._set_quantized({name: matrix.copy_to(device) for name, matrix in load.matrices.items()})
    if on_meta and load.dtype:
        module.int8_original_dtype = load.dtype


def _materialize(model: nn.Module, values: dict[int, Tensor], device: torch.device) -> None:
    """Replace each meta tensor, given by its id, with one copy of its value, so that ties hold."""
    made: dict[int, Tensor] = {}
    for module in model.modules():
        for name, old in (
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ):
            if id(old) not in values:
                continue
            if id(old) not in made:
                new = values[id(old)].detach().to(device, copy=True)
                made[id(old)] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
                vars(made[id(old)]).update(vars(old))
            setattr(module, name, made[id(old)])


def _copy_in(view: ModelNames, values: dict[str, Tensor]) -> None:
    state = view.model.state_dict()  # It carries the modules' versions, without which some refuse to load.
    built_in_inference_mode = any(tensor.is_inference() for tensor in state.values())
    for key in list(state):
        if view.clean(key) in values:
            state[key] = values[view.clean(key)]
        else:
            del state[key]
    with torch.inference_mode(built_in_inference_mode):
        view.model.load_state_dict(state, strict=False)


def _warn_of_meta_attributes(view: ModelNames) -> None:
    left = [
        _prefix(names[0]) + name
        for module, names in _modules(view)
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_meta
    ]
    if left:
        warn_caller(
            f"Still on the meta device: {format_names(left, 3)}. No file holds a tensor that is neither a "
            "parameter nor a buffer: set these yourself, or build the model on a real device."
        )
