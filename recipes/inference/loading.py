"""Loads a checkpoint as one of this library's models if there is one for it, and otherwise with transformers."""

from pathlib import Path
from typing import Any

import torch

from summ_ops.io import hub
from summ_ops.models.serialization.variants import find_unimplemented_feature
from summ_ops.recipes.checkpoint import load_checkpoint
from summ_ops.recipes.inference import transformers_loading
from summ_ops.recipes.utils.console import logger


def resolve_model_directory(name_or_folder: str | Path, **hub_options: Any) -> Path:
    """Like `resolve_checkpoint_directory`, but it also downloads a model that only transformers can run."""
    return hub.resolve_directory(name_or_folder, _check_config, **hub_options)


def load_any_checkpoint(name_or_folder: str | Path, device: torch.device, **options: Any) -> tuple[Any, Any]:
    """Returns a model and its tokenizer. The other arguments are those of `load_checkpoint`."""
    directory = resolve_model_directory(name_or_folder, **hub.pop_hub_options(options))
    try:
        return load_checkpoint(directory, **options)
    except (FileNotFoundError, ValueError):
        if not (reason := _explain_fallback(directory)):  # the checkpoint is corrupt, or an option is invalid
            raise
    transformers_loading.require_transformers(reason)
    loaded = transformers_loading.load_transformers_checkpoint(directory, device, **options)
    logger.info(f"Running through transformers, because {reason}.")
    return loaded


def _explain_fallback(directory: Path) -> str | None:
    if transformers_loading.is_patched_adapter(directory):
        return "summ_ops.models does not implement adapters"
    feature = find_unimplemented_feature(directory)
    return feature and f"summ_ops.models does not implement {feature}"


def _check_config(directory: Path) -> None:
    if reason := _explain_fallback(directory):
        transformers_loading.require_transformers(reason)
        transformers_loading.find_auto_class(directory)
