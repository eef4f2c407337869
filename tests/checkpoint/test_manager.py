import os

import pytest
import torch
from torch import nn

import precision_kit as pk


def save(manager, *steps):
    model = nn.Linear(1, 1)
    for step in steps:
        model.weight.data.fill_(step)
        manager.save(step, model=model, epoch=1)


def load(manager, step=None):
    model = nn.Linear(1, 1)
    result = manager.load(step, model=model)
    assert model.weight.item() == result.step
    return result.step


def test_an_empty_or_absent_directory_is_a_fresh_start(tmp_path):
    for directory in (tmp_path, tmp_path / "not" / "yet"):
        manager = pk.CheckpointManager(directory)
        assert manager.load(model=nn.Linear(1, 1)) is None and manager.latest_step is None
        with pytest.raises(ValueError, match="mode must be"):
            manager.load(model=nn.Linear(1, 1), mode="test")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("keep", "kept"), [(1, [10**9]), (3, [9, 10, 10**9]), (None, [0, 9, 10, 10**9])])
def test_the_newest_are_kept(tmp_path, keep, kept):
    manager = pk.CheckpointManager(tmp_path / "run", keep)
    save(manager, 0, 9, 10, 10**9)
    assert manager.steps == kept and len(os.listdir(tmp_path / "run")) == len(kept)
    assert load(manager) == manager.latest_step == 10**9
    assert load(manager, kept[0]) == kept[0]
    with pytest.raises(FileNotFoundError, match="no step 5"):
        load(manager, 5)


def test_only_its_own_leftovers_are_touched(tmp_path):
    token = "0123456789abcdef"
    theirs = [
        "best.pt",
        "step-1.pt",
        "step-000000001.pt",
        "step-00000001.pt.bak",
        f".best.pt.{token}.partial",
    ]
    for name in [*theirs, f".step-00000007.pt.{token}.partial"]:
        (tmp_path / name).touch()
    for name in (f"step-00000008.pt/shards-{token}/rank-00000.pt", "step-00000009.pt/notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    manager = pk.CheckpointManager(tmp_path, keep=1)
    assert manager.load(model=nn.Linear(1, 1)) is None
    assert len(os.listdir(tmp_path)) == 8  # A reader leaves alone what a writer may be working on.
    save(manager, 10, 11)
    assert set(os.listdir(tmp_path)) == {*theirs, "step-00000009.pt", "step-00000011.pt"}


def test_a_failed_save_deletes_nothing(tmp_path):
    manager = pk.CheckpointManager(tmp_path, keep=1)
    save(manager, 1)
    with pytest.raises(pk.CheckpointError):
        manager.save(2, model=nn.Linear(1, 1), extra={"bad": object()})
    assert load(manager) == 1


def test_a_damaged_newest_step_is_passed_over_and_does_not_count_as_kept(tmp_path):
    manager = pk.CheckpointManager(tmp_path, keep=2)
    save(manager, 10, 20)
    os.truncate(manager.path(20), 500)
    with pytest.raises(pk.CheckpointError, match="truncated"):
        load(manager, 20)
    with pytest.warns(UserWarning, match="Step 20 is damaged"):
        assert load(manager) == manager.latest_step == 10
    save(manager, 21)
    assert manager.steps == [10, 21]


def test_damage_to_all_is_not_a_fresh_start(tmp_path):
    manager = pk.CheckpointManager(tmp_path)
    save(manager, 1)
    manager.path(1).write_bytes(b"")
    with pytest.raises(pk.CheckpointError, match=r"All steps .* are damaged"):
        load(manager)


def test_a_step_that_is_too_new_or_does_not_fit_is_not_passed_over(tmp_path):
    manager = pk.CheckpointManager(tmp_path)
    save(manager, 1)
    manager.save(2, model=nn.Linear(2, 2))
    with pytest.raises(pk.CheckpointError, match=r"step-00000002\.pt.*does not fit"):
        load(manager)
    torch.save({"precision_kit_format": 2}, manager.path(2))
    with pytest.raises(pk.CheckpointError, match="upgrade"):
        load(manager)


def test_bad_arguments(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="is a file"):
        pk.CheckpointManager(tmp_path / "file")
    with pytest.raises(ValueError, match="keep must be at least 1"):
        pk.CheckpointManager(tmp_path, keep=0)
    for step, error in ((-1, ValueError), (None, TypeError), (True, TypeError)):
        with pytest.raises(error, match="step must be"):
            pk.CheckpointManager(tmp_path).save(step, model=nn.Linear(1, 1))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("broken", ["weight", "running_var", "exp_avg"])
def test_the_last_finite_step_outlasts_any_that_are_not(tmp_path, caplog, broken, background):
    model = nn.BatchNorm1d(2)
    model.register_buffer("mask", torch.tensor(-torch.inf))
    run = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    model(torch.randn(4, 2)).sum().backward()
    run["optimizer"].step()
    tensor = {**model.state_dict(), **run["optimizer"].state[model.weight]}[broken]
    for step, value in enumerate([1, 2, torch.nan, torch.nan, torch.nan, torch.nan, 3]):
        tensor[0] = value
        manager = pk.CheckpointManager(tmp_path, keep=2)  # A restart forgets nothing.
        manager.save(step, **run, background=background)
        manager.wait()
        if step == 5:
            assert manager.steps == [1, 4, 5] and "Step 1, the last finite one, is kept" in caplog.text
            assert manager.load(5, **run).step == 5 and "optimizer state hold NaN" in caplog.text
            tensor = {**model.state_dict(), **run["optimizer"].state[model.weight]}[broken]
    assert manager.steps == [5, 6]


def test_a_finite_step_that_is_damaged_or_does_not_say_is_not_the_last_one(tmp_path):
    manager, model = pk.CheckpointManager(tmp_path, keep=3), nn.Linear(1, 1)
    save(manager, 1, 2, 3)
    stored = torch.load(manager.path(2))
    torch.save({key: value for key, value in stored.items() if key != "finite"}, manager.path(2))
    os.truncate(manager.path(3), 500)
    model.weight.data.fill_(torch.inf)
    for step in range(4, 9):
        manager.save(step, model=model)
    assert manager.steps == [1, 2, 3, 6, 7, 8]


@pytest.mark.parametrize("link", ["disk", "disk/run", "disk/run/step-00000001.pt"])
def test_a_link_to_a_disk_that_is_gone_is_not_a_fresh_start(tmp_path, link):
    (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / link).symlink_to(tmp_path / "gone")
    with pytest.raises(FileNotFoundError):
        load(pk.CheckpointManager(tmp_path / "disk/run"))
