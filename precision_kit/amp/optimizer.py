"""What `initialize` does to an optimizer: it stays the same object, and its methods go through the engine."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_kit._masters import masters_among, optimizer_params, weight_of, weights_of
from precision_kit._tensors import copy_, gradients_of, outside_autocast, to_device
from precision_kit.amp.functions import disable_casts
from precision_kit.amp.gradients import UnscalePerBlock
from precision_kit.amp.options import UsageError
from precision_kit.amp.scalers import Scaler, from_native
from precision_kit.amp.weights import MasterEditTracker
from precision_kit.clipping.layout import plan_overflow_layout
from precision_kit.clipping.total import measure_gradients
from precision_kit.optim import AmpOptimizer
from precision_kit.optim.engine import StepEngine, evaluates_once, refuse_inside_backward, split_closure
from precision_kit.optim.guards import marks
from precision_kit.optim.guards.interception import intercept, moving_methods
from precision_kit.optim.guards.refusals import FAILED_STEP
from precision_kit.optim.join import CatchUp
from precision_kit.optim.masters import copies
from precision_kit.optim.masters.substitution import check_replaceable
from precision_kit.optim.table import Table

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
        return iter(optimizer_params(optimizer))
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
    copies.check_params(optimizer_params(optimizer))
    if use_masters:
        check_replaceable(optimizer, optimizer_params(optimizer))
        if any(map(nn.parameter.is_lazy, optimizer_params(optimizer))):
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
        self.engine, self._owner = StepEngine(optimizer, model, use_masters, spare_compact=False), owner
        self.accumulation, self.master_edits = UnscalePerBlock(self.engine), MasterEditTracker()
        self.overflowed: Tensor | None = None
        self.params()
        for name in ("step", "zero_grad", "add_param_group", "state_dict", "load_state_dict"):
            intercept(optimizer, name, getattr(self, f"_on_{name}"), keep=True)
        for name in moving_methods(optimizer):
            intercept(optimizer, name, self._on_other_method, keep=True)
        for nested in self.engine.nested:
            intercept(nested, "step", self._on_nested_step, keep=True)
        # A well-known recipe for resuming apex at O2 calls the second, and sets an attribute on the first.
        vars(optimizer).update(_amp_stash=self, _lazy_init_maybe_master_weights=self.params)
        if not hasattr(optimizer, "join_hook"):
            vars(optimizer)["join_hook"] = self._join_hook

    def _join_hook(self, **kwargs: Any) -> CatchUp:
        """Lets `Join([model, optimizer])` take the optimizer. It reads the two attributes after this call."""
        params = self.params()
        vars(self.engine.optimizer).update(join_device=params[0].device, join_process_group=dist.group.WORLD)
        return CatchUp(self.engine, plan_overflow_layout(params), self.loss_scalers, dist.group.WORLD)

    @property
    def loss_scalers(self) -> list[Scaler]:
        return self._owner.loss_scalers

    @property
    def is_scaling(self) -> bool:
        return not all(scaler.is_one for scaler in self.loss_scalers)

    def params(self) -> list[Tensor]:
        """The optimizer's parameters, with masters for any that were added or unfrozen meanwhile."""
        table = self.engine.table()
        self.master_edits.track(table.masters)
        return table.params

    def note_block(self, overflowed: Tensor, norms: Tensor, loss: Tensor, scale: Tensor | None) -> None:
        self.engine.skips.note(overflowed, norms, [loss], scale)
        if self.overflowed is not None:
            overflowed = overflowed | to_device(self.overflowed, norms.device)
        self.overflowed = overflowed

    @outside_autocast()
    def _check_gradients(self) -> None:
        """Raise if the gradients are wrong, and look for an overflow in any that no block has seen."""
        accumulation, params = self.accumulation, self.params()
        accumulation.check_before_step(params, self.is_scaling)
        if accumulation.unchecked or not accumulation.has_run:
            total, norms = measure_gradients(params, plan_overflow_layout(params), 2.0, params[0].device)
            self.note_block(~total.isfinite(), norms, torch.zeros_like(total), None)

    def _skip_flag(self) -> Tensor:
        if self.overflowed is None:
            return torch.zeros((), dtype=torch.bool, device=self.engine.device)
        return to_device(self.overflowed, self.engine.device)

    def _evaluate(self, closure: Callable[[], Any]) -> tuple[Any, bool]:
        with torch.enable_grad():
            loss = closure()
        self._check_gradients()
        return loss, not self.overflowed

    def _on_step(self, optimizer: Optimizer, own: Method, *args: Any, **kwargs: Any) -> Any:
        refuse_inside_backward(optimizer, "step")
        engine, result = self.engine, None
        closure, rest, kwargs = split_closure(args, kwargs)
        if closure is not None and evaluates_once(optimizer):
            with torch.enable_grad():
                result, closure = closure(), None
        if closure is None and engine.methods.may_be_midway:
            return self._call("step", functools.partial(own, *rest, **kwargs))
        if closure is None or self.accumulation.has_run or self.accumulation.is_scaled:
            self._check_gradients()
        self.master_edits.write_edited_masters()
        if skipped := bool(self.overflowed):
            copies.sync_masters_from_weights(self.master_edits.masters)
        elif closure is not None:
            evaluate = functools.partial(self._evaluate, closure)
            result = engine.update_with_closure(evaluate, True, lambda ours: own(ours, *rest, **kwargs))
            skipped = bool(self.overflowed)
        else:
            returned = self._update(rest, kwargs)
            result = returned if result is None else result
        self.finish(skipped)
        return result

    def _update(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        table = Table.of(self.engine.optimizer)
        plan = self.engine.plan(table, True, args, kwargs)
        try:
            with disable_casts():
                return self.engine.update(plan, None, self._skip_flag())
        except BaseException:
            if any(job.changed for _, job in plan):
                self.accumulation.suspects.add(FAILED_STEP, table.weights)
            raise

    # With `finish`, the next two are the `Policy` for a method other than `step`.

    def prepare(self) -> bool:
        refuse_inside_backward(self.engine.optimizer, "step")
        self._check_gradients()
        return not self.overflowed

    def put_back(self) -> None:
        pass

    @outside_autocast()
    def finish(self, skipped: bool) -> None:
        self.engine.skips.count(torch.full((), skipped, device=self.engine.device))
        self.overflowed = None
        self.master_edits.accept_values()
        self.accumulation.finish_step(optimizer_params(self.engine.optimizer))
        if skipped and self._owner.verbosity > 0:
            scales = ", ".join(f"{scaler.loss_scale():g}" for scaler in self._owner.loss_scalers)
            logger.warning("Gradient overflow. Skipping this step; the loss scale is now %s.", scales)
        self.engine.finish_step(None if skipped else 0)

    def _on_zero_grad(self, optimizer: Optimizer, own: Method, *args: Any, **kwargs: Any) -> None:
        self.engine.zero_grad(optimizer, own, *args, **kwargs)
        self.accumulation.clear()
        marks.unmark(gradients_of(weights_of(optimizer_params(optimizer))))

    def _on_nested_step(self, nested: Optimizer, own: Method, *args: Any, **kwargs: Any) -> Any:
        self.engine.check_whole(nested)
        return self._call(f"{type(nested).__name__}.step", functools.partial(own, *args, **kwargs))

    def _on_other_method(self, _: Optimizer, own: Method, *args: Any, **kwargs: Any) -> Any:
        return self._call(own.__name__, functools.partial(own, *args, **kwargs))

    def _call(self, name: str, method: Callable[[], Any]) -> Any:
        self.params()
        self.master_edits.write_edited_masters()
        table = Table.of(self.engine.optimizer)
        idle = not gradients_of((*table.weights, *table.masters))
        try:
            return self.engine.call_method(name, method, table, None if idle else self)
        finally:
            self.master_edits.accept_values()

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
        unsaved = masters_among([param for index, param in enumerate(params) if index not in saved])
        copy_(unsaved, [weight_of(master) for master in unsaved])
        self.master_edits.accept_values()
