"""The step on two ranks. All the cases share one process group."""

import contextlib
import copy
import itertools
import math
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, AdamW
from torch.utils.checkpoint import checkpoint

import precision_kit as pk
from precision_kit import amp
from precision_kit._tensors import local_shard
from tests.optim.sequences import random_calls_of_any_kind
from tests.optim.toys import assert_identical
from tests.ranks import PIPELINES_RUN, run_ranks


class Weights(nn.Module):
    """Each weight's gradient is its argument. One whose argument is None is not used."""

    def __init__(self, count, device, dtype):
        super().__init__()
        self.weights = nn.ParameterList([torch.zeros(2, device=device, dtype=dtype) for _ in range(count)])

    def forward(self, *gradients):
        return sum(w.float().sum() * g for w, g in zip(self.weights, gradients, strict=True) if g is not None)


def ddp_sums_in_fp32(device):
    """The ranks' sums are 272 and 304. In bf16, 256 + 1 is 256."""
    for interface, synced, views in itertools.product(["native", "apex"], [1, 4, 99], [False, True]):
        model = Weights(1, device, torch.bfloat16 if interface == "native" else torch.float32)
        optimizer = SGD(model.parameters(), 1.0)
        if interface == "apex":
            amp.initialize(model, optimizer, opt_level="O2", cast_model_type=torch.bfloat16, loss_scale=4)
        else:
            optimizer = pk.AmpOptimizer(optimizer, loss_scale=4)
        ddp = DistributedDataParallel(model, gradient_as_bucket_view=views)
        for expected in (-288, -576):
            for left in reversed(range(33)):
                with ddp.no_sync() if left % synced else contextlib.nullcontext():
                    loss = ddp(256 if left == 32 else 0.5 + pk.get_rank())
                    if interface == "native":
                        optimizer.backward(loss)
                    else:
                        with amp.scale_loss(loss, optimizer, delay_unscale=left > 0) as scaled:
                            scaled.backward()
            optimizer.step()
            optimizer.zero_grad()
            assert model.weights[0].tolist() == [expected] * 2, (interface, synced, views)


def ddp_sums_weights_that_some_passes_do_not_use(device):
    generator = torch.Generator().manual_seed(0)
    for views, _ in itertools.product([False, True], range(8)):
        model = Weights(4, device, torch.bfloat16)
        ddp = DistributedDataParallel(model, find_unused_parameters=True, gradient_as_bucket_view=views)
        optimizer = pk.AmpOptimizer(SGD(model.parameters(), 1.0), loss_scale=4)
        gradients = torch.randint(-8, 9, (6, 2, 4), generator=generator).clamp(min=0)  # 0 is unused.
        gradients[:, :, 0] += 1
        local = torch.rand(6, generator=generator) < 0.3
        for number, ours in enumerate(gradients[:, pk.get_rank()].tolist()):
            with ddp.no_sync() if local[number] and number < 5 else contextlib.nullcontext():
                optimizer.backward(ddp(*(value or None for value in ours)))
        optimizer.step()
        assert [-weight[0].item() for weight in model.weights] == (gradients.sum((0, 1)) / 2).tolist()


def a_plain_backward_through_reentrant_checkpoints(device):
    """Each checkpoint is a pass of its own, and DDP reduces one bucket while the next checkpoint runs."""

    class Checkpointed(Weights):
        def forward(self, gradient):
            x = torch.zeros((), device=device, requires_grad=True)
            for weight in self.weights:
                x = checkpoint(lambda x, w=weight: x + w.float().sum() * gradient, x, use_reentrant=True)
            return x

    model = Checkpointed(4, device, torch.bfloat16)
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=1e-6)
    optimizer = pk.AmpOptimizer(SGD(model.parameters(), 1.0), dtype=torch.bfloat16)
    for gradient in [256, *[0.5 + pk.get_rank()] * 32]:
        ddp(gradient).backward()
    optimizer.step()
    assert [weight[0].item() for weight in model.weights] == [-288] * 4


def fsdp_sums_in_fp32(device):
    for sync, reduce_dtype, how in itertools.product([True, False], [None, torch.float32], range(3)):
        model, mesh = Weights(1, device, torch.bfloat16), init_device_mesh(device.type, (2,))
        fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=reduce_dtype))
        optimizer = pk.AmpOptimizer(SGD(model.parameters(), 1.0), loss_scale=1 if how else 4)
        for left in reversed(range(33)):
            model.set_requires_gradient_sync(sync or left == 0)
            model.set_is_last_backward(how < 2 or left == 0)
            loss = model(256 if left == 32 else 0.5 + pk.get_rank())
            if how:
                loss.backward()
            else:
                optimizer.scale(loss).backward() if left % 2 else optimizer.backward(loss)
        master = optimizer.master(model.weights[0])
        assert (master + 1).full_tensor().tolist() == [1, 1]
        assert type(optimizer.state_dict()["amp"]["master_weights"][0]) is type(model.weights[0].detach())
        optimizer.step()
        assert model.weights[0].full_tensor().tolist() == [-288] * 2, (sync, reduce_dtype, how)


def edits_of_sharded_gradients(device):
    edits = [
        lambda params: nn.utils.clip_grad_norm_(params, 2**0.5),
        lambda params: nn.utils.clip_grad_value_(params, 1.0),
        lambda params: torch._foreach_mul_([param.grad for param in params], 0.25),
        lambda params: [param.grad.to_local().mul_(0.25) for param in params],
    ]
    for edit, dtype, side in itertools.product(edits, [torch.float32, torch.bfloat16], ["model", "masters"]):
        model = fully_shard(Weights(1, device, dtype), mesh=init_device_mesh(device.type, (2,)))
        optimizer = pk.AmpOptimizer(SGD(model.parameters(), 1.0), loss_scale=4)
        optimizer.backward(model(4))
        edit(list(model.parameters()))
        with pytest.raises(RuntimeError, match="loss scale"):
            optimizer.step()
        optimizer.zero_grad()
        for another_pass in (False, True):
            optimizer.backward(model(4))
            optimizer.unscale_(weights=True)
            edit(list(model.parameters()) if side == "model" else optimizer.param_groups[0]["params"])
            if another_pass:
                optimizer.backward(model(2))
            optimizer.step()
            optimizer.zero_grad()
        assert model.weights[0].full_tensor().tolist() == pytest.approx([-4, -4])


def optimizers_whose_gradients_share_a_buffer(device):
    """One's step writes to the buffer, and with that raises the version of the other's gradients."""
    for sharded, dtype in itertools.product([False, True], [torch.float32, torch.bfloat16]):
        model, scaler = Weights(2, device, dtype), pk.LossScaler(4)
        if sharded:
            parallel = fully_shard(model, mesh=init_device_mesh(device.type, (2,)))
        else:
            parallel = DistributedDataParallel(model, gradient_as_bucket_view=True)
        first, second = (pk.AmpOptimizer(SGD([weight], 1.0), loss_scale=scaler) for weight in model.weights)
        for _ in range(3):
            for _ in range(2):
                first.scale(parallel(1, 2 * pk.get_rank() + 1), together_with=[second]).backward()
            for optimizer in (first, second):
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
        assert [local_shard(weight)[0].item() for weight in model.weights] == [-6, -12]


def fsdp1_is_refused(device):
    for original in (False, True):
        model = FullyShardedDataParallel(nn.Linear(4, 4), device_id=device, use_orig_params=original)
        with pytest.raises(ValueError, match="FSDP1"):
            pk.AmpOptimizer(SGD(model.parameters()))
        with pytest.raises(ValueError, match="FSDP1"):
            pk.clip_grad_norm_(model, 1.0)


def a_clip_through_sharded_masters(device):
    model = fully_shard(Weights(1, device, torch.bfloat16), mesh=init_device_mesh(device.type, (2,)))
    optimizer = pk.AmpOptimizer(SGD(model.parameters(), 1.0), dtype=torch.bfloat16)
    optimizer.backward(model(4))
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 2**0.5)
    optimizer.step()
    assert model.weights[0].full_tensor().tolist() == [-1, -1]


def pipeline_stages_train_like_one_model(device):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    rank = pk.get_rank()
    for kind, dtype in [(ScheduleGPipe, torch.float32), (Schedule1F1B, torch.float16)]:
        torch.manual_seed(0)
        whole = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device, dtype)
        part = copy.deepcopy(whole[rank])
        optimizer, reference = (
            pk.AmpOptimizer(
                AdamW(model.parameters(), 0.01, eps=0.01, fused=True),
                loss_scale=pk.LossScaler(64, growth_interval=2),
                max_grad_norm=0.1,
                stage_group=group,
            )
            for model, group in [(part, dist.group.WORLD), (whole, None)]
        )

        def loss_fn(output, target, optimizer=optimizer):
            return optimizer.scale((output.float() - target).square().mean())

        schedule = kind(PipelineStage(part, rank, 2, device), 4, loss_fn=loss_fn)
        for step in range(5):
            x, target = torch.randn(8, 4).to(device, dtype), torch.randn(8, 4).to(device)
            schedule.step(x) if rank == 0 else schedule.step(target=target)
            for chunk, wanted in zip(x.chunk(4), target.chunk(4), strict=True):
                reference.backward((whole(chunk).float() - wanted).square().mean() / 4)
            if step == 2:  # An overflow on the first stage alone.
                whole[0].bias.grad.data[0] = math.inf
                part.bias.grad.data[0] = math.inf if rank == 0 else 0
            for each in (optimizer, reference):
                each.step()
                each.zero_grad()
            assert (optimizer.step_was_skipped, optimizer.loss_scale) == (step == 2, reference.loss_scale)
            torch.testing.assert_close(optimizer.grad_norm, reference.grad_norm)
        torch.testing.assert_close(optimizer.master(part.weight), reference.master(whole[rank].weight))


def a_stage_that_sees_no_loss(device):
    model = Weights(1, device, torch.bfloat16)
    optimizer = pk.AmpOptimizer(SGD(model.parameters(), 1.0), loss_scale=4, stage_group=dist.group.WORLD)
    model(1).backward()
    with pytest.raises(RuntimeError, match=r"optimizer\.scale\(loss\)"):
        optimizer.step()
    optimizer.zero_grad()
    for gradient in [256, *[1] * 8]:
        (optimizer.scale(model(gradient)) if pk.get_rank() == 1 else model(gradient * 4)).backward()
    norm = pk.clip_grad_norm_(model, None, norm_type=1, stage_group=dist.group.WORLD)
    optimizer.step()
    assert (model.weights[0][0], optimizer.grad_norm, norm) == (-264, 528, 264 * 4 * 4)


def under_join(device, joinables, batches):
    model = nn.Linear(4, 1).to(device, torch.float16)
    ddp = DistributedDataParallel(model)
    scaler = pk.LossScaler(8, growth_interval=2)
    optimizer = pk.AmpOptimizer(AdamW(ddp.parameters(), 0.01), loss_scale=scaler)

    def steps(count):
        for _ in range(count):
            optimizer.backward(ddp(torch.randn(4).to(model.weight) + pk.get_rank()).sum())
            optimizer.step()
            optimizer.zero_grad()

    with Join(joinables(ddp, optimizer)):
        steps(batches)
    steps(2)
    return [
        model.state_dict(),
        optimizer.state_dict()["state"],
        optimizer.loss_scale,
        optimizer.master(model.bias),
    ]


def ranks_catch_up_after_join(device):
    for batches in ([2, 5], [3, 0]):
        state = pk.move_to_cpu(under_join(device, lambda *both: both, batches[pk.get_rank()]), detach=True)
        assert_identical(*pk.all_gather(state))
    with pytest.raises(ValueError, match=r"Join\(\[model, optimizer\]\)"):
        under_join(device, lambda ddp, _: [ddp], 1)
    with pytest.raises(ValueError, match="before the optimizer"):
        under_join(device, lambda *both: both[::-1], 1)
    with pytest.raises(ValueError, match="same number of batches"):
        Join([pk.AmpOptimizer(SGD([nn.Parameter(torch.ones(1))]), stage_group=dist.group.WORLD)])


def apex_ranks_catch_up_after_join(device):
    model = nn.Linear(4, 1).to(device)
    _, optimizer = amp.initialize(model, AdamW(model.parameters(), 0.01), opt_level="O2", max_loss_scale=64)
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 8.0, "unskipped": 1997}})
    ddp = DistributedDataParallel(model)

    def steps(count):
        for _ in range(count):
            with amp.scale_loss(ddp(torch.randn(4).to(device) + pk.get_rank()).sum(), optimizer) as scaled:
                scaled.backward()
            optimizer.step()
            optimizer.zero_grad()

    with pytest.raises(ValueError, match="Join"), ddp.join():
        steps(1)
    with Join([ddp, optimizer]):
        steps(2 + 2 * pk.get_rank())
    steps(2)
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 16.0, "unskipped": 3}
    assert torch.equal(*pk.all_gather(next(amp.master_params(optimizer))))


def apex_takes_other_libraries_experts(device):
    for marker in [{"dp_comm": "none"}, {"_tutel_expert": True}, {"allreduce": False}]:
        model = Weights(2, device, torch.float32)
        vars(model.weights[1]).update(marker)
        _, optimizer = amp.initialize(model, SGD(model.parameters(), 1.0), opt_level="O2", verbosity=0)
        for gradient in (math.inf if pk.get_rank() == 1 else 0.25, 0.25):
            optimizer.zero_grad()
            with amp.scale_loss(model(0.25, gradient), optimizer) as scaled:
                scaled.backward()
            optimizer.step()
        assert [weight[0].item() for weight in model.weights] == [-0.25, -0.25]


def deepspeed_layers_with_several_groups(device):
    model = Weights(3, device, torch.float32)
    for weight, size in zip(model.weights[1:], (1, 2), strict=True):
        weight.allreduce, weight.group_name = False, f"ep_size_{size}"
    parallel = pk.ExpertDataParallel(model, expert_group=dist.group.WORLD)
    parallel(1, 2 * pk.get_rank(), 2).backward()
    assert [weight.grad[0].item() for weight in model.weights] == [1, 1, 1]
    assert pk.clip_grad_norm_(model, None, expert_group=dist.group.WORLD).item() == pytest.approx(8**0.5)
    model.weights[1].group_name = "ep_size_4"
    with pytest.raises(ValueError, match="group_name='ep_size_4'"):
        pk.clip_grad_norm_(model, None, expert_group=dist.group.WORLD)


def experts_whose_marker_fully_shard_dropped(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)
    for param in model[1].parameters():
        param.expert = True
    fully_shard(model[1], mesh=init_device_mesh(device.type, (2, 1), mesh_dim_names=("e", "s"))["s"])
    fully_shard(model, mesh=init_device_mesh(device.type, (2,)))
    model(torch.full((4,), 1.0 + pk.get_rank(), device=device)).sum().backward()
    with pytest.raises(ValueError, match="mark_experts"):
        pk.clip_grad_norm_(model, None)
    pk.mark_experts(model[1])
    assert torch.equal(*pk.all_gather(pk.clip_grad_norm_(model, None)))


def random_calls(device):
    for layout in ["ddp", "views", "fsdp"]:
        taken = [random_calls_of_any_kind(seed, layout, device=device) for seed in range(6)]
        assert sum(taken) > 16, layout  # Of 48. Refusing every step would be no way to be right.


CASES = [
    random_calls,
    ddp_sums_in_fp32,
    ddp_sums_weights_that_some_passes_do_not_use,
    a_plain_backward_through_reentrant_checkpoints,
    fsdp_sums_in_fp32,
    edits_of_sharded_gradients,
    optimizers_whose_gradients_share_a_buffer,
    fsdp1_is_refused,
    a_clip_through_sharded_masters,
    *([pipeline_stages_train_like_one_model] if PIPELINES_RUN else []),
    a_stage_that_sees_no_loss,
    ranks_catch_up_after_join,
    apex_ranks_catch_up_after_join,
    apex_takes_other_libraries_experts,
    deepspeed_layers_with_several_groups,
    experts_whose_marker_fully_shard_dropped,
]


def failure_of(case, device):
    with warnings.catch_warnings():
        warnings.simplefilter("error", pk.PrecisionKitWarning)
        try:
            case(device)
        except (Exception, pytest.fail.Exception):
            return traceback.format_exc()
    return None


def on_each_rank(device):
    return {case.__name__: failure_of(case, device) for case in CASES}


@pytest.fixture(scope="module")
def failures():
    return run_ranks(2, on_each_rank)


@pytest.mark.slow
@pytest.mark.parametrize("name", [case.__name__ for case in CASES])
def test_two_ranks(failures, name):
    for by_name in failures:
        assert by_name[name] is None, by_name[name]
