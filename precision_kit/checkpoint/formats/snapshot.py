"""One rank's state in the stored format."""

import numbers
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from precision_kit._files import FileError
from precision_kit._messages import format_names
from precision_kit._torch_private import set_state_metadata, state_metadata
from precision_kit._wrappers import ModelNames
from precision_kit.checkpoint.arguments import (
    SaveRequest,
    check_stateful,
    checked_counter,
    class_name,
    is_optimizer,
)
from precision_kit.checkpoint.formats.encoding import encode
from precision_kit.checkpoint.formats.parameters import (
    DESCRIPTION_KEY,
    check_trains_the_run,
    describe_optimizer,
    module_prefix,
)
from precision_kit.checkpoint.loaders import loader_state
from precision_kit.distributed import get_rank, get_world_size
from precision_kit.rng import get_rng_state

VERSION_KEY, VERSION = "precision_kit_format", 1


def _model_state(names: ModelNames) -> dict[str, Any]:
    state: Any = OrderedDict((names.clean(key), value) for key, value in names.state.items())
    if empty := [key for key, value in state.items() if isinstance(value, Tensor) and _is_empty(value)]:
        raise FileError(f"{format_names(empty)} hold no values yet (they are on the meta device, or lazy).")
    metadata = state_metadata(names.state) or {}
    set_state_metadata(state, OrderedDict((names.clean_module(name), own) for name, own in metadata.items()))
    return state


def _is_empty(tensor: Tensor) -> bool:
    return tensor.is_meta or is_lazy(tensor)


def _state_of(name: str, value: Any, parameters: Mapping[str, Tensor]) -> Any:
    """The state of an object in `stateful` that is no module."""
    if isinstance(value, DataLoader):
        try:
            return loader_state(value)
        except FileError as error:
            raise FileError(f"for stateful[{name!r}], {error}") from None
    state = value.state_dict()
    if is_optimizer(value) and isinstance(state, Mapping):
        return {**state, DESCRIPTION_KEY: describe_optimizer(parameters, value)}
    return state


def capture(names: ModelNames, request: SaveRequest) -> dict[str, Any]:
    """Return this rank's state as plain data whose tensors are the live ones, not copies."""
    _, optimizer, scheduler, stateful, step, epoch, extra = request
    check_stateful(optimizer, scheduler, stateful)
    if extra is not None and not isinstance(extra, Mapping):
        raise TypeError(f"extra must be a dict or None, got {type(extra).__name__}: pass {{'name': value}}.")
    stateful = stateful or {}
    modules = {name: ModelNames(value) for name, value in stateful.items() if isinstance(value, nn.Module)}
    parameters = dict(names.parameters)
    for name, own in modules.items():
        parameters |= {module_prefix(name) + key: param for key, param in own.parameters.items()}
    optimizer_state = None if optimizer is None else optimizer.state_dict()
    if optimizer is not None:
        check_trains_the_run(parameters, optimizer)
    state, types = encode(
        {
            VERSION_KEY: VERSION,
            "model": _model_state(names),
            "optimizer": optimizer_state,
            **describe_optimizer(parameters, optimizer),
            "scheduler": None if scheduler is None else scheduler.state_dict(),
            "scheduler_class": class_name(scheduler),
            "step": None if step is None else checked_counter("step", step),
            "epoch": None if epoch is None else checked_counter("epoch", epoch, numbers.Real),
            "extra": dict(extra or {}),
            "stateful": {
                name: _model_state(modules[name]) if name in modules else _state_of(name, value, parameters)
                for name, value in stateful.items()
            },
            "rank": get_rank(),
            "world_size": get_world_size(),
        }
    )
    return {**state, "rng": get_rng_state(), "types": types}
