"""Saves an int8 model to one file, and loads one into a freshly built model."""

import collections
import itertools
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from precision_kit._files import FileError, FilePath, checked_path
from precision_kit._files.reader import FileReader
from precision_kit._files.safetensors_io import write_safetensors
from precision_kit._messages import format_names
from precision_kit._modules import names_by_module
from precision_kit._torch_private import forward_pre_hooks, map_tensors
from precision_kit._values import cast_problem, fill_ties, same_values
from precision_kit._wrappers import ModelNames
from precision_kit.int8.config import Int8Config
from precision_kit.int8.conversion.convert import Model, adapt_parents, int8_layers, quantizable_layers
from precision_kit.int8.files import comfy_file, file_format
from precision_kit.int8.files.description import StoredLayer, stored_kind
from precision_kit.int8.files.file_format import Contents
from precision_kit.int8.files.ranks import check_own_path
from precision_kit.int8.interop.diffusers_layers import is_comfy_layer
from precision_kit.int8.interop.diffusers_methods import check_no_group_offloading
from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.layers.codes import SUFFIXES, Quantized, coded_matrices, placeholder, pop_layer
from precision_kit.int8.layers.registry import Kind, to_float, to_int8, why_not_restorable
from precision_kit.int8.layers.storage import is_offloaded
from precision_kit.kernels import FLOAT_DTYPES


def _modules(view: ModelNames) -> list[tuple[nn.Module, list[str]]]:
    """Each module, with its names as a file has them. A wrapper has its module's name, and is left out."""
    named = [(m, list(map(view.clean_module, names))) for m, names in names_by_module(view.model).items()]
    return list({names[0]: (module, names) for module, names in named}.values())


def _by_name(view: ModelNames) -> dict[str, nn.Module]:
    return {name: module for module, names in _modules(view) for name in names}


def _prefix(name: str) -> str:
    return name + "." if name else ""


def _tensors(view: ModelNames) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The state dict, and the buffers that it leaves out."""
    if theirs := [name for name, module in view.model.named_modules() if is_comfy_layer(module)]:
        raise ValueError(
            f"diffusers holds the codes of {format_names(theirs, 3)}: take them over with "
            "convert_to_int8(model) first, and exclude none."
        )
    state = {view.clean(key): value for key, value in view.model.state_dict(keep_vars=True).items()}
    for key, value in state.items():
        if getattr(type(value), "__torch_dispatch__", None) is not Tensor.__torch_dispatch__:
            raise ValueError(
                f"{key} is a {type(value).__name__}, and an int8 file holds only whole, plain tensors. "
                "Gather a sharded model first. For other objects, use torch.save(model.state_dict())."
            )
    buffers = {view.clean(name): buffer for name, buffer in view.model.named_buffers(remove_duplicate=False)}
    return state, {name: buffer for name, buffer in buffers.items() if name not in state}


def save_int8(
    model: nn.Module, path: FilePath, *, format: Literal["precision_kit", "comfy"] = "precision_kit"
) -> None:
    """Write a model to one safetensors file, with the weights of its int8 layers stored as int8.

    Training layers are quantized for the file, and stay as they are in the model. The file has checksums,
    and it replaces an earlier one only after it has been written in full and read back.

    Args:
        model: A model after `convert_to_int8`. It may be inside DDP or `torch.compile`.
        path: The file to write.
        format: "comfy" writes ComfyUI's format, which diffusers reads too. It holds only `nn.Linear` layers,
            with `rotate="convrot"` or `rotate=False`, and without calibration.

    Raises:
        ValueError: If the model has no int8 layer, or holds a tensor that is sharded, sparse or on the meta
            device, if its experts are spread over ranks that do not each save to a path of their own, if the
            format cannot hold it, or if the file does not read back.

    Example:
        >>> model, x = nn.Sequential(pk.Int8Linear(64, 64)), torch.randn(8, 64)
        >>> pk.save_int8(model, "model.safetensors")
        >>> served = pk.load_int8(nn.Sequential(nn.Linear(64, 64, device="meta")), "model.safetensors")
        >>> torch.equal(served(x), model(x))
        True
    """
    if format not in ("precision_kit", "comfy"):
        raise ValueError(f"format is {format!r}: pass 'precision_kit' or 'comfy'.")
    view, path = ModelNames(model), checked_path(path)
    check_no_group_offloading(view.model, only_to_disk=True)
    if not quantizable_layers(view.model):
        raise ValueError("The model has no int8 layer of precision_kit's: call convert_to_int8(model) first.")
    contents = Contents(*_tensors(view), {})
    for key, tensor in (contents.state | contents.buffers).items():
        if tensor.is_meta or tensor.layout != torch.strided:
            raise ValueError(f"{key} is sparse or on the meta device: only dense values can be saved.")
    check_own_path(view.model, path)
    try:
        if format == "comfy":
            write_safetensors(
                path, comfy_file.as_comfy_state(contents.state, _by_name(view)), {"format": "pt"}
            )
        else:
            file_format.write(path, _with_codes(contents, view))
    except FileError as error:
        raise ValueError(f"Cannot save {path}: {error}") from error


def _with_codes(contents: Contents, view: ModelNames) -> Contents:
    for module, names in _modules(view):
        if isinstance(module, Int8Layer):
            contents.layers |= dict.fromkeys(names, stored := StoredLayer.of(module))
            for (matrix, quantized), name in itertools.product(module.quantized_matrices().items(), names):
                contents.state[_prefix(name) + matrix] = placeholder(stored.dtype, torch.device("cpu"))
                contents.state |= quantized.entries(_prefix(name) + matrix)
    return contents


class _LayerLoad(NamedTuple):
    name: str
    kind: Kind
    stored: StoredLayer
    matrices: dict[str, Quantized]  # Empty for a training layer, which `save_pretrained` stores in float.


def load_int8(model: Model, path: FilePath, *, device: torch.device | str | None = None) -> Model:
    """Load an int8 file into a model, in place. The layers that it holds as int8 become inference layers.

    Those that it holds in float run in float. Build the model on the meta device to load it without ever
    holding its float weights.

    Args:
        model: The architecture that was saved, converted or not. Its tensors keep their device and dtype,
            except that those on the meta device take the file's dtype.
        path: A file from `save_int8`, an int8 file in ComfyUI's format, or a folder from `save_pretrained`.
            It may also be a state dict in safetensors or in `torch.save`'s format, whose int8 layers are
            ours, `Linear8bitLt`s or SwitchBack's.
        device: Where the tensors that are on the meta device go. By default it is the CPU.

    Returns:
        The same model.

    Raises:
        ValueError: If the file is damaged or too new, or does not fit the model, if a tensor would stay on
            the meta device, or if accelerate offloads the model. The model is then left as it was.
    """
    view, reader = ModelNames(model), FileReader(checked_path(path))
    root, device = view.model, torch.device("cpu" if device is None else device)
    torch.empty(0, device=device)  # A device that is not there must fail before anything changes.
    check_no_group_offloading(root)
    state, buffers = _tensors(view)
    try:
        if any(map(is_offloaded, root.modules())):
            raise ValueError(
                "accelerate offloads the model, and would put its old weights back in each call. Load the "
                "file into a model built on meta, and dispatch that afterwards."
            )
        _check_meta_attributes(view)
        contents = file_format.read(reader)
        if contents.markers:
            contents.state = comfy_file.as_our_state(contents.state, contents.markers, _by_name(view))
        contents = _without_wrappers(contents, view)
        loads = _take_layers(view, contents, state)
        conflicts = fill_ties(state, contents.state)
        _check_tensors(state, contents.state)
        if conflicts:
            raise ValueError(f"{conflicts[0]} are tied in the model, and differ in the file. {_BUILD_HINT}")
        buffers = {name: buffer for name, buffer in buffers.items() if buffer.is_meta}
        _check_tensors(buffers, {k: v for k, v in contents.buffers.items() if k in buffers}, _META_HINT)
    except ValueError as error:
        raise ValueError(f"Cannot load {reader.root}: {error}") from error

    in_float = [layer for layer in int8_layers(root).values() if layer not in loads]
    with torch.inference_mode(False), torch.no_grad():
        for layer in in_float:
            to_float(layer)
        for module, load in loads.items():
            _load_layer(module, load, device)
        adapt_parents(root, in_float)
        _copy_in(view, contents, device)
    reader.check_unchanged()
    return model


_BUILD_HINT = "Build the model that was saved, and keep a folder's files with their config.json."
_META_HINT = "A plain state dict leaves out such buffers: build the model on a real device."


def _check_meta_attributes(view: ModelNames) -> None:
    """No file holds a plain tensor attribute, and a product with one on meta returns uninitialized memory."""
    left = []
    for module, names in _modules(view):
        # The hooks of pruning and of `weight_norm` compute an attribute anew, and an RNN renews its list.
        hooks = (getattr(hook, "__dict__", {}).values() for hook in forward_pre_hooks(module).values())
        renewed = {value for hook in hooks for value in hook if isinstance(value, str)}
        for name in sorted(vars(module).keys() - renewed - {"_parameters", "_buffers", "_flat_weights"}):
            value, tensors = vars(module)[name], list[Tensor]()
            if not isinstance(value, (Tensor, nn.Module, dict)):
                value = getattr(value, "__dict__", value)
            map_tensors(Tensor, tensors.append, value)
            if any(tensor.is_meta for tensor in tensors):
                left.append(_prefix(names[0]) + name)
    if left:
        raise ValueError(
            f"{format_names(left, 3)} would stay on the meta device, since no file holds a tensor that is "
            "neither a parameter nor a buffer. Set it before the load, or build the model on a real device."
        )


def _without_wrappers(contents: Contents, view: ModelNames) -> Contents:
    """The file's entries under the model's clean names, whatever wrappers the saved model had."""
    state, buffers = (
        {view.clean(target): entries[key] for key, target in view.match(entries).items()}
        for entries in (contents.state, contents.buffers)
    )
    modules = view.match_modules(contents.layers)
    layers = {view.clean_module(modules.get(name, name)): layer for name, layer in contents.layers.items()}
    return Contents(state, buffers, layers)


def _take_layers(view: ModelNames, contents: Contents, state: dict[str, Any]) -> dict[nn.Module, _LayerLoad]:
    """Find the layers stored as int8, and take their matrices out of the file's state and the model's."""
    loads: dict[nn.Module, _LayerLoad] = {}
    coded = coded_matrices(contents.state)
    if not contents.layers and not coded:
        raise ValueError("it holds no int8 layer. Load float weights with model.load_state_dict.")
    parameters = (value for key, value in contents.state.items() if isinstance(state.get(key), nn.Parameter))
    dtypes = collections.Counter(getattr(value, "dtype", None) for value in parameters)
    usual_dtype = next((dtype for dtype, _ in dtypes.most_common() if dtype in FLOAT_DTYPES), None)
    for module, names in _modules(view):
        stored, prefixes = contents.layers.get(names[0]), [_prefix(name) for name in names]
        own = {m: state.get(prefixes[0] + m) for m in coded.get(names[0], ())}
        matrices = tuple(stored.shapes if stored else (m for m, t in own.items() if _is_float(t)))
        first: dict[str, Quantized] = {}
        if matrices:
            kind = stored_kind(module, names[0], matrices, stored.shapes if stored else None)
            shapes = kind.matrix_shapes(module, matrices)
            first, *others = (
                pop_layer(contents.state, prefix, shapes, kind.takes_convrot) for prefix in prefixes
            )
            if not all(_same(first, other) for other in others):
                raise ValueError(f"it has different values for {format_names(names, 3)}: they are one layer.")
            if stored is None:
                dtype: Any = getattr(contents.state.get(prefixes[0] + "bias"), "dtype", usual_dtype)
                stored = StoredLayer(getattr(module, "int8_config", Int8Config()), dtype, shapes)
            kind.fitted_config(module, stored.config, matrices)
            loads[module] = _LayerLoad(names[0], kind, stored, first)
        if isinstance(module, Int8Layer):
            module.check_quantizable(f"The layer {names[0]!r}")
            if not matrices and (reason := why_not_restorable(module)):
                raise ValueError(f"it holds {names[0]!r} in float, which this layer cannot become: {reason}.")
        held = module.matrix_names if isinstance(module, Int8Layer) and module.is_inference else ()
        for prefix, matrix in itertools.product(prefixes, {*first, *held}):
            for suffix in ("", *SUFFIXES):
                state.pop(prefix + matrix + suffix, None)
            if matrix not in first:  # It is about to get a Parameter again.
                weight = getattr(module, matrix)
                like = torch.empty((), dtype=weight.dtype, device=weight.device)
                state[prefix + matrix] = like.expand(weight.shape)
    for module, names in _modules(view):
        if isinstance(module, nn.MultiheadAttention) and module not in loads and module.out_proj in loads:
            raise ValueError(f"it holds {_prefix(names[0])}out_proj as int8, in a float attention layer.")
    return loads


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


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
    weight = getattr(module, next(iter(load.stored.shapes)))
    matrices = {n: m.copy_to(device if weight.is_meta else weight.device) for n, m in load.matrices.items()}
    if isinstance(module, Int8Layer) and matrices.keys() != set(module.matrix_names):
        module.restore_float_weights()
    to_int8(module, load.kind, load.stored.config, load.name, tuple(load.stored.shapes))
    if matrices:
        module.set_codes(matrices)
        module.int8_original_dtype = (weight.is_meta and load.stored.dtype) or weight.dtype


def _copy_in(view: ModelNames, contents: Contents, device: torch.device) -> None:
    """Replace each meta tensor with one copy of its value, so that ties hold. Then load all values."""
    made: dict[Tensor, Tensor] = {}
    values, stored = contents.state, contents.state | contents.buffers
    for module, names in _modules(view):
        for name, old in (
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ):
            if old.is_meta and old not in made and (key := _prefix(names[0]) + name) in stored:
                new = stored[key].detach().to(device, copy=True)
                made[old] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
                vars(made[old]).update(vars(old))
            if old in made:
                setattr(module, name, made[old])
    state = view.model.state_dict()  # It carries the modules' versions, without which some refuse to load.
    built_in_inference_mode = any(tensor.is_inference() for tensor in state.values())
    for key in list(state):
        if view.clean(key) in values:
            state[key] = values[view.clean(key)]
        else:
            del state[key]
    with torch.inference_mode(built_in_inference_mode):
        view.model.load_state_dict(state, strict=False)
