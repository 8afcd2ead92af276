"""Sequence-to-sequence models on the fused ops, with Hugging Face's conventions."""

# ruff: noqa: F403
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from summ_ops.io import hub
from summ_ops.io.checkpoint_files import CONFIG_FILE
from summ_ops.models.base import Model as Model
from summ_ops.models.base import ModelOutput as ModelOutput
from summ_ops.models.config import ModelConfig as ModelConfig
from summ_ops.models.serialization import pretrained
from summ_ops.models.serialization.pretrained import resolve_checkpoint_directory as resolve_checkpoint_directory

# isort: split
# The registry: each line exports the names in a model file's `__all__`, and adds its models to `ARCHITECTURES`.
from summ_ops.models.bart import *
from summ_ops.models.bart_heads import *
from summ_ops.models.bart_translator import *
from summ_ops.models.bidirectional_lstm import *
from summ_ops.models.bidirectional_transformer import *
from summ_ops.models.copynet import *
from summ_ops.models.language_model import *
from summ_ops.models.led import *
from summ_ops.models.mbart import *
from summ_ops.models.ms_pointer import *
from summ_ops.models.pegasus import *
from summ_ops.models.pointer_generator import *
from summ_ops.models.pointer_network import *
from summ_ops.models.seq2seq import *
from summ_ops.models.t5 import *
from summ_ops.models.top_down import *

ARCHITECTURES: dict[str, type[Model]] = {
    value.architecture: value
    for value in list(globals().values())
    if isinstance(value, type) and issubclass(value, Model) and "architecture" in vars(value)
}


def load_model(name_or_folder: str | os.PathLike[str], **options: Any) -> Model:
    """Loads a checkpoint of any architecture, on the CPU and in eval mode.

    Args:
        name_or_folder: A checkpoint directory, or `owner/name` on the Hugging Face Hub.
        **options: Passed to `Model.from_pretrained`: `dtype`, `generation_config`, Hub options such as `revision`,
            or config fields to override.

    Raises:
        FileNotFoundError: The checkpoint or one of its files does not exist.
        ValueError: A file is corrupt, or the architecture or format version is not supported.
    """
    directory = resolve_checkpoint_directory(name_or_folder, **hub.pop_hub_options(options))
    return read_model_class(directory).from_pretrained(directory, **options)


def read_model_class(directory: Path) -> type[Model]:
    """Returns the model class of the checkpoint in `directory`. Raises ValueError for an unknown architecture."""
    if (architecture := pretrained.read_architecture(directory)) not in ARCHITECTURES:
        raise ValueError(
            f"{directory / CONFIG_FILE} has the unknown architecture {architecture!r}. "
            f"This version supports: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[architecture]


if not TYPE_CHECKING:  # type checkers cannot evaluate this list, and infer the same names from the imports
    __all__ = [name for name, value in list(globals().items()) if getattr(value, "__module__", "").startswith(__name__)]
    __all__ = ["ARCHITECTURES", *sorted(name for name in __all__ if not name.startswith("_"))]
