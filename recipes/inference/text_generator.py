"""The interface between `Summarizer` and a model, and its implementation for this library's models."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from summ_ops.decoding import GenerationConfig
from summ_ops.models import LED, Model
from summ_ops.recipes.data.batching import pad_sources, to_id_tensor
from summ_ops.recipes.inference.predictor import EMPTY_SUMMARY, Summary
from summ_ops.recipes.tokenization.base import Encoding


class SourceLimits(NamedTuple):
    """Source lengths, including special tokens. None means no limit."""

    default: int | None  # T5 takes any length, but by default it reads only as much as it was trained on
    maximum: int | None


class TextGenerator(Protocol):
    @property
    def max_target_tokens(self) -> int | None:
        """The most tokens that one search can write, or None if there is no limit."""

    def get_source_limits(self, max_new_tokens: int) -> SourceLimits:
        """Returns the limits for a search that writes up to `max_new_tokens`."""

    @property
    def generation_config(self) -> GenerationConfig:
        """The checkpoint's default options."""

    def resolve_generation_config(self, **options: Any) -> GenerationConfig:
        """Applies `options` to the defaults. Raises `ValueError` for an invalid one."""

    def generate_batch(
        self, encodings: Sequence[Encoding], config: GenerationConfig, knowledge: Sequence[str]
    ) -> list[Summary]:
        """Returns a result, with `tokens_read=0`, for each non-empty encoding and its knowledge text."""


@dataclasses.dataclass(frozen=True)
class NativeTextGenerator:
    model: Model
    tokenizer: Any
    reads_knowledge: bool

    @property
    def max_target_tokens(self) -> int | None:
        return self.model.max_target_tokens

    def get_source_limits(self, max_new_tokens: int) -> SourceLimits:
        maximum = self.model.max_source_tokens
        return SourceLimits(vars(self.model.config).get("max_source_tokens", maximum), maximum)

    @property
    def generation_config(self) -> GenerationConfig:
        return self.model.generation_config

    def resolve_generation_config(self, **options: Any) -> GenerationConfig:
        return self.model.resolve_generation_config(**options)

    def generate_batch(
        self, encodings: Sequence[Encoding], config: GenerationConfig, knowledge: Sequence[str]
    ) -> list[Summary]:
        lengths = [len(encoding.ids) for encoding in encodings]
        if self.reads_knowledge:
            encodings = self.tokenizer.append_knowledge(encodings, knowledge)
        input_ids, mask, extras = self.build_model_inputs(encodings, lengths)
        output = self.model.generate(
            input_ids, mask, return_dict_in_generate=True, **extras | dataclasses.asdict(config)
        )
        sequences, summaries = zip(*(field.tolist() for field in output), strict=True), []
        for encoding in encodings:
            best, *others = [
                self._decode_sequence(encoding, config, *next(sequences)) for _ in range(config.num_return_sequences)
            ]
            alternatives = tuple(other for other in others if other.finish_reason != "empty")
            summaries.append(dataclasses.replace(best, alternatives=alternatives))
        return summaries

    def build_model_inputs(
        self, encodings: Sequence[Encoding], lengths: Sequence[int]
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Returns the ids [B,S], their mask and the extra inputs. An encoding's ids past its length are knowledge."""
        model, rows = self.model, list(zip(encodings, lengths, strict=True))
        device = next(model.parameters()).device
        input_ids, mask = pad_sources([to_id_tensor(encoding.ids[:length]) for encoding, length in rows], device)
        if model.reads == "words" and not model.copies:
            input_ids.masked_fill_(input_ids >= model.config.vocab_size, model.config.unk_token_id)
        if isinstance(model, LED):
            return input_ids, mask, {"global_attention_mask": mask.cumsum(1) == 1}  # the first token
        if not self.reads_knowledge:
            return input_ids, mask, {}
        knowledge = pad_sources([to_id_tensor(encoding.ids[length:]) for encoding, length in rows], device)
        return input_ids, mask, dict(zip(model.extra_inputs, knowledge, strict=True))

    def _decode_sequence(
        self, source: Encoding, config: GenerationConfig, ids: list[int], score: float, length: int
    ) -> Summary:
        if length == 0:
            return EMPTY_SUMMARY
        is_eos_forced = config.forced_eos_token_id is not None and length > config.max_new_tokens
        has_stopped = ids[length - 1] in config.get_eos_token_ids(self.model.config.eos_token_id) and not is_eos_forced
        text = self.tokenizer.decode(ids[:length], source)
        return Summary(text, 0, "stop" if has_stopped else "length", score, ids=tuple(ids[:length]))
