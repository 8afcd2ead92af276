"""Plans the searches that summarize a document that is longer than the model's source limit."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from summ_ops.recipes.data.books import join_summaries
from summ_ops.recipes.inference.chunking import count_text_tokens, iterate_chunks
from summ_ops.recipes.inference.length_policy import LengthPolicy, Search
from summ_ops.recipes.inference.predictor import ChunkSummary, Summary
from summ_ops.recipes.tokenization.base import Encoding, TextTokenizer

_SEPARATOR_TOKENS = 2  # an upper bound for the line breaks between two parts


class LongDocument:
    """The state of one document. The caller alternates `iterate_searches` and `complete_round` until `is_complete`.

    The first round summarizes each chunk. The results are the parts of the summary. While they exceed the target
    length, each further round replaces groups of consecutive parts with their summaries.

    Args:
        limit: The maximum length of a source, including special tokens.
        merges_parts: False keeps the chunks' results whatever their length, as a translation must.

    Attributes:
        token_count: The number of the document's tokens, without special tokens.
        parts: The current results, in the document's order.
        final_search: If one search is to write the whole summary, that search, which is left for the caller to batch.
        is_cut: Whether a length limit ended the result of any round.
    """

    def __init__(
        self,
        text: str,
        knowledge: str,
        tokenizer: TextTokenizer[Any],
        limit: int,
        policy: LengthPolicy,
        *,
        merges_parts: bool,
    ) -> None:
        self._text, self._knowledge, self._tokenizer = text, knowledge, tokenizer
        self._limit, self._capacity = limit, limit - tokenizer.special_token_count
        self._policy, self._merges_parts = policy, merges_parts
        self._chunk_ranges: list[tuple[int, int]] = []
        self._groups: list[slice] = []  # of `parts`, for the next round
        self._part_lengths: list[int] = []
        self.token_count = 0
        self.chunks: tuple[ChunkSummary, ...] = ()
        self.parts: list[Summary] = []
        self.final_search: Search | None = None
        self.is_cut = self.is_complete = False

    def iterate_searches(self) -> Iterator[Search]:
        """Lazily yields the searches of the next round."""
        return self._iterate_group_searches() if self._groups else self._iterate_chunk_searches()

    def complete_round(self, results: Sequence[Summary]) -> None:
        """Takes the result of each search of the round, and plans the next round."""
        self.is_cut |= any(result.finish_reason == "length" for result in results)
        if self._groups:
            remaining = iter(results)
            results = [next(remaining) if _has_several(group) else self.parts[group.start] for group in self._groups]
        else:
            self.chunks = tuple(
                ChunkSummary(start, end, result.text, result.finish_reason)
                for (start, end), result in zip(self._chunk_ranges, results, strict=True)
            )
        if not self._merges_parts:
            self.parts, self.is_complete = list(results), True
            return
        self.parts = [result for result in results if result.text]
        self._part_lengths = list(map(self._measure_part, self.parts))
        self._groups = self._plan_groups()
        self.is_complete = len(self._groups) <= 1
        if len(self._groups) == 1:
            source = self._encode_parts(self.parts)
            lengths = self._policy.get_whole_lengths(self._count_tokens(source), self.token_count)
            self.final_search = Search(source, self._knowledge, lengths)

    def _iterate_chunk_searches(self) -> Iterator[Search]:
        required_tokens = 0
        if self._policy.min_total:
            chunk_count = sum(1 for _ in iterate_chunks(self._tokenizer, self._text, self._limit))
            required_tokens = math.ceil(self._policy.min_total / chunk_count)
        for start, end, source in iterate_chunks(self._tokenizer, self._text, self._limit):
            source_tokens = self._count_tokens(source)
            self.token_count += source_tokens
            if start == end:  # only whitespace
                continue
            self._chunk_ranges.append((start, end))
            if self._merges_parts:
                lengths = self._policy.get_part_lengths(source_tokens, self._capacity, required_tokens)
            else:
                lengths = self._policy.get_whole_lengths(source_tokens, source_tokens)
            yield Search(source, self._knowledge, lengths)

    def _iterate_group_searches(self) -> Iterator[Search]:
        merged_groups = list(filter(_has_several, self._groups))
        kept_tokens = sum(self._part_lengths[group.start] for group in self._groups if not _has_several(group))
        required_tokens = math.ceil(max((self._policy.min_total or 0) - kept_tokens, 0) / len(merged_groups))
        for group in merged_groups:
            source = self._encode_parts(self.parts[group])
            lengths = self._policy.get_part_lengths(self._count_tokens(source), self._capacity, required_tokens)
            yield Search(source, self._knowledge, lengths)

    def _plan_groups(self) -> list[slice]:
        """Returns no group if the parts have the target length, and otherwise fewer groups than parts, or one."""
        part_count, target_length = len(self.parts), self._policy.compute_target_length(self.token_count)
        ends = [0, *itertools.accumulate(length + _SEPARATOR_TOKENS for length in self._part_lengths)]
        is_long_enough = sum(self._part_lengths) >= (self._policy.min_total or 0)
        if not self.parts or (is_long_enough and ends[-1] - _SEPARATOR_TOKENS <= target_length):
            return []
        # The summary of a group is about as long as one part.
        group_count = min(target_length * part_count // ends[-1], part_count - 1)
        group_count = max(group_count, min(ends[-1] // (self._capacity + _SEPARATOR_TOKENS), part_count // 2), 1)
        while True:
            bounds = list(itertools.pairwise(index * part_count // group_count for index in range(group_count + 1)))
            longest = max(ends[stop] - ends[start] for start, stop in bounds) - _SEPARATOR_TOKENS
            if longest <= self._capacity or 2 * group_count >= part_count:
                return [slice(start, stop) for start, stop in bounds]
            group_count += 1

    def _measure_part(self, part: Summary) -> int:
        """Any of its alternatives can be in a summary that must have the target length."""
        return max(map(self._count_tokens, self._tokenizer.encode([x.text for x in (part, *part.alternatives)])))

    def _encode_parts(self, parts: Sequence[Summary]) -> Encoding:
        (source,) = self._tokenizer.encode([join_summaries(part.text for part in parts)])
        if len(source.ids) <= self._limit:
            return source
        self.is_cut = True  # two parts exceed the limit only if they encode to far more tokens than were generated
        return self._tokenizer.slice_encoding(source, 0, self._capacity)

    def _count_tokens(self, source: Encoding) -> int:
        return count_text_tokens(self._tokenizer, source)


def _has_several(group: slice) -> bool:
    return group.stop - group.start > 1
