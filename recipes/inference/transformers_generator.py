"""The `TextGenerator` for a sequence-to-sequence or decoder-only model of transformers."""

import collections
import dataclasses
import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from summ_ops.decoding import GenerationConfig
from summ_ops.decoding.config import SAMPLING_OPTIONS
from summ_ops.decoding.hf_options import convert_hf_options, merge_call_options
from summ_ops.recipes.inference.predictor import EMPTY_SUMMARY, Summary
from summ_ops.recipes.inference.text_generator import SourceLimits
from summ_ops.recipes.inference.transformers_tokenizer import DEFAULT_INSTRUCTION, TransformersTokenizer
from summ_ops.recipes.tokenization.base import Encoding

_DEFAULT_MAX_NEW_TOKENS = 256  # if the checkpoint saves no length
_DEFAULT_SOURCE_TOKENS = 512  # if neither the config nor the tokenizer has a length
_MAX_TOKENIZER_LENGTH = 10**9  # transformers marks a tokenizer without a limit by a far larger one
_MAX_SCORE_BYTES = 2 << 30  # transformers keeps every step's distribution when it reports scores
# The config fields that hold a number of positions, in order of precedence.
_POSITION_FIELDS = "max_position_embeddings", "max_seq_len"
_SOURCE_POSITION_FIELDS = "max_source_positions", "max_encoder_position_embeddings", *_POSITION_FIELDS
_TARGET_POSITION_FIELDS = "max_target_positions", "max_decoder_position_embeddings", *_POSITION_FIELDS
_BATCH_DEPENDENT_TYPES = "bigbird_pegasus", "nllb-moe"  # their sparse attention or routing depends on the batch's shape
_OPTION_NAMES = {field.name for field in dataclasses.fields(GenerationConfig)} | {"eos_token_id", "pad_token_id"}


class TransformersTextGenerator:
    """Runs `model.generate`. A saved option that `GenerationConfig` lacks, such as `typical_p`, still applies.

    Raises:
        ValueError: The model cannot generate, or a saved option is invalid.
    """

    def __init__(self, model: Any, hf_tokenizer: Any) -> None:
        if not model.can_generate():
            raise ValueError(f"a {type(model).__name__} cannot generate text")
        self.model, self._is_decoder_only = model, not model.config.is_encoder_decoder
        task_options = dict((getattr(model.config, "task_specific_params", None) or {}).get("summarization", {}))
        prefix = task_options.pop("prefix", None) or getattr(model.config, "prefix", None) or ""
        prefix = prefix if prefix.strip() else DEFAULT_INSTRUCTION * self._is_decoder_only
        self.tokenizer = TransformersTokenizer(hf_tokenizer, prefix, is_decoder_only=self._is_decoder_only)
        self._source_limits, self.max_target_tokens = self._read_length_limits(hf_tokenizer.model_max_length)
        self.generation_config = self._read_generation_config(task_options)

    def get_source_limits(self, max_new_tokens: int) -> SourceLimits:
        if not self._is_decoder_only:
            return self._source_limits
        return SourceLimits(*(length and length - max_new_tokens for length in self._source_limits))

    def resolve_generation_config(self, *, ban_unk: bool | None = None, **options: Any) -> GenerationConfig:
        defaults, options = merge_call_options(self.generation_config, options)
        config = defaults.apply_call_options(options, 1)
        if config.coverage_penalty:
            raise ValueError(f"coverage_penalty does not apply to a {self.model.config.model_type} model")
        if self.max_target_tokens and config.max_new_tokens > self.max_target_tokens:
            raise ValueError(f"max_new_tokens must be at most {self.max_target_tokens}, not {config.max_new_tokens}")
        unknown_id = self.tokenizer.hf_tokenizer.unk_token_id
        if ban_unk is None or unknown_id in (None, *(config.eos_token_ids or ())):
            return config
        other_tokens = [token for token in config.suppress_tokens if token != unknown_id]
        return config.replace(suppress_tokens=other_tokens + [unknown_id] * bool(ban_unk))

    def generate_batch(
        self, encodings: Sequence[Encoding], config: GenerationConfig, knowledge: Sequence[str]
    ) -> list[Summary]:
        results: dict[int, Summary] = {}
        for rows in self._split_batch([len(encoding.ids) for encoding in encodings], config):
            sequences = self._generate_sequences([encodings[row].ids for row in rows], config)
            for row in rows:
                best, *others = itertools.islice(sequences, config.num_return_sequences)
                alternatives = tuple(other for other in others if other.finish_reason != "empty")
                results[row] = dataclasses.replace(best, alternatives=alternatives)
        return [results[row] for row in range(len(encodings))]

    def _read_length_limits(self, tokenizer_length: int) -> tuple[SourceLimits, int | None]:
        """A decoder-only model's source limits are its context length, of which the output takes at most half."""
        config = self.model.config
        encoder, decoder = (getattr(config, stack, config) for stack in ("encoder", "decoder"))
        if self._is_decoder_only:
            encoder = config.get_text_config()
        maximum = _read_count(encoder, _SOURCE_POSITION_FIELDS)
        trained_length = tokenizer_length if tokenizer_length < _MAX_TOKENIZER_LENGTH else None
        if config.model_type == "encoder-decoder" and maximum:  # RoBERTa reserves positions, as its tokenizer records
            maximum = min(maximum, trained_length or maximum)
        default = maximum or _read_count(encoder, ["n_positions"]) or trained_length or _DEFAULT_SOURCE_TOKENS
        target_length = default // 2 if self._is_decoder_only else _read_count(decoder, _TARGET_POSITION_FIELDS)
        return SourceLimits(default, maximum), target_length

    def _read_generation_config(self, task_options: dict[str, Any]) -> GenerationConfig:
        saved = convert_hf_options(self.model.generation_config.to_dict() | task_options, {})
        max_length = min_length = None
        if not self._is_decoder_only:  # otherwise they include the prompt
            max_length, min_length = saved.get("max_length"), saved.get("min_length")
        limit = self.max_target_tokens or math.inf
        limit = limit // 2 if self._is_decoder_only else limit  # by default, the source gets most of the context
        max_tokens = min(saved.get("max_new_tokens", max_length - 1 if max_length else _DEFAULT_MAX_NEW_TOKENS), limit)
        min_tokens = min(saved.get("min_new_tokens", min_length - 1 if min_length else 0), max_tokens)
        defaults = {"num_beams": 1, "eos_token_id": self.tokenizer.hf_tokenizer.eos_token_id}
        options = defaults | {name: value for name, value in saved.items() if name in _OPTION_NAMES}
        return GenerationConfig().replace(**options | {"max_new_tokens": max_tokens, "min_new_tokens": min_tokens})

    def _split_batch(self, lengths: Sequence[int], config: GenerationConfig) -> Iterator[tuple[int, ...]]:
        """Yields groups of rows whose results equal those of each row alone, and whose scores fit in memory."""
        vocab_size = getattr(self.model.config.get_text_config(decoder=True), "vocab_size", len(self.tokenizer))
        row_bytes = 4 * vocab_size * config.max_new_tokens * max(config.num_beams, config.num_return_sequences)
        max_rows = 1 if self.model.config.model_type in _BATCH_DEPENDENT_TYPES else _MAX_SCORE_BYTES // row_bytes
        groups, can_pad = collections.defaultdict(list), self._can_pad(config)
        for row, length in enumerate(lengths):
            groups[None if can_pad else length].append(row)
        for rows in groups.values():
            yield from itertools.batched(rows, max(max_rows, 1))

    def _can_pad(self, config: GenerationConfig) -> bool:
        """transformers' rules on the input's tokens ignore its mask, as does a model that counts its own positions."""
        source_penalty = self.model.generation_config.encoder_repetition_penalty
        if config.encoder_no_repeat_ngram_size or source_penalty not in (None, 1):
            return False
        return not self._is_decoder_only or (
            not config.no_repeat_ngram_size and "position_ids" in inspect.signature(self.model.forward).parameters
        )

    def _build_model_inputs(self, sources: Sequence[list[int]]) -> dict[str, Tensor]:
        width, pad_id = max(map(len, sources)), self.tokenizer.hf_tokenizer.pad_token_id or 0
        mask = torch.arange(width) < torch.tensor([[len(ids)] for ids in sources])
        if self._is_decoder_only:
            # A row is padded with its own first token, which adds no token for `repetition_penalty` to find.
            rows, mask = [ids[:1] * (width - len(ids)) + ids for ids in sources], mask.flip(1)
        else:
            rows = [ids + [pad_id] * (width - len(ids)) for ids in sources]
        inputs = {"input_ids": torch.tensor(rows), "attention_mask": mask.long()}
        if self.model.config.model_type == "led":
            inputs["global_attention_mask"] = (mask.cumsum(1) == 1).long() * mask  # the first token
        return {name: tensor.to(self.model.device) for name, tensor in inputs.items()}

    def _generate_sequences(self, sources: Sequence[list[int]], config: GenerationConfig) -> Iterator[Summary]:
        """Yields `num_return_sequences` results for each source."""
        inputs = self._build_model_inputs(sources)
        prompt_length = inputs["input_ids"].shape[1] if self._is_decoder_only else 1
        output = self.model.generate(
            **inputs,
            **_convert_to_hf_options(config, prompt_length),
            return_dict_in_generate=True,
            output_scores=True,
            trust_remote_code=False,
        )
        generated = output.sequences[:, prompt_length:]
        if config.num_beams == 1:
            steps = zip(output.scores, generated.T, strict=False)
            log_probs = torch.cat([scores.log_softmax(1).gather(1, tokens[:, None]) for scores, tokens in steps], 1)
        for row, ids in enumerate(output.sequences[:, prompt_length - 1 :].tolist()):
            end = next((index for index in range(1, len(ids)) if ids[index] in (config.eos_token_ids or ())), None)
            length = end or len(ids) - 1
            if config.num_beams == 1:
                score = float(log_probs[row, :length].sum()) / length**config.length_penalty
            else:
                score = float(output.sequences_scores[row])
            if not math.isfinite(score):  # every token was banned, or the weights overflow
                yield EMPTY_SUMMARY
                continue
            is_eos_forced = config.forced_eos_token_id is not None and length == config.max_new_tokens
            text = self.tokenizer.decode(ids[1 : end or len(ids)])
            yield Summary(
                text, 0, "stop" if end and not is_eos_forced else "length", score, ids=tuple(ids[: length + 1])
            )


def _read_count(config: Any, names: Sequence[str]) -> int | None:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def _convert_to_hf_options(config: GenerationConfig, prompt_length: int) -> dict[str, Any]:
    """Sets every option, with None for a disabled one, so that no saved value takes its place."""
    options = dataclasses.asdict(config)
    del options["coverage_penalty"]
    eos_ids, pad_id = options.pop("eos_token_ids"), options.pop("output_pad_token_id")
    options["eos_token_id"] = eos_ids and list(eos_ids)
    options["pad_token_id"] = eos_ids[0] if pad_id is None and eos_ids else pad_id
    options["suppress_tokens"] = list(config.suppress_tokens) or None
    options["bad_words_ids"] = list(map(list, config.bad_words_ids)) or None
    options["sequence_bias"] = config.get_biased_sequences() or None
    options["repetition_penalty"], options["temperature"] = float(config.repetition_penalty), float(config.temperature)
    # transformers warns if both kinds of length are set, and about an option that the search does not use.
    options["max_length"] = prompt_length + config.max_new_tokens
    options["min_length"] = config.min_new_tokens and prompt_length + config.min_new_tokens
    unused = ["max_new_tokens", "min_new_tokens", *(() if config.do_sample else SAMPLING_OPTIONS)]
    unused += ["length_penalty", "early_stopping"] if config.num_beams == 1 else []
    return options | dict.fromkeys(unused)
