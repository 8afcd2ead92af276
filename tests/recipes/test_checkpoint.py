"""A checkpoint whose files are truncated, or come from different runs, raises an error that names the file."""

import json
import shutil

import pytest
import torch

from summ_ops.recipes import checkpoint
from summ_ops.recipes.demo.copying import generate_pairs
from summ_ops.recipes.settings import Limits
from summ_ops.recipes.subwords import SubwordTokenizer
from summ_ops.recipes.training import train
from tests.support.training_runs import PAIRS

SIZES = {
    "pointer-generator": {"vocab_size": 20, "embedding_size": 8, "hidden_size": 8},
    "bart": {"vocab_size": 280, "hidden_size": 8, "layers": 1},
}
STATE = checkpoint.STATE_FILE
TOKENIZER_ERROR = "is corrupt"


@pytest.fixture(scope="module", params=SIZES)
def run_directories(request, tmp_path_factory):
    """A run, and a wider one whose vocabulary has the same size and other words."""
    directory = tmp_path_factory.mktemp("runs")
    other_pairs = [(source.replace("e", "i"), target) for source, target in generate_pairs(20, seed=1)]
    for name, pairs, overrides in ("original", PAIRS, {}), ("other", other_pairs, {"hidden_size": 12}):
        options = SIZES[request.param] | overrides
        train(request.param, pairs, directory / name, limits=Limits(max_steps=1), device="cpu", **options)
    return directory


@pytest.fixture
def directory(run_directories, tmp_path):
    return shutil.copytree(run_directories / "original", tmp_path / "run")


@pytest.fixture
def assert_load_fails(run_cli, write_jsonl, directory, tmp_path):
    """Resuming the run and starting a new run from it both fail with the message, and modify no file."""

    def assert_commands_fail(message, *, summarizing=False):
        def read_contents():
            return {path.name: path.read_bytes() for path in directory.glob("[!.]*.*")}

        before, prefix = read_contents(), ("train", directory, write_jsonl(PAIRS), "--max-steps", 2, "--out")
        commands = [(*prefix, directory, "--resume"), (*prefix, tmp_path / "new")]
        for arguments in commands + [("summarize", directory, "--text", "a b")] * summarizing:
            result = run_cli(*arguments)
            assert (result.exit_code, message in result.stderr) == (1, True), result.stderr
        assert read_contents() == before

    return assert_commands_fail


@pytest.mark.parametrize("fraction", [0, 0.001, 0.5, 0.999])
@pytest.mark.parametrize(("name", "message"), [(STATE, f"{STATE} is corrupt"), ("tokenizer.json", TOKENIZER_ERROR)])
def test_a_truncated_file_is_rejected(directory, assert_load_fails, name, message, fraction):
    content = (directory / name).read_bytes()
    (directory / name).write_bytes(content[: int(fraction * len(content))])
    assert_load_fails(message, summarizing=name != STATE)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state["weights"],
        lambda state: torch.zeros(3),
        lambda state: state | {"settings": state["settings"] | {"a_later_setting": 1}},
        lambda state: state | {"limits": None},
    ],
)
def test_a_state_with_another_structure_is_rejected(directory, assert_load_fails, change):
    torch.save(change(torch.load(directory / STATE)), directory / STATE)
    assert_load_fails(f"{STATE} is corrupt")


@pytest.mark.parametrize(
    ("name", "message"), [(STATE, "belongs to another model"), ("tokenizer.json", "is not the one that its")]
)
def test_a_file_of_another_run_is_rejected(run_directories, directory, assert_load_fails, name, message):
    shutil.copy(run_directories / "other" / name, directory)
    assert_load_fails(message)


def test_a_state_too_large_for_memory_is_not_reported_as_corrupt(directory, monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: torch.empty(10**18, dtype=torch.uint8))
    with pytest.raises(MemoryError):
        checkpoint.load_training_state(directory)


def test_a_missing_tokenizer_is_reported(directory, assert_load_fails):
    (directory / "tokenizer.json").unlink()
    assert_load_fails("has no tokenizer.json", summarizing=True)


def test_a_mismatched_tokenizer_is_rejected(directory, assert_load_fails):
    saved = json.loads((directory / "tokenizer.json").read_bytes())
    if is_subwords := bool(saved["post_processor"]):
        saved["post_processor"]["sep"][1] = 3
    else:
        saved["model"]["vocab"] = [[word, 0.0] for word in saved["model"]["vocab"]]
    (directory / "tokenizer.json").write_text(json.dumps(saved))
    assert_load_fails("do not belong together" if is_subwords else TOKENIZER_ERROR, summarizing=True)


def test_truncated_merges_are_rejected(tmp_path):
    texts = [source for source, _ in generate_pairs(300)]
    SubwordTokenizer.learn(texts, 600).backend_tokenizer.model.save(str(tmp_path))
    merges = tmp_path / "merges.txt"
    merges.write_bytes(b"".join(merges.read_bytes().splitlines(keepends=True)[:50]))
    with pytest.raises(ValueError, match=r"merges\.txt has only 49 merges"):
        SubwordTokenizer.from_pretrained(tmp_path)
