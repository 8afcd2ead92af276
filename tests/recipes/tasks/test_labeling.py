"""BART's classification, tagging and span heads."""

import json
import random

import pytest
import torch

from summ_ops.models import BartClassifier, BartSpans
from summ_ops.recipes import Predictor
from summ_ops.recipes.checkpoint import load_checkpoint
from summ_ops.recipes.data.rows import Row
from summ_ops.recipes.evaluation import metrics
from summ_ops.recipes.inference.labeler import Labeler
from summ_ops.recipes.tasks.labeling import find_answer_spans
from summ_ops.recipes.tasks.registry import get_task
from tests.support.training_runs import ANIMALS, FILLER_WORDS


def test_an_answer_on_word_boundaries_is_preferred():
    assert find_answer_spans("In 1990 he was 19.", "19") == [(15, 17)]
    assert find_answer_spans("他住在北京市", "北京") == [(3, 5)]


def test_whitespace_is_never_an_answer(bart):
    model, tokenizer = load_checkpoint(bart)
    text, spans = "the \n\n cat", BartSpans.from_bart(model)
    (source,) = tokenizer.encode([text])
    logit_by_text = {"": 9.0, "cat": 1.0}
    logits = torch.tensor([logit_by_text.get(text[left:right].strip(), 0.0) for left, right in source.offsets])
    spans.compute_head_logits = lambda _, ids, mask: torch.nn.functional.pad(
        logits, (0, ids.shape[1] - len(logits))
    ).expand(1, 2, -1)
    (summary,) = Labeler(spans, tokenizer).summarize([{"source": text, "question": "which ?"}])
    assert summary.text == "cat"


def test_a_classifier_of_pairs_resumes_and_needs_its_second_text(bart, run_cli_checked, run_cli, write_jsonl, tmp_path):
    data = write_jsonl({"source": "the cat", "question": word, "target": word == "cat"} for word in ANIMALS)
    model = tmp_path / "m"
    run_cli_checked("train", bart, data, "--task", "classification", "--out", model, "--max-steps", 1)
    run_cli_checked("train", bart, data, "--out", model, "--resume", "--max-steps", 2)
    assert "no column 'question'" in run_cli("summarize", model, "--text", "the cat").stderr


def make_labeled_rows(task, count, seed=0):
    generator = random.Random(seed)
    for _ in range(count):
        words, animal = generator.choices(FILLER_WORDS, k=4), generator.choice(ANIMALS)
        words.insert(generator.randrange(1, 5), animal)
        target = {"classification": ANIMALS.index(animal), "tagging": ["B" if w == animal else "O" for w in words]}
        yield {"source": " ".join(words), "target": target.get(task, animal)} | (
            {"question": "which ?"} if task == "spans" else {}
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "metric"), [("classification", "accuracy"), ("tagging", "accuracy"), ("spans", "exact")]
)
def test_each_head_learns_its_task(task, metric, bart, run_cli_checked, write_jsonl, tmp_path):
    model, options = tmp_path / "m", ("--max-steps", 150, "--learning-rate", 0.005, "--batch-size", 16)
    run_cli_checked("train", bart, write_jsonl(make_labeled_rows(task, 300)), "--task", task, "--out", model, *options)
    result = run_cli_checked("evaluate", write_jsonl(make_labeled_rows(task, 40, seed=1)), "--model", model, "--json")
    assert json.loads(result.stdout)[metric] == 100

    long = " ".join(["the old red sat ."] * 400 + ["the big owl ran"])
    summary, empty = Predictor.from_pretrained(model).summarize(
        [{"source": text, "question": "which ?"} for text in (long, " ")]
    )
    assert summary.tokens_read > 2_000
    assert len(summary.text.split()) == len(long.split()) if task == "tagging" else summary.text
    assert empty.finish_reason == "empty"


@pytest.mark.parametrize(
    ("task", "row", "message"),
    [
        ("tagging", {"source": "a b c", "target": "O B"}, "line 1: the source has 3 words, but the target has 2 tags"),
        ("spans", {"source": "a b", "question": "?", "target": "c"}, "line 1: the answer 'c' is not in the source"),
        ("classification", {"source": "a b", "target": ["a", "b"]}, "must be a string"),
        ("spans", {"source": "a b", "target": "a"}, "no column 'question'"),
        ("classification", {"source": "a b", "target": True}, "every target is 'true'"),
    ],
)
def test_an_invalid_label_is_reported(task, row, message, bart, run_cli, write_jsonl, tmp_path):
    assert message in run_cli("train", bart, write_jsonl([row]), "--task", task, "--out", tmp_path / "m").stderr


def test_the_metrics_of_labels_and_translations():
    scores = metrics.compute_bleu(["a b c d e x"], ["a b c d e f"])
    assert scores == pytest.approx({"bleu": 100 * (5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** 0.25, "first4": 100, "last4": 75})
    assert metrics.compute_bleu(["北京今天下雨"], ["北京明天下雨"])["first4"] == 75
    assert metrics.compute_answer_scores(["The Cat!", "my dog"], ["the cat", "dog"]) == pytest.approx(
        {"exact": 50, "f1": 250 / 3}
    )
    assert metrics.compute_tag_accuracy(["O B", "O"], ["O O", "O B"]) == {"accuracy": 50}


def test_a_classifier_reads_its_question_in_any_letter_case():
    assert get_task(BartClassifier).read_second_text(Row("rows.csv", {"Source": "a", "Question": "b"}), None) == "b"
