"""The arguments and options that several commands share."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from summ_ops.recipes.data.formats import Format, ReadOptions

Command = Callable[..., None]
DEFAULT_TARGETS = ("target",)
_SINGLE_INPUT_FLAGS = "--source", "--knowledge", "--question", "--prediction", "--prediction-file", "--valid", "--model"
FileArgument = Annotated[
    Path,
    Argument(
        metavar="FILE", help="JSON Lines, JSON, CSV, TSV, Parquet or lines of text, optionally .gz; or a directory."
    ),
]
FormatOption = Annotated[Format | None, Option(help="The file format, overriding the file suffix.")]
EncodingOption = Annotated[str | None, Option(help="The file encoding, if not UTF-8; for example gb18030 or cp1252.")]
NoHeaderOption = Annotated[
    bool | None, Option("--no-header", help="A CSV or TSV file starts with data; its columns are numbered from 1.")
]
TargetFileOption = Annotated[
    list[Path] | None, Option(metavar="FILE", help="A text file with one target per line. Can be repeated.")
]
SourceOption = Annotated[str, Option(metavar="COLUMN", help="The column of documents.")]
TargetOption = Annotated[str, Option(metavar="COLUMN", help="The column of reference summaries.")]
TargetsOption = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="A column of reference summaries. Can be repeated.", show_default="target"),
]
SecondColumnOption = Annotated[
    str | None,
    Option("--knowledge", "--question", metavar="COLUMN", help="The second text's column, if named otherwise."),
]
OutputOption = Annotated[
    Path | None,
    Option(metavar="FILE", help="A .jsonl, .json, .csv, .tsv or .parquet file, in place of standard output."),
]
DeviceOption = Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default, a GPU if there is one.")]


def add_options(options: dict[str, Any]) -> Callable[[Command], Command]:
    """Replaces `**_` in a command's signature with `options`, which default to None and appear in `context.params`."""

    def replace_signature(command: Command) -> Command:
        *parameters, _ = inspect.signature(command).parameters.values()
        shared = (
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in options.items()
        )
        command.__signature__ = inspect.Signature([*parameters, *shared])  # type: ignore[attr-defined]
        return command

    return replace_signature


def get_explicit_options(context: typer.Context, names: Iterable[str]) -> dict[str, Any]:
    return {name: context.params[name] for name in names if context.params.get(name) is not None}


def get_read_options(context: typer.Context) -> ReadOptions:
    """The options name every column that the command reads, so that Parquet's other columns are not decoded."""
    values = get_explicit_options(context, ["target", "prediction", "second_column"]).values()
    columns = [column for value in values for column in ([value] if isinstance(value, str) else value)]
    return ReadOptions(
        context.params["source"],
        other_columns=(*DEFAULT_TARGETS, *columns) if "target" in context.params else tuple(columns),
        has_header=not context.params.get("no_header"),
        **get_explicit_options(context, ["format", "encoding"]),
    )


def reject_repeated_inputs(arguments: Sequence[str]) -> None:
    """Raises `ValueError` if a flag that selects one input is repeated, since the parser would keep only the last."""
    flags = [argument.partition("=")[0] for argument in arguments]
    for flag in _SINGLE_INPUT_FLAGS:
        if flags.count(flag) > 1:
            raise ValueError(f"{flag} can be given only once")
