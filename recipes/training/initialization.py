"""The three ways in which a stage begins: from scratch, from a trained model, or from its own saved state."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from summ_ops.decoding import GenerationConfig
from summ_ops.models import Model
from summ_ops.recipes import checkpoint
from summ_ops.recipes.checkpoint import TrainingState
from summ_ops.recipes.data.example_cache import ExampleCache
from summ_ops.recipes.settings import ARCHITECTURE_SETTINGS, Settings
from summ_ops.recipes.tasks.base import Overrides, Task, select_fields
from summ_ops.recipes.tasks.dataset import TrainingDataset
from summ_ops.recipes.tasks.registry import get_source_directory
from summ_ops.recipes.tokenization.base import Tokenizer
from summ_ops.recipes.training.plan import check_data_digest, reject_changes

type InitialModel = tuple[Model, Tokenizer, TrainingState]


@dataclass
class PreparedStage:
    """All that a rank needs to train one stage. The model is on the CPU."""

    model: Model
    tokenizer: Tokenizer
    state: TrainingState  # without its weights, which `model` holds; its step is 0 unless the stage resumes
    examples: ExampleCache
    validation_examples: ExampleCache | None
    directory: Path
    # Only the main process reads these two.
    validation_digest: str = ""
    deadline: float = math.inf


def initialize_model(
    task: Task, model_source: str, dataset: TrainingDataset, overrides: Overrides, device: torch.device
) -> InitialModel:
    """Begins a new stage, from an architecture's name or a checkpoint directory."""
    optimizer_state = {}
    if source_directory := get_source_directory(model_source):
        model, tokenizer, settings, previous = _load_pretrained(task, source_directory, dataset, overrides, device)
        if previous and previous.settings.get("optimizer", "adam") == settings.optimizer:
            optimizer_state = previous.optimizer
    else:
        settings = task.apply_overrides(task.get_default_settings(device, len(dataset.pairs)), overrides)
        torch.manual_seed(settings.seed)
        model, tokenizer = task.build_model(dataset, settings)
        model_settings = task.get_model_settings(model.config).items()
        settings = replace(settings, **{name: value for name, value in model_settings if vars(settings)[name] is None})
    state = TrainingState(
        start="",  # the scheduler sets this and the limits
        data_digest=dataset.pairs.digest,
        settings=settings.to_saved(),
        limits={},
        step=0,
        seconds=0.0,
        seconds_left=math.inf,
        weights={},
        optimizer=optimizer_state,
    )
    return model, tokenizer, state


def _load_pretrained(
    task: Task, directory: Path, dataset: TrainingDataset, overrides: Overrides, device: torch.device
) -> tuple[Model, Tokenizer, Settings, TrainingState | None]:
    """Also returns the state of the run that trained the model, if that run had the same task."""
    # Adam's small updates would be lost in half-precision weights.
    model, tokenizer = checkpoint.load_initial_checkpoint(directory, dtype=torch.float32)
    if previous := checkpoint.load_training_state(directory):
        previous.check_matches(directory, model, tokenizer)
    if is_converted := type(model) is not task.model_class:
        torch.manual_seed(overrides.get("seed", 0))
        model, tokenizer, overrides = task.adapt_pretrained(model, tokenizer, dataset, overrides)
    if previous and (is_converted or previous.settings.get("objective") != overrides.get("objective")):
        previous = None
    if previous:
        defaults = replace(Settings.from_saved(previous.settings), frozen=None, learning_rate_scale=1.0)
    else:
        defaults = task.get_default_settings(device, len(dataset.pairs), model)
    defaults = replace(defaults, **task.get_model_settings(model.config))
    settings = task.apply_overrides(defaults, overrides)
    fixed_names = [name for name in ARCHITECTURE_SETTINGS if getattr(defaults, name) is not None]
    reject_changes(vars(defaults), overrides, fixed_names, f"the model in {directory}")
    task.validate_pretrained(model, settings, directory)
    if not is_converted and (config_overrides := select_fields(model.config, overrides)):
        del model  # before its replacement is loaded
        model, tokenizer = checkpoint.load_checkpoint(
            directory, dtype=torch.float32, on_unsupported_option=lambda name: None, **config_overrides
        )
    return model, tokenizer, settings, previous


def set_generation_defaults(model: Model, defaults: dict[str, Any]) -> None:
    """Applies the options that a run derives from its targets, and drops each saved one that conflicts with them."""
    try:
        model.generation_config = model.generation_config.replace(**defaults)
    except ValueError:
        saved = {name: value for name, value in model.generation_config.to_dict().items() if name not in defaults}
        model.generation_config = GenerationConfig(**defaults)
        dropped_names: list[str] = []
        options = model.select_supported_options(saved, dropped_names.append)
        model.generation_config = model.generation_config.replace(**options)
        checkpoint.log_dropped_options(dropped_names)


def load_resumed_model(directory: Path, data_digest: str) -> InitialModel:
    model, tokenizer = checkpoint.load_checkpoint(directory)
    state = checkpoint.load_training_state(directory)
    assert state, "locking the directory checked that the file exists"
    state.check_matches(directory, model, tokenizer)
    check_data_digest(data_digest, state.data_digest, directory)
    checkpoint.restore_weights(directory, model, state)
    return model, tokenizer, replace(state, weights={})
