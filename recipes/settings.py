"""The options of a training run and their validation. This module imports neither torch nor tokenizers."""

import difflib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, get_args, get_type_hints

from summ_ops.recipes.utils import size_limits

OptimizerName = Literal["adam", "adagrad", "sgd"]
Schedule = Literal["plateau", "linear", "inverse-sqrt", "constant"]
Strategy = Literal["fine-tuning", "two-pass", "left-to-right"]
Precision = Literal["no", "bf16", "fp16"]
Pooling = Literal["average", "adaptive"]
GeometryTaskName = Literal["convex-hull", "delaunay", "tsp"]
TaskName = Literal["classification", "tagging", "spans", "translation", GeometryTaskName]
Objective = Literal["denoising", "language-model", "permuted-lm", "masked-lm", "multitask-masked-lm", "masked-seq2seq"]

# These determine a model's weight shapes or outputs, so a run that starts from a model cannot change them.
ARCHITECTURE_SETTINGS = ("vocab_size", "embedding_size", "hidden_size", "input_feeding", "layers", "pooling", "task")

# Each range includes its lower bound and excludes its upper bound.
_RANGES = {
    "vocab_size": (4, math.inf),  # the special tokens
    **dict.fromkeys(("embedding_size", "hidden_size", "layers", "batch_size"), (1, math.inf)),
    **dict.fromkeys(("max_source_tokens", "max_target_tokens"), (1, math.inf)),
    **dict.fromkeys(("pass_tokens", "valid_every", "save_every"), (1, math.inf)),
    **dict.fromkeys(("dropout", "label_smoothing", "noise_ratio", "adam_beta2"), (0, 1)),
    **dict.fromkeys(("seed", "batch_tokens", "warmup_steps"), (0, 2**63)),
    **dict.fromkeys(("weight_decay", "coverage_steps"), (0, math.inf)),
}
_POSITIVE_OPTIONS = ("learning_rate", "max_gradient_norm", "max_steps", "epochs", "max_minutes")
_MAX_SIZES = {
    "vocab_size": size_limits.MAX_VOCAB_SIZE,
    "hidden_size": size_limits.MAX_HIDDEN_SIZE,
    "embedding_size": size_limits.MAX_HIDDEN_SIZE,
    "layers": size_limits.MAX_LAYERS,
}
_OPTION_NAME = re.compile(r"`([a-z][a-z0-9_]*)`")


class ConfigError(ValueError):
    """An option is invalid, or conflicts with another option, the model or the resumed run.

    Its one argument is the message, with backticks around each option name.
    """

    @property
    def field(self) -> str | None:
        """The first option that the message names."""
        return next(iter(_OPTION_NAME.findall(self.args[0])), None)

    def format_message(self, format_name: Callable[[str], str]) -> str:
        """Returns the message with each option name converted by `format_name`, for example into a flag."""
        return _OPTION_NAME.sub(lambda match: format_name(match[1]), self.args[0])

    def __str__(self) -> str:
        return self.format_message(str)


class SettingsOverrides(TypedDict, total=False):
    """The fields of `Settings` that a caller may set. Each has the meaning of the flag with the same name."""

    vocab_size: int
    embedding_size: int
    hidden_size: int
    layers: int
    pooling: Pooling
    coverage: bool
    input_feeding: bool
    dropout: float
    task: TaskName
    objective: Objective
    noise: str
    noise_ratio: float
    prefix: str
    src_lang: str
    tgt_lang: str
    label_smoothing: float
    max_source_tokens: int
    max_target_tokens: int
    batch_size: int
    batch_tokens: int
    optimizer: OptimizerName
    learning_rate: float
    adam_beta2: float
    weight_decay: float
    max_gradient_norm: float
    schedule: Schedule
    warmup_steps: int
    seed: int


class ExecutionOverrides(TypedDict, total=False):
    """The fields of `Execution`, which may change when a run resumes."""

    mixed_precision: Precision
    pass_tokens: int
    gradient_checkpointing: bool
    shard: bool
    valid_every: int
    save_every: int


class TrainOptions(SettingsOverrides, ExecutionOverrides):
    """The keyword options of `train`."""


_OPTION_TYPES: dict[str, Any] = get_type_hints(TrainOptions) | {"strategy": Strategy, "coverage_steps": int}


def _validate_types(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if (expected := _OPTION_TYPES.get(name)) is None:
            hint = "".join(f"; did you mean `{match}`?" for match in difflib.get_close_matches(name, _OPTION_TYPES, 1))
            raise ConfigError(f"`{name}` is not a training option{hint}")
        # Exact types, since a NumPy scalar would make the saved state unreadable with `weights_only=True`.
        accepted = (int, float) if expected is float else (expected,)
        if value is not None and not get_args(expected) and type(value) not in accepted:
            raise ConfigError(f"`{name}` must be of type {expected.__name__}, not {value!r}")


def _validate_values(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if value is None:
            continue
        if (choices := get_args(_OPTION_TYPES.get(name))) and value not in choices:
            raise ConfigError(f"`{name}` must be one of {', '.join(choices)}, not {value!r}")
        if name in _POSITIVE_OPTIONS and not (type(value) in (int, float) and 0 < value < math.inf):
            raise ConfigError(f"`{name}` must be a finite number above 0, not {value!r}")
        if (bounds := _RANGES.get(name)) and not bounds[0] <= value < bounds[1]:
            upper_bound = f" and below {bounds[1]}" if bounds[1] < math.inf else ""
            raise ConfigError(f"`{name}` must be at least {bounds[0]}{upper_bound}, not {value}")
        if name in _MAX_SIZES and value > _MAX_SIZES[name]:
            raise ConfigError(f"`{name}` can be at most {_MAX_SIZES[name]:,}, not {value:,}")


def rename_keys(values: Mapping[str, Any], new_keys: Mapping[str, str]) -> dict[str, Any]:
    """Translates between field names and the keys that saved files use for them."""
    return {new_keys.get(key, key): value for key, value in values.items()}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The hyperparameters of one stage, which cannot change when it resumes. None means not applicable."""

    vocab_size: int
    hidden_size: int
    dropout: float
    batch_size: int
    learning_rate: float
    label_smoothing: float
    max_source_tokens: int
    max_target_tokens: int
    seed: int = 0
    batch_tokens: int = 0  # no limit
    optimizer: OptimizerName = "adam"
    adam_beta2: float = 0.99
    weight_decay: float = 0.0
    max_gradient_norm: float = 2.0
    schedule: Schedule = "plateau"
    warmup_steps: int = 100
    embedding_size: int | None = None
    coverage: bool | None = None
    input_feeding: bool | None = None
    layers: int | None = None
    pooling: str | None = None
    task: str | None = None  # a geometry problem, or one of BART's fine-tuning tasks
    objective: str | None = None  # set only in pretraining
    noise: str | None = None
    noise_ratio: float | None = None
    prefix: str | None = None  # the text before each source
    src_lang: str | None = None  # mBART's language codes
    tgt_lang: str | None = None
    # Only a stage sets the remaining fields.
    streams: str | None = None  # the decoding directions of a bidirectional model
    learning_rate_scale: float = 1.0
    frozen: bool | None = None  # whether a translator's pretrained weights are frozen

    def __post_init__(self) -> None:
        _validate_values(vars(self))

    @classmethod
    def from_saved(cls, values: Mapping[str, Any]) -> Self:
        return cls(**rename_keys(values, {"rate_share": "learning_rate_scale"}))

    def to_saved(self) -> dict[str, Any]:
        return rename_keys(asdict(self), {"learning_rate_scale": "rate_share"})


@dataclass(frozen=True, kw_only=True)
class Execution:
    """The options that are saved with a run but may change when it resumes. None selects an automatic value."""

    mixed_precision: Precision = "no"
    pass_tokens: int | None = None  # the maximum size of a micro-batch
    gradient_checkpointing: bool | None = None
    shard: bool = False
    valid_every: int | None = None
    save_every: int | None = None

    def __post_init__(self) -> None:
        _validate_values(vars(self))


@dataclass(frozen=True, kw_only=True)
class Limits:
    """When training stops: at the first limit that is reached. With no limit set, the object is false.

    Attributes:
        max_steps: Optimizer steps, summed over all stages and counted from the start of the run.
        epochs: Passes over the training data in each stage, counted from the start of the stage.
        max_minutes: Wall-clock time of the current call, including reading, tokenizing and saving.

    Raises:
        ConfigError: A limit is not a finite, positive number.
    """

    max_steps: int | None = None
    epochs: int | None = None
    max_minutes: float | None = None

    def __post_init__(self) -> None:
        _validate_values(vars(self))

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def compute_max_steps(self, steps_per_epoch: int) -> float:
        """Returns the step limit that `max_steps` and `epochs` give, which may be infinite."""
        return min(self.max_steps or math.inf, (self.epochs or math.inf) * steps_per_epoch)

    def compute_deadline(self, start_time: float) -> float:
        """Returns the time at which `max_minutes` expires, on the clock of `start_time`. It may be infinite."""
        return start_time + 60 * (self.max_minutes or math.inf)


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The validated arguments of `train`. `overrides` and `execution` hold only the options that the caller set."""

    model_source: str | Path
    output_directory: Path
    resume: bool
    limits: Limits
    strategy: Strategy | None
    coverage_steps: int | None
    overrides: SettingsOverrides
    execution: ExecutionOverrides

    @classmethod
    def from_options(
        cls, model_source: str | Path, output_directory: str | Path, *, resume: bool, limits: Limits, **options: Any
    ) -> Self:
        """Validates all that does not depend on the model or the data. An option that is None counts as unset.

        Raises:
            ConfigError: An option is unknown, has the wrong type, is out of range or contradicts another.
        """
        _validate_types(options)
        _validate_values(options)
        if options.get("coverage_steps") and options.get("coverage") is False:
            raise ConfigError("`coverage_steps` must be 0 when `coverage` is off")

        def select_options(group: type) -> Any:
            return {
                name: value for name, value in options.items() if name in group.__annotations__ and value is not None
            }

        return cls(
            model_source=model_source,
            output_directory=Path(output_directory),
            resume=resume,
            limits=limits,
            strategy=options.get("strategy"),
            coverage_steps=options.get("coverage_steps"),
            overrides=select_options(SettingsOverrides),
            execution=select_options(ExecutionOverrides),
        )
