"""The command as a whole, at tiny sizes. Nothing here asserts a time."""

import contextlib
import importlib.util
import json
import math
import re
import sys
import types

import pytest
import torch

from precision_kit import cli
from precision_kit.cli import bench
from precision_kit.cli.bench import clocks, optimizer_suite, results, sizes, suites, text
from precision_kit.cli.bench.case import Setting
from precision_kit.kernels import reference
from tests.helpers import ROOT

TINY = sizes.Sizes(
    layers=(sizes.Shape(40, 96, 72),),
    blocks=(
        sizes.BlockShape("decoder", 2, 16, 64, 128, 4, 2, decoder=True),
        sizes.BlockShape("encoder", 2, 16, 64, 128, 4, 4, decoder=False),
    ),
    stack=sizes.Stack(64, 1, 32),
    compiled=(),
    experts=(sizes.ExpertsShape("experts", 24, 4, 2, 64, 96),),
)
NO_PEERS = "--skip", "torchao", "bitsandbytes"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command on tiny sizes. Returns its exit status and the file that it wrote."""
    monkeypatch.setattr(bench, "choose_sizes", lambda gpu, quick, shapes: TINY)
    monkeypatch.setattr(bench.gc, "collect", lambda *_: None)  # Slow in a process that holds a test suite.
    monkeypatch.chdir(tmp_path)

    def run(*argv, device="cpu", plot=False):
        with monkeypatch.context() as patch:
            if not plot:
                patch.setattr(bench, "save_plot", lambda *_: False)
            status = cli.main(["bench", "--device", str(device), "--rounds", "2", *argv])
        return status, json.loads((tmp_path / "outputs/bench.json").read_text())

    return run


def statuses(case):
    return {record["name"]: record["status"] for record in case["contenders"]}


@pytest.mark.slow
def test_every_suite_runs_and_is_stored_and_plotted(run, device, tmp_path, capsys):
    has_matplotlib = importlib.util.find_spec("matplotlib") is not None
    status, stored = run(*NO_PEERS, device=device, plot=has_matplotlib)
    printed = capsys.readouterr().out
    assert status == 0, printed
    assert (stored["format"], stored["version"], stored["complete"]) == ("precision_kit.bench", 1, True)
    assert stored["versions"]["torch"] == torch.__version__
    assert stored["hardware"]["name"] in printed
    assert ("CPU figures" in printed) == (device.type == "cpu")
    assert {case["suite"] for case in stored["cases"]} == set(suites.SUITES) - {"tiles", "model"}
    for case in stored["cases"]:
        assert set(statuses(case).values()) == {"ok"}
        assert any(record["library"] == "precision_kit" for record in case["contenders"])
        for record in case["contenders"]:
            assert len(record["samples"]) == 2
            assert (record.get("peak_bytes", 0) > 0) == (case["suite"] == "block")
    if has_matplotlib:
        assert (tmp_path / "outputs/bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_suites_pass_their_checks_in_a_gpus_dtypes(run, monkeypatch, capsys, dtype):
    monkeypatch.setattr(Setting, "on", lambda device: Setting(device, dtype))
    status, _ = run(*NO_PEERS, "--suite", *(set(suites.SUITES) - {"optimizer", "overhead", "model"}))
    assert status == 0, capsys.readouterr().out


def test_torchao_runs_in_int8(run, device):
    pytest.importorskip("torchao")
    _, stored = run("--skip", "bitsandbytes", "--suite", "gemm", "inference", "training", device=device)
    for case in stored["cases"]:
        assert statuses(case)["torchao"] == "ok"
    assert statuses(stored["cases"][-1])["torchao grad_weight"] == "ok"


def test_a_torchao_that_stays_in_float_is_not_timed(run, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("torchao").quantization, "quantize_", lambda *_: None)
    status, stored = run("--skip", "bitsandbytes", "--suite", "training")
    assert (status, statuses(stored["cases"][0])["torchao"]) == (0, "not int8")


def test_bitsandbytes_infers_in_int8(run, device):
    pytest.importorskip("bitsandbytes")
    _, stored = run("--skip", "torchao", "--suite", "inference", device=device)
    assert statuses(stored["cases"][0])["bitsandbytes"] == "ok"


def test_bitsandbytes_trains_in_int8_only_on_its_cuda_path(run, monkeypatch):
    def record():
        return run("--skip", "torchao", "--suite", "training")[1]["cases"][0]["contenders"][-1]

    def double_quant(x, threshold=0.0):  # It has a CUDA kernel only.
        rows, columns = (functions.F.int8_vectorwise_quant(view.contiguous()) for view in (x, x.t()))
        return rows[0], columns[0].t(), rows[1], columns[1], None

    functions = pytest.importorskip("bitsandbytes.autograd._functions")
    assert record()["status"] == "not int8"
    monkeypatch.setattr(functions, "MatMul8bitFp", functions.MatMul8bitLt)
    monkeypatch.setattr(functions.F, "int8_double_quant", double_quant)
    # The output and the input's gradient pass. 0.50 gives its weight gradient's row codes column scales.
    found = record()
    assert found["status"] == "ok" or found["reason"].startswith("result 2 is off")


@pytest.mark.slow
def test_compiled_contenders_join_at_the_sizes_that_ask_for_them(run, monkeypatch):
    pytest.importorskip("torchao")
    asking = TINY._replace(blocks=TINY.blocks[:1], compiled=TINY.layers + TINY.blocks)
    monkeypatch.setattr(bench, "choose_sizes", lambda *_: asking)
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, options, **kwargs: real(f, backend="eager", **kwargs))
    status, stored = run("--skip", "bitsandbytes", "--suite", "inference", "training", "block")
    compiled = [[s for name, s in statuses(case).items() if "compiled" in name] for case in stored["cases"]]
    assert (status, compiled) == (0, [["ok"], ["ok"] * 2, ["ok"] * 5])


def test_missing_packages_are_listed_and_the_run_goes_on(run, monkeypatch, tmp_path, capsys):
    class Missing:
        @staticmethod
        def find_spec(name, path=None, target=None):
            if name in absent:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    absent = "torchao", "bitsandbytes", "matplotlib"
    for name in [name for name in sys.modules if name.partition(".")[0] in absent]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "meta_path", [Missing, *sys.meta_path])
    (tmp_path / "outputs").mkdir()
    (tmp_path / "outputs/bench.png").write_text("from another run")
    status, stored = run("--suite", "gemm", "inference", plot=True)
    assert status == 0
    assert [list(statuses(case).values()) for case in stored["cases"]] == [
        ["ok", "ok", "ok", "missing"],
        ["ok", "ok", "missing", "missing", "ok", "ok"],
    ]
    assert "No plot" in capsys.readouterr().out
    assert not (tmp_path / "outputs/bench.png").exists()


def _without_last_scale(real):
    return lambda product, a, b, *rest: real(product, torch.cat([a[:-1], a[-1:] * 0]), b, *rest)


def _without_bias(real):
    return lambda product, a, b, bias: real(product, a, b, None)


@pytest.mark.parametrize(
    ("suite", "function", "fault"),
    [
        ("gemm", "rescale", _without_last_scale),
        ("quantize", "rotation_matrix", lambda real: lambda *arguments: real(*arguments).t()),
        ("inference", "rescale", _without_bias),
        ("training", "rescale", _without_last_scale),
        ("block", "rescale", _without_last_scale),
        ("decoding", "rescale", _without_last_scale),
        ("experts", "rescale", _without_last_scale),
    ],
)
def test_a_wrong_kernel_fails_the_run_and_is_not_timed(run, monkeypatch, capsys, suite, function, fault):
    monkeypatch.setenv("PRECISION_KIT_BACKEND", "reference")
    monkeypatch.setattr(reference, function, fault(getattr(reference, function)))
    status, stored = run(*NO_PEERS, "--suite", "optimizer", suite)
    ours = stored["cases"][-1]["contenders"][1]
    assert (status, ours["status"]) == (1, "wrong result")
    assert "samples" not in ours
    assert f"FAILED: {suite}" in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["no clip", "skips after the first step", "clip does nothing"])
def test_a_wrong_optimizer_fails_the_run(run, monkeypatch, fault):
    amp = optimizer_suite.AmpOptimizer
    if fault == "no clip":
        monkeypatch.setattr(optimizer_suite, "AmpOptimizer", lambda inner, **_: amp(inner))
    elif fault == "clip does nothing":
        real = optimizer_suite.clip_grad_norm_
        monkeypatch.setattr(optimizer_suite, "clip_grad_norm_", lambda params, _: real(params, None))
    else:
        step = amp.step
        monkeypatch.setattr(amp, "step", lambda self: self.state or step(self))
    status, stored = run("--suite", "optimizer")
    found = [case["contenders"][1]["status"] for case in stored["cases"]]
    steps, clip = ("ok", "wrong result") if fault == "clip does nothing" else ("wrong result", "ok")
    assert (status, found) == (1, [steps, steps, "ok", clip, "ok"])  # The last needs no clipping.


def test_a_compact_adamw_that_skips_steps_fails_the_run(run, monkeypatch):
    step = optimizer_suite.CompactAdamW.step
    monkeypatch.setattr(optimizer_suite.CompactAdamW, "step", lambda self: self.state or step(self))
    status, stored = run("--suite", "optimizer")
    assert (status, statuses(stored["cases"][2])) == (1, {"AdamW": "ok", "CompactAdamW": "wrong result"})


def test_an_interrupted_run_keeps_its_results(run, monkeypatch, tmp_path):
    on_disk = []

    def interrupt(*_):
        on_disk.append(json.loads((tmp_path / "outputs/bench.json").read_text()))
        raise KeyboardInterrupt

    monkeypatch.setitem(suites.SUITES, "block", suites.Suite("Block", interrupt))
    status, stored = run(*NO_PEERS, "--suite", "gemm", "block")
    assert status == 130
    for found in (stored, *on_disk):
        assert not found["complete"]
        assert [statuses(case)["int8"] for case in found["cases"]] == ["ok"]


def test_a_resumed_run_measures_only_what_is_missing(run, monkeypatch, capsys):
    first = run(*NO_PEERS, "--resume", "--suite", "gemm")[1]["cases"]
    cases = run(*NO_PEERS, "--resume", "--suite", "gemm", "tiles")[1]["cases"]
    assert cases[:1] == first and statuses(cases[1])["reference"] == "ok"
    cases = run("--skip", "bitsandbytes", "--resume", "--suite", "gemm")[1]["cases"]  # It skips less.
    assert [case["suite"] for case in cases] == ["tiles", "gemm"] and "torchao" in statuses(cases[1])
    monkeypatch.setattr(results, "_cpu_name", lambda: "another CPU")
    with pytest.raises(SystemExit, match="2"):
        run("--resume")
    assert "another CPU: leave out --resume" in capsys.readouterr().err


def test_no_case_starts_after_the_time_limit(run, monkeypatch, capsys):
    ticks = iter([0, 4, 6])
    monkeypatch.setattr(bench, "time", types.SimpleNamespace(monotonic=lambda: next(ticks)))
    status, stored = run(*NO_PEERS, "--time-limit", "5")
    assert (status, len(stored["cases"]), stored["complete"]) == (0, 1, False)
    assert "5 seconds were up" in capsys.readouterr().out


def test_a_fault_that_kills_the_device_stops_the_run(run, monkeypatch, capsys):
    monkeypatch.setattr(clocks.CpuClock, "is_alive", lambda self: False)
    status, stored = run(*NO_PEERS)
    assert (status, len(stored["cases"]), stored["complete"]) == (1, 1, False)
    assert "--skip" in capsys.readouterr().out


def test_a_run_that_measures_nothing_fails(run, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Setting, "randn", too_large)
    status, stored = run("--suite", "gemm")
    assert (status, stored["cases"][0]["status"]) == (1, "out of memory")


def test_show_prints_a_stored_run_again(run, capsys, monkeypatch):
    run(*NO_PEERS, "--suite", "gemm", "quantize")
    first = capsys.readouterr().out
    monkeypatch.setattr(bench, "measure", None)
    assert run("--show", "outputs/bench.json")[0] == 0
    assert capsys.readouterr().out + "Results: outputs/bench.json\n" == first


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--shape", "4x64"], "no shape"),
        (["--shape", "0x64x64"], "no shape"),
        (["--shape", "4x64x1"], "32 or more"),
        (["--rounds", "0"], "above 0"),
        (["--time-limit", "-3"], "above 0"),
        (["--device", "cuda:99"], "use cpu"),
        (["--suite", "all"], "invalid choice"),
        (["--output", "other.json"], "other.json"),
        (["--show", "absent.json"], "absent.json"),
        (["--show", "other.json"], "no benchmark results"),
        (["--show", "later.json"], "upgrade"),
    ],
)
def test_bad_arguments_are_explained(run, tmp_path, capsys, argv, message):
    (tmp_path / "other.json").write_text("[1")
    (tmp_path / "later.json").write_text(json.dumps({"format": "precision_kit.bench", "version": 2}))
    with pytest.raises(SystemExit, match="2"):
        run(*argv)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "outputs/bench.json").exists()


def targets_of(gpu, quick):
    setting = Setting(torch.device("cuda" if gpu else "cpu"), torch.bfloat16 if gpu else torch.float32)
    chosen = sizes.choose_sizes(gpu, quick)
    cases = [(name, case) for name, suite in suites.SUITES.items() for case in suite.cases(setting, chosen)]
    return {(name, target.ratio, target.hardware) for name, case in cases for target in case.targets}


@pytest.mark.parametrize("quick", [False, True])
def test_each_size_set_reaches_its_targets(monkeypatch, quick):
    for has_vnni, ratios in (False, {0.5}), (True, {1, 3} if quick else {1, 1.5, 3}):
        monkeypatch.setattr("precision_kit.kernels.onednn.is_fast", lambda fast=has_vnni: fast)
        assert {ratio for suite, ratio, _ in targets_of(False, quick) if suite == "inference"} == ratios
    assert ("optimizer", 1.2, "CPU") in targets_of(False, quick)
    expected = {("gemm", 1.85), ("quantize", 0.85), ("inference", 1.75), ("optimizer", 1.28)}
    expected |= {("training", 1.35), ("training", 1.55), ("training", 1.05)}
    expected |= {("decoding", 1.8), ("prefill", 1.55), ("block", 1.4)}
    expected |= {(suite, 1) for suite in ("decoding", "prefill", "block")}
    assert targets_of(True, quick) == {(*target, "H100") for target in expected}
    assert sizes.GPU_TARGET in sizes.choose_sizes(True, quick).compiled


def test_sizes():
    assert round(sum(map(math.prod, sizes.CPU_STACK.shapes)) / 1e6) == 30
    assert {shape.tokens for shape in sizes.choose_sizes(True, False).layers} >= {1, 16384}
    own = sizes.Shape(3, 64, 64)
    assert sizes.choose_sizes(True, False, (own, own)).layers == (own,)


@pytest.mark.parametrize(
    ("name", "ratio", "ending"),
    [("NVIDIA H100 80GB HBM3", 1.7, "met"), ("NVIDIA H100 NVL", 1.6, "MISSED"), ("NVIDIA A10", 1.7, "1.65x")],
)
def test_a_gpu_is_named_and_only_an_h100_gets_a_verdict(monkeypatch, name, ratio, ending):
    gpu = types.SimpleNamespace(name=name, major=9, minor=0, multi_processor_count=132, total_memory=2**36)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(results.kernels, "int8_backend_for", lambda device: "triton")
    stored = results.new_results(Setting(torch.device("cuda:0"), torch.bfloat16), [])
    measured = dict.fromkeys(["median", "low", "high"], ratio)
    target = {"contender": "int8", "against": "bf16", "ratio": 1.65, "hardware": "H100", "measured": measured}
    case = {"suite": "gemm", "case": "a", "status": "ok", "contenders": [], "targets": [target]}
    stored = json.loads(json.dumps({**stored, "complete": True, "cases": [case]}))
    assert text.heading(stored).startswith(f"{name}, compute capability 9.0, int8 backend: triton")
    assert text.summary(stored).endswith(ending)


def test_a_gpu_run_has_its_own_device_clock_and_sizes(monkeypatch):
    log = []

    def cases(setting, chosen):
        log.append(chosen.layers[0])
        return iter(())

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext(log.append(device)))
    monkeypatch.setattr(bench, "CudaClock", log.append)
    monkeypatch.setattr(bench, "hopper_trial_report", lambda device: log.append(f"trial on {device}"))
    monkeypatch.setitem(suites.SUITES, "gemm", suites.Suite("GEMM", cases))
    args = bench._parser().parse_args(["--device", "cuda:1", "--suite", "gemm"])
    assert bench._run_cases(args, Setting(args.device, torch.bfloat16), {}) is None
    assert log == ["trial on cuda:1", torch.device("cuda:1"), torch.device("cuda:1"), sizes.GPU_TARGET]


@pytest.mark.parametrize(("capability", "baseline"), [((7, 5), "fp16"), ((8, 0), "bf16")])
def test_the_baseline_is_a_dtype_that_the_gpu_has(monkeypatch, capability, baseline):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert Setting.on(torch.device("cuda:0")).baseline == baseline


def test_the_manuals_commands_parse():
    commands = re.findall(r"^precision-kit bench([^#\n]*)", (ROOT / "docs/performance.md").read_text(), re.M)
    assert commands
    for command in commands:
        bench._parser().parse_args(command.split())
