import dataclasses

import pytest
import torch

from precision_kit import cli
from precision_kit.cli import audit
from precision_kit.kernels import tiles
from tests.helpers import run_python
from tests.kernels.backends import launcher_on

pytest.importorskip("triton")

KERNELS = "quantize_rows", "absmax", "codes", "dequantize", "gemm", "finish", "adam"
KERNELS += "columns", "grouped_gemm", "grouped_float", "outer_gemm", "outer_float", "few_rows_gemm", "squares"


# Every architecture and every dtype, in 7 of the 18 pairs that the command takes by default.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "dtype"),
    [(80, "bfloat16"), (86, "float32"), (89, "float16"), (90, "bfloat16"), (90, "float32"), (100, "float16"),
     (120, "bfloat16")],
)  # fmt: skip
def test_the_audit_is_clean(capsys, request, arch, dtype):
    if arch in (80, 100) and tiles.triton_version() < (3, 6):
        request.applymarker(pytest.mark.xfail(reason="Triton 3.5 spills a few bytes on sm_80 and sm_100"))
    # The rarer variants are left to the pairs on which they have come nearest to spilling.
    rare = {(86, "float32"): "(?<!ways, )ConvRot 16|one row", (90, "bfloat16"): "ConvRot 16"}.get(
        (arch, dtype), "ConvRot|odd|one row"
    )
    status = cli.main(["audit", "--arch", str(arch), "--dtype", dtype, "--match", f"^(?!.*({rare}))"])
    report = capsys.readouterr().out
    assert status == 0 and "all clean" in report, report
    assert all(f"  {kernel}_kernel" in report for kernel in KERNELS)
    assert all(
        str(tile) in report
        for tile in (*tiles.gemm_tiles(arch), *tiles.row_tiles(arch, getattr(torch, dtype)))
    )


@pytest.mark.slow
def test_bad_kernels_fail_it(capsys, monkeypatch):
    from precision_kit.kernels.triton import gemm, two_pass

    codes, scale = torch.empty(256, 1024, dtype=torch.int8), torch.empty(256)

    launcher = launcher_on(torch.device("cpu"), 1)

    def product(*tile):
        operands = codes, scale, codes, scale, None, torch.float16
        return lambda: gemm.matmul(launcher, *operands, tiles.GemmTile(*tile))

    calls = {
        "spills": product(128, 256, 64, 4, 2, "plain", 2),
        "shared memory": product(64, 64, 256, 4, 6),
        "no async copies": product(16, 32, 64, 2, 1),
        "does not compile": product(16, 24, 64, 2, 2),
        "narrow loads": lambda: two_pass.quantize(
            launcher, torch.empty(64, 65, dtype=torch.float16), True, False
        ),
    }
    monkeypatch.setattr(audit, "_calls", lambda arch, dtype: calls.items())
    assert cli.main(["audit", "--arch", "86", "--dtype", "float16"]) == 1
    report = capsys.readouterr().out
    assert all(any(line.count(fault) == 2 for line in report.splitlines()) for fault in calls), report
    assert "7 kernels: 6 failed" in report


def test_a_gemm_without_int8_tensor_cores_fails_it():
    from precision_kit.kernels.triton import one_pass
    from precision_kit.kernels.triton.compile_only import compile_only

    with compile_only(90) as launches:
        x = torch.empty(2, 64, dtype=torch.bfloat16)
        one_pass.quantize(launcher_on(x.device, 1), x, True, tiles.row_tiles(90, x.dtype)[0])
    assert audit.faults_of(dataclasses.replace(launches[0], kernel="gemm"), 90) == ["no int8 tensor cores"]


@pytest.mark.parametrize(("arch", "instruction"), [(90, "wgmma"), (100, "tcgen05.mma")])
def test_a_large_tile_must_have_the_cards_fastest_instruction(monkeypatch, arch, instruction):
    from precision_kit.kernels.triton.compile_only import compile_only

    with compile_only(89) as launches:  # Its tiles have `mma.sync`.
        dict(audit._calls(89, torch.float16))[str(tiles.gemm_tiles(89)[0])]()
    monkeypatch.setattr(tiles, "triton_version", lambda: (3, 8))
    assert launches[0].tile_rows == 128 and audit.faults_of(launches[0], arch) == [f"no {instruction}"]
    monkeypatch.setattr(tiles, "triton_version", lambda: (3, 6))
    assert bool(audit.faults_of(launches[0], arch)) == (arch == 90)


@pytest.mark.skipif(tiles.triton_version() < (3, 6), reason="needs Gluon")
def test_only_the_gluon_gemm_keeps_a_wgmma_in_flight():
    from precision_kit.kernels.triton.compile_only import compile_only

    calls = dict(audit._calls(90, torch.bfloat16))
    with compile_only(90) as launches:
        for tile in (tiles.HOPPER_TILE, tiles.gemm_tiles(90)[0]):
            calls[str(tile)]()
    gluon, plain = launches
    assert audit.faults_of(gluon, 90) == []
    assert audit.faults_of(dataclasses.replace(plain, kernel=gluon.kernel), 90) == ["no wgmma in flight"]


@pytest.mark.slow
def test_in_several_processes():
    result = run_python(
        "-m",
        "precision_kit",
        "audit",
        "--arch",
        89,
        89,
        "--dtype",
        "float16",
        "--jobs",
        2,
        "--match",
        "norms",
    )
    assert result.stdout.count("sm_89") == 2


@pytest.mark.parametrize(
    "arguments", [["--arch", "75"], ["--dtype", "int8"], ["--jobs", "0"], ["--match", "("]]
)
def test_bad_arguments(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["audit", *arguments])
    assert arguments[1] in capsys.readouterr().err


def test_it_cannot_pass_without_compiling(capsys, monkeypatch):
    assert cli.main(["audit", "--arch", "90", "--jobs", "1", "--match", "no such"]) == 2
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert cli.main(["audit"]) == 2 and "unset TRITON_INTERPRET" in capsys.readouterr().out
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert cli.main(["audit"]) == 2 and "needs Triton" in capsys.readouterr().out
