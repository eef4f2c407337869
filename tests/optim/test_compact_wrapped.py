"""CompactAdamW in AmpOptimizer and in checkpoints, and the kernel for an AdamW that is not fused."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.optim import AdamW
from torch.utils.checkpoint import checkpoint

import precision_kit as pk
from precision_kit.cli.bench.clocks import CpuClock
from precision_kit.kernels import adam
from precision_kit.optim.compact import remainders
from tests.helpers import count_host_reads, relative_error
from tests.kernels.backends import every_dtype
from tests.optim.test_compact import SHAPES, drift, gradient, snapshot, train, weights
from tests.optim.toys import assert_identical

pytestmark = pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")

halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])


def backward(model, optimizer, step, factor=1.0):
    terms = ((weight.float() * gradient(weight.shape, step).to(weight.device)).sum() for weight in model)
    optimizer.backward(sum(terms) * factor)


def steps(model, optimizer, numbers):
    for step in numbers:
        backward(model, optimizer, step)
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


@every_dtype
@pytest.mark.parametrize(
    "unscale", [None, {}, {"weights": True}], ids=["in the kernel", "early", "on weights"]
)
def test_it_unscales_clips_and_skips_with_no_masters(device, dtype, unscale):
    """The true gradients are far below fp16's range, and `eps` is of their size, so their scale matters."""
    model, exact, small = weights(dtype, device=device), weights(torch.float64), 2.0**-26
    inner, reference = pk.CompactAdamW(model, eps=1e-9), AdamW(exact, eps=1e-9)
    optimizer = pk.AmpOptimizer(inner, model, loss_scale=2.0**25, max_grad_norm=10 * small)
    for step in range(12):
        backward(model, optimizer, step, torch.inf if step == 5 else small)
        if unscale is not None:
            optimizer.unscale_(**unscale)
            assert step == 5 or relative_error(model[0].grad, gradient(SHAPES[0], step) * small) < 1e-3
        if step % 3 == 0:
            backward(model, optimizer, step, small)
        before = snapshot(model, inner)
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        assert optimizer.step_was_skipped == (step == 5)
        if step == 5:
            assert_identical(snapshot(model, inner), before)
            continue
        for weight in exact:
            weight.grad = gradient(weight.shape, step).double() * small * (2 if step % 3 == 0 else 1)
        norm = torch.linalg.vector_norm(torch.cat([weight.grad.flatten() for weight in exact]))
        assert norm > 10 * small and relative_error(optimizer.grad_norm, norm) < 1e-3
        nn.utils.clip_grad_norm_(exact, 10 * small)
        reference.step()
    assert all(a is b for a, b in zip(optimizer.param_groups[0]["params"], model, strict=True))
    assert drift(map(optimizer.master, model), exact, weights()) < 0.02


def test_a_step_reads_no_value_on_the_host(device):
    model = weights(torch.float16, device=device)
    optimizer = pk.AmpOptimizer(pk.CompactAdamW(model), loss_scale=pk.LossScaler(64), max_grad_norm=1.0)
    backward(model, steps(model, optimizer, [0]), 1)
    with count_host_reads() as reads:
        optimizer.step()
    assert reads.count == 0 and optimizer.state[model[0]]["step"] == 2


def test_beside_muon_only_muons_weights_get_masters():
    def build():
        model = weights(torch.float16, [(20, 300), (300,), (16, 16)])
        members = [torch.optim.Muon(model[2:]), pk.CompactAdamW(model[:2])]
        return model, pk.AmpOptimizer(members, loss_scale=64)

    (model, optimizer), alone, (other, resumed) = (
        build(),
        weights(torch.float16, [(20, 300), (300,)]),
        build(),
    )
    steps(model, optimizer, range(2))
    backward(model, optimizer, 2, torch.inf)
    optimizer.step()
    optimizer.zero_grad()
    assert list(optimizer.state_dict()["amp"]["master_weights"]) == [0]
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_identical(
        snapshot(other, steps(other, resumed, [2])), snapshot(model, steps(model, optimizer, [2]))
    )
    wanted = train(pk.CompactAdamW(alone), range(3))
    assert_identical(list(map(optimizer.master, model[:2])), list(map(wanted.master, alone)))


@halves
@pytest.mark.parametrize("nested", [False, True])
def test_micro_batches_sum_as_in_fp32(device, dtype, nested):
    model = weights(dtype, device=device)[:-1]
    optimizer = pk.AmpOptimizer(pk.CompactAdamW(model), loss_scale=1)
    x = torch.ones((), device=device, requires_grad=True)

    def loss(step):
        return lambda x: x * sum((w.float() * gradient(w.shape, step).to(device)).sum() for w in model)

    for _ in range(3):  # Whatever these leave behind must go with the gradients.
        backward(model, optimizer, 0, 300.0)
    model.zero_grad(set_to_none=False)
    if nested:
        optimizer.backward(sum(checkpoint(loss(step), x, use_reentrant=True) for step in range(64)))
    for step in () if nested else range(64):
        backward(model, optimizer, step)
    for weight in model:
        exact = sum(gradient(weight.shape, step).double() for step in range(64))
        assert relative_error(weight.grad, exact) <= 1.02 * relative_error(exact.to(dtype), exact)


@pytest.mark.skipif(
    torch.__version__ < "2.14" and not torch.cuda.is_available(),
    reason="older fake tensors may need a driver",
)
@halves
def test_micro_batches_sum_under_cudas_autocast(dtype):
    """Its rules differ from the CPU's, and fake tensors follow them with no GPU."""
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            grad = torch.empty(8, 8, dtype=dtype, device="cuda")
            remainders.add_(grad, remainders.new_remainder(grad), grad, 64)
        assert torch.is_autocast_enabled("cuda")
    finally:
        torch.set_autocast_enabled("cuda", False)


def peak_of(make, micro_batches):
    def run():
        model = nn.ParameterList(torch.ones(512, 512, dtype=torch.bfloat16) for _ in range(32))
        optimizer = pk.AmpOptimizer(make(model), max_grad_norm=1.0)
        for _ in range(2):
            for _ in range(micro_batches):
                optimizer.backward(sum(weight.sum() for weight in model))
            optimizer.step()
            optimizer.zero_grad()

    return CpuClock().peak_bytes(type("Trial", (), {"run": run})) / (32 * 512 * 512)


@pytest.mark.parametrize(
    ("make", "micro_batches", "size"), [(pk.CompactAdamW, 1, 7), (pk.CompactAdamW, 2, 9), (AdamW, 1, 16)]
)
def test_the_bytes_of_a_parameter(make, micro_batches, size):
    assert size < peak_of(make, micro_batches) < size + 0.4


@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"foreach": True}, {"fused": False}], ids=str)
def test_adamw_takes_the_kernel_unless_an_implementation_was_chosen(options, monkeypatch):
    model, exact, taken, update = weights(), weights(torch.float64), [], adam.update
    model[4].data = model[4].data.float()
    adam.is_usable(torch.device("cpu"), adam.Variant(torch.bfloat16, torch.bfloat16, "amsgrad" in options))
    monkeypatch.setattr(
        adam, "update", lambda batches, *rest: taken.append(len(batches[0][1])) or update(batches, *rest)
    )
    optimizer = pk.AmpOptimizer(AdamW(model, **options), loss_scale=8)
    settings = {**optimizer.param_groups[0], "params": None}
    backward(model, optimizer, 0, torch.inf)
    optimizer.step()
    optimizer.zero_grad()
    assert not optimizer.state
    steps(model, optimizer, range(3))
    train(AdamW(exact, **options), range(3))
    assert taken == ([] if options.keys() & {"foreach", "fused"} else [len(SHAPES) - 1] * 3)
    assert {**optimizer.param_groups[0], "params": None} == settings
    assert drift(map(optimizer.master, model), exact, weights()) < 1e-3


def test_an_adamw_whose_state_is_in_another_memory_order_is_not_fused():
    model, exact = (weights(dtype, [(20, 30), (30, 20)]) for dtype in (torch.bfloat16, torch.float64))
    model[1].data = model[1].data.float()
    optimizer = steps(model, pk.AmpOptimizer(AdamW(model)), range(2))
    for entry in optimizer.state.values():
        entry["exp_avg"] = entry["exp_avg"].t().contiguous().t()
    steps(model, optimizer, range(2, 4))
    train(AdamW(exact), range(4))
    assert drift(map(optimizer.master, model), exact, weights(shapes=[(20, 30), (30, 20)])) < 1e-3


KINDS = {
    "compact": (torch.bfloat16, lambda model: pk.CompactAdamW(model, 1e-5)),
    "compact, wrapped": (torch.bfloat16, lambda model: pk.AmpOptimizer(pk.CompactAdamW(model, 1e-5))),
    "masters": (torch.bfloat16, lambda model: pk.AmpOptimizer(AdamW(model, 1e-5))),
    "fp32": (torch.float32, lambda model: AdamW(model, 1e-5)),
}


def build(kind):
    model = weights(KINDS[kind][0])
    return model, KINDS[kind][1](model)


def go(model, optimizer, numbers):
    return (
        steps(model, optimizer, numbers)
        if isinstance(optimizer, pk.AmpOptimizer)
        else train(optimizer, numbers)
    )


def masters(model, optimizer):
    return [getattr(optimizer, "master", torch.detach)(weight).detach() for weight in model]


@pytest.mark.parametrize("new", KINDS)
@pytest.mark.parametrize("old", KINDS)
def test_a_checkpoint_carries_a_run_from_one_optimizer_to_another(old, new, tmp_path):
    """At this rate all that has been learnt is in the low bits."""
    (model, optimizer), (other, resumed), exact = build(old), build(new), weights(torch.float64)
    pk.save_checkpoint(tmp_path / "run.pt", model=model, optimizer=go(model, optimizer, range(20)))
    pk.load_checkpoint(tmp_path / "run.pt", model=other, optimizer=go(other, resumed, [99]))
    assert drift(masters(other, resumed), masters(model, optimizer), weights()) < 0.01
    go(other, resumed, range(20, 30))
    train(AdamW(exact, 1e-5), range(30))
    assert drift(masters(other, resumed), exact, weights()) < 0.04
    if "compact" in old and "compact" in new:
        assert_identical(snapshot(other, resumed), snapshot(model, go(model, optimizer, range(20, 30))))


@every_dtype
@pytest.mark.parametrize("saved", [torch.float16, torch.bfloat16], ids=str)
def test_a_resume_in_another_dtype_keeps_the_low_bits(saved, dtype, tmp_path):
    model, other = weights(saved), weights(dtype)
    optimizer, resumed = train(pk.CompactAdamW(model, 1e-5), range(20)), pk.CompactAdamW(other)
    pk.save_checkpoint(tmp_path / "run.pt", model=model, optimizer=optimizer)
    pk.load_checkpoint(tmp_path / "run.pt", model=other, optimizer=resumed)
    assert drift(masters(other, resumed), masters(model, optimizer), weights(saved)) < 0.01


@pytest.mark.parametrize("kind", ["compact", "compact, wrapped"])
def test_state_dicts_carry_a_run_from_masters_and_back(kind):
    (first, a), (second, b), (third, c), exact = (
        build("masters"),
        build(kind),
        build("masters"),
        weights(torch.float64),
    )
    b.load_state_dict(go(first, a, range(10)).state_dict())
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="adamw_state_dict"):
        c.load_state_dict(b.state_dict())
    c.load_state_dict(go(second, b, range(10, 20)).adamw_state_dict())
    third.load_state_dict(second.state_dict())
    train(AdamW(exact, 1e-5), range(30))
    assert drift(masters(third, go(third, c, range(20, 30))), exact, weights()) < 0.03


@pytest.mark.parametrize(
    "make", [torch.optim.SGD, torch.optim.RAdam, lambda params: AdamW(params, amsgrad=True)]
)
def test_a_checkpoint_of_another_optimizer_is_refused(make, tmp_path):
    (model, optimizer), other = build("compact"), weights()
    pk.save_checkpoint(tmp_path / "run.pt", model=other, optimizer=train(make(other), [0]))
    with pytest.raises(pk.CheckpointError, match="mode='eval'"):
        pk.load_checkpoint(tmp_path / "run.pt", model=model, optimizer=optimizer)
    assert_identical(snapshot(model, optimizer), [list(weights()), {}])


def test_an_int8_layer_sees_each_update():
    layer, x = pk.Int8Linear(256, 32).bfloat16(), torch.randn(32, 256).bfloat16()
    optimizer = pk.CompactAdamW(layer.parameters(), 1e-2)
    for _ in range(3):
        layer(x).sum().backward()
        optimizer.step()
        with torch.no_grad():
            assert relative_error(layer(x), nn.functional.linear(x, layer.weight, layer.bias)) < 0.03
    assert "blocks" in optimizer.state[layer.weight]
