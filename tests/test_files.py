from pathlib import Path

import pytest

from precision_kit._files import atomic_path, checked_path, leftover_of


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


@pytest.mark.parametrize("name", ["a" * 255, "模" * 85])
def test_the_longest_name_is_written(tmp_path, name):
    with atomic_path(tmp_path / name) as temporary:
        temporary.write_text("new")
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_nothing_is_made_behind_a_link_to_a_disk_that_is_gone(tmp_path):
    (tmp_path / "disk").symlink_to(tmp_path / "gone")
    with pytest.raises(FileNotFoundError, match=r"links to .*gone"), atomic_path(tmp_path / "disk/run/file"):
        pass
    assert not (tmp_path / "gone").exists()


@pytest.mark.parametrize("path", ["", "s3://bucket/a.pt", Path("gs://bucket/a.pt"), "https://host/a.pt"])
def test_urls_are_refused(path):
    with pytest.raises(ValueError, match="mounted disk"):
        checked_path(path)


@pytest.mark.parametrize("path", ["runs/12:30/a.pt", "lr:0.1/a.pt", "~no-such-user.pt", "a b/é.pt"])
def test_odd_names_are_paths(path):
    assert checked_path(path) == Path(path).resolve()
