"""Shortens a text before it is tokenized, since an encoding takes about 100 times the memory of its text."""

from collections.abc import Callable

_WINDOW_CHARACTERS = 1 << 14
_MIN_TRUNCATED_CHARACTERS = 4 * _WINDOW_CHARACTERS  # a shorter text is cheaper to tokenize whole
_MAX_EDGE_TOKENS = 16  # that a window gains from special tokens, and from the words that its edges split


def truncate_text(text: str, max_tokens: float, count_tokens: Callable[[str], int]) -> str:
    """Returns `text`, or a prefix that has over `max_tokens` tokens and starts with the same `max_tokens` tokens.

    `count_tokens` receives one window at a time, so memory use is independent of both `text` and `max_tokens`.
    """
    if len(text) <= max(max_tokens, _MIN_TRUNCATED_CHARACTERS):
        return text
    min_token_count = 0
    for start in range(0, len(text), _WINDOW_CHARACTERS):
        end = start + _WINDOW_CHARACTERS
        min_token_count += max(count_tokens(text[start:end]) - _MAX_EDGE_TOKENS, 0)
        if min_token_count > max_tokens:
            return text[:end]
    return text
