"""Distinguishes a checkpoint that uses a feature that only transformers implements from a corrupt one."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from summ_ops.decoding import GenerationConfig
from summ_ops.decoding.hf_options import OPTION_NAMES, convert_hf_options
from summ_ops.io import checkpoint_files
from summ_ops.io.checkpoint_files import GENERATION_CONFIG_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from summ_ops.models.common.transformer import ACTIVATIONS
from summ_ops.models.serialization import checkpoint
from summ_ops.models.serialization.bart_converter import ACTIVATION_ALIASES
from summ_ops.models.serialization.pretrained import UnsupportedModelError, read_architecture

_IMPLEMENTED_OPTIONS = {field.name for field in dataclasses.fields(GenerationConfig)}
_IMPLEMENTED_OPTIONS |= {"max_length", "min_length", "eos_token_id", "pad_token_id"}
_IMPLEMENTED_TOKENIZERS = re.compile(r"(Bart|Bert|LED|MBart(50)?|M?T5|Pegasus|PreTrained|Roberta)Tokenizer(Fast)?")


def find_unimplemented_feature(directory: Path) -> str | None:
    """Describes what a transformers checkpoint needs that these models lack, from its JSON files alone.

    Raises:
        FileNotFoundError: config.json is missing.
        ValueError: A JSON file is corrupt.
    """
    fields = checkpoint.read_config(directory)
    try:
        architecture = read_architecture(directory)
    except UnsupportedModelError:
        return f"the model type {fields['model_type']!r}"
    if "model_type" not in fields or checkpoint.is_own_config(fields):
        return None
    feature = _find_model_feature(fields) or _find_option(directory, fields) or _find_tokenizer_class(directory)
    return feature and f"{architecture} with {feature}"


def _find_model_feature(fields: dict[str, Any]) -> str | None:
    if fields.get("quantization_config"):
        return "quantized weights"
    if any(str(name).endswith("ForCausalLM") for name in fields.get("architectures") or ()):
        return "no encoder"
    if fields.get("tie_word_embeddings") is False and fields["model_type"] not in ("t5", "mt5"):
        return "untied embeddings"
    activation = fields.get("activation_function", fields.get("dense_act_fn", fields.get("feed_forward_proj")))
    if isinstance(activation, str) and activation.removeprefix("gated-") not in (*ACTIVATIONS, *ACTIVATION_ALIASES):
        return f"the activation {activation!r}"
    return None


def _find_option(directory: Path, fields: dict[str, Any]) -> str | None:
    options = checkpoint_files.read_optional_json(directory / GENERATION_CONFIG_FILE) or fields
    names = (convert_hf_options(options, {}).keys() & OPTION_NAMES) - _IMPLEMENTED_OPTIONS
    return f"the generation option {min(names)}" if names else None


def _find_tokenizer_class(directory: Path) -> str | None:
    name = checkpoint_files.read_optional_json(directory / TOKENIZER_CONFIG_FILE).get("tokenizer_class")
    if not isinstance(name, str) or _IMPLEMENTED_TOKENIZERS.fullmatch(name) or (directory / TOKENIZER_FILE).exists():
        return None
    return f"a {name}"
