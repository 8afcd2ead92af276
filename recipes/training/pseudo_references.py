"""Pseudo-references: the greedy output of each decoding direction, which the other direction reads in training.

They reveal the training text, so a run saves only their count and digest, and decodes them again when it resumes.
"""

import itertools
import json
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from summ_ops.recipes.data.pairs import Pair, Pairs, iterate_column
from summ_ops.recipes.inference.summarizer import MIN_SOURCE_TOKENS, Summarizer
from summ_ops.recipes.training.run_directory import write_json
from summ_ops.recipes.utils.console import format_count, logger, track_progress

_DIRECTIONS = "left-to-right", "right-to-left"
_MIN_DECODED_ROWS = 64
_FORMAT_1_FILE = "pseudo-references-{}.jsonl"  # has the texts themselves


def add_pseudo_references(
    pairs: Pairs,
    model_directories: Sequence[Path],
    directory: Path,
    *,
    max_source_tokens: int,
    device: torch.device,
    deadline: float,
) -> Pairs:
    """Appends both pseudo-references to as many of `pairs` as can be decoded by `deadline`, and returns those pairs.

    Args:
        model_directories: The models that decode left to right and right to left.
        directory: Where their count and digest are saved, so that a resumed run trains on the same pairs.
    """

    def decode_rows(max_row_count: int, deadline: float) -> Iterator[tuple[str, ...]]:
        max_tokens = max(max_source_tokens, MIN_SOURCE_TOKENS)
        outputs = [
            Summarizer.from_pretrained(model_directory, device=device, streams=direction).stream(
                iterate_column(pairs, 0), num_beams=1, truncate=True, max_source_tokens=max_tokens
            )
            for model_directory, direction in zip(model_directories, _DIRECTIONS, strict=True)
        ]
        with track_progress("Decoding") as update_progress:
            results = itertools.islice(zip(*outputs, strict=True), max_row_count)
            for row_count, (forward, backward) in enumerate(results, start=1):
                yield forward.text, backward.text
                update_progress(row_count / max_row_count)
                if row_count >= _MIN_DECODED_ROWS and time.monotonic() > deadline:
                    break

    if not pairs:
        return pairs
    record_path = directory / f"decoded-rows-{pairs.digest[:12]}.json"
    record = _read_record(record_path)
    if (format_1_path := directory / _FORMAT_1_FILE.format(pairs.digest[:12])).is_file():
        texts = _read_format_1_texts(format_1_path)
    else:
        texts = decode_rows(record[0], math.inf) if record else decode_rows(len(pairs), deadline)
    decoded_pairs = Pairs(
        Pair((*pair.texts[:2], *references), pair.location) for references, pair in zip(texts, pairs, strict=False)
    )
    if record:  # another device may break a tie in decoding differently, which must not count as other data
        decoded_pairs.digest = record[1]
    write_json(record_path, {"row_count": len(decoded_pairs), "digest": decoded_pairs.digest})
    note = f" of {len(pairs):,}, as time allowed" if len(decoded_pairs) < len(pairs) else ""
    logger.info(f"Pseudo-references for {format_count(len(decoded_pairs), 'row')}{note}")
    return decoded_pairs


def delete_format_1_texts(directory: Path) -> None:
    """Deletes the pseudo-references that a run of format 1 saved in `directory`."""
    for path in directory.glob(_FORMAT_1_FILE.format("?" * 12)):
        path.unlink()


def _read_record(path: Path) -> tuple[int, str] | None:
    if not path.is_file():
        return None
    try:
        record = json.loads(path.read_bytes())
        return int(record["row_count"]), str(record["digest"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is corrupt: {error}") from error


def _read_format_1_texts(path: Path) -> Iterator[tuple[str, ...]]:
    with path.open("rb") as lines:
        for row in map(json.loads, lines):
            yield tuple(row[direction] for direction in _DIRECTIONS)
