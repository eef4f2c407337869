"""A whole transformer block: decoding one token, prefill, and a training step with fused AdamW."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from precision_kit.cli.bench.case import Case, Contender, Setting, Target, Trial
from precision_kit.cli.bench.checks import compare
from precision_kit.cli.bench.layer_suites import take_gradients
from precision_kit.cli.bench.recipes import Forward, Recipe, graphed, inference_recipes, training_recipes
from precision_kit.cli.bench.sizes import LLAMA, BlockShape, Sizes

# The errors of a dozen products add up, and causal attention makes outliers of the first tokens:
# unrotated int8 weight gradients are 10% off in their worst row. A fault is nearer 100%.
_LIMIT = 0.25


class Block(nn.Module):
    """A pre-norm block, without position embeddings or dropout. Its layers are those that transformers has.

    With `cached`, it takes the last token of one sequence, and has keys and values for the others.
    """

    cache: Tensor | None

    def __init__(self, shape: BlockShape, cached: bool = False) -> None:
        super().__init__()
        width, hidden, bias = shape.width, shape.hidden, not shape.decoder
        norm = nn.RMSNorm if shape.decoder else nn.LayerNorm
        self.decoder, self.head = shape.decoder, width // shape.heads
        self.attention_norm, self.mlp_norm = norm(width, eps=1e-5), norm(width, eps=1e-5)
        self.query, self.out = nn.Linear(width, width, bias), nn.Linear(width, width, bias)
        self.key, self.value = (nn.Linear(width, self.head * shape.kv_heads, bias) for _ in range(2))
        self.gate = nn.Linear(width, hidden, bias) if shape.decoder else None
        self.up, self.down = nn.Linear(width, hidden, bias), nn.Linear(hidden, width, bias)
        cache = torch.randn(2, 1, shape.kv_heads, shape.length, self.head) if cached else None
        self.register_buffer("cache", cache)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            layer(normed).unflatten(2, (-1, self.head)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        if self.cache is not None:
            self.cache[..., -1:, :] = torch.stack([key, value])
            key, value = self.cache.unbind()
        causal, shared = self.decoder and self.cache is None, query.shape[1] != key.shape[1]
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=causal, enable_gqa=shared)
        x = x + self.out(mixed.transpose(1, 2).flatten(2).contiguous())
        normed = self.mlp_norm(x)
        hidden = F.gelu(self.up(normed)) if self.gate is None else F.silu(self.gate(normed)) * self.up(normed)
        return x + self.down(hidden)


def _in_fp32(block: Block, x: Tensor, grad: Tensor | None) -> list[Tensor]:
    """The output, and with `grad` every gradient. By sequences, since fp32 attention may store its scores."""
    block, x = copy.deepcopy(block).float(), x.detach().float().requires_grad_(grad is not None)
    outputs = []
    for index in range(len(x)):
        out = block(x[index : index + 1])
        if grad is not None:
            out.backward(grad[index : index + 1].float())
        outputs.append(out.detach())
    return [torch.cat(outputs), *(() if grad is None else take_gradients([x, *block.parameters()]))]


def _after_the_first(contenders: list[Contender]) -> list[Contender]:
    """Where the float block cannot be run in some way, int8 is not blamed for that."""
    first, *others = contenders
    return [first, *(dataclasses.replace(other, needs=first.name) for other in others)]


def _inference_contenders(
    setting: Setting, shape: BlockShape, compiled: bool, decoding: bool
) -> list[Contender]:
    with setting.device:
        block = Block(shape, cached=decoding).to(setting.dtype)
    x = setting.randn(*((1, 1) if decoding else (shape.batch, shape.length)), shape.width)
    added = _in_fp32(block, x, None)[0] - x  # The input is most of the output, and would hide a fault.
    recipes = [r for r in inference_recipes(setting) if r.name in (setting.baseline, "int8", "torchao")]

    def make_trial(recipe: Recipe, model: nn.Module, forward: Forward) -> Trial:
        return Trial(lambda: forward(x), lambda out: compare([out.float() - x], [added], _LIMIT))

    modes = [[r.contender(block, make_trial, c) for r in recipes] for c in (False, True)[: 1 + compiled]]
    if decoding and setting.device.type == "cuda":
        modes = [modes[0], *([*map(graphed, mode)] for mode in modes)]
    return [contender for mode in modes for contender in _after_the_first(mode)]


def _training_contenders(setting: Setting, shape: BlockShape, compiled: bool) -> list[Contender]:
    with setting.device:
        block = Block(shape).to(setting.dtype)
    x, grad = (setting.randn(shape.batch, shape.length, shape.width) for _ in range(2))
    # Softmax ignores a key's bias, so its gradient is all rounding error.
    checked = [name != "key.bias" for name in ("out", "x", *dict(block.named_parameters()))]
    expected = list(itertools.compress(_in_fp32(block, x, grad), checked))

    def check(results: list[Tensor]) -> float:
        return compare(itertools.compress(results, checked), expected, _LIMIT)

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
    # All of them are compiled, because that also fuses the norms and the activation.
    modes = [[r.contender(block, make_trial, c) for r in recipes] for c in (False, True)[: 1 + compiled]]
    return [contender for mode in modes for contender in _after_the_first(mode)]


def _targets(shape: BlockShape, *rivalries: tuple[str, str, float]) -> tuple[Target, ...]:
    return tuple(Target(*rivalry, "H100") for rivalry in rivalries) if shape == LLAMA else ()


def decoding(setting: Setting, sizes: Sizes) -> Iterator[Case]:
    for shape in (shape for shape in sizes.blocks if shape.decoder):
        targets = _targets(
            shape,
            ("int8 graphed", f"{setting.baseline} graphed", 1.8),
            ("int8 compiled graphed", f"{setting.baseline} compiled graphed", 1.8),
            ("int8 compiled graphed", "torchao compiled graphed", 1),
        )
        contenders = functools.partial(_inference_contenders, setting, shape, shape in sizes.compiled, True)
        yield Case(f"{shape.name}, token {shape.length}", contenders, "call", targets)


def prefill(setting: Setting, sizes: Sizes) -> Iterator[Case]:
    for shape in sizes.blocks:
        targets = _targets(
            shape,
            ("int8 compiled", f"{setting.baseline} compiled", 1.55),
            ("int8 compiled", "torchao compiled", 1),
        )
        contenders = functools.partial(_inference_contenders, setting, shape, shape in sizes.compiled, False)
        yield Case(str(shape), contenders, "call", targets)


def block(setting: Setting, sizes: Sizes) -> Iterator[Case]:
    for shape in sizes.blocks:
        targets = _targets(
            shape,
            ("int8 grad_weight compiled", f"{setting.baseline} compiled", 1.4),
            ("int8 compiled", "torchao compiled", 1),
            ("int8 grad_weight compiled", "torchao grad_weight compiled", 1),
        )
        contenders = functools.partial(_training_contenders, setting, shape, shape in sizes.compiled)
        yield Case(str(shape), contenders, "call", targets, grad=True, peak_memory=True)
