"""Makes a peft adapter train and save the copy head, and record the patches of its base model."""

import copy
import functools
import json
from pathlib import Path
from typing import Any

from transformers.utils import ADAPTER_CONFIG_NAME

from summ_ops.integrations.adapter_types import mark_copy_head
from summ_ops.integrations.config import get_patch_fields
from summ_ops.io.checkpoint_files import PATCHES_FILE

_HEAD_NAME = "copy_head"


def extend_adapters(model: Any, adapter_configs: dict[str, Any]) -> None:
    """Updates `adapter_configs`, which peft shares with `model`, after peft has injected those adapters."""
    from peft.utils import _set_trainable  # peft is optional, and is the caller

    for adapter_name, original_config in adapter_configs.items():
        config = adapter_configs[adapter_name] = copy.copy(original_config)  # it may configure another model too
        config.save_pretrained = functools.partial(_save_adapter_config, config, model.config)
        saved_modules = getattr(config, "modules_to_save", None) or []
        # An adapter that is loaded for inference has weights only for the modules that it already lists.
        if hasattr(model, _HEAD_NAME) and _HEAD_NAME not in saved_modules and not config.inference_mode:
            config.modules_to_save = [*saved_modules, _HEAD_NAME]
            _set_trainable(model, adapter_name, [_HEAD_NAME], inference_mode=False)


def _save_adapter_config(adapter_config: Any, model_config: Any, save_directory: str, **kwargs: Any) -> None:
    type(adapter_config).save_pretrained(adapter_config, save_directory, **kwargs)
    if _HEAD_NAME in (getattr(adapter_config, "modules_to_save", None) or []):
        mark_copy_head(Path(save_directory, ADAPTER_CONFIG_NAME))
    Path(save_directory, PATCHES_FILE).write_text(json.dumps(get_patch_fields(model_config), indent=2), "utf-8")
