import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer

from summ_ops.recipes.evaluation.rouge import (
    METRICS,
    RougeTokenizer,
    compute_rouge,
    detect_word_mode,
    format_sentence_lines,
)

FRAGMENTS = st.sampled_from(["Running", "studies", "it's", "7,999", "U.S.", "a_b", " ", "-"]) | st.text(
    st.characters(codec="ascii"), max_size=5
)


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.lists(FRAGMENTS).map("".join))
def test_ascii_tokens_match_rouge_score(text):
    expected = DefaultTokenizer(use_stemmer=True).tokenize(text)
    assert RougeTokenizer().tokenize(text) == expected
    assert RougeTokenizer().tokenize(text + " я") == [*expected, "я"]


def test_chinese_is_scored_by_character():
    scores = compute_rouge(["北京今天下雨"], ["北京明天下雨"])
    assert list(scores.values()) == pytest.approx([250 / 3, 60, 250 / 3, 250 / 3])


def test_unicode_mode_retains_other_scripts():
    tokens = RougeTokenizer().tokenize("Привет, हिन्दी! Cafe\u0301 ＧＰＵ’s ❤️。")
    assert tokens == ["привет", "हिन्दी", "café", "gpu", "s"]


@pytest.mark.parametrize(
    ("first", "second", "separator"),
    [("cats sleep.", "dogs bark.", " "), ("猫睡。", "狗叫！", ""), ("a b", "c d", "\n")],
)
def test_lsum_ignores_the_order_of_sentences(first, second, separator):
    scores = compute_rouge([first + separator + second], [second + separator + first])
    assert (scores["rougeL"], scores["rougeLsum"]) == (50, 100)


def test_empty_prediction_scores_zero():
    assert compute_rouge(["", "cats sleeping"], ["dogs", "cat sleeps"])["rouge1"] == 50


def test_mostly_ascii_english_matches_rouge_score():
    references = ["the talks ended late .\nboth sides were pleased ."] * 30 + ["nuñez wins . fans cheer him"]
    predictions = ["talks ended .\nboth sides left late ."] * 30 + ["fans cheer him ! nuñez wins 2½ games"]
    scores = list(map(RougeScorer(METRICS, use_stemmer=True).score, references, predictions))
    expected = {metric: 100 * sum(row[metric].fmeasure for row in scores) / 31 for metric in METRICS}
    assert compute_rouge(predictions, references) == pytest.approx(expected, abs=1e-12)
    assert compute_rouge(predictions, references, RougeTokenizer("unicode"))["rouge2"] != pytest.approx(
        expected["rouge2"]
    )
    assert compute_rouge(predictions, references, sentence_mode="punctuation")["rougeLsum"] != pytest.approx(
        expected["rougeLsum"]
    )


@pytest.mark.parametrize(
    ("prediction", "reference"),
    [("le thé froid", "le thym glacé"), ("кот спит дома", "пёс спит тут"), ("बिल्ली सो गई", "कुत्ता सो गया")],
)
def test_other_languages_are_scored_by_whole_words(prediction, reference):
    assert compute_rouge([prediction], [reference])["rouge1"] == pytest.approx(100 / 3)


def test_one_non_latin_reference_selects_unicode_mode():
    english = ["one two three four five"] * 100
    assert (detect_word_mode([*english, "a café here"]), detect_word_mode([*english, "北京"])) == ("ascii", "unicode")


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. J. Smith paid 3.5 in the u.s. today.", "Why?", "we left ."],
        ["बिल्ली सो गई।", "هل نام؟", "Он спит."],
    ],
)
def test_sentences_split_at_terminators_but_not_abbreviations(sentences):
    assert format_sentence_lines([" ".join(sentences)]) == ["\n".join(sentences)]


def test_chinese_splits_at_ascii_terminators():
    assert format_sentence_lines(["甲来了.乙走了。1.丙呢?丁到3.5了"]) == ["甲来了.\n乙走了。\n1.丙呢?\n丁到3.5了"]
