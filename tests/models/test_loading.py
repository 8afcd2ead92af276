"""Loading gives exactly the saved model, trusts no declared size, and holds one copy of the weights."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save_file
from torch.testing import assert_close

from summ_ops.models import ARCHITECTURES, load_model
from tests.support.corruption import update_json
from tests.support.family_factories import make_hf_model
from tests.support.transformer_factories import make_seq2seq_batch, make_tiny_bart

transformers = pytest.importorskip("transformers")

CHECKPOINTS = Path(__file__).parent.parent / "checkpoints" / "format-1"
T5_OPTIONAL_FIELDS = {"attention_dropout", "activation_dropout"}  # saved only if they differ from dropout_rate


def load_integration(directory, **options):
    from summ_ops.integrations import from_pretrained

    return from_pretrained(directory, **options)


parametrize_loaders = pytest.mark.parametrize("loader", [load_model, load_integration])


@pytest.fixture
def directory(tmp_path):
    make_tiny_bart(dtype=torch.float32).save_pretrained(tmp_path)
    return tmp_path


def pop_weights(directory):
    weights = load((directory / "model.safetensors").read_bytes())
    (directory / "model.safetensors").unlink()
    return weights


@parametrize_loaders
def test_explicit_dtype_is_not_rounded_through_that_of_the_config(directory, loader):
    expected = loader(directory).state_dict()
    update_json(directory / "config.json", dtype="bfloat16")
    assert_close(loader(directory, dtype=torch.float32).state_dict(), expected, rtol=0, atol=0)
    assert next(loader(directory).parameters()).dtype == torch.bfloat16


@parametrize_loaders
@pytest.mark.parametrize("selected", [0, 1])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_index_selects_a_weight_in_two_shards(directory, loader, selected, name):
    expected, weights, key = loader(directory).state_dict(), pop_weights(directory), "model.shared.weight"
    shard_names, save = [f"{i}-{name}" for i in range(2)], torch.save if name.endswith("bin") else save_file
    weight_map = {x: shard_names[i % 2] for i, x in enumerate(weights)} | {key: shard_names[selected]}
    for shard in shard_names:
        save({key: -weights[key]} | {x: weights[x] for x in weights if weight_map[x] == shard}, directory / shard)
    (directory / f"{name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    assert_close(loader(directory).state_dict(), expected, rtol=0, atol=0)


@parametrize_loaders
@pytest.mark.filterwarnings("ignore:Validating sparse tensor")
def test_pickle_cannot_declare_more_than_it_stores(directory, loader):
    weights, shared = pop_weights(directory), torch.zeros(10**5)
    for overrides, message in [
        ({"model.shared.weight": torch.zeros(1).expand(10**9, 16)}, "stores 4 bytes"),
        ({"model.shared.weight": torch.zeros(1).expand(24, 16)}, "stores 4 bytes"),
        ({f"alias.{index}": shared for index in range(50)}, "declares .* bytes of weights"),
        ({"model.shared.weight": torch.zeros(24, 16, device="meta")}, "must hold a state dict"),
        ({"model.shared.weight": torch.zeros(24, 16).to_sparse()}, "must hold a state dict|corrupt"),
    ]:
        torch.save(weights | overrides, directory / "pytorch_model.bin")
        with pytest.raises(ValueError, match=message):
            loader(directory)


@pytest.mark.parametrize("repacking", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_pickled_views_load_exactly(directory, repacking):
    expected, weights = load_model(directory, dtype=torch.bfloat16).state_dict(), pop_weights(directory)
    # Each weight is a transposed view of one storage.
    flat = torch.cat([weight.t().flatten() for weight in weights.values()]).bfloat16()
    parts = flat.split([weight.numel() for weight in weights.values()])
    views = {name: part.view(weights[name].t().shape).t() for name, part in zip(weights, parts, strict=True)}
    views["final_logits_bias"] = views["final_logits_bias"].clone()  # in a second record
    torch.save(views, path := directory / "pytorch_model.bin")
    if repacking is not None:
        with zipfile.ZipFile(path) as archive:
            records = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w", repacking) as archive:
            for name, content in records.items():
                archive.writestr(name, content)
    assert_close(load_model(directory).state_dict(), expected, rtol=0, atol=0)


def test_huge_length_penalty_is_rejected(directory):
    update_json(directory / "generation_config.json", length_penalty=10**400)
    with pytest.raises(ValueError, match="length_penalty"):
        load_model(directory)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_missing_field_is_rejected(name, tmp_path):
    directory = shutil.copytree(CHECKPOINTS / name, tmp_path / name)
    saved = json.loads((directory / "config.json").read_bytes())
    names = saved.keys() & {*ARCHITECTURES[name].config_class.__dataclass_fields__, "num_heads"}
    for field in names - {"prefix", "task_specific_params"} - (T5_OPTIONAL_FIELDS if "t5" in name else set()):
        (directory / "config.json").write_text(json.dumps({key: saved[key] for key in saved.keys() - {field}}))
        with pytest.raises(ValueError, match=f"field {field} is missing"):
            load_model(directory)


@pytest.mark.parametrize(
    ("family", "fields", "options"),
    [
        ("bart", {"encoder_layerdrop": 0.1, "activation_function": "swish", "eos_token_id": [2]}, {}),
        ("bart", {}, {"max_length": 4_096, "min_length": 3}),
        ("bart", {}, {"max_length": 5, "min_length": 9}),
        ("pegasus", {"decoder_layerdrop": 0.1, "activation_function": "gelu_pytorch_tanh"}, {}),
        ("flan-t5", {"feed_forward_proj": "gated-swish", "dense_act_fn": "swish"}, {"disable_compile": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:Unfeasible length")
def test_harmless_settings_give_the_results_of_transformers(directory, family, fields, options):
    if family != "bart":
        make_hf_model(family).save_pretrained(directory)
    update_json(directory / "config.json", **fields), update_json(directory / "generation_config.json", **options)
    hf_model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    model, inputs = load_model(directory), make_seq2seq_batch((7,))
    assert_close(model(**inputs).loss, hf_model(**inputs).loss)
    limit = {} if options.get("max_length") == 5 else {"max_new_tokens": 6}
    assert_close(model.generate(inputs["input_ids"], **limit), hf_model.generate(inputs["input_ids"], **limit))


MEASURE_PEAK = """
import re, sys, torch
from pathlib import Path
from summ_ops.models import load_model

def read_peak_bytes():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

before = read_peak_bytes()
model = load_model(sys.argv[1], dtype=getattr(torch, sys.argv[2]))
print((read_peak_bytes() - before) / sum(weight.nbytes for weight in model.parameters()))
"""


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("dtype", "is_pickle"), [("float32", False), ("bfloat16", False), ("bfloat16", True)])
def test_peak_memory_is_about_the_size_of_the_model(dtype, is_pickle, tmp_path):
    sizes = {"d_model": 512, "vocab_size": 20_000, "encoder_layers": 24, "encoder_ffn_dim": 2_048}
    make_tiny_bart(dtype=torch.float32, **sizes).save_pretrained(tmp_path)
    if is_pickle:
        torch.save(pop_weights(tmp_path), tmp_path / "pytorch_model.bin")
    assert float(subprocess.check_output([sys.executable, "-c", MEASURE_PEAK, tmp_path, dtype])) < 1.3
