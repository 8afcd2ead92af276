"""The base class of all model configs, and the validation of their fields."""

import dataclasses
import math
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from summ_ops.io.checkpoint_files import MAX_LAYERS
from summ_ops.models.common.trainer_interface import TrainerConfigInterface

_MAX_SIZE = 2**31 - 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(TrainerConfigInterface):
    """The base of every config: a frozen dataclass that raises ValueError for a field that is out of range.

    Attributes:
        vocab_size: The vocabulary size, including the special tokens.
        unk_token_id: The id of the unknown-word token (UNK).
        pad_token_id: The id of the padding token.
        decoder_start_token_id: The id of the start token, which is the decoder's first input.
        eos_token_id: The id of the end-of-sequence token (EOS).
    """

    # The fields that were added after format 1. A config.json that this package saved must have all the others.
    optional_fields: ClassVar[tuple[str, ...]] = ("prefix", "task_specific_params")

    vocab_size: int = 50_000
    unk_token_id: int = 0
    pad_token_id: int = 1
    decoder_start_token_id: int = 2
    eos_token_id: int = 3

    def __post_init__(self) -> None:
        """Validates each field, including those of a subclass, by its type and the suffix of its name."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name.endswith("_token_id"):
                valid = type(value) is int and 0 <= value < self.vocab_size
                expected = f"an id below vocab_size ({self.vocab_size})"
            elif field.type is int:
                limit: float = MAX_LAYERS if field.name.endswith("layers") else _MAX_SIZE
                valid, expected = type(value) is int and 0 < value <= limit, f"a positive integer, at most {limit:,}"
            elif field.type is float:
                limit = 1 if field.name.endswith("dropout") else math.inf
                valid = type(value) is not bool and isinstance(value, int | float) and 0 <= value < limit
                expected = f"a number in [0, {limit})"
            elif choices := get_origin(field.type) is Literal and get_args(field.type):
                valid, expected = value in choices, f"one of {', '.join(choices)}"
            elif field.type is bool:
                valid, expected = isinstance(value, bool), "True or False"
            else:
                continue
            if not valid:
                raise ValueError(f"{field.name} must be {expected}, but is {value!r}.")

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """Builds a config from a dict of its fields. Raises ValueError for an unknown field or an invalid value."""
        field_names = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(fields.keys() - field_names):
            raise ValueError(f"{cls.__name__} has no fields {unknown}. Its fields are: {', '.join(field_names)}.")
        return cls(**fields)
