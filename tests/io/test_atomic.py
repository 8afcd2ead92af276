import contextlib
import errno
import os
from pathlib import Path

import pytest

from summ_ops.io.atomic import append_record, check_save_completed, update_directory_atomically, write_file_atomically
from tests.support.files import limit_file_size

NAMES = "a", "commit", "z"


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir() if path.is_file()}


def write_file(path, text, *, error=None):
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(text)
        if error:
            raise error


def update_directory(directory, text, allow_mixed_files, error=None):
    with update_directory_atomically(directory, commit_file="commit", allow_mixed_files=allow_mixed_files) as staging:
        for name in NAMES:
            (staging / name).write_text(text)
        if error:
            raise error


def test_file_is_created_and_replaced(tmp_path):
    for text in "old", "new":
        write_file(tmp_path / "a", text)
        assert read_files(tmp_path) == {"a": text}


@pytest.mark.parametrize("files", [{}, {"a": "old"}])
def test_interrupted_file_write_changes_nothing(tmp_path, files):
    for name, text in files.items():
        write_file(tmp_path / name, text)
    with pytest.raises(KeyboardInterrupt):
        write_file(tmp_path / "a", "new", error=KeyboardInterrupt)
    assert read_files(tmp_path) == files


def test_a_symbolic_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to("a")
    write_file(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "a").read_text() == "new"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666], ids=oct)
@pytest.mark.parametrize("allow_mixed_files", [None, False, True], ids=["file", "directory", "mixed"])
def test_a_replaced_file_keeps_its_permissions(tmp_path, mode, allow_mixed_files):
    path = tmp_path / "a"
    path.touch()
    path.chmod(mode)
    os.utime(path, (0, 0))
    with contextlib.suppress(OSError):  # needs root
        os.chown(path, 12, 34)
    before = path.stat()
    write_file(path, "new") if allow_mixed_files is None else update_directory(tmp_path, "new", allow_mixed_files)
    after = path.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert (path.read_text(), after.st_mtime > 0) == ("new", True)


def test_a_record_that_does_not_fit_is_removed(tmp_path):
    with (tmp_path / "a").open("ab", buffering=0) as stream, limit_file_size(6):
        append_record(stream, b"one\n")
        with pytest.raises(OSError, match="File too large"):
            append_record(stream, b"two\n")
    assert read_files(tmp_path) == {"a": "one\n"}


@pytest.mark.parametrize("allow_mixed_files", [False, True])
def test_failed_update_replaces_no_file(tmp_path, allow_mixed_files):
    update_directory(tmp_path, "old", allow_mixed_files)
    with pytest.raises(OSError, match="disk full; no file was replaced") as raised:
        update_directory(tmp_path, "new", allow_mixed_files, OSError(errno.ENOSPC, "disk full"))
    assert (raised.value.errno, raised.value.filename) == (errno.ENOSPC, str(tmp_path))
    assert read_files(tmp_path) == dict.fromkeys(NAMES, "old")
    assert len(list(tmp_path.iterdir())) == len(NAMES)


@pytest.mark.parametrize("allow_mixed_files", [False, True])
def test_update_interrupted_before_the_commit_file(tmp_path, monkeypatch, allow_mixed_files):
    def interrupt_commit(path, target, replace=Path.replace):
        if path.name == "commit":
            raise KeyboardInterrupt
        return replace(path, target)

    (tmp_path / "other").write_text("other")
    update_directory(tmp_path, "old", allow_mixed_files)
    monkeypatch.setattr(Path, "replace", interrupt_commit)
    with pytest.raises(KeyboardInterrupt):
        update_directory(tmp_path, "new", allow_mixed_files)
    monkeypatch.undo()
    assert read_files(tmp_path) == {"a": "new", "commit": "old", "z": "new", "other": "other"}
    assert [path.read_text() for path in tmp_path.glob(".*/*")] == ["new"]
    if allow_mixed_files:
        check_save_completed(tmp_path)
    else:
        with pytest.raises(ValueError, match=r"interrupted.*move the files"):
            check_save_completed(tmp_path)

    update_directory(tmp_path, "newer", allow_mixed_files)
    assert read_files(tmp_path) == dict.fromkeys(NAMES, "newer") | {"other": "other"}
    assert not list(tmp_path.glob(".*"))
