"""The forward kernels that ONNX export traces: the reference's, with each loop over a length replaced by a scan."""

from summ_ops.kernels.reference import (
    copy_log_probs_forward,
    copy_loss,
    decode_step,
    gemm,
    indexed_attention,
    segment_pool_forward,
)
from summ_ops.kernels.traceable.attention import attention_forward
from summ_ops.kernels.traceable.dropout import dropout
from summ_ops.kernels.traceable.recurrences import decoder_forward, lstm_forward, pointer_forward

__all__ = [
    "attention_forward",
    "copy_log_probs_forward",
    "copy_loss",
    "decode_step",
    "decoder_forward",
    "dropout",
    "gemm",
    "indexed_attention",
    "lstm_forward",
    "pointer_forward",
    "segment_pool_forward",
]
