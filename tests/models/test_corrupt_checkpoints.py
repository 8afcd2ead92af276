"""Loading a corrupt checkpoint of any architecture raises an error that names the file and the cause."""

import itertools
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save_file
from torch.testing import assert_close

from summ_ops.io.checkpoint_files import CONFIG_FILE, GENERATION_CONFIG_FILE, WEIGHTS_FILE
from summ_ops.models import ARCHITECTURES, load_model
from summ_ops.models.serialization.checkpoint import FORMAT_VERSION
from tests.support.corruption import limit_file_size, read_directory, truncate_file, update_json, write_weights
from tests.support.recurrent_factories import make_recurrent_model

CHECKPOINTS = Path(__file__).parent.parent / "checkpoints" / f"format-{FORMAT_VERSION}"


def copy_checkpoint(name, tmp_path):
    return shutil.copytree(CHECKPOINTS / name, tmp_path / name)


@pytest.fixture(params=ARCHITECTURES)
def checkpoint_directory(request, tmp_path):
    return copy_checkpoint(request.param, tmp_path)


def assert_load_fails(checkpoint_directory, message, error=ValueError):
    before = read_directory(checkpoint_directory)
    with pytest.raises(error, match=message) as raised:
        load_model(checkpoint_directory)
    assert str(checkpoint_directory) in str(raised.value)
    assert read_directory(checkpoint_directory) == before


def test_truncated_file_is_rejected(checkpoint_directory):
    for name, fraction in itertools.product((CONFIG_FILE, GENERATION_CONFIG_FILE, WEIGHTS_FILE), (0, 0.001, 0.5, 0.98)):
        with truncate_file(checkpoint_directory / name, fraction):
            assert_load_fails(checkpoint_directory, f"{name} is truncated or corrupt")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda weight: None, "is missing"),
        (lambda weight: weight[None], "has shape"),
        (lambda weight: weight.sum(), "has shape|classes"),
        (lambda weight: weight.char(), "as I8"),
        (lambda weight: weight.to(torch.float8_e4m3fn), "as F8"),
    ],
    ids=["missing", "wrong-shape", "scalar", "integer", "float8"],
)
def test_invalid_weight_is_rejected(checkpoint_directory, transform, cause):
    weights = load((checkpoint_directory / WEIGHTS_FILE).read_bytes())
    names = sorted(weights.keys() - {"final_logits_bias"})  # optional in transformers
    if checkpoint_directory.name == "pegasus":  # its position tables are computed if they are missing
        names = [name for name in names if "embed_positions" not in name]
    for name in names[0], names[len(names) // 2], names[-1]:
        write_weights(checkpoint_directory / WEIGHTS_FILE, weights | {name: transform(weights[name])})
        assert_load_fails(checkpoint_directory, rf"{WEIGHTS_FILE} .*({cause})")


def test_weights_of_another_model_are_rejected(checkpoint_directory):
    write_weights(
        checkpoint_directory / WEIGHTS_FILE,
        load((checkpoint_directory / WEIGHTS_FILE).read_bytes()) | {"extra": torch.ones(2)},
    )
    assert_load_fails(checkpoint_directory, f"{WEIGHTS_FILE} does not match the config: extra is not part of the model")
    write_weights(checkpoint_directory / WEIGHTS_FILE, {})
    assert_load_fails(checkpoint_directory, f"{WEIGHTS_FILE} does not match the config")
    shutil.copy(
        CHECKPOINTS / ("seq2seq" if checkpoint_directory.name != "seq2seq" else "bart") / WEIGHTS_FILE,
        checkpoint_directory,
    )
    assert_load_fails(checkpoint_directory, f"{WEIGHTS_FILE} does not match the config")


@pytest.mark.slow
def test_field_with_wrong_type_or_excessive_size_is_rejected(checkpoint_directory):
    saved = json.loads((checkpoint_directory / CONFIG_FILE).read_bytes())
    for name in saved.keys() & ARCHITECTURES[checkpoint_directory.name].config_class.__dataclass_fields__:
        for value in (
            7 if name.endswith("_lang") else "many",
            [[1]],
            -1,
            10**30 if type(saved[name]) is int else {"a": 1},
        ):
            update_json(checkpoint_directory / CONFIG_FILE, **saved | {name: value})
            assert_load_fails(checkpoint_directory, f"{CONFIG_FILE}.* {name} must be")
    for name in "vocab_size", "hidden_size", "d_model", "max_position_embeddings":
        if name in saved and (checkpoint_directory.name, name) != ("pointer-network", "vocab_size"):
            update_json(checkpoint_directory / CONFIG_FILE, **saved | {name: 10**9})
            assert_load_fails(checkpoint_directory, f"{WEIGHTS_FILE} does not match the config: .* need far more")
    update_json(checkpoint_directory / CONFIG_FILE, **saved | {"format_version": FORMAT_VERSION + 1})
    assert_load_fails(checkpoint_directory, f"{CONFIG_FILE} has format {FORMAT_VERSION + 1}.*Upgrade")


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        (CONFIG_FILE, {"architectures": 5}, "architectures in .* must be a list"),
        (CONFIG_FILE, {"id2label": ["a", "b", "c"]}, "id2label must map"),
        (CONFIG_FILE, {"id2label": {"0": "a", "1": "b"}}, "3 classes, but id2label names the ids 0, 1"),
        (CONFIG_FILE, {"dtype": "int8"}, "dtype is torch.int8"),
        (CONFIG_FILE, {"decoder_layers": 10**9}, "decoder_layers must be .* at most 1,000"),
        (GENERATION_CONFIG_FILE, {"num_beams": 10**9}, "num_beams must be at most 65,536"),
    ],
)
def test_invalid_transformers_fields_are_rejected(name, fields, message, tmp_path):
    checkpoint_directory = copy_checkpoint("bart-classifier", tmp_path)
    update_json(checkpoint_directory / name, **fields)
    assert_load_fails(checkpoint_directory, message)


@pytest.mark.parametrize("name", ["fc1.weight", "self_attn.k_proj.bias"])
def test_error_uses_the_saved_weight_name(name, tmp_path):
    checkpoint_directory = copy_checkpoint("bart", tmp_path)
    write_weights(
        checkpoint_directory / WEIGHTS_FILE,
        load((checkpoint_directory / WEIGHTS_FILE).read_bytes()) | {f"model.decoder.layers.0.{name}": None},
    )
    assert_load_fails(
        checkpoint_directory,
        r"decoder\.layers\.0\.(fc1\.weight|self_attn\.{q,k,v}_proj\.bias, q has shape \[4\], k) is missing",
    )


def test_sharded_checkpoint_is_validated(tmp_path):
    checkpoint_directory = copy_checkpoint("bart", tmp_path)
    weights, index = (
        load((checkpoint_directory / WEIGHTS_FILE).read_bytes()),
        checkpoint_directory / "model.safetensors.index.json",
    )
    (checkpoint_directory / WEIGHTS_FILE).unlink()
    weight_map = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(weights)}
    for shard in set(weight_map.values()):
        save_file({name: weights[name] for name in weights if weight_map[name] == shard}, checkpoint_directory / shard)
    index.write_text(json.dumps({"weight_map": weight_map}))
    assert_close(
        load_model(checkpoint_directory).state_dict(), load_model(CHECKPOINTS / "bart").state_dict(), rtol=0, atol=0
    )

    for path in index, checkpoint_directory / "part-1.safetensors":
        with truncate_file(path, 0.5):
            assert_load_fails(checkpoint_directory, f"{path.name} is truncated")
    (checkpoint_directory / "part-1.safetensors").unlink()
    assert_load_fails(checkpoint_directory, r"has no part-1\.safetensors", FileNotFoundError)
    for weight_map in None, ["part-0.safetensors"], {"a": 1}, {"a": "../bart/part-0.safetensors"}:
        update_json(index, **{"weight_map": weight_map})
        assert_load_fails(checkpoint_directory, "index.json must have a weight_map")


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_bin_file_is_validated(zipped, tmp_path):
    checkpoint_directory = copy_checkpoint("bart", tmp_path)
    weights, path = load((checkpoint_directory / WEIGHTS_FILE).read_bytes()), checkpoint_directory / "pytorch_model.bin"
    (checkpoint_directory / WEIGHTS_FILE).unlink()
    torch.save(weights, path, _use_new_zipfile_serialization=zipped)
    for fraction in 0, 0.0005, 0.01, 0.1, 0.5, 0.99:
        with truncate_file(path, fraction):
            assert_load_fails(checkpoint_directory, "pytorch_model.bin is truncated or corrupt: .")
    for content in [1], {"model": weights}, {name: weight.long() for name, weight in weights.items()}:
        torch.save(content, path)
        assert_load_fails(checkpoint_directory, "pytorch_model.bin must hold a state dict")


def test_mixed_dtypes_load_without_rounding(tmp_path):
    checkpoint_directory = copy_checkpoint("seq2seq", tmp_path)
    weights = load((checkpoint_directory / WEIGHTS_FILE).read_bytes())
    mixed = {name: weights[name].to((torch.float16, torch.bfloat16)[i % 2]) for i, name in enumerate(weights)}
    write_weights(checkpoint_directory / WEIGHTS_FILE, mixed)
    assert_close(
        load_model(checkpoint_directory).state_dict(),
        {name: weight.float() for name, weight in mixed.items()},
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("max_bytes", [10, 1_000])
def test_full_disk_preserves_the_previous_checkpoint(checkpoint_directory, max_bytes):
    model, before = load_model(checkpoint_directory, dtype=torch.float64), read_directory(checkpoint_directory)
    with (
        limit_file_size(max_bytes),
        pytest.raises(OSError, match=f"File too large.*no file was replaced.*{checkpoint_directory.name}"),
    ):
        model.save_pretrained(checkpoint_directory)
    assert read_directory(checkpoint_directory) == before


def save_until_killed(model, checkpoint_directory, rename_count):
    """Saves in a child process that receives SIGKILL after `rename_count` renames, so that no cleanup runs."""
    if child_pid := os.fork():
        assert os.waitpid(child_pid, 0)[1] == signal.SIGKILL
        return
    calls = itertools.count()

    def wrap_rename(rename):
        return lambda *paths: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == rename_count else rename(*paths)

    try:
        Path.rename, Path.replace = wrap_rename(Path.rename), wrap_rename(Path.replace)
        model.save_pretrained(checkpoint_directory)
    finally:
        os._exit(0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("rename_count", range(5))
def test_killed_save_never_loads_mixed_files(rename_count, tmp_path):
    old, new = make_recurrent_model(dropout=0.1), make_recurrent_model(dropout=0.2, std=1.0)
    old.save_pretrained(tmp_path)
    save_until_killed(new, tmp_path, rename_count)
    if 0 < rename_count < 4:
        assert_load_fails(tmp_path, r"interrupted.*move the files in .*\.summ_ops-saved-")
        for path in tmp_path.glob(".summ_ops-saved-*/*"):
            path.replace(tmp_path / path.name)
    loaded, expected = load_model(tmp_path), new if rename_count else old
    assert loaded.config == expected.config
    assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_next_save_removes_stale_staging_directories(tmp_path):
    for rename_count in 0, 2:
        save_until_killed(make_recurrent_model(), tmp_path, rename_count)
    (stale_directory,) = tmp_path.glob(".summ_ops-saving-*")
    os.utime(stale_directory, (0, 0))
    make_recurrent_model(dropout=0.3).save_pretrained(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [CONFIG_FILE, GENERATION_CONFIG_FILE, WEIGHTS_FILE]
    assert load_model(tmp_path).config.dropout == 0.3


def test_concurrent_saves_to_one_directory_succeed(tmp_path):
    model = make_recurrent_model()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model.save_pretrained, [tmp_path] * 60))
    assert sorted(path.name for path in tmp_path.iterdir()) == [CONFIG_FILE, GENERATION_CONFIG_FILE, WEIGHTS_FILE]
    assert_close(load_model(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)
