import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, DistributedSampler

import precision_kit as pk
from tests.checkpoint.runs import assert_same, build, network, refused, state_of, train, trained

SAMPLERS = {
    "shuffle": lambda data: {"shuffle": True},
    "workers": lambda data: {"shuffle": True, "num_workers": 1},
    "generator": lambda data: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "generator and workers": lambda data: SAMPLERS["generator"](data) | {"num_workers": 1},
    "set_epoch": lambda data: {"sampler": DistributedSampler(data, 2, 0), "drop_last": True},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stop", [(0, "start"), (1, 1), (1, 3), (1, "end")])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_loader_goes_on_with_the_same_batches_and_draws(tmp_path, sampler, stop):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make(seed):
        torch.manual_seed(seed)
        data = list(range(16 if sampler == "set_epoch" else 8))
        return StatefulDataLoader(data, 2, **SAMPLERS[sampler](data))

    def epochs(loader, first, save):
        seen = []
        for epoch in range(first, 3):
            if sampler == "set_epoch":
                loader.sampler.set_epoch(epoch)
            save((epoch, "start"), epoch, seen)
            for index, batch in enumerate(loader):
                seen.append((batch.tolist(), torch.rand(1).item()))
                save((epoch, index), epoch, seen)
            save((epoch, "end"), epoch + 1, seen)
        return seen

    def save(position, epoch, seen):
        if position == stop:
            pk.save_checkpoint(tmp_path / "a.pt", model=nn.ReLU(), stateful={"loader": first}, epoch=epoch)
            seen.clear()

    expected = epochs(first := make(0), 0, save)
    epoch = pk.load_checkpoint(
        tmp_path / "a.pt", model=nn.ReLU(), stateful={"loader": (second := make(1))}
    ).epoch
    assert epochs(second, epoch, lambda *_: None) == expected


def companions(run):
    head = nn.Linear(2, 2)
    return {
        "ema": AveragedModel(run["model"]),
        "decay": lr_scheduler.ExponentialLR(run["optimizer"], 0.9),
        "head": head,
        "second": torch.optim.Adam(head.parameters()),
        "scaler": torch.amp.GradScaler("cpu", init_scale=8.0),
    }


@pytest.fixture
def saved(tmp_path):
    run = build("fp32")
    others = companions(run)
    train(run, range(2))
    others["ema"].update_parameters(run["model"])
    others["decay"].step()
    others["scaler"].scale(others["head"](torch.ones(2)).sum()).backward()
    others["scaler"].step(others["second"])
    others["scaler"].update()
    pk.save_checkpoint(tmp_path / "a.pt", **run, stateful={**others, "ema": nn.DataParallel(others["ema"])})
    return tmp_path / "a.pt", state_of(others)


@pytest.mark.parametrize("mode", ["resume", "eval", "pretrain"])
def test_an_ema_a_second_scheduler_an_optimizer_and_a_scaler(saved, mode, caplog):
    run = build("fp32", seed=1)
    others = companions(run)
    before = state_of(others)
    pk.load_checkpoint(saved[0], **run, stateful=others, mode=mode)
    assert_same(state_of(others), before if mode == "pretrain" else saved[1])
    assert ("leaves 'ema', 'decay'" in caplog.text) if mode == "pretrain" else not caplog.text


def test_a_second_amp_optimizer_resumes_exactly(tmp_path):
    def make(seed):
        one, other = build(seed=seed), build(seed=seed + 1)
        arguments = {**one, "model": nn.ModuleList([one["model"], other["model"]])}
        return one, other, {**arguments, "stateful": {key: other[key] for key in ("optimizer", "scheduler")}}

    *first, arguments = make(0)
    for run in first:
        train(run, range(5))
    pk.save_checkpoint(tmp_path / "a.pt", **arguments)
    expected = [state_of(train(run, range(5, 9))) for run in first]
    *second, arguments = make(10)
    pk.load_checkpoint(tmp_path / "a.pt", **arguments)
    assert_same([state_of(train(run, range(5, 9))) for run in second], expected)


@pytest.mark.filterwarnings("ignore:'set_vital'")
def test_a_loaders_position_means_nothing_at_another_world_size(tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    stateful, path = {"loader": StatefulDataLoader(range(4))}, tmp_path / "a.pt"
    pk.save_checkpoint(path, model=nn.ReLU(), stateful=stateful)
    torch.save({**torch.load(path), "world_size": 2}, path)
    refused(path, {"model": nn.ReLU()}, "world size was 2, not 1", stateful=stateful)


def test_a_name_on_one_side_only(saved, caplog):
    run = build("fp32")
    refused(saved[0], run, r"no state for stateful\['other'\].*'ema'", stateful={"other": network()})
    pk.load_checkpoint(saved[0], **run, stateful={"other": network()}, strict=False)
    assert "starts afresh" in caplog.text and "its 'ema', 'decay', 'head'" in caplog.text


class Picky:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        assert not state, "not mine"


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("head", lambda run: nn.Linear(2, 3), r"stateful\['head'\], it does not fit"),
        ("decay", lambda run: lr_scheduler.CosineAnnealingLR(run["optimizer"], 3), "of another kind"),
        ("scaler", lambda run: Picky(), r"stateful\['scaler'\] refused its state.*not mine"),
    ],
)
def test_one_that_does_not_fit_changes_nothing(saved, name, make, cause):
    run = trained("fp32", seed=1)
    others = {**companions(run), name: make(run)}
    before = state_of(others)
    refused(saved[0], run, cause, stateful=others)
    assert_same(state_of(others), before)


def test_another_tools_ema_and_a_state_from_extra(tmp_path):
    ema, stored = network(), network().state_dict()
    torch.save({"state_dict": network().state_dict(), "state_dict_ema": stored}, tmp_path / "a.pt")
    pk.save_checkpoint(tmp_path / "b.pt", model=network(), extra={"state_dict_ema": stored})
    for name in ("a.pt", "b.pt"):
        pk.load_checkpoint(
            tmp_path / name, model=network(), stateful={"state_dict_ema": (own := copy.deepcopy(ema))}
        )
        assert_same(own.state_dict(), stored)


class Shadow:
    def __init__(self, values):
        self.values = values

    def state_dict(self):
        return {"values": [self.values]}

    def load_state_dict(self, state):
        (self.values,) = state["values"]


def test_tensors_come_back_on_the_device_of_the_live_ones(tmp_path, device):
    first, second = (Shadow(torch.rand(3, device=device)) for _ in range(2))
    pk.save_checkpoint(tmp_path / "a.pt", model=nn.ReLU(), stateful={"shadow": first})
    pk.load_checkpoint(tmp_path / "a.pt", model=nn.ReLU(), stateful={"shadow": second})
    assert second.values.device == device and torch.equal(second.values, first.values)


@pytest.mark.parametrize(
    ("stateful", "cause"),
    [
        ([nn.ReLU()], "must be a dict"),
        ({1: nn.ReLU()}, "strings"),
        ({"a": DataLoader([1])}, "StatefulDataLoader"),
    ],
)
def test_bad_arguments(tmp_path, stateful, cause):
    for call in (pk.save_checkpoint, pk.load_checkpoint):
        with pytest.raises(TypeError, match=cause):
            call(tmp_path / "a.pt", model=nn.ReLU(), stateful=stateful)
