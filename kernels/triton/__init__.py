"""The Triton backend for NVIDIA GPUs. It implements `kernels.interface.Kernels`; see docs/internals/triton.md."""

from summ_ops.kernels.reference import gemm
from summ_ops.kernels.triton import requirements  # noqa: F401  (imported first, to explain why the others would fail)
from summ_ops.kernels.triton.attention.backward import attention_backward
from summ_ops.kernels.triton.attention.forward import attention_forward
from summ_ops.kernels.triton.attention_decoder.backward import decoder_backward
from summ_ops.kernels.triton.attention_decoder.forward import decoder_forward
from summ_ops.kernels.triton.copy_log_probs import copy_log_probs_backward, copy_log_probs_forward
from summ_ops.kernels.triton.copy_loss.chunks import copy_loss
from summ_ops.kernels.triton.decoding.add_layer_norm import add_layer_norm
from summ_ops.kernels.triton.decoding.advance_beams import advance_beams
from summ_ops.kernels.triton.decoding.decode_step import decode_step
from summ_ops.kernels.triton.decoding.project_logits import project_logits
from summ_ops.kernels.triton.indexed_attention import indexed_attention
from summ_ops.kernels.triton.launch import get_unsupported_reason
from summ_ops.kernels.triton.pointer_attention.backward import pointer_scores_backward, pointer_steps_backward
from summ_ops.kernels.triton.pointer_attention.forward import pointer_forward
from summ_ops.kernels.triton.segment_pool import segment_pool_backward, segment_pool_forward

__all__ = [
    "add_layer_norm",
    "advance_beams",
    "attention_backward",
    "attention_forward",
    "copy_log_probs_backward",
    "copy_log_probs_forward",
    "copy_loss",
    "decode_step",
    "decoder_backward",
    "decoder_forward",
    "gemm",
    "get_unsupported_reason",
    "indexed_attention",
    "pointer_forward",
    "pointer_scores_backward",
    "pointer_steps_backward",
    "project_logits",
    "segment_pool_backward",
    "segment_pool_forward",
]
