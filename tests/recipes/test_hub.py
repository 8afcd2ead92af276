"""Downloads from a local mock of the Hugging Face Hub."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from summ_ops.models import Bart, load_model
from summ_ops.recipes import Summarizer
from tests.support.mock_hub import REPOSITORY, serve_mock_hub

CHECKPOINTS = Path(__file__).parent.parent / "checkpoints" / "format-1"
BART = CHECKPOINTS / "bart"
BART_FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve_mock_hub(monkeypatch, tmp_path / "cache") as server:
        yield server


def assert_same_weights(model, directory):
    assert_close(model.state_dict(), load_model(directory).state_dict(), rtol=0, atol=0)


def test_only_needed_files_are_downloaded(hub):
    unneeded = ["data/rows.json", "onnx/config.json", "results.json", "model.fp16.safetensors", "pytorch_model.bin"]
    hub.publish(BART).update({name: name.encode() for name in [*unneeded, "vocab.json", "merges.txt"]})
    for _ in range(2):
        assert_same_weights(load_model(REPOSITORY), BART)
        assert sorted(hub.downloads) == BART_FILES


@pytest.mark.parametrize("name", ["copynet", "bart-translator"])
def test_every_tokenizer_file_is_downloaded(hub, name, tmp_path):
    files = hub.publish(CHECKPOINTS / name)
    Summarizer.from_pretrained(REPOSITORY, device="cpu")
    assert {path.name for path in tmp_path.glob("cache/*/snapshots/*/*")} == files.keys() - {"expected.json"}


def test_unsupported_model_is_rejected_from_its_config(hub):
    hub.publish(BART)["config.json"] = b'{"model_type": "vit"}'
    with pytest.raises(ValueError, match="holds a 'vit' model"):
        load_model(REPOSITORY)
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_pickled_weights_beside_a_variant(hub, is_sharded, tmp_path):
    directory = shutil.copytree(BART, tmp_path / "model")
    weights = load_file((directory / "model.safetensors").rename(directory / "model.fp16.safetensors"))
    weight_map = {x: f"pytorch_model{f'-{i % 2}' * is_sharded}.bin" for i, x in enumerate(weights)}
    for shard in set(weight_map.values()):
        torch.save({name: weights[name].clone() for name in weights if weight_map[name] == shard}, directory / shard)
    if is_sharded:
        (directory / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    hub.publish(directory)
    for source in directory, REPOSITORY:
        assert_same_weights(load_model(source), BART)
    assert "model.fp16.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    "load",
    [load_model, Bart.from_pretrained, lambda name, **options: Summarizer.from_pretrained(name, **options).model.cpu()],
    ids=["load_model", "model", "summarizer"],
)
def test_hub_options(hub, load, tmp_path):
    hub.publish(CHECKPOINTS / "seq2seq"), hub.publish(BART, "v2", "runs/[1]/")
    hub.token, options = "secret", {"revision": "v2", "subfolder": "runs/[1]", "cache_dir": tmp_path / "other"}
    with pytest.raises(FileNotFoundError, match="no such repository"):
        load(REPOSITORY, **options)
    with pytest.raises(FileNotFoundError, match="Hub failed"):
        load(REPOSITORY, token="secret", local_files_only=True, **options)
    assert not hub.downloads
    assert_same_weights(load(REPOSITORY, token="secret", **options), BART)
    assert_same_weights(load(REPOSITORY, local_files_only=True, **options), BART)
    assert not (tmp_path / "cache").exists()
    assert_same_weights(load(CHECKPOINTS, subfolder="bart", revision="main"), BART)


@pytest.mark.parametrize("name", [REPOSITORY, "owner/missing"])
def test_failed_download_prints_one_line(hub, name, run_cli, write_jsonl, monkeypatch, caplog):
    hub.publish(BART)
    hub.cut_files.add("model.safetensors")
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
    result = run_cli("summarize", name, write_jsonl([("a b", "a")]))
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, "Hub failed" in line, "\\u" in line) == (1, True, False)
    assert not [record for record in caplog.records if record.name.startswith("huggingface_hub")]


def test_integrations_check_sizes_of_a_hub_model(hub):
    from summ_ops.integrations import from_pretrained

    files = hub.publish(BART)
    assert from_pretrained(REPOSITORY).config.d_model == 4
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | {"encoder_ffn_dim": 10**8}).encode()
    with pytest.raises(ValueError, match="need far more"):
        from_pretrained(REPOSITORY)


@pytest.mark.slow
def test_run_resumes_after_the_repository_changes(hub, run_cli_checked, write_jsonl, tmp_path):
    files = hub.publish(BART)
    arguments = "train", REPOSITORY, write_jsonl([("a b", "a")] * 2), "--out", tmp_path / "run"
    run_cli_checked(*arguments, "--max-steps", 1)
    files["README.md"] = b"A new commit."
    shutil.rmtree(tmp_path / "cache")
    run_cli_checked(*arguments, "--max-steps", 2, "--resume")
    assert torch.load(tmp_path / "run" / "training_state.pt")["step"] == 2
