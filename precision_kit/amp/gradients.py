"""apex's unscaling policy: gradients are unscaled and checked as each `scale_loss` block ends.

Between blocks the true gradients are on the optimizer's parameters. A weight that has a master keeps a
scaled half gradient as well, whose only use is to show that `model.zero_grad()` was called. Inside a
block, and after a delayed one, the model's gradients are the ones that count, and they carry the scale.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from precision_kit._tensors import is_dtensor, multiply_, to_device
from precision_kit._torch_private import viewed_tensor
from precision_kit._warnings import warn_caller
from precision_kit.clipping.layout import plan_overflow_layout
from precision_kit.clipping.parameters import weight_of
from precision_kit.clipping.total import measure_gradients
from precision_kit.optim import marks
from precision_kit.optim.marks import APEX, all_zero, weight_gradients
from precision_kit.optim.masters import collect_gradients, masters_among
from precision_kit.optim.sums import Fp32Sums


def _changed(params: Iterable[Tensor]) -> list[Tensor]:
    """The parameters whose gradient on the model is there, and is not as we left it."""
    grads = ((param, weight_of(param).grad) for param in params)
    return [param for param, grad in grads if grad is not None and not marks.is_unchanged(grad, APEX)]


def _multiply_gradients(params: Iterable[Tensor], factor: Tensor) -> None:
    constants = []
    for param in params:
        if (grad := param.grad) is not None and grad.requires_grad:  # From backward(create_graph=True).
            param.grad = (grad * to_device(factor, grad.device)).to(grad.dtype)
        elif grad is not None:
            constants.append(grad)
    multiply_(constants, factor)


def _add_gradients(earlier: dict[Tensor, Tensor]) -> None:
    targets, sources = [], []
    for param, grad in earlier.items():
        if (new := param.grad) is None:
            param.grad = grad
        elif new.requires_grad or grad.requires_grad or grad.is_sparse or new.is_sparse or is_dtensor(new):
            param.grad = grad + new if new.is_sparse else new + grad
        else:
            targets.append(new)
            sources.append(grad)
    if targets:
        torch._foreach_add_(targets, sources)


class UnscalePerBlock:
    """The backward passes between two steps. Methods take the optimizer's parameters.

    Attributes:
        is_open: Whether a block is running.
        is_scaled: Whether the gradients are on the model, waiting to be unscaled.
        has_run: Whether a block has unscaled since the last step.
    """

    def __init__(self, sums: Fp32Sums) -> None:
        self._sums = sums
        self.is_open = self.is_scaled = self.has_run = False
        self._scale: Tensor | None = None  # None stands for 1.
        self._earlier: dict[Tensor, Tensor] | None = None  # True gradients, set aside during a block.
        self._filled: list[Tensor] = []  # The masters that the last block left with a gradient.
        self._warned = False

    def _warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn_caller(message)

    def follow_model(self) -> None:
        """Catch up with `model.zero_grad()`, which does not reach the masters."""
        cleared = [master for master in self._filled if weight_of(master).grad is None]
        changed = _changed(self._filled)
        if all_zero(changed):
            cleared += changed
        else:
            self._warn_once(
                "The model's half gradients changed after amp.scale_loss, which has no effect: the step uses "
                "their fp32 copies. Clip or edit the gradients of amp.master_params(optimizer), and send "
                "every loss through amp.scale_loss with each optimizer that it reaches."
            )
        for master in cleared:
            master.grad = None
        self._filled = []

    def _mirror(self, master: Tensor) -> None:
        weight, grad = weight_of(master), master.grad
        if grad is not None and self._scale is not None:
            grad = grad.clone()
            multiply_([grad], self._scale)
        weight.grad = None if grad is None else grad.to(weight.dtype)

    def open(self, params: Sequence[Tensor], scale: Tensor | None, delay: bool) -> None:
        """Get ready for a backward pass whose gradients will carry `scale`. Call `follow_model` first."""
        masters, before, self._scale = masters_among(params), self._scale, scale
        if self.is_scaled:
            if scale is not before:
                ratio = (1 if scale is None else scale) / (1 if before is None else before)
                _multiply_gradients(map(weight_of, params), torch.as_tensor(ratio))
                self._sums.multiply_(torch.as_tensor(ratio))
        elif delay:
            if scale is not None:
                _multiply_gradients((param for param in params if weight_of(param) is param), scale)
            for master in masters:
                self._mirror(master)
                master.grad = None
        elif masters or scale is not None:
            self._earlier = {}
            for param in params:
                if (grad := param.grad) is not None:  # DDP reuses the bucket behind a view.
                    self._earlier[param] = grad if viewed_tensor(grad) is grad else grad.clone()
                param.grad = weight_of(param).grad = None
        self.is_open = self.is_scaled = True

    def unscale(self, params: Sequence[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
        """End a block with true gradients. Returns the new gradients' total norm, and each one's norm."""
        masters, weights = masters_among(params), [weight_of(param) for param in params]
        inverse = None if self._scale is None else self._scale.reciprocal()
        if inverse is not None:
            _multiply_gradients((param for param in params if weight_of(param) is param), inverse)
        norms = measure_gradients(weights, plan_overflow_layout(params), 2.0, device)
        collect_gradients(masters)
        if inverse is not None:
            _multiply_gradients(masters, inverse)
        self._settle(params)
        self.has_run = True
        return norms

    def _settle(self, params: Sequence[Tensor]) -> None:
        _add_gradients(self._earlier or {})
        self._filled = [master for master in masters_among(params) if master.grad is not None]
        for master in self._filled:
            if weight_of(master).grad is None:
                self._mirror(master)
        marks.mark(weight_gradients(self._filled), APEX)
        self._earlier, self.is_scaled = None, False

    def abandon(self, params: Sequence[Tensor]) -> None:
        """End a block that raised: drop its gradients, and put back those that were set aside."""
        if self._earlier is not None:
            for param in params:
                weight_of(param).grad = None
            self._settle(params)
        elif self._scale is None and not masters_among(params):
            self.is_scaled = False

    def clear(self) -> None:
        """The optimizer's `zero_grad` has run, perhaps inside a block."""
        self._filled, self.is_scaled = [], self.is_open
        self._sums.clear()
        if self._earlier is not None:
            self._earlier = {}

    def check_before_step(self, params: Sequence[Tensor], scaling: bool) -> None:
        if self.is_open:
            raise RuntimeError(
                "optimizer.step() was called inside amp.scale_loss, where the gradients are still scaled. "
                "Move it after the with block."
            )
        if self.is_scaled and not all_zero(params):
            raise RuntimeError(
                "optimizer.step() follows a delayed backward pass, so the gradients are still scaled. Run "
                "the last one before each step with delay_unscale=False and outside DDP's no_sync(); or for "
                "FP16_Optimizer, call update_master_grads()."
            )
        self.is_scaled = False
        self.follow_model()
        if self.has_run:
            return
        fix = (
            "This optimizer's gradients come from a backward pass that it took no part in. Call backward "
            "inside amp.scale_loss(loss, optimizer), with a list if the loss reaches several optimizers; or "
            "for FP16_Optimizer, call optimizer.backward(loss)."
        )
        if not all_zero(_changed(master for master in masters_among(params) if master.grad is None)):
            raise RuntimeError(f"{fix} Without it the fp32 masters get no gradients.")
        if scaling and not self._warned and not all_zero(_changed(params)):
            self._warn_once(f"{fix} Without it they are neither unscaled nor checked.")

    def finish_step(self, params: Sequence[Tensor]) -> None:
        self._filled, self.has_run = [], False
        marks.mark(weight_gradients(params), APEX)
