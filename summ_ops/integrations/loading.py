"""Loads a model or an adapter, and applies the patches that its model type does not imply."""

import os
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import ADAPTER_CONFIG_NAME

from summ_ops.integrations.checkpoint import load_validated_model, select_auto_class
from summ_ops.integrations.config import read_patch_fields
from summ_ops.integrations.patched_model import PatchedModel
from summ_ops.integrations.patches import patch_model
from summ_ops.io.checkpoint_files import CONFIG_FILE, PATCHES_FILE, read_json

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def from_pretrained(name_or_folder: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Loads a transformers model, and restores the patches that it was saved with.

    Args:
        name_or_folder: A checkpoint directory, `owner/name` on the Hugging Face Hub, or the directory of a patched
            model's peft adapter, which loads as a `PeftModel`.
        **kwargs: Passed to the `from_pretrained` of the auto class that fits the checkpoint's architecture.

    Raises:
        ValueError: A file is corrupt, or the weights do not match the config. With `output_loading_info=True`,
            missing and unexpected weights are reported instead.
    """
    directory = Path(name_or_folder, kwargs.get("subfolder") or "")
    if (directory / PATCHES_FILE).is_file() and not (directory / CONFIG_FILE).exists():
        return _load_adapter(directory, kwargs | {"subfolder": ""})
    result = _load_model(name_or_folder, kwargs)
    model = _get_model(result)
    if not isinstance(model, PatchedModel) and getattr(model.config, "fused_loss", False):
        fields = read_patch_fields(vars(model.config), directory / CONFIG_FILE)
        patch_model(model, fused_loss=True, label_smoothing=fields.get("label_smoothing", 0.0))
    return result


def _load_adapter(directory: Path, kwargs: dict[str, Any]) -> Any:
    import peft  # an optional dependency

    fields = read_patch_fields(read_json(directory / PATCHES_FILE), directory / PATCHES_FILE)
    adapter_config = read_json(directory / ADAPTER_CONFIG_NAME)
    if not (base_name := adapter_config.get("base_model_name_or_path")):
        raise ValueError(
            f"{directory / ADAPTER_CONFIG_NAME} has no base_model_name_or_path; "
            "patch the base model, and pass it to peft.PeftModel.from_pretrained"
        )
    result = _load_model(base_name, {"revision": adapter_config.get("revision")} | kwargs)
    # transformers' own `load_adapter` drops the weights of the copy head in version 5.17.
    model = peft.PeftModel.from_pretrained(patch_model(_get_model(result), **fields), directory)
    return (model, result[1]) if isinstance(result, tuple) else model


def _load_model(name: str | os.PathLike[str], kwargs: dict[str, Any]) -> Any:
    return load_validated_model(_load_with_auto_class, name, **kwargs)


def _load_with_auto_class(name: str | os.PathLike[str], **kwargs: Any) -> Any:
    hub_options = {option: kwargs[option] for option in _HUB_OPTIONS if option in kwargs}
    fields, _ = transformers.PreTrainedConfig.get_config_dict(name, **hub_options)
    return select_auto_class(fields).from_pretrained(name, **kwargs)


def _get_model(result: Any) -> Any:
    """With `output_loading_info=True`, a loader returns the model and a report."""
    return result[0] if isinstance(result, tuple) else result
