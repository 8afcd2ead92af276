"""The source and target texts of a training run."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

from summ_ops.recipes.data.documents import list_files, log_skipped_files
from summ_ops.recipes.data.formats import ReadOptions
from summ_ops.recipes.data.record_store import RecordStore
from summ_ops.recipes.data.rows import Row, TargetType, find_target_file, join_column_file, read_rows, skip_empty_rows
from summ_ops.recipes.tokenization.sentence_splitting import SENTENCE_SEPARATOR

PREDICTION_FILE_COLUMN = "--prediction-file"
MAX_SAMPLE_CHARACTERS, MAX_UNSPACED_SAMPLE_CHARACTERS = 100_000_000, 3_000_000
_PROBE_ROW_COUNT, _MAX_WORD_LENGTH = 200, 20


class Pair(NamedTuple):
    texts: tuple[str, ...]  # the source and target, then any knowledge or question, or two pseudo-references
    location: str  # the file and line, for error messages


PairIterable = Iterable[Pair | Sequence[str | list[str]]]


class Pairs(RecordStore[Pair]):
    """Stores `rows`, iterating them once. `digest` identifies the data for `--resume`, so its bytes must not change."""

    def __init__(self, rows: PairIterable = ()) -> None:
        super().__init__()
        hasher, self.character_count, self.column_count = hashlib.sha256(), 0, 0
        for row, pair in _expand_rows(rows):
            self.column_count = self.column_count or len(pair.texts)
            if isinstance(row, str | dict) or [type(text) for text in pair.texts] != [str] * self.column_count:
                raise ValueError(f"{pair.location}: expected a tuple of strings, as long as the first, not {row!r:.60}")
            hasher.update(f"{' '.join(str(len(text)) for text in pair.texts)} {''.join(pair.texts)}".encode())
            self.character_count += sum(map(len, pair.texts))
            self.append(pair)
        self.digest = hasher.hexdigest()

    def sample_subword_texts(self) -> Iterator[tuple[str, ...]]:
        """Yields the texts of as many evenly spaced rows as BPE training can hold in memory.

        Training stores each distinct run of characters between spaces. Words repeat, but the long runs of an unspaced
        script such as Chinese do not, so they have a lower limit.
        """
        probe = [text for pair in self.sample_evenly(_PROBE_ROW_COUNT) for text in pair.texts]
        unspaced_count = sum(len(run) for text in probe for run in text.split() if len(run) > _MAX_WORD_LENGTH)
        unspaced_limit = MAX_UNSPACED_SAMPLE_CHARACTERS * sum(map(len, probe)) // max(unspaced_count, 1)
        max_characters = min(MAX_SAMPLE_CHARACTERS, unspaced_limit or MAX_SAMPLE_CHARACTERS)
        return (pair.texts for pair in self.sample_evenly(len(self) * max_characters // max(self.character_count, 1)))


def _expand_rows(rows: PairIterable) -> Iterator[tuple[object, Pair]]:
    """Yields each row with each of its pairs. As in a file, a source may list sentences, and a target references."""
    for number, row in enumerate(rows, start=1):
        if isinstance(row, Pair):
            yield row, row
            continue
        texts, location = cast(tuple[str, ...], tuple(row)), f"row {number}"
        if len(texts) > 1 and any(isinstance(text, list) for text in texts[:2]):
            listed_row = Row(location, {"source": texts[0], "target": texts[1]})
            for pair in extract_pairs([listed_row], "source", "target"):
                yield row, Pair(pair.texts + texts[2:], location)
        else:
            yield row, Pair(texts, location)


def iterate_column(pairs: Iterable[Pair], index: int) -> Iterator[str]:
    return (pair.texts[index] for pair in pairs)


def convert_pairs[Item](pairs: Iterable[Pair], convert: Callable[[Pair], Item]) -> Iterator[Item]:
    """Applies `convert` to each pair, adding the pair's location to any `ValueError`."""
    for pair in pairs:
        try:
            yield convert(pair)
        except ValueError as error:
            raise ValueError(f"{pair.location}: {error}") from error


def read_labeled_rows(
    path: Path,
    options: ReadOptions,
    target: str | Sequence[str],
    target_file: Path | Sequence[Path] | None,
    target_file_flag: str,
    prediction_file: Path | None = None,
) -> Iterator[Row]:
    """Reads a table, a story, a directory of those, or a plain text whose references are in `target_file`.

    Args:
        target: The columns of references. The lines of the target files become the first.
        prediction_file: A plain text that becomes the column `PREDICTION_FILE_COLUMN`.
    """
    column = _list_columns(target)[0]
    if target_files := [target_file] if isinstance(target_file, Path) else target_file:
        files = list_files([path], options)
        rows = _join_target_files(_read_sources(files, options), path, column, target_files, options.encoding)
    else:
        rows = _read_files_with_targets(path, replace(options, target=column), target_file_flag)
    if prediction_file:
        rows = join_column_file(rows, path, PREDICTION_FILE_COLUMN, prediction_file, options.encoding)
    if (first_row := next(rows, None)) is None:
        raise ValueError(f"{path} has no rows")
    yield first_row
    yield from rows


def _read_files_with_targets(path: Path, options: ReadOptions, target_file_flag: str) -> Iterator[Row]:
    """A directory's plain texts without targets, such as a README, are logged and skipped."""
    files = {file: find_target_file(file) for file in list_files([path], options)}
    unlabeled = [file for file, found in files.items() if not found and options.get_format(file) in ("text", "lines")]
    if len(unlabeled) == len(files):
        raise ValueError(
            f"{unlabeled[0]} is plain text; name the file of its targets with {target_file_flag}, or pass --format"
        )
    log_skipped_files(unlabeled, "without targets")
    for file in unlabeled:
        del files[file]
    for file, target_file in files.items():
        if target_file:
            rows = _read_sources([file], replace(options, target=None))
            yield from join_column_file(rows, file, options.target or "target", target_file, options.encoding)
        else:
            yield from read_rows(file, options)


def _read_sources(paths: Iterable[Path], options: ReadOptions) -> Iterator[Row]:
    for path in paths:
        yield from read_rows(path, replace(options, format=options.get_format(path) or "lines"))


def _join_target_files(
    rows: Iterator[Row], path: Path, column: str, target_files: Sequence[Path], encoding: str
) -> Iterator[Row]:
    """Sets `column` to a tuple, with one line from each of `target_files`."""
    keys = [f"target file {number}" for number, _ in enumerate(target_files, start=1)]
    for key, target_file in zip(keys, target_files, strict=True):
        rows = join_column_file(rows, path, key, target_file, encoding)
    for row in rows:
        references = tuple(map(row.fields.pop, keys))
        yield replace(row, fields=row.fields | {column: references})


def extract_pairs(
    rows: Iterable[Row],
    source: str,
    target: str | Sequence[str],
    read_second_text: Callable[[Row], str] | None = None,
    target_type: TargetType = "text",
    source_separator: str = SENTENCE_SEPARATOR,
) -> Iterator[Pair]:
    """Yields the source, a reference and any second text, for each reference. Empty rows are logged and skipped."""
    target_columns = _list_columns(target)

    def read_texts(row: Row) -> list[tuple[str, str]]:
        text, references = (
            row.get_text(source, "--source", source_separator),
            row.get_references(target_columns, target_type),
        )
        return [(text, reference) for reference in references] if text.strip() else []

    for row, pairs in skip_empty_rows(rows, read_texts, [source, *target_columns]):
        second_texts = (read_second_text(row),) if read_second_text else ()
        yield from (Pair((*texts, *second_texts), row.location) for texts in pairs)


def _list_columns(columns: str | Sequence[str]) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns)
