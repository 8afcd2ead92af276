"""BART's five noise functions (Lewis et al., 2019)."""

import bisect
import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from tokenizers.decoders import DecodeStream

from summ_ops.recipes.settings import ConfigError
from summ_ops.recipes.tokenization.sentence_splitting import find_sentence_ends

_MASK_TOKENS = ("<mask>", "[MASK]")
_PARTIAL_CHARACTER = "\ufffd"  # what a token decodes to if it holds only some of a character's bytes


class Vocabulary:
    """The token properties that noise functions need.

    Args:
        tokenizer: A `SubwordTokenizer`, a fast tokenizer from transformers, or a `tokenizers.Tokenizer`.

    Attributes:
        is_special: [V] whether each id is a special token.
        ordinary_ids: The ids of all other tokens.

    Raises:
        TypeError: `tokenizer` is not backed by the `tokenizers` library.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not hasattr(self._tokenizer, "decode_batch"):
            raise TypeError(f"a {type(tokenizer).__name__} is not backed by the tokenizers library")
        self._mask_tokens = getattr(tokenizer, "mask_token", None) or "", *_MASK_TOKENS
        added_tokens = self._tokenizer.get_added_tokens_decoder()
        self.is_special = np.zeros(self._tokenizer.get_vocab_size(), dtype=bool)
        self.is_special[[index for index, token in added_tokens.items() if token.special]] = True
        self.ordinary_ids = np.flatnonzero(~self.is_special)

    @functools.cached_property
    def mask_id(self) -> int:
        """The id of the mask token. Raises `ValueError` if the tokenizer has none."""
        for index in map(self._tokenizer.token_to_id, self._mask_tokens):
            if index is not None:
                return index
        raise ValueError("the tokenizer has no mask token")

    @functools.cached_property
    def _token_texts(self) -> np.ndarray:
        """[V] the text of each id."""
        # Each id is decoded after another token, since some decoders drop a leading space.
        prefix = self._tokenizer.encode("a", add_special_tokens=False).ids[:1]
        decoded = self._tokenizer.decode_batch([[*prefix, index] for index in range(len(self.is_special))])
        start = len(self._tokenizer.decode(prefix))
        return np.array([text[start:] for text in decoded], dtype=object)

    @functools.cached_property
    def _starts_word(self) -> np.ndarray:
        return np.array([text[:1].isspace() for text in self._token_texts])

    @functools.cached_property
    def _is_partial(self) -> np.ndarray:
        return np.array([_PARTIAL_CHARACTER in text for text in self._token_texts])

    def find_unit_starts(self, tokens: np.ndarray, whole_words: bool) -> np.ndarray:
        """Returns the index in `tokens` [N] at which each word starts if `whole_words`, and otherwise every index."""
        if not whole_words:
            return np.arange(len(tokens))
        is_start = self._starts_word[tokens]
        is_start[:1] = True
        return np.flatnonzero(is_start)

    def find_sentence_starts(self, tokens: np.ndarray) -> np.ndarray:
        """Returns the index in `tokens` [N] of each sentence but the first. A boundary inside a token is ignored."""
        pieces, stream = self._token_texts[tokens].tolist(), DecodeStream()
        for index in self._is_partial[tokens].nonzero()[0].tolist():  # a character belongs to its last token
            pieces[index] = stream.step(self._tokenizer, int(tokens[index])) or ""
        text, token_ends = "".join(pieces), list(itertools.accumulate(map(len, pieces)))
        starts = []
        for end in list(find_sentence_ends(text))[:-1]:
            last_index = bisect.bisect_left(token_ends, end)
            if not text[end : token_ends[last_index]].strip():
                starts.append(last_index + 1)
        return np.array(starts, dtype=np.int64)


class Noise(Protocol):
    """Maps a text's ids [N], without BOS and EOS, to noised ids [M], drawing only from the generator `random`."""

    def __call__(self, tokens: np.ndarray, vocabulary: Vocabulary, random: np.random.Generator) -> np.ndarray: ...


@dataclass(frozen=True)
class _RatioNoise:
    ratio: float = 0.3
    whole_words: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith("ratio") and not 0 <= value <= 1:
                raise ValueError(f"{name} must be from 0 to 1, not {value}")

    def _count_noised_units(self, unit_count: int) -> int:
        return math.ceil(round(self.ratio * unit_count, 9))  # in floating point, 0.07 * 100 exceeds 7


@dataclass(frozen=True)
class TokenDeletion(_RatioNoise):
    """Deletes random tokens.

    Args:
        ratio: The fraction of units to delete, from 0 to 1. The count is rounded up.
        whole_words: Whether the units are space-separated words rather than tokens.
    """

    def __call__(self, tokens: np.ndarray, vocabulary: Vocabulary, random: np.random.Generator) -> np.ndarray:
        starts = vocabulary.find_unit_starts(tokens, self.whole_words)
        is_retained = random.permutation(len(starts)) >= self._count_noised_units(len(starts))
        return tokens[is_retained.repeat(np.diff(starts, append=len(tokens)))]


@dataclass(frozen=True)
class TokenMasking(_RatioNoise):
    """Replaces random tokens with one mask each.

    Args:
        ratio: The fraction of units to mask, from 0 to 1. The count is rounded up.
        whole_words: Whether the units are space-separated words rather than tokens.
        random_ratio: The probability that a mask is a random token instead.
    """

    random_ratio: float = 0.0

    def __call__(self, tokens: np.ndarray, vocabulary: Vocabulary, random: np.random.Generator) -> np.ndarray:
        starts = vocabulary.find_unit_starts(tokens, self.whole_words)
        lengths = self._sample_span_lengths(self._count_noised_units(len(starts)), random)
        nonzero_lengths = lengths[lengths > 0]
        first_units = random.permutation(len(starts))[: len(nonzero_lengths)]
        end_units = np.minimum(first_units + nonzero_lengths, len(starts))
        begin, end = starts[first_units], np.concatenate([starts, [len(tokens)]])[end_units]
        # Every token of a span but its first is deleted, including the first token of a span nested in it.
        size = len(tokens) + 1
        is_deleted = (np.bincount(begin + 1, minlength=size) - np.bincount(end, minlength=size)).cumsum()[:-1] > 0
        masks = np.full(len(lengths), vocabulary.mask_id)
        if (is_random := random.random(len(masks)) < self.random_ratio).any():
            masks[is_random] = vocabulary.ordinary_ids[
                random.integers(len(vocabulary.ordinary_ids), size=is_random.sum())
            ]
        tokens = tokens.copy()
        tokens[begin] = masks[: len(nonzero_lengths)]
        return _insert_randomly(tokens[~is_deleted], masks[len(nonzero_lengths) :], random)

    def _sample_span_lengths(self, total_length: int, random: np.random.Generator) -> np.ndarray:
        return np.ones(total_length, dtype=np.int64)


@dataclass(frozen=True)
class TextInfilling(TokenMasking):
    """Replaces random spans with one mask each. A span of length 0 inserts a mask, and overlapping spans merge.

    Args:
        ratio: The spans' total length as a fraction of the units, from 0 to 1.
        whole_words: Whether the units are space-separated words rather than tokens.
        random_ratio: The probability that a mask is a random token instead.
        mean_length: The mean of the Poisson distribution of span lengths, from 0.1 to 1e6.
    """

    mean_length: float = 3.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0.1 <= self.mean_length <= 1e6:
            raise ValueError(f"mean_length must be from 0.1 to 1e6, not {self.mean_length}")

    def _sample_span_lengths(self, total_length: int, random: np.random.Generator) -> np.ndarray:
        lengths = random.poisson(self.mean_length, total_length)
        if not total_length:
            return lengths
        while (ends := lengths.cumsum())[-1] < total_length:
            lengths = np.append(lengths, random.poisson(self.mean_length, total_length))
        last = ends.searchsorted(total_length)
        lengths[last] -= ends[last] - total_length
        return lengths[: last + 1]


@dataclass(frozen=True)
class SentencePermutation:
    """Shuffles the sentences."""

    def __call__(self, tokens: np.ndarray, vocabulary: Vocabulary, random: np.random.Generator) -> np.ndarray:
        bounds = [0, *vocabulary.find_sentence_starts(tokens).tolist(), len(tokens)]
        order = random.permutation(len(bounds) - 1).tolist()
        return np.concatenate([tokens[bounds[index] : bounds[index + 1]] for index in order])


@dataclass(frozen=True)
class DocumentRotation:
    """Rotates the text so that it starts at a random token."""

    def __call__(self, tokens: np.ndarray, vocabulary: Vocabulary, random: np.random.Generator) -> np.ndarray:
        return np.roll(tokens, -random.integers(max(len(tokens), 1)))


def _insert_randomly(tokens: np.ndarray, new_tokens: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Avoids `np.insert`, whose fixed overhead would double the cost of a noise function."""
    positions = random.integers(len(tokens) + 1, size=len(new_tokens))
    order = np.concatenate([positions, np.arange(len(tokens))]).argsort(kind="stable")
    return np.concatenate([new_tokens, tokens], dtype=tokens.dtype)[order]


def parse_noises(names: str, ratio: float) -> list[Noise]:
    """Returns the noise functions for comma-separated `names`, in a fixed order."""
    noises: dict[str, Noise] = {
        "permutation": SentencePermutation(),
        "masking": TokenMasking(ratio),
        "deletion": TokenDeletion(ratio),
        "infilling": TextInfilling(ratio),
        "rotation": DocumentRotation(),
    }
    requested = {name.strip() for name in names.split(",")}
    if unknown := sorted(requested - noises.keys()):
        raise ConfigError(f"`noise` has no {unknown[0]!r}; choose from {', '.join(noises)}")
    return [noise for name, noise in noises.items() if name in requested]
