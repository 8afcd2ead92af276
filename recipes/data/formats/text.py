"""Opens files and decodes their bytes."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from summ_ops.recipes.data.formats import ReadOptions, get_suffix
from summ_ops.recipes.utils import size_limits

_WORKBOOK_SUFFIXES = ".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".et"
_ARCHIVE_SUFFIXES = ".zip", ".bz2", ".xz", ".zst", ".7z", ".rar", ".tar", ".tgz"
# This error handler decodes each invalid byte as a lone surrogate, so that the error can name its line.
_ERROR_HANDLER, _INVALID_BYTE = "summ_ops.mark", "\udcff"
codecs.register_error(_ERROR_HANDLER, lambda error: (_INVALID_BYTE, cast(UnicodeDecodeError, error).end))


def open_file(path: Path, options: ReadOptions) -> IO[bytes]:
    if get_suffix(path) in _WORKBOOK_SUFFIXES and not options.format:
        raise ValueError(f"{path} is a workbook; export its sheet as CSV in UTF-8")
    if get_suffix(path) in _ARCHIVE_SUFFIXES:
        raise ValueError(f"{path} is compressed, and only .gz is supported; unpack it")
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


@contextmanager
def convert_gzip_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{name}: invalid or truncated gzip file: {error}") from error


def read_lines(
    stream: IO[bytes], name: str, encoding: str, chunk_length: int | None = None, *, newline: str | None = None
) -> Iterator[str]:
    """Yields lines without byte order marks, splitting those over `chunk_length`. `newline` is as in `open`."""
    text = io.TextIOWrapper(stream, encoding, _ERROR_HANDLER, newline)
    line_number, at_line_start, has_nul = 1, True, False
    try:
        with convert_gzip_errors(name):
            while line := text.readline(chunk_length or size_limits.MAX_CHARACTERS + 1):
                if at_line_start and line_number == 1 and _has_misdecoded_bom(line, encoding):
                    raise ValueError(f"{name} is marked as UTF-8; omit --encoding, or use one encoding for all files")
                if (has_nul := "\0" in line) or _INVALID_BYTE in line:
                    raise UnicodeError
                if not chunk_length and len(line) > size_limits.MAX_CHARACTERS and not line.endswith("\n"):
                    raise size_limits.create_length_error(f"{name}, line {line_number}", "a line")
                yield line.removeprefix("\ufeff") if at_line_start else line
                at_line_start = line.endswith("\n")
                line_number += at_line_start
    except UnicodeError:
        raise ValueError(
            f"{name}, line {line_number}: not {encoding.upper()} text{', since it holds a NUL character' * has_nul}. "
            "Save the file as UTF-8, or name its encoding, as in "
            "--encoding gb18030 (Chinese), cp1252 (Western) or utf-16"
        ) from None


def _has_misdecoded_bom(line: str, encoding: str) -> bool:
    return line[0] != "\ufeff" and line[:3].encode(encoding, "replace")[:3] == codecs.BOM_UTF8


def join_lines(lines: Iterable[str], name: str, chunk_length: int | None = None) -> Iterator[str]:
    """Yields the whole text, or with `chunk_length` its parts of about that many characters."""
    text = io.StringIO()
    for line in lines:
        if chunk_length and text.tell() >= chunk_length:
            yield text.getvalue()
            text = io.StringIO()
        if text.tell() + len(line) > size_limits.MAX_CHARACTERS:
            raise size_limits.create_length_error(name, "a document")
        text.write(line)
    yield text.getvalue()


def read_line_texts(stream: IO[bytes], name: str, encoding: str) -> Iterator[str]:
    """Yields one text per line. A lone carriage return ends a line only in a file that has no line feed."""
    for index, line in enumerate(read_lines(stream, name, encoding, newline="\n")):
        text = line.removesuffix("\n").removesuffix("\r")
        yield from [text] if index or line.endswith("\n") else text.split("\r")
