import copy
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import precision_kit as pk
from tests.clipping.test_clip import with_grad
from tests.helpers import count_host_reads
from tests.optim.toys import batch, mlp, train
from tests.ranks import run_ranks


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return (
                NotImplemented  # Lets DTensor turn it into local ops and collectives, which come back here.
            )
        self.count += "c10d" in func.namespace
        return func(*args, **(kwargs or {}))


def shared_and_expert(device, values=(4.0, 12.0)):
    shared, expert = with_grad([3.0], device), with_grad([values[dist.get_rank()] or 0.0], device)
    if values[dist.get_rank()] is None:
        expert.grad = None
    pk.mark_experts(expert)
    return [shared, expert]


def two_ranks(device):
    params = shared_and_expert(device)
    assert pk.clip_grad_norm_(params, None, experts="exclude").item() == 3
    assert pk.clip_grad_norm_(params, None, norm_type=1).item() == 19
    assert pk.clip_grad_norm_(params, None, norm_type="inf").item() == 12
    with count_host_reads() as reads:
        norm = pk.clip_grad_norm_(params, 1.0)
    assert (norm.item(), reads.count) == (13, 0)
    assert [p.grad.item() for p in params] == pytest.approx([3 / 13, (4, 12)[dist.get_rank()] / 13])

    assert pk.clip_grad_norm_(shared_and_expert(device, (4.0, None)), 1.0).item() == 5
    for bad in (math.inf, math.nan):
        for options in ({}, {"experts": "exclude"}, {"norm_type": "inf"}):
            params = shared_and_expert(device, (4.0, bad))
            assert pk.clip_grad_norm_(params, 1.0, **options).item() == pytest.approx(bad, nan_ok=True)
            assert params[0].grad.item() == 3

    only_on_rank_0 = shared_and_expert(device)[: 2 - dist.get_rank()]
    assert pk.clip_grad_norm_(only_on_rank_0, None, expert_group=dist.group.WORLD).item() == 5


def test_experts_on_two_ranks():
    run_ranks(2, two_ranks)


def markers(device):
    value = [(3.0, 4.0)[dist.get_rank()]]
    fairseq = with_grad(value, device)
    fairseq.expert = True
    assert pk.clip_grad_norm_(fairseq, None).item() == 5
    for name, marker in [("_tutel_expert", True), ("dp_comm", "none"), ("allreduce", False)]:
        param = with_grad(value, device)
        setattr(param, name, marker)
        with pytest.raises(ValueError, match="Pass expert_group="):
            pk.clip_grad_norm_(param, 1.0)
        assert pk.clip_grad_norm_(param, 1.0, expert_group=dist.group.WORLD).item() == 5

    module = nn.Linear(1, 1, bias=False, device=device)
    pk.mark_experts(module, dist.new_group())
    copied = copy.deepcopy(module)
    copied.weight.grad = torch.tensor([value], device=device)
    assert pk.clip_grad_norm_(copied.parameters(), None).item() == 5
    with pytest.raises(ValueError, match="pickled"):
        pk.clip_grad_norm_(pickle.loads(pickle.dumps(module)), None)


def test_markers_name_their_group_or_ask_for_it():
    run_ranks(2, markers)


def one_rank_without_gradients(device):
    for fused in (False, True):
        expert = nn.Parameter(torch.ones(1, device=device))
        pk.mark_experts(expert)
        inner = torch.optim.SGD([expert], lr=1.0, fused=fused)
        optimizer = pk.AmpOptimizer(inner, loss_scale=pk.LossScaler(1024))
        for gradient, norm, scale in [(4.0, 4, 1024), (math.inf, math.inf, 512), (2.0, 2, 512)]:
            if dist.get_rank() == 0:
                optimizer.backward(expert.sum() * gradient)
            optimizer.step()
            optimizer.zero_grad()
            assert (optimizer.grad_norm.item(), optimizer.loss_scale) == (norm, scale)
        assert expert.item() == (-5, 1)[dist.get_rank()]
    with pytest.raises(pk.NonFiniteGradientsError) as raised:
        for _ in range(100):
            if dist.get_rank() == 0:
                optimizer.backward(expert.sum() * math.inf)
            optimizer.step()
            optimizer.zero_grad()
    return str(raised.value).partition(",")[0]


def test_a_rank_without_gradients_keeps_in_step():
    first, second = run_ranks(2, one_rank_without_gradients)
    assert first == second


def sharded(whole, mesh, placements):
    param = nn.Parameter(distribute_tensor(torch.zeros_like(whole), mesh, placements))
    param.grad = distribute_tensor(whole.clone(), mesh, placements)
    return param


def meshes(device):
    rank = dist.get_rank()
    grid = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "ep"))
    line = init_device_mesh(device.type, (4,))

    def build(copies):
        torch.manual_seed(0)
        params, wholes = [], []
        for _ in range(copies):
            for mesh, placements, rows in [
                (line, [Shard(0)], 3),  # The last rank's shard is empty.
                (line, [Replicate()], 5),
                (grid, [Replicate(), Shard(1)], 5),
                (grid, [Shard(0), Shard(0)], 7),
            ]:
                wholes.append(torch.randn(rows, 3, device=device))
                params.append(sharded(wholes[-1], mesh, placements))
            plain, experts, shards = torch.randn(3, 2, 4, device=device)
            params += [with_grad(plain.clone()), with_grad(experts[rank % 2].clone())]
            params.append(sharded(shards[rank % 2], grid["dp"], [Shard(0)]))
            pk.mark_experts(params[-2:], grid.get_group("ep"))
            pk.mark_experts(params[-4], grid.get_group("ep"))  # Its mesh covers that group already.
            wholes += [plain, experts, shards]
        return params, torch.cat([whole.flatten() for whole in wholes]).double()

    for norm_type in (1, 2, math.inf):
        for copies in (1, 5):
            params, whole = build(copies)
            with Collectives() as collectives:
                norm = pk.clip_grad_norm_(params, 1.0, norm_type=norm_type)
            assert collectives.count == 3  # The line, and each dimension of the grid.
            assert norm.item() == pytest.approx(whole.norm(norm_type).item(), rel=1e-6)
            assert type(norm) is torch.Tensor
            assert pk.clip_grad_norm_(params, None, norm_type=norm_type).item() == pytest.approx(1, rel=1e-5)
    assert [pk.is_expert(param) for param in params[:3]] == [False, False, True]

    # A part of the mesh is right beside tensor parallelism. Beside more data parallelism, it is an expert.
    plane = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    part = sharded(torch.ones(5, device=device), plane["dp"], [Shard(0)])
    both = sharded(torch.ones(4, device=device), plane, [Shard(0), Shard(0)])
    assert pk.clip_grad_norm_([part, both], None).item() == pytest.approx(3, rel=1e-6)
    with pytest.raises(ValueError, match="look like experts"):
        pk.clip_grad_norm_([part, params[0]], None)

    with Collectives() as collectives:
        pk.clip_grad_norm_(with_grad([1.0], device), 1.0)
    assert collectives.count == 0

    partial = sharded(torch.ones(1, device=device), line, [Replicate()])
    partial.grad = DTensor.from_local(torch.tensor([rank - 1.0], device=device), line, [Partial()])
    assert pk.clip_grad_norm_(partial, None).item() == 2

    half = nn.Parameter(distribute_tensor(torch.ones(1, device=device).half(), line, [Replicate()]))
    optimizer = pk.AmpOptimizer(torch.optim.SGD([half], lr=1.0), loss_scale=1)
    half.grad = DTensor.from_local(torch.tensor([rank - 1.0], device=device).half(), line, [Partial()])
    optimizer.unscale_()
    optimizer.step()
    assert half.to_local().item() == -1
    return norm.item()


def test_dtensors_on_several_meshes_mixed_with_plain_tensors():
    assert len(set(run_ranks(4, meshes))) == 1


def fsdp(device):
    grid = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    for layout, weights, fused in [
        ("fsdp", torch.float32, True),
        ("fsdp", torch.float16, True),
        ("hsdp", torch.float16, False),
        ("fsdp + tp", torch.float32, False),
        ("ddp", torch.float16, True),
    ]:
        runs = []
        for parallel in (False, True):
            torch.manual_seed(0)
            model = mlp(device, weights)
            if parallel and layout == "fsdp + tp":
                parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
            if parallel and layout == "ddp":
                model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
            elif parallel:
                policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
                fully_shard(model, mesh=grid if layout == "hsdp" else grid["dp"], mp_policy=policy)
            inner = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=fused)
            scaler = pk.LossScaler(256)
            optimizer = pk.AmpOptimizer(
                inner, model, dtype=torch.float32, loss_scale=scaler, max_grad_norm=0.1
            )
            train(model, optimizer, range(5), overflow_at=[2])  # Every rank has the whole batch.
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            updated = [
                p.full_tensor() if isinstance(p, DTensor) else p for p in inner.param_groups[0]["params"]
            ]
            runs.append((optimizer.grad_norm, optimizer.loss_scale, updated, model(batch(model, 0))))
        torch.testing.assert_close(runs[1], runs[0], msg=lambda text, layout=layout: f"{layout}: {text}")


@pytest.mark.slow
def test_amp_under_fsdp2_tensor_parallelism_and_ddp_equals_one_process():
    run_ranks(4, fsdp)
