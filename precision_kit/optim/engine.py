"""The step engine: all that `AmpOptimizer` and `amp` do alike.

Each of the two decides when gradients are unscaled and checked. The engine owns the masters, clears
gradients, updates or skips, rolls closures back, reports overflows, and saves and loads the state.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_kit._masters import optimizer_params, weight_of, weights_of
from precision_kit._tensors import HALF_DTYPES, is_capturing
from precision_kit._torch_private import inside_backward, note_step_attempt, versions_of
from precision_kit.optim import state
from precision_kit.optim.batch_norm_guard import BatchNormGuard
from precision_kit.optim.compact.optimizer import CompactAdamW
from precision_kit.optim.guards.interception import running
from precision_kit.optim.guards.other_optimizers import add_managed
from precision_kit.optim.masters import copies, substitution, temporary
from precision_kit.optim.masters.hooks import weights_follow_hooks
from precision_kit.optim.masters.sums import Fp32Sums
from precision_kit.optim.optimizer_list import OptimizerList
from precision_kit.optim.other_methods import OtherMethods, Policy
from precision_kit.optim.overflow import OverflowReport, SkipRecord
from precision_kit.optim.passes import Passes
from precision_kit.optim.scaler import LossScaler
from precision_kit.optim.snapshot import State, Values
from precision_kit.optim.strides import lay_out_state
from precision_kit.optim.table import Table
from precision_kit.optim.updates import Job, Update, choose_update

Plan = list[tuple[Update, Job]]


class _Overflow(Exception):
    pass


def evaluates_once(optimizer: Optimizer) -> bool:
    """Whether the optimizer is known to evaluate a closure once, before it changes anything."""
    from_torch = type(optimizer).__module__.startswith("torch.optim.")
    return (from_torch and not isinstance(optimizer, torch.optim.LBFGS)) or type(optimizer) is CompactAdamW


def split_closure(
    args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, Sequence[Any], dict[str, Any]]:
    """Take the closure, or None, out of a step's arguments. Some optimizers take a metric in its place."""
    rest = dict(kwargs)
    if args and (callable(args[0]) or (args[0] is None and len(args) == 1)):
        return args[0], args[1:], rest
    return rest.pop("closure", None), args, rest


def refuse_inside_backward(optimizer: Optimizer, name: str) -> None:
    if inside_backward():
        raise RuntimeError(
            f"{type(optimizer).__name__}.{name}() was called during the backward pass, before the gradients "
            "could be unscaled, clipped or checked. Turn off gradient release, or whatever steps from a "
            "hook, and call step() after backward()."
        )


class StepEngine:
    """Runs the step of one optimizer, or of an `OptimizerList`.

    Args:
        model: Gives names to messages, and has its BatchNorm statistics kept finite.
        use_masters: Whether trainable half parameters get fp32 masters.
        guard: One from a pickle, whose model may not be whole yet.
        spare_compact: Whether the weights of a `CompactAdamW`, which keeps their low bits, go without.

    Attributes:
        members: The optimizers that take steps.
        nested: The optimizers that the members hold.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module | None,
        use_masters: bool,
        guard: BatchNormGuard | None = None,
        spare_compact: bool = True,
    ) -> None:
        self.optimizer, self.model, self.use_masters = optimizer, model, use_masters
        self.members = optimizer.optimizers if isinstance(optimizer, OptimizerList) else (optimizer,)
        self._compact = [each for each in self.members if spare_compact and isinstance(each, CompactAdamW)]
        self.compact_owners: dict[int, CompactAdamW] = {}  # By the id of each weight that one of those has.
        self._masters: dict[int, Tensor] = {}  # By the id of the weight.
        self._versions: dict[int, int] = {}  # Of the weights, when their masters last agreed with them.
        self.nested = [each for member in self.members for each in substitution.with_nested(member)[1:]]
        self.sums = Fp32Sums()
        self.passes = Passes(self.sums)
        self.skips = SkipRecord(self.table().device)
        self.guard = guard or BatchNormGuard(model)
        self.methods = OtherMethods([*self.members, *self.nested], may_step=len(self.members) == 1)
        self._handed_out: list[int] = []  # The masters' versions at the last `state_dict`.
        self._evaluates_once: bool | None = None  # What the steps with a closure have shown so far.
        for member in self.members:
            add_managed(member, self)

    @property
    def device(self) -> torch.device:
        return next(param for group in self.optimizer.param_groups for param in group["params"]).device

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

    def table(self) -> Table:
        """The optimizer's parameters, with masters for any that were added, cast or unfrozen meanwhile."""
        table = Table.of(self.optimizer)
        copies.check_params(table.params)
        if self._compact:
            self.compact_owners = {id(p): each for each in self._compact for p in optimizer_params(each)}
            self.sums.lean = self.compact_owners.keys()
            self.sums.lean_size = sum(p.numel() for p in table.params if id(p) in self.compact_owners)
        if self.use_masters:
            copies.check_weights(table.params, self.names)
            halves = [p for p in table.params if p.dtype in HALF_DTYPES and p.requires_grad]
            if weights := [p for p in halves if id(p) not in self.compact_owners]:
                self._create_masters(weights)
                table = Table.of(self.optimizer)
        if list(map(id, table.masters)) != list(map(id, self._masters.values())):
            self._masters = dict(zip(map(id, table.halves), table.masters, strict=True))
            now = zip(self._masters, versions_of(table.halves), strict=True)
            self._versions = {key: self._versions.get(key, version) for key, version in now}
        if table.masters:
            copies.follow_devices(table.masters)
            for member in self.members:
                substitution.alias_state(member, self._masters)
                substitution.share_bitsandbytes_overrides(member, table.masters)
        self.passes.listen(table.weights)
        return table

    def _create_masters(self, weights: Sequence[Tensor]) -> None:
        wanted = {weight for weight in weights if id(weight) not in self.compact_owners}
        for member in self.members:
            substitution.check_replaceable(member, wanted)
        for member in self.members:
            copies.create_masters(member, [p for p in optimizer_params(member) if p in wanted])

    def master_of(self, weight: Tensor) -> Tensor:
        """The weight's master, brought up to date if torch has counted a write to the weight; or itself."""
        known = id(weight) in self._masters or id(weight) in self.compact_owners
        if not known and (self.use_masters or self._compact) and copies.needs_master(weight):
            self.table()
        if id(weight) in self.compact_owners and weight.dtype in HALF_DTYPES:
            return self.compact_owners[id(weight)].master(weight)
        master = self._masters.get(id(weight), weight)
        if master is not weight and [self._versions[id(weight)]] != versions_of([weight]):
            copies.sync_masters_from_weights([master])
            self._versions[id(weight)] = versions_of([weight])[0]
        return master

    def own_methods(self) -> contextlib.AbstractContextManager[None]:
        """In this block, calls to the optimizers are not intercepted."""
        return running((*self.members, *self.nested))

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        with self.own_methods(), weights_follow_hooks((*self.members, *self.nested)):
            yield

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        with self.own_methods():
            self.optimizer.add_param_group(param_group)
        copies.check_added_group(self.optimizer)
        try:
            self.table()
        except ValueError:
            self.optimizer.param_groups.pop()
            raise

    def zero_grad(self, member: Optimizer, own: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Call `own`, the member's own `zero_grad`, and clear the gradients behind its masters alike."""
        set_to_none, table = args[0] if args else next(iter(kwargs.values()), True), Table.of(member)
        for master, weight in zip(table.masters, table.halves, strict=True):
            master.grad = None
            if weight.grad is not None:
                weight.grad = None if set_to_none else weight.grad.detach().zero_()
        own(*args, **kwargs)

    def call_method(self, name: str, method: Callable[[], Any], table: Table, policy: Policy | None) -> Any:
        """Call a method that may move the masters. `policy` is None if there are no gradients to step on."""
        copies.sync_masters_from_weights(table.masters)
        try:
            with self._stepping():
                return method() if policy is None else self.methods.call(name, method, table, policy)
        finally:
            copies.write_weights(table.masters)

    def check_whole(self, optimizer: Optimizer) -> None:
        """Raise unless a direct call of this member's or nested optimizer's `step` can be the whole step."""
        if list(map(id, optimizer_params(optimizer))) != list(map(id, optimizer_params(self.optimizer))):
            raise RuntimeError(
                f"This {type(optimizer).__name__} is one of several optimizers under AmpOptimizer or amp, "
                "which unscales, clips and steps them together. Call the outer step() in place of its own."
            )

    def plan(self, table: Table, collected: bool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Plan:
        """Choose each member's update. `args` and `kwargs` are for its step."""
        device, plan = table.device, []
        for member in self.members:
            lay_out_state(member)
            own = table if member is self.optimizer else Table.of(member)
            job = Job(member, own, functools.partial(member.step, *args, **kwargs), device, collected)
            plan.append((choose_update(job), job))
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
        must have read that `skipped` is false. Returns what the last member's step did.

        After an error the gradients are as they were, unless a job says that it has `changed` something.
        """
        self.sums.clear()
        try:
            with self._stepping():
                return [update.apply(job, divisor, skipped) for update, job in plan][-1]
        except BaseException:
            for _, job in plan:
                for master in () if job.collected else job.table.masters:
                    master.grad = None
                if job.changed:
                    copies.write_weights(job.table.masters)
            raise

    def update_with_closure(
        self,
        evaluate: Callable[[], tuple[Any, bool]],
        finite: bool,
        step: Callable[[Callable[[], Any]], Any],
    ) -> Any:
        """Step an optimizer that may evaluate at many points, such as LBFGS. Any overflow undoes the step.

        `step` calls the optimizer with a closure.
        `evaluate` puts true gradients on the parameters, and returns the loss and whether they are finite.
        `finite` says that of the gradients at hand. Undoing needs copies of the weights and the state, which
        an optimizer is spared once it has shown that it evaluates only once, with no gradients at hand.
        """
        optimizer, table = self.optimizer, self.table()
        copies.sync_masters_from_weights(table.masters)
        self.methods.forget()
        spared = self._evaluates_once and finite
        saved = () if spared else (Values(table.params), State([*self.members, *self.nested]))
        versions, simple = versions_of(table.params), True
        losses: list[Any] = []

        def closure() -> Any:
            nonlocal simple
            simple = (
                self._evaluates_once is not False and not losses and versions_of(table.params) == versions
            )
            simple = simple and not (saved and saved[0].distance())
            if not simple:
                copies.write_weights(table.masters)
            loss, is_finite = evaluate()
            losses.append(loss)
            if not is_finite:
                raise _Overflow
            return loss

        try:
            with self._stepping():
                result = step(closure)
            if not losses and not finite:
                raise _Overflow
            self._evaluates_once = simple and bool(losses)
        except BaseException as error:
            for each in saved:
                each.restore()
            if not isinstance(error, _Overflow):
                raise
            if not saved and not simple:
                self._evaluates_once = False
                raise RuntimeError(
                    f"{type(optimizer).__name__} met gradients that are not finite after it had moved the "
                    "weights, and no copy was kept, since its earlier steps had evaluated only once. Load "
                    "a checkpoint."
                ) from None
            result = losses[0] if losses else None
        finally:
            copies.write_weights(table.masters)
        return result

    def finish_step(self, in_a_row: int | None) -> None:
        """End a step, taken or skipped. `in_a_row` is the count of skips, if the caller has read it.

        Raises:
            NonFiniteGradientsError: If training has stopped.
        """
        for master in self._masters.values():
            master.grad = None
        if not in_a_row:
            self._versions = dict(
                zip(self._masters, versions_of(weights_of(self._masters.values())), strict=True)
            )
        for member in self.members:
            note_step_attempt(member)
        self.sums.clear()
        self.guard.snapshot(restore_nonfinite=True)
        torch.clear_autocast_cache()  # An autocast block round the whole loop holds casts of the old weights.
        if self.skips.check_is_due:
            self.skips.raise_if_stuck(int(self.skips.in_a_row) if in_a_row is None else in_a_row, self.report)

    def state_dict(self, scaler: LossScaler | None) -> dict[str, Any]:
        table = self.table()
        self._handed_out = versions_of(table.masters)
        with self.own_methods():
            return state.pack_state(self.optimizer, scaler)

    def load_state_dict(self, state_dict: Mapping[str, Any], scaler: LossScaler | None) -> None:
        """Load `state_dict`'s result, or a plain optimizer's state. Our part is checked before any change."""
        params = self.table().params
        with self.own_methods():
            saved = state.unpack_state(self.optimizer, scaler, state_dict)
            state.refuse_half_filled(self.members, params, saved, self._handed_out)
            # A layer that is frozen now was trained then. torch would round its state to the weight's dtype.
            frozen = [p for i, p in enumerate(params) if i in saved.trained and p.dtype in HALF_DTYPES]
            if frozen and self.use_masters:
                self._create_masters(frozen)
                params = optimizer_params(self.optimizer)
            with contextlib.ExitStack() as stack:
                for member in filter(temporary.needs_fp32_state, self.members):
                    stack.enter_context(temporary.in_fp32(member, optimizer_params(member)))
                self.optimizer.load_state_dict(saved.optimizer)
        for member in self.members:
            lay_out_state(member)
        copies.restore_masters(params, saved.masters)
        if scaler is not None and saved.scaler is not None:
            scaler.load_state_dict(saved.scaler)
        self.table()
        self.guard.snapshot()
