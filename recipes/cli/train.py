"""The commands that write a model."""

__lazy_modules__ = [
    "summ_ops.recipes.tasks.registry",
    "summ_ops.recipes.training.api",
    "summ_ops.recipes.training.conversion",
    "summ_ops.recipes.training.model_source",
    "summ_ops.recipes.training.plan",
]

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from summ_ops.recipes.cli.config_file import ConfigOption
from summ_ops.recipes.cli.options import (
    DEFAULT_TARGETS,
    DeviceOption,
    EncodingOption,
    FileArgument,
    FormatOption,
    NoHeaderOption,
    SecondColumnOption,
    SourceOption,
    TargetFileOption,
    TargetsOption,
    add_options,
    get_explicit_options,
    get_read_options,
)
from summ_ops.recipes.cli.process import configure_malloc, load_torch
from summ_ops.recipes.data import documents
from summ_ops.recipes.data.books import BookLevel, read_book_rows
from summ_ops.recipes.data.pairs import Pair, PairIterable, read_labeled_rows
from summ_ops.recipes.settings import (
    ConfigError,
    Limits,
    Objective,
    OptimizerName,
    Pooling,
    Precision,
    Schedule,
    Strategy,
    TaskName,
)
from summ_ops.recipes.tasks.registry import get_default_objective
from summ_ops.recipes.training.api import train as train_model
from summ_ops.recipes.training.conversion import convert_to_top_down
from summ_ops.recipes.training.model_source import ModelSource
from summ_ops.recipes.training.plan import load_plan, select_resumed_task, select_task
from summ_ops.recipes.utils.console import format_flag

_CHUNK_CHARACTERS = 100_000  # of a long pretraining text, which are tokenized together
# The commands consume these parameters. Every other one goes to `train`, which rejects a name that it does not know.
_CLI_PARAMETERS = {
    *("model_source", "output_directory", "config", "file", "valid", "target_file", "valid_target_file"),
    *("source", "target", "second_column", "format", "encoding", "no_header", "level"),
}


def _declare_limit(text: str) -> Any:
    return Option(help=text, rich_help_panel="Limits (the first one reached ends the run)")


def _declare_setting(text: str) -> Any:
    return Option(help=text, rich_help_panel="Settings (defaults depend on the device and the data)")


def _declare_execution(text: str) -> Any:
    return Option(help=text, rich_help_panel="Execution (these may change on --resume)")


@contextlib.contextmanager
def _use_flags_in_errors() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        message = error.format_message(lambda name: "--out" if name == "output_directory" else format_flag(name))
        raise ValueError(message) from error


OutputOption = Annotated[Path, Option("--out", metavar="DIR", help="A new or empty directory for the model.")]
ResumeOption = Annotated[bool, Option("--resume", help="Continue the run in --out.")]
_SHARED_OPTIONS: dict[str, Any] = {
    "max_steps": Annotated[int | None, _declare_limit("Optimizer steps, over all stages.")],
    "epochs": Annotated[int | None, _declare_limit("Passes over the data, in each stage if there are several.")],
    "max_minutes": Annotated[float | None, _declare_limit("Wall-clock time for this whole command.")],
    "seed": Annotated[int | None, _declare_setting("For the initial weights, the batch order and dropout.")],
    "batch_size": Annotated[int | None, _declare_setting("Rows in one optimizer step, over all processes.")],
    "batch_tokens": Annotated[int | None, _declare_setting("Padded tokens in one step, in place of a row count.")],
    "learning_rate": Annotated[float | None, _declare_setting("The peak learning rate.")],
    "optimizer": Annotated[OptimizerName | None, _declare_setting("adam by default.")],
    "adam_beta2": Annotated[float | None, _declare_setting("0.99 by default.")],
    "weight_decay": Annotated[float | None, _declare_setting("Applied to every weight; for Adam, as in AdamW.")],
    "max_gradient_norm": Annotated[float | None, _declare_setting("The gradient clipping threshold; 2 by default.")],
    "schedule": Annotated[Schedule | None, _declare_setting("The learning-rate schedule; plateau by default.")],
    "warmup_steps": Annotated[int | None, _declare_setting("100 by default.")],
    "vocab_size": Annotated[int | None, _declare_setting("The maximum size of the vocabulary.")],
    "hidden_size": Annotated[int | None, _declare_setting("The width of the LSTMs, or of a Transformer.")],
    "layers": Annotated[int | None, _declare_setting("In a Transformer's encoder, and in its decoder.")],
    "dropout": Annotated[float | None, _declare_setting("At least 0 and below 1.")],
    "mixed_precision": Annotated[
        Precision | None, _declare_execution("bf16 by default on a GPU that supports it. Weights stay float32.")
    ],
    "pass_tokens": Annotated[int | None, _declare_execution("The maximum tokens in a micro-batch.")],
    "gradient_checkpointing": Annotated[bool | None, _declare_execution("Recompute a Transformer's activations.")],
    "shard": Annotated[bool | None, _declare_execution("Shard the weights and the optimizer state (FSDP).")],
    "valid_every": Annotated[int | None, _declare_execution("Steps between validations; an epoch by default.")],
    "save_every": Annotated[int | None, _declare_execution("Steps between saves; about two minutes by default.")],
}


@add_options(_SHARED_OPTIONS)
@_use_flags_in_errors()
def train(
    context: typer.Context,
    model_source: Annotated[
        str,
        Argument(
            metavar="ARCHITECTURE_OR_MODEL",
            help="An architecture, such as pointer-generator, seq2seq, copynet, ms-pointer, pointer-network, bart, "
            "top-down, bidirectional-lstm or bidirectional-transformer; a model directory; or a BART, mBART, "
            "Pegasus, LED, T5 or mT5 on the Hugging Face Hub.",
        ),
    ],
    file: FileArgument,
    output_directory: OutputOption,
    valid: Annotated[Path | None, Option(metavar="FILE", help="Rows whose loss selects the best model.")] = None,
    config: ConfigOption = None,
    source: SourceOption = "source",
    target: TargetsOption = None,
    target_file: TargetFileOption = None,
    valid_target_file: TargetFileOption = None,
    format: FormatOption = None,
    encoding: EncodingOption = None,
    no_header: NoHeaderOption = None,
    second_column: SecondColumnOption = None,
    task: Annotated[TaskName | None, Option(help="BART's fine-tuning task, or a pointer-network's problem.")] = None,
    strategy: Annotated[Strategy | None, Option(help="For a bidirectional model; fine-tuning by default.")] = None,
    level: Annotated[BookLevel | None, Option(help="For rows that are books: train on chapters or on books.")] = None,
    resume: ResumeOption = False,
    device: DeviceOption = None,
    embedding_size: Annotated[int | None, _declare_setting("The width of the LSTMs' word embeddings.")] = None,
    pooling: Annotated[Pooling | None, _declare_setting("For top-down; adaptive adds an importance tagger.")] = None,
    coverage: Annotated[bool | None, _declare_setting("Penalize repeated attention to a source word.")] = None,
    coverage_steps: Annotated[int | None, _declare_setting("Use coverage only for this many final steps.")] = None,
    input_feeding: Annotated[bool | None, _declare_setting("Feed each step's context vector into the next.")] = None,
    label_smoothing: Annotated[float | None, _declare_setting("At least 0 and below 1.")] = None,
    prefix: Annotated[str | None, _declare_setting("Text before each source; it is saved with the model.")] = None,
    src_lang: Annotated[str | None, _declare_setting("For mBART: the sources' language code, such as fr_XX.")] = None,
    tgt_lang: Annotated[str | None, _declare_setting("For mBART: the targets' language code.")] = None,
    max_source_tokens: Annotated[int | None, _declare_setting("Longer sources are truncated in training.")] = None,
    max_target_tokens: Annotated[int | None, _declare_setting("Longer targets are truncated.")] = None,
    **_: Any,
) -> None:
    """Train a model on pairs of a document and its summary."""
    if valid_target_file and not valid:
        raise ValueError("--valid-target-file needs --valid")

    def read_pairs(path: Path, target_paths: list[Path] | None, target_flag: str) -> Iterator[Pair]:
        """It runs only on the main process, after `train` has validated the options."""
        if resume:
            data_task = select_resumed_task(output_directory, load_plan(output_directory))
        else:
            data_task = select_task(initial_model.resolved, {"task": task})
        if level and (second_column or data_task.second_column):
            raise ValueError("--level is for models that read one text")
        targets = target or DEFAULT_TARGETS
        rows = read_labeled_rows(path, get_read_options(context), targets, target_paths, target_flag)
        if level:
            rows = read_book_rows(rows, level, source, targets[0])
        yield from data_task.parse_rows(rows, source, targets, second_column)

    load_torch(context)
    initial_model = ModelSource(model_source)
    validation_pairs = read_pairs(valid, valid_target_file, "--valid-target-file") if valid else ()
    _run_training(context, initial_model, read_pairs(file, target_file, "--target-file"), validation_pairs)


@add_options(_SHARED_OPTIONS)
@_use_flags_in_errors()
def pretrain(
    context: typer.Context,
    model_source: Annotated[
        str,
        Argument(
            metavar="ARCHITECTURE_OR_MODEL",
            help="bart, top-down, a model directory, or a BART on the Hugging Face Hub.",
        ),
    ],
    file: Annotated[Path, Argument(metavar="FILE", help="A text file, a table, or a directory of them.")],
    output_directory: OutputOption,
    valid: Annotated[Path | None, Option(metavar="FILE", help="Text whose loss selects the best model.")] = None,
    config: ConfigOption = None,
    source: SourceOption = "source",
    format: FormatOption = None,
    encoding: EncodingOption = None,
    no_header: NoHeaderOption = None,
    objective: Annotated[Objective | None, Option(help="BART's denoising, or one of its baselines.")] = None,
    noise: Annotated[
        str | None,
        Option(help="Any of permutation, masking, deletion, infilling and rotation; by default permutation,infilling."),
    ] = None,
    noise_ratio: Annotated[float | None, Option(help="The fraction of tokens to corrupt; 0.3 by default.")] = None,
    resume: ResumeOption = False,
    device: DeviceOption = None,
    max_source_tokens: Annotated[int | None, _declare_setting("Texts are split into chunks of this length.")] = None,
    **_: Any,
) -> None:
    """Pretrain on raw text, from scratch or from a model."""

    def read_texts(path: Path) -> Iterator[Pair]:
        read_options = get_read_options(context)
        chunks = (
            Pair((chunk,), row.location)
            for file_path in documents.list_files([path], read_options)
            for row in documents.read_file(file_path, read_options, chunk_length=_CHUNK_CHARACTERS)
            for chunk in re.findall(rf"(?s).{{1,{_CHUNK_CHARACTERS}}}[^\n]*", row.get_text(source, "--source"))
            if chunk.strip()
        )
        if not (first_chunk := next(chunks, None)):
            raise ValueError(f"{path} holds no text")
        yield first_chunk
        yield from chunks

    load_torch(context)
    initial_model = ModelSource(model_source)
    if not objective:
        saved_objective = resume and load_plan(output_directory).overrides.get("objective")
        context.params["objective"] = saved_objective or get_default_objective(initial_model.resolved)
    _run_training(context, initial_model, read_texts(file), read_texts(valid) if valid else ())


def _run_training(
    context: typer.Context, model_source: "ModelSource", pairs: PairIterable, valid: PairIterable
) -> None:
    options = get_explicit_options(context, (name for name in context.params if name not in _CLI_PARAMETERS))
    limits = Limits(**{name: options.pop(name, None) for name in Limits.__dataclass_fields__})
    output_directory = context.params["output_directory"]
    start_time = context.obj and context.obj.start_time
    configure_malloc(context)
    train_model(model_source, pairs, output_directory, valid=valid, limits=limits, start_time=start_time, **options)


@_use_flags_in_errors()
def convert(
    context: typer.Context,
    model: Annotated[str, Argument(metavar="MODEL", help="A BART: a directory, or a name on the Hugging Face Hub.")],
    to: Annotated[Literal["top-down"], Option(help="The new architecture.")],
    output_directory: OutputOption,
    max_source_positions: Annotated[
        int | None, Option(min=16, max=2**24, help="The maximum source length; 16,384 by default.")
    ] = None,
    radius: Annotated[int | None, Option(help="The attention window on each side; 512 by default.")] = None,
    kernel_size: Annotated[int | None, Option(help="Tokens in a segment; 32 by default.")] = None,
    stride: Annotated[int | None, Option(help="Tokens from one segment to the next; 24 by default.")] = None,
    pooling: Annotated[Pooling, Option(help="adaptive adds an importance tagger.")] = "average",
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="For the weights of the new layers.")] = 0,
) -> None:
    """Initialize a Top-Down Transformer, for long documents, from BART."""
    load_torch(context)
    names = context.params.keys() - {"model", "to", "output_directory"}
    convert_to_top_down(model, output_directory, **get_explicit_options(context, names))
