"""The Triton backend: which kernel takes each op, and the check of each quantizer on first use."""

import copy
import functools
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from precision_kit._tensors import is_capturing
from precision_kit._warnings import FallbackWarning, warn_caller
from precision_kit.kernels import checks, reference, tiles, tuning
from precision_kit.kernels.arithmetic import BLOCK, cdiv
from precision_kit.kernels.protocol import Codes, CodesBothWays, Ops, Recording, Tensors
from precision_kit.kernels.triton import one_pass, private, two_pass
from precision_kit.kernels.triton.gemm_choice import GemmChooser
from precision_kit.kernels.triton.launcher import INTERPRETED, CheckingLauncher, Launcher
from precision_kit.kernels.triton.replay import Recorder

# The interpreter's time goes by the number of programs, not by their size.
_INTERPRETER_ROW_TILE = tiles.RowTile(512, 512, 4)


def _dense(codes: Tensor) -> Tensor:
    aligned = codes.is_contiguous() and codes.data_ptr() % 16 == 0
    return codes if aligned else codes.clone(memory_format=torch.contiguous_format)


def _with_a_unit_stride(x: Tensor) -> Tensor:
    return x if 1 in x.stride() else x.clone(memory_format=torch.contiguous_format)


class TritonBackend:
    """The ops on Triton. With `auto`, cuBLASLt competes, and the reference replaces a kernel that fails.

    Triton compiles other code for sizes that 16 divides, so each check keeps those remainders.
    """

    name = "triton"

    def __init__(self, auto: bool) -> None:
        self._auto = auto
        self._launcher_for: Callable[[torch.device], Launcher] = Launcher
        self._verdicts: dict[Hashable, str | None] = {}
        self._retries = tuning.Retries()
        self._gemms = GemmChooser(auto)

    def quantize(self, x: Tensor, rotate: bool, per_tensor: bool) -> Codes:
        x, launcher = _with_a_unit_stride(x), self._launcher_for(x.device)
        (rows, length), transposed = x.shape, x.stride(1) != 1
        tile = (
            None
            if per_tensor or transposed
            else tiles.row_tile(launcher.target.arch, x.dtype, cdiv(length, BLOCK))
        )
        if tile is not None and INTERPRETED:
            tile = _INTERPRETER_ROW_TILE

        def run(launcher: Launcher, x: Tensor) -> Codes:
            if tile is None:
                return two_pass.quantize(launcher, x, rotate, per_tensor)
            return one_pass.quantize(launcher, x, rotate, tile)

        def check(launcher: Launcher) -> None:
            shape = 320 + rows % 16, length if tile else 576 + length % 16
            options = {"rotate": rotate, "per_tensor": per_tensor, "transposed": transposed}
            checks.check_quantize(functools.partial(run, launcher), shape, x.dtype, x.device, **options)

        variant = x.dtype, rotate, per_tensor, transposed, tile, rows % 16 == 0, length % 16 == 0
        if self._passed_self_check("quantize", variant, launcher, check):
            return run(launcher, x)
        return reference.quantize(x, rotate, per_tensor)

    def quantize_both(self, x: Tensor, rotate: bool, sums: bool) -> CodesBothWays:
        x, launcher = _with_a_unit_stride(x), self._launcher_for(x.device)
        (rows, length), transposed = x.shape, x.stride(1) != 1

        def check(launcher: Launcher) -> None:
            run = functools.partial(two_pass.quantize_both, launcher, rotate=rotate, sums=sums)
            shape = 576 + rows % 16, 128 + length % 16
            checks.check_quantize(run, shape, x.dtype, x.device, rotate=rotate, transposed=transposed)

        variant = x.dtype, rotate, sums, transposed, rows % 16 == 0, length % 16 == 0
        if self._passed_self_check("quantize_both", variant, launcher, check):
            return two_pass.quantize_both(launcher, x, rotate, sums)
        return reference.quantize_both(x, rotate, sums)

    def dequantize(
        self, codes: Tensor, scale: Tensor, length: int, rotate: bool, dtype: torch.dtype
    ) -> Tensor:
        launcher = self._launcher_for(codes.device)

        def check(launcher: Launcher) -> None:
            run = functools.partial(one_pass.dequantize, launcher)
            checks.check_dequantize(run, 320 + length % 16, dtype, codes.device, rotate=rotate)

        if self._passed_self_check("dequantize", (dtype, rotate, length % 16 == 0), launcher, check):
            return one_pass.dequantize(launcher, _dense(codes), scale.contiguous(), length, rotate, dtype)
        return reference.dequantize(codes, scale, length, rotate, dtype)

    def transpose_codes(
        self, codes: Tensor, scale: Tensor, length: int, rotate: bool, per_tensor: bool, dtype: torch.dtype
    ) -> Codes:
        launcher, rows = self._launcher_for(codes.device), codes.shape[0]
        options = length, rotate, per_tensor, dtype

        def check(launcher: Launcher) -> None:
            run = functools.partial(two_pass.transpose_codes, launcher)
            shape = 576 + rows % 16, 144 + length % 16
            checks.check_transpose_codes(
                run, shape, dtype, codes.device, rotate=rotate, per_tensor=per_tensor
            )

        variant = dtype, rotate, per_tensor, rows % 16 == 0, length % 16 == 0
        if self._passed_self_check("transpose_codes", variant, launcher, check):
            return two_pass.transpose_codes(launcher, _dense(codes), scale.contiguous(), *options)
        return reference.transpose_codes(codes, scale, *options)

    def matmul(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        launcher, shape = self._launcher_for(a.device), (a.shape[0], b.shape[0], a.shape[1])
        bias_dtype, bias = (None, None) if bias is None else (bias.dtype, bias.contiguous())
        product = self._gemms.product_for(launcher, shape, bias_dtype, dtype)
        return product(
            launcher, _dense(a), a_scale.contiguous(), _dense(b), b_scale.contiguous(), bias, dtype
        )

    def record(self, computation: Callable[[Ops], Tensors], inputs: Tensors) -> Recording:
        recorder = Recorder(inputs)
        if not (recorder.device.type == "cpu" if INTERPRETED else private.can_launch_directly()):
            return Recording(computation(self))
        recording = copy.copy(self)  # It shares the verdicts and the tuning.
        recording._launcher_for = lambda device: recorder
        return recorder.finish(computation(recording))

    def _passed_self_check(
        self, op: str, variant: Hashable, launcher: Launcher, check: Callable[[Launcher], None]
    ) -> bool:
        """Whether a kernel may run, which `check` decides at its first use on a GPU.

        A check that cannot be made now, as during the capture of a CUDA graph, is left to a later call.
        """
        device, target = launcher.device, launcher.target
        key = op, variant, device

        def decide() -> None:
            # With one multiprocessor assumed, each program loops even over the small matrix of a check.
            checking = CheckingLauncher(device, target._replace(num_sms=1))
            self._verdicts[key] = failure = tuning.verdict_of(lambda: check(checking))
            if failure and self._auto:
                message = f"Triton's {op} failed its check on {target.name}; PyTorch's ops run instead."
                warn_caller(f"{message} {failure}", FallbackWarning)

        if target.name is not None and key not in self._verdicts:
            if not is_capturing(device):
                self._retries.attempt(key, f"The check of Triton's {op}", decide)
            launcher.provisional |= key not in self._verdicts
        failure = self._verdicts.get(key)
        if failure and not self._auto:
            raise RuntimeError(
                f"Triton's {op} failed its check on {target.name}: use the 'auto' backend. {failure}"
            )
        return not failure
