"""scripts/gpu_check.sh, in its CPU form and with a stand-in for a Python that has a GPU."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT, run_python

# What a machine that was set up for torch alone is likely to lack.
ABSENT = "bitsandbytes", "open_clip", "open_clip_train", "torchao", "torchdata", "trl", "lightning"
ABSENT += "onnx", "onnxruntime", "onnxscript", "build", "mkdocs", "sklearn"


def check(folder, *arguments, **env):
    command = [ROOT / "scripts" / "gpu_check.sh", *arguments]
    env = {**os.environ, "PYTEST_ADDOPTS": "", **env}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)


def test_the_cpu_form_needs_no_peer(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))")
    result = check(tmp_path, "out", PYTHON=sys.executable, PYTHONPATH=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stdout + result.stderr
    out = tmp_path / "out"
    assert re.fullmatch("No GPU.*\ntests: passed.*\nbench: passed.*\n", (out / "summary.txt").read_text())
    journal = (out / "journal.txt").read_text()
    assert re.search(r"^passed tests/test_main_job.py::.*\[cpu", journal, re.MULTILINE)
    assert re.search(r"^skipped tests/kernels/test_ops.py::.*cuda-triton", journal, re.MULTILINE)
    results = json.loads((out / "bench.json").read_text())
    assert results["complete"] and len({case["suite"] for case in results["cases"]}) == 7
    assert (out / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("ending", "verdict"), [("exit 1", "failed"), ("exec sleep 60", "ran out of time")])
def test_the_benchmark_runs_whatever_became_of_the_tests(tmp_path, ending, verdict):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\necho "$@"\nif [ "$1" = scripts/gpu_tests.py ]; then {ending}; fi\n')
    python.chmod(0o755)
    assert check(tmp_path, "out", PYTHON="./python", GPU_CHECK_SECONDS="4").returncode == 1
    texts = {path.stem: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert re.fullmatch(f"GPU: .*\ntests: {verdict} .*\nbench: passed .*\n", texts["summary"])
    assert " -m cuda or smoke " in texts["tests"]
    assert texts["bench"] == f"-m precision_kit bench --quick --output {tmp_path / 'out'}\n"


TROUBLE = """
import os, sys, time, types

def test_fails():
    assert "apples" == "pears"

def test_hangs():
    time.sleep(600)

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


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ([], {}, "usage"),
        (["out"], {"PYTHON": "python0"}, "python0"),
        (["out"], {"GPU_CHECK_SECONDS": "9m"}, "9m"),
    ],
)
def test_wrong_use(tmp_path, arguments, env, message):
    result = check(tmp_path, *arguments, **env)
    assert result.returncode == 2 and message in result.stderr
    assert not list(tmp_path.iterdir())
