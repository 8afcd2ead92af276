"""The registry of converters, for the architectures that are saved in transformers' checkpoint format."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from summ_ops.io.weight_files import LazyWeight
from summ_ops.models.serialization.checkpoint import CheckpointContents


class CheckpointConverter(abc.ABC):
    """Converts the checkpoint of one model class between transformers' format and the native config and weight names.

    Attributes:
        model_type: The `model_type` in transformers' config.json.
        hf_class_name: transformers' model class, as listed under `architectures` in config.json.
    """

    model_type: ClassVar[str]
    hf_class_name: ClassVar[str]

    @abc.abstractmethod
    def convert_from_hf(self, contents: CheckpointContents[LazyWeight]) -> CheckpointContents[LazyWeight]:
        """Returns the native contents. Raises WeightsError for invalid weights, or ValueError for an invalid config."""

    @abc.abstractmethod
    def convert_to_hf(self, contents: CheckpointContents[Tensor]) -> CheckpointContents[Tensor]:
        """Returns the contents of the files that transformers loads."""

    @abc.abstractmethod
    def get_hf_field_name(self, native_name: str) -> str | None:
        """Returns a config field's key in config.json, or None if `convert_to_hf` may omit it."""

    @abc.abstractmethod
    def get_hf_weight_name(self, native_name: str) -> str:
        """Returns a weight's name in the checkpoint file, for error messages."""


CONVERTERS: dict[str, CheckpointConverter] = {}  # keyed by architecture


def register_converter[ModelClass: type[Any]](converter: CheckpointConverter) -> Callable[[ModelClass], ModelClass]:
    """Returns a decorator that makes a model class load and save its checkpoints through `converter`.

    The first converter of a `model_type` is also the default, for a checkpoint that names no registered class.
    """

    def register_model(model_class: ModelClass) -> ModelClass:
        CONVERTERS[model_class.architecture] = converter
        return model_class

    return register_model


def find_architecture(model_type: str, hf_class_names: list[str]) -> str | None:
    """Returns the architecture that loads a transformers checkpoint, or None if `model_type` has no converter."""
    candidates = [name for name, converter in CONVERTERS.items() if converter.model_type == model_type]
    matches = [name for name in candidates if CONVERTERS[name].hf_class_name in hf_class_names]
    return next(iter(matches or candidates), None)
