"""JSON Lines, and JSON files that hold an array of rows."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from summ_ops.recipes.data.formats import NumberedRow
from summ_ops.recipes.utils import size_limits

CHUNK_LENGTH = 1 << 16  # characters
_MAX_LITERAL_LENGTH = 16  # a syntax error this close to the end of the buffer may be a partly read literal
_NON_WHITESPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()


def read_json_lines(lines: Iterable[str], name: str) -> Iterator[NumberedRow]:
    for number, line in enumerate(lines, start=1):
        if line.isspace() or not line:
            continue
        try:
            fields = json.loads(line.rstrip("\n"))
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            excerpt = "" if line.lstrip().startswith("{") else f", in a line that starts {line.strip()[:20]!r}"
            hint = "--format json for an array" if line.lstrip().startswith("[") else "--format"
            raise ValueError(
                f"{name}, line {number}: {cause}{excerpt}; expected one JSON object per line, or {hint}"
            ) from error
        except (RecursionError, ValueError) as error:  # Python's limits on nesting depth and integer digits
            raise ValueError(f"{name}, line {number}: {error}") from error
        if not isinstance(fields, dict):
            raise ValueError(f"{name}, line {number}: expected one JSON object per line, not {line.strip()[:40]}")
        yield number, fields


def read_json_rows(chunks: Iterator[str], name: str) -> Iterator[NumberedRow]:
    """Yields the objects of an array, or of a sequence of concatenated objects, with their row numbers."""
    parser, numbers = _IncrementalParser(chunks, name), itertools.count(1)
    while parser.peek_character():
        if not parser.consume_character("["):
            yield next(numbers), parser.parse_row()
            continue
        while not parser.consume_character("]"):
            yield next(numbers), parser.parse_row()
            if not parser.consume_character(",") and (character := parser.peek_character()) != "]":
                cause = "expected , or ] after a row" if character else "the file ends inside its array"
                raise ValueError(f"{parser.location}: {cause}")


class _IncrementalParser:
    """Parses from a buffer that holds at least the current row."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self.chunks, self.name, self.buffer, self.position, self.first_line_number = chunks, name, "", 0, 1

    @property
    def location(self) -> str:
        line_number = self.first_line_number + self.buffer.count("\n", 0, self.position)
        return f"{self.name}, line {line_number}"

    def peek_character(self) -> str:
        """Skips whitespace, and returns the next character, or "" at the end of the file."""
        while not (match := _NON_WHITESPACE.search(self.buffer, self.position)):
            if not self._extend_buffer():
                return ""
        self.position = match.start()
        return match[0]

    def consume_character(self, expected: str) -> bool:
        matches = self.peek_character() == expected
        self.position += matches
        return matches

    def parse_row(self) -> dict[str, Any]:
        if self.peek_character() != "{":
            excerpt = self.buffer[self.position :][:20].partition("\n")[0] or "the end of the file"
            raise ValueError(f"{self.location}: expected a JSON object for each row, not {excerpt}")
        while True:
            try:
                fields, self.position = _DECODER.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                is_partial = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - _MAX_LITERAL_LENGTH
                if is_partial and len(self.buffer) - self.position > size_limits.MAX_CHARACTERS:
                    raise size_limits.create_length_error(self.location, "a row") from None
                if not (is_partial and self._extend_buffer()):
                    self.position = error.pos
                    raise ValueError(f"{self.location}: {error.msg.removesuffix(' at')}; expected JSON") from error
            except (RecursionError, ValueError) as error:
                raise ValueError(f"{self.location}: {error}") from error
            else:
                return fields

    def _extend_buffer(self) -> bool:
        """Doubles the unparsed part of the buffer, so that a row of length n is parsed O(log n) times."""
        chunks, missing_length = [], max(len(self.buffer) - self.position, CHUNK_LENGTH)
        while missing_length > 0 and (chunk := next(self.chunks, None)) is not None:
            chunks.append(chunk)
            missing_length -= len(chunk)
        if chunks:
            self.first_line_number += self.buffer.count("\n", 0, self.position)
            self.buffer, self.position = "".join([self.buffer[self.position :], *chunks]), 0
        return bool(chunks)
