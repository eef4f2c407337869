"""A bad file changes nothing, and a failed save loses nothing."""

import dataclasses
import errno
import fractions
import os
import stat
import sys
import zipfile
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import precision_kit as pk
from precision_kit._files import opened
from tests.checkpoint.runs import assert_same, build, network, refused, state_of, trained
from tests.helpers import run_python


@pytest.fixture
def path(tmp_path):
    pk.save_checkpoint(tmp_path / "a.pt", **trained(seed=1), step=5, extra={"mark": torch.full((64,), 1.5)})
    return tmp_path / "a.pt"


def flip_a_bit(data):
    at = data.index(torch.full((64,), 1.5).numpy().tobytes()) + 100
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:2], "not a file of torch.save"),
        (lambda data: data[:20], "truncated"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: bytes(len(data)), "not a file of torch.save"),
        (lambda data: b"version https://git-lfs", "begins with b'version h'"),
        (lambda data: data[:200] + bytes(100) + data[300:], "checksum"),
        (flip_a_bit, "checksum"),
    ],
)
def test_a_damaged_file(path, damage, cause):
    path.write_bytes(damage(path.read_bytes()))
    refused(path, trained(), cause)


@pytest.mark.parametrize(
    "save", [save_file, lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False)]
)
def test_other_formats_load_whole_and_are_refused_truncated(path, save):
    first, second = network(), network()
    save(first.state_dict(), path)
    pk.load_checkpoint(path, model=second)
    assert_same(second.state_dict(), first.state_dict())
    path.write_bytes(path.read_bytes()[:-40])
    refused(path, trained(), "truncated")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda stored: [1, 2], "holds a list"),
        (lambda stored: {"loss": 1.0}, "holds no weights.*'loss'"),
        (lambda stored: {**stored, "precision_kit_format": 2}, "version 2.*upgrade"),
        (lambda stored: {"precision_kit_format": 1}, "lacks the entry"),
        (lambda stored: {**stored, "rng": {}}, "random generators"),
        (lambda stored: stored["optimizer"]["amp"].update(version=2) or stored, "version 2.*upgrade"),
        (lambda stored: stored["optimizer"]["amp"]["scaler"].update(scale=-1) or stored, "scale must be"),
    ],
)
def test_foreign_or_newer_contents(path, change, cause):
    torch.save(change(torch.load(path)), path)
    refused(path, trained(), cause)


def test_a_missing_file_or_a_directory(tmp_path):
    refused(tmp_path / "no.pt", trained(), "No such file", FileNotFoundError)
    refused(tmp_path, trained(), "directory that holds no checkpoint")
    (tmp_path / ".metadata").touch()
    refused(tmp_path, trained(), r"\.metadata.*trusted=True")
    with pytest.raises(pk.CheckpointError, match="directory that holds no checkpoint"):
        pk.save_checkpoint(tmp_path, model=network())
    with pytest.raises(pk.CheckpointError, match="not safetensors"):
        pk.save_checkpoint(tmp_path / "a.safetensors", model=network())


def test_a_disk_that_cannot_map_files_works(path, monkeypatch):
    monkeypatch.setattr(opened, "COPY_BYTES", 0)
    monkeypatch.setattr(torch.UntypedStorage, "from_file", mock.Mock(side_effect=RuntimeError))
    monkeypatch.setattr("mmap.mmap", mock.Mock(side_effect=OSError(errno.ENODEV, "No such device")))
    first, second = trained(), build(seed=1)
    pk.save_checkpoint(path, **first, extra={"mark": torch.full((64,), 1.5)})
    pk.load_checkpoint(path, **second)
    assert_same(state_of(second), state_of(first))
    path.write_bytes(flip_a_bit(path.read_bytes()))
    refused(path, second, "checksum")


def test_a_lack_of_memory_is_not_damage(path, monkeypatch):
    """The manager would pass over a damaged step, and later delete it."""
    monkeypatch.setattr(torch, "load", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="allocate"):
        pk.load_checkpoint(path, model=network())


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs POSIX")
def test_saving_keeps_a_files_permissions_and_replaces_no_device_or_pipe(path):
    path.chmod(0o600)
    pk.save_checkpoint(path, model=network())
    assert path.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(OSError, match="not a regular file"):
        pk.save_checkpoint(pipe, model=network())
    assert pipe.is_fifo()


def test_a_disk_that_cannot_flush_directories_works(path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    pk.save_checkpoint(path, model=network(), step=6)
    assert pk.load_checkpoint(path, model=network()).step == 6


def test_a_file_written_without_checksums_loads(path):
    torch.serialization.set_crc32_options(False)
    try:
        pk.save_checkpoint(path, **trained(), step=6)
    finally:
        torch.serialization.set_crc32_options(True)
    assert pk.load_checkpoint(path, **build()).step == 6


def test_an_archive_that_was_compressed_loads(path):
    packed = path.with_name("packed.pt")
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
    assert pk.load_checkpoint(packed, **build()).extra["mark"].eq(1.5).all()


def test_a_record_that_is_marked_as_a_directory_is_damage(path):
    """torch would return its tensor unfilled."""
    marked = path.with_name("marked.pt")
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(marked, "w") as target:
        for info in source.infolist():
            data = source.read(info)
            info.external_attr |= 0x10 * info.filename.endswith("data/0")
            target.writestr(info, data)
    refused(marked, build(), "is damaged")


@pytest.mark.parametrize("copy_bytes", [0, 1 << 20])
def test_safetensors_with_the_scales_of_mx_formats(path, monkeypatch, copy_bytes):
    monkeypatch.setattr(opened, "COPY_BYTES", copy_bytes)
    scales, model = torch.tensor([0.25, 8]).to(torch.float8_e8m0fnu), torch.nn.Module()
    model.register_buffer("scales", torch.ones(2).to(scales.dtype))
    save_file({"scales": scales}, path)
    pk.load_checkpoint(path, model=model)
    assert model.scales.float().tolist() == [0.25, 8]


@pytest.mark.parametrize("name", ["a.json", "a.index.json"])
def test_files_of_tensors_that_are_named_as_json(tmp_path, name):
    first, second = network(), network()
    pk.save_checkpoint(tmp_path / name, model=first)
    pk.load_checkpoint(tmp_path / name, model=second)
    assert_same(second.state_dict(), first.state_dict())
    pk.convert_to_int8(first)
    pk.convert_int8_model_to_inference_mode(first)
    pk.save_int8(first, tmp_path / name)
    pk.load_int8(third := network(), tmp_path / name)
    assert_same(third.state_dict(), first.state_dict())


UNPICKLED = []


def note_unpickling():
    UNPICKLED.append(True)


class RunsCode:
    def __reduce__(self):
        return note_unpickling, ()


@pytest.mark.parametrize("zipped", [True, False])
def test_code_runs_only_from_a_trusted_file(path, zipped):
    UNPICKLED.clear()
    run = trained()
    torch.save({**state_of(run), "thing": RunsCode()}, path, _use_new_zipfile_serialization=zipped)
    refused(path, run, "test_files.note_unpickling.*trusted=True")
    assert not UNPICKLED
    assert pk.load_checkpoint(path, **run, trusted=True).extra == {"thing": None}
    assert UNPICKLED


@pytest.mark.parametrize(
    ("value", "name"), [(fractions.Fraction(1, 2), "fractions.Fraction"), (np.array([None]), "numpy.dtype")]
)
def test_other_types_are_refused_by_name(path, value, name):
    torch.save({"model": network().state_dict(), "value": value}, path)
    refused(path, trained(), name)


def test_a_pickled_model_loads_if_trusted(path):
    first, second = network(), network()
    torch.save(first, path)
    refused(path, {"model": second}, "Sequential")
    pk.load_checkpoint(path, model=second, trusted=True)
    assert_same(second.state_dict(), first.state_dict())


def test_torchs_list_of_allowed_types_is_honoured_and_left_as_it_was(path):
    with torch.serialization.safe_globals([range, Settings]):
        before = set(torch.serialization.get_safe_globals())
        pk.save_checkpoint(path, model=network(), extra={"settings": Settings(3)})
        assert pk.load_checkpoint(path, model=network()).extra == {"settings": Settings(3)}
        assert set(torch.serialization.get_safe_globals()) == before


@dataclasses.dataclass
class Settings:
    size: int


def assert_survived(path):
    assert list(path.parent.iterdir()) == [path]
    assert pk.load_checkpoint(path, **build()).step == 5


def endless():
    (items := []).append(items)
    return items


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (lambda: 1, r"extra\['a'\]\[0\] is a builtins.function"),
        (Settings(1), "test_files.Settings"),
        (np.array([None]), "numpy.ndarray"),
        ({frozenset(): 1}, "key of type frozenset"),
        (endless(), "contains itself"),
        (torch.ones(1).as_subclass(Marked), "Marked"),
        (1 << 5000, "weights_only"),
    ],
    ids=range(7),
)
def test_a_bad_extra_leaves_the_old_file(path, value, cause):
    with pytest.raises(pk.CheckpointError, match=cause):
        pk.save_checkpoint(path, **trained(), step=6, extra={"a": [value]})
    assert_survived(path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_leaves_the_old_file(path):
    import resource

    run, limits = trained(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"a\.pt") as caught:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            pk.save_checkpoint(path, **run, step=6, extra={"big": torch.ones(100_000)})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert_survived(path)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_kills_while_saving_lose_nothing():
    options = ("--kills", 9, "--megabytes", 4, "--ways", "background", "blocking", "overwrite")
    output = run_python("benchmarks/checkpoint_kills.py", *options).stdout
    assert "9 kills" in output and "0 lost" in output
