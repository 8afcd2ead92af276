"""Compares predictions with a lead baseline and the references, by ROUGE, length, repetition and novelty."""

import functools
import importlib.metadata
import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from summ_ops.recipes.evaluation import rouge
from summ_ops.recipes.evaluation.references import References, group_references, replace_sentence_tags
from summ_ops.recipes.tokenization.sentence_splitting import split_sentences
from summ_ops.recipes.tokenization.word_splitting import list_ngrams
from summ_ops.recipes.utils import size_limits

_NGRAM_SIZES = 1, 2, 3, 4
_MAX_LEAD_SENTENCE_WORDS = 250  # a text without punctuation, such as a transcript, is a single sentence


def compare_summaries(
    sources: Sequence[str],
    predictions: Sequence[str],
    references: References,
    *,
    words: rouge.WordMode | None = None,
    stem: bool = True,
    sentences: rouge.SentenceMode | None = None,
    lead: int | None = None,
) -> dict[str, Any]:
    """Returns the predictions' metrics, with those of "lead" and "references" and the "settings" as nested dicts.

    If `sources` is empty, the lead baseline and the novelty metrics are omitted.

    Args:
        lead: The number of sentences in the baseline. The default is the references' median.
    """
    sources, predictions = (list(map(replace_sentence_tags, texts)) for texts in (sources, predictions))
    groups = group_references(references, remove_tags=True)
    all_references = list(itertools.chain.from_iterable(groups))
    words = words or rouge.detect_word_mode(all_references, predictions + sources)
    tokenizer = rouge.RougeTokenizer(words, stem=stem)
    rouge.check_word_pairs(predictions, groups, tokenizer)
    columns = {"predictions": predictions, "references": all_references}
    modes = {name: sentences or rouge.detect_sentence_mode(texts) for name, texts in columns.items()}
    settings = {"rouge_score": importlib.metadata.version("rouge-score"), "words": words, "stem": stem}
    settings["sentences"] = modes
    predictions = rouge.format_sentence_lines(predictions, modes["predictions"])
    groups = [rouge.format_sentence_lines(group, modes["references"]) for group in groups]
    source_words = [" ".join(tokenizer.iterate_words(source)) for source in sources]

    def score_summaries(texts: Sequence[str]) -> dict[str, Any]:
        ngram_statistics = _compute_ngram_statistics(list(map(tokenizer.split_words, texts)), source_words)
        return rouge.compute_rouge(texts, groups, tokenizer, "lines") | ngram_statistics

    scores = score_summaries(predictions)
    if sources:
        sentence_counts = (len(_split_lines(text)) for group in groups for text in group)
        settings["lead"] = count = lead or statistics.median_high(sentence_counts)
        leads = (extract_lead(source, count) for source in sources)
        scores["lead"] = score_summaries(list(map(functools.partial(_bound_lead, tokenizer), leads, groups)))
    reference_sources = [text for text, group in zip(source_words, groups, strict=False) for _ in group]
    reference_statistics = _compute_ngram_statistics(
        list(map(tokenizer.split_words, all_references)), reference_sources
    )
    return scores | {"references": reference_statistics, "settings": settings}


def extract_lead(source: str, count: int) -> str:
    """Returns the first `count` sentences, one per line, or the first lines if `source` has no sentence boundary."""
    sentences = list(itertools.islice(split_sentences(source), min(count, len(source)) + 1))
    return "\n".join((sentences if len(sentences) > 1 else _split_lines(source))[:count])


def _bound_lead(tokenizer: rouge.RougeTokenizer, lead: str, references: Sequence[str]) -> str:
    """Truncates each sentence to `_MAX_LEAD_SENTENCE_WORDS`, and the whole to what ROUGE-L can compare."""
    remaining_count = size_limits.MAX_WORD_PAIRS // max(1, *map(tokenizer.count_words, references))
    lines = []
    for sentence in lead.split("\n"):
        words = list(
            itertools.islice(tokenizer.iterate_words(sentence), min(_MAX_LEAD_SENTENCE_WORDS, remaining_count))
        )
        remaining_count -= len(words)
        lines.append(" ".join(words))
    return "\n".join(lines)


def _compute_ngram_statistics(summaries: Sequence[Sequence[str]], sources: Sequence[str]) -> dict[str, float | None]:
    """Returns the mean length, and the percentages of n-grams repeated in their summary or absent from their source.

    Args:
        sources: The words of each source, joined by spaces.
    """
    repeated, novel = {}, {}
    copied = [_count_copied_ngrams(words, source.split(" ")) for words, source in zip(summaries, sources, strict=False)]
    for index, size in enumerate(_NGRAM_SIZES):
        rows = [list_ngrams(words, size) for words in summaries]
        total = sum(map(len, rows))
        repeated[f"repeated{size}"] = _compute_percentage(total - sum(len(set(row)) for row in rows), total)
        if sources:
            novel[f"novel{size}"] = _compute_percentage(total - sum(counts[index] for counts in copied), total)
    return {"words": statistics.fmean(map(len, summaries)), **repeated, **novel}


def _count_copied_ngrams(summary: Sequence[str], source: list[str]) -> list[int]:
    """Returns a count for each size. Only the source positions that matched a shorter n-gram are examined."""
    counts, starts = [], list(itertools.compress(itertools.count(), map(set(summary).__contains__, source)))
    for size in _NGRAM_SIZES:
        summary_ngrams, source_ngrams = list_ngrams(summary, size), [tuple(source[i : i + size]) for i in starts]
        shared = set(summary_ngrams).intersection(source_ngrams)
        counts.append(sum(map(shared.__contains__, summary_ngrams)))
        starts = list(itertools.compress(starts, map(shared.__contains__, source_ngrams)))
    return counts


def _compute_percentage(count: int, total: int) -> float | None:
    return 100 * count / total if total else None


def _split_lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line.strip()]
