"""scripts/gpu_check.sh, in its CPU form and with a stand-in for a Python that has a GPU."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT

# What a machine that was set up for torch alone is likely to lack.
ABSENT = "bitsandbytes", "open_clip", "open_clip_train", "torchao"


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
    passed, skipped = re.search(r"(\d+) passed, (\d+) skipped", (out / "tests.txt").read_text()).groups()
    assert int(passed) > 20 and int(skipped) > 500
    results = json.loads((out / "bench.json").read_text())
    assert results["complete"] and len({case["suite"] for case in results["cases"]}) == 7
    assert (out / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("ending", "verdict"), [("exit 1", "failed"), ("exec sleep 60", "ran out of time")])
def test_the_benchmark_runs_whatever_became_of_the_tests(tmp_path, ending, verdict):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\necho "$@"\nif [ "$2" = pytest ]; then {ending}; fi\n')
    python.chmod(0o755)
    assert check(tmp_path, "out", PYTHON="./python", GPU_CHECK_SECONDS="4").returncode == 1
    texts = {path.stem: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert re.fullmatch(f"GPU: .*\ntests: {verdict} .*\nbench: passed .*\n", texts["summary"])
    assert " -m cuda or smoke " in texts["tests"]
    assert texts["bench"] == f"-m precision_kit bench --quick --output {tmp_path / 'out'}\n"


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
