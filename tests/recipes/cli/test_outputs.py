"""No command destroys a file, and `summarize` resumes from its partial output."""

import datetime
import itertools
import json
import math
import shutil
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest

from summ_ops.recipes.data.partial_output import PartialOutput
from summ_ops.recipes.inference.summarizer import Summarizer
from tests.support.files import limit_file_size, read_tree
from tests.support.process import ROOT

CHECKPOINTS = ROOT / "tests" / "checkpoints" / "format-1"
ROWS = [{"id": row, "source": f"Zork wins race {row}"} for row in range(5)]
SUMMARIZE = "summarize model rows.jsonl --num-beams 1 --max-new-tokens 3"


@pytest.fixture
def run_command(run_cli, write_jsonl, tmp_path, monkeypatch):
    """Runs a command line in a directory that holds `model` and `rows.jsonl`."""
    shutil.copytree(CHECKPOINTS / "staged-run", tmp_path / "model")
    write_jsonl(ROWS)
    monkeypatch.chdir(tmp_path)
    return lambda command: run_cli(*command.split())


@pytest.fixture
def interrupt_command(run_command, monkeypatch):
    """Runs a command line, which is interrupted before its third row."""

    def run_interrupted(command):
        calls = itertools.count(1)

        def append_or_interrupt(*arguments, append_row=PartialOutput.append_row):
            if next(calls) == 3:
                raise KeyboardInterrupt
            append_row(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(PartialOutput, "append_row", append_or_interrupt)
            assert "Add --resume" in run_command(command).stderr

    return run_interrupted


@pytest.mark.parametrize(
    "command", [f"{SUMMARIZE} --output", "explain model rows.jsonl --html", "draw model rows.jsonl --svg"]
)
def test_an_output_never_changes_an_input_or_a_model(run_command, tmp_path, command):
    suffix = {"--output": "jsonl", "--html": "html", "--svg": "svg"}[command.split()[-1]]
    Path(f"symbolic.{suffix}").symlink_to("model/config.json")
    Path(f"dangling.{suffix}").symlink_to("model/added_tokens.json")
    Path(f"hard.{suffix}").hardlink_to("model/best/model.safetensors")
    Path(f"rows-link.{suffix}").hardlink_to("rows.jsonl")
    before = read_tree(tmp_path)
    model_files = "config.json", "added_tokens.json", "metrics.jsonl", "best/tokenizer.json"
    links = (f"{name}.{suffix}" for name in ("symbolic", "dangling", "hard"))
    for output in *(f"model/{name}" for name in model_files), *links:
        assert "would change the model" in run_command(f"{command} {output}").stderr
    assert "is also an input" in run_command(f"{command} rows-link.{suffix}").stderr
    for output in "a.xlsx", "a.png", "a.feather", "a.jsonl.zst":
        assert run_command(f"{command} {output}").exit_code == 1
    assert read_tree(tmp_path) == before


def test_a_partial_file_is_never_an_input(run_command):
    shutil.copy("rows.jsonl", "a.jsonl.partial")
    assert "is also an input" in run_command("summarize model a.jsonl.partial --format jsonl --output a.jsonl").stderr


def test_a_redirected_stream_is_never_replaced(run_command, monkeypatch):
    Path("log").write_text("earlier")
    with Path("log").open("a") as stream:
        monkeypatch.setattr(sys, "__stdout__", stream)
        assert "standard output" in run_command(f"{SUMMARIZE} --output /dev/fd/{stream.fileno()}").stderr
    assert Path("log").read_text() == "earlier"


def test_a_page_holds_no_absolute_path(run_command, tmp_path):
    assert run_command(f"explain {tmp_path}/model {tmp_path}/rows.jsonl --html a.html --rows 1").exit_code == 0
    page = Path("a.html").read_text()
    assert ("rows.jsonl, line 1" in page, str(tmp_path) in page) == (True, False)


def test_results_may_be_kept_beside_the_model(run_command):
    for _ in range(2):
        assert run_command(f"{SUMMARIZE} --output model/results.jsonl").exit_code == 0


@pytest.mark.parametrize(
    "command",
    [
        f"{SUMMARIZE} --output a.jsonl",
        f"{SUMMARIZE} --output a.csv",
        "explain model rows.jsonl --html a.html",
        "problems convex-hull --points 5 --rows 20 --output a.jsonl",
    ],
)
def test_a_failed_write_keeps_the_earlier_file_and_its_mode(run_command, write_jsonl, command):
    if command.startswith("problems"):
        pytest.importorskip("scipy")
    write_jsonl([row | {"padding": "x" * 300} for row in ROWS])
    output = Path(command.split()[-1])
    output.write_text("earlier")
    output.chmod(0o640)
    with limit_file_size(1_000):
        result = run_command(command)
    assert (result.exit_code, "File too large" in result.stderr, output.read_text()) == (1, True, "earlier")
    if is_resumable := command.startswith("summarize"):
        partial_path = Path(f"{output}.partial")
        assert [json.loads(line)["id"] for line in partial_path.read_text().splitlines()] == [0, 1]
        assert partial_path.stat().st_mode & 0o777 == 0o640
    assert run_command(command + " --resume" * is_resumable).exit_code == 0
    assert (output.stat().st_mode & 0o777, output.stat().st_size > 1_000) == (0o640, True)
    assert {path.name for path in Path().iterdir()} == {"model", "rows.jsonl", output.name}


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.csv", "a.tsv", "a.parquet"])
def test_resuming_writes_every_row_once(run_command, interrupt_command, monkeypatch, name):
    if name.endswith(".parquet"):
        pytest.importorskip("pyarrow")
    command, output = f"{SUMMARIZE} --output {name} --resume", Path(name)
    assert run_command(command).exit_code == 0
    expected = output.read_bytes()
    output.unlink()
    interrupt_command(command)
    assert not output.exists()
    with Path(f"{name}.partial").open("ab") as stream:
        stream.write(b'{"id": 2, "source": "\xe5')
    texts = []

    def record_window(summarizer, inputs, *arguments, summarize=Summarizer._summarize_window):
        texts.extend(text for text, _ in inputs)
        return summarize(summarizer, inputs, *arguments)

    monkeypatch.setattr(Summarizer, "_summarize_window", record_window)
    assert run_command(command).exit_code == 0
    assert (output.read_bytes(), texts) == (expected, [row["source"] for row in ROWS[2:]])
    assert {path.name for path in Path().iterdir()} == {"model", "rows.jsonl", name}


def test_parquet_columns_pass_through_a_resumed_run(run_command, interrupt_command):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = pyarrow.Table.from_pylist([row | {"day": datetime.date(2020, 1, 2), "weight": math.inf} for row in ROWS])
    parquet.write_table(table, "rows.parquet")
    command = SUMMARIZE.replace("jsonl", "parquet")
    assert '"day": "2020-01-02", "weight": null' in run_command(command).stdout
    interrupt_command(f"{command} --output a.parquet")
    assert run_command(f"{command} --output a.parquet --resume").exit_code == 0
    assert parquet.read_table("a.parquet").select(table.column_names) == table


def test_a_failed_conversion_resumes_with_no_row_left(run_command, monkeypatch):
    def fail_writing(*_):
        raise OSError("disk full")

    with monkeypatch.context() as patch:
        patch.setattr("summ_ops.recipes.data.output_writer.serialize_rows", fail_writing)
        assert "Stopped after 5 rows" in run_command(f"{SUMMARIZE} --output a.csv").stderr
    assert run_command(f"{SUMMARIZE} --output a.csv --resume").exit_code == 0
    assert len(Path("a.csv").read_bytes().splitlines()) == 6


def test_a_partial_file_is_never_mixed_or_discarded(run_command, interrupt_command, write_jsonl, tmp_path):
    command = f"{SUMMARIZE} --output a.jsonl"
    interrupt_command(command)
    write_jsonl(ROWS[::-1], "reversed.jsonl")
    write_jsonl(ROWS[:1], "short.jsonl")
    shutil.copytree(CHECKPOINTS / "run", "other")
    shutil.copy("rows.jsonl", "b.jsonl.partial")
    before = read_tree(tmp_path)
    for changed_command, message in [
        (command, "add --resume"),
        (f"{command} --resume --length-penalty 2", "another --length-penalty"),
        (f"{command} --resume".replace("model", "other"), "another MODEL"),
        (f"{command} --resume".replace("rows", "reversed"), "another input than reversed.jsonl, line 1"),
        (f"{command} --resume".replace("rows", "short"), "more rows than the input"),
        (f"{command} --resume".replace("a.jsonl", "b.jsonl"), "records its settings"),
        (f"{SUMMARIZE} --resume", "needs --output"),
    ]:
        assert message in run_command(changed_command).stderr
        assert read_tree(tmp_path) == before
    with filelock.FileLock(".a.jsonl.lock"):
        assert "another process" in run_command(f"{command} --resume").stderr


def test_resuming_detects_a_deleted_line(run_command, interrupt_command):
    interrupt_command(f"{SUMMARIZE} --output a.jsonl")
    Path("a.jsonl.partial").write_bytes(Path("a.jsonl.partial").read_bytes().partition(b"\n")[2])
    assert "was edited" in run_command(f"{SUMMARIZE} --output a.jsonl --resume").stderr


def test_resuming_detects_an_edited_text_file(run_command, interrupt_command):
    Path("notes").mkdir()
    for name in "abc":
        Path(f"notes/{name}.txt").write_text("Zork wins")
    interrupt_command("summarize model notes --output a.jsonl")
    Path("notes/b.txt").write_text("Quux wins")
    assert "another input than notes/b.txt" in run_command("summarize model notes --output a.jsonl --resume").stderr


@pytest.mark.thorough
def test_a_killed_command_resumes(run_command, write_jsonl):
    write_jsonl([{"id": row, "source": "Zork wins"} for row in range(200)])
    command, partial_path = f"{SUMMARIZE} --batch-size 1 --output a.jsonl", Path("a.jsonl.partial")
    program = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from summ_ops.recipes.cli import main; main()"
    with subprocess.Popen([sys.executable, "-c", program, *command.split()]) as process:
        while process.poll() is None and not (partial_path.exists() and partial_path.stat().st_size):
            time.sleep(0.001)
        process.kill()
    assert not Path("a.jsonl").exists()
    assert "Resuming after" in run_command(f"{command} --resume").stderr
    assert [json.loads(line)["id"] for line in Path("a.jsonl").read_text().splitlines()] == list(range(200))
