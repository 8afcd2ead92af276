"""What transformers' `Trainer` and `Seq2SeqTrainer` expect of a model and its config, without importing them."""

import dataclasses
import inspect
import json
from typing import Any, NoReturn, Self

from torch import nn

from summ_ops.decoding import GenerationConfig


class _KeepInheritedSetattr(type):
    def __setattr__(cls, name: str, value: Any) -> None:
        """Drops the `__setattr__` that `dataclass(frozen=True)` adds to each subclass, which rejects every name."""
        if name != "__setattr__":
            super().__setattr__(name, value)


class TrainerConfigInterface(metaclass=_KeepInheritedSetattr):
    """The base of a frozen dataclass that tolerates the assignments of `Trainer` that would change no result."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "use_cache" or (name == "bos_token_id" and not hasattr(self, name)):
            return
        raise dataclasses.FrozenInstanceError(
            f"cannot set {name} to {value!r}, because a {type(self).__name__} is frozen: use dataclasses.replace"
        )

    @property
    def problem_type(self) -> NoReturn:
        """Rejects `label_smoothing_factor`. `Trainer` reads this attribute only if that argument is not 0."""
        raise ValueError(
            "Trainer's label_smoothing_factor is not supported, because the fused loss returns no logits. "
            'Have the data collator add the value to each batch instead, as in batch["label_smoothing"] = 0.1.'
        )

    def get_text_config(self) -> Self:
        """Returns this config. In transformers, a multimodal config returns its text part."""
        return self

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields by name."""
        return dataclasses.asdict(self)  # type: ignore[call-overload]

    def to_json_string(self) -> str:
        """Returns the fields as a JSON object."""
        return json.dumps(self.to_dict(), indent=2)


class _OptionName(str):
    """A parameter name that equals its string, but for which `"label" in name` is False."""

    def __contains__(self, substring: object) -> bool:
        return substring != "label" and super().__contains__(substring)  # type: ignore[operator]


class TrainerModelInterface(nn.Module):
    """A mixin for a model that has a `config` and a `generation_config`."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Keeps `Trainer` from taking `label_smoothing` for a label column.

        It takes each parameter of `forward` whose name contains "label" for one, and computes no evaluation loss for a
        batch that lacks any of them.
        """
        super().__init_subclass__(**options)
        if inspect.isfunction(forward := vars(cls).get("forward")):
            signature = inspect.signature(forward)
            parameters = [
                parameter.replace(name=_OptionName(name)) if name == "label_smoothing" else parameter
                for name, parameter in signature.parameters.items()
            ]
            forward.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "generation_config":
            model: Any = self
            if not isinstance(value, GenerationConfig):
                value = model.resolve_generation_config(generation_config=value)
            value.bind_token_ids(model.config)
        super().__setattr__(name, value)

    def activation_checkpointing_enable(self, **options: Any) -> None:
        """Calls `gradient_checkpointing_enable`, under the name that `Trainer` prefers. It ignores `options`."""
        model: Any = self
        if not hasattr(model, "gradient_checkpointing_enable"):
            raise ValueError(f"{type(self).__name__} does not support activation checkpointing.")
        model.gradient_checkpointing_enable()
