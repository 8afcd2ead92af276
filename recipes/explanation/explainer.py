"""Decodes a summary again, to attribute each word's probability to generation and to each source position."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from summ_ops.decoding import GenerationConfig, Prediction
from summ_ops.models import CopyNet, Model, MSPointer, PointerGenerator, Seq2Seq
from summ_ops.recipes.inference.length_policy import Search
from summ_ops.recipes.inference.predictor import Summary
from summ_ops.recipes.inference.summarizer import Summarizer
from summ_ops.recipes.inference.text_generator import NativeTextGenerator
from summ_ops.recipes.tokenization.base import Tokenizer
from summ_ops.recipes.tokenization.word_tokenizer import END_ID, PAD_ID, START_ID, WordEncoding

_SUPPORTED_MODELS = PointerGenerator, CopyNet, MSPointer, Seq2Seq


class Step(NamedTuple):
    """The attribution of one word. Tensors are float64 [S], over the source and then any knowledge."""

    probability: float  # before any token suppression or temperature
    copied: Tensor  # each position's fraction of that probability; the remainder was generated
    attention: Tensor


@dataclasses.dataclass(frozen=True)
class Explanation:
    summary: Summary
    source: WordEncoding  # the input of the final search, followed by any knowledge
    source_length: int  # without the knowledge
    is_truncated: bool
    words: list[tuple[str, str]]  # the preceding whitespace and the surface form of each summary word
    steps: list[Step]

    @property
    def coverage(self) -> Tensor:
        """[S], the attention summed over the summary's words."""
        return sum((step.attention for step in self.steps), torch.zeros(len(self.source.ids), dtype=torch.float64))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SummaryWithSource(Summary):
    source: Any
    knowledge: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SummaryWithParts(Summary):
    parts: tuple[Summary, ...]


class Explainer(Summarizer):
    """A summarizer whose results retain their inputs, so that `explain_summary` can decode them again."""

    _accepts_transformers_models = False
    _generator: NativeTextGenerator

    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        if not isinstance(model, _SUPPORTED_MODELS):
            names = ", ".join(model_class.architecture for model_class in _SUPPORTED_MODELS)
            raise ValueError(f"a {model.architecture} model copies no words to explain; train one of: {names}")
        super().__init__(model, tokenizer)

    def explain_parts(self, summary: Summary) -> list[Explanation]:
        """Explains each search whose result is in `summary`, which must be a result of this explainer."""
        if not isinstance(summary, _SummaryWithParts):
            return [self.explain_summary(summary)]
        return [self.explain_summary(part.replace_tokens_read(summary.tokens_read)) for part in summary.parts]

    def explain_summary(self, summary: Summary) -> Explanation:
        """`summary` must be the result of one search of this explainer."""
        assert isinstance(summary, _SummaryWithSource)
        (source,) = self.tokenizer.append_knowledge([summary.source], [summary.knowledge])
        length, vocabulary = len(summary.source.ids), self.tokenizer.words + source.extra_words
        steps = zip(summary.ids[1:], self._attribute_tokens(source, length, summary.ids), strict=True)
        word_steps = [(vocabulary[token], step) for token, step in steps if token not in (END_ID, PAD_ID, START_ID)]
        words = self.tokenizer.detokenizer.restore_words([word for word, _ in word_steps], source)
        is_whole_input = 0 < length == summary.tokens_read  # otherwise it is a chunk, or chunk summaries
        is_truncated = is_whole_input and bool(summary.source.text[source.offsets[length - 1][1] :].strip())
        return Explanation(summary, source, length, is_truncated, words, [step for _, step in word_steps])

    def _run_searches(self, searches: Sequence[Search], config: GenerationConfig) -> list[Summary]:
        return [
            _SummaryWithSource(**vars(summary), source=search.source, knowledge=search.knowledge)
            for summary, search in zip(super()._run_searches(searches, config), searches, strict=True)
        ]

    def _join_parts(self, parts: Sequence[Summary]) -> Summary:
        joined = super()._join_parts(parts)
        if len(parts) == 1:
            return joined
        if not parts:
            return _SummaryWithSource(**vars(joined), source=self.tokenizer.encode([""])[0], knowledge="")
        return _SummaryWithParts(**vars(joined), parts=tuple(parts))

    @torch.no_grad()
    def _attribute_tokens(self, source: WordEncoding, source_length: int, ids: Sequence[int]) -> Iterator[Step]:
        if not ids:
            return
        input_ids, mask, extras = self._generator.build_model_inputs([source], [source_length])
        decoder = self.model.start_decoding(input_ids, mask, len(ids), **extras)
        decoder.reorder(input_ids.new_zeros(1))
        # MS-Pointer has a position for its end token between its two sources.
        positions = torch.arange(len(source.ids))
        positions[source_length:] += isinstance(self.model, MSPointer)
        coverage = torch.zeros(len(positions), dtype=torch.float64)
        for previous, token in itertools.pairwise(ids):
            prediction = decoder.step(input_ids.new_tensor([previous]))
            if prediction.copy_scores is None:
                assert prediction.coverage is not None
                attention = (_to_vector(prediction.coverage) - coverage).clamp(min=0)
                coverage += attention
                yield Step(math.exp(prediction.log_probs()[0, 0, token]), torch.zeros_like(attention), attention)
            else:
                probability, copied = compute_copy_fractions(prediction, token)
                yield Step(probability, copied[positions], _to_vector(prediction.copy_scores).softmax(0)[positions])


def compute_copy_fractions(prediction: Prediction, token: int) -> tuple[float, Tensor]:
    """Returns the probability of `token` in a prediction of one row and step, and each position's fraction [S]."""
    assert prediction.source_ids is not None
    size = 0 if prediction.logits is None else prediction.logits.shape[2]
    ids = prediction.source_ids
    # With a unique extended id for each position, `log_probs` returns the mixture's terms without summing them.
    unique_ids = size + torch.arange(ids.shape[1], device=ids.device)
    separated = prediction._replace(source_ids=unique_ids[None], extended_size=size + len(unique_ids))
    terms = _to_vector(separated.log_probs())
    terms[torch.cat([torch.arange(size), ids[0].cpu()]) != token] = -math.inf
    return float(terms.logsumexp(0).exp()), terms.softmax(0)[size:].nan_to_num()


def _to_vector(tensor: Tensor) -> Tensor:
    return tensor.flatten().to("cpu", torch.float64)
