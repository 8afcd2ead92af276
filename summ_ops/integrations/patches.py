"""The three patches. Each validates its arguments, records them in a copy of the config, and applies that config."""

import copy
import types
from typing import Any

import transformers

from summ_ops.integrations.config import FUSED_LOSS_FIELDS, check_label_smoothing, remove_patch_fields
from summ_ops.integrations.language_models import create_fused_loss_class, is_language_model
from summ_ops.integrations.models import PATCHED_CLASSES, PatchedSeq2SeqModel
from summ_ops.integrations.patched_model import PatchedModel
from summ_ops.ops.arguments import check_count


def add_copy_head[Model: transformers.PreTrainedModel](model: Model) -> Model:
    """Adds a copy head to a BART or T5 model in place, and returns the model. The copy probability starts at 1.8%.

    The loss becomes `copy_loss`, and the logits `copy_log_probs`. `model.config.copying = False` disables the head.

    Raises:
        TypeError: `model` is not a `BartForConditionalGeneration` or `T5ForConditionalGeneration`.
        ValueError: `model` already has a copy head, or its `forward` has been wrapped.
    """
    if hasattr(model, "copy_head"):
        raise ValueError("this model already has a copy head")
    return patch_model(model, copy_head=True, copying=True)


def use_window_attention[Model: transformers.PreTrainedModel](
    model: Model, radius: int = 512, *, max_positions: int | None = None, global_tokens: int = 0
) -> Model:
    """Switches a BART model's encoder to `window_attention` in place, and returns the model.

    Args:
        model: A `BartForConditionalGeneration`. Another class raises TypeError.
        radius: The number of tokens that a token attends to on each side.
        max_positions: The maximum source length. It defaults to the current one; a smaller value raises ValueError.
            The added positions repeat the encoder's position table.
        global_tokens: The number of leading source tokens that attend to, and are attended to by, all tokens.
    """
    if not isinstance(model, transformers.BartForConditionalGeneration):
        raise TypeError(f"use_window_attention takes a BartForConditionalGeneration, not {type(model).__name__}")
    position_count = model.model.encoder.max_source_positions
    max_positions = position_count if max_positions is None else max_positions
    check_count("radius", radius, 0)
    check_count("max_positions", max_positions, position_count)
    check_count("global_tokens", global_tokens, 0)
    return patch_model(model, window_radius=radius, max_source_positions=max_positions, global_tokens=global_tokens)


def use_fused_loss[Model: transformers.PreTrainedModel](model: Model, *, label_smoothing: float = 0.0) -> Model:
    """Switches a model's loss to `copy_loss` in place, and returns the model.

    The [B,T,V] logits are never materialized, so in training mode a call with labels returns `logits=None`. If a
    language model processes its logits in a way that `copy_loss` cannot reproduce, that call raises ValueError.

    Args:
        model: A causal or masked language model, a `BartForConditionalGeneration` or a `T5ForConditionalGeneration`.
            Another class raises TypeError.
        label_smoothing: The weight, from 0 to 1, of the loss against a uniform distribution over the vocabulary.
    """
    check_label_smoothing(label_smoothing)
    config = getattr(model, "config", None)
    if getattr(config, "label_smoothing", 0) and not hasattr(config, "fused_loss") and not label_smoothing:
        raise ValueError(
            f"{type(config).__name__} has its own label_smoothing, which the patch would replace with 0; "
            "pass it to use_fused_loss, or set it to 0"
        )
    return patch_model(model, fused_loss=True, label_smoothing=label_smoothing)


def patch_model(model: Any, **fields: Any) -> Any:
    """Sets the `PatchConfig` `fields`, which the caller has validated, and applies them to `model` in place."""
    patched_class = _get_patched_class(model, is_loss_only=fields.keys() <= set(FUSED_LOSS_FIELDS))
    # Another model may share the config. Its sub-configs stay shared with the modules that hold them.
    original_config, config = model.config, copy.copy(model.config)
    if type(model) is not patched_class:
        _replace_class(model, patched_class)
        if isinstance(model, PatchedSeq2SeqModel):
            config.__class__, config.__dict__ = model.config_class, remove_patch_fields(vars(config))
    config.update(fields)
    for module in model.modules():
        if getattr(module, "config", None) is original_config:
            module.config = config
    model.apply_patches()
    return model


def _get_patched_class(model: Any, *, is_loss_only: bool) -> type[PatchedModel]:
    if isinstance(model, PatchedModel if is_loss_only else PatchedSeq2SeqModel):
        return type(model)
    if type(model) in PATCHED_CLASSES:
        return PATCHED_CLASSES[type(model)]
    if is_loss_only and isinstance(model, transformers.PreTrainedModel) and is_language_model(model):
        return create_fused_loss_class(type(model))  # type: ignore[arg-type]
    alternative = "a causal or masked language model, or " if is_loss_only else ""
    raise TypeError(
        f"model must be {alternative}transformers' BartForConditionalGeneration or T5ForConditionalGeneration, not "
        f"{type(model).__name__}; a subclass of those would lose its methods, and a wrapper must be added afterwards"
    )


def _replace_class(model: Any, patched_class: type[PatchedModel]) -> None:
    has_device_hook = _has_device_hook(model)
    if "forward" in vars(model) and not has_device_hook:
        raise ValueError(
            "this model's forward has been wrapped, as by accelerate's mixed precision, and would bypass the patch; "
            "apply the patch first, or save the model and load it again"
        )
    model.__class__ = patched_class
    if has_device_hook:
        model._old_forward = types.MethodType(patched_class.forward, model)


def _has_device_hook(model: Any) -> bool:
    """Whether a device map has wrapped the class's own `forward`. The wrapper calls it through `_old_forward`."""
    return getattr(vars(model).get("_old_forward"), "__func__", None) is type(model).forward
