"""Restores the casing and spacing of normalized words, from the source text and statistics of the training targets."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Self

from summ_ops.recipes.tokenization.spacing import learn_spacing, predict_spaces
from summ_ops.recipes.tokenization.word_splitting import SplitText

_START = ""
_SENTENCE_BREAKS = frozenset([_START, ".", "!", "?", ":"])
_MIN_TITLE_WORD_LENGTH = 5  # shorter words, such as "of" and "with", are lowercase even in title case


@dataclass
class Detokenizer:
    """The casing and spacing conventions of the training targets. The field names are the keys of spelling.json."""

    title_case: bool = False
    forms: dict[str, str] = field(default_factory=dict)  # normalized word -> its preferred casing inside a sentence
    capital_after: list[str] = field(default_factory=list)  # sentence breaks that a capital follows; "" is the start
    spaced: dict[str, bool] = field(default_factory=dict)  # boundary type -> whether it has a space
    spacing_exceptions: dict[str, bool] = field(default_factory=dict)  # a context's hash -> whether it has a space

    def __post_init__(self) -> None:
        texts = [*self.forms.values(), *self.spaced.keys(), *self.spacing_exceptions.keys()]
        if not isinstance(self.capital_after, list) or not all(text and isinstance(text, str) for text in texts):
            raise TypeError("forms and spaced must hold non-empty strings, and capital_after must be a list")

    @classmethod
    def from_targets(cls, targets: Iterable[SplitText], vocabulary: Container[str]) -> Self:
        """Iterates `targets` several times."""
        spaced, spacing_exceptions = learn_spacing(targets)
        is_title = bytearray(map(_is_title_case, targets))
        title_case = 2 * sum(is_title) > len(is_title)

        form_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        capital_votes: Counter[str] = Counter()
        # In a title-case corpus, the targets in other styles would only add noise.
        for target in compress(targets, is_title) if title_case else targets:
            for previous, word, (start, end) in zip(
                [_START, *target.words], target.words, target.offsets, strict=False
            ):
                form = target.text[start:end]
                if previous in _SENTENCE_BREAKS:
                    capital_votes[previous] += form[0].isupper() - form[0].islower()
                elif word in vocabulary:
                    form_counts[word][form] += 1

        return cls(
            title_case=title_case,
            forms={word: counts.most_common(1)[0][0] for word, counts in form_counts.items()},
            capital_after=sorted(mark for mark, votes in capital_votes.items() if votes > 0),
            spaced=spaced,
            spacing_exceptions=spacing_exceptions,
        )

    def restore_words(self, words: Sequence[str], source: SplitText) -> list[tuple[str, str]]:
        """Returns the preceding whitespace and the surface form of each normalized word generated from `source`."""
        positions = _align_words(words, source)
        spaces = [" " * has_space for has_space in predict_spaces(words, self.spaced, self.spacing_exceptions)]
        restored = []
        for index, (word, position) in enumerate(zip(words, positions, strict=True)):
            space, form = spaces[index], self._restore_case(word, source, position, _get_previous_word(words, index))
            if index and position and positions[index - 1] == position - 1:
                # Inside a copied span, the source's whitespace is retained, except for line breaks.
                source_space = source.get_preceding_whitespace(position)
                space = space if "\n" in source_space or "\r" in source_space else source_space
                form = form if self.title_case else source.get_surface_form(position)
            restored.append((space, form))
        return restored

    def _restore_case(self, word: str, source: SplitText, position: int | None, previous: str) -> str:
        preferred_casing = self.forms.get(word)
        if position is None:
            form = preferred_casing or (_capitalize_word(word) if self.title_case else word)
        else:
            form = source.get_surface_form(position)
            if self.title_case and form.islower():
                form = form if preferred_casing and preferred_casing.islower() else _capitalize_word(form)
            elif preferred_casing == form.lower() and form == _capitalize_word(preferred_casing):
                # A capital at the start of a source sentence ("The") is positional; elsewhere ("Apple") it is a name.
                starts_sentence = _get_previous_word(source.words, position) in _SENTENCE_BREAKS
                form = preferred_casing if starts_sentence and previous not in _SENTENCE_BREAKS else form
        return _capitalize_word(form) if previous in self.capital_after and form.islower() else form


def _get_previous_word(words: Sequence[str], position: int) -> str:
    return words[position - 1] if position else _START


def _capitalize_word(word: str) -> str:
    # A single Greek letter is a mathematical symbol, whose capital has another meaning.
    return word if len(word) == 1 and "α" <= word <= "ω" else word[0].title() + word[1:]


def _is_title_case(target: SplitText) -> bool:
    """Whether over three quarters of the long words after the first are capitalized."""
    positions = (i for i in range(1, len(target.words)) if len(target.words[i]) >= _MIN_TITLE_WORD_LENGTH)
    initials = [target.get_surface_form(position)[0] for position in positions]
    return sum(initial.isupper() - 3 * initial.islower() for initial in initials) > 0


def _align_words(words: Sequence[str], source: SplitText) -> list[int | None]:
    """Returns each word's position in the source, or None, greedily matching the longest span from left to right."""
    positions = defaultdict(list)
    for position, word in enumerate(source.words):
        positions[word].append(position)

    def score_match(start: int) -> tuple[int, bool]:
        length, max_length = 1, min(len(words) - len(aligned), len(source.words) - start)
        while length < max_length and source.words[start + length] == words[len(aligned) + length]:
            length += 1
        # Ties prefer a word inside a sentence, whose casing is not positional.
        return length, _get_previous_word(source.words, start) not in _SENTENCE_BREAKS

    aligned: list[int | None] = []
    while len(aligned) < len(words):
        if starts := positions.get(words[len(aligned)]):
            start = max(starts, key=score_match)
            aligned += range(start, start + score_match(start)[0])
        else:
            aligned.append(None)
    return aligned
