"""`AmpOptimizer`'s step: one read of the gradients gives the overflow flag and the divisor for the engine."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from precision_kit._tensors import gradients_of, multiply_, outside_autocast
from precision_kit.clipping.clip import clip_factor
from precision_kit.clipping.layout import Layout, plan_layout
from precision_kit.clipping.total import measure_gradients, norm_dtype
from precision_kit.distributed import all_gather
from precision_kit.optim.accumulation import Accumulation, Gradients
from precision_kit.optim.engine import StepEngine, evaluates_once, refuse_inside_backward, split_closure
from precision_kit.optim.guards import refusals
from precision_kit.optim.guards.frameworks import plugin_advice
from precision_kit.optim.guards.interception import intercept, moving_methods
from precision_kit.optim.masters import temporary
from precision_kit.optim.scaler import LossScaler
from precision_kit.optim.table import Table

Method = Callable[..., Any]


class LayoutOptions(NamedTuple):
    """The arguments of `AmpOptimizer` that say how the parameters are spread over the ranks."""

    experts: str
    expert_group: "dist.ProcessGroup | None"
    stage_group: "dist.ProcessGroup | None"


class Stepper:
    """Drives the engine, whether a call comes to `AmpOptimizer` or straight to a wrapped optimizer."""

    def __init__(
        self,
        engine: StepEngine,
        scaler: LossScaler | None,
        max_grad_norm: float | None,
        layout_options: LayoutOptions,
    ) -> None:
        self._engine, self.max_grad_norm, self.layout_options = engine, max_grad_norm, layout_options
        self.accumulation = Accumulation(engine, in_pipeline=layout_options.stage_group is not None)
        self.accumulation.use_scaler(scaler)
        self._stages_checked = self._clearing_all = False
        self.grad_norm = torch.zeros((), dtype=norm_dtype(engine.table().params), device=engine.device)
        for member in engine.members:
            intercept(member, "step", self._on_step)
            intercept(member, "zero_grad", self._on_zero_grad)
            intercept(member, "load_state_dict", self._on_load)
            for name in moving_methods(member):
                intercept(member, name, self._on_method)
        for nested in engine.nested:
            intercept(nested, "step", self._on_nested_step)

    def layout(self, table: Table) -> Layout:
        return plan_layout(table.params, *self.layout_options)

    # Calls to a wrapped optimizer. Each takes that optimizer, its own method, and the call's arguments.

    def _on_zero_grad(self, member: Optimizer, own: Method, *args: Any, **kwargs: Any) -> None:
        whole = len(self._engine.members) == 1 or self._clearing_all
        with self.accumulation.clearing(None if whole else Table.of(member)):
            self._engine.zero_grad(member, own, *args, **kwargs)

    def _on_load(self, member: Optimizer, own: Method, *args: Any, **kwargs: Any) -> Any:
        halves = Table.of(member).params if temporary.needs_fp32_state(member) else ()
        with self._engine.own_methods(), temporary.in_fp32(member, halves):
            result = own(*args, **kwargs)
        self._engine.table()
        return result

    def _on_step(self, member: Optimizer, _: Method, *args: Any, **kwargs: Any) -> Any:
        """By itself the optimizer would use scaled or unclipped gradients, or find none on its masters."""
        refuse_inside_backward(member, "step")
        self._engine.check_whole(member)
        self.accumulation.allow_plain_passes(self.accumulation.table())
        return self.step(*args, **kwargs)

    def _on_nested_step(self, nested: Optimizer, own: Method, *args: Any, **kwargs: Any) -> Any:
        self._engine.check_whole(nested)
        return self._call(f"{type(nested).__name__}.step", functools.partial(own, *args, **kwargs))

    def _on_method(self, _: Optimizer, own: Method, *args: Any, **kwargs: Any) -> Any:
        if any(map(callable, (*args, *kwargs.values()))) and len(self._engine.members) == 1:
            call = inspect.signature(own).bind(*args, **kwargs)
            if callable(closure := call.arguments.get("closure")):

                def step(ours: Method) -> Any:
                    call.arguments["closure"] = ours
                    return own(*call.args, **call.kwargs)

                return self._update_with_closure(closure, step)
        return self._call(own.__name__, functools.partial(own, *args, **kwargs))

    def _call(self, name: str, method: Callable[[], Any]) -> Any:
        accumulation, table = self.accumulation, self.accumulation.table()
        idle = not accumulation.has_run and not gradients_of((*table.weights, *table.masters))
        try:
            return self._engine.call_method(
                name, method, table, None if idle else _MethodStep(self, name, table)
            )
        finally:
            accumulation.watch(table)

    # The caller's requests

    def zero_grad(self, set_to_none: bool) -> None:
        self._clearing_all = True
        try:
            for member in self._engine.members:  # Some optimizers take no argument.
                member.zero_grad() if set_to_none else member.zero_grad(set_to_none=False)
        finally:
            self._clearing_all = False

    def request_clip(self, limit: float | None) -> Tensor:
        accumulation, table = self.accumulation, self.accumulation.table()
        accumulation.check(table)
        norm, _ = self._measure(table, self.layout(table))
        accumulation.max_norm = min(filter(None, (limit, accumulation.max_norm)), default=None)
        if accumulation.state is Gradients.TRUE_ON_BOTH:
            self._clip_now(table, norm)
        accumulation.show(table)
        return norm

    def unscale(self, on_weights: bool) -> None:
        accumulation, table = self.accumulation, self.accumulation.table()
        accumulation.make_true(table)
        if on_weights and accumulation.state is not Gradients.TRUE_ON_BOTH:
            accumulation.first_norms = self._measure(table, self.layout(table))
            self._clip_now(table, accumulation.first_norms[0])
            accumulation.state = Gradients.TRUE_ON_BOTH
        accumulation.show(table)

    def _clip_now(self, table: Table, norm: Tensor) -> None:
        """Apply any pending clip to the true gradients."""
        limit, self.accumulation.max_norm = self.accumulation.max_norm, None
        if limit is not None:
            multiply_(gradients_of(table.params), clip_factor(norm, limit))

    # The parts of a step

    @outside_autocast()
    def _measure(self, table: Table, layout: Layout) -> tuple[Tensor, Tensor]:
        """The true total norm, and each gradient's norm as it is stored."""
        total, norms = measure_gradients(self.accumulation.holders(table), layout, 2.0, table.device)
        if (scale := self.accumulation.carried_scale) is not None:
            total = total / scale
        return total.to(norm_dtype(table.params)), norms

    def judge(self, table: Table, layout: Layout) -> tuple[Tensor, Tensor]:
        """Return the true norm and whether to skip, and keep what `overflow_report` says of a skip."""
        accumulation = self.accumulation
        norm, norms = self._measure(table, layout)
        if (first := accumulation.first_norms) is not None:  # Clipping by value turns inf into a number.
            finite = first[0].isfinite()
            norm = norm.where(finite, first[0])
            norms = norms.where(finite, first[1]) if norms.shape == first[1].shape else norms
        skipped = ~norm.isfinite()
        self._engine.skips.note(skipped, norms, accumulation.losses, accumulation.scale)
        return norm, skipped

    def divisor(self, norm: Tensor) -> Tensor | None:
        """The one number that unscales and clips the gradients, or None if they need neither."""
        scale = self.accumulation.carried_scale
        limit = min(filter(None, (self.max_grad_norm, self.accumulation.max_norm)), default=None)
        if limit is None:
            return scale
        return (1.0 if scale is None else scale) / clip_factor(norm, limit)

    def count(self, norm: Tensor, skipped: Tensor) -> None:
        self._engine.skips.count(skipped)
        self.grad_norm = self.grad_norm.to(norm).copy_(norm)  # In place, for CUDA graphs.

    def finish(self, table: Table, overflowed: Tensor | None, in_a_row: int | None) -> None:
        """End a step. `in_a_row` is the number of skips in a row, if it has been read."""
        if overflowed is not None and self.accumulation.scaler is not None:
            self.accumulation.scaler._update_for(id(self), overflowed)
        self.accumulation.finish_step(table)
        self._engine.finish_step(in_a_row)

    def _check_stages(self) -> None:
        """In a pipeline's first step, raise unless some stage has scaled the loss. One stage cannot tell."""
        group = self.layout_options.stage_group
        if self.accumulation.scaler is None or group is None or self._stages_checked:
            return
        if not any(all_gather(self.accumulation.scaled_a_loss, group)):
            raise RuntimeError(
                "No stage of the pipeline has scaled its loss, so the gradients do not carry the loss scale. "
                "Have the loss function return optimizer.scale(loss)."
            )
        self._stages_checked = True

    @outside_autocast()
    def _update(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Check, and then update or skip."""
        engine, accumulation, table = self._engine, self.accumulation, self.accumulation.table()
        layout, result = self.layout(table), None
        self._check_stages()
        accumulation.check(table)
        if not layout.spans_ranks and not gradients_of(accumulation.holders(table)):
            engine.skips.in_a_row.zero_()
            self.grad_norm.zero_()
            return self.finish(table, None, 0)
        if engine.methods.may_be_midway:
            return self._call("step", lambda: engine.optimizer.step(*args, **kwargs))
        plan = []
        try:
            plan = engine.plan(table, not accumulation.is_scaled, args, kwargs)
            norm, skipped = self.judge(table, layout)
            self.count(norm, skipped)
            in_a_row = None if all(each.skips_on_device for each, _ in plan) else int(engine.skips.in_a_row)
            if not in_a_row:
                result = engine.update(plan, self.divisor(norm), skipped)
        except BaseException:
            if any(job.changed for _, job in plan):
                accumulation.distrust(table, refusals.FAILED_STEP)
            accumulation.show(table)
            raise
        self.finish(table, skipped, in_a_row)
        return result

    def _update_with_closure(self, closure: Method, step: Callable[[Method], Any]) -> Any:
        self._refuse_closure_if_scaling()
        accumulation, table = self.accumulation, self.accumulation.table()
        layout = self.layout(table)
        accumulation.make_true(table)  # Some use the gradients at hand before they evaluate.
        accumulation.show(table)
        verdict = self.judge(table, layout)

        def evaluate() -> tuple[Any, bool]:
            nonlocal verdict
            with torch.enable_grad():
                loss = closure()
            accumulation.make_true(accumulation.table())
            verdict = self.judge(table, layout)
            if (divisor := self.divisor(verdict[0])) is not None:
                multiply_(gradients_of(table.params), divisor.reciprocal())
            accumulation.show(table)
            return loss, not verdict[1]

        loss = self._engine.update_with_closure(evaluate, not verdict[1], step)
        self.count(*verdict)
        self.finish(table, verdict[1], None)
        return loss

    def _needs_closure(self) -> bool:
        """Whether the closure must be passed to the optimizer. If not, the step evaluates it once first."""
        members = self._engine.members
        if len(members) > 1 and any(isinstance(member, torch.optim.LBFGS) for member in members):
            raise ValueError(
                "LBFGS evaluates its closure many times, so it cannot share a step with other optimizers. "
                "Give it an AmpOptimizer of its own."
            )
        return len(members) == 1 and not evaluates_once(members[0])

    def _refuse_closure_if_scaling(self) -> None:
        if self.accumulation.scaler is not None:
            raise ValueError(refusals.CLOSURE + plugin_advice())

    def step(self, *args: Any, **kwargs: Any) -> Any:
        refuse_inside_backward(self._engine.members[0], "step")
        closure, rest, kwargs = split_closure(args, kwargs)
        if closure is None:
            return self._update(rest, kwargs)
        self._refuse_closure_if_scaling()
        if self._needs_closure():
            return self._update_with_closure(
                closure, lambda ours: self._engine.optimizer.step(ours, *rest, **kwargs)
            )
        with torch.enable_grad():
            loss = closure()
        self._update(rest, kwargs)
        return loss


class _MethodStep:
    """The `Policy` for one call of a method other than `step`."""

    def __init__(self, stepper: Stepper, name: str, table: Table) -> None:
        self._stepper, self._name, self._table = stepper, name, table

    def prepare(self) -> bool:
        stepper, table = self._stepper, self._table
        refuse_inside_backward(stepper.accumulation.engine.members[0], self._name)
        stepper.accumulation.allow_plain_passes(table)
        stepper.accumulation.make_true(table)
        self._norm, self._overflowed = stepper.judge(table, stepper.layout(table))
        self._divisor, self._grads = stepper.divisor(self._norm), gradients_of(table.params)
        if self._divisor is not None:
            multiply_(self._grads, self._divisor.reciprocal())
        stepper.accumulation.show(table)
        return not self._overflowed

    def put_back(self) -> None:
        if self._divisor is not None:
            multiply_(self._grads, self._divisor)
        self._stepper.accumulation.show(self._table)

    def finish(self, skipped: bool) -> None:
        self._stepper.count(self._norm, torch.full_like(self._overflowed, skipped))
        self._stepper.finish(self._table, self._overflowed, None if skipped else 0)
