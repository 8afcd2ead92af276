"""Converts transformers' generation options to those of `GenerationConfig`, without importing transformers."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from summ_ops.decoding.config import SAMPLING_OPTIONS, GenerationConfig

# Unsupported options, each with the value that disables it.
_NEUTRAL_VALUES = {
    "begin_suppress_tokens": [],
    "constraints": [],
    "diversity_penalty": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_decoder_ids": [],
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "remove_invalid_values": False,
    "renormalize_logits": False,
    "token_healing": False,
}
_NEUTRAL_SAMPLING_VALUES = {"epsilon_cutoff": 0, "eta_cutoff": 0, "min_p": 0, "top_h": None, "typical_p": 1}
# These select how transformers runs a search, and do not affect its result.
_EXECUTION_OPTIONS = re.compile(
    r"use_cache|cache_\w+|max_cache_len|prefill_chunk_size|low_memory|disable_compile|compile_config"
)
# These do not affect the generated tokens either.
_IGNORED_OPTIONS = re.compile(
    rf"{_EXECUTION_OPTIONS.pattern}|_.*|transformers_version|bos_token_id|output_\w+|return_dict_in_generate"
    r"|return_legacy_cache|continuous_batching_config|.*assistant.*|target_lookbehind|prompt_lookup_num_tokens"
    r"|max_matching_ngram_size|use_mtp|speculation_type"
)
# The keys of an older config.json that are generation options.
OPTION_NAMES = frozenset(
    [field.name for field in dataclasses.fields(GenerationConfig)]
    + [
        "max_length",
        "min_length",
        "bos_token_id",
        "eos_token_id",
        "pad_token_id",
        *_NEUTRAL_VALUES,
        *_NEUTRAL_SAMPLING_VALUES,
    ]
)


def convert_hf_options(hf_options: Mapping[str, Any], token_ids: Mapping[str, int | None]) -> dict[str, Any]:
    """Drops the options that have no effect. An unsupported one remains, so that `GenerationConfig` rejects it.

    Args:
        hf_options: The contents of a generation_config.json, in which None means unset.
        token_ids: The model's own `eos_token_id`, `pad_token_id` and `decoder_start_token_id`, which are dropped too.
    """
    neutral_values = _NEUTRAL_VALUES | _NEUTRAL_SAMPLING_VALUES | dict(token_ids)
    sampling_options = () if hf_options.get("do_sample") else (*SAMPLING_OPTIONS, *_NEUTRAL_SAMPLING_VALUES)
    return {
        name: value
        for name, value in hf_options.items()
        if value not in (None, neutral_values.get(name), [neutral_values.get(name)])
        and not _IGNORED_OPTIONS.fullmatch(name)
        and name not in sampling_options
    }


def merge_call_options(
    defaults: GenerationConfig, options: Mapping[str, Any]
) -> tuple[GenerationConfig, dict[str, Any]]:
    """Returns the defaults and the overrides of a `generate` call, whose `options` may have a `generation_config`.

    One of ours replaces `defaults`. One of transformers' overrides those that it sets, and `options` override both.

    Raises:
        TypeError: `generation_config` is neither.
    """
    options = {name: value for name, value in options.items() if not _EXECUTION_OPTIONS.fullmatch(name)}
    config = options.pop("generation_config", None)
    if config is None or isinstance(config, GenerationConfig):
        return config or defaults, options
    if not hasattr(config, "to_diff_dict"):
        raise TypeError(f"generation_config must be a GenerationConfig, not {type(config).__name__}.")
    hf_options = {name: value for name, value in vars(config).items() if value is not None}
    for bound in ("max", "min"):
        if f"{bound}_length" in options:
            hf_options.pop(f"{bound}_new_tokens", None)
    hf_options["do_sample"] = options.get("do_sample", hf_options.get("do_sample", defaults.do_sample))
    return defaults, convert_hf_options(hf_options, {}) | options
