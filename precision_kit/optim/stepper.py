"""`AmpOptimizer`'s step: one read of the gradients gives the overflow flag and the divisor for the engine."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from precision_kit._tensors import multiply_, outside_autocast
from precision_kit.clipping.clip import clip_factor
from precision_kit.clipping.layout import Layout, plan_layout
from precision_kit.clipping.total import measure_gradients, norm_dtype
from precision_kit.distributed import all_gather
from precision_kit.optim import masters
from precision_kit.optim.backward import BackwardPasses
from precision_kit.optim.engine import StepEngine, evaluates_once
from precision_kit.optim.frameworks import plugin_advice
from precision_kit.optim.interception import extra_methods, intercept
from precision_kit.optim.marks import gradients_of
from precision_kit.optim.scaler import LossScaler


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
        self.passes = BackwardPasses(engine, scaler, in_pipeline=layout_options.stage_group is not None)
        self._gradients, self._stages_checked = self.passes.gradients, False
        params = engine.params()
        self.grad_norm = torch.zeros((), dtype=norm_dtype(params), device=params[0].device)
        self.use_scaler(scaler)
        for member in engine.members:
            intercept(member, "step", self._on_step)
            intercept(member, "zero_grad", self._on_zero_grad)
            intercept(member, "load_state_dict", self._on_load)
            for name in extra_methods(member):
                intercept(member, name, self._on_method)

    def use_scaler(self, scaler: LossScaler | None) -> None:
        self.passes.scaler = scaler
        self.passes.listen(self._engine.params())
        if scaler is not None:
            scaler._add_user()

    def layout(self, params: Sequence[Tensor]) -> Layout:
        return plan_layout(params, *self.layout_options)

    def zero_grad(self, set_to_none: bool) -> None:
        for member in self._engine.members:
            if set_to_none:  # Some optimizers take no argument.
                member.zero_grad()
            else:
                member.zero_grad(set_to_none=False)
        self._forget_gradients()

    def _forget_gradients(self) -> None:
        self.passes.release_masters()
        self._engine.sums.clear()
        self._gradients.reset()
        self._gradients.mark(masters.optimizer_params(self._engine.optimizer))

    def _on_zero_grad(self, member: Optimizer, own: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.passes.release_masters()
        self._engine.zero_grad(member, own, *args, **kwargs)
        if len(self._engine.members) == 1:
            self._forget_gradients()
        else:  # The others' gradients go on summing.
            self._gradients.note_cleared(masters.optimizer_params(member))

    def _on_load(self, member: Optimizer, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._engine.own_methods():
            result = own(*args, **kwargs)
        self._engine.params()
        return result

    def _on_step(self, member: Optimizer, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Handle a direct call of a wrapped optimizer's `step` by taking the whole step.

        By itself that optimizer would use scaled or unclipped gradients, or find none on its masters.
        """
        pending = self._gradients.has_run or self._gradients.max_norm is not None
        if not pending and not masters.masters_among(self._engine.params()):
            return own(*args, **kwargs)
        if len(self._engine.members) > 1:
            raise RuntimeError(
                f"This {type(member).__name__} is one of several optimizers in an AmpOptimizer, which "
                "unscales, clips and steps them together. Call the AmpOptimizer's step() in place of its own."
            )
        arguments = [*args, *kwargs.values()]
        if len(arguments) > 1 or not all(value is None or callable(value) for value in arguments):
            return self._on_method(member, own, *args, **kwargs)  # Some take a metric, for example.
        return self.step(*arguments)

    def _on_method(self, member: Optimizer, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call another method of a wrapped optimizer, with unscaled gradients. Clip them if it steps."""
        params = self.passes.params()
        if not self._gradients.has_run:
            return self._engine.call_method(own, *args, **kwargs)
        self.passes.unscale(params)

        def clip(*_: object) -> None:
            if self._limit is not None:
                self._divide(params, self._measure(params, self.layout(params))[0])

        with register_optimizer_step_pre_hook(clip):
            return self._engine.call_method(own, *args, **kwargs)

    def request_clip(self, limit: float | None) -> Tensor:
        params, gradients = self.passes.params(), self._gradients
        gradients.check(params, self.passes.scaler)
        norm, _ = self._measure(params, self.layout(params))
        gradients.max_norm = min(filter(None, (limit, gradients.max_norm)), default=None)
        gradients.mark(params)
        if gradients.on_weights:
            self._clip_and_show(params, norm)
        self.passes.watch_masters(params)
        return norm

    def unscale(self, on_weights: bool) -> None:
        params, gradients = self.passes.params(), self._gradients
        self.passes.unscale(params)
        if on_weights:
            norm = None
            if not gradients.on_weights:
                norm, _ = gradients.first_norms = self._measure(params, self.layout(params))
            self._clip_and_show(params, norm)

    def _clip_and_show(self, params: Sequence[Tensor], norm: Tensor | None) -> None:
        """Apply any pending clip to the true gradients, and copy them to the weights."""
        limit, self._gradients.max_norm = self._gradients.max_norm, None
        if limit is not None and norm is not None:
            multiply_(gradients_of(params), clip_factor(norm, limit))
        self._gradients.copy_to_weights(params)

    @property
    def _limit(self) -> float | None:
        return min(filter(None, (self.max_grad_norm, self._gradients.max_norm)), default=None)

    @outside_autocast()
    def _measure(self, params: Sequence[Tensor], layout: Layout) -> tuple[Tensor, Tensor]:
        """The true total norm, and each gradient's norm as it is stored."""
        total, norms = measure_gradients(self._gradients.grad_owners(params), layout, 2.0, params[0].device)
        if (scale := self._gradients.carried_scale) is not None:
            total = total / scale
        return total.to(norm_dtype(params)), norms

    def _divisor(self, norm: Tensor) -> Tensor | None:
        """The one number that unscales and clips the gradients, or None if they need neither."""
        scale = self._gradients.carried_scale
        if self._limit is None:
            return scale
        return (1.0 if scale is None else scale) / clip_factor(norm, self._limit)

    def _collect(self, params: Sequence[Tensor]) -> None:
        if not self._gradients.unscaled:
            masters.collect_gradients(masters.masters_among(params))

    def _divide(self, params: Sequence[Tensor], norm: Tensor) -> None:
        if (divisor := self._divisor(norm)) is not None:
            multiply_(gradients_of(params), divisor.reciprocal())

    def _record(self, norm: Tensor, norms: Tensor) -> Tensor:
        skipped = ~norm.isfinite()
        self._engine.skips.note(skipped, norms, self._gradients.losses, self._gradients.scale)
        self._engine.skips.count(skipped)
        self.grad_norm = self.grad_norm.to(norm).copy_(norm)  # In place, for CUDA graphs.
        return skipped

    def _check_stages(self) -> None:
        """In a pipeline's first step, raise unless some stage has scaled the loss. One stage cannot tell."""
        if self.passes.scaler is None or self.layout_options.stage_group is None or self._stages_checked:
            return
        if not any(all_gather(self.passes.scaled_a_loss, self.layout_options.stage_group)):
            raise RuntimeError(
                "No stage of the pipeline has scaled its loss, so the gradients do not carry the loss scale. "
                "Have the loss function return optimizer.scale(loss)."
            )
        self._stages_checked = True

    @outside_autocast()
    def _update(self, params: Sequence[Tensor]) -> int | None:
        """Check, then update or skip. Returns the number of skips in a row if it had to be read."""
        engine, scaler, layout = self._engine, self.passes.scaler, self.layout(params)
        self._check_stages()
        self._gradients.check(params, scaler)
        if not layout.spans_ranks and not gradients_of(self._gradients.grad_owners(params)):
            engine.skips.in_a_row.zero_()
            self.grad_norm.zero_()
            return 0
        plan = engine.plan(params[0].device, self._gradients.unscaled)
        norm, norms = self._measure(params, layout)
        if (first := self._gradients.first_norms) is not None:  # Clipping by value turns inf into a number.
            finite = first[0].isfinite()
            norm = norm.where(finite, first[0])
            norms = norms.where(finite, first[1]) if norms.shape == first[1].shape else norms
        skipped = self._record(norm, norms)
        in_a_row = None if all(update.skips_on_device for update, _ in plan) else int(engine.skips.in_a_row)
        if not in_a_row:
            engine.update(plan, self._divisor(norm), skipped)
        if scaler is not None:
            scaler._update_for(id(self), skipped)
        return in_a_row

    def _update_with_closure(self, params: Sequence[Tensor], closure: Callable[[], Any]) -> Any:
        layout = self.layout(params)
        measured: list[tuple[Tensor, Tensor]] = []

        def evaluate() -> tuple[Any, bool]:
            with torch.enable_grad():
                loss = closure()
            self.passes.release_masters()
            self._gradients.check(params, None)
            measured[:] = [self._measure(params, layout)]
            self._collect(params)
            self._divide(params, measured[0][0])
            return loss, bool(measured[0][0].isfinite())

        self._collect(params)  # Some use the gradients at hand before they evaluate.
        loss = self._engine.update_with_closure(evaluate)
        self._record(*(measured[0] if measured else self._measure(params, layout)))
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

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is not None and self.passes.scaler is not None:
            raise ValueError(
                "step(closure) cannot be used with loss scaling. Call optimizer.backward(loss) and then "
                "step(), or turn scaling off with dtype=torch.bfloat16 or loss_scale=1." + plugin_advice()
            )
        params, loss, in_a_row = self.passes.params(), None, None
        if closure is not None and self._needs_closure():
            loss = self._update_with_closure(params, closure)
        else:
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
                params = self.passes.params()
            in_a_row = self._update(params)
        self._gradients.finish_step(params)
        self.passes.listen(params)
        self._engine.finish_step(in_a_row)
        return loss
