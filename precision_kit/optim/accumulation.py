"""`AmpOptimizer`'s unscaling policy: gradients stay scaled on the model until something needs them."""

import contextlib
import enum
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from precision_kit._tensors import gradients_of, is_capturing, local_shards, multiply_
from precision_kit.optim.compact import wide_gradients
from precision_kit.optim.engine import StepEngine
from precision_kit.optim.guards import marks, refusals
from precision_kit.optim.guards.frameworks import plugin_advice
from precision_kit.optim.guards.interception import is_running
from precision_kit.optim.guards.other_optimizers import marking_others
from precision_kit.optim.guards.watch import Watch
from precision_kit.optim.masters.copies import collect_gradients
from precision_kit.optim.masters.twins import GradientTwins
from precision_kit.optim.scaler import LossScaler
from precision_kit.optim.table import Table


class Gradients(enum.Enum):
    """Where the gradients that count are. A weight without a master is its own master here."""

    SCALED = "on the model, times the loss scale if there is one"
    TRUE_ON_MASTERS = "on the masters, while a half weight keeps its scaled gradient"
    TRUE_ON_BOTH = "on the masters, and rounded on their weights"


class Accumulation:
    """The backward passes between two steps. Each of them puts the gradients back into `SCALED`.

    Args:
        in_pipeline: The loss may be on another rank, and the schedule divides the gradients in place.

    Attributes:
        has_run: Whether this accumulation has had a backward pass.
        scale: What its losses were multiplied by, or None.
        losses: Those of its losses that are known, detached.
        max_norm: A clip that was asked for and is yet to be applied.
        first_norms: The total norm and each gradient's, when they came to be `TRUE_ON_BOTH`.
        scaled_a_loss: Whether any pass has ever started from a loss that was given to the optimizer.
        in_backward: Whether `AmpOptimizer.backward` is running.
    """

    def __init__(self, engine: StepEngine, in_pipeline: bool) -> None:
        self.engine, self._in_pipeline, self._owner = engine, in_pipeline, marks.new_number()
        self.scaler: LossScaler | None = None
        self.scaled_a_loss = self.in_backward = self._in_plain_pass = self._captured = False
        self._scale_updates = 0  # The scaler's count when `scale` was taken from it.
        self._stamps, self._suspects = marks.Stamps(), marks.Suspects()
        self._twins, self._watch = GradientTwins(), Watch(self._on_master_use)
        engine.passes.plain_pass = weakref.WeakMethod(self._plain_pass)
        self._reset(cleared=False)

    def _reset(self, cleared: bool) -> None:
        self.state, self.has_run, self._cleared, self._shares_buffer = Gradients.SCALED, False, cleared, False
        self.scale: Tensor | None = None
        self.losses: list[Tensor] = []
        self.max_norm: float | None = None
        self.first_norms: tuple[Tensor, Tensor] | None = None
        self._suspects.clear()
        self._twins.forget()

    def use_scaler(self, scaler: LossScaler | None) -> None:
        self.scaler, self.engine.passes.all_matter = scaler, scaler is not None or self._in_pipeline
        if scaler is not None:
            scaler._add_user()

    def table(self) -> Table:
        """The engine's parameters, with their gradients free to read."""
        self.engine.passes.close_failed()
        self._watch.release()
        return self.engine.table()

    @property
    def is_scaled(self) -> bool:
        return self.state is Gradients.SCALED

    @property
    def carried_scale(self) -> Tensor | None:
        """What the gradients of `holders` are multiplied by."""
        return self.scale if self.is_scaled else None

    def holders(self, table: Table) -> Sequence[Tensor]:
        """The tensors whose `.grad` counts."""
        if not self.is_scaled or not table.masters:
            return table.params
        return [w if p.requires_grad else p for p, w in zip(table.params, table.weights, strict=True)]

    def coming_scale(self, shared: bool) -> Tensor | None:
        """The scale that the next backward pass will use, or None without loss scaling.

        The passes of one step keep the first one's scale, unless the loss is `shared` with other optimizers.
        """
        if self.scaler is None or (self.has_run and not shared):
            return self.scale
        return self.scaler.scale_on(self.engine.device)

    # Changes by other hands

    def settle(self, table: Table) -> None:
        """Hand the gradients back to the caller, noting them as they are now."""
        marks.unmark(gradients_of(table.weights))
        marks.mark_scaled(scaled := self._scaled_gradients(table), self._owner)
        self._stamps.record(table.weights, others_write=bool(scaled) and self._shares_buffer)
        self.watch(table)

    def watch(self, table: Table) -> None:
        if self.has_run:
            scaled = () if self._in_pipeline else self._scaled_gradients(table)
            self._watch.watch(table.masters if self.is_scaled else (), scaled)

    def _scaled_gradients(self, table: Table) -> list[Tensor]:
        if self.scale is None or not self.has_run or self.state is Gradients.TRUE_ON_BOTH:
            return []
        return gradients_of(table.weights if self.is_scaled else table.halves)

    @torch.no_grad()
    def _catch_up(self, table: Table, after_forward: bool = False) -> list[Tensor]:
        """Follow edits and `model.zero_grad()`, which tell nobody. Returns the weights that they touched."""
        changed = self._stamps.changed(table.weights, after_forward)
        self._suspects.add(refusals.ANOTHERS_SCALE, marks.scaled_by_others(table.weights, self._owner))
        if not self.is_scaled:
            self._follow_weights(table, changed)
        elif self.scale is not None and self.has_run and not self._in_pipeline:
            self._suspects.add_edited(
                refusals.EDITED_WHILE_SCALED, [w for w in changed if w.grad is not None]
            )
        worth_a_look = changed and (self.max_norm is not None or not gradients_of(table.weights))
        if worth_a_look and not is_capturing(table.device) and marks.all_zero(table.weights):
            self.max_norm, self.losses = None, []
        if self.is_scaled and gradients_of(table.masters):  # The caller has put true gradients there.
            if self.has_run and self.scale is not None:
                self.distrust(table, refusals.MASTER_READ)
            collect_gradients([master for master in table.masters if master.grad is None])
            self.state, self.scale = Gradients.TRUE_ON_MASTERS, None
            self._stamps.record(table.weights)
        return changed

    def _follow_weights(self, table: Table, changed: Sequence[Tensor]) -> None:
        """Bring what was done to the half weights' gradients into their masters' true ones."""
        ids = set(map(id, changed))
        if self.scale is None or self.state is Gradients.TRUE_ON_BOTH:
            self._suspects.add(refusals.EDITED_TWICE, self._twins.take_edits(table, ids))
            if changed:  # So that the next look does not take our own copy for a second edit.
                self._twins.show(table)
                self._stamps.record(table.weights)
        else:
            pairs = [pair for pair in zip(table.masters, table.halves, strict=True) if id(pair[1]) in ids]
            collect_gradients([master for master, _ in pairs])
            self._suspects.add(refusals.EDITED_BESIDE_MASTER, [weight for _, weight in pairs])

    def _raise_if_wrong(self) -> None:
        if reason := self._suspects.reason(self.engine.passes.held_back):
            raise RuntimeError(reason + plugin_advice())

    def check(self, table: Table) -> None:
        """Make sure that the gradients are what this object takes them for, before they are used."""
        changed = self._catch_up(table)
        self._raise_if_wrong()
        if self.scaler is None or self.has_run or not self.is_scaled:
            return
        if self._in_pipeline or marks.all_zero(table.weights):
            self.scale = self.scaler.scale_on(table.device)  # Other ranks' gradients carry it.
        elif changed and not self._captured:  # A graph's replay leaves scaled gradients, and no sign.
            self._take_as_true(table)
        else:
            raise RuntimeError(refusals.NO_PASS + plugin_advice())

    def _take_as_true(self, table: Table) -> None:
        collect_gradients(table.masters)
        self.state, self.scale = Gradients.TRUE_ON_MASTERS, None
        self._stamps.record(table.weights)

    def allow_plain_passes(self, table: Table) -> None:
        """For a caller that goes round the loss scale altogether, and so has true gradients."""
        if self.is_scaled and not (self.has_run or table.masters or self._captured or self._in_pipeline):
            self._suspects.acquit(refusals.PLAIN_PASS)
            self._take_as_true(table)

    def accept_edits(self, table: Table) -> None:
        self._catch_up(table)
        self._suspects.acquit(refusals.EDITED_WHILE_SCALED)
        self._raise_if_wrong()
        if self.has_run and self.is_scaled:
            self.settle(table)

    def distrust(self, table: Table, reason: str) -> None:
        self._suspects.add(reason, table.weights)

    def _on_master_use(self) -> None:
        table = self.table()
        plain = [param for param, weight in zip(table.params, table.weights, strict=True) if param is weight]
        if self.scale is not None and gradients_of(plain):  # The caller may have read some of those already.
            self.watch(table)
            raise RuntimeError(refusals.MASTER_READ)
        self.unscale(table)

    # Moves from one state to another

    def _compact_weights(self, table: Table) -> list[Tensor]:
        owners = self.engine.compact_owners
        return [weight for weight in table.params if id(weight) in owners] if owners else []

    @torch.no_grad()
    def make_true(self, table: Table) -> None:
        self.check(table)
        if self.is_scaled:
            if self.scale is not None:
                wide_gradients.widen(self._compact_weights(table))
            collect_gradients(table.masters)
            if self.scale is not None:
                multiply_(gradients_of(table.params), self.scale.reciprocal())
            self.state = Gradients.TRUE_ON_MASTERS

    def unscale(self, table: Table) -> None:
        self.make_true(table)
        self.show(table)

    def show(self, table: Table) -> None:
        """`settle`, after rounding the masters' gradients into their weights' if those are true too."""
        if not self.is_scaled and (self.scale is None or self.state is Gradients.TRUE_ON_BOTH):
            self._twins.show(table)
        self.settle(table)

    @torch.no_grad()
    def _begin_pass(self, table: Table, changed: Sequence[Tensor], shared: bool) -> None:
        """Put every gradient there is on the model, at the scale that the next one will have."""
        scaler, carried = self.scaler, self.carried_scale if self.has_run else None
        if scaler is not None and (not self.has_run or (shared and self._scale_updates != scaler._updates)):
            before, self.scale, self._scale_updates = (
                self.scale,
                scaler.scale_on(table.device),
                scaler._updates,
            )
            if self.has_run and before is not None:  # Another optimizer has stepped meanwhile.
                self.engine.sums.multiply_(self.scale / before)
        if (
            self.scale is not None and self.scale is not carried
        ):  # Gradients that nobody cleared go on summing.
            only_zeros = self._cleared and self.is_scaled and not self.has_run
            holders = changed if only_zeros else table.weights if self.is_scaled else table.params
            if grads := gradients_of(holders):
                multiply_(grads, self.scale if carried is None else self.scale / carried)
        if not self.is_scaled:
            for master, weight in zip(table.masters, table.halves, strict=True):
                weight.grad = None if master.grad is None else master.grad.to(weight.dtype)
                master.grad = None
            self._twins.forget()
        wide_gradients.narrow(self._compact_weights(table))
        self.state, self.first_norms, self.has_run = Gradients.SCALED, None, True

    @contextlib.contextmanager
    def _pass(self, table: Table, changed: Sequence[Tensor], shared: bool) -> Iterator[None]:
        passes, first = self.engine.passes, not self.has_run and self.is_scaled
        self._begin_pass(table, changed, shared)
        try:
            with passes.summing(table.weights, first):
                yield
        except BaseException:
            if passes.reached:
                self.distrust(table, refusals.FAILED_PASS)
            raise
        finally:
            if self.scale is None:  # Another optimizer's scaled pass may be the one that ends here.
                self._stamps.record(table.weights)
                self._watch.watch(table.masters)
            else:
                self.settle(table)

    def refuse_inside_step(self) -> None:
        """Raise if this thread is in a closure, whose gradients the step could not unscale."""
        if self.scaler is not None and is_running(self.engine.members[0]):
            raise ValueError(refusals.CLOSURE)

    @contextlib.contextmanager
    def own_pass(self, root: Any, partners: Sequence["Accumulation"] = ()) -> Iterator[None]:
        """Round a pass from the autograd node `root`, whose loss `partners` take gradients from too."""
        self.refuse_inside_step()
        self._watch.release()
        table = self.engine.table()
        changed = self._catch_up(table, after_forward=True)
        self._raise_if_wrong()
        self.scaled_a_loss, self._captured = True, self._captured or is_capturing(table.device)
        with self._pass(table, changed, shared=bool(partners)), contextlib.ExitStack() as stack:
            others = [weight for each in partners for _, weight in each.engine.passes.leaves.values()]
            if self.scaler is not None and root is not None:
                own = {key for each in (self, *partners) for key in each.engine.passes.leaves}
                others += stack.enter_context(marking_others(root, self.engine.model, own))
            yield
            self._shares_buffer = self._shares_buffer or marks.share_a_buffer(table.weights, others)
        if self.scaler is not None and any([grad.requires_grad for grad in gradients_of(table.weights)]):  # noqa: C419
            raise ValueError(refusals.CREATE_GRAPH)

    def join_open_pass(self, loss: Tensor) -> None:
        """Count a loss whose pass is part of one that has begun already."""
        if self._in_plain_pass:
            raise RuntimeError(refusals.PLAIN_PASS)
        self.losses.append(loss)

    @contextlib.contextmanager
    def _plain_pass(self) -> Iterator[None]:
        """Round a pass that other code started. It raises nothing: this optimizer may never step again."""
        if self.scaler is not None and not self._in_pipeline:
            self._in_plain_pass = True
            try:
                yield
            finally:
                self._in_plain_pass = False
                if self.is_scaled:  # Added to true gradients, it is an edit like any other.
                    self._suspects.add(refusals.PLAIN_PASS, self.engine.passes.reached_weights())
            return
        self._watch.release()
        table = Table.of(self.engine.optimizer)
        changed = self._catch_up(table, after_forward=True)
        self._suspects.reason(self.engine.passes.held_back)
        with self._pass(table, changed, shared=False):
            yield

    @contextlib.contextmanager
    def clearing(self, member: Table | None) -> Iterator[None]:
        """Round code that clears all the gradients, or those of one `member` while the others go on."""
        self.engine.passes.close_failed()
        self._watch.release()
        table = Table.of(self.engine.optimizer)
        if member is not None:
            self._catch_up(table)
        yield
        if member is None:
            self.engine.sums.clear()
            self._reset(cleared=True)
            marks.unmark(gradients_of(table.weights))
            self._stamps.record(table.weights)
        else:
            marks.unmark(gradients_of(member.weights))
            self._suspects.reason(self.engine.passes.held_back)
            self.show(table)

    @torch.no_grad()
    def finish_step(self, table: Table) -> None:
        """The step has unscaled the gradients that it used. Those beside a master cannot be, so they go.

        They are zeroed, not dropped, because a CUDA graph of the backward pass writes to these tensors.
        """
        self._watch.release()
        if used := local_shards(gradients_of(table.halves)):
            torch._foreach_zero_(used)
        self._reset(cleared=False)
        marks.unmark(gradients_of(table.weights))
        self._stamps.record(table.weights)
