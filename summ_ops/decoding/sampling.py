"""The sampling counterpart of `decode_step`."""

import contextlib
import math
from collections.abc import Callable

import torch
from torch import Tensor

from summ_ops.cuda_graphs import capture_lock
from summ_ops.decoding.config import GenerationConfig
from summ_ops.decoding.step import Candidates

type TopKFunction = Callable[[Tensor, Tensor, int], Candidates]  # of the beam scores [G,K], the histories and k


class Sampler:
    """Samples candidates. Its noise is drawn before each step, so that a CUDA graph contains no random generator.

    Args:
        config: The generation options.
        scores: [B,K] the beams' scores.
        extended_size: The size of the extended vocabulary.
        min_token_count: The number of tokens that `top_k` and `top_p` always leave a beam.
    """

    def __init__(self, config: GenerationConfig, scores: Tensor, extended_size: int, min_token_count: int) -> None:
        self._temperature, self._top_p, self._min_token_count = config.temperature, config.top_p, min_token_count
        token_count = min(max(config.top_k or extended_size, min_token_count), extended_size)
        self._noise = scores.new_empty(*scores.shape, token_count)

    def draw_noise(self, generator: torch.Generator | None) -> None:
        noise = self._noise if generator is None else torch.empty_like(self._noise, device=generator.device)
        # torch refuses to advance a GPU's default generator while any thread is capturing a graph.
        with capture_lock if noise.is_cuda else contextlib.nullcontext():
            self._noise.copy_(noise.exponential_(generator=generator))

    def keep_sources(self, sources: Tensor) -> None:
        self._noise = self._noise[: len(sources)]

    def sample_candidates(
        self, select_top_k: TopKFunction, beam_scores: Tensor, histories: Tensor, k: int
    ) -> Candidates:
        """Samples `k` candidates per group without replacement, and returns them in descending order of score.

        `temperature`, `top_k` and `top_p` affect only the sampling, and not the scores.
        """
        beam_count, token_count, min_token_count = beam_scores.shape[1], self._noise.shape[2], self._min_token_count
        row_scores = beam_scores.new_zeros(beam_scores.numel(), 1)
        log_probs, ids, _ = select_top_k(row_scores, histories.flatten(0, 1)[:, None], token_count)
        if self._top_p < 1:
            probs = ((log_probs - log_probs[:, :1]) / self._temperature).softmax(1)
            outside_nucleus = probs.cumsum(1) - probs >= self._top_p
            log_probs[:, min_token_count:].masked_fill_(outside_nucleus[:, min_token_count:], -math.inf)

        scores = (beam_scores[..., None] + log_probs.unflatten(0, beam_scores.shape)).flatten(1)
        # Gumbel top-k: the k largest perturbed logits are a sample without replacement.
        noise = -self._noise.view_as(scores).clamp(min=torch.finfo(scores.dtype).tiny).log_()
        indices = (scores + self._temperature * noise).topk(min(k, beam_count * token_count)).indices
        scores, order = scores.gather(1, indices).sort(descending=True)
        indices = indices.gather(1, order)
        ids = ids.view(len(scores), beam_count * token_count).gather(1, indices)
        return Candidates(scores, ids, indices // max(token_count, 1))
