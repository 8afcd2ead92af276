"""Writes result rows to standard output, or atomically to a file."""

import contextlib
import gzip
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO, cast

from summ_ops.io.atomic import append_record, write_file_atomically
from summ_ops.recipes.data.output_formats import (
    TABLE_FORMATS,
    Fields,
    encode_json_line,
    get_output_format,
    serialize_rows,
)
from summ_ops.recipes.data.record_store import RecordStore


def write_rows(rows: Iterable[Fields], output: Path | None) -> None:
    """Writes `rows` to `output` in the format of its suffix, or else to standard output as JSON Lines.

    A file is created or replaced only once it is complete. Standard output receives each row at once.
    """
    if output is None:
        sys.stdout.flush()
        for row in rows:
            append_record(getattr(sys.stdout.buffer, "raw", sys.stdout.buffer), encode_json_line(row))
        return
    format = get_output_format(output)
    if format in TABLE_FORMATS and not isinstance(rows, RecordStore):
        rows = RecordStore(rows)
    with write_file_atomically(output) as path, contextlib.ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(path.open("wb"))
        if output.suffix.lower() == ".gz":
            stream = cast(IO[bytes], stack.enter_context(gzip.GzipFile(output.name, "wb", fileobj=stream, mtime=0)))
        serialize_rows(rows, stream, format)


def write_text(text: str, output: Path) -> None:
    """Creates or replaces `output` atomically, as UTF-8."""
    with write_file_atomically(output) as path:
        path.write_bytes(text.encode())
