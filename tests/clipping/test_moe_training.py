"""The same model and global batch on one rank, on two expert-parallel ranks, and on 2 x 2."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import precision_kit as pk
from examples.moe_layer import MoELayer
from tests.ranks import run_ranks

EXPERTS, STEPS, LIMIT = 4, 20, 0.2


def build(device, group=None):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), MoELayer(8, EXPERTS, 2, group), nn.Linear(8, 3)).to(device)


def micro_batches(step, device):
    """Two a step. Every third step repeats one token, so that experts sit idle."""
    x = torch.randn(2, 8, 6, generator=torch.Generator().manual_seed(step)).to(device) * 3
    return x[:1, :1].expand_as(x) if step % 3 == 2 else x


def loss_of(model, x):
    return (model(x).float() - x[:, :3]).pow(2).mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def global_weights(model, first_expert=0):
    weights = {name: value for name, value in model.state_dict().items() if "experts" not in name}
    for index, expert in enumerate(model[1].experts):
        weights.update(expert.state_dict(prefix=f"expert {first_expert + index}."))
    return weights


@pytest.fixture(scope="module")
def single_process():
    """The oracle uses nothing but torch."""
    model, norms, idle = build("cpu"), [], 0
    optimizer = sgd(model)
    for step in range(STEPS):
        for x in micro_batches(step, "cpu"):
            loss_of(model, x).backward()
        idle += any(param.grad is None for param in model.parameters())
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), LIMIT).item())
        optimizer.step()
        optimizer.zero_grad()
    assert idle >= 5 and min(norms) > LIMIT
    return norms, global_weights(model)


def parallel_model(device):
    world = dist.get_world_size()
    mesh = init_device_mesh(device.type, (max(world // 2, 1), min(world, 2)))
    model = build(device, mesh.get_group(1))
    pk.mark_experts(model[1].experts, mesh.get_group(1), replica_group=mesh.get_group(0))
    if mesh.get_local_rank(0):  # Wrapping must make the replicas equal again.
        for param in model.parameters():
            param.data.add_(1)
    return model, mesh.get_local_rank(1) * len(model[1].experts)


def train(device, amp):
    model, first_expert = parallel_model(device)
    optimizer, norms = sgd(model), []
    if amp:
        optimizer = pk.AmpOptimizer(
            optimizer, dtype=torch.float32, loss_scale=pk.LossScaler(), max_grad_norm=LIMIT
        )
    wrapped = pk.ExpertDataParallel(model)
    for step in range(STEPS):
        for index, x in enumerate(micro_batches(step, device)):
            with wrapped.no_sync() if index == 0 and step % 2 else contextlib.nullcontext():
                loss = loss_of(wrapped, x.chunk(dist.get_world_size())[dist.get_rank()])
                optimizer.backward(loss) if amp else loss.backward()
        norm = None if amp else pk.clip_grad_norm_(model, LIMIT)
        optimizer.step()
        optimizer.zero_grad()
        norms.append((optimizer.grad_norm if amp else norm).item())
    return norms, global_weights(model, first_expert)


def train_both_ways(device):
    return [train(device, amp) for amp in (False, True)]


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_every_layout_trains_like_one_process(single_process, world_size):
    expected_norms, expected_weights = single_process
    for by_rank in zip(*run_ranks(world_size, train_both_ways), strict=True):
        merged = {}
        for norms, weights in by_rank:
            assert norms == by_rank[0][0]
            assert norms == pytest.approx(expected_norms, rel=1e-5)
            for name, value in weights.items():
                assert torch.equal(merged.setdefault(name, value), value), f"replicas of {name} differ"
        torch.testing.assert_close(merged, expected_weights, rtol=1e-5, atol=1e-6)


def overflow_on_one_rank(device):
    for fused in (False, True):
        for experts in ("include", "exclude"):
            model, _ = parallel_model(device)
            inner = torch.optim.AdamW(model.half().parameters(), fused=fused)
            optimizer = pk.AmpOptimizer(inner, model, loss_scale=pk.LossScaler(64), experts=experts)
            wrapped = pk.ExpertDataParallel(model)
            for step, culprit in enumerate([None, model[1].experts[0][0].bias, None, model[0].bias]):
                before = [param.clone() for param in model.parameters()]
                with optimizer.autocast():
                    loss = loss_of(wrapped, torch.randn(32, 6, device=device).half())
                optimizer.backward(loss)
                if (
                    culprit is not None and dist.get_rank() == 3
                ):  # After all averaging, so no other rank has it.
                    culprit.grad.data[0] = torch.inf
                optimizer.step()
                optimizer.zero_grad()
                assert optimizer.step_was_skipped == (culprit is not None)
                assert all(map(torch.equal, before, model.parameters())) == (culprit is not None)
                assert optimizer.loss_scale == [64, 32, 32, 16][step]
    return str(optimizer.overflow_report())


@pytest.mark.slow
def test_an_inf_on_one_rank_skips_the_step_on_all():
    reports = run_ranks(4, overflow_on_one_rank)
    assert all("on another rank" in report for report in reports[:3])
    assert "not finite in 0.bias." in reports[3]


class RootExpert(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.own = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
        self.inner = nn.BatchNorm1d(1).requires_grad_(False)

    def forward(self, x):
        return (self.shared + self.own + self.inner.weight) * x


def wrapping(device):
    rank, model = dist.get_rank(), RootExpert().to(device)
    with pytest.raises(ValueError, match="no experts"):
        pk.ExpertDataParallel(model)
    alone, _ = dist.new_subgroups(1)
    pk.mark_experts(model.own, alone)
    with pytest.raises(ValueError, match=r"own is an expert across 1 ranks .* replica_group="):
        pk.ExpertDataParallel(model)
    pk.mark_experts(model.own)
    pk.mark_experts(model.inner)
    for tensor in (model.shared, model.own, model.inner.running_mean):
        tensor.data.fill_(rank)
    pk.ExpertDataParallel(model)
    wrapped = pk.ExpertDataParallel(model)
    model.inner.weight.requires_grad_()
    wrapped(4.0 * (rank + 1)).sum().backward()
    values = (model.shared, model.own, model.inner.running_mean, model.shared.grad, model.own.grad)
    return [value.item() for value in (*values, model.inner.weight.grad)]


def test_wrapping_keeps_each_ranks_experts_and_scales_them_once():
    assert run_ranks(2, wrapping) == [[0, 0, 0, 6, 2, 2], [0, 1, 1, 6, 4, 4]]


def replicas(device):
    model = RootExpert().to(device)
    pk.mark_experts(model.own, dist.new_subgroups(1)[0], replica_group=dist.group.WORLD)
    copied = copy.deepcopy(pk.ExpertDataParallel(model))
    copied(4.0 * (dist.get_rank() + 1)).sum().backward()
    assert (copied.module.own.grad.item(), model.own.grad) == (6, None)
    copied.module.register_forward_hook(lambda module, args, output: torch.distributions.Normal(output, 1))
    with pytest.raises(TypeError, match="returned a Normal"):
        copied(1.0)


def test_a_copy_averages_its_replicas_and_an_opaque_output_is_refused():
    run_ranks(2, replicas)
