import pytest

from summ_ops.recipes.evaluation.comparison import compare_summaries, extract_lead

SOURCE = "Cats sleep. Dogs bark\nat night. Birds sing. Fish swim."


def test_repetition_and_novelty_count_ngrams():
    scores = compare_summaries(["a b c", "ab x"], ["a b a b", "b"], ["a b c", "y"])
    assert [scores[f"repeated{n}"] for n in (1, 2, 3, 4)] == pytest.approx([40, 100 / 3, 0, 0])
    assert [scores[f"novel{n}"] for n in (1, 2, 3, 4)] == pytest.approx([20, 100 / 3, 100, 100])
    assert (scores["words"], scores["references"]["novel1"], scores["references"]["novel4"]) == (2.5, 25, None)
    assert scores["lead"]["novel1"] == 0


@pytest.mark.parametrize(
    ("reference", "count"),
    [
        ("Cats sleep", 1),
        ("cats sleep\ndogs bark at night\nbirds sing", 3),
        ("Cats sleep. Dogs bark at night.", 2),
    ],
)
def test_lead_length_is_the_reference_sentence_count(reference, count):
    scores = compare_summaries([SOURCE], [""], [reference])
    assert (scores["settings"]["lead"], scores["lead"]["rougeLsum"], scores["rouge1"]) == (count, 100, 0)


def test_lead_uses_lines_without_sentence_terminators():
    assert (extract_lead("A: yes\n\nB: no", 1), extract_lead("A: yes\nB: no\nC: so", 2)) == ("A: yes", "A: yes\nB: no")
    assert extract_lead("", 1) == ""


def test_sentence_mode_is_detected_per_column():
    scores = compare_summaries([], ["dogs bark. cats sleep."], ["cats sleep.\ndogs bark."])
    assert scores["settings"]["sentences"] == {"predictions": "punctuation", "references": "lines"}
    assert scores["rougeLsum"] == 100
