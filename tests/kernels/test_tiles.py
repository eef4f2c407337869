"""Every shipped tile, launched directly."""

import itertools

import pytest
import torch

from precision_kit.kernels import tiles
from tests.kernels import oracle
from tests.kernels.backends import DTYPES, launcher_on

GEMM_TILES = sorted({tile for arch in tiles.SHARED_MEMORY for tile in tiles.gemm_tiles(arch)})
GEMM_TILES = [tile for tile in GEMM_TILES if tile != tiles.HOPPER_TILE]  # See test_hopper_trial.py.
ROW_TILES = sorted(
    {(t, i) for a in tiles.SHARED_MEMORY for i, d in enumerate(DTYPES) for t in tiles.row_tiles(a, d)}
)


def skip_unless_shipped(device, tile, tiles_of):
    from precision_kit.kernels.triton.launcher import target_of

    if device.type == "cuda" and tile not in tiles_of(target_of(device).arch):
        pytest.skip("a tile of another architecture")


@pytest.mark.parametrize("tile", GEMM_TILES, ids=lambda tile: f"{tile} d{tile.dots}")
def test_gemm_tile(triton_device, tile):
    from precision_kit.kernels.triton import gemm

    skip_unless_shipped(triton_device, tile, tiles.gemm_tiles)
    # Ragged in every size; for a split tile, two parts; for a persistent one, two tiles to a program.
    dtype = DTYPES[GEMM_TILES.index(tile) % 3]
    arguments = (
        *oracle.operands(tile.block_m + 3, tile.block_n + 5, 4 * tile.block_k + 64, triton_device),
        dtype,
    )
    out = gemm.matmul(launcher_on(triton_device, 1 if tile.schedule == "tma" else 8), *arguments, tile)
    assert torch.equal(out.cpu(), oracle.product(*arguments))


@pytest.mark.parametrize("schedule", ["plain", "tma"])
def test_the_grouped_order_reaches_every_tile(triton_device, schedule):
    from precision_kit.kernels.triton import gemm

    arguments = (*oracle.operands(9 * 16 + 1, 2 * 16 + 1, 64, triton_device, bias=None), torch.float32)
    out = gemm.matmul(launcher_on(triton_device, 4), *arguments, tiles.GemmTile(16, 16, 64, 4, 2, schedule))
    assert torch.equal(out.cpu(), oracle.product(*arguments))


@pytest.mark.parametrize(("tile", "dtype"), [(tile, DTYPES[index]) for tile, index in ROW_TILES], ids=str)
def test_row_tile(triton_device, tile, dtype):
    from precision_kit.kernels.triton import one_pass

    skip_unless_shipped(triton_device, tile, lambda arch: tiles.row_tiles(arch, dtype))
    # A full row with two steps to a program; then several rows to a step, with a ragged last step.
    for shape in ((9, tile.blocks * 64), (tile.rows + 1, 3 * 64 - 5)):
        x = (torch.randn(shape) * torch.arange(1, shape[0] + 1)[:, None]).to(triton_device, dtype)
        oracle.assert_quantized(*one_pass.quantize(launcher_on(triton_device, 1), x, True, tile), x, True)


def test_a_tile_of_one_row(triton_device):
    from precision_kit.kernels.triton import one_pass

    x = (torch.randn(19, 4000) * torch.arange(1, 20)[:, None]).to(triton_device, torch.bfloat16)
    tile = tiles.row_tile(90, x.dtype, 63)
    assert tile.rows == 1
    oracle.assert_quantized(*one_pass.quantize(launcher_on(triton_device, 1), x, True, tile), x, True)


@pytest.mark.parametrize("row_blocks", [3, 7, 37, 171, 255])
def test_every_block_of_the_largest_tile_finds_its_row(triton_device, row_blocks):
    from precision_kit.kernels.triton import one_pass

    tile = tiles.RowTile(256, 4, 16) if triton_device.type == "cuda" else tiles.RowTile(512, 256, 4)
    sizes = torch.arange(1, tile.blocks // row_blocks + 2)[:, None]
    x = (torch.randn(len(sizes), row_blocks * 64) * sizes).to(triton_device, torch.float16)
    oracle.assert_quantized(*one_pass.quantize(launcher_on(triton_device, 1), x, True, tile), x, True)


@pytest.mark.parametrize("arch", [*tiles.SHARED_MEMORY, 87, 103, 121])
def test_every_shape_has_a_tile_and_every_tile_a_shape(arch):
    offered = set()
    for m, n, k, long in itertools.product(
        (1, 16, 32, 64, 128, 4096), (16, 16384), (64, 16384), (False, True)
    ):
        candidates = tiles.gemm_candidates(arch, 100, m, n, k, long)
        assert candidates and candidates[0].block_m <= max(m, 16)  # The default computes few rows in vain.
        assert not long or all(tile.schedule == "split" for tile in candidates)  # Others would overflow.
        offered.update(candidates)
    assert offered == set(tiles.gemm_tiles(arch))
    assert len(set(map(str, offered))) == len(offered)  # Tuning knows them by name.


@pytest.mark.parametrize(
    ("arch", "kilobytes"), [(80, 163), (86, 99), (87, 163), (89, 99), (90, 227), (100, 227), (121, 99)]
)
def test_tiles_ask_only_for_what_the_card_has(arch, kilobytes):
    """The limits are those of a block's shared memory in the CUDA programming guide."""
    for tile in tiles.gemm_tiles(arch):
        buffers = tile.stages if arch in (90, 100) else tile.stages - 1  # Otherwise one is in registers.
        assert buffers * (tile.block_m + tile.block_n) * tile.block_k <= kilobytes << 10, tile
        assert tile.schedule != "tma" or arch >= 90
        assert tile.schedule != "gluon" or arch == 90


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("arch", tiles.SHARED_MEMORY)
def test_a_row_gets_a_tile_that_holds_it_and_wastes_little(arch, dtype):
    shipped = tiles.row_tiles(arch, dtype)

    def used(tile, row_blocks):
        return min(tile.blocks // row_blocks, tile.rows) * row_blocks / tile.blocks

    for row_blocks in range(1, 600):
        tile = tiles.row_tile(arch, dtype, row_blocks)
        holding = [each for each in shipped if each.blocks >= row_blocks]
        assert tile.blocks in [each.blocks for each in holding] if holding else tile is None
        if holding and (dtype, tile.blocks) == (torch.float32, 256):  # Its code for one row spills.
            assert tile.rows == 4
        elif holding:
            assert tile.rows < 2 * (tile.blocks // row_blocks)  # It makes few scales in vain.
        assert not holding or used(tile, row_blocks) >= used(holding[0], row_blocks)
    for width in (512, 768, 1024, 2048, 2560, 3072, 4096, 8192):  # Of well-known models.
        assert used(tiles.row_tile(arch, dtype, width // 64), width // 64) >= 0.75
