"""The load of a whole run. Each object is loaded by what it is, whichever argument it came in."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from precision_kit._files import FileError
from precision_kit._masters import optimizer_params
from precision_kit._messages import format_names
from precision_kit._wrappers import ModelNames
from precision_kit.checkpoint.arguments import LoadRequest, is_optimizer
from precision_kit.checkpoint.formats.contents import Contents
from precision_kit.checkpoint.formats.dcp import with_live_keys
from precision_kit.checkpoint.formats.encoding import map_tensors
from precision_kit.checkpoint.formats.foreign import listed_names
from precision_kit.checkpoint.formats.parameters import (
    DESCRIPTION_KEY,
    check_trains_the_run,
    is_described,
    module_prefix,
)
from precision_kit.checkpoint.formats.stored_shards import placed_like
from precision_kit.checkpoint.loaders import LoaderPlan
from precision_kit.checkpoint.restore.optimizer import OptimizerPlan
from precision_kit.checkpoint.restore.parameters import ParametersPlan
from precision_kit.checkpoint.restore.scheduler import knows_its_rates, restore_rates, scheduler_state
from precision_kit.distributed import get_world_size
from precision_kit.rng import check_rng_state, set_rng_state

_Load = Callable[[contextlib.ExitStack], object]  # It is given the stack on which to put its undoing.


def _belongs_to_rank(target: Any, differed: bool) -> bool:
    """Whether an object's state is valid only on the rank that saved it.

    A loader's always is, because ranks at the same position read different samples. A module's never is,
    because its replicas differ only in their buffers. Any other's is if it `differed` between the ranks.
    """
    return isinstance(target, DataLoader) or (differed and not isinstance(target, nn.Module))


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except FileError as error:
        raise type(error)(f"for stateful[{name!r}], {error}") from error


class RunPlan:
    """A checked load. Building it raises if anything does not fit, and only `apply` changes the run.

    Attributes:
        missing, unexpected: The keys that only the model has, and those that only the file has.
        notes: What the load leaves out or converts. It is complete after `apply`.
    """

    def __init__(self, request: LoadRequest, names: ModelNames, contents: Contents) -> None:
        self._request, self._contents, resume = request, contents, request.mode == "resume"
        self.notes = contents.notes if resume else []
        contents.notes = self.notes
        self._weights = ParametersPlan(request.mode == "pretrain" or bool(self._live_optimizers()))
        self._optimizers: dict[int, OptimizerPlan] = {}  # By the optimizer's id.
        # What is loaded before the weights, each with its name: code that we cannot check, but can undo.
        self._loads: list[tuple[str, _Load]] = []
        self._loaders: list[tuple[str, _Load]] = []  # These we cannot.
        weights = self._weights.add_module("", names, contents, request.strict)
        self.missing, self.unexpected = weights.missing, weights.unexpected
        stateful = self._saved_states()
        for name, (target, state) in stateful.items():
            if isinstance(target, nn.Module):
                with _naming(name):
                    self._add_module(name, target, state)
        self._add_optimizers(stateful)
        if resume and request.scheduler is not None:
            if contents.scheduler is None:
                self._skip("it has no state of a scheduler")
            else:
                self._add_scheduler(
                    "the scheduler", request.scheduler, contents.scheduler, contents.scheduler_class
                )
        elif contents.scheduler is not None and id(request.optimizer) in self._optimizers:
            self.notes.append("its scheduler is not loaded, as scheduler= is not given")
        for name, (target, state) in stateful.items():
            if not isinstance(target, nn.Module) and id(target) not in self._optimizers:
                with _naming(name):
                    self._add_other(f"stateful[{name!r}]", target, state)
        self._rng = copy.deepcopy(contents.rng) if resume else None
        if self._rng is not None:
            try:
                check_rng_state(self._rng)
            except ValueError as error:
                raise FileError(f"its random generators cannot be restored ({error.__cause__!r}).") from error

    def _skip(self, problem: str, hint: str = "") -> None:
        if self._request.strict:
            raise FileError(f"{problem}.{hint} To start that afresh, leave it out or pass strict=False.")
        self.notes.append(f"{problem}, so that starts afresh")

    def _saved_states(self) -> dict[str, tuple[Any, Any]]:
        """By name, each object of `stateful` that is to be loaded, and its saved state."""
        contents, targets, mode = self._contents, self._request.stateful or {}, self._request.mode
        if mode == "resume" and (unused := [repr(name) for name in contents.stateful if name not in targets]):
            self.notes.append(f"its {format_names(unused)} are not loaded, as stateful= does not name them")
        if targets and mode == "pretrain":
            self.notes.append(f"mode='pretrain' leaves {format_names(map(repr, targets))} as they were")
            return {}
        available = {**contents.extra, **contents.stateful}  # Other tools keep an EMA beside the model.
        resized, found = contents.world_size not in (None, get_world_size()), {}
        for name, target in targets.items():
            if name not in available:
                has = format_names(map(repr, contents.stateful or contents.extra)) or "none"
                self._skip(f"it has no state for stateful[{name!r}] (it has {has})")
            elif resized and _belongs_to_rank(target, name in contents.stateful_by_rank):
                self._skip(
                    f"each rank had its own stateful[{name!r}], and the world size was "
                    f"{contents.world_size}, not {get_world_size()}"
                )
            else:
                found[name] = target, available[name]
        return found

    def _add_module(self, name: str, module: nn.Module, state: Any) -> None:
        if not isinstance(state, Mapping):
            raise FileError(f"it holds a {type(state).__name__}, not the state dict of a module.")
        plan = self._weights.add_module(
            module_prefix(name), ModelNames(module), Contents(state), self._request.strict
        )
        if left := plan.missing + plan.unexpected:
            self.notes.append(f"{format_names(left)} of stateful[{name!r}] are not loaded")

    def _saved_optimizer(self, state: Mapping[str, Any]) -> Contents:
        """An optimizer's entry of `stateful`, in the form that the file has for its first optimizer."""
        own = {key: value for key, value in state.items() if key != DESCRIPTION_KEY}
        return Contents({}, own, **state.get(DESCRIPTION_KEY, {}), notes=self.notes)

    def _add_optimizers(self, stateful: dict[str, tuple[Any, Any]]) -> None:
        contents, optimizer, parameters = self._contents, self._request.optimizer, self._weights
        for saved in (
            contents,
            *map(self._saved_optimizer, filter(is_described, contents.stateful.values())),
        ):
            parameters.add_masters(saved)
        if optimizer is not None and self._request.mode == "resume":
            if contents.optimizer is None:
                self._skip("it has no state of an optimizer", contents.optimizer_hint)
            else:
                check_trains_the_run(parameters.parameters, optimizer)
                if (
                    self._add_optimizer("the optimizer", optimizer, contents).used_scalers
                    and contents.scaler_key
                ):
                    del contents.extra[contents.scaler_key]
        elif optimizer is not None and self._request.mode == "eval" and contents.outside:
            parameters.add_outside(optimizer, contents)
        for name, (target, state) in stateful.items():
            if is_optimizer(target) and isinstance(state, Mapping) and id(target) not in self._optimizers:
                saved = self._saved_optimizer(state)
                if not is_described(state) and (listed := listed_names(state)):
                    saved = dataclasses.replace(saved, parameter_names=parameters.with_prefix(target, listed))
                with _naming(name):
                    self._add_optimizer(f"stateful[{name!r}]", target, saved)

    def _add_optimizer(self, what: str, optimizer: Any, saved: Contents) -> OptimizerPlan:
        plan = OptimizerPlan(optimizer, self._weights, saved, self._request.strict)
        self._optimizers[id(optimizer)] = plan
        self._weights.add_outside(optimizer, saved)
        self._loads.append((what, plan.apply))
        return plan

    def _live_optimizers(self) -> list[Any]:
        first, others = self._request.optimizer, (self._request.stateful or {}).values()
        return [*([] if first is None else [first]), *filter(is_optimizer, others)]

    def _plan_under(self, scheduler: Any) -> OptimizerPlan | None:
        """The plan for a scheduler's optimizer. One that names none is taken to be the first optimizer's."""
        own: Any = getattr(scheduler, "optimizer", self._request.optimizer)
        if id(own) in self._optimizers or not hasattr(own, "param_groups"):
            return self._optimizers.get(id(own))
        params = set(map(id, optimizer_params(own)))  # One of the two wraps the other.
        sharing = (
            one for one in self._live_optimizers() if not params.isdisjoint(map(id, optimizer_params(one)))
        )
        return self._optimizers.get(id(next(sharing, None)))

    def _add_scheduler(self, what: str, scheduler: Any, state: Any, saved_class: str | None) -> None:
        plan, live = self._plan_under(scheduler), scheduler.state_dict()
        state = with_live_keys(state, live) if self._contents.string_keys else state
        whole = plan is not None and len(plan.groups) == len(getattr(scheduler, "base_lrs", plan.groups))
        groups = plan.scheduler_groups if plan is not None and whole else None
        self._add_load(
            what, scheduler, scheduler_state(scheduler, state, saved_class, groups, self.notes), live
        )
        if plan is None and knows_its_rates(scheduler):
            self._loads.append((what, lambda undo: restore_rates(scheduler, undo)))
        elif plan is None:
            self.notes.append("the learning rate is not restored, as no optimizer was loaded")

    def _add_other(self, what: str, target: Any, state: Any) -> None:
        if isinstance(target, LRScheduler):
            self._add_scheduler(what, target, state, None)
        elif isinstance(target, DataLoader):  # Asking for its state would start its workers.
            plan = LoaderPlan(target, placed_like(state, {}), self.notes)
            self._loaders.append((what, lambda _: plan.apply()))
        else:
            live = target.state_dict()
            state = with_live_keys(state, live) if self._contents.string_keys else state
            self._add_load(what, target, placed_like(state, live), live)

    def _add_load(self, what: str, target: Any, state: Any, live: Any) -> None:
        before = map_tensors(live, lambda tensor, _: tensor.detach().clone())

        def load(undo: contextlib.ExitStack) -> None:
            undo.callback(target.load_state_dict, before)
            target.load_state_dict(state)

        self._loads.append((what, load))

    def apply(self) -> None:
        with contextlib.ExitStack() as undo:
            for what, load in (*self._loads, *self._loaders):
                try:
                    load(undo)
                except (FileError, MemoryError, torch.OutOfMemoryError):
                    raise
                except Exception as error:
                    raise FileError(f"{what} refused its state ({error!r:.300}).") from error
            self._weights.apply()
            undo.pop_all()
        for optimizer in self._live_optimizers():
            plan = self._optimizers.get(id(optimizer))
            if plan is None or not plan.loads_own_masters:
                self._weights.fill_masters(optimizer)
            if plan is not None:
                plan.refresh_after_load()
        if self._rng is not None:
            set_rng_state(self._rng)
