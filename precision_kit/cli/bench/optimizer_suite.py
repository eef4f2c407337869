"""The optimizer's step and the clip, against torch's own recipes."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from precision_kit.cli.bench.case import Case, Contender, Setting, Target, Trial
from precision_kit.cli.bench.checks import compare
from precision_kit.cli.bench.layer_suites import take_gradients
from precision_kit.cli.bench.sizes import CPU_STACK, GPU_STACK, Sizes, Stack
from precision_kit.clipping import clip_grad_norm_
from precision_kit.optim import AmpOptimizer, CompactAdamW

_MAX_NORM = 1.0
_UNDER_THE_LIMIT = 1e-5  # Gradients of this size need no clipping.
_LIMIT = 0.02  # On a CPU, torch's own norm of a large tensor is up to 1% off.
_CODED_LIMIT = 0.05  # Moments in 8 bits are rounded at each step.


class _Gradients:
    """The same gradients for every step, so that none decays. At a `size` of 1 they need clipping."""

    def __init__(
        self, setting: Setting, stack: Stack, dtype: torch.dtype = torch.float32, size: float = 1.0
    ) -> None:
        self.values = [
            torch.randn(shape, device=setting.device, dtype=dtype) * size for shape in stack.shapes
        ]
        self.norm = torch.stack([value.double().square().sum() for value in self.values]).sum().sqrt().item()

    def new_parameters(self) -> list[Tensor]:
        return [nn.Parameter(torch.zeros_like(value)) for value in self.values]

    def loss(self, params: list[Tensor]) -> Tensor:
        """A loss that has these gradients."""
        pairs = zip(params, self.values, strict=True)
        return torch.stack([param.flatten().dot(value.flatten()) for param, value in pairs]).sum()

    def clipped(self) -> Iterator[Tensor]:
        return (value.float() * min(_MAX_NORM / self.norm, 1.0) for value in self.values)


def _first_moments(adamw: torch.optim.Optimizer) -> list[Tensor]:
    state = adamw.adamw_state_dict() if isinstance(adamw, CompactAdamW) else adamw.state_dict()
    return [state["state"][index]["exp_avg"] for index in state["param_groups"][0]["params"]]


def _step_trial(
    gradients: _Gradients, recipe: Callable[[Any], tuple[Any, Any]], compact: bool = False
) -> Trial:
    params, steps = gradients.new_parameters(), 0
    adamw = CompactAdamW(params) if compact else torch.optim.AdamW(params, fused=True)
    backward, step = recipe(adamw)

    def prepare() -> None:
        nonlocal steps
        steps += 1
        take_gradients(params)
        backward(gradients.loss(params))

    def check(_: object) -> float:
        # AdamW from zero on a constant gradient. Its update hides the gradient's size; its moment shows it.
        options = adamw.defaults
        distance = options["lr"] * sum(
            (1 - options["lr"] * options["weight_decay"]) ** i for i in range(steps)
        )
        weights = (-distance * grad / (grad.abs() + options["eps"]) for grad in gradients.clipped())
        moments = ((1 - options["betas"][0] ** steps) * grad for grad in gradients.clipped())
        limit = _CODED_LIMIT if compact else _LIMIT
        return max(compare(params, weights, limit), compare(_first_moments(adamw), moments, limit))

    return Trial(step, check, prepare)


def _with_grad_scaler(adamw: torch.optim.AdamW) -> tuple[Callable[[Tensor], Any], Callable[[], None]]:
    params = adamw.param_groups[0]["params"]
    scaler = torch.amp.GradScaler(params[0].device.type)

    def step() -> None:
        scaler.unscale_(adamw)
        nn.utils.clip_grad_norm_(params, _MAX_NORM)
        scaler.step(adamw)
        scaler.update()

    return lambda loss: scaler.scale(loss).backward(), step


def _with_master_loop(adamw: torch.optim.AdamW) -> tuple[Callable[[Tensor], Any], Callable[[], None]]:
    """fp32 masters by hand, with foreach copies. It neither skips an overflow nor notices edited weights."""
    weights = adamw.param_groups[0]["params"]
    masters = adamw.param_groups[0]["params"] = [weight.detach().float() for weight in weights]
    for master in masters:
        master.grad = torch.empty_like(master)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_([master.grad for master in masters], [weight.grad for weight in weights])
        nn.utils.clip_grad_norm_(masters, _MAX_NORM)
        adamw.step()
        torch._foreach_copy_(weights, masters)

    return Tensor.backward, step


def _with_amp_optimizer(
    adamw: torch.optim.AdamW, dtype: torch.dtype = torch.float16
) -> tuple[Callable[[Tensor], Any], Callable[[], None]]:
    optimizer = AmpOptimizer(adamw, dtype=dtype, max_grad_norm=_MAX_NORM)
    return optimizer.backward, optimizer.step


def _step_contenders(setting: Setting, stack: Stack) -> list[Contender]:
    gradients = _Gradients(setting, stack)
    return [
        Contender("GradScaler", lambda: _step_trial(gradients, _with_grad_scaler), "torch"),
        Contender("AmpOptimizer", lambda: _step_trial(gradients, _with_amp_optimizer)),
    ]


def _half_step_contenders(setting: Setting, stack: Stack) -> list[Contender]:
    gradients = _Gradients(setting, stack, torch.bfloat16)
    ours = functools.partial(_with_amp_optimizer, dtype=torch.bfloat16)
    return [
        Contender("master loop", lambda: _step_trial(gradients, _with_master_loop), "torch"),
        Contender("AmpOptimizer", lambda: _step_trial(gradients, ours)),
    ]


def _compact_contenders(setting: Setting, stack: Stack) -> list[Contender]:
    """With no clip. torch's AdamW has bf16 moments and no masters here, which is its fastest form."""
    gradients = _Gradients(setting, stack, torch.bfloat16, _UNDER_THE_LIMIT)
    trial = functools.partial(_step_trial, gradients, lambda adamw: (Tensor.backward, adamw.step))
    return [Contender("AdamW", trial, "torch"), Contender("CompactAdamW", lambda: trial(compact=True))]


def _clip_trial(gradients: _Gradients, clip: Callable[[list[Tensor], float], Tensor]) -> Trial:
    params = gradients.new_parameters()

    def prepare() -> None:
        for param, value in zip(params, gradients.values, strict=True):
            param.grad = value.clone()

    def check(norm: Tensor) -> float:
        error = compare([norm.cpu()[None]], [torch.tensor([gradients.norm])], _LIMIT)
        return max(error, compare(take_gradients(params), gradients.clipped(), _LIMIT))

    return Trial(lambda: clip(params, _MAX_NORM), check, prepare)


def _clip_contenders(setting: Setting, stack: Stack, size: float) -> list[Contender]:
    gradients = _Gradients(setting, stack, size=size)
    return [
        Contender("torch", lambda: _clip_trial(gradients, nn.utils.clip_grad_norm_), "torch"),
        Contender("clip_grad_norm_", lambda: _clip_trial(gradients, clip_grad_norm_)),
    ]


def optimizer(setting: Setting, sizes: Sizes) -> Iterator[Case]:
    targets = {
        GPU_STACK: (Target("AmpOptimizer", "GradScaler", 1.28, "H100"),),
        CPU_STACK: (Target("AmpOptimizer", "GradScaler", 1.2, "CPU"),),
    }
    size = f"{sum(map(math.prod, sizes.stack.shapes)) / 1e6:.3g}M parameters"
    step = functools.partial(_step_contenders, setting, sizes.stack)
    yield Case(f"step, {size}", step, "kernel", targets.get(sizes.stack, ()), grad=True)
    half_step = functools.partial(_half_step_contenders, setting, sizes.stack)
    half_targets = (Target("AmpOptimizer", "master loop", 1.5, "CPU"),) if sizes.stack == CPU_STACK else ()
    yield Case(f"step with bf16 weights, {size}", half_step, "kernel", half_targets, grad=True)
    compact = functools.partial(_compact_contenders, setting, sizes.stack)
    yield Case(f"bf16 weights with no masters, {size}", compact, "kernel", grad=True)
    clip_targets = (Target("clip_grad_norm_", "torch", 1.0, "CPU"),) if sizes.stack == CPU_STACK else ()
    for label, gradient_size in (("clip", 1.0), ("clip under the limit", _UNDER_THE_LIMIT)):
        clip = functools.partial(_clip_contenders, setting, sizes.stack, gradient_size)
        yield Case(f"{label}, {size}", clip, "kernel", clip_targets)
