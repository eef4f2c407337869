import re
import types

import torch

from precision_kit import cli
from precision_kit.cli import doctor
from precision_kit.kernels.cublas import CublasBackend
from tests.kernels.backends import FASTEST_ON_CPU, triton_device  # noqa: F401


def test_a_healthy_machine(capsys):
    assert cli.main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert torch.__version__ in report
    for line in (f"chosen +{FASTEST_ON_CPU}", "reference +ok", "cublas +ok", "triton +unavailable: "):
        assert re.search(line, report), report


def test_triton_is_checked(capsys, triton_device):  # noqa: F811
    assert doctor._report_backend("triton", triton_device)
    assert re.search("triton +ok", capsys.readouterr().out)


def test_a_wrong_backend_fails(capsys, monkeypatch):
    matmul = CublasBackend.matmul
    monkeypatch.setattr(CublasBackend, "matmul", lambda *arguments: matmul(*arguments).flip(0))
    assert cli.main(["doctor"]) == 1
    assert re.search("cublas +FAILED.*products differ", capsys.readouterr().out)


def test_a_bad_choice_fails(capsys, monkeypatch):
    monkeypatch.setenv("PRECISION_KIT_BACKEND", "fastest")
    assert cli.main(["doctor"]) == 1
    assert "PRECISION_KIT_BACKEND is 'fastest'" in capsys.readouterr().out
    monkeypatch.setenv("PRECISION_KIT_BACKEND", "triton")
    assert cli.main(["doctor"]) == (0 if torch.cuda.is_available() else 1)
    assert "cannot run on cpu" in capsys.readouterr().out


def test_a_gpu_is_described(monkeypatch):
    card = types.SimpleNamespace(
        name="L4", major=8, minor=9, multi_processor_count=58, total_memory=22 * 2**30
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    assert doctor._describe(torch.device("cuda", 0)) == "L4, sm_89, 58 multiprocessors, 22 GiB"
