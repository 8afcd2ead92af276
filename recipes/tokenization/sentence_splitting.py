"""Finds sentence boundaries, and splits a long text into chunks at them."""

import bisect
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence

SENTENCE_SEPARATOR = "\n\n"
_BLANK_LINE = re.compile(r"\n[^\S\n]*+\n")
_LINE_BREAK, _WHITESPACE = re.compile(r"\n"), re.compile(r"\s+")
_LANGUAGE = "en"  # selects the abbreviations; the terminators of every script are recognized
# sentencex takes quadratic time on text without spaces, so it receives a window at a time. A boundary near the edge of
# a window is left to the next one, which sees the text on both sides of it.
_WINDOW_CHARACTERS, _CONTEXT_CHARACTERS = 2_048, 512
# Characters that are replaced by spaces, because sentencex mishandles them.
_MASKED_CHARACTERS = re.compile(
    r"""
    [^\S\x00-\x7f]  # it panics on whitespace of several bytes
    | (?<!\S) (?: [`'"]{1,2} (?!\S) | '(?=(?:s|d|m|re|ve|ll)\b) )  # it pairs tokenized quotes across many sentences
    | (?<=[。！？]) \d+ \.?  # it ends no sentence before a digit
    """,
    re.VERBOSE,
)
_CLOSING_QUOTE = " ''"  # in tokenized text, it follows the terminator of its sentence


def find_sentence_ends(text: str) -> Iterator[int]:
    """Lazily yields the index after each sentence's last non-space character. A blank line always ends a sentence."""
    start = 0
    for end in itertools.chain((match.start() for match in _BLANK_LINE.finditer(text)), [len(text)]):
        if paragraph := text[start:end].rstrip():
            yield from (start + index for index in _find_inner_sentence_ends(paragraph))
            yield start + len(paragraph)
        start = end


def _find_inner_sentence_ends(paragraph: str) -> Iterator[int]:
    import sentencex  # type: ignore[import-untyped]

    start = scanned_end = 0
    while True:
        window = paragraph[start : start + _WINDOW_CHARACTERS]
        limit = start + len(window) - (_CONTEXT_CHARACTERS if start + len(window) < len(paragraph) else 0)
        masked = _MASKED_CHARACTERS.sub(lambda match: " " * len(match[0]), window)
        sentences = sentencex.get_sentence_boundaries(_LANGUAGE, masked)
        ends = [start + row["start_index"] + len(text) for row in sentences if (text := row["text"].rstrip())]
        ends = [end for end in ends[:-1] if scanned_end < end <= limit]
        ends = [end + len(_CLOSING_QUOTE) * paragraph.startswith(_CLOSING_QUOTE, end) for end in ends]
        yield from ends
        # Starting at a sentence keeps quotation marks paired.
        start, scanned_end = (ends[-1], ends[-1]) if ends else (limit - _CONTEXT_CHARACTERS, limit)
        if limit == len(paragraph):
            return


def split_sentences(text: str) -> Iterator[str]:
    """Yields sentences with whitespace collapsed. A blank line ends one; a line break or an abbreviation does not."""
    for start, end in itertools.pairwise(itertools.chain([0], find_sentence_ends(text))):
        if words := text[start:end].split():
            yield " ".join(words)


def find_chunk_ranges(text: str, offsets: Sequence[tuple[int, int]], max_tokens: int) -> Iterator[tuple[int, int]]:
    """Partitions the tokens into index ranges of nearly equal length, of at most `max_tokens` each.

    Args:
        offsets: The character range of each token in `text`.
    """
    token_starts = [start for start, _ in offsets]

    def locate_tokens(indices: Iterator[int]) -> list[int]:
        return [bisect.bisect_left(token_starts, index) for index in indices]

    # In order of preference. Each is computed only if the ones before it leave a chunk without a boundary.
    finders: list[Callable[[], list[int]]] = [
        lambda: locate_tokens(find_sentence_ends(text)),
        lambda: locate_tokens(match.start() for match in _LINE_BREAK.finditer(text)),
        lambda: locate_tokens(match.start() for match in _WHITESPACE.finditer(text)),
        lambda: [i for i in range(1, len(offsets)) if offsets[i - 1][1] <= token_starts[i]],  # between characters
    ]
    finders = [functools.cache(finder) for finder in finders]
    start = 0
    while (remaining_count := len(offsets) - start) > max_tokens:
        ideal_end = start + math.ceil(remaining_count / math.ceil(remaining_count / max_tokens))
        low, high = (start + ideal_end) // 2, start + max_tokens
        candidates = (
            boundaries[bisect.bisect_right(boundaries, low) : bisect.bisect_right(boundaries, high)]
            for boundaries in (find_boundaries() for find_boundaries in finders)
        )
        end = min(next(filter(None, candidates), [ideal_end]), key=lambda index: abs(index - ideal_end))
        yield start, end
        start = end
    yield start, len(offsets)
