import subprocess
import sys

import pytest

pytest.importorskip("torchdata")

import precision_kit as pk
from examples import resumable_training
from tests.helpers import python_env


@pytest.mark.slow
def test_the_example_ends_the_same_after_a_kill(tmp_path, monkeypatch, capsys):
    def arguments(name):
        options = ["--steps", "300", "--save-every", "7", "--directory", str(tmp_path / name)]
        return [resumable_training.__file__, *options]

    def run(name):
        monkeypatch.setattr(sys, "argv", arguments(name))
        resumable_training.main()
        return capsys.readouterr().out.splitlines()

    command = [sys.executable, *arguments("killed")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=python_env()) as process:
        lines = [process.stdout.readline() for _ in range(8)]
        process.kill()
    assert lines[7].startswith("step 49: epoch 1,")  # An epoch has 32 steps.
    last = pk.CheckpointManager(tmp_path / "killed").latest_step
    resumed, unbroken = run("killed"), run("unbroken")
    assert 42 <= last < 300 and resumed[0] == f"Resuming after step {last}."
    assert resumed[1:] == unbroken[1 - len(resumed) :]
    assert float(resumed[-1].split()[1].rstrip("%,")) > 90
