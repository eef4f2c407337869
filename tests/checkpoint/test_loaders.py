"""A resumed data loader gives the batches that the unbroken one would have."""

import pickle
import random

import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

import precision_kit as pk
from precision_kit.checkpoint import loaders
from tests.checkpoint.runs import refused

pytestmark = pytest.mark.filterwarnings("ignore")
DATA = list(range(8))


class Shuffled:
    """It draws from Python's generator, and as soon as its iterator is made."""

    epoch = 0

    def __iter__(self):
        return iter(random.sample(DATA, len(DATA)))


def own():
    return torch.Generator().manual_seed(torch.initial_seed())


SAMPLERS = {
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": own()},
    "set_epoch": lambda: {"sampler": DistributedSampler(DATA, 1, 0), "drop_last": True},
    "random": lambda: {"sampler": RandomSampler(DATA)},
    "subset": lambda: {"sampler": SubsetRandomSampler(DATA)},
    "weighted": lambda: {"sampler": WeightedRandomSampler([1.0] * 8, 8, generator=own())},
    "one generator": lambda: {"sampler": RandomSampler(DATA, generator=(g := own())), "generator": g},
    "drawn in parts": lambda: {"sampler": RandomSampler(DATA, True, 70, own()), "batch_size": 20},
    "batches": lambda: {
        "batch_sampler": BatchSampler(RandomSampler(DATA, generator=own()), 2, False),
        "batch_size": 1,
    },
    "no batches": lambda: {"sampler": SubsetRandomSampler(DATA[:4]), "batch_size": None},
    "custom": lambda: {"sampler": Shuffled()},
}
WORKERS = {
    "none": {},
    "one": {"num_workers": 1},
    "persistent": {"num_workers": 1, "persistent_workers": True},
}


def make(sampler, seed=0, workers="none"):
    from torchdata.stateful_dataloader import StatefulDataLoader

    pk.seed_everything(seed)
    loader = StatefulDataLoader(DATA, **{"batch_size": 2} | SAMPLERS[sampler]() | WORKERS[workers])
    return loader, {"model": nn.ReLU(), "stateful": {"loader": loader}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampler", "workers"),
    [
        *((name, "none") for name in SAMPLERS),
        *((name, "one") for name in ("shuffle", "generator", "random", "batches")),
        ("weighted", "persistent"),
    ],
)
def test_the_same_batches_and_draws_after_two_restarts(tmp_path, monkeypatch, sampler, workers):
    monkeypatch.setattr(loaders, "_REPLAYED_AT_ONCE", 3)

    def train(folder, seed, stops):
        """Returns what was seen, and for each stop how much of that came before it."""
        (loader, run), seen, before = make(sampler, seed, workers), [], {}
        resumed = pk.CheckpointManager(tmp_path / str(folder)).load(**run)

        def save(position, epoch):
            if position in stops:
                pk.CheckpointManager(tmp_path / str(position)).save(1, **run, epoch=epoch)
                before[position] = len(seen)

        for epoch in range(resumed.epoch if resumed else 0, 3):
            if sampler == "set_epoch":
                loader.sampler.set_epoch(epoch)
            save(f"start {epoch}", epoch)
            for batch in loader:
                seen.append((torch.as_tensor(batch).tolist(), torch.rand(1).item(), random.random()))
                save(f"{folder} {len(seen)}", epoch)
            save(f"end {epoch}", epoch + 1)
        return seen, before

    expected, before = train("new", 0, ["start 0", "new 5", "new 8", "end 1"])
    assert len(before) == 4
    for stop, count in before.items():
        assert train(stop, 1, ["new 5 1", "start 1"][: 2 * (stop == "new 5")])[0] == expected[count:], stop
    assert train("new 5 1", 2, [])[0] == expected[6:]
    assert train("start 1", 2, [])[0] == expected[5:]  # It was saved again straight after a load.


@pytest.mark.parametrize("sampler", ["random", "weighted", "batches", "custom"])
def test_recording_changes_no_order_and_hides_no_sampler(tmp_path, sampler):
    def epochs(loader):
        return [[batch.tolist() for batch in loader] for _ in range(2)], torch.rand(1).item()

    expected = epochs(make(sampler)[0])
    loader, run = make(sampler)
    pk.CheckpointManager(tmp_path).load(**run)
    copied = pickle.loads(pickle.dumps(loader))
    assert epochs(loader) == expected and len(list(copied)) == 4
    if sampler == "custom":
        loader.batch_sampler.sampler.epoch = 3
        assert loader.sampler.epoch == loader.batch_sampler.sampler.epoch == 3


def test_an_order_that_was_never_seen_is_not_saved_as_if_it_were(tmp_path):
    loader, run = make("subset")
    for index, _ in enumerate(loader):
        if index < 3:
            with pytest.raises(pk.CheckpointError, match=r"stateful\['loader'\].*before the loop"):
                pk.save_checkpoint(tmp_path / "a.pt", **run)
    pk.save_checkpoint(tmp_path / "a.pt", **run)
    next(iter(loader))
    pk.save_checkpoint(tmp_path / "a.pt", **run)


def test_a_loader_that_cannot_go_on_is_refused(tmp_path):
    path = tmp_path / "a.pt"
    pk.save_checkpoint(path, **make("random")[1])
    refused(path, {"model": nn.ReLU()}, "has a generator", stateful=make("weighted")[1]["stateful"])
    torch.save({**torch.load(path), "world_size": 2}, path)
    refused(path, {"model": nn.ReLU()}, "world size was 2, not 1", stateful=make("random")[1]["stateful"])


@pytest.mark.parametrize("seedable", [False, True])
def test_accelerates_stateful_loader(tmp_path, seedable):
    from accelerate.data_loader import prepare_data_loader

    def epochs(seed):
        torch.manual_seed(seed)
        options = {"use_stateful_dataloader": True, "use_seedable_sampler": seedable, "data_seed": 0}
        loader = prepare_data_loader(torch.utils.data.DataLoader(DATA, 2, shuffle=True), **options)
        manager, run, seen = (
            pk.CheckpointManager(tmp_path),
            {"model": nn.ReLU(), "stateful": {"l": loader}},
            [],
        )
        resumed = manager.load(**run)
        for _ in range(2):
            for batch in loader:
                seen += batch.tolist()
                if len(seen) == 4 and not resumed:
                    manager.save(1, **run)
        return seen

    assert epochs(0)[4:] == epochs(1)
