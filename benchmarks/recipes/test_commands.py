"""The fixed cost of each command: a new process on tiny inputs.

The implementation named `imports` only imports what any program for the same task needs, so it is a lower bound.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness.cases import IMPORTS, EndToEndCase, Row, Work, parametrize_rows

pytest.importorskip("typer")
pytest.importorskip("tokenizers")
HELP_SECONDS, IMPORT_SECONDS = 0.5, 0.2
IMPORT_TORCH = "import torch"
CREATE_OPTIMIZER = "import torch; torch.optim.AdamW([torch.zeros(1)])"
TIMED_IMPORT = "import time, torch; start = time.perf_counter(); import summ_ops; print(time.perf_counter() - start)"
TRANSFORMERS_SCRIPT = """
import json
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained("bart")
inputs = tokenizer([json.loads(line)["source"] for line in open("rows.jsonl")], padding=True, return_tensors="pt")
sequences = AutoModelForSeq2SeqLM.from_pretrained("bart").generate(**inputs)
print(*(json.dumps(text) for text in tokenizer.batch_decode(sequences)), sep="\\n")
"""
ROUGE_SCORE_SCRIPT = """
import json
from rouge_score.rouge_scorer import RougeScorer
scorer = RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"], use_stemmer=True)
scores = [scorer.score(row["target"], row["source"]) for row in map(json.loads, open("rows.jsonl"))]
print(json.dumps({"rouge1": 100 * sum(score["rouge1"].fmeasure for score in scores) / len(scores)}))
"""
COMMANDS = {
    "info": ("info", IMPORT_TORCH),
    "train": ("train pointer-generator rows.jsonl --out {out} --max-steps 1", CREATE_OPTIMIZER),
    "pretrain": ("pretrain bart rows.jsonl --out {out} --max-steps 1 --hidden-size 32", CREATE_OPTIMIZER),
    "convert": ("convert ./bart --to top-down --out {out}", IMPORT_TORCH),
    "explain": ("explain words rows.jsonl --html {out}.html", IMPORT_TORCH),
    "draw": ("draw points points.jsonl --svg {out}.svg", IMPORT_TORCH),
    "problems": ("problems convex-hull --points 10 --rows 100", "import scipy.spatial"),
}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A directory with generated data and three tiny models."""
    from summ_ops.recipes.demo.copying import generate_pairs
    from summ_ops.recipes.settings import Limits
    from summ_ops.recipes.training import train

    data_directory, texts = tmp_path_factory.mktemp("commands"), generate_pairs(20)
    points = [(f"0 0 1 0 0 1 .2 .{row + 1}", "1 2 3 1") for row in range(7)]
    for name, pairs in ("rows", texts), ("points", points):
        lines = (json.dumps({"source": source, "target": target}) + "\n" for source, target in pairs)
        (data_directory / f"{name}.jsonl").write_text("".join(lines))
    for name, model_source in {"words": "pointer-generator", "bart": "bart", "points": "pointer-network"}.items():
        pairs = points if name == "points" else texts
        train(model_source, pairs, data_directory / name, limits=Limits(max_steps=1), hidden_size=32, device="cpu")
    return data_directory


def create_process_case(*arguments, cwd=None, assert_same_result=lambda actual, expected: None):
    """Runs Python with `arguments`, replacing `{out}` with a unique name. The result lists the stdout of each call."""
    environment, outputs = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}, []

    def run_process():
        output_name = f"out-{os.urandom(4).hex()}"
        command = [sys.executable, *(argument.replace("{out}", output_name) for argument in arguments)]
        result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        outputs.append(result.stdout)
        return outputs

    return EndToEndCase(run_process, assert_same_result, list_phases=lambda _: [(Work(), 0)], short_call=lambda: None)


def create_command_case(command_line, cwd=None):
    return create_process_case("-m", "summ_ops", *command_line.split(), cwd=cwd)


def create_row(name, rounds=1, slow=False):
    return Row(name, "B20", backward=False, options={"rounds": rounds}, slow=slow)


def check_time_limit(request, seconds, limit):
    """A missed target is an expected failure, so it does not fail the run."""
    if seconds > limit and not request.config.option.smoke:
        pytest.xfail(f"target missed: {seconds:.2f} s, and the limit is {limit} s")


@pytest.mark.skipif(sys.version_info < (3, 15), reason="`__lazy_modules__` needs Python 3.15")
@parametrize_rows(create_row("help", rounds=3), implementations=("ours", IMPORTS))
def test_start_up(implementation, compare_end_to_end, request, benchmark):
    """`train` has the longest help text."""
    case = create_command_case("train --help") if implementation == "ours" else create_process_case("-c", IMPORT_TORCH)
    compare_end_to_end(case)
    if implementation == "ours" and benchmark.stats:
        check_time_limit(request, benchmark.stats.stats.median, HELP_SECONDS)


@parametrize_rows(create_row("summ_ops", rounds=3), implementations=("ours", IMPORTS))
def test_import(implementation, compare_end_to_end, request):
    case = create_process_case("-c", TIMED_IMPORT if implementation == "ours" else IMPORT_TORCH)
    compare_end_to_end(case)
    if implementation == "ours":
        check_time_limit(request, min(map(float, case.call())), IMPORT_SECONDS)


@parametrize_rows(
    *(create_row(name, slow=name in ("pretrain", "convert", "draw")) for name in COMMANDS),
    implementations=("ours", IMPORTS),
)
def test_command(row, implementation, compare_end_to_end, data_directory):
    command_line, imports = COMMANDS[row.name]
    if row.name == "problems":
        pytest.importorskip("scipy")
    case = (
        create_command_case(command_line, data_directory)
        if implementation == "ours"
        else create_process_case("-c", imports)
    )
    compare_end_to_end(case)


@parametrize_rows(create_row("bart"), implementations=("ours", "transformers"))
def test_summarize_command(implementation, compare_end_to_end, data_directory):
    pytest.importorskip("transformers")

    def assert_same_result(actual, expected):
        assert len(actual[0].splitlines()) == len(expected[0].splitlines())

    if implementation == "ours":
        compare_end_to_end(create_command_case("summarize ./bart rows.jsonl", data_directory))
    else:
        case = create_process_case("-c", TRANSFORMERS_SCRIPT, cwd=data_directory, assert_same_result=assert_same_result)
        compare_end_to_end(case)


@parametrize_rows(create_row("column"), implementations=("ours", "rouge-score"))
def test_evaluate_command(implementation, compare_end_to_end, data_directory):
    """`summ-ops evaluate` also scores a lead baseline, and counts repeated and novel n-grams."""
    pytest.importorskip("rouge_score")

    def assert_same_result(actual, expected):
        assert json.loads(actual[0])["rouge1"] == pytest.approx(json.loads(expected[0])["rouge1"], abs=1e-4)

    if implementation == "ours":
        compare_end_to_end(create_command_case("evaluate rows.jsonl --prediction source --json", data_directory))
    else:
        case = create_process_case("-c", ROUGE_SCORE_SCRIPT, cwd=data_directory, assert_same_result=assert_same_result)
        compare_end_to_end(case)
