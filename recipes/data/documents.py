"""Reads documents one at a time from strings, files, directories, streams and data sets."""

import collections
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from summ_ops.recipes.data.formats import FORMAT_BY_SUFFIX, ReadOptions, get_suffix
from summ_ops.recipes.data.formats.text import join_lines, open_file, read_lines
from summ_ops.recipes.data.rows import Row, parse_rows
from summ_ops.recipes.utils import size_limits
from summ_ops.recipes.utils.console import format_count, logger

Document = str | os.PathLike[str] | IO[str] | Mapping[str, Any] | Row | list[str]

_MAX_LISTED_FILES = 5
_MAX_CHUNKS_PER_LINE = 10  # a line of more than this many chunk lengths is split


def convert_to_rows(
    documents: Document | Iterable[Document], column: str, second_column: str | None = None
) -> Iterator[Row]:
    """A string is always a text, never a path. A mapping is a data set's row, whose text is in `column`."""
    is_single = isinstance(documents, str | os.PathLike | Mapping | Row) or hasattr(documents, "read")
    options = ReadOptions(column, other_columns=(second_column,) if second_column else ())
    for number, document in enumerate([documents] if is_single else documents, start=1):  # type: ignore[arg-type]
        if isinstance(document, os.PathLike):
            for path in list_files([Path(document)], options):
                yield from read_file(path, options)
        elif hasattr(document, "read") and isinstance(content := document.read(size_limits.MAX_CHARACTERS + 1), str):
            if len(content) > size_limits.MAX_CHARACTERS:
                raise size_limits.create_length_error(f"document {number}", "a document")
            text = content.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
            yield Row(
                f"document {number}", {column: text.strip()}, is_text=True, text_offset=_count_leading_spaces(text)
            )
        elif isinstance(document, str) or _is_sentence_list(document):
            yield Row(f"document {number}", {column: document}, is_text=True)
        elif isinstance(document, Row | Mapping):
            yield document if isinstance(document, Row) else Row(f"document {number}", dict(document))
        else:
            raise TypeError(
                f"document {number} must be a string, a Path, an open text file or a row, not {type(document).__name__}"
            )


def list_files(paths: Iterable[Path], options: ReadOptions) -> list[Path]:
    """Expands each directory recursively into its files of a supported format, sorted, and without hidden ones."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        candidates = _list_visible_files(path)
        if options.format == "parquet":
            candidates = list(filter(_is_parquet_shard, candidates))
        skipped = [file for file in candidates if not options.get_format(file)]
        if len(skipped) == len(candidates):
            raise ValueError(f"{path} has no file ending in {', '.join(FORMAT_BY_SUFFIX)}; for others, pass --format")
        log_skipped_files(skipped, "of unknown format")
        files += filter(options.get_format, candidates)
    return files


def log_skipped_files(paths: Sequence[Path], reason: str) -> None:
    if paths:
        names = ", ".join(map(str, paths[:_MAX_LISTED_FILES])) + ", ..." * (len(paths) > _MAX_LISTED_FILES)
        logger.info(f"Skipped {format_count(len(paths), 'file')} {reason}: {names}")


def read_file(path: Path, options: ReadOptions, *, chunk_length: int | None = None) -> Iterator[Row]:
    with open_file(path, options) as stream:
        if not (format := options.get_format(path)) and get_suffix(path):
            raise ValueError(f"{path} has an unknown suffix; rename it, or pass --format")
        yield from read_stream(stream, str(path), replace(options, format=format), chunk_length=chunk_length)


def read_stream(
    stream: IO[bytes], name: str, options: ReadOptions, *, chunk_length: int | None = None
) -> Iterator[Row]:
    """Yields the rows of a table, or a plain text as one row with the columns `options.column` and `file`.

    Args:
        chunk_length: Splits a plain text between lines into rows of about this many characters.
    """
    if options.format not in (None, "text"):
        yield from parse_rows(stream, name, options)
        return
    lines = read_lines(stream, name, options.encoding, chunk_length and _MAX_CHUNKS_PER_LINE * chunk_length)
    for content in join_lines(lines, name, chunk_length):
        text, offset = content.strip(), _count_leading_spaces(content)
        if options.format is None and _is_json_object(text.partition("\n")[0]):
            raise ValueError(f"{name} looks like JSON Lines; pass --format jsonl, or --format text for one document")
        yield Row(name, {"file": name, options.column: text}, is_text=True, is_file=True, text_offset=offset)


def _count_leading_spaces(text: str) -> int:
    return len(text) - len(text.lstrip())


def _list_visible_files(root: Path) -> list[Path]:
    """Follows symbolic links. Each directory is read once, under its own path if that is inside `root`."""
    files, directories, links = [], [root], collections.deque[Path]()
    visited = set()
    while directories or links:
        directory = directories.pop() if directories else links.popleft()
        if (resolved := directory.resolve()) in visited:
            continue
        visited.add(resolved)
        for path in sorted(directory.iterdir()):
            if path.name.startswith("."):
                continue
            if path.is_dir():
                (links if path.is_symlink() else directories).append(path)
            elif path.is_file() or not path.exists():  # a broken link is listed, so that reading it reports an error
                files.append(path)
    return sorted(files)


def _is_parquet_shard(path: Path) -> bool:
    """False for the metadata beside the shards, such as _SUCCESS, README.md and dataset_info.json."""
    return not path.name.startswith("_") and FORMAT_BY_SUFFIX.get(get_suffix(path), "parquet") == "parquet"


def _is_sentence_list(document: object) -> bool:
    return isinstance(document, list) and all(isinstance(item, str) for item in document)


def _is_json_object(line: str) -> bool:
    try:
        return line.startswith("{") and isinstance(json.loads(line), dict)
    except (RecursionError, ValueError):
        return False
