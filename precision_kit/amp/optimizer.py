"""What `initialize` does to an optimizer: it stays the same object, and its methods go through the engine."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_kit._tensors import copy_, outside_autocast, to_device
from precision_kit._warnings import warn_caller
from precision_kit.amp.functions import disable_casts
from precision_kit.amp.gradients import UnscalePerBlock
from precision_kit.amp.options import UsageError
from precision_kit.amp.scalers import Scaler, from_native
from precision_kit.amp.weights import MasterEditTracker
from precision_kit.clipping.layout import plan_overflow_layout
from precision_kit.clipping.parameters import weight_of
from precision_kit.optim import AmpOptimizer, masters
from precision_kit.optim.engine import StepEngine, evaluates_once
from precision_kit.optim.interception import extra_methods, intercept
from precision_kit.optim.join import CatchUp, check_join
from precision_kit.optim.substitution import check_replaceable

logger = logging.getLogger("precision_kit.amp")

Method = Callable[..., Any]


def apex_state_of(optimizer: object) -> "ApexOptimizerState | None":
    state = getattr(optimizer, "_amp_stash", None)
    return state if isinstance(state, ApexOptimizerState) else None


def master_params(optimizer: Optimizer) -> Iterator[Tensor]:
    """List the tensors that an optimizer updates, for example to clip their gradients.

    After a `scale_loss` block, their gradients have been divided by the loss scale.

    Args:
        optimizer: One optimizer.

    Returns:
        An iterator over its parameters. A weight that has an fp32 master, as at O2, is represented by that.
    """
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"master_params takes one optimizer, got {type(optimizer).__name__}.")
    if (state := apex_state_of(optimizer)) is None:
        return iter(masters.optimizer_params(optimizer))
    params = state.params()
    state.master_edits.sync_if_weights_changed()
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
        check_replaceable(optimizer, masters.optimizer_params(optimizer))
        if any(map(nn.parameter.is_lazy, masters.optimizer_params(optimizer))):
            raise UsageError(
                "A lazy layer's parameters have no shape yet, so they cannot get fp32 masters. Run one "
                "batch through the model first."
            )


class ApexOptimizerState:
    """All that amp keeps for one optimizer, at `optimizer._amp_stash`.

    Each method whose name starts with `_on` takes the optimizer, its own method, and that call's arguments.

    Args:
        owner: Has `loss_scalers` and `verbosity`, which are looked up at each use.
        model: Gives names to messages, and has its BatchNorm statistics kept finite.

    Attributes:
        overflowed: Whether the next step is to be skipped, or None if no block has checked.
    """

    def __init__(self, optimizer: Optimizer, owner: Any, model: nn.Module | None, use_masters: bool) -> None:
        self.engine, self._owner = StepEngine(optimizer, model, use_masters), owner
        self.accumulation, self.master_edits = UnscalePerBlock(self.engine.sums), MasterEditTracker()
        self.overflowed: Tensor | None = None
        self._scaled_by = owner.loss_scalers if self._is_scaling() else None
        self.params()
        for name in ("step", "zero_grad", "add_param_group", "state_dict", "load_state_dict"):
            intercept(optimizer, name, getattr(self, f"_on_{name}"), keep=True)
        for name in extra_methods(optimizer):
            intercept(optimizer, name, self._on_other_method, keep=True)
        # A well-known recipe for resuming apex at O2 calls the second, and sets an attribute on the first.
        vars(optimizer).update(_amp_stash=self, _lazy_init_maybe_master_weights=self.params)
        self._warned_of_join = False
        if not hasattr(optimizer, "join_hook"):
            vars(optimizer)["join_hook"] = self._join_hook

    def _join_hook(self, **kwargs: Any) -> CatchUp:
        """Lets `Join([model, optimizer])` take the optimizer. It reads the two attributes after this call."""
        params = self.params()
        vars(self.engine.optimizer).update(join_device=params[0].device, join_process_group=dist.group.WORLD)
        return CatchUp(self.engine, plan_overflow_layout(params), self._owner.loss_scalers, dist.group.WORLD)

    def check_join(self, wrappers: Sequence[nn.Module]) -> None:
        """Warn once if one of these DDP models is under a `Join` that lacks the optimizer."""
        engine, scalers = self.engine, self._owner.loss_scalers
        for wrapper in wrappers:
            self._warned_of_join = self._warned_of_join or check_join(
                engine.optimizer, wrapper, engine, scalers
            )

    def params(self) -> list[Tensor]:
        """The optimizer's parameters, with masters for any that were added or unfrozen meanwhile."""
        params = self.engine.params()
        self.master_edits.track(masters.masters_among(params))
        return params

    def note_block(self, overflowed: Tensor, norms: Tensor, loss: Tensor, scale: Tensor | None) -> None:
        self.engine.skips.note(overflowed, norms, [loss], scale)
        if self.overflowed is not None:
            overflowed = overflowed | to_device(self.overflowed, norms.device)
        self.overflowed = overflowed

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

    def _skip_flag(self) -> Tensor:
        device = masters.optimizer_params(self.engine.optimizer)[0].device
        if self.overflowed is None:
            return torch.zeros((), dtype=torch.bool, device=device)
        return to_device(self.overflowed, device)

    @outside_autocast()
    def _read_flags(self) -> bool:
        """Copy edited masters into their weights, and return whether to skip. This reads the device once."""
        skipped = self._skip_flag()
        *edited, overflowed = torch.cat(
            [to_device(self.master_edits.edited(), skipped.device), skipped[None]]
        ).tolist()
        self.master_edits.write_edited_masters(edited)
        return overflowed

    def _evaluate(self, closure: Callable[[], Any]) -> tuple[Any, bool]:
        with torch.enable_grad():
            loss = closure()
        self._check_gradients()
        return loss, not self.overflowed

    def _on_step(
        self, optimizer: Optimizer, _: Method, closure: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        engine, result = self.engine, None
        if callable(closure) and evaluates_once(optimizer):
            with torch.enable_grad():
                result, closure = closure(), None
        self._check_gradients()
        skipped = self._read_flags()
        if skipped:
            masters.sync_masters_from_weights(self.master_edits.masters)
        elif callable(closure):
            result = engine.update_with_closure(functools.partial(self._evaluate, closure), *args, **kwargs)
            skipped = bool(self.overflowed)
        else:
            args = (closure, *args) if args or closure is not None else ()  # Some take a metric first.
            flag = self._skip_flag()
            with disable_casts():
                returned = engine.update(engine.plan(flag.device, True, *args, **kwargs), None, flag)
            result = returned if result is None else result
        self._finish_step(skipped)
        return result

    @outside_autocast()
    def _finish_step(self, skipped: bool) -> None:
        self.engine.skips.count(self._skip_flag())
        self.overflowed = None
        self.master_edits.accept_values()
        self.accumulation.finish_step(masters.optimizer_params(self.engine.optimizer))
        if skipped and self._owner.verbosity > 0:
            scales = ", ".join(f"{scaler.loss_scale():g}" for scaler in self._owner.loss_scalers)
            logger.warning("Gradient overflow. Skipping this step; the loss scale is now %s.", scales)
        self.engine.finish_step(None if skipped else 0)

    def _on_zero_grad(self, optimizer: Optimizer, own: Method, *args: Any, **kwargs: Any) -> None:
        self.engine.zero_grad(optimizer, own, *args, **kwargs)
        self.accumulation.clear()

    def _on_other_method(self, _: Optimizer, own: Method, *args: Any, **kwargs: Any) -> Any:
        if masters.masters_among(self.params()):
            self._read_flags()
        result = self.engine.call_method(own, *args, **kwargs)
        self.master_edits.accept_values()
        return result

    def _on_add_param_group(self, _: Optimizer, __: Method, param_group: dict[str, Any]) -> None:
        self.engine.add_param_group(param_group)
        self.params()

    def _on_state_dict(self, _: Optimizer, __: Method) -> dict[str, Any]:
        """`AmpOptimizer`'s layout, with the first scaler as its own and all of them as "loss_scalers"."""
        scalers: list[Scaler] = self._owner.loss_scalers
        state = self.engine.state_dict(None if scalers[0].is_one else scalers[0].native)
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

    def _on_load_state_dict(self, _: Optimizer, __: Method, state_dict: Mapping[str, Any]) -> None:
        amp = state_dict.get("amp") if isinstance(state_dict, Mapping) else None
        # apex kept the scales elsewhere, so a state without them is nothing to warn of.
        scalers = self._match_scalers(amp) if amp else []
        self.engine.load_state_dict(state_dict, None)
        for scaler, state in scalers:
            scaler.load_state_dict(state)
        saved, params = amp["master_weights"] if amp else {}, self.params()
        unsaved = masters.masters_among([param for index, param in enumerate(params) if index not in saved])
        copy_(unsaved, [weight_of(master) for master in unsaved])
        self.master_edits.accept_values()
