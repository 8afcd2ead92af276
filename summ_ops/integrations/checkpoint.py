"""Wraps transformers' loading and saving, which silently initializes missing weights and is not atomic."""

import contextlib
import copy
import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers.models.auto import modeling_auto

from summ_ops.integrations.config import check_saved_config
from summ_ops.io import atomic, checkpoint_files, hub, weight_files
from summ_ops.io.checkpoint_files import CONFIG_FILE, GENERATION_CONFIG_FILE

_WEIGHT_FILE_PATTERN = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_OTHER_WEIGHT_OPTIONS = ("variant", "gguf_file", "state_dict")  # these select weights outside the usual layouts
_SIZE_MARGIN = 10_000_000  # parameters; a smaller mismatch reaches transformers, which names the weights
# Each auto class, in order of preference, with its class name for each model type.
_AUTO_CLASSES: dict[Any, Any] = {
    transformers.AutoModelForSeq2SeqLM: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForMaskedLM: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    transformers.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForImageTextToText: modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}


def select_auto_class(fields: dict[str, Any]) -> Any:
    """Returns the auto class for the `architectures` in the config.json `fields`, or else for its model type."""

    def rank_auto_class(auto_class: Any) -> tuple[bool, bool]:
        class_name = _AUTO_CLASSES[auto_class].get(str(fields.get("model_type")))
        is_remote = auto_class.__name__ in (fields.get("auto_map") or ())
        return class_name in (fields.get("architectures") or ()), class_name is not None or is_remote

    return max(_AUTO_CLASSES, key=rank_auto_class)


def load_validated_model(
    load: Callable[..., Any], name: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any
) -> Any:
    """Calls the `from_pretrained` in `load`. Missing or unexpected weights raise, unless `output_loading_info`."""
    directory = Path(name or "", kwargs.get("subfolder") or "")
    uses_saved_layout = not any(map(kwargs.get, _OTHER_WEIGHT_OPTIONS)) and kwargs.get("use_safetensors") is not False
    if uses_saved_layout and hub.is_hub_name(name):
        with contextlib.suppress(FileNotFoundError):  # transformers reports this, or finds an adapter
            directory = hub.resolve_directory(name, _check_config, **hub.pop_hub_options(dict(kwargs)))
    mismatch = f"The weights in {directory} do not match its {CONFIG_FILE}"
    try:
        repeated_names = []
        if name and (directory / CONFIG_FILE).is_file():
            fields = _check_config(directory)
            has_weights = any((directory / layout).exists() for layout in checkpoint_files.WEIGHT_LAYOUTS)
            is_seq2seq = select_auto_class(fields) is transformers.AutoModelForSeq2SeqLM  # others save integers too
            if uses_saved_layout and has_weights and is_seq2seq and "quantization_config" not in fields:
                shards = weight_files.open_shards(directory)
                saved_count = weight_files.count_elements(weight_files.select_indexed_weights(directory, shards))
                if not kwargs.get("ignore_mismatched_sizes") and _is_oversized(fields, saved_count):
                    raise ValueError(
                        f"{mismatch}: they have {saved_count:,} parameters, and the config's sizes need far more."
                    )
                shard_counts = Counter(key for shard in shards.values() for key in shard)
                repeated_names = [key for key, count in shard_counts.items() if count > 1]
        model, report = load(name, *args, output_loading_info=True, **kwargs)
    except StrictDataclassError as error:
        raise ValueError(f"Cannot use {directory / CONFIG_FILE}. {error}") from error
    except RuntimeError as error:
        if "ignore_mismatched_sizes" not in str(error):
            raise
        raise ValueError(f"{mismatch}: some have other shapes, which transformers has logged.") from error
    if repeated_names:
        _load_indexed_weights(model, directory, repeated_names)
    if output_loading_info:
        return model, report
    errors = [f"{key} is missing" for key in sorted(report["missing_keys"])]
    errors += [f"{key} is not part of the model" for key in sorted(report["unexpected_keys"]) if ".version" not in key]
    if errors:
        details = checkpoint_files.format_first_items(errors)
        raise ValueError(f"{mismatch}: {details}. To load them anyway, pass output_loading_info=True.")
    return model


def save_model_atomically(save: Callable[[Path], None], directory: str | os.PathLike[str]) -> None:
    """Calls the `save_pretrained` in `save` on a staging directory, so that a failed write replaces no file."""
    with atomic.update_directory_atomically(Path(directory), commit_file=CONFIG_FILE) as staging_directory:
        save(staging_directory)
        weight_files = {path.name for path in staging_directory.iterdir() if _WEIGHT_FILE_PATTERN.fullmatch(path.name)}
    for path in Path(directory).iterdir():  # stale weights with another shard count could shadow the new ones
        if weight_files and _WEIGHT_FILE_PATTERN.fullmatch(path.name) and path.name not in weight_files:
            path.unlink(missing_ok=True)


def _check_config(directory: Path) -> dict[str, Any]:
    """Validates the JSON files, and returns the contents of config.json."""
    atomic.check_save_completed(directory)
    fields = checkpoint_files.read_json(directory / CONFIG_FILE)
    try:
        check_saved_config(fields)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot use {directory / CONFIG_FILE}. {error}") from error
    checkpoint_files.read_optional_json(directory / GENERATION_CONFIG_FILE)
    return fields


def _is_oversized(fields: dict[str, Any], saved_count: int) -> bool:
    """transformers allocates and initializes a weight whose saved shape differs, before it reports the mismatch."""
    if (model_type := str(fields.get("model_type"))) not in transformers.CONFIG_MAPPING:
        return False
    config = transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(fields))
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForSeq2SeqLM.from_config(config, trust_remote_code=False)
    except (OverflowError, RuntimeError, TypeError) as error:
        return "overflow" in str(error).lower()  # a size beyond int64; loading reports any other error
    return model.num_parameters() > 2 * saved_count + _SIZE_MARGIN


def _load_indexed_weights(model: Any, directory: Path, names: list[str]) -> None:
    """Reloads `names` from the shards that the index assigns. transformers takes each from the last that has it."""
    weights, tensors = weight_files.open_weights(directory), model.state_dict()
    for name in names:
        tensor = tensors.get(name, tensors.get(f"{model.base_model_prefix}.{name}"))
        if tensor is not None and tensor.shape == weights[name].shape:
            tensor.copy_(weights[name].read_saved())
