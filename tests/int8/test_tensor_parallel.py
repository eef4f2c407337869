"""int8 training layers under `parallelize_module`, on four ranks, against float64 on one."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import precision_kit as pk
from tests.helpers import relative_error
from tests.ranks import run_ranks


class OwnForward(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


def example(device, first=nn.Linear):
    """A model, its input and its output's gradient, and a float64 copy that has run on them."""
    torch.manual_seed(1)
    model = nn.Sequential(first(70, 96), nn.Tanh(), nn.Linear(96, 45)).to(device)
    nn.init.normal_(model[2].bias, std=0.3)
    x, grad = torch.randn(2, 6, 70).to(device), torch.randn(2, 6, 45).to(device)
    exact, exact_x = copy.deepcopy(model).double(), x.double().requires_grad_()
    expected = exact(exact_x)
    expected.backward(grad.double())
    return model, x, grad, exact, expected, exact_x.grad


def assert_gradients(model, exact, factor=1):
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        assert relative_error(ours.grad.full_tensor() * factor, theirs.grad) < 0.02


def columns_then_rows(
    device, mesh, *, fsdp=False, sequence=False, first=nn.Linear, convert_last=False, **recipe
):
    model, x, grad, exact, expected, x_grad = example(device, first)
    layout = Shard(1) if sequence else Replicate()
    plan = {"0": ColwiseParallel(input_layouts=layout), "2": RowwiseParallel(output_layouts=layout)}
    if not convert_last:
        pk.convert_to_int8(model, config=pk.Int8Config(**recipe))
    parallelize_module(model, mesh["tp"], plan)
    if fsdp:
        fully_shard(model, mesh=mesh["dp"])
    if convert_last:
        pk.convert_to_int8(model, config=pk.Int8Config(**recipe))

    def own(tensor):
        tensor = tensor.chunk(2)[mesh["dp"].get_local_rank()] if fsdp else tensor
        return tensor.chunk(2, 1)[mesh["tp"].get_local_rank()] if sequence else tensor

    local_x = own(x).clone().requires_grad_()
    with CommDebugMode() as communication:
        out = model(local_x)
    assert fsdp or communication.get_total_counts() == 1 + sequence  # As in float.
    out.backward(own(grad))
    assert 1e-3 < relative_error(out, own(expected)) < 0.015
    assert 1e-3 < relative_error(local_x.grad, own(x_grad)) < 0.02
    assert all(p.grad.placements == p.placements for p in model.parameters())
    assert_gradients(model, exact, 2 if fsdp else 1)  # FSDP takes the mean over its ranks.


def uneven_columns(device, mesh):
    model, x, grad, exact, expected, _ = example(device)
    pk.convert_to_int8(model)
    parallelize_module(model, mesh, {name: ColwiseParallel(output_layouts=Replicate()) for name in "02"})
    out = model(x)
    out.backward(grad)
    assert relative_error(out, expected) < 0.015
    assert_gradients(model, exact)


def replicated_weights_on_sharded_tokens(device, mesh):
    model, x, grad, exact, expected, _ = example(device)
    pk.convert_to_int8(distribute_module(model, mesh))
    out = model(distribute_tensor(x, mesh, [Shard(1)]))
    assert out.placements == (Shard(1),) and relative_error(out.full_tensor(), expected) < 0.015
    out.full_tensor().backward(grad)
    assert_gradients(model, exact)
    with pytest.raises(TypeError, match="so its input and bias must be too"):
        model(x)


def inference_layers_are_refused(device, mesh):
    for style in (ColwiseParallel(), RowwiseParallel()):
        layer = pk.Int8Linear(8, 8, device=device)
        layer.prepare_for_eval()
        with pytest.raises((TypeError, RuntimeError), match=r"converted for inference|sharding it"):
            parallelize_module(layer, mesh, style)(torch.randn(2, 8, device=device))


def every_layout(device):
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    columns_then_rows(device, mesh)
    columns_then_rows(device, mesh, sequence=True, convert_last=True, grad_weight=True)
    columns_then_rows(device, mesh, first=OwnForward)
    columns_then_rows(device, mesh, fsdp=True)
    columns_then_rows(device, mesh, fsdp=True, sequence=True, convert_last=True, first=OwnForward)
    uneven_columns(device, mesh["tp"])
    replicated_weights_on_sharded_tokens(device, mesh["tp"])
    inference_layers_are_refused(device, mesh["tp"])
    return "checked"


@pytest.mark.slow
def test_tensor_parallelism_alone_and_with_fsdp2():
    assert run_ranks(4, every_layout) == ["checked"] * 4
