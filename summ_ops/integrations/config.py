"""Configs that record the patches, under model types that transformers cannot load without this package."""

import json
import numbers
from pathlib import Path
from typing import Any

import transformers

from summ_ops.io.checkpoint_files import MAX_LAYERS
from summ_ops.ops.arguments import check_count

FUSED_LOSS_FIELDS = ("fused_loss", "label_smoothing")


class PatchConfig:
    """The fields that `summ_ops.integrations` adds to a config. The defaults disable every patch."""

    copy_head: bool = False
    copying: bool = True  # False disables the copy head, but keeps its weights
    window_radius: int | None = None
    global_tokens: int = 0
    max_source_positions: int | None = None
    fused_loss: bool = False
    label_smoothing: float = 0.0

    def to_dict(self: Any) -> dict[str, Any]:
        """Reports transformers' own model type, by which peft looks up its default target modules."""
        return super().to_dict() | {"model_type": type(self).model_type.removeprefix("summ_ops_")}  # type: ignore[misc]

    def to_json_string(self: Any, use_diff: bool = True) -> str:
        """The text of config.json. The fused loss does not affect inference, so it keeps transformers' model type."""
        fields = json.loads(super().to_json_string(use_diff))  # type: ignore[misc]
        if self.copy_head or self.window_radius is not None:
            fields["model_type"] = type(self).model_type
        return json.dumps(fields, indent=2, sort_keys=True) + "\n"


class SummOpsBartConfig(PatchConfig, transformers.BartConfig):
    model_type = "summ_ops_bart"


class SummOpsT5Config(PatchConfig, transformers.T5Config):
    model_type = "summ_ops_t5"


def remove_patch_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in (*PatchConfig.__annotations__, "model_type")}


def get_patch_fields(config: Any) -> dict[str, Any]:
    """A language model keeps its config class, which has only the fields of the fused loss."""
    names = PatchConfig.__annotations__ if isinstance(config, PatchConfig) else FUSED_LOSS_FIELDS
    return {name: getattr(config, name, getattr(PatchConfig, name)) for name in names}


def read_patch_fields(fields: dict[str, Any], path: Path) -> dict[str, Any]:
    """Returns the validated `PatchConfig` fields among the `fields` of the file `path`."""
    try:
        _check_patch_fields(fields)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot use {path}. {error}") from error
    return {name: value for name, value in fields.items() if name in PatchConfig.__annotations__}


def check_saved_config(fields: dict[str, Any]) -> None:
    """Validates the fields that transformers does not: those of `PatchConfig`, and the layer counts."""
    for name, value in fields.items():
        if name.endswith("layers") and isinstance(value, int) and value > MAX_LAYERS:
            raise ValueError(f"{name} must be at most {MAX_LAYERS:,}, not {value}")
    if str(fields.get("model_type")).startswith("summ_ops_"):
        _check_patch_fields(fields)


def _check_patch_fields(fields: dict[str, Any]) -> None:
    values = vars(PatchConfig) | fields
    for name in "copy_head", "copying", "fused_loss":
        if not isinstance(values[name], bool):
            raise TypeError(f"{name} must be true or false, not {values[name]!r}")
    check_label_smoothing(values["label_smoothing"])
    if values["window_radius"] is not None:
        for name in "window_radius", "global_tokens", "max_source_positions":
            check_count(name, values[name], 0)


def check_label_smoothing(label_smoothing: float) -> None:
    if not isinstance(label_smoothing, numbers.Real) or not 0.0 <= label_smoothing <= 1.0:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing!r}")
