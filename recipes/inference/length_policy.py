"""Derives the length limits of each search from the options, which limit the whole summary of a document."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from summ_ops.decoding import GenerationConfig
from summ_ops.recipes.inference.text_generator import TextGenerator
from summ_ops.recipes.tokenization.base import Encoding
from summ_ops.recipes.utils import size_limits

DEFAULT_SUMMARY_RATIO = 0.03  # for a document that is read in chunks; chosen by ROUGE on QMSum
_MIN_COMPRESSION_RATIO = 4  # a chunk's capacity over its summary's length, so that several summaries fit in one source


class LengthRange(NamedTuple):
    min_new_tokens: int
    max_new_tokens: int


class Search(NamedTuple):
    source: Encoding
    knowledge: str
    lengths: LengthRange


@dataclasses.dataclass(frozen=True)
class LengthPolicy:
    """The length options of one call. Token counts exclude special tokens.

    Attributes:
        config: The options of a search that writes a whole summary.
        defaults: The checkpoint's options.
        min_total: The caller's minimum length, if there is one.
        max_total: The caller's maximum length, if there is one. It may exceed what one search can write.
        ratio: The caller's maximum length as a fraction of the document's tokens, if there is one.
    """

    config: GenerationConfig
    defaults: GenerationConfig
    min_total: int | None
    max_total: int | None
    ratio: float | None

    @classmethod
    def from_options(cls, generator: TextGenerator, ratio: float | None, options: Mapping[str, Any]) -> Self:
        """Raises `ValueError` for an invalid `ratio` or search option."""
        if ratio is not None and (isinstance(ratio, bool) or not isinstance(ratio, int | float) or not 0 < ratio <= 1):
            raise ValueError(f"summary_ratio must be above 0 and at most 1, not {ratio!r}")

        def is_explicit(bound: str) -> bool:
            names = f"{bound}_new_tokens", f"{bound}_length", "generation_config"
            return any(options.get(name) is not None for name in names)

        if type(max_total := options.get("max_new_tokens")) is int:
            size_limits.check_size("max_new_tokens", max_total, size_limits.MAX_NEW_TOKENS)
            options = {**options, "max_new_tokens": min(max_total, generator.max_target_tokens or max_total)}
        config = generator.resolve_generation_config(**options)
        return cls(
            config,
            generator.generation_config,
            config.min_new_tokens if is_explicit("min") else None,
            max_total or config.max_new_tokens if is_explicit("max") else None,
            ratio,
        )

    @property
    def max_search_tokens(self) -> int:
        """The most tokens that any search writes."""
        return max(self.config.max_new_tokens, self.defaults.max_new_tokens)

    def compute_target_length(self, document_tokens: int) -> int:
        """Returns the maximum length of a summary that joins the results of several searches."""
        if self.ratio is None and self.max_total is not None:
            return self.max_total
        length = math.ceil((self.ratio or DEFAULT_SUMMARY_RATIO) * document_tokens)
        return max(min(length, self.max_total or length), self.min_total or 0, 1)

    def get_whole_lengths(self, source_tokens: int, document_tokens: int) -> LengthRange:
        """Returns the limits of a search that reads `source_tokens`, and writes the whole summary of a document."""
        max_length = self.config.max_new_tokens
        if self.ratio is not None:
            max_length = min(max_length, self.compute_target_length(document_tokens))
        if self.min_total is not None:
            return LengthRange(self.min_total, max_length)
        return LengthRange(self._get_saved_minimum(source_tokens, max_length), max_length)

    def get_part_lengths(self, source_tokens: int, capacity: int, required_tokens: int) -> LengthRange:
        """Returns the limits of a search that summarizes one part of a document.

        Args:
            capacity: The maximum of `source_tokens`.
            required_tokens: This part's share of `min_total`.
        """
        max_length = min(self.max_search_tokens, max(capacity // _MIN_COMPRESSION_RATIO, 1))
        min_length = self._get_saved_minimum(source_tokens, max_length)
        if self.min_total is not None:
            min_length = min(min_length, self.min_total)
        if required_tokens:
            min_length = max(min_length, required_tokens + (self.config.forced_bos_token_id is not None))
        return LengthRange(min(min_length, max_length), max_length)

    def _get_saved_minimum(self, source_tokens: int, max_length: int) -> int:
        """A model that must write more tokens than it has read invents text, so a shorter source has no minimum."""
        min_length = min(self.defaults.min_new_tokens, max_length)
        return min_length if min_length <= source_tokens else 0
