"""Generation options, with the names and semantics of transformers."""

import dataclasses
import math
import reprlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from summ_ops.decoding.trainer_attributes import TrainerAttributes

# Scores are float32, whose maximum is 3e38. With a scale factor above 1e30, a score could become 0, -inf or NaN.
_MAX_EXPONENT = 30
_MAX_COUNT = 65_536
SAMPLING_OPTIONS = ("temperature", "top_k", "top_p")
# By the name in transformers, under which `TrainerAttributes` exposes the id of the model.
_FIELD_NAMES = {"eos_token_id": "eos_token_ids", "pad_token_id": "output_pad_token_id"}
# These are saved only if they differ from their defaults.
_OPTIONAL_OPTIONS = (
    "coverage_penalty",
    "repetition_penalty",
    "encoder_no_repeat_ngram_size",
    "bad_words_ids",
    "sequence_bias",
)


@dataclasses.dataclass(kw_only=True, slots=True)
class GenerationConfig(TrainerAttributes):
    """The options of greedy search, beam search and sampling.

    Attributes:
        num_beams: The number of hypotheses per source, at most 65,536. 1 is greedy search.
        max_new_tokens: The maximum number of generated tokens, including the end token.
        min_new_tokens: The end token is banned until this many tokens have been generated.
        length_penalty: A finished hypothesis scores `log_probability / length ** length_penalty`.
        no_repeat_ngram_size: No n-gram of this size occurs twice in a hypothesis. 0 allows repetition.
        suppress_tokens: Vocabulary ids that are never generated.
        early_stopping: When to stop a source that has `num_beams` finished hypotheses. True stops immediately. False
            stops when its best active beam, scored at its current length, is no better than any of them. "never"
            stops when that beam could not be better at any length.
        num_return_sequences: The number of results per source: the top beams in order or, when sampling with one
            beam, independent samples.
        forced_bos_token_id: The token that follows the start token. It adds 0 to the score.
        forced_eos_token_id: The token that ends a hypothesis at `max_new_tokens`. It adds 0 to the score.
        coverage_penalty: The score that a hypothesis loses per unit of coverage above 1 at a source position.
        do_sample: Whether to sample the candidates instead of selecting the highest-scoring ones.
        temperature: Divides the log-probabilities before sampling.
        top_k: Sampling is restricted to this many most probable tokens. 0 means no limit.
        top_p: Sampling is restricted to the smallest set of most probable tokens with this total probability.
        repetition_penalty: For each token that the hypothesis contains, multiplies a negative score and divides a
            positive one. The score is the logit with one beam, and otherwise, or if the model copies, the
            log-probability.
        encoder_no_repeat_ngram_size: No n-gram of this size from the source is generated. 0 allows them all.
        bad_words_ids: Token sequences that are never generated.
        sequence_bias: Pairs of a token sequence and a bias, or a dict of them. The bias is added to the score of the
            token that would complete the sequence, before `repetition_penalty` applies.
        eos_token_ids: The tokens that end a sequence, if not the model's. `replace` also takes `eos_token_id`.
        output_pad_token_id: The token that pads the output, if not the model's. `replace` also takes `pad_token_id`.
        decoder_start_token_id: The first token of each sequence. Defaults to the model's.

    Raises:
        ValueError: An option has the wrong type, is out of range or conflicts with another. The message names it.
    """

    num_beams: int = 4
    max_new_tokens: int = 100
    min_new_tokens: int = 0
    length_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    suppress_tokens: Sequence[int] = ()
    early_stopping: bool | Literal["never"] = False
    num_return_sequences: int = 1
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None
    coverage_penalty: float = 0.0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    encoder_no_repeat_ngram_size: int = 0
    bad_words_ids: Sequence[Sequence[int]] = ()
    sequence_bias: Sequence[tuple[Sequence[int], float]] | Mapping[tuple[int, ...], float] = ()
    eos_token_ids: Sequence[int] | None = None
    output_pad_token_id: int | None = None
    decoder_start_token_id: int | None = None

    def __post_init__(self) -> None:
        for name in ("num_beams", "max_new_tokens", "num_return_sequences"):
            self._check_option(name, _is_count(getattr(self, name), minimum=1), "a positive integer")
        for name in ("min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "top_k"):
            self._check_option(name, _is_count(getattr(self, name)), "a non-negative integer")
        for name in ("num_beams", "num_return_sequences", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"):
            self._check_option(name, getattr(self, name) <= _MAX_COUNT, f"at most {_MAX_COUNT:,}")
        self._check_option("max_new_tokens", self.max_new_tokens <= sys.maxsize, f"at most {sys.maxsize:,}")
        self._check_option(
            "min_new_tokens",
            self.min_new_tokens <= self.max_new_tokens,
            f"at most max_new_tokens ({self.max_new_tokens})",
        )
        self._check_option("do_sample", isinstance(self.do_sample, bool), "True or False")
        self._check_option(
            "num_return_sequences",
            self.num_return_sequences <= self.num_beams or self.samples_independently,
            f"at most num_beams ({self.num_beams})",
        )
        for name in ("length_penalty", "coverage_penalty", "temperature", "top_p", "repetition_penalty"):
            self._check_option(name, _is_number(getattr(self, name)), "a finite number")
        self._check_option("coverage_penalty", self.coverage_penalty >= 0, "at least 0")
        self._check_option("temperature", self.temperature > 0, "above 0")
        self._check_option(
            "repetition_penalty", self.repetition_penalty >= 10.0**-_MAX_EXPONENT, f"at least 1e-{_MAX_EXPONENT}"
        )
        for name in ("coverage_penalty", "temperature", "repetition_penalty"):
            self._check_option(name, getattr(self, name) <= 10.0**_MAX_EXPONENT, f"at most 1e{_MAX_EXPONENT}")
        self._check_option("top_p", 0 < self.top_p <= 1, "above 0 and at most 1")
        self._check_option(
            "length_penalty",
            abs(self.length_penalty) * math.log10(self.max_new_tokens) <= _MAX_EXPONENT,
            f"near enough to 0 that max_new_tokens ** |length_penalty| is at most 1e{_MAX_EXPONENT}",
        )
        self._check_option(
            "early_stopping",
            isinstance(self.early_stopping, bool) or self.early_stopping == "never",
            "True, False or 'never'",
        )
        self._normalize_token_options()

    def _normalize_token_options(self) -> None:
        """Validates the options that hold token ids, and converts their lists to tuples."""
        self._check_option(
            "suppress_tokens",
            isinstance(self.suppress_tokens, Sequence) and all(map(_is_count, self.suppress_tokens)),
            "a list of token ids",
        )
        self.suppress_tokens = tuple(self.suppress_tokens)
        for name in ("forced_bos_token_id", "forced_eos_token_id", "output_pad_token_id", "decoder_start_token_id"):
            token = getattr(self, name)
            self._check_option(name, token is None or _is_count(token), "a token id or None")
            if name.startswith("forced"):
                self._check_option(name, token not in self.suppress_tokens, "a token that is not in suppress_tokens")
        if self.eos_token_ids is not None:
            eos_ids: Any = [self.eos_token_ids] if _is_count(self.eos_token_ids) else self.eos_token_ids
            self._check_option("eos_token_ids", _is_token_sequence(eos_ids), "a token id, a non-empty list or None")
            self.eos_token_ids = tuple(eos_ids)

        words: Any = () if self.bad_words_ids is None else self.bad_words_ids
        is_valid = isinstance(words, list | tuple) and all(map(_is_token_sequence, words))
        self._check_option("bad_words_ids", is_valid, "a list of non-empty lists of token ids")
        self.bad_words_ids = tuple(map(tuple, words))
        pairs: Any = () if self.sequence_bias is None else self.sequence_bias
        pairs = list(pairs.items()) if isinstance(pairs, Mapping) else pairs
        self._check_option(
            "sequence_bias",
            isinstance(pairs, list | tuple) and all(map(_is_biased_sequence, pairs)),
            f"pairs of a non-empty list of token ids and a bias, which is -inf or within 1e{_MAX_EXPONENT} of 0",
        )
        self.sequence_bias = tuple({tuple(ids): float(bias) for ids, bias in pairs}.items())

    def get_eos_token_ids(self, default: int) -> tuple[int, ...]:
        """Returns the tokens that end a sequence: `eos_token_ids`, or else the model's token `default`."""
        return tuple(self.eos_token_ids or [default])

    def get_biased_sequences(self) -> dict[tuple[int, ...], float]:
        """Returns `sequence_bias` as a dict."""
        pairs = self.sequence_bias.items() if isinstance(self.sequence_bias, Mapping) else self.sequence_bias
        return {tuple(ids): bias for ids, bias in pairs}

    @property
    def samples_independently(self) -> bool:
        """Whether each returned sequence is an independent sample."""
        return self.do_sample and self.num_beams == 1

    def replace(self, /, **options: Any) -> Self:
        """Returns a copy with `options` updated. Raises ValueError for an unknown, invalid or ineffective option."""
        options = {_FIELD_NAMES.get(name, name): value for name, value in options.items()}
        field_names = [field.name for field in dataclasses.fields(self)]
        if unknown := sorted(options.keys() - field_names):
            raise ValueError(f"Unknown generation options {unknown}. The options are: {', '.join(field_names)}.")
        updated = dataclasses.replace(self, **options)
        for name in SAMPLING_OPTIONS:
            if not updated.do_sample and getattr(updated, name) != getattr(self, name):
                raise ValueError(f"{name} has no effect without do_sample=True.")
        return updated

    def apply_call_options(self, options: dict[str, Any], prompt_length: int) -> Self:
        """Returns a copy with the `options` of one `generate` call applied, and raises as `replace` does.

        `max_length` and `min_length` are also accepted, and include the `prompt_length` start tokens. If only one
        length bound is given, the other is adjusted so that the two do not conflict.
        """
        options = _convert_length_options(options, prompt_length)
        max_tokens, min_tokens = options.get("max_new_tokens"), options.get("min_new_tokens")
        if type(max_tokens) is int and min_tokens is None:
            options["min_new_tokens"] = max(min(self.min_new_tokens, max_tokens), 0)
        if type(min_tokens) is int and max_tokens is None:
            options["max_new_tokens"] = max(self.max_new_tokens, min_tokens)
        return self.replace(**options)

    def to_dict(self) -> dict[str, Any]:
        """Returns the options to save. Disabled options are omitted, because transformers rejects some of them."""
        options = dataclasses.asdict(self.replace())  # validates fields that were assigned after construction
        unused = [] if self.do_sample else ["do_sample", *SAMPLING_OPTIONS]
        for hf_name, name in _FIELD_NAMES.items():
            options[hf_name] = options.pop(name)
        defaults = GenerationConfig()
        unused += [name for name in _OPTIONAL_OPTIONS if options[name] == getattr(defaults, name)]
        return {name: value for name, value in options.items() if name not in unused and value is not None}

    def _check_option(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise ValueError(f"{name} must be {expected}, but is {reprlib.repr(getattr(self, name))}.")


def _convert_length_options(options: dict[str, Any], prompt_length: int) -> dict[str, Any]:
    """Converts `max_length` and `min_length` to `*_new_tokens`, which take precedence as in transformers."""
    options = dict(options)
    for bound, minimum in ("max", prompt_length + 1), ("min", 0):
        if (length := options.pop(f"{bound}_length", None)) is not None:
            if not _is_count(length, minimum):
                raise ValueError(f"{bound}_length must be an integer from {minimum} up, but is {length!r}.")
            options.setdefault(f"{bound}_new_tokens", max(length - prompt_length, 0))
    return options


def _is_count(value: object, minimum: int = 0) -> bool:
    return type(value) is int and value >= minimum


def _is_number(value: object) -> bool:
    return type(value) is not bool and isinstance(value, int | float) and abs(value) <= sys.float_info.max


def _is_token_sequence(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and all(map(_is_count, value))


def _is_biased_sequence(pair: object) -> bool:
    if not (isinstance(pair, list | tuple) and len(pair) == 2 and _is_token_sequence(pair[0])):
        return False
    return abs(pair[1]) <= 10.0**_MAX_EXPONENT if _is_number(pair[1]) else pair[1] == -math.inf
