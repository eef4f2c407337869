"""The three products that are tuned: which of them share a choice, their candidates, and their probes."""

import dataclasses
import functools
import hashlib
import inspect
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from precision_kit.kernels import checks, cublas, tiles
from precision_kit.kernels.arithmetic import MAX_INT32_TERMS, Rotation, cdiv, padded
from precision_kit.kernels.triton import few_rows, gemm, grouped, hopper_trial
from precision_kit.kernels.triton.chooser import MAX_TUNED, Probe, Product, Shape
from precision_kit.kernels.triton.launcher import Launcher, Target


def product_of(tile: tiles.GemmTile) -> Product:
    """The launch function of a tile."""
    if tile.schedule == "gluon":
        from precision_kit.kernels.triton import hopper_gemm

        return hopper_gemm.matmul
    return functools.partial(gemm.matmul, tile=tile)


def cublas_product(
    launcher: Launcher,
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """cuBLASLt's integer product, with the scales and the bias applied by one Triton kernel."""
    out = launcher.empty((a.shape[0], b.shape[0]), dtype)
    for rows, product in cublas.products_by_rows(a, b):
        gemm.finish(launcher, product.contiguous()[None], a_scale[rows], b_scale, bias, out[rows])
    return out


@functools.cache
def _source_digest() -> str:
    return hashlib.sha256("".join(map(inspect.getsource, (gemm, few_rows, grouped))).encode()).hexdigest()[:8]


@functools.lru_cache(maxsize=4096)
def _bucket(shape: Shape) -> tuple[int, ...]:
    return tuple(map(min, (max(tiles.next_power_of_2(size), 16) for size in shape), MAX_TUNED))


class MatmulProblem(NamedTuple):
    """Products of two matrices of codes."""

    target: Target
    bucket: tuple[int, ...]
    long: bool  # The sum could overflow an int32.
    aligned: bool  # Output rows are a multiple of 16 long, for which Triton compiles other code.
    bias: torch.dtype | None
    dtype: torch.dtype
    free_sms: int | None  # It decides the speed of persistent tiles.

    @classmethod
    def of(cls, target: Target, shape: Shape, bias: Tensor | None, dtype: torch.dtype) -> "MatmulProblem":
        bucket, long, aligned = _bucket(shape), shape[2] > MAX_INT32_TERMS, shape[1] % 16 == 0
        return cls(
            target, bucket, long, aligned, None if bias is None else bias.dtype, dtype, target.free_sms()
        )

    def __str__(self) -> str:
        room = "beside collectives" if self.free_sms is None else f"{self.free_sms} multiprocessors"
        return (
            f"{self.dtype} products of bucket {self.bucket} (bias {self.bias}, aligned {self.aligned}, "
            f"long {self.long}) on {self.target.name} ({room}, torch {torch.__version__}, "
            f"Triton {triton.__version__}, kernels {_source_digest()})"
        )

    def candidates(self, auto: bool) -> dict[str, Product]:
        (m, n, k), target = self.bucket, self.target
        candidates = {
            str(tile): product_of(tile)
            for tile in tiles.gemm_candidates(target.arch, target.num_sms, m, n, k, self.long)
            if tile.schedule != "gluon" or (self.aligned and hopper_trial.has_passed(target))
        }
        return {**candidates, "cuBLASLt": cublas_product} if auto else candidates

    def probe(self, shape: Shape, device: torch.device) -> Probe:
        probe = checks.MatmulProbe(*shape, self.bias, self.dtype, device)
        return Probe(probe.arguments, probe.check)


@dataclasses.dataclass(frozen=True)
class FewRowsProblem:
    """Products of a few rows of floats, which a GEMM may quantize itself if it gives the bits of `apart`."""

    product: MatmulProblem
    rows: int  # A power of two.
    length: int
    input_dtype: torch.dtype
    rotate: Rotation
    scaled: bool
    apart: Product  # The quantizer, and then the GEMM that has been tuned for its codes.

    def __str__(self) -> str:
        return (
            f"{self.rows} x {self.length} inputs of {self.input_dtype} (rotate {self.rotate}, input scale "
            f"{self.scaled}) in {self.product}"
        )

    def candidates(self, auto: bool) -> dict[str, Product]:
        return {
            f"one launch, {tile}": functools.partial(few_rows.quantize_matmul, tile=tile)
            for tile in tiles.few_rows_tiles(self.product.target.arch)
        } | {"quantizer and GEMM": self.apart}

    def probe(self, shape: Shape, device: torch.device) -> Probe:
        (m, n, _), product, k = shape, self.product, padded(self.length)
        operands = checks.random_operands(1, n, k, product.bias, device)
        generator = torch.Generator(device).manual_seed(0)
        values = torch.randn(m + 1, self.length, generator=generator, dtype=torch.float32, device=device)
        x, input_scale = (values[1:] * operands[1]).mul_(50).to(self.input_dtype), values[0].abs() + 0.5
        arguments = x, self.rotate, input_scale if self.scaled else None, *operands[2:], product.dtype
        expected = self.apart(Launcher(device, product.target), *arguments)
        return Probe(arguments, lambda run: checks.require_equal("products", run(*arguments), expected))


@dataclasses.dataclass(frozen=True)
class GroupedProblem:
    """Products of groups of rows. The rows of `product` are those of an average group."""

    product: MatmulProblem
    groups: int  # How many may have a row, as a power of two.
    lanes: int
    gathered: bool

    def __str__(self) -> str:
        return f"{self.groups} groups ({self.lanes} lanes, gathered {self.gathered}) of {self.product}"

    def candidates(self, auto: bool) -> dict[str, Product]:
        run = grouped.gathered_matmul if self.gathered else grouped.matmul
        table = tiles.grouped_tiles(self.product.target.arch, self.product.dtype)
        return {
            str(tile): functools.partial(run, tile=tile) for tile in table.candidates(self.product.bucket[0])
        }

    def probe(self, shape: Shape, device: torch.device) -> Probe:
        (rows, n, k), bias, dtype = shape, self.product.bias, self.product.dtype
        # No more groups than hold the weights, or give the output, of the largest plain product.
        groups = min(
            self.groups, MAX_TUNED[1] * MAX_TUNED[2] // (n * k), MAX_TUNED[0] * MAX_TUNED[1] // (n * rows)
        )
        # A router's groups are uneven: these have from a half to one and a half times the average.
        counts = torch.tensor(
            [cdiv(rows * (4, 2, 6, 3, 5)[group % 5], 4) for group in range(groups)], device="cpu"
        )
        m, ends = int(counts.sum()), counts.cumsum(0).to(device, torch.int32)
        index = [torch.arange(m, device=device) * 7919 % m] if self.gathered else []
        a, a_scale, *rest = checks.random_operands(m, groups * n, k, bias, device)
        fewest, width = grouped.fewest_groups(self.lanes), 272 + n % 16

        def check(run: Product) -> None:
            checks.check_grouped_matmul(run, fewest, width, bias, dtype, device, gathered=self.gathered)

        return Probe((a, a_scale, *index, *rest, ends, dtype), check)
