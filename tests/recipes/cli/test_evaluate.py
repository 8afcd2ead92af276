import importlib
import json
import re
import sys

import pytest

SOURCE = "Cats sleep. Dogs bark\nat night. Birds sing. Fish swim."


def test_scores_of_column_and_model(run_cli, write_jsonl, copying_model, unseen_pairs):
    rows = write_jsonl([{"target": "北京明天下雨", "guess": "北京今天下雨"}, {"target": "", "guess": "x"}])
    scores = json.loads(run_cli("evaluate", rows, "--prediction", "guess", "--json").stdout)
    expected = {"rouge1": 83.3333, "rouge2": 60, "rougeL": 83.3333, "rougeLsum": 83.3333, "rows": 1}
    assert {name: scores[name] for name in expected} == expected

    rows = write_jsonl(unseen_pairs[:2])
    assert re.search(r"rouge1 +100.00", run_cli("evaluate", rows, "--model", copying_model).stdout)
    short = run_cli("evaluate", rows, "--model", copying_model, "--max-new-tokens", 3)
    assert re.search(r"(?s)rouge1 +75.00.*Search: num_beams=4, .*max_new_tokens=3", short.stdout)


def test_missing_rouge_dependency_names_the_extra(run_cli, write_jsonl, monkeypatch):
    for name in ("comparison", "rouge"):
        module = importlib.import_module(f"summ_ops.recipes.evaluation.{name}")
        monkeypatch.delitem(sys.modules, module.__name__)
        monkeypatch.delattr(module.__name__)
    monkeypatch.setitem(sys.modules, "rouge_score.rouge_scorer", None)
    assert "train extra" in run_cli("evaluate", write_jsonl([("a", "b")]), "--prediction", "source").stderr


def test_prediction_and_target_text_files(run_cli, tmp_path):
    for name, text in {"test.source": "a b c\nd e\n", "test.target": "a b\nd\n", "ours.txt": "a b\n\n"}.items():
        (tmp_path / name).write_text(text)
    result = run_cli("evaluate", tmp_path / "test.source", "--prediction-file", tmp_path / "ours.txt", "--json")
    assert json.loads(result.stdout)["rouge1"] == 50


def test_report_lists_its_settings(run_cli, write_jsonl):
    rows = write_jsonl([{"source": SOURCE, "target": "Cats sleep", "guess": "cat cat"}])
    lines = run_cli("evaluate", rows, "--prediction", "guess").stdout.splitlines()
    assert [line.split() for line in lines[:2]] == [
        ["predictions", "lead-1", "references"],
        ["rouge1", "50.00", "100.00"],
    ]
    assert ["repeated1", "50.00", "0.00", "0.00"] in map(str.split, lines)
    assert all(word in " ".join(lines) for word in ("Porter", "Words: ascii", "predictions by punctuation"))


@pytest.mark.parametrize("option", ["--no-stem", "--words ascii", "--sentences lines", "--lead 3"])
def test_each_option_changes_the_scores_and_the_settings(run_cli, write_jsonl, option):
    rows = write_jsonl([{"source": SOURCE, "target": "Cats sleep. Déjà vu.", "guess": "Déjà vu. Cat sleeps now."}])
    default, overridden = (
        json.loads(run_cli("evaluate", rows, "--prediction", "guess", "--json", *options).stdout)
        for options in ([], option.split())
    )
    assert default.pop("settings") != overridden.pop("settings")
    assert default != overridden


def test_missing_sources_omit_lead_and_novelty(run_cli, write_jsonl):
    arguments = "evaluate", write_jsonl([{"target": "a b", "guess": "a b"}]), "--prediction", "guess"
    result = run_cli(*arguments, "--json")
    scores = json.loads(result.stdout)
    assert (scores["rouge2"], scores["repeated1"], {"lead", "novel1"} & scores.keys()) == (100, 0, set())
    assert "Omitted the lead baseline and the novel n-grams" in result.stderr
    assert "lead" not in run_cli(*arguments).stdout
    for options, message in [
        (["--source", "text"], "no column 'text'"),
        (["--lead", 2], "no column 'source'"),
        (["--metric", "bleu", "--no-stem"], "--stem is for --metric rouge"),
    ]:
        result = run_cli(*arguments, *options)
        assert (result.exit_code, result.stdout, message in result.stderr) == (1, "", True)
