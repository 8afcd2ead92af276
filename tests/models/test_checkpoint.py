import pytest
from torch.testing import assert_close

from summ_ops.models import PointerGenerator, Seq2Seq, load_model
from tests.support.corruption import update_json
from tests.support.recurrent_factories import collate_examples, make_example, make_recurrent_model, parametrize_modes

FILES = ["config.json", "generation_config.json", "model.safetensors"]


@pytest.fixture
def checkpoint_directory(tmp_path):
    make_recurrent_model().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@parametrize_modes
def test_checkpoint_round_trips(mode, device, tmp_path):
    model = make_recurrent_model(device, dropout=0.1, **mode).eval()
    model.generation_config = model.generation_config.replace(num_beams=2, max_new_tokens=5, early_stopping="never")
    model.save_pretrained(tmp_path)
    loaded = load_model(str(tmp_path)).to(device)

    assert sorted(path.name for path in tmp_path.iterdir()) == FILES
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    assert (type(loaded), loaded.config, loaded.generation_config) == (
        type(model),
        model.config,
        model.generation_config,
    )
    assert not loaded.training
    inputs = collate_examples([make_example(model, 5, 3)], device)
    assert_close(loaded(**inputs).loss, model(**inputs).loss)
    assert loaded.generate(inputs["input_ids"]).tolist() == model.generate(inputs["input_ids"]).tolist()


def test_weights_round_trip_bitwise(dtype, tmp_path):
    model = make_recurrent_model(dtype=dtype)
    model.save_pretrained(tmp_path)
    assert_close(load_model(tmp_path).state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("input_feeding", [True, False])
def test_enabling_coverage_preserves_the_likelihood(input_feeding, device, tmp_path):
    before = make_recurrent_model(device, input_feeding=input_feeding)
    before.save_pretrained(tmp_path)
    after = PointerGenerator.from_pretrained(tmp_path, coverage=True).to(device)
    inputs = collate_examples([make_example(before, 6, 4)], device)
    output = after(**inputs)
    output.loss.backward()

    assert_close(output.nll_loss, before(**inputs).loss)
    assert output.coverage_loss > 0
    assert (after.attention.coverage_weight == 0).all()
    assert (after.attention.coverage_weight.grad != 0).any()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_missing_file_error_names_the_file(checkpoint_directory, name):
    (checkpoint_directory / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {name}"):
        load_model(checkpoint_directory)


def test_generation_options_are_optional_and_checked(checkpoint_directory):
    update_json(checkpoint_directory / "generation_config.json", typical_p=0.5)
    with pytest.raises(ValueError, match=r"generation_config\.json.*typical_p"):
        load_model(checkpoint_directory)
    (checkpoint_directory / "generation_config.json").unlink()
    assert load_model(checkpoint_directory).generation_config == make_recurrent_model().generation_config


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format_version": 2}, "has format 2.*Upgrade"),
        ({"format_version": None}, "not a summ_ops config"),
        ({"architecture": "perceiver"}, "unknown architecture 'perceiver'"),
        ({"layers": 2}, r"no fields \['layers'\]"),
        ({"hidden_size": "6"}, "hidden_size must be a positive integer"),
        ({"vocab_size": 13}, r"does not match the config.*embedding.weight has shape \[12, 5\], not \[13, 5\]"),
        ({"coverage": True}, "coverage_weight is missing"),
    ],
)
def test_invalid_config_is_rejected(checkpoint_directory, fields, message):
    update_json(checkpoint_directory / "config.json", **fields)
    with pytest.raises(ValueError, match=message):
        load_model(checkpoint_directory)


def test_disabling_trained_coverage_is_rejected(tmp_path):
    make_recurrent_model(coverage=True).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="coverage cannot be False"):
        load_model(tmp_path, coverage=False)


def test_architecture_mismatch_is_rejected(checkpoint_directory):
    with pytest.raises(ValueError, match="holds a 'pointer-generator', not a 'seq2seq'"):
        Seq2Seq.from_pretrained(checkpoint_directory)


def test_config_with_bom_and_crlf_loads(checkpoint_directory):
    path = checkpoint_directory / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_model(checkpoint_directory).config == make_recurrent_model().config


def test_mistyped_path_is_not_sent_to_the_hub(checkpoint_directory, monkeypatch):
    requests = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **options: requests.append(name))
    monkeypatch.chdir(checkpoint_directory.parent)
    for name in ("modle", "model/best", "./runs/best", str(checkpoint_directory / "a" / "b")):
        with pytest.raises(FileNotFoundError, match="no checkpoint directory"):
            load_model(name)
    with pytest.raises(NotADirectoryError, match="is a file"):
        load_model(checkpoint_directory / "model.safetensors")
    assert requests == []
