"""Multi-head window and segment attention. Both load the state dict of an `nn.MultiheadAttention`."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from summ_ops.backends import AUTO, get_requested_backend
from summ_ops.nn.kv_cache import BeamCache, SourceCache, WindowCache
from summ_ops.nn.multihead_projections import MultiheadProjections
from summ_ops.nn.padding import Padding
from summ_ops.nn.sdpa import run_sdpa
from summ_ops.ops.attention import segment_attention, window_attention
from summ_ops.ops.attention_arguments import Radius, check_radius, check_softcap, split_radius

_MIN_MULTIPLY_ADDS = 1 << 19
_MAX_SIMD_LANES = 16


def _is_cpu_sdpa_faster(q: Tensor, k: Tensor, dropout_p: float) -> bool:
    """Whether torch's attention, which is one native call, takes less time than the op's fixed cost."""
    if torch.compiler.is_compiling() or not (q.is_cpu and q.dtype == torch.float32) or dropout_p:
        return False
    if q.shape[:2] != k.shape[:2]:  # the op handles grouped heads, and reports a wrong batch size
        return False
    return get_requested_backend() == AUTO and 0 < q.numel() * k.shape[2] < _MIN_MULTIPLY_ADDS


def _run_cpu_sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float | None, causal: bool = False) -> Tensor:
    """With fewer keys than SIMD lanes and no mask, torch returns zeros for a row of NaN scores. A mask avoids that."""
    key_count = k.shape[2]
    if key_count >= _MAX_SIMD_LANES:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)
    mask = q.new_full((key_count, key_count), -torch.inf).triu_(1) if causal else q.new_zeros(1, key_count)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)


class WindowAttention(MultiheadProjections):
    """Batch-first multi-head self-attention over a sliding window, built on `summ_ops.window_attention`.

    With the default `num_kv_heads`, `head_dim` and `sinks`, it loads the state dict of a `torch.nn.MultiheadAttention`.

    Args:
        embed_dim: The width E of the inputs and the output.
        num_heads: The number H of query heads, which must divide `embed_dim` unless `head_dim` is given.
        dropout: The dropout probability of an attention weight in training mode.
        bias: Whether the projections have biases.
        radius: The number of positions in the window on each side of a query, or the pair `(left, right)`. None means
            no limit.
        causal: Whether a position attends only to itself and to previous positions.
        num_kv_heads: The number of key and value heads, which must divide `num_heads`. Defaults to `num_heads`.
        head_dim: The width D of a head. Defaults to `embed_dim // num_heads`.
        scale: The factor applied to the scores. Defaults to `D ** -0.5`.
        softcap: If given, a scaled score s becomes `softcap * tanh(s / softcap)`.
        sinks: Whether each head learns one more logit for its softmax's denominator. The logits start at 0.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Raises:
        TypeError, ValueError: If a head count does not divide what it must, or `radius` or `softcap` is invalid.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        radius: Radius,
        causal: bool = False,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            embed_dim,
            num_heads,
            dropout,
            bias,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            scale=scale,
            device=device,
            dtype=dtype,
        )
        for side in split_radius(radius):
            check_radius(side)
        check_softcap(softcap)
        self.radius, self.causal, self.softcap = radius, causal, softcap
        self.sinks = nn.Parameter(self.in_proj_weight.new_empty(num_heads)) if sinks else None
        self.set_initializers(sinks=nn.init.zeros_)

    def forward(
        self,
        tokens: Tensor,
        *,
        mask: Tensor | Padding | None = None,
        global_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        relative_bias: Tensor | None = None,
        cache: WindowCache | BeamCache | None = None,
    ) -> Tensor:
        """Maps `tokens` [B,N,E] to [B,N,E], with zeros at padding.

        Args:
            tokens: [B,N,E], or the result of `mask.remove` if `mask` is a `Padding`. The output has the same layout.
            mask: [B,N], True or nonzero for a valid token, or a `Padding`.
            global_mask: [B,N], True or nonzero for a token that attends to, and is attended to by, all others.
            cu_seqlens: [n+1], the boundaries of n sequences that are packed into a batch of 1.
            relative_bias: [H,2L+1]. Entry `clamp(j - i, -L, L) + L` is added to the score of query i and key j.
            cache: With a `WindowCache`, `tokens` continue those of the previous calls, and `mask` covers only the new
                ones. With a `BeamCache`, the call is that of `step`.

        Raises:
            ValueError: If `cache` is given to a layer that is not causal, or with `global_mask` or `cu_seqlens`.
        """
        if cache is not None and (global_mask is not None or cu_seqlens is not None):
            raise ValueError("cache cannot be combined with global_mask or cu_seqlens")
        if isinstance(cache, BeamCache):
            return self._run_beam_step(tokens, mask, relative_bias, cache)
        tokens, padding = self._check_and_unpad("tokens", tokens, "mask", mask)
        q, k, v = self._project_to_heads(tokens, padding, 0, 3)
        if cache is None:
            heads = self._compute_attention(q, k, v, padding, global_mask, cu_seqlens, relative_bias)
        else:
            heads = self._compute_cached_attention(q, k, v, padding.mask, relative_bias, cache)
        return self._project_output(heads, padding, mask)

    def step(self, tokens: Tensor, cache: BeamCache, relative_bias: Tensor | None = None) -> Tensor:
        """Maps one decoding step's `tokens` [R,E] to [R,E], without dropout, and appends their keys to `cache`.

        Raises:
            ValueError: Unless the layer is causal, with no window, `softcap` or `sinks`. Those need a `WindowCache`.
        """
        return self(tokens, relative_bias=relative_bias, cache=cache)  # the call runs the layer's hooks

    def extra_repr(self) -> str:
        softcap = "" if self.softcap is None else f", softcap={self.softcap}"
        return f"{super().extra_repr()}, radius={self.radius}, causal={self.causal}{softcap}"

    @property
    def _is_plain_attention(self) -> bool:
        return self.radius is None and self.softcap is None and self.sinks is None

    def _compute_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        padding: Padding,
        global_mask: Tensor | None,
        cu_seqlens: Tensor | None = None,
        relative_bias: Tensor | None = None,
    ) -> Tensor:
        # With no window and no padding, the op has no work to skip that FlashAttention would do.
        if self._is_plain_attention and all(x is None for x in (padding.mask, global_mask, cu_seqlens, relative_bias)):
            if _is_cpu_sdpa_faster(q, k, self._dropout_p):
                return _run_cpu_sdpa(q, k, v, self.scale, self.causal)
            is_sdpa_supported = self.scale is None and self.num_kv_heads == self.num_heads
            if q.is_cuda and is_sdpa_supported and get_requested_backend() == AUTO:
                return run_sdpa(q, k, v, dropout_p=self._dropout_p, causal=self.causal)
        return self._run_op(q, k, v, padding.mask, relative_bias, global_mask, cu_seqlens)

    def _compute_cached_attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, relative_bias: Tensor | None, cache: WindowCache
    ) -> Tensor:
        if not self.causal:
            raise ValueError("cache requires causal=True")
        compute_attention = functools.partial(self._run_op, relative_bias=relative_bias)
        return cache.attend(self, q, k, v, mask, split_radius(self.radius)[0], compute_attention)

    def _run_op(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key_mask: Tensor | None,
        relative_bias: Tensor | None,
        global_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        return window_attention(
            q,
            k,
            v,
            self.radius,
            causal=self.causal,
            key_mask=key_mask,
            global_mask=global_mask,
            dropout_p=self._dropout_p,
            scale=self.scale,
            cu_seqlens=cu_seqlens,
            relative_bias=relative_bias,
            softcap=self.softcap,
            sinks=self.sinks,
        )

    def _run_beam_step(
        self, tokens: Tensor, mask: Tensor | Padding | None, relative_bias: Tensor | None, cache: BeamCache
    ) -> Tensor:
        if not (self.causal and self._is_plain_attention) or mask is not None:
            raise ValueError(
                "step requires causal=True and radius=None, with no softcap, sinks or mask; "
                "for those, call the layer with a WindowCache"
            )
        q, keys_values = self._project_step(tokens)
        return self.out_proj(cache.attend(self, q, keys_values, self.scale, relative_bias).flatten(1))


class SegmentAttention(MultiheadProjections):
    """Batch-first multi-head cross-attention, built on `summ_ops.segment_attention`.

    With the default `num_kv_heads` and `head_dim`, it loads the state dict of a `torch.nn.MultiheadAttention`.

    Args:
        embed_dim: The width E of the inputs and the output.
        num_heads: The number of query heads, which must divide `embed_dim` unless `head_dim` is given.
        dropout: The dropout probability of an attention weight in training mode.
        bias: Whether the projections have biases.
        num_kv_heads: The number of key and value heads, which must divide `num_heads`. Defaults to `num_heads`.
        head_dim: The width D of a head. Defaults to `embed_dim // num_heads`.
        scale: The factor applied to the scores. Defaults to `D ** -0.5`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Raises:
        ValueError: If `num_heads` does not divide `embed_dim`, or `num_kv_heads` does not divide `num_heads`.
    """

    def forward(
        self,
        tokens: Tensor,
        segments: Tensor | SourceCache,
        *,
        mask: Tensor | Padding | None = None,
        segment_mask: Tensor | Padding | None = None,
    ) -> Tensor:
        """Attends from `tokens` to `segments`, and returns [B,N,E] with zeros at padding.

        Args:
            tokens: [B,N,E], or the result of `mask.remove` if `mask` is a `Padding`. The output has the same layout.
            segments: [B,M,E], or the result of `segment_mask.remove` if `segment_mask` is a `Padding`. With a
                `SourceCache`, the call is that of `step`, and takes no masks.
            mask: [B,N], True or nonzero for a valid token, or a `Padding`.
            segment_mask: [B,M], True or nonzero for a valid segment, or a `Padding`.
        """
        if isinstance(segments, SourceCache):
            if mask is not None or segment_mask is not None:
                raise ValueError("a SourceCache cannot be combined with mask or segment_mask")
            return self._run_cached_step(tokens, segments)
        tokens, padding = self._check_and_unpad("tokens", tokens, "mask", mask)
        (q,) = self._project_to_heads(tokens, padding, 0, 1)
        segments, segment_padding = self._check_and_unpad("segments", segments, "segment_mask", segment_mask)
        k, v = self._project_to_heads(segments, segment_padding, 1, 3)
        if padding.mask is None and segment_padding.mask is None and _is_cpu_sdpa_faster(q, k, self._dropout_p):
            return self._project_output(_run_cpu_sdpa(q, k, v, self.scale), padding, mask)
        heads = segment_attention(
            q, k, v, key_mask=segment_padding.mask, query_mask=padding.mask, dropout_p=self._dropout_p, scale=self.scale
        )
        return self._project_output(heads, padding, mask)

    def step(self, tokens: Tensor, cache: SourceCache) -> Tensor:
        """Maps one decoding step's `tokens` [B*K,E] to [B*K,E], without dropout. The first step fills `cache`."""
        return self(tokens, cache)  # the call runs the layer's hooks

    def _run_cached_step(self, tokens: Tensor, cache: SourceCache) -> Tensor:
        if self not in cache.keys_values:
            cache.keys_values[self] = self._project_keys_values(cache.states)
        return self.out_proj(cache.attend(self, self._project_qkv(tokens, 0, 1), self.scale).flatten(1))
