"""A transformer block's training step: forward, backward and fused AdamW."""

import copy
import dataclasses
import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from precision_kit.cli.bench.case import Case, Contender, Setting, Trial
from precision_kit.cli.bench.checks import compare
from precision_kit.cli.bench.layer_suites import take_gradients
from precision_kit.cli.bench.recipes import Forward, Recipe, training_recipes
from precision_kit.cli.bench.sizes import BlockShape, Sizes

# The errors of a dozen products add up, and causal attention makes outliers of the first tokens:
# unrotated int8 weight gradients are 10% off in their worst row. A fault is nearer 100%.
_LIMIT = 0.25


class Block(nn.Module):
    """A pre-norm block, without position embeddings or dropout."""

    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        width, hidden, bias = shape.width, shape.hidden, not shape.decoder
        norm = nn.RMSNorm if shape.decoder else nn.LayerNorm
        self.decoder, self.heads = shape.decoder, [shape.heads, shape.kv_heads, shape.kv_heads]
        self.attention_norm, self.mlp_norm = norm(width, eps=1e-5), norm(width, eps=1e-5)
        self.qkv = nn.Linear(width, width // shape.heads * sum(self.heads), bias)
        self.out = nn.Linear(width, width, bias)
        self.gate = nn.Linear(width, hidden, bias) if shape.decoder else None
        self.up, self.down = nn.Linear(width, hidden, bias), nn.Linear(hidden, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(2, (sum(self.heads), -1)).split(self.heads, 2)
        query, key, value = (tensor.transpose(1, 2) for tensor in heads)
        mixed = F.scaled_dot_product_attention(
            query, key, value, is_causal=self.decoder, enable_gqa=self.heads[0] != self.heads[1]
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2).contiguous())
        normed = self.mlp_norm(x)
        hidden = F.gelu(self.up(normed)) if self.gate is None else F.silu(self.gate(normed)) * self.up(normed)
        return x + self.down(hidden)


def _in_fp32(block: Block, x: Tensor, grad: Tensor) -> list[Tensor]:
    """The output and every gradient. One sequence at a time, since fp32 attention may store its scores."""
    block, x = copy.deepcopy(block).float(), x.detach().float().requires_grad_()
    outputs = []
    for index in range(len(x)):
        out = block(x[index : index + 1])
        out.backward(grad[index : index + 1].float())
        outputs.append(out.detach())
    return [torch.cat(outputs), *take_gradients([x, *block.parameters()])]


def _contenders(setting: Setting, shape: BlockShape, compiled: bool) -> list[Contender]:
    with setting.device:
        block = Block(shape).to(setting.dtype)
    x, grad = (setting.randn(shape.batch, shape.length, shape.width) for _ in range(2))
    check = functools.partial(compare, expected=_in_fp32(block, x, grad), limit=_LIMIT)

    def make_trial(recipe: Recipe, model: nn.Module, forward: Forward) -> Trial:
        # A rate of 0 is the same work, and leaves the weights for which the result is known.
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
        leaves = [x.detach().requires_grad_(), *model.parameters()]

        def run() -> list[Tensor]:
            out = forward(leaves[0])
            out.backward(grad)
            optimizer.step()
            return [out, *take_gradients(leaves)]

        return Trial(run, check)

    recipes = [recipe for recipe in training_recipes(setting) if recipe.dtype is None]
    contenders = [recipe.contender(block, make_trial, False) for recipe in recipes]
    if compiled:  # All of them, because compiling also fuses the norms and the activation.
        first, *others = (recipe.contender(block, make_trial, True) for recipe in recipes)
        contenders += [first, *(dataclasses.replace(other, needs=first.name) for other in others)]
    return contenders


def block(setting: Setting, sizes: Sizes) -> Iterator[Case]:
    for shape in sizes.blocks:
        contenders = functools.partial(_contenders, setting, shape, shape in sizes.compiled)
        yield Case(str(shape), contenders, "call", grad=True, peak_memory=True)
