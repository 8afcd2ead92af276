"""BART's heads: a class for a text, a tag for each word, or the span that answers a question.

A long text is split into chunks, and the question follows each chunk.
"""

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from summ_ops.models import BartSpans, BartTagger, Model, ModelConfig
from summ_ops.models.base import IGNORE_INDEX
from summ_ops.recipes.data.batching import Example, to_id_tensor
from summ_ops.recipes.data.example_cache import ExampleCache
from summ_ops.recipes.data.pairs import Pair, Pairs, convert_pairs, iterate_column
from summ_ops.recipes.data.rows import Row
from summ_ops.recipes.settings import Settings
from summ_ops.recipes.subwords import SubwordEncoding, SubwordTokenizer
from summ_ops.recipes.tasks.dataset import TrainingDataset
from summ_ops.recipes.tasks.subword_generation import SubwordGenerationTask
from summ_ops.recipes.utils.console import format_count, logger

_WORD_INTERIOR = re.compile(r"\w\w")


class LabelingTask(SubwordGenerationTask):
    output_type = "labels"
    label_type: Literal["class", "tags", "span"]

    def __init__(self, model_class: type[Model]) -> None:
        super().__init__(model_class)
        self.supported_options = (self.supported_options | {"task"}) - {"max_target_tokens"}
        if issubclass(model_class, BartTagger):
            self.label_type, self.default_metric, self.target_type = "tags", "tags", "list"
            self.source_separator = " "  # the items are words
            return
        self.second_column = "question"
        if issubclass(model_class, BartSpans):
            self.label_type, self.default_metric, self.target_type = "span", "answers", "answer"
        else:
            self.label_type, self.default_metric, self.target_type = "class", "accuracy", "scalar"

    def get_default_settings(self, device: torch.device, row_count: int, pretrained: Model | None = None) -> Settings:
        settings = super().get_default_settings(device, row_count, pretrained)
        return settings if pretrained is None else replace(settings, label_smoothing=0.0)

    def is_second_text_optional(self, row: Row, config: ModelConfig | None) -> bool:
        return self.label_type == "class" and not getattr(config, "paired", False)

    def select_tokenized_texts(self, row: tuple[str, ...]) -> tuple[str, ...]:
        return row[::2]  # the source and any question

    def get_task_fields(self, pairs: Pairs) -> dict[str, Any]:
        if self.label_type == "span":
            return {}
        classes = {name for target in iterate_column(pairs, 1) for name in self._parse_class_names(target)}
        if len(classes) < 2:
            raise ValueError(f"every target is {classes.pop()!r}, but training needs at least two classes")
        return {"classes": sorted(classes), "paired": any(any(pair.texts[2:]) for pair in pairs)}

    def encode_examples(
        self, dataset: TrainingDataset, model: Any, tokenizer: SubwordTokenizer, settings: Settings
    ) -> Iterator[Example]:
        def encode_pair(pair: Pair) -> list[Example]:
            text, target, question = (*pair.texts, "")[:3]
            chunks, suffix_ids = split_with_question(tokenizer, text, question, settings.max_source_tokens)
            if self.label_type == "span":
                labels = _encode_span(chunks, text, target)
            else:
                labels = self._encode_classes(chunks, target, model.config.classes)
            return [
                Example(to_id_tensor(chunk.ids + suffix_ids), to_id_tensor(chunk_labels), location=pair.location)
                for chunk, chunk_labels in zip(chunks, labels, strict=True)
            ]

        chunk_count = 0
        for examples in dataset.track_rows(convert_pairs(dataset.pairs, encode_pair)):
            chunk_count += len(examples)
            yield from examples
        if self.label_type == "span" and (
            ambiguous_count := sum(len(find_answer_spans(*pair.texts[:2])) > 1 for pair in dataset.pairs)
        ):
            rows = format_count(ambiguous_count, "row")
            logger.info(f"{dataset.name}: in {rows} the answer occurs more than once, and the first occurrence is used")
        dataset.log_chunk_count(chunk_count, settings)

    def get_generation_defaults(self, model: Model, examples: ExampleCache) -> dict[str, Any]:
        return {}

    def _parse_class_names(self, target: str) -> list[str]:
        return target.split() if self.label_type == "tags" else [target.strip()]

    def _encode_classes(self, chunks: list[SubwordEncoding], target: str, classes: Sequence[str]) -> list[list[int]]:
        """Returns each chunk's labels: the class id, or a tag id at the first token of each word."""
        names = self._parse_class_names(target)
        if unknown := [name for name in names if name not in classes]:
            raise ValueError(f"{unknown[0][:40]!r} is not one of the model's classes: {', '.join(classes[:20])}")
        class_ids = list(map(classes.index, names))
        if self.label_type == "class":
            return [class_ids] * len(chunks)
        word_starts = find_word_start_tokens(chunks)
        if len(word_starts) != len(class_ids):
            raise ValueError(f"the source has {len(word_starts)} words, but the target has {len(class_ids)} tags")
        labels = [[IGNORE_INDEX] * len(chunk.ids) for chunk in chunks]
        for (chunk_index, token_index), class_id in zip(word_starts, class_ids, strict=True):
            labels[chunk_index][token_index] = class_id
        return labels


def split_with_question(
    tokenizer: SubwordTokenizer, text: str, question: str, max_tokens: int
) -> tuple[list[SubwordEncoding], list[int]]:
    """Returns the chunks of `text`, and the ids after each: the question between EOS tokens, as in transformers."""
    source, encoded_question = tokenizer.encode([text, tokenizer.truncate_text(question, max_tokens)])
    suffix_ids = encoded_question.ids[-1:] + encoded_question.ids[1:]
    if len(suffix_ids) > max_tokens // 2 and len(source.ids) + len(suffix_ids) > max_tokens:
        raise ValueError(f"the question {question[:40]!r} takes over half of the limit of {max_tokens:,} tokens")
    return tokenizer.split_into_chunks(source, max_tokens - len(suffix_ids)), suffix_ids


def find_word_start_tokens(chunks: Sequence[SubwordEncoding]) -> list[tuple[int, int]]:
    """Returns the chunk index and the token index at which each whitespace-separated word starts."""
    indices = [(index, token) for index, chunk in enumerate(chunks) for token in range(1, len(chunk.ids) - 1)]
    end_offsets = [chunks[index].offsets[token][1] for index, token in indices]
    return [indices[bisect.bisect_right(end_offsets, word.start())] for word in re.finditer(r"\S+", chunks[0].text)]


def find_answer_spans(text: str, answer: str) -> list[tuple[int, int]]:
    """Returns the character ranges of `answer` in `text`: only those on word boundaries, if there are any."""
    spans = [match.span() for match in re.finditer(re.escape(answer.strip()), text)]
    return [span for span in spans if not any(end and _WORD_INTERIOR.match(text, end - 1) for end in span)] or spans


def _encode_span(chunks: list[SubwordEncoding], text: str, answer: str) -> list[list[int]]:
    """Returns the answer's first and last token index in each chunk. A chunk without the answer points at its BOS."""
    if not (spans := find_answer_spans(text, answer)):
        raise ValueError(f"the answer {answer[:40]!r} is not in the source")
    (start, end), labels = spans[0], []
    for chunk in chunks:
        indices = [i for i, (left, right) in enumerate(chunk.offsets[1:-1], start=1) if left < end and right > start]
        labels.append([indices[0], indices[-1]] if indices else [0, 0])
    return labels
