"""Serializes rows as JSON Lines, JSON, CSV, TSV or Parquet."""

import codecs
import csv
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from summ_ops.recipes.data.formats import FORMAT_BY_SUFFIX, Format, get_suffix
from summ_ops.recipes.utils.console import escape_control_characters
from summ_ops.recipes.utils.optional_dependencies import require_train_extra

type Fields = dict[str, Any]

TABLE_FORMATS = "csv", "tsv", "parquet"  # their header precedes the rows, which are therefore iterated several times
# A spreadsheet evaluates a cell that starts with one of these characters. A signed number is only a value.
_FORMULA = re.compile(r"(?![-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\Z)([\t\r\n]|\s*[-+=@－＋＝＠])")
_ROWS_PER_GROUP = 1_024


def get_output_format(path: Path, option: str = "--output") -> Format:
    """Returns the format that the suffix of `path` names. With no suffix, it is JSON Lines.

    Raises:
        ValueError: No writer has that suffix.
        ModuleNotFoundError: The format is Parquet, and pyarrow is not installed.
    """
    format = FORMAT_BY_SUFFIX.get(get_suffix(path) or ".jsonl")
    if format is None or format not in ("jsonl", "json", *TABLE_FORMATS):
        raise ValueError(
            f"{option} {path}: cannot write {get_suffix(path)} files; use .jsonl, .json, .csv, .tsv or .parquet"
        )
    if format == "parquet":
        _import_pyarrow()
    return format


def format_json(value: Any) -> str:
    """Returns one line of valid JSON. NaN and infinity become null, and a type that JSON lacks becomes a string."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=str)
    except ValueError:
        text = json.dumps(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None), ensure_ascii=False)
    return escape_control_characters(text)


def encode_json_line(value: Any) -> bytes:
    return format_json(value).encode() + b"\n"


def serialize_rows(rows: Iterable[Fields], stream: IO[bytes], format: Format) -> None:
    """Writes `rows` to `stream`. For `TABLE_FORMATS`, `rows` is a collection, and a missing field is an empty cell."""
    if format == "parquet":
        _write_parquet(rows, stream)
    elif format in TABLE_FORMATS:
        _write_delimited(rows, stream, format)
    elif format == "json":
        stream.write(b"[")
        stream.writelines(f"{',' * (index > 0)}\n{format_json(row)}".encode() for index, row in enumerate(rows))
        stream.write(b"\n]\n")
    else:
        stream.writelines(map(encode_json_line, rows))


def _format_text(value: Any) -> str | None:
    """The text of a cell. A lone surrogate, which UTF-8 cannot encode, is escaped."""
    if value is None:
        return None
    text = format_json(value) if isinstance(value, bool | dict | list | tuple) else str(value)
    return text.encode(errors="backslashreplace").decode()


def _format_spreadsheet_cell(value: Any) -> str | float | None:
    if type(value) in (int, float):
        return value if type(value) is int or math.isfinite(value) else None
    text = _format_text(value)
    return f"'{text}" if text and _FORMULA.match(text) else text


def _write_delimited(rows: Iterable[Fields], stream: IO[bytes], format: Format) -> None:
    columns = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    if format == "csv":
        # Excel needs the byte order mark to read UTF-8, and the quotes where it would split a cell at a semicolon.
        writer = csv.writer(codecs.getwriter("utf-8-sig")(stream), quoting=csv.QUOTE_STRINGS)
    else:
        writer = csv.writer(codecs.getwriter("utf-8")(stream), csv.excel_tab)
    writer.writerow(map(_format_spreadsheet_cell, columns))
    writer.writerows([_format_spreadsheet_cell(row.get(column)) for column in columns] for row in rows)


def _import_pyarrow() -> Any:
    with require_train_extra("pyarrow", "Parquet"):
        import pyarrow.parquet
    return pyarrow


def _iterate_row_groups(rows: Iterable[Fields], columns: Iterable[str]) -> Iterator[dict[str, list[Any]]]:
    for group in itertools.batched(rows, _ROWS_PER_GROUP):
        yield {column: [row.get(column) for row in group] for column in columns}


def _infer_parquet_types(rows: Iterable[Fields], columns: list[str]) -> dict[str, Any]:
    """Returns the Arrow type of each column. It omits a column whose values have no common type in Parquet."""
    pyarrow = _import_pyarrow()
    errors = pyarrow.ArrowException, OverflowError, TypeError, ValueError
    schemas = {column: pyarrow.schema([]) for column in columns}
    for group in _iterate_row_groups(rows, columns):
        for column in list(schemas):
            try:
                schema = pyarrow.table({"values": group[column]}).schema
                schemas[column] = pyarrow.unify_schemas([schemas[column], schema], promote_options="permissive")
            except errors:
                del schemas[column]
    # A promoted type may not hold an earlier value exactly, and Parquet lacks some types, such as an empty struct.
    for group in _iterate_row_groups(rows, columns):
        for column, schema in list(schemas.items()):
            try:
                pyarrow.parquet.write_table(pyarrow.table([group[column]], schema=schema), pyarrow.MockOutputStream())
            except errors:
                del schemas[column]
    return {column: schema.types[0] for column, schema in schemas.items()}


def _write_parquet(rows: Iterable[Fields], stream: IO[bytes]) -> None:
    pyarrow, columns = _import_pyarrow(), list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    types = _infer_parquet_types(rows, columns)
    schema = pyarrow.schema([(_format_text(column), types.get(column, pyarrow.string())) for column in columns])
    with pyarrow.parquet.ParquetWriter(stream, schema) as writer:
        for group in _iterate_row_groups(rows, columns):
            arrays = [values if name in types else list(map(_format_text, values)) for name, values in group.items()]
            writer.write_table(pyarrow.table(arrays, schema=schema))
