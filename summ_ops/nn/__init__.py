"""`torch.nn.Module` layers that are built on the ops."""

from summ_ops.nn.attention import SegmentAttention, WindowAttention
from summ_ops.nn.attention_decoder import AttentionDecoder
from summ_ops.nn.copy_head import CopyHead
from summ_ops.nn.dropout import Dropout
from summ_ops.nn.gru import GRU, BidirectionalGRU, GRUCell
from summ_ops.nn.kv_cache import BeamCache, SourceCache, WindowCache
from summ_ops.nn.linear import Linear
from summ_ops.nn.lstm import LSTM, BidirectionalLSTM, LSTMCell
from summ_ops.nn.padding import Padding
from summ_ops.nn.pointer_attention import PointerAttention
from summ_ops.nn.segment_pool import SegmentPool
from summ_ops.nn.two_stream_attention import SynchronousAttention, TwoStreamAttention
from summ_ops.ops.linear import step_loop
from summ_ops.ops.pointer_memory import PointerMemory

__all__ = [
    "GRU",
    "LSTM",
    "AttentionDecoder",
    "BeamCache",
    "BidirectionalGRU",
    "BidirectionalLSTM",
    "CopyHead",
    "Dropout",
    "GRUCell",
    "LSTMCell",
    "Linear",
    "Padding",
    "PointerAttention",
    "PointerMemory",
    "SegmentAttention",
    "SegmentPool",
    "SourceCache",
    "SynchronousAttention",
    "TwoStreamAttention",
    "WindowAttention",
    "WindowCache",
    "step_loop",
]
