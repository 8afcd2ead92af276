"""Checks that writing an output file destroys neither an input nor a model."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from summ_ops.recipes.data.formats import get_suffix
from summ_ops.recipes.data.output_formats import get_output_format

_PAGE_SUFFIXES = {"--html": (".html", ".htm"), "--svg": (".svg",)}
# No loader reads these, so results may be kept beside a model.
_RESULT_SUFFIXES = ".jsonl", ".ndjson", ".csv", ".tsv", ".tab", ".parquet", ".pq", ".html", ".htm", ".svg", ".partial"
_WEIGHT_PATTERNS = "*.safetensors", "pytorch_model*.bin"
_RUN_PATTERNS = "best/*", "stages/**/*", "tensorboard/*"


def check_output(
    output: Path,
    inputs: Iterable[Path | int | None],
    option: str = "--output",
    *,
    models: Iterable[str | Path | None] = (),
) -> None:
    """Validates the path that a command is about to write.

    Args:
        inputs: The paths or file descriptors that the command reads.
        option: The flag that names `output`. "--html" and "--svg" write those formats, and any other flag writes rows.
        models: The directories of the models that the command reads. An item that is no directory is ignored.

    Raises:
        ValueError: `check_replaceable` rejects `output`, or its suffix names a format that `option` does not write.
    """
    check_replaceable(output, inputs, option, models=models)
    if not (suffixes := _PAGE_SUFFIXES.get(option)):
        get_output_format(output, option)
    elif output.suffix.lower() not in ("", *suffixes):
        raise ValueError(f"{option} {output} must end in {suffixes[0]}")


def check_replaceable(
    output: Path, inputs: Iterable[Path | int | None], option: str, *, models: Iterable[str | Path | None] = ()
) -> None:
    """Raises `ValueError` if `output` is not writable, or is an input or a model's file under any name or link."""
    if _is_among(output, inputs):
        raise ValueError(f"{option} {output} is also an input; choose another name")
    # /dev/stdout is a link to the file that the shell opened, and replacing it would discard what `>>` appends to.
    if _is_among(output, [stream.fileno() for stream in (sys.__stdout__, sys.__stderr__) if stream]):
        raise ValueError(f"{option} {output} is this command's standard output or error; choose another name")
    destination = output.resolve()
    # A file that does not exist yet, such as added_tokens.json, would change the model too.
    directories = [path.parent for path in (output, destination) if _is_model_file(path) and _holds_model(path.parent)]
    directories += [Path(model) for model in models if model and _is_among(output, _iterate_model_files(Path(model)))]
    if directories:
        raise ValueError(f"{option} {output} would change the model in {directories[0]}; choose another name")
    if output.exists() and not output.is_file():
        raise ValueError(f"{option} {output} is not a regular file; choose another name")
    if output.exists() and not os.access(output, os.W_OK):
        raise ValueError(f"{option} {output} is read-only; choose another name")
    if not destination.parent.is_dir() or not os.access(destination.parent, os.W_OK):
        raise ValueError(f"{option} {output}: {destination.parent} is not a writable directory")


def _is_among(path: Path, files: Iterable[Path | int | None]) -> bool:
    statuses = (os.stat(file) for file in files if file is not None)  # noqa: PTH116
    return path.exists() and any(os.path.samestat(path.stat(), status) for status in statuses)


def _holds_model(directory: Path) -> bool:
    return (directory / "config.json").is_file() and any(any(directory.glob(name)) for name in _WEIGHT_PATTERNS)


def _is_model_file(path: Path) -> bool:
    return path.name == "metrics.jsonl" or get_suffix(path) not in _RESULT_SUFFIXES


def _iterate_model_files(directory: Path) -> Iterator[Path]:
    yield from (path for path in directory.glob("*") if path.is_file() and _is_model_file(path))
    yield from (path for pattern in _RUN_PATTERNS for path in directory.glob(pattern) if path.is_file())
