"""Selects the task for a model. A new architecture gets one from its `reads` attribute, and needs no entry here."""

from pathlib import Path

from summ_ops import models
from summ_ops.models import ARCHITECTURES, Model
from summ_ops.models.bart_heads import BartWithHead
from summ_ops.models.common.synchronous import SynchronousModel
from summ_ops.models.serialization.checkpoint import read_config
from summ_ops.recipes.settings import ConfigError
from summ_ops.recipes.tasks.base import Task
from summ_ops.recipes.tasks.bidirectional import BidirectionalTask
from summ_ops.recipes.tasks.geometry import GeometryTask
from summ_ops.recipes.tasks.labeling import LabelingTask
from summ_ops.recipes.tasks.pretraining import PretrainingTask
from summ_ops.recipes.tasks.subword_generation import SubwordGenerationTask
from summ_ops.recipes.tasks.translation import TranslationTask
from summ_ops.recipes.tasks.word_generation import WordGenerationTask

_BART_TASK_MODELS: dict[str, type[Model]] = {
    "classification": models.BartClassifier,
    "tagging": models.BartTagger,
    "spans": models.BartSpans,
    "translation": models.BartTranslator,
}


def get_task(model_class: type[Model], task_name: str | None = None, objective: str | None = None) -> Task:
    """Returns the task for training or running a model.

    Args:
        model_class: The architecture, or the class of the model that a run starts from.
        task_name: A geometry problem, or one of BART's fine-tuning tasks.
        objective: A pretraining objective.

    Returns:
        A task whose `model_class` is the class to train. `task_name` and `objective` can convert a BART to another.

    Raises:
        ConfigError: `task_name` or `objective` does not apply to `model_class`.
    """
    if objective:
        trained_class: type[Model] = models.LanguageModel
        if objective in ("denoising", "masked-seq2seq"):
            trained_class = model_class if issubclass(model_class, models.TopDown) else models.Bart
        if model_class not in (trained_class, models.Bart):
            raise ConfigError(f"`objective` {objective} does not apply to {model_class.architecture}")
        return PretrainingTask(trained_class, objective)
    if model_class.reads == "points" and task_name not in _BART_TASK_MODELS:
        return GeometryTask(model_class, task_name)
    if task_name:
        if task_name not in _BART_TASK_MODELS or model_class not in (_BART_TASK_MODELS[task_name], models.Bart):
            raise ConfigError(f"`task` {task_name} does not apply to {model_class.architecture}")
        model_class = _BART_TASK_MODELS[task_name]
    if issubclass(model_class, BartWithHead):
        return LabelingTask(model_class)
    if issubclass(model_class, models.BartTranslator):
        return TranslationTask(model_class)
    if issubclass(model_class, SynchronousModel):
        return BidirectionalTask(model_class)
    return SubwordGenerationTask(model_class) if model_class.reads == "subwords" else WordGenerationTask(model_class)


def get_model_task(model: Model) -> Task:
    """Returns the task for running `model`."""
    return get_task(type(model), getattr(model.config, "task", None))


def resolve_model_source(model_source: str | Path) -> str:
    """Returns an architecture's name, or the absolute path of a checkpoint, which is downloaded if necessary."""
    if model_source in ARCHITECTURES:
        return str(model_source)
    if "/" not in str(model_source) and not Path(model_source).exists():
        raise ConfigError(f"{str(model_source)!r} is neither a model directory nor one of: {', '.join(ARCHITECTURES)}")
    return str(models.resolve_checkpoint_directory(model_source).resolve())


def get_source_directory(model_source: str) -> Path | None:
    """Returns the checkpoint directory of a resolved model source, or None for the name of an architecture."""
    return None if model_source in ARCHITECTURES else Path(model_source)


def get_source_class(model_source: str) -> type[Model]:
    return ARCHITECTURES.get(model_source) or models.read_model_class(Path(model_source))


def get_default_objective(model_source: str) -> str:
    if get_source_class(model_source) is not models.LanguageModel:
        return "denoising"
    directory = get_source_directory(model_source)
    return (read_config(directory) if directory else {}).get("objective", "language-model")
