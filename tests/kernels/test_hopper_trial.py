"""The Gluon GEMM is offered only after a child process has seen it give the reference's results."""

import sys

import pytest
import torch

from precision_kit.cli.hopper import hopper_trial_report
from precision_kit.kernels import tiles, tuning

if tiles.triton_version() < (3, 6):
    pytest.skip("needs Gluon", allow_module_level=True)

from precision_kit.kernels.triton import gemm_choice, hopper_trial
from precision_kit.kernels.triton.launcher import Target, target_of

H100, CARD = Target(90, 132, "H100"), torch.device("cuda", 0)


@pytest.fixture
def trial(monkeypatch):
    """Makes a trial on a stand-in for an H100, with the given code as the child."""
    monkeypatch.setattr(hopper_trial, "target_of", lambda device: H100)

    def run(code):
        monkeypatch.setattr(hopper_trial, "_command", lambda device: [sys.executable, "-c", code])
        return hopper_trial.run(CARD)

    return run


def is_offered(target=H100, n=4096):
    problem = gemm_choice.MatmulProblem.of(target, (4096, n, 4096), None, torch.bfloat16)
    return str(tiles.HOPPER_TILE) in problem.candidates(auto=True)


@pytest.mark.slow
def test_a_pass_is_stored_for_one_card_and_one_version(trial, monkeypatch):
    assert not is_offered()
    assert trial("pass") is None and is_offered()
    assert trial("raise SystemExit(3)") is None  # It is not run again.
    assert not is_offered(H100._replace(name="H200")) and not is_offered(n=4097)
    monkeypatch.setattr("triton.__version__", "3.99.0")
    assert not is_offered()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "reason"),
    [("print('9 products differ'); exit(3)", "9 products differ"), ("while True: pass", "within 2 seconds")],
)
def test_a_wrong_result_or_a_hang_is_a_stored_verdict(trial, monkeypatch, code, reason):
    monkeypatch.setattr(hopper_trial, "TIME_LIMIT", 2 if "while" in code else 60)
    assert reason in trial(code) and reason in trial("pass") and not is_offered()


def test_a_child_that_dies_of_something_else_leaves_no_verdict(trial):
    assert "MemoryError" in trial("raise MemoryError") and not is_offered()
    assert trial("pass") is None


def test_a_pass_that_cannot_be_stored_offers_nothing(trial):
    tuning.cache_directory().write_text("a file, where the directory should be")
    assert "PRECISION_KIT_CACHE_DIR" in trial("pass") and not is_offered()


@pytest.mark.cuda
def test_the_kernel_passes_on_this_card():
    if not hopper_trial.applies_to(target_of(CARD)):
        pytest.skip("needs sm_90")
    assert "has passed" in hopper_trial_report(CARD)
