"""`summ-ops evaluate`."""

__lazy_modules__ = [
    "summ_ops.recipes.evaluation.metrics",
    "summ_ops.recipes.inference.predictor",
    "summ_ops.recipes.inference.summarizer",
]

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer
from typer import Option

from summ_ops.recipes.cli import inference_options
from summ_ops.recipes.cli.options import (
    DEFAULT_TARGETS,
    EncodingOption,
    FileArgument,
    FormatOption,
    NoHeaderOption,
    SourceOption,
    TargetFileOption,
    TargetsOption,
    add_options,
    get_explicit_options,
    get_read_options,
)
from summ_ops.recipes.cli.process import suspend_garbage_collection
from summ_ops.recipes.data.output_formats import format_json
from summ_ops.recipes.data.pairs import PREDICTION_FILE_COLUMN, read_labeled_rows
from summ_ops.recipes.data.rows import Row, TargetType, skip_empty_rows
from summ_ops.recipes.evaluation.metrics import get_scorer
from summ_ops.recipes.evaluation.report import format_table, round_scores
from summ_ops.recipes.inference.predictor import Predictor
from summ_ops.recipes.inference.summarizer import Summarizer
from summ_ops.recipes.settings import GeometryTaskName
from summ_ops.recipes.utils.console import format_flag, logger


def _make_rouge_option(help: str, **options: Any) -> Any:
    return Option(help=help, rich_help_panel="ROUGE (defaults come from the data)", **options)


Metric = Literal["rouge", "bleu", "accuracy", "tags", "answers", GeometryTaskName]
_ROUGE_OPTIONS: dict[str, Any] = {
    "words": Annotated[
        Literal["ascii", "mixed", "unicode"] | None,
        _make_rouge_option("rouge-score's tokenization, that plus other scripts, or whole words in any script."),
    ],
    "stem": Annotated[bool | None, _make_rouge_option("Match ASCII words by their Porter stems. On by default.")],
    "sentences": Annotated[
        Literal["lines", "punctuation"] | None, _make_rouge_option("For Lsum: split at lines, or at punctuation too.")
    ],
    "lead": Annotated[int | None, _make_rouge_option("The number of sentences in the lead baseline.", min=1)],
}
_MODEL_OPTIONS = inference_options.BOOK_OPTIONS | inference_options.INFERENCE_OPTIONS
_TARGET_TYPES: dict[str, TargetType] = {"rouge": "text", "bleu": "text", "answers": "answer", "accuracy": "scalar"}
_REPORTED_OPTIONS = "num_beams", "min_new_tokens", "max_new_tokens", "length_penalty", "no_repeat_ngram_size"


@add_options(_ROUGE_OPTIONS | _MODEL_OPTIONS)
def evaluate_predictions(
    context: typer.Context,
    file: FileArgument,
    model: Annotated[str | None, Option("--model", metavar="MODEL", help="Score this model's summaries.")] = None,
    prediction: Annotated[str | None, Option(metavar="COLUMN", help="Score the summaries in this column.")] = None,
    prediction_file: Annotated[
        Path | None, Option(metavar="FILE", help="Score a file of one summary per line.")
    ] = None,
    source: SourceOption = "source",
    target: TargetsOption = None,
    target_file: TargetFileOption = None,
    format: FormatOption = None,
    encoding: EncodingOption = None,
    no_header: NoHeaderOption = None,
    metric: Annotated[Metric | None, Option(help="By default, the metric of the model's task, or ROUGE.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    **_: Any,
) -> None:
    """Score a model or a column against references, and compare it with a lead baseline."""
    if len(get_explicit_options(context, ["model", "prediction", "prediction_file"])) != 1:
        raise ValueError("pass either --model MODEL, --prediction COLUMN or --prediction-file FILE")
    if model is None and (unused := get_explicit_options(context, _MODEL_OPTIONS)):
        raise ValueError(f"{format_flag(next(iter(unused)))} needs --model")
    read_options, targets = get_read_options(context), target or DEFAULT_TARGETS
    rows = list(read_labeled_rows(file, read_options, targets, target_file, "--target-file", prediction_file))
    predictor = inference_options.load_predictor(context, model) if model else None
    name = metric or (predictor.task.default_metric if predictor else "rouge")
    if (options := get_explicit_options(context, _ROUGE_OPTIONS)) and name != "rouge":
        raise ValueError(f"{format_flag(next(iter(options)))} is for --metric rouge, not {name}")
    with suspend_garbage_collection(context):
        compute_scores, target_type = get_scorer(name, **options), _TARGET_TYPES.get(name, "list")
    labeled_rows = list(skip_empty_rows(rows, lambda row: row.get_references(targets, target_type), targets))
    rows, column = [row for row, _ in labeled_rows], prediction or PREDICTION_FILE_COLUMN
    get_text = Row.get_text if target_type == "text" else Row.get_label_text
    predictions = [] if predictor else [get_text(row, column, "--prediction") for row in rows]
    sources = _read_sources(context, rows, name)
    if predictor:
        results = inference_options.stream_summaries(context, predictor, rows, len(rows))
        predictions = [summary.text for _, summary in results]
    scores = compute_scores(sources, predictions, [references for _, references in labeled_rows])
    scores["rows"] = len(rows)
    if predictor and "settings" in scores:
        scores["settings"]["search"] = _get_search_settings(context, predictor)
    print(format_json(round_scores(scores)) if as_json else format_table(scores))


def _read_sources(context: typer.Context, rows: Sequence[Row], metric: str) -> list[str]:
    """Returns [] if the metric uses no sources. They are optional for ROUGE, unless an option refers to them."""
    is_required = context.params["model"] or metric in get_args(GeometryTaskName)
    if not is_required and metric != "rouge":
        return []
    try:
        return ["\n\n".join(inference_options.get_source_texts(context, row)) for row in rows]
    except ValueError as error:
        if is_required or context.params["lead"] or context.params["source"] != "source":
            raise
        logger.info(f"Omitted the lead baseline and the novel n-grams, which need sources. {error}")
        return []


def _get_search_settings(context: typer.Context, predictor: Predictor) -> dict[str, Any]:
    """Returns the values of `_REPORTED_OPTIONS`, and of every explicit model option."""
    search_options = get_explicit_options(context, inference_options.SEARCH_OPTIONS)
    owner = predictor if isinstance(predictor, Summarizer) else predictor.model
    config = owner.resolve_generation_config(**search_options)
    # With --book-model, the final search uses the other model's defaults.
    defaults = {} if context.params["book_model"] else {name: getattr(config, name) for name in _REPORTED_OPTIONS}
    return defaults | get_explicit_options(context, (name for name in _MODEL_OPTIONS if name != "second_column"))
