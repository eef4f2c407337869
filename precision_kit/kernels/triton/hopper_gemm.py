# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""`A @ B.T` for sm_90 in Gluon, Triton's lower-level language, with a `wgmma` always in flight.

A program stays on its multiprocessor and computes one tile of the output after another. One warp, the
producer, copies operands into a ring of stages in shared memory with TMA. Eight warps, the consumers,
multiply them. Each stage has two barriers: `loaded` tells the consumers that its bytes have arrived, and
`consumed` tells the producer that it may be overwritten. Both sides count steps through all their tiles:
step `s` uses stage `s % STAGES`, and the barrier's phase is the parity of `s // STAGES`.

A wrong barrier hangs the card, so this kernel is offered only once `hopper_trial.py` has passed.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from precision_kit.kernels.arithmetic import cdiv
from precision_kit.kernels.tiles import HOPPER_TILE
from precision_kit.kernels.triton.gemm import tile_corner
from precision_kit.kernels.triton.launcher import Launcher

BLOCK_M = gl.constexpr(HOPPER_TILE.block_m)
BLOCK_N = gl.constexpr(HOPPER_TILE.block_n)
BLOCK_K = gl.constexpr(HOPPER_TILE.block_k)
STAGES = gl.constexpr(HOPPER_TILE.stages)
WARPS = gl.constexpr(HOPPER_TILE.warps)
_SWIZZLE_BYTES = 128  # The width of one row of every TMA box.

_tile_corner = gluon.jit(tile_corner.fn)


@gluon.constexpr_function
def _accumulator_layout(width):
    """Each warp holds 16 rows. An int8 `wgmma` covers at most 128 columns."""
    return gl.NVMMADistributedLayout([3, 0], [WARPS.value, 1], [16, min(width, 128), 32])


@gluon.jit
def _produce(a, b, a_stages, b_stages, loaded, consumed, m, n, k):
    step = 0
    for tile in range(gl.program_id(0), gl.cdiv(m, BLOCK_M) * gl.cdiv(n, BLOCK_N), gl.num_programs(0)):
        top, left = _tile_corner(tile, m, n, BLOCK_M, BLOCK_N)
        for start in range(0, k, BLOCK_K):
            stage = step % STAGES
            # In the first round this waits for the phase before a new barrier's first, which counts as over.
            mbarrier.wait(consumed.index(stage), (step // STAGES + 1) & 1)
            arrival = loaded.index(stage)
            mbarrier.expect(arrival, (BLOCK_M + BLOCK_N) * BLOCK_K)  # TMA counts the zeros past an edge too.
            tma.async_copy_global_to_shared(a, [top, start], arrival, a_stages.index(stage))
            tma.async_copy_global_to_shared(b, [left, start], arrival, b_stages.index(stage))
            step += 1


@gluon.jit
def _store_in_strips(
    sums, OFFSET: gl.constexpr, row_scale, column_terms, strips, out, top, left, HAS_BIAS: gl.constexpr
):
    """Scale the sums that start `OFFSET` columns into the tile, and send them out one TMA box at a time."""
    WIDTH: gl.constexpr = sums.shape[1]
    if strips.shape[2] < WIDTH:
        first, second = gl.split(gl.permute(gl.reshape(sums, (BLOCK_M, 2, WIDTH // 2)), (0, 2, 1)))
        _store_in_strips(first, OFFSET, row_scale, column_terms, strips, out, top, left, HAS_BIAS)
        _store_in_strips(
            second, OFFSET + WIDTH // 2, row_scale, column_terms, strips, out, top, left, HAS_BIAS
        )
    else:
        LAYOUT: gl.constexpr = _accumulator_layout(WIDTH)
        BY_COLUMN: gl.constexpr = gl.SliceLayout(0, LAYOUT)
        scale = gl.convert_layout(row_scale, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
        scale = scale * column_terms[0].slice(OFFSET, WIDTH).load(BY_COLUMN)[None, :]
        values = scale * gl.convert_layout(sums, LAYOUT, assert_trivial=True).to(gl.float32)
        if HAS_BIAS:
            values += column_terms[1].slice(OFFSET, WIDTH).load(BY_COLUMN)[None, :]
        # Two buffers take turns. A tile has an even number of strips, so they do so across tiles too.
        strip = strips.index(OFFSET // WIDTH % 2)
        tma.store_wait(1)
        strip.store(values.to(out.dtype))
        hopper.fence_async_shared()
        tma.async_copy_shared_to_global(out, [top, left + OFFSET], strip)


@gluon.jit
def _consume(
    a_stages, b_stages, loaded, consumed, a_scale, b_scale, bias, out, m, n, k, HAS_BIAS: gl.constexpr
):
    LAYOUT: gl.constexpr = _accumulator_layout(BLOCK_N)
    ONE_EACH: gl.constexpr = gl.BlockedLayout([1], [32], [WARPS], [0])
    UNSWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    strips = gl.allocate_shared_memory(out.dtype, [2, BLOCK_M, out.block_type.shape[1]], out.layout)
    # The columns' scales and biases wait in shared memory, because the sums leave no registers for them.
    column_terms = (
        gl.allocate_shared_memory(gl.float32, [BLOCK_N], UNSWIZZLED),
        gl.allocate_shared_memory(gl.float32, [BLOCK_N], UNSWIZZLED),
    )
    step = 0
    for tile in range(gl.program_id(0), gl.cdiv(m, BLOCK_M) * gl.cdiv(n, BLOCK_N), gl.num_programs(0)):
        top, left = _tile_corner(tile, m, n, BLOCK_M, BLOCK_N)
        row = top + gl.arange(0, BLOCK_M, gl.SliceLayout(1, LAYOUT))
        column = left + gl.arange(0, BLOCK_N, ONE_EACH)
        row_scale = gl.load(a_scale + row, mask=row < m, other=0.0)
        column_scale = gl.load(b_scale + column, mask=column < n, other=0.0)
        if HAS_BIAS:
            column_bias = gl.load(bias + column, mask=column < n, other=0.0)

        pending = hopper.warpgroup_mma_init(gl.zeros((BLOCK_M, BLOCK_N), gl.int32, LAYOUT))
        for start in range(0, k, BLOCK_K):
            stage = step % STAGES
            mbarrier.wait(loaded.index(stage), step // STAGES & 1)
            b_tile = b_stages.index(stage).permute((1, 0))
            pending = hopper.warpgroup_mma(a_stages.index(stage), b_tile, pending, is_async=True)
            # Wait for the step before, not for this one, and hand its stage back. Naming the sums as the
            # dependency would make the assembler wait for this step too.
            hopper.warpgroup_mma_wait(1, deps=(row_scale,))
            mbarrier.arrive(consumed.index((step + STAGES - 1) % STAGES), pred=start > 0)
            step += 1

        column_terms[0].store(column_scale)
        if HAS_BIAS:
            column_terms[1].store(column_bias.to(gl.float32))
        sums = hopper.warpgroup_mma_wait(0, deps=(pending,))
        mbarrier.arrive(consumed.index((step + STAGES - 1) % STAGES))
        _store_in_strips(sums, 0, row_scale, column_terms, strips, out, top, left, HAS_BIAS)
    tma.store_wait(0)  # Shared memory must outlive the last copy out of it.


@gluon.jit(do_not_specialize=["m"])
def hopper_gemm_kernel(a, b, out, a_scale, b_scale, bias, m, n, k, HAS_BIAS: gl.constexpr):
    """`a`, `b` and `out` are TMA descriptors."""
    a_stages = gl.allocate_shared_memory(gl.int8, [STAGES, BLOCK_M, BLOCK_K], a.layout)
    b_stages = gl.allocate_shared_memory(gl.int8, [STAGES, BLOCK_N, BLOCK_K], b.layout)
    loaded = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    consumed = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(loaded.index(stage), count=1)
        mbarrier.init(consumed.index(stage), count=1)  # The consumers meet, and then one thread arrives.
    gl.warp_specialize(
        [
            (
                _consume,
                (a_stages, b_stages, loaded, consumed, a_scale, b_scale, bias, out, m, n, k, HAS_BIAS),
            ),
            (_produce, (a, b, a_stages, b_stages, loaded, consumed, m, n, k)),
        ],
        [1],  # The producer's warps,
        [40],  # and its registers.
    )


def _descriptor(matrix: Tensor, rows: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(_SWIZZLE_BYTES, 8 * matrix.element_size(), rank=2)
    shape, box = list(matrix.shape), [rows, _SWIZZLE_BYTES // matrix.element_size()]
    return TensorDescriptor(matrix, shape, [shape[1], 1], box, layout)


def matmul(
    launcher: Launcher, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """`Ops.matmul`, where `b` has a multiple of 16 rows and the sum fits an int32."""
    (m, k), n, tile = a.shape, b.shape[0], HOPPER_TILE
    out = launcher.empty((m, n), dtype)
    programs = launcher.target.persistent_programs(cdiv(m, tile.block_m) * cdiv(n, tile.block_n))
    descriptors = _descriptor(a, tile.block_m), _descriptor(b, tile.block_n), _descriptor(out, tile.block_m)
    # A partition of warps cannot be passed None, so the scales stand where no bias is read.
    launcher.launch(
        hopper_gemm_kernel, programs, *descriptors, a_scale, b_scale, b_scale if bias is None else bias,
        m, n, k, bias is not None, num_warps=tile.warps, enable_fp_fusion=False,
    )  # fmt: skip
    return out
