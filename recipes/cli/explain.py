"""`summ-ops explain`."""

__lazy_modules__ = ["summ_ops.models", "summ_ops.recipes.explanation.explainer", "summ_ops.recipes.explanation.page"]

import itertools
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from summ_ops.models import resolve_checkpoint_directory
from summ_ops.recipes.cli import inference_options
from summ_ops.recipes.cli.options import SourceOption, add_options
from summ_ops.recipes.cli.process import load_torch
from summ_ops.recipes.data.output_paths import check_replaceable
from summ_ops.recipes.data.output_writer import write_text
from summ_ops.recipes.explanation.explainer import Explainer
from summ_ops.recipes.explanation.page import render_page
from summ_ops.recipes.utils.console import format_count, logger


@add_options(inference_options.INPUT_OPTIONS | inference_options.INFERENCE_OPTIONS)
def explain_summaries(
    context: typer.Context,
    model: Annotated[str, Argument(metavar="MODEL", help="A pointer-generator, copynet, ms-pointer or seq2seq.")],
    html: Annotated[Path, Option(metavar="FILE.html", help="The HTML file to write.")],
    files: inference_options.FilesArgument = None,
    rows: Annotated[int, Option(min=1, help="The number of rows to explain, from the first.")] = 20,
    source: SourceOption = "source",
    **_: Any,
) -> None:
    """Write an HTML page that shows how much of each summary word was copied, and from where."""
    load_torch(context)
    paths = inference_options.list_input_paths(context, files, html, "--html")
    directory = resolve_checkpoint_directory(model)
    check_replaceable(html, [], "--html", models=[directory])
    explainer = inference_options.load_predictor(context, str(directory), Explainer)
    # The search receives every row, so that its batches, and therefore its samples and ties, match `summarize`.
    searched_rows, counted_rows = itertools.tee(inference_options.read_input_rows(context, paths, all_columns=False))
    results = inference_options.stream_summaries(context, explainer, searched_rows, rows)
    explanations = [
        (replace(row, origin=_shorten_path(row.origin)).location, explainer.explain_parts(summary))
        for row, summary in itertools.islice(results, min(rows, sys.maxsize))
    ]
    del results, searched_rows  # closes the progress bar, and lets tee discard the rows that are only counted
    omitted_count = sum(1 for _ in counted_rows) - len(explanations)
    write_text(render_page(_shorten_path(model), explainer.model, explanations, omitted_count), html)
    note = (
        f"; omitted {format_count(omitted_count, 'more row')}, which a higher --rows would show"
        if omitted_count
        else ""
    )
    logger.info(f"Wrote {format_count(len(explanations), 'row')} to {html}{note}")


def _shorten_path(name: str) -> str:
    """Reduces an absolute path to its last component, since the page may be shared."""
    return Path(name).name if Path(name).is_absolute() else name
