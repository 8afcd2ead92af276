"""The ops in transformers models: `attn_implementation="summ_ops"`, and patches that modify a model in place."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ImportError("summ_ops.integrations needs the transformers extra, or: pip install transformers")

from summ_ops.integrations import attention  # noqa: F401 (registers attn_implementation="summ_ops")
from summ_ops.integrations.loading import from_pretrained
from summ_ops.integrations.patches import add_copy_head, use_fused_loss, use_window_attention

__all__ = ["add_copy_head", "from_pretrained", "use_fused_loss", "use_window_attention"]
