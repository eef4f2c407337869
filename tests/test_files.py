import os

import pytest

from precision_kit import _files
from precision_kit._files import EarlyWriter, atomic_path, leftover_of


def test_the_file_changes_only_when_the_block_finishes(tmp_path):
    path = tmp_path / "new" / "file"
    with atomic_path(path) as temporary:
        temporary.write_text("old")
        assert not path.exists()
        assert leftover_of(temporary.name) == "file"
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]
    assert leftover_of("file.partial") is None


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    with atomic_path(tmp_path / "link") as temporary:
        temporary.write_text("new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "file").read_text() == "new"


def test_a_directory_is_refused(tmp_path):
    with pytest.raises(IsADirectoryError, match="name of a file"), atomic_path(tmp_path):
        pass


def test_write_back_starts_early_and_a_refused_hint_costs_nothing(tmp_path, monkeypatch):
    ranges = []

    def refuse(descriptor, start, length, advice):
        ranges.append((start, length))
        raise OSError

    monkeypatch.setattr(_files, "_FLUSH_BYTES", 10)
    monkeypatch.setattr(os, "posix_fadvise", refuse)
    with EarlyWriter(tmp_path / "file") as file:
        assert [file.write(bytes([size]) * size) for size in (4, 8, 30, 2)] == [4, 8, 30, 2]
    assert ranges == [(0, 12), (12, 30)]
    assert (tmp_path / "file").read_bytes() == b"\4" * 4 + b"\10" * 8 + b"\36" * 30 + b"\2" * 2
