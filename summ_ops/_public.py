"""The names that `summ_ops` exports. Importing them registers the operators."""

# ruff: noqa: F401
from summ_ops.backends import backend
from summ_ops.ops.attention import segment_attention, window_attention
from summ_ops.ops.attention_decoder import AttentionDecoderOutput, attention_decoder
from summ_ops.ops.copy_log_probs import copy_log_probs
from summ_ops.ops.copy_loss import copy_loss
from summ_ops.ops.indexed_attention import indexed_attention
from summ_ops.ops.pointer_attention import PointerAttentionOutput, pointer_attention
from summ_ops.ops.segment_pool import segment_pool
