"""`int8_grouped_mm`, against a loop over the groups in float64 and against `torch._grouped_mm`."""

import itertools

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import precision_kit as pk
from tests.helpers import relative_error
from tests.kernels.backends import backend_device  # noqa: F401
from tests.ranks import run_ranks

# ruff: noqa: F811

LAYOUTS = {
    "transposed": lambda: torch.randn(4, 24, 40).mT,
    "contiguous": lambda: torch.randn(4, 40, 24),
    "half of a fused stack": lambda: torch.randn(4, 48, 40)[:, 24:].mT,
    "expanded": lambda: torch.randn(40, 24).expand(4, -1, -1),
}


def offsets(*ends, device="cpu"):
    return torch.tensor(ends, dtype=torch.int32, device=device)


def by_loop(x, weight, offs):
    bounds = [0, *offs.tolist()]
    groups = [x[a:b] @ matrix for (a, b), matrix in zip(itertools.pairwise(bounds), weight, strict=True)]
    return nn.functional.pad(torch.cat(groups), (0, 0, 0, len(x) - bounds[-1]))


def results(function, x, weight, offs, **options):
    """The output and both gradients."""
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    out = function(x, weight, offs, **options)
    grad = torch.arange(out.numel(), device=out.device).sin().view_as(out).to(out.dtype)
    grad[int(offs[-1]) :] = torch.nan  # What torch leaves in the rows that no group has is undefined.
    return out, *torch.autograd.grad(out, (x, weight), grad)


def check(actual, x, weight, offs):
    exact = results(by_loop, x.cpu().double(), weight.cpu().double(), offs.cpu())
    for ours, expected in zip(actual, exact, strict=True):
        assert relative_error(ours.cpu(), expected) < 0.02
        assert not ours.cpu()[expected == 0].any()


@pytest.mark.parametrize(
    "recipe",
    [{}, {"grad_weight": True, "rotate": "convrot"}, {"save_int8_input": True, "weight_scale": "tensor"}],
    ids=str,
)
def test_empty_groups_and_undefined_rows_past_the_last(backend_device, recipe):
    x, weight = torch.randn(21, 40), LAYOUTS["transposed"]()
    x[18:] = torch.nan
    arguments = [tensor.to(backend_device) for tensor in (x, weight, offsets(0, 7, 7, 18))]
    check(results(pk.int8_grouped_mm, *arguments, config=pk.Int8Config(**recipe)), *arguments)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_with_new_values_in_each_call(layout):
    for end in range(4):  # The later calls replay a plan.
        x, weight = torch.randn(40, 12).t(), LAYOUTS[layout]()
        offs = offsets(end, 5, 9, 12).repeat_interleave(2)[::2]
        check(results(pk.int8_grouped_mm, x, weight, offs), x, weight, offs)


@pytest.mark.parametrize("rows", [0, 3])
def test_a_rank_with_no_tokens_gets_gradients_of_zero(backend_device, rows):
    x, weight = torch.randn(rows, 40, device=backend_device), torch.randn(2, 40, 24, device=backend_device)
    actual = results(pk.int8_grouped_mm, x, weight, offsets(0, 0, device=backend_device))
    assert [tensor.shape for tensor in actual] == [(rows, 24), x.shape, weight.shape]
    assert not any(tensor.any() for tensor in actual)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_dtypes_and_values_are_torchs(dtype, autocast):
    arguments = torch.randn(32, 64).to(dtype), torch.randn(2, 32, 64).to(dtype).mT, offsets(16, 32)
    with torch.autocast("cpu", enabled=autocast):
        actual = results(pk.int8_grouped_mm, *arguments)
    expected = results(torch._grouped_mm, *arguments)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype and relative_error(ours, theirs) < 0.02


def test_autocast_takes_fp32_weights_beside_a_half_input():
    arguments = torch.randn(9, 40).bfloat16(), LAYOUTS["transposed"](), offsets(1, 4, 4, 9)
    with torch.autocast("cpu"):
        actual = results(pk.int8_grouped_mm, *arguments)
    assert [tensor.dtype for tensor in actual] == [torch.bfloat16, torch.bfloat16, torch.float32]
    check(actual, *arguments)


@pytest.mark.slow
def test_one_compiled_graph_takes_any_routing():
    compiled = torch.compile(pk.int8_grouped_mm, backend="aot_eager", fullgraph=True, dynamic=True)
    weight = LAYOUTS["transposed"]()
    for stance, rows, offs in (
        ("default", 9, offsets(1, 4, 4, 9)),
        ("fail_on_recompile", 17, offsets(0, 0, 9, 13)),
    ):
        x = torch.randn(rows, 40)
        with torch.compiler.set_stance(stance):
            actual = results(compiled, x, weight, offs)
        assert all(map(torch.equal, actual, results(pk.int8_grouped_mm, x, weight, offs)))


def test_tensors_without_values():
    for mode in torch.device("meta"), FakeTensorMode():
        with mode:
            offs = torch.zeros(2, dtype=torch.int32)
            assert pk.int8_grouped_mm(torch.ones(5, 40), torch.ones(2, 40, 24), offs).shape == (5, 24)


@pytest.mark.cuda
def test_the_host_never_waits_for_a_gpu():
    x, weight = (torch.randn(*s, device="cuda", requires_grad=True) for s in [(9, 64), (2, 64, 32)])
    offs = offsets(4, 9, device="cuda")
    try:
        for mode in "default", "error":  # The first call checks the kernels.
            torch.cuda.set_sync_debug_mode(mode)
            pk.int8_grouped_mm(x, weight, offs).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert relative_error(x.grad[0], 2 * weight[0].sum(1)) < 0.02


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(2, 5, 40), "offs": None}, ValueError, "torch._grouped_mm for its other forms"),
        ({"weight": torch.ones(40, 24)}, ValueError, "other forms"),
        ({"weight": torch.ones(2, 24, 40)}, ValueError, r"transpose\(-2, -1\)"),
        ({"weight": torch.ones(0, 40, 24), "offs": offsets()}, ValueError, "at least one expert"),
        ({"weight": torch.ones(2, 40, 24).half()}, TypeError, "cast one of them"),
        ({"weight": torch.ones(2, 40, 24, device="meta")}, ValueError, "one device"),
        ({"x": torch.ones(5, 40).double()}, TypeError, "x is torch.float64"),
        ({"x": torch.ones(5, 40).to_sparse()}, TypeError, "dense"),
        ({"offs": None}, TypeError, "offs is missing"),
        ({"offs": [2, 5]}, TypeError, "offs is a list"),
        ({"offs": torch.tensor([2, 5])}, TypeError, "dtype=torch.int32"),
        ({"offs": offsets(0, 2, 5)}, ValueError, "each of 2 experts"),
        ({"offs": offsets(3, 2)}, ValueError, r"offs\[1\] is 2.*cumsum"),
        ({"offs": offsets(-1, 5)}, ValueError, r"offs\[0\] is -1"),
        ({"offs": offsets(2, 6)}, ValueError, r"offs\[1\] is 6"),
        ({"config": {"rotate": False}}, TypeError, "Int8Config"),
    ],
)
def test_what_it_does_not_take_is_refused(change, error, message):
    arguments = {"x": torch.ones(5, 40), "weight": torch.ones(2, 40, 24), "offs": offsets(2, 5)}
    with pytest.raises(error, match=message):
        pk.int8_grouped_mm(**arguments | change)


class GroupedLinear(nn.Module):
    """As in torchtitan, a fused projection keeps its weight as (experts, 2, out, in)."""

    def __init__(self, product, *shape):
        super().__init__()
        self.product, self.weight = product, nn.Parameter(torch.randn(shape) / shape[-1] ** 0.5)

    def forward(self, x, offs):
        out = self.product(x.bfloat16(), self.weight.flatten(1, -2).bfloat16().transpose(-2, -1), offs=offs)
        return out.unflatten(1, self.weight.shape[1:-1])


class Block(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.router = nn.Linear(64, 4, bias=False)
        self.experts = nn.ModuleDict(
            {"w13": GroupedLinear(product, 4, 2, 32, 64), "w2": GroupedLinear(product, 4, 64, 32)}
        )

    def forward(self, x):
        scores, chosen = self.router(x).softmax(1).topk(2)
        order = chosen.flatten().argsort(stable=True)
        offs = chosen.flatten().bincount(minlength=4).cumsum(0, dtype=torch.int32)
        gate, up = self.experts.w13(x[order // 2], offs).unbind(1)
        rows = self.experts.w2(nn.functional.silu(gate) * up, offs) * scores.flatten()[order, None]
        return torch.zeros_like(x).index_add(0, order // 2, rows)


def test_the_report_points_to_it():
    model = nn.Sequential(Block(by_loop), nn.Linear(64, 64))
    skipped = pk.convert_to_int8(model).skipped
    assert [name for name in skipped if "int8_grouped_mm" in skipped[name]] == [
        "0.experts.w13",
        "0.experts.w2",
    ]


def train_sharded(device):
    """The losses in float and in int8. Only the experts lie between the input and the output."""
    mesh, policy = init_device_mesh(device.type, (2,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    runs = []
    for product in by_loop, pk.int8_grouped_mm:
        torch.manual_seed(0)
        model, teacher = Block(product).to(device), torch.randn(64, 64, device=device) / 8
        for module in model.experts.w13, model.experts.w2, model:
            fully_shard(module, mesh=mesh, mp_policy=policy)
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), []
        torch.manual_seed(1 + pk.get_rank())
        for _ in range(40):
            x = torch.randn(128, 64, device=device) + 1
            out = checkpoint(model, x.bfloat16(), use_reentrant=False)
            loss = nn.functional.mse_loss(out.float(), x @ teacher)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        runs.append(losses)
    with pytest.raises(TypeError, match=r"weight.to_local\(\)"):
        pk.int8_grouped_mm(x[:, :32], model.experts.w2.weight.mT, offsets(1, 2, 3, 4, device=device))
    return runs


@pytest.mark.slow
def test_experts_in_torchtitans_form_train_under_fsdp2():
    in_float, in_int8 = torch.tensor(run_ranks(2, train_sharded)).mean(0)
    assert in_float[-10:].mean() < in_float[0] / 3
    assert 0 < abs(in_int8[-10:].mean() / in_float[-10:].mean() - 1) < 0.02
