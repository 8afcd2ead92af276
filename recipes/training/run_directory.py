"""Exclusive access to a run's directory, so that no run overwrites another run or a user's files."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from summ_ops.io.atomic import STAGING_DIRECTORY_NAME, WRITING_PREFIX, write_file_atomically
from summ_ops.recipes import checkpoint
from summ_ops.recipes.checkpoint import BEST_DIRECTORY, MODEL_FILES, STAGES_DIRECTORY, STATE_FILE, UNSAVED_MARKER
from summ_ops.recipes.settings import ConfigError
from summ_ops.recipes.training.metrics_logger import EVENTS_DIRECTORY, METRICS_FILE

PLAN_FILE = "plan.json"  # in `STAGES_DIRECTORY`
HANDOVER_DIRECTORY = ".initial-checkpoint"  # exists while the other ranks load what the main process has prepared
_LOCK_FILE = ".lock"
_FORMAT_1_CACHE_DIRECTORY = ".examples"  # in which a stopped run of format 1 left its tokenized rows


@contextmanager
def lock_run_directory(directory: Path, *, resume: bool, staged: bool = False) -> Iterator[Path]:
    """Locks a new or empty directory, or with `resume` one that holds a saved state.

    Args:
        staged: Whether the directory may already hold the earlier stages of this run.
    """

    def check_contents() -> None:
        if resume and not (directory / STATE_FILE).is_file():
            raise ConfigError(f"{directory} has no {STATE_FILE} to resume from")
        if not resume and staged:
            check_empty(directory, STAGES_DIRECTORY)
        elif not resume:
            check_unused(directory)

    with _lock_directory(directory, check_contents):
        if not resume:
            for name in MODEL_FILES:  # left by a run that was killed during its first save
                (directory / name).unlink(missing_ok=True)
            (directory / UNSAVED_MARKER).touch()
        shutil.rmtree(directory / HANDOVER_DIRECTORY, ignore_errors=True)
        yield directory


@contextmanager
def lock_stages_directory(output_directory: Path, *, resume: bool) -> Iterator[Path]:
    """Locks `stages/`. If this creates it, it is deleted again unless a stage was saved."""
    directory = output_directory / STAGES_DIRECTORY
    is_new = not directory.exists()

    def check_contents() -> None:
        if not resume:
            check_unused(output_directory)

    with _lock_directory(directory, check_contents):
        try:
            yield directory
        finally:
            if is_new and not checkpoint.holds_a_run(output_directory):
                shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def _lock_directory(directory: Path, check_contents: Callable[[], None]) -> Iterator[None]:
    """`check_contents` runs before the directory is modified, and again under the lock."""
    check_contents()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / _LOCK_FILE).acquire(timeout=0)
    except filelock.Timeout:
        raise ConfigError(f"another run is writing to {directory}; choose another `output_directory`") from None
    with lock:
        check_contents()
        shutil.rmtree(directory / _FORMAT_1_CACHE_DIRECTORY, ignore_errors=True)
        yield


def check_unused(directory: Path) -> None:
    """Raises `ConfigError` unless `directory` is missing, empty, or left by a run that never saved."""
    if checkpoint.holds_a_run(directory):
        raise ConfigError(
            f"{directory} already holds a run; add `resume` to continue it, or choose another `output_directory`"
        )
    check_empty(directory, STAGES_DIRECTORY)
    _check_stages(directory / STAGES_DIRECTORY)


def check_empty(directory: Path, *allowed_names: str) -> None:
    """Ignores the files of a run that ended before its first save was complete."""
    names = {path.name for path in directory.glob("*")} - {_LOCK_FILE, *allowed_names}
    if UNSAVED_MARKER in names:
        names -= {UNSAVED_MARKER, METRICS_FILE, EVENTS_DIRECTORY}
        names -= {STAGING_DIRECTORY_NAME, HANDOVER_DIRECTORY, _FORMAT_1_CACHE_DIRECTORY}
        if any(directory.glob(f"{STAGING_DIRECTORY_NAME}/*")):  # it was killed between two renames
            names -= MODEL_FILES
    if directory.is_file() or names:
        raise ConfigError(f"{directory} is not an empty directory; choose another `output_directory`")


def _check_stages(directory: Path) -> None:
    """Accepts only what a run leaves in `stages/` if it is killed before its first save."""
    own_names = [path.name for path in directory.glob(f"{WRITING_PREFIX}*")]
    if _is_plan(directory / PLAN_FILE):
        own_names += [PLAN_FILE, _FORMAT_1_CACHE_DIRECTORY]
        for path in directory.iterdir():
            if path.is_dir() and path.name not in own_names:
                check_empty(path)
                own_names.append(path.name)
    check_empty(directory, *own_names)


def _is_plan(path: Path) -> bool:
    try:
        return json.loads(path.read_bytes()).keys() >= {"start", "strategy", "data_digest"}
    except (AttributeError, OSError, ValueError):
        return False


def archive_run(directory: Path, destination: Path) -> None:
    """Moves the run in `directory`, without its earlier stages."""
    for name in (*MODEL_FILES, BEST_DIRECTORY, METRICS_FILE, EVENTS_DIRECTORY, STATE_FILE):
        if (directory / name).exists():
            (directory / name).rename(destination / name)


def write_json(path: Path, content: Any) -> None:
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content) + "\n", encoding="utf-8")
