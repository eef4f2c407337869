"""`precision-kit audit`: compile every kernel for each architecture, and judge what the compiler made."""

import argparse
import concurrent.futures
import functools
import importlib.util
import itertools
import multiprocessing
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from precision_kit._tensors import HALF_DTYPES
from precision_kit.kernels import BLOCK, FLOAT_DTYPES, adam, tiles

if TYPE_CHECKING:
    from precision_kit.kernels.triton.compile_only import Compiled

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}

_INT8_TENSOR_CORES = re.compile(r"mma\S*(\.s8\.s8|kind::i8)")
_ASYNC_COPY = re.compile(r"cp\.async\.(cg|bulk\.tensor)")  # 16 bytes a thread, or TMA.
_WIDE_LOAD = re.compile(r"cp\.async\.cg|ld\.global\S*\.(v4\.b32|v2\.b64)")
_SUBWORD_LOAD = re.compile(r"ld\.global\S*\.b(8|16)\b")
_WGMMA_THEN_WAIT = re.compile(r"IGMMA.*?DEPBAR\.LE gsb0, 0x(\w+)", re.DOTALL)  # How many may stay in flight.

_FOUR_ELEMENT_LOAD = re.compile(r"ld\.global\S*\.v(4\.b32|2\.b32|4\.b16)")
_ADAM_ARRAYS = 5  # The gradient, the weight, the master and two moments.


class Finding(NamedTuple):
    """One line of the report."""

    kernel: str
    variant: str
    registers: int | None
    shared_bytes: int | None
    faults: list[str]


def keeps_a_wgmma_in_flight(sass: str) -> bool:
    """Whether the first wait after each int8 `wgmma` lets it run on.

    This reads the machine code, because the assembler may wait where the PTX does not.
    """
    waits = _WGMMA_THEN_WAIT.findall(sass)
    return bool(waits) and all(int(allowed, 16) > 0 for allowed in waits)


def _has_narrow_loads(launch: "Compiled") -> bool:
    """Whether a kernel reads its matrix less than 16 bytes at a time. Scales and biases may come singly."""
    only_small_copies = "cp.async.ca" in launch.ptx and "cp.async.cg" not in launch.ptx
    narrow = only_small_copies or _SUBWORD_LOAD.search(launch.ptx) is not None
    return not _WIDE_LOAD.search(launch.ptx) or (narrow and "finish" not in launch.kernel)


def faults_of(launch: "Compiled", arch: int) -> list[str]:
    """What would make a compiled kernel slow on `sm_<arch>`, or keep it from launching."""
    faults = []
    if launch.spill_bytes:
        faults.append(f"spills {launch.spill_bytes} bytes")
    if launch.shared_bytes > tiles.SHARED_MEMORY[arch]:
        faults.append(f"needs more than the {tiles.SHARED_MEMORY[arch]} bytes of shared memory")
    if "gemm" in launch.kernel:
        if not _INT8_TENSOR_CORES.search(launch.ptx):
            faults.append("no int8 tensor cores")
        if not _ASYNC_COPY.search(launch.ptx):
            faults.append("no async copies")
        if "hopper" in launch.kernel and not keeps_a_wgmma_in_flight(launch.sass()):
            faults.append("no wgmma in flight")
    elif "adam" in launch.kernel:  # Its second loop, for tails and odd addresses, must load narrowly.
        if len(_FOUR_ELEMENT_LOAD.findall(launch.ptx)) < _ADAM_ARRAYS:
            faults.append("narrow loads")
    elif "zero" not in launch.kernel and _has_narrow_loads(launch):
        faults.append("narrow loads")
    return faults


def _calls(arch: int, dtype: torch.dtype) -> Iterator[tuple[str, Callable[[], object]]]:
    """Every shipped configuration, as a call of the launcher that the layers use."""
    from precision_kit.kernels.triton import grouped, one_pass, two_pass
    from precision_kit.kernels.triton.gemm_choice import product_of
    from precision_kit.kernels.triton.launcher import Launcher, Target

    launcher = Launcher(torch.device("cpu"), Target(arch, 128))

    def call(launch: Callable[..., object], *arguments: object) -> Callable[[], object]:
        return functools.partial(launch, launcher, *arguments)

    for row_tile in tiles.row_tiles(arch, dtype):
        x = torch.empty(2, row_tile.blocks * BLOCK, dtype=dtype)
        yield str(row_tile), call(one_pass.quantize, x, True, row_tile)
    for row_tile in tiles.row_tiles(arch, dtype, scaled=True):
        x = torch.empty(2, row_tile.blocks * BLOCK, dtype=dtype)
        yield f"{row_tile}, scaled", call(one_pass.quantize, x, True, row_tile, torch.empty(x.shape[1]))
    x = torch.empty(256, 1024, dtype=dtype)
    codes, bias = (torch.empty(256, 1024, dtype=torch.int8), torch.empty(256)), torch.empty(256, dtype=dtype)
    yield "by row", call(two_pass.quantize, x, True, False)
    yield "by row, scaled", call(two_pass.quantize, x, True, False, torch.empty(1024))
    yield "by column", call(two_pass.quantize, x.t(), True, False)
    yield "both ways", call(two_pass.quantize_both, x, True, False)
    yield "both ways, with sums", call(two_pass.quantize_both, x, True, True)
    yield "both ways, transposed", call(two_pass.quantize_both, x.t(), True, False)
    yield "from codes", call(two_pass.transpose_codes, *codes, 1024, True, False, dtype)
    yield "", call(one_pass.dequantize, *codes, 1024, True, dtype)
    for tile in tiles.gemm_tiles(arch):
        yield str(tile), call(product_of(tile), *codes, *codes, bias, dtype)
    # `dtype` is the gradient's. In fp32, it may belong to either kind of half weight.
    for weight, amsgrad in itertools.product(
        HALF_DTYPES if dtype == torch.float32 else [dtype], (False, True)
    ):
        batches = adam.sample_batches(adam.Variant(weight, dtype, amsgrad), launcher.device)[:1]
        update = functools.partial(adam.update, batches, None, torch.tensor(False), launcher)
        yield f"{str(weight).removeprefix('torch.')} weights{', amsgrad' * amsgrad}", update

    ends, group_tiles = torch.empty(4, dtype=torch.int32), tiles.grouped_tiles(arch, dtype)
    yield "by group", call(grouped.quantize_columns, x, None, 4, 1024, True, False, dtype)
    yield "by group, from codes", call(grouped.quantize_columns, *codes, 4, 1024, True, False, dtype)
    for tile in group_tiles.rows:
        yield (
            f"by group, {tile}".replace(" plain", ""),
            call(grouped.matmul, *codes, *codes, bias, ends, dtype, tile),
        )
    stack = torch.empty(4, 1024, 1024, dtype=dtype)
    for variant, matrices in (("by group", stack), ("by group, transposed", stack.mT)):
        yield variant, call(grouped.float_matmul, x, matrices, ends, dtype, group_tiles.floats)
    for int8 in (False, True):
        yield "by group", call(grouped.outer, x, x, ends, int8, True, torch.float32, group_tiles)


def audit(arch: int, dtype: torch.dtype) -> list[Finding]:
    """Compile and judge every kernel for one architecture and one dtype of input and output."""
    from precision_kit.kernels.triton.compile_only import compile_only
    from precision_kit.kernels.tuning import failure_of

    findings, seen = [], set()
    for variant, call in _calls(arch, dtype):
        with compile_only(arch) as launches:
            failure = failure_of(call)
        for launch in launches:
            if launch not in seen:
                seen.add(launch)
                usage = launch.registers, launch.shared_bytes
                findings.append(Finding(launch.kernel, variant, *usage, faults_of(launch, arch)))
        if failure:
            findings.append(Finding("?", variant, None, None, [f"does not compile: {failure}"]))
    return findings


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="precision-kit audit",
        description="Compile every kernel in every shipped configuration, without a GPU. Fails on a spill, "
        "too much shared memory, a GEMM without int8 tensor cores or async copies, narrow loads, or a "
        "Gluon GEMM that leaves no wgmma in flight.",
    )
    archs = list(tiles.SHARED_MEMORY)
    parser.add_argument("--arch", nargs="+", type=int, choices=archs, default=archs, help="default: all")
    parser.add_argument(
        "--dtype", nargs="+", choices=list(_DTYPES), default=list(_DTYPES), help="default: all"
    )
    parser.add_argument(
        "--jobs", type=int, default=min(os.cpu_count() or 1, 6), help="processes to compile in"
    )
    arguments = parser.parse_args(argv)
    if arguments.jobs < 1:
        parser.error(f"--jobs is {arguments.jobs}: it must be 1 or more")
    return arguments


def _results(cases: list[tuple[int, torch.dtype]], jobs: int) -> Iterator[list[Finding]]:
    if jobs == 1 or len(cases) == 1:
        yield from (audit(*case) for case in cases)
        return
    with concurrent.futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(audit, *zip(*cases, strict=True))


def main(argv: Sequence[str]) -> int:
    """Print the audit. The status is 0 if it is clean, 1 if not, and 2 if it cannot run."""
    arguments = _parse(argv)
    if importlib.util.find_spec("triton") is None:
        print("The audit needs Triton, which comes with CUDA builds of torch: pip install triton")
        return 2
    import triton

    if triton.knobs.runtime.interpret:
        print("The audit compiles kernels, and the interpreter does not: unset TRITON_INTERPRET.")
        return 2

    cases = [(arch, _DTYPES[name]) for arch in arguments.arch for name in arguments.dtype]
    print(f"Triton {triton.__version__}. Kernels are compiled, not run.")
    total = failed = 0
    for (arch, dtype), findings in zip(cases, _results(cases, arguments.jobs), strict=True):
        print(f"\n{f'sm_{arch}, {dtype}':<52}{'registers':>10}{'shared':>8}")
        for finding in findings:
            verdict = "FAIL: " + "; ".join(finding.faults) if finding.faults else "ok"
            usage = f"{finding.registers or 0:>10}{finding.shared_bytes or 0:>8}"
            print(f"  {finding.kernel:<22}{finding.variant:<28}{usage}  {verdict}", flush=True)
        total += len(findings)
        failed += sum(bool(finding.faults) for finding in findings)
    print(f"\n{total} kernels: {f'{failed} failed' if failed else 'all clean'}.")
    return 1 if failed else 0
