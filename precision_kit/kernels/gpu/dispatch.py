"""The Triton backend's ops: which kernel takes a call, and its check and tuning on first use."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor
from triton.backends.driver import GPUDriver
from triton.testing import do_bench

from precision_kit._tensors import is_capturing
from precision_kit._warnings import FallbackWarning, warn_caller
from precision_kit.kernels import checks, cublas, reference, tiles, tuning
from precision_kit.kernels.arithmetic import BLOCK, MAX_INT32_TERMS, cdiv
from precision_kit.kernels.gpu import gemm, rows, two_pass
from precision_kit.kernels.gpu.language import INTERPRETED

# Larger products are tuned at these sizes, which fill any GPU and bound the memory that tuning takes.
_MAX_TUNED = 4096, 16384, 16384
# The interpreter's time goes by the number of programs, not by their size.
_INTERPRETER_ROW_TILE = tiles.RowTile(512, 512, 4)


class Target(NamedTuple):
    """What the kernels are compiled for. Only a real GPU has a name, and only there are they checked."""

    arch: int
    processors: int
    name: str | None = None


@functools.cache
def _cuda_target(index: int) -> Target:
    gpu = torch.cuda.get_device_properties(index)
    return Target(10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.name)


def start_driver() -> Any:
    """Triton's driver, which is built on first use. Raises without a GPU or a stand-in for one."""
    return triton.runtime.driver.active


def _active_arch() -> int | None:
    try:
        return int(start_driver().get_current_target().arch)
    except RuntimeError:
        return None


def compiling_only() -> bool:
    """Whether Triton's driver is a stand-in that compiles launches on CPU tensors, and does not run them."""
    return _active_arch() is not None and not isinstance(start_driver(), GPUDriver)


def target_of(device: torch.device) -> Target:
    if device.type == "cuda" and not INTERPRETED:
        return _cuda_target(device.index)
    return Target(_active_arch() or 90, 1 if INTERPRETED else 128)


def _launching(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    # Triton launches on the current device's current stream. Its interpreter computes with NumPy.
    return np.errstate(all="ignore") if INTERPRETED else torch.cuda.device_of(x)


def _milliseconds(function: Callable[[], object]) -> float:
    return do_bench(function, warmup=5, rep=25, return_mode="median")


class _Problem(NamedTuple):
    """The products that share one choice of kernel."""

    target: Target
    bucket: tuple[int, int, int]
    long: bool  # The sum could overflow an int32.
    aligned: bool  # Output rows are a multiple of 16 long, for which Triton compiles other code.
    bias: torch.dtype | None
    dtype: torch.dtype

    def __str__(self) -> str:
        source = hashlib.sha256(inspect.getsource(gemm).encode()).hexdigest()[:8]
        return (
            f"{self.dtype} products of bucket {self.bucket} (bias {self.bias}, aligned {self.aligned}, "
            f"long {self.long}) on {self.target.name} ({self.target.processors} multiprocessors, "
            f"torch {torch.__version__}, Triton {triton.__version__}, kernels {source})"
        )


@functools.lru_cache(maxsize=4096)
def _problem(
    target: Target, m: int, n: int, k: int, bias: torch.dtype | None, dtype: torch.dtype
) -> _Problem:
    powers = (max(1 << (size - 1).bit_length(), 16) for size in (m, n, k))
    rows, columns, terms = map(min, powers, _MAX_TUNED)
    return _Problem(target, (rows, columns, terms), k > MAX_INT32_TERMS, n % 16 == 0, bias, dtype)


def _dense(codes: Tensor) -> Tensor:
    aligned = codes.is_contiguous() and codes.data_ptr() % 16 == 0
    return codes if aligned else codes.clone(memory_format=torch.contiguous_format)


def _with_a_unit_stride(x: Tensor) -> Tensor:
    return x if 1 in x.stride() else x.clone(memory_format=torch.contiguous_format)


def _cublas_matmul(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return gemm.finish(cublas.exact_product(a, b).contiguous()[None], a_scale, b_scale, bias, dtype)


class TritonBackend:
    """The ops on Triton. With `auto`, cuBLASLt competes, and the reference replaces a kernel that fails."""

    def __init__(self, auto: bool) -> None:
        self._auto = auto
        self._failures: dict[Hashable, str | None] = {}
        self._products: dict[Hashable, Callable[..., Tensor]] = {}

    def quantize(self, x: Tensor, rotate: bool, per_tensor: bool) -> tuple[Tensor, ...]:
        x, target = _with_a_unit_stride(x), target_of(x.device)
        (count, length), transposed = x.shape, x.stride(1) != 1
        tile = None if per_tensor or transposed else tiles.row_tile(target.arch, x.dtype, cdiv(length, BLOCK))
        if tile is not None and INTERPRETED:
            tile = _INTERPRETER_ROW_TILE

        def run(x: Tensor, processors: int = 1) -> tuple[Tensor, ...]:
            if tile is None:
                return two_pass.quantize(x, rotate, per_tensor)
            return rows.quantize(x, rotate, tile, processors)

        def check() -> None:
            shape = 320 + count % 16, length if tile else 576 + length % 16
            options = {"rotate": rotate, "per_tensor": per_tensor, "transposed": transposed}
            checks.check_quantize(run, shape, x.dtype, x.device, **options)

        variant = x.dtype, rotate, per_tensor, transposed, tile, count % 16 == 0, length % 16 == 0
        with _launching(x):
            if self._sound("quantize", variant, x.device, target, check):
                return run(x, target.processors)
        return reference.quantize(x, rotate, per_tensor)

    def quantize_both(self, x: Tensor, rotate: bool) -> tuple[Tensor, ...]:
        x = _with_a_unit_stride(x)
        if x.dtype == torch.float32:  # Its three dots each way do not fit the registers of one kernel.
            return *self.quantize(x, rotate, False), *self.quantize(x.t(), rotate, False), x.sum(0)
        (count, length), transposed = x.shape, x.stride(1) != 1

        def check() -> None:
            run = functools.partial(two_pass.quantize_both, rotate=rotate)
            shape = 576 + count % 16, 128 + length % 16
            checks.check_quantize(run, shape, x.dtype, x.device, rotate=rotate, transposed=transposed)

        variant = x.dtype, rotate, transposed, count % 16 == 0, length % 16 == 0
        with _launching(x):
            if self._sound("quantize_both", variant, x.device, target_of(x.device), check):
                return two_pass.quantize_both(x, rotate)
        return reference.quantize_both(x, rotate)

    def dequantize(
        self, codes: Tensor, scale: Tensor, length: int, rotate: bool, dtype: torch.dtype
    ) -> Tensor:
        def check() -> None:
            checks.check_dequantize(rows.dequantize, 320 + length % 16, dtype, codes.device, rotate=rotate)

        variant = dtype, rotate, length % 16 == 0
        with _launching(codes):
            if self._sound("dequantize", variant, codes.device, target_of(codes.device), check):
                return rows.dequantize(_dense(codes), scale.contiguous(), length, rotate, dtype)
        return reference.dequantize(codes, scale, length, rotate, dtype)

    def matmul(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        (m, k), n, device = a.shape, b.shape[0], a.device
        bias_dtype, bias = (None, None) if bias is None else (bias.dtype, bias.contiguous())
        key = device, _problem(target_of(device), m, n, k, bias_dtype, dtype)
        with _launching(a):
            product = self._products.get(key) or self._choose_product(*key, (m, n, k))
            return product(_dense(a), a_scale.contiguous(), _dense(b), b_scale.contiguous(), bias, dtype)

    def _sound(
        self, op: str, variant: Hashable, device: torch.device, target: Target, check: Callable[[], None]
    ) -> bool:
        """Whether a kernel may run, which `check` decides at its first use on a GPU."""
        key = op, variant, device
        if key not in self._failures:
            if target.name is None or is_capturing(device):
                return True
            self._failures[key] = failure = tuning.failure_of(check)
            if failure and self._auto:
                message = (
                    f"Triton's {op} failed its check on {target.name}; PyTorch's ops run instead. {failure}"
                )
                warn_caller(message, FallbackWarning)
        failure = self._failures[key]
        if failure and not self._auto:
            raise RuntimeError(
                f"Triton's {op} failed its check on {target.name}: use the 'auto' backend. {failure}"
            )
        return not failure

    def _choose_product(
        self, device: torch.device, problem: _Problem, shape: tuple[int, int, int]
    ) -> Callable[..., Tensor]:
        target = problem.target
        candidates: dict[str, Callable[..., Tensor]] = {
            str(tile): functools.partial(gemm.matmul, tile=tile, processors=target.processors)
            for tile in tiles.gemm_candidates(target.arch, target.processors, *problem.bucket, problem.long)
        }
        if self._auto:
            candidates["cuBLASLt"] = _cublas_matmul
        names = list(candidates)
        if target.name is None:
            best: str | None = names[0]
        elif is_capturing(device):  # Nothing may wait for the GPU now. A later call checks and tunes.
            return candidates[tuning.stored_choice(str(problem), names) or names[0]]
        else:
            m, n, k = map(min, shape, _MAX_TUNED)
            if n % 16 == 0 and not problem.aligned:
                n -= 1
            probe = checks.MatmulProbe(m, n, k, problem.bias, problem.dtype, device)
            best = tuning.choose(
                str(problem),
                names,
                lambda name: probe.check(candidates[name]),
                lambda name: _milliseconds(lambda: candidates[name](*probe.arguments)),
            )
        if best is None and not self._auto:
            raise RuntimeError(f"No Triton kernel passed its check for {problem}: use the 'auto' backend.")
        product = self._products[device, problem] = candidates[best] if best else reference.matmul
        return product
