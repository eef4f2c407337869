import re
import runpy

import pytest
import torch

from tests.helpers import ROOT


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(directory, *arguments):
        script = str(ROOT / "examples" / "train_muon.py")
        monkeypatch.setattr("sys.argv", [script, "--directory", str(tmp_path / directory), *arguments])
        runpy.run_path(script, run_name="__main__")
        return capsys.readouterr().out.splitlines()

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    yield run
    torch.use_deterministic_algorithms(False)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")
def test_muon_with_adamw_learns_and_resumes_exactly(run):
    unbroken = run("unbroken", "--steps", "50")
    assert float(re.search(r"([\d.]+)%", unbroken[-1])[1]) > 70  # Ignoring the input gets about 25%.
    run("stopped", "--steps", "50", "--stop-after", "23")
    resumed = run("stopped", "--steps", "50")
    assert resumed[0] == "Resuming after step 23." and resumed[-2:] == unbroken[-2:]
