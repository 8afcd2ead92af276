"""The subword tokenizer of the Transformer models."""

import copy
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from summ_ops.io.atomic import update_directory_atomically
from summ_ops.io.checkpoint_files import SOURCE_TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from summ_ops.recipes.settings import ConfigError
from summ_ops.recipes.tokenization import subword_files
from summ_ops.recipes.tokenization.base import TextTokenizer
from summ_ops.recipes.tokenization.subword_files import MIN_VOCAB_SIZE as MIN_VOCAB_SIZE
from summ_ops.recipes.tokenization.word_splitting import batch_texts

_PATH_KEYS = re.compile(r"_?name_or_path|\w+_file|cache_dir")  # of tokenizer_config.json; they are not saved
_SPACES_TO_CLEAN_UP = re.compile(r" (?=[.?!,]|n't|'(?:m|s|ve|re))| (') ")
# Han characters, kana, and their punctuation and full-width forms. Korean has spaces.
_CJK = "[\u2014\u2018-\u201d\u2026\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff\uff01-\uff9f\U00020000-\U000323af]"
_CJK_SPACES = re.compile(rf"(?<={_CJK}) (?={_CJK}|\d)|(?<=\d) (?={_CJK})")
_HAN_OR_KANA = re.compile("[\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af]")
_TRAINING_CHUNK_LENGTH = 1_000  # characters; BPE training is quadratic in the length of a run without spaces

type SpecialIds = tuple[tuple[int, ...], tuple[int, ...]]  # those before a text, and those after it


@dataclass(frozen=True)
class SubwordEncoding:
    """A text, its ids with the special tokens, and the character range of each id. A blank text has no ids."""

    text: str
    ids: list[int]
    offsets: list[tuple[int, int]]


class SubwordTokenizer(TextTokenizer[SubwordEncoding]):
    """A subword tokenizer that never truncates or pads, and encodes a literal `</s>` in a text as ordinary characters.

    A special token that was added to the vocabulary, such as `<sep>`, is one token, as in transformers.

    Args:
        tokenizer: A pipeline of the `tokenizers` library, which is modified in place.
        hf_config: The contents of transformers' tokenizer_config.json, which are saved with the tokenizer.
        side_files: The contents of other files to save with it, by name.

    Attributes:
        prefix: The text that `encode` puts before each source. Its tokens count as part of `prefix_ids`.

    Raises:
        ValueError: The pipeline appends no EOS token.
    """

    def __init__(
        self, tokenizer: Tokenizer, hf_config: dict[str, Any] | None = None, side_files: dict[str, bytes] | None = None
    ) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True
        self.backend_tokenizer, self.hf_config, self.prefix = tokenizer, hf_config or {}, ""
        # SentencePiece drops trailing whitespace, and so does transformers but for Pegasus. A tokenizer.json may not.
        is_pegasus = str(self.hf_config.get("tokenizer_class")).startswith("Pegasus")
        self._normalize_text = str.rstrip if isinstance(tokenizer.model, models.Unigram) and not is_pegasus else str
        self._side_files = side_files or {}
        self.target_special_ids = _find_special_ids(tokenizer)
        self.eos_id = self.target_special_ids[1][0]
        self._encoder = _build_encoder(tokenizer, self.hf_config)
        self._update_source_ids()
        if not isinstance(tokenizer.decoder, decoders.ByteLevel):
            self.unknown_id = tokenizer.token_to_id(getattr(tokenizer.model, "unk_token", None) or "<unk>")

    def _update_source_ids(self) -> None:
        before, self.suffix_ids = _find_special_ids(self._encoder)
        # A space at the end of the prefix is part of the text's first token.
        self.prefix_ids = (*before, *self._encoder.encode(self.prefix.rstrip(), add_special_tokens=False).ids)

    def replace_prefix(self, prefix: str) -> Self:
        """Returns a copy that puts `prefix`, such as "summarize: ", before each source and each of its chunks."""
        if not isinstance(prefix, str):
            raise ValueError(f"prefix must be a string, not {prefix!r}")
        tokenizer = copy.copy(self)
        tokenizer.prefix = prefix
        tokenizer._update_source_ids()
        return tokenizer

    def set_special_ids(self, source: SpecialIds, target: SpecialIds) -> None:
        """Replaces the special tokens before and after each source, and those around each target."""
        backend = self.backend_tokenizer
        tokens = {token_id: backend.id_to_token(token_id) for ids in (*source, *target) for token_id in ids}
        before, after = ([tokens[token_id] for token_id in ids] for ids in source)
        backend.add_special_tokens(list(tokens.values()))  # so that `decode` omits them
        backend.post_processor = self._encoder.post_processor = processors.TemplateProcessing(
            [*before, "$A", *after], special_tokens=[(token, token_id) for token_id, token in tokens.items()]
        )
        self.target_special_ids = target
        self._update_source_ids()

    def __len__(self) -> int:
        """Excludes a final `<mask>`, which no text encodes to and some models have no embedding for."""
        size = self.backend_tokenizer.get_vocab_size()
        return size - (self.backend_tokenizer.token_to_id("<mask>") == size - 1)

    def __str__(self) -> str:
        return self.backend_tokenizer.to_str()

    def get_vocabularies(self) -> list[dict[str, int] | str]:
        return [self.backend_tokenizer.get_vocab()]  # the rest of tokenizer.json varies with the library's version

    @classmethod
    def learn(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """Trains a byte-level BPE tokenizer with BART's special tokens.

        Args:
            texts: The training texts, which are iterated once.
            vocab_size: The maximum number of tokens, including the 256 bytes and 5 special tokens.

        Returns:
            The trained tokenizer.

        Raises:
            ValueError: `vocab_size` is below 261.
        """
        if vocab_size < MIN_VOCAB_SIZE:
            raise ConfigError(f"`vocab_size` must be at least {MIN_VOCAB_SIZE}, to hold every byte")
        tokenizer = subword_files.build_byte_level_pipeline(models.BPE())
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            min_frequency=2,
            special_tokens=list(subword_files.BART_SPECIAL_TOKENS),
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        length = _TRAINING_CHUNK_LENGTH
        chunks = (text[start : start + length] for text in texts for start in range(0, len(text), length))
        tokenizer.train_from_iterator(chunks, trainer)
        return cls(subword_files.add_bart_special_tokens(tokenizer))

    def encode(self, texts: Iterable[str], *, offsets: bool = True) -> Iterator[SubwordEncoding]:
        """Encodes texts lazily, in batches.

        Args:
            texts: The texts to encode.
            offsets: Whether to compute character ranges. Encoding is faster without them.

        Yields:
            One encoding for each text. Its `ids` include the special tokens, and are empty for a blank text.
        """
        encode_batch = self._encoder.encode_batch if offsets else self._encoder.encode_batch_fast
        shift = len(self.prefix)
        for batch in batch_texts(texts):
            encodings = encode_batch([self._normalize_text(self.prefix + text) for text in batch])
            for text, encoding in zip(batch, encodings, strict=True):
                if not text.strip():
                    yield SubwordEncoding(text, [], [])
                    continue
                spans = encoding.offsets if offsets else []
                if shift:
                    spans = [(max(start - shift, 0), max(end - shift, 0)) for start, end in spans]
                yield SubwordEncoding(text, encoding.ids, spans)

    def encode_targets(self, texts: Iterable[str]) -> Iterator[SubwordEncoding]:
        """Encodes lazily as `encode` does, but with `target_special_ids`, and with no prefix or character ranges."""
        before, after = self.target_special_ids
        for batch in batch_texts(texts):
            encodings = self._encoder.encode_batch_fast(
                list(map(self._normalize_text, batch)), add_special_tokens=False
            )
            for text, encoding in zip(batch, encodings, strict=True):
                yield SubwordEncoding(text, [*before, *encoding.ids, *after] if text.strip() else [], [])

    def get_token_spans(self, source: SubwordEncoding) -> list[tuple[int, int]]:
        return source.offsets[len(self.prefix_ids) : -len(self.suffix_ids)]

    def slice_encoding(self, source: SubwordEncoding, start: int, end: int) -> SubwordEncoding:
        text_start, text_end = len(self.prefix_ids), len(source.ids) - len(self.suffix_ids)

        def slice_values[Value](values: list[Value]) -> list[Value]:
            return (
                values[:text_start] + values[text_start + start : min(text_start + end, text_end)] + values[text_end:]
            )

        return SubwordEncoding(source.text, slice_values(source.ids), slice_values(source.offsets))

    def decode(self, ids: Sequence[int], source: SubwordEncoding | None = None) -> str:
        """Returns the text of `ids`, without special tokens or surrounding whitespace. `source` is unused."""
        text = self.backend_tokenizer.decode(ids, skip_special_tokens=True)
        text = clean_decoded_text(
            text,
            is_wordpiece=isinstance(self.backend_tokenizer.model, models.WordPiece),
            is_byte_level=isinstance(self.backend_tokenizer.decoder, decoders.ByteLevel),
        )
        # As in transformers, BPE ignores this setting, because it preserves the spaces of its training texts.
        if self.hf_config.get("clean_up_tokenization_spaces") and not isinstance(
            self.backend_tokenizer.model, models.BPE
        ):
            return _SPACES_TO_CLEAN_UP.sub(r"\1", text)
        return text

    def save_pretrained(self, directory: str | Path, name: str = TOKENIZER_FILE) -> None:
        """Writes the file `name` in `directory`, which is created if necessary."""
        with update_directory_atomically(Path(directory), commit_file=name) as staging:
            (staging / name).write_text(self.backend_tokenizer.to_str(), encoding="utf-8")
            for file_name, content in self._side_files.items():
                (staging / file_name).write_bytes(content)
            if hf_config := {key: value for key, value in self.hf_config.items() if not _PATH_KEYS.fullmatch(key)}:
                (staging / TOKENIZER_CONFIG_FILE).write_text(json.dumps(hf_config, indent=2), encoding="utf-8")

    @classmethod
    def from_pretrained(cls, directory: str | Path, name: str = TOKENIZER_FILE) -> Self:
        """Loads the file `name` in `directory`, or else an older checkpoint's vocabulary, and their side files.

        Raises:
            FileNotFoundError: `directory` has no tokenizer.
            ModuleNotFoundError: It has only a SentencePiece model, and the packages that convert one are missing.
            ValueError: The files are corrupt.
        """
        saved = subword_files.read_tokenizer(Path(directory), name)
        try:
            return cls(*saved)
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(f"{directory}: the tokenizer is corrupt: {error}") from error


class TranslationTokenizer(SubwordTokenizer):
    """Encodes with the vocabulary of `source`, and decodes with that of `target`."""

    def __init__(self, source: SubwordTokenizer, target: SubwordTokenizer) -> None:
        super().__init__(source.backend_tokenizer)
        self.target, self.unknown_id = target, target.unknown_id

    def __str__(self) -> str:
        return super().__str__() + str(self.target)

    def get_vocabularies(self) -> list[dict[str, int] | str]:
        return super().get_vocabularies() + self.target.get_vocabularies()

    def decode(self, ids: Sequence[int], source: SubwordEncoding | None = None) -> str:
        return self.target.decode(ids)

    def save_pretrained(self, directory: str | Path, name: str = SOURCE_TOKENIZER_FILE) -> None:
        super().save_pretrained(directory, name)
        self.target.save_pretrained(directory)


def clean_decoded_text(text: str, *, is_wordpiece: bool = False, is_byte_level: bool = False) -> str:
    """Removes surrounding whitespace, a character that a length limit has cut, and WordPiece's spaces in Chinese."""
    # Byte-level decoding gives one U+FFFD for a cut character, and SentencePiece's byte fallback one for each byte.
    text = re.sub("(?<!\ufffd)\ufffd" + ("" if is_byte_level else "+") + r"\Z", "", text).strip()
    return _CJK_SPACES.sub("", text) if is_wordpiece and _HAN_OR_KANA.search(text) else text


def _find_special_ids(pipeline: Tokenizer) -> SpecialIds:
    probe = pipeline.encode("a")
    text_indices = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    if not text_indices or text_indices[-1] == len(probe.ids) - 1:
        raise ValueError("the tokenizer must encode a text as its tokens followed by an EOS token")
    return tuple(probe.ids[: text_indices[0]]), tuple(probe.ids[text_indices[-1] + 1 :])


def _build_encoder(pipeline: Tokenizer, hf_config: dict[str, Any]) -> Tokenizer:
    """Returns `pipeline`, or a copy that matches its added special tokens in a text, but still no control token.

    The library matches either all special tokens or none, so the copy marks the added ones as ordinary.
    """
    literal_tokens = subword_files.get_control_tokens(hf_config)
    special_tokens = {token.content for token in pipeline.get_added_tokens_decoder().values() if token.special}
    if special_tokens <= literal_tokens or hf_config.get("split_special_tokens"):
        return pipeline
    fields = json.loads(pipeline.to_str())
    for token in fields["added_tokens"]:
        token["special"] &= token["content"] in literal_tokens
    if subword_files.is_bart_class(pipeline, hf_config):  # transformers frames a text with these, not BOS and EOS
        for role in {"cls", "sep"} & fields["post_processor"].keys():
            if (text := subword_files.get_token_text(hf_config.get(f"{role}_token"))) in special_tokens:
                fields["post_processor"][role] = [text, pipeline.token_to_id(text)]
    encoder = Tokenizer.from_str(json.dumps(fields))
    encoder.encode_special_tokens = True
    return encoder
