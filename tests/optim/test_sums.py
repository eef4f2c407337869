"""The micro-batches of half weights sum in fp32. In bf16, 256 + 1 is 256."""

import contextlib

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint

import precision_kit as pk
from precision_kit import amp
from precision_kit.compat.fp16_optimizer import FP16_Optimizer
from tests.optim.toys import backward, ones

pytestmark = pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")

PARTS = [256.0, *[1.0] * 8]


@pytest.mark.parametrize("how", ["backward", "scale", "plain", "checkpointed", "delayed", "FP16_Optimizer"])
def test_small_gradients_are_not_lost(device, how):
    model = nn.ParameterDict({"w": torch.zeros(1, device=device)})
    if how == "delayed":
        options = {"opt_level": "O2", "cast_model_type": torch.bfloat16, "loss_scale": 4, "num_losses": 2}
        _, optimizer = amp.initialize(model, SGD(model.parameters(), 1.0), **options)
        amp._amp_state.loss_scalers[1]._loss_scale = 16
    elif how == "FP16_Optimizer":
        optimizer = FP16_Optimizer(SGD(model.bfloat16().parameters(), 1.0), 4)
    else:
        scale = 4 if how in ("backward", "scale") else 1
        optimizer = pk.AmpOptimizer(SGD(model.bfloat16().parameters(), 1.0), loss_scale=scale)
    for expected in (-264, -528):
        for number, part in enumerate(PARTS, 1):
            loss = model.w.float().sum() * part
            if how == "delayed":
                with amp.scale_loss(loss, optimizer, number % 2, delay_unscale=number < len(PARTS)) as scaled:
                    scaled.backward()
            elif how == "checkpointed":
                x = torch.tensor(part, device=device, requires_grad=True)
                optimizer.scale(
                    checkpoint(lambda x: model.w.float().sum() * x, x, use_reentrant=True)
                ).backward()
            elif how in ("scale", "plain"):
                (optimizer.scale(loss) if how == "scale" else loss).backward()
            else:
                optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        assert model.w.item() == expected
    amp._amp_state.__init__()


@pytest.mark.parametrize("masters", [True, False])
@pytest.mark.parametrize(
    "how",
    ["mixed", "plain checkpoints", "checkpoints in one pass", "nested", "nested and ours", "beside another"],
)
def test_every_route_sums_in_fp32(device, how, masters):
    model, optimizer = ones(device, torch.bfloat16, loss_scale=1, master_weights=masters)
    stale = pk.AmpOptimizer(SGD(model.parameters())) if how == "beside another" else None
    x = torch.zeros((), device=device, requires_grad=True)

    def term(part, x=0):
        return model.w.float().sum() * part + x

    def nested(_):
        with torch.enable_grad():
            for part in PARTS:
                optimizer.backward(term(part)) if how == "nested and ours" else term(part).backward()

    for _ in range(2):
        if how.startswith("nested"):
            (loss := x * 1).register_hook(nested)
            optimizer.backward(loss)
        elif how == "checkpoints in one pass":
            loss = x
            for part in reversed(PARTS):
                loss = checkpoint(term, part, loss, use_reentrant=True)
            loss.backward()
        else:
            for number, part in enumerate(PARTS):
                if how == "plain checkpoints":
                    checkpoint(term, part, x, use_reentrant=True).backward()
                else:
                    term(part).backward() if number % 3 else optimizer.backward(term(part))
        assert model.w.grad.item() == 264
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.grad_norm == 264 and (stale is None or stale.grad_norm == 0)


@pytest.mark.parametrize(("scale", "plain"), [(1, False), (4, False), (1, True)])
def test_amp_without_masters_sums_in_fp32(device, scale, plain):
    model = nn.ParameterDict({"w": torch.zeros(1, device=device)})
    options = {"opt_level": "O3", "cast_model_type": torch.bfloat16, "loss_scale": scale}
    _, optimizer = amp.initialize(model, SGD(model.parameters(), 1.0), **options)
    for part in PARTS:
        loss = model.w.float().sum() * part
        with contextlib.nullcontext(loss) if plain else amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
    optimizer.step()
    assert model.w.item() == -264
    amp._amp_state.__init__()


def test_many_random_micro_batches_are_off_by_one_rounding():
    layer = nn.Linear(32, 1, bias=False).bfloat16()
    optimizer = pk.AmpOptimizer(SGD(layer.parameters()), dtype=torch.bfloat16)
    batches = (1 + 0.3 * torch.randn(512, 1, 32)).bfloat16()
    for x in batches:
        optimizer.backward(layer(x).float().sum())
    torch.testing.assert_close(layer.weight.grad.double(), batches.double().sum(0), rtol=2**-8, atol=0)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda model, _: model.w.grad.data.mul_(0.5), 134),
        (lambda model, _: model.w.grad.data.neg_(), -256),
        (lambda model, _: model.w.grad.data.zero_(), 4),
        (lambda model, _: model.zero_grad(), 4),
        (lambda _, optimizer: optimizer.unscale_(), 264),
    ],
)
def test_the_sum_follows_the_gradient_on_the_model(device, edit, expected):
    model, optimizer = ones(device, torch.bfloat16, loss_scale=1)
    for number, part in enumerate(PARTS):
        if number == 5:
            assert model.w.grad.item() == 260
            edit(model, optimizer)
        backward(model, optimizer, part)
    assert model.w.grad.item() == expected


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_step_with_one_pass_has_no_total(set_to_none):
    model, optimizer = ones("cpu", torch.bfloat16, loss_scale=1)
    for _ in range(2):
        backward(model, optimizer, 1.0)
        assert not optimizer._engine.sums._totals
        optimizer.step()
        optimizer.zero_grad(set_to_none)


def test_sparse_and_dense_passes_mix():
    table = nn.Embedding(3, 1, sparse=True).bfloat16()
    optimizer = pk.AmpOptimizer(SGD(table.parameters()), dtype=torch.bfloat16)
    for sparse in (True, False, False, True, False):
        optimizer.backward((table(torch.tensor([1])) if sparse else table.weight).float().mul(2).sum())
    assert table.weight.grad.flatten().tolist() == [6, 10, 6]


@pytest.mark.cuda
def test_a_graph_of_a_whole_accumulation_sums_in_fp32():
    model, optimizer = ones("cuda", torch.bfloat16, loss_scale=1, fused=True)
    parts = torch.tensor(PARTS, device="cuda")

    def step():
        optimizer.zero_grad()
        for part in parts:
            optimizer.backward(model.w.float().sum() * part)
        optimizer.step()

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    graph.replay()
    graph.replay()
    assert optimizer.master(model.w).item() == 1 - 3 * 264
