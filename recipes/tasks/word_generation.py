"""Text generation with a word vocabulary: the pointer-generator, seq2seq, CopyNet and MS-Pointer."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from summ_ops.models import Model, ModelConfig
from summ_ops.models.common.recurrent import RecurrentModel
from summ_ops.recipes.data.batching import Example, to_id_tensor
from summ_ops.recipes.data.example_cache import ExampleCache
from summ_ops.recipes.data.record_store import RecordStore
from summ_ops.recipes.settings import Settings
from summ_ops.recipes.tasks import base
from summ_ops.recipes.tasks.base import Overrides, Stage, Task
from summ_ops.recipes.tasks.dataset import TrainingDataset
from summ_ops.recipes.tokenization.word_splitting import SplitText, split_words
from summ_ops.recipes.tokenization.word_tokenizer import END_ID, PAD_ID, START_ID, UNK_ID, CopyTokenizer
from summ_ops.recipes.utils.console import format_count, logger

# The default hyperparameters. SMALL is for a CPU, or for a small corpus.
SMALL_SETTINGS = Settings(
    vocab_size=10_000,
    embedding_size=128,
    hidden_size=128,
    dropout=0.0,
    batch_size=32,
    learning_rate=2e-3,
    label_smoothing=0.0,
    max_source_tokens=400,
    max_target_tokens=100,
)
SMALL_CORPUS_DROPOUT = 0.2
# For the pointer-generator and its baseline on a CPU, unless the corpus is small.
SMALL_LSTM_SETTINGS = replace(SMALL_SETTINGS, learning_rate=4e-3, weight_decay=0.1)
# MEDIUM is for a GPU, which makes tens of passes a minute over such a corpus, so the model needs regularization.
MEDIUM_SETTINGS = replace(
    SMALL_SETTINGS, vocab_size=15_000, hidden_size=256, dropout=0.3, weight_decay=0.1, batch_size=128
)
LARGE_SETTINGS = replace(SMALL_SETTINGS, vocab_size=50_000, hidden_size=256, batch_size=64, learning_rate=1e-3)
LARGE_CORPUS_ROWS = 200_000
MIN_COPY_DOCUMENT_FREQUENCY = 3  # rarer words stay out of the vocabulary, so that they teach the model to copy
# With coverage from the first step. The paper's weight of 1, which a final coverage phase keeps, slows early learning.
INITIAL_COVERAGE_LOSS_WEIGHT = 0.1
COVERAGE_TIME_FRACTIONS = 0.9, 0.1  # `coverage_steps` divides the steps


def get_recurrent_settings(device: torch.device, row_count: int, model_class: type[Model] = Model) -> Settings:
    if base.is_small_corpus(row_count):
        return replace(SMALL_SETTINGS, dropout=SMALL_CORPUS_DROPOUT)
    if base.prefers_small_model(device, row_count):
        return SMALL_LSTM_SETTINGS if issubclass(model_class, RecurrentModel) else SMALL_SETTINGS
    return MEDIUM_SETTINGS if row_count < LARGE_CORPUS_ROWS else LARGE_SETTINGS


class WordGenerationTask(Task):
    """A model whose inputs include `knowledge_ids` is a pure pointer, which copies from the source or the knowledge."""

    def __init__(self, model_class: type[Model]) -> None:
        super().__init__(model_class)
        self.only_copies = "knowledge_ids" in model_class.extra_inputs
        if self.only_copies:
            self.second_column = "knowledge"
            self.supported_options -= {"label_smoothing"}
        if issubclass(model_class, RecurrentModel):
            self.supported_options |= {"coverage"}
        if "coverage" in self.config_fields:
            self.supported_options |= {"coverage_steps"}

    def get_default_settings(self, device: torch.device, row_count: int, pretrained: Model | None = None) -> Settings:
        settings = get_recurrent_settings(device, row_count, self.model_class)
        if issubclass(self.model_class, RecurrentModel):
            return replace(settings, coverage=self.model_class.copies, input_feeding=True)
        return settings

    def plan_stages(self, strategy: str | None, overrides: Overrides) -> list[Stage]:
        if strategy != "coverage":
            return super().plan_stages(strategy, overrides)
        final_overrides = {"coverage": True, "learning_rate_scale": base.FINE_TUNING_RATE_SCALE}
        first_fraction, final_fraction = COVERAGE_TIME_FRACTIONS
        return [
            Stage(name="no-coverage", overrides={**overrides, "coverage": False}, budget_fraction=first_fraction),
            Stage(
                overrides=base.omit_architecture_settings(overrides) | final_overrides,
                budget_fraction=final_fraction,
                initial_stage="no-coverage",
                keeps_constant_rate=True,
            ),
        ]

    def build_model(self, dataset: TrainingDataset, settings: Settings) -> tuple[Model, CopyTokenizer]:
        corpus = _SplitCorpus(dataset, settings)
        tokenizer = CopyTokenizer.learn(
            (words for words, _, _ in corpus.iterate_sources()),
            corpus.targets,
            vocab_size=settings.vocab_size,
            min_documents=MIN_COPY_DOCUMENT_FREQUENCY if self.model_class.copies else 1,
        )
        coverage_fields = {"coverage_loss_weight": INITIAL_COVERAGE_LOSS_WEIGHT} if settings.coverage else {}
        model = self.create_model(asdict(settings) | coverage_fields | {"vocab_size": len(tokenizer)})
        # Filling the cache now saves `load_examples` from splitting the corpus again.
        dataset.get_examples(model, tokenizer, settings, lambda: self._encode_corpus(corpus, tokenizer, settings))
        return model, tokenizer

    def load_tokenizer(self, directory: Path, config: ModelConfig) -> CopyTokenizer:
        tokenizer = CopyTokenizer.from_pretrained(directory)
        if len(tokenizer) != config.vocab_size:
            raise ValueError(f"{directory}: the tokenizer has {len(tokenizer)} words and the model {config.vocab_size}")
        return tokenizer

    def encode_examples(
        self, dataset: TrainingDataset, model: Model, tokenizer: CopyTokenizer, settings: Settings
    ) -> Iterator[Example]:
        return self._encode_corpus(_SplitCorpus(dataset, settings), tokenizer, settings)

    def get_generation_defaults(self, model: Model, examples: ExampleCache) -> dict[str, Any]:
        options = base.derive_generation_options(base.sample_targets(examples, model.config.eos_token_id))
        if self.only_copies:  # a short source may have no more words to copy
            options["min_new_tokens"] = min(options["min_new_tokens"], 1)
        return options | {"suppress_tokens": (UNK_ID, PAD_ID, START_ID)}

    def _encode_corpus(self, corpus: "_SplitCorpus", tokenizer: CopyTokenizer, settings: Settings) -> Iterator[Example]:
        word_count = dropped_word_count = affected_row_count = 0
        for (words, source_length, location), target in zip(corpus.iterate_sources(), corpus.targets, strict=True):
            target_words = list(filter(set(words).__contains__, target.words)) if self.only_copies else target.words
            word_count += len(target.words)
            dropped_word_count += len(target.words) - len(target_words)
            affected_row_count += len(target_words) < len(target.words)
            ids, extra_words = tokenizer.encode_source_words(words, copies=self.model_class.copies)
            labels = tokenizer.encode_target_words(target_words[: settings.max_target_tokens], extra_words)
            if len(target_words) <= settings.max_target_tokens:  # a truncated target gets no EOS
                labels.append(END_ID)
            extras = {"knowledge_ids": to_id_tensor(ids[source_length:])} if self.only_copies else None
            yield Example(to_id_tensor(ids[:source_length]), to_id_tensor(labels), extras, location)
        if self.only_copies:
            logger.info(
                f"{corpus.name}: {dropped_word_count / max(word_count, 1):.1%} of the target words, in "
                f"{format_count(affected_row_count, 'row')}, are in neither input and are dropped"
            )


class _SplitCorpus:
    """Pairs that are split into words once, for both the vocabulary and the ids, and stored on disk."""

    def __init__(self, dataset: TrainingDataset, settings: Settings) -> None:
        self.name, max_tokens = dataset.name, settings.max_source_tokens
        self._sources: RecordStore[tuple[str, int, str]] = RecordStore()
        self.targets: RecordStore[SplitText] = RecordStore()
        truncated: Counter[str] = Counter()
        split_sources = functools.partial(split_words, offsets=False, max_words=max_tokens)
        split_others = functools.partial(split_words, max_words=max(max_tokens, settings.max_target_tokens))
        for location, (source, target, *knowledge) in dataset.encode_columns(split_sources, split_others):
            truncated["source"] += any(len(text.words) > max_tokens for text in (source, *knowledge))
            truncated["target"] += len(target.words) > settings.max_target_tokens
            words = source.words[:max_tokens] + [word for text in knowledge for word in text.words[:max_tokens]]
            self._sources.append(("\n".join(words), min(len(source.words), max_tokens), location))
            self.targets.append(target)
        dataset.log_truncation(truncated, settings)

    def iterate_sources(self) -> Iterator[tuple[list[str], int, str]]:
        """Yields each row's source words followed by any knowledge words, the source's length, and the location."""
        return ((lines.split("\n") if lines else [], length, location) for lines, length, location in self._sources)
