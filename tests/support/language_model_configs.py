"""The config fields of tiny transformers language models."""

import pytest

SIZES = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
HYBRID = GROUPED | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
CAUSAL_CONFIGS = {
    "mistral": GROUPED | {"sliding_window": 5},
    "gemma2": HYBRID | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 3},
    "gpt_oss": HYBRID | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "llama": GROUPED,
    "qwen2": HYBRID | {"use_sliding_window": True},
    "qwen3": HYBRID | {"use_sliding_window": True},
    "gemma3_text": HYBRID,
}
MODERNBERT = SIZES | {"local_attention": 4, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2}
ALL_FAMILIES = [*CAUSAL_CONFIGS, "modernbert"]


def parametrize_families(names, default_names):
    marked = [pytest.param(name, marks=() if name in default_names else pytest.mark.thorough) for name in names]
    return pytest.mark.parametrize("family", marked)
