"""The interface between a kind of training data and the training, inference and evaluation code."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from summ_ops.models import Model, ModelConfig
from summ_ops.models.common.transformer import TransformerConfig
from summ_ops.recipes.data.batching import BatchShape, Example, RowIndices
from summ_ops.recipes.data.example_cache import ExampleCache
from summ_ops.recipes.data.pairs import Pair, extract_pairs
from summ_ops.recipes.data.rows import Row, TargetType
from summ_ops.recipes.settings import ARCHITECTURE_SETTINGS, ConfigError, Settings, SettingsOverrides, TrainingConfig
from summ_ops.recipes.tasks.dataset import TrainingDataset
from summ_ops.recipes.tokenization.base import Tokenizer
from summ_ops.recipes.tokenization.sentence_splitting import SENTENCE_SEPARATOR
from summ_ops.recipes.tokenization.word_splitting import list_ngrams

FINE_TUNING_RATE_SCALE = 0.2  # of the first stage's learning rate, for a final stage that only fine-tunes
MAX_SAMPLED_TARGETS = 50_000  # from which the generation defaults are derived
_MIN_LARGE_MODEL_ROWS = 10_000
# A task supports these if its model's config has a field of the same name.
_MODEL_OPTIONS = frozenset({"embedding_size", "layers", "pooling", "coverage", "input_feeding", "task"})
_TASK_OPTIONS = frozenset({"objective", "noise", "noise_ratio", "prefix", "src_lang", "tgt_lang"})
_COMMON_OPTIONS = frozenset(SettingsOverrides.__annotations__) - _MODEL_OPTIONS - _TASK_OPTIONS

type Collator = Callable[[ExampleCache, RowIndices, BatchShape | None], dict[str, Tensor]]
type Overrides = Mapping[str, Any]  # values for fields of `Settings`


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One training run in a plan.

    Attributes:
        name: Its directory under `stages/`. The final stage has no name, and writes to the output directory.
        budget_fraction: Its part of the run's steps and time.
        initial_stage: The earlier stage whose model it starts from, in place of the run's model source.
        keeps_constant_rate: Whether `learning_rate_scale` is ignored under the constant schedule.
        pseudo_reference_stages: The stages whose models decode left to right and right to left, if it needs that.
        row_fraction: The part of the training rows that gets pseudo-references and is trained on.
    """

    overrides: Overrides
    name: str | None = None
    budget_fraction: float = 1.0
    initial_stage: str | None = None
    keeps_constant_rate: bool = False
    pseudo_reference_stages: tuple[str, str] | None = None
    row_fraction: float = 1.0


class Task(abc.ABC):
    """How one kind of data is parsed, tokenized, batched and scored for a model class. Losses belong to the models.

    Args:
        model_class: The architecture that is trained or run.

    Attributes:
        output_type: Selects the predictor: `Summarizer`, `Labeler` or `Solver`.
        default_metric: What `summ-ops evaluate` computes unless `--metric` is given.
        target_type: How a target cell is read.
        source_separator: What joins the items of a source that is a list.
        second_column: The default column of a second input text, if the model reads one.
        concatenates_chunks: Whether the outputs for a long source's chunks are joined and not summarized again.
        fine_tuning_epochs: The length of a run that starts from a model and has no limits, if it is fixed.
        supported_options: The options of `train` that apply, other than those of `Execution`.
    """

    output_type: Literal["text", "labels", "points"] = "text"
    default_metric = "rouge"
    target_type: TargetType = "text"
    source_separator = SENTENCE_SEPARATOR
    second_column: str | None = None
    concatenates_chunks = False
    fine_tuning_epochs: int | None = None

    def __init__(self, model_class: type[Model]) -> None:
        self.model_class = model_class
        self.config_fields = frozenset(field.name for field in fields(model_class.config_class))
        self.supported_options = _COMMON_OPTIONS | (_MODEL_OPTIONS & self.config_fields)

    @abc.abstractmethod
    def get_default_settings(self, device: torch.device, row_count: int, pretrained: Model | None = None) -> Settings:
        """Returns the hyperparameters for training from scratch, or for fine-tuning `pretrained`."""

    @abc.abstractmethod
    def build_model(self, dataset: TrainingDataset, settings: Settings) -> tuple[Model, Tokenizer]:
        """Learns a tokenizer from `dataset`, and initializes a model for it."""

    @abc.abstractmethod
    def load_tokenizer(self, directory: Path, config: Any) -> Tokenizer:
        """Loads a checkpoint's tokenizer. Raises `ValueError` if it does not match the model's `config`."""

    @abc.abstractmethod
    def encode_examples(
        self, dataset: TrainingDataset, model: Any, tokenizer: Any, settings: Settings
    ) -> Iterator[Example]:
        """Tokenizes `dataset` within the length limits of `settings`, and logs how many rows were truncated."""

    def apply_saved_settings(self, model: Model, tokenizer: Any) -> None:  # noqa: B027
        """Applies the settings that a checkpoint records for this task, and that `load_model` leaves unapplied."""

    def validate_config(self, config: TrainingConfig) -> None:
        """Raises `ConfigError` for an option that does not apply. It runs before the data is read."""
        architecture = self.model_class.architecture
        if config.overrides.get("coverage") and not self.model_class.copies:
            raise ConfigError("`coverage` needs a model that copies, such as pointer-generator")
        stage_options = (name for name in ("strategy", "coverage_steps") if getattr(config, name))
        for name in (*config.overrides, *stage_options):
            if name not in self.supported_options:
                raise ConfigError(f"`{name}` does not apply to {architecture}")
        is_transformer = issubclass(self.model_class.config_class, TransformerConfig)
        if config.execution.get("gradient_checkpointing") and not is_transformer:
            raise ConfigError(f"`gradient_checkpointing` does not apply to {architecture}")

    def apply_overrides(self, settings: Settings, overrides: Overrides) -> Settings:
        """Returns `settings` with `overrides`, and with the other changes that those imply."""
        if overrides.get("batch_tokens") and "batch_size" not in overrides:
            settings = replace(settings, batch_size=overrides["batch_tokens"])  # so that only the token limit applies
        if (optimizer := overrides.get("optimizer", settings.optimizer)) != settings.optimizer:
            if "learning_rate" not in overrides:
                raise ConfigError(f"`optimizer` {optimizer} needs a `learning_rate` of its own")
            if settings.optimizer == "adam":  # AdamW's decay would be far too large as an L2 penalty
                settings = replace(settings, weight_decay=0.0)
        if "adam_beta2" in overrides and optimizer != "adam":
            raise ConfigError(f"`adam_beta2` does not apply to `optimizer` {optimizer}")
        return replace(settings, **overrides)

    def get_default_strategy(self, source_directory: Path | None) -> str | None:
        """`source_directory` holds the model that the run starts from, if there is one."""
        return None

    def plan_stages(self, strategy: str | None, overrides: Overrides) -> list[Stage]:
        return [Stage(overrides=overrides)]

    def parse_rows(
        self, rows: Iterable[Row], source: str, target: str | Sequence[str], second_column: str | None
    ) -> Iterator[Pair]:
        """Extracts a training pair for each reference in the `target` columns of `rows`."""
        has_second_text = second_column or self.second_column
        read_second_text = functools.partial(self.read_second_text, column=second_column) if has_second_text else None
        return extract_pairs(rows, source, target, read_second_text, self.target_type, self.source_separator)

    def read_second_text(self, row: Row, column: str | None, config: ModelConfig | None = None) -> str:
        """Returns the row's knowledge or question, from `column` or else `second_column`. It is "" if there is none.

        Args:
            config: That of a trained model, which may require a text that is otherwise optional.
        """
        if self.second_column is None:
            if column:
                raise ValueError(f"a {self.model_class.architecture} model reads no knowledge or question")
            return ""
        if not column and not row.has_column(self.second_column) and self.is_second_text_optional(row, config):
            return ""
        return row.get_label_text(column or self.second_column, f"--{self.second_column}")

    def is_second_text_optional(self, row: Row, config: ModelConfig | None) -> bool:
        return row.is_text

    def create_model(self, values: Mapping[str, Any]) -> Model:
        """Initializes a model from those of `values` that name a field of its config and are not None."""
        config_class = self.model_class.config_class
        return self.model_class(config_class(**select_fields(config_class, values)))

    def get_model_settings(self, config: ModelConfig) -> dict[str, Any]:
        """Returns the settings that a model's config records."""
        return select_fields(Settings, asdict(config) | {"objective": None})  # it is a setting only in pretraining

    def adapt_pretrained(
        self, model: Model, tokenizer: Tokenizer, dataset: TrainingDataset, overrides: Overrides
    ) -> tuple[Model, Tokenizer, Overrides]:
        """Converts a model of another class to `model_class`. Also returns the overrides that it did not consume."""
        raise NotImplementedError

    def validate_pretrained(self, model: Any, settings: Settings, directory: Path) -> None:
        """Raises `ConfigError` if the model from `directory` cannot be trained with `settings`."""
        for name in ("max_source_tokens", "max_target_tokens"):
            check_position_count(name, getattr(settings, name), getattr(model, name), directory)

    def load_examples(
        self, dataset: TrainingDataset, model: Model, tokenizer: Tokenizer, settings: Settings
    ) -> ExampleCache:
        """Opens the cached examples of `dataset`, after encoding them if necessary."""
        examples = dataset.get_examples(
            model, tokenizer, settings, lambda: self.encode_examples(dataset, model, tokenizer, settings)
        )
        if tokenizer.unknown_id is not None and self.output_type == "text":
            targets = sample_targets(examples, model.config.eos_token_id)
            dataset.log_unknown_tokens(targets, tokenizer.unknown_id, model.copies)
        return examples

    def build_collator(self, model: Any, tokenizer: Any, settings: Settings) -> Collator:
        return ExampleCache.collate_batch

    def freeze_parameters(self, model: Any, settings: Settings) -> None:  # noqa: B027
        """Disables the gradients of any parameters that the stage does not train."""

    def get_generation_defaults(self, model: Any, examples: ExampleCache) -> dict[str, Any]:
        """Returns the fields of `GenerationConfig` to save with the model."""
        return {}


def select_fields(dataclass_type: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(dataclass_type) if values.get(field.name) is not None}


def omit_architecture_settings(overrides: Overrides) -> dict[str, Any]:
    """Returns the overrides for a stage that inherits its model from an earlier stage."""
    return {name: value for name, value in overrides.items() if name not in ARCHITECTURE_SETTINGS}


def is_small_corpus(row_count: int) -> bool:
    return row_count < _MIN_LARGE_MODEL_ROWS


def prefers_small_model(device: torch.device, row_count: int) -> bool:
    return device.type == "cpu" or is_small_corpus(row_count)


def check_position_count(name: str, token_count: int, position_count: int | None, directory: Path) -> None:
    if position_count and token_count > position_count:
        raise ConfigError(f"`{name}` can be at most {position_count:,}, the position count of the model in {directory}")


def sample_targets(examples: ExampleCache, eos_token_id: int) -> list[list[int]]:
    """Returns evenly spaced targets, without their EOS tokens."""
    sample = examples.sample_labels(MAX_SAMPLED_TARGETS)
    return [[token for token in labels if token != eos_token_id] for labels in sample]


def derive_generation_options(targets: Sequence[Sequence[int]], max_repeating_fraction: float = 0.05) -> dict[str, Any]:
    """Returns generation options that permit nearly all of `targets`.

    `no_repeat_ngram_size` is the smallest n for which at most `max_repeating_fraction` of them repeat an n-gram.
    """
    min_length, max_length = np.percentile([len(target) for target in targets], [5, 99])
    sample = targets[:: len(targets) // 2_000 + 1]
    max_repeating_count = math.floor(max_repeating_fraction * len(sample))

    def is_rarely_repeated(size: int) -> bool:
        repeating = (target for target in sample if len(set(ngrams := list_ngrams(target, size))) < len(ngrams))
        return next(itertools.islice(repeating, max_repeating_count, None), None) is None

    return {
        "num_beams": 4,
        "min_new_tokens": int(min_length),
        "max_new_tokens": math.ceil(1.25 * max_length) + 1,
        "no_repeat_ngram_size": next(filter(is_rarely_repeated, range(2, 11)), 0),
    }
