"""Helpers that corrupt the files of a checkpoint, or simulate a full disk."""

import contextlib
import json
import resource

from safetensors.torch import save_file


def read_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | fields))


def write_weights(path, weights):
    """Saves `weights` as safetensors, omitting those that are None."""
    save_file({name: weight for name, weight in weights.items() if weight is not None}, path, {"format": "pt"})


@contextlib.contextmanager
def truncate_file(path, fraction):
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    yield
    path.write_bytes(content)


@contextlib.contextmanager
def limit_file_size(max_bytes):
    """Simulates a full disk: a write beyond `max_bytes` in any file fails in this process."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
