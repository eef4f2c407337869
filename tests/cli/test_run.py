import json
import os
import re
import sys

import pytest
import torch

from precision_kit.cli import main
from tests.compat.isolation import stand_ins_removed_afterwards
from tests.helpers import ROOT, run_python

EXAMPLE = ROOT / "examples/apex_style.py"
REPORT = "import json, sys, neighbour\nprint(json.dumps([__name__, sys.argv[1:], sys.path[0]]))\n"


@pytest.fixture
def in_this_process(monkeypatch, tmp_path):
    """Undoes what `run` changes."""
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.chdir(tmp_path)
    with stand_ins_removed_afterwards():
        yield
    sys.modules.pop("neighbour", None)


@pytest.mark.parametrize("target", [["tools/report.py"], ["-m", "report"]])
def test_the_program_sees_what_python_would_show_it(in_this_process, tmp_path, capsys, target):
    folder = tmp_path if "-m" in target else tmp_path / "tools"
    folder.mkdir(exist_ok=True)
    (folder / "report.py").write_text(REPORT)
    (folder / "neighbour.py").touch()
    arguments = ["--help", "-m", "x", "--", "--version", ""]
    assert main(["run", *target, *arguments]) == 0
    assert json.loads(capsys.readouterr().out) == ["__main__", arguments, os.path.realpath(folder)]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["fails.py"], 3, ""),
        ([], 2, "required: SCRIPT"),
        (["-m"], 2, "required: SCRIPT"),
        (["--pass-local-rank", "fails.py"], 2, "start this with torchrun"),
        (["train"], 2, "write -m train"),
        (["-m", "train.py"], 2, "leave out -m"),
    ],
)
def test_exit_status(in_this_process, tmp_path, capsys, arguments, status, message):
    (tmp_path / "fails.py").write_text("raise SystemExit(3)")
    with pytest.raises(SystemExit) as caught:
        main(["run", *arguments])
    assert caught.value.code == status and message in capsys.readouterr().err


@pytest.mark.parametrize("target", [["report.py"], ["-m", "report"]])
def test_pass_local_rank(in_this_process, tmp_path, monkeypatch, capsys, target):
    (tmp_path / "report.py").write_text(REPORT)
    (tmp_path / "neighbour.py").touch()
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert main(["run", "--pass-local-rank", *target, "data"]) == 0
    assert json.loads(capsys.readouterr().out)[1] == ["--local_rank=3", "data"]


CHILDREN = """
import multiprocessing, subprocess, sys
from apex import amp

def child():
    assert amp.initialize

if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=child)
    process.start()
    process.join()
    light = "import sys, sitecustomize; assert sitecustomize.own and 'torch' not in sys.modules"
    sys.exit(process.exitcode or subprocess.call([sys.executable, "-c", light]))
"""


@pytest.mark.slow
def test_child_processes_get_the_stand_ins_and_keep_their_own_start_up(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(CHILDREN)
    (tmp_path / "sitecustomize.py").write_text("own = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    run_python("-m", "precision_kit", "run", tmp_path / "train.py")


def accuracies(output):
    return [float(value) for value in re.findall(r"rank \d: accuracy ([\d.]+)", output)]


def run_example(capsys, arguments):
    assert main(["run", str(EXAMPLE), *arguments.split()]) == 0
    return capsys.readouterr().out


def test_the_example_resumes_exactly(in_this_process, capsys):
    assert accuracies(run_example(capsys, "--checkpoint whole.pt --steps 60"))[0] > 0.9
    run_example(capsys, "--checkpoint parts.pt --steps 30")
    assert "step 20:" not in run_example(capsys, "--checkpoint parts.pt --steps 60 --resume")
    whole, parts = torch.load("whole.pt"), torch.load("parts.pt")
    assert whole["amp"] == parts["amp"]
    for part in (lambda saved: saved["model"], lambda saved: saved["optimizer"]["amp"]["master_weights"]):
        torch.testing.assert_close(part(parts), part(whole), atol=0, rtol=0)


@pytest.mark.slow
def test_the_example_resumes_on_two_ranks(in_this_process, tmp_path, capsys):
    assert accuracies(run_example(capsys, "--checkpoint run.pt --steps 3"))[0] < 0.9
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1 --rdzv-backend c10d"
    command = [*torchrun.split(), "--rdzv-endpoint", "127.0.0.1:0", "-m", "precision_kit", "run", EXAMPLE]
    arguments = ["--checkpoint", "run.pt", "--steps", 60, "--resume"]
    result = run_python(*command, *arguments, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=300)
    first, second = accuracies(result.stdout)
    assert first == second > 0.9 and torch.load("run.pt")["step"] == 60
