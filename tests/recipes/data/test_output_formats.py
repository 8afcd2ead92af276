"""Each output format is read back by an independent reader."""

import csv
import datetime
import decimal
import gzip
import json
import math

import pytest

from summ_ops.recipes.data import output_formats
from summ_ops.recipes.data.output_writer import write_rows

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "＝1", "-1\n=2"]
PLAIN_TEXTS = ["-5", "+1.5e3", "a=b", "'quoted", 'say "hi",\n北京\tx', "007", ""]


def read_table(path, delimiter=","):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig", newline="") as stream:
        return list(csv.reader(stream, delimiter=delimiter, strict=True))


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.TSV", "\t"), ("a.csv.gz", ",")])
def test_spreadsheet_formulas_become_text(tmp_path, name, delimiter):
    write_rows(({"=header": text, "number": -1.5} for text in FORMULAS + PLAIN_TEXTS), tmp_path / name)
    expected = [f"'{text}" for text in FORMULAS] + PLAIN_TEXTS
    assert read_table(tmp_path / name, delimiter) == [["'=header", "number"], *([text, "-1.5"] for text in expected)]


def test_a_table_has_the_columns_of_every_row(tmp_path):
    write_rows([{"a": [1, "é"], "b": True}, {"c": "\ud83d", "a": math.inf, "b": None}], tmp_path / "a.csv")
    assert read_table(tmp_path / "a.csv") == [["a", "b", "c"], ['[1, "é"]', "true", ""], ["", "", "\\ud83d"]]


@pytest.mark.parametrize("name", ["a.jsonl", "a", "a.json"])
def test_non_finite_numbers_become_null(tmp_path, name):
    write_rows([{"a": math.inf, "b": [{"c": math.nan}, -math.inf, 0.1], "NaN": "Infinity"}] * 2, tmp_path / name)
    text = (tmp_path / name).read_text()
    rows = json.loads(text) if name == "a.json" else list(map(json.loads, text.splitlines()))
    assert rows == [{"a": None, "b": [{"c": None}, None, 0.1], "NaN": "Infinity"}] * 2


def test_parquet_keeps_types_and_stores_mixed_columns_as_text(tmp_path, monkeypatch):
    parquet = pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr(output_formats, "_ROWS_PER_GROUP", 1)
    typed_columns = {
        "time": [datetime.datetime(2020, 1, 2), None],
        "late": [None, "=1"],
        "number": [1, math.inf],
        "price": [decimal.Decimal("1.5"), decimal.Decimal("123.25")],
        "nested": [[], [{"score": 0.5}]],
        "bytes": [b"\xff", b""],
    }
    mixed_columns = {"id": [1, "b"], "empty": [{}, {}], "huge": [2**70, 1], "inexact": [2**60 + 1, 0.5]}
    columns = typed_columns | mixed_columns
    write_rows([{name: values[row] for name, values in columns.items()} for row in (0, 1)], tmp_path / "a.parquet")
    texts = {name: list(map(str, values)) for name, values in mixed_columns.items()}
    assert parquet.read_table(tmp_path / "a.parquet").to_pydict() == typed_columns | texts
