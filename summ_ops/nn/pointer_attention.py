"""Additive attention with coverage, as a layer."""

import dataclasses

import torch
from torch import Tensor, nn

from summ_ops.nn.linear import Linear
from summ_ops.nn.shapes import check_width
from summ_ops.ops.arguments import FLOAT_DTYPES, MASK_DTYPES, ArgumentValidator
from summ_ops.ops.pointer_attention import PointerAttentionOutput
from summ_ops.ops.pointer_memory import PointerMemory


class PointerAttention(nn.Module):
    """Projects queries and source states to `attention_size`, and applies `summ_ops.pointer_attention`.

    The source states are the values. If all queries are known in advance, pass them in one call:

        out = attention(queries, source, source_mask=mask)

    If a query depends on the previous context, prepare the source once and loop:

        memory, coverage = attention.prepare(source, mask), None
        for ...:
            out = attention(query, memory, coverage=coverage)
            coverage = out.coverage

    Args:
        query_size: The width of a query.
        source_size: The width of a source state, and so of a context.
        attention_size: The width of the projected queries and keys.
        coverage: Whether coverage affects the scores, through a weight that is initialized to zero.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    def __init__(
        self,
        query_size: int,
        source_size: int,
        attention_size: int,
        *,
        coverage: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.query_size, self.source_size = query_size, source_size
        self.query_projection = Linear(query_size, attention_size, device=device, dtype=dtype)
        self.key_projection = Linear(source_size, attention_size, bias=False, device=device, dtype=dtype)
        self.score_weight = nn.Parameter(torch.empty(attention_size, device=device, dtype=dtype))
        self.coverage_weight = nn.Parameter(torch.empty_like(self.score_weight)) if coverage else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = max(self.score_weight.numel(), 1) ** -0.5
        nn.init.uniform_(self.score_weight, -bound, bound)
        if self.coverage_weight is not None:
            nn.init.zeros_(self.coverage_weight)

    def prepare(self, source: Tensor, source_mask: Tensor | None = None, *, zero_padded: bool = False) -> PointerMemory:
        """Projects the keys once, and returns a `PointerMemory` for a step loop.

        Args:
            source: Source states [B,S,source_size].
            source_mask: [B,S], True for a valid position.
            zero_padded: Whether `source` is already zero at padding, as an LSTM's outputs are. This saves a copy.
        """
        check_width("source", source, "BS", self.source_size)
        key_inputs = source
        if source_mask is not None and not zero_padded:
            validator = ArgumentValidator()
            validator.check_tensor("source", source, "BSC", FLOAT_DTYPES)
            validator.check_tensor("source_mask", source_mask, "BS", MASK_DTYPES)
            # A NaN at padding would reach the projection's weight gradient, as 0 * NaN.
            key_inputs = torch.where(source_mask[..., None], source, 0.0)
        # The memory outlives this call, after which FSDP frees the storage of the parameters.
        coverage_weight = None if (weight := self.coverage_weight) is None else weight.clone()
        keys, score_weight = self.key_projection(key_inputs), self.score_weight.clone()
        return PointerMemory(keys, source, score_weight, coverage_weight=coverage_weight, source_mask=source_mask)

    def get_memory(self, source: Tensor | PointerMemory, source_mask: Tensor | None) -> PointerMemory:
        """`source` if it is prepared already, and otherwise `prepare(source, source_mask)`."""
        if not isinstance(source, PointerMemory):
            return self.prepare(source, source_mask)
        if source_mask is not None:
            raise ValueError("source_mask must be None if source is a PointerMemory: pass it to prepare()")
        return source

    def forward(
        self,
        query: Tensor,
        source: Tensor | PointerMemory,
        *,
        source_mask: Tensor | None = None,
        coverage: Tensor | None = None,
    ) -> PointerAttentionOutput:
        """Returns the result of `summ_ops.pointer_attention`.

        Args:
            query: [B*K,T,query_size], or [B*K,query_size] for one step, whose outputs have no T dimension.
            source: Source states [B,S,source_size], or the result of `prepare`.
            source_mask: [B,S], True for a valid position. It must be None if `source` is prepared.
            coverage: [B*K,S], the attention accumulated before this call. Defaults to zeros.
        """
        is_single_step = isinstance(query, Tensor) and query.dim() == 2
        check_width("query", query, "B" if is_single_step else "BT", self.query_size)
        memory = self.get_memory(source, source_mask)
        # Pruning replaces a parameter with an attribute that a pre-hook recomputes, so `prepare` read a stale value.
        if "score_weight" in self.__dict__ or self.__dict__.get("coverage_weight") is not None:
            memory = dataclasses.replace(memory, score_weight=self.score_weight, coverage_weight=self.coverage_weight)
        return memory.attend(self.query_projection(query), coverage)
