"""The values of a run's parameters: the model's, those of modules in `stateful`, and those outside."""

import contextlib
from typing import Any

from torch import Tensor

from precision_kit._files import FileError
from precision_kit._masters import masters_among, optimizer_params, weight_of
from precision_kit._values import cast_problem
from precision_kit._wrappers import ModelNames
from precision_kit.checkpoint.formats.contents import Contents
from precision_kit.checkpoint.formats.parameters import parameter_names, prefix_of
from precision_kit.checkpoint.formats.stored_shards import Saved, copy_preferring_master, fill, preload
from precision_kit.checkpoint.restore.weights import WeightsPlan, has_shape
from precision_kit.int8.interface import dequantizing_loads


class ParametersPlan:
    """A checked load of the weights, at the best precision that the file has. Only `apply` changes them.

    Args:
        will_train: Whether int8 layers that train must go on doing so, even if the file holds codes.

    Attributes:
        parameters: The live parameters that have names.
        weights, masters: The saved weight and fp32 master of a live parameter, by its id.
    """

    def __init__(self, will_train: bool) -> None:
        self._loading: Any = dequantizing_loads if will_train else contextlib.nullcontext
        self.parameters: dict[str, Tensor] = {}
        self.weights: dict[int, Saved] = {}
        self.masters: dict[int, Saved] = {}
        self._plans: dict[str, WeightsPlan] = {}  # By prefix.
        self._outside: list[Tensor] = []

    def add_module(self, prefix: str, names: ModelNames, contents: Contents, strict: bool) -> WeightsPlan:
        preload(contents.model, names.state.values())
        with self._loading(names.model):
            self._plans[prefix] = plan = WeightsPlan(names, contents, strict)
        self.parameters |= {prefix + name: param for name, param in names.parameters.items()}
        self.weights |= plan.parameter_values()
        return plan

    def live_name(self, saved: str) -> str:
        """The key in `parameters` of a saved name, if it has one."""
        plan = self._plans.get(prefix := prefix_of(saved))
        return saved if plan is None else prefix + plan.clean_name(saved.removeprefix(prefix))

    def with_prefix(self, optimizer: Any, listed: list[Any]) -> list[str | None] | None:
        """Another tool's names for an optimizer's parameters as ours, or None if they fit no module."""
        live = {id(weight_of(param)) for param in optimizer_params(optimizer)}
        for prefix in self._plans:
            if {id(self.parameters.get(self.live_name(prefix + name))) for name in listed} == live:
                return [prefix + name for name in listed]
        return None

    def add_masters(self, contents: Contents) -> None:
        """Take note of a saved optimizer's masters, which serve the weights even if it is not loaded."""
        preload(contents.masters, self.parameters.values())
        for at, name in enumerate(contents.parameter_names or ()):
            if name and at in contents.masters and (live := self.live_name(name)) in self.parameters:
                self.masters[id(self.parameters[live])] = contents.masters[at]

    def pair(self, optimizer: Any, listed: list[str | None]) -> list[int | None]:
        """For each of the optimizer's parameters, its place among the saved ones, or None.

        They are paired by name. Those that only one of the two runs has a module for are paired in order.
        """
        saved = [name and self.live_name(name) for name in listed]
        known = {id(self.parameters[name]): at for at, name in enumerate(saved) if name in self.parameters}
        spare = (at for at, name in enumerate(saved) if not name or prefix_of(name) not in self._plans)
        saved_modules = {"", *(prefix_of(name) for name in saved if name)}
        places = []
        labels = parameter_names(self.parameters, optimizer)
        for param, label in zip(optimizer_params(optimizer), labels, strict=True):
            at = known.get(id(weight_of(param)))
            in_order = at is None and (not label or prefix_of(label) not in saved_modules)
            places.append(next(spare, None) if in_order else at)
        return places

    def add_outside(self, optimizer: Any, contents: Contents) -> None:
        """Check the saved values of the parameters that only this optimizer holds."""
        if all(labels := parameter_names(self.parameters, optimizer)):
            return
        params, listed = optimizer_params(optimizer), contents.parameter_names
        places = [None] * len(params) if listed is None else self.pair(optimizer, listed)
        preload([contents.outside, contents.masters], params)
        lacking = 0
        for index, (param, at) in enumerate(zip(map(weight_of, params), places, strict=True)):
            if labels[index] or not has_shape(param):
                continue
            if at not in contents.outside:
                lacking += 1
                continue
            name, value = f"the optimizer's parameter {index}", contents.outside[at]
            if value.shape != param.shape:
                raise FileError(
                    f"{name} has shape {tuple(value.shape)} in the file, not {tuple(param.shape)}."
                )
            if lost := cast_problem(name, value, param):
                raise FileError(f"{lost}. Build it in {value.dtype}.")
            self._outside.append(param)
            self.weights[id(param)] = value
            if at in contents.masters:
                self.masters[id(param)] = contents.masters[at]
        if lacking:
            contents.notes.append(
                f"it has no values for {lacking} of the optimizer's parameters that are not in the model, so "
                "set those yourself"
            )

    def apply(self) -> None:
        for plan in self._plans.values():
            with self._loading(plan.model):
                plan.apply()
        for param in self._outside:
            fill(param, self.weights[id(param)])
        for param in {id(param): param for param in (*self.parameters.values(), *self._outside)}.values():
            weight, master = self.weights.get(id(param)), self.masters.get(id(param))
            if weight is None or master is None:
                continue
            if param.dtype != weight.dtype or param.dtype == master.dtype:
                copy_preferring_master(param, weight, master)

    def fill_masters(self, optimizer: Any) -> None:
        """Give each live master all the precision that the file has, as a master or as an fp32 weight."""
        for master in masters_among(optimizer_params(optimizer)):
            live = weight_of(master)
            weight, wide = self.weights.get(id(live)), self.masters.get(id(live))
            if weight is not None and wide is not None and weight.dtype != live.dtype:
                copy_preferring_master(master, weight, wide)
            elif (best := weight if wide is None else wide) is not None:
                fill(master, best)
