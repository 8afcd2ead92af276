"""An input over a size limit raises an error that names the limit."""

import json

import pytest

from summ_ops.recipes.data import documents
from summ_ops.recipes.data.formats import ReadOptions
from summ_ops.recipes.data.rows import read_rows
from summ_ops.recipes.demo.copying import generate_pairs
from summ_ops.recipes.evaluation.rouge import compute_rouge
from summ_ops.recipes.utils import size_limits

MAX_CHARACTERS = 200_000
FILES = {
    "a.jsonl": lambda text: json.dumps({"source": text}) + "\n",
    "a.json": lambda text: json.dumps([{"source": text}]),
    "a.csv": lambda text: f'source\n"{text}"\n',
    "a.source": lambda text: text.replace("\n", " ") + "\n",
    "a.txt": lambda text: text,
}


@pytest.fixture
def small_size_limits(monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_CHARACTERS", MAX_CHARACTERS)


@pytest.mark.usefixtures("small_size_limits")
@pytest.mark.parametrize("name", FILES)
def test_text_length_limit(tmp_path, name):
    def read_texts(line_count):
        (tmp_path / name).write_text(FILES[name](("x" * 99 + "\n") * line_count + "."))
        return [row.get_text("source", "") for row in documents.read_file(tmp_path / name, ReadOptions())]

    assert list(map(len, read_texts(1_900))) == [190_001]
    with pytest.raises(ValueError, match=rf"{name}.* at most 200,000 characters"):
        read_texts(6_000)


@pytest.mark.usefixtures("small_size_limits")
def test_long_line_is_rejected_before_it_is_fully_read(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b"{}\n" + b"x" * 2 * MAX_CHARACTERS + b"\xff")
    with pytest.raises(ValueError, match="line 2: a line can hold at most"):
        list(read_rows(tmp_path / "a.jsonl"))


@pytest.mark.usefixtures("small_size_limits")
def test_chunked_reading_has_no_line_length_limit(tmp_path):
    (tmp_path / "a.txt").write_text("word " * MAX_CHARACTERS)
    chunks = [
        row.get_text("source", "") for row in documents.read_file(tmp_path / "a.txt", ReadOptions(), chunk_length=1_000)
    ]
    assert " ".join(chunks) == ("word " * MAX_CHARACTERS).strip()


@pytest.mark.parametrize(("option", "size"), [("--num-beams", 4_097), ("--max-new-tokens", 100_001)])
def test_search_option_limits(run_cli, copying_model, option, size):
    result = run_cli("summarize", copying_model, "--text", "a b", option, size)
    assert (result.exit_code, f"{option[2:].replace('-', '_')} can be at most" in result.stderr) == (1, True)


def test_unchunked_document_limit(run_cli, copying_model, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_UNCHUNKED_TOKENS", 99)
    arguments = "summarize", copying_model, "--text", "On Monday, Zork won. " * 20
    assert "a document has over 99 tokens" in run_cli(*arguments).stderr
    assert json.loads(run_cli(*arguments, "--max-source-tokens", 99).stdout)["tokens_read"] == 120


@pytest.mark.parametrize("option", ["--vocab-size", "--hidden-size", "--layers"])
def test_model_size_limits(run_cli, write_jsonl, tmp_path, option):
    result = run_cli("train", "bart", write_jsonl(generate_pairs(20)), "--out", tmp_path / "model", option, 10**12)
    assert (result.exit_code, f"{option} can be at most" in result.stderr) == (1, True)


def test_point_count_limit(run_cli, write_jsonl):
    assert "--points can be at most 10,000" in run_cli("problems", "convex-hull", "--points", 10_001).stderr
    rows = write_jsonl([("0 1 " * 10_001, "1 2 1")])
    result = run_cli("evaluate", rows, "--prediction", "target", "--metric", "convex-hull")
    assert "row 1: the number of points can be at most 10,000" in result.stderr


def test_rouge_word_pair_limit():
    assert compute_rouge(["a" * 20_000], ["a" * 20_000])["rougeL"] == 100
    with pytest.raises(ValueError, match=r"row 2: .* at most 100,000,000"):
        compute_rouge(["a", "a " * 10_001], ["a", "b " * 10_000])
