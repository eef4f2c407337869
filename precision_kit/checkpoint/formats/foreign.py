"""Checkpoints that other tools wrote, recognised by their keys."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from precision_kit._files import FileError
from precision_kit._files.state_dicts import MODEL_KEYS, is_state_dict
from precision_kit._messages import format_names
from precision_kit.checkpoint.formats.contents import Contents
from precision_kit.checkpoint.formats.scalers import read_scalers
from precision_kit.checkpoint.formats.stored_shards import Saved

_OPTIMIZER = (
    "optimizer",
    "optimizer_state",
    "optimizer_state_dict",
    "optimizer_states",
    "last_optimizer_state",
)
_SCHEDULER = ("scheduler", "scheduler_state", "scheduler_state_dict", "lr_scheduler", "lr_schedulers")
_SCALER = (
    *("amp", "amp_scaler", "scaler", "grad_scaler", "loss_scaler", "scaler_state", "scaler_state_dict"),
    *("MixedPrecision", "MixedPrecisionPlugin", "native_amp_scaling_state", "amp_scaling_state"),
)
_STEP = ("step", "global_step", "iteration")


def _only(value: Any) -> Any:
    """Unwrap a list of one item. Lightning and Megatron store a list even for a single optimizer."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _is_state(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) or getattr(value, "ndim", None) == 0


def _take(rest: dict[Any, Any], keys: tuple[str, ...], accepts: Callable[[Any], bool]) -> Any:
    for key in keys:
        if accepts(_only(rest.get(key))):
            return _only(rest.pop(key))
    return None


def listed_names(optimizer: Mapping[str, Any]) -> list[str | None] | None:
    """Return the parameter names in a saved optimizer state, or None if it has none.

    torch stores names if the optimizer was given `named_parameters()`. Its FSDP helpers use them as keys.
    """
    groups = optimizer.get("param_groups", ())
    listed = [name for group in groups for name in group.get("param_names", group["params"])]
    return listed if listed and all(isinstance(name, str) for name in listed) else None


def is_flat(optimizer: Mapping[Any, Any]) -> bool:
    """Whether this state has the keys "state.NAME.KEY" and "param_groups.NAME.KEY", as torchtitan's has."""
    return any(isinstance(key, str) and key.startswith("param_groups.") for key in optimizer)


def unflattened(flat: Mapping[str, Any]) -> dict[str, Any]:
    """A flat state in torch's layout, by name. It does not say what the groups were, so each has one name."""
    groups: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        if key.startswith("param_groups."):
            name, _, setting = key.removeprefix("param_groups.").rpartition(".")
            groups.setdefault(name, {"params": [name]})[setting] = value
    state: dict[str, Any] = {}
    for key, value in flat.items():
        if key.startswith("state."):
            parts = key.split(".")[1:]
            length = next((n for n in range(len(parts) - 1, 0, -1) if ".".join(parts[:n]) in groups), None)
            if length is None:
                raise FileError(f"its optimizer has {key}, but no settings for that parameter.")
            path = (".".join(parts[:length]), *parts[length:-1])
            functools.reduce(lambda node, part: node.setdefault(part, {}), path, state)[parts[-1]] = value
    for group in groups.values():
        group.pop("param_names", None)
    return {"state": state, "param_groups": list(groups.values())}


def _is_optimizer_state(value: Any) -> bool:
    """Tell an optimizer's state from its configuration, which scripts store under the same keys.

    A configuration holds no dict and no tensor.
    """
    if not _is_state(value) or 0 in value:
        return False
    return is_flat(value) or any(isinstance(item, (Mapping, Tensor)) for item in value.values())


def _find_optimizer(found: Contents) -> None:
    rest = found.extra
    optimizer = _take(rest, _OPTIMIZER, _is_optimizer_state)
    if optimizer is None:
        for key in _OPTIMIZER:
            several: Any = rest.get(key)
            several = list(several.values()) if _is_state(several) else several
            if isinstance(several, list) and any(map(_is_optimizer_state, several)):
                found.optimizer_hint = (
                    f" The states of its {len(several)} optimizers come back in extra[{key!r}]."
                )
        return
    found.scalers = read_scalers(optimizer)  # fairseq and Megatron keep theirs here.
    if _is_state(optimizer.get("optimizer")):  # Megatron wraps the real one.
        rest["optimizer"] = {key: value for key, value in optimizer.items() if key != "optimizer"}
        optimizer = optimizer["optimizer"]
    elif found.scalers:
        rest.setdefault("loss_scale", optimizer.get("loss_scale"))
        optimizer = {key: value for key, value in optimizer.items() if key != "loss_scale"}
    found.optimizer, found.parameter_names = optimizer, listed_names(optimizer)


def read_foreign(stored: Any) -> Contents:
    """Sort the entries of another tool's checkpoint. Those that are not recognised become `extra`."""
    if isinstance(stored, nn.Module):  # Only a trusted file gives these.
        return Contents(stored.state_dict())
    if not isinstance(stored, Mapping):
        raise FileError(f"it holds a {type(stored).__name__}, not a checkpoint or a state dict.")
    rest = dict(stored)
    model = _take(rest, MODEL_KEYS, lambda value: isinstance(value, nn.Module) or is_state_dict(value, Saved))
    if model is None:
        if is_state_dict(stored, Saved):
            return Contents(stored)
        raise FileError(
            f"it holds no weights. They are looked for under {format_names(map(repr, MODEL_KEYS), 7)}, but "
            f"its keys are {format_names(map(repr, stored), 8) or 'none'}."
        )
    found = Contents(model.state_dict() if isinstance(model, nn.Module) else model, extra=rest)
    found.nested = "pytorch-lightning_version" in stored
    _find_optimizer(found)
    found.scheduler = _take(rest, _SCHEDULER, _is_state)
    counters = _take(rest, _STEP, _is_number), _take(rest, ("epoch",), _is_number)
    found.step, found.epoch = (value.item() if hasattr(value, "item") else value for value in counters)
    for key in _SCALER:
        if scalers := read_scalers(rest.get(key)):
            found.scalers, found.scaler_key = scalers, key
            break
    return found


def use_training_weights(found: Contents) -> None:
    """Lightning's weight averaging stores the average as the model, and the weights that train beside it."""
    if found.nested and is_state_dict(found.extra.get("current_model_state"), Saved):
        found.extra["state_dict"], found.model = found.model, found.extra.pop("current_model_state")
