"""CopyNet's selective read: a weighted mean of the encoder states at the positions that match the previous token."""

from collections.abc import Iterable

import torch
from torch import Tensor

from summ_ops.decoding.decoder import get_source_indices
from summ_ops.ops.torch_compat import is_transform_active

_MAX_GATHERED_MATCHES = 64  # per token; every step saves this many gathered states for backward


def compute_selective_read(hidden: Tensor, copy_keys: Tensor, states: Tensor, match_mask: Tensor) -> Tensor:
    """Averages `states` [B,M,C] over `match_mask` [B*K,M] under a softmax of the copy scores. No match gives zeros."""
    scores = compute_copy_scores(hidden[:, None], copy_keys)[:, 0]
    weights = scores.masked_fill(~match_mask, torch.finfo(scores.dtype).min).softmax(1) * match_mask
    return compute_copy_scores(weights[:, None], states.mT)[:, 0]


def compute_copy_scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Returns the dot products [B*K,T,S] of `queries` [B*K,T,H] and `keys` [B,S,H]."""
    (row_count, step_count, width), source_count = queries.shape, keys.shape[0]
    grouped_queries = queries.reshape(source_count, row_count // torch.sym_max(source_count, 1) * step_count, width)
    return torch.bmm(grouped_queries, keys.mT).view(row_count, step_count, keys.shape[1])


def find_source_matches(
    tokens: Tensor, source_ids: Tensor, source_mask: Tensor, copy_keys: Tensor, states: Tensor
) -> Iterable[tuple[Tensor, Tensor, Tensor]]:
    """Returns the `copy_keys`, `states` and `match_mask` of the selective read for each step of `tokens` [B*K,T]."""
    source_indices = get_source_indices(tokens, source_ids.shape[0])
    matches = (tokens[..., None] == source_ids[source_indices, None]) & source_mask[source_indices, None]  # [B*K,T,S]
    if not _can_gather_matches(matches) or (max_matches := int(matches.sum(2).max())) > _MAX_GATHERED_MATCHES:
        return [(copy_keys, states, match_mask) for match_mask in matches.unbind(1)]
    match_masks, positions = matches.transpose(0, 1).byte().topk(max_matches, sorted=False)
    index = (positions + source_ids.shape[1] * source_indices[:, None]).flatten()
    copy_keys, states = (
        tensor.flatten(0, 1).index_select(0, index).view(*positions.shape, tensor.shape[2])
        for tensor in (copy_keys, states)
    )
    return zip(copy_keys, states, match_masks.bool(), strict=True)


def _can_gather_matches(matches: Tensor) -> bool:
    """Gathering only the matching positions needs their count, which is a host sync on a GPU and fails in `vmap`."""
    return matches.is_cpu and matches.numel() > 0 and not (torch.compiler.is_compiling() or is_transform_active())
