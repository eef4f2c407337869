"""Runs of the real apex.amp, repeated."""

import json

import pytest
import torch
from torch import nn

from precision_kit import amp
from tests.amp.toys import backward, masters
from tests.helpers import ROOT

RUNS = json.loads((ROOT / "tests/data/apex_runs.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_run_matches_apex(name, device):
    run = RUNS[name]
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)).to(device)
    weights = run["start_weights"]
    model.load_state_dict({k: torch.tensor(weights[k]).view(v.shape) for k, v in model.state_dict().items()})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    amp.initialize(model, optimizer, opt_level=run["opt_level"], **run["initialize_kwargs"])
    amp.load_state_dict(run["start_amp_state"])
    for step in run["steps"]:
        optimizer.zero_grad()
        for number, micro in enumerate(step["micro_batches"], 1):
            x = torch.tensor(micro["x"], device=device).view(4, 4)
            delay = run["delay_unscale"] and number < len(step["micro_batches"])
            backward((model(x) - 1).pow(2).mean() * micro["loss_factor"], optimizer, delay_unscale=delay)
        nn.utils.clip_grad_norm_(amp.master_params(optimizer), 0.5)
        optimizer.step()
        assert amp.state_dict() == step["amp_state"]
        assert masters(optimizer).tolist() == pytest.approx(step["master_params"], abs=2e-3)
