import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

import precision_kit as pk
from tests.helpers import count_host_reads
from tests.optim.toys import assert_identical, backward, batch, mlp, ones, snapshot, train


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fused", [False, True])
def test_endless_nan_losses_raise_and_leave_the_weights_alone(device, fused, dtype):
    model = mlp(device)
    optimizer = pk.AmpOptimizer(AdamW(model.parameters(), fused=fused), model, dtype=dtype)
    train(model, optimizer, range(5))
    before, errors = snapshot(model, optimizer), {}
    for step in range(1, 201):
        optimizer.backward(model(batch(model, 0)).sum() * torch.nan)
        try:
            optimizer.step()
        except pk.NonFiniteGradientsError as error:
            errors[step] = error
        optimizer.zero_grad()
    assert 50 <= min(errors) <= 100
    error = errors[min(errors)]
    assert isinstance(error, FloatingPointError)
    assert "0.weight, 0.bias, 2.weight, 2.bias" in str(error)
    assert "The loss itself was not finite" in str(error)
    assert_identical(snapshot(model, optimizer), before)
    assert optimizer.loss_scale == (2**-14 if dtype == torch.float16 else 1)
    train(model, optimizer, [0])
    assert not optimizer.step_was_skipped
    assert all(param.isfinite().all() for param in model.parameters())


def test_skips_that_are_not_in_a_row_never_raise(device):
    model, optimizer = ones(device, fused=True)
    for step in range(1, 201):
        backward(model, optimizer, 1.0 if step % 50 == 0 else torch.inf)
        optimizer.step()
        optimizer.zero_grad()
    assert model.w.item() == -3


@pytest.mark.parametrize("fused", [False, True])
def test_the_report_describes_the_last_skipped_step(device, fused):
    model = mlp(device)
    optimizer = pk.AmpOptimizer(AdamW(model.parameters(), fused=fused), model, loss_scale=pk.LossScaler(512))
    train(model, optimizer, [0])
    assert not optimizer.overflow_report()
    assert str(optimizer.overflow_report()) == "No step has been skipped."
    with model[2].bias.register_hook(lambda grad: grad * torch.inf):
        train(model, optimizer, [1])
    assert optimizer.step_was_skipped
    train(model, optimizer, [2])
    optimizer.add_param_group({"params": nn.Parameter(torch.ones(1, device=device))})
    train(model, optimizer, [3])
    report = optimizer.overflow_report()
    assert (report.parameters, report.loss_was_finite, report.loss_scale) == (["2.bias"], True, 512)
    assert "512 was probably too high" in str(report)


@pytest.mark.parametrize(("named", "expected"), [(True, "w"), (False, "param_groups[0][0]")])
def test_names_without_a_model(named, expected):
    model, _ = ones("cpu", torch.float16, master_weights=False)
    optimizer = pk.AmpOptimizer(SGD(model.named_parameters() if named else model.parameters()), loss_scale=1)
    optimizer.backward((model.w - 1).sqrt().sum())
    optimizer.step()
    assert optimizer.overflow_report().parameters == [expected]
    assert "the backward pass itself" in str(optimizer.overflow_report())


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
def test_batch_norm_statistics_survive_an_overflowing_batch(device, weights):
    model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).to(device, weights)
    optimizer = pk.AmpOptimizer(AdamW(model.parameters()), model, loss_scale=pk.LossScaler(128))
    train(model, optimizer, range(3))
    model[1].running_mean.add_(1)  # As loading a checkpoint would.
    before = [model[1].running_mean.clone(), model[1].running_var.clone()]
    with optimizer.autocast():
        loss = model(batch(model, 0) * 1e6).float().mean()
    assert not model[1].running_mean.isfinite().any()
    optimizer.backward(loss)
    optimizer.step()
    assert optimizer.step_was_skipped
    assert_identical([model[1].running_mean, model[1].running_var], before)
    with optimizer.autocast():
        assert model.eval()(batch(model, 1)).isfinite().all()


def test_the_guard_touches_only_what_is_not_finite(device):
    model = nn.Sequential(nn.LazyBatchNorm1d(), nn.BatchNorm1d(2, track_running_stats=False)).to(device)
    weight = nn.Parameter(torch.ones(1, device=device))
    optimizer = pk.AmpOptimizer(SGD([weight]), model)
    model(torch.randn(4, 2, device=device))
    model[0].running_var.copy_(torch.tensor([torch.inf, 7.0]))
    optimizer.backward(weight.sum())
    optimizer.step()
    assert not optimizer.step_was_skipped
    assert model[0].running_var.tolist() == [1, 7]


def test_a_captured_step_never_reads_and_the_flag_then_checks(monkeypatch):
    """A stand-in for capture, so that these branches run without a GPU."""
    model, optimizer = ones("cpu", fused=True)
    for module in ("engine", "overflow", "accumulation", "guards.marks"):
        monkeypatch.setattr(f"precision_kit.optim.{module}.is_capturing", lambda device: True)
    with count_host_reads() as reads:
        for _ in range(120):
            backward(model, optimizer, torch.inf)
            optimizer.step()
            optimizer.zero_grad()
    assert reads.count == 0
    with pytest.raises(pk.NonFiniteGradientsError, match="120 steps"):
        _ = optimizer.step_was_skipped
    model, plain = ones("cpu")
    backward(model, plain, 1.0)
    with pytest.raises(RuntimeError, match="fused=True and capturable=True"):
        plain.step()


@pytest.mark.cuda
@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
def test_a_replayed_graph_equals_eager_steps(weights):
    def run(captured):
        torch.manual_seed(0)
        model = mlp("cuda", weights)
        inner = AdamW(model.parameters(), fused=True, capturable=True)
        optimizer = pk.AmpOptimizer(inner, model, loss_scale=pk.LossScaler(64), max_grad_norm=1.0)
        x, factor = batch(model, 0), torch.ones((), device="cuda")

        def step():
            optimizer.zero_grad()
            with optimizer.autocast():
                loss = model(x).float().pow(2).mean() * factor
            optimizer.backward(loss)
            optimizer.step()

        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.current_stream().wait_stream(side)
        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
        history = []
        for value in (1, torch.inf, 1):
            factor.fill_(value)
            graph.replay() if captured else step()
            history.append((optimizer.step_was_skipped, optimizer.loss_scale))
        assert history == [(False, 64), (True, 32), (False, 32)]
        return snapshot(model, optimizer)

    torch.testing.assert_close(run(captured=True), run(captured=False))
