"""Several references, sentence tags, other scripts, answers, and the bound on the lead baseline."""

import json

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from summ_ops.recipes.evaluation.comparison import compare_summaries
from summ_ops.recipes.evaluation.metrics import compute_answer_scores, compute_bleu
from summ_ops.recipes.evaluation.rouge import METRICS, compute_rouge
from summ_ops.recipes.utils import size_limits

PREDICTION, REFERENCES = "the cats sleep all day", ["day all sleep cats the", "the cats sleep at night"]


def test_each_way_to_give_several_references_matches_score_multi(run_cli_checked, write_jsonl, tmp_path):
    scores = RougeScorer(METRICS, use_stemmer=True).score_multi(REFERENCES, PREDICTION)
    expected = {metric: 100 * scores[metric].fmeasure for metric in METRICS}
    row = {"source": "Cats sleep.", "guess": PREDICTION, "target": REFERENCES, "a": REFERENCES[0], "b": REFERENCES[1]}
    for name in "ab":
        (tmp_path / name).write_text(row[name])
    files = "--target-file", tmp_path / "a", "--target-file", tmp_path / "b"
    for options in (), ("--target", "a", "--target", "b"), files:
        result = run_cli_checked("evaluate", write_jsonl([row]), "--prediction", "guess", "--json", *options)
        assert {metric: json.loads(result.stdout)[metric] for metric in METRICS} == pytest.approx(expected, abs=1e-4)


def test_a_second_prediction_or_source_is_rejected(run_cli, write_jsonl):
    arguments = "evaluate", write_jsonl([("a", "b")]), "--prediction", "source"
    assert "--prediction can be given only once" in run_cli(*arguments, "--prediction=target").stderr
    assert "--source can be given only once" in run_cli(*arguments, "--source", "a", "--source", "b").stderr


@pytest.mark.parametrize(("metric", "name"), [("accuracy", "accuracy"), ("tags", "accuracy"), ("answers", "exact")])
def test_label_metrics_use_the_best_reference(run_cli_checked, write_jsonl, metric, name):
    rows = write_jsonl([{"guess": "x", "a": "x", "b": "y"}, {"guess": 7, "a": None, "b": 7}])
    options = "--prediction", "guess", "--target", "a", "--target", "b", "--metric", metric, "--json"
    assert json.loads(run_cli_checked("evaluate", rows, *options).stdout)[name] == 100


def test_bleu_matches_sacrebleu_with_a_varying_number_of_references():
    streams = [[REFERENCES[0], "dogs bark at the moon"], [REFERENCES[1], None]]
    expected = sacrebleu.corpus_bleu([PREDICTION, "dogs bark at the sun"], streams).score
    scores = compute_bleu([PREDICTION, "<t> dogs bark at the sun </t>"], [REFERENCES, streams[0][1]])
    assert (scores["bleu"], scores["first4"]) == (expected, 87.5)


@pytest.mark.parametrize(
    "template", ["<t> {} </t> <t> {} </t>", "<S> {} </S><s>{}</s>", "{}<q>{}", "{}<n>{}", "{} [X_SEP] {}"]
)
def test_sentence_tags_are_boundaries(template):
    text = template.format("cats sleep", "dogs bark")
    assert compute_rouge([text], [template.format("birds sing", "fish swim")])["rouge1"] == 0
    scores = compare_summaries([text], [text], [template.format("dogs bark", "cats sleep")], lead=1)
    assert (scores["rougeL"], scores["rougeLsum"], scores["words"], scores["lead"]["words"]) == (50, 100, 4, 2)


@pytest.mark.parametrize("words", ["кошки спят", "猫睡", "बिल्ली सो", "οι γάτες", "ねこ", "고양이 잔다"])
def test_other_scripts_count_against_english_references(words):
    scores = compare_summaries([], [f"cats sleep {words}"], ["cats sleep"])
    assert (scores["rouge1"], scores["settings"]["words"]) == (pytest.approx(200 / 3), "mixed")


def test_english_rows_keep_the_values_of_rouge_score_beside_other_scripts():
    prediction, reference = "Nuñez’s 2½ β-blockers — 5 μm", "nu ez s 2 blockers 5 m"
    assert RougeScorer(["rouge2"]).score(reference, prediction)["rouge2"].fmeasure == 1
    assert compute_rouge([prediction, "cats кошки"], [reference, "cats dogs"])["rouge2"] == 50


@pytest.mark.parametrize(
    ("prediction", "reference", "exact", "f1"),
    [
        ("an apple", "apple", 100, 100),
        ("U.S.", "US", 100, 100),
        ("$1,000", "1000", 100, 100),
        ("well-known", "well known", 0, 0),
        ("The red theater", ["blue", "a theater"], 0, 200 / 3),
        ("北京。", "北京市", 0, 80),
    ],
)
def test_answers_are_normalized_as_in_squad(prediction, reference, exact, f1):
    assert compute_answer_scores([prediction], [reference]) == pytest.approx({"exact": exact, "f1": f1})


def test_lead_of_an_unpunctuated_source_is_bounded(monkeypatch):
    arguments = ["so we talk " * 10_000], ["we talk"], ["we talk " * 5]
    assert compare_summaries(*arguments)["lead"]["words"] == 250
    monkeypatch.setattr(size_limits, "MAX_WORD_PAIRS", 1_000)
    scores = compare_summaries(*arguments)
    assert (scores["rouge1"], scores["lead"]["words"]) == (pytest.approx(100 / 3), 100)
