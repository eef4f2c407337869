import copy
import io
import math
import sys
import types

import pytest
import torch
from torch import nn

from precision_kit import amp, compat
from precision_kit.compat import fp16_utils
from precision_kit.compat.fp16_optimizer import FP16_Optimizer
from tests.amp.toys import Weight, batch, masters, network
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("error")


def one_weight(device="cpu", **options):
    model = Weight().to(device).half()
    return model, FP16_Optimizer(torch.optim.SGD(model.parameters(), 1.0), **options)


@pytest.mark.parametrize("options", [{}, {"static_loss_scale": 128.0}, {"dynamic_loss_scale": True}])
@pytest.mark.parametrize("update_each_time", [True, False])
def test_accumulate_clip_and_step(device, options, update_each_time):
    model, optimizer = one_weight(device, **options)
    for step in range(4):
        (model if step % 2 else optimizer).zero_grad()
        for _ in range(2):
            optimizer.backward(model(0.125), update_master_grads=update_each_time)
        optimizer.update_master_grads()
        assert optimizer.clip_master_grads(1e-4).item() == 0.25
        optimizer.step()
    assert masters(optimizer).item() == pytest.approx(1 - 4e-4, abs=1e-6)
    assert model.weight.item() == 1 - 2**-11


@pytest.mark.parametrize("step_anyway", [True, False])
def test_overflow(step_anyway):
    model, optimizer = one_weight(
        dynamic_loss_scale=True, dynamic_loss_args={"init_scale": 64, "scale_factor": 4, "scale_window": 2}
    )
    optimizer.backward(model(math.inf))
    assert optimizer.clip_master_grads(1.0) == -1
    if step_anyway:
        optimizer.step()
    assert (optimizer.overflow, optimizer.loss_scale, model.weight.item()) == (True, 16, 1)
    for _ in range(2):
        model.zero_grad()
        optimizer.backward(model(0.125))
        optimizer.step()
    assert (optimizer.overflow, optimizer.loss_scale, model.weight.item()) == (False, 64, 0.75)


def test_wrong_uses():
    model, optimizer = one_weight(static_loss_scale=8)
    model(0.125).backward()
    with pytest.raises(RuntimeError, match=r"optimizer\.backward\(loss\)"):
        optimizer.step()
    model.zero_grad()
    optimizer.backward(model(0.125), update_master_grads=False)
    for call in (optimizer.step, lambda: optimizer.clip_master_grads(1.0)):
        with pytest.raises(RuntimeError, match="update_master_grads"):
            call()
    with pytest.raises(RuntimeError, match="FP16_Optimizer already"):
        amp.initialize(Weight(), optimizer)
    with pytest.raises(ValueError, match="scale_window"):
        one_weight(dynamic_loss_scale=True, dynamic_loss_args={"window": 5})
    with pytest.raises(ValueError, match="not FP16_Optimizer's"):
        optimizer.load_state_dict(optimizer.optimizer.state_dict())


def reopened(state, **options):
    file = io.BytesIO()
    torch.save(state, file)
    return lambda: torch.load(io.BytesIO(file.getvalue()), **options)


def test_resume():
    model, optimizer = one_weight(dynamic_loss_scale=True)
    optimizer.loss_scale = 512
    optimizer.backward(model(2.0**-14))
    optimizer.step()
    _, fresh = one_weight(dynamic_loss_scale=True)
    fresh.load_state_dict(reopened(optimizer.state_dict(), weights_only=True)())
    fresh.step()
    assert (masters(fresh).item(), fresh.loss_scale) == (1 - 2**-14, 512)


@pytest.mark.parametrize(
    ("module", "name", "attributes"),
    [
        ("apex.amp.scaler", "LossScaler", {"_loss_scale": 512.0, "_unskipped": 3, "dynamic": True}),
        ("apex.fp16_utils.loss_scaler", "DynamicLossScaler", {"cur_scale": 512, "cur_iter": 3}),
    ],
)
def test_apex_file_with_a_pickled_scaler(isolated, monkeypatch, module, name, attributes):
    _, optimizer = one_weight(dynamic_loss_scale=True)
    with monkeypatch.context() as patch:  # Just enough of apex to write its class's name.
        scaler = type(name, (), {"__module__": module})()
        vars(scaler).update(attributes)
        for each in ("apex", module):
            patch.setitem(sys.modules, each, types.SimpleNamespace(**{name: type(scaler)}))
        state = {
            "loss_scaler": scaler,
            "dynamic_loss_scale": True,
            "optimizer_state_dict": torch.optim.SGD(Weight().parameters(), 1.0).state_dict(),
            "fp32_from_fp16": [[torch.tensor([1 - 2**-14], requires_grad=True)]],
        }
        load = reopened(state, weights_only=False)
    compat.install()
    optimizer.load_state_dict(load())
    assert (masters(optimizer).item(), optimizer.loss_scale) == (1 - 2**-14, 512)


def test_network_to_half(device):
    model, x = network(device), batch(0, device)
    expected = model(x)
    half = fp16_utils.network_to_half(model)
    state = half.state_dict()
    assert (state["1.0.weight"].dtype, state["1.1.running_mean"].dtype) == (torch.float16, torch.float32)
    torch.testing.assert_close(half(x), expected.half(), atol=5e-3, rtol=0)
    assert fp16_utils.BN_convert_float(model.half())[1].weight.dtype == torch.float32
    assert fp16_utils.network_to_half(nn.Embedding(5000, 1))(torch.tensor([4097])).dtype == torch.float16


@pytest.mark.parametrize("flat", [False, True])
def test_masters_by_hand(flat):
    model = nn.Linear(2, 1).half()
    nn.init.ones_(model.weight), nn.init.ones_(model.bias)
    params, copies = fp16_utils.prep_param_lists(model, flat)
    model(torch.tensor([2.0, 4.0]).half()).backward()
    fp16_utils.model_grads_to_master_grads(params, copies, flat)
    torch.optim.SGD(copies, 0.125).step()
    fp16_utils.master_params_to_model_params(params, copies, flat)
    assert model.weight.tolist() == [[0.75, 0.5]] and fp16_utils.to_python_float(model.bias) == 0.875
    assert {copy.dtype for copy in copies} == {torch.float32}


@pytest.mark.parametrize(
    "duplicate",
    [tuple, copy.deepcopy, lambda pair: (pair[0], copy.copy(pair[1]))],
    ids=["loaded", "deep", "shallow"],
)
def test_a_whole_optimizer_that_release_0_1_pickled_trains_on(duplicate):
    pickled = torch.load(ROOT / "tests/data/fp16-optimizer-0.1.0-pickle.pt", weights_only=False)
    model, optimizer = duplicate(pickled)
    assert optimizer.loss_scale == 128 and model.weight.tolist() == [[1, 1]]
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.backward(model(torch.ones(2).half()).sum())
        optimizer.step()
    # With gradients of 1 and a momentum of 0.5, the three steps are 1, 1.5 and 1.75 times the learning rate.
    (master,) = optimizer.param_groups[0]["params"]
    assert master.tolist() == [[1 - 4.25 * 2**-13] * 2] and model.weight.tolist() == [[1 - 2**-11] * 2]
