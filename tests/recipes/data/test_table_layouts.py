"""Headers, Parquet shards, stories, and cells that hold lists."""

import csv
import datetime
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from summ_ops.recipes.data.documents import convert_to_rows
from summ_ops.recipes.data.formats import ReadOptions
from summ_ops.recipes.data.pairs import Pairs, extract_pairs, read_labeled_rows
from summ_ops.recipes.data.rows import parse_rows, read_rows
from summ_ops.recipes.tokenization.sentence_splitting import split_sentences
from tests.checkpoints.make import ROOT

MODEL = ROOT / "format-1" / "pointer-generator"
STORY = "Cats sleep all day.\n\nDogs bark.\n\n@highlight\n\nCats sleep\n\n@highlight\n\nDogs\nbark\n"


def parse_table(text, column="text", format="csv", **options):
    return [row.fields for row in parse_rows(io.BytesIO(text.encode()), "a", ReadOptions(column, format, **options))]


def read_pairs(path, **options):
    rows = read_labeled_rows(path, ReadOptions(other_columns=(), **options), "target", None, "--target-file")
    return [pair.texts for pair in extract_pairs(rows, "source", "target")]


@pytest.mark.parametrize(
    "text",
    [
        'text\n"First line.\nSound, text, and video."\nLast.\n',
        "text\nfirst;text\nsecond;third\n",
        '"row\nnumber",text\n1,a\n',
        'text,"notes, if any"\n  a,  b\n',
        "id, text\n1,  a\n",
        "id,text\n1,text\n2,b\n",
    ],
)
def test_valid_csv_is_read_as_the_standard_library_does(text):
    assert parse_table(text) == list(csv.DictReader(io.StringIO(text)))


CELLS = st.lists(st.sampled_from(["text", " ", ",", ";", '"', "\n", "\t", "|"]), max_size=4).map("".join)


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(CELLS, st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=3))
def test_any_csv_round_trips(title, records):
    header, stream = [f"id{title}", "text"], io.StringIO()
    records = [(f"{first}.", second) for first, second in records]
    csv.writer(stream).writerows([header, *records])
    assert parse_table(stream.getvalue()) == [dict(zip(header, record, strict=True)) for record in records]


def test_column_name_may_span_lines_and_a_quote_may_follow_a_space():
    assert parse_table('id,"body\ntext"\n1,a\n', "body text") == [{"id": "1", "body\ntext": "a"}]
    rows = parse_table('id, "text"\n1, "a,\n""b"""\n2, "c"\n')
    assert rows == [{"id": "1", "text": 'a,\n"b"'}, {"id": "2", "text": "c"}]


@pytest.mark.parametrize("title", ["Text\n", "Text,\n", "text\n\n"])
def test_title_may_be_the_name_of_a_column(title):
    assert parse_table(title + "id,text\n1,a\n") == [{"id": "1", "text": "a"}]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_columns_are_numbered_without_a_header(delimiter):
    text = '"a, b"|1\nc|2\n'.replace("|", delimiter)
    for preamble in "", f"sep={delimiter}\n":
        assert parse_table(preamble + text, has_header=False) == [{"1": "a, b", "2": "1"}, {"1": "c", "2": "2"}]
    with pytest.raises(ValueError, match="--no-header"):
        parse_table(text, "2")


@pytest.mark.slow
def test_every_command_reads_a_table_without_a_header(run_cli, run_cli_checked, tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text("Zork won the race\tZork won\tZork lost\n")
    assert "--no-header" in run_cli("summarize", MODEL, path).stderr
    assert (
        json.loads(run_cli_checked("summarize", MODEL, path, "--no-header", "--source", 2).stdout)["tokens_read"] == 2
    )
    scores = run_cli_checked("evaluate", path, "--no-header", "--prediction", 3, "--json").stdout
    assert json.loads(scores)["rouge1"] == 50
    run_cli_checked("explain", MODEL, path, "--no-header", "--html", tmp_path / "a.html")
    assert "line 1" in (tmp_path / "a.html").read_text()
    options = "--no-header", "--target", 2, "--target", 3, "--max-steps", 1, "--hidden-size", 8
    assert "2 rows" in run_cli_checked("train", "seq2seq", path, "--out", tmp_path / "model", *options).stderr


def test_directory_of_parquet_shards(tmp_path, capsys):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    invalid_text = arrow.array([b"\xff"]).view(arrow.string())  # decoding it would raise
    for number in range(2):
        table = arrow.table({"Source": [f"s{number}"], "target": [f"t{number}"], "unused": invalid_text})
        parquet.write_table(table, tmp_path / f"part-{number}.parquet")
    parquet.write_table(table.slice(0, 0), tmp_path / "empty.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert read_pairs(tmp_path, format="parquet") == [("s0", "t0"), ("s1", "t1")]
    (tmp_path / "README.md").write_text("A data set.")
    assert read_pairs(tmp_path) == [("s0", "t0"), ("s1", "t1")]
    assert "Skipped 1 file without targets" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"empty\.parquet has no rows"):
        read_pairs(tmp_path / "empty.parquet")
    parquet.write_table(table.select(["unused"]), tmp_path / "other.parquet")
    with pytest.raises(ValueError, match="no column 'source'; the row has 'unused'"):
        read_pairs(tmp_path / "other.parquet")


def test_parquet_times_outside_the_range_of_python_are_passed_through(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {
        "precise": arrow.array([1, None], arrow.timestamp("ns")),
        "late": arrow.array([253_402_300_800_000, 0], arrow.timestamp("ms")),
        "nested": arrow.array([[{"day": 2_932_897}], []], arrow.list_(arrow.struct({"day": arrow.date32()}))),
    }
    parquet.write_table(arrow.table(columns), tmp_path / "a.parquet")
    first, second = (row.fields for row in read_rows(tmp_path / "a.parquet"))
    assert str(first.pop("precise")) == "1970-01-01 00:00:00.000000001"
    assert first == {"late": "10000-01-01 00:00:00.000", "nested": [{"day": "10000-01-01"}]}
    assert second == {"precise": None, "late": datetime.datetime.fromisoformat("1970-01-01"), "nested": []}


def test_story_is_an_article_and_its_highlights(run_cli_checked, tmp_path):
    (tmp_path / "a.story").write_text(STORY, newline="\r\n")
    (tmp_path / "b.story").write_text("No highlights.")
    assert read_pairs(tmp_path) == [("Cats sleep all day.\n\nDogs bark.", "Cats sleep\nDogs bark")]
    row = json.loads(run_cli_checked("summarize", MODEL, tmp_path / "a.story").stdout)
    assert (row["file"], row["tokens_read"]) == (str(tmp_path / "a.story"), 8)
    result = run_cli_checked("evaluate", tmp_path, "--model", MODEL, "--json")
    assert json.loads(result.stdout)["lead"]["rouge1"] == 80
    assert f"Skipped 1 row with an empty 'target': {tmp_path / 'b.story'}" in result.stderr


def test_each_item_of_a_source_list_is_a_sentence():
    turns = ["hello there", "First turn.", "second turn"]
    for row in convert_to_rows([{"source": [*turns, None, " "]}, turns], "source"):
        assert list(split_sentences(row.get_text("source", ""))) == turns
    with pytest.raises(ValueError, match="must be a string, not 7"):
        next(convert_to_rows({"source": ["a", 7]}, "source")).get_text("source", "")


def test_each_reference_is_a_training_pair(write_jsonl):
    rows = [(["A.", "B."], ["x", "", "y", "x"]), ("C.", "z")]
    expected = [("A.\n\nB.", "x"), ("A.\n\nB.", "y"), ("C.", "z")]
    assert read_pairs(write_jsonl(rows)) == [pair.texts for pair in Pairs(rows)] == expected


def test_training_reports_the_share_of_unknown_target_tokens(run_cli_checked, write_jsonl, tmp_path):
    rows = write_jsonl([(f"name{i} won", f"name{i} a{i} b{i} c{i}") for i in range(4)])
    (tmp_path / "a.toml").write_text('target = ["target"]\nmax-steps = 1\nhidden-size = 8')
    result = run_cli_checked("train", "copynet", rows, "--out", tmp_path / "model", "--config", tmp_path / "a.toml")
    assert "75.0% of the target tokens are unknown" in result.stderr


def test_parquet_columns_with_one_name_are_rejected_only_if_used(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path, columns = tmp_path / "rows.parquet", [["a"], ["b"], ["c"], ["d"]]
    parquet.write_table(pyarrow.table(columns, ["source", "target", "note", "note"]), path)
    assert read_pairs(path) == [("a", "b")]
    parquet.write_table(pyarrow.table(columns, ["source", "target", "note", "source"]), path)
    with pytest.raises(ValueError, match=r"rows\.parquet: two columns are named 'source'"):
        read_pairs(path)


def test_rows_above_a_cell_that_names_the_column_are_not_skipped():
    with pytest.raises(ValueError, match=r"line 2 looks like the header.*--no-header"):
        parse_table("1,first\n2,text\n3,last\n")


def test_metadata_beside_parquet_shards_is_not_read_as_parquet(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"source": ["a"], "target": ["b"]}), tmp_path / "part-0")
    for name in "_SUCCESS", "README.md", "dataset_info.json":
        (tmp_path / name).write_text("{}")
    assert read_pairs(tmp_path, format="parquet") == [("a", "b")]
