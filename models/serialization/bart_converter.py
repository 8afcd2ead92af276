"""Converts BART checkpoints between transformers' format and the native config and weight names."""

import dataclasses
import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from summ_ops.decoding.hf_options import OPTION_NAMES, convert_hf_options
from summ_ops.io.weight_files import LazyWeight
from summ_ops.models.common.transformer import BartConfig, TextToTextConfig
from summ_ops.models.serialization.checkpoint import CheckpointContents, WeightsError
from summ_ops.models.serialization.converters import CheckpointConverter
from summ_ops.models.serialization.weight_names import WeightNames
from summ_ops.ops.arguments import FLOAT_DTYPES

# Maps a native prefix to transformers', within either stack.
_STACK_PREFIXES = {
    "positions.table.": "embed_positions.",
    "positions.norm.": "layernorm_embedding.",
    "norm.": "layer_norm.",
    "layers.#.attention.in_proj_": "layers.#.self_attn.{q,k,v}_proj.",
    "layers.#.attention.out_proj.": "layers.#.self_attn.out_proj.",
    "layers.#.attention_norm.": "layers.#.self_attn_layer_norm.",
    "layers.#.cross_attention.in_proj_": "layers.#.encoder_attn.{q,k,v}_proj.",
    "layers.#.cross_attention.out_proj.": "layers.#.encoder_attn.out_proj.",
    "layers.#.cross_norm.": "layers.#.encoder_attn_layer_norm.",
    "layers.#.expand.": "layers.#.fc1.",
    "layers.#.contract.": "layers.#.fc2.",
    "layers.#.feed_forward_norm.": "layers.#.final_layer_norm.",
}
_CLASSIFIER_BIAS = "classification_head.out_proj.bias"
# A checkpoint may store the tied embedding under any of these names.
EMBEDDING_NAMES = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")

# transformers' other names for the same functions.
ACTIVATION_ALIASES = {"swish": "silu", "gelu_python": "gelu"} | dict.fromkeys(
    ("gelu_accurate", "gelu_fast", "gelu_python_tanh", "gelu_pytorch_tanh"), "gelu_new"
)
_TOKEN_ID_FIELDS = ("bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id")


class BartConverter(CheckpointConverter):
    """Converts a `Bart`. The converters of the other families override its names and some of its steps.

    Attributes:
        base_model_prefix: What precedes the names of the embedding and the stacks in transformers' model class.
        hf_field_names: Maps a native config field to transformers' name, where they differ.
    """

    model_type = "bart"
    hf_class_name = "BartForConditionalGeneration"
    base_model_prefix: ClassVar[str] = "model."
    hf_field_names: ClassVar[dict[str, str]] = {}

    def __init__(self, config_class: type[TextToTextConfig] = BartConfig) -> None:
        self.config_class = config_class

    def convert_to_hf(self, contents: CheckpointContents[Tensor]) -> CheckpointContents[Tensor]:
        config: dict[str, Any] = {"model_type": self.model_type, "architectures": [self.hf_class_name]}
        config |= self._convert_config_to_hf(contents.config)
        options = {name: config[name] for name in _TOKEN_ID_FIELDS if name in config} | contents.generation_options
        if not options["suppress_tokens"]:
            del options["suppress_tokens"]
        for bound in ("max", "min"):  # in transformers, a saved max_new_tokens would override a caller's max_length
            options[f"{bound}_length"] = options.pop(f"{bound}_new_tokens") + 1
        # If this key is absent, transformers defaults it to the EOS token.
        config["forced_eos_token_id"] = options.get("forced_eos_token_id")

        weights = {
            self._add_base_model_prefix(name): weight[None] if name == "final_logits_bias" else weight
            for name, weight in self._get_weight_names(contents.config).convert_to_hf(contents.weights).items()
        }
        return CheckpointContents(config, options, weights)

    def convert_from_hf(self, contents: CheckpointContents[LazyWeight]) -> CheckpointContents[LazyWeight]:
        hf_config = {name: value for name, value in contents.config.items() if value is not None}
        hf_weights = {
            name.removeprefix(self.base_model_prefix): weight
            for name, weight in contents.weights.items()
            if not name.endswith(".version")
        }
        config = self._convert_config_from_hf(contents._replace(config=hf_config, weights=hf_weights))
        if alias := ACTIVATION_ALIASES.get(str(config.get("activation_function"))):
            config["activation_function"] = alias
        native_config = self.config_class(**config)

        weights = self._get_weight_names(config).convert_from_hf(self._merge_embeddings(hf_weights, native_config))
        dtype = getattr(torch, str(hf_config.get("dtype", hf_config.get("torch_dtype"))), None)
        if isinstance(dtype, torch.dtype):
            if dtype not in FLOAT_DTYPES:
                raise ValueError(f"dtype is {dtype}, but must be a floating-point type of 16 bits or more.")
            weights = {name: dataclasses.replace(weight, dtype=dtype) for name, weight in weights.items()}
        return CheckpointContents(config, _convert_options_from_hf(contents, native_config), weights)

    def get_hf_field_name(self, native_name: str) -> str | None:
        return self.hf_field_names.get(native_name, native_name)

    def get_hf_weight_name(self, native_name: str) -> str:
        return self._add_base_model_prefix(self._get_weight_names({}).get_hf_name(native_name))

    def _add_base_model_prefix(self, name: str) -> str:
        return self.base_model_prefix + name if name.startswith(("encoder.", "decoder.", "shared.")) else name

    def _get_weight_names(self, config: dict[str, Any]) -> WeightNames:
        prefixes = {"embedding.": "shared.", "logits_bias": "final_logits_bias"}
        for stack in "encoder", "decoder":
            stack_prefixes = self._get_stack_prefixes(stack, config).items()
            prefixes |= {f"{stack}.{native}": f"{stack}.{hf}" for native, hf in stack_prefixes}
        return WeightNames(prefixes)

    def _get_stack_prefixes(self, stack: str, config: dict[str, Any]) -> dict[str, str]:
        """Returns the prefixes of `WeightNames` within the "encoder" or "decoder" of a model with `config`."""
        return _STACK_PREFIXES

    def _convert_config_to_hf(self, config: dict[str, Any]) -> dict[str, Any]:
        hf_config = {self.hf_field_names.get(name, name): value for name, value in config.items()}
        tasks, prefix = hf_config.pop("task_specific_params"), hf_config.pop("prefix")
        if prefix:
            tasks = tasks | {"summarization": tasks.get("summarization", {}) | {"prefix": prefix}}
        return hf_config | {"task_specific_params": tasks} if tasks else hf_config

    def _convert_config_from_hf(self, contents: CheckpointContents[LazyWeight]) -> dict[str, Any]:
        """Returns the native fields. `contents` has no null field, and no `base_model_prefix` in a weight's name."""
        hf_config = contents.config
        hf_names = {x.name: self.hf_field_names.get(x.name, x.name) for x in dataclasses.fields(self.config_class)}
        config = {name: hf_config[hf_name] for name, hf_name in hf_names.items() if hf_name in hf_config}
        if "tie_word_embeddings" not in hf_names and not hf_config.get("tie_word_embeddings", True):
            raise ValueError("tie_word_embeddings is False, but only tied embeddings are supported.")
        if isinstance(token_ids := config.get("eos_token_id"), list) and token_ids:
            config["eos_token_id"] = token_ids[0]  # the generation options keep the others
        if str(config.get("prefix")).isspace():  # BART's checkpoints have " ", which only fairseq's tokenizer needed
            del config["prefix"]
        tasks = config.get("task_specific_params")
        if isinstance(tasks, dict) and isinstance(options := tasks.get("summarization"), dict):
            config["prefix"] = options.get("prefix", config.get("prefix", ""))
            options = {name: value for name, value in options.items() if name != "prefix"}
            config["task_specific_params"] = {name: x for name, x in (tasks | {"summarization": options}).items() if x}
        return config

    def _merge_embeddings(self, hf_weights: dict[str, LazyWeight], config: TextToTextConfig) -> dict[str, LazyWeight]:
        """Returns `hf_weights` with the tied embedding only as `shared.weight`, and a flat `final_logits_bias`."""
        weights = dict(hf_weights)
        is_tied = getattr(config, "tie_word_embeddings", True)
        if tables := [weights.pop(name) for name in EMBEDDING_NAMES[: None if is_tied else -1] if name in weights]:
            if not all(map(tables[0].equals, tables[1:])):
                raise WeightsError("its embeddings and output layer differ, but only tied embeddings are supported")
            weights["shared.weight"] = tables[0]
            if config.has_bias:
                shape = tables[0].shape[:1]
                zeros = LazyWeight(shape, tables[0].dtype, lambda: torch.zeros(shape))
                weights["final_logits_bias"] = weights.get("final_logits_bias", zeros).flatten()
        return weights


class BartClassifierConverter(BartConverter):
    hf_class_name = "BartForSequenceClassification"

    def get_hf_field_name(self, native_name: str) -> str | None:
        return "id2label" if native_name == "classes" else super().get_hf_field_name(native_name)

    def convert_to_hf(self, contents: CheckpointContents[Tensor]) -> CheckpointContents[Tensor]:
        config = contents.config.copy()
        config["id2label"] = dict(enumerate(config.pop("classes")))
        config["label2id"] = {name: index for index, name in config["id2label"].items()}
        hf_contents = super().convert_to_hf(contents._replace(config=config))
        del hf_contents.weights["final_logits_bias"]
        return hf_contents

    def convert_from_hf(self, contents: CheckpointContents[LazyWeight]) -> CheckpointContents[LazyWeight]:
        (config, options, weights), hf_config = super().convert_from_hf(contents), contents.config
        if (problem_type := hf_config.get("problem_type")) not in (None, "single_label_classification"):
            raise ValueError(f"problem_type is {problem_type!r}, but only single_label_classification is supported.")
        id2label, bias = hf_config.get("id2label") or {}, weights.get(_CLASSIFIER_BIAS)
        if not isinstance(id2label, dict):
            raise ValueError(f"id2label must map ids to names, but is {id2label!r}.")
        if bias is None:
            raise WeightsError(f"{_CLASSIFIER_BIAS} is missing")
        if id2label and id2label.keys() != set(map(str, range(bias.shape.numel()))):
            raise WeightsError(f"it has {bias.shape.numel()} classes, but id2label names the ids {', '.join(id2label)}")
        config["classes"] = [id2label.get(str(index), f"LABEL_{index}") for index in range(bias.shape.numel())]
        config["classifier_dropout"] = hf_config.get("classifier_dropout") or 0.0
        config["paired"] = hf_config.get("paired", False)
        return CheckpointContents(config, options, weights)


class BartSpansConverter(BartConverter):
    hf_class_name = "BartForQuestionAnswering"

    def convert_to_hf(self, contents: CheckpointContents[Tensor]) -> CheckpointContents[Tensor]:
        config = contents.config | {"id2label": {0: "start", 1: "end"}}  # transformers defaults to three labels
        hf_contents = super().convert_to_hf(contents._replace(config=config))
        del hf_contents.weights["final_logits_bias"]
        return hf_contents


def _convert_options_from_hf(contents: CheckpointContents[LazyWeight], config: TextToTextConfig) -> dict[str, Any]:
    """Returns the saved generation options that differ from transformers' defaults and the token ids of `config`."""
    token_ids = {name: getattr(config, name, None) for name in _TOKEN_ID_FIELDS}
    options = dict(contents.generation_options)
    if not options:  # older checkpoints store the generation options in config.json
        options = token_ids | {name: value for name, value in contents.config.items() if name in OPTION_NAMES}
        if contents.config.get("force_bos_token_to_be_generated") and options.get("forced_bos_token_id") is None:
            options["forced_bos_token_id"] = token_ids["bos_token_id"]
    if options.get("decoder_start_token_id") is None:  # transformers then starts with BOS
        options["decoder_start_token_id"] = options.get("bos_token_id")
    return {"num_beams": 1} | convert_hf_options(_limit_lengths(options, config), token_ids)


def _limit_lengths(options: dict[str, Any], config: TextToTextConfig) -> dict[str, Any]:
    """transformers accepts a maximum length beyond the position table, and a minimum above the maximum."""
    options, limit = dict(options), getattr(config, "max_position_embeddings", math.inf)
    for bound in "max", "min":
        lengths = []
        for name, start_token_count in (f"{bound}_new_tokens", 0), (f"{bound}_length", 1):  # in order of precedence
            if type(options.get(name)) is int:
                options[name] = min(options[name], limit + start_token_count)
                lengths.append(options[name] - start_token_count)
        limit = next(iter(lengths), limit)
    return options
