"""Reads and writes the files of a checkpoint directory."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save_file
from torch import Tensor

from summ_ops.io import atomic, checkpoint_files
from summ_ops.io.checkpoint_files import CONFIG_FILE, GENERATION_CONFIG_FILE, WEIGHTS_FILE
from summ_ops.io.weight_files import LazyWeight, open_weights

FORMAT_VERSION = 1
_TRAINER_ARGUMENTS_FILE = "training_args.bin"
_TOKENIZER_DIGEST_KEY = "tokenizer_digest"
_METADATA_KEYS = ("architecture", "format_version", _TOKENIZER_DIGEST_KEY)  # of config.json; not config fields


class CheckpointContents[Weight: (Tensor, LazyWeight)](NamedTuple):
    config: dict[str, Any]
    generation_options: dict[str, Any]
    weights: dict[str, Weight]


class WeightsError(ValueError):
    """The weights do not match the config. `from_pretrained` adds the file's path to the message."""


def read_config(directory: Path) -> dict[str, Any]:
    atomic.check_save_completed(directory)
    if not (directory / CONFIG_FILE).exists() and (directory / _TRAINER_ARGUMENTS_FILE).exists():
        raise FileNotFoundError(
            f"{directory} has no {CONFIG_FILE}, because transformers' Trainer saved only the state dict. Call the "
            f"model's save_pretrained too, or pass the tensors in {WEIGHTS_FILE} to its load_state_dict."
        )
    return checkpoint_files.read_json(directory / CONFIG_FILE)


def is_own_config(fields: Mapping[str, Any]) -> bool:
    """Whether this package wrote a config.json. transformers keeps our keys when it saves a model that it changed."""
    return "format_version" in fields and "transformers_version" not in fields


def open_checkpoint(directory: Path) -> CheckpointContents[LazyWeight]:
    """Reads the config's fields and the optional generation_config.json, and opens the weights."""
    config = {name: value for name, value in read_config(directory).items() if name not in _METADATA_KEYS}
    options = checkpoint_files.read_optional_json(directory / GENERATION_CONFIG_FILE)
    return CheckpointContents(config, options, open_weights(directory))


def read_tokenizer_digest(directory: Path) -> str | None:
    """Returns the digest of the tokenizer that the model was trained with, if it was recorded."""
    fields = read_config(directory)
    return fields.get(_TOKENIZER_DIGEST_KEY) if is_own_config(fields) else None


def write_tokenizer_digest(staging_directory: Path, digest: str) -> None:
    path = staging_directory / CONFIG_FILE
    _write_json(path, checkpoint_files.read_json(path) | {_TOKENIZER_DIGEST_KEY: digest})


def write_checkpoint(directory: Path, contents: CheckpointContents[Tensor]) -> None:
    with atomic.update_directory_atomically(directory, commit_file=CONFIG_FILE) as staging_directory:
        config_path, weights_path = staging_directory / CONFIG_FILE, staging_directory / WEIGHTS_FILE
        _write_json(config_path, contents.config)
        _write_json(staging_directory / GENERATION_CONFIG_FILE, contents.generation_options)
        weights = {name: weight.contiguous() for name, weight in contents.weights.items()}
        save_file(weights, weights_path, {"format": "pt"})
        shutil.copymode(config_path, weights_path)  # safetensors ignores the umask


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
