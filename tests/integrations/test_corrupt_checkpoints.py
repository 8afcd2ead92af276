from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load
from torch.testing import assert_close

from summ_ops.integrations import from_pretrained
from summ_ops.io.checkpoint_files import CONFIG_FILE, GENERATION_CONFIG_FILE, WEIGHTS_FILE
from tests.support.corruption import limit_file_size, read_directory, truncate_file, update_json, write_weights
from tests.support.hf_factories import make_hf_model, make_patched_model


@pytest.fixture
def checkpoint_directory(model_family, tmp_path):
    make_patched_model(model_family, torch.float32).save_pretrained(tmp_path)
    return tmp_path


def assert_load_fails(checkpoint_directory, message, error=ValueError, load=from_pretrained):
    with pytest.raises(error, match=message) as raised:
        load(checkpoint_directory)
    assert str(checkpoint_directory) in str(raised.value)


def test_truncated_file_is_rejected(checkpoint_directory):
    for name in CONFIG_FILE, GENERATION_CONFIG_FILE, WEIGHTS_FILE:
        for fraction in 0, 0.5:
            with truncate_file(checkpoint_directory / name, fraction):
                assert_load_fails(checkpoint_directory, f"{name} is truncated or corrupt")


@pytest.mark.parametrize("loader", [from_pretrained, transformers.AutoModelForSeq2SeqLM.from_pretrained])
def test_invalid_weight_is_rejected(checkpoint_directory, loader):
    weights, name = load((checkpoint_directory / WEIGHTS_FILE).read_bytes()), "copy_head.query_weight"
    for overrides, cause in [
        ({name: None}, f"{name} is missing"),
        ({"extra": torch.ones(2)}, "extra is not part of the model"),
        ({name: torch.ones(2)}, "other shapes"),
        ({name: weights[name].char()}, f"{WEIGHTS_FILE} holds {name} as I8"),
    ]:
        write_weights(checkpoint_directory / WEIGHTS_FILE, weights | overrides)
        assert_load_fails(checkpoint_directory, cause, load=loader)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"window_radius": "wide"}, "window_radius must be an integer"),
        ({"window_radius": -1}, "window_radius must be at least 0"),
        ({"max_source_positions": None}, "max_source_positions must be an integer"),
        ({"copying": "no"}, "copying must be true or false"),
        ({"label_smoothing": "some"}, "label_smoothing must be between"),
        ({"copy_head": False}, "copy_head.gate_bias is not part of the model"),
        ({"d_model": "wide"}, "d_model"),
        ({"encoder_layers": 10**9}, "encoder_layers must be at most 1,000"),
        ({"vocab_size": 10**12}, "need far more"),
        ({"encoder_ffn_dim": 10**8}, "need far more"),
        ({"encoder_ffn_dim": 10**30}, "need far more"),
    ],
)
def test_invalid_config_is_rejected(fields, message, tmp_path):
    make_patched_model("bart", torch.float32).save_pretrained(tmp_path)
    update_json(tmp_path / CONFIG_FILE, **fields)
    assert_load_fails(tmp_path, message)


def test_shards_replace_single_file_and_missing_shard_is_reported(model_family, tmp_path):
    make_hf_model(model_family, torch.float32).save_pretrained(tmp_path)
    model = make_patched_model(model_family, torch.float32)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert_close(from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)
    shard = next(tmp_path.glob("model-00002-*"))
    shard.unlink()
    assert_load_fails(tmp_path, f"has no {shard.name}", FileNotFoundError)


def test_non_main_rank_does_not_disturb_the_main_save(checkpoint_directory, model_family, monkeypatch):
    model, replace = make_patched_model(model_family, torch.float64), Path.replace

    def replace_after_other_rank(path, target):
        model.save_pretrained(checkpoint_directory, is_main_process=False)
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_after_other_rank)
        model.save_pretrained(checkpoint_directory)
    assert_close(from_pretrained(checkpoint_directory).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("max_bytes", [10, 5_000])
def test_full_disk_preserves_the_previous_checkpoint(checkpoint_directory, model_family, max_bytes):
    model, before = make_patched_model(model_family), read_directory(checkpoint_directory)
    transformers.logging.disable_progress_bar()  # the size limit also applies to its output stream
    with limit_file_size(max_bytes), pytest.raises(OSError, match="no file was replaced"):
        model.save_pretrained(checkpoint_directory)
    assert read_directory(checkpoint_directory) == before
