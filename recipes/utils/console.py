"""Log messages and progress bars on standard error. Text quoted from a user's file is never interpreted as markup."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_PROGRESS_LOG_INTERVAL_SECONDS = 30.0
_MAX_LISTED_LOCATIONS = 16
_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Prints each record on one line, above any progress bar. Ranks above 0 print only errors."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR or _is_main_process():
            _console.print(escape_control_characters(self.format(record)))


logger = logging.getLogger("summ_ops.recipes")
logger.addHandler(_ConsoleHandler())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False  # a handler on the root logger would print each message again


def _is_main_process() -> bool:
    return os.environ.get("RANK", "0") in ("0", "-1", "")


def escape_control_characters(text: str) -> str:
    """Replaces control characters, line separators and lone surrogates with JSON's `\\uXXXX` escapes."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def format_locations(locations: Sequence[str]) -> str:
    """Joins row locations without repeating their common prefix, as in "rows.csv, line 3, 7, 9"."""
    prefix, omitted_count = locations[0].rpartition(" ")[0] + " ", len(locations) - _MAX_LISTED_LOCATIONS
    others = [location.removeprefix(prefix) for location in locations[1:_MAX_LISTED_LOCATIONS]]
    return ", ".join([locations[0], *others]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def track_progress(description: str, *, bar: bool = True) -> Iterator[Callable[..., None]]:
    """Yields `update(fraction, note="")`, where `fraction` is None if the total is unknown.

    It advances a progress bar if `bar` is set and standard error is a terminal, and otherwise logs periodically.
    """
    columns = [TextColumn(description), BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TimeRemainingColumn()]
    columns.append(TextColumn("{task.description}", markup=False))
    display = Progress(
        *columns,
        console=_console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not (bar and _console.is_interactive and _is_main_process()),
    )
    task = display.add_task("", total=1.0)
    last_log_time = time.monotonic()

    def update_progress(fraction: float | None, note: str = "") -> None:
        nonlocal last_log_time
        display.update(task, completed=fraction, description=note)
        if display.disable and time.monotonic() - last_log_time >= _PROGRESS_LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            percentage = "" if fraction is None else f" {min(fraction, 1):.0%}"
            logger.info(f"{description}{percentage} {note}".rstrip())

    with display:
        yield update_progress
