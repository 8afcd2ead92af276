"""A set of pairs while a task tokenizes it."""

import hashlib
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from summ_ops.models import Model
from summ_ops.recipes.data.batching import Example
from summ_ops.recipes.data.example_cache import ExampleCache
from summ_ops.recipes.data.pairs import Pairs, iterate_column
from summ_ops.recipes.settings import ConfigError, Settings
from summ_ops.recipes.tokenization.base import Tokenizer
from summ_ops.recipes.utils.console import format_count, logger, track_progress

type ColumnEncoder[Item] = Callable[[Iterable[str]], Iterator[Item]]


@dataclass(frozen=True)
class TrainingDataset:
    """Training or validation pairs.

    Attributes:
        name: Identifies the pairs in log messages.
        caches: The tokenized examples of the run so far, which its stages share.
        deadline: The `time.monotonic()` after which tokenizing is aborted.
    """

    name: str
    pairs: Pairs
    caches: dict[bytes, ExampleCache]
    deadline: float

    def get_examples(
        self, model: Model, tokenizer: Tokenizer, settings: Settings, encode: Callable[[], Iterable[Example]]
    ) -> ExampleCache:
        """Calls `encode`, unless the run has a cache for the same values of all that determines the examples."""
        label_fields = [getattr(model.config, name, None) for name in ("task", "classes", "pooling")]
        limits = settings.max_source_tokens, settings.max_target_tokens, bool(settings.objective)
        fields = self.pairs.digest, model.architecture, label_fields, limits, str(tokenizer)
        if (key := hashlib.sha256(repr(fields).encode()).digest()) not in self.caches:
            self.caches[key] = ExampleCache.from_examples(encode())
        return self.caches[key]

    def track_rows[Item](self, rows: Iterable[Item]) -> Iterator[Item]:
        """Yields `rows`, which has one item for each pair, while it reports progress and enforces the deadline."""
        row_count = len(self.pairs)
        with track_progress("Tokenizing") as update_progress:
            for number, row in enumerate(rows, start=1):
                yield row
                if number % (row_count // 1_000 + 1) == 0:
                    update_progress(number / row_count)
                if time.monotonic() > self.deadline:
                    raise ConfigError("`max_minutes` ran out while tokenizing; allow more time or use fewer rows")

    def encode_columns[Item](
        self, encode_sources: ColumnEncoder[Item], encode_others: ColumnEncoder[Item]
    ) -> Iterator[tuple[str, list[Item]]]:
        """Yields each pair's location and its encoded texts. Encoding by column lets the tokenizer batch them."""
        pairs, *copies = itertools.tee(self.pairs, self.pairs.column_count + 1)
        columns = [
            (encode_others if index else encode_sources)(iterate_column(copy, index))
            for index, copy in enumerate(copies)
        ]
        return self.track_rows((pair.location, texts) for pair, *texts in zip(pairs, *columns, strict=True))

    def log_truncation(self, counts: Counter[str], settings: Settings) -> None:
        sources, targets = (format_count(counts[side], side) for side in ("source", "target"))
        logger.info(
            f"{self.name}: {format_count(len(self.pairs), 'row')}; truncated {sources} to "
            f"{format_count(settings.max_source_tokens, 'token')} and {targets} to {settings.max_target_tokens:,}"
        )

    def log_unknown_tokens(self, targets: Iterable[list[int]], unknown_id: int, can_copy: bool) -> None:
        """Logs the share of the tokens of `targets` that the model cannot produce, if there are any."""
        counts = [(target.count(unknown_id), len(target)) for target in targets]
        if unknown_count := sum(count for count, _ in counts):
            cause = "in neither the vocabulary nor their source" if can_copy else "not in the vocabulary"
            logger.info(
                f"{self.name}: {unknown_count / sum(length for _, length in counts):.1%} of the target tokens are "
                f"unknown: they are {cause}, so the model cannot produce them"
            )

    def log_chunk_count(self, chunk_count: int, settings: Settings) -> None:
        max_length = format_count(settings.max_source_tokens, "token")
        logger.info(f"{self.name}: {format_count(chunk_count, 'chunk')} of at most {max_length}, with no truncation")
