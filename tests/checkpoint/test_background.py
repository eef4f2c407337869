import os
import pickle
import threading

import pytest
import torch
from torch import nn

import precision_kit as pk
from precision_kit.checkpoint import save
from precision_kit.checkpoint.background import HostBuffer
from tests.checkpoint.runs import assert_same, build, state_of, train, trained
from tests.helpers import run_python


@pytest.fixture
def gate(monkeypatch):
    """Every write waits until this event is set."""
    event, write = threading.Event(), save.write_archive

    def held(*args):
        assert event.wait(60)
        write(*args)

    monkeypatch.setattr(save, "write_archive", held)
    yield event
    event.set()


def test_what_is_saved_is_the_state_at_the_call(tmp_path, gate, device):
    run, manager = trained(device=device), pk.CheckpointManager(tmp_path)
    extra = {"losses": [1.0], "best": torch.ones(2), "bytes": bytearray(b"a"), "seen": {1}}
    expected, expected_extra = state_of(run), pickle.loads(pickle.dumps(extra))
    assert manager.save(5, **run, extra=extra, background=True) == manager.path(5)
    final = state_of(train(run, range(5, 9)))
    extra["losses"].append(2.0), extra["best"].add_(1), extra["bytes"].append(0), extra["seen"].add(2)
    assert manager.steps == []
    gate.set()
    resumed = build(device=device, seed=1)
    assert_same(manager.load(**resumed).extra, expected_extra)
    assert_same(state_of(resumed), expected)
    assert_same(state_of(train(resumed, range(5, 9))), final)


def test_tied_weights_are_copied_and_stored_once(tmp_path):
    model = nn.Sequential(nn.Linear(256, 256, bias=False), nn.Linear(256, 256, bias=False))
    model[1].weight = model[0].weight
    manager = pk.CheckpointManager(tmp_path)
    manager.save(1, model=model, background=True)
    manager.wait()
    assert manager.path(1).stat().st_size < 1.2 * model[0].weight.nbytes


def test_tensors_of_any_layout_in_a_buffer_that_is_used_again(tmp_path, device):
    manager, whole = pk.CheckpointManager(tmp_path), torch.randn(2, 3, 4, 5, device=device)
    for step, base in enumerate([whole[:1], whole, -whole[:1]]):
        extra = {
            "channels last": base.contiguous(memory_format=torch.channels_last),
            "views": [base[..., ::2], base.mT, base[:, :1].expand_as(base), base[:0], base.sum()],
            "dtypes": [(base > 0).flatten()[:3], base.double(), base.bfloat16(), (base * 1j).conj()],
            "sparse": base.to_sparse(),
        }
        manager.save(step, model=nn.ReLU(), extra=extra, background=True)
        loaded = manager.load(model=nn.ReLU()).extra
        assert_same(loaded, extra)
        assert loaded["channels last"].stride() == extra["channels last"].stride()
    assert len(pickle.dumps(manager)) < 1000


def test_at_most_one_save_is_in_flight(tmp_path, gate):
    first, second, model = *(pk.CheckpointManager(tmp_path / name) for name in "ab"), nn.Linear(1, 1)
    first.save(1, model=model, background=True)
    threading.Timer(0.2, gate.set).start()
    second.save(1, model=model, background=True)
    assert first.steps == [1]
    assert pk.load_checkpoint(second.path(1), model=model).step == 1


@pytest.mark.parametrize("call", ["wait", "save", "load"])
def test_the_next_call_raises_the_error_once_and_nothing_is_lost(tmp_path, monkeypatch, caplog, call):
    manager, model = pk.CheckpointManager(tmp_path, keep=1), nn.Linear(1, 1)
    manager.save(1, model=model)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full_disk)
        manager.save(2, model=model, background=True)
        manager.wait() if call == "wait" else getattr(manager, call)(1, model=model)
    assert "step-00000002.pt failed" in caplog.text
    assert manager.load(model=model).step == 1 and os.listdir(tmp_path) == ["step-00000001.pt"]


def test_bad_arguments_are_refused_at_once(tmp_path):
    manager = pk.CheckpointManager(tmp_path)
    with pytest.raises(pk.CheckpointError, match=r"builtins\.object"):
        manager.save(1, model=nn.Linear(1, 1), extra={"bad": object()}, background=True)
    with pytest.raises(TypeError, match="background must be"):
        manager.save(1, model=nn.Linear(1, 1), background="no")
    manager.wait()


class Settings:
    size = 3


def test_types_that_were_allowed_at_the_call_are_written(tmp_path, gate):
    manager = pk.CheckpointManager(tmp_path)
    with torch.serialization.safe_globals([Settings]):
        manager.save(1, model=nn.Linear(1, 1), extra={"settings": Settings()}, background=True)
    gate.set()
    assert manager.load(model=nn.Linear(1, 1), trusted=True).extra["settings"].size == 3


@pytest.mark.slow
def test_the_process_does_not_exit_before_the_save_ends(tmp_path):
    script = """
import sys, threading, torch, precision_kit as pk
from precision_kit.checkpoint import save
write = save.write_archive
save.write_archive = lambda *args: (threading.main_thread().join(), write(*args))
manager, model = pk.CheckpointManager(sys.argv[1]), torch.nn.Linear(2500, 2000)
torch.nn.init.ones_(model.weight)
manager.save(7, model=model, background=True)
"""
    run_python("-c", script, tmp_path, timeout=120)
    assert pk.CheckpointManager(tmp_path).load(model=(model := nn.Linear(2500, 2000))).step == 7
    assert model.weight.eq(1).all()


EXITS = """
import multiprocessing, os, signal, sys, threading, time, torch, precision_kit as pk
from precision_kit.checkpoint import save

def run(ending):
    def write(*args):
        threading.main_thread().join(60 if ending == "interrupted" else 0.2)
        if ending != "interrupted":
            raise OSError("disk is full")
        for _ in range(600):  # Ctrl-C, until the process gives up.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)
            if sys.stdout is not sys.__stdout__:
                break

    save.write_archive, manager = write, pk.CheckpointManager(sys.argv[1])
    manager.save(1, model=torch.nn.Linear(1, 1), background=True)
    if ending == "handled":
        try:
            manager.wait()
        except OSError:
            pass

signal.signal(signal.SIGINT, signal.default_int_handler)
log = open(os.path.join(sys.argv[1], "log"), "w")
for ending in ("handled", "failed") * (sys.argv[2] == "failed"):
    process = multiprocessing.get_context("fork").Process(target=run, args=(ending,))
    process.start(), process.join()
    log.write(f"{process.exitcode} ")
run(sys.argv[2])
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX")
@pytest.mark.parametrize(("ending", "log"), [("failed", "0 120 "), ("interrupted", "")])
def test_a_process_whose_last_save_is_lost_fails_and_still_closes_its_files(tmp_path, ending, log):
    result = run_python("-c", EXITS, tmp_path, ending, timeout=120, check=False)
    assert result.returncode == 120 and "step-00000001.pt did not finish" in result.stderr, result.stderr
    assert (tmp_path / "log").read_text() == log


def test_pinned_blocks_waste_little_and_are_used_again(monkeypatch):
    monkeypatch.setattr(torch, "empty", lambda size, empty=torch.empty, **_: empty(size, dtype=torch.uint8))
    buffer, sizes = HostBuffer(), [3072] * 100 + [64] * 500
    places = buffer._places(sizes, pinned=True)
    blocks = list(buffer._blocks)
    assert all(len(block).bit_count() == 1 for block in blocks) and sum(map(len, blocks)) < 1.02 * sum(sizes)
    for number, place in enumerate(places):
        place[:] = number % 251
    again = buffer._places(sizes, pinned=True)
    assert all(len(place) == sizes[n] and (place == n % 251).all() for n, place in enumerate(again))


@pytest.mark.cuda
def test_the_copy_from_a_gpu_is_pinned():
    state = [torch.randn(1000, device="cuda") for _ in range(20)]
    copies = HostBuffer().copy(state)
    assert all(copy.is_pinned() for copy in copies)
    assert_same(copies, state)
