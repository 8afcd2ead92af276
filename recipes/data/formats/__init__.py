"""The supported file formats. Each reader yields one row at a time."""

import io
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Format = Literal["text", "story", "lines", "jsonl", "json", "csv", "tsv", "raw-tsv", "parquet"]
NumberedRow = tuple[int, dict[str, Any]]  # a line or row number, counted from 1, and the row's fields

FORMAT_BY_SUFFIX: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), "text"),
    **dict.fromkeys((".source", ".src"), "lines"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".json": "json",
    ".csv": "csv",
    ".story": "story",
}
_IMPLICIT_COLUMNS = "knowledge", "question", "chapters"  # a model may read these although no option names them


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file.

    Attributes:
        column: The column of documents. Plain text is read into a column of this name.
        format: Overrides the format that the file's suffix implies.
        encoding: The text encoding.
        target: The column of references, if any. It and `column` identify a table's header line.
        other_columns: The other columns that are used. If it is not None, Parquet's remaining columns are not decoded.
        has_header: If false, the columns of a CSV or TSV file are named by number, from 1.
    """

    column: str = "source"
    format: Format | None = None
    encoding: str = "utf-8"
    target: str | None = None
    other_columns: tuple[str, ...] | None = None
    has_header: bool = True

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise ValueError(f"--encoding {self.encoding!r} is unknown; try gb18030, cp1252 or utf-16") from None

    def get_format(self, path: Path) -> Format | None:
        return self.format or FORMAT_BY_SUFFIX.get(get_suffix(path))

    def uses_column(self, name: str) -> bool:
        """Whether the top-level column `name` may be read, whole or through one of its fields."""
        if self.other_columns is None:
            return True
        columns = filter(None, (self.column, self.target, *self.other_columns, *_IMPLICIT_COLUMNS))
        used_names = (part for column in columns for part in (column, column.partition(".")[0]))
        return normalize_column_name(name) in map(normalize_column_name, used_names)


def get_suffix(path: Path) -> str:
    """Returns the suffix in lowercase, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def normalize_column_name(column: str) -> str:
    return " ".join(column.split()).casefold()


def check_unique_columns(columns: Iterable[str], location: str) -> None:
    """Raises `ValueError` if two columns have one name, since a row could hold only one of them."""
    for column, count in Counter(columns).items():
        if count > 1:
            raise ValueError(f"{location}: two columns are named {column!r}; rename one")
