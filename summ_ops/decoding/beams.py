"""The state of a beam search and its update at each step, which follows transformers' `generate`."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from summ_ops.backends import find_backend_for_kernel, get_optional_kernels
from summ_ops.decoding.callbacks import Callbacks
from summ_ops.decoding.config import GenerationConfig
from summ_ops.decoding.decoder import Decoder, Prediction
from summ_ops.decoding.rules import NO_TOKEN, SearchRules, copy_to_device
from summ_ops.decoding.sampling import Sampler
from summ_ops.decoding.step import Candidates, decode_step
from summ_ops.kernels.interface import MAX_TRITON_BEAM_CANDIDATES
from summ_ops.kernels.reference.decode_step import select_top_k
from summ_ops.ops.torch_compat import is_dispatch_intercepted


class BeamState:
    """The active and the finished hypotheses of the sources that are still in the batch.

    With `prompts` [B,G,P], a source's K beams form G groups of W, which are ranked separately and share one list of
    finished hypotheses. Sequences are right-aligned and left-padded with `NO_TOKEN`, so no shape depends on their
    length. `advance_beams` updates every tensor in place and makes no host sync, so a CUDA graph can replay it.
    """

    def __init__(
        self,
        prompts: Tensor,
        config: GenerationConfig,
        eos_token_ids: Sequence[int],
        rules: SearchRules,
        extended_size: int,
        dtype: torch.dtype,
    ) -> None:
        # Only what a step depends on is stored, so that searches that differ in other options share a CUDA graph.
        self.rules, self._coverage_penalty = rules, config.coverage_penalty
        shape, device = (len(prompts), config.num_beams), prompts.device
        self._group_count, self._group_size = prompts.shape[1], config.num_beams // prompts.shape[1]
        self.histories = prompts.repeat_interleave(self._group_size, 1).contiguous()  # [B,K,L]
        self.scores = torch.full(shape, -math.inf, dtype=dtype, device=device)
        self.finished, self.finished_scores = torch.full_like(self.histories, NO_TOKEN), self.scores.clone()
        self.scores[:, :: self._group_size] = 0  # a group's other beams start inactive, since they are duplicates
        self.parents = torch.arange(self.scores.numel(), device=device).view(shape)  # rows of the decoder's state
        self.penalties = torch.zeros_like(self.scores)  # the coverage penalty that each score already includes
        self.saw_nan = torch.zeros((), dtype=torch.bool, device=device)

        self._eos_token_ids = copy_to_device(eos_token_ids, device)
        self._divisors = self.scores.new_ones(2)  # the length penalty now, and the most favorable one that remains
        self._stops_early = config.early_stopping is True or config.num_beams == 1
        token_count = 1 if config.num_beams == 1 else len(eos_token_ids) + 1  # a beam needs one that does not end it
        self._candidate_count = token_count * self._group_size
        self.sampler = Sampler(config, self.scores, extended_size, token_count) if config.do_sample else None

    def prepare_step(self, config: GenerationConfig, length: int) -> None:
        """Updates the end token's ban and the length penalty for the step that generates token number `length`."""
        if length == config.min_new_tokens + 1:
            self.rules.allow_eos()
        self._divisors.fill_(float(length) ** config.length_penalty)
        if config.early_stopping == "never" and config.length_penalty > 0:
            self._divisors[1].fill_(float(config.max_new_tokens) ** config.length_penalty)

    def grow_buffers(self, count: int) -> None:
        self.histories, self.finished = (F.pad(x, (count, 0), value=NO_TOKEN) for x in (self.histories, self.finished))

    def keep_sources(self, sources: Tensor) -> None:
        for name in ("histories", "scores", "finished", "finished_scores", "parents", "penalties"):
            setattr(self, name, getattr(self, name)[sources])
        self.rules.keep_sources(sources)
        if self.sampler:
            self.sampler.keep_sources(sources)

    def run_step(self, decoder: Decoder, callbacks: Callbacks, forced_id: int | None, is_last_step: bool) -> None:
        decoder.reorder(self.parents.flatten())
        self.advance_beams(decoder.step(self.histories[..., -1].flatten()), callbacks, forced_id, is_last_step)

    def advance_beams(
        self, prediction: Prediction, callbacks: Callbacks, forced_id: int | None, is_last_step: bool
    ) -> None:
        """Ranks the top 2W candidates of each group, as transformers does. Those among the first W that end are
        finished, and the top W that do not end become the active beams. A completed source has no active beam.
        """
        if self._coverage_penalty:
            self._apply_coverage_penalty(prediction.coverage)
        candidates = self._select_candidates(prediction, callbacks, forced_id)
        if not callbacks.criteria and (backend := self._find_update_backend()):
            scores, ids, parents = candidates
            state = self.histories, self.scores, self.parents, self.finished, self.finished_scores, self.saw_nan
            options = self._eos_token_ids, is_last_step, self._stops_early, self._divisors
            with torch.cuda.device_of(self.scores):
                get_optional_kernels(backend).advance_beams(scores, ids, parents, *options, *state)
        else:
            self._advance_with_torch(candidates, callbacks, is_last_step)
        if self._coverage_penalty:
            self.penalties.copy_(self.penalties.take(self.parents))

    def _find_update_backend(self) -> str | None:
        backend = None if is_dispatch_intercepted() else find_backend_for_kernel("advance_beams", self.scores)
        is_supported = backend == "cpu" or self._group_count * self._candidate_count <= MAX_TRITON_BEAM_CANDIDATES
        return backend if is_supported else None

    def _advance_with_torch(self, candidates: Candidates, callbacks: Callbacks, is_last_step: bool) -> None:
        scores, ids, parents = candidates
        group_size, split_groups, merge_groups = self._group_size, self._split_groups, self._merge_groups
        self.saw_nan |= scores.isnan().any()
        histories = torch.cat([_gather_beams(split_groups(self.histories), parents)[..., 1:], ids[..., None]], dim=2)
        is_finished = (ids[..., None] == self._eos_token_ids).any(2) | is_last_step
        if callbacks.criteria:
            is_finished |= callbacks.find_stopped(histories)
        final_scores = scores.masked_fill(~is_finished, -math.inf)[:, :group_size] / self._divisors[0]
        self._merge_finished(merge_groups(histories[:, :group_size]), merge_groups(final_scores))

        scores, active_indices = scores.masked_fill(is_finished, -math.inf).topk(group_size)
        scores, parents = merge_groups(scores), parents.gather(1, active_indices)
        self.scores.copy_(scores.where(self._should_continue(scores.amax(1, keepdim=True)), -math.inf))
        self.histories.copy_(merge_groups(_gather_beams(histories, active_indices)))
        group_indices = torch.arange(len(parents), device=parents.device)[:, None]
        torch.add(parents, group_indices, alpha=group_size, out=split_groups(self.parents))

    def _split_groups(self, tensor: Tensor) -> Tensor:
        """Views [B,G*W,...] as [B*G,W,...]."""
        return tensor if self._group_count == 1 else tensor.unflatten(1, (self._group_count, -1)).flatten(0, 1)

    def _merge_groups(self, tensor: Tensor) -> Tensor:
        return tensor if self._group_count == 1 else tensor.unflatten(0, (-1, self._group_count)).flatten(1, 2)

    def _apply_coverage_penalty(self, coverage: Tensor | None) -> None:
        if coverage is None:
            raise ValueError("coverage_penalty needs a model that attends to its source with one distribution.")
        penalties = self._coverage_penalty * (coverage - 1).clamp(min=0).sum(1).view_as(self.scores)
        self.scores -= penalties - self.penalties
        self.penalties.copy_(penalties)

    def _select_candidates(self, prediction: Prediction, callbacks: Callbacks, forced_id: int | None) -> Candidates:
        scores, histories = self._split_groups(self.scores), self._split_groups(self.histories)
        if forced_id is not None and not callbacks.processors:
            scores, parents = scores.sort(descending=True, stable=True)
            return Candidates(scores, torch.full_like(parents, forced_id), parents)
        # transformers processes the logits if there is one beam, and otherwise the log-probabilities.
        on_logits = self.scores.shape[1] == 1 and prediction.copy_scores is None
        rules = self.rules.get_token_rules(on_logits)

        def select_tokens(beam_scores: Tensor, histories: Tensor, k: int) -> Candidates:
            if not callbacks.processors:
                return decode_step(prediction, beam_scores, histories, k, **rules._asdict())
            token_scores = callbacks.compute_token_scores(prediction, histories, rules, forced_id, on_logits)
            k = min(k, beam_scores.shape[1] * token_scores.shape[1])
            return Candidates(*select_top_k(token_scores, beam_scores, k))

        if self.sampler and forced_id is None:
            return self.sampler.sample_candidates(select_tokens, scores, histories, self._candidate_count)
        return select_tokens(scores, histories, self._candidate_count)

    def _merge_finished(self, sequences: Tensor, scores: Tensor) -> None:
        # The sort is stable, so a new sequence with score -inf never replaces an empty slot.
        beam_count = self.scores.shape[1]
        scores, order = torch.cat([self.finished_scores, scores], 1).sort(descending=True, stable=True)
        self.finished.copy_(_gather_beams(torch.cat([self.finished, sequences], 1), order[:, :beam_count]))
        self.finished_scores.copy_(scores[:, :beam_count])

    def _should_continue(self, best_active_score: Tensor) -> Tensor:
        worst_finished_score = self.finished_scores[:, -1:]  # [B,1]; -inf until K sequences are finished
        if self._stops_early:
            return worst_finished_score == -math.inf
        return best_active_score / self._divisors[1] > worst_finished_score


def _gather_beams(sequences: Tensor, indices: Tensor) -> Tensor:
    return sequences.gather(1, indices[..., None].expand(-1, -1, sequences.shape[2]))
