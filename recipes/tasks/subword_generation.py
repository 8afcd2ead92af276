"""Text generation with a subword vocabulary: BART and the other Transformer families."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from summ_ops.decoding.hf_options import convert_hf_options
from summ_ops.models import LED, T5, LanguageModel, MBart, Model, ModelConfig, Pegasus, TopDownConfig
from summ_ops.models.base import IGNORE_INDEX
from summ_ops.models.common.tied_embedding import TiedModel
from summ_ops.models.common.transformer import TextToTextConfig, TransformerConfig
from summ_ops.recipes.data.batching import Example, to_id_tensor
from summ_ops.recipes.data.example_cache import ExampleCache
from summ_ops.recipes.data.pairs import Pairs
from summ_ops.recipes.languages import apply_language_codes
from summ_ops.recipes.settings import ConfigError, Settings
from summ_ops.recipes.subwords import SubwordEncoding, SubwordTokenizer, TranslationTokenizer
from summ_ops.recipes.tasks import base
from summ_ops.recipes.tasks.base import Overrides, Task
from summ_ops.recipes.tasks.dataset import TrainingDataset
from summ_ops.recipes.tokenization.base import Tokenizer

# The default hyperparameters. SMALL is for a CPU, or for fewer than 10,000 rows.
MIN_POSITIONS, MIN_LONG_SOURCE_POSITIONS = 1_024, 16_384
SMALL_SETTINGS = Settings(
    vocab_size=8_000,
    hidden_size=256,
    layers=3,
    dropout=0.1,
    batch_size=32,
    learning_rate=5e-4,
    label_smoothing=0.1,
    max_source_tokens=MIN_POSITIONS,
    max_target_tokens=MIN_POSITIONS,
)
LARGE_SETTINGS = replace(SMALL_SETTINGS, vocab_size=32_000, hidden_size=512, layers=6, batch_size=64)
FINE_TUNING_BATCH_SIZE, FINE_TUNING_LEARNING_RATE, FINE_TUNING_EPOCHS = 8, 5e-5, 3
MIN_HEAD_SIZE = 64
_LEARNED_TOKEN_IDS = {"pad_token_id": 1, "eos_token_id": 2, "unk_token_id": 3, "decoder_start_token_id": 2}
_SENTENCEPIECE_FAMILIES = (MBart, Pegasus, T5)  # their released tokenizers put no BOS before a text


class SubwordGenerationTask(Task):
    """Also the base class of the other tasks that use subwords.

    Attributes:
        may_translate: Whether the targets may be translations, which can be very short or repeat n-grams.
        skipped_label_count: How many leading tokens of an encoded target are not labels.
    """

    may_translate = False
    skipped_label_count = 0

    def __init__(self, model_class: type[Model]) -> None:
        super().__init__(model_class)
        self.supported_options |= {"layers"}
        if type(self) is SubwordGenerationTask:
            self.supported_options |= {"prefix", "src_lang", "tgt_lang"} & self.config_fields
        self.has_long_sources = "max_source_positions" in self.config_fields
        if issubclass(model_class, TiedModel):
            self.fine_tuning_epochs = FINE_TUNING_EPOCHS

    def get_default_settings(self, device: torch.device, row_count: int, pretrained: Model | None = None) -> Settings:
        settings = SMALL_SETTINGS if base.prefers_small_model(device, row_count) else LARGE_SETTINGS
        if isinstance(pretrained, TiedModel):
            return replace(
                settings,
                batch_size=FINE_TUNING_BATCH_SIZE,
                learning_rate=FINE_TUNING_LEARNING_RATE,
                max_source_tokens=pretrained.max_source_tokens or settings.max_source_tokens,
                max_target_tokens=pretrained.max_target_tokens or settings.max_target_tokens,
            )
        return replace(settings, max_source_tokens=MIN_LONG_SOURCE_POSITIONS) if self.has_long_sources else settings

    def build_model(self, dataset: TrainingDataset, settings: Settings) -> tuple[Model, SubwordTokenizer]:
        texts = (text for row in dataset.pairs.sample_subword_texts() for text in self.select_tokenized_texts(row))
        tokenizer = SubwordTokenizer.learn(texts, settings.vocab_size)
        positions = {
            "max_source_positions": max(settings.max_source_tokens, MIN_LONG_SOURCE_POSITIONS),
            "max_position_embeddings": max(self.count_positions(settings), MIN_POSITIONS),
        }
        values = asdict(settings) | _get_transformer_sizes(settings) | positions | self.get_task_fields(dataset.pairs)
        if issubclass(self.model_class, _SENTENCEPIECE_FAMILIES):
            if settings.src_lang or settings.tgt_lang:
                raise ConfigError("`src_lang` and `tgt_lang` need a pretrained mBART, whose tokenizer has their codes")
            values |= _LEARNED_TOKEN_IDS
            tokenizer.hf_config = {"tokenizer_class": "BartTokenizer"}  # in place of the family's own
        model = self.create_model(values | {"vocab_size": len(tokenizer)})
        return model, tokenizer.replace_prefix(settings.prefix or "")

    def select_tokenized_texts(self, row: tuple[str, ...]) -> tuple[str, ...]:
        return row

    def count_positions(self, settings: Settings) -> int:
        """Returns the `max_position_embeddings` that the length limits of `settings` need."""
        if issubclass(self.model_class, LanguageModel):  # it reserves a quarter of its positions for the target
            return max(4 * settings.max_target_tokens, 4 * (settings.max_source_tokens + 1) // 3 + 1)
        return max(0 if self.has_long_sources else settings.max_source_tokens, settings.max_target_tokens)

    def get_task_fields(self, pairs: Pairs) -> dict[str, Any]:
        """Returns the config fields that this task adds to BART's."""
        return {}

    def get_model_settings(self, config: ModelConfig) -> dict[str, Any]:
        settings = super().get_model_settings(config)
        if isinstance(config, TransformerConfig):
            settings |= {"hidden_size": config.d_model, "layers": config.encoder_layers}
        return settings

    def adapt_pretrained(
        self, model: Any, tokenizer: Any, dataset: TrainingDataset, overrides: Overrides, **fields: Any
    ) -> tuple[Model, Tokenizer, Overrides]:
        assert issubclass(self.model_class, TiedModel)
        fields |= self.get_task_fields(dataset.pairs)
        if "dropout" in overrides:
            fields["dropout"] = overrides["dropout"]
        return self.model_class.from_bart(model, **fields), tokenizer, overrides

    def load_tokenizer(self, directory: Path, config: Any) -> SubwordTokenizer:
        tokenizer = SubwordTokenizer.from_pretrained(directory)
        needs_bos = not issubclass(self.model_class, _SENTENCEPIECE_FAMILIES)
        check_tokenizer(tokenizer, config.vocab_size, directory, needs_bos=needs_bos)
        if tokenizer.eos_id != config.eos_token_id:
            raise ValueError(
                f"{directory}: the tokenizer's EOS id is {tokenizer.eos_id} and the model's is {config.eos_token_id}, "
                "so they do not belong together"
            )
        return tokenizer.replace_prefix(config.prefix) if "prefix" in self.supported_options else tokenizer

    def apply_saved_settings(self, model: Model, tokenizer: Any) -> None:
        if isinstance(config := model.config, TextToTextConfig) and "summarization" in config.task_specific_params:
            # The options move to `generation_config`, where a user or a training run can replace them.
            tasks = dict(config.task_specific_params)
            try:
                options = {"do_sample": model.generation_config.do_sample, **tasks.pop("summarization")}
                model.generation_config = model.resolve_generation_config(**convert_hf_options(options, {}))
            except ValueError as error:
                raise ValueError(f"Cannot use task_specific_params in config.json. {error}") from error
            model.config = replace(config, task_specific_params=tasks)
        if isinstance(model, MBart):
            apply_language_codes(model, tokenizer)

    def load_examples(self, dataset: TrainingDataset, model: Model, tokenizer: Any, settings: Settings) -> ExampleCache:
        if "prefix" not in self.supported_options:  # the model that the run starts from may have had one
            tokenizer = tokenizer.replace_prefix("")
        return super().load_examples(dataset, model, tokenizer, settings)

    def encode_examples(
        self, dataset: TrainingDataset, model: Any, tokenizer: SubwordTokenizer, settings: Settings
    ) -> Iterator[Example]:
        if (max_text_tokens := settings.max_source_tokens - tokenizer.special_token_count) <= 0:
            raise ConfigError(f"`max_source_tokens` must exceed the {tokenizer.special_token_count} special tokens")
        if has_tagger := getattr(model, "tagger", None) is not None:
            from summ_ops.recipes.importance import importance_labels  # needs an optional dependency

        def get_labels(target: SubwordEncoding) -> Tensor:
            ids = target.ids[self.skipped_label_count :] or [model.config.eos_token_id]
            if isinstance(model, MBart) and len(ids) > settings.max_target_tokens:  # its last label starts the decoder
                suffix_ids = list(tokenizer.target_special_ids[1])
                ids = ids[: max(settings.max_target_tokens - len(suffix_ids), 0)] + suffix_ids
            return to_id_tensor(ids[: settings.max_target_tokens])

        def encode_sources(texts: Iterable[str]) -> Iterator[SubwordEncoding]:
            texts = (tokenizer.truncate_text(text, settings.max_source_tokens) for text in texts)
            return tokenizer.encode(texts, offsets=has_tagger)

        def encode_targets(texts: Iterable[str]) -> Iterator[SubwordEncoding]:
            limit = settings.max_target_tokens + self.skipped_label_count
            target_tokenizer = tokenizer.target if isinstance(tokenizer, TranslationTokenizer) else tokenizer
            return target_tokenizer.encode_targets(target_tokenizer.truncate_text(text, limit) for text in texts)

        truncated: Counter[str] = Counter()
        for location, (source, target, *pseudo_references) in dataset.encode_columns(encode_sources, encode_targets):
            truncated["target"] += len(target.ids) - self.skipped_label_count > settings.max_target_tokens
            if len(source.ids) > settings.max_source_tokens:
                truncated["source"] += 1
                source = tokenizer.slice_encoding(source, 0, max_text_tokens)
            extras = {"importance": importance_labels(source.text, target.text, source.offsets)} if has_tagger else {}
            if isinstance(model, LED):
                extras["global_attention_mask"] = torch.arange(len(source.ids)) == 0
            if pseudo_references:
                labels = list(map(get_labels, pseudo_references))
                extras["pseudo_references"] = pad_sequence(labels, padding_value=IGNORE_INDEX)
            yield Example(to_id_tensor(source.ids), get_labels(target), extras, location)
        dataset.log_truncation(truncated, settings)

    def get_generation_defaults(self, model: Model, examples: ExampleCache) -> dict[str, Any]:
        targets = base.sample_targets(examples, model.config.eos_token_id)
        if self.may_translate:
            options = base.derive_generation_options(targets, max_repeating_fraction=0.005)
            options["min_new_tokens"] = min(options["min_new_tokens"], 1)
        else:
            options = base.derive_generation_options(targets)
        if model.max_target_tokens:
            options["max_new_tokens"] = min(options["max_new_tokens"], model.max_target_tokens)
        if isinstance(model, TiedModel) and not isinstance(model, _SENTENCEPIECE_FAMILIES):
            options["forced_bos_token_id"] = model.config.bos_token_id
        return options


def check_tokenizer(tokenizer: SubwordTokenizer, vocab_size: int, directory: Path, *, needs_bos: bool = True) -> None:
    """The embedding table may have more rows than the tokenizer has tokens."""
    if len(tokenizer) > vocab_size:
        raise ValueError(f"{directory}: the tokenizer has {len(tokenizer)} tokens and the model {vocab_size}")
    if needs_bos and (len(tokenizer.prefix_ids), len(tokenizer.suffix_ids)) != (1, 1):
        raise ValueError(f"{directory}: the tokenizer must put a text between one BOS and one EOS token")


def _get_transformer_sizes(settings: Settings) -> dict[str, Any]:
    width, layer_count = settings.hidden_size, settings.layers or 1
    head_count = max(count for count in range(1, max(width // MIN_HEAD_SIZE, 1) + 1) if width % count == 0)
    stack_sizes = {"layers": layer_count, "attention_heads": head_count, "ffn_dim": 4 * width}
    return {
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in stack_sizes.items()},
        **TopDownConfig.get_layer_counts(layer_count),
        "d_model": width,
        "d_kv": width // head_count,
        "init_std": width**-0.5 / 2,  # about BART's 0.02 at BART's widths
    }
