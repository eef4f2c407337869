"""Checking saved weights against a model, and then loading them."""

import copy
import functools
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from precision_kit._tensors import is_dtensor
from precision_kit.checkpoint.contents import Contents
from precision_kit.checkpoint.errors import Refusal, some
from precision_kit.checkpoint.names import ModelNames
from precision_kit.checkpoint.pieces import Pieces, Saved, fill, fill_precisely, offsets_of


def _hollow(value: Any) -> Tensor:
    return torch.empty(value.shape, dtype=value.dtype, device="meta")


def _stand_in(module: nn.Module) -> nn.Module:
    """A module that loads as `module` does, but into tensors without memory."""
    twin = object.__new__(type(module))
    vars(twin).update(
        {k: copy.copy(v) if type(v) in (dict, list, set) else v for k, v in vars(module).items()}
    )
    params = {
        n: p if p is None or is_lazy(p) else nn.Parameter(_hollow(p), False)
        for n, p in module._parameters.items()
    }
    buffers = {n: b if b is None or is_lazy(b) else _hollow(b) for n, b in module._buffers.items()}
    children = {name: None if child is None else _stand_in(child) for name, child in module._modules.items()}
    hooks = {  # A hook that is given its module must be given this one.
        key: functools.partial(vars(hook)["hook"], twin) if getattr(hook, "with_module", False) else hook
        for key, hook in module._load_state_dict_pre_hooks.items()
    }
    vars(twin).update(
        _parameters=params, _buffers=buffers, _modules=children, _load_state_dict_pre_hooks=hooks
    )
    return twin


def _has_shape(value: Any) -> bool:
    return isinstance(value, Pieces) or (isinstance(value, Tensor) and not is_lazy(value))


def _inner_prefix(saved: Mapping[str, Any], names: ModelNames) -> str:
    """The attribute of a LightningModule that holds this model, unless the model is that module."""

    def matches(prefix: str) -> int:
        keys = [key.removeprefix(prefix) for key in saved if key.startswith(prefix)]
        return len(names.state.keys() & names.match(keys).values())

    if matches(""):
        return ""
    counts = {prefix: matches(prefix) for prefix in {key.partition(".")[0] + "." for key in saved}}
    best = sorted(prefix for prefix, count in counts.items() if count and count == max(counts.values()))
    if len(best) > 1:
        raise Refusal(f"the model fits {some(map(repr, best))} equally well: pass the whole LightningModule.")
    return best[0] if best else ""


class WeightsPlan:
    """Raises if the weights do not fit. Nothing changes until `apply`.

    Attributes:
        keys: The model's key for each saved key.
        values: The saved values, under the model's keys.
        weights, masters: The saved weight and fp32 master of a live parameter, by its id.
    """

    def __init__(self, names: ModelNames, contents: Contents, strict: bool) -> None:
        self._names, saved, live = names, contents.model, names.state
        prefix = _inner_prefix(saved, names) if contents.nested else ""
        inner = names.match(key.removeprefix(prefix) for key in saved if key.startswith(prefix))
        self.keys = {prefix + key: target for key, target in inner.items()}
        self.values = {target: saved[key] for key, target in self.keys.items()}
        metadata = getattr(saved, "_metadata", None) or {}
        self._metadata = {
            # torch leaves this flag behind in a state dict that was once loaded with assign=True.
            target: {k: v for k, v in metadata[prefix + name].items() if k != "assign_to_params_buffers"}
            for name, target in names.match_modules(
                name.removeprefix(prefix) for name in metadata if name.startswith(prefix)
            ).items()
        }
        self._add_tied_weights()
        self.missing = [key for key in live if key not in self.values]
        self.unexpected = [key for key in self.values if key not in live]
        misfits = [problem for key in self.values if key in live and (problem := self._misfit(key))]
        if self.missing or self.unexpected or misfits or any(key.endswith("_int8") for key in live):
            self._rehearse(misfits)
        self.unexpected += [key for key in saved if key not in self.keys]
        self._check_keys(list(saved), strict)
        self.missing = [names.clean(key) for key in self.missing]
        self.weights, self.masters = self._find_weights(), self._find_masters(contents)

    def _add_tied_weights(self) -> None:
        """safetensors files hold a tied weight under only one of its names."""
        params, clean = self._names.parameters, self._names.clean
        given = {id(params[clean(key)]): value for key, value in self.values.items() if clean(key) in params}
        for key in self._names.state:
            if key not in self.values and id(params.get(clean(key))) in given:
                self.values[key] = given[id(params[clean(key)])]

    def _misfit(self, key: str) -> str | None:
        target, value = self._names.state[key], self.values[key]
        if not _has_shape(target) or key.endswith("_extra_state"):
            return None
        if target.is_meta:
            raise Refusal(f"{key} is on the meta device: call model.to_empty(device=...) before loading.")
        if not _has_shape(value):
            return f"{key} is a {type(value).__name__} in the file, not a tensor"
        if isinstance(value, Tensor) and (value.is_meta or is_dtensor(value)):
            raise Refusal(f"its {key} is a meta tensor or one rank's shard, so it lacks values.")
        if value.dtype == torch.int8 and target.is_floating_point():
            return f"{key} holds int8 codes in the file, but floats in the model"
        if value.shape != target.shape:
            return f"{key} has shape {tuple(value.shape)} in the file and {tuple(target.shape)} in the model"
        offsets_of(target, key)
        return None

    def _state_dict(self, values: Mapping[str, Any]) -> dict[str, Any]:
        state: Any = OrderedDict(values)
        state._metadata = copy.deepcopy(self._metadata)
        return state

    def _rehearse(self, misfits: list[str]) -> None:
        """Modules may rename, convert or resize what they load, so let a stand-in say what really fits."""
        live = self._names.state
        withheld = {key for key in live if not _has_shape(live[key]) or key.endswith("_extra_state")}
        values = {k: _hollow(v) if isinstance(v, Pieces) else v for k, v in self.values.items()}
        twin = _stand_in(self._names.model)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # That a copy to the meta device does nothing.
                state = self._state_dict({k: v for k, v in values.items() if k not in withheld})
                result = twin.load_state_dict(state, strict=False)
        except Exception as error:
            cause = some(misfits, 3) or " ".join(str(error).split())[:600].rstrip(".")
            raise Refusal(f"it does not fit the model: {cause}. Build the model as it was saved.") from error
        floats = {name for name, _ in twin.named_parameters(remove_duplicate=False)}
        if codes := [problem for problem in misfits if "int8" in problem and problem.split()[0] in floats]:
            raise Refusal(f"{some(codes, 3)}. Call convert_to_int8(model) before loading.")
        if result is not None:  # An override of load_state_dict may return nothing.
            self.missing = [key for key in result.missing_keys if key not in withheld or key not in values]
            self.unexpected = list(result.unexpected_keys)

    def _check_keys(self, saved: list[str], strict: bool) -> None:
        live = self._names.state
        quantized = any(key.endswith("_int8") for key in self.unexpected)
        hint = " It holds int8 layers: call convert_to_int8(model) before loading." if quantized else ""
        if live and set(self.values) <= set(self.unexpected):
            raise Refusal(
                f"none of its keys ({some(saved, 3)}) is one of the model's ({some(live, 3)}). It is another "
                f"model's checkpoint.{hint}"
            )
        if strict and (self.missing or self.unexpected):
            lacks = [f"it lacks {some(self.missing)}"] if self.missing else []
            has = [f"the model lacks {some(self.unexpected)}"] if self.unexpected else []
            raise Refusal(f"{', and '.join(lacks + has)}.{hint} To load the rest, pass strict=False.")

    def clean_name(self, saved: str) -> str:
        return self._names.clean(self.keys.get(saved) or self._names.match([saved])[saved])

    def _find_masters(self, contents: Contents) -> dict[int, Saved]:
        params, found = self._names.parameters, {}
        for index, name in enumerate(contents.parameter_names or ()):
            if name and index in contents.masters and (clean := self.clean_name(name)) in params:
                found[id(params[clean])] = contents.masters[index]
        return found

    def _find_weights(self) -> dict[int, Saved]:
        found = {}
        for key, value in self.values.items():
            param: Any = self._names.parameters.get(self._names.clean(key))
            usable = _has_shape(param) and _has_shape(value) and value.dtype.is_floating_point
            if usable and value.shape == param.shape:
                found[id(param)] = value
        return found

    def apply(self) -> None:
        live, values = self._names.state, {}
        for key, value in self.values.items():
            target: Any = live.get(key)
            in_place = isinstance(value, Pieces) or is_dtensor(target)
            if in_place and _has_shape(target) and target.shape == value.shape:
                values[key] = fill(target, value)  # The load then copies it onto itself, which is free.
            elif isinstance(value, Tensor) and not key.endswith("_extra_state"):
                values[key] = value
            else:
                values[key] = copy.deepcopy(value)
        self._names.model.load_state_dict(self._state_dict(values), strict=False)
        for param in self._names.model.parameters():
            weight, master = self.weights.get(id(param)), self.masters.get(id(param))
            if weight is None or master is None:
                continue
            if param.dtype != weight.dtype or param.dtype == master.dtype:
                fill_precisely(param, weight, master)
