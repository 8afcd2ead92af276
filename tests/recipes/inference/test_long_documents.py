"""Chunks report their length limit, and the excess of a long text is never tokenized."""

import io
import itertools

import pytest

from summ_ops.recipes import Summarizer, Summary
from summ_ops.recipes.data.documents import convert_to_rows
from summ_ops.recipes.subwords import SubwordTokenizer
from summ_ops.recipes.tokenization.word_splitting import split_words
from summ_ops.recipes.tokenization.word_tokenizer import CopyTokenizer
from summ_ops.recipes.utils import size_limits
from tests.checkpoints.make import ROOT

LONG_TEXT = "Zork won the race. " * 200_000


class FirstWordGenerator:
    """Summarizes a text as its first word, and reports "length" if the text contains "endless"."""

    max_target_tokens = None

    def get_source_limits(self, max_new_tokens):
        return 16, 16

    def __init__(self, generation_config):
        self.generation_config = generation_config

    def resolve_generation_config(self, **options):
        return self.generation_config.replace(**options)

    def generate_batch(self, encodings, config, knowledge):
        reasons = ["length" if "endless" in source.words else "stop" for source in encodings]
        return [
            Summary(source.words[0], 0, reason, alternatives=(Summary("other", 0, reason),))
            for source, reason in zip(encodings, reasons, strict=True)
        ]


@pytest.fixture
def summarizer():
    return Summarizer.from_pretrained(ROOT / "format-1" / "pointer-generator", device="cpu")


@pytest.fixture
def encoded_lengths(monkeypatch):
    lengths, encode = [], CopyTokenizer.encode

    def record_lengths(self, texts):
        lengths.extend(map(len, texts))
        return encode(self, texts)

    monkeypatch.setattr(CopyTokenizer, "encode", record_lengths)
    return lengths


def test_length_limit_of_a_chunk_or_chapter_is_reported(summarizer):
    summarizer._generator = FirstWordGenerator(summarizer.model.generation_config)
    complete, cut = "Rain is due. " * 100, "Rain is endless. " + "Rain is due. " * 100  # two rounds of chunks
    for results in summarizer.summarize([complete, cut]), summarizer.stream_books([[complete], ["Sun.", cut]]):
        reasons = [(result.finish_reason, result.alternatives[0].finish_reason) for result in results]
        assert reasons == [("stop", "stop"), ("length", "length")]


def test_document_over_the_limit_is_rejected_before_it_is_tokenized(summarizer, encoded_lengths, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_UNCHUNKED_TOKENS", 10_000)
    with pytest.raises(ValueError, match=r"a document has over 10,000 tokens.*--max-source-tokens"):
        summarizer.summarize(LONG_TEXT)
    assert sum(encoded_lengths) < 70_000


def test_knowledge_has_the_same_limit(encoded_lengths, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_UNCHUNKED_TOKENS", 10_000)
    summarizer = Summarizer.from_pretrained(ROOT / "format-1" / "ms-pointer", device="cpu")
    with pytest.raises(ValueError, match="a knowledge text has over 10,000 tokens"):
        summarizer.summarize({"source": "Zork won", "knowledge": LONG_TEXT})
    assert sum(encoded_lengths) < 70_000


def test_truncation_tokenizes_only_a_prefix(summarizer, encoded_lengths):
    options = {"max_source_tokens": 20, "truncate": True, "max_new_tokens": 4}
    assert summarizer.summarize(LONG_TEXT, **options) == summarizer.summarize(LONG_TEXT[:200], **options)
    assert sum(encoded_lengths) < 70_000


def test_training_splits_only_a_prefix():
    (source,) = split_words([LONG_TEXT], max_words=400)
    assert 400 < len(source.words) < 10_000


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["Zork won the race. ", "北京下雨", "x" * 999 + " "], ids=["words", "chinese", "long"])
def test_truncated_text_starts_with_the_same_tokens(unit):
    text = "".join(itertools.islice(itertools.cycle(unit), 70_000))
    for tokenizer in CopyTokenizer([]), SubwordTokenizer.from_pretrained(ROOT / "format-1" / "bart"):
        whole, prefix = tokenizer.encode([text, tokenizer.truncate_text(text, 5_000)])
        assert prefix.ids[:5_001] == whole.ids[:5_001]
        assert tokenizer.truncate_text(text, len(whole.ids)) == text


def test_open_file_is_read_only_up_to_the_limit(monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_CHARACTERS", 100)
    stream = io.StringIO("x" * 1_000)
    with pytest.raises(ValueError, match="document 1: a document can hold at most 100 characters"):
        next(convert_to_rows(stream, "source"))
    assert stream.tell() == 101
