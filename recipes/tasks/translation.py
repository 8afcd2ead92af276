"""Translation into a pretrained BART's language, through a new source encoder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from summ_ops.io.checkpoint_files import SOURCE_TOKENIZER_FILE
from summ_ops.models import ARCHITECTURES, BartTranslator, BartTranslatorConfig, Model, read_model_class
from summ_ops.recipes.settings import ConfigError, Settings, TrainingConfig
from summ_ops.recipes.subwords import SubwordTokenizer, TranslationTokenizer
from summ_ops.recipes.tasks import base
from summ_ops.recipes.tasks.base import Overrides, Stage
from summ_ops.recipes.tasks.dataset import TrainingDataset
from summ_ops.recipes.tasks.subword_generation import SMALL_SETTINGS, SubwordGenerationTask, check_tokenizer
from summ_ops.recipes.tokenization.base import Tokenizer

NEW_ENCODER_LEARNING_RATE = 3e-4


class TranslationTask(SubwordGenerationTask):
    default_metric = "bleu"
    concatenates_chunks = may_translate = True

    def __init__(self, model_class: type[Model]) -> None:
        super().__init__(model_class)
        self.supported_options |= {"task"}

    def validate_config(self, config: TrainingConfig) -> None:
        if config.model_source in ARCHITECTURES:
            raise ConfigError("`task` translation starts from a trained BART, such as facebook/bart-base")
        super().validate_config(config)

    def apply_overrides(self, settings: Settings, overrides: Overrides) -> Settings:
        return super().apply_overrides(replace(settings, frozen=False), overrides)

    def get_default_strategy(self, source_directory: Path | None) -> str | None:
        return None if source_directory and read_model_class(source_directory) is self.model_class else "translation"

    def plan_stages(self, strategy: str | None, overrides: Overrides) -> list[Stage]:
        if strategy != "translation":
            return super().plan_stages(strategy, overrides)
        learning_rate = overrides.get("learning_rate", NEW_ENCODER_LEARNING_RATE)
        first_overrides = {**overrides, "frozen": True, "learning_rate": learning_rate}
        final_overrides = base.omit_architecture_settings(overrides)
        final_overrides["learning_rate"] = base.FINE_TUNING_RATE_SCALE * learning_rate
        return [
            Stage(name="new-encoder", overrides=first_overrides, budget_fraction=0.75),
            Stage(overrides=final_overrides, budget_fraction=0.25, initial_stage="new-encoder"),
        ]

    def adapt_pretrained(
        self, model: Any, tokenizer: Any, dataset: TrainingDataset, overrides: Overrides, **fields: Any
    ) -> tuple[Model, Tokenizer, Overrides]:
        """`vocab_size` and `layers` size the new encoder."""
        overrides = dict(overrides)
        sources = (row[0] for row in dataset.pairs.sample_subword_texts())
        source_tokenizer = SubwordTokenizer.learn(sources, overrides.pop("vocab_size", SMALL_SETTINGS.vocab_size))
        fields["source_vocab_size"] = len(source_tokenizer)
        fields["source_layers"] = overrides.pop("layers", SMALL_SETTINGS.layers)
        tokenizer = TranslationTokenizer(source_tokenizer, tokenizer)
        return super().adapt_pretrained(model, tokenizer, dataset, overrides, **fields)

    def load_tokenizer(self, directory: Path, config: BartTranslatorConfig) -> TranslationTokenizer:
        target_tokenizer = super().load_tokenizer(directory, config)
        source_tokenizer = SubwordTokenizer.from_pretrained(directory, SOURCE_TOKENIZER_FILE)
        check_tokenizer(source_tokenizer, config.source_vocab_size, directory)
        return TranslationTokenizer(source_tokenizer, target_tokenizer)

    def freeze_parameters(self, model: BartTranslator, settings: Settings) -> None:
        model.freeze_bart(bool(settings.frozen))
