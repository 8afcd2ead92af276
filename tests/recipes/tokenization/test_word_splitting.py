"""The fast path for simple Latin text finds the same words as the tokenizers library."""

from hypothesis import given, settings
from hypothesis import strategies as st

from summ_ops.recipes.tokenization import word_splitting

FAST_PATH = [
    character for character in map(chr, range(0x2100)) if not word_splitting._SLOW_PATH_CHARACTER.match(character)
]
FRAGMENTS = [
    "a",
    "The",
    "'s",
    "’T",
    "'LL",
    "re",
    "7",
    "7,9",
    ".",
    "_",
    " ",
    "\r\n",
    "é",
    "中",
    "\u0301",
    "İ",
    "²",
    "\x1c",
]
LIBRARY = word_splitting.build_word_level_tokenizer({word_splitting.UNKNOWN: 0})


def assert_matches_library(texts):
    for text, actual, without_offsets in zip(
        texts, word_splitting.split_words(texts), word_splitting.split_words(texts, offsets=False), strict=True
    ):
        expected = LIBRARY.pre_tokenizer.pre_tokenize_str(text)
        assert actual.offsets == [span for _, span in expected]
        assert actual.words == without_offsets.words == [LIBRARY.normalizer.normalize_str(word) for word, _ in expected]


def test_every_fast_path_character_in_every_context():
    assert {*"aZ7é’—€ł"} < {*FAST_PATH}
    templates = ["{0}", "{0}{0}", "a{0}b", "1{0}2", "1.2{0}", "{0}'s", "a{0}s", "a'{0}", "a's{0}", "a'{0}e", "! {0} !"]
    assert_matches_library([template.format(character) for character in FAST_PATH for template in templates])


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from(FRAGMENTS) | st.sampled_from(FAST_PATH), max_size=10).map("".join), max_size=4)
)
def test_arbitrary_texts(texts):
    assert_matches_library(texts)


def test_batches_are_bounded_by_text_and_character_count():
    assert list(map(len, word_splitting.batch_texts([""] * 600))) == [512, 88]
    assert list(map(len, word_splitting.batch_texts(["a" * 600_000] * 5))) == [2, 2, 1]
