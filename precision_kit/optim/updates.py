"""The ways to update one optimizer's weights. To add one, write an `Update` and list it in `UPDATES`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_kit._masters import masters_among, weight_of, weights_of
from precision_kit._tensors import (
    HALF_DTYPES,
    gradients_of,
    has_memory,
    is_capturing,
    is_dtensor,
    local_shard,
    local_shards,
    multiply_,
)
from precision_kit._torch_private import step_hooks, versions_of
from precision_kit.kernels import adam
from precision_kit.optim.compact import wide_gradients
from precision_kit.optim.compact.optimizer import CompactAdamW
from precision_kit.optim.guards.interception import has_class_step
from precision_kit.optim.guards.other_optimizers import refuse_if_scaled
from precision_kit.optim.masters import copies, temporary
from precision_kit.optim.masters.hooks import weights_follow_hooks
from precision_kit.optim.table import Table

# Exact classes only. Others that claim `_step_supports_amp_scaling` mean different things by it.
_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


@dataclasses.dataclass
class Job:
    """One optimizer's part in a step.

    Attributes:
        table: Its parameters.
        own_step: Calls the optimizer's own step.
        device: Where the norm, and so the divisor and the overflow flag, will be.
        collected: Whether the masters have their gradients. If not, the gradients are on the model.
        changed: After an error: whether the job has changed anything, and so cannot be tried again.
    """

    optimizer: Optimizer
    table: Table
    own_step: Callable[[], Any]
    device: torch.device
    collected: bool
    changed: bool = False

    def gradients(self) -> list[Tensor | None]:
        """The gradient that counts, for each of the table's parameters."""
        if self.collected or not self.table.masters:
            return [param.grad for param in self.table.params]
        pairs = zip(self.table.params, self.table.weights, strict=True)
        return [(weight if param.requires_grad else param).grad for param, weight in pairs]

    def step(self) -> Any:
        """Take the optimizer's own step. If it raises before it writes to a tensor, it leaves no trace."""
        # torch counts no write of a fused step, or to shards. There, only a pre-hook's error is harmless.
        fused = any(group.get("fused") for group in self.optimizer.param_groups)
        if self.changed or (fused and not _is_observed(self.optimizer)):
            self.changed = True
            return self.own_step()
        state, params = self.optimizer.state, self.table.params
        entries = [(key, entry, dict(entry)) for key, entry in state.items() if isinstance(entry, dict)]
        tensors = [value for *_, entry in entries for value in entry.values() if isinstance(value, Tensor)]
        tensors += *params, *gradients_of(params)
        keys, versions, self.changed = set(map(id, state)), versions_of(tensors), True
        uncounted = fused or any(map(is_dtensor, {type(param): param for param in params}.values()))
        entered: list[bool] = []
        hook = self.optimizer.register_step_pre_hook(lambda *_: entered.append(True)) if uncounted else None
        try:
            with hook or contextlib.nullcontext():
                return self.own_step()
        except BaseException:
            if not entered and versions_of(tensors) == versions:
                for key in [key for key in state if id(key) not in keys]:
                    del state[key]
                for _, entry, before in entries:
                    entry.clear()
                    entry.update(before)
                self.changed = False
            raise


class Update(Protocol):
    """Divides the gradients by one number, updates the parameters and their state, and writes the weights."""

    skips_on_device: bool
    """Whether `apply` obeys `skipped`. If not, the engine reads the flag, and calls it only to update."""

    def accepts(self, job: Job) -> bool: ...

    def apply(self, job: Job, divisor: Tensor | None, skipped: Tensor) -> Any:
        """Return what the optimizer's step did. A parameter without a master keeps its divided gradient."""


def _prepare_masters(job: Job, masters: Sequence[Tensor]) -> None:
    copies.sync_masters_from_weights(masters)
    if not job.collected:
        copies.collect_gradients(masters)


def _is_lazy(grad: Tensor) -> bool:
    """Whether it is autograd's zeros with no memory, or a negated view. No foreach op can write to those."""
    return type(grad) is Tensor and grad.numel() > 0 and (grad.is_neg() or not has_memory(grad))


def _is_observed(optimizer: Optimizer) -> bool:
    """Whether a hook or a wrapper runs in its step. Those may read or edit gradients, so need true ones."""
    hooks = step_hooks(optimizer)
    return not has_class_step(optimizer) or any(hook is not refuse_if_scaled for hook in hooks)


class PlainUpdate:
    """Any optimizer's own step, on gradients that were divided first."""

    skips_on_device = False

    def accepts(self, job: Job) -> bool:
        return True

    def apply(self, job: Job, divisor: Tensor | None, skipped: Tensor) -> Any:
        _prepare_masters(job, job.table.masters)
        result = self._step(job, divisor)
        copies.write_weights(job.table.masters)
        return result

    def _step(self, job: Job, divisor: Tensor | None) -> Any:
        if divisor is None:
            return job.step()
        grads, job.changed = gradients_of(job.table.params), True
        multiply_(grads, divisor.reciprocal())
        job.changed = False
        try:
            return job.step()
        except BaseException:
            if not job.changed:
                job.changed = True
                multiply_(grads, divisor)
                job.changed = False
            raise


class WidenedUpdate(PlainUpdate):
    """An optimizer whose `eps` vanishes in fp16, on weights without masters. It steps on fp32 copies."""

    def accepts(self, job: Job) -> bool:
        return not job.table.masters and temporary.needs_fp32_state(job.optimizer)

    def apply(self, job: Job, divisor: Tensor | None, skipped: Tensor) -> Any:
        with temporary.updating_in_fp32(job.optimizer) as stand_ins, weights_follow_hooks([job.optimizer]):
            inner = dataclasses.replace(job, table=Table.of(job.optimizer))
            try:
                result = self._step(inner, divisor)
            finally:
                job.changed = inner.changed
        if divisor is not None:
            multiply_(gradients_of(weights_of(stand_ins)), divisor.reciprocal())
        return result


class CompactUpdate(PlainUpdate):
    """`CompactAdamW` on the model's own weights. Its kernel divides and skips."""

    skips_on_device = True

    def accepts(self, job: Job) -> bool:
        return isinstance(job.optimizer, CompactAdamW) and not job.table.masters

    def apply(self, job: Job, divisor: Tensor | None, skipped: Tensor) -> Any:
        """Half gradients are zeroed, as those beside a master are: they could not hold the quotient."""
        attributes = vars(job.optimizer)
        early = None
        if divisor is not None and (type(job.optimizer) is not CompactAdamW or _is_observed(job.optimizer)):
            wide_gradients.widen(job.table.params)
            early, divisor = divisor, None
        attributes.update(_divisor=None if divisor is None else divisor.float(), _skipped=skipped)
        try:
            result = self._step(job, early)
        finally:
            del attributes["_divisor"], attributes["_skipped"]
        params = job.table.params
        with torch.no_grad():
            if early is not None:
                wide_gradients.narrow(params)
            for param in params:
                if param.grad is not None and _is_lazy(param.grad):
                    param.grad = param.grad.clone()
            if used := gradients_of([param for param in params if param.dtype in HALF_DTYPES]):
                torch._foreach_zero_(local_shards(used))
        if divisor is not None and (wide := gradients_of([p for p in params if p.dtype not in HALF_DTYPES])):
            multiply_(wide, divisor.reciprocal())
        return result


class FusedUpdate(PlainUpdate):
    """One of torch's fused optimizers, which divide and skip in their own kernel, as for GradScaler."""

    skips_on_device = True

    def accepts(self, job: Job) -> bool:
        """Accept only a step whose state exists. A skipped first step would leave SGD's momentum unset."""
        optimizer = job.optimizer
        if type(optimizer) not in _FUSABLE:
            return False
        started, grads = {id(key) for key, entry in optimizer.state.items() if entry}, iter(job.gradients())
        for group in optimizer.param_groups:
            if not group.get("fused"):
                return False
            stateless = type(optimizer) is torch.optim.SGD and group["momentum"] == 0
            for param, grad in zip(group["params"], grads, strict=False):
                if param.device != job.device or not (stateless or grad is None or id(param) in started):
                    return False
        return True

    def apply(self, job: Job, divisor: Tensor | None, skipped: Tensor) -> Any:
        return self._apply_to(job.table.masters, job, divisor, skipped)

    def _apply_to(self, masters: Sequence[Tensor], job: Job, divisor: Tensor | None, skipped: Tensor) -> Any:
        _prepare_masters(job, masters)
        attributes = vars(job.optimizer)
        early, divisor = (divisor, None) if _is_observed(job.optimizer) else (None, divisor)
        # From a bool, because the kernels skip only when found_inf is exactly 1.
        attributes.update(grad_scale=None if divisor is None else divisor.float(), found_inf=skipped.float())
        try:
            result = self._step(job, early)
        finally:
            del attributes["grad_scale"], attributes["found_inf"]
        copies.write_weights(masters)
        return result


class AdamKernelUpdate(FusedUpdate):
    """Fused Adam or AdamW over masters, in one kernel that reads half gradients and writes half weights.

    torch's step runs afterwards, for the parameters that the kernel does not take.
    """

    def accepts(self, job: Job) -> bool:
        # The kernel first, so that its check falls in the first step, which waits anyway.
        return self._has_kernel(job) and super().accepts(job)

    def _has_kernel(self, job: Job) -> bool:
        optimizer = job.optimizer
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or not job.table.masters:
            return False
        if not adam.may_run_on(job.device):
            return False
        # A graph cannot replay the upload of the kernel's table. Hooks and wrappers expect torch's step.
        if is_capturing(job.device) or _is_observed(optimizer):
            return False
        variants = {
            (weight.dtype, torch.float32 if job.collected else weight.dtype, group["amsgrad"])
            for group in optimizer.param_groups
            if group["fused"]
            for param, weight in zip(group["params"], weights_of(group["params"]), strict=True)
            if weight is not param and weight.dtype in HALF_DTYPES
        }
        usable = [adam.is_usable(job.device, adam.Variant(*variant)) for variant in variants]
        return bool(usable) and all(usable)

    @torch.no_grad()
    def apply(self, job: Job, divisor: Tensor | None, skipped: Tensor) -> Any:
        batches, taken, rest, grads = [], [], [], iter(job.gradients())
        for group in job.optimizer.param_groups:
            rows = []
            for param, grad in zip(group["params"], grads, strict=False):
                if (row := self._row(job, param, grad, group["amsgrad"])) is None:
                    rest.append(param)
                else:
                    rows.append(row)
                    taken.append(param)
            batches.append((group, rows))
        job.changed = True
        adam.update(batches, divisor, skipped)
        torch.autograd.graph.increment_version(weights_of(taken))
        for master in taken:
            master.grad = None
        return self._apply_to(masters_among(rest), job, divisor, skipped)

    def _row(self, job: Job, param: Tensor, grad: Tensor | None, amsgrad: bool) -> adam.Row | None:
        weight = weight_of(param)
        if weight is param or grad is None or grad.layout != torch.strided:
            return None
        state = job.optimizer.state[param]
        moments = state["exp_avg"], state["exp_avg_sq"], state["max_exp_avg_sq" if amsgrad else "exp_avg_sq"]
        row = adam.Row(grad, weight, param, *moments, state["step"])
        if type(param) is not Tensor:
            row = adam.Row._make(map(local_shard, row))
        return row if row.fits() else None


class DefaultAdamUpdate(AdamKernelUpdate):
    """Adam or AdamW over masters, whose implementation the user has left open. It is fused for each step.

    Args:
        starts_state: Take a step in which a parameter has no state yet. That one waits for the overflow flag.
    """

    def __init__(self, starts_state: bool) -> None:
        self.skips_on_device = not starts_state

    def accepts(self, job: Job) -> bool:
        optimizer = job.optimizer
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or not job.table.masters:
            return False
        for group in optimizer.param_groups:
            chosen = group["fused"] is not None or group["foreach"] is not None
            if chosen or group["capturable"] or group["differentiable"]:
                return False
        for param, grad in zip(job.table.params, job.gradients(), strict=True):
            if grad is not None and not self._can_fuse(job, param, grad):
                return False
        with _as_fused(optimizer):
            return self._has_kernel(job)

    def _can_fuse(self, job: Job, param: Tensor, grad: Tensor) -> bool:
        """torch's fused step walks the memory of all its tensors in step, and does not check their order."""
        entry = job.optimizer.state.get(param)
        if not entry and self.skips_on_device:
            return False
        if param.device != job.device or grad.layout != torch.strided or not param.is_floating_point():
            return False
        others = [value for name, value in (entry or {}).items() if name in _MOMENTS]
        if weight_of(param) is param:
            if _is_lazy(grad):
                return False
            others.append(grad)
        order = (param if param.is_contiguous() else torch.empty_like(param, device="meta")).stride()
        return all(each.stride() == order and each.dtype == param.dtype for each in (param, *others))

    def apply(self, job: Job, divisor: Tensor | None, skipped: Tensor) -> Any:
        optimizer, grads = job.optimizer, iter(job.gradients())
        for group in optimizer.param_groups:
            for param, grad in zip(group["params"], grads, strict=False):
                if grad is None:
                    continue
                if not (entry := optimizer.state[param]):
                    entry["step"] = torch.zeros((), dtype=torch.float32, device=job.device)
                    entry.update({name: torch.zeros_like(param) for name in _MOMENTS[: 2 + group["amsgrad"]]})
                entry["step"] = entry["step"].to(job.device, torch.float32)
        with _as_fused(optimizer):
            return super().apply(job, divisor, skipped)


@contextlib.contextmanager
def _as_fused(optimizer: Optimizer) -> Iterator[None]:
    for group in optimizer.param_groups:
        group["fused"] = True
    try:
        yield
    finally:
        for group in optimizer.param_groups:
            group["fused"] = None


UPDATES: tuple[Update, ...] = (
    CompactUpdate(),
    WidenedUpdate(),
    AdamKernelUpdate(),
    DefaultAdamUpdate(starts_state=False),
    DefaultAdamUpdate(starts_state=True),
    FusedUpdate(),
    PlainUpdate(),
)


def choose_update(job: Job) -> Update:
    """The first, and so the fastest, that accepts the job."""
    return next(update for update in UPDATES if update.accepts(job))
