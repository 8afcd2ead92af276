"""The options, input handling and result stream of the commands that run a model."""

__lazy_modules__ = ["torch", "summ_ops.recipes.inference.predictor", "summ_ops.recipes.inference.summarizer"]

import collections
import dataclasses
import io
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer
from typer import Argument, Option

from summ_ops.recipes.cli.options import (
    DeviceOption,
    EncodingOption,
    FormatOption,
    NoHeaderOption,
    SecondColumnOption,
    get_explicit_options,
    get_read_options,
)
from summ_ops.recipes.cli.process import load_torch
from summ_ops.recipes.data import documents
from summ_ops.recipes.data.books import get_chapters
from summ_ops.recipes.data.output_paths import check_output
from summ_ops.recipes.data.rows import Row
from summ_ops.recipes.inference.predictor import Predictor, Summary
from summ_ops.recipes.inference.summarizer import Summarizer
from summ_ops.recipes.utils.console import format_count, track_progress

_STANDARD_INPUT = Path("-")


def _make_chunking_option(*names: str, help: str, **options: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Long documents (by default, summarized in chunks)", **options)


def make_search_option(help: str, **options: Any) -> Any:
    return Option(help=help, rich_help_panel="Search (defaults come from the model)", **options)


FilesArgument = Annotated[
    list[Path] | None, Argument(metavar="FILE...", help="Text files, tables, directories, or - for standard input.")
]
INPUT_OPTIONS: dict[str, Any] = {
    "text": Annotated[list[str] | None, Option(help="The text of a document. Can be repeated.")],
    "format": FormatOption,
    "encoding": EncodingOption,
    "no_header": NoHeaderOption,
}
BOOK_OPTIONS: dict[str, Any] = {
    "book_model": Annotated[
        str | None,
        _make_chunking_option(metavar="MODEL", help="Treat rows as books; this model reads the chapter summaries."),
    ]
}
_SOURCE_OPTIONS: dict[str, Any] = {
    "batch_size": Annotated[int | None, Option(help="Documents to read at a time; 1 answers each piped row at once.")],
    "prefix": Annotated[
        str | None, Option(help="Text before each source, in place of the model's own; a chat model's instruction.")
    ],
    "summary_ratio": Annotated[
        float | None, _make_chunking_option(help="Maximum summary length, as a fraction of the document's tokens.")
    ],
    "truncate": Annotated[bool | None, _make_chunking_option("--truncate", help="Read only up to the source limit.")],
    "max_source_tokens": Annotated[
        int | None, _make_chunking_option(help="A source limit in place of the model's own.")
    ],
}
_LANGUAGE_OPTIONS: dict[str, Any] = {
    "src_lang": Annotated[str | None, Option(help="For mBART or NLLB: the source's language code, such as fr_XX.")],
    "tgt_lang": Annotated[str | None, Option(help="For mBART or NLLB: the output's language code.")],
}
SEARCH_OPTIONS: dict[str, Any] = {
    name: Annotated[value_type | None, make_search_option(help)]
    for name, value_type, help in [
        ("num_beams", int, "Beam width; 1 is greedy search."),
        ("min_new_tokens", int, "Minimum length of the whole summary, in tokens."),
        ("max_new_tokens", int, "Maximum length of the whole summary, in tokens."),
        ("length_penalty", float, "Higher values favor longer summaries."),
        ("no_repeat_ngram_size", int, "Never repeat an n-gram of this size; 0 allows repeats."),
        ("encoder_no_repeat_ngram_size", int, "Never copy an n-gram of this size from the source; 0 allows it."),
        ("repetition_penalty", float, "Values above 1 discourage tokens that the summary already has."),
        ("coverage_penalty", float, "Penalize repeated attention to a word; for pointer-generator and seq2seq."),
        ("ban_unk", bool, "Never generate the unknown-word token."),
        ("do_sample", bool, "Sample tokens at random."),
        ("temperature", float, "With --do-sample: higher values give more varied text."),
        ("top_k", int, "With --do-sample: sample from this many top tokens; 0 means all."),
        ("top_p", float, "With --do-sample: sample from the top tokens with this cumulative probability."),
    ]
}
INFERENCE_OPTIONS: dict[str, Any] = {
    "second_column": SecondColumnOption,
    "device": DeviceOption,
    "dtype": Annotated[
        Literal["float32", "bfloat16", "float16", "int8"] | None,
        Option(help="Overrides the model's dtype. int8 runs on a CPU."),
    ],
    **_LANGUAGE_OPTIONS,
    **_SOURCE_OPTIONS,
    **SEARCH_OPTIONS,
    "seed": Annotated[int | None, make_search_option("The random seed for sampling.", min=0, max=2**63 - 1)],
}


def list_input_paths(
    context: typer.Context, files: Sequence[Path] | None, output: Path | None, output_flag: str
) -> list[Path]:
    """Returns the files to read, and checks that `output` is writable and not among them."""
    if not (files or context.params["text"]):
        if sys.stdin.isatty():
            raise ValueError("pass a FILE, a directory, --text, or a document on standard input")
        files = [_STANDARD_INPUT]
    paths = documents.list_files(files or (), get_read_options(context))
    if paths.count(_STANDARD_INPUT) > 1:
        raise ValueError("standard input can be read only once")
    if output:
        inputs = [_get_stdin_descriptor() if path == _STANDARD_INPUT else path for path in paths]
        check_output(output, inputs, output_flag)
    return paths


def read_input_rows(context: typer.Context, paths: Iterable[Path], *, all_columns: bool = True) -> Iterator[Row]:
    """Yields the rows of --text, and then those of `paths`. Without `all_columns`, unused ones may hold None."""
    options = get_read_options(context)
    options = dataclasses.replace(options, other_columns=None) if all_columns else options
    for text in context.params["text"] or ():
        yield Row("--text", {context.params["source"]: text}, is_text=True)
    for path in paths:
        if path == _STANDARD_INPUT:
            yield from documents.read_stream(sys.stdin.buffer, "standard input", options)
        else:
            yield from documents.read_file(path, options)


def can_read_twice(path: Path) -> bool:
    return path != _STANDARD_INPUT and (path.is_file() or not path.exists())


def get_source_texts(context: typer.Context, row: Row) -> list[str]:
    """Returns the row's text or, with --book-model, the text of each chapter."""
    column = context.params["source"]
    rows = get_chapters(row, column) if context.params.get("book_model") else [row]
    return [row.get_text(column, "--source") for row in rows]


def load_predictor(context: typer.Context, name: str, predictor_class: type[Predictor] | None = None) -> Any:
    load_torch(context)
    device, dtype = context.params["device"], context.params["dtype"]
    options = {"dtype": dtype and getattr(torch, dtype), **get_explicit_options(context, _LANGUAGE_OPTIONS)}
    return (predictor_class or Predictor).from_pretrained(name, device=device, **options)


def stream_summaries(
    context: typer.Context, predictor: Predictor, rows: Iterable[Row], row_count: int | None, **options: Any
) -> Iterator[tuple[Row, Summary]]:
    """Yields each row with its result. `row_count` is the total for the progress bar, if it is known."""
    pending_rows: collections.deque[Row] = collections.deque()
    book_model = context.params.get("book_model")

    def enqueue_rows() -> Iterator[Any]:
        for row in rows:
            pending_rows.append(row)
            texts = get_source_texts(context, row)  # always, so that a missing column's error names --source
            yield texts if book_model else row

    options |= get_explicit_options(context, _SOURCE_OPTIONS | SEARCH_OPTIONS)
    if book_model:
        book_predictor = predictor if book_model == context.params["model"] else load_predictor(context, book_model)
        if not (isinstance(predictor, Summarizer) and isinstance(book_predictor, Summarizer)):
            raise ValueError("--book-model needs two models that generate text")
        if context.params["second_column"] or predictor.task.second_column:
            raise ValueError("--book-model is for models that read one text")
        summaries = predictor.stream_books(enqueue_rows(), book_predictor, **options)
    else:
        columns = {"column": context.params["source"], "second_column": context.params["second_column"]}
        summaries = predictor.stream(enqueue_rows(), **columns | options)
    torch.seed() if context.params["seed"] is None else torch.manual_seed(context.params["seed"])
    # A progress bar would be interleaved with rows that are written to the terminal.
    show_bar = not sys.stdout.isatty() or bool(context.params.get("output", True))
    with track_progress("Summarizing", bar=show_bar) as update_progress:
        for count, summary in enumerate(summaries, start=1):
            yield pending_rows.popleft(), summary
            update_progress(count / row_count if row_count else None, format_count(count, "document"))


def _get_stdin_descriptor() -> int | None:
    try:
        return sys.stdin.fileno()
    except io.UnsupportedOperation:
        return None
