"""The tiles of the Triton kernels, per architecture. `precision-kit audit` compiles every one."""

import functools
from typing import Literal, NamedTuple

import torch

from precision_kit.kernels.arithmetic import cdiv


class RowTile(NamedTuple):
    """A step of the one-read quantizer holds `blocks` blocks of 64 values, from at most `rows` rows."""

    blocks: int
    rows: int
    warps: int
    stages: int = 3  # With fewer, the next load starts only once this step has ended.
    fewest_rows: int = 1  # The code for fewer would spill.

    def __str__(self) -> str:
        return f"{self.blocks}x64 w{self.warps}"


class GemmTile(NamedTuple):
    """A (block_m, block_n) piece of the output, summed `block_k` terms a step, in `dots` equal parts.

    A "split" tile shares each sum among several programs. A "tma" tile is persistent: each program
    computes many pieces. So is a "gluon" tile, which runs the kernel of `hopper_gemm.py`.
    """

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    schedule: Literal["plain", "split", "tma", "gluon"] = "plain"
    dots: int = 1

    def __str__(self) -> str:
        return f"{self.schedule} {self.block_m}x{self.block_n}x{self.block_k} w{self.warps} s{self.stages}"


# The bytes of shared memory that one block may use.
SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}

# Before this release, Triton multiplies int8 on sm_100 with `mma.sync`, and not with `tcgen05.mma`.
TRITON_FOR_SM_100 = (3, 8)

# The largest input that a GEMM may quantize itself. Each of its programs does so, and keeps the codes.
FEW_ROWS, FEW_VALUES = 16, 1 << 16

HOPPER_TILE = GemmTile(128, 256, 128, 8, 4, "gluon")

_SMALL = (
    GemmTile(16, 32, 256, 2, 5),
    GemmTile(64, 64, 128, 4, 4),
    GemmTile(16, 64, 256, 2, 4, "split"),
    GemmTile(64, 128, 128, 4, 4, "split"),
)


def _two_dots(*tiles: GemmTile) -> tuple[GemmTile, ...]:
    # On sm_8x, Triton 3.8 carries a lone dot's operands round the loop one byte to a register, which
    # spills the large tiles and triples the loop's instructions. It leaves a loop with two dots alone.
    return tuple(tile._replace(dots=2) for tile in tiles)


# The first tile that suits a shape is its default.
_GEMM_TILES = {
    80: _two_dots(
        GemmTile(128, 256, 128, 8, 4),
        GemmTile(128, 128, 128, 4, 3),
        GemmTile(128, 128, 128, 8, 3, "split"),
        *_SMALL,
    ),
    86: _two_dots(
        GemmTile(128, 256, 128, 8, 3),
        GemmTile(128, 128, 64, 4, 4),
        GemmTile(128, 128, 128, 8, 3, "split"),
        *_SMALL,
    ),
    # Outside Gluon, Triton waits for each int8 wgmma before it starts the next. Long steps make that wait
    # rarer, and tiles of 4 warps fit two to a multiprocessor, where one multiplies while the other waits.
    90: (
        GemmTile(128, 256, 128, 8, 4),
        GemmTile(128, 128, 128, 4, 3),
        GemmTile(128, 256, 128, 8, 4, "tma"),
        GemmTile(128, 128, 256, 8, 3, "tma"),
        GemmTile(128, 128, 128, 4, 3, "tma"),
        HOPPER_TILE,
        GemmTile(128, 128, 128, 8, 3, "split"),
        *_SMALL,
    ),
    100: (
        GemmTile(128, 128, 128, 8, 3),
        GemmTile(128, 256, 128, 8, 4, "tma"),
        GemmTile(128, 128, 256, 8, 3, "tma"),
        GemmTile(128, 128, 128, 8, 3, "split"),
        *_SMALL,
    ),
    120: (
        GemmTile(128, 256, 128, 8, 3),
        GemmTile(128, 128, 128, 8, 3),
        GemmTile(128, 128, 128, 8, 3, "tma"),
        GemmTile(128, 128, 128, 8, 3, "split"),
        *_SMALL,
    ),
}


def next_power_of_2(size: int) -> int:
    """The least that is no less than `size`."""
    return 1 << (size - 1).bit_length()


def triton_release() -> str | None:
    """The version of the Triton that imports, whatever its distribution is called. None if there is none."""
    try:
        import triton
    except ImportError:
        return None
    return triton.__version__


@functools.cache
def triton_version() -> tuple[int, ...]:
    """Triton's major and minor version. (0, 0) if there is none."""
    return tuple(map(int, (triton_release() or "0.0").split(".")[:2]))


def gemm_tiles(arch: int) -> tuple[GemmTile, ...]:
    """Every GEMM tile of `sm_<arch>`. One with no table of its own takes sm_86's, which asks least."""
    tiles = _GEMM_TILES.get(arch, _GEMM_TILES[86])
    if arch == 120 and triton_version() < (3, 7):  # There, a TMA load compiles to a call with a stack frame.
        return tuple(tile for tile in tiles if tile.schedule != "tma")
    if triton_version() < (3, 6):  # Gluon had another interface.
        return tuple(tile for tile in tiles if tile.schedule != "gluon")
    return tiles


def gemm_candidates(arch: int, num_sms: int, m: int, n: int, k: int, long: bool) -> tuple[GemmTile, ...]:
    """The tiles worth timing on a shape, the default first. A `long` sum could overflow an int32."""

    def suits(tile: GemmTile) -> bool:
        if (
            (tile.block_m > 16 and m <= 16)
            or (tile.block_m > 64 and m <= 64)
            or (tile.block_m == 16 and m > 64)
        ):
            return False
        if long:
            return tile.schedule == "split"
        if tile.schedule == "split":
            return k >= 2048 and cdiv(m, tile.block_m) * cdiv(n, tile.block_n) < num_sms
        # Making descriptors takes the host longer than a small product takes the GPU.
        return tile.schedule == "plain" or m * n * k >= 2**35

    return tuple(filter(suits, gemm_tiles(arch)))


@functools.cache
def few_rows_tiles(arch: int) -> tuple[GemmTile, ...]:
    """The tiles of the GEMM that quantizes its input. Its rotation takes four warps."""
    dots = gemm_tiles(arch)[0].dots
    return GemmTile(FEW_ROWS, 32, 256, 4, 5, dots=dots), GemmTile(FEW_ROWS, 16, 512, 4, 4, dots=dots)


class GroupedTiles(NamedTuple):
    """The tiles of the products on groups of rows."""

    rows: tuple[GemmTile, ...]  # Of `grouped_matmul`, the lowest first.
    outer: GemmTile  # Of `grouped_outer` in int8.
    floats: GemmTile  # Of both float products.

    def candidates(self, rows: int) -> list[GemmTile]:
        """The tiles worth timing for groups of `rows` rows on average. Only the GPU knows the real sizes.

        The first is the default: the lowest that holds such a group.
        """
        default = next((tile for tile in self.rows if rows <= tile.block_m), self.rows[-1])
        near = (tile for tile in self.rows if default.block_m / 4 <= tile.block_m <= 4 * default.block_m)
        return [*dict.fromkeys([default, *near])]


@functools.cache
def grouped_tiles(arch: int, dtype: torch.dtype) -> GroupedTiles:
    """The tiles on `sm_<arch>`, for float operands, or an int8 product's result, of `dtype`."""
    largest = gemm_tiles(arch)[0]
    sizes = (16, 64, 256, 4, 4), (32, 128, 128, 4, 4), (64, 128, 128, 4, 4), (128, 128, 128, 8, 3)
    smaller = [GemmTile(*size, dots=largest.dots) for size in sizes]
    outer = smaller[-1]
    if outer.dots == 2:  # Its second set of sums leaves no registers for the addresses of a longer step.
        outer = outer._replace(block_k=64, stages=4)
    # 256 columns spill when they are stored as fp32, and on sm_86 and sm_89 with Triton 3.6.
    if dtype == torch.float32 or arch not in (80, 90, 100, 120):
        largest = largest._replace(block_n=128)
    floats = GemmTile(64, 64, 16, 4, 3) if dtype == torch.float32 else GemmTile(128, 128, 64, 8, 3)
    return GroupedTiles(tuple(dict.fromkeys([*smaller, largest])), outer, floats)


def row_tiles(arch: int, dtype: torch.dtype, scaled: bool = False) -> tuple[RowTile, ...]:
    """Every tile of the one-read quantizer, smallest first. Larger ones would spill.

    `scaled` says that there is an input scale, which takes registers and shared memory too.
    """
    count = 2 + (dtype != torch.float32 and not (scaled and arch >= 100)) + (arch == 90 and not scaled)
    stages = 2 if scaled and SHARED_MEMORY.get(arch, 0) < 104 << 10 else 3
    large = RowTile(256, 1 if scaled else 4, 16, stages, 4 if dtype == torch.float32 else 1)
    return (RowTile(64, 16, 4), RowTile(128, 4, 8), large, RowTile(512, 1, 16))[:count]


@functools.lru_cache(maxsize=1024)
def row_tile(arch: int, dtype: torch.dtype, row_blocks: int, scaled: bool = False) -> RowTile | None:
    """The tile for rows of `row_blocks` blocks, or None if they do not fit on chip.

    A step makes a scale for each of its `rows`, so those are cut down to the power of two that is needed.
    """
    fitting = [tile for tile in row_tiles(arch, dtype, scaled) if tile.blocks >= row_blocks]
    if not fitting:
        return None
    heights = {tile: min(tile.blocks // row_blocks, tile.rows) for tile in fitting[:2]}
    well_filled = (tile for tile, rows in heights.items() if 4 * rows * row_blocks >= 3 * tile.blocks)
    tile = next(well_filled, fitting[0])
    return tile._replace(rows=max(next_power_of_2(heights[tile]), tile.fewest_rows))
