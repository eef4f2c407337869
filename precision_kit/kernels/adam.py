"""Adam and AdamW over fp32 masters in one Triton kernel: whether it can be used, and its call."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from precision_kit._tensors import HALF_DTYPES
from precision_kit._warnings import FallbackWarning, warn_caller
from precision_kit.kernels.checks import MismatchError
from precision_kit.kernels.selection import why_unavailable
from precision_kit.kernels.tuning import verdict_of

if TYPE_CHECKING:
    from precision_kit.kernels.triton.launcher import Launcher

_PLAIN_TYPES = {Tensor, torch.nn.Parameter}


class Variant(NamedTuple):
    """What the kernel is compiled for."""

    weight: torch.dtype
    grad: torch.dtype
    amsgrad: bool


class Row(NamedTuple):
    """One parameter's tensors. The last four are its state, under torch's names."""

    grad: Tensor
    weight: Tensor
    master: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    max_exp_avg_sq: Tensor  # Unused without amsgrad.
    step: Tensor

    def fits(self) -> bool:
        """Whether the kernel can take these: it walks their memory in step, from the first address on."""
        grad, weight, master, first, second, largest, step = self
        return (
            set(map(type, self)) <= _PLAIN_TYPES
            and weight.dtype in HALF_DTYPES
            and grad.dtype in (weight.dtype, torch.float32)
            and master.dtype == first.dtype == second.dtype == largest.dtype == step.dtype == torch.float32
            and len(set(map(Tensor.get_device, self))) == 1
            and grad.shape == weight.shape == master.shape == first.shape == second.shape == largest.shape
            and (all(map(Tensor.is_contiguous, self)) or _is_dense_in_one_order(self[:-1]))
        )


Batch = tuple[Mapping[str, Any], Sequence[Row]]
"""A parameter group of torch's Adam, which gives the settings, and the rows to update with them."""


def _is_dense_in_one_order(tensors: Sequence[Tensor]) -> bool:
    order = sorted(range(tensors[0].dim()), key=tensors[0].stride, reverse=True)
    return all(tensor.permute(order).is_contiguous() for tensor in tensors)


def may_run_on(device: torch.device) -> bool:
    """Whether the kernel is meant for this device: an NVIDIA GPU from sm_80 on, or Triton's interpreter."""
    if device.type == "cuda":
        return not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"


def update(
    batches: Sequence[Batch], divisor: Tensor | None, skipped: Tensor, launcher: "Launcher | None" = None
) -> None:
    """Take one step on the gradients over `divisor`, or touch nothing if `skipped`. Nothing is read.

    A master first takes its weight's value wherever it does not round to it. The gradients are not changed.
    """
    from precision_kit.kernels.triton import adam
    from precision_kit.kernels.triton.launcher import Launcher

    if steps := [row.step for _, rows in batches for row in rows]:
        adam.launch(launcher or Launcher(skipped.device), batches, divisor, skipped)
        torch._foreach_add_(steps, [(~skipped).float()] * len(steps))


def sample_batches(variant: Variant, device: torch.device) -> list[Batch]:
    """Random rows for every branch of the kernel: several chunks, tails, odd addresses and edited weights."""
    generator = torch.Generator().manual_seed(0)

    def row(size: int, offset: int) -> Row:
        values = torch.randn(6, size + offset, generator=generator, dtype=torch.float32, device="cpu")
        values[1] = values[2]
        values[1, ::7] += 1
        values[4:].square_()
        dtypes = variant.grad, variant.weight, *[torch.float32] * 4
        arrays = [
            line.to(device, dtype, copy=True)[offset:] for line, dtype in zip(values, dtypes, strict=True)
        ]
        return Row._make([*arrays, torch.full((), 2.0 + offset, dtype=torch.float32, device=device)])

    common = {"lr": 0.1, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.2, "amsgrad": variant.amsgrad}
    return [
        ({**common, "decoupled_weight_decay": True, "maximize": False}, [row(17_500, 0), row(5, 0)]),
        ({**common, "decoupled_weight_decay": False, "maximize": True}, [row(1100, 1)]),
    ]


def _step_with_torch(settings: Mapping[str, Any], row: Row, divisor: float) -> Row:
    """The row after torch's own step, on the CPU. This is the functional form, which runs no step hooks."""
    from torch.optim.adam import adam

    row = Row._make(tensor.cpu().clone() for tensor in row)
    row.master.copy_(torch.where(row.master.to(row.weight.dtype) == row.weight, row.master, row.weight))
    options = {name: value for name, value in settings.items() if name != "betas"}
    beta1, beta2 = settings["betas"]
    state = [row.exp_avg], [row.exp_avg_sq], [row.max_exp_avg_sq], [row.step]
    adam(
        [row.master], [row.grad.float() / divisor], *state, foreach=False, beta1=beta1, beta2=beta2, **options
    )
    return row


def _check(device: torch.device, variant: Variant) -> None:
    from precision_kit.kernels.triton.launcher import CheckingLauncher

    batches, divisor = sample_batches(variant, device), 3.0
    expected = [_step_with_torch(settings, row, divisor) for settings, rows in batches for row in rows]
    for skipped in (True, False):
        flag, scale = torch.full((), skipped, device=device), torch.full((), divisor, device=device)
        update(batches, scale, flag, CheckingLauncher(device))
    for ours, theirs in zip((row for _, rows in batches for row in rows), expected, strict=True):
        ours = Row._make(tensor.cpu() for tensor in ours)
        theirs.weight.copy_(ours.master)
        for name, actual, wanted in zip(Row._fields, ours, theirs, strict=True):
            if not torch.allclose(actual.float(), wanted.float(), rtol=1e-5, atol=1e-5):
                raise MismatchError(f"its {name} differs from that of torch's step")


@functools.cache
def is_usable(device: torch.device, variant: Variant) -> bool:
    """Whether the kernel compiles here and agrees with torch's step. If not, this warns once."""
    with torch.no_grad():
        reason = why_unavailable("triton", device) or verdict_of(functools.partial(_check, device, variant))
    if reason:
        message = f"Adam over fp32 masters on {device} will use torch's slower step, not Triton's: {reason}."
        warn_caller(message, FallbackWarning)
    return not reason
