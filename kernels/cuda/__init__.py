"""The CUDA backend: the kernels of csrc/cuda, and Triton's for every other op. See docs/internals/cuda.md."""

from typing import Any

import torch

from summ_ops.kernels import triton
from summ_ops.kernels.cuda import library
from summ_ops.kernels.cuda.attention_decoder import decoder_backward, decoder_forward
from summ_ops.kernels.cuda.decode_step import decode_step
from summ_ops.kernels.cuda.lstm import lstm_backward, lstm_forward
from summ_ops.kernels.cuda.pointer_attention import pointer_forward, pointer_scores_backward, pointer_steps_backward

__all__ = [
    "decode_step",
    "decoder_backward",
    "decoder_forward",
    "library",
    "lstm_backward",
    "lstm_forward",
    "pointer_forward",
    "pointer_scores_backward",
    "pointer_steps_backward",
]


def __getattr__(name: str) -> Any:
    if name not in triton.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(triton, name)


def get_unsupported_reason(device_type: str, dtype: torch.dtype) -> str | None:
    return None if device_type == "cuda" else f"it requires CUDA tensors, but the device type is {device_type}"
