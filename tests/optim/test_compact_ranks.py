"""CompactAdamW on several ranks. However a weight is sharded, it has the bits of a run in one process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import precision_kit as pk
from tests.optim.test_compact import gradient, weights
from tests.optim.toys import assert_identical
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

# Uneven rows, columns that do and do not cut a block, experts, a rank with nothing, a vector.
SHAPES = [(21, 300), (16, 1024), (16, 576), (4, 6, 512), (4, 6, 300), (8, 16, 6, 6), (1, 5000), (301,)]
DIMS = {"rows": [0] * 8, "columns": [1, 1, 1, 1, 2, 1, 1, 0], "whole": [None] * 8}


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()


def build(device, layout=None, make=pk.CompactAdamW):
    model = weights(shapes=SHAPES, device=device)
    if layout is not None:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for at, dim in enumerate(DIMS[layout]):
            model[at] = nn.Parameter(
                distribute_tensor(model[at].detach(), mesh, [Replicate() if dim is None else Shard(dim)])
            )
    return model, make(model, 1e-4)


def give_gradients(model, step):
    for weight in model.parameters():
        grad = gradient(weight.shape, step).to(weight.device, weight.dtype)
        weight.grad = (
            distribute_tensor(grad, weight.device_mesh, weight.placements)
            if hasattr(weight, "placements")
            else grad
        )


def go(model, optimizer, steps):
    for step in steps:
        give_gradients(model, step)
        optimizer.step()
        optimizer.zero_grad()
    return outcome(model, optimizer)


def outcome(model, optimizer):
    entries = [
        {"master": optimizer.master(weight), **optimizer.state[weight]} for weight in model.parameters()
    ]
    return [{name: whole(value) for name, value in entry.items()} for entry in entries]


def save(folder, model, optimizer):
    pk.save_checkpoint(folder / "ours", model=model, optimizer=optimizer)
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)),
        checkpoint_id=folder / "dcp",
    )


def resumed(folder, tool, model, optimizer):
    if tool == "ours":
        pk.load_checkpoint(folder / "ours", model=model, optimizer=optimizer)
    else:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder / "dcp")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return model, optimizer


def replicas(device):
    """DDP for 200 steps, in fp16 with clipping, micro-batches and overflows, on each rank's own batches."""
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3)).to(device, torch.float16)
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer, losses = pk.AmpOptimizer(pk.CompactAdamW(model.parameters()), model, max_grad_norm=0.5), []
    torch.manual_seed(dist.get_rank())
    for step in range(200):
        for _ in range(1 + (step % 10 == 0)):
            x = torch.randn(8, 64).to(device, torch.float16)
            losses.append((wrapped(x) - x[:, :3]).float().square().mean())
            optimizer.backward(losses[-1] * (torch.inf if (step, dist.get_rank()) == (7, 1) else 1))
        if step % 7 == 1:
            optimizer.unscale_()
        optimizer.step()
        optimizer.zero_grad()
    assert sum(losses[-20:]) < 0.5 * sum(losses[:20]) and optimizer.state[model[0].weight]["step"] < 200
    return outcome(model, optimizer)


def experts(device, folder):
    def make():
        model = nn.ModuleDict({"shared": nn.Linear(64, 64), "expert": nn.Linear(64, 64)}).to(
            device, torch.bfloat16
        )
        pk.mark_experts(model["expert"])
        return model, pk.CompactAdamW(model.parameters())

    model, optimizer = make()
    give_gradients(model["shared"], 0)
    give_gradients(model["expert"], dist.get_rank())
    optimizer.step()
    pk.save_checkpoint(folder / "experts", model=model, optimizer=optimizer)
    other, again = make()
    pk.load_checkpoint(folder / "experts", model=other, optimizer=again)
    assert_identical(go(other, again, [5]), go(model, optimizer, [5]))


def on_two_ranks(device, folder):
    results = {}
    for layout in DIMS:
        run = build(device, layout)
        go(*run, range(3))
        save(folder / layout, *run)
        results[layout] = go(*run, range(3, 5))
    for tool in ("ours", "dcp"):
        results[tool] = go(*resumed(folder / "rows", tool, *build(device, "columns")), range(3, 5))
    decoded = resumed(folder / "columns", "ours", *build(device, "columns", over_masters))
    pk.save_checkpoint(folder / "adamw", model=decoded[0], optimizer=decoded[1])
    back = build(device, "columns")
    pk.load_checkpoint(folder / "adamw", model=back[0], optimizer=back[1])
    experts(device, folder)
    return results, outcome(*decoded), outcome(*back), replicas(device)


def over_masters(model, lr):
    return pk.AmpOptimizer(torch.optim.AdamW(model, lr))


def test_any_sharding_resumes_on_any_world_size_and_replicas_stay_equal(tmp_path):
    (results, decoded, back, first), (*_, second) = run_ranks(2, on_two_ranks, tmp_path)
    assert_identical(first, second)
    device = torch.device("cuda", 0) if torch.cuda.device_count() > 1 else torch.device("cpu")
    model, optimizer = build(device)
    saved = go(model, optimizer, range(3))
    for ours, theirs, again, entry in zip(
        decoded, optimizer.adamw_state_dict()["state"].values(), back, saved, strict=True
    ):
        assert_identical(
            ours, {"master": entry["master"], **{name: whole(value) for name, value in theirs.items()}}
        )
        assert_identical(again["master"], entry["master"])
    wanted = go(model, optimizer, range(3, 5))
    assert_identical(results, dict.fromkeys(results, wanted))
    for layout, tool in (("rows", "ours"), ("columns", "ours"), ("rows", "dcp"), ("columns", "dcp")):
        assert_identical(go(*resumed(tmp_path / layout, tool, *build(device)), range(3, 5)), wanted)


def mlp(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 600), nn.Tanh(), nn.Linear(600, 64)).to(device, torch.bfloat16)


def in_two_dimensions(device, folder):
    """FSDP2 over tensor parallelism. One process repeats each step on the gathered gradients."""
    mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("data", "tensor"))

    def make():
        model = parallelize_module(
            mlp(device), mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
        )
        fully_shard(model, mesh=mesh["data"])
        return model, pk.CompactAdamW(model.parameters())

    (model, inner), alone = make(), mlp(device)
    optimizer, reference = pk.AmpOptimizer(inner, model), pk.CompactAdamW(alone.parameters())
    torch.manual_seed(mesh["data"].get_local_rank())
    for _ in range(3):
        for _ in range(2):
            optimizer.backward(model(torch.randn(4, 64).to(device, torch.bfloat16)).float().square().mean())
        for weight, twin in zip(model.parameters(), alone.parameters(), strict=True):
            twin.grad = weight.grad.full_tensor().clone()
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
    assert_identical(outcome(model, optimizer), outcome(alone, reference))
    save(folder, model, optimizer)
    for tool in ("ours", "dcp"):
        assert_identical(outcome(*resumed(folder, tool, *make())), outcome(alone, reference))


def test_fsdp_over_tensor_parallelism(tmp_path):
    run_ranks(4, in_two_dimensions, tmp_path)
