"""Adapts a tokenizer of transformers to the interface of `Summarizer`."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from tokenizers.models import WordPiece

from summ_ops.recipes.subwords import clean_decoded_text
from summ_ops.recipes.tokenization.base import TextTokenizer

DEFAULT_INSTRUCTION = "Summarize the following text."
_PLACEHOLDER = "SUMMOPSSOURCE"  # locates the source in a prompt
_WORD = re.compile(r"\s*\S{1,64}|\s+")

type _Tokens = tuple[list[int], list[tuple[int, int]]]  # ids, and the character range of each


@dataclasses.dataclass
class PromptEncoding:
    """A text, and the ids of the model's whole input for it. A blank text has no ids."""

    text: str
    ids: list[int]
    tokenize_text: Callable[[str], _Tokens]

    @functools.cached_property
    def text_tokens(self) -> _Tokens:
        """The tokens of `text` alone, which only chunking and truncation need."""
        return self.tokenize_text(self.text)


class TransformersTokenizer(TextTokenizer[PromptEncoding]):
    """Encodes a source as the model's input, in which a literal control token such as `</s>` is ordinary text.

    The input of a decoder-only model is one user message in its chat template: the instruction, then the source. The
    tokens of the template and of the instruction count as `prefix_ids` and `suffix_ids`.

    Args:
        hf_tokenizer: A tokenizer of transformers.
        prefix: The text before each source, or the instruction of a decoder-only model.
    """

    def __init__(self, hf_tokenizer: Any, prefix: str, *, is_decoder_only: bool) -> None:
        if not isinstance(prefix, str):
            raise ValueError(f"prefix must be a string, not {prefix!r}")
        self.hf_tokenizer, self.prefix, self._is_decoder_only = hf_tokenizer, prefix, is_decoder_only
        self._is_chat = is_decoder_only and bool(hf_tokenizer.chat_template)
        self._control_tokens = {token for token in hf_tokenizer.special_tokens_map.values() if isinstance(token, str)}
        if self._is_chat:
            self._control_tokens |= {str(x) for x in hf_tokenizer.added_tokens_decoder.values() if x.special}
        before, _, after = self._render_prompt(_PLACEHOLDER).rpartition(_PLACEHOLDER)
        start_ids, end_ids = ((), ()) if self._is_chat else self._find_special_ids()
        # A space at the end of the prefix is part of the text's first token.
        self.prefix_ids = (*start_ids, *self._tokenize(before.rstrip(" ")).input_ids)
        self.suffix_ids = (*self._tokenize(after).input_ids, *end_ids)

    def __len__(self) -> int:
        return len(self.hf_tokenizer)

    def save_pretrained(self, directory: str | Path) -> None:
        self.hf_tokenizer.save_pretrained(directory)

    def replace_prefix(self, prefix: str) -> Self:
        return type(self)(self.hf_tokenizer, prefix, is_decoder_only=self._is_decoder_only)

    def encode(self, texts: Sequence[str]) -> Iterator[PromptEncoding]:
        for text in texts:
            if not text.strip():
                ids = []
            elif any(token in text for token in self._control_tokens):
                ids = [*self.prefix_ids, *self._tokenize_text(text)[0], *self.suffix_ids]
            else:  # a token may span the edge of the text, so the prompt is tokenized whole
                ids = self._tokenize(self._render_prompt(text), add_special_tokens=not self._is_chat).input_ids
            yield PromptEncoding(text, ids, self._tokenize_text)

    def decode(self, ids: Sequence[int], source: PromptEncoding | None = None) -> str:
        is_wordpiece = self.hf_tokenizer.is_fast and isinstance(self.hf_tokenizer.backend_tokenizer.model, WordPiece)
        return clean_decoded_text(self.hf_tokenizer.decode(ids, skip_special_tokens=True), is_wordpiece=is_wordpiece)

    def get_token_spans(self, source: PromptEncoding) -> list[tuple[int, int]]:
        return source.text_tokens[1]

    def slice_encoding(self, source: PromptEncoding, start: int, end: int) -> PromptEncoding:
        ids = [*self.prefix_ids, *source.text_tokens[0][start:end], *self.suffix_ids]
        return dataclasses.replace(source, ids=ids)

    def _render_prompt(self, text: str) -> str:
        if not self._is_decoder_only:
            return self.prefix + text
        content = f"{self.prefix.rstrip()}\n\n{text}" if self.prefix.strip() else text
        if not self._is_chat:
            return f"{content}\n\nSummary:"
        return self.hf_tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True, enable_thinking=False
        )

    def _tokenize(self, text: str, *, add_special_tokens: bool = False, **options: Any) -> Any:
        return self.hf_tokenizer(text, add_special_tokens=add_special_tokens, verbose=False, **options)

    def _find_special_ids(self) -> tuple[list[int], list[int]]:
        """Returns the ids that the tokenizer adds before and after a text."""
        text_ids, ids = self._tokenize("a").input_ids, self._tokenize("a", add_special_tokens=True).input_ids
        start = next(index for index in range(len(ids) + 1) if ids[index : index + len(text_ids)] == text_ids)
        return ids[:start], ids[start + len(text_ids) :]

    def _tokenize_text(self, text: str) -> _Tokens:
        options = {"split_special_tokens": True} if any(token in text for token in self._control_tokens) else {}
        if self.hf_tokenizer.is_fast:
            encoding = self._tokenize(text, return_offsets_mapping=True, **options)
            return encoding.input_ids, encoding.offset_mapping
        # A tokenizer that is written in Python has no offsets, so each word's tokens share its characters evenly.
        ids: list[int] = []
        spans: list[tuple[int, int]] = []
        for word in _WORD.finditer(text):
            word_ids = self._tokenize(word[0], **options).input_ids
            bounds = [word.start() + len(word[0]) * index // len(word_ids) for index in range(len(word_ids))]
            ids += word_ids
            spans += zip(bounds, [*bounds[1:], word.end()], strict=False)
        return ids, spans
