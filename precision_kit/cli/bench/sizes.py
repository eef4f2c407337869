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


GPU_TARGET = Shape(16384, 4096, 14336)
CPU_TARGETS = Shape(2048, 768, 3072), Shape(128, 768, 3072), Shape(1, 768, 3072)
GPU_STACK = Stack(1024, 16, 32768)  # 235M parameters
CPU_STACK = Stack(512, 8, 9344)  # 30M
OVERHEAD = Shape(32, 64, 64)  # Too small to keep a GPU busy, and large enough for `torch._int_mm`.

_WIDTHS = (4096, 14336), (14336, 4096), (1280, 5120), (1280, 1280)  # Llama-8B twice, and ViT-H twice.
_LLAMA = BlockShape("Llama-8B", 8, 2048, 4096, 14336, 32, 8, decoder=True)
_VIT = BlockShape("ViT-H", 64, 256, 1280, 5120, 16, 16, decoder=False)
_SMALL_BLOCK = BlockShape("width 256", 4, 128, 256, 1024, 4, 2, decoder=True)


def choose_sizes(gpu: bool, quick: bool, shapes: tuple[Shape, ...] = ()) -> Sizes:
    """The sizes for a run. Any `shapes` take the place of the layers'."""
    layers: tuple[Shape, ...]
    blocks: tuple[BlockShape, ...]
    if not gpu:
        layers = CPU_TARGETS[:1] if quick else CPU_TARGETS
        blocks = (_SMALL_BLOCK,)
    elif quick:
        layers, blocks = (GPU_TARGET, Shape(16384, 1280, 5120), Shape(16, 4096, 14336)), (_LLAMA,)
    else:
        layers = tuple(Shape(tokens, *widths) for tokens in (16384, 2048, 256, 16, 1) for widths in _WIDTHS)
        blocks = _LLAMA, _VIT
    layers = tuple(dict.fromkeys(shapes)) or layers
    return Sizes(layers, blocks, GPU_STACK if gpu else CPU_STACK, (GPU_TARGET,) if quick else layers + blocks)
