"""Fused PyTorch kernels for summarization."""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [  # noqa: F405
    "AttentionDecoderOutput",
    "PointerAttentionOutput",
    "attention_decoder",
    "backend",
    "copy_log_probs",
    "copy_loss",
    "indexed_attention",
    "nn",
    "pointer_attention",
    "segment_attention",
    "segment_pool",
    "window_attention",
]


def _is_cli_process() -> bool:
    """Whether this process is `summ-ops` or `python -m summ_ops`. During a module lookup, `argv[0]` is `-m`."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":
        return sys.orig_argv[-len(sys.argv) :][:1] == [__name__]
    return Path(program).stem == "summ-ops"


# A library import registers every operator eagerly, because an exported program calls them by name. The CLI defers
# importing torch, which `--help` and scoring do not need.
if TYPE_CHECKING or not _is_cli_process():
    from summ_ops import nn
    from summ_ops._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "nn":
            return importlib.import_module("summ_ops.nn")
        return getattr(importlib.import_module("summ_ops._public"), name)
