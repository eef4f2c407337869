"""Libraries that were written for apex and SwitchBack, unmodified."""

import json

import pytest
import torch

from tests.helpers import run_python

TIMM = """
import math, unittest.mock, torch, timm, timm.optim
from apex import amp
from timm.utils import ApexScaler

def train(use_apex):
    torch.manual_seed(0)
    model = timm.create_model("test_vit", num_classes=4, img_size=32)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), ApexScaler()
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach().half().float()
    torch.nn.utils.vector_to_parameters(start.clone(), model.parameters())
    if use_apex:
        amp.initialize(model, optimizer, opt_level="O2")
        scaler.load_state_dict({"loss_scaler0": {"loss_scale": 1024.0, "unskipped": 0}})
    x, y = torch.randn(4, 3, 32, 32), torch.arange(4)
    for factor in (1, math.inf, 1, 1):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y) * factor
        if use_apex:
            scaler(loss, optimizer, clip_grad=0.5, parameters=model.parameters())
        elif factor == 1:
            loss.backward()
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
            optimizer.step()
    return torch.nn.utils.parameters_to_vector(amp.master_params(optimizer)) - start

expected, moved = train(False), train(True)
assert (moved - expected).norm() < 0.02 * expected.norm(), (moved - expected).norm() / expected.norm()
assert ApexScaler().state_dict() == {"loss_scaler0": {"loss_scale": 512.0, "unskipped": 2}}

for name in ("fusedlamb", "fusednovograd"):  # timm builds these only where it sees a GPU.
    with unittest.mock.patch("torch.cuda.is_available", return_value=True):
        optimizer = timm.optim.create_optimizer_v2(torch.nn.Linear(2, 2), name, lr=0.1)
    assert type(optimizer).__name__.lower() == name
"""

# Runs the real command, and watches from outside.
WATCHED = """
import collections, json, sys
from torch.profiler import ProfilerActivity, profile
from precision_kit.cli import main
from precision_kit.kernels import plans

plans.MAX_PLANS = 0  # A planned call goes round the ops that are counted here.
with profile(activities=[ProfilerActivity.CPU]) as profiler:
    main(sys.argv[1:])
print(json.dumps(collections.Counter(event.name for event in profiler.events())))
"""


@pytest.mark.slow
def test_timm_apex_scaler(tmp_path):
    (tmp_path / "train.py").write_text(TIMM)
    run_python("-m", "precision_kit", "run", tmp_path / "train.py")


@pytest.mark.slow
def test_open_clip_trains_in_int8(tmp_path):
    config = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": 16, "patch_size": 8, "layers": 1, "width": 32, "head_width": 16},
        "text_cfg": {"context_length": 8, "vocab_size": 49408, "layers": 1, "width": 32, "heads": 2},
    }
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    flags = (
        "--use-bnb-linear SwitchBackLinearGlobal --dataset-type synthetic --device cpu --precision fp32 "
        "--train-num-samples 12 --batch-size 4 --epochs 1 --workers 0 --warmup 1 --name run"
    )
    command = ["run", "-m", "open_clip_train.main", "--model", f"local-dir:{tmp_path}", "--logs", tmp_path]
    result = run_python("-c", WATCHED, *command, *flags.split(), cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    calls = json.loads(result.stdout.splitlines()[-1])
    # Two towers of two layers, for three steps, in the forward and the backward pass.
    assert calls["precision_kit::matmul"] == 2 * 2 * 3 * 2
    state = torch.load(tmp_path / "run/checkpoints/epoch_1.pt", weights_only=False)["state_dict"]
    assert all(tensor.isfinite().all() for tensor in state.values())
