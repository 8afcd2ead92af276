import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from summ_ops.decoding import GenerationConfig
from summ_ops.models import Bart, BartConfig, load_model
from summ_ops.models.serialization.bart_converter import BartConverter
from summ_ops.models.serialization.checkpoint import CheckpointContents
from tests.support.corruption import update_json
from tests.support.recurrent_factories import compute_gradients
from tests.support.transformer_factories import (
    BART_FIELDS,
    EOS,
    PAD,
    make_seq2seq_batch,
    make_sources,
    make_tiny_bart,
    randomize_weights,
)

transformers = pytest.importorskip("transformers")


def make_model_pair(directory, device="cpu", **fields):
    """Saves a transformers model to `directory`, and returns the `Bart` loaded from it and the original."""
    hf_model = randomize_weights(
        transformers.BartForConditionalGeneration(transformers.BartConfig(**BART_FIELDS | fields))
    )
    hf_model.save_pretrained(directory)
    return Bart.from_pretrained(directory).to(device), hf_model.to(device)


def assert_same_training(model, hf_model, inputs, **tolerance):
    expected = hf_model(**inputs)
    loss = model(**inputs).loss
    assert_close(loss, expected.loss, **tolerance)
    shifted = hf_model.prepare_decoder_input_ids_from_labels(inputs["labels"])
    assert_close(model(inputs["input_ids"], decoder_input_ids=shifted).logits, expected.logits, **tolerance)

    native_gradients = compute_gradients(model, loss) | {"logits_bias": model.logits_bias}
    native = CheckpointContents(vars(model.config), model.generation_config.to_dict(), native_gradients)
    actual = BartConverter().convert_to_hf(native).weights
    del actual["final_logits_bias"]
    assert_close(actual, compute_gradients(hf_model, expected.loss), **tolerance)


@pytest.mark.parametrize("lengths", [(17, 3, 9), (48,)], ids=["ragged", "unpadded"])
@pytest.mark.parametrize(
    "fields",
    [{}, {"scale_embedding": True, "activation_function": "relu"}, {"activation_function": "gelu_new"}],
    ids=str,
)
def test_logits_loss_and_gradients_match_transformers(tmp_path, device, fields, lengths):
    assert_same_training(
        *make_model_pair(tmp_path, device, **fields), make_seq2seq_batch(lengths, device), rtol=1e-4, atol=1e-5
    )


@pytest.mark.download
@pytest.mark.parametrize("name", ["facebook/bart-base", "facebook/bart-large-cnn"])
def test_pretrained_weights_match_transformers(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["The river rose overnight, and the town closed both of its bridges until Friday. " * 4, "Rain is due."]
    inputs = dict(
        tokenizer(texts, text_target=["Bridges close as river rises", "Rain"], padding=True, return_tensors="pt")
    )
    inputs["labels"][inputs["labels"] == PAD] = -100
    model, hf_model = load_model(name), transformers.BartForConditionalGeneration.from_pretrained(name)
    assert_same_training(model, hf_model, inputs, rtol=1e-3, atol=1e-3)
    del inputs["labels"]
    assert model.generate(**inputs, max_length=60).tolist() == hf_model.generate(**inputs, max_length=60).tolist()


def test_parameter_counts_match_the_published_models():
    base = {"d_model": 768, "encoder_layers": 6, "decoder_layers": 6, "encoder_ffn_dim": 3072, "decoder_ffn_dim": 3072}
    with torch.device("meta"):
        counts = [
            sum(parameter.numel() for parameter in Bart(BartConfig(**fields)).parameters()) for fields in (base, {})
        ]
    assert counts == [139_420_416, 406_291_456]


def test_decoder_start_token_is_eos():
    labels = torch.tensor([[0, 100, 2, -100]])
    assert make_tiny_bart(vocab_size=101).get_decoder_input_ids(labels, labels, None).tolist() == [[2, 0, 100, 2]]


def test_label_smoothing_matches_cross_entropy(device):
    model, inputs = make_tiny_bart(device), make_seq2seq_batch(device=device)
    logits = model(
        inputs["input_ids"], decoder_input_ids=model.get_decoder_input_ids(inputs["input_ids"], inputs["labels"], None)
    )
    expected = torch.nn.functional.cross_entropy(logits.logits.mT, inputs["labels"], label_smoothing=0.1)
    assert_close(model(**inputs, label_smoothing=0.1).loss, expected)
    assert_close(logits.log_probs, logits.logits.log_softmax(2))


@pytest.mark.parametrize("forced_eos_token_id", [None, EOS])
def test_checkpoint_round_trips_through_transformers(tmp_path, forced_eos_token_id):
    model, inputs = make_tiny_bart(dtype=torch.float32), make_seq2seq_batch()
    model.generation_config = model.generation_config.replace(
        max_new_tokens=3, forced_eos_token_id=forced_eos_token_id, num_beams=2
    )
    model.save_pretrained(tmp_path / "native")
    hf_model, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "native", output_loading_info=True)
    assert not any(report.values())
    assert_close(hf_model(**inputs).loss, model(**inputs).loss)
    del inputs["labels"]
    for lengths in ({}, {"max_length": 9, "min_length": 7}):
        assert hf_model.generate(**inputs, **lengths).tolist() == model.generate(**inputs, **lengths).tolist()

    hf_model.save_pretrained(tmp_path / "hf")
    for directory in ("native", "hf"):
        reloaded = load_model(tmp_path / directory)
        assert (reloaded.config, reloaded.generation_config) == (model.config, model.generation_config)
        assert_close(reloaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("weight_format", ["shards", "torch", "base-model"])
def test_alternative_weight_formats_load(tmp_path, weight_format):
    model, hf_model = make_model_pair(tmp_path / "default")
    directory = tmp_path / weight_format
    (hf_model.model if weight_format == "base-model" else hf_model).save_pretrained(
        directory, max_shard_size="20KB" if weight_format == "shards" else "1GB"
    )
    if weight_format == "torch":
        (directory / "model.safetensors").unlink()
        torch.save(hf_model.state_dict(), directory / "pytorch_model.bin")
    if weight_format == "base-model":
        model.logits_bias.zero_()
    assert (directory / "model.safetensors").exists() == (weight_format == "base-model")
    assert_close(load_model(directory).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_generation_options_load_from_either_config_file(tmp_path):
    make_model_pair(tmp_path)
    options = {"max_length": 20, "min_length": 5, "num_beams": 3, "forced_bos_token_id": 0, "repetition_penalty": 1.0}
    expected = GenerationConfig(
        max_new_tokens=19, min_new_tokens=4, num_beams=3, forced_bos_token_id=0, forced_eos_token_id=2
    )
    update_json(tmp_path / "generation_config.json", **options)
    assert load_model(tmp_path).generation_config == expected
    (tmp_path / "generation_config.json").unlink()
    update_json(tmp_path / "config.json", **options, forced_eos_token_id=2)
    assert load_model(tmp_path).generation_config == expected
    update_json(tmp_path / "config.json", forced_bos_token_id=None, force_bos_token_to_be_generated=True)
    assert load_model(tmp_path).generation_config == expected


def test_default_options_saved_by_hf_trainer_are_accepted(tmp_path):
    model, hf_model = make_model_pair(tmp_path)
    update_json(tmp_path / "generation_config.json", **hf_model.generation_config._get_default_generation_params())
    assert load_model(tmp_path).generation_config == model.generation_config.replace(
        max_new_tokens=19, forced_eos_token_id=None
    )


def test_config_dtype_overrides_weight_dtype(tmp_path):
    make_model_pair(tmp_path)[1].half().save_pretrained(tmp_path)
    assert load_model(tmp_path).embedding.weight.dtype == torch.float16
    update_json(tmp_path / "config.json", dtype="float32")
    assert load_model(tmp_path).embedding.weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("config.json", {"model_type": "gpt2"}, "holds a 'gpt2' model"),
        ("config.json", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("config.json", {"activation_function": "mish"}, "activation_function must be one of"),
        ("config.json", {"encoder_layers": 2}, "layers.2.* is not part of the model"),
        ("generation_config.json", {"encoder_repetition_penalty": 1.3}, "encoder_repetition_penalty"),
    ],
)
def test_unsupported_settings_are_rejected(tmp_path, name, fields, message):
    make_model_pair(tmp_path)
    update_json(tmp_path / name, **fields)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)
    if name != "config.json":
        assert load_model(tmp_path, generation_config=GenerationConfig(num_beams=7)).generation_config.num_beams == 7


def test_untied_output_layer_is_rejected(tmp_path):
    make_model_pair(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file(
        {name: weight.clone() for name, weight in weights.items()} | {"lm_head.weight": torch.ones(24, 16)},
        tmp_path / "w",
    )
    (tmp_path / "w").replace(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="only tied embeddings"):
        load_model(tmp_path)


def test_length_above_position_limit_raises():
    model = make_tiny_bart()
    with pytest.raises(ValueError, match="input_ids has 49 tokens, but this model has 48"):
        model.generate(make_sources([49]))
    with pytest.raises(ValueError, match="labels has 49 tokens"):
        model(make_sources([5]), labels=make_sources([49]))
    with pytest.raises(ValueError, match="max_new_tokens must be at most 48"):
        model.generate(make_sources([5]), max_new_tokens=49)
    assert model.generate(make_sources([48]), min_new_tokens=48).shape == (1, 49)
