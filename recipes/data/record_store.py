"""An append-only list on disk, so that a corpus need not fit in memory."""

import os
import pickle
import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

_PAGE_BYTES = 1 << 14  # holds several rows, to reduce system calls
_ROWS_PER_QUERY = 16


class RecordStore[Item]:
    """Pickled items in a temporary SQLite database, which moves from memory to an unnamed file as it grows."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._length = 0
        self._database = sqlite3.connect("", check_same_thread=False)  # tokenizers iterates from its own thread
        weakref.finalize(self, self._database.close)
        self._execute_sql(f"PRAGMA page_size = {_PAGE_BYTES}")
        self._execute_sql("PRAGMA journal_mode = OFF")
        self._execute_sql("BEGIN")
        self._execute_sql("CREATE TABLE items (item BLOB)")
        for item in items:
            self.append(item)

    def _execute_sql(self, statement: str, *values: object) -> list[Any]:
        try:
            return self._database.execute(statement, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise OSError(
                f"could not store the data in a temporary file (TMPDIR sets its location): {error}"
            ) from error

    def append(self, item: Item) -> None:
        self._execute_sql("INSERT INTO items VALUES (?)", pickle.dumps(item))
        self._length += 1

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Item:
        if not 0 <= index < len(self):
            raise IndexError(index)
        return pickle.loads(self._execute_sql("SELECT item FROM items WHERE rowid = ?", int(index) + 1)[0][0])

    def __iter__(self) -> Iterator[Item]:
        for start in range(0, len(self), _ROWS_PER_QUERY):
            records = self._execute_sql("SELECT item FROM items WHERE rowid > ? LIMIT ?", start, _ROWS_PER_QUERY)
            yield from (pickle.loads(content) for (content,) in records)

    def sample_evenly(self, max_count: int) -> Iterator[Item]:
        return map(self.__getitem__, get_evenly_spaced_indices(len(self), max_count))


def get_temporary_directory() -> str | None:
    """Returns SQLite's choice for large files, since `tempfile`'s /tmp is often in memory. None selects the latter."""
    return next((path for path in (os.environ.get("TMPDIR"), "/var/tmp") if path and os.access(path, os.W_OK)), None)


def get_evenly_spaced_indices(length: int, max_count: int) -> range:
    return range(0, length, -(-length // max(max_count, 1)) or 1)
