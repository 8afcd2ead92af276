"""The tokenizer interfaces that checkpoints, training and inference depend on."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

from summ_ops.recipes.tokenization.sentence_splitting import find_chunk_ranges
from summ_ops.recipes.tokenization.truncation import truncate_text


class Tokenizer(Protocol):
    """What every checkpoint's tokenizer provides. `str(tokenizer)` holds everything that determines a text's ids.

    Attributes:
        prefix_ids: The special tokens before each text, such as BOS.
        suffix_ids: The special tokens after each text, such as EOS.
        unknown_id: The id of a target token that is outside the vocabulary, if there can be one.
    """

    prefix_ids: tuple[int, ...] = ()
    suffix_ids: tuple[int, ...] = ()
    unknown_id: int | None = None

    @property
    def special_token_count(self) -> int:
        return len(self.prefix_ids) + len(self.suffix_ids)

    def __len__(self) -> int: ...

    def save_pretrained(self, directory: str | Path) -> None: ...

    def get_vocabularies(self) -> list[dict[str, int] | str]:
        """Returns the input of the digest that `--resume` compares. It must not change between versions."""
        return [str(self)]


class Encoding(Protocol):
    @property
    def text(self) -> str: ...

    @property
    def ids(self) -> list[int]: ...


class TextTokenizer[EncodingType: Encoding](Tokenizer, Protocol):
    """A tokenizer of text. Token indices exclude `prefix_ids` and `suffix_ids`."""

    def encode(self, texts: Sequence[str]) -> Iterable[EncodingType]: ...

    def decode(self, ids: Sequence[int], source: EncodingType) -> str: ...

    def get_token_spans(self, source: EncodingType) -> list[tuple[int, int]]:
        """Returns the character range of each token."""

    def slice_encoding(self, source: EncodingType, start: int, end: int) -> EncodingType:
        """Returns the tokens from `start` to `end`, with the special tokens around them."""

    def truncate_text(self, text: str, max_tokens: float) -> str:
        """Returns `text`, or a prefix with over `max_tokens` tokens, without encoding the rest of a very long text."""
        return truncate_text(text, max_tokens, lambda window: sum(len(source.ids) for source in self.encode([window])))

    def split_into_chunks(self, source: EncodingType, max_tokens: int) -> list[EncodingType]:
        """Splits at sentences into chunks of at most `max_tokens`, special tokens included. A blank text has none."""
        if max_tokens <= self.special_token_count:
            raise ValueError(
                f"the token limit ({max_tokens}) must exceed the number of special tokens ({self.special_token_count})"
            )
        if len(source.ids) <= max_tokens:
            return [source] if source.ids else []
        ranges = find_chunk_ranges(source.text, self.get_token_spans(source), max_tokens - self.special_token_count)
        return [self.slice_encoding(source, start, end) for start, end in ranges]
