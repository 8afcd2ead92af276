"""`attn_implementation="summ_ops"`: `window_attention` in transformers' attention registry."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import find_packed_sequence_indices

from summ_ops.integrations.mask import WindowMask, create_unsupported_error, create_window_mask
from summ_ops.ops.attention import segment_attention, window_attention

_ATTENTION_NAME = "summ_ops"
# Models pass these to change the scores or the visible keys, so ignoring one would give a wrong result.
_UNSUPPORTED_ARGUMENTS = ("position_bias", "head_mask", "indices", "block_indices", "sinks")


def compute_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: WindowMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Maps `query` [B,H,Nq,D], `key` and `value` [B,Hk,N,D] to the output [B,Nq,H,D]. `s_aux` [H] holds the sinks.

    Raises:
        ValueError: If `window_attention` cannot express the mask or an argument.
    """
    if kwargs.get("output_attentions"):
        raise create_unsupported_error("output_attentions=True, because it stores no attention weights")
    for name in _UNSUPPORTED_ARGUMENTS:
        if kwargs.get(name) is not None:
            raise create_unsupported_error(f"the {name} argument of {type(module).__name__}")
    mask = _create_default_mask(module, kwargs) if attention_mask is None else attention_mask
    if not isinstance(mask, WindowMask):
        raise create_unsupported_error(f"a {len(mask.shape)}D attention_mask of shape {list(mask.shape)}")

    if mask.key_count is not None:
        key, value = key[:, :, : mask.key_count], value[:, :, : mask.key_count]
    if not mask.is_packing_resolved:
        mask.cu_seqlens, mask.is_packing_resolved = _find_cu_seqlens(mask, query, key, kwargs), True
    (batch_size, head_count, query_count, _), device = query.shape, query.device
    # With a device map, the layers that share a mask are on different devices.
    key_mask, cu_seqlens = (
        None if tensor is None else tensor.to(device) for tensor in (mask.key_mask, mask.cu_seqlens)
    )
    if cu_seqlens is not None:
        query, key, value = (heads.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for heads in (query, key, value))
        key_mask = None if key_mask is None else key_mask.reshape(1, -1)

    is_unrestricted = mask.left is None and mask.right is None and cu_seqlens is None  # as in cross-attention
    if is_unrestricted and softcap is None and s_aux is None:
        output = segment_attention(query, key, value, key_mask=key_mask, dropout_p=dropout, scale=scaling)
    else:
        if is_unrestricted and query_count > key.shape[2]:
            key, value, key_mask = _pad_keys(key, value, key_mask, query_count)
        output = window_attention(
            query,
            key,
            value,
            (mask.left, mask.right),
            causal=mask.right == 0,
            key_mask=key_mask,
            dropout_p=dropout,
            scale=scaling,
            cu_seqlens=cu_seqlens,
            softcap=softcap,
            sinks=s_aux,
            mask_queries=False,  # `generate` reads the last position's logits, even if it is padding
        )
    return output.transpose(1, 2).reshape(batch_size, query_count, head_count, output.shape[3]).contiguous(), None


def _pad_keys(key: Tensor, value: Tensor, key_mask: Tensor | None, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Appends masked keys up to `length`, because `window_attention` requires at least as many keys as queries."""
    padding = 0, length - key.shape[2]
    key_mask = key.new_ones(len(key), key.shape[2], dtype=torch.bool) if key_mask is None else key_mask
    return F.pad(key, (0, 0, *padding)), F.pad(value, (0, 0, *padding)), F.pad(key_mask, padding)


def _create_default_mask(module: nn.Module, kwargs: dict[str, Any]) -> WindowMask:
    """The rule for a layer that gets no mask, such as a vision encoder's, as transformers' FlashAttention has it."""
    is_causal, window = kwargs.get("is_causal"), kwargs.get("sliding_window")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    radius = None if window is None else window - 1
    return WindowMask(left=radius, right=0 if is_causal else radius)


def _find_cu_seqlens(mask: WindowMask, query: Tensor, key: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
    """Returns the boundaries of the packed sequences in the flattened batch, or None if it is not packed."""
    cu_seqlens, key_cu_seqlens = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
    if cu_seqlens is not None:
        is_shared = key_cu_seqlens is None or key_cu_seqlens is cu_seqlens or torch.equal(cu_seqlens, key_cu_seqlens)
        if query.shape[2] != key.shape[2] or not is_shared:
            raise create_unsupported_error("cu_seq_lens_q with other boundaries for the keys (cu_seq_lens_k, a cache)")
        return cu_seqlens

    sequence_ids, position_ids = mask.sequence_ids, kwargs.get("position_ids")
    # transformers overlooks packing once the model has created a cache, which it does by default, even in training.
    may_be_packed = not mask.has_attention_mask and query.shape[2] == key.shape[2]
    if sequence_ids is None and may_be_packed and position_ids is not None and position_ids.dim() == 2:
        sequence_ids = find_packed_sequence_indices(position_ids.expand(query.shape[0], -1))
    if sequence_ids is None:
        return None
    is_start = F.pad(sequence_ids.diff() != 0, (1, 0), value=True).flatten()
    position_count = is_start.shape[0]
    if torch.compiler.is_compiling():  # the size must be static, so the unused entries become empty sequences
        return torch.searchsorted(is_start.cumsum(0), torch.arange(1, position_count + 2, device=is_start.device))
    return F.pad(is_start.nonzero()[:, 0], (0, 1), value=position_count)


AttentionInterface.register(_ATTENTION_NAME, compute_attention)
AttentionMaskInterface.register(_ATTENTION_NAME, create_window_mask)
