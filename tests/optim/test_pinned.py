"""Release 0.1.0's runs repeat bit for bit, and its pickles train on."""

import json

import pytest
import torch

import precision_kit as pk
from tests.optim import pickled, pinned

RECORDED = json.loads(pinned.RUNS.read_text())


@pytest.fixture(autouse=True)
def _fresh_amp_state():
    yield
    pk.amp._amp_state.__init__()


@pytest.mark.parametrize("name", pinned.cases())
def test_a_recorded_run_repeats(name):
    assert pinned.cases()[name]() == RECORDED[name]


def test_a_pickled_model_and_optimizer_train_on():
    model, optimizer = torch.load(pinned.PICKLE, weights_only=False).values()
    assert optimizer.step_was_skipped
    assert optimizer.overflow_report().parameters == ["0.weight", "0.bias"]
    assert pk.is_expert(model[0].weight)
    steps = range(pinned.OVERFLOW_AT + 1, pinned.STEPS)
    assert pinned.train(model, optimizer, steps) == RECORDED["after the pickle"]


@pytest.mark.parametrize("name", ["one", "several", "fp16_utils", "optimizers"])
def test_each_kind_of_pickled_optimizer_trains_on(name):
    stored = torch.load(pickled.FILE, weights_only=False)
    assert pickled.train(*stored["runs"][name], range(3, 6)) == stored["later"][name]


def test_a_pickled_model_at_o2_runs_and_gives_an_fp32_state():
    model = torch.load(pickled.FILE, weights_only=False)["at_o2"]
    assert model(torch.zeros(2)).item() == model.bias.item()
    assert (model.weight.dtype, model.state_dict()["weight"].dtype) == (torch.float16, torch.float32)
