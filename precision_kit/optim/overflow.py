"""The record of skipped steps, kept on the device, and what it tells the user."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from precision_kit._messages import format_names
from precision_kit._tensors import is_capturing, to_device

# The count is read on a fixed cadence, so that all ranks raise on the same step.
_SKIP_LIMIT = 50
_CHECK_EVERY = 32


@dataclass(frozen=True)
class OverflowReport:
    """Why the last skipped step was skipped, as this rank saw it. `AmpOptimizer.overflow_report` makes one.

    Print it for a diagnosis. As a condition, it is false if no step has been skipped.

    Attributes:
        parameters: The names of the parameters whose gradients were not finite.
        loss_was_finite: False if a loss given to `backward` was already inf or NaN.
        loss_scale: The scale of that step, or None if no step has been skipped.

    Example:
        >>> model = nn.Linear(4, 1)
        >>> optimizer = pk.AmpOptimizer(torch.optim.SGD(model.parameters()), model)
        >>> optimizer.backward(model(torch.full((4,), torch.nan)))
        >>> optimizer.step()
        >>> optimizer.overflow_report()
        OverflowReport(parameters=['weight'], loss_was_finite=False, loss_scale=65536.0)
    """

    parameters: list[str]
    loss_was_finite: bool
    loss_scale: float | None

    def __bool__(self) -> bool:
        return self.loss_scale is not None

    def __str__(self) -> str:
        if self.loss_scale is None:
            return "No step has been skipped."
        names = format_names(self.parameters, 8)
        where = f"Gradients were not finite in {names}." if names else "This rank's gradients were finite."
        if not self.loss_was_finite:
            why = (
                "The loss itself was not finite, which no loss scale can mend: check the batch, and find "
                "the first bad layer with trace_nonfinite(model)."
            )
        elif not names:
            why = "The loss was finite; the overflow was on another rank, or in the total norm."
        elif self.loss_scale > 1:
            why = (
                f"The loss was finite, so the loss scale of {self.loss_scale:g} was probably too high. "
                "A dynamic scale lowers itself, and an occasional skip is normal."
            )
        else:
            why = (
                f"The loss was finite and its scale only {self.loss_scale:g}, so the backward pass itself "
                "makes inf or NaN: find the layer with trace_nonfinite(model)."
            )
        return f"{where} {why}"


class NonFiniteGradientsError(FloatingPointError):
    """Raised when so many steps in a row were skipped that the model is no longer training.

    The message names the parameters whose gradients were inf or NaN. The weights are still those of the last
    step that was taken.
    """


class SkipRecord:
    """Counts the steps that were skipped in a row, and keeps what `OverflowReport` says of the last one.

    That is the step's loss scale, its loss, and the norm of each gradient. They are tensors on the training
    device. Each update is in place and reads nothing on the host, so a CUDA graph can replay it.
    """

    def __init__(self, device: torch.device) -> None:
        self.in_a_row = torch.zeros((), dtype=torch.int64, device=device)
        # For the last overflow: its scale (0 before any), its loss, and each gradient's norm.
        self._evidence = torch.zeros(2, dtype=torch.float64, device=device)
        self._steps = 0
        self.captured = False

    def note(self, overflowed: Tensor, norms: Tensor, losses: Sequence[Tensor], scale: Tensor | None) -> None:
        """If `overflowed` is true, record the gradients' norms, the sum of the losses and the loss scale."""
        device = norms.device
        if self._evidence.device != device or len(self._evidence) != len(norms) + 2:
            self._evidence = torch.cat([self._evidence.to(device), torch.zeros_like(norms)])[: len(norms) + 2]
        head = norms.new_zeros(2)
        head[0].add_(1.0 if scale is None else scale)
        if losses:
            head[1].add_(torch.stack([to_device(loss, device) for loss in losses]).sum(dtype=torch.float64))
        torch.where(overflowed, torch.cat([head, norms]), self._evidence, out=self._evidence)

    def count(self, skipped: Tensor) -> None:
        """Count one step."""
        self.in_a_row = self.in_a_row.to(skipped.device).add_(1).mul_(skipped)
        self._steps += 1
        self.captured = self.captured or is_capturing(skipped.device)

    @property
    def steps(self) -> int:
        return self._steps

    @property
    def check_is_due(self) -> bool:
        return self._steps % _CHECK_EVERY == 0 and not is_capturing(self.in_a_row.device)

    def report(self, names: Sequence[str]) -> OverflowReport:
        evidence = self._evidence.cpu()
        finite = evidence.isfinite().tolist()
        overflowed = [name for name, fine in zip(names, finite[2:], strict=False) if not fine]
        return OverflowReport(overflowed, finite[1], evidence[0].item() or None)

    def raise_if_stuck(self, in_a_row: int, report: Callable[[], OverflowReport]) -> None:
        if in_a_row >= _SKIP_LIMIT:
            raise NonFiniteGradientsError(
                f"The last {in_a_row} steps were all skipped, so training has stopped. {report()}"
            )
