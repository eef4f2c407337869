"""What `initialize` does to an optimizer: it stays the same object, and five of its methods grow."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_kit._tensors import copy_, outside_autocast, send
from precision_kit._warnings import warn_caller
from precision_kit.amp.functions import disable_casts
from precision_kit.amp.gradients import Accumulation
from precision_kit.amp.options import UsageError
from precision_kit.amp.scalers import Scaler, from_native
from precision_kit.amp.weights import MasterRecord
from precision_kit.clipping.parameters import weight_of
from precision_kit.optim import AmpOptimizer, OverflowReport, inner_step, masters
from precision_kit.optim.batch_norm_guard import BatchNormGuard
from precision_kit.optim.overflow import SkipRecord
from precision_kit.optim.state import pack_state, unpack_state

logger = logging.getLogger("precision_kit.amp")

_METHODS = ("step", "zero_grad", "add_param_group", "state_dict", "load_state_dict")


def stash_of(optimizer: object) -> "Stash | None":
    stash = getattr(optimizer, "_amp_stash", None)
    return stash if isinstance(stash, Stash) else None


def master_params(optimizer: Optimizer) -> Iterator[Tensor]:
    """The tensors that the optimizer updates. After a `scale_loss` block they hold the true gradients."""
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"master_params takes one optimizer, got {type(optimizer).__name__}.")
    if (stash := stash_of(optimizer)) is None:
        return iter(masters.optimizer_params(optimizer))
    params = stash.params()
    stash.record.follow_loaded_weights()
    return iter(params)


def check_optimizer(optimizer: Any, use_masters: bool) -> None:
    if hasattr(optimizer, "_amp_stash") or isinstance(optimizer, AmpOptimizer):
        raise UsageError(
            f"This {type(optimizer).__name__} already handles mixed precision, through amp.initialize, "
            "FP16_Optimizer or AmpOptimizer. Pass a plain optimizer, and only once."
        )
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected a torch.optim.Optimizer, got {type(optimizer).__name__}.")
    masters.check_listed_once(masters.optimizer_params(optimizer))
    if use_masters:
        masters.check_replaceable(optimizer)
        if any(map(nn.parameter.is_lazy, masters.optimizer_params(optimizer))):
            raise UsageError(
                "A lazy layer's parameters have no shape yet, so they cannot get fp32 masters. Run one "
                "batch through the model first."
            )


def _bind(optimizer: Optimizer, name: str, replacement: Callable[..., Any]) -> None:
    """Schedulers want a bound method, and one that was built earlier looks for its mark on it."""

    def method(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs)

    if hasattr(getattr(optimizer, name), "_wrapped_by_lr_sched"):
        vars(method)["_wrapped_by_lr_sched"] = True
    method.__name__ = name
    setattr(optimizer, name, MethodType(method, optimizer))


class Stash:
    """All that amp keeps for one optimizer, at `optimizer._amp_stash`.

    Args:
        owner: Has `loss_scalers` and `verbosity`, which are looked up at each use.
        model: Gives names to messages, and has its BatchNorm statistics kept finite.

    Attributes:
        overflowed: Whether the next step is to be skipped, or None if no block has checked.
    """

    def __init__(self, optimizer: Optimizer, owner: Any, model: nn.Module | None, use_masters: bool) -> None:
        self.optimizer, self.use_masters, self._owner, self._model = optimizer, use_masters, owner, model
        self.accumulation, self.record, self._guard = Accumulation(), MasterRecord(), BatchNormGuard(model)
        self.overflowed: Tensor | None = None
        self._skips, self._skipped_in_a_row = SkipRecord(self.params()[0].device), 0
        self._scaled_by = owner.loss_scalers if self._is_scaling() else None
        self._own = {name: getattr(optimizer, name) for name in _METHODS}
        for name in _METHODS:
            _bind(optimizer, name, getattr(self, name))
        # A well-known recipe for resuming apex at O2 calls the second, and sets an attribute on the first.
        vars(optimizer).update(_amp_stash=self, _lazy_init_maybe_master_weights=self.params)

    def _plain(self, **replacements: Any) -> Any:
        """The optimizer with its own methods, for code that would otherwise call back into ours."""
        shared = {"param_groups": self.optimizer.param_groups, "state": self.optimizer.state}
        return SimpleNamespace(**{**shared, **self._own, **replacements})

    def params(self) -> list[Tensor]:
        """The optimizer's parameters, with masters for any that were added or unfrozen meanwhile."""
        if self.use_masters:
            masters.create_masters(self.optimizer)
        params = masters.optimizer_params(self.optimizer)
        self.record.track(masters.masters_among(params))
        return params

    def note_block(self, overflowed: Tensor, norms: Tensor, loss: Tensor, scale: Tensor | None) -> None:
        self._skips.add(overflowed, norms, [loss], scale)
        if self.overflowed is not None:
            overflowed = overflowed | send(self.overflowed, norms.device)
        self.overflowed = overflowed

    def _report(self) -> OverflowReport:
        named = () if self._model is None else self._model.named_parameters()
        names = {id(param): name for name, param in named}
        params = masters.optimizer_params(self.optimizer)
        return self._skips.report(
            [names.get(id(weight_of(p)), f"parameter {i}") for i, p in enumerate(params)]
        )

    def _is_scaling(self) -> bool:
        return not all(scaler.is_one for scaler in self._owner.loss_scalers)

    def _check_gradients(self) -> None:
        scaling = self._is_scaling()
        if not scaling and self._scaled_by not in (None, self._owner.loss_scalers):
            self._scaled_by = None
            warn_caller(
                "A later amp.initialize turned loss scaling off for this optimizer too, so its small "
                "gradients may vanish. The last call sets the scales of the whole process: make this "
                "optimizer's call the last, or give the other one loss_scale='dynamic'."
            )
        self.accumulation.check_before_step(self.params(), scaling)

    @outside_autocast()
    def _prepare_update(self) -> bool:
        """Bring the masters up to date, or return False for an overflow. This is the step's one host read."""
        self._check_gradients()
        flags = self.record.edited()
        last = flags.new_zeros(1) if self.overflowed is None else self.overflowed[None]
        *edited, overflowed = torch.cat([send(flags, last.device), last]).tolist()
        self.record.reconcile(edited)
        return not overflowed

    def _evaluate(self, closure: Callable[[], Any]) -> tuple[Any, bool]:
        masters.write_weights(self.record.masters)
        with torch.enable_grad():
            loss = closure()
        self._check_gradients()
        return loss, not self.overflowed

    def step(self, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        result = None
        if callable(closure) and inner_step.calls_closure_once(self.optimizer):
            with torch.enable_grad():
                result, closure = closure(), None
        updated = self._prepare_update()
        if updated and callable(closure):
            plain = self._plain(step=lambda evaluate: self._own["step"](evaluate, *args, **kwargs))
            result = inner_step.step_with_rollback(
                plain, self.params(), functools.partial(self._evaluate, closure)
            )
            updated = not self.overflowed
        elif updated:
            args = (closure, *args) if args or closure is not None else ()  # Some take a metric first.
            with disable_casts():
                returned = self._own["step"](*args, **kwargs)
            result = returned if result is None else result
        self._finish_step(updated)
        return result

    @outside_autocast()
    def _finish_step(self, updated: bool) -> None:
        masters.write_weights(self.record.masters)
        self.record.remember()
        self.accumulation.finish_step(masters.optimizer_params(self.optimizer))
        self._guard.remember(repair=True)
        inner_step.note_step_attempt(self.optimizer)
        torch.clear_autocast_cache()  # The script's own autocast block may hold casts of the old weights.
        self.overflowed = None
        self._skipped_in_a_row = 0 if updated else self._skipped_in_a_row + 1
        if not updated and self._owner.verbosity > 0:
            scales = ", ".join(f"{scaler.loss_scale():g}" for scaler in self._owner.loss_scalers)
            logger.warning("Gradient overflow. Skipping this step; the loss scale is now %s.", scales)
        self._skips.raise_if_stuck(self._skipped_in_a_row, self._report)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._own["zero_grad"](*args, **kwargs)
        set_to_none = args[0] if args else kwargs.get("set_to_none", True)
        for master in self.record.masters:
            weight, master.grad = weight_of(master), None
            if weight.grad is not None:
                weight.grad = None if set_to_none else weight.grad.detach().zero_()
        self.accumulation.clear()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._own["add_param_group"](param_group)
        masters.check_added_group(self.optimizer)
        self.params()

    def state_dict(self) -> dict[str, Any]:
        """`AmpOptimizer`'s layout, with the first scaler as its own and all of them as "loss_scalers"."""
        self.params()
        scalers: list[Scaler] = self._owner.loss_scalers
        state = pack_state(self._plain(), None if scalers[0].is_one else scalers[0].rule)
        state["amp"]["loss_scalers"] = [{**each.state_dict(), "dynamic": each.dynamic} for each in scalers]
        return state

    def _match_scalers(self, amp: Mapping[str, Any]) -> list[tuple[Scaler, Mapping[str, Any]]]:
        """The saved scales that carry over. A static scale is a setting, so only its count does."""
        native = amp.get("scaler")
        saved = amp.get("loss_scalers") or ([from_native(native)] if native else [])
        pairs = []
        for index, scaler in enumerate(self._owner.loss_scalers):
            state = saved[index] if index < len(saved) else None
            if state is not None and state["dynamic"] == scaler.dynamic:
                state = state if scaler.dynamic else {**state, "loss_scale": scaler.loss_scale()}
                scaler.check_state(state)
                pairs.append((scaler, state))
            elif scaler.dynamic:
                logger.warning(
                    "The state has no dynamic scale for loss %d, so it starts from %g.",
                    index,
                    scaler.loss_scale(),
                )
        return pairs

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        params = self.params()
        amp = state_dict.get("amp") if isinstance(state_dict, Mapping) else None
        # apex kept the scales elsewhere, so a state without them is nothing to warn of.
        scalers = self._match_scalers(amp) if amp else []
        unpack_state(self._plain(), None, state_dict)
        for scaler, state in scalers:
            scaler.load_state_dict(state)
        saved = amp["master_weights"] if amp else {}
        unsaved = masters.masters_among([param for index, param in enumerate(params) if index not in saved])
        copy_(unsaved, [weight_of(master) for master in unsaved])
        self.record.remember()
        self._guard.remember()
