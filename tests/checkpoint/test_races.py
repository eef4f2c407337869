"""Loads beside a writer, and saves and loads on several threads."""

import argparse
import concurrent.futures
import os
import shutil
import sys
import zipfile

import pytest
import torch
from torch import nn

import precision_kit as pk
from precision_kit._files import opened, reader
from precision_kit.checkpoint import manager as manager_module
from precision_kit.checkpoint import steps
from precision_kit.checkpoint.restore import weights
from tests.helpers import ROOT


def filled(value, width=4):
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))
    for param in model.parameters():
        nn.init.constant_(param, value)
    return model


def holds(model, value):
    return all(param.eq(value).all() for param in model.parameters())


def once_before(monkeypatch, owner, name, action):
    """Run `action` just before the next call of `owner.name`."""
    original = getattr(owner, name)

    def interrupted(*args, **kwargs):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.parametrize("copy_bytes", [0, 1 << 20])
@pytest.mark.parametrize(
    "moment", [(zipfile, "ZipFile"), (torch, "load"), (weights.WeightsPlan, "apply")], ids=lambda m: m[1]
)
def test_a_path_that_is_replaced_during_the_load(tmp_path, monkeypatch, moment, copy_bytes):
    monkeypatch.setattr(opened, "COPY_BYTES", copy_bytes)
    for step in (1, 2):
        pk.save_checkpoint(tmp_path / f"{step}.pt", model=filled(step), step=step)
    once_before(monkeypatch, *moment, lambda: os.replace(tmp_path / "2.pt", tmp_path / "1.pt"))
    assert pk.load_checkpoint(tmp_path / "1.pt", model=(model := filled(0))).step == 1 and holds(model, 1)


def test_a_mapped_file_that_is_rewritten_in_place_is_not_loaded_silently(tmp_path, monkeypatch):
    monkeypatch.setattr(opened, "COPY_BYTES", 0)
    torch.save(filled(1).state_dict(), path := tmp_path / "a.pt")
    os.utime(path, (0, 0))
    once_before(monkeypatch, weights.WeightsPlan, "apply", lambda: torch.save(filled(2).state_dict(), path))
    with pytest.raises(pk.CheckpointError, match="another program wrote into"):
        pk.load_checkpoint(path, model=filled(0))


@pytest.mark.parametrize("moment", [(steps, "_is_complete"), (manager_module, "load_with")])
def test_a_reader_follows_a_writer_that_prunes(tmp_path, monkeypatch, moment):
    writer = pk.CheckpointManager(tmp_path, keep=1)
    writer.save(1, model=filled(1))
    once_before(monkeypatch, *moment, lambda: writer.save(2, model=filled(2)))
    assert pk.CheckpointManager(tmp_path).load(model=(model := filled(0))).step == 2 and holds(model, 2)


def test_a_directory_that_is_saved_over_during_the_load(tmp_path, monkeypatch):
    path = shutil.copytree(ROOT / "tests/data/checkpoints-v1/fsdp.pt", tmp_path / "a.pt")
    model = nn.Sequential(*(nn.Linear(2, 3, bias=False) for _ in range(2)))
    model.register_buffer("seen", torch.ones(1))

    def before_the_first_shard():
        once_before(
            monkeypatch, reader.FileReader, "read", lambda: pk.save_checkpoint(path, model=model, step=9)
        )

    once_before(monkeypatch, reader.FileReader, "read", before_the_first_shard)
    assert pk.load_checkpoint(path, model=model).step == 9


def test_weights_that_change_during_a_save_cost_no_checkpoint(tmp_path, monkeypatch):
    """torch takes a record's checksum before it writes the record, so a change between the two tears it."""
    manager, model, real_open = pk.CheckpointManager(tmp_path, keep=1), filled(1, 128), open
    manager.save(1, model=model)

    class Racing:
        def __init__(self, path, mode):
            self.file = real_open(path, mode)
            self.flush = self.file.flush

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.file.close()

        def write(self, data):
            model[0].weight.data.add_(1)
            return self.file.write(data)

    monkeypatch.setattr("precision_kit._files.archives.open", Racing, raising=False)
    with pytest.raises(pk.CheckpointError, match=r"does not read back.*background=True"):
        manager.save(2, model=model)
    assert manager.load(model=model).step == 1 and holds(model, 1)


@pytest.mark.slow
def test_loads_on_several_threads(tmp_path):
    torch.save({"model": filled(1).state_dict(), "args": argparse.Namespace(a=1)}, path := tmp_path / "a.pt")
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            results = list(pool.map(lambda _: pk.load_checkpoint(path, model=filled(0)), range(150)))
    finally:
        sys.setswitchinterval(usual)
    assert all(result.extra["args"].a == 1 for result in results)
