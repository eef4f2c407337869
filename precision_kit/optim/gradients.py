"""`AmpOptimizer`'s unscaling policy: gradients stay scaled on the model until the step needs them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from precision_kit._tensors import is_capturing, local_shard, multiply_
from precision_kit._warnings import warn_caller
from precision_kit.clipping.parameters import weight_of
from precision_kit.optim import marks
from precision_kit.optim.frameworks import plugin_advice
from precision_kit.optim.marks import all_zero, gradients_of, weight_gradients
from precision_kit.optim.masters import collect_gradients, masters_among
from precision_kit.optim.scaler import LossScaler


class UnscaleAtStep:
    """Tracks one accumulation: the backward passes between two steps.

    Autograd always sums scaled gradients on the model's weights. Once `unscaled`, the true gradients
    are on the optimizer's parameters, while a weight that has a master keeps its scaled half gradient.
    Methods take the optimizer's parameters.

    Args:
        in_pipeline: The loss may be on another rank, and the schedule divides the gradients in place.

    Attributes:
        has_run: Whether this accumulation has had a backward pass.
        scale: What its losses were multiplied by, or None.
        losses: Those of its losses that are known, detached.
        max_norm: A clip that was asked for and is yet to be applied.
        on_weights: Whether the weights that have masters show the true gradients too.
        first_norms: The total norm and each gradient's, when they came to be `on_weights`.
    """

    def __init__(self, in_pipeline: bool) -> None:
        self._in_pipeline, self._warned, self._owner = in_pipeline, False, marks.new_owner()
        self.reset()

    def reset(self) -> None:
        self.scale: Tensor | None = None
        self.unscaled = self.has_run = self.on_weights = False
        self.first_norms: tuple[Tensor, Tensor] | None = None
        self.losses: list[Tensor] = []
        self.max_norm: float | None = None
        self._marked: set[int] = set()  # The ids of the weights that had a gradient at the last `mark`.

    def mark(self, params: Sequence[Tensor]) -> None:
        """Note the model's gradients as they are now, so that changes by other hands can be seen."""
        weights = [weight for weight in map(weight_of, params) if weight.grad is not None]
        marks.mark(gradients_of(weights), self._owner, self.carried_scale is not None)
        self._marked = set(map(id, weights))

    def note_cleared(self, params: Sequence[Tensor]) -> None:
        """The gradients of these parameters, and not the others', were dropped or zeroed."""
        marks.mark(weight_gradients(params), self._owner)

    def _changed(self, param: Tensor) -> bool:
        weight = weight_of(param)
        if weight.grad is None:
            return id(weight) in self._marked
        return not marks.is_unchanged(weight.grad, self._owner)

    def _replaced(self, param: Tensor) -> bool:
        weight = weight_of(param)
        return id(weight) in self._marked and (weight.grad is None or not marks.has_mark(weight.grad))

    def grad_owners(self, params: Sequence[Tensor]) -> Sequence[Tensor]:
        """The tensors whose `.grad` counts. Those gradients carry `carried_scale`."""
        return params if self.unscaled else [weight_of(p) if p.requires_grad else p for p in params]

    @property
    def carried_scale(self) -> Tensor | None:
        return None if self.unscaled else self.scale

    def _notice_changes(self, params: Sequence[Tensor], after_forward: bool) -> None:
        """Catch up with `model.zero_grad()` and with edits, neither of which tells the optimizer."""
        changed = [param for param in params if self._changed(param)]
        if not changed:
            return
        edited = masters_among(changed) if self.unscaled else changed
        if self.unscaled:  # The model's gradient is newer than the master's copy.
            collect_gradients(edited)
            if self.scale is not None and not self.on_weights:
                multiply_(gradients_of(edited), self.scale.reciprocal())
        if after_forward:  # DDP's forward pass can move gradients into new buckets.
            edited = [param for param in edited if not self._replaced(param)]
        # Dropping a gradient is no edit.
        may_warn = self.scale is not None and self.has_run and not (self._warned or self._in_pipeline)
        warn = may_warn and not self.on_weights and weight_gradients(edited)
        worth_a_read = (warn or self.max_norm is not None) and not is_capturing(params[0].device)
        if (worth_a_read or not weight_gradients(params)) and all_zero(params):
            self.max_norm, self.losses = None, []
        elif warn:
            self._warned = True
            warn_caller(
                "Gradients were changed while still multiplied by the loss scale: by an edit, a plain "
                "loss.backward() or another optimizer's. Multiplying them by a constant is safe; clipping or "
                "adding to them is not. Clip with max_grad_norm= or optimizer.clip_grad_norm_(), send every "
                "loss through optimizer.backward(), and for other edits call optimizer.unscale_() and change "
                "the gradients on optimizer.param_groups."
            )

    def check(self, params: Sequence[Tensor], scaler: LossScaler | None) -> None:
        """Make sure that the gradients are what this object takes them for, before they are used."""
        if not self.has_run:
            self._refuse_foreign_gradients(params, scaler)
        if scaler is not None and not self.has_run:
            if not self._in_pipeline and not all_zero(params):
                raise RuntimeError(
                    "The model has gradients, but optimizer.backward(loss) has not run since the last step() "
                    "or zero_grad(), so they do not carry the loss scale. Call optimizer.backward(loss) in "
                    "place of loss.backward(), or optimizer.scale(loss).backward(). In a CUDA graph, capture "
                    "step() together with backward(). In a pipeline, pass stage_group." + plugin_advice()
                )
            self.scale = scaler.scale_on(params[0].device)  # Other ranks' gradients carry it.
        self._notice_changes(params, after_forward=False)

    def _refuse_foreign_gradients(self, params: Sequence[Tensor], scaler: LossScaler | None) -> None:
        # Without a scaler, a changed gradient may have been cleared in place and filled by a plain backward.
        if marks.any_nonzero(marks.scaled_by_others(params, self._owner, edited_too=scaler is not None)):
            raise RuntimeError(
                "These parameters have gradients from another AmpOptimizer's backward(), which carry its "
                "loss scale. If they are not wanted, call zero_grad() just before this optimizer's "
                "backward(). To train several optimizers on one loss, wrap them together: "
                "AmpOptimizer([first, second], model)."
            )

    @torch.no_grad()
    def begin_backward(self, params: Sequence[Tensor], scaler: LossScaler | None, ours: bool) -> None:
        """Put every gradient there is on the model, at the scale that the next one will have.

        A pass that is not `ours` was started by other code, and its gradients may yet be thrown away.
        """
        if ours and not self.has_run:
            self._refuse_foreign_gradients(params, scaler)
        if self.has_run or self.unscaled or self.max_norm is not None:
            self._notice_changes(params, after_forward=True)
        if self.unscaled:
            if self.scale is not None:
                multiply_(gradients_of(params), self.scale)
            for master in masters_among(params):
                weight = weight_of(master)
                weight.grad = None if master.grad is None else master.grad.to(weight.dtype)
                master.grad = None
            self.unscaled, self.on_weights, self.first_norms = False, False, None
        if scaler is not None and not self.has_run:  # Gradients that nobody cleared go on summing.
            self.scale = scaler.scale_on(params[0].device)
            multiply_(weight_gradients(filter(self._changed, params)), self.scale)
        self.has_run = True

    @torch.no_grad()
    def unscale(self, params: Sequence[Tensor]) -> None:
        if not self.unscaled:
            collect_gradients(masters_among(params))
            if self.scale is not None:
                multiply_(gradients_of(params), self.scale.reciprocal())
            self.unscaled = True
        self.mark(params)

    @torch.no_grad()
    def rescale(self, params: Sequence[Tensor], scaler: LossScaler) -> Tensor:
        """Bring the scaled gradients to the scaler's present scale. Returns what they were multiplied by."""
        scale = scaler.scale_on(params[0].device)
        factor = scale if self.scale is None else scale / self.scale
        multiply_(weight_gradients(params), factor)
        self.scale = scale
        return factor

    @torch.no_grad()
    def copy_to_weights(self, params: Sequence[Tensor]) -> None:
        """Round the masters' true gradients into their weights'."""
        for master in masters_among(params):
            weight = weight_of(master)
            if master.grad is None or weight.grad is None:
                weight.grad = None if master.grad is None else master.grad.to(weight.dtype)
            else:
                weight.grad.copy_(master.grad)
        self.on_weights = True
        self.mark(params)

    @torch.no_grad()
    def finish_step(self, params: Sequence[Tensor]) -> None:
        """The step has unscaled the gradients that it used. Those beside a master cannot be, so they go.

        They are zeroed, not dropped, because a CUDA graph of the backward pass writes to these tensors.
        """
        if used := [local_shard(grad) for grad in weight_gradients(masters_among(params))]:
            torch._foreach_zero_(used)
        marks.mark(weight_gradients(params))
        self.reset()
