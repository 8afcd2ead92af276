import json
from typing import NamedTuple

import pytest

from summ_ops.recipes import cli
from summ_ops.recipes.demo.copying import SETTINGS, generate_pairs
from summ_ops.recipes.settings import Limits
from summ_ops.recipes.training import train


class CliResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture
def run_cli(capsys):
    """Returns a function that runs `summ-ops` in this process."""

    def run_arguments(*arguments):
        capsys.readouterr()
        exit_code = cli.run([str(argument) for argument in arguments])
        return CliResult(exit_code, *capsys.readouterr())

    return run_arguments


@pytest.fixture
def run_cli_checked(run_cli):
    """Like `run_cli`, but asserts that the command succeeds."""

    def run_arguments(*arguments):
        result = run_cli(*arguments)
        assert result.exit_code == 0, result.stderr
        return result

    return run_arguments


@pytest.fixture
def write_jsonl(tmp_path):
    """Returns a function that writes dicts or (source, target) pairs to a JSON Lines file and returns its path."""

    def write_rows(rows, name="rows.jsonl"):
        rows = [row if isinstance(row, dict) else {"source": row[0], "target": row[1]} for row in rows]
        path = tmp_path / name
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
        return path

    return write_rows


@pytest.fixture(scope="session")
def unseen_pairs():
    return generate_pairs(1_050)[1_000:]


@pytest.fixture(scope="session")
def copying_model(tmp_path_factory):
    """The directory of a pointer-generator that is trained to copy names."""
    directory = tmp_path_factory.mktemp("copying")
    train("pointer-generator", generate_pairs(1_000), directory, limits=Limits(max_steps=300), device="cpu", **SETTINGS)
    return directory
