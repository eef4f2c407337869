"""One rank's state in the stored format."""

import numbers
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from precision_kit._tensors import is_dtensor
from precision_kit._warnings import warn_caller
from precision_kit.checkpoint.errors import Refusal, some
from precision_kit.checkpoint.kinds import class_name
from precision_kit.checkpoint.names import ModelNames
from precision_kit.checkpoint.plain import encode
from precision_kit.clipping.experts import ExpertMark, expert_marks, module_mark
from precision_kit.clipping.parameters import weight_of
from precision_kit.distributed import get_rank, get_world_size
from precision_kit.optim.masters import optimizer_params
from precision_kit.rng import get_rng_state

VERSION_KEY, VERSION = "precision_kit_format", 1

Experts = dict[str, tuple[int, int]]  # By clean name: this rank's place in the expert group, and its size.


def check_stateful(optimizer: object, scheduler: object) -> None:
    for name, value, needed in (
        ("optimizer", optimizer, "param_groups"),
        ("scheduler", scheduler, "state_dict"),
    ):
        if value is not None and not (hasattr(value, needed) and hasattr(value, "load_state_dict")):
            raise TypeError(
                f"{name} must be one {name} or None, got {type(value).__name__}. Pass the object itself, "
                "and put the state_dict() of any further one in extra."
            )
    if hasattr(getattr(optimizer, "optimizer", optimizer), "consolidate_state_dict"):
        raise Refusal(
            "ZeroRedundancyOptimizer gives its state to one rank at most. Shard with fully_shard, or leave "
            "out the optimizer and put its consolidated state_dict() in extra."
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
        raise Refusal(
            "none of the optimizer's parameters belongs to the model. Pass the model that it trains, and "
            "build the optimizer after sharding or copying the model."
        )
    return found


def _position(tensor: Any, mark: ExpertMark) -> tuple[int, int] | None:
    if mark.on_mesh:
        return None
    group = mark.group or dist.group.WORLD  # An unknown group is taken to be all ranks, which loses nothing.
    if is_dtensor(tensor):
        mesh = tensor.device_mesh.mesh.flatten().tolist()
        if set(dist.get_process_group_ranks(group)) <= set(mesh):
            return None
    return (get_rank(group), get_world_size(group)) if get_world_size(group) > 1 else None


def expert_positions(names: ModelNames) -> Experts:
    """The tensors that have one name on several ranks but other values on each."""
    if get_world_size() == 1:
        return {}
    params = names.parameters
    marked = dict(
        zip(params, zip(params.values(), expert_marks(list(params.values())), strict=True), strict=True)
    )
    for prefix, module in names.model.named_modules(remove_duplicate=False):
        for name, buffer in module.named_buffers(prefix, recurse=False, remove_duplicate=False):
            marked[names.clean(name)] = buffer, module_mark(module)
    positions = {name: _position(tensor, mark) for name, (tensor, mark) in marked.items() if mark}
    return {name: position for name, position in positions.items() if position}


def _model_state(names: ModelNames) -> dict[str, Any]:
    state: Any = OrderedDict((names.clean(key), value) for key, value in names.state.items())
    if empty := [key for key, value in state.items() if isinstance(value, Tensor) and _is_empty(value)]:
        raise Refusal(f"{some(empty)} hold no values yet (they are on the meta device, or lazy).")
    metadata = getattr(names.state, "_metadata", {})
    state._metadata = OrderedDict((names.clean_module(name), entry) for name, entry in metadata.items())
    return state


def _is_empty(tensor: Tensor) -> bool:
    return tensor.is_meta or is_lazy(tensor)


def capture(
    names: ModelNames, optimizer: Any, scheduler: Any, step: Any, epoch: Any, extra: Mapping[Any, Any] | None
) -> dict[str, Any]:
    """Plain data whose tensors are the live ones, not copies."""
    check_stateful(optimizer, scheduler)
    if extra is not None and not isinstance(extra, Mapping):
        raise TypeError(f"extra must be a dict or None, got {type(extra).__name__}: pass {{'name': value}}.")
    optimizer_state = None if optimizer is None else optimizer.state_dict()
    listed = None if optimizer is None else parameter_names(names, optimizer)
    if listed and None in listed:
        warn_caller(
            f"{listed.count(None)} of the optimizer's parameters are not in the model, so their values are "
            "not saved. Pass a module that holds them all, such as nn.ModuleDict({'net': net, 'loss': loss})."
        )
    state, kinds = encode(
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
            "rank": get_rank(),
            "world_size": get_world_size(),
        }
    )
    return {**state, "rng": get_rng_state(), "types": kinds}
