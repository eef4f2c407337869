"""scripts/gpu_check.sh, in its CPU form and with stand-ins for its steps."""

import functools
import json
import os
import re
import runpy
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch

from precision_kit.cli import bench
from precision_kit.cli.bench import sizes
from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.slow

# What a machine that was set up for torch alone is likely to lack.
ABSENT = "bitsandbytes", "open_clip", "open_clip_train", "torchao", "torchdata", "trl", "lightning"
ABSENT += "onnx", "onnxruntime", "onnxscript", "build", "mkdocs", "sklearn"


def check(folder, *arguments, **env):
    command = [ROOT / "scripts" / "gpu_check.sh", *arguments]
    env = {**os.environ, "PYTEST_ADDOPTS": "", **env}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)


def outcomes(out):
    return re.findall(r"^(\w+/\w+): (.+) after", (out / "summary.txt").read_text(), re.MULTILINE)


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


def test_the_first_stage_needs_no_peer(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))")
    env = {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    result, out = check(tmp_path, "out", "first", **env), tmp_path / "out"
    assert result.returncode == 0, result.stdout + result.stderr
    assert [name for name, _ in outcomes(out)] == ["first/gluon", "first/sample", "first/headline"]
    assert result.stdout.startswith("No GPU") and "The Gluon GEMM is not for this device" in result.stdout
    assert "passed tests/kernels/test_grouped.py" in (out / "journal.txt").read_text()
    assert json.loads((out / "bench.json").read_text())["cases"][0]["suite"] == "gemm"
    assert len(list(out.iterdir())) <= 8

    (out / "summary.txt").write_text("GPU: another card\n")
    result = check(tmp_path, "out", **env)
    assert result.returncode == 2 and "give a new OUTDIR" in result.stderr


@pytest.fixture
def stages():
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "scripts" / "gpu_stages.py")))


@pytest.mark.parametrize("gpu", [False, True])
def test_the_steps_name_what_exists(stages, tmp_path, gpu):
    steps = stages.steps_for(gpu, tmp_path, tmp_path)
    assert tuple(dict.fromkeys(step.stage for step in steps)) == stages.STAGES
    assert sum(step.seconds + stages.GRACE_SECONDS for step in steps if step.stage == "first") <= 170
    suites = set()
    for command in filter(None, (step.command for step in steps)):
        assert all((ROOT / word).exists() for word in command if word.startswith(("tests/", "scripts/")))
        if "bench" in command:
            suites.update(bench._parser().parse_args(command[command.index("bench") + 1 :]).suite)
    assert suites == set(bench.SUITES) - {"model"}


def test_a_hang_costs_one_step_and_a_later_call_goes_on_elsewhere(stages, tmp_path):
    def step(name, code, seconds=60):
        return stages.Step(name, ["sh", "-c", f"cd {tmp_path}; echo {name} >> turns; {code}"], "log", seconds)

    def call(cache, seconds, *named):
        state = stages.Check(tmp_path, tmp_path / cache)
        return stages.go_on(state, steps, named, time.monotonic() + seconds)

    steps = [
        step("first/tunes", "mkdir -p one/tuning-v1; echo '{\"choice\": 7}' > one/tuning-v1/a.json"),
        step("tests/hangs", "sleep 60 & echo $! > pid; wait", 0.5),
        step("bench/slow", "test -e two || sleep 60"),
        step("tiles/reads", "grep -q 7 two/tuning-v1/a.json"),
    ]
    assert call("one", 3) == stages.UNFINISHED
    assert not is_running(int((tmp_path / "pid").read_text()))
    assert call("two", 60) == 1 and call("two", 60, "first", "tiles") == 0
    assert outcomes(tmp_path) == [
        ("first/tunes", "passed"),
        ("tests/hangs", "ran out of time"),
        ("bench/slow", "stopped"),
        ("bench/slow", "passed"),
        ("tiles/reads", "passed"),
    ]
    assert len((tmp_path / "turns").read_text().split()) == 5


def test_calls_that_name_a_stage_get_past_its_hangs(stages, tmp_path):
    steps = [stages.Step(f"bench/hang{i}", ["sleep", "60"], "log", 0.3) for i in range(2)]
    steps.append(stages.Step("bench/last", ["true"], "log"))
    state = stages.Check(tmp_path, tmp_path / "cache")
    statuses = [stages.go_on(state, steps, ["bench"], time.monotonic() + 0.55) for _ in range(4)]
    assert statuses[0] == stages.UNFINISHED and statuses[-1] == 1
    assert list(state.outcomes().values()) == [stages.TOO_LONG, stages.TOO_LONG, stages.PASSED]


def test_a_lost_terminal_ends_the_step(tmp_path):
    hang = f"echo $$ > {tmp_path}/pid; kill -HUP $PPID; exec sleep 60"
    script = (
        "import signal, sys, gpu_stages as s; signal.signal(signal.SIGHUP, signal.SIG_DFL); "
        f"s.steps_for = lambda *_: [s.Step('first/a', ['sh', '-c', 'sleep 0.2; {hang}'], 'log')]; "
        "s._heading = lambda: 'No GPU'; sys.exit(s.main())"
    )
    result = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT / "scripts", timeout=30)
    assert result.returncode == 130 and not is_running(int((tmp_path / "pid").read_text()))


def test_the_profile_lists_each_blocks_ops(monkeypatch, capsys):
    shape = sizes.BlockShape("decoder", 1, 16, 64, 128, 4, 2, decoder=True)
    monkeypatch.setattr(sizes, "_SMALL_BLOCK", shape)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    runpy.run_path(str(ROOT / "scripts" / "gpu_jobs.py"))["profile"]()
    printed = capsys.readouterr().out
    assert re.findall(r"^(\w+), .*, int8: \d+ us", printed, re.MULTILINE) == ["decoding", "prefill", "block"]
    assert "aten::silu" in printed


TROUBLE = """
import os, subprocess, sys, types

def test_fails():
    assert "apples" == "pears"

def test_hangs():
    subprocess.run(["sh", "-c", "echo $$ > pid; exec sleep 600"])

def test_crashes():
    os.abort()

def test_leaves_the_gpu_unusable():
    def synchronize():
        raise RuntimeError("an illegal memory access")

    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
    synchronize()

def test_passes():
    assert "torch" not in sys.modules
"""


@pytest.mark.parametrize("workers", [[], ["-p", "xdist.plugin", "-n", "1"]], ids=["alone", "xdist"])
def test_a_hang_or_a_crash_costs_one_test_and_leaves_its_traceback(tmp_path, workers):
    (tmp_path / "test_trouble.py").write_text(TROUBLE)
    arguments = ROOT / "scripts" / "gpu_tests.py", tmp_path, 2, *workers, "test_trouble.py"
    env = {"PYTEST_ADDOPTS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = run_python(*arguments, cwd=tmp_path, env=env, check=False)
    assert result.returncode == 1 and "1 passed, 0 skipped, 2 failed in all." in result.stdout
    assert re.findall(r"^DID NOT END .*::(\w+)", result.stdout, re.MULTILINE) == [
        "test_hangs",
        "test_crashes",
    ]
    tracebacks = (tmp_path / "tracebacks.txt").read_text()
    assert all(text in tracebacks for text in ("pears", "in test_hangs", "in test_crashes", "illegal memory"))
    assert not is_running(int((tmp_path / "pid").read_text()))


def test_an_interrupted_test_gets_another_turn_and_the_others_none(tmp_path):
    (tmp_path / "test_turns.py").write_text(
        "import os, signal, time, pytest\n"
        "@pytest.mark.parametrize('case', 'ab')\n"
        "def test_first(case): pass\n"
        "def test_second():\n"
        "    if 'INTERRUPT' in os.environ: os.kill(os.getppid(), signal.SIGINT), time.sleep(60)\n"
    )
    env = {"PYTEST_ADDOPTS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = functools.partial(run_python, ROOT / "scripts" / "gpu_tests.py", tmp_path, 60, cwd=tmp_path)
    assert run("--sample", env={**env, "INTERRUPT": "1"}, check=False).returncode == 130
    assert "3 passed, 0 skipped, 0 failed in all." in run(env=env).stdout
    started = re.findall(r"started .*::test_(.*)", (tmp_path / "journal.txt").read_text())
    assert started == ["first[a]", "second", "first[b]", "second"]


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ([], {}, "usage"),
        (["out", "second"], {}, "no stage"),
        (["out"], {"PYTHON": "python0"}, "python0"),
        (["out"], {"GPU_CHECK_SECONDS": "9m"}, "9m"),
    ],
)
def test_wrong_use(tmp_path, arguments, env, message):
    result = check(tmp_path, *arguments, **env)
    assert result.returncode == 2 and message in result.stderr
    assert not list(tmp_path.iterdir())
