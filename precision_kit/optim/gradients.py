"""Where the gradients are between `backward` and `step`, and which scale they carry."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from precision_kit._tensors import is_capturing, local, multiply_
from precision_kit._warnings import warn_caller
from precision_kit.clipping.norms import tensor_norms
from precision_kit.clipping.parameters import weight_of
from precision_kit.optim.masters import collect_gradients, masters_among
from precision_kit.optim.scaler import LossScaler


def gradients_of(params: Iterable[Tensor]) -> list[Tensor]:
    return [grad for param in params if (grad := param.grad) is not None]


def weight_gradients(params: Iterable[Tensor]) -> list[Tensor]:
    return gradients_of(map(weight_of, params))


def all_zero(params: Iterable[Tensor]) -> bool:
    """This waits for the device, unless there are no gradients. A healthy loop never gets here with any."""
    grads = weight_gradients(params)
    return not grads or not tensor_norms(grads, 1.0, grads[0].device).any()


class GradientState:
    """Tracks one accumulation: the `backward` calls between two steps.

    Autograd always sums scaled gradients on the model's weights. Once `unscaled`, the true gradients
    are on the optimizer's parameters, while a weight that has a master keeps its scaled half gradient.
    Methods take the optimizer's parameters.

    Attributes:
        scale: What this accumulation's losses were multiplied by, or None.
        losses: Its losses, detached. Empty until the first `backward`.
        max_norm: A clip that was asked for and is yet to be applied.
    """

    _scaled_backwards = 0  # By all optimizers, so that each can tell when another may have reached its own.

    def __init__(self) -> None:
        self._warned = False
        self.reset()

    def reset(self) -> None:
        self.scale: Tensor | None = None
        self.unscaled = False
        self._backwards_seen = GradientState._scaled_backwards
        self.losses: list[Tensor] = []
        self.max_norm: float | None = None
        self._stamps: dict[int, tuple[Tensor, int]] = {}

    def stamp(self, params: Sequence[Tensor]) -> None:
        """Note the model's gradients as they are now, so that changes by other hands can be seen."""
        weights = map(weight_of, params)
        self._stamps = {id(w): (grad, grad._version) for w in weights if (grad := w.grad) is not None}

    def _changed(self, param: Tensor) -> bool:
        weight = weight_of(param)
        grad, (stamped, version) = weight.grad, self._stamps.get(id(weight), (None, 0))
        return grad is not stamped or (grad is not None and grad._version != version)

    def _replaced(self, param: Tensor) -> bool:
        weight = weight_of(param)
        return id(weight) in self._stamps and weight.grad is not self._stamps[id(weight)][0]

    def holders(self, params: Sequence[Tensor]) -> Sequence[Tensor]:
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
            if self.scale is not None:
                multiply_(gradients_of(edited), self.scale.reciprocal())
        if after_forward:  # DDP's forward pass can move gradients into new buckets.
            edited = [param for param in edited if not self._replaced(param)]
        # Dropping a gradient is no edit.
        warn = self.scale is not None and self.losses and not self._warned and weight_gradients(edited)
        worth_a_read = (warn or self.max_norm is not None) and not is_capturing(params[0].device)
        if (worth_a_read or not weight_gradients(params)) and all_zero(params):
            self.max_norm = None
            self.losses = [torch.zeros_like(loss) for loss in self.losses[:1]]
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
        if scaler is not None and not self.losses:
            self._refuse_foreign_gradients(params)
            if not all_zero(params):
                raise RuntimeError(
                    "The model has gradients, but optimizer.backward(loss) has not run since the last step() "
                    "or zero_grad(), so they do not carry the loss scale. Call optimizer.backward(loss) in "
                    "place of loss.backward(). In a CUDA graph, capture step() together with backward()."
                )
            self.scale = scaler.scale_on(params[0].device)  # Other ranks' gradients carry it.
        self._notice_changes(params, after_forward=False)

    def _refuse_foreign_gradients(self, params: Sequence[Tensor]) -> None:
        others_ran = self._backwards_seen != GradientState._scaled_backwards
        if others_ran and params and not is_capturing(params[0].device) and not all_zero(params):
            raise RuntimeError(
                "These parameters have gradients from another AmpOptimizer's backward(), which carry its "
                "loss scale. If they are not wanted, call zero_grad() just before this optimizer's "
                "backward(). To train several optimizers on one loss, use dtype=torch.bfloat16 or "
                "precision_kit.amp.scale_loss(loss, [first, second])."
            )

    @torch.no_grad()
    def begin_backward(self, params: Sequence[Tensor], scaler: LossScaler | None) -> None:
        """Put every gradient there is on the model, at the scale that the next one will have."""
        if self.losses or self.unscaled or self.max_norm is not None:
            self._notice_changes(params, after_forward=True)
        if self.unscaled:
            if self.scale is not None:
                multiply_(gradients_of(params), self.scale)
            for master in masters_among(params):
                weight = weight_of(master)
                weight.grad = None if master.grad is None else master.grad.to(weight.dtype)
                master.grad = None
            self.unscaled = False
        if scaler is not None:
            if not self.losses:  # Gradients that nobody cleared go on summing, as they do in torch.
                kept = [param for param in params if self._changed(param)]
                self._refuse_foreign_gradients(kept)
                self.scale = scaler.scale_on(params[0].device)
                multiply_(weight_gradients(kept), self.scale)
            GradientState._scaled_backwards += 1
        self._stamps = {}

    @torch.no_grad()
    def unscale(self, params: Sequence[Tensor]) -> None:
        if not self.unscaled:
            collect_gradients(masters_among(params))
            if self.scale is not None:
                multiply_(gradients_of(params), self.scale.reciprocal())
            self.unscaled = True
        self.stamp(params)

    @torch.no_grad()
    def finish_step(self, params: Sequence[Tensor]) -> None:
        """The step has unscaled the gradients that it used. Those beside a master cannot be, so they go.

        They are zeroed, not dropped, because a CUDA graph of the backward pass writes to these tensors.
        """
        masters = masters_among(params)
        for master in masters:
            master.grad = None
        if used := [local(grad) for grad in weight_gradients(masters)]:
            torch._foreach_zero_(used)
        self.reset()
