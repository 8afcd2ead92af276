"""Identifies a model by the content of its files, wherever they are stored."""

import hashlib
from collections.abc import Collection
from pathlib import Path

WEIGHT_SUFFIXES = ".safetensors", ".bin"
MODEL_SUFFIXES = *WEIGHT_SUFFIXES, ".json", ".txt", ".model", ".spm", ".jinja"  # also the configs and the tokenizer


def compute_directory_digest(directory: Path, suffixes: Collection[str]) -> str:
    """Hashes the files directly in `directory` that end in one of `suffixes`."""
    hasher = hashlib.sha256()
    for path in sorted(directory.iterdir()):
        if path.suffix in suffixes and path.is_file():
            with path.open("rb") as stream:
                hasher.update(hashlib.file_digest(stream, "sha256").digest())
    return hasher.hexdigest()[:16]
