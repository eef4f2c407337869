"""A layer of transformers' stacked experts, in inference and in training."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from precision_kit.cli.bench.case import Case, Contender, Setting, Trial
from precision_kit.cli.bench.checks import INT8_LIMIT, Missing, compare, require_int8
from precision_kit.cli.bench.layer_suites import take_gradients
from precision_kit.cli.bench.recipes import Recipe, inference_recipes, training_recipes
from precision_kit.cli.bench.sizes import ExpertsShape, Sizes

_LIMIT = 3 * INT8_LIMIT  # The errors of the gate and of two projections add up.


def _experts(setting: Setting, shape: ExpertsShape) -> nn.Module:
    try:
        from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts
    except ImportError as error:
        raise Missing(f"it needs transformers 5 ({error})") from error
    sizes: dict[str, Any] = {"hidden_size": shape.width, "intermediate_size": shape.hidden}
    config = MixtralConfig(**sizes, num_local_experts=shape.experts, experts_implementation="grouped_mm")  # type: ignore[call-arg]
    with setting.device:
        experts = MixtralExperts(config)
    for weight in experts.parameters():
        nn.init.normal_(weight, std=weight.shape[2] ** -0.5)
    return experts.to(setting.dtype)


def _in_fp32(
    experts: nn.Module, x: Tensor, chosen: Tensor, shares: Tensor, grad: Tensor | None
) -> list[Tensor]:
    """The output and, with `grad`, the gradients of the input and of the weights, one expert at a time."""
    leaves = [t.detach().float().requires_grad_(grad is not None) for t in (x, *experts.parameters())]
    out = torch.zeros_like(leaves[0])
    for number, (first, second) in enumerate(zip(*leaves[1:], strict=True)):
        tokens, places = torch.where(chosen == number)
        gate, up = F.linear(leaves[0][tokens], first).chunk(2, 1)
        out.index_add_(0, tokens, F.linear(F.silu(gate) * up, second) * shares[tokens, places, None])
    return [out.detach(), *(() if grad is None else torch.autograd.grad(out, leaves, grad.float()))]


def _contenders(setting: Setting, shape: ExpertsShape, training: bool) -> list[Contender]:
    experts, x = _experts(setting, shape), setting.randn(shape.tokens, shape.width)
    shares, chosen = setting.randn(shape.tokens, shape.experts).softmax(1).topk(shape.chosen)
    grad = setting.randn(*x.shape) if training else None
    check = functools.partial(compare, expected=_in_fp32(experts, x, chosen, shares, grad), limit=_LIMIT)

    def build(recipe: Recipe) -> Trial:
        model = nn.ModuleList([copy.deepcopy(experts)])
        recipe.convert(model)
        leaves = [x.detach().requires_grad_(training), *model.parameters()]

        def run() -> list[Tensor]:
            out = model[0](leaves[0], chosen, shares)
            if not training:
                return [out]
            out.backward(grad)
            return [out, *take_gradients(leaves)]

        # The weight gradient's op takes floats, and makes its codes inside, where they are not counted.
        require_int8(run, 2 * min(recipe.products, 2))
        return Trial(run, check)

    baseline, *others = training_recipes(setting) if training else inference_recipes(setting)
    recipes = baseline, *(recipe for recipe in others if recipe.library == "precision_kit")
    return [Contender(recipe.name, functools.partial(build, recipe), recipe.library) for recipe in recipes]


def experts(setting: Setting, sizes: Sizes) -> Iterator[Case]:
    for shape in sizes.experts:
        for job in ("inference", "training")[: 1 + (shape.tokens > 1)]:
            contenders = functools.partial(_contenders, setting, shape, job == "training")
            yield Case(f"{job}, {shape}", contenders, "call", grad=job == "training")
