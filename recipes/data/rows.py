"""The rows of a data set, independent of its file format."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Literal

from summ_ops.recipes.data.formats import NumberedRow, ReadOptions, normalize_column_name
from summ_ops.recipes.data.formats.delimited import read_delimited_rows
from summ_ops.recipes.data.formats.json_rows import CHUNK_LENGTH, read_json_lines, read_json_rows
from summ_ops.recipes.data.formats.parquet import read_parquet_rows
from summ_ops.recipes.data.formats.story import split_story
from summ_ops.recipes.data.formats.text import join_lines, open_file, read_line_texts, read_lines
from summ_ops.recipes.tokenization.sentence_splitting import SENTENCE_SEPARATOR
from summ_ops.recipes.utils import size_limits
from summ_ops.recipes.utils.console import format_count, logger

_MAX_LISTED_ROWS = 20
_TARGET_SUFFIXES = {".source": ".target", ".src": ".tgt"}
_DEFAULT_COLUMN_NUMBERS = {"source": "1", "target": "2"}  # in a table without a header

# What a target cell holds. For "text" and "answer", a list holds several references. An "answer" or a "scalar" may be
# an integer or a boolean, and a "list" is one sequence of those. A tuple always holds several references.
TargetType = Literal["text", "answer", "scalar", "list"]


@dataclass(frozen=True)
class Row:
    """A row's fields and its location. In the methods, `option` is the option that error messages suggest."""

    origin: str  # usually a file name
    fields: dict[str, Any]
    line: int | None = None
    chapter: int | None = None
    unit: str = "line"  # what `line` counts
    is_text: bool = False  # whether the row wraps a bare text, which has no other columns
    is_file: bool = False  # whether that text is an entire file
    has_numbered_columns: bool = False
    text_offset: int = 0  # the number of whitespace characters that were removed from the start of a file's text

    @property
    def position(self) -> str:
        return f"{self.line}" + (f" (chapter {self.chapter})" if self.chapter else "")

    @property
    def location(self) -> str:
        return f"{self.origin}, {self.unit} {self.position}" if self.line else self.origin

    def has_column(self, column: str) -> bool:
        return bool(self._find_column_cells(column))

    def get_value(self, column: str, option: str) -> Any:
        """Returns the cell in `column`, with None for NaN."""
        cells = self._find_column_cells(column)
        if len(cells) != 1:
            columns = ", ".join(map(repr, self.fields)) or "no columns"
            cause = "several columns match" if cells else "no column"
            raise ValueError(f"{self.location}: {cause} {column!r}; the row has {columns}. Choose one with {option}")
        return None if isinstance(cells[0], float) and math.isnan(cells[0]) else cells[0]

    def get_text(self, column: str, option: str, separator: str = SENTENCE_SEPARATOR) -> str:
        """Returns the string in `column`, with "" for null. The strings of a list are joined by `separator`."""
        value = self.get_value(column, option)
        if isinstance(value, list | tuple):
            value = separator.join(filter(None, (self._validate_text(item, column).strip() for item in value)))
        return self._validate_text(value, column)

    def get_label_text(self, column: str, option: str) -> str:
        """Like `get_text`, but also converts an integer, a boolean or a list of labels to a string."""
        return self._validate_text(_format_labels(self.get_value(column, option), allow_lists=True), column)

    def get_references(self, columns: Sequence[str], target_type: TargetType = "text") -> list[str]:
        """Returns the distinct references in `columns`, without the blank ones."""
        references = []
        for column in columns:
            value = self.get_value(column, "--target")
            has_several = isinstance(value, tuple) or (isinstance(value, list) and target_type in ("text", "answer"))
            for item in value if has_several else [value]:
                if target_type != "text":
                    item = _format_labels(item, allow_lists=target_type == "list")
                references.append(self._validate_text(item, column))
        return list(dict.fromkeys(filter(str.strip, references)))

    def _find_column_cells(self, column: str) -> list[Any]:
        if self.has_numbered_columns and column not in self.fields:
            column = _DEFAULT_COLUMN_NUMBERS.get(column, column)
        return _find_cells(self.fields, column)

    def _validate_text(self, value: Any, column: str) -> str:
        if value is None:
            return ""
        if not isinstance(value, str):
            hint = f"; name a field, as in {column}.{next(iter(value))}" if value and isinstance(value, dict) else ""
            if isinstance(value, dict) and "0" in value:
                hint = '; save rows, not columns: in pandas, with orient="records"'
            excerpt = json.dumps(value, default=repr)[:40]
            raise ValueError(f"{self.location}: column {column!r} must be a string, not {excerpt}{hint}")
        if len(value) > size_limits.MAX_CHARACTERS:
            raise size_limits.create_length_error(self.location, "a text")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError(f"{self.location}: column {column!r} contains an unpaired \\u surrogate") from None
        return value


def _format_labels(value: Any, *, allow_lists: bool) -> Any:
    """Returns `value` itself if it is not a label or a list of labels."""
    items = value if allow_lists and isinstance(value, list) else [value]
    if all(isinstance(item, str | int) for item in items):
        return " ".join(item if isinstance(item, str) else json.dumps(item) for item in items)
    return value


def _find_cells(fields: Mapping[str, Any], column: str) -> list[Any]:
    """Tries the exact name, then the name in any case, and then `a.b` as field `b` of column `a`."""
    if column in fields:
        return [fields[column]]
    normalized = normalize_column_name(column)
    if cells := [value for name, value in fields.items() if normalize_column_name(str(name)) == normalized]:
        return cells
    outer, dot, inner = column.partition(".")
    cells = _find_cells(fields, outer) if dot else []
    return [value for cell in cells if isinstance(cell, Mapping) for value in _find_cells(cell, inner)]


def read_rows(path: Path, options: ReadOptions | None = None) -> Iterator[Row]:
    """Reads rows lazily. Plain text has one row per line, and a file with an unknown suffix is JSON Lines."""
    options = options or ReadOptions()
    with open_file(path, options) as stream:
        yield from parse_rows(stream, str(path), replace(options, format=options.get_format(path)))


def find_target_file(path: Path) -> Path | None:
    """Returns `train.target` for `train.source`, or `train.tgt` for `train.src`, if that file exists."""
    gzip_suffix = path.suffix if path.suffix.lower() == ".gz" else ""
    source_path = path.with_suffix("") if gzip_suffix else path
    if suffix := _TARGET_SUFFIXES.get(source_path.suffix):
        return target_path if (target_path := source_path.with_suffix(suffix + gzip_suffix)).exists() else None
    return None


def parse_rows(stream: IO[bytes], name: str, options: ReadOptions) -> Iterator[Row]:
    """Locations are line numbers, counted from 1. For JSON and Parquet they are row numbers."""
    format, lines, row = options.format, read_lines(stream, name, options.encoding), None
    if format == "story":
        article, highlights = split_story(next(join_lines(lines, name)).strip())
        fields = {"file": name, options.target or "target": highlights, options.column: article}
        yield Row(name, fields, is_text=True, is_file=True)
        return
    numbered_rows: Iterator[NumberedRow]
    is_delimited = format in ("csv", "tsv", "raw-tsv")
    if format == "parquet":
        numbered_rows = read_parquet_rows(stream, name, options)
    elif format == "json":
        numbered_rows = read_json_rows(read_lines(stream, name, options.encoding, CHUNK_LENGTH), name)
    elif is_delimited:
        numbered_rows = read_delimited_rows(lines, name, options)
    elif format in ("lines", "text"):
        texts = read_line_texts(stream, name, options.encoding)
        numbered_rows = enumerate(({options.column: text} for text in texts), start=1)
    else:
        numbered_rows = read_json_lines(lines, name)
    unit = "row" if format in ("json", "parquet") else "line"
    for number, fields in numbered_rows:
        row = Row(name, fields, number, unit=unit, has_numbered_columns=is_delimited and not options.has_header)
        yield row
    if row is None and format != "parquet":  # a shard may be empty
        raise ValueError(f"{name}: the file has no rows")


def join_column_file(rows: Iterator[Row], path: Path, column: str, column_path: Path, encoding: str) -> Iterator[Row]:
    """Adds each line of `column_path` to a row of `path`. Only blank lines may follow the end of the shorter file."""
    lines = read_rows(column_path, ReadOptions(column, "lines", encoding))
    for row_count, (row, line) in enumerate(itertools.zip_longest(rows, lines)):
        if row and line:
            yield replace(row, fields=row.fields | line.fields)
        elif (unmatched := row or line) and any(str(value).strip() for value in unmatched.fields.values()):
            raise ValueError(
                f"{column_path if row else path} ends before {unmatched.location}, after at most "
                f"{format_count(row_count, 'row')}; the two files need the same number of rows"
            )


def skip_empty_rows[Item](
    rows: Iterable[Row], read_row: Callable[[Row], Item], columns: Sequence[str]
) -> Iterator[tuple[Row, Item]]:
    """Yields each row with `read_row(row)`, unless that is empty. It logs the others as lacking one of `columns`."""
    retained_count, skipped_count, skipped = 0, 0, []
    for row in rows:
        if item := read_row(row):
            retained_count += 1
            yield row, item
        elif (skipped_count := skipped_count + 1) <= _MAX_LISTED_ROWS:
            skipped.append(replace(row, fields={}))
    if not skipped:
        return
    first, names = skipped[0], " or ".join(map(repr, columns))
    if not retained_count:
        raise ValueError(f"{first.origin}: every row has an empty {names}")
    summary = f"{format_count(skipped_count, 'row')} with an empty {names}"
    if first.line and all(row.origin == first.origin for row in skipped):
        listing = f"{first.unit}{'s' * (skipped_count > 1)} {', '.join(row.position for row in skipped)}"
        message = f"{first.origin}: skipped {summary}: {listing}"
    else:
        message = f"Skipped {summary}: {'; '.join(row.location for row in skipped)}"
    logger.info(message + ", ..." * (skipped_count > len(skipped)))
