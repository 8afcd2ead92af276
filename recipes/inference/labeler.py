"""Predicts a class for a text, a tag for each word, or the span that answers a question.

A long text is split into chunks, each followed by the question.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from summ_ops.recipes.data.batching import pad_sources, to_id_tensor
from summ_ops.recipes.inference.predictor import EMPTY_SUMMARY, Input, PredictFunction, Predictor, Summary
from summ_ops.recipes.subwords import SubwordEncoding
from summ_ops.recipes.tasks.labeling import LabelingTask, find_word_start_tokens, split_with_question

_MAX_ANSWER_TOKENS = 64


class Labeler(Predictor):
    """A result's text is the class, the tags or the answer, and its score is a log-probability. It has no options."""

    model: Any
    task: LabelingTask

    def _build_predict_function(self, **options: Any) -> PredictFunction:
        self._reject_options(options)
        return self._label_window

    @torch.no_grad()
    def _label_window(self, inputs: Sequence[Input]) -> list[Summary]:
        documents = [split_with_question(self.tokenizer, *texts, self.model.max_source_tokens) for texts in inputs]
        rows = [chunk.ids + question_ids for chunks, question_ids in documents for chunk in chunks]
        outputs: dict[int, Tensor] = {}
        for batch in self._split_batches(list(map(len, rows))):
            log_probs = self.model(*pad_sources([to_id_tensor(rows[row]) for row in batch], self.device)).log_probs
            if log_probs.isnan().any():
                raise FloatingPointError("The model predicted NaN: its weights are corrupt, or overflow in this dtype.")
            outputs.update(zip(batch, log_probs.cpu(), strict=True))
        ordered_outputs, results = map(outputs.__getitem__, range(len(rows))), []
        for chunks, _ in documents:
            if chunks:
                text, score = self._decode_labels(chunks, [next(ordered_outputs) for _ in chunks])
                results.append(Summary(text, sum(len(chunk.ids) - 2 for chunk in chunks) + 2, "stop", score))
            else:
                results.append(EMPTY_SUMMARY)
        return results

    def _decode_labels(self, chunks: list[SubwordEncoding], log_probs: list[Tensor]) -> tuple[str, float]:
        if self.task.label_type == "span":
            return max(map(_find_best_span, chunks, log_probs), key=lambda span: span[1])
        if self.task.label_type == "class":
            class_log_probs = torch.stack(log_probs).mean(0, keepdim=True).log_softmax(1)
        else:
            class_log_probs = torch.stack([log_probs[chunk][token] for chunk, token in find_word_start_tokens(chunks)])
        scores, ids = class_log_probs.max(1)
        return " ".join(self.model.config.classes[index] for index in ids.tolist()), float(scores.sum())


def _find_best_span(chunk: SubwordEncoding, log_probs: Tensor) -> tuple[str, float]:
    starts, ends = log_probs[:, 1 : len(chunk.ids) - 1]
    # A span must contain at least one token that is not only whitespace.
    has_text = [bool(chunk.text[left:right].strip()) for left, right in chunk.offsets[1:-1]]
    text_counts = torch.tensor([0, *has_text]).cumsum(0)
    valid_mask = (text_counts[:-1, None] < text_counts[1:]).tril(_MAX_ANSWER_TOKENS - 1)
    score, index = (starts[:, None] + ends).where(valid_mask, -math.inf).flatten().max(0)
    first, last = divmod(int(index), len(ends))
    return chunk.text[chunk.offsets[first + 1][0] : chunk.offsets[last + 1][1]].strip(), float(score)
