"""apex's unscaling policy: gradients are unscaled and checked as each `scale_loss` block ends.

Between blocks the true gradients are on the optimizer's parameters. A weight that has a master keeps a
scaled half gradient as well, whose only use is to show that `model.zero_grad()` was called. Inside a
block, and after a delayed one, the model's gradients are the ones that count, and they carry the scale.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from precision_kit._masters import masters_among, weight_of, weights_of
from precision_kit._tensors import HALF_DTYPES, is_dtensor, multiply_, to_device
from precision_kit._torch_private import viewed_tensor
from precision_kit.clipping.layout import plan_overflow_layout
from precision_kit.clipping.total import measure_gradients
from precision_kit.optim.engine import StepEngine
from precision_kit.optim.guards import marks
from precision_kit.optim.masters.copies import collect_gradients
from precision_kit.optim.masters.sums import Fp32Sums
from precision_kit.optim.table import Table

_OUTSIDE = (
    "This optimizer's gradients come from a backward pass that it took no part in. Call backward inside "
    "amp.scale_loss(loss, optimizer), with a list if the loss reaches several optimizers; or for "
    "FP16_Optimizer, call optimizer.backward(loss). If they are not wanted, call zero_grad() after that pass."
)
_UNSCALED = f"{_OUTSIDE} As it is, they were computed without the loss scale."
_LOST = f"{_OUTSIDE} As it is, they would be lost."
_ANOTHERS_SCALE = f"{_OUTSIDE} As it is, they carry a loss scale that nothing divides them by."
_EDITED = (
    "The model's half gradients were changed after amp.scale_loss, for example by a clip of "
    "model.parameters(). That would have no effect, since the step uses their fp32 copies. Clip or edit the "
    "gradients of amp.master_params(optimizer)."
)


def _multiply_gradients(params: Iterable[Tensor], factor: Tensor) -> None:
    constants = []
    for param in params:
        if (grad := param.grad) is not None and grad.requires_grad:  # From backward(create_graph=True).
            param.grad = (grad * to_device(factor, grad.device)).to(grad.dtype)
        elif grad is not None:
            constants.append(grad)
    multiply_(constants, factor)


def _summable_halves(params: Iterable[Tensor]) -> list[Tensor]:
    halves = (param for param in params if param.dtype in HALF_DTYPES and param.grad is not None)
    return [p for p in halves if p.grad.layout == torch.strided and not p.grad.requires_grad]  # type: ignore[union-attr]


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
        unchecked: Whether a pass outside any block has added gradients since the last step.
        shares_buffer: Whether its gradients lie in one buffer with others that a block has reached.
    """

    def __init__(self, engine: StepEngine) -> None:
        self._engine, self._sums = engine, engine.sums
        self.is_open = self.is_scaled = self.has_run = self.unchecked = self.shares_buffer = False
        self._scale: Tensor | None = None  # None stands for 1.
        self._earlier: dict[Tensor, Tensor] | None = None  # True gradients, set aside during a block.
        self._true_sums = Fp32Sums()  # Of those, for half weights without masters.
        self._filled: list[Tensor] = []  # The masters that the last block left with a gradient.
        self._stamps, self.suspects = marks.Stamps(), marks.Suspects()
        self._fault: str | None = None  # What was wrong when the block opened, unless it has been cleared.
        engine.passes.plain_pass, engine.passes.all_matter = weakref.WeakMethod(self._plain_pass), True

    @contextlib.contextmanager
    def _plain_pass(self) -> Iterator[None]:
        passes, table = self._engine.passes, Table.of(self._engine.optimizer)
        lost = bool(table.masters) or (self.is_scaled and self._scale is not None)
        try:
            with contextlib.nullcontext() if lost else passes.summing(table.weights, first=False):
                yield
        finally:
            self.unchecked = True
            self.suspects.add(_LOST if lost else _UNSCALED, passes.reached_weights())

    def follow_model(self, params: Sequence[Tensor], after_forward: bool) -> str | None:
        """Catch up with `model.zero_grad()`, which does not reach the masters. Returns what is wrong."""
        halves = weights_of(self._filled)
        changed = self._stamps.changed(halves, after_forward)
        edited = [weight for weight in changed if weight.grad is not None]
        if not marks.all_zero(edited):
            self.suspects.add_edited(_EDITED, edited)
            changed = [weight for weight in changed if weight.grad is None]
        cleared = set(map(id, changed))
        for master, weight in zip(self._filled, halves, strict=True):
            if id(weight) in cleared:
                master.grad = None
        self._filled = [master for master in self._filled if id(weight_of(master)) not in cleared]
        self.suspects.add(_ANOTHERS_SCALE, marks.scaled_by_others(weights_of(params)))
        return self.suspects.reason()

    def prepare(self, params: Sequence[Tensor]) -> None:
        """Call this for all of a block's optimizers first: opening drops a shared weight's gradient."""
        self._engine.passes.close_failed()
        self.suspects.acquit(_UNSCALED)  # True gradients can be added to.
        self._fault = self.follow_model(params, after_forward=True)

    def raise_if_wrong(self) -> None:
        """At the end of a block, since a script may call `zero_grad` inside it."""
        if self._fault:
            raise RuntimeError(self._fault)

    def _mirror(self, master: Tensor) -> None:
        weight, grad = weight_of(master), master.grad
        if grad is not None and self._scale is not None:
            grad = grad.clone()
            multiply_([grad], self._scale)
        weight.grad = None if grad is None else grad.to(weight.dtype)

    def open(self, params: Sequence[Tensor], scale: Tensor | None, delay: bool) -> None:
        """Get ready for a backward pass whose gradients will carry `scale`. Call `prepare` first."""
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
            self._true_sums.follow_gradients(_summable_halves(params))
            for param, weight in zip(params, weights_of(params), strict=True):
                if (grad := param.grad) is not None:  # DDP reuses the bucket behind a view.
                    self._earlier[param] = grad if viewed_tensor(grad) is grad else grad.clone()
                param.grad = weight.grad = None
        self.is_open, self.is_scaled, self._filled = True, True, []

    def unscale(self, params: Sequence[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
        """End a block with true gradients. Returns the new gradients' total norm, and each one's norm."""
        masters, weights = masters_among(params), weights_of(params)
        inverse = None if self._scale is None else self._scale.reciprocal()
        if inverse is not None:
            _multiply_gradients(
                (p for p, weight in zip(params, weights, strict=True) if p is weight), inverse
            )
        norms = measure_gradients(weights, plan_overflow_layout(params), 2.0, device)
        collect_gradients(masters)
        if inverse is not None:
            _multiply_gradients(masters, inverse)
        self._settle(params)
        self.has_run = True
        return norms

    def _settle(self, params: Sequence[Tensor]) -> None:
        earlier = self._earlier or {}
        halves = [param for param in earlier if self._true_sums.has_total(param)]
        self._true_sums.add_new_gradients(halves, [earlier.pop(param) for param in halves])
        _add_gradients(earlier)
        self._filled = [master for master in masters_among(params) if master.grad is not None]
        for master in self._filled:
            if weight_of(master).grad is None:
                self._mirror(master)
        self._stamps.record(weights_of(masters_among(params)), self.shares_buffer)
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
        self._filled, self.is_scaled, self._fault, self.unchecked = [], self.is_open, None, False
        self._sums.clear()
        self._true_sums.clear()
        self.suspects.clear()
        if self._earlier is not None:
            self._earlier = {}

    def check_before_step(self, params: Sequence[Tensor], scaling: bool) -> None:
        if self.is_open:
            raise RuntimeError(
                "optimizer.step() was called inside amp.scale_loss, where the gradients are still scaled. "
                "Move it after the with block."
            )
        if self.is_scaled and not marks.all_zero(weights_of(params)):
            raise RuntimeError(
                "optimizer.step() follows a delayed backward pass, so the gradients are still scaled. Run "
                "the last one before each step with delay_unscale=False and outside DDP's no_sync(); or for "
                "FP16_Optimizer, call update_master_grads()."
            )
        self.is_scaled = False
        self._engine.passes.close_failed()
        if self.has_run or not scaling:
            self.suspects.acquit(_UNSCALED)
        if reason := self.follow_model(params, after_forward=False):
            raise RuntimeError(reason)
        if not self.has_run:
            bare = weights_of(master for master in masters_among(params) if master.grad is None)
            if not marks.all_zero(self._stamps.changed(bare)):
                raise RuntimeError(_LOST)

    def finish_step(self, params: Sequence[Tensor]) -> None:
        self._filled, self.has_run, self.unchecked = [], False, False
        self._true_sums.clear()
        self._stamps.record(weights_of(masters_among(params)))
