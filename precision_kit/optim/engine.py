"""The step engine: all that `AmpOptimizer` and `amp` do alike.

Each of the two decides when gradients are unscaled and checked. The engine owns the masters, clears
gradients, updates or skips, rolls closures back, reports overflows, and saves and loads the state.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_kit._tensors import HALF_DTYPES, is_capturing
from precision_kit._torch_private import note_step_attempt, version_of
from precision_kit.clipping.parameters import weight_of
from precision_kit.optim import marks, masters, state, substitution
from precision_kit.optim.batch_norm_guard import BatchNormGuard
from precision_kit.optim.interception import running
from precision_kit.optim.optimizer_list import OptimizerList
from precision_kit.optim.overflow import OverflowReport, SkipRecord
from precision_kit.optim.scaler import LossScaler
from precision_kit.optim.sums import Fp32Sums
from precision_kit.optim.updates import Job, Update, choose_update

Plan = list[tuple[Update, Job]]


class _Overflow(Exception):
    pass


def evaluates_once(optimizer: Optimizer) -> bool:
    """Whether the optimizer is known to evaluate a closure once, before it changes anything."""
    from_torch = type(optimizer).__module__.startswith("torch.optim.")
    return from_torch and not isinstance(optimizer, torch.optim.LBFGS)


class StepEngine:
    """Runs the step of one optimizer, or of an `OptimizerList`.

    Args:
        model: Gives names to messages, and has its BatchNorm statistics kept finite.
        use_masters: Whether trainable half parameters get fp32 masters.
        guard: One from a pickle, whose model may not be whole yet.

    Attributes:
        members: The optimizers that take steps.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module | None,
        use_masters: bool,
        guard: BatchNormGuard | None = None,
    ) -> None:
        self.optimizer, self.model, self.use_masters = optimizer, model, use_masters
        self.members = optimizer.optimizers if isinstance(optimizer, OptimizerList) else (optimizer,)
        self._masters: dict[int, Tensor] = {}  # By the id of the weight.
        self._versions: dict[int, int] = {}  # Of the weights, when their masters last agreed with them.
        self.sums, self.skips = Fp32Sums(), SkipRecord(self.params()[0].device)
        self.guard = guard or BatchNormGuard(model)
        marks.add_managed(optimizer)
        if not use_masters:
            for member in self.members:
                masters.warn_if_eps_vanishes(member)

    def names(self) -> list[str]:
        """A name for each parameter: the model's, the group's, or else its place."""
        known = {} if self.model is None else {id(p): name for name, p in self.model.named_parameters()}
        names = []
        for number, group in enumerate(self.optimizer.param_groups):
            for index, param in enumerate(group["params"]):
                given = group["param_names"][index] if "param_names" in group else None
                names.append(known.get(id(weight_of(param))) or given or f"param_groups[{number}][{index}]")
        return names

    def report(self) -> OverflowReport:
        return self.skips.report(self.names())

    def params(self) -> list[Tensor]:
        """The optimizer's parameters, with masters for any that were added, cast or unfrozen meanwhile."""
        params = masters.optimizer_params(self.optimizer)
        masters.check_listed_once(params)
        if self.use_masters:
            masters.check_weights(params, self.names)
            if weights := list(filter(masters.needs_master, params)):
                params = self._create_masters(weights)
        wide = masters.masters_among(params)
        if len(wide) != len(self._masters) or any(self._masters.get(id(weight_of(m))) is not m for m in wide):
            self._masters = {id(weight_of(master)): master for master in wide}
            self._versions = {id(w): self._versions.get(id(w), version_of(w)) for w in map(weight_of, wide)}
        if wide:
            masters.follow_devices(wide)
            for member in self.members:
                substitution.alias_state(member, self._masters)
                substitution.share_bitsandbytes_overrides(member, wide)
        return params

    def _create_masters(self, weights: Sequence[Tensor]) -> list[Tensor]:
        wanted = set(weights)
        for member in self.members:
            substitution.check_replaceable(member, wanted)
        for member in self.members:
            masters.create_masters(member, [p for p in masters.optimizer_params(member) if p in wanted])
        return masters.optimizer_params(self.optimizer)

    def master_of(self, weight: Tensor) -> Tensor:
        """The weight's master, brought up to date if torch has counted a write to the weight; or itself."""
        if id(weight) not in self._masters and self.use_masters and masters.needs_master(weight):
            self.params()
        master = self._masters.get(id(weight), weight)
        if master is not weight and self._versions[id(weight)] != version_of(weight):
            masters.sync_masters_from_weights([master])
            self._versions[id(weight)] = version_of(weight)
        return master

    @contextlib.contextmanager
    def own_methods(self) -> Iterator[None]:
        """In this block, calls to the optimizers are not intercepted."""
        with contextlib.ExitStack() as stack:
            for member in self.members:
                stack.enter_context(running(member))
            yield

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        with self.own_methods():
            self.optimizer.add_param_group(param_group)
        masters.check_added_group(self.optimizer)
        try:
            self.params()
        except ValueError:
            self.optimizer.param_groups.pop()
            raise

    def zero_grad(self, member: Optimizer, own: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Call `own`, the member's own `zero_grad`, and clear the gradients behind its masters alike."""
        set_to_none = args[0] if args else next(iter(kwargs.values()), True)
        for master in masters.masters_among(masters.optimizer_params(member)):
            weight, master.grad = weight_of(master), None
            if weight.grad is not None:
                weight.grad = None if set_to_none else weight.grad.detach().zero_()
        own(*args, **kwargs)

    def call_method(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a method that may move the masters, such as a schedule-free optimizer's `eval`."""
        wide = masters.masters_among(self.params())
        masters.sync_masters_from_weights(wide)
        with self.own_methods():
            result = own(*args, **kwargs)
        masters.write_weights(wide)
        return result

    def backward_pass(self, params: Sequence[Tensor], first: bool) -> contextlib.AbstractContextManager[None]:
        """The context for a pass that adds to the half gradients on the model, or is the `first` to."""
        return self.sums.adding([weight_of(master) for master in masters.masters_among(params)], first)

    def plan(self, device: torch.device, collected: bool, *args: Any, **kwargs: Any) -> Plan:
        """Choose each member's update. `args` and `kwargs` are for its step."""
        jobs = [Job(m, functools.partial(m.step, *args, **kwargs), device, collected) for m in self.members]
        plan = [(choose_update(job), job) for job in jobs]
        slow = [type(job.optimizer).__name__ for update, job in plan if not update.skips_on_device]
        if slow and is_capturing(device):
            raise RuntimeError(
                f"This {slow[0]} step must read the overflow flag, which a CUDA graph cannot capture. Use a "
                "torch optimizer with fused=True and capturable=True, and take a step that is not skipped "
                "before capturing."
            )
        return plan

    def update(self, plan: Plan, divisor: Tensor | None, skipped: Tensor) -> Any:
        """Update with the gradients over `divisor`. Unless all of the plan skips on the device, the caller
        must have read that `skipped` is false. Returns what the last member's step did."""
        self.sums.clear()
        with self.own_methods():
            return [update.apply(job, divisor, skipped) for update, job in plan][-1]

    def update_with_closure(self, evaluate: Callable[[], tuple[Any, bool]], *args: Any, **kwargs: Any) -> Any:
        """Step an optimizer that may evaluate at many points, such as LBFGS. Any overflow undoes the step.

        `evaluate` puts true gradients on the parameters, and returns the loss and whether they are finite.
        """
        optimizer, params = self.optimizer, self.params()
        wide = masters.masters_among(params)
        masters.sync_masters_from_weights(wide)
        values = [param.detach().clone() for param in params]
        saved = copy.deepcopy(dict(optimizer.state), {id(param): param for param in params})
        losses = []

        def closure() -> Any:
            masters.write_weights(wide)
            loss, finite = evaluate()
            losses.append(loss)
            if not finite:
                raise _Overflow
            return loss

        try:
            with self.own_methods():
                result = optimizer.step(closure, *args, **kwargs)
        except _Overflow:
            with torch.no_grad():
                for param, value in zip(params, values, strict=True):
                    param.copy_(value)
            optimizer.state.clear()
            optimizer.state.update(saved)
            result = losses[0]
        masters.write_weights(wide)
        return result

    def finish_step(self, in_a_row: int | None) -> None:
        """End a step, taken or skipped. `in_a_row` is the count of skips, if the caller has read it.

        Raises:
            NonFiniteGradientsError: If training has stopped.
        """
        for master in self._masters.values():
            master.grad = None
        if not in_a_row:
            self._versions = {key: version_of(weight_of(master)) for key, master in self._masters.items()}
        for member in self.members:
            note_step_attempt(member)
        self.sums.clear()
        self.guard.snapshot(restore_nonfinite=True)
        torch.clear_autocast_cache()  # An autocast block round the whole loop holds casts of the old weights.
        if self.skips.check_is_due:
            self.skips.raise_if_stuck(int(self.skips.in_a_row) if in_a_row is None else in_a_row, self.report)

    def state_dict(self, scaler: LossScaler | None) -> dict[str, Any]:
        self.params()
        with self.own_methods():
            return state.pack_state(self.optimizer, scaler)

    def load_state_dict(self, state_dict: Mapping[str, Any], scaler: LossScaler | None) -> None:
        """Load `state_dict`'s result, or a plain optimizer's state. Our part is checked before any change."""
        params = self.params()
        with self.own_methods():
            saved = state.unpack_state(self.optimizer, scaler, state_dict)
            # A layer that is frozen now was trained then. torch would round its state to the weight's dtype.
            frozen = [p for i, p in enumerate(params) if i in saved.trained and p.dtype in HALF_DTYPES]
            if frozen and self.use_masters:
                params = self._create_masters(frozen)
            self.optimizer.load_state_dict(saved.optimizer)
        masters.restore_masters(params, saved.masters)
        if scaler is not None and saved.scaler is not None:
            scaler.load_state_dict(saved.scaler)
        self.params()
        self.guard.snapshot()
