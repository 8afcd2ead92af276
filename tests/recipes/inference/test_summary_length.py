"""The length options limit a document's whole summary, and a long document's chunks are returned."""

import csv
import itertools
import json
import re

import pyarrow.parquet
import pytest

from summ_ops.recipes import Summarizer, Summary
from summ_ops.recipes.inference import chunking
from summ_ops.recipes.subwords import SubwordTokenizer
from summ_ops.recipes.tokenization.word_tokenizer import CopyTokenizer
from tests.checkpoints.make import ROOT

WORD_MODEL = ROOT / "format-1" / "pointer-generator"
MEETING = " ".join(f"Item{number} was discussed by the whole team at length." for number in range(400))  # 4,000 tokens


class LeadGenerator:
    """Summarizes a text as its first 10 words, within the length limits."""

    max_target_tokens = 50

    def __init__(self, generation_config):
        self.generation_config = generation_config.replace(min_new_tokens=8, max_new_tokens=20)
        self.calls = []

    def get_source_limits(self, max_new_tokens):
        return 100, 100

    def resolve_generation_config(self, **options):
        return self.generation_config.apply_call_options(options, 1)

    def generate_batch(self, encodings, config, knowledge):
        assert all(len(source.ids) <= 100 for source in encodings)
        assert config.max_new_tokens <= self.max_target_tokens
        self.calls += [(len(source.ids), config.min_new_tokens) for source in encodings]
        length = min(max(10, config.min_new_tokens), config.max_new_tokens)
        others = (Summary("other", 0, "stop"),) * (config.num_return_sequences - 1)
        return [Summary(" ".join(source.words[:length]), 0, "stop", -1.0, others) for source in encodings]


@pytest.fixture
def summarizer():
    summarizer = Summarizer.from_pretrained(WORD_MODEL, device="cpu")
    summarizer._generator = LeadGenerator(summarizer.model.generation_config)
    return summarizer


@pytest.mark.parametrize(
    ("options", "minimum", "maximum"),
    [
        ({}, 90, 120),
        ({"max_new_tokens": 7}, 7, 7),
        ({"max_new_tokens": 200}, 150, 200),
        ({"max_new_tokens": 2_000}, 400, 400),
        ({"summary_ratio": 0.04}, 120, 160),
        ({"summary_ratio": 0.04, "max_new_tokens": 40}, 30, 40),
        ({"min_new_tokens": 45, "max_new_tokens": 50}, 45, 50),
    ],
    ids=str,
)
def test_options_set_the_length_of_the_whole_summary(summarizer, options, minimum, maximum):
    (summary,) = summarizer.summarize(MEETING, **options)
    assert minimum <= len(summary.text.split()) <= maximum
    assert (summary.tokens_read, len(summary.chunks)) == (4_000, 40)


def test_summary_covers_the_whole_document_in_order(summarizer):
    (summary,) = summarizer.summarize(MEETING, max_new_tokens=120, num_return_sequences=2)
    assert re.findall(r"item(\d+)", summary.text) == [str(number) for number in range(0, 400, 40)]
    assert summary.alternatives[0].text == " ".join(["other"] * 10)


def test_document_just_over_the_limit_gets_one_summary(summarizer):
    (summary,) = summarizer.summarize(MEETING[:800])
    assert (len(summary.chunks), len(summary.text.split())) == (2, 10)


def test_ratio_limits_each_document_by_its_own_length(summarizer):
    summaries = summarizer.summarize(["word " * 20, "word " * 80, ""], summary_ratio=0.1)
    assert [(len(summary.text.split()), summary.chunks) for summary in summaries] == [(2, ()), (8, ()), (0, ())]


def test_ratio_of_a_book_counts_its_chapters(summarizer):
    (summary,) = summarizer.stream_books([["word " * 100] * 20], summary_ratio=0.03)
    assert (len(summary.text.split()), summary.chunks) == (20, ())


@pytest.mark.parametrize("ratio", [0, 1.5, float("nan"), True, "0.1"])
def test_invalid_ratio_is_rejected(summarizer, ratio):
    with pytest.raises(ValueError, match="summary_ratio must be above 0 and at most 1"):
        summarizer.summarize([], summary_ratio=ratio)


def test_saved_minimum_never_exceeds_a_source(summarizer):
    texts = ["word " * 3, "word " * 50, "word " * 7, "word " * 8]
    summarizer.summarize(texts)
    assert sorted(summarizer._generator.calls) == [(3, 0), (7, 0), (8, 8), (50, 8)]
    summarizer._generator.calls.clear()
    summarizer.summarize(texts, min_new_tokens=8)
    assert {minimum for _, minimum in summarizer._generator.calls} == {8}


def test_saved_minimum_never_exceeds_a_short_last_chunk(summarizer):
    summarizer._generator.generation_config.min_new_tokens = 4
    summarizer.summarize("word " * 14 + "end. Thanks.", max_source_tokens=16)
    assert summarizer._generator.calls[:2] == [(16, 4), (2, 0)]


@pytest.mark.parametrize("unit", ["Zork won the race.  It rained!\n", "北京下雨了", "x" * 300 + " "], ids=len)
def test_chunks_partition_the_text_one_window_at_a_time(unit, monkeypatch):
    monkeypatch.setattr(chunking, "_WINDOW_CHARACTERS", 200)
    text = "\n " + unit * (3_000 // len(unit))
    for tokenizer in CopyTokenizer([]), SubwordTokenizer.from_pretrained(ROOT / "format-1" / "bart"):
        chunks = list(chunking.iterate_chunks(tokenizer, text, 40))
        assert all(first.end <= second.start for first, second in itertools.pairwise(chunks))
        assert "".join("".join(text[start:end].split()) for start, end, _ in chunks) == "".join(text.split())
        assert all(len(source.ids) <= 40 for _, _, source in chunks)
    (whole,) = tokenizer.encode([text])
    assert [token for _, _, source in chunks for token in source.ids[1:-1]] == whole.ids[1:-1]
    assert all(tokenizer.decode(source.ids) == text[start:end] for start, end, source in chunks)


def test_huge_document_is_never_encoded_whole(summarizer, monkeypatch):
    monkeypatch.setattr(chunking, "_WINDOW_CHARACTERS", 5_000)
    monkeypatch.setattr("summ_ops.recipes.inference.summarizer._MAX_PENDING_TOKENS", 1_000)
    encode, encoded_lengths, pending_counts = CopyTokenizer.encode, [], []

    def record_lengths(self, texts):
        encoded_lengths.extend(map(len, texts))
        pending_counts.append(len(summarizer._generator.calls))
        return encode(self, texts)

    monkeypatch.setattr(CopyTokenizer, "encode", record_lengths)
    (summary,) = summarizer.summarize(" ".join([MEETING] * 4))
    assert summary.tokens_read == 16_000
    assert max(encoded_lengths) <= 16_384
    assert len(set(pending_counts)) > 10  # searches run between the windows


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_command_writes_the_chunks(run_cli_checked, write_jsonl, tmp_path, suffix):
    text, output = "Zork won the race today. " * 3 + "Rain is due there soon. " * 3, tmp_path / f"output{suffix}"
    rows = write_jsonl([{"source": "Zork won."}, {"source": text}])
    options = "--max-source-tokens", 18, "--min-new-tokens", 0, "--summary-ratio", 0.5
    run_cli_checked("summarize", WORD_MODEL, rows, "--output", output, *options)
    if suffix == ".parquet":
        short, long = (row["chunks"] for row in pyarrow.parquet.read_table(output).to_pylist())
    elif suffix == ".csv":
        short, long = (row["chunks"] for row in csv.DictReader(output.read_text("utf-8-sig").splitlines()))
        long = json.loads(long)
    else:
        short, long = (json.loads(line).get("chunks") for line in output.read_text().splitlines())
    chunks = [text[chunk["start"] : chunk["end"]] for chunk in long]
    assert not short
    assert chunks == [" ".join(["Zork won the race today."] * 3), " ".join(["Rain is due there soon."] * 3)]
    expected = Summarizer.from_pretrained(WORD_MODEL).summarize(chunks, min_new_tokens=0, max_new_tokens=4)
    assert [chunk["summary"] for chunk in long] == [summary.text for summary in expected]


def test_ranges_index_the_text_of_a_file(summarizer, tmp_path):
    path = tmp_path / "meeting.txt"
    path.write_bytes(b"\r\n  " + MEETING[:800].replace(". ", ".\r\n").encode())
    with path.open() as stream:
        for summary in summarizer.summarize([path, stream]):
            starts = [path.read_text()[chunk.start :].split()[0].lower() for chunk in summary.chunks]
            assert starts == [chunk.text.split()[0] for chunk in summary.chunks] == ["item0", "item8"]


def test_explain_shows_each_part(run_cli_checked, tmp_path):
    options = "--max-source-tokens", 18, "--max-new-tokens", 100, "--html", tmp_path / "page.html"
    run_cli_checked("explain", WORD_MODEL, "--text", "Zork won the race today. " * 6, *options)
    page = (tmp_path / "page.html").read_text()
    assert re.findall(r"part \d of \d", page) == ["part 1 of 2", "part 2 of 2"]
    assert "1 document" in page
    assert "Only the first" not in page
