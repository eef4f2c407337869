"""The manager follows the run that the user means, in the place that the user named."""

import os
import random
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import precision_kit as pk
from precision_kit.checkpoint import save as saving
from tests.checkpoint.test_manager import load, save
from tests.helpers import ROOT


def abandoned(directory):
    return [pk.CheckpointManager(folder).steps for folder in sorted(directory.glob("abandoned-*"))]


@pytest.mark.parametrize("step", [10, 15, 20, 25, 30, 40])
@pytest.mark.parametrize("way", ["resume", "eval", "load_checkpoint", "another manager"])
def test_all_steps_after_the_loaded_one_are_set_aside(tmp_path, caplog, way, step):
    model, manager = nn.Linear(1, 1), pk.CheckpointManager(tmp_path)
    for old in (10, 20, 30):
        manager.save(old, model=model)
    if way == "load_checkpoint":
        pk.load_checkpoint(manager.path(10), model=model)
    elif way == "another manager":
        pk.CheckpointManager(tmp_path).load(10, model=model)
    else:
        manager.load(10, model=model, mode=way)
    assert manager.steps == [10, 20, 30]
    manager.save(step, model=nn.DataParallel(model), extra={"new": True})
    assert (manager.steps, abandoned(tmp_path)) == (sorted({10, step}), [[20, 30]])
    assert "step 20, 30 now lies in" in caplog.text
    assert pk.CheckpointManager(tmp_path).load(model=model).extra == {"new": True}
    save(manager, 50, 60, 70)
    assert (manager.steps, abandoned(tmp_path)) == ([50, 60, 70], [[20, 30]])


@pytest.mark.parametrize("mode", ["resume", "eval"])
def test_a_look_at_an_old_step_with_another_model_is_no_going_back(tmp_path, mode):
    model, manager = nn.Linear(1, 1), pk.CheckpointManager(tmp_path)
    for step in (1, 2, 3):
        manager.save(step, model=model)
        manager.load(1, model=nn.Linear(1, 1), mode=mode)
    assert (manager.steps, abandoned(tmp_path)) == ([1, 2, 3], [])


def test_a_new_run_takes_over_a_directory_once_it_has_saved(tmp_path):
    manager = pk.CheckpointManager(tmp_path, keep=2)
    save(manager, 10, 20)
    manager.path(20).rename(tmp_path / "best.pt")
    manager.path(20).symlink_to("best.pt")
    with mock.patch.object(saving, "write_archive", side_effect=OSError), pytest.raises(OSError):
        save(manager, 5)
    assert manager.steps == [10, 20]
    save(manager, 10, 10)
    assert (manager.steps, abandoned(tmp_path)) == ([10], [[10, 20]])
    assert load(pk.CheckpointManager(tmp_path / "abandoned-1")) == 20


@pytest.mark.parametrize("background", [False, True])
def test_a_finite_step_is_not_replaced_by_one_that_is_not(tmp_path, background):
    model, manager = nn.Linear(1, 1), pk.CheckpointManager(tmp_path, keep=1)
    weight = model.weight.item()
    manager.save(1, model=model)
    model.weight.data.fill_(torch.nan)
    with pytest.raises(pk.CheckpointError, match="would replace the finite step 1"):
        manager.save(1, model=model, background=background)
        manager.wait()
    for _ in range(2):
        manager.save(2, model=model)
    with pytest.warns(pk.PrecisionKitWarning, match="Step 2 is not finite"):
        assert (manager.load(model=model).step, model.weight.item()) == (1, weight)


def test_a_sharded_checkpoint_is_not_taken_for_an_empty_run():
    with pytest.raises(ValueError, match="is one checkpoint"):
        pk.CheckpointManager(ROOT / "tests/data/checkpoints-v1/fsdp.pt")


def test_a_resume_that_leaves_out_the_scheduler_says_so(tmp_path, caplog):
    model, manager = nn.Linear(1, 1), pk.CheckpointManager(tmp_path)
    optimizer = torch.optim.SGD(model.parameters())
    manager.save(1, model=model, optimizer=optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 1))
    manager.load(model=model)
    manager.load(model=model, optimizer=optimizer, mode="eval")
    assert not caplog.text
    manager.load(model=model, optimizer=optimizer)
    assert "its scheduler is not loaded" in caplog.text


def test_a_model_that_holds_nan_on_purpose_resumes_from_a_named_step(tmp_path):
    model = nn.Linear(1, 1)
    model.register_buffer("best", torch.tensor(torch.nan))
    for step in (None, 1, 2):
        manager = pk.CheckpointManager(tmp_path)
        resumed = manager.load(manager.latest_step, model=model)
        assert (resumed and resumed.step) == step
        manager.save((step or 0) + 1, model=model)


def test_steps_that_are_all_nan_are_no_fresh_start_but_a_frozen_mask_is_no_nan(tmp_path):
    model, manager = nn.Linear(1, 1), pk.CheckpointManager(tmp_path)
    model.bias.data.fill_(-torch.inf)
    manager.save(1, model=model)
    with pytest.raises(pk.CheckpointError, match=r"not finite.*load\(step\)"):
        manager.load(model=nn.Linear(1, 1))
    manager.save(2, model=model.requires_grad_(False))
    assert manager.load(model=model).step == 2


@pytest.mark.parametrize(
    "name", ["run", "./run/", "missing/../run", "link/../run", "link/../../a/run", "~/run", "latest"]
)
def test_a_directory_is_one_place_however_it_is_written(tmp_path, monkeypatch, name):
    for folder in ("a/run", "a/inner", "b"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a")
    monkeypatch.setenv("HOME", os.getcwd())
    Path("link").symlink_to("inner"), Path("latest").symlink_to("run")
    manager, model = pk.CheckpointManager(name), nn.Linear(1, 1)
    pk.save_checkpoint(f"{name}/best.pt", model=model, step=9)
    assert pk.load_checkpoint(f"{name}/best.pt", model=model).step == 9
    os.unlink("latest"), os.symlink("inner", "latest"), os.chdir("../b")
    path = manager.save(1, model=model, background=True)
    assert manager.load(model=model).step == 1 and path == tmp_path / "a/run/step-00000001.pt"
    assert sorted(os.listdir(path.parent)) == ["best.pt", path.name] and not os.listdir()


def test_a_disk_that_goes_during_the_run_is_not_replaced_by_a_new_directory(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to("disk")
    manager = pk.CheckpointManager(tmp_path / "link/run")
    (tmp_path / "disk").rmdir()
    with pytest.raises(FileNotFoundError, match="links to disk"):
        save(manager, 1)


def interrupt_the_wait(manager, step, run):
    """Ctrl-C reaches `wait` while the save is still being written."""
    waiting, caught, write = threading.Event(), threading.Event(), saving.write_archive

    def slow(*args):
        assert waiting.wait(60)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert caught.wait(60)
        write(*args)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch.object(saving, "write_archive", slow):
        manager.save(step, **run, background=True)
        with pytest.raises(KeyboardInterrupt):
            waiting.set()
            manager.wait()
    signal.signal(signal.SIGINT, usual)
    caught.set()


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX")
@pytest.mark.filterwarnings("ignore:Step .* is not finite")
@pytest.mark.parametrize("seed", range(8))
def test_each_restart_resumes_what_the_user_meant(tmp_path, seed):
    """The model is `history`: the saves that lead up to the run's present state, as (step, name, finite)."""
    draw = random.Random(seed)
    keep, history, given_up, step = draw.choice([1, 2, 3, None]), [], set(), 0
    manager, model, went_back = pk.CheckpointManager(tmp_path, keep), nn.Linear(1, 1, bias=False), False
    actions = ["save", "background", "interrupted wait", "interrupted save", "nan", "back", "restart"]
    for name in range(60):
        action = draw.choice(actions) if history else "save"
        if action == "restart":
            manager, model = pk.CheckpointManager(tmp_path, keep), nn.Linear(1, 1, bias=False)
            result, went_back = manager.load(model=model), True
            step, saved, _ = next(entry for entry in reversed(history) if entry[2])
            assert (result.step, model.weight.item()) == (step, saved)
        elif action == "back":
            manager.wait()
            step = draw.choice([at for at, _, finite in history if finite and at in manager.steps])
            manager.load(step, model=model) if name % 2 else pk.load_checkpoint(
                manager.path(step), model=model
            )
            went_back = True
        else:
            if went_back:  # From now on the later steps are another run's.
                given_up |= {saved for at, saved, _ in history if at > step and at in manager.steps}
                history, went_back = [entry for entry in history if entry[0] <= step], False
            step += draw.randint(1, 3)
            model.weight.data.fill_(torch.nan if action == "nan" else name)
            run = {"model": model, "extra": {"name": name}}
            if action == "interrupted save":
                manager.wait()
                with (
                    mock.patch("os.replace", side_effect=KeyboardInterrupt),
                    pytest.raises(KeyboardInterrupt),
                ):
                    manager.save(step, **run)
                continue
            if action == "interrupted wait":
                manager.wait()
                interrupt_the_wait(manager, step, run)
            else:
                manager.save(step, **run, background=action == "background")
            history.append((step, name, action != "nan"))
    manager.wait()
    assert {torch.load(path)["extra"]["name"] for path in tmp_path.glob("abandoned-*/*")} == given_up
    assert set(manager.steps) <= {at for at, _, _ in history}
