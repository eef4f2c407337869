import re
import runpy

import pytest
import torch

from tests.helpers import ROOT, run_python, run_torchrun
from tests.kernels.backends import FASTEST_ON_CPU


@pytest.mark.slow
def test_the_demo(tmp_path):
    output = run_python("examples/digits_vit.py", "--plot", tmp_path / "plot.png").stdout
    rows = re.findall(r"^(?:fp32|int8 \+ fp16) +([\d.]+)% +(\d+) +(\d+) kB", output, re.MULTILINE)
    (fp32, fp32_skips, fp32_size), (int8, int8_skips, int8_size) = (map(float, row) for row in rows)
    assert int8 >= 93 and abs(int8 - fp32) <= 2
    assert fp32_skips == 0 < int8_skips < 20
    assert int8_size < 0.35 * fp32_size
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    if not torch.cuda.is_available():
        assert f"int8 backend: {FASTEST_ON_CPU}" in output
        assert "launch plans give the first call's bits: True" in output
        outputs, gradients = map(float, re.search(r"outputs (\S+), gradients (\S+)", output).groups())
        assert outputs < 2e-3 and gradients < 2e-3  # A few codes may differ by one; int8 itself costs 1e-2.


@pytest.mark.slow
def test_the_moe_example_resumes_exactly(tmp_path):
    def run(steps, directory):
        script, env = ROOT / "examples" / "train_moe.py", {}
        if torch.cuda.device_count() < 2:
            env["CUDA_VISIBLE_DEVICES"] = ""
        return run_torchrun(2, script, "--steps", steps, "--directory", tmp_path / directory, env=env).stdout

    unbroken = run(60, "unbroken")
    assert float(re.search(r"Test accuracy: ([\d.]+)%", unbroken)[1]) > 85
    run(25, "stopped")
    resumed = run(60, "stopped")
    assert "Starting from step 25." in resumed
    assert resumed.splitlines()[-3:] == unbroken.splitlines()[-3:]
    assert len(set(unbroken.splitlines()[-1].split()[-2:])) == 2  # The ranks hold different experts.


@pytest.mark.slow
def test_int8_experts_on_two_ranks_end_near_the_float_loss():
    env = {} if torch.cuda.device_count() > 1 else {"CUDA_VISIBLE_DEVICES": ""}
    output = run_torchrun(2, ROOT / "examples" / "train_mixtral.py", "--steps", 40, env=env).stdout
    assert re.search(r"mlp\.experts\.local +2 +98,304  int8", output)
    in_float, in_int8 = map(float, re.search(r"([\d.]+) in float, ([\d.]+) in int8", output).groups())
    assert in_float < 3.5 and abs(in_int8 / in_float - 1) < 0.02  # It starts at log(256), or 5.5.


@pytest.mark.slow
def test_a_lora_on_a_comfy_file_follows_float_and_is_served_by_diffusers(tmp_path, monkeypatch, capsys):
    pytest.importorskip("diffusers")
    monkeypatch.setattr("sys.argv", ["", "--steps", "40", "--output", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples" / "finetune_diffusion.py"), run_name="__main__")
    output = capsys.readouterr().out
    before, in_float, in_int8, served = map(float, re.findall(r"^Loss .*: (\S+)", output, re.MULTILINE))
    assert in_float < 0.95 * before
    assert abs(in_int8 / in_float - 1) < 0.01 and abs(served / in_int8 - 1) < 0.01
    curve = re.findall(r"^ *\d+ ([\d.]+) ([\d.]+)$", output, re.MULTILINE)
    assert len(curve) == 10 and all(abs(float(ours) / float(exact) - 1) < 0.01 for exact, ours in curve)
