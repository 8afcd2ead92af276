"""The checkpoint directory: a model, its tokenizer, and the state from which training resumes."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from summ_ops.decoding.hf_options import convert_hf_options
from summ_ops.io import hub
from summ_ops.io.atomic import STAGING_DIRECTORY_NAME, replace_file, update_directory_atomically
from summ_ops.io.checkpoint_files import (
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    WEIGHTS_FILE,
)
from summ_ops.io.digests import WEIGHT_SUFFIXES, compute_directory_digest
from summ_ops.models import Model, load_model, resolve_checkpoint_directory
from summ_ops.models.common.transformer import TextToTextConfig
from summ_ops.models.serialization.checkpoint import read_tokenizer_digest, write_tokenizer_digest
from summ_ops.recipes.settings import Execution, Limits, Settings
from summ_ops.recipes.tasks.registry import get_model_task
from summ_ops.recipes.tokenization.base import Tokenizer
from summ_ops.recipes.utils.console import logger

STATE_FILE = "training_state.pt"
STAGES_DIRECTORY = "stages"  # holds each stage but the final one
BEST_DIRECTORY = "best"  # holds the model with the lowest validation loss
UNSAVED_MARKER = ".unsaved"  # present in a run's directory until its first save is complete
MODEL_FILES = {CONFIG_FILE, GENERATION_CONFIG_FILE, WEIGHTS_FILE, *TOKENIZER_FILES, *VOCABULARY_FILES}
_VALIDATION_FILE = "validation.json"
_STATE_REMEDY = f"remove {STATE_FILE} to train from the model's weights into a new output directory"


@dataclass(kw_only=True)
class TrainingState:
    """The contents of `STATE_FILE`. The field names are the saved keys, so none may be renamed.

    It includes the weights, so that a single rename commits them together with the optimizer state.
    """

    start: str  # identifies what the stage started from
    data_digest: str
    settings: dict[str, Any]
    limits: dict[str, Any]
    step: int
    seconds: float  # of training, summed over every resumption
    seconds_left: float  # 0 once the stage has finished
    weights: dict[str, Tensor]
    optimizer: dict[str, dict[str, Tensor]]  # by parameter name
    execution: dict[str, Any] = field(default_factory=dict)
    loss_scale: dict[str, Any] = field(default_factory=dict)
    tokenizer_digest: str = ""

    def __post_init__(self) -> None:
        Settings.from_saved(self.settings), Limits(**self.limits), Execution(**self.execution)  # each validates itself

    @property
    def is_finished(self) -> bool:
        return self.seconds_left == 0

    def has_weights(self, model: Model) -> bool:
        weights = model.state_dict()
        return weights.keys() == self.weights.keys() and all(
            torch.equal(weights[name], weight) for name, weight in self.weights.items()
        )

    def check_matches(self, directory: Path, model: Model, tokenizer: Tokenizer) -> None:
        """Raises `ValueError` if the files in `directory` come from different runs."""
        shapes = {name: weight.shape for name, weight in model.state_dict().items()}
        if shapes != {name: weight.shape for name, weight in self.weights.items()}:
            raise ValueError(f"{directory / STATE_FILE} belongs to another model; {_STATE_REMEDY}")
        if self.tokenizer_digest not in ("", compute_tokenizer_digest(tokenizer)):
            raise ValueError(
                f"the tokenizer in {directory} is not the one that its {STATE_FILE} was trained with; restore that "
                f"tokenizer, or {_STATE_REMEDY}"
            )


@dataclass(frozen=True, kw_only=True)
class ValidationRecord:
    """The contents of `best/validation.json`. The field names are the saved keys."""

    step: int
    loss: float
    data_digest: str  # of the validation pairs
    weights_digest: str = ""  # `save_checkpoint` sets it


def holds_a_run(directory: Path) -> bool:
    """Tests whether a directory holds a training run that can be resumed.

    Args:
        directory: The output directory of `train`. It need not exist.

    Returns:
        True if any stage of a run has saved its state there.
    """
    return any(iterate_saved_stages(directory))


def iterate_saved_stages(directory: Path) -> Iterator[Path]:
    """Yields the directory of each stage that has a saved state, beginning with the final stage."""
    for pattern in STATE_FILE, f"{STAGES_DIRECTORY}/*/{STATE_FILE}":
        yield from (path.parent for path in directory.glob(pattern) if path.is_file())


def save_checkpoint(
    directory: Path,
    model: Model,
    tokenizer: Tokenizer,
    weights: dict[str, Tensor] | None = None,
    record: TrainingState | ValidationRecord | None = None,
) -> None:
    """Writes a checkpoint. No file is replaced until all are on disk, and the record's file is replaced last.

    Args:
        weights: In place of the model's own, which may be sharded.

    Raises:
        FloatingPointError: `weights` holds a value that is not finite.
        OSError: A file could not be written.
    """
    subject = f"step {record.step:,}" if record else "the model"
    if weights and not all(weight.isfinite().all() for weight in weights.values()):
        raise FloatingPointError(f"the weights of {subject} are not finite and were not saved; lower the learning rate")
    commit_file = STATE_FILE if isinstance(record, TrainingState) else _VALIDATION_FILE if record else CONFIG_FILE
    try:
        with update_directory_atomically(directory, commit_file=commit_file, allow_mixed_files=True) as staging:
            model.save_pretrained(staging, state_dict=weights)
            tokenizer.save_pretrained(staging)
            write_tokenizer_digest(staging, compute_tokenizer_digest(tokenizer))
            if isinstance(record, TrainingState):
                _write_state(record, staging / STATE_FILE)
            elif record:
                record = replace(record, weights_digest=compute_directory_digest(staging, WEIGHT_SUFFIXES))
                (staging / _VALIDATION_FILE).write_text(json.dumps(asdict(record), indent=2) + "\n", encoding="utf-8")
        (directory / UNSAVED_MARKER).unlink(missing_ok=True)
    except OSError as error:
        hint = "; the run can resume from its previous save" if record and holds_a_run(directory) else ""
        raise OSError(f"could not save {subject} to {directory}: {error.strerror or error}{hint}") from error


def _write_state(state: TrainingState, path: Path) -> None:
    with path.open("wb") as stream:
        try:
            torch.save(vars(state), stream)
        except RuntimeError as error:  # torch wraps the OSError of a full disk
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def load_checkpoint(name_or_folder: str | Path, **options: Any) -> tuple[Model, Tokenizer]:
    """Loads a model and its tokenizer. The arguments are those of `Model.from_pretrained`."""
    directory = resolve_checkpoint_directory(name_or_folder, **hub.pop_hub_options(options))
    model = load_model(directory, **options)
    task = get_model_task(model)
    tokenizer = task.load_tokenizer(directory, model.config)
    if read_tokenizer_digest(directory) not in (None, compute_tokenizer_digest(tokenizer)):
        raise ValueError(
            f"the tokenizer in {directory} is not the one that its model was trained with; restore that tokenizer or, "
            f"if the change is deliberate, remove tokenizer_digest from {CONFIG_FILE}"
        )
    if on_unsupported_option := options.get("on_unsupported_option"):
        _drop_unsupported_task_options(model, on_unsupported_option)
    task.apply_saved_settings(model, tokenizer)
    model.generation_config = options.get("generation_config") or model.generation_config
    return model, tokenizer


def load_initial_checkpoint(name_or_folder: str | Path, **options: Any) -> tuple[Model, Tokenizer]:
    """Loads a checkpoint to train from. Training runs no search, so an unsupported generation option is dropped."""
    dropped_names: list[str] = []
    loaded = load_checkpoint(name_or_folder, on_unsupported_option=dropped_names.append, **options)
    log_dropped_options(dropped_names)
    return loaded


def log_dropped_options(names: list[str]) -> None:
    if names:
        logger.warning(f"These generation options are not carried over: {', '.join(sorted(set(names)))}.")


def _drop_unsupported_task_options(model: Model, on_unsupported_option: Callable[[str], None]) -> None:
    if isinstance(config := model.config, TextToTextConfig) and "summarization" in config.task_specific_params:
        options = {"do_sample": model.generation_config.do_sample, **config.task_specific_params["summarization"]}
        options = model.select_supported_options(convert_hf_options(options, {}), on_unsupported_option)
        model.config = replace(config, task_specific_params=config.task_specific_params | {"summarization": options})


def load_training_state(directory: Path, *, mmap: bool = False) -> TrainingState | None:
    """Returns None if `directory` has no state. With `mmap`, no tensor is read until it is used."""
    path = directory / STATE_FILE
    if not path.is_file():
        return None
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        return TrainingState(**{name: saved[name] for name in TrainingState.__dataclass_fields__ if name in saved})
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # a corrupt pickle can raise any exception
        if "allocate memory" in str(error):  # torch reports this as a RuntimeError
            raise MemoryError from error
        raise ValueError(f"{path} is corrupt, or is from a later version; {_STATE_REMEDY}") from error


def restore_weights(directory: Path, model: Model, state: TrainingState) -> None:
    """Ensures that `model`, which was loaded from `directory`, and its file have the weights of `state`.

    Raises:
        ValueError: The weights were changed outside the run, whose next save would destroy them.
    """
    if state.has_weights(model):
        return
    # A kill between two renames leaves the weights one save ahead, and that save's state still staged.
    staging = directory / STAGING_DIRECTORY_NAME
    try:
        staged_state = load_training_state(staging, mmap=True)
    except ValueError:
        staged_state = None
    if not (staged_state and staged_state.has_weights(model)):
        raise ValueError(
            f"the weights in {directory} were changed after step {state.step:,}, and resuming would overwrite them; "
            "train from that directory into a new output directory"
        )
    model.load_state_dict(state.weights)
    model.save_pretrained(staging)
    replace_file(staging / WEIGHTS_FILE, directory / WEIGHTS_FILE)  # now, since the next save deletes `staging`


def load_best_validation(directory: Path, data_digest: str) -> ValidationRecord | None:
    """Returns the record of a run's best model. `data_digest` identifies the validation pairs, and is "" for none."""
    path = directory / BEST_DIRECTORY / _VALIDATION_FILE
    try:
        record = ValidationRecord(**json.loads(path.read_bytes())) if path.is_file() else None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is corrupt; move {path.parent} elsewhere to continue") from error
    if record and data_digest and record.data_digest != data_digest:
        raise ValueError(f"{path.parent} was selected on other validation data; use that data, or move the directory")
    if data_digest and _has_foreign_weights(path.parent, record):
        raise ValueError(f"{path.parent} holds weights that this run did not save; move it elsewhere to continue")
    return record if data_digest else None


def _has_foreign_weights(directory: Path, record: ValidationRecord | None) -> bool:
    """False if an interrupted save explains them, or if `record` is of format 1, which has no digest."""
    if not (directory / WEIGHTS_FILE).exists() or (directory / STAGING_DIRECTORY_NAME).exists():
        return False
    return not record or record.weights_digest not in ("", compute_directory_digest(directory, WEIGHT_SUFFIXES))


def compute_tokenizer_digest(tokenizer: Tokenizer) -> str:
    """Hashes only the vocabularies, since the rest of tokenizer.json varies with the library's version."""
    return hashlib.sha256(json.dumps(tokenizer.get_vocabularies(), sort_keys=True).encode()).hexdigest()
