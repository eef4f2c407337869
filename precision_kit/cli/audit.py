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
from precision_kit.kernels import BLOCK, FLOAT_DTYPES, adam, compact, tiles

if TYPE_CHECKING:
    from precision_kit.kernels.triton.compile_only import Compiled

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}

_INT8_TENSOR_CORES = re.compile(r"\S*mma\S*(\.s8\.s8|kind::i8)")
_ASYNC_COPY = re.compile(r"cp\.async\.(cg|bulk\.tensor)")  # 16 bytes a thread, or TMA.
_WIDE_LOAD = re.compile(r"cp\.async\.cg|ld\.global\S*\.(v4\.b32|v2\.b64)")
_SUBWORD_LOAD = re.compile(r"ld\.global\S*\.b(8|16)\b")
_WGMMA_THEN_WAIT = re.compile(r"IGMMA.*?DEPBAR\.LE gsb0, 0x(\w+)", re.DOTALL)  # How many may stay in flight.

_FOUR_ELEMENT_LOAD = re.compile(r"ld\.global\S*\.v(4\.b32|2\.b32|4\.b16)")
_ADAM_ARRAYS = 5  # The gradient, the weight, the master and two moments.
_EIGHT_BYTE_LOAD = re.compile(r"ld\.global\S*\.v[24]\.b32")
_COMPACT_ARRAYS = 5  # The gradient, the weight and three codes. An fp32 weight has two loads and no residual.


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


def _fastest_int8(arch: int) -> str | None:
    """The instruction that a tile of 64 rows or more must use, where this Triton has one above `mma.sync`."""
    if arch == 100 and tiles.triton_version() >= tiles.TRITON_FOR_SM_100:
        return "tcgen05.mma"
    return "wgmma" if arch == 90 else None


def faults_of(launch: "Compiled", arch: int) -> list[str]:
    """What would make a compiled kernel slow on `sm_<arch>`, or keep it from launching."""
    faults = []
    if launch.spill_bytes:
        faults.append(f"spills {launch.spill_bytes} bytes")
    if launch.shared_bytes > tiles.SHARED_MEMORY[arch]:
        faults.append(f"needs more than the {tiles.SHARED_MEMORY[arch]} bytes of shared memory")
    if "gemm" in launch.kernel:
        if not (int8 := _INT8_TENSOR_CORES.search(launch.ptx)):
            faults.append("no int8 tensor cores")
        elif (fastest := _fastest_int8(arch)) and launch.tile_rows >= 64 and fastest not in int8[0]:
            faults.append(f"no {fastest}")
        if not _ASYNC_COPY.search(launch.ptx):
            faults.append("no async copies")
        if "hopper" in launch.kernel and not keeps_a_wgmma_in_flight(launch.sass()):
            faults.append("no wgmma in flight")
    elif "compact" in launch.kernel:
        if len(_EIGHT_BYTE_LOAD.findall(launch.ptx)) < _COMPACT_ARRAYS:
            faults.append("narrow loads")
    elif launch.kernel == "squares_kernel":  # It too has a second loop.
        if not _WIDE_LOAD.search(launch.ptx):
            faults.append("narrow loads")
    elif "adam" in launch.kernel:  # Its second loop, for tails and odd addresses, must load narrowly.
        if len(_FOUR_ELEMENT_LOAD.findall(launch.ptx)) < _ADAM_ARRAYS:
            faults.append("narrow loads")
    elif launch.kernel not in ("zero_kernel", "roots_kernel") and _has_narrow_loads(launch):
        faults.append("narrow loads")
    return faults


def _calls(arch: int, dtype: torch.dtype) -> Iterator[tuple[str, Callable[[], object]]]:
    """Every shipped configuration, as a call of the launcher that the layers use."""
    from precision_kit.kernels.triton import compact as compact_kernel
    from precision_kit.kernels.triton import few_rows, grouped, norms, one_pass, two_pass
    from precision_kit.kernels.triton.gemm_choice import product_of
    from precision_kit.kernels.triton.launcher import Launcher, Target

    launcher = Launcher(torch.device("cpu"), Target(arch, 128))

    def call(launch: Callable[..., object], *arguments: object) -> Callable[[], object]:
        return functools.partial(launch, launcher, *arguments)

    for row_tile in tiles.row_tiles(arch, dtype):
        x = torch.empty(2, row_tile.blocks * BLOCK, dtype=dtype)
        yield str(row_tile), call(one_pass.quantize, x, True, row_tile)
        if row_tile.rows > 1 and row_tile.fewest_rows == 1:
            yield f"{row_tile}, one row", call(one_pass.quantize, x, True, row_tile._replace(rows=1))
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
    yield "by row", call(one_pass.dequantize, *codes, 1024, True, dtype)
    for group in (16, 256):  # ConvRot. A group of 64 differs from one of 16 only in its matrix.
        for row_tile in tiles.row_tiles(arch, dtype) if group > BLOCK else ():
            rows = torch.empty(2, row_tile.blocks * BLOCK, dtype=dtype)
            yield f"{row_tile}, ConvRot {group}", call(one_pass.quantize, rows, group, row_tile)
        yield f"by row, ConvRot {group}", call(two_pass.quantize, x, group, False)
        yield f"both ways, ConvRot {group}", call(two_pass.quantize_both, x, group, False)
        yield (
            f"from codes, ConvRot {group}",
            call(two_pass.transpose_codes, *codes, 1024, group, False, dtype),
        )
        yield f"ConvRot {group}", call(one_pass.dequantize, *codes, 1024, group, dtype)
    for tile in tiles.gemm_tiles(arch):
        yield str(tile), call(product_of(tile), *codes, *codes, bias, dtype)
    first, *others = tiles.few_rows_tiles(arch)
    for tile, rotate, scaled in [
        *((tile, 1, False) for tile in (first, *others)),
        (first, 1, True),
        (first, 256, False),
    ]:
        operands = x[:1], rotate, torch.empty(1024) if scaled else None, *codes, bias, dtype, tile
        yield (
            f"few rows, {str(tile).split()[1]}{', scaled' * scaled}{', ConvRot' * (rotate > 1)}",
            call(few_rows.quantize_matmul, *operands),
        )
    yield "norms", call(norms.l2_norms, [x])
    # `dtype` is the gradient's. In fp32, it may belong to either kind of half weight.
    for weight, amsgrad in itertools.product(
        HALF_DTYPES if dtype == torch.float32 else [dtype], (False, True)
    ):
        batches = adam.sample_batches(adam.Variant(weight, dtype, amsgrad), launcher.device)[:1]
        update = functools.partial(adam.update, batches, None, torch.tensor(False), launcher)
        yield f"{str(weight).removeprefix('torch.')} weights{', amsgrad' * amsgrad}", update
    for weight in FLOAT_DTYPES if dtype == torch.float32 else [dtype]:
        scalars = torch.ones(()), torch.tensor(False)
        step = call(compact_kernel.launch, compact.sample_batches(weight, dtype, launcher.device), *scalars)
        yield f"{str(weight).removeprefix('torch.')} weights", step

    ends, group_tiles = torch.empty(4, dtype=torch.int32), tiles.grouped_tiles(arch, dtype)
    yield "by group", call(grouped.quantize_columns, x, None, 4, 1024, True, False, dtype)
    yield "by group, from codes", call(grouped.quantize_columns, *codes, 4, 1024, True, False, dtype)
    for tile in group_tiles.rows:
        name = str(tile).removeprefix("plain ")
        yield f"by group, {name}", call(grouped.matmul, *codes, *codes, bias, ends, dtype, tile)
        # Experts of a width that 16 does not divide take other code, which needs more registers.
        odd = codes[0][:60], codes[1][:60], bias[:60], ends, dtype, tile, torch.empty(256, dtype=torch.int64)
        yield f"gathered, odd, {name}", call(grouped.matmul, *codes, *odd)
    stack = torch.empty(4, 1024, 1024, dtype=dtype)
    for variant, matrices in (("by group", stack), ("by group, transposed", stack.mT)):
        yield variant, call(grouped.float_matmul, x, matrices, ends, dtype, group_tiles.floats)
    for int8 in (False, True):
        yield "by group", call(grouped.outer, x, x, ends, int8, True, torch.float32, group_tiles)


def audit(arch: int, dtype: torch.dtype, pattern: str = "") -> list[Finding]:
    """Compile and judge every kernel for one architecture and dtype, if its variant matches `pattern`."""
    from precision_kit.kernels.triton.compile_only import compile_only
    from precision_kit.kernels.tuning import failure_of

    findings, seen = [], set()
    for variant, call in _calls(arch, dtype):
        if not re.search(pattern, variant):
            continue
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
        "too much shared memory, a GEMM without the fastest int8 instruction or async copies, narrow "
        "loads, or a Gluon GEMM that leaves no wgmma in flight.",
    )
    archs = list(tiles.SHARED_MEMORY)
    parser.add_argument("--arch", nargs="+", type=int, choices=archs, default=archs, help="default: all")
    parser.add_argument(
        "--dtype", nargs="+", choices=list(_DTYPES), default=list(_DTYPES), help="default: all"
    )
    parser.add_argument("--match", default="", metavar="REGEX", help="only the variants that match")
    parser.add_argument(
        "--jobs", type=int, default=min(os.cpu_count() or 1, 6), help="processes to compile in"
    )
    arguments = parser.parse_args(argv)
    if arguments.jobs < 1:
        parser.error(f"--jobs is {arguments.jobs}: it must be 1 or more")
    try:
        re.compile(arguments.match)
    except re.error as error:
        parser.error(f"--match is {arguments.match!r}, which is no regular expression: {error}")
    return arguments


def _results(cases: list[tuple[int, torch.dtype, str]], jobs: int) -> Iterator[list[Finding]]:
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

    cases = [(arch, _DTYPES[name], arguments.match) for arch in arguments.arch for name in arguments.dtype]
    print(f"Triton {triton.__version__}. Kernels are compiled, not run.")
    total = failed = 0
    for (arch, dtype, _), findings in zip(cases, _results(cases, arguments.jobs), strict=True):
        print(f"\n{f'sm_{arch}, {dtype}':<64}{'registers':>10}{'shared':>8}")
        for finding in findings:
            verdict = "FAIL: " + "; ".join(finding.faults) if finding.faults else "ok"
            usage = f"{finding.registers or 0:>10}{finding.shared_bytes or 0:>8}"
            print(f"  {finding.kernel:<22}{finding.variant:<40}{usage}  {verdict}", flush=True)
        total += len(findings)
        failed += sum(bool(finding.faults) for finding in findings)
    if not total:
        print(f"\nNo variant matches {arguments.match!r}.")
        return 2
    print(f"\n{total} kernels: {f'{failed} failed' if failed else 'all clean'}.")
    return 1 if failed else 0
