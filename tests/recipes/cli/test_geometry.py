import json
from xml.etree import ElementTree

import pytest

from summ_ops.recipes import Predictor, Summarizer
from summ_ops.recipes.geometry.solutions import generate_rows

SQUARE = "0 0 1 1 1 0 0 1 0.5 0.25"  # its vertices, and an interior point
TASKS = ["convex-hull", "delaunay", "tsp"]


@pytest.mark.parametrize("task", TASKS)
def test_geometry_commands(task, run_cli, write_jsonl, tmp_path):
    data, model = tmp_path / "data.jsonl", tmp_path / "model"
    assert run_cli("problems", task, "--points", "4-6", "--rows", 40, "--output", data).exit_code == 0
    trained = run_cli("train", "pointer-network", data, "--out", model, "--max-steps", 3, "--hidden-size", 8)
    assert f"40 rows for {task}" in trained.stderr
    assert json.loads(run_cli("evaluate", data, "--model", model, "--json").stdout)["rows"] == 40
    exact = json.loads(run_cli("evaluate", data, "--prediction", "target", "--metric", task, "--json").stdout)
    assert exact.get("accuracy", 100 + exact.get("gap", 1)) == 100

    assert run_cli("train", model, data, "--out", tmp_path / "more", "--max-steps", 1).exit_code == 0
    other = write_jsonl(generate_rows(TASKS[TASKS.index(task) - 1], 40, 5, 6), "other.jsonl")
    assert f"not for {task}" in run_cli("evaluate", other, "--model", model).stderr
    assert run_cli("train", model, other, "--out", tmp_path / "wrong", "--max-steps", 1).exit_code == 1

    rescaled = " ".join(str(300 * float(x) - 50) for x in SQUARE.split())
    rows = list(
        map(
            json.loads,
            run_cli("summarize", model, write_jsonl([(SQUARE, ""), (rescaled, ""), ("", "")])).stdout.splitlines(),
        )
    )
    assert rows[0]["summary"] == rows[1]["summary"]
    assert [(row["tokens_read"], row["finish_reason"]) for row in rows] == [(5, "stop"), (5, "stop"), (0, "empty")]
    assert task != "tsp" or sorted(rows[0]["summary"].split()) == sorted([*"12345", rows[0]["summary"][0]])

    assert run_cli("draw", model, data, "--svg", tmp_path / "a.svg", "--rows", 2).exit_code == 0
    drawn = [shape.tag.rpartition("}")[2] for shape in ElementTree.parse(tmp_path / "a.svg").getroot()]
    assert drawn.count("circle") == sum(
        len(json.loads(line)["source"].split()) // 2 for line in data.read_text().splitlines()[:2]
    )

    assert (
        "line 2: points must be pairs" in run_cli("summarize", model, write_jsonl([(SQUARE, ""), ("1 2 3", "")])).stderr
    )
    assert "does not apply" in run_cli("summarize", model, data, "--truncate").stderr
    assert Predictor.from_pretrained(model).summarize(SQUARE)[0].text == rows[0]["summary"]
    with pytest.raises(ValueError, match="needs a Solver"):
        Summarizer.from_pretrained(model)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ((SQUARE, "1 3 9 1"), [], "line 2: an answer must be integers from 1 to 5"),
        (("0 0 nan 1", "1 2 1"), [], "line 2: points must be finite"),
        ((SQUARE, "1 3 2 1"), ["--task", "tsp"], "line 1: a tour must visit every point once"),
        ((SQUARE, "1 3"), [], "give --task"),
        ((SQUARE, "1 3 2 1"), ["--dropout", 0.1], "--dropout does not apply"),
        ((SQUARE, "1 3 2 1"), ["--task", "spans"], "--task spans does not apply"),
    ],
)
def test_invalid_training_data_is_reported(row, options, message, run_cli, write_jsonl, tmp_path):
    result = run_cli(
        "train", "pointer-network", write_jsonl([(SQUARE, "1 3 2 4 1"), row]), "--out", tmp_path / "m", *options
    )
    assert result.exit_code == 1
    assert message in result.stderr
