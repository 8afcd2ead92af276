import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from summ_ops import backends
from summ_ops.kernels import native
from summ_ops.models import ARCHITECTURES
from summ_ops.recipes import checkpoint


def test_train_logs_and_skips_empty_rows(run_cli, write_jsonl, tmp_path):
    rows = write_jsonl([("Zork wins the race", "Zork wins"), ("", "a"), ("a", ""), ("  ", " \u3000")])
    result = run_cli("train", "pointer-generator", rows, "--out", tmp_path / "model", "--hidden-size", 8)
    assert (result.exit_code, result.stdout) == (0, "")
    assert "lines 2, 3, 4" in result.stderr
    assert "Training data: 1 row;" in result.stderr


def test_train_options_reach_the_training_state(run_cli, write_jsonl, tmp_path):
    rows = write_jsonl([{"text": "Zork wins the race", "title": "Zork wins"}] * 3)
    options = "--source text --target title --epochs 2 --batch-size 2 --hidden-size 8 --no-coverage --dropout 0"
    result = run_cli("train", "pointer-generator", rows, "--out", tmp_path / "model", "--valid", rows, *options.split())
    assert result.stderr.count("validation loss") == 2
    state = checkpoint.load_training_state(tmp_path / "model")
    assert (state.step, state.settings["coverage"], state.settings["dropout"]) == (4, False, 0)


def test_summarize_preserves_rows_and_order(run_cli, write_jsonl, copying_model, unseen_pairs, tmp_path):
    first = write_jsonl([{"id": "北京", "source": unseen_pairs[0][0]}, {"id": 2, "source": ""}], "first.jsonl")
    second = write_jsonl([{"id": 3, "source": unseen_pairs[1][0]}], "second.jsonl")
    printed = run_cli("summarize", copying_model, first, second).stdout
    rows = [json.loads(line) for line in printed.splitlines()]
    assert [(row["id"], row["summary"]) for row in rows] == [
        ("北京", unseen_pairs[0][1]),
        (2, ""),
        (3, unseen_pairs[1][1]),
    ]
    assert list(rows[0]) == ["id", "source", "summary", "tokens_read", "finish_reason"]

    output = tmp_path / "out.jsonl"
    assert run_cli("summarize", copying_model, first, second, "--output", output).exit_code == 0
    assert output.read_text(encoding="utf-8") == printed
    assert "would be overwritten" in run_cli("summarize", copying_model, output).stderr
    assert '"again"' in run_cli("summarize", copying_model, output, "--prediction", "again").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train pointer rows.jsonl --out new", "one of: " + ", ".join(ARCHITECTURES)),
        ("train seq2seq missing.jsonl --out new", "missing.jsonl: No such file"),
        ("train seq2seq rows.jsonl", "--out"),
        ("train seq2seq rows.jsonl --out rows.jsonl", "not an empty directory"),
        ("train seq2seq rows.jsonl --out new --coverage", "--coverage needs a model that copies"),
        ("train seq2seq rows.jsonl --out new --resume", "to resume from"),
        ("train seq2seq rows.jsonl --out new --max-steps 0", "--max-steps must be"),
        ("train seq2seq rows.jsonl --out new --max-steps many", "--max-steps"),
        ("train seq2seq rows.jsonl --out new --learning-rate nan", "--learning-rate must be"),
        ("train seq2seq rows.jsonl --out new --device gpu", "cannot use device 'gpu'"),
        ("train seq2seq rows.jsonl --out new --source text", "line 1: no column 'text'"),
        ("train seq2seq rows.jsonl --out new --encoding klingon", "--encoding 'klingon' is unknown"),
        ("train seq2seq rows.jsonl --out new --encoding hex", "--encoding 'hex' is unknown"),
        ("train seq2seq rows.jsonl --out new --shard", "--shard needs several processes"),
        ("train seq2seq rows.jsonl --out new --valid-every 5", "--valid-every needs --valid"),
        ("train seq2seq rows.jsonl --out new --optimizer sgd", "needs a --learning-rate"),
        ("train seq2seq rows.jsonl --out new --coverage-steps 5", "does not apply to seq2seq"),
        ("train pointer-generator rows.jsonl --out new --coverage-steps 5 --max-steps 5", "must be fewer"),
        ("train seq2seq rows.jsonl --out new --config see", "neither a file nor one of: bart"),
        ("summarize model rows.jsonl --output out.xlsx", "cannot write .xlsx files"),
        ("train model rows.jsonl --out new --no-coverage", "coverage cannot be False"),
        ("summarize missing rows.jsonl", "no checkpoint directory"),
        ("summarize . rows.jsonl", "config.json"),
        ("summarize model rows.jsonl --output model/../../elsewhere/out.jsonl", "not a writable directory"),
        ("summarize model rows.jsonl --output link.jsonl", "is also an input"),
        ("summarize model rows.jsonl --num-beams 0", "num_beams"),
        ("summarize model rows.jsonl --num-beams 100000000000000000", "at most"),
        ("evaluate rows.jsonl", "either --model"),
        ("evaluate rows.jsonl --prediction source --num-beams 2", "--num-beams needs --model"),
        ("evaluate [red]\x1b[0m:smile: --prediction source", "[red]\\u001b[0m:smile:"),
    ],
)
def test_usage_error_is_one_line(run_cli, write_jsonl, copying_model, tmp_path, monkeypatch, arguments, message):
    rows = write_jsonl([("Zork wins", "Zork")])
    content = rows.read_bytes()
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(copying_model)
    Path("link.jsonl").symlink_to(rows)
    result = run_cli(*arguments.split())
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr
    assert rows.read_bytes() == content


def test_unavailable_forced_backend_is_one_line(run_cli, write_jsonl, copying_model, monkeypatch, tmp_path):
    def raise_unavailable(*_):
        raise RuntimeError("the triton backend was forced, but cannot run")

    monkeypatch.setattr(backends, "get_default_backend", raise_unavailable)
    rows = write_jsonl([("Zork wins", "Zork")])
    with backends.backend("triton"):
        for arguments in (["summarize", copying_model, rows], ["train", "seq2seq", rows, "--out", tmp_path / "new"]):
            result = run_cli(*arguments)
            assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
            assert "was forced" in result.stderr
        assert "Tensors on cpu fail: the triton backend was forced" in run_cli("info").stdout


def test_out_of_memory_is_one_line(run_cli, monkeypatch):
    monkeypatch.setattr(native, "build_cpu_library", lambda: torch.empty(10**18, dtype=torch.uint8))
    assert run_cli("build").stderr.startswith("Error: out of memory")


def test_internal_error_propagates(run_cli, monkeypatch):
    def raise_internal_error():
        raise RuntimeError("internal error")

    monkeypatch.setattr(native, "build_cpu_library", raise_internal_error)
    with pytest.raises(RuntimeError, match="internal error"):
        run_cli("build")


@pytest.mark.slow
def test_info_in_subprocess():
    program = "from summ_ops.recipes.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", program, "info"], capture_output=True, text=True, check=True)
    assert "Backend reference: works" in result.stdout
    assert f"Tensors on cpu use: {backends.get_default_backend('cpu', torch.float32)}" in result.stdout


def test_build_reports_the_library_or_the_reason(run_cli, monkeypatch):
    def raise_build_error():
        raise native.BuildError("no C++ compiler")

    monkeypatch.setattr(native, "build_cpu_library", lambda: Path("kernels.so"))
    assert run_cli("build") == (0, "kernels.so\n", "")
    monkeypatch.setattr(native, "build_cpu_library", raise_build_error)
    assert run_cli("build") == (1, "", "Error: no C++ compiler\n")


def test_gbk_spreadsheet_works_with_every_command(run_cli, tmp_path):
    table, model = tmp_path / "新闻.csv", tmp_path / "model"
    table.write_bytes(
        '三月新闻;;\r\n编号;正文;标题\r\n007;"北京\r\n下雨";下雨\r\n008;;空\r\n;;\r\n009;NA;NA\r\n'.encode("gbk")
    )
    source, target = ("--source", "正文", "--encoding", "gb18030"), ("--target", "标题")
    result = run_cli("train", "pointer-generator", table, *source, *target, "--out", model, "--max-steps", 1)
    assert "line 5" in result.stderr
    rows = [json.loads(line) for line in run_cli("summarize", model, table, *source).stdout.splitlines()]
    assert [(row["编号"], row["正文"], row["tokens_read"]) for row in rows] == [
        ("007", "北京\n下雨", 4),
        ("008", "", 0),
        ("009", "NA", 1),
    ]
    assert json.loads(run_cli("evaluate", table, *source, *target, "--model", model, "--json").stdout)["rows"] == 3
    assert run_cli("explain", model, table, *source, "--html", tmp_path / "page.html").exit_code == 0
