"""Checkpoints on real ranks. Each function here runs on all of them."""

import dataclasses
import os
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import precision_kit as pk
from examples.moe_layer import MoELayer
from precision_kit.checkpoint import save
from precision_kit.checkpoint.formats import shards
from precision_kit.checkpoint.ranks import coordinator
from precision_kit.checkpoint.ranks.digests import tensor_digest
from tests.checkpoint.runs import PRECISIONS, assert_same, build, network, refused, state_of, train
from tests.ranks import run_ranks


def whole(run):
    def gather(tensor):
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.clone()

    return pk.apply_to_sample(gather, {name: part.state_dict() for name, part in run.items()})


def replicated(device, seed, precision="fp16 weights", int8=False, **ddp):
    torch.manual_seed(seed)
    model = network().to(device, PRECISIONS[precision][0])
    assert not int8 or len(pk.convert_to_int8(model).converted) == 2
    return build(precision, seed=seed + dist.get_rank(), model=DistributedDataParallel(model, **ddp))


def sharded(device, seed, precision="fp16 weights", int8=False, mesh=None):
    """Three and one rows do not divide among the ranks. Without a process group it is not sharded."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.3), nn.Linear(16, 3), nn.Linear(3, 1))
    model.to(device, PRECISIONS[precision][0])
    assert not int8 or len(pk.convert_to_int8(model).converted) == 3
    if dist.is_initialized():
        mesh = mesh or init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
    return build(precision, seed=seed + pk.get_rank(), model=model)


def experts(device, seed, group_size=2):
    torch.manual_seed(seed)
    mesh = init_device_mesh(device.type, (dist.get_world_size() // group_size, group_size))
    layer = MoELayer(8, 4, 2, mesh.get_group(1))
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), layer).to(device)
    layer.experts.register_buffer("own", torch.tensor([seed + mesh.get_local_rank(1)], device=device))
    pk.convert_to_int8(layer.experts)
    pk.mark_experts(layer.experts, mesh.get_group(1), replica_group=mesh.get_group(0))
    return build("fp16 autocast", seed=seed + dist.get_rank(), model=pk.ExpertDataParallel(model))


def resumes_exactly(device, folder, make, **options):
    """Returns the state that was saved, as step 5."""
    first, manager = train(make(device, 0, **options), range(5)), pk.CheckpointManager(folder, keep=1)
    extra = {"shared": torch.ones(3000), "own": dist.get_rank(), f"only {dist.get_rank()}": torch.rand(2)}
    manager.save(4, **first)
    manager.save(5, **first, extra=extra)
    saved = whole(first)
    expected = whole(train(first, range(5, 9)))
    assert expected["optimizer"]["state"][0]["step"] == 7
    for key, weight in expected["model"].items():
        assert "0.weight" not in key or not torch.equal(weight, saved["model"][key])

    second = make(device, 100, **options)
    result = manager.load(**second)
    assert_same((result.step, result.extra, os.listdir(folder)), (5, extra, ["step-00000005.pt"]))
    assert_same(whole(second), saved)
    assert_same(whole(train(second, range(5, 9))), expected)
    return saved


def on_two_ranks(device, root):
    for name, make in (("ddp", replicated), ("fsdp", sharded)):
        for precision in ("fp16 autocast", "bf16 weights"):
            resumes_exactly(device, root / f"{name} int8 {precision}", make, precision=precision, int8=True)
    makers = {"ddp": replicated, "fsdp": sharded, "experts": experts}
    return {name: resumes_exactly(device, root / name, make) for name, make in makers.items()}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    root = tmp_path_factory.mktemp("two")
    return root, run_ranks(2, on_two_ranks, root)


def step_5(root, name):
    return root / name / "step-00000005.pt"


@pytest.mark.slow
def test_ddp_fsdp_and_experts_resume_exactly_with_int8_layers_too(two):
    root, (first, second) = two
    assert step_5(root, "ddp").is_file() and step_5(root, "fsdp").is_dir()
    for name, key in (("ddp", "module.1.running_mean"), ("experts", "module.2.experts.0.0.weight")):
        assert not torch.equal(first[name]["model"][key], second[name]["model"][key])
    for path in filter(Path.is_file, root.rglob("*")):
        torch.load(path, weights_only=True)


@pytest.mark.slow
def test_one_process_loads_ddp_and_fsdp_but_not_experts(two):
    root, (saved, _) = two
    run = build(seed=1)
    assert pk.load_checkpoint(step_5(root, "ddp"), **run).extra["own"] == 0
    assert_same(state_of({**run, "model": nn.ModuleDict({"module": run["model"]})}), saved["ddp"])
    run = sharded(torch.device("cpu"), 1)
    pk.load_checkpoint(step_5(root, "fsdp"), **run)
    assert_same(state_of(run), saved["fsdp"])
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), MoELayer(8, 4, 2))
    refused(step_5(root, "experts"), {"model": model}, "experts across 2 ranks", strict=False)
    pk.load_checkpoint(step_5(root, "experts"), model=model[:1], strict=False)
    assert torch.equal(model[0].weight, saved["experts"]["model"]["module.0.weight"])


def stored_elements(path):
    return sum(tensor.numel() for file in path.glob("*/*.pt") for tensor in torch.load(file)["slots"])


def on_four_ranks(device, root, saved, folder):
    rank = dist.get_rank()
    hybrid = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    for path, mesh in (
        (step_5(root, "fsdp"), None),
        (step_5(root, "fsdp"), hybrid),
        (folder / "one.pt", None),
    ):
        run = sharded(device, 1, mesh=mesh)
        rng = pk.get_rng_state()
        pk.load_checkpoint(path, **run)
        assert_same((whole(run), pk.get_rng_state()), (saved[0]["fsdp"], rng))
        assert whole(train(run, [5]))["optimizer"]["state"][0]["step"] == 5
    run = sharded(device, 1, "fp32")
    pk.load_checkpoint(step_5(root, "fsdp"), **run, mode="eval")
    masters = saved[0]["fsdp"]["optimizer"]["amp"]["master_weights"]
    assert_same(list(whole(run)["model"].values()), list(masters.values()))

    for name, make, source in (("ddp", replicated, 0), ("experts", experts, rank % 2)):
        run = make(device, 1)
        pk.load_checkpoint(step_5(root, name), **run)
        assert_same(whole(run), saved[source][name])
    refused(step_5(root, "experts"), experts(device, 1, 4), "across 2 ranks .* across 4 ranks", strict=False)
    resumes_exactly(device, folder / "hybrid", sharded, mesh=hybrid)
    resumes_exactly(device, folder / "ddp", replicated, precision="fp32", find_unused_parameters=True)

    torch.manual_seed(0)
    both_ways, plain = (nn.Sequential(nn.Linear(8, 7, device=device)) for _ in range(2))
    parallelize_module(both_ways, hybrid["tp"], {"0": ColwiseParallel()})
    pk.save_checkpoint(folder / "2d.pt", model=fully_shard(both_ways, mesh=hybrid["dp"]))
    pk.load_checkpoint(folder / "2d.pt", model=plain)
    assert_same(whole({"model": plain}), whole({"model": both_ways}))

    # Experts that are sharded over their replicas: one name, two tensors, each in two pieces.
    def sharded_experts(seed):
        torch.manual_seed(seed + hybrid.get_local_rank(0))
        model = fully_shard(nn.Linear(3, 5, device=device), mesh=hybrid["tp"])
        pk.mark_experts(model, hybrid.get_group(0))
        return {"model": model}

    first, second = sharded_experts(0), sharded_experts(10)
    pk.save_checkpoint(folder / "both.pt", **first)
    pk.load_checkpoint(folder / "both.pt", **second)
    assert_same(whole(second), whole(first))
    return resumes_exactly(device, folder / "experts", experts)


def back_on_two_ranks(device, folder):
    run = experts(device, 1)
    pk.load_checkpoint(step_5(folder, "experts"), **run)
    return whole(run)


@pytest.mark.slow
def test_other_world_sizes_and_replicated_experts(two, tmp_path):
    root, saved = two
    run = sharded(torch.device("cpu"), 1)
    pk.load_checkpoint(step_5(root, "fsdp"), **run)
    pk.save_checkpoint(tmp_path / "one.pt", **run)
    on_four = run_ranks(4, on_four_ranks, root, saved, tmp_path)
    assert_same(run_ranks(2, back_on_two_ranks, tmp_path), on_four[:2])
    for name, plain in (("experts", "experts"), ("hybrid", "fsdp")):  # Replicas are stored once.
        per_rank = torch.get_rng_state().numel() + 16 * torch.cuda.device_count() + 100
        assert stored_elements(step_5(tmp_path, name)) < stored_elements(step_5(root, plain)) + 2 * per_rank


def failing(device, folder):
    rank, path = dist.get_rank(), folder / "last.pt"
    run = train(sharded(device, 0), range(2))
    pk.save_checkpoint(path, **run, step=1)
    pk.save_checkpoint(path, **run, step=2)
    before = sorted(path.rglob("*"))
    assert len(before) == 4  # The index, and one folder of two files.

    with pytest.raises(pk.CheckpointError, match=r"extra\['a'\] is a builtins.object"):
        pk.save_checkpoint(path, **run, step=3, extra={"a": object() if rank else 1})
    full = mock.patch.object(
        save, "write_archive", side_effect=OSError("disk is full") if rank else save.write_archive
    )
    with full, pytest.raises(OSError if rank else pk.CheckpointError, match="disk is full"):
        pk.save_checkpoint(path, **run, step=3)
    with pytest.raises(pk.CheckpointError, match=r"rank 1 is to save .*1\.pt"):
        pk.save_checkpoint(folder / f"{rank}.pt", **run)
    assert sorted(path.rglob("*")) == before
    assert pk.load_checkpoint(path, **run).step == 2
    longer = nn.Sequential(*sharded(device, 1)["model"], nn.PReLU())
    assert pk.load_checkpoint(path, model=longer, strict=False).missing_keys == ["4.weight"]
    assert_same(whole({"model": longer[:4]})["model"], whole(run)["model"])

    # A model that fits on one rank is not changed there either.
    torch.manual_seed(0)
    model = network().to(device)
    pk.save_checkpoint(folder / "plain.pt", model=model, extra={"big": torch.full((3 << 20,), rank * 1.0)})
    assert pk.load_checkpoint(folder / "plain.pt", model=model).extra["big"].mean() == rank
    refused(folder / "plain.pt", {"model": network()[: 4 - rank]}, "the model lacks 3.weight")
    with pytest.raises(pk.CheckpointError, match="choose another name"):
        pk.save_checkpoint(folder / "plain.pt", **run)

    manager = pk.CheckpointManager(folder / "run")
    assert manager.load(**run) is None
    for step in (1, 2, 3):
        manager.save(step, **run)
    if rank == 0:
        next(manager.path(3).glob("*/rank-00001.pt")).unlink()
        os.truncate(next(manager.path(2).glob("*/rank-00000.pt")), 1000)
    with pytest.warns(UserWarning, match="is damaged") as caught:
        assert manager.load(**run).step == 1
    assert len(caught) == 2


def absent(device, folder):
    rank, model = dist.get_rank(), network().to(device)
    pk.save_checkpoint(folder / "a.pt", model=model, step=1)
    for caller, call in enumerate((pk.save_checkpoint, pk.load_checkpoint)):
        if rank == caller:
            with pytest.raises(TimeoutError, match=rf"rank {1 - rank} did not join.*collective=False"):
                call(folder / "a.pt", model=model, timeout=0.2)
        dist.barrier()
    assert pk.load_checkpoint(folder / "a.pt", model=model).step == 1

    run, write = sharded(device, 0), save.write_archive

    def stalled(*args):
        while rank and not (folder / "gave up").exists():
            time.sleep(0.05)
        write(*args)

    dist.barrier()
    with (
        mock.patch.object(save, "write_archive", stalled),
        pytest.raises(TimeoutError, match="did not finish"),
    ):
        pk.CheckpointManager(folder / "slow").save(1, **run, timeout=3)
    (folder / "gave up").touch()
    dist.barrier()
    assert pk.CheckpointManager(folder / "slow").load(**run) is None  # The ranks are in step again.

    if rank == 0:
        pk.save_checkpoint(folder / "a.pt", model=model, collective=False)
        pk.load_checkpoint(folder / "a.pt", model=model, collective=False)
    rng = torch.manual_seed(rank).get_state()
    pk.load_checkpoint(folder / "a.pt", model=model)
    assert torch.equal(torch.get_rng_state(), rng)
    pk.mark_experts(model[3])
    for spread in (model, run["model"]):
        with pytest.raises(pk.CheckpointError, match="only its own part"):
            pk.save_checkpoint(folder / "b.pt", model=spread, collective=False)
    refused(folder / "a.pt", {"model": model}, "3.weight, 3.bias are rank-local experts")
    pk.load_checkpoint(folder / "a.pt", model=model, collective=False)


def restarted(device, folder):
    """torchrun gives restarted workers the store that the killed ones used."""
    rank, model = dist.get_rank(), network().to(device)
    pk.save_checkpoint(folder / "a.pt", model=model, step=1)
    for late in (1, 0):
        if rank:  # It has asked to save, and is killed while it waits for rank 0.
            with (
                mock.patch.object(coordinator.RankCoordinator, "_wait", side_effect=SystemExit),
                pytest.raises(SystemExit),
            ):
                pk.save_checkpoint(folder / "a.pt", model=model, step=2)
        coordinator._StoreRound.swept = False  # As in a new process.
        dist.barrier()
        time.sleep(0.3 * (rank == late))
        assert pk.load_checkpoint(folder / "a.pt", model=model, timeout=30).step == 1
        dist.barrier()


@dataclasses.dataclass(repr=False)
class Shy:
    value: int

    def __repr__(self):
        return "Shy()"


def unusual(device, folder):
    rank, mesh = dist.get_rank(), init_device_mesh(device.type, (2,))
    torch.manual_seed(rank)
    first, second = (nn.ModuleDict({f"stage{rank}": nn.Linear(2, 2)}) for _ in range(2))
    for name, pair in (("stages", (first, second)), ("unmarked", (nn.Linear(2, 2), nn.Linear(2, 2)))):
        with mock.patch("warnings.warn") as warn:
            pk.save_checkpoint(folder / f"{name}.pt", model=pair[0])
        assert rank or "differs between ranks" in warn.call_args[0][0]
        pk.load_checkpoint(folder / f"{name}.pt", model=pair[1])
        assert_same(pair[1].state_dict(), pair[0].state_dict())

    with torch.serialization.safe_globals([Shy]):
        pk.save_checkpoint(folder / "shy.pt", model=nn.ReLU(), extra={"own": Shy(rank)})
        assert pk.load_checkpoint(folder / "shy.pt", model=nn.ReLU()).extra["own"].value == rank

    def placed(values, placement):
        model = nn.ParameterDict({"w": distribute_tensor(values, mesh, [placement])})
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    values = torch.arange(15.0, device=device).view(3, 5)
    run = placed(values.clone(), Shard(1))
    run["model"].w.pow(2).sum().backward()
    run["optimizer"].step()
    run["optimizer"].state[run["model"].w]["by_column"] = distribute_tensor(values[0], mesh, [Shard(0)])
    pk.save_checkpoint(folder / "columns.pt", **run, extra={"ema": run["model"].w})
    for placement in (Shard(0), Replicate()):
        other = placed(values * 0, placement)
        extra = pk.load_checkpoint(folder / "columns.pt", **other).extra
        assert_same((whole(other), extra["ema"]), (whole(run), whole(run)["model"]["w"]))
        assert isinstance(other["optimizer"].state[other["model"].w]["by_column"], DTensor)

    drifted = DTensor.from_local(values + rank, mesh, [Replicate()], run_check=False)
    with mock.patch.object(shards.logger, "warning") as warning:
        pk.save_checkpoint(folder / "drift.pt", **run, extra={"drifted": drifted})
    assert rank or warning.call_args[0][1] == "extra['drifted']"
    assert_same(pk.load_checkpoint(folder / "drift.pt", **run).extra["drifted"], values)

    model = nn.Linear(2, 2, device=device)
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    with pytest.raises(pk.CheckpointError, match="ZeroRedundancyOptimizer"):
        pk.save_checkpoint(folder / "no.pt", model=model, optimizer=zero)
    with pytest.raises(pk.CheckpointError, match="FullyShardedDataParallel flattens"):
        pk.save_checkpoint(folder / "no.pt", model=FullyShardedDataParallel(model, device_id=device))
    for extra, cause in (
        ({"sum": DTensor.from_local(values, mesh, [Partial()])}, "partial sum"),
        ({"half": run["model"].w} if rank else {}, "do not make up the whole"),
    ):
        with pytest.raises(pk.CheckpointError, match=cause):
            pk.save_checkpoint(folder / "no.pt", **run, extra=extra)


@pytest.mark.parametrize("scenario", [failing, absent, restarted])
@pytest.mark.slow
def test_what_goes_wrong_on_one_rank_is_raised_on_all(tmp_path, scenario):
    run_ranks(2, scenario, tmp_path)


@pytest.mark.slow
def test_other_placements_and_state_that_nothing_describes(tmp_path):
    run_ranks(2, unusual, tmp_path)
    refused(tmp_path / "unmarked.pt", {"model": nn.Linear(2, 2)}, "Load it on 2 ranks, not 1")


def test_checksums_tell_regular_patterns_apart(device):
    eye = torch.eye(1024, dtype=torch.int64, device=device)
    constants = [torch.full((8192,), value, dtype=torch.float64, device=device) for value in (0, 2, -2)]
    versions = [eye, eye.flip(0), eye.roll(1, 0), ~eye, *constants]
    assert len(set(map(tensor_digest, versions))) == len(versions)


def test_checksums_see_any_change_and_any_swap(device):
    for tensor in (torch.randn(4, 2048), torch.randn(9001).bfloat16()[1:], torch.randn(70, 90).t()):
        tensor = tensor.to(device)
        changed = tensor.clone()
        changed[-1] += 1
        versions = [tensor, changed, tensor.flip(0), tensor.flip(-1) * 2, tensor[None], tensor.to_sparse()]
        assert len(set(map(tensor_digest, versions))) == len(versions)
        assert tensor_digest(tensor) == tensor_digest(tensor.cpu().contiguous().clone())
        assert tensor_digest(tensor.to_sparse()) == tensor_digest(tensor.clone().to_sparse())
