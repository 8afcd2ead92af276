"""Rows that hold a book: `{"chapters": [{"source": ..., "target": ...}, ...], "target": ...}`.

One model summarizes chapters. A second, fine-tuned from it, summarizes the chapter summaries (Pang et al., 2022).
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

from summ_ops.recipes.data.rows import Row

_CHAPTERS_COLUMN = "chapters"
BookLevel = Literal["chapter", "book"]


def join_summaries(summaries: Iterable[str]) -> str:
    return "\n".join(filter(None, map(str.strip, summaries)))


def get_chapters(book: Row, source: str) -> list[Row]:
    """Each item of the column `chapters` is either a row or a bare text, which becomes the column `source`."""
    chapters = book.get_value(_CHAPTERS_COLUMN, "") if book.has_column(_CHAPTERS_COLUMN) else None
    if not isinstance(chapters, list):
        raise ValueError(f"{book.location}: a book needs a column {_CHAPTERS_COLUMN!r} that holds a list")
    return [
        replace(book, fields=chapter if isinstance(chapter, dict) else {source: chapter}, chapter=number)
        for number, chapter in enumerate(chapters, start=1)
    ]


def read_book_rows(books: Iterable[Row], level: BookLevel, source: str, target: str) -> Iterator[Row]:
    """Yields the chapters or, at the book level, each book with its chapters' first references as the source."""
    for book in books:
        chapters = get_chapters(book, source)
        if level == "chapter":
            yield from chapters
        else:
            summaries = join_summaries(text for chapter in chapters for text in chapter.get_references([target])[:1])
            yield replace(book, fields=book.fields | {source: summaries})
