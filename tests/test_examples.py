import re

import torch

from precision_kit.kernels import onednn
from tests.helpers import ROOT, run_python, run_torchrun


def test_the_demo(tmp_path):
    output = run_python("examples/digits_vit.py", "--plot", tmp_path / "plot.png").stdout
    rows = re.findall(r"^(?:fp32|int8 \+ fp16) +([\d.]+)% +(\d+) +(\d+) kB", output, re.MULTILINE)
    (fp32, fp32_skips, fp32_size), (int8, int8_skips, int8_size) = (map(float, row) for row in rows)
    assert int8 >= 93 and abs(int8 - fp32) <= 2
    assert fp32_skips == 0 < int8_skips < 20
    assert int8_size < 0.35 * fp32_size
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    if not torch.cuda.is_available():
        assert f"int8 backend: {'onednn' if onednn.is_fast() else 'reference'}" in output
        assert "launch plans give the first call's bits: True" in output
        outputs, gradients = map(float, re.search(r"outputs (\S+), gradients (\S+)", output).groups())
        assert outputs < 2e-3 and gradients < 2e-3  # A few codes may differ by one; int8 itself costs 1e-2.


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
