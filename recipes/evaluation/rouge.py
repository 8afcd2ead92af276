"""ROUGE from the rouge-score package, with word and sentence splitting for any script."""

import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from summ_ops.recipes.evaluation.references import References, group_references, replace_sentence_tags
from summ_ops.recipes.tokenization.sentence_splitting import split_sentences
from summ_ops.recipes.tokenization.word_splitting import ALPHANUMERIC_WORD, NON_LATIN_WORD, build_pre_tokenizer
from summ_ops.recipes.utils import size_limits
from summ_ops.recipes.utils.optional_dependencies import require_train_extra

with require_train_extra("rouge-score", "ROUGE"):
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenize import NON_ALPHANUM_RE
    from rouge_score.tokenizers import DefaultTokenizer

METRICS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
WordMode = Literal["ascii", "mixed", "unicode"]
SentenceMode = Literal["lines", "punctuation"]
_MIN_ASCII_FRACTION = 0.99  # English news, with its accented names, is over 0.999, and German is near 0.92
_WINDOW = re.compile(r".{1,65536}\S{0,1024}", re.DOTALL)  # ends between words
_NON_LATIN_SPLITTER = build_pre_tokenizer(NON_LATIN_WORD)


class RougeTokenizer:
    """Splits a text into words.

    The "ascii" mode is rouge-score's own, which treats other letters as spaces. "mixed" does the same to Latin letters,
    but retains the words of other scripts. "unicode" retains every word whole.
    """

    def __init__(self, word_mode: WordMode = "unicode", *, stem: bool = True) -> None:
        self._word_mode = word_mode
        pattern = f"[a-z0-9]+|{NON_LATIN_WORD}" if word_mode == "mixed" else ALPHANUMERIC_WORD
        self._pre_tokenizer = build_pre_tokenizer(pattern)
        self._stem_word = functools.cache(DefaultTokenizer(use_stemmer=stem).tokenize)

    def split_words(self, text: str) -> list[str]:
        """Returns the words without stemming."""
        if self._word_mode == "ascii" or text.isascii():
            return NON_ALPHANUM_RE.sub(" ", text.lower()).split()
        if self._word_mode == "mixed":
            return [_normalize_text(word) for word, _ in self._pre_tokenizer.pre_tokenize_str(text.lower())]
        matches = self._pre_tokenizer.pre_tokenize_str(_normalize_text(text))
        return [word for word, _ in matches if any(map(str.isalnum, word))]  # not an emoji's joiner or selector

    def iterate_words(self, text: str) -> Iterator[str]:
        """Like `split_words`, in memory that does not grow with `text`."""
        return itertools.chain.from_iterable(self.split_words(window[0]) for window in _WINDOW.finditer(text))

    def count_words(self, text: str) -> int:
        return sum(1 for _ in self.iterate_words(text))

    def tokenize(self, text: str) -> list[str]:
        return [
            token for word in self.split_words(text) for token in (self._stem_word(word) if word.isascii() else [word])
        ]


def detect_word_mode(references: Sequence[str], other_texts: Iterable[str] = ()) -> WordMode:
    """Returns "unicode", unless nearly all words of `references` are ASCII, as for published English scores.

    It is then "mixed" if any text has a word in another script, and otherwise "ascii", which gives the same words. So
    all systems on one data set are scored alike.
    """
    tokenizer = RougeTokenizer()
    rows = [Counter(map(str.isascii, tokenizer.iterate_words(text))) for text in references]
    is_mostly_ascii = sum(row[True] for row in rows) >= _MIN_ASCII_FRACTION * sum(map(Counter.total, rows))
    if not is_mostly_ascii or any(row[True] < row[False] for row in rows):
        return "unicode"
    return "mixed" if any(map(_has_non_latin_word, itertools.chain(references, other_texts))) else "ascii"


def detect_sentence_mode(texts: Sequence[str]) -> SentenceMode:
    """Returns "lines", meaning one sentence per line, if most of `texts` have several lines."""
    return "lines" if 2 * sum("\n" in text.strip() for text in texts) > len(texts) else "punctuation"


def format_sentence_lines(texts: Sequence[str], sentence_mode: SentenceMode | None = None) -> list[str]:
    """Puts each sentence on its own line, as ROUGE-Lsum requires."""
    if (sentence_mode or detect_sentence_mode(texts)) == "lines":
        return list(texts)
    return ["\n".join(sentence for line in text.split("\n") for sentence in split_sentences(line)) for text in texts]


def compute_rouge(
    predictions: Sequence[str],
    references: References,
    tokenizer: RougeTokenizer | None = None,
    sentence_mode: SentenceMode | None = None,
) -> dict[str, float]:
    """Returns the mean F1 of each of `METRICS`, from 0 to 100. Each metric uses a row's best reference."""
    if not references or len(predictions) != len(references):
        raise ValueError(f"expected one prediction for each reference, got {len(predictions)} for {len(references)}")
    predictions, groups = list(map(replace_sentence_tags, predictions)), group_references(references, remove_tags=True)
    all_references = list(itertools.chain.from_iterable(groups))
    tokenizer = tokenizer or RougeTokenizer(detect_word_mode(all_references, predictions))
    check_word_pairs(predictions, groups, tokenizer)
    reference_mode = sentence_mode or detect_sentence_mode(all_references)
    groups = [format_sentence_lines(group, reference_mode) for group in groups]
    scorer = RougeScorer(METRICS, tokenizer=tokenizer)
    scores = list(map(scorer.score_multi, groups, format_sentence_lines(predictions, sentence_mode)))
    return {metric: 100 * sum(score[metric].fmeasure for score in scores) / len(scores) for metric in METRICS}


def check_word_pairs(predictions: Sequence[str], groups: Sequence[Sequence[str]], tokenizer: RougeTokenizer) -> None:
    """Raises `ValueError` if the LCS table of a prediction and one of its references would be too large."""
    for number, (prediction, group) in enumerate(zip(predictions, groups, strict=True), start=1):
        for reference in group:
            if len(prediction) * len(reference) > size_limits.MAX_WORD_PAIRS:  # a word has at least one character
                name = f"row {number:,}: for ROUGE-L, the product of the summary's and the reference's word counts"
                pair_count = tokenizer.count_words(prediction) * tokenizer.count_words(reference)
                size_limits.check_size(name, pair_count, size_limits.MAX_WORD_PAIRS)


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _has_non_latin_word(text: str) -> bool:
    windows = () if text.isascii() else _WINDOW.finditer(text)
    return any(_NON_LATIN_SPLITTER.pre_tokenize_str(window[0]) for window in windows)
