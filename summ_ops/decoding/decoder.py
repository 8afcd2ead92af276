"""The interface between a model and the search."""

from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from summ_ops.ops.arguments import get_accumulation_dtype
from summ_ops.ops.copy_log_probs import copy_log_probs
from summ_ops.ops.torch_compat import register_output_type


@register_output_type
class Prediction(NamedTuple):
    """A distribution over the next token for B sources with K beams each, as the arguments of `copy_log_probs`.

    Attributes:
        logits: [B*K,T,V] vocabulary logits, or None for a pure pointer. T is 1 during a search.
        copy_scores: [B*K,T,S] source position scores before any softmax, or None for a model that does not copy.
        source_ids: [B,S] the extended vocabulary id of each source position.
        gate: [B*K,T] the logit of generating. If None, the logits and the copy scores share one softmax.
        source_mask: [B,S], False at padding.
        extended_size: The size of the extended vocabulary. Defaults to V + S; a pure pointer must set it.
        coverage: [B*K,S] the sum of attention up to and including this step. Only `coverage_penalty` needs it.
    """

    logits: Tensor | None
    copy_scores: Tensor | None = None
    source_ids: Tensor | None = None
    gate: Tensor | None = None
    source_mask: Tensor | None = None
    extended_size: int | None = None
    coverage: Tensor | None = None

    def get_extended_size(self) -> int:
        """Returns `extended_size`, or its default."""
        sizes = (scores.shape[-1] for scores in (self.logits, self.copy_scores) if scores is not None)
        return sum(sizes) if self.extended_size is None else self.extended_size

    def log_probs(self) -> Tensor:
        """Returns log-probabilities [B*K,T,extended_size]. Half inputs give float32, so that candidates do not tie."""
        logits, copy_scores, gate = map(_upcast_tensor, (self.logits, self.copy_scores, self.gate))
        mask, size = self.source_mask, self.extended_size
        return copy_log_probs(logits, copy_scores, self.source_ids, gate=gate, source_mask=mask, extended_size=size)


class Decoder(Protocol):
    """A model's incremental decoding state for one batch, which `beam_search` drives.

    It stores source-side tensors once per source, and its state once per beam. With K beams, row r belongs to source
    r // K. The state starts with one row per source, and `reorder` is called before the first step.

    On a GPU, a decoder that sets `replayable = True` is run from a CUDA graph. While the row count is unchanged, its
    `reorder` and `step` must then update their state tensors in place, and must make no host sync.
    """

    def step(self, tokens: Tensor) -> Prediction:
        """Consumes each row's last token, `tokens` [B*K], updates the state, and returns a `Prediction` with T = 1."""

    def reorder(self, parents: Tensor) -> None:
        """Replaces row r of the state with a copy of row `parents[r]`. The row count becomes `len(parents)`."""

    def keep_sources(self, sources: Tensor) -> None:
        """Selects the rows `sources`, which may repeat, of the source-side tensors. `reorder` is called next."""


def get_source_indices(beams: Tensor, source_count: int) -> Tensor:
    """Returns [B*K], the source index of each row of `beams`."""
    beam_count = beams.shape[0] // torch.sym_max(source_count, 1)
    return torch.arange(beams.shape[0], device=beams.device) // cast(int, torch.sym_max(beam_count, 1))


def _upcast_tensor(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.to(get_accumulation_dtype(tensor.dtype))
