"""Synchronous bidirectional beam search (Zhang et al., 2019): half of a source's beams decode in each direction."""

from typing import Any

import torch
from torch import Tensor

from summ_ops.decoding.config import GenerationConfig
from summ_ops.decoding.decoder import Decoder
from summ_ops.decoding.search import SearchOutput, beam_search


def synchronous_search(
    decoder: Decoder,
    start_tokens: Tensor,
    config: GenerationConfig,
    *,
    start_token_id: int,
    eos_token_id: int,
    pad_token_id: int,
    **arguments: Any,
) -> SearchOutput:
    """Runs `beam_search` with one group of beams per direction, and returns every result in left-to-right order.

    Args:
        decoder: The decoding state before its first step. The search modifies it.
        start_tokens: [B,D] the start token of each of D directions.
        config: The generation options. `num_beams` must be a multiple of D.
        start_token_id: The left-to-right start token. A beam with any other start token decodes right to left.
        eos_token_id: The token that ends a sequence.
        pad_token_id: The token that fills the output after the end of a sequence.
        **arguments: Other arguments of `beam_search`, except `streamer`. Callbacks see tokens in decoding order.

    Returns:
        The results as in `beam_search`, whose errors also apply. Each non-empty one begins with `start_token_id`.
    """
    if arguments.get("streamer") is not None:
        raise ValueError("streamer needs a model that decodes only from left to right.")
    arguments |= {"eos_token_id": eos_token_id, "pad_token_id": pad_token_id, "forward_start_id": start_token_id}
    output = beam_search(decoder, start_tokens[..., None], config, **arguments)
    starts, tokens = output.sequences[:, :1], output.sequences[:, 1:]
    is_reversed = (starts != start_token_id) & (output.lengths[:, None] > 0)
    last_tokens = output.sequences.gather(1, (output.lengths[:, None] - 1).clamp(min=0))
    has_eos = (last_tokens == last_tokens.new_tensor(config.get_eos_token_ids(eos_token_id))).any(1)
    counts = (output.lengths - 1 - has_eos.long()) * is_reversed[:, 0]
    sequences = torch.cat([starts.masked_fill(is_reversed, start_token_id), reverse_prefixes(tokens, counts)], 1)
    return output._replace(sequences=sequences)


def get_partner_indices(row_count: int, source_count: int, device: torch.device) -> Tensor:
    """Returns [row_count]: for each beam, the row of its source's beam with the same rank in the other direction."""
    shape = source_count, 2, row_count // torch.sym_max(2 * source_count, 1)
    return torch.arange(row_count, device=device).view(shape).flip(1).flatten()


def reverse_prefixes(tokens: Tensor, counts: Tensor) -> Tensor:
    """Reverses the first `counts` [...] tokens of each row of `tokens` [...,T]."""
    indices = torch.arange(tokens.shape[-1], device=tokens.device)
    return tokens.gather(-1, torch.where(indices < counts[..., None], counts[..., None] - 1 - indices, indices))
