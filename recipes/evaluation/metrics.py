"""Selects a metric by name, and implements BLEU and the labeling metrics. Scores range from 0 to 100."""

import functools
import importlib
import itertools
import operator
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from summ_ops.recipes.evaluation.references import References, group_references, replace_sentence_tags
from summ_ops.recipes.geometry.metrics import score_answers
from summ_ops.recipes.tokenization.sentence_splitting import SENTENCE_SEPARATOR
from summ_ops.recipes.tokenization.word_splitting import (
    SPACE_DELIMITED_WORD,
    build_pre_tokenizer,
    is_unspaced,
    split_words,
)
from summ_ops.recipes.utils.optional_dependencies import require_train_extra

Scorer = Callable[[Sequence[str], Sequence[str], References], dict[str, Any]]  # sources, predictions, references
_EDGE_TOKEN_COUNT = 4
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_ANSWER_SPLITTER = build_pre_tokenizer(SPACE_DELIMITED_WORD)


def get_scorer(metric: str, **options: Any) -> Scorer:
    """Imports the metric's optional dependency now, so that a missing one is reported before any model runs.

    Args:
        **options: For ROUGE, the options of `compare_summaries`.
    """
    functions = {
        "bleu": compute_bleu,
        "accuracy": compute_accuracy,
        "tags": compute_tag_accuracy,
        "answers": compute_answer_scores,
    }
    if metric == "rouge":
        from summ_ops.recipes.evaluation.comparison import compare_summaries

        return functools.partial(compare_summaries, **options)
    if metric == "bleu":
        with require_train_extra("sacrebleu", "BLEU"):
            importlib.import_module("sacrebleu")
    if metric not in functions:
        return lambda sources, predictions, references: score_answers(
            metric, sources, predictions, _get_single_references(references, metric)
        )
    return lambda _, predictions, references: functions[metric](predictions, references)


def compute_bleu(predictions: Sequence[str], references: References) -> dict[str, float]:
    """Returns sacrebleu's case-sensitive corpus BLEU, and the accuracy of the first and last four tokens."""
    from sacrebleu.metrics import BLEU

    def join_sentences(text: str) -> str:
        return replace_sentence_tags(text).replace(SENTENCE_SEPARATOR, " ")

    predictions = list(map(join_sentences, predictions))
    groups = [list(map(join_sentences, group)) for group in group_references(references)]
    sample = [word for text in split_words(group[0] for group in groups[:100]) for word in text.words]
    metric = BLEU(tokenize="char" if 2 * sum(map(is_unspaced, sample)) > len(sample) else "13a", force=True)
    actual = [metric.tokenizer(text).split() for text in predictions]
    expected = [[metric.tokenizer(text).split() for text in group] for group in groups]

    def compute_edge_accuracy(direction: int) -> float:
        edges = [[tokens[::direction][:_EDGE_TOKEN_COUNT] for tokens in group] for group in expected]
        return _compute_token_accuracy([tokens[::direction] for tokens in actual], edges)

    # sacrebleu takes one stream for each reference, with None in the rows that have fewer.
    bleu = metric.corpus_score(predictions, list(itertools.zip_longest(*groups))).score
    return {"bleu": bleu, "first4": compute_edge_accuracy(1), "last4": compute_edge_accuracy(-1)}


def compute_accuracy(predictions: Sequence[str], references: References) -> dict[str, float]:
    expected = [[[text.strip()] for text in group] for group in group_references(references)]
    return {"accuracy": _compute_token_accuracy([[text.strip()] for text in predictions], expected)}


def compute_tag_accuracy(predictions: Sequence[str], references: References) -> dict[str, float]:
    expected = [[text.split() for text in group] for group in group_references(references)]
    return {"accuracy": _compute_token_accuracy([text.split() for text in predictions], expected)}


def compute_answer_scores(predictions: Sequence[str], references: References) -> dict[str, float]:
    """Returns SQuAD's exact match and word-level F1, each for a row's best reference."""
    rows = [
        (_normalize_answer(prediction), list(map(_normalize_answer, group)))
        for prediction, group in zip(predictions, group_references(references), strict=True)
    ]
    return {
        "exact": 100 * fmean(actual in group for actual, group in rows),
        "f1": 100 * fmean(max(_compute_f1(actual, expected) for expected in group) for actual, group in rows),
    }


def _normalize_answer(text: str) -> list[str]:
    """Deletes case, punctuation and English articles. In a script without spaces, each character is a word."""
    characters = (c for c in text.lower() if c not in string.punctuation and unicodedata.category(c)[0] != "P")
    text = _ARTICLE.sub(" ", unicodedata.normalize("NFC", "".join(characters)))
    return [word for word, _ in _ANSWER_SPLITTER.pre_tokenize_str(text)]


def _compute_f1(actual: list[str], expected: list[str]) -> float:
    if actual == expected:
        return 1.0
    return 2 * (Counter(actual) & Counter(expected)).total() / (len(actual) + len(expected))


def _compute_token_accuracy(actual: Sequence[Sequence[str]], expected: Sequence[Sequence[Sequence[str]]]) -> float:
    """Returns the percentage of the tokens of each row's best reference that `actual` has at the same position."""
    match_count = token_count = 0
    for tokens, group in zip(actual, expected, strict=True):
        counts = [(sum(map(operator.eq, tokens, reference)), len(reference)) for reference in group]
        matches, length = max(counts, key=lambda pair: pair[0] / max(pair[1], 1))
        match_count, token_count = match_count + matches, token_count + length
    return 100 * match_count / max(token_count, 1)


def _get_single_references(references: References, metric: str) -> list[str]:
    groups = group_references(references)
    if any(len(group) > 1 for group in groups):
        raise ValueError(f"--metric {metric} takes one reference for each row")
    return [reference for (reference,) in groups]
