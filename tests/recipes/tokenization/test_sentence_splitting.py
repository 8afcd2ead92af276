import itertools
import re

import pytest
import sentencex
from hypothesis import given, settings
from hypothesis import strategies as st

from summ_ops.recipes.tokenization.sentence_splitting import find_chunk_ranges, split_sentences


def split_chunks(text, max_tokens, token=r"\w+|\S"):
    offsets = [match.span() for match in re.finditer(token, text)]
    return [
        text[offsets[start][0] : offsets[end - 1][1]] for start, end in find_chunk_ranges(text, offsets, max_tokens)
    ]


def test_chunks_end_at_sentences_and_are_balanced():
    assert split_chunks("One two. Three four! Five six? Seven.", 10) == ["One two. Three four!", "Five six? Seven."]
    assert split_chunks("甲来了。乙走了！丙呢？丁也走了。", 9, r"\S") == ["甲来了。乙走了！", "丙呢？丁也走了。"]
    assert split_chunks("A: yes we can\nB: no we cannot do", 8) == ["A: yes we can", "B: no we cannot do"]


def test_blank_line_may_contain_whitespace():
    assert list(split_sentences("A heading \r\n \t\r\nand its\n text")) == ["A heading", "and its text"]
    assert split_chunks("one two \n \nthree\nfour five six", 4) == ["one two", "three\nfour five six"]


def test_title_or_initial_does_not_end_sentence():
    assert split_chunks("We met her. Then Dr. J. Smith left us all", 10) == [
        "We met her.",
        "Then Dr. J. Smith left us all",
    ]


def test_lowercase_text_splits_at_terminators():
    assert split_chunks("we met her . then he left us all alone", 8) == ["we met her .", "then he left us all alone"]


def test_boundaries_fall_back_to_words_and_characters():
    assert split_chunks("abc def gh", 5, r"\S") == ["abc", "def gh"]
    assert list(find_chunk_ranges("𠮷野", [(0, 1)] * 4 + [(1, 2)] * 2, 5)) == [(0, 4), (4, 6)]


@settings(derandomize=True, deadline=None)
@given(st.text("ab A.\n。", min_size=1, max_size=200), st.integers(1, 40))
def test_chunks_partition_the_tokens(text, max_tokens):
    ranges = list(find_chunk_ranges(text, [(i, i + 1) for i in range(len(text))], max_tokens))
    assert list(itertools.chain.from_iterable(itertools.starmap(range, ranges))) == list(range(len(text)))
    assert all(0 < end - start <= max_tokens for start, end in ranges)


def test_line_break_does_not_end_sentence():
    assert split_chunks("One two three. Four\nfive six seven.", 6) == ["One two three.", "Four\nfive six seven."]


def test_run_of_periods_takes_linear_time():
    assert len(split_chunks("x" + "." * 200_000 + "y", 150_000)) == 2  # quadratic matching would take hours


@pytest.mark.parametrize(
    "sentences",
    [
        ["Acme Inc. opens on Jan. 5 in Oslo.", "It hires."],
        ['"Stop!" he said.', "It was 3.5 km, e.g. in the U.S. Army."],
        ["acme inc. 's shop opens on jan. 5 .", "`` it hires .", "we 're glad . ''", "he 's right ."],
        ["甲来了。", "44人走了！", "丙呢？"],
    ],
)
def test_sentences_do_not_depend_on_the_window_edges(sentences):
    separator = " " * sentences[0].isascii()
    assert list(split_sentences(separator.join(sentences * 300))) == sentences * 300


@pytest.mark.parametrize("space", ["\xa0", "\u2028", "\u3000"])
def test_whitespace_of_several_bytes(space):
    assert list(split_sentences(f"We met Ann{space}J. Smith.{space}She left.")) == ["We met Ann J. Smith.", "She left."]


def test_library_receives_bounded_windows(monkeypatch):
    lengths, get_boundaries = [], sentencex.get_sentence_boundaries

    def record_length(language, text):
        lengths.append(len(text))
        return get_boundaries(language, text)

    monkeypatch.setattr(sentencex, "get_sentence_boundaries", record_length)
    text = "甲来了。" * 2_000 + "乙" * 20_000 + "。丙。"
    assert len(list(split_sentences(text))) == 2_002
    assert max(lengths) <= 2_048
    assert sum(lengths) < 3 * len(text)
