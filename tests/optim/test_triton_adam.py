"""The Triton update for Adam, against torch's. On a CPU these run in a process with Triton's interpreter."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.optim import Adam, AdamW

import precision_kit as pk
from precision_kit import amp
from precision_kit.kernels import adam
from tests.kernels.backends import triton_device  # noqa: F401
from tests.optim.toys import assert_identical, snapshot

pytestmark = pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")

SETTINGS = {
    "adamw": functools.partial(AdamW, lr=1e-2, weight_decay=0.1),
    "adam with everything": functools.partial(
        Adam, lr=1e-2, betas=(0.0, 0.9), weight_decay=0.1, amsgrad=True, maximize=True
    ),
}


@pytest.fixture
def device(triton_device):  # noqa: F811
    return triton_device


@pytest.fixture
def rows_taken(monkeypatch):
    """For each step that used the kernel, the number of parameters that it updated."""
    counts, update = [], adam.update

    def counting(batches, divisor, skipped, launcher=None):
        if launcher is None:
            counts.append(sum(len(rows) for _, rows in batches))
        update(batches, divisor, skipped, launcher)

    monkeypatch.setattr(adam, "update", counting)
    return counts


def mixed(device, dtype):
    """Several chunks, a scalar, no elements, channels-last, and last an fp32 weight that torch must take."""
    shapes = [(17, 1000), (), (0,), (2, 3, 4, 5), (7,)]
    model = nn.ParameterList([torch.randn(shape).to(device, dtype) for shape in shapes])
    model[3].data = model[3].data.to(memory_format=torch.channels_last)
    model[4].data = model[4].data.float()
    return model


def in_two_groups(make, params, **options):
    return make([{"params": params[:2]}, {"params": params[2:], "lr": 0.1, "eps": 1e-3}], **options)


def loss_with(model, gradients):
    return sum((weight.float() * gradient).sum() for weight, gradient in zip(model, gradients, strict=True))


def some_gradients(model):
    return [torch.randint(-64, 65, weight.shape).to(weight.device) / 64 for weight in model]


@pytest.mark.parametrize(
    ("name", "dtype", "unscale"),
    [
        ("adamw", torch.float16, False),
        ("adamw", torch.bfloat16, True),
        ("adam with everything", torch.bfloat16, False),
    ],
)
def test_agrees_with_torch_in_float64(device, rows_taken, name, dtype, unscale):
    model = mixed(device, dtype)
    exact = copy.deepcopy(model).double()
    inner = in_two_groups(SETTINGS[name], list(model), fused=True)
    optimizer = pk.AmpOptimizer(inner, loss_scale=64, max_grad_norm=20.0)
    reference = in_two_groups(SETTINGS[name], list(exact))
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, 0.9) for each in (inner, reference)]
    for step in range(4):
        gradients = some_gradients(model)
        optimizer.backward(loss_with(model, gradients))
        for weight, gradient in zip(exact, gradients, strict=True):
            weight.grad = gradient.double()
        if step == 2:
            model[0].data[3] = exact[0].data[3] = 8.0
            model[1].grad = exact[1].grad = None
        if unscale:
            optimizer.unscale_()
        nn.utils.clip_grad_norm_(exact, 20.0)
        for each in (optimizer, reference, *schedulers):
            each.step()
        optimizer.zero_grad()
    assert rows_taken == [4, 3, 4]
    for weight, theirs in zip(model, exact, strict=True):
        master = optimizer.master(weight)
        assert torch.equal(weight, master.to(weight.dtype))
        ours, theirs = {"": master, **optimizer.state[weight]}, {"": theirs, **reference.state[theirs]}
        torch.testing.assert_close(ours, theirs, rtol=2e-6, atol=1e-6, check_dtype=False, check_device=False)


def test_a_skip_leaves_no_trace_and_a_resume_is_exact(device, rows_taken):
    def build():
        torch.manual_seed(0)
        model = mixed(device, torch.float16)[1:]
        return model, pk.AmpOptimizer(AdamW(model.parameters(), fused=True), loss_scale=pk.LossScaler(64))

    def step(model, optimizer, gradients):
        optimizer.backward(loss_with(model, gradients))
        optimizer.step()
        optimizer.zero_grad()

    unbroken, resumed = build(), build()
    gradients = some_gradients(unbroken[0])
    step(*unbroken, gradients)
    before = snapshot(*unbroken)
    step(*unbroken, [gradients[0] * torch.nan, *gradients[1:]])
    assert rows_taken == [3] and unbroken[1].step_was_skipped
    assert_identical(snapshot(*unbroken), before)
    for old, new in zip(unbroken, resumed, strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    for run in (unbroken, resumed):
        step(*run, gradients)
    assert_identical(snapshot(*resumed), snapshot(*unbroken))


def test_apex_o2_and_a_learning_rate_in_a_tensor(device, rows_taken):
    model = nn.Linear(3, 1, bias=False, device=device)
    nn.init.zeros_(model.weight)
    optimizer = Adam(model.parameters(), torch.tensor(0.25, device=device), fused=True)
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=8)
    for _ in range(3):
        with amp.scale_loss(model(torch.ones(3, device=device)), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        optimizer.zero_grad()
    amp._amp_state.__init__()
    assert rows_taken == [1, 1] and model.weight.tolist() == [[-0.75] * 3]


def steps_of_one_weight(device, prepare=lambda inner: None):
    weight = nn.Parameter(torch.zeros(3, device=device, dtype=torch.float16))
    inner = Adam([weight], 0.25, fused=True)
    optimizer = pk.AmpOptimizer(inner, loss_scale=8)
    prepare(inner)
    for _ in range(3):
        optimizer.backward(weight.sum())
        optimizer.step()
    return weight.tolist()


def test_a_step_hook_still_sees_the_masters_gradients(device, rows_taken):
    seen = []

    def hook(inner, *_):
        seen.append(inner.param_groups[0]["params"][0].grad is not None)

    assert steps_of_one_weight(device, lambda inner: inner.register_step_pre_hook(hook)) == [-0.75] * 3
    assert seen == [True] * 3 and not rows_taken


def test_a_wrong_kernel_is_caught_before_it_is_used(device, rows_taken, monkeypatch):
    from precision_kit.kernels.triton import adam as kernel

    settings = kernel._settings
    monkeypatch.setattr(kernel, "_settings", lambda group, lr: settings(group, lr * 1.01))
    monkeypatch.setattr(adam, "is_usable", functools.cache(adam.is_usable.__wrapped__))
    with pytest.warns(RuntimeWarning, match="torch's slower step.*master differs") as caught:
        assert steps_of_one_weight(device) == [-0.75] * 3
    assert sum(issubclass(each.category, RuntimeWarning) for each in caught) == 1 and not rows_taken
