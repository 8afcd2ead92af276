"""Import guards for optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_train_extra(package: str, purpose: str) -> Iterator[None]:
    """Wraps the import of `package`, adding installation instructions to a `ModuleNotFoundError`."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{purpose} needs the train extra, or: pip install {package}"
        raise ModuleNotFoundError(message, name=error.name) from error
