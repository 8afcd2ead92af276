"""The bans, biases and penalties of a `GenerationConfig`, as the tensors that the decode step reads."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from summ_ops.cuda_graphs import round_up_to_bucket
from summ_ops.decoding.config import GenerationConfig
from summ_ops.kernels.interface import TokenRules

NO_TOKEN = -1


def copy_to_device(values: Sequence[object], device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Returns `values` as a tensor. Unlike `torch.tensor`, it does not wait for the device's pending kernels."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


class SearchRules:
    """The token rules of the sources that are still in the batch.

    Args:
        config: The generation options.
        eos_token_ids: The tokens that end a sequence. They are banned until `allow_eos` is called.
        prompts: [B,G,P] the prompt of each of a source's G groups of beams.
        encoder_input_ids: [B,S], for `encoder_no_repeat_ngram_size`.
        forward_start_id: If given, a group with another start token decodes right to left, under reversed rules.
        dtype: The dtype of the scores.
    """

    def __init__(
        self,
        config: GenerationConfig,
        eos_token_ids: Sequence[int],
        prompts: Tensor,
        encoder_input_ids: Tensor | None,
        forward_start_id: int | None,
        dtype: torch.dtype,
    ) -> None:
        self._options = config.no_repeat_ngram_size, config.encoder_no_repeat_ngram_size, config.repetition_penalty
        self._eos_count, device = len(eos_token_ids), prompts.device
        # As in transformers, `bad_words_ids` cannot ban an end token.
        banned_ids = [ids[0] for ids in config.bad_words_ids if len(ids) == 1 and ids[0] not in eos_token_ids]
        self._banned_ids = copy_to_device([*eos_token_ids, *config.suppress_tokens, *banned_ids], device)

        self._sequences: Tensor | None = None  # [B,G,N,W], or [1,1,N,W] if every group has the same
        self._biases: Tensor | None = None
        self._has_shared_sequences = forward_start_id is None
        banned_sequences = {tuple(ids): -math.inf for ids in config.bad_words_ids if len(ids) > 1}
        if biases := config.get_biased_sequences() | banned_sequences:
            self._sequences = _pad_sequences(list(biases), device)[None, None]
            self._biases = copy_to_device(list(biases.values()), device, dtype)
            if forward_start_id is not None:
                start_ids = prompts[..., :1, None]
                mirrored = _mirror_sequences(list(biases), start_ids, forward_start_id, eos_token_ids[0])
                self._sequences = self._sequences.where(start_ids == forward_start_id, mirrored)

        self._encoder_ids: Tensor | None = None  # [B,G,S], or [B,1,S]
        if config.encoder_no_repeat_ngram_size and encoder_input_ids is not None:
            ids, length = encoder_input_ids.long()[:, None], encoder_input_ids.shape[1]
            if forward_start_id is not None:
                ids = ids.where(prompts[..., :1] == forward_start_id, ids.flip(2))
            self._encoder_ids = F.pad(ids, (0, round_up_to_bucket(length) - length), value=NO_TOKEN)

    def allow_eos(self) -> None:
        self._banned_ids[: self._eos_count].fill_(NO_TOKEN)

    def keep_sources(self, sources: Tensor) -> None:
        if self._encoder_ids is not None:
            self._encoder_ids = self._encoder_ids[sources]
        if self._sequences is not None and not self._has_shared_sequences:
            self._sequences = self._sequences[sources]

    def get_token_rules(self, penalize_logits: bool) -> TokenRules:
        ngram_size, encoder_ngram_size, penalty = self._options
        encoder_ids, sequences = (x if x is None else x.flatten(0, 1) for x in (self._encoder_ids, self._sequences))
        bans = self._banned_ids, ngram_size, encoder_ids, encoder_ngram_size
        return TokenRules(*bans, sequences, self._biases, penalty, penalize_logits and penalty != 1)


def _pad_sequences(sequences: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    width = max(map(len, sequences))
    return copy_to_device([[NO_TOKEN] * (width - len(ids)) + list(ids) for ids in sequences], device)


def _mirror_sequences(
    sequences: Sequence[Sequence[int]], start_ids: Tensor, forward_start_id: int, eos_id: int
) -> Tensor:
    """Returns [B,G,N,W], the sequences as a right-to-left beam generates them: its start and end tokens are swapped."""
    table = _pad_sequences([ids[::-1] for ids in sequences], start_ids.device)
    mirrored = start_ids.where(table == eos_id, table.masked_fill(table == forward_start_id, eos_id))
    return mirrored.where((table != NO_TOKEN).sum(1, keepdim=True) > 1, table)
