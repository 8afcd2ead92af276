"""The input and output projections that the multi-head attention layers share."""

import torch
from torch import Tensor, nn

from summ_ops.nn.initialization import Initializable
from summ_ops.nn.linear import Linear
from summ_ops.nn.padding import Padding
from summ_ops.ops.arguments import FLOAT_DTYPES, ArgumentValidator, check_count
from summ_ops.ops.attention_arguments import check_mask
from summ_ops.ops.linear import linear


class MultiheadProjections(Initializable):
    """The parameters of `nn.MultiheadAttention`, with the same names and initialization.

    The rows of `in_proj_weight` are the H query heads, then the Hk key heads, then the Hk value heads.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        scale: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        check_count("num_heads", num_heads, 1)
        check_count("num_kv_heads", num_kv_heads, 1)
        if num_heads % num_kv_heads:
            raise ValueError(f"num_heads ({num_heads}) must be a multiple of num_kv_heads ({num_kv_heads})")
        if head_dim is not None:
            check_count("head_dim", head_dim, 1)
        elif embed_dim % num_heads:
            raise ValueError(f"embed_dim ({embed_dim}) must be a multiple of num_heads ({num_heads})")
        self.embed_dim, self.num_heads, self.num_kv_heads = embed_dim, num_heads, num_kv_heads
        self.head_dim, self.dropout, self.scale = head_dim or embed_dim // num_heads, dropout, scale
        self._head_counts = num_heads, num_kv_heads, num_kv_heads
        row_count = sum(self._head_counts) * self.head_dim
        self.in_proj_weight = nn.Parameter(torch.empty(row_count, embed_dim, device=device, dtype=dtype))
        self.in_proj_bias = nn.Parameter(self.in_proj_weight.new_empty(row_count)) if bias else None
        self.out_proj = Linear(num_heads * self.head_dim, embed_dim, bias=bias, device=device, dtype=dtype)
        self.out_proj.set_initializers(bias=nn.init.zeros_)
        self.set_initializers(in_proj_weight=nn.init.xavier_uniform_, in_proj_bias=nn.init.zeros_)

    def extra_repr(self) -> str:
        num_kv_heads = "" if self.num_kv_heads == self.num_heads else f", num_kv_heads={self.num_kv_heads}"
        return f"num_heads={self.num_heads}{num_kv_heads}"

    @property
    def _dropout_p(self) -> float:
        return self.dropout if self.training else 0.0

    def _check_and_unpad(
        self, name: str, states: Tensor, mask_name: str, mask: Tensor | Padding | None
    ) -> tuple[Tensor, Padding]:
        """Validates `states` and removes its padding. If `mask` is a `Padding`, the caller has already done so."""
        if isinstance(mask, Padding):
            return states, mask
        validator = ArgumentValidator()
        if isinstance(self.in_proj_weight, Tensor):  # an int8 weight validates its input itself
            validator.check_tensor("in_proj_weight", self.in_proj_weight, "PE", FLOAT_DTYPES)
        validator.check_tensor(name, states, "BNE", FLOAT_DTYPES)
        padding = Padding(check_mask(validator, mask_name, mask, "BN"))
        # A NaN at padding would reach the weight's gradient, as 0 * NaN.
        return padding.zero_padding(padding.remove(states)), padding

    def _project_qkv(self, states: Tensor, start: int, end: int) -> Tensor:
        """The heads of the projections `(q, k, v)[start:end]`, concatenated as [...,heads,D]."""
        first_head, end_head = sum(self._head_counts[:start]), sum(self._head_counts[:end])
        weight: Tensor = self.in_proj_weight
        bias: Tensor | None = self.in_proj_bias
        if end - start < 3:
            rows = slice(first_head * self.head_dim, end_head * self.head_dim)
            weight, bias = weight[rows], None if bias is None else bias[rows]
        return linear(states, weight, bias).unflatten(-1, (end_head - first_head, self.head_dim))

    def _project_to_heads(self, states: Tensor, padding: Padding, start: int, end: int) -> list[Tensor]:
        """The projections `(q, k, v)[start:end]`, each padded to [B,H,N,D] or [B,Hk,N,D]."""
        heads = padding.restore(self._project_qkv(states, start, end))
        projections = heads.split_with_sizes(self._head_counts[start:end], 2) if end - start > 1 else [heads]
        return [projection.transpose(1, 2) for projection in projections]

    def _project_keys_values(self, states: Tensor) -> Tensor:
        """The keys and values [...,2,Hk,D], in the layout of a KV cache."""
        return self._project_qkv(states, 1, 3).unflatten(-2, (2, self.num_kv_heads))

    def _project_step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The queries [...,H,D], and the keys and values [...,2,Hk,D], from one GEMM."""
        q, keys_values = self._project_qkv(tokens, 0, 3).split_with_sizes((self.num_heads, 2 * self.num_kv_heads), -2)
        return q, keys_values.unflatten(-2, (2, self.num_kv_heads))

    def _project_output(self, heads: Tensor, padding: Padding, mask: Tensor | Padding | None) -> Tensor:
        """Applies `out_proj` to `heads` [B,H,N,D]. The result is unpadded if `mask` is a `Padding`."""
        output = self.out_proj(padding.remove(heads.transpose(1, 2)).flatten(-2))
        return output if mask is padding else padding.restore(padding.zero_padding(output))
