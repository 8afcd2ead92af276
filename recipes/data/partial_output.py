"""An output file that is built row by row in `NAME.partial`, from which an interrupted command resumes.

The partial file is JSON Lines, whatever the output's format. The hidden journal beside it has the command's settings
on its first line, and then the digest of each input row, whose text the output need not repeat.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import filelock

from summ_ops.io.atomic import append_record, copy_permissions, replace_file
from summ_ops.recipes.data.output_formats import Fields, encode_json_line, format_json, get_output_format
from summ_ops.recipes.data.output_writer import write_rows
from summ_ops.recipes.data.record_store import RecordStore
from summ_ops.recipes.data.rows import Row
from summ_ops.recipes.utils.console import format_count, logger


def get_partial_path(output: Path) -> Path:
    """It is beside the target of a symbolic link, so that it can be renamed to that target."""
    destination = output.resolve() if output.is_symlink() else output
    return destination.with_name(f"{destination.name}.partial")


class PartialOutput:
    """The rows of `output` so far. `open_partial_output` creates it.

    Attributes:
        row_count: The rows that were restored or appended.
    """

    def __init__(self, output: Path, path: Path, journal_path: Path) -> None:
        self._output, self._path, self._journal_path, self.row_count = output, path, journal_path, 0
        # Other formats are converted at the end, from the rows' own types rather than from JSON's.
        is_converted = get_output_format(output) != "jsonl" or output.suffix.lower() == ".gz"
        self._rows = RecordStore[Fields]() if is_converted else None

    def start_rows(self, settings: Fields) -> None:
        """Begins an empty partial file. `settings` has all that determines the results, apart from the inputs."""
        for path in self._journal_path, self._path:
            path.unlink(missing_ok=True)
            path.touch(0o600 if self._output.exists() else 0o666, exist_ok=False)
            copy_permissions(self._output, path)
        self._append_line(self._journal_path, encode_json_line(settings))

    def restore_rows(self, settings: Fields, rows: Iterator[Row], get_fields: Callable[[Row], Fields]) -> None:
        """Advances `rows` past those in the partial file, and discards a torn last line.

        Args:
            get_fields: Returns the fields that a row passes through to the output.

        Raises:
            ValueError: The partial file was written with other `settings` or for other `rows`. It is not modified.
        """
        if not self._journal_path.is_file():
            raise self._create_mismatch_error(f"has no {self._journal_path.name} beside it, which records its settings")
        with self._path.open("r+b") as lines, self._journal_path.open("r+b") as journal:
            self._check_settings(journal, settings)
            line_end, journal_end = 0, journal.tell()
            for line, digest in zip(lines, journal, strict=False):
                if not (line.endswith(b"\n") and digest.endswith(b"\n")):
                    break
                if (row := next(rows, None)) is None:
                    raise self._create_mismatch_error("has more rows than the input")
                saved_fields, fields = _parse_line(line), get_fields(row)
                passed_fields = {name: saved_fields.get(name) for name in fields}
                if digest != _compute_digest(row) or format_json(passed_fields) != format_json(fields):
                    raise self._create_mismatch_error(f"was edited, or comes from another input than {row.location}")
                self._retain_row(saved_fields | fields)
                line_end, journal_end = line_end + len(line), journal_end + len(digest)
            lines.truncate(line_end)
            journal.truncate(journal_end)
        logger.info(f"Resuming after {format_count(self.row_count, 'row')} in {self._path}")

    def append_row(self, row: Row, fields: Fields, results: Fields) -> None:
        """Writes the output for the input `row`: its passed-through `fields`, and then `results`."""
        line = encode_json_line(fields | results)
        self._append_line(self._journal_path, _compute_digest(row))  # first, so that every row has its digest
        self._append_line(self._path, line)
        self._retain_row(json.loads(line) | fields)

    def commit_rows(self) -> None:
        """Creates or replaces the output file."""
        if self._rows is None:
            replace_file(self._path, self._output.resolve())
        else:
            write_rows(self._rows, self._output)
            self._path.unlink()
        logger.info(f"Wrote {format_count(self.row_count, 'row')} to {self._output}")

    def _retain_row(self, fields: Fields) -> None:
        self.row_count += 1
        if self._rows is not None:
            self._rows.append(fields)

    def _append_line(self, path: Path, line: bytes) -> None:
        try:
            with path.open("ab", buffering=0) as stream:
                append_record(stream, line)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from error

    def _check_settings(self, journal: IO[bytes], settings: Fields) -> None:
        if not (saved := _parse_line(journal.readline())):
            raise self._create_mismatch_error(f"has a corrupt {self._journal_path.name} beside it")
        current = json.loads(encode_json_line(settings))
        if changed := [name for name in saved | current if saved.get(name) != current.get(name)]:
            raise self._create_mismatch_error(f"was written with another {' and '.join(changed)}")

    def _create_mismatch_error(self, cause: str) -> ValueError:
        return ValueError(f"cannot resume: {self._path} {cause}. Repeat the original command, or delete that file")


@contextlib.contextmanager
def open_partial_output(
    output: Path, settings: Fields, rows: Iterator[Row], get_fields: Callable[[Row], Fields], *, resume: bool
) -> Iterator[PartialOutput]:
    """Yields the locked partial file, which becomes `output` if the block succeeds, and is kept if it has any row.

    Args:
        resume: Whether to continue an existing partial file, as `PartialOutput.restore_rows` does with the three
            preceding arguments.

    Raises:
        ValueError: Another process is writing `output`, or a partial file exists and cannot be continued.
    """
    path = get_partial_path(output)
    journal_path, lock_path = (path.with_name(f".{path.stem}.{suffix}") for suffix in ("journal", "lock"))
    try:
        lock = filelock.FileLock(lock_path).acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(f"another process is writing {output}; choose another name") from None
    partial_output = PartialOutput(output, path, journal_path)
    with lock:
        try:
            if not _has_content(path):
                partial_output.start_rows(settings)
            elif resume:
                partial_output.restore_rows(settings, rows, get_fields)
            else:
                raise ValueError(f"{path} holds the rows of an interrupted run; add --resume to continue, or delete it")
            try:
                yield partial_output
                partial_output.commit_rows()
            except BaseException:
                if _has_content(path):
                    row_count = format_count(partial_output.row_count, "row")
                    logger.info(f"Stopped after {row_count}, saved in {path}. Add --resume to continue.")
                raise
        finally:
            for unused_path in (lock_path,) if _has_content(path) else (path, journal_path, lock_path):
                unused_path.unlink(missing_ok=True)


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _parse_line(line: bytes) -> Fields:
    """Returns no fields if `line` is not a JSON object."""
    try:
        return dict(json.loads(line))
    except (TypeError, ValueError):
        return {}


def _compute_digest(row: Row) -> bytes:
    return hashlib.blake2b(encode_json_line(row.fields), digest_size=8).hexdigest().encode() + b"\n"
