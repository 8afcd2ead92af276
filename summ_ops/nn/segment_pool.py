"""Segment pooling, as a layer."""

from torch import Tensor, nn

from summ_ops.ops.segment_pool import segment_pool


class SegmentPool(nn.Module):
    """Applies `summ_ops.segment_pool`. It has no parameters.

    Args:
        kernel_size: The number of tokens in a segment.
        stride: The offset between consecutive segments, at most `kernel_size`.
    """

    def __init__(self, kernel_size: int, stride: int) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, stride

    def forward(
        self, tokens: Tensor, *, importance: Tensor | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns segments [B,M,E] and their mask [B,M], for `tokens` [B,N,E], and `importance` and `mask` [B,N]."""
        return segment_pool(tokens, self.kernel_size, self.stride, importance=importance, mask=mask)

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}"
