"""Whatever happens to a file's bytes, a load raises or gives the values that were saved."""

import copy
import random
import shutil

import pytest
import torch
from torch import nn

import precision_kit as pk
from precision_kit._files import opened
from precision_kit.checkpoint.errors import DamagedError
from tests.checkpoint.runs import assert_same
from tests.helpers import ROOT


@pytest.fixture(params=["copied", "mapped"])
def chance(request, monkeypatch):
    """A seeded generator, under each of the two ways in which a file is opened."""
    if request.param == "mapped":
        monkeypatch.setattr(opened, "COPY_BYTES", 0)
    return random.Random(request.param)


def damaged_versions(data, chance, count):
    """Copies with a flipped bit or a zeroed block. Two thirds of them lie in the header or the directory."""
    directory = data.find(b"PK\x01\x02")
    header = 8 + int.from_bytes(data[:8], "little") if directory < 0 else data.find(b"PK\x03\x04", 4)
    regions = [(0, len(data)), (0, header), (0, header) if directory < 0 else (directory, len(data))]
    for trial in range(count):
        changed, at = bytearray(data), chance.randrange(*regions[trial % 3])
        if trial % 2:
            changed[at] ^= 1 << chance.randrange(8)
        else:
            size = len(changed[at : at + chance.choice([1, 4, 16, 512, 4096])])
            changed[at : at + size] = bytes(size)
        yield changed


def count_refusals(file, chance, count, load, error):
    data, expected, refusals = file.read_bytes(), load(), 0
    for trial, changed in enumerate(damaged_versions(data, chance, count)):
        file.write_bytes(changed)
        try:
            loaded = load()
        except error:
            refusals += 1
        else:
            assert_same(loaded, expected, f"trial {trial}")
    file.write_bytes(data)
    return refusals


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4))


def test_a_checkpoint(tmp_path, chance, count=400):
    path = tmp_path / "a.pt"
    pk.save_checkpoint(path, model=network(), step=3, extra={"mark": torch.rand(9), "name": "run"})

    def load():
        result = pk.load_checkpoint(path, model=(model := network()))
        return model.state_dict(), result.step, result.extra, torch.get_rng_state()

    # Only a DamagedError makes the manager go back to an older step.
    assert count_refusals(path, chance, count, load, DamagedError) > count / 2


def test_a_record_that_takes_the_name_of_another(tmp_path):
    pk.save_checkpoint(path := tmp_path / "a.pt", model=network())
    path.write_bytes(b"data/1".join(path.read_bytes().rsplit(b"data/0", 1)))
    with pytest.raises(DamagedError):
        pk.load_checkpoint(path, model=network())


@pytest.mark.slow
def test_a_checkpoint_directory(tmp_path, chance, count=60):
    path = shutil.copytree(ROOT / "tests/data/checkpoints-v1/fsdp.pt", tmp_path / "a.pt")

    def load():
        model = nn.Sequential(*(nn.Linear(2, 3, bias=False) for _ in range(2)))
        model.register_buffer("seen", torch.ones(1))
        return pk.load_checkpoint(path, model=model, mode="eval").extra, model.state_dict()

    files = sorted(filter(lambda entry: entry.is_file(), path.rglob("*")))
    assert len(files) == 3
    for file in files:
        assert count_refusals(file, chance, count, load, DamagedError) > count / 2


@pytest.mark.slow
def test_an_int8_file(tmp_path, chance, count=400):
    path, fresh, model = tmp_path / "a.safetensors", network(), network()
    pk.convert_to_int8(model, config=pk.Int8Config(grad_input=False))
    pk.save_int8(model, path)

    def load():
        loaded = pk.load_int8(copy.deepcopy(fresh), path)
        return loaded.state_dict(), loaded[0].config, loaded[2].config

    assert count_refusals(path, chance, count, load, ValueError) > count * 0.8
