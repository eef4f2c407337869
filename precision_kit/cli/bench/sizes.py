"""The sizes that are measured, and the ones at which the targets are set."""

from typing import NamedTuple


class Shape(NamedTuple):
    """A linear layer and its input."""

    tokens: int
    in_features: int
    out_features: int

    def __str__(self) -> str:
        return " x ".join(map(str, self))


class BlockShape(NamedTuple):
    """A transformer block and its input. A decoder is causal and gated, with RMSNorm and no biases."""

    name: str
    batch: int
    length: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    decoder: bool

    def __str__(self) -> str:
        return f"{self.name}, {self.batch * self.length} tokens"


class ExpertsShape(NamedTuple):
    """A layer of gated experts, of which each token has `chosen`."""

    name: str
    tokens: int
    experts: int
    chosen: int
    width: int
    hidden: int

    def __str__(self) -> str:
        return f"{self.name}, {self.tokens} token{'s' * (self.tokens > 1)}"


class Stack(NamedTuple):
    """The parameters of `depth` transformer blocks and an embedding, for the optimizer."""

    width: int
    depth: int
    vocabulary: int

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        width = self.width
        matrices = (3 * width, width), (width, width), (4 * width, width), (width, 4 * width)
        vectors = [matrix[:1] for matrix in matrices] + [(width,)] * 4
        return [(self.vocabulary, width), *[*matrices, *vectors] * self.depth]


class Sizes(NamedTuple):
    """Each list starts with its most telling size, because a run may be cut short."""

    layers: tuple[Shape, ...]
    blocks: tuple[BlockShape, ...]
    stack: Stack
    compiled: tuple[Shape | BlockShape, ...]  # Where torch.compile competes too. It is most of the run time.
    models: tuple[str, ...] = ()
    experts: tuple[ExpertsShape, ...] = ()


GPU_TARGET = Shape(16384, 4096, 14336)
CPU_TARGETS = Shape(2048, 768, 3072), Shape(128, 768, 3072), Shape(1, 768, 3072)
GPU_STACK = Stack(1024, 16, 32768)  # 235M parameters
CPU_STACK = Stack(512, 8, 9344)  # 30M
OVERHEAD = Shape(32, 64, 64)  # Too small to keep a GPU busy, and large enough for `torch._int_mm`.

_WIDTHS = (4096, 14336), (14336, 4096), (1280, 5120), (1280, 1280)  # Llama-8B twice, and ViT-H twice.
LLAMA = BlockShape("Llama-8B", 8, 2048, 4096, 14336, 32, 8, decoder=True)
_VIT = BlockShape("ViT-H", 64, 256, 1280, 5120, 16, 16, decoder=False)
_SMALL_BLOCK = BlockShape("width 256", 4, 128, 256, 1024, 4, 2, decoder=True)
_QWEN = ExpertsShape("Qwen3-30B-A3B", 8192, 128, 8, 2048, 768)
_MIXTRAL = ExpertsShape("Mixtral-8x7B", 8192, 8, 2, 4096, 14336)
_SMALL_EXPERTS = ExpertsShape("8 of width 256", 512, 8, 2, 256, 512)


def choose_sizes(gpu: bool, quick: bool, shapes: tuple[Shape, ...] = ()) -> Sizes:
    """The sizes for a run. Any `shapes` take the place of the layers'."""
    layers: tuple[Shape, ...]
    blocks: tuple[BlockShape, ...]
    stacks = [_SMALL_EXPERTS] if not gpu else [_QWEN] if quick else [_QWEN, _MIXTRAL]
    experts = tuple(stack._replace(tokens=tokens) for stack in stacks for tokens in (stack.tokens, 1))
    if not gpu:
        layers = CPU_TARGETS[:1] if quick else CPU_TARGETS
        blocks = (_SMALL_BLOCK,)
    elif quick:
        layers = GPU_TARGET, Shape(16384, 1280, 5120), Shape(16, 4096, 14336), Shape(1, 4096, 14336)
        blocks = (LLAMA,)
    else:
        layers = tuple(Shape(tokens, *widths) for tokens in (16384, 2048, 256, 16, 1) for widths in _WIDTHS)
        blocks = LLAMA, _VIT
    layers = tuple(dict.fromkeys(shapes)) or layers
    compiled = (GPU_TARGET, LLAMA) if quick else layers + blocks
    return Sizes(layers, blocks, GPU_STACK if gpu else CPU_STACK, compiled, experts=experts)
