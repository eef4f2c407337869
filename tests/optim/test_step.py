import copy
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adafactor, Adagrad, Adam, AdamW, RMSprop

import precision_kit as pk
from tests.helpers import count_host_reads
from tests.optim.toys import assert_identical, backward, batch, mlp, ones, snapshot, train

OPTIMIZERS = {
    "adamw": functools.partial(AdamW, lr=1e-2),
    "fused adamw": functools.partial(AdamW, lr=1e-2, fused=True),
    "fused adam": functools.partial(Adam, lr=1e-2, amsgrad=True, fused=True),
    "sgd": functools.partial(SGD, lr=0.1, momentum=0.9),
    "fused sgd": functools.partial(SGD, lr=0.1, momentum=0.9, dampening=0.1, fused=True),
    "rmsprop": functools.partial(RMSprop, lr=1e-3),
    "adafactor": Adafactor,
    "adagrad": Adagrad,
}


@pytest.mark.parametrize("max_norm", [None, 0.3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_follows_grad_scaler_through_overflows(device, name, max_norm):
    """The matmuls are in fp32, so that only the step's own rounding can differ."""
    ours = mlp(device)
    theirs = copy.deepcopy(ours)
    scaler = torch.amp.GradScaler(device.type, growth_interval=3)
    reference = OPTIMIZERS[name](theirs.parameters())
    optimizer = pk.AmpOptimizer(
        OPTIMIZERS[name](ours.parameters()),
        dtype=torch.float32,
        loss_scale=pk.LossScaler(growth_interval=3),
        max_grad_norm=max_norm,
    )
    overflows, scales = {2, 3, 9, 17}, set()
    for step in range(24):
        train(ours, optimizer, [step], overflows)
        loss = (theirs(batch(theirs, step)) - 1).pow(2).mean()
        scaler.scale(loss * (torch.inf if step in overflows else 1)).backward()
        scaler.unscale_(reference)
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or torch.inf)
        scaler.step(reference)
        scaler.update()
        reference.zero_grad()

        assert optimizer.loss_scale == scaler.get_scale()
        assert optimizer.step_was_skipped == (step in overflows)
        if step not in overflows:
            torch.testing.assert_close(optimizer.grad_norm, norm)
        scales.add(optimizer.loss_scale)
    assert len(scales) >= 3
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("fused", [False, True])
def test_follows_grad_scaler_through_real_fp16_overflows(device, fused):
    ours = mlp(device)
    theirs = copy.deepcopy(ours)
    settings = {"init_scale": 2.0**21, "growth_interval": 2}
    scaler, reference = torch.amp.GradScaler(device.type, **settings), AdamW(theirs.parameters(), fused=fused)
    optimizer = pk.AmpOptimizer(AdamW(ours.parameters(), fused=fused), loss_scale=pk.LossScaler(**settings))
    skips = 0
    for step in range(30):
        train(ours, optimizer, [step])
        with torch.autocast(device.type, torch.float16):
            loss = (theirs(batch(theirs, step)).float() - 1).pow(2).mean()
        scaler.scale(loss).backward()
        scaler.step(reference)
        scaler.update()
        reference.zero_grad()
        assert optimizer.loss_scale == scaler.get_scale()
        skips += optimizer.step_was_skipped
    assert 5 < skips < 20
    assert_identical(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["adamw", "fused adamw", "fused sgd"])
def test_a_skipped_step_leaves_no_trace(device, name, dtype, weights):
    model = mlp(device, weights)
    scale = "auto" if dtype != torch.float16 else pk.LossScaler(1024)
    optimizer = pk.AmpOptimizer(OPTIMIZERS[name](model.parameters()), dtype=dtype, loss_scale=scale)
    for _ in ("before there is state", "and after"):
        before = snapshot(model, optimizer)
        train(model, optimizer, [0], overflow_at=[0])
        assert optimizer.step_was_skipped
        assert_identical(snapshot(model, optimizer), before)
        train(model, optimizer, [1])
        assert not optimizer.step_was_skipped
        assert not torch.equal(model[0].weight, before[0]["0.weight"])


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
@pytest.mark.parametrize("clear", ["optimizer", "model", "model in place"])
@pytest.mark.parametrize("name", ["fused adamw", "fused sgd"])
def test_a_fused_step_reads_the_host_at_most_once_in_16_steps(device, name, clear, weights):
    model = nn.Sequential(nn.Linear(8, 9000), nn.BatchNorm1d(9000)).to(device, weights)
    inner = OPTIMIZERS[name](model.parameters())
    optimizer = pk.AmpOptimizer(inner, model, dtype=torch.float32, loss_scale=128, max_grad_norm=1.0)
    train(model, optimizer, [0])
    x = batch(model, 0)
    with count_host_reads() as reads:
        for _ in range(32):
            with optimizer.autocast():
                loss = model(x).float().pow(2).mean()
            optimizer.backward(loss)
            optimizer.clip_grad_norm_(0.5)
            optimizer.step()
            (optimizer if clear == "optimizer" else model).zero_grad(set_to_none=clear != "model in place")
    assert reads.count == 1


def test_any_other_optimizer_reads_the_host_once_a_step(device):
    model, optimizer = ones(device, max_grad_norm=1.0)
    with count_host_reads() as reads:
        for _ in range(40):
            backward(model, optimizer, 1.0)
            optimizer.step()
            optimizer.zero_grad()
    assert reads.count == 40


def test_a_claim_of_amp_support_is_not_trusted(device):
    class Boastful(SGD):
        _step_supports_amp_scaling = True

        def step(self):
            assert not hasattr(self, "grad_scale")
            super().step()

    model, _ = ones(device)
    optimizer = pk.AmpOptimizer(Boastful(model.parameters(), lr=1.0))
    backward(model, optimizer, 0.25)
    optimizer.step()
    assert model.w.item() == 0.75


def test_a_parameter_whose_first_gradient_overflows_gets_no_state(device):
    early, late = (nn.Parameter(torch.ones(2, device=device)) for _ in range(2))
    optimizer = pk.AmpOptimizer(AdamW([early, late], fused=True))
    optimizer.backward(early.sum())
    optimizer.step()
    optimizer.backward(late.sum() * torch.inf)
    optimizer.step()
    assert optimizer.step_was_skipped
    assert late not in optimizer.state


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_with_no_gradients_does_nothing(device, fused):
    model, optimizer = ones(device, fused=fused, loss_scale=pk.LossScaler(4, growth_interval=1))
    optimizer.step()
    assert (model.w.item(), optimizer.loss_scale, optimizer.step_was_skipped) == (1, 4, False)
    assert optimizer.grad_norm.item() == 0


@pytest.mark.parametrize("own_autocast", [False, True])
def test_one_autocast_block_round_the_loop_sees_each_update(device, own_autocast):
    outside = mlp(device)
    inside = copy.deepcopy(outside)
    train(outside, pk.AmpOptimizer(SGD(outside.parameters(), lr=0.1), loss_scale=128), range(5))
    optimizer = pk.AmpOptimizer(SGD(inside.parameters(), lr=0.1), loss_scale=128)
    with optimizer.autocast() if own_autocast else torch.autocast(device.type, torch.float16):
        for step in range(5):
            optimizer.backward((inside(batch(inside, step)).float() - 1).pow(2).mean())
            optimizer.step()
            optimizer.zero_grad()
    assert_identical(inside.state_dict(), outside.state_dict())


def test_the_optimizers_own_matmuls_are_not_autocast(device):
    class Preconditioned(SGD):
        def step(self):
            self.seen = (torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)).dtype

    model, _ = ones(device)
    optimizer = pk.AmpOptimizer(Preconditioned(model.parameters()))
    with optimizer.autocast():
        backward(model, optimizer, 1.0)
        optimizer.step()
    assert optimizer.optimizer.seen == torch.float32


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_autocast_and_the_default_scale_follow_the_dtype(device, dtype):
    model = mlp(device)
    optimizer = pk.AmpOptimizer(SGD(model.parameters()), dtype=dtype)
    with optimizer.autocast():
        assert model(batch(model, 0)).dtype == dtype
    assert optimizer.loss_scale == (65536 if dtype == torch.float16 else 1)


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
@pytest.mark.parametrize("make", [functools.partial(SGD, lr=0.5), torch.optim.SparseAdam])
def test_sparse_gradients(device, make, weights):
    ours = nn.Embedding(6, 3, sparse=True).to(device, weights)
    theirs = copy.deepcopy(ours).float()
    optimizer = pk.AmpOptimizer(make(list(ours.parameters())), loss_scale=64, max_grad_norm=1.0)
    rows = torch.tensor([1, 1, 4], device=device)
    optimizer.backward(ours(rows).sum())
    optimizer.step()
    (theirs(rows).sum() / 15**0.5).backward()
    make(list(theirs.parameters())).step()
    assert optimizer.grad_norm.item() == pytest.approx(15**0.5)
    torch.testing.assert_close(optimizer.param_groups[0]["params"][0], theirs.weight)


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
def test_bitsandbytes_adamw_8bit(device, weights):
    bnb = pytest.importorskip("bitsandbytes")
    ours = nn.Linear(64, 64, bias=False).to(device, weights)
    theirs = copy.deepcopy(ours).float()
    optimizer = pk.AmpOptimizer(bnb.optim.AdamW8bit(ours.parameters()))
    reference = bnb.optim.AdamW8bit(theirs.parameters())
    for step in range(4):
        gradient = torch.randint(-64, 64, (64, 64), device=device) / 1024
        optimizer.backward((ours.weight * gradient).sum() * (torch.inf if step == 1 else 1))
        optimizer.step()
        optimizer.zero_grad()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        if step != 1:
            theirs.weight.grad = gradient
            reference.step()
    (updated,) = optimizer.param_groups[0]["params"]
    assert optimizer.state[updated]["state1"].dtype == torch.uint8
    assert_identical(updated, theirs.weight)


@pytest.mark.parametrize("when", ["before", "after"])
def test_schedulers(device, when):
    model, optimizer = ones(device)
    scheduler = torch.optim.lr_scheduler.StepLR(
        optimizer.optimizer if when == "before" else optimizer, 1, 0.5
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for gradient in (torch.inf, 1.0, 1.0):
            backward(model, optimizer, gradient)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            optimizer.load_state_dict(optimizer.state_dict())  # This replaces param_groups.
    assert model.w.item() == 1 - 0.5 - 0.25


def test_it_is_an_optimizer_with_working_hooks(device):
    model, optimizer = ones(device)
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert optimizer.param_groups is optimizer.optimizer.param_groups
    assert optimizer.state is optimizer.optimizer.state
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append("step"))
    optimizer.register_state_dict_pre_hook(lambda *_: calls.append("save"))
    optimizer.register_load_state_dict_post_hook(lambda *_: calls.append("load"))
    backward(model, optimizer, 1.0)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["step", "save", "load"]
    assert "dtype=torch.float16, loss_scale=1024" in repr(optimizer)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": torch.int8}, ValueError, "torch.int8"),
        ({"dtype": "fp16"}, TypeError, "'fp16'"),
        ({"loss_scale": "dynamic"}, ValueError, "LossScaler\\(\\) for a dynamic"),
        ({"loss_scale": 0}, ValueError, "positive"),
        ({"loss_scale": True}, TypeError, "True"),
        ({"loss_scale": None}, TypeError, "1 for none"),
        ({"max_grad_norm": -1}, ValueError, "-1"),
        ({"max_grad_norm": float("nan")}, ValueError, "nan"),
        ({"master_weights": "False"}, TypeError, "'False'"),
        ({"experts": "skip"}, ValueError, "'skip'"),
        ({"expert_group": [0, 1]}, TypeError, "ProcessGroup"),
        ({"model": {}}, TypeError, "dict"),
    ],
)
def test_bad_arguments_change_nothing(options, error, message):
    weight = nn.Parameter(torch.ones(1, dtype=torch.float16))
    inner = SGD([weight])
    with pytest.raises(error, match=message):
        pk.AmpOptimizer(inner, **options)
    assert inner.param_groups[0]["params"][0] is weight


def test_bad_optimizers_and_losses():
    model, optimizer = ones("cpu", size=2)
    for wrong in (model, optimizer, SGD):
        with pytest.raises(TypeError, match="plain torch"):
            pk.AmpOptimizer(wrong)
    with pytest.warns(UserWarning, match="duplicate"), pytest.raises(ValueError, match="twice"):
        pk.AmpOptimizer(SGD([model.w, model.w]))
    with pytest.raises(TypeError, match="item"):
        optimizer.backward(1.0)
    with pytest.raises(ValueError, match="mean"):
        optimizer.backward(model.w * 2)
    with pytest.raises(ValueError, match="no_grad"):
        optimizer.backward(torch.ones(()))


def test_a_step_inside_autocast_of_another_half_dtype(device):
    model = nn.Sequential(nn.Linear(8, 9000), nn.BatchNorm1d(9000)).to(device, torch.bfloat16)
    optimizer = pk.AmpOptimizer(SGD(model.parameters()), model, loss_scale=1)
    optimizer.backward(model(batch(model, 0)).float().pow(2).mean())
    with optimizer.autocast():
        norm = pk.clip_grad_norm_(model, None)
        assert optimizer.clip_grad_norm_(None) == norm
        optimizer.step()
    assert optimizer.grad_norm == norm


@pytest.mark.cuda
def test_autocast_follows_the_gpu_when_the_first_parameter_is_on_the_cpu():
    table, model = nn.Embedding(2, 8), mlp("cuda")
    optimizer = pk.AmpOptimizer(SGD([*table.parameters(), *model.parameters()]))
    with optimizer.autocast():
        output = model(table.weight.cuda())
    optimizer.backward(output.float().mean() / 100)
    optimizer.step()
    assert (output.dtype, optimizer.step_was_skipped) == (torch.float16, False)
