"""Locates and validates the files of a checkpoint directory, in the native or the transformers format."""

import json
from pathlib import Path
from typing import Any

CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"
WEIGHTS_FILE = "model.safetensors"
PATCHES_FILE = "summ_ops_patches.json"  # saved with a patched model's adapter, which has no config.json
# The files that hold the weights or the index of their shards, in transformers' order of preference.
WEIGHT_LAYOUTS = (WEIGHTS_FILE, "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")

TOKENIZER_FILE, SOURCE_TOKENIZER_FILE = "tokenizer.json", "source_tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
ADDED_TOKENS_FILE, SPECIAL_TOKENS_FILE = "added_tokens.json", "special_tokens_map.json"
TOKENIZER_FILES = (
    TOKENIZER_FILE,
    SOURCE_TOKENIZER_FILE,
    TOKENIZER_CONFIG_FILE,
    ADDED_TOKENS_FILE,
    SPECIAL_TOKENS_FILE,
    "spelling.json",
)
# Older checkpoints have these in place of tokenizer.json.
BPE_FILES, WORDPIECE_FILE = ("vocab.json", "merges.txt"), "vocab.txt"
SENTENCEPIECE_FILES = ("spiece.model", "sentencepiece.bpe.model")
VOCABULARY_FILES = (*BPE_FILES, WORDPIECE_FILE, *SENTENCEPIECE_FILES)
# Only the tokenizers of transformers read these.
CHAT_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
OTHER_VOCABULARY_FILES = (
    *("tokenizer.model", "sentencepiece.model", "spm.model", "prophetnet.tokenizer", "dict.txt"),
    *("source.spm", "target.spm", "target_vocab.json", "vocab-src.json", "vocab-tgt.json"),
)

MAX_LAYERS = 1_000  # per stack; without a limit, a corrupt config could make a constructor run for hours


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(_require_file(path).read_bytes())
    except (RecursionError, ValueError) as error:
        raise create_corruption_error(path, error) from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def find_weights_file(directory: Path) -> Path:
    """Returns the file that holds the weights, or the index of their shards."""
    candidates = (directory / name for name in WEIGHT_LAYOUTS)
    return _require_file(next(filter(Path.exists, candidates), directory / WEIGHTS_FILE))


def read_weight_map(directory: Path) -> dict[str, str]:
    """Returns the name of each weight's shard, or nothing if the weights are in a single file."""
    if (path := find_weights_file(directory)).suffix != ".json":
        return {}
    shards = read_json(path).get("weight_map")
    is_valid = isinstance(shards, dict) and all(isinstance(x, str) and Path(x).name == x for x in shards.values())
    if not (shards and is_valid):
        raise ValueError(f"{path} must have a weight_map from each weight to a file in the same directory.")
    return shards


def list_weight_shards(directory: Path) -> list[Path]:
    shard_names = sorted(set(read_weight_map(directory).values()))
    return [_require_file(directory / name) for name in shard_names] or [find_weights_file(directory)]


def create_corruption_error(path: Path, error: Exception) -> ValueError:
    cause = str(error).partition("\n")[0] or type(error).__name__
    return ValueError(f"{path} is truncated or corrupt: {cause}")


def format_first_items(items: list[str]) -> str:
    return "; ".join(items[:3]) + (f"; and {len(items) - 3} more" if len(items) > 3 else "")


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} is not a complete checkpoint: it has no {path.name}.")
    return path
