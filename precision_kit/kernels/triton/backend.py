"""The Triton backend: which kernel takes each op, and the check of each kernel on first use."""

import copy
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from precision_kit._tensors import is_capturing
from precision_kit._warnings import FallbackWarning, warn_caller
from precision_kit.kernels import checks, reference, tiles, tuning
from precision_kit.kernels.arithmetic import BLOCK, Rotation, cdiv
from precision_kit.kernels.protocol import Codes, CodesBothWays, Ops, Recording, Tensors
from precision_kit.kernels.triton import grouped, one_pass, private, two_pass
from precision_kit.kernels.triton.chooser import Chooser
from precision_kit.kernels.triton.gemm_choice import FewRowsProblem, GroupedProblem, MatmulProblem
from precision_kit.kernels.triton.launcher import INTERPRETED, CheckingLauncher, Launcher
from precision_kit.kernels.triton.replay import Recorder

# The interpreter's time goes by the number of programs, not by their size.
_INTERPRETER_ROW_TILE = tiles.RowTile(512, 512, 4)

_REFERENCE = reference.ReferenceBackend()


def _dense(codes: Tensor) -> Tensor:
    aligned = codes.is_contiguous() and codes.data_ptr() % 16 == 0
    return codes if aligned else codes.clone(memory_format=torch.contiguous_format)


def _with_a_unit_stride(x: Tensor) -> Tensor:
    return x if 1 in x.stride() else x.clone(memory_format=torch.contiguous_format)


def _checked_length(base: int, length: int, rotate: Rotation) -> int:
    """A row's length for a check: near `base`, as divisible by 16 as `length`, and fit for the rotation."""
    return cdiv(base, rotate) * rotate - length % 16 if rotate > BLOCK else base + length % 16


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
        self._chooser = Chooser(auto)
        self._apart = self._quantize_then_multiply  # Copies keep this one, so they name the same problems.

    def quantize(
        self, x: Tensor, rotate: Rotation, per_tensor: bool, input_scale: Tensor | None = None
    ) -> Codes:
        scaled, input_scale = input_scale is not None, None if input_scale is None else _dense(input_scale)
        x, launcher = _with_a_unit_stride(x), self._launcher_for(x.device)
        (rows, length), transposed = x.shape, x.stride(1) != 1
        tile = (
            None
            if per_tensor or transposed
            else tiles.row_tile(launcher.target.arch, x.dtype, cdiv(length, BLOCK), scaled)
        )
        if tile is not None and INTERPRETED:
            tile = _INTERPRETER_ROW_TILE

        def run(launcher: Launcher, x: Tensor, input_scale: Tensor | None = None) -> Codes:
            if tile is None:
                return two_pass.quantize(launcher, x, rotate, per_tensor, input_scale)
            return one_pass.quantize(launcher, x, rotate, tile, input_scale)

        def check(launcher: Launcher) -> None:
            shape = 320 + rows % 16, length if tile else _checked_length(576, length, rotate)
            options = {"per_tensor": per_tensor, "transposed": transposed, "scaled": scaled}
            checked = functools.partial(run, launcher)
            checks.check_quantize(checked, shape, x.dtype, x.device, rotate=rotate, **options)

        variant = x.dtype, rotate, per_tensor, transposed, scaled, tile, rows % 16 == 0, length % 16 == 0
        if self._passed_self_check("quantize", variant, launcher, check):
            return run(launcher, x, input_scale)
        return reference.quantize(x, rotate, per_tensor, input_scale)

    def quantize_both(self, x: Tensor, rotate: Rotation, sums: bool) -> CodesBothWays:
        x, launcher = _with_a_unit_stride(x), self._launcher_for(x.device)
        (rows, length), transposed = x.shape, x.stride(1) != 1

        def check(launcher: Launcher) -> None:
            run = functools.partial(two_pass.quantize_both, launcher, rotate=rotate, sums=sums)
            shape = 576 + rows % 16, _checked_length(128, length, rotate)
            checks.check_quantize(run, shape, x.dtype, x.device, rotate=rotate, transposed=transposed)

        variant = x.dtype, rotate, sums, transposed, rows % 16 == 0, length % 16 == 0
        if self._passed_self_check("quantize_both", variant, launcher, check):
            return two_pass.quantize_both(launcher, x, rotate, sums)
        return reference.quantize_both(x, rotate, sums)

    def dequantize(
        self, codes: Tensor, scale: Tensor, length: int, rotate: Rotation, dtype: torch.dtype
    ) -> Tensor:
        launcher = self._launcher_for(codes.device)

        def check(launcher: Launcher) -> None:
            run = functools.partial(one_pass.dequantize, launcher)
            checks.check_dequantize(
                run, _checked_length(320, length, rotate), dtype, codes.device, rotate=rotate
            )

        if self._passed_self_check("dequantize", (dtype, rotate, length % 16 == 0), launcher, check):
            return one_pass.dequantize(launcher, _dense(codes), scale.contiguous(), length, rotate, dtype)
        return reference.dequantize(codes, scale, length, rotate, dtype)

    def transpose_codes(
        self,
        codes: Tensor,
        scale: Tensor,
        length: int,
        rotate: Rotation,
        per_tensor: bool,
        dtype: torch.dtype,
    ) -> Codes:
        launcher, rows = self._launcher_for(codes.device), codes.shape[0]
        options = length, rotate, per_tensor, dtype

        def check(launcher: Launcher) -> None:
            run = functools.partial(two_pass.transpose_codes, launcher)
            shape = 576 + rows % 16, _checked_length(144, length, rotate)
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
        product = self._chooser.product_for(
            launcher, MatmulProblem.of(launcher.target, shape, bias, dtype), shape
        )
        if product is None:
            return reference.matmul(a, a_scale, b, b_scale, bias, dtype)
        bias = None if bias is None else bias.contiguous()
        return product(
            launcher, _dense(a), a_scale.contiguous(), _dense(b), b_scale.contiguous(), bias, dtype
        )

    def quantize_matmul(
        self, x: Tensor, rotate: Rotation, input_scale: Tensor | None, b: Tensor, b_scale: Tensor,
        bias: Tensor | None, dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        launcher, (rows, length), scaled = self._launcher_for(x.device), x.shape, input_scale is not None
        product, shape = None, (rows, b.shape[0], b.shape[1])
        if (
            rows <= tiles.FEW_ROWS
            and rows * length <= tiles.FEW_VALUES
            and x.stride(1) == 1  # The kernel has the steps of the quantizer that reads its rows once.
            and tiles.row_tile(launcher.target.arch, x.dtype, cdiv(length, BLOCK), scaled)
        ):
            of_codes = MatmulProblem.of(launcher.target, shape, bias, dtype)
            kind = tiles.next_power_of_2(rows), length, x.dtype, int(rotate), scaled
            problem = FewRowsProblem(of_codes, *kind, self._apart)
            product = self._chooser.product_for(launcher, problem, shape, meanwhile=self._apart)
        input_scale, bias = (
            None if input_scale is None else _dense(input_scale),
            None if bias is None else bias.contiguous(),
        )
        return (product or self._apart)(
            launcher, x, rotate, input_scale, _dense(b), b_scale.contiguous(), bias, dtype
        )

    def _quantize_then_multiply(
        self, launcher: Launcher, x: Tensor, rotate: Rotation, input_scale: Tensor | None, *others: Any
    ) -> Tensor:
        backend = self._launching_through(launcher)
        return backend.matmul(*backend.quantize(x, rotate, False, input_scale), *others)

    def quantize_columns(
        self, x: Tensor, scale: Tensor | None, groups: int, length: int, rotate: bool, per_tensor: bool,
        dtype: torch.dtype,
    ) -> Codes:  # fmt: skip
        launcher, from_codes = self._launcher_for(x.device), scale is not None
        dtype = dtype if from_codes else x.dtype
        options = groups, length, rotate, per_tensor, dtype

        def check(launcher: Launcher) -> None:
            run = functools.partial(grouped.quantize_columns, launcher)
            recipe = {"rotate": rotate, "per_tensor": per_tensor, "from_codes": from_codes}
            checks.check_quantize_columns(run, 80 + length % 16, dtype, x.device, **recipe)

        variant = dtype, rotate, per_tensor, from_codes, length % 16 == 0
        if self._passed_self_check("quantize_columns", variant, launcher, check):
            return grouped.quantize_columns(
                launcher, _dense(x), scale if scale is None else _dense(scale), *options
            )
        return _REFERENCE.quantize_columns(x, scale, *options)

    def grouped_matmul(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, ends: Tensor,
        dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        return self.gathered_matmul(a, a_scale, None, b, b_scale, bias, ends, dtype)

    def gathered_matmul(
        self, a: Tensor, a_scale: Tensor, index: Tensor | None, b: Tensor, b_scale: Tensor,
        bias: Tensor | None, ends: Tensor, dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        launcher, groups, rows = self._launcher_for(a.device), len(ends), len(a if index is None else index)
        occupied = min(groups, rows)
        shape = cdiv(rows, occupied), len(b) // groups, a.shape[1]
        kind = tiles.next_power_of_2(occupied), grouped.lanes_for(groups), index is not None
        problem = GroupedProblem(MatmulProblem.of(launcher.target, shape, bias, dtype), *kind)
        operands = a, a_scale, *(() if index is None else (index,)), b, b_scale, bias, ends
        if product := self._chooser.product_for(launcher, problem, shape):
            return product(launcher, *(x if x is None else _dense(x) for x in operands), dtype)
        fallback: Any = _REFERENCE.grouped_matmul if index is None else _REFERENCE.gathered_matmul
        return fallback(*operands, dtype)

    def grouped_float_matmul(self, a: Tensor, b: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
        launcher, (groups, k, n) = self._launcher_for(a.device), b.shape
        tile, lanes = tiles.grouped_tiles(launcher.target.arch, a.dtype).floats, grouped.lanes_for(groups)
        transposed = b.stride(2) != 1

        def check(launcher: Launcher) -> None:
            run = functools.partial(grouped.float_matmul, launcher, tile=tile)
            sizes = grouped.fewest_groups(lanes), (208 + k % 16, 144 + n % 16)
            checks.check_grouped_float_matmul(run, *sizes, (a.dtype, dtype), a.device, transposed=transposed)

        variant = lanes, a.dtype, dtype, transposed, k % 16 == 0, n % 16 == 0
        if self._passed_self_check("grouped_float_matmul", variant, launcher, check):
            b = _dense(b.mT).mT if transposed else _dense(b)
            return grouped.float_matmul(launcher, _dense(a), b, _dense(ends), dtype, tile)
        return _REFERENCE.grouped_float_matmul(a, b, ends, dtype)

    def grouped_outer(
        self, a: Tensor, b: Tensor, ends: Tensor, int8: bool, rotate: bool, dtype: torch.dtype
    ) -> Tensor:
        launcher, m, n = self._launcher_for(a.device), a.shape[1], b.shape[1]
        run = functools.partial(grouped.outer, tiles=tiles.grouped_tiles(launcher.target.arch, a.dtype))
        dtypes = a.dtype, b.dtype, dtype

        def check(launcher: Launcher) -> None:
            shape = 144 + m % 16, 48 + n % 16
            checks.check_grouped_outer(
                functools.partial(run, launcher), shape, dtypes, a.device, int8=int8, rotate=rotate
            )

        variant = dtypes, int8, rotate, m % 16 == 0, n % 16 == 0
        if self._passed_self_check("grouped_outer", variant, launcher, check):
            return run(launcher, _dense(a), _dense(b), _dense(ends), int8, rotate, dtype)
        return _REFERENCE.grouped_outer(a, b, ends, int8, rotate, dtype)

    def record(self, computation: Callable[[Ops], Tensors], inputs: Tensors) -> Recording:
        recorder = Recorder(inputs)
        if not (recorder.device.type == "cpu" if INTERPRETED else private.can_launch_directly()):
            return Recording(computation(self))
        return recorder.finish(computation(self._launching_through(recorder)))

    def _launching_through(self, launcher: Launcher) -> "TritonBackend":
        backend = copy.copy(self)  # It shares the verdicts and the tuning.
        backend._launcher_for = lambda device: launcher
        return backend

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
