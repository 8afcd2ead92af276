"""Causal self-attention with a second stream. Without that stream, each layer is a full causal `WindowAttention`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from summ_ops.nn.attention import WindowAttention
from summ_ops.nn.kv_cache import BeamCache, SourceCache, WindowCache
from summ_ops.nn.padding import Padding
from summ_ops.nn.sdpa import run_sdpa
from summ_ops.ops.arguments import FLOAT_DTYPES, MASK_DTYPES, ArgumentValidator

_PARTNER_WEIGHT, _PARTNER_DROPOUT = 0.1, 0.3


class _CausalAttention(WindowAttention):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(embed_dim, num_heads, dropout, radius=None, causal=True, device=device, dtype=dtype)


class SynchronousAttention(_CausalAttention):
    """Causal self-attention for synchronous bidirectional decoding (Zhang et al., 2019).

    Each row also attends to a partner row that decodes in the opposite direction. The heads' output is
    `self_attention + 0.1 * tanh(partner_attention)`.

    Args:
        embed_dim: The width E of the inputs and the output.
        num_heads: The number of heads, which must divide `embed_dim`.
        dropout: The dropout probability of an attention weight in training mode.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    def forward(
        self,
        tokens: Tensor,
        *,
        mask: Tensor | Padding | None = None,
        cache: WindowCache | BeamCache | None = None,
        partners: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """`WindowAttention.forward`, in which row r also attends to row `partners[r]`, as in `with_partners`."""
        if partners is None:
            return super().forward(tokens, mask=mask, cache=cache, **options)
        _reject_options(options, "partners")
        if cache is not None:
            return self._run_partner_step(tokens, mask, cache, partners)
        tokens, padding = self._check_and_unpad("tokens", tokens, "mask", mask)
        q, k, v = self._project_to_heads(tokens, padding, 0, 3)
        validator = ArgumentValidator()
        validator.check_tensor("tokens", q, "BHND", FLOAT_DTYPES)
        partners = validator.check_ids("partners", partners, "B")
        heads = self._compute_attention(q, k, v, padding, None)
        # `window_attention` would treat a position past the partner's length as a padded query.
        visible = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).tril()
        visible = visible if padding.mask is None else visible & padding.mask[partners, None, None]
        partner_heads = run_sdpa(q, k.index_select(0, partners), v.index_select(0, partners), visible, self._dropout_p)
        heads = heads.add(F.dropout(partner_heads, _PARTNER_DROPOUT, self.training).tanh(), alpha=_PARTNER_WEIGHT)
        return self._project_output(heads, padding, mask)

    def with_partners(self, tokens: Tensor, padding: Padding, partners: Tensor | None) -> Tensor:
        """Attends from position t of row r to the valid positions up to t of rows r and `partners[r]`.

        Args:
            tokens: The result of `padding.remove` on states [B,N,E]. The output has the same layout.
            padding: The batch's padding.
            partners: Each row's partner row [B], or None for self-attention only.
        """
        return self(tokens, mask=padding, partners=partners)

    def step(self, tokens: Tensor, cache: BeamCache, partners: Tensor | None = None) -> Tensor:
        """`WindowAttention.step`, in which row r also attends to row `partners[r]` of `cache`."""
        return self(tokens, cache=cache, partners=partners)

    def _run_partner_step(
        self, tokens: Tensor, mask: Tensor | Padding | None, cache: WindowCache | BeamCache, partners: Tensor
    ) -> Tensor:
        if not isinstance(cache, BeamCache) or mask is not None:
            raise ValueError("a decoding step with partners requires a BeamCache, and takes no mask")
        q, keys_values = self._project_step(tokens)
        heads = cache.attend(self, q, keys_values)
        heads.add_(cache.attend_across(self, q, partners).tanh_(), alpha=_PARTNER_WEIGHT)
        return self.out_proj(heads.flatten(1))


class TwoStreamAttention(_CausalAttention):
    """Self-attention over N content positions, followed by P query positions that provide no keys or values.

    Args:
        embed_dim: The width E of the inputs and the output.
        num_heads: The number of heads, which must divide `embed_dim`.
        dropout: The dropout probability of an attention weight in training mode.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    def forward(
        self,
        tokens: Tensor,
        *,
        mask: Tensor | Padding | None = None,
        visible: Tensor | None = None,
        prefix: SourceCache | None = None,
        **options: Any,
    ) -> Tensor:
        """`WindowAttention.forward`, or attention under the mask `visible`, as in `under_mask`.

        With `prefix`, the call is that of `store_prefix`, and returns `tokens`.
        """
        if prefix is not None:
            prefix.keys_values[self] = self._project_keys_values(tokens)
            return tokens
        if visible is None:
            return super().forward(tokens, mask=mask, **options)
        _reject_options(options, "visible")
        tokens, padding = self._check_and_unpad("tokens", tokens, "mask", mask)
        q, k, v = self._project_to_heads(tokens, padding, 0, 3)
        ArgumentValidator().check_tensor("visible", visible, "BQN", (*MASK_DTYPES, q.dtype))
        content = slice(visible.shape[2])
        heads = run_sdpa(q, k[:, :, content], v[:, :, content], visible[:, None], self._dropout_p)
        return self._project_output(heads, padding, mask)

    def under_mask(self, tokens: Tensor, padding: Padding, visible: Tensor | None) -> Tensor:
        """Attends under an arbitrary attention mask.

        Args:
            tokens: The result of `padding.remove` on states [B,N+P,E]. The output has the same layout.
            padding: The batch's padding.
            visible: [B,N+P,N], True where a position attends to a content position, or None for a causal mask.
        """
        return self(tokens, mask=padding, visible=visible)

    def store_prefix(self, tokens: Tensor, prefix: SourceCache) -> None:
        """Stores in `prefix` the keys and values of its unpadded `tokens` [count,E]."""
        self(tokens, prefix=prefix)  # the call runs the hooks that recompute a pruned weight

    def step(self, tokens: Tensor, cache: BeamCache) -> Tensor:  # type: ignore[override]
        """Maps one decoding step's `tokens` [R,Q,E] to [R,Q,E]. Index 0 of Q is content, and index 1 is a query."""
        return self(tokens, cache=cache)

    def _run_beam_step(
        self, tokens: Tensor, mask: Tensor | Padding | None, relative_bias: Tensor | None, cache: BeamCache
    ) -> Tensor:
        _reject_options({"mask": mask, "relative_bias": relative_bias}, "a BeamCache")
        q, keys_values = self._project_step(tokens)
        heads = cache.attend(self, q.flatten(0, 1), keys_values[:, 0])
        return self.out_proj(heads.view_as(tokens))


def _reject_options(options: dict[str, Any], reason: str) -> None:
    if names := [name for name, value in options.items() if value is not None]:
        raise ValueError(f"{names[0]} cannot be combined with {reason}")
