"""Atomic writes of files, directories and records."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from safetensors import SafetensorError

STAGING_DIRECTORY_NAME = ".saving"  # used with `allow_mixed_files`
# Otherwise each writer has its own staging directory, renamed from the first prefix to the second once it is complete.
WRITING_PREFIX, _COMPLETE_PREFIX = ".summ_ops-saving-", ".summ_ops-saved-"
_ABANDONED_AFTER_SECONDS = 3_600
_UNCHANGED_NOTE = "; no file was replaced"


@contextlib.contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary file to write to, which replaces `path` when the block succeeds, and is deleted otherwise.

    Args:
        path: The file to create or replace. A symbolic link is followed, and an existing file's permissions are kept.

    Raises:
        OSError: The file could not be written. The error names `path`.
    """
    destination = path.resolve()
    temporary_path = destination.with_name(f"{WRITING_PREFIX}{secrets.token_hex(8)}")
    try:
        temporary_path.touch(0o600 if destination.exists() else 0o666, exist_ok=False)
        yield temporary_path
        replace_file(temporary_path, destination)
    except OSError as error:
        if error.strerror and error.filename in (None, str(temporary_path)):
            raise OSError(error.errno, f"{error.strerror}{_UNCHANGED_NOTE}", str(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def replace_file(source: Path, destination: Path) -> None:
    """Syncs `source` and renames it to `destination`, whose permissions it takes if that file exists."""
    _sync_file(source)
    copy_permissions(destination, source)
    source.replace(destination)
    _sync_directory(destination.parent)


def copy_permissions(original: Path, replacement: Path) -> None:
    """Gives `replacement` the mode, ACL, group and owner of `original`, if that exists, as far as this process may."""
    try:
        status = original.stat()
    except FileNotFoundError:
        return
    with contextlib.suppress(OSError):  # some file systems have no permissions
        shutil.copystat(original, replacement)  # includes the ACL, an extended attribute
        os.utime(replacement)
    with contextlib.suppress(OSError):
        os.chown(replacement, -1, status.st_gid)
        os.chown(replacement, status.st_uid, -1)
    if replacement.stat().st_gid != status.st_gid:  # the members of another group get only what everyone had
        replacement.chmod(stat.S_IMODE(status.st_mode) & (~stat.S_IRWXG | (status.st_mode & stat.S_IRWXO) << 3))


def append_record(stream: IO[bytes], record: bytes) -> None:
    """Writes `record` at the end of an unbuffered `stream`. If that fails in a file, no part of the record remains."""
    written_count = 0
    try:
        while written_count < len(record):
            written_count += stream.write(record[written_count:]) or 0
    except BaseException:
        if written_count and stream.seekable():
            stream.truncate(stream.seek(-written_count, os.SEEK_CUR))
        raise


@contextlib.contextmanager
def update_directory_atomically(
    directory: Path, *, commit_file: str, allow_mixed_files: bool = False
) -> Iterator[Path]:
    """Yields an empty staging directory, whose files are synced and renamed into `directory` when the block succeeds.

    If the block raises, no file is replaced. If the process stops between two renames, the files that were not yet
    renamed remain in the staging directory.

    Args:
        directory: The directory to create or update. Files with other names are retained, and a replaced file's
            permissions are kept.
        commit_file: The name of the file that is renamed last, whose presence shows that the update is complete.
        allow_mixed_files: Whether readers accept a mixture of old and new files. If true, the caller must be the only
            writer. If false, `check_save_completed` rejects such a mixture, and processes may write concurrently.

    Raises:
        OSError: A file could not be written or renamed.
    """
    directory.mkdir(parents=True, exist_ok=True)
    if allow_mixed_files:
        staging = directory / STAGING_DIRECTORY_NAME
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(0o700)  # the files get their final permissions only when they are renamed
        with _write_staged_files(staging):
            yield staging
        _move_files(staging, directory, commit_file)
        staging.rmdir()
        return

    stale_directories = _find_stale_directories(directory)
    staging = Path(tempfile.mkdtemp(prefix=WRITING_PREFIX, dir=directory))
    with _write_staged_files(staging):
        yield staging
    if not any(staging.iterdir()):  # a rank that writes nothing must not delete the save of another rank
        staging.rmdir()
        return
    staging = staging.rename(directory / staging.name.replace(WRITING_PREFIX, _COMPLETE_PREFIX))
    try:
        _move_files(staging, directory, commit_file)
    except FileNotFoundError:
        if not directory.is_dir() or any(staging.glob("*")):  # otherwise a later save has superseded this one
            raise
    for path in staging, *stale_directories:
        with contextlib.suppress(FileNotFoundError):  # renamed first, since its writer may still be moving its files
            shutil.rmtree(path.rename(path.with_name(f"{WRITING_PREFIX}{path.name}")), ignore_errors=True)


def check_save_completed(directory: Path) -> None:
    """Raises `ValueError` if an update of `directory` stopped between two renames, leaving old and new files."""
    for path in directory.glob(f"{_COMPLETE_PREFIX}*/*"):
        raise ValueError(
            f"A save to {directory} was interrupted, or is still in progress. No data is lost: to complete it, move "
            f"the files in {path.parent} into {directory}."
        )


@contextlib.contextmanager
def _write_staged_files(staging: Path) -> Iterator[None]:
    """Syncs the files that the block writes into `staging`. On any error, deletes `staging`."""
    try:
        yield
        for path in staging.iterdir():
            _sync_file(path)
    except BaseException as error:
        shutil.rmtree(staging, ignore_errors=True)
        if isinstance(error, SafetensorError):
            raise OSError(errno.EIO, f"{error}{_UNCHANGED_NOTE}", str(staging.parent)) from error
        if isinstance(error, OSError) and error.strerror:
            cause = error.strerror.removesuffix(_UNCHANGED_NOTE)  # updates can be nested
            raise OSError(error.errno, f"{cause}{_UNCHANGED_NOTE}", str(staging.parent)) from error
        raise


def _move_files(staging: Path, directory: Path, commit_file: str) -> None:
    for path in sorted(staging.iterdir(), key=lambda path: path.name == commit_file):
        copy_permissions(directory / path.name, path)
        path.replace(directory / path.name)
    _sync_directory(directory)


def _sync_file(path: Path) -> None:
    with path.open("r+b") as stream:
        os.fsync(stream.fileno())


def _sync_directory(directory: Path) -> None:
    with contextlib.suppress(OSError):  # not every platform can open a directory
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _find_stale_directories(directory: Path) -> list[Path]:
    """Staging directories of killed processes. A recent, incomplete one may belong to a live process."""
    stale_directories = list(directory.glob(f"{_COMPLETE_PREFIX}*"))
    for path in directory.glob(f"{WRITING_PREFIX}*"):
        with contextlib.suppress(FileNotFoundError):
            if path.is_dir() and time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                stale_directories.append(path)
    return stale_directories
