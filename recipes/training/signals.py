"""Defers SIGINT and SIGTERM until the current optimizer step ends."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
    """Yields an event that SIGINT or SIGTERM sets, in place of raising.

    A second SIGINT acts at once. A second SIGTERM does not, since a launcher also forwards the one that it received.
    """
    interrupted = threading.Event()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.getsignal(number) for number in signal_numbers}

    def handle_signal(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, previous_handlers[signal.SIGINT])

    for number in signal_numbers:
        signal.signal(number, handle_signal)
    try:
        yield interrupted
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
