"""Splits raw text into words, and normalizes their case and Unicode form."""

import functools
import math
import re
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from summ_ops.recipes.tokenization.truncation import truncate_text

UNKNOWN = "<unk>"

# Scripts written without spaces are split into single characters. U+30FC is Japanese's long-vowel sign.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\x{30fc}"
_LETTER = rf"[\p{{L}}\p{{N}}\p{{M}}\x{{200c}}\x{{200d}}&&[^{_UNSPACED}]]"
ALPHANUMERIC_WORD = rf"{_LETTER}+|(?=[\p{{L}}\p{{N}}])\X"
_NON_LATIN_LETTER = rf"[{_LETTER}&&[^\p{{Latin}}\p{{Common}}]]"
# One Greek letter alone is a symbol in English text, and not a word.
NON_LATIN_WORD = (
    rf"(?=[\p{{L}}\p{{N}}&&[^\p{{Latin}}\p{{Common}}]])(?!\p{{Greek}}(?![\p{{Greek}}\p{{M}}]))"
    rf"(?:{_NON_LATIN_LETTER}+|\X)|\x{{30fc}}"
)
SPACE_DELIMITED_WORD = rf"[^\s{_UNSPACED}]+|(?=\S)\X"
_TOKEN = "|".join(
    [
        r"[0-9]+(?:[.,][0-9]+)+",  # 7,999 and 3.14 are single tokens
        rf"{_LETTER}+",
        rf"(?<=\p{{L}})['’](?i:s|t|d|m|re|ve|ll)(?!{_LETTER})",
        r"(?=\S)\X",  # one grapheme cluster, so marks and emoji sequences stay together
    ]
)
# Fast path: in simple Latin text, each grapheme is one character and normalization is `str.lower`. Python's `re` then
# finds the same words several times faster than the tokenizers library can return them.
_SLOW_PATH_CHARACTER = re.compile("[^\t\n\r -~\xa0-±´-¸º»¿-įı-ž‐-‧€]")
_LOWER = "a-zªµºß-öø-ž"
_FAST_PATH_TOKEN = re.compile(
    rf" ?([0-9]+(?:[.,][0-9]+)+|[0-9{_LOWER}]+|(?<=[{_LOWER}])['’](?:s|t|d|m|re|ve|ll)(?![0-9{_LOWER}])|\S)"
)
_MAX_BATCH_TEXTS, _MAX_BATCH_CHARACTERS = 512, 1 << 20


def build_pre_tokenizer(pattern: str) -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Split(Regex(pattern), behavior="removed", invert=True)


def build_word_level_tokenizer(ids: dict[str, int]) -> Tokenizer:
    """Returns a `tokenizers` pipeline that splits and normalizes text as `split_words` does."""
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token=UNKNOWN))
    # Lower-casing letter by letter turns a final capital sigma into the medial form, so the two forms must match.
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Lowercase(), normalizers.Replace("ς", "σ")]
    )
    tokenizer.pre_tokenizer = build_pre_tokenizer(_TOKEN)
    return tokenizer


_SPLITTER = build_word_level_tokenizer({UNKNOWN: 0})
_NORMALIZER = _SPLITTER.normalizer
# Normalizing each distinct word once is faster than normalizing the text, and keeps the offsets exact.
_SPLITTER.normalizer = None
_UNSPACED_START = build_pre_tokenizer(rf"\A[{_UNSPACED}]")


@functools.lru_cache(maxsize=1 << 18)
def normalize_word(word: str) -> str:
    return sys.intern(_NORMALIZER.normalize_str(word))


def is_unspaced(word: str) -> bool:
    return not word.isascii() and bool(_UNSPACED_START.pre_tokenize_str(word))


@dataclass(frozen=True)
class SplitText:
    """A raw text, its normalized words, and the character range of each word in the raw text."""

    text: str
    words: list[str]
    offsets: list[tuple[int, int]]

    def get_surface_form(self, position: int) -> str:
        start, end = self.offsets[position]
        return self.text[start:end]

    def get_preceding_whitespace(self, position: int) -> str:
        return self.text[self.offsets[position - 1][1] : self.offsets[position][0]] if position else ""


def list_ngrams(tokens: Sequence[Hashable], size: int) -> list[tuple[Hashable, ...]]:
    return list(zip(*(tokens[start:] for start in range(size)), strict=False))


def batch_texts(texts: Iterable[str]) -> Iterator[list[str]]:
    """Yields batches large enough to occupy the tokenizers library's threads, with bounded memory."""
    batch, character_count = [], 0
    for text in texts:
        batch.append(text)
        character_count += len(text)
        if len(batch) == _MAX_BATCH_TEXTS or character_count >= _MAX_BATCH_CHARACTERS:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch


def split_words(texts: Iterable[str], *, offsets: bool = True, max_words: float = math.inf) -> Iterator[SplitText]:
    """Only whitespace lies between words.

    Args:
        offsets: If false, the offsets may be empty.
        max_words: A text with more words may be truncated, to a prefix that also has more.
    """
    for batch in batch_texts(truncate_text(text, max_words, _count_words) for text in texts):
        slow_texts = list(filter(_SLOW_PATH_CHARACTER.search, batch))
        encodings = dict(zip(slow_texts, _SPLITTER.encode_batch(slow_texts), strict=True)) if slow_texts else {}
        for text in batch:
            if text in encodings:
                spans = encodings[text].offsets
                yield SplitText(text, [normalize_word(text[start:end]) for start, end in spans], spans)
            elif offsets:
                lowercase = text.lower()
                spans = [match.span(1) for match in _FAST_PATH_TOKEN.finditer(lowercase)]
                yield SplitText(text, [lowercase[start:end] for start, end in spans], spans)
            else:
                yield SplitText(text, _FAST_PATH_TOKEN.findall(text.lower()), [])


def _count_words(text: str) -> int:
    return len(next(split_words([text], offsets=False)).words)
