"""`summ-ops summarize`."""

__lazy_modules__ = ["summ_ops.recipes.inference.loading", "summ_ops.recipes.inference.predictor"]

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from summ_ops.io.digests import MODEL_SUFFIXES, compute_directory_digest
from summ_ops.recipes.cli import inference_options
from summ_ops.recipes.cli.options import OutputOption, SourceOption, add_options, get_explicit_options
from summ_ops.recipes.cli.process import load_torch
from summ_ops.recipes.data.output_formats import Fields
from summ_ops.recipes.data.output_paths import check_replaceable
from summ_ops.recipes.data.output_writer import write_rows
from summ_ops.recipes.data.partial_output import get_partial_path, open_partial_output
from summ_ops.recipes.data.rows import Row
from summ_ops.recipes.inference.loading import resolve_model_directory
from summ_ops.recipes.inference.predictor import Summary

# These parameters may change on --resume. The inputs are compared row by row, and the models by their files.
_UNRECORDED_PARAMETERS = "files", "text", "model", "book_model", "output", "resume", "device", "batch_size"


@add_options(inference_options.INPUT_OPTIONS | inference_options.BOOK_OPTIONS | inference_options.INFERENCE_OPTIONS)
def summarize_documents(
    context: typer.Context,
    model: Annotated[str, Argument(metavar="MODEL", help="A model directory, or a name on the Hugging Face Hub.")],
    files: inference_options.FilesArgument = None,
    output: OutputOption = None,
    resume: Annotated[bool, Option("--resume", help="Continue an interrupted run into the same --output.")] = False,
    source: SourceOption = "source",
    prediction: Annotated[str, Option(metavar="COLUMN", help="The new column for the summaries.")] = "summary",
    num_return_sequences: Annotated[
        int | None, inference_options.make_search_option("Results per document; adds score and alternatives.")
    ] = None,
    **_: Any,
) -> None:
    """Write a row for each document, with its summary, tokens_read and finish_reason."""
    if resume and not output:
        raise ValueError("--resume needs --output")
    paths = inference_options.list_input_paths(context, files, output, "--output")
    extra_columns = ["tokens_read", "finish_reason", *(["score", "alternatives"] if num_return_sequences else [])]
    extra_columns.append("chunks")
    if prediction in extra_columns:
        raise ValueError(f"--prediction cannot be {prediction!r}, which this command also writes")

    def get_output_columns(row: Row) -> list[str]:
        names = [prediction, *(f"{prediction}_{name}" if name in row.fields else name for name in extra_columns)]
        if name := next((name for name in names if name in row.fields), None):
            raise ValueError(f"{row.location}: column {name!r} would be overwritten; name a new one with --prediction")
        return names

    def read_valid_rows(paths: Sequence[Path]) -> Iterator[Row]:
        for row in inference_options.read_input_rows(context, paths):
            inference_options.get_source_texts(context, row)
            get_output_columns(row)
            yield row

    def get_result_fields(row: Row, summary: Summary) -> Fields:
        score = None if summary.finish_reason == "empty" else summary.score
        alternatives = [
            {prediction: other.text, "finish_reason": other.finish_reason, "score": other.score}
            for other in summary.alternatives
        ]
        chunks = [
            {"start": chunk.start, "end": chunk.end, "summary": chunk.text, "finish_reason": chunk.finish_reason}
            for chunk in summary.chunks
        ]
        values: list[Any] = [summary.text, summary.tokens_read, summary.finish_reason]
        values += [score, alternatives] if num_return_sequences else []
        values += [chunks] if chunks else []
        return dict(zip(get_output_columns(row), values, strict=False))

    # Regular files are validated first, so that an error in the last row is reported before any inference.
    regular_paths = list(filter(inference_options.can_read_twice, paths))
    row_count = sum(1 for _ in read_valid_rows(regular_paths))
    load_torch(context)
    names = {"MODEL": model, "--book-model": context.params["book_model"]}
    directories = {parameter: resolve_model_directory(name) for parameter, name in names.items() if name}
    rows = read_valid_rows(paths)

    def stream_results(skipped_count: int = 0) -> Iterator[tuple[Row, Fields]]:
        predictor = inference_options.load_predictor(context, str(directories["MODEL"]))
        options = get_explicit_options(context, ["num_return_sequences"])
        remaining_count = row_count - skipped_count if regular_paths == paths else None
        for row, summary in inference_options.stream_summaries(context, predictor, rows, remaining_count, **options):
            yield row, get_result_fields(row, summary)

    if not output:
        write_rows((_get_input_fields(row) | results for row, results in stream_results()), None)
        return
    for path in output, get_partial_path(output):
        check_replaceable(path, regular_paths, "--output", models=directories.values())
    settings = _get_settings(context, directories)
    with open_partial_output(output, settings, rows, _get_input_fields, resume=resume) as partial_output:
        for row, results in stream_results(partial_output.row_count):
            partial_output.append_row(row, _get_input_fields(row), results)


def _get_input_fields(row: Row) -> Fields:
    return {"file": row.origin} if row.is_file else row.fields


def _get_settings(context: typer.Context, model_directories: dict[str, Path]) -> Fields:
    """Returns all that determines a row's result, by flag."""
    digests = {name: compute_directory_digest(path, MODEL_SUFFIXES) for name, path in model_directories.items()}
    return digests | {
        parameter.opts[0]: context.params[str(parameter.name)]
        for parameter in context.command.params
        if parameter.name not in _UNRECORDED_PARAMETERS
    }
