"""The eager PyTorch backend, for float64, other devices and machines without a compiler. See `kernels.interface`."""

from summ_ops.kernels.reference.attention import attention_backward, attention_forward
from summ_ops.kernels.reference.attention_decoder import decoder_backward, decoder_forward
from summ_ops.kernels.reference.copy_log_probs import copy_log_probs_backward, copy_log_probs_forward
from summ_ops.kernels.reference.copy_loss import copy_loss
from summ_ops.kernels.reference.decode_step import decode_step
from summ_ops.kernels.reference.gemm import gemm
from summ_ops.kernels.reference.indexed_attention import indexed_attention
from summ_ops.kernels.reference.pointer_attention import (
    pointer_forward,
    pointer_scores_backward,
    pointer_steps_backward,
)
from summ_ops.kernels.reference.segment_pool import segment_pool_backward, segment_pool_forward

__all__ = [
    "attention_backward",
    "attention_forward",
    "copy_log_probs_backward",
    "copy_log_probs_forward",
    "copy_loss",
    "decode_step",
    "decoder_backward",
    "decoder_forward",
    "gemm",
    "indexed_attention",
    "pointer_forward",
    "pointer_scores_backward",
    "pointer_steps_backward",
    "segment_pool_backward",
    "segment_pool_forward",
]
