"""CSV and TSV, as RFC 4180 defines them and as spreadsheets export them. Every cell is read as a string."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from summ_ops.recipes.data.formats import NumberedRow, ReadOptions, check_unique_columns, normalize_column_name
from summ_ops.recipes.utils import size_limits

_MAX_PREAMBLE_LINES = 20  # before the header
_NO_DELIMITER = "\x1f"  # for a single column, whose cells may contain any of the usual delimiters
_COLUMN_NUMBER = re.compile(r"\d{1,2}")
_DELIMITER_HINT = re.compile(r"sep=.\n")  # a first line that Excel understands
_SPACED_QUOTE = re.compile(r' +"')


class _Layout(NamedTuple):
    """The index of a table's first line, its delimiter, and the cells of its first record."""

    line_index: int
    delimiter: str
    cells: list[str]


def read_delimited_rows(lines: Iterator[str], name: str, options: ReadOptions) -> Iterator[NumberedRow]:
    """The header is the first record that names the columns, and determines the delimiter. Blank rows are skipped."""
    format, quoting = options.format, csv.QUOTE_NONE if options.format == "raw-tsv" else csv.QUOTE_MINIMAL
    csv.field_size_limit(max(csv.field_size_limit(), size_limits.MAX_CHARACTERS))
    first_lines = list(itertools.islice(lines, _MAX_PREAMBLE_LINES + 1))
    if not any(map(str.strip, first_lines)):
        raise ValueError(f"{name}: the file has no rows")
    delimiters = ",;\t|" if format == "csv" else "\t"
    if options.has_header:
        layout = _find_header(first_lines, name, [*filter(None, [options.column, options.target])], delimiters, quoting)
        _check_preamble(first_lines[: layout.line_index], layout, name, quoting)
    else:
        layout = _find_first_row(first_lines, delimiters, quoting)
    is_spaced = layout.delimiter != "\t" and any(cell.startswith(" ") for cell in layout.cells[1:])
    remaining_lines = itertools.chain(first_lines[layout.line_index :], lines)
    records = _read_records(remaining_lines, is_spaced, delimiter=layout.delimiter, quoting=quoting, strict=True)
    hint = "use --format raw-tsv if quotes are literal text" if format == "tsv" else "double each quote inside a cell"
    line_number = layout.line_index + 1
    try:
        if options.has_header:
            header, line_count = next(records)
            keys = _get_column_keys(header, f"{name}, line {line_number}")
            line_number += line_count
        else:
            header = keys = [str(number) for number, _ in enumerate(layout.cells, start=1)]
        for cells, line_count in records:
            location = f"{name}, line {line_number}"
            if format == "tsv" and any("\t" in cell and "\n" in cell for cell in cells):
                raise ValueError(f"{location}: a quoted cell spans several rows; {hint}, or else --format csv")
            is_repeated_header = options.has_header and cells == header
            if (any(map(str.strip, cells)) and not is_repeated_header) or len(cells) == len(header) == 1:
                if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
                    first, fix = (
                        ("header", "give each column a title, and ") if options.has_header else ("first row", "")
                    )
                    raise ValueError(
                        f"{location}: the {first} has {len(header)} cells and this row {len(cells)}; "
                        f"{fix}quote each cell that contains {layout.delimiter!r} or a line break"
                    )
                titled_cells = zip(header, keys, cells, strict=False)
                yield line_number, {key: cell for title, key, cell in titled_cells if title or cell}
            line_number += line_count
    except csv.Error as error:
        location = f"{name}, line {line_number}"
        if "field limit" in str(error):
            raise size_limits.create_length_error(location, "a cell, which ends at its closing quote,") from error
        raise ValueError(f"{location}: invalid quoting ({error}); {hint}") from error


def _read_records(lines: Iterable[str], is_spaced: bool, **dialect: Any) -> Iterator[tuple[list[str], int]]:
    """Yields each record's cells and its number of lines. Leading spaces belong to a cell.

    Args:
        is_spaced: Whether a quote after spaces, which RFC 4180 forbids, opens a quoted cell, as in `a, "b, c"`.
    """
    lines = iter(lines)
    record_lines: list[str] = []

    def track_lines() -> Iterator[str]:
        for line in lines:
            record_lines.append(line)
            yield line

    reader = csv.reader(track_lines(), **dialect)
    while True:
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error:
            if not is_spaced:
                raise
            cells = None
        if cells is None or (is_spaced and any(map(_SPACED_QUOTE.match, cells))):
            cells = next(csv.reader(itertools.chain(record_lines[:], track_lines()), skipinitialspace=True, **dialect))
        yield cells, len(record_lines)
        record_lines.clear()


def _list_records(lines: list[str], delimiter: str, quoting: Any) -> list[_Layout]:
    """Parses the start of a file leniently, since `lines` may end inside a record."""
    records, line_index = [], 0
    for cells, line_count in _read_records(lines, False, delimiter=delimiter, quoting=quoting):
        records.append(_Layout(line_index, delimiter if len(cells) > 1 else _NO_DELIMITER, cells))
        line_index += line_count
    return records


def _find_header(lines: list[str], name: str, columns: list[str], delimiters: str, quoting: Any) -> _Layout:
    """Returns the first of the records that name the most `columns`."""
    candidates, title_indices, expected_names = [], set(), set(map(normalize_column_name, columns))
    for delimiter in delimiters:
        records = _list_records(lines, delimiter, quoting)
        for index, record in enumerate(records):
            names = {normalize_column_name(cell.strip(' "')) for cell in record.cells} & expected_names
            if index:  # a number in a later record is a value, in a table that has no header
                names = set(itertools.filterfalse(_COLUMN_NUMBER.fullmatch, names))
            if names:
                candidates.append((len(names), record))
                if index + 1 < len(records) and _is_title(record, records[index + 1]):
                    title_indices.add(record.line_index)
    if not candidates:
        raise ValueError(
            f"{name}: no header with a column {columns[0]!r} in the first {len(lines)} lines, which start "
            f"{next(filter(str.strip, lines)).strip()[:80]!r}. Choose the columns with --source and --target, "
            "or pass --no-header if the first line is data"
        )
    return min(candidates, key=lambda pair: (-pair[0], pair[1].line_index in title_indices, pair[1].line_index))[1]


def _check_preamble(lines: list[str], header: _Layout, name: str, quoting: Any) -> None:
    """Raises `ValueError` if `lines`, which precede `header` and would be skipped, end with a complete row."""
    for record in _list_records(lines, header.delimiter, quoting)[-1:]:
        if _count_cells(record) == len(record.cells) == len(header.cells) > 1:
            raise ValueError(
                f"{name}: line {header.line_index + 1} looks like the header, but a complete row precedes it. "
                "Pass --no-header if the first line is data, or else delete the lines above the header"
            )


def _is_title(record: _Layout, following: _Layout) -> bool:
    """Whether `record` is one cell above a blank line, or above a header that has the same name as a column."""
    if _count_cells(record) != 1 or not record.cells[0].strip():
        return False
    is_split = following.delimiter in (",", record.delimiter) and _count_cells(following) > 1
    return not _count_cells(following) or (
        is_split and record.cells[0].casefold() in map(str.casefold, following.cells)
    )


def _find_first_row(lines: list[str], delimiters: str, quoting: Any) -> _Layout:
    """Prefers a delimiter that splits the first record, and then one that gives all records the same width."""
    candidates = []
    for delimiter in delimiters:
        records = _list_records(lines, delimiter, quoting)
        rows = [row for row in records if _count_cells(row) and not _DELIMITER_HINT.fullmatch(lines[row.line_index])]
        first, *others = rows or records
        mismatch_count = sum(len(record.cells) != len(first.cells) for record in others)
        candidates.append(((len(first.cells) == 1, mismatch_count), first))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _count_cells(record: _Layout) -> int:
    """Returns the number of cells that are not blank."""
    return sum(bool(cell.strip()) for cell in record.cells)


def _get_column_keys(header: list[str], location: str) -> list[str]:
    keys = [title or f"column {number}" for number, title in enumerate(header, start=1)]
    check_unique_columns(keys, location)
    return keys
