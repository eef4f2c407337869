"""On real ranks: background saves, `stateful`, expert groups, other tools' folders, and lost ranks."""

import copy
import os
import shutil
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import precision_kit as pk
from precision_kit.checkpoint import save
from precision_kit.checkpoint.ranks import coordinator
from tests.checkpoint.runs import assert_same, network, refused, state_of, train
from tests.checkpoint.test_ranks import replicated, sharded, whole
from tests.checkpoint.test_stateful import Shadow
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow


def in_the_background(device, folder):
    rank, write = dist.get_rank(), save.write_archive
    for make in (replicated, sharded):

        def build(seed, make=make):
            run, ema = make(device, seed), make(device, seed + 1)["model"]
            weight = next(ema.parameters()).detach()
            stateful = {"ema": ema, "own": Shadow(torch.rand(3)), "shadow": Shadow(weight + 1)}
            for buffer in ema.buffers():
                buffer.add_(rank)
            return run, stateful

        (run, stateful), gate = build(0), threading.Event()
        manager = pk.CheckpointManager(folder / make.__name__, keep=1)
        manager.save(1, **train(run, range(2)))
        expected = whole({**run, **stateful})
        with mock.patch.object(save, "write_archive", lambda *args, g=gate: (g.wait(60), write(*args))):
            manager.save(2, **run, stateful=stateful, background=True)
            final = whole(train(run, range(3, 5)))  # Collectives go on during the write.
            assert manager.steps == [1]
            dist.barrier()
            gate.set()
            manager.wait()
        assert manager.steps == [2] and manager.path(2).is_file() == (make is replicated)
        run, stateful = build(50)
        manager.load(**run, stateful=stateful)
        assert_same(whole({**run, **stateful}), expected)
        assert_same(whole(train(run, range(3, 5))), final)

    with mock.patch.object(save, "write_archive", side_effect=OSError("disk is full") if rank else write):
        manager.save(3, **run, background=True)
        with pytest.raises(OSError if rank else pk.CheckpointError, match="disk is full"):
            manager.wait()
    if rank:  # Only this rank's shard is NaN.
        next(run["model"].parameters()).detach().to_local().fill_(torch.nan)
    for step in (4, 5):
        pk.CheckpointManager(manager.directory, keep=1).save(step, **run)
    assert manager.steps == [2, 5]
    with pytest.warns(UserWarning, match="Step 5 is not finite"):
        assert manager.load(**run).step == 2
    manager.save(3, **run, background=True)
    manager.wait()
    assert (manager.steps, pk.CheckpointManager(manager.directory / "abandoned-1").steps) == ([3], [5])


def with_more_than_one_optimizer(device, folder):
    """The second is sharded and has masters. Each rank has its own value of a parameter outside the model."""

    def build(seed):
        one, other = sharded(device, seed), sharded(device, seed + 2)
        outside = nn.Parameter(torch.rand(3, device=device))
        third = torch.optim.SGD([outside], 0.1)
        stateful = {"critic": other["model"], "second": other["optimizer"], "third": third}
        return train(one, range(seed % 3)), train(other, range(seed % 3)), outside, stateful

    (first, *saved, stateful), (second, *loaded, live) = build(2), build(30)
    pk.save_checkpoint(folder / "several.pt", **first, stateful=stateful)
    pk.load_checkpoint(folder / "several.pt", **second, stateful=live)
    assert_same((whole(live), loaded[1].data), (whole(stateful), saved[1].data))
    pk.save_checkpoint(folder / "later.pt", **first, stateful=stateful)


def on_disks_of_their_own(device, folder):
    rank, model = dist.get_rank(), network().to(device)
    (folder / str(rank)).mkdir()
    os.chdir(folder / str(rank))
    pk.save_checkpoint("a.pt", model=model, step=rank, collective=False)
    refused("a.pt", {"model": model}, "ranks 0 and 1 see different files")
    manager = pk.CheckpointManager("run")
    if rank:
        manager.save(1, model=model, collective=False)
    with pytest.raises(pk.CheckpointError, match="rank 1 sees step 1 there, and rank 0 does not"):
        manager.load(model=model)
    if not rank:
        manager.save(2, model=model, collective=False)
    with pytest.raises(FileNotFoundError if rank else pk.CheckpointError, match="step-00000002"):
        manager.load(model=model)


def from_torch_distributed_checkpoint(device, folder):
    def make(seed):
        model = sharded(device, seed, "fp32")["model"]
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    first, second = make(0), make(1)
    first["model"](torch.ones(2, 8, device=device)).sum().backward()
    first["optimizer"].step()
    model_state, optimizer_state = get_state_dict(first["model"], first["optimizer"])
    dcp.save({"app": {"model": model_state, "optim": optimizer_state}}, checkpoint_id=folder / "dcp")
    pk.load_checkpoint(folder / "dcp", **second, trusted=True)
    assert_same(whole(second), whole(first))
    dcp.save(
        model_state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "hf"), save_distributed=True)
    )
    return whole(first)["model"]


def on_two_ranks(device, folder):
    in_the_background(device, folder)
    with_more_than_one_optimizer(device, folder)
    on_disks_of_their_own(device, folder)
    return from_torch_distributed_checkpoint(device, folder)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    return folder, run_ranks(2, on_two_ranks, folder)[0]


def test_one_process_gets_the_ema_but_not_one_ranks_loader(two, caplog):
    path, ema, own = two[0] / "replicated/step-00000002.pt", network().half(), Shadow(torch.zeros(3))
    stateful = {"ema": ema, "own": own}
    refused(path, {"model": network()}, r"each rank had its own stateful\['own'\]", stateful=stateful)
    pk.load_checkpoint(path, model=network(), stateful=stateful, strict=False)
    stored = torch.load(path)
    assert_same(dict(ema.state_dict()), dict(stored["stateful"]["ema"]))
    assert not own.values.any() and "starts afresh" in caplog.text
    other = stored["other_ranks"][0]["stateful"]["ema"]  # What the ranks have in common is stored once.
    assert other["0.weight"].is_meta and not other["1.running_mean"].is_meta


@pytest.mark.parametrize(("name", "shard"), [("dcp", "__0_0.distcp"), ("hf", "shard-00001-*")])
def test_one_process_joins_the_shards_of_torch_distributed_checkpoint(two, name, shard):
    model, path = sharded(torch.device("cpu"), 1, "fp32")["model"], two[0] / name
    pk.load_checkpoint(path, model=model, trusted=name == "dcp")
    assert_same(model.state_dict(), two[1])
    next(path.glob(shard)).unlink()
    refused(path, {"model": model}, "is missing", trusted=True)


@pytest.mark.parametrize("source", ["later.pt/*/rank-00001.pt", "several.pt/*/rank-00000.pt"])
def test_the_file_of_another_save_or_rank_is_not_mixed_in(two, tmp_path, source):
    path = shutil.copytree(two[0] / "several.pt", tmp_path / "a.pt")
    shutil.copy(next(two[0].glob(source)), next(path.glob("*/rank-00001.pt")))
    refused(path, sharded(torch.device("cpu"), 1), "of another save or another rank")


def experts_in_pairs(device, seed):
    """Tutel's marker names no group. Ranks 0 and 1 form one, and ranks 2 and 3 hold their replicas."""
    group, _ = dist.new_subgroups(2)
    torch.manual_seed(seed + dist.get_rank() % 2)
    model = nn.Linear(2, 2, device=device)
    for param in model.parameters():
        param._tutel_expert = True
    inner = torch.optim.SGD(model.parameters(), 0.1)
    return {
        "model": model,
        "optimizer": pk.AmpOptimizer(inner, model, dtype=torch.float32, expert_group=group),
    }


def save_experts(device, folder):
    run = experts_in_pairs(device, 0)
    pk.save_checkpoint(folder / "a.pt", **run)
    pk.save_checkpoint(folder / "unplaced.pt", model=run["model"])  # Placed as by release 0.1.0.
    for name, parts in (("a.pt", ["model"]), ("unplaced.pt", ["model", "optimizer"])):
        other = experts_in_pairs(device, 10)
        pk.load_checkpoint(folder / name, **{part: other[part] for part in parts}, mode="eval")
        assert_same(other["model"].state_dict(), run["model"].state_dict())
    return copy.deepcopy(state_of(run)["model"])


def load_experts_and_lose_a_rank(device, folder):
    run, write = experts_in_pairs(device, 10), save.write_archive
    pk.load_checkpoint(folder / "a.pt", **run)
    manager, timeout = pk.CheckpointManager(folder / "run"), 2.0
    with mock.patch.object(coordinator, "process_group_timeout", return_value=timeout):
        with mock.patch.object(
            save, "write_archive", lambda *args: (time.sleep(1.2 * timeout), write(*args))
        ):
            dist.barrier()
            manager.save(1, **run)  # A slow disk is no death.
        dist.barrier()
        # The rank stops for good in the middle of its write, and its heartbeat with it.
        dying = mock.patch.object(save, "write_archive", side_effect=SystemExit if dist.get_rank() else write)
        error, match = (SystemExit, None) if dist.get_rank() else (TimeoutError, "rank 1 stopped answering")
        with dying, pytest.raises(error, match=match):
            manager.save(2, **run)
    assert manager.steps == [1]
    return state_of(run)["model"]


def test_experts_are_placed_by_the_optimizers_group_and_a_dead_rank_is_noticed(tmp_path):
    saved = run_ranks(4, save_experts, tmp_path)
    assert_same(run_ranks(2, load_experts_and_lose_a_rank, tmp_path), saved[:2])
