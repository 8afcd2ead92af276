"""torch's `scaled_dot_product_attention`, for the cases in which it is at least as fast as the ops."""

import threading

import torch
import torch.nn.functional as F
from torch import Tensor

_cudnn_flag_lock = threading.Lock()  # the flag is global, so concurrent calls could restore it out of order


def run_sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout_p: float = 0.0, *, causal: bool = False
) -> Tensor:
    """`scaled_dot_product_attention` without cuDNN, which builds a new plan for every batch size and length.

    cuDNN stays available in a compiled graph, and if the caller has disabled the memory-efficient kernel.
    """
    flags = torch.backends.cuda
    if not q.is_cuda or torch.compiler.is_compiling() or not flags.mem_efficient_sdp_enabled():
        return F.scaled_dot_product_attention(q, k, v, mask, dropout_p, causal)
    with _cudnn_flag_lock:
        was_enabled = flags.cudnn_sdp_enabled()
        try:
            flags.enable_cudnn_sdp(False)
            return F.scaled_dot_product_attention(q, k, v, mask, dropout_p, causal)
        finally:
            flags.enable_cudnn_sdp(was_enabled)
