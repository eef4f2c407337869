import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

import precision_kit as pk
from tests.checkpoint.runs import assert_same, build, network, refused, state_of, train, trained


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


def test_another_tools_second_optimizer_is_matched_by_its_names(tmp_path):
    def make(order):
        model, critic = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
        return model, {"critic": critic, "second": torch.optim.Adam([*critic.named_parameters()][::order])}

    (model, first), (other, second) = make(1), make(-1)
    first["critic"](torch.ones(2)).sum().backward()
    first["second"].step()
    torch.save({"model": model.state_dict(), **state_of(first)}, tmp_path / "a.pt")
    pk.load_checkpoint(tmp_path / "a.pt", model=other, stateful=second)
    assert_same(*([run["second"].state[p] for p in run["critic"].parameters()] for run in (second, first)))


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
