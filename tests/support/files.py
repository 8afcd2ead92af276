"""Helpers for tests of what the commands write."""

import contextlib
import re
import resource
from pathlib import Path

_RUN_FILE = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|spelling|validation|plan|decoded-rows-\w+)\.json"
    r"|model\.safetensors|training_state\.pt|metrics\.jsonl|events\.out\..*|\.lock|\.unsaved"
)


@contextlib.contextmanager
def limit_file_size(byte_count):
    """Simulates a full disk, as `ulimit -f` does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def read_tree(directory):
    """Returns the content of every file under `directory`, by relative path."""
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_no_leak(run_directory, parent_directory, pairs):
    """Asserts that a run has only its documented files, with no source of `pairs` and no `parent_directory` in them."""
    for name, content in read_tree(run_directory).items():
        assert _RUN_FILE.fullmatch(Path(name).name), name
        assert not any(text.encode() in content for text in (str(parent_directory), *(pair[0] for pair in pairs))), name
