"""A caller's logits processors, stopping criteria and streamer, with the interfaces that transformers defines."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from summ_ops.decoding.decoder import Prediction
from summ_ops.kernels.interface import TokenRules
from summ_ops.kernels.reference.decode_step import apply_token_rules, compute_logit_offsets

type LogitsProcessor = Callable[[Tensor, Tensor], Tensor]
type StoppingCriterion = Callable[[Tensor, Any], Tensor | bool]


class Streamer(Protocol):
    """Receives tokens on the CPU as they are generated, as transformers' `TextStreamer` does."""

    def put(self, value: Tensor) -> None:
        """Receives the prompts [B,P] once, and then each step's tokens [B], with padding for a finished sequence."""

    def end(self) -> None:
        """Is called when the search ends, even if it raises."""


class Callbacks:
    """Calls the processors and criteria of one search.

    Attributes:
        token_count: The number of tokens in each history before the current step, which the search updates.
    """

    def __init__(
        self,
        logits_processor: LogitsProcessor | Sequence[LogitsProcessor] | None,
        stopping_criteria: StoppingCriterion | Sequence[StoppingCriterion] | None,
    ) -> None:
        self.processors: list[LogitsProcessor] = _list_callables("logits_processor", logits_processor)
        self.criteria: list[StoppingCriterion] = _list_callables("stopping_criteria", stopping_criteria)
        self.token_count = 0

    def __bool__(self) -> bool:
        return bool(self.processors or self.criteria)

    def compute_token_scores(
        self, prediction: Prediction, histories: Tensor, rules: TokenRules, forced_id: int | None, on_logits: bool
    ) -> Tensor:
        """Returns [R,X], the log-probabilities after `rules` or the forced token, and then the processors.

        With `on_logits`, the processors see logits, as they do in transformers' greedy search and sampling.
        """
        log_probs, histories = prediction.log_probs()[:, 0], histories.flatten(0, 1)
        offsets: Tensor | float = 0.0
        if forced_id is None:
            if on_logits and prediction.logits is not None:
                offsets = compute_logit_offsets(prediction.logits, log_probs.dtype)
            scores = apply_token_rules(log_probs, histories, rules, offsets) + offsets
        else:
            scores = torch.full_like(log_probs, -math.inf)
            scores[:, forced_id] = 0
        input_ids = histories[:, -self.token_count :].clone()  # a processor may retain it
        for processor in self.processors:
            scores = processor(input_ids, scores)
            if not isinstance(scores, Tensor) or scores.shape != log_probs.shape:
                actual = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
                raise ValueError(f"logits_processor must return scores of shape {list(log_probs.shape)}, not {actual}.")
        return scores.to(log_probs.dtype) - offsets

    def find_stopped(self, sequences: Tensor) -> Tensor:
        """Returns [G,k], whether any criterion stops each of the candidates `sequences` [G,k,L]."""
        input_ids = sequences.flatten(0, 1)[:, -self.token_count - 1 :]
        is_stopped = input_ids.new_zeros(len(input_ids), dtype=torch.bool)
        for criterion in self.criteria:
            result = torch.as_tensor(criterion(input_ids, None), device=input_ids.device)
            if result.shape not in ((), (1,), is_stopped.shape):
                raise ValueError(f"stopping_criteria must return shape [{len(input_ids)}], not {list(result.shape)}.")
            is_stopped |= result.bool()
        return is_stopped.view(sequences.shape[:2])


def _list_callables(name: str, value: Any) -> list[Any]:
    items = [] if value is None else list(value) if isinstance(value, Sequence) else [value]
    if not all(map(callable, items)):
        raise TypeError(f"{name} must be a callable or a list of callables, but is {value!r}.")
    return items
