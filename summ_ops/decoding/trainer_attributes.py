"""The attributes that transformers' `Trainer` and `Seq2SeqTrainer` expect of a model's generation config."""

from typing import Any


class TrainerAttributes:
    """A mixin for `GenerationConfig`. The token ids are read-only copies of the model's."""

    __slots__ = ("_model_config", "bos_token_id")
    _from_model_config = False
    max_new_tokens: int

    def bind_token_ids(self, model_config: Any) -> None:
        """Exposes the special token ids of `model_config`, which `Trainer` compares with its tokenizer's."""
        self._model_config, self.bos_token_id = model_config, getattr(model_config, "bos_token_id", None)

    @property
    def eos_token_id(self) -> list[int]:
        return [self._model_config.eos_token_id]

    @property
    def pad_token_id(self) -> int:
        return self._model_config.pad_token_id

    @property
    def max_length(self) -> int:
        """The maximum length of a generated sequence, including its start token."""
        return self.max_new_tokens + 1

    def update(self, defaults_only: bool = False, **options: Any) -> None:
        """Assigns `options`. `defaults_only` assigns only the unset ones, and every option here is set."""
        if not defaults_only:
            for name, value in options.items():
                setattr(self, name, value)

    @staticmethod
    def _get_default_generation_params() -> dict[str, Any]:
        return {}
