"""The word-level tokenizer of the copy models."""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from summ_ops.io.atomic import update_directory_atomically
from summ_ops.recipes.tokenization.base import TextTokenizer
from summ_ops.recipes.tokenization.detokenizer import Detokenizer
from summ_ops.recipes.tokenization.word_splitting import UNKNOWN, SplitText, build_word_level_tokenizer, split_words

# "<" and ">" are always separate words, so no text encodes to one of these.
SPECIAL_TOKENS = (UNKNOWN, "<pad>", "<s>", "</s>")
UNK_ID, PAD_ID, START_ID, END_ID = range(len(SPECIAL_TOKENS))
MAX_COUNTED_WORDS = 2_000_000  # beyond this, the rarer half of the counts is dropped to bound memory


@dataclass(frozen=True)
class WordEncoding(SplitText):
    """A source with its ids. Id `len(tokenizer) + i` denotes `extra_words[i]`, for this source only."""

    ids: list[int]
    extra_words: list[str]


class CopyTokenizer(TextTokenizer[WordEncoding]):
    """Maps words to ids case-insensitively, and restores casing and spacing when decoding.

    An out-of-vocabulary source word gets an extended id, or UNK if a method is called with `copies=False`.
    """

    unknown_id = UNK_ID

    def __init__(self, words: Iterable[str], detokenizer: Detokenizer | None = None) -> None:
        self.words = list(dict.fromkeys([*SPECIAL_TOKENS, *words]))
        self.ids = {word: index for index, word in enumerate(self.words)}
        self.detokenizer = detokenizer or Detokenizer()

    def __len__(self) -> int:
        return len(self.words)

    def __str__(self) -> str:
        return json.dumps(self.words)

    @classmethod
    def learn(
        cls, sources: Iterable[Sequence[str]], targets: Iterable[SplitText], *, vocab_size: int, min_documents: int
    ) -> Self:
        """Selects the words of highest document frequency, from normalized `sources` and their `targets`.

        Document frequency excludes a name that one document repeats, so that the model learns to copy it.
        `targets` is iterated several times.
        """
        frequencies: Counter[str] = Counter()
        max_size = max(MAX_COUNTED_WORDS, 8 * vocab_size)
        for source, target in zip(sources, targets, strict=True):
            frequencies.update({*source, *target.words})
            if len(frequencies) > max_size:
                frequencies = Counter(dict(frequencies.most_common(max_size // 2)))
        common = [word for word, count in frequencies.items() if count >= min_documents]
        words = sorted(common, key=lambda word: (-frequencies[word], word))[: vocab_size - len(SPECIAL_TOKENS)]
        return cls(words, Detokenizer.from_targets(targets, set(words)))

    def encode(self, texts: Sequence[str], *, copies: bool = True) -> list[WordEncoding]:
        return [
            WordEncoding(
                source.text, source.words, source.offsets, *self.encode_source_words(source.words, copies=copies)
            )
            for source in split_words(texts)
        ]

    def get_token_spans(self, source: WordEncoding) -> list[tuple[int, int]]:
        return source.offsets

    def slice_encoding(self, source: WordEncoding, start: int, end: int) -> WordEncoding:
        """Renumbers the extended ids for the words from `start` to `end`."""
        words = source.words[start:end]
        return WordEncoding(source.text, words, source.offsets[start:end], *self.encode_source_words(words))

    def append_knowledge(self, sources: Sequence[WordEncoding], knowledge: Sequence[str]) -> list[WordEncoding]:
        """Concatenates each source and its knowledge text, with one numbering of extended ids for both."""
        joined = []
        for first, second in zip(sources, split_words(knowledge), strict=True):
            shift, words = len(first.text) + 1, first.words + second.words
            offsets = first.offsets + [(start + shift, end + shift) for start, end in second.offsets]
            joined.append(
                WordEncoding(f"{first.text}\n{second.text}", words, offsets, *self.encode_source_words(words))
            )
        return joined

    def encode_source_words(self, words: Sequence[str], *, copies: bool = True) -> tuple[list[int], list[str]]:
        """Returns the ids of normalized `words`, and the words that the extended ids denote."""
        extra_words = list(dict.fromkeys(itertools.filterfalse(self.ids.__contains__, words))) if copies else []
        return self.encode_target_words(words, extra_words), extra_words

    def encode_target_words(self, words: Sequence[str], extra_words: Sequence[str]) -> list[int]:
        """Returns the ids of normalized `words`, with UNK for those in neither the vocabulary nor `extra_words`."""
        extended = {word: index for index, word in enumerate(extra_words, start=len(self))}
        return list(map(self.ids.get, words, map(extended.get, words, itertools.repeat(UNK_ID))))

    def decode(self, ids: Iterable[int], source: WordEncoding) -> str:
        """Returns the text of `ids` up to the first end token, resolving extended ids in `source`."""
        words = []
        for index in ids:
            if index == END_ID:
                break
            if not 0 <= index < len(self) + len(source.extra_words):
                raise ValueError(f"id {index} is neither in the vocabulary nor one of this source's extended ids")
            if index not in (PAD_ID, START_ID):
                words.append(self.words[index] if index < len(self) else source.extra_words[index - len(self)])
        return "".join(space + form for space, form in self.detokenizer.restore_words(words, source))

    def save_pretrained(self, directory: str | Path) -> None:
        conventions = json.dumps(asdict(self.detokenizer), ensure_ascii=False)
        with update_directory_atomically(Path(directory), commit_file="tokenizer.json") as staging:
            (staging / "tokenizer.json").write_text(build_word_level_tokenizer(self.ids).to_str(), encoding="utf-8")
            (staging / "spelling.json").write_text(conventions, encoding="utf-8")

    @classmethod
    def from_pretrained(cls, directory: str | Path) -> Self:
        directory = Path(directory)
        try:
            ids = json.loads((directory / "tokenizer.json").read_bytes())["model"]["vocab"]
            detokenizer = Detokenizer(**json.loads((directory / "spelling.json").read_bytes()))
            tokenizer = cls(sorted(ids, key=ids.get), detokenizer)
        except FileNotFoundError as error:
            name = Path(error.filename).name
            raise FileNotFoundError(f"{directory} has no {name}; save the model's tokenizer there too") from error
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{directory}: tokenizer.json or spelling.json is corrupt: {error}") from error
        if tokenizer.ids != ids:
            raise ValueError(f"{directory}: tokenizer.json was not written by summ-ops")
        return tokenizer
