"""The ways to update one optimizer's weights. To add one, write an `Update` and list it in `UPDATES`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_kit._tensors import HALF_DTYPES, is_capturing, local_shard, multiply_
from precision_kit._torch_private import step_hooks
from precision_kit.clipping.parameters import weight_of
from precision_kit.kernels import adam
from precision_kit.optim import masters
from precision_kit.optim.interception import has_class_step
from precision_kit.optim.marks import gradients_of, warn_if_scaled

# Exact classes only. Others that claim `_step_supports_amp_scaling` mean different things by it.
_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)


@dataclasses.dataclass
class Job:
    """One optimizer's part in a step.

    Attributes:
        step: Calls the optimizer's own step.
        device: Where the norm, and so the divisor and the overflow flag, will be.
        collected: Whether the masters have their gradients. If not, the gradients are on the model.
    """

    optimizer: Optimizer
    step: Callable[[], Any]
    device: torch.device
    collected: bool

    def gradient(self, param: Tensor) -> Tensor | None:
        return (param if self.collected or not param.requires_grad else weight_of(param)).grad


class Update(Protocol):
    """Divides the gradients by one number, updates the parameters and their state, and writes the weights."""

    skips_on_device: bool
    """Whether `apply` obeys `skipped`. If not, the engine reads the flag, and calls it only to update."""

    def accepts(self, job: Job) -> bool: ...

    def apply(self, job: Job, divisor: Tensor | None, skipped: Tensor) -> Any:
        """Return what the optimizer's step did. A parameter without a master keeps its divided gradient."""


def _prepare_masters(job: Job, params: Sequence[Tensor]) -> list[Tensor]:
    wide = masters.masters_among(params)
    masters.sync_masters_from_weights(wide)
    if not job.collected:
        masters.collect_gradients(wide)
    return wide


class PlainUpdate:
    """Any optimizer's own step, on gradients that were divided first."""

    skips_on_device = False

    def accepts(self, job: Job) -> bool:
        return True

    def apply(self, job: Job, divisor: Tensor | None, skipped: Tensor) -> Any:
        params = masters.optimizer_params(job.optimizer)
        wide = _prepare_masters(job, params)
        if divisor is not None:
            multiply_(gradients_of(params), divisor.reciprocal())
        result = job.step()
        masters.write_weights(wide)
        return result


class FusedUpdate:
    """One of torch's fused optimizers, which divide and skip in their own kernel, as for GradScaler."""

    skips_on_device = True

    def accepts(self, job: Job) -> bool:
        """Accept only a step whose state exists. A skipped first step would leave SGD's momentum unset."""
        optimizer = job.optimizer
        if type(optimizer) not in _FUSABLE:
            return False
        for group in optimizer.param_groups:
            if not group.get("fused"):
                return False
            stateless = type(optimizer) is torch.optim.SGD and group["momentum"] == 0
            for param in group["params"]:
                if param.device != job.device:
                    return False
                if not stateless and job.gradient(param) is not None and not optimizer.state.get(param):
                    return False
        return True

    def apply(self, job: Job, divisor: Tensor | None, skipped: Tensor) -> Any:
        return self._apply_to(masters.optimizer_params(job.optimizer), job, divisor, skipped)

    def _apply_to(self, params: Sequence[Tensor], job: Job, divisor: Tensor | None, skipped: Tensor) -> Any:
        wide, attributes = _prepare_masters(job, params), vars(job.optimizer)
        # From a bool, because the kernels skip only when found_inf is exactly 1.
        attributes.update(grad_scale=None if divisor is None else divisor.float(), found_inf=skipped.float())
        try:
            result = job.step()
        finally:
            del attributes["grad_scale"], attributes["found_inf"]
        masters.write_weights(wide)
        return result


class TritonAdamUpdate(FusedUpdate):
    """Fused Adam or AdamW over masters, in one kernel that reads half gradients and writes half weights.

    torch's step runs afterwards, for the parameters that the kernel does not take.
    """

    def accepts(self, job: Job) -> bool:
        optimizer = job.optimizer
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or not adam.may_run_on(job.device):
            return False
        # A graph cannot replay the upload of the kernel's table. Hooks and wrappers expect torch's step.
        if is_capturing(job.device) or not has_class_step(optimizer):
            return False
        if any(hook is not warn_if_scaled for hook in step_hooks(optimizer)):
            return False
        variants = {
            (weight.dtype, torch.float32 if job.collected else weight.dtype, group["amsgrad"])
            for group in optimizer.param_groups
            if group["fused"]
            for param in group["params"]
            if (weight := weight_of(param)) is not param and weight.dtype in HALF_DTYPES
        }
        # Before the test for state, so that the check falls in the first step, which waits anyway.
        usable = [adam.is_usable(job.device, adam.Variant(*variant)) for variant in variants]
        return bool(usable) and all(usable) and super().accepts(job)

    @torch.no_grad()
    def apply(self, job: Job, divisor: Tensor | None, skipped: Tensor) -> Any:
        batches, taken, rest = [], [], []
        for group in job.optimizer.param_groups:
            rows = []
            for param in group["params"]:
                if (row := self._row(job, param, group["amsgrad"])) is None:
                    rest.append(param)
                else:
                    rows.append(row)
                    taken.append(param)
            batches.append((group, rows))
        adam.update(batches, divisor, skipped)
        torch.autograd.graph.increment_version([weight_of(master) for master in taken])
        for master in taken:
            master.grad = None
        return self._apply_to(rest, job, divisor, skipped)

    def _row(self, job: Job, param: Tensor, amsgrad: bool) -> adam.Row | None:
        weight, grad = weight_of(param), job.gradient(param)
        if weight is param or grad is None or grad.layout != torch.strided:
            return None
        state = job.optimizer.state[param]
        moments = state["exp_avg"], state["exp_avg_sq"], state["max_exp_avg_sq" if amsgrad else "exp_avg_sq"]
        row = adam.Row(grad, weight, param, *moments, state["step"])
        if type(param) is not Tensor:
            row = adam.Row._make(map(local_shard, row))
        return row if row.fits() else None


UPDATES: tuple[Update, ...] = (TritonAdamUpdate(), FusedUpdate(), PlainUpdate())


def choose_update(job: Job) -> Update:
    """The first, and so the fastest, that accepts the job."""
    return next(update for update in UPDATES if update.accepts(job))
