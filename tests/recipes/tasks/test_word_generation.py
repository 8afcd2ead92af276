"""The models with a word vocabulary."""

import math
from dataclasses import replace

import pytest

from summ_ops.models import PointerGenerator, Seq2Seq, load_model
from summ_ops.recipes.data.pairs import Pairs
from summ_ops.recipes.demo.copying import generate_pairs
from summ_ops.recipes.tasks.dataset import TrainingDataset
from summ_ops.recipes.tasks.registry import get_task
from summ_ops.recipes.tasks.word_generation import SMALL_SETTINGS
from summ_ops.recipes.tokenization.word_tokenizer import END_ID, UNK_ID, CopyTokenizer
from tests.support.training_runs import ANIMALS, parse_output_rows, train_tiny_model

PAIRS = generate_pairs(30)


def test_copynet_trains_and_summarizes(run_cli_checked, write_jsonl, tmp_path):
    run_cli_checked(
        "train", "copynet", write_jsonl(PAIRS), "--out", tmp_path / "m", "--max-steps", 2, "--hidden-size", 8
    )
    assert len(parse_output_rows(run_cli_checked("summarize", tmp_path / "m", write_jsonl(PAIRS[:3])))) == 3


@pytest.mark.slow
def test_ms_pointer_copies_from_its_knowledge_and_reports_dropped_words(
    run_cli_checked, run_cli, write_jsonl, tmp_path
):
    def make_product_row(number):
        return {
            "source": f"soft warm {ANIMALS[number % 3]}",
            "brands": [f"Brand{number}X"],
            "target": f"Brand{number}X new {ANIMALS[number % 3]}",
        }

    model, data = tmp_path / "m", write_jsonl(map(make_product_row, range(60)))
    assert "no column 'knowledge'" in run_cli("train", "ms-pointer", data, "--out", model).stderr
    options = "--knowledge", "brands", "--max-steps", 60, "--hidden-size", 16, "--learning-rate", 0.03
    assert (
        "33.3% of the target words, in 60 rows, are in neither"
        in run_cli_checked("train", "ms-pointer", data, "--out", model, *options).stderr
    )
    results = parse_output_rows(
        run_cli_checked(
            "summarize",
            model,
            write_jsonl([make_product_row(100), make_product_row(101) | {"brands": None}]),
            "--knowledge",
            "brands",
        )
    )
    assert results[0]["summary"] == "Brand100X dog"
    assert set(results[1]["summary"].lower().split()) <= {"soft", "warm", "owl"}
    assert "no column 'knowledge'" in run_cli("summarize", model, data).stderr
    assert len(parse_output_rows(run_cli_checked("summarize", model, "--text", "soft warm cat"))) == 1


def test_truncation_is_logged_and_drops_the_eos_token(capsys, tmp_path):
    settings = replace(SMALL_SETTINGS, max_source_tokens=2, max_target_tokens=2)
    pairs = Pairs([("Zork beats Quux", "Zork Quux"), ("Zork", "Zork beats Zork")])
    arguments = TrainingDataset("Data", pairs, tmp_path, math.inf), None, CopyTokenizer(["beats"]), settings
    labels = [example.labels.tolist() for example in get_task(PointerGenerator).encode_examples(*arguments)]
    assert "truncated 1 source to 2 tokens and 1 target to 2" in capsys.readouterr().err
    assert labels == [[5, UNK_ID, END_ID], [5, 4]]
    assert next(get_task(Seq2Seq).encode_examples(*arguments)).labels.tolist() == [UNK_ID, UNK_ID, END_ID]


@pytest.mark.parametrize(("options", "expected_weight"), [({}, 0.1), ({"coverage_steps": 1}, 1.0)])
def test_only_a_coverage_phase_has_the_papers_loss_weight(tmp_path, options, expected_weight):
    train_tiny_model(tmp_path, **options)
    config = load_model(tmp_path).config
    assert (config.coverage, config.coverage_loss_weight) == (True, expected_weight)
