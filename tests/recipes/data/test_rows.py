import csv
import datetime
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from summ_ops.recipes.data.formats import ReadOptions, json_rows
from summ_ops.recipes.data.output_writer import write_rows
from summ_ops.recipes.data.pairs import Pairs, extract_pairs, read_labeled_rows
from summ_ops.recipes.data.rows import parse_rows, read_rows

PAIRS = [('甲说："好"，a\u2028b; c, d\ne', "北京"), ("NA", "007"), ("长" * 140_000, "=1+1")]
ROWS = [{"source": source, "target": target} for source, target in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
VALID_LINES = b'{"source": "a", "target": "b"}\n{"source": "c", "target": "d"}\n'


def format_table(delimiter=",", header=("source", "target"), rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def read_pairs(tmp_path, name, content, target_file=None, **options):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    rows = read_labeled_rows(path, ReadOptions(**options), "target", target_file, "--target-file")
    return [pair.texts for pair in extract_pairs(rows, "source", "target")]


FILES = {
    "plain.jsonl": LINES,
    "blank.jsonl": "\n" + LINES.replace("\n", "\n  \n"),
    "unended.ndjson": LINES.rstrip(),
    "capitals.jsonl": LINES.replace('"source"', '"Source"'),
    "lines.json": LINES,
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "commas.csv": format_table(),
    "semicolons.CSV": format_table(";"),
    "quoted.csv": format_table(quoting=csv.QUOTE_ALL),
    "tabs.csv": format_table("\t"),
    "tabs.tsv": format_table("\t"),
    "capitals.csv": format_table(header=(" SOURCE", "Target ")),
    "title.csv": '"Headlines, by source",\nTarget\n\n' + format_table(),
    "export.csv": "Export: source, target, date\n" + format_table(),
    "hint.csv": "sep=;\n" + format_table(";"),
    "blank.csv": format_table(rows=[PAIRS[0], (), ("", ""), *PAIRS[1:], (" ", "")]) + "\n",
    "index.csv": format_table(header=("", "source", "target", ""), rows=[(7, *pair, "") for pair in PAIRS]),
    "joined.csv": format_table(rows=PAIRS[:1]) + "\ufeff" + format_table(rows=PAIRS[1:]),
}


@pytest.mark.parametrize("name", FILES)
def test_table_formats_encodings_and_line_endings(tmp_path, name):
    text = FILES[name]
    assert read_pairs(tmp_path, name, text) == PAIRS
    assert read_pairs(tmp_path, name, text.replace("\n", "\r\n").encode("utf-8-sig")) == PAIRS
    assert read_pairs(tmp_path, name, text.replace("\n", "\r")) == PAIRS
    assert read_pairs(tmp_path, name + ".gz", gzip.compress(text.encode(), 1)) == PAIRS
    for encoding in ("gb18030", "utf-16"):
        assert read_pairs(tmp_path, name, text.encode(encoding), encoding=encoding) == PAIRS


def test_parquet(tmp_path, capsys):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    stream, day = io.BytesIO(), datetime.date(2024, 2, 29)
    rows = [row | {"day": day} for row in [*ROWS, {"source": None, "target": "x"}]]
    parquet.write_table(arrow.Table.from_pylist(rows), stream, row_group_size=2)
    content = stream.getvalue()
    assert (
        read_pairs(tmp_path, "a.parquet", content)
        == read_pairs(tmp_path, "a.parquet.gz", gzip.compress(content))
        == PAIRS
    )
    assert "row 4" in capsys.readouterr().err
    write_rows((row.fields for row in read_rows(tmp_path / "a.parquet")), tmp_path / "out.jsonl")
    assert next(read_rows(tmp_path / "out.jsonl")).fields["day"] == "2024-02-29"
    with pytest.raises(ValueError, match=r"a\.parquet: invalid or truncated Parquet file"):
        read_pairs(tmp_path, "a.parquet", content[:-9])


def test_paired_text_files(tmp_path, capsys):
    (tmp_path / "train.target").write_bytes("\ufeff甲\r\nx\r\nNA\r\n\r\n".encode())
    sources, expected = '"a", b\u2028c\n\n007', [('"a", b\u2028c', "甲"), ("007", "NA")]
    assert read_pairs(tmp_path, "train.source", sources) == expected
    assert "empty 'source' or 'target': line 2" in capsys.readouterr().err
    for name in ("a.txt", "train.de"):
        assert read_pairs(tmp_path, name, sources, tmp_path / "train.target") == expected
    with pytest.raises(ValueError, match=r"train\.source ends before .*train\.target, line 3"):
        read_pairs(tmp_path, "train.source", "a\nb\n")
    with pytest.raises(ValueError, match=r"train\.target ends before .*train\.source, line 5"):
        read_pairs(tmp_path, "train.source", "a\n" * 5)


def test_lone_carriage_return_does_not_misalign_pairs(tmp_path):
    (tmp_path / "a.target").write_bytes(b"A\rB\rC\r")
    assert read_pairs(tmp_path, "a.source", "a\ra\nb\nc") == [("a\ra", "A"), ("b", "B"), ("c", "C")]


@pytest.mark.parametrize("encoding", ["gb18030", "cp1252"])
def test_utf_8_bom_rejects_other_encodings(tmp_path, encoding):
    with pytest.raises(ValueError, match="marked as UTF-8"):
        read_pairs(tmp_path, "a.csv", "id,source,target\n1,文字,文字\n".encode("utf-8-sig"), encoding=encoding)


def test_subword_sample_is_smaller_for_unspaced_scripts(monkeypatch):
    monkeypatch.setattr("summ_ops.recipes.data.pairs.MAX_UNSPACED_SAMPLE_CHARACTERS", 300)
    row_counts = [len(list(Pairs([(text,)] * 100).sample_subword_texts())) for text in ("文" * 30, "ab " * 10)]
    assert row_counts == [10, 100]


def test_raw_tsv_retains_quotes(tmp_path):
    text = 'source\ttarget\n"Yes" he said\t"Yes\n'
    assert read_pairs(tmp_path, "a.tsv", text, format="raw-tsv") == [('"Yes" he said', '"Yes')]


def test_single_column_allows_delimiters_and_empty_cells(tmp_path):
    (tmp_path / "a.csv").write_text('Source\na, b; c\n""\n\n"d\ne"\n')
    rows = read_rows(tmp_path / "a.csv")
    assert [(row.line, row.get_text("source", "")) for row in rows] == [(2, "a, b; c"), (3, ""), (5, "d\ne")]


def test_nested_column_and_nan(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"outputs": {"ours": "a"}, "b.c": "d", "e": NaN}')
    (row,) = read_rows(tmp_path / "a.jsonl")
    assert [row.get_text(column, "") for column in ("outputs.ours", "b.c", "e")] == ["a", "d", ""]
    with pytest.raises(ValueError, match=r"as in outputs\.ours"):
        row.get_text("outputs", "")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@pytest.mark.slow
@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), max_size=4), st.sampled_from([None, 1]))
def test_json_parsing_is_independent_of_chunk_boundaries(rows, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "CHUNK_LENGTH", 1)
        assert [row for _, row in json_rows.read_json_rows(iter(json.dumps(rows, indent=indent)), "a")] == rows


@pytest.mark.parametrize(("format", "start"), [("json", b"["), ("csv", b"source,target\n"), ("jsonl", b"")])
def test_rows_are_read_lazily(format, start):
    row = {"json": b'{"source": "a"},', "csv": b"a,b\n", "jsonl": b'{"source": "a"}\n'}[format]
    stream = io.BytesIO(start + row * 500_000)
    rows = parse_rows(stream, "a", ReadOptions(format=format))
    assert next(rows).get_text("source", "") == "a"
    assert stream.tell() < 200_000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", VALID_LINES + b'{"source": "x', "line 3: Unterminated string"),
        ("a.jsonl", VALID_LINES + b'{"source": "caf\xe9"}', "line 3: not UTF-8"),
        ("a.jsonl", VALID_LINES.decode().encode("utf-16"), "line 1: not UTF-8.*--encoding"),
        pytest.param("a.jsonl", b"[" * 100_000, "line 1: ", id="deep"),
        pytest.param("a.jsonl", b"1" * 5_000, "line 1: .*digits", id="digits"),
        ("a.jsonl", b"// note\n", "line 1: .*starts '// note'"),
        ("a.jsonl", b"[\n" + VALID_LINES, "line 1: .*--format json for an array"),
        ("a.csv", b"source,target\na\0,b\n", "line 2: .*NUL character"),
        ("a.jsonl", b"\n[1]", "line 2: expected one JSON object"),
        ("a.jsonl", b'{"text": "x"}', "line 1: no column 'source'; the row has 'text'.*--source"),
        ("a.jsonl", b'{"Source": "x", "SOURCE": "y"}', "line 1: several columns match 'source'"),
        ("a.jsonl", b'{"source": "x", "target": 7}', "line 1: column 'target' must be a string"),
        ("a.jsonl", rb'{"source": "\ud83d", "target": "x"}', "line 1: .*surrogate"),
        ("a.jsonl", b'{"source": null, "target": "x"}', "every row has an empty"),
        ("a.jsonl", b"\n", "no rows"),
        ("a.jsonl.gz", gzip.compress(VALID_LINES, mtime=0)[:-9], "invalid or truncated gzip"),
        ("a.json", b"[\n" + VALID_LINES, "line 3: expected , or ]"),
        ("a.json", b'[\n{"source": "a", "target": "b"}', "line 2: the file ends inside"),
        ("a.json", b'[{\n"source": a}]', "line 2: Expecting value"),
        ("a.json", b'["a"]', "line 1: expected a JSON object"),
        ("a.json", b"[]", "no rows"),
        ("a.csv", "source,target\na,b\n北京,c\n".encode("gbk"), "line 3: not UTF-8.*--encoding gb18030"),
        ("a.csv", b'source,target\n"a\nb",c\nd,e,f\n', "line 4: the header has 2 cells and this row 3"),
        ("a.csv", b"source,target\na\nb,c\n", "line 2: the header has 2 cells and this row 1"),
        ("a.csv", b'source,target\na,b\n"c,d\ne,f\n', "line 3: invalid quoting"),
        ("a.csv", "正文,标题\na,b\n", "no header with a column 'source'.*正文,标题.*--source"),
        ("a.csv", b"text,target\na,b\n", "line 2: no column 'source'; the row has 'text', 'target'"),
        ("a.csv", b"source,target,target\na,b,c\n", "line 1: two columns are named 'target'"),
        ("a.csv", b"source,target\n", "no rows"),
        ("a.csv", b"", "no rows"),
        ("a.tsv", b'source\ttarget\n"Yes" he said\tb\n', "line 2: .*--format raw-tsv"),
        ("a.tsv", b'source\ttarget\n"a\tb\nc"\td\n', "line 2: a quoted cell spans several rows"),
        ("a.json", b'{"source": {"0": "a"}, "target": {"0": "b"}}', 'orient="records"'),
        ("a.csv.zip", b"PK", "unpack it"),
        ("a.txt", b"a\n", "plain text.*--target-file"),
        ("a.xlsx", b"PK", "export its sheet as CSV"),
    ],
)
def test_errors_name_the_file_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_pairs(tmp_path, name, content)
