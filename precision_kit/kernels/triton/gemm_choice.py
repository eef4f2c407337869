"""Which kernel multiplies two matrices of codes: the candidates for a shape, and their tuning."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.testing import do_bench

from precision_kit._tensors import is_capturing
from precision_kit._warnings import FallbackWarning, warn_caller
from precision_kit.kernels import checks, cublas, reference, tiles, tuning
from precision_kit.kernels.arithmetic import MAX_INT32_TERMS
from precision_kit.kernels.triton import gemm, hopper_trial
from precision_kit.kernels.triton.launcher import CheckingLauncher, Launcher, Target, launching_on

Product = Callable[..., Tensor]
"""Takes a `Launcher`, and then the arguments of `Ops.matmul`."""

# Larger products are tuned at these sizes, which fill any GPU and bound the memory that tuning takes.
_MAX_TUNED = 4096, 16384, 16384
# Until there is memory for that, the default tile is checked at these.
_MAX_CHECKED = 144, 272, 1024


def _milliseconds(function: Callable[[], object]) -> float:
    return do_bench(function, warmup=5, rep=25, return_mode="median")


class Problem(NamedTuple):
    """The products that share one choice of kernel."""

    target: Target
    bucket: tuple[int, int, int]
    long: bool  # The sum could overflow an int32.
    aligned: bool  # Output rows are a multiple of 16 long, for which Triton compiles other code.
    bias: torch.dtype | None
    dtype: torch.dtype

    def __str__(self) -> str:
        return (
            f"{self.dtype} products of bucket {self.bucket} (bias {self.bias}, aligned {self.aligned}, "
            f"long {self.long}) on {self.target.name} ({self.target.num_sms} multiprocessors, "
            f"torch {torch.__version__}, Triton {triton.__version__}, kernels {_source_digest()})"
        )


@functools.cache
def _source_digest() -> str:
    return hashlib.sha256(inspect.getsource(gemm).encode()).hexdigest()[:8]


@functools.lru_cache(maxsize=4096)
def _problem(
    target: Target, shape: tuple[int, int, int], bias: torch.dtype | None, dtype: torch.dtype
) -> Problem:
    m, n, k = map(min, (max(1 << (size - 1).bit_length(), 16) for size in shape), _MAX_TUNED)
    return Problem(target, (m, n, k), shape[2] > MAX_INT32_TERMS, shape[1] % 16 == 0, bias, dtype)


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


def _reference_product(launcher: Launcher, *arguments: object) -> Tensor:
    return reference.matmul(*arguments)  # type: ignore[arg-type]


def _probe(
    problem: Problem, shape: tuple[int, ...], limits: tuple[int, ...], device: torch.device
) -> checks.MatmulProbe:
    m, n, k = map(min, shape, limits)
    if n % 16 == 0 and not problem.aligned:
        n -= 1
    return checks.MatmulProbe(m, n, k, problem.bias, problem.dtype, device)


class GemmChooser:
    """Finds the kernel for each product. With `auto`, cuBLASLt competes, and the reference comes last."""

    def __init__(self, auto: bool) -> None:
        self._auto = auto
        self._tuned: dict[tuple[torch.device, Problem], Product | None] = {}
        self._untuned: dict[tuple[torch.device, Problem], Product | None] = {}
        self._retries = tuning.Retries()

    def product_for(
        self, launcher: Launcher, shape: tuple[int, int, int], bias: torch.dtype | None, dtype: torch.dtype
    ) -> Product:
        """The kernel for an (m, n, k) product. If it is not the tuned one, `launcher` is told so."""
        problem = _problem(launcher.target, shape, bias, dtype)
        key = device, _ = launcher.device, problem
        if key not in self._tuned:
            if problem.target.name is None:  # No GPU, so nothing to check or to time.
                return next(iter(self._candidates(problem).values()))
            if not is_capturing(device):  # During a capture, nothing may wait for the GPU.
                self._retries.attempt(
                    key, "Tuning an int8 product", lambda: self._tune(device, problem, shape)
                )
        if key in self._tuned:
            product = self._tuned[key]
        else:
            launcher.provisional = True
            product = self._untuned_product(device, problem, shape)
        if product is None and not self._auto:
            raise RuntimeError(f"No Triton kernel passed its check for {problem}: use the 'auto' backend.")
        return product or _reference_product

    def _candidates(self, problem: Problem) -> dict[str, Product]:
        target = problem.target
        candidates = {
            str(tile): product_of(tile)
            for tile in tiles.gemm_candidates(target.arch, target.num_sms, *problem.bucket, problem.long)
            if tile.schedule != "gluon" or (problem.aligned and hopper_trial.has_passed(target))
        }
        return {**candidates, "cuBLASLt": cublas_product} if self._auto else candidates

    def _tune(self, device: torch.device, problem: Problem, shape: tuple[int, int, int]) -> None:
        candidates, probe = self._candidates(problem), _probe(problem, shape, _MAX_TUNED, device)
        checking, timing = CheckingLauncher(device, problem.target), Launcher(device, problem.target)
        with launching_on(device):
            best = tuning.choose(
                str(problem),
                list(candidates),
                lambda name: probe.check(functools.partial(candidates[name], checking)),
                lambda name: _milliseconds(lambda: candidates[name](timing, *probe.arguments)),
            )
        self._tuned[device, problem] = candidates[best] if best else None

    def _untuned_product(
        self, device: torch.device, problem: Problem, shape: tuple[int, int, int]
    ) -> Product | None:
        """The stored choice, or else the default tile. It is checked at a small size as soon as it can be."""
        key = device, problem
        if key in self._untuned:
            return self._untuned[key]
        candidates = self._candidates(problem)
        product = candidates[tuning.stored_choice(str(problem), list(candidates)) or next(iter(candidates))]

        def check() -> None:
            run = functools.partial(product, CheckingLauncher(device, problem.target))
            failure = tuning.verdict_of(lambda: _probe(problem, shape, _MAX_CHECKED, device).check(run))
            self._untuned[key] = None if failure else product
            if failure:
                warn_caller(
                    f"An int8 kernel failed its check and is not used for {problem}. {failure}",
                    FallbackWarning,
                )

        if not is_capturing(device):
            self._retries.attempt((key, "untuned"), "Checking an int8 product", check)
        return self._untuned.get(key, product)
