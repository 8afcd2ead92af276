"""Position embeddings for a left-padded source in transformers' BART encoder, which counts padding as positions."""

from typing import Any

import torch

_PARAMETER_NAMES = ("input_ids", "attention_mask", "inputs_embeds")


def register_position_hook(encoder: Any) -> None:
    """Makes `encoder` number each row's positions from its first valid token. A second call changes nothing."""
    if not getattr(encoder, "has_position_hook", False):
        encoder.register_forward_pre_hook(_shift_positions, with_kwargs=True)
        encoder.has_position_hook = True


def _shift_positions(encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The encoder takes no position ids, so this adds the difference from its own positions to the embeddings."""
    inputs = dict(zip(_PARAMETER_NAMES, args, strict=False)) | kwargs
    values: list[Any] = [inputs.get(name) for name in _PARAMETER_NAMES]
    input_ids, mask, embedded = values
    if not isinstance(mask, torch.Tensor) or (input_ids is None) == (embedded is None):
        return None
    if mask.shape != (input_ids.shape if embedded is None else embedded.shape[:2]):
        return None
    is_left_padded = mask[:, :1] == 0
    if mask.is_cpu and not torch.compiler.is_compiling() and not is_left_padded.any():
        return None
    embedded = encoder.embed_tokens(input_ids) if embedded is None else embedded
    mask = mask.to(embedded.device)
    positions = (torch.arange(mask.shape[1], device=mask.device) - (mask.cumsum(1) == 0).sum(1, True)).clamp(min=0)
    difference = encoder.embed_positions(mask, position_ids=positions)[0] - encoder.embed_positions(mask)
    embedded = torch.where(is_left_padded.to(mask.device)[..., None], embedded + difference, embedded)
    return (), inputs | {"input_ids": None, "inputs_embeds": embedded}
