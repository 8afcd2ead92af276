"""Decides whether a space separates two words, from the way that the training targets are spaced.

The types of the two words decide it, unless the targets differ in one of three ever narrower contexts: the state of
the symbols, the two words themselves, and the words around them. So `#` can open a name and also close it.
"""

import functools
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

from summ_ops.recipes.tokenization.word_splitting import SplitText, is_unspaced

_MAX_SAMPLED_BOUNDARIES = 200_000  # from which exceptions are learned


def learn_spacing(targets: Iterable[SplitText]) -> tuple[dict[str, bool], dict[str, bool]]:
    """Returns whether each boundary type has a space, and the exceptions by context. Iterates `targets` twice."""
    counts: Counter[tuple[str, bool]] = Counter()
    for target in targets:
        counts.update(zip(_classify_boundaries(target.words), _find_spaces(target), strict=True))
    spaced = {boundary: counts[boundary, True] >= counts[boundary, False] for boundary, _ in counts}
    ambiguous = {boundary for boundary in spaced if counts[boundary, True] and counts[boundary, False]}

    votes: Counter[str] = Counter()
    samples: dict[tuple[str, ...], str] = {}
    for target in targets if ambiguous else ():
        spaces = [True, *_find_spaces(target)]
        for index, (boundary, parity) in enumerate(_describe_boundaries(target.words)):
            if boundary in ambiguous:
                contexts = _hash_contexts(target.words, index, boundary, parity, spaces[index])
                samples[contexts] = boundary
                votes.update(dict.fromkeys(contexts, 1 if spaces[index + 1] else -1))
        if len(samples) >= _MAX_SAMPLED_BOUNDARIES:
            break

    exceptions = {}
    for contexts, boundary in samples.items():
        has_space = spaced[boundary]
        for context in contexts:  # only a majority that overrules the wider context is stored
            if votes[context] and (votes[context] > 0) != has_space:
                exceptions[context] = has_space = not has_space
    return spaced, exceptions


def predict_spaces(words: Sequence[str], spaced: Mapping[str, bool], exceptions: Mapping[str, bool]) -> list[bool]:
    """Returns whether a space precedes each of `words`, from the results of `learn_spacing`."""
    spaces = [True]  # as a context, the start of a text is a space
    for index, (boundary, parity) in enumerate(_describe_boundaries(words)):
        has_space = spaced.get(boundary, _is_spaced_by_default(boundary))
        for context in _hash_contexts(words, index, boundary, parity, spaces[index]):
            has_space = exceptions.get(context, has_space)
        spaces.append(has_space)
    return [False, *spaces[1:]][: len(words)]


def _find_spaces(text: SplitText) -> list[bool]:
    return [left[1] < right[0] for left, right in pairwise(text.offsets)]


def _describe_boundaries(words: Sequence[str]) -> Iterator[tuple[str, list[bool]]]:
    """Yields each boundary's type, and whether each of its words is a symbol at an odd-numbered occurrence."""
    open_symbols: set[str] = set()
    is_opening = []
    for word in words:
        if not word[0].isalnum():
            open_symbols ^= {word}
        is_opening.append(word in open_symbols)
    return ((boundary, is_opening[index : index + 2]) for index, boundary in enumerate(_classify_boundaries(words)))


def _hash_contexts(
    words: Sequence[str], index: int, boundary: str, parity: list[bool], follows_space: bool
) -> tuple[str, ...]:
    """Returns the keys of the contexts after `words[index]`, widest first. A checkpoint thus quotes no target."""
    parts = f"{boundary} {parity} {follows_space}", words[index : index + 2], words[max(index - 1, 0) : index + 3]
    checksum, keys = 0, []
    for part in parts:
        checksum = zlib.crc32((part if isinstance(part, str) else " ".join(part)).encode() + b"\n", checksum)
        keys.append(f"{checksum:08x}")
    return tuple(keys)


def _classify_boundaries(words: Iterable[str]) -> list[str]:
    """Returns the token types of each two adjacent words, as "left right". Each symbol is its own type."""
    token_types = []
    is_quoted = False
    for word in words:
        if word == '"':
            is_quoted = not is_quoted
            token_types.append("“" if is_quoted else "”")
        else:
            token_types.append(_get_token_type(word))
    return [f"{left} {right}" for left, right in pairwise(token_types)]


@functools.lru_cache(maxsize=1 << 16)
def _get_token_type(word: str) -> str:
    if is_unspaced(word):
        return "unspaced"
    return ("number" if word[0].isdigit() else "word") if word[0].isalnum() else word


def _is_spaced_by_default(boundary: str) -> bool:
    """Standard typography, for a boundary type that occurs in no training target."""
    left, right = boundary.split(" ", 1)
    if "unspaced" in (left, right) or any(unicodedata.east_asian_width(side[0]) == "F" for side in (left, right)):
        return False
    joins_next = left in "-/$£¥€#@" or unicodedata.category(left[0]) in ("Ps", "Pi")
    joins_previous = right[0] in "-/.,;:!?%'" or unicodedata.category(right[0]) in ("Pe", "Pf")
    return not (joins_next or joins_previous)
