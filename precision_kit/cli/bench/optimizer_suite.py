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
from precision_kit.optim import AmpOptimizer

_MAX_NORM = 1.0
_LIMIT = 0.02  # On a CPU, torch's own norm of a large tensor is up to 1% off.


class _Gradients:
    """The same gradients for every step, so that none decays, with a norm that needs clipping."""

    def __init__(self, setting: Setting, stack: Stack, dtype: torch.dtype = torch.float32) -> None:
        self.values = [torch.randn(shape, device=setting.device, dtype=dtype) for shape in stack.shapes]
        self.norm = torch.stack([value.double().square().sum() for value in self.values]).sum().sqrt().item()

    def new_parameters(self) -> list[Tensor]:
        return [nn.Parameter(torch.zeros_like(value)) for value in self.values]

    def loss(self, params: list[Tensor]) -> Tensor:
        """A loss that has these gradients."""
        pairs = zip(params, self.values, strict=True)
        return torch.stack([param.flatten().dot(value.flatten()) for param, value in pairs]).sum()

    def clipped(self) -> Iterator[Tensor]:
        return (value.float() * (_MAX_NORM / self.norm) for value in self.values)


def _step_trial(gradients: _Gradients, recipe: Callable[[Any], tuple[Any, Any]]) -> Trial:
    params, steps = gradients.new_parameters(), 0
    adamw = torch.optim.AdamW(params, fused=True)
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
        error, updated = compare(params, weights, _LIMIT), adamw.param_groups[0]["params"]
        return max(error, compare((adamw.state[param]["exp_avg"] for param in updated), moments, _LIMIT))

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


def _clip_trial(gradients: _Gradients, clip: Callable[[list[Tensor], float], Tensor]) -> Trial:
    params = gradients.new_parameters()

    def prepare() -> None:
        for param, value in zip(params, gradients.values, strict=True):
            param.grad = value.clone()

    def check(norm: Tensor) -> float:
        error = compare([norm.cpu()[None]], [torch.tensor([gradients.norm])], _LIMIT)
        return max(error, compare(take_gradients(params), gradients.clipped(), _LIMIT))

    return Trial(lambda: clip(params, _MAX_NORM), check, prepare)


def _clip_contenders(setting: Setting, stack: Stack) -> list[Contender]:
    gradients = _Gradients(setting, stack)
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
    yield Case(f"step with bf16 weights, {size}", half_step, "kernel", grad=True)
    yield Case(f"clip, {size}", functools.partial(_clip_contenders, setting, sizes.stack), "kernel")
