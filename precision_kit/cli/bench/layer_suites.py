"""One linear layer: inference, training, and what a call costs the host."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from precision_kit.cli.bench.case import Case, Contender, Setting, Target, Trial
from precision_kit.cli.bench.checks import compare, float_limit
from precision_kit.cli.bench.recipes import Forward, Recipe, inference_recipes, training_recipes
from precision_kit.cli.bench.sizes import CPU_TARGETS, GPU_TARGET, OVERHEAD, Shape, Sizes
from precision_kit.kernels import onednn


def take_gradients(tensors: list[Tensor]) -> list[Any]:
    """The tensors' gradients, which they no longer hold, so that the next pass does not add to them."""
    gradients = [tensor.grad for tensor in tensors]
    for tensor in tensors:
        tensor.grad = None
    return gradients


def _contenders(setting: Setting, shape: Shape, training: bool, compiled: bool) -> list[Contender]:
    linear = nn.Linear(shape.in_features, shape.out_features, device=setting.device, dtype=setting.dtype)
    nn.init.normal_(linear.weight, std=shape.in_features**-0.5)
    nn.init.normal_(linear.bias, std=0.25)  # Large enough to be missed, and too small to hide the product.
    x, weight = setting.randn(shape.tokens, shape.in_features), linear.weight.detach().float()
    expected = [torch.addmm(linear.bias.detach().float(), x.float(), weight.t())]
    if training:
        grad = setting.randn(shape.tokens, shape.out_features)
        expected += [grad.float() @ weight, grad.float().t() @ x.float(), grad.float().sum(0)]

    def make_trial(recipe: Recipe, model: nn.Module, forward: Forward) -> Trial:
        limit = recipe.limit if recipe.products else float_limit(recipe.dtype or setting.dtype)
        check = functools.partial(compare, expected=expected, limit=limit)
        own_x = x.to(recipe.dtype or x.dtype).detach()
        if not training:
            return Trial(lambda: [forward(own_x)], check)
        own_grad, leaves = grad.to(own_x.dtype), [own_x.requires_grad_(), *model.parameters()]

        def run() -> list[Tensor]:
            out = forward(own_x)
            torch.autograd.backward(out, own_grad)
            return [out, *take_gradients(leaves)]

        return Trial(run, check)

    model = nn.Sequential(linear)
    recipes = training_recipes(setting) if training else inference_recipes(setting)
    contenders = [recipe.contender(model, make_trial, False) for recipe in recipes]
    if compiled:
        contenders += [r.contender(model, make_trial, True) for r in recipes if r.library == "torchao"]
    return contenders


def _inference_targets(baseline: str, shape: Shape) -> tuple[Target, ...]:
    if shape == GPU_TARGET:
        return (Target("int8", baseline, 1.75, "H100"),)
    if shape in CPU_TARGETS and onednn.is_fast():
        return Target("int8", baseline, 3 if shape.tokens > 1 else 1.5, "CPU"), Target(
            "int8", "torchao", 1, "CPU"
        )
    return (Target("int8", baseline, 0.5, "CPU"),) if shape == CPU_TARGETS[0] else ()


def inference(setting: Setting, sizes: Sizes) -> Iterator[Case]:
    for shape in sizes.layers:
        contenders = functools.partial(_contenders, setting, shape, False, shape in sizes.compiled)
        yield Case(str(shape), contenders, "call", _inference_targets(setting.baseline, shape))


def training(setting: Setting, sizes: Sizes) -> Iterator[Case]:
    targets = (
        Target("int8", setting.baseline, 1.35, "H100"),
        Target("int8 grad_weight", setting.baseline, 1.55, "H100"),
        Target("int8", "torchao compiled", 1.05, "H100"),
        Target("int8 grad_weight", "torchao grad_weight compiled", 1.05, "H100"),
    )
    for shape in sizes.layers:
        contenders = functools.partial(_contenders, setting, shape, True, shape in sizes.compiled)
        yield Case(str(shape), contenders, "call", targets if shape == GPU_TARGET else (), grad=True)


def overhead(setting: Setting, sizes: Sizes) -> Iterator[Case]:
    for label, grad in ("inference", False), ("training", True):
        contenders = functools.partial(_contenders, setting, OVERHEAD, grad, False)
        yield Case(f"{label}, {OVERHEAD}", contenders, "host", grad=grad)
