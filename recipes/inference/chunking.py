"""Splits a document into chunks, tokenizing one window of its text at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from summ_ops.recipes.tokenization.base import Encoding, TextTokenizer
from summ_ops.recipes.tokenization.sentence_splitting import find_chunk_ranges

# An encoding takes about 100 times the memory of its text, so only one window is encoded at a time.
_WINDOW_CHARACTERS = 1 << 17


class Chunk(NamedTuple):
    """The characters from `start` to `end` of a document, without surrounding whitespace, and their encoding."""

    start: int
    end: int
    source: Encoding


def count_text_tokens(tokenizer: TextTokenizer[Any], source: Encoding) -> int:
    """Excludes the special tokens, and those of a prefix."""
    return max(len(source.ids) - tokenizer.special_token_count, 0)


def iterate_chunks(tokenizer: TextTokenizer[Any], text: str, max_tokens: int) -> Iterator[Chunk]:
    """Yields consecutive chunks of at most `max_tokens`, special tokens included. They end at sentences if possible."""
    offset, window_size = 0, _WINDOW_CHARACTERS
    while offset < len(text):
        window = text[offset : offset + window_size]
        (source,) = tokenizer.encode([window])
        spans = tokenizer.get_token_spans(source)
        ranges = list(find_chunk_ranges(window, spans, max_tokens - tokenizer.special_token_count))
        # Whitespace between two tokens goes to the later chunk, since it may be part of that chunk's first token.
        bounds = [0, *(min(spans[index - 1][1], spans[index][0]) for index, _ in ranges[1:]), len(window)]
        if offset + len(window) < len(text):  # the last chunk may end inside a word, so the next window starts with it
            del ranges[-1], bounds[-1]
            if bounds[-1] == 0:
                window_size *= 2
                continue
        for (first, last), start, end in zip(ranges, bounds, bounds[1:], strict=False):
            content = window[start:end].lstrip()
            start = offset + end - len(content)
            yield Chunk(start, start + len(content.rstrip()), tokenizer.slice_encoding(source, first, last))
        offset += bounds[-1]
