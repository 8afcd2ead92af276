"""Batched beam search, which includes greedy search and sampling."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from summ_ops.cuda_graphs import can_capture_graph
from summ_ops.decoding.beams import BeamState
from summ_ops.decoding.callbacks import Callbacks, LogitsProcessor, StoppingCriterion, Streamer
from summ_ops.decoding.config import GenerationConfig
from summ_ops.decoding.cuda_graph import StepRunner, create_graph_runner
from summ_ops.decoding.decoder import Decoder, Prediction
from summ_ops.decoding.rules import NO_TOKEN, SearchRules
from summ_ops.ops.arguments import ID_DTYPES, ArgumentValidator, get_accumulation_dtype
from summ_ops.ops.torch_compat import register_output_type

_BUFFER_INCREMENT = 256  # the token buffers grow by this many positions at a time
# With a CUDA graph, the host waits for the device once in this many steps, and otherwise runs ahead of it.
_GRAPH_SYNC_INTERVAL = 4
# A replayed step of this many rows is bound by launch latency, so fewer rows would not repay a new graph.
_MIN_GRAPH_ROWS = 128


@register_output_type
class SearchOutput(NamedTuple):
    """The n = `num_return_sequences` results of each of B sources. Row r belongs to source r // n.

    A source's results are in descending order of score, unless they are independent samples. If a source has fewer
    than n legal sequences, its last rows have length 0, only padding, and score -inf.

    Attributes:
        sequences: [B*n,L] the start tokens, the generated tokens, and then padding.
        sequences_scores: [B*n] `(log_probability - coverage_penalty) / generated_token_count ** length_penalty`.
        lengths: [B*n] the number of tokens before the padding, including the start and end tokens.
    """

    sequences: Tensor
    sequences_scores: Tensor
    lengths: Tensor


@torch.no_grad()
def beam_search(
    decoder: Decoder,
    start_tokens: Tensor,
    config: GenerationConfig,
    *,
    eos_token_id: int,
    pad_token_id: int,
    encoder_input_ids: Tensor | None = None,
    logits_processor: LogitsProcessor | Sequence[LogitsProcessor] | None = None,
    stopping_criteria: StoppingCriterion | Sequence[StoppingCriterion] | None = None,
    streamer: Streamer | None = None,
    generator: torch.Generator | None = None,
    forward_start_id: int | None = None,
) -> SearchOutput:
    """Generates sequences for B sources by greedy search, beam search or sampling, as `config` selects.

    Args:
        decoder: The decoding state before its first step. The search modifies it.
        start_tokens: [B] the first token of each source's sequences, or [B,P] a prompt of P tokens. With [B,G,P], a
            source's beams form G equal groups, which are ranked separately and share one list of results.
        config: The generation options.
        eos_token_id: The token that ends a sequence, unless `config` names others.
        pad_token_id: The token that fills the output after the end of a sequence, unless `config` names another.
        encoder_input_ids: [B,S] the sources' tokens, which `config.encoder_no_repeat_ngram_size` needs.
        logits_processor: Functions `(input_ids [B*K,L], scores [B*K,X]) -> scores`, which run after the rules of
            `config` and before `temperature`, `top_k` and `top_p`.
        stopping_criteria: Functions `(input_ids [N,L], None) -> [N]` that return True for a candidate that is finished.
        streamer: An object whose `put` receives the prompts and then each step's tokens, and whose `end` is called
            last. It needs one beam.
        generator: The source of randomness for sampling, on any device. Defaults to torch's global generator.
        forward_start_id: If given, a group with another start token decodes right to left, so the token sequences
            of `config` and `encoder_input_ids` are reversed for it.

    Returns:
        The `config.num_return_sequences` sequences of each source, with their scores and lengths.

    Raises:
        ValueError: `num_beams` is not a multiple of G, a token id in `config` is outside the vocabulary,
            `coverage_penalty` is set and the decoder predicts no `coverage`, or an argument conflicts with `config`.
        FloatingPointError: The decoder predicted NaN.
    """
    prompts = start_tokens.long()
    while prompts.dim() < 3:
        prompts = prompts[:, None]
    if config.num_beams % prompts.shape[1]:
        raise ValueError(f"num_beams must be a multiple of the {prompts.shape[1]} groups, but is {config.num_beams}.")
    callbacks = Callbacks(logits_processor, stopping_criteria)
    _check_arguments(config, prompts, encoder_input_ids, streamer, generator)
    rows, result_count = torch.arange(len(prompts), device=prompts.device), config.num_return_sequences
    if config.samples_independently and result_count > 1:  # each sample is a separate search
        rows, result_count = rows.repeat_interleave(result_count), 1
        decoder.keep_sources(rows)
        encoder_input_ids = None if encoder_input_ids is None else encoder_input_ids[rows]
    prompts, eos_token_ids = prompts[rows], config.get_eos_token_ids(eos_token_id)
    pad_token_id = pad_token_id if config.output_pad_token_id is None else config.output_pad_token_id
    try:
        if streamer is not None:
            streamer.put(prompts[:, 0].cpu())
        decoder.reorder(rows.repeat_interleave(config.num_beams))
        for tokens in prompts.repeat_interleave(config.num_beams // prompts.shape[1], 1).flatten(0, 1).T:
            prediction = decoder.step(tokens)
        _check_token_ids(config, prediction)
        dtype = _get_score_dtype(prediction)
        rules = SearchRules(config, eos_token_ids, prompts, encoder_input_ids, forward_start_id, dtype)
        beams = BeamState(prompts, config, eos_token_ids, rules, prediction.get_extended_size(), dtype)
        search = _Search(decoder, beams, config, callbacks, streamer, generator, pad_token_id)
        sequences, scores = search.run_steps(prediction, result_count)
    finally:
        if streamer is not None:
            streamer.end()
    lengths = (sequences != NO_TOKEN).sum(1)
    offsets = torch.arange(max([1, *lengths.tolist()]), device=lengths.device) - lengths[:, None]  # from the end
    padded = sequences.gather(1, sequences.shape[1] + offsets.clamp(max=-1)).where(offsets < 0, pad_token_id)
    return SearchOutput(padded, scores.flatten(), lengths)


@dataclasses.dataclass
class _Search:
    """The host's loop over the steps of one search."""

    decoder: Decoder
    beams: BeamState
    config: GenerationConfig
    callbacks: Callbacks
    streamer: Streamer | None
    generator: torch.Generator | None
    pad_token_id: int

    def __post_init__(self) -> None:
        scores = self.beams.scores
        is_replayable = getattr(self.decoder, "replayable", False) and not self.callbacks and scores.numel() > 0
        self._uses_graph = is_replayable and can_capture_graph(scores.device, scores.dtype)
        self._is_observed = bool(self.callbacks) or self.streamer is not None

    def run_steps(self, prediction: Prediction, result_count: int) -> tuple[Tensor, Tensor]:
        """Runs from the first `prediction` until no beam is active. Returns right-aligned sequences and scores."""
        beams, config, (batch_size, _, prompt_length) = self.beams, self.config, self.beams.histories.shape
        sequences = beams.finished[:, :result_count].clone()
        scores = beams.scores.new_empty(batch_size, result_count)
        sources = torch.arange(batch_size, device=scores.device)  # the original index of each remaining source
        step = functools.partial(beams.run_step, self.decoder, self.callbacks)
        runner, is_active = StepRunner(step), torch.ones_like(sources, dtype=torch.bool)

        for length in range(1, config.max_new_tokens + 1):
            is_last_step = length == config.max_new_tokens
            forced_id = config.forced_eos_token_id if is_last_step else None
            if forced_id is None and length == prompt_length == 1:
                forced_id = config.forced_bos_token_id
            if (length - 1) % _BUFFER_INCREMENT == 0:
                beams.grow_buffers(min(_BUFFER_INCREMENT, config.max_new_tokens - length + 1))
                sequences = F.pad(sequences, (beams.finished.shape[2] - sequences.shape[2], 0), value=NO_TOKEN)
                runner.invalidate_graph()
            beams.prepare_step(config, length)
            if beams.sampler and forced_id is None:
                beams.sampler.draw_noise(self.generator)
            self.callbacks.token_count = prompt_length + length - 1

            if length > 1:
                runner.run_step(forced_id, is_last_step)
            else:
                beams.advance_beams(prediction, self.callbacks, forced_id, is_last_step)
                if self._uses_graph and not is_last_step:
                    runner = create_graph_runner(step, (self.decoder, beams), scores.device)
            if not (is_last_step or self._should_sync(length)):
                continue

            was_active, is_active = is_active, beams.scores.amax(1) > -math.inf
            if self._is_observed and config.num_beams == 1:
                self._emit_tokens(was_active, is_active)
            active_count = int(is_active.sum())
            if (kept_count := self._count_kept_sources(active_count, len(sources))) < len(sources) or not kept_count:
                order = is_active.sort(descending=True, stable=True).indices
                kept, done = order[:kept_count], order[kept_count:]
                scores[sources[done]] = beams.finished_scores[done, :result_count]
                sequences[sources[done]] = beams.finished[done, :result_count]
                if kept_count == 0:
                    break
                beams.keep_sources(kept)
                self.decoder.keep_sources(kept)
                sources = sources[kept]
                runner.invalidate_graph()
        if beams.saw_nan:
            raise FloatingPointError("The model predicted NaN: its weights are corrupt, or it overflows in this dtype.")
        runner.finish()
        return sequences.flatten(0, 1), scores

    def _should_sync(self, length: int) -> bool:
        """Whether to check for finished sources. Further steps do not change the results of such a source."""
        if self._is_observed or not self._uses_graph:
            return True
        return length > self.config.min_new_tokens and length % _GRAPH_SYNC_INTERVAL == 0

    def _count_kept_sources(self, active_count: int, source_count: int) -> int:
        """Returns the size of the next step's batch, which includes every active source."""
        if active_count and self._is_observed:  # a callback identifies a source by its row
            return source_count
        if not (active_count and self._uses_graph):
            return active_count
        # The batch only halves, so that a few graphs serve every search.
        while active_count <= source_count // 2 and source_count * self.config.num_beams > _MIN_GRAPH_ROWS:
            source_count //= 2
        return source_count

    def _emit_tokens(self, was_active: Tensor, is_active: Tensor) -> None:
        """With one beam, replaces the last token of each row that generated none with padding, and streams them."""
        has_token = was_active & (is_active | (self.beams.finished_scores[:, 0] > -math.inf))
        tokens = self.beams.histories[:, 0, -1].masked_fill_(~has_token, self.pad_token_id)
        if self.streamer is not None:
            self.streamer.put(tokens.to("cpu", copy=True))


def _check_arguments(
    config: GenerationConfig, prompts: Tensor, encoder_input_ids: Any, streamer: Any, generator: Any
) -> None:
    if config.encoder_no_repeat_ngram_size:
        if encoder_input_ids is None:
            raise ValueError("encoder_no_repeat_ngram_size needs a source of tokens, passed as encoder_input_ids.")
        validator = ArgumentValidator()
        validator.check_ids("start_tokens", prompts, "BGP")
        validator.check_tensor("encoder_input_ids", encoder_input_ids, "BS", ID_DTYPES)
    if streamer is not None:
        if not (hasattr(streamer, "put") and hasattr(streamer, "end")):
            raise TypeError(f"streamer must have put and end methods, but is a {type(streamer).__name__}.")
        if config.num_beams > 1:
            raise ValueError(f"streamer needs num_beams=1, not {config.num_beams}: beam search revises earlier tokens.")
    if not (generator is None or isinstance(generator, torch.Generator)):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}.")


def _get_score_dtype(prediction: Prediction) -> torch.dtype:
    scores = prediction.copy_scores if prediction.logits is None else prediction.logits
    return torch.float32 if scores is None else get_accumulation_dtype(scores.dtype)


def _check_token_ids(config: GenerationConfig, prediction: Prediction) -> None:
    # An extended id denotes a different word in each source, so the options may use only vocabulary ids.
    size = prediction.extended_size if prediction.logits is None else prediction.logits.shape[-1]
    if size is None:
        return
    sequences: dict[str, Iterable[Sequence[int]]] = {
        "suppress_tokens": [config.suppress_tokens],
        "bad_words_ids": config.bad_words_ids,
        "sequence_bias": config.get_biased_sequences(),
        "eos_token_ids": [config.eos_token_ids or ()],
    }
    for name, id_lists in sequences.items():
        if invalid_ids := [token for ids in id_lists for token in ids if token >= size]:
            raise ValueError(f"{name} must be ids below {size}, but has {invalid_ids[0]}.")
    for name in ("forced_bos_token_id", "forced_eos_token_id", "output_pad_token_id"):
        if (getattr(config, name) or 0) >= size:
            raise ValueError(f"{name} must be an id below {size}, but is {getattr(config, name)}.")
