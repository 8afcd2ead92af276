"""Self-supervised pretraining, in which each text is its own target and the collator corrupts it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from summ_ops.models import LanguageModel, Model
from summ_ops.models.common.tied_embedding import TiedModel
from summ_ops.recipes.data.batching import Example, to_id_tensor
from summ_ops.recipes.data.collators import DenoisingCollator, ObjectiveCollator
from summ_ops.recipes.data.example_cache import ExampleCache
from summ_ops.recipes.data.pairs import Pairs
from summ_ops.recipes.noise import parse_noises
from summ_ops.recipes.settings import ConfigError, Settings, TrainingConfig
from summ_ops.recipes.subwords import SubwordTokenizer
from summ_ops.recipes.tasks.base import Collator, Overrides, check_position_count
from summ_ops.recipes.tasks.dataset import TrainingDataset
from summ_ops.recipes.tasks.subword_generation import SubwordGenerationTask

MAX_CHUNK_TOKENS = 512
NOISE, NOISE_RATIO = "permutation,infilling", 0.3


class PretrainingTask(SubwordGenerationTask):
    def __init__(self, model_class: type[Model], objective: str) -> None:
        super().__init__(model_class)
        self.objective = objective
        self.supported_options |= {"objective", "noise", "noise_ratio"}

    def get_default_settings(self, device: torch.device, row_count: int, pretrained: Model | None = None) -> Settings:
        settings = super().get_default_settings(device, row_count, pretrained)
        max_tokens = min(settings.max_source_tokens, MAX_CHUNK_TOKENS)
        settings = replace(settings, objective=self.objective, label_smoothing=0.0, max_source_tokens=max_tokens)
        return replace(settings, noise=NOISE, noise_ratio=NOISE_RATIO) if self.objective == "denoising" else settings

    def validate_config(self, config: TrainingConfig) -> None:
        super().validate_config(config)
        for name in ("noise", "noise_ratio"):
            if name in config.overrides and self.objective != "denoising":
                raise ConfigError(f"`{name}` does not apply to the {self.objective} objective")
        parse_noises(config.overrides.get("noise", NOISE), NOISE_RATIO)

    def apply_overrides(self, settings: Settings, overrides: Overrides) -> Settings:
        settings = super().apply_overrides(settings, overrides)
        if "noise_ratio" in overrides:
            noises = parse_noises(settings.noise or NOISE, NOISE_RATIO)
            if not any(hasattr(noise, "ratio") for noise in noises):
                raise ConfigError(f"`noise_ratio` does not apply to `noise` {settings.noise}")
        return settings

    def count_positions(self, settings: Settings) -> int:
        return max(settings.max_source_tokens, settings.max_target_tokens)

    def get_task_fields(self, pairs: Pairs) -> dict[str, Any]:
        return {"objective": self.objective} if "objective" in self.config_fields else {}

    def validate_pretrained(self, model: TiedModel, settings: Settings, directory: Path) -> None:
        if isinstance(model, LanguageModel) and model.config.objective != self.objective:
            raise ConfigError(f"`objective` cannot change: it is {model.config.objective} for the model in {directory}")
        position_count = model.config.max_position_embeddings
        check_position_count("max_source_tokens", settings.max_source_tokens, position_count, directory)
        check_position_count("max_target_tokens", settings.max_target_tokens, model.max_target_tokens, directory)

    def encode_examples(
        self, dataset: TrainingDataset, model: Model, tokenizer: SubwordTokenizer, settings: Settings
    ) -> Iterator[Example]:
        chunk_count = 0
        for location, (text, *_) in dataset.encode_columns(tokenizer.encode, tokenizer.encode):
            for chunk in tokenizer.split_into_chunks(text, settings.max_source_tokens):
                chunk_count += 1
                yield Example(to_id_tensor(chunk.ids), to_id_tensor(chunk.ids), location=location)
        dataset.log_chunk_count(chunk_count, settings)

    def build_collator(self, model: TiedModel, tokenizer: SubwordTokenizer, settings: Settings) -> Collator:
        collator: DenoisingCollator | ObjectiveCollator
        if settings.noise is None:
            collator = ObjectiveCollator(tokenizer, self.objective)
        else:
            noises = parse_noises(settings.noise, settings.noise_ratio or 0.0)
            collator = DenoisingCollator(tokenizer, noises, max_length=model.max_source_tokens or 0)
        if not isinstance(model, LanguageModel) and collator.vocabulary.mask_id >= model.config.vocab_size:
            raise ValueError("this model has no embedding for the mask token; start from one that has, like bart-base")
        return lambda examples, rows, _: collator([examples[row].source_ids for row in rows])

    def get_generation_defaults(self, model: Model, examples: ExampleCache) -> dict[str, Any]:
        options = super().get_generation_defaults(model, examples)
        return options | {"min_new_tokens": min(options["min_new_tokens"], 1)}  # a short source has a short target
