"""CompactAdamW as a plain optimizer, against AdamW in float64, and its stored state."""

import copy
import io
import math
import pickle
import struct

import pytest
import torch
from torch import nn
from torch.optim import AdamW

import precision_kit as pk
from precision_kit.cli.bench.clocks import CpuClock
from precision_kit.kernels import compact
from tests.helpers import ROOT, relative_error
from tests.kernels.backends import every_dtype
from tests.optim.toys import assert_identical

pytestmark = pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")

SHAPES = [(20, 300), (8, 16, 6, 6), (2, 9, 256), (600, 8), (300,), (), (0, 70)]
STORED = ROOT / "tests" / "data" / "compact-v1.pt"


def weights(dtype=torch.bfloat16, shapes=SHAPES, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    values = (torch.randn(shape, generator=generator).mul(0.02).bfloat16() for shape in shapes)
    return nn.ParameterList([value.to(device, dtype) for value in values])


def gradient(shape, step):
    """Noise round a steady mean. Its size differs a hundredfold within a row. Any dtype holds it exactly."""
    steady, noisy = (torch.Generator().manual_seed(seed) for seed in (12345, step))
    size = torch.empty(shape).uniform_(-7, 0, generator=steady).exp2()
    values = (0.2 * torch.randn(shape, generator=steady) + torch.randn(shape, generator=noisy)) * size
    return values.bfloat16().half().float()


def train(optimizer, steps):
    for step in steps:
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = gradient(param.shape, step).to(param)
        optimizer.step()
    return optimizer


def drift(masters, exact, start):
    moved = [
        torch.cat([(a.double().cpu() - b.double()).flatten() for a, b in zip(each, start, strict=True)])
        for each in (masters, exact)
    ]
    return relative_error(*moved)


def snapshot(model, optimizer):
    return copy.deepcopy([list(model), optimizer.state_dict()["state"]])


@every_dtype
@pytest.mark.parametrize(("lr", "limit"), [(1e-3, 0.025), (1e-5, 0.07)])
def test_it_follows_adamw_in_float64(device, dtype, lr, limit):
    model, exact = weights(dtype, device=device), weights(torch.float64)

    def build(make, params):
        other = {"params": params[1:], "betas": (0.8, 0.95), "maximize": True, "weight_decay": 0.5}
        optimizer = make([{"params": params[:1]}, other], lr=lr)
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, 60, div_factor=2)

    ours, theirs = build(pk.CompactAdamW, list(model)), build(AdamW, list(exact))
    for step in range(60):
        for optimizer, schedule in (ours, theirs):
            train(optimizer, [step])
            schedule.step()
    for weight, wanted, start in list(zip(model, exact, weights(), strict=True))[:-1]:
        master = ours[0].master(weight)
        assert master.dtype == torch.float32 and torch.equal(master.to(dtype), weight)
        assert drift([master], [wanted], [start]) < (limit if "blocks" in ours[0].state[weight] else 1e-3)


@pytest.mark.parametrize(
    ("size", "eps"), [(1e-12, 1e-8), (1e-9, 1e-8), (1e-4, 1.0), (1e-12, 1e-20), (1e12, 1e-8)]
)
def test_gradients_of_any_size_beside_any_eps(size, eps):
    ours, theirs = (
        torch.zeros(16, 256, dtype=dtype, requires_grad=True) for dtype in (torch.float32, torch.float64)
    )
    optimizers = pk.CompactAdamW([ours], eps=eps), AdamW([theirs], eps=eps)
    for step in range(50):
        grad = gradient(ours.shape, step) * size
        grad[:8] *= step % 20 == 3  # As the rows of rare tokens are.
        grad[:, 0] = 0
        ours.grad, theirs.grad = grad, grad.double()
        for optimizer in optimizers:
            optimizer.step()
    assert relative_error(ours[:8], theirs[:8]) < 0.03 and relative_error(ours[8:], theirs[8:]) < 0.03
    assert not ours[:, 0].any()


@every_dtype
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_a_gradient_that_is_not_finite_touches_only_its_own_element(dtype, bad):
    runs = []
    for value in (bad, 0.0):
        (weight,) = weights(dtype, [(16, 256)])
        optimizer = pk.CompactAdamW([weight])
        for step in range(4):
            weight.grad = gradient(weight.shape, step).to(dtype)
            weight.grad[3, 7] = torch.tensor(value if step == 1 else 0.0)
            optimizer.step()
        runs.append(optimizer.master(weight))
    assert runs[0][3, 7].isnan() != torch.tensor(bad, dtype=torch.float64).to(dtype).isfinite()
    runs[0][3, 7] = runs[1][3, 7]
    assert_identical(*runs)


@every_dtype
@pytest.mark.parametrize("staged", [1 << 22, 1000])
def test_the_memory_format_changes_no_bit(device, dtype, staged, monkeypatch):
    monkeypatch.setattr(compact, "_STAGED", staged)
    plain, other = weights(dtype, device=device), weights(dtype, device=device)
    other[1].data = other[1].data.to(memory_format=torch.channels_last)
    for at in (0, 3):
        other[at].data = other[at].data.t().contiguous().t()
    wide = torch.ones(600, dtype=dtype, device=device)
    other[4].data = wide[::2].copy_(other[4].data)
    strides = [weight.stride() for weight in other]
    optimizers = [train(pk.CompactAdamW(model), range(3)) for model in (plain, other)]
    assert_identical(snapshot(other, optimizers[1]), snapshot(plain, optimizers[0]))
    assert_identical(*(list(map(o.master, m)) for o, m in zip(optimizers, (plain, other), strict=True)))
    assert [weight.stride() for weight in other] == strides and (wide[1::2] == 1).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_edit_of_a_weight_stands_and_a_rate_of_zero_moves_nothing(dtype):
    model = weights(dtype)[:-1]
    optimizer = train(pk.CompactAdamW(model), range(3))
    optimizer.param_groups[0]["lr"] = 0.0
    before = [optimizer.master(weight) for weight in model]
    assert_identical(list(map(train(optimizer, range(20)).master, model)), before)
    for value in (0.0, -3.0):
        for weight in model:
            weight.data.fill_(value)
        train(optimizer, range(3))
        assert all((weight == value).all() for weight in model)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_it_takes_three_bytes_and_copies_no_large_tensor(backend):
    (weight,) = weights(shapes=[(4000, 1024)])
    weight.grad, optimizer = torch.ones_like(weight), pk.CompactAdamW([weight])
    with pk.int8_backend(backend):
        peak = CpuClock().peak_bytes(type("Trial", (), {"run": optimizer.step}))
    assert 3 < sum(value.nbytes for value in optimizer.state[weight].values()) / weight.numel() < 3.05
    assert 3 < peak / weight.numel() < (3.3 if backend == "auto" else 4.5)


def test_a_closure_hooks_and_autograds_check_of_versions():
    layer, calls = nn.Linear(256, 16), []
    optimizer = pk.CompactAdamW(layer.parameters(), torch.tensor(0.25), weight_decay=0)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    before, stale = layer.weight.detach().clone(), layer.weight.square().sum()

    def closure():
        layer.weight.sum().backward()
        return "the loss"

    assert optimizer.step(closure) == "the loss" and calls == [1] and layer.bias not in optimizer.state
    torch.testing.assert_close(layer.weight, before - 0.25)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize(
    "setting",
    [
        *({"lr": value} for value in (-1, math.nan, math.inf, "1e-3", None, torch.ones(2))),
        *({"betas": value} for value in ((0.9, 1.0), (-0.1, 0.9), (0.9,), 0.9, (0.9, 0.99, 0.999))),
        *({"eps": value} for value in (0, -1e-8, math.nan)),
        {"weight_decay": -0.1},
        {"maximize": "no"},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_wherever_it_is_given(setting):
    model, errors, (name,) = weights()[:2], (TypeError, ValueError), setting
    with pytest.raises(errors, match=name):
        pk.CompactAdamW(model, **setting)
    optimizer = pk.CompactAdamW(model[:1])
    with pytest.raises(errors, match=name):
        optimizer.add_param_group({"params": model[1], **setting})
    optimizer.add_param_group({"params": model[1]})
    optimizer.param_groups[1].update(setting)
    with pytest.raises(errors, match=name):
        train(optimizer, [0])
    assert_identical(snapshot(model, optimizer), [list(weights()[:2]), {}])


@pytest.mark.parametrize("kind", ["sparse", "complex64", "float64", "of shape"])
def test_what_it_cannot_update_is_refused_before_any_change(kind):
    model = weights(torch.float32)[:2]
    optimizer = train(pk.CompactAdamW(model.named_parameters()), [0])
    if kind == "sparse":
        model[1].grad = model[1].grad.to_sparse()
    else:
        model[1].data = torch.ones(80, 80) if kind == "of shape" else model[1].data.to(getattr(torch, kind))
        model[1].grad = torch.ones_like(model[1])
    before = copy.deepcopy([model[0], optimizer.state_dict()["state"]])
    with pytest.raises(ValueError, match=f" 1 .*{kind}"):
        optimizer.step()
    assert_identical([model[0], optimizer.state_dict()["state"]], before)
    with pytest.raises(ValueError, match="not among"):
        optimizer.master(model[0].data)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_whose_values_are_not_at_their_address(dtype, wrapped):
    runs = []
    for lazy in (True, False):
        model = weights(dtype, [(20, 300), (300,)] * 3)
        inner = train(pk.CompactAdamW(model), [0])
        optimizer = pk.AmpOptimizer(inner, loss_scale=1, max_grad_norm=1.0) if wrapped else inner
        optimizer.zero_grad()
        terms = [weight.sgn().sum() if lazy else weight.sum() * 0 for weight in model[:2]]
        terms += [(weight * gradient(weight.shape, 1)).sum() for weight in model[2:]]
        if lazy:
            for weight in model[4:]:
                weight.data = torch._neg_view(-weight.data)
            inner.state[model[3]]["exp_avg"] = torch._neg_view(-inner.state[model[3]]["exp_avg"])
        getattr(optimizer, "backward", torch.Tensor.backward)(sum(terms))
        assert wrapped or model[0].grad._is_zerotensor() == lazy  # AmpOptimizer gives them memory.
        for weight in model[2:4] if lazy else ():
            weight.grad = torch._neg_view(-weight.grad)
        optimizer.step()
        runs.append([inner.master(weight) for weight in model])
    torch.testing.assert_close(*runs, rtol=0, atol=1e-6)


@pytest.mark.parametrize("left", [0, 2])
@pytest.mark.parametrize("victim", ["weight", "grad", "residual", "mean", "square", "blocks", "step", "meta"])
def test_a_tensor_without_its_memory_is_refused_before_any_change(victim, left):
    model = weights(shapes=[(20, 300)] * 2)
    optimizer = train(pk.CompactAdamW(model), [0])
    entry, before = optimizer.state[model[1]], copy.deepcopy([model[0], optimizer.state[model[0]]])
    if victim == "meta":
        entry["mean"] = entry["mean"].to("meta")
    else:
        {"weight": model[1], "grad": model[1].grad, **entry}[victim].untyped_storage().resize_(left)
    try:
        optimizer.step()
    except ValueError as error:  # Not pytest.raises: to report a failure, pytest would print the tensor.
        message = str(error)
    assert "[0][1] has" in message and "memory" in message
    assert_identical([model[0], optimizer.state[model[0]]], before)


def test_a_model_on_the_meta_device_gets_its_state_there():
    model = weights(device="meta")
    entry = train(pk.CompactAdamW(model), range(2)).state[model[0]]
    assert entry["mean"].is_meta and entry["mean"].shape == model[0].shape


@every_dtype
@pytest.mark.parametrize("way", ["state_dict", "pickle"])
def test_a_resume_is_exact(device, dtype, way):
    model = weights(dtype, device=device)
    optimizer = train(pk.CompactAdamW(model, lr=1e-4), range(3))
    if way == "pickle":
        other, resumed = pickle.loads(pickle.dumps((model, optimizer)))
    else:
        torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        saved, other = torch.load(io.BytesIO(file.getvalue()), "cpu"), weights(dtype, device=device)
        resumed, seen = pk.CompactAdamW(other), []
        resumed.register_load_state_dict_pre_hook(lambda _, state: seen.append(len(state["state"])))
        resumed.register_load_state_dict_post_hook(lambda each: seen.append(len(each.state)))
        resumed.load_state_dict(saved[1])
        other.load_state_dict(saved[0])
        assert seen == [len(SHAPES)] * 2
    assert_identical(
        snapshot(other, train(resumed, range(3, 6))), snapshot(model, train(optimizer, range(3, 6)))
    )


def test_it_follows_a_model_that_is_cast():
    model, exact = weights(), weights(torch.float64)
    optimizer = pk.CompactAdamW(model)
    for turn, dtype in enumerate((torch.bfloat16, torch.float32, torch.float16)):
        model.to(dtype)
        train(optimizer, range(10 * turn, 10 * turn + 10))
    train(AdamW(exact), range(30))
    assert drift(map(optimizer.master, model), exact, weights()) < 0.025


def test_a_run_moves_from_adamw_and_back():
    model, exact = weights(torch.float32), weights(torch.float64)
    first, second, third = train(AdamW(model, 1e-4), range(10)), pk.CompactAdamW(model), AdamW(model)
    second.load_state_dict(first.state_dict())
    assert second.param_groups[0].keys() == pk.CompactAdamW(model).param_groups[0].keys()
    third.load_state_dict(train(second, range(10, 20)).adamw_state_dict())
    train(third, range(20, 30))
    train(AdamW(exact, 1e-4), range(30))
    assert drift(model, exact, weights()) < 0.02


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda params: torch.optim.SGD(params, momentum=0.9), "neither CompactAdamW's"),
        (lambda params: torch.optim.NAdam(params), "neither CompactAdamW's"),
        (lambda params: AdamW(params, amsgrad=True), "no amsgrad"),
        (lambda params: torch.optim.Adam(params, weight_decay=0.1), "as Adam does"),
        (lambda params: pk.CompactAdamW(params[::-1]), "of shape"),
        (lambda params: pk.CompactAdamW(params[1:]), r"groups of \[6\]"),
        ("cast", "casting ruins the codes"),
        ("newer", "version 2"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_before_any_change(make, message):
    model = weights()
    optimizer = train(pk.CompactAdamW(model), [0])
    saved = train((make if callable(make) else pk.CompactAdamW)(list(weights())), [1]).state_dict()
    if make == "cast":
        saved["state"][2]["mean"] = saved["state"][2]["mean"].bfloat16()
    if make == "newer":
        saved["param_groups"][0]["compact_version"] = 2
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(optimizer.state_dict(), before)


def as_float(bits):
    return struct.unpack("f", struct.pack("I", bits))[0]


def test_version_1_opens_and_is_as_its_page_says():
    stored = torch.load(STORED)
    model = nn.ParameterList(stored["weights"])
    optimizer = pk.CompactAdamW(model)
    optimizer.load_state_dict(stored["optimizer"])
    decoded = optimizer.adamw_state_dict()["state"]
    assert_identical([list(map(optimizer.master, model)), decoded], [stored["masters"], stored["adamw"]])
    entry = stored["optimizer"]["state"][0]
    for row, column in ((0, 0), (3, 255), (13, 256), (7, 299), (2, 5)):
        scale, least, floor, shift, _ = struct.unpack(
            "<5h", bytes(entry["blocks"][row, column // 256].tolist())
        )
        square, mean = (entry[name][row, column].item() for name in ("square", "mean"))
        bits = (least << 16) + (square - 1 << shift) if square else floor << 16
        assert decoded[0]["exp_avg_sq"][row, column] == as_float(bits)
        wanted = mean * as_float(scale << 16) * as_float((bits >> 1) + 0x1FC00000)
        assert decoded[0]["exp_avg"][row, column].item() == pytest.approx(wanted, rel=1e-6)


def test_a_pickle_of_version_1_goes_on_as_its_state_dict_does():
    stored = torch.load(STORED)
    pickled, model = pickle.loads(bytes(stored["pickle"].tolist())), nn.ParameterList(stored["weights"])
    optimizer = pk.CompactAdamW(model)
    optimizer.load_state_dict(stored["optimizer"])
    runs = [(each.param_groups[0]["params"], train(each, [9])) for each in (pickled, optimizer)]
    assert_identical(snapshot(*runs[0]), snapshot(*runs[1]))
