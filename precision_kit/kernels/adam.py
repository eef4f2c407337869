"""Adam and AdamW over masters in one kernel, Triton's or the native one: whether it can run, and its call."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from precision_kit._warnings import FallbackWarning, warn_caller
from precision_kit.kernels.adam_rows import Batch as Batch
from precision_kit.kernels.adam_rows import Row as Row
from precision_kit.kernels.checks import MismatchError
from precision_kit.kernels.native import adam as native_adam
from precision_kit.kernels.native.library import may_bypass_torch
from precision_kit.kernels.selection import why_unavailable
from precision_kit.kernels.tuning import verdict_of

if TYPE_CHECKING:
    from precision_kit.kernels.triton.launcher import Launcher


class Variant(NamedTuple):
    """What the kernel is compiled for."""

    weight: torch.dtype
    grad: torch.dtype
    amsgrad: bool


def _backend_on(device: torch.device) -> str:
    return "native" if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1" else "triton"


def may_run_on(device: torch.device) -> bool:
    """Whether a kernel is meant for this device: an NVIDIA GPU from sm_80 on, or a CPU that has one."""
    if device.type == "cuda":
        return not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)
    if _backend_on(device) == "triton":
        return device.type == "cpu"
    return may_bypass_torch(device)


def update(
    batches: Sequence[Batch], divisor: Tensor | None, skipped: Tensor, launcher: "Launcher | None" = None
) -> None:
    """Take one step on the gradients over `divisor`, or touch nothing if `skipped`. Nothing is read.

    A master first takes its weight's value wherever it does not round to it. The gradients are not changed.
    """
    if launcher is None and _backend_on(skipped.device) == "native":
        return native_adam.launch(batches, divisor, skipped)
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
    launcher = None
    if _backend_on(device) == "triton":
        from precision_kit.kernels.triton.launcher import CheckingLauncher

        launcher = CheckingLauncher(device)
    batches, divisor = sample_batches(variant, device), 3.0
    expected = [_step_with_torch(settings, row, divisor) for settings, rows in batches for row in rows]
    for skipped in (True, False):
        flag, scale = torch.full((), skipped, device=device), torch.full((), divisor, device=device)
        update(batches, scale, flag, launcher)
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
        reason = why_unavailable(_backend_on(device), device) or verdict_of(lambda: _check(device, variant))
    if reason:
        message = (
            f"Adam over fp32 masters on {device} will use torch's slower step, not our kernel: {reason}."
        )
        warn_caller(message, FallbackWarning)
    return not reason
