import tomllib

import pytest

from summ_ops.models import ARCHITECTURES
from summ_ops.recipes.checkpoint import load_training_state
from summ_ops.recipes.cli.config_file import CONFIG_DIRECTORY
from summ_ops.recipes.demo.copying import generate_pairs


def test_the_command_line_overrides_the_file(run_cli, write_jsonl, tmp_path):
    rows, config = write_jsonl([{"正文": "Zork wins", "target": "Zork"}]), tmp_path / "run.toml"
    text = f"source = '正文'\nout = '{tmp_path / 'm'}'\nhidden-size = 6\nmax_steps = 9\ncoverage = false\n"
    config.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert run_cli("train", "pointer-generator", rows, "--max-steps", 2, "--config", config).exit_code == 0
    state = load_training_state(tmp_path / "m")
    assert (state.step, state.settings["hidden_size"], state.settings["coverage"]) == (2, 6, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hiden-size = 3", "run.toml: train has no option 'hiden-size'; did you mean hidden-size?"),
        ("hidden-size = 1.5", "'--hidden-size'"),
        ("optimizer = 'lion'", "'--optimizer'"),
        ("seed = [1]", "run.toml: seed takes a single value"),
        ("\nseed = ", "line 2"),
    ],
)
def test_an_error_names_its_key(run_cli, write_jsonl, tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text + "\n")
    result = run_cli(
        "train", "seq2seq", write_jsonl([("a", "b")]), "--out", tmp_path / "m", "--config", tmp_path / "run.toml"
    )
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


@pytest.mark.parametrize("path", sorted(CONFIG_DIRECTORY.glob("*.toml")), ids=lambda path: path.stem)
def test_every_builtin_config_reaches_the_settings(run_cli, write_jsonl, tmp_path, path):
    values, architecture = tomllib.loads(path.read_text()), path.stem.removesuffix("-pretraining")
    rows = [{"source": source, "target": target, "knowledge": ""} for source, target in generate_pairs(4)]
    if ARCHITECTURES[architecture].reads == "points":
        rows = [{"source": "0 0 1 0 0 1 .2 .2", "target": "1 2 3 1"}]
    overrides = {"hidden-size": 8, "max-steps": 3} | {key: 1 for key in ("coverage-steps", "layers") if key in values}
    options = [word for key, value in overrides.items() for word in (f"--{key}", value)]
    command = "train" if architecture == path.stem else "pretrain"
    result = run_cli(command, architecture, write_jsonl(rows), "--out", tmp_path / "m", "--config", path.stem, *options)
    assert result.exit_code == 0, result.stderr
    settings = load_training_state(tmp_path / "m").settings
    for key in values.keys() - overrides.keys() - {"vocab-size"}:
        assert settings[key.replace("-", "_")] == values[key]
