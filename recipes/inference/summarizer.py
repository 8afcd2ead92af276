"""Summarizes documents of any length, by chunking and batching them for a `TextGenerator`."""

import collections
import copy
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from summ_ops.decoding import GenerationConfig
from summ_ops.models import Model
from summ_ops.recipes.data.books import join_summaries
from summ_ops.recipes.data.documents import Document
from summ_ops.recipes.inference.chunking import count_text_tokens
from summ_ops.recipes.inference.length_policy import LengthPolicy, LengthRange, Search
from summ_ops.recipes.inference.long_document import LongDocument
from summ_ops.recipes.inference.predictor import EMPTY_SUMMARY, Input, PredictFunction, Predictor, Summary
from summ_ops.recipes.inference.text_generator import NativeTextGenerator, TextGenerator
from summ_ops.recipes.inference.transformers_generator import TransformersTextGenerator
from summ_ops.recipes.tokenization.base import Encoding
from summ_ops.recipes.tokenization.sentence_splitting import SENTENCE_SEPARATOR
from summ_ops.recipes.utils import size_limits

MIN_SOURCE_TOKENS = 16
_MAX_PENDING_TOKENS = 1 << 16  # of the chunks that are encoded and await their searches; a GPU's largest batch


class Summarizer(Predictor):
    """Generates text with a trained model.

    A document over the source limit is split into chunks at sentence boundaries, and each chunk is summarized.
    Consecutive summaries are then summarized together until their concatenation has the target length. A translation
    is the concatenation of all its chunks' results.

    `summarize` and `stream` accept these options: the fields of `GenerationConfig`, whose lengths limit the whole
    summary; `summary_ratio`, the maximum length as a fraction of the document's tokens; `max_source_tokens`, a source
    limit in place of the model's own; `truncate`, to read a long document only up to the limit; `prefix`, the text
    before each source in place of the checkpoint's, or a chat model's instruction; and `ban_unk`.

    Args:
        model: A model that generates text: one of this library's, or one of transformers that is sequence-to-sequence
            or decoder-only.
        tokenizer: The model's tokenizer, from the same library.
    """

    _generator: TextGenerator

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, tokenizer)
        if not isinstance(model, Model):
            self._generator = generator = TransformersTextGenerator(model, tokenizer)
            self.tokenizer = generator.tokenizer
            return
        if "prefix" in self.task.supported_options and not self.tokenizer.prefix:
            self.tokenizer = self.tokenizer.replace_prefix(getattr(model.config, "prefix", ""))
        self._generator = NativeTextGenerator(model, tokenizer, self.task.second_column is not None)

    def stream_books(
        self, books: Iterable[Iterable[Document]], book_summarizer: "Summarizer | None" = None, **options: Any
    ) -> Iterator[Summary]:
        """Summarizes each book's chapters, and then the concatenation of those summaries.

        Args:
            books: Each book's chapters, in any form that `stream` accepts.
            book_summarizer: The summarizer for the second level. The default is this one.
            **options: The options of `stream`. The search options apply only to the second level.

        Yields:
            One summary for each book, whose `tokens_read` counts the chapters' tokens.

        Raises:
            ValueError: An option or a chapter is invalid.
        """
        names = options.keys() & {"column", "truncate", "max_source_tokens", "batch_size"}
        chapter_options, book_summarizer = {name: options.pop(name) for name in names}, book_summarizer or self
        if (prefix := options.pop("prefix", None)) is not None:
            chapter_options["prefix"], book_summarizer = prefix, book_summarizer._replace_prefix(prefix)
        ratio = options.pop("summary_ratio", None)
        policy = book_summarizer._resolve_length_policy(ratio, options)
        for book in books:
            chapters = self.summarize(book, **chapter_options)
            token_count = sum(chapter.tokens_read for chapter in chapters)
            lengths = {"max_new_tokens": policy.compute_target_length(token_count)} if ratio else {}
            text = join_summaries(chapter.text for chapter in chapters)
            (summary,) = book_summarizer.summarize(text, **options | lengths)
            is_cut = any(chapter.finish_reason == "length" for chapter in chapters)
            # The ranges of its chunks would index the chapter summaries, which the caller does not have.
            yield dataclasses.replace(summary, chunks=()).inherit_finish_reason(is_cut).replace_tokens_read(token_count)

    def resolve_generation_config(self, **options: Any) -> GenerationConfig:
        """Returns the options of a search that writes a whole summary: the checkpoint's, with `options` applied.

        Raises:
            ValueError: An option is invalid.
        """
        return self._resolve_length_policy(None, options).config

    def _build_predict_function(
        self,
        *,
        truncate: bool = False,
        max_source_tokens: int | None = None,
        prefix: str | None = None,
        summary_ratio: float | None = None,
        **options: Any,
    ) -> PredictFunction:
        policy = self._resolve_length_policy(summary_ratio, options)
        summarizer = self if prefix is None else self._replace_prefix(prefix)
        limit = summarizer._resolve_source_limit(max_source_tokens, policy)
        return lambda inputs: summarizer._summarize_window(inputs, limit, truncate, policy)

    def _resolve_length_policy(self, summary_ratio: float | None, options: dict[str, Any]) -> LengthPolicy:
        if summary_ratio is not None and self.task.concatenates_chunks:
            self._reject_options(["summary_ratio"])
        policy = LengthPolicy.from_options(self._generator, summary_ratio, options)
        self._check_search_limits(policy.config)
        return policy

    def _replace_prefix(self, prefix: str) -> "Summarizer":
        if "prefix" not in self.task.supported_options:
            self._reject_options(["prefix"])
        summarizer = copy.copy(self)
        summarizer.tokenizer = self.tokenizer.replace_prefix(prefix)
        return summarizer

    def _resolve_source_limit(self, requested: int | None, policy: LengthPolicy) -> float:
        default, maximum = self._generator.get_source_limits(policy.max_search_tokens)
        limit, special_count = maximum or math.inf, self.tokenizer.special_token_count
        if requested is not None and not (
            type(requested) is int and min(MIN_SOURCE_TOKENS, limit) <= requested <= limit
        ):
            upper_bound = "up" if limit == math.inf else f"to {limit:,}, the model's limit"
            raise ValueError(
                f"max_source_tokens must be an integer from {MIN_SOURCE_TOKENS} {upper_bound}, not {requested!r}"
            )
        if (limit := requested or default or math.inf) <= special_count:
            raise ValueError(
                f"max_source_tokens ({limit}) must exceed the number of special tokens ({special_count}), "
                "which includes those of a prefix"
            )
        return limit

    def _summarize_window(
        self, inputs: Sequence[Input], limit: float, truncate: bool, policy: LengthPolicy
    ) -> list[Summary]:
        sources = self._encode_sources([text for text, _ in inputs], limit, truncate)
        long_knowledge = [text for _, text in inputs if len(text) > size_limits.MAX_UNCHUNKED_TOKENS]
        self._encode_unchunked(long_knowledge, "a knowledge text", "shorten it")
        searches: dict[int, Search] = {}  # each writes a whole summary
        documents: dict[int, LongDocument] = {}
        for index, (source, (text, knowledge)) in enumerate(zip(sources, inputs, strict=True)):
            if len(source.ids) <= limit:
                token_count = count_text_tokens(self.tokenizer, source)
                searches[index] = Search(source, knowledge, policy.get_whole_lengths(token_count, token_count))
            else:
                documents[index] = LongDocument(
                    text, knowledge, self.tokenizer, int(limit), policy, merges_parts=not self.task.concatenates_chunks
                )
        while pending := [document for document in documents.values() if not document.is_complete]:
            self._run_round(pending, policy.config)
        searches |= {index: document.final_search for index, document in documents.items() if document.final_search}
        results = dict(zip(searches, self._run_searches(list(searches.values()), policy.config), strict=True))
        return [
            self._assemble_summary(documents[index], results.get(index))
            if index in documents
            else results[index].replace_tokens_read(len(source.ids))
            for index, source in enumerate(sources)
        ]

    def _encode_sources(self, texts: Sequence[str], limit: float, truncate: bool) -> list[Encoding]:
        """Tokenizes each text only up to about the limit. Without `truncate`, a longer text's encoding exceeds it."""
        texts = [self.tokenizer.truncate_text(text, limit) for text in texts]
        if limit > size_limits.MAX_UNCHUNKED_TOKENS:
            hint = "pass --max-source-tokens, with at most that number, to read it in chunks"
            return self._encode_unchunked(texts, "a document", hint)
        sources, end = self.tokenizer.encode(texts), limit - self.tokenizer.special_token_count
        return [
            self.tokenizer.slice_encoding(source, 0, end) if truncate and len(source.ids) > limit else source
            for source in sources
        ]

    def _encode_unchunked(self, texts: Sequence[str], name: str, hint: str) -> list[Encoding]:
        max_tokens = size_limits.MAX_UNCHUNKED_TOKENS
        if all(self.tokenizer.truncate_text(text, max_tokens) == text for text in texts):
            encodings = list(self.tokenizer.encode(texts))
            if all(len(encoding.ids) <= max_tokens for encoding in encodings):
                return encodings
        raise ValueError(f"{name} has over {max_tokens:,} tokens, the most that are read in one pass; {hint}")

    def _run_round(self, documents: Sequence[LongDocument], config: GenerationConfig) -> None:
        """Runs the next searches of all `documents`, in shared batches."""
        results: dict[LongDocument, list[Summary]] = {document: [] for document in documents}
        for owners, searches in _split_searches(documents):
            for document, result in zip(owners, self._run_searches(searches, config), strict=True):
                results[document].append(result)
        for document in documents:
            document.complete_round(results[document])

    def _run_searches(self, searches: Sequence[Search], config: GenerationConfig) -> list[Summary]:
        indices_by_lengths: dict[LengthRange, list[int]] = collections.defaultdict(list)
        for index, search in enumerate(searches):
            indices_by_lengths[search.lengths].append(index)
        results, beam_count = [EMPTY_SUMMARY] * len(searches), max(config.num_beams, config.num_return_sequences)
        for lengths, indices in indices_by_lengths.items():
            batch_config = config.replace(**lengths._asdict())
            for rows in self._split_batches([len(searches[index].source.ids) for index in indices], beam_count):
                sources, knowledge, _ = zip(*(searches[indices[row]] for row in rows), strict=True)
                batch_results = self._generator.generate_batch(sources, batch_config, knowledge)
                for row, result in zip(rows, batch_results, strict=True):
                    results[indices[row]] = result
        return results

    def _assemble_summary(self, document: LongDocument, final_result: Summary | None) -> Summary:
        summary = final_result or self._join_parts(document.parts)
        summary = dataclasses.replace(summary, chunks=document.chunks).inherit_finish_reason(document.is_cut)
        return summary.replace_tokens_read(document.token_count + self.tokenizer.special_token_count)

    def _join_parts(self, parts: Sequence[Summary]) -> Summary:
        """Alternative i joins each part's alternative i, or the last result of a part that has fewer."""
        if len(parts) <= 1:
            return parts[0] if parts else EMPTY_SUMMARY
        ranked_parts = [(part, *part.alternatives) for part in parts]
        best, *others = [
            _concatenate_results([results[min(rank, len(results) - 1)] for results in ranked_parts])
            for rank in range(max(map(len, ranked_parts)))
        ]
        return dataclasses.replace(best, alternatives=tuple(others))


def _split_searches(documents: Iterable[LongDocument]) -> Iterator[tuple[list[LongDocument], list[Search]]]:
    """Yields the next searches of `documents`, with the document of each, in groups of bounded size."""
    owners: list[LongDocument] = []
    searches: list[Search] = []
    token_count = 0
    for document in documents:
        for search in document.iterate_searches():
            if (token_count := token_count + len(search.source.ids)) > _MAX_PENDING_TOKENS:
                yield owners, searches
                owners, searches, token_count = [], [], len(search.source.ids)
            owners.append(document)
            searches.append(search)
    yield owners, searches


def _concatenate_results(results: Sequence[Summary]) -> Summary:
    separator = SENTENCE_SEPARATOR if any("\n" in result.text for result in results) else " "  # as between two lists
    text, score = separator.join(result.text for result in results), sum(result.score for result in results)
    finish_reason = min(result.finish_reason for result in results)  # "stop" only if every part stopped
    return Summary(text, 0, finish_reason, score / len(results))
