"""What every patched model shares: validated loading, atomic saving, and adapters that record the patches."""

import os
from typing import Any

import transformers

from summ_ops.integrations.adapters import extend_adapters
from summ_ops.integrations.checkpoint import load_validated_model, save_model_atomically


class PatchedModel(transformers.PreTrainedModel):
    """The base of the subclasses that a patch gives to a model. It precedes transformers' class in their bases."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config":  # this assignment is the only notice that peft gives of new adapters
            extend_adapters(self, value)
        super().__setattr__(name, value)

    def apply_patches(self) -> None:
        """Adds or modifies the modules to match the config."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        return load_validated_model(super().from_pretrained, pretrained_model_name_or_path, *args, **kwargs)

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        save = super().save_pretrained
        # These options need the final directory's name, or write from every rank, so they cannot be staged.
        if any(args[2:3]) or kwargs.get("push_to_hub") or kwargs.get("distributed_checkpoint"):
            return save(save_directory, *args, **kwargs)
        return save_model_atomically(lambda directory: save(directory, *args, **kwargs), save_directory)
