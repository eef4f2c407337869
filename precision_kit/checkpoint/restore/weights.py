"""Checking saved weights against a model, and then loading them."""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from precision_kit._files import FileError
from precision_kit._messages import format_names
from precision_kit._tensors import is_dtensor, local_shard
from precision_kit._torch_private import ASSIGN_FLAG, EXTRA_STATE_KEY, set_state_metadata, state_metadata
from precision_kit._values import cast_may_lose, cast_problem, fill_ties, same_values
from precision_kit._warnings import warn_caller
from precision_kit._wrappers import ModelNames
from precision_kit.checkpoint.formats.contents import Contents
from precision_kit.checkpoint.formats.meta_clone import meta_clone
from precision_kit.checkpoint.formats.stored_shards import (
    Saved,
    StoredShards,
    copy_like,
    fill,
    meta_like,
    offsets_of,
)
from precision_kit.int8.interface import Int8Layer


def has_shape(value: Any) -> bool:
    return isinstance(value, StoredShards) or (isinstance(value, Tensor) and not is_lazy(value))


def _is_int8(value: Any) -> bool:
    return getattr(value, "dtype", None) == torch.int8


def _own_part(target: Tensor, value: Saved) -> Tensor:
    """The saved values that go into this rank's `target`, or more, in their saved dtype."""
    if isinstance(value, Tensor):
        return value
    fits = has_shape(target) and target.shape == value.shape and not target.is_meta
    return local_shard(copy_like(target, value)) if fits else copy.deepcopy(value)  # type: ignore[return-value]


def _inner_prefix(saved: Mapping[str, Any], names: ModelNames) -> str:
    """Find the prefix under which a saved LightningModule holds this model, or "" if it is the model."""

    def matches(prefix: str) -> int:
        keys = [key.removeprefix(prefix) for key in saved if key.startswith(prefix)]
        return len(names.state.keys() & names.match(keys).values())

    if matches(""):
        return ""
    counts = {prefix: matches(prefix) for prefix in {key.partition(".")[0] + "." for key in saved}}
    best = sorted(prefix for prefix, count in counts.items() if count and count == max(counts.values()))
    if len(best) > 1:
        raise FileError(
            f"the model fits {format_names(map(repr, best))} equally well: pass the whole LightningModule."
        )
    return best[0] if best else ""


class WeightsPlan:
    """A checked load of a model's weights. Building it raises if they do not fit; `apply` loads them.

    Attributes:
        keys: The model's key for each saved key.
        values: The saved values, under the model's keys.
    """

    def __init__(self, names: ModelNames, contents: Contents, strict: bool) -> None:
        self._names, self.model, saved, live = names, names.model, contents.model, names.state
        prefix = _inner_prefix(saved, names) if contents.nested else ""
        inner = names.match(key.removeprefix(prefix) for key in saved if key.startswith(prefix))
        self.keys = {prefix + key: target for key, target in inner.items()}
        self.values = {target: saved[key] for key, target in self.keys.items()}
        metadata = state_metadata(saved) or {}
        self._module_metadata = {
            # torch leaves this flag behind in a state dict that was once loaded with assign=True.
            target: {k: v for k, v in metadata[prefix + name].items() if k != ASSIGN_FLAG}
            for name, target in names.match_modules(
                name.removeprefix(prefix) for name in metadata if name.startswith(prefix)
            ).items()
        }
        conflicts = self._add_tied_weights()
        self.missing = [key for key in live if key not in self.values]
        self.unexpected = [key for key in self.values if key not in live]
        mismatches = {key: problem for key in self.values if key in live and (problem := self._mismatch(key))}
        if self.missing or self.unexpected or mismatches or any(map(_is_int8, live.values())):
            self._dry_run_load(mismatches)
        self.unexpected += [key for key in saved if key not in self.keys]
        self.missing = [key for key in self.missing if names.clean(key) not in contents.optional_keys]
        self._check_keys(list(saved), strict)
        self._check_values(mismatches, conflicts, strict)
        self.missing = [names.clean(key) for key in self.missing]

    def _add_tied_weights(self) -> list[str]:
        """Complete `values` for tied parameters, and return the pairs whose saved values differ."""
        params, clean = self._names.parameters, self._names.clean
        live = {key: params[clean(key)] for key in self._names.state if clean(key) in params}
        targets = {id(self.values[key]): param for key, param in live.items() if key in self.values}

        def same(a: Saved, b: Saved) -> bool:
            if isinstance(a, StoredShards) and isinstance(b, StoredShards):
                return same_values(_own_part(targets[id(a)], a), _own_part(targets[id(a)], b))
            return isinstance(a, Tensor) and isinstance(b, Tensor) and (is_dtensor(a) or same_values(a, b))

        return fill_ties(live, self.values, same)

    def _mismatch(self, key: str) -> str | None:
        target, value = self._names.state[key], self.values[key]
        if not has_shape(target) or key.endswith(EXTRA_STATE_KEY):
            return None
        if target.is_meta:
            raise FileError(f"{key} is on the meta device: call model.to_empty(device=...) before loading.")
        if not has_shape(value):
            return f"{key} is a {type(value).__name__} in the file, not a tensor"
        if isinstance(value, Tensor) and (value.is_meta or is_dtensor(value)):
            raise FileError(f"its {key} is a meta tensor or one rank's shard, so it lacks values.")
        if _is_int8(value) and target.is_floating_point():
            return f"{key} holds int8 codes in the file, but floats in the model"
        if value.shape == (1,) and f"{key}_int8" in self.values:  # It stands in for the codes.
            if not isinstance(self._names.model.get_submodule(key.rpartition(".")[0]), Int8Layer):
                raise FileError(f"its {key} is of an int8 layer: call convert_to_int8(model) before loading.")
        elif value.shape != target.shape:
            return f"{key} has shape {tuple(value.shape)} in the file and {tuple(target.shape)} in the model"
        offsets_of(target, key)
        return None

    def _state_dict(self, values: Mapping[str, Any]) -> dict[str, Any]:
        state: Any = OrderedDict(values)
        set_state_metadata(state, copy.deepcopy(self._module_metadata))
        return state

    def _dry_run_load(self, mismatches: dict[str, str]) -> None:
        """Modules may rename, convert or resize what they load, so let a meta clone say what really fits."""
        live = self._names.state
        withheld = {key for key in live if not has_shape(live[key]) or key.endswith(EXTRA_STATE_KEY)}
        values = {k: meta_like(v) if isinstance(v, StoredShards) else v for k, v in self.values.items()}
        twin = meta_clone(self._names.model)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # That a copy to the meta device does nothing.
                state = self._state_dict({k: v for k, v in values.items() if k not in withheld})
                result = twin.load_state_dict(state, strict=False)
        except Exception as error:
            cause = format_names(mismatches.values(), 3) or " ".join(str(error).split())[:600].rstrip(".")
            raise FileError(
                f"it does not fit the model: {cause}. Build the model as it was saved."
            ) from error
        floats = {name for name, _ in twin.named_parameters(remove_duplicate=False)}
        if codes := [
            problem for key, problem in mismatches.items() if key in floats and _is_int8(values[key])
        ]:
            raise FileError(f"{format_names(codes, 3)}. Call convert_to_int8(model) before loading.")
        if result is not None:  # An override of load_state_dict may return nothing.
            self.missing = [key for key in result.missing_keys if key not in withheld or key not in values]
            self.unexpected = list(result.unexpected_keys)

    def _check_keys(self, saved: list[str], strict: bool) -> None:
        live = self._names.state
        quantized = any(_is_int8(self.values.get(key)) for key in self.unexpected)
        hint = " It holds int8 layers: call convert_to_int8(model) before loading." if quantized else ""
        if live and set(self.values) <= set(self.unexpected):
            raise FileError(
                f"none of its keys ({format_names(saved, 3)}) is one of the model's "
                f"({format_names(live, 3)}). It is another model's checkpoint.{hint}"
            )
        if strict and (self.missing or self.unexpected):
            lacks = [f"it lacks {format_names(self.missing)}"] if self.missing else []
            has = [f"the model lacks {format_names(self.unexpected)}"] if self.unexpected else []
            raise FileError(f"{', and '.join(lacks + has)}.{hint} To load the rest, pass strict=False.")

    def _check_values(self, mismatches: Collection[str], conflicts: list[str], strict: bool) -> None:
        """Refuse saved values that the model would not hold after the load."""
        if conflicts:
            problem = f"{format_names(conflicts, 3)} are tied in the model, and differ in the file"
            if strict:
                raise FileError(f"{problem}. Untie them, or pass strict=False to load the later one of each.")
            warn_caller(f"{problem}. The later one of each is loaded.")
        for key, value in self.values.items():
            target: Any = self._names.state.get(key)
            fits = key not in mismatches and has_shape(target) and not key.endswith(EXTRA_STATE_KEY)
            risky = fits and cast_may_lose(value.dtype, target.dtype)
            if risky and (lost := cast_problem(key, _own_part(target, value), target)):
                raise FileError(f"{lost}. Build the model in {value.dtype}.")

    def clean_name(self, saved: str) -> str:
        return self._names.clean(self.keys.get(saved) or self._names.match([saved])[saved])

    def parameter_values(self) -> dict[int, Saved]:
        """The saved value of each live parameter that has one in floating point, by the parameter's id."""
        found = {}
        for key, value in self.values.items():
            param: Any = self._names.parameters.get(self._names.clean(key))
            usable = has_shape(param) and has_shape(value) and value.dtype.is_floating_point
            if usable and value.shape == param.shape:
                found[id(param)] = value
        return found

    def apply(self) -> None:
        live, values = self._names.state, {}
        for key, value in self.values.items():
            target: Any = live.get(key)
            in_place = isinstance(value, StoredShards) or is_dtensor(target)
            if in_place and has_shape(target) and target.shape == value.shape:
                values[key] = fill(target, value)  # The load then copies it onto itself, which is free.
            elif isinstance(value, Tensor) and not key.endswith(EXTRA_STATE_KEY):
                values[key] = value
            else:
                values[key] = copy.deepcopy(value)
        self._names.model.load_state_dict(self._state_dict(values), strict=False)
