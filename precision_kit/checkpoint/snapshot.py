"""One rank's state in the stored format."""

import numbers
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from precision_kit._files import FileError, format_names
from precision_kit._tensors import is_dtensor
from precision_kit._torch_private import set_state_metadata, state_metadata
from precision_kit._warnings import warn_caller
from precision_kit._wrappers import ModelNames
from precision_kit.checkpoint.class_check import class_name, inner_optimizers
from precision_kit.checkpoint.encoding import encode
from precision_kit.clipping.experts import ExpertMark, expert_marks, module_mark
from precision_kit.clipping.parameters import weight_of
from precision_kit.distributed import get_rank, get_world_size
from precision_kit.optim.amp_optimizer import expert_group_of
from precision_kit.optim.masters import optimizer_params
from precision_kit.rng import get_rng_state

VERSION_KEY, VERSION = "precision_kit_format", 1
LOADER_GENERATOR = "precision_kit_generator"  # The key that is added to a data loader's state.

Experts = dict[str, tuple[int, int]]  # By clean name: this rank's place in the expert group, and its size.


class SaveRequest(NamedTuple):
    """The arguments of a save."""

    model: nn.Module
    optimizer: Any
    scheduler: Any
    stateful: Mapping[str, Any] | None
    step: Any
    epoch: Any
    extra: Mapping[Any, Any] | None


def check_stateful(optimizer: object, scheduler: object, stateful: object) -> None:
    """Raise unless each argument is None or can save and load its state."""
    for name, value, needed in (
        ("optimizer", optimizer, "param_groups"),
        ("scheduler", scheduler, "state_dict"),
    ):
        if value is not None and not (hasattr(value, needed) and hasattr(value, "load_state_dict")):
            raise TypeError(
                f"{name} must be one {name} or None, got {type(value).__name__}. Pass the object itself, "
                "and any further one as stateful={'name': it}."
            )
    if stateful is not None and not isinstance(stateful, Mapping):
        raise TypeError(
            f"stateful must be a dict or None, got {type(stateful).__name__}: pass {{'name': it}}."
        )
    for name, value in (stateful or {}).items():
        if not isinstance(name, str):
            raise TypeError(f"The keys of stateful must be strings, got {name!r}.")
        if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
            raise TypeError(
                f"stateful[{name!r}] is a {type(value).__name__}, which has no state_dict and "
                "load_state_dict. Put plain data in extra, and use torchdata's StatefulDataLoader in place "
                "of a DataLoader."
            )
    for value in (optimizer, *(stateful or {}).values()):
        inner = inner_optimizers(value) if isinstance(value, Optimizer) else ()
        if any(hasattr(one, "consolidate_state_dict") for one in inner):
            raise FileError(
                "ZeroRedundancyOptimizer gives its state to one rank at most. Shard with fully_shard, or "
                "leave out the optimizer and put its consolidated state_dict() in extra."
            )


def checked_counter(name: str, value: Any, kind: type = numbers.Integral) -> Any:
    """A plain number, from Python's, NumPy's or a 0-d tensor."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    wanted = "a whole number" if kind is numbers.Integral else "a number"
    if isinstance(number, bool) or not isinstance(number, kind):
        raise TypeError(f"{name} must be {wanted}, got {value!r} ({type(value).__name__}).")
    return number


def parameter_names(names: ModelNames, optimizer: Optimizer) -> list[str | None]:
    """The first clean name of each of the optimizer's parameters, or None for one outside the model."""
    known = {id(param): name for name, param in reversed(names.parameters.items())}
    found = [known.get(id(weight_of(param))) for param in optimizer_params(optimizer)]
    if found and not any(found):
        raise FileError(
            "none of the optimizer's parameters belongs to the model. Pass the model that it trains, and "
            "build the optimizer after sharding or copying the model."
        )
    return found


def _position(tensor: Any, mark: ExpertMark, expert_group: Any) -> tuple[int, int] | None:
    if mark.on_mesh:
        return None
    # An unknown group is taken to be all ranks, which loses nothing.
    group = mark.group or expert_group or dist.group.WORLD
    if is_dtensor(tensor):
        mesh = tensor.device_mesh.mesh.flatten().tolist()
        if set(dist.get_process_group_ranks(group)) <= set(mesh):
            return None
    return (get_rank(group), get_world_size(group)) if get_world_size(group) > 1 else None


def expert_positions(names: ModelNames, optimizer: Any) -> Experts:
    """The tensors that have one name on several ranks but other values on each.

    An expert whose marker names no group is placed by the `expert_group` of `optimizer`, as in its step.
    """
    if get_world_size() == 1:
        return {}
    params = names.parameters
    marked = dict(
        zip(params, zip(params.values(), expert_marks(list(params.values())), strict=True), strict=True)
    )
    for prefix, module in names.model.named_modules(remove_duplicate=False):
        for name, buffer in module.named_buffers(prefix, recurse=False, remove_duplicate=False):
            marked[names.clean(name)] = buffer, module_mark(module)
    group = expert_group_of(optimizer)
    positions = {name: _position(tensor, mark, group) for name, (tensor, mark) in marked.items() if mark}
    return {name: position for name, position in positions.items() if position}


def names_expert_groups(names: ModelNames) -> bool:
    """Whether the marker of every expert in the model says in which group it lies."""
    marks = expert_marks(list(names.parameters.values()))
    return all(mark.on_mesh or mark.group is not None for mark in marks if mark)


def _model_state(names: ModelNames) -> dict[str, Any]:
    state: Any = OrderedDict((names.clean(key), value) for key, value in names.state.items())
    if empty := [key for key, value in state.items() if isinstance(value, Tensor) and _is_empty(value)]:
        raise FileError(f"{format_names(empty)} hold no values yet (they are on the meta device, or lazy).")
    metadata = state_metadata(names.state) or {}
    set_state_metadata(state, OrderedDict((names.clean_module(name), own) for name, own in metadata.items()))
    return state


def _is_empty(tensor: Tensor) -> bool:
    return tensor.is_meta or is_lazy(tensor)


def _state_of(value: Any) -> Any:
    """The state of an object in `stateful`."""
    if isinstance(value, nn.Module):
        return _model_state(ModelNames(value))
    state = value.state_dict()
    if isinstance(value, DataLoader) and value.generator is not None:  # It shuffles the later epochs.
        return {**state, LOADER_GENERATOR: value.generator.get_state()}
    return state


def capture(names: ModelNames, request: SaveRequest) -> dict[str, Any]:
    """Return this rank's state as plain data whose tensors are the live ones, not copies."""
    _, optimizer, scheduler, stateful, step, epoch, extra = request
    check_stateful(optimizer, scheduler, stateful)
    if extra is not None and not isinstance(extra, Mapping):
        raise TypeError(f"extra must be a dict or None, got {type(extra).__name__}: pass {{'name': value}}.")
    optimizer_state = None if optimizer is None else optimizer.state_dict()
    listed = None if optimizer is None else parameter_names(names, optimizer)
    if listed and None in listed:
        warn_caller(
            f"{listed.count(None)} of the optimizer's parameters are not in the model, so their values are "
            "not saved. Pass a module that holds them all, such as nn.ModuleDict({'net': net, 'loss': loss})."
        )
    state, types = encode(
        {
            VERSION_KEY: VERSION,
            "model": _model_state(names),
            "optimizer": optimizer_state,
            "optimizer_class": class_name(optimizer),
            "parameter_names": listed,
            "parameter_dtypes": None if optimizer is None else [p.dtype for p in optimizer_params(optimizer)],
            "scheduler": None if scheduler is None else scheduler.state_dict(),
            "scheduler_class": class_name(scheduler),
            "step": None if step is None else checked_counter("step", step),
            "epoch": None if epoch is None else checked_counter("epoch", epoch, numbers.Real),
            "extra": dict(extra or {}),
            "stateful": {name: _state_of(value) for name, value in (stateful or {}).items()},
            "rank": get_rank(),
            "world_size": get_world_size(),
        }
    )
    return {**state, "rng": get_rng_state(), "types": types}
