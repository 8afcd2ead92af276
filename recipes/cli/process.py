"""Process-wide settings. They apply only when the process is the command, not when a program calls `cli.run`."""

import contextlib
import ctypes
import dataclasses
import gc
import importlib
import os
import platform
import time
from collections.abc import Iterator

import typer

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # parameters of glibc's mallopt
_TRIM_THRESHOLD_BYTES, _MMAP_THRESHOLD_BYTES = 1 << 30, 1 << 25  # older glibc rejects a larger mmap threshold


@dataclasses.dataclass(frozen=True)
class StandaloneProcess:
    """The `obj` of the Typer context when the process runs only the command."""

    start_time: float = dataclasses.field(default_factory=lambda: time.monotonic() - time.process_time())


@contextlib.contextmanager
def suspend_garbage_collection(context: typer.Context) -> Iterator[None]:
    """Wraps a large import, and freezes its long-lived objects so that no later collection traverses them."""
    if not context.obj:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def load_torch(context: typer.Context) -> None:
    """Imports and configures torch. A command that runs a model calls this before it uses any lazy import."""
    if not context.obj:
        return
    with suspend_garbage_collection(context):
        torch = importlib.import_module("torch")
        importlib.import_module("summ_ops.models")
    # Small gradients decay into denormals, which are many times slower on a CPU. Threads inherit this setting when
    # they start, so it must precede any tensor operation.
    torch.set_flush_denormal(True)


def configure_malloc(context: typer.Context) -> None:
    """Makes glibc reuse large freed blocks across training steps, instead of mapping and faulting in new pages."""
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ) or "GLIBC_TUNABLES" in os.environ
    if context.obj and platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES):
            mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
