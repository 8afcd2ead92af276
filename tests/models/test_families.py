"""mBART, Pegasus, LED, T5 and mT5 give transformers' results, and share their checkpoints with it."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from summ_ops.models import LEDConfig, MT5Config, T5Config, load_model
from summ_ops.models.serialization.checkpoint import CheckpointContents
from summ_ops.models.serialization.converters import CONVERTERS
from tests.support.corruption import update_json
from tests.support.family_factories import FAMILIES, make_hf_model
from tests.support.transformer_factories import make_seq2seq_batch, make_sources

transformers = pytest.importorskip("transformers")
parametrize_families = pytest.mark.parametrize("name", FAMILIES)
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


def make_model_pair(name, directory, device="cpu", **fields):
    hf_model = make_hf_model(name, **fields)
    hf_model.save_pretrained(directory)
    return load_model(directory).to(device), hf_model.to(device)


def make_inputs(name, device="cpu", lengths=(17, 3, 9), global_step=7):
    inputs = make_seq2seq_batch(lengths, device)
    inputs["labels"] = make_sources([14, 2, 5][: len(lengths)], device)  # longer than T5's maximum distance
    inputs["labels"][inputs["labels"] == 1] = -100
    if name == "led" and global_step:
        inputs["global_attention_mask"] = torch.zeros_like(inputs["input_ids"])
        inputs["global_attention_mask"][:, ::global_step] = 1
    return inputs | {"attention_mask": inputs["attention_mask"].long()}


def assert_same_training(model, hf_model, inputs, **tolerance):
    expected, loss = hf_model(**inputs), model(**inputs).loss
    assert_close(loss, expected.loss, **tolerance)
    shifted = hf_model.prepare_decoder_input_ids_from_labels(inputs["labels"])
    assert_close(model(**inputs | {"labels": None}, decoder_input_ids=shifted).logits, expected.logits, **tolerance)

    loss.backward(), expected.loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    native = CheckpointContents(vars(model.config), model.generation_config.to_dict(), gradients)
    hf_gradients = {name: weight.grad for name, weight in hf_model.named_parameters() if weight.grad is not None}
    assert_close(CONVERTERS[model.architecture].convert_to_hf(native).weights, hf_gradients, **tolerance)


def assert_same_tokens(model, hf_model, inputs, **options):
    sources = {name: tensor for name, tensor in inputs.items() if name != "labels"}
    for num_beams in 1, 3:
        expected = hf_model.generate(**sources, num_beams=num_beams, **options).tolist()
        output = model.generate(**sources, num_beams=num_beams, **options, return_dict_in_generate=True)
        assert output.sequences.shape[1] == len(expected[0])
        for actual_ids, expected_ids, length in zip(output.sequences.tolist(), expected, output.lengths, strict=True):
            assert actual_ids[:length] == expected_ids[:length]


@parametrize_families
def test_logits_loss_gradients_and_tokens_match_transformers(name, tmp_path, device):
    model, hf_model = make_model_pair(name, tmp_path, device)
    assert_same_training(model, hf_model, make_inputs(name, device), **TOLERANCE)
    assert_same_tokens(model, hf_model, make_inputs(name, device), max_new_tokens=12, no_repeat_ngram_size=2)


@pytest.mark.parametrize(
    ("lengths", "global_step"),
    [((17, 3, 9), 0), ((17, 3, 9), 1), ((40,), 50), ((40,), 2)],
    ids=["none", "all", "first-unpadded", "many-unpadded"],
)
def test_led_matches_transformers_for_any_number_of_global_tokens(lengths, global_step, tmp_path, device):
    inputs = make_inputs("led", device, lengths, global_step)
    assert_same_training(*make_model_pair("led", tmp_path, device), inputs, **TOLERANCE)


@parametrize_families
def test_transformers_opens_a_saved_model(name, tmp_path):
    tasks = {"summarization": {"prefix": "summarize: ", "num_beams": 3}, "other": {"prefix": "x"}}
    model, original = make_model_pair(name, tmp_path / "original", task_specific_params=tasks)
    model.save_pretrained(tmp_path / "saved")
    reopened, info = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not any(info.values())
    assert (model.config.prefix, reopened.config.task_specific_params) == ("summarize: ", tasks)
    assert_close(reopened(**make_inputs(name)).logits, original(**make_inputs(name)).logits)
    assert load_model(tmp_path / "saved").config == model.config


def test_pegasus_computes_the_positions_that_a_checkpoint_omits(tmp_path):
    make_hf_model("pegasus").save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file({x: weights[x] for x in weights if "embed_positions" not in x}, tmp_path / "model.safetensors")
    expected = make_hf_model("pegasus").model.encoder.embed_positions.create_weight()
    model = load_model(tmp_path)
    assert_close((model.encoder.positions.weight, model.decoder.positions.weight), (expected, expected))


@pytest.mark.parametrize(("name", "is_tied"), [("t5", True), ("flan-t5", False)])
def test_t5_reads_the_config_of_earlier_transformers_versions(name, is_tied, tmp_path):
    make_hf_model(name).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_bytes()) | {"tie_word_embeddings": is_tied}
    derived_fields = ("scale_decoder_outputs", "dense_act_fn", "is_gated_act")
    (tmp_path / "config.json").write_text(json.dumps({x: config[x] for x in config if x not in derived_fields}))
    expected = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)(**make_inputs(name)).loss
    assert_close(load_model(tmp_path)(**make_inputs(name)).loss, expected)


@pytest.mark.parametrize("name", ["t5", "flan-t5"])
def test_t5_in_float16_survives_activations_above_its_range(name, tmp_path, device):
    model, inputs = make_model_pair(name, tmp_path, device)[0], make_inputs(name, device)
    for layer in model.encoder.layers[0], model.decoder.layers[0]:
        layer.contract.weight.detach().mul_(50_000)
    outputs = []
    handle = model.encoder.layers[0].register_forward_hook(lambda module, args, output: outputs.append(output))
    expected = model(**inputs).loss
    handle.remove()
    assert outputs[0].abs().max() > torch.finfo(torch.float16).max
    with torch.autocast(device, torch.float16):
        assert_close(model(**inputs).loss, expected, rtol=0.01, atol=0)
    assert_close(model.half()(**inputs).loss, expected, rtol=0.01, atol=0)
    assert (
        model.generate(inputs["input_ids"], max_new_tokens=3, return_dict_in_generate=True)
        .sequences_scores.isfinite()
        .all()
    )


@pytest.mark.parametrize(
    ("config_class", "fields"),
    [
        (LEDConfig, {"attention_window": 5}),
        (LEDConfig, {"attention_window": [4, 4]}),
        (LEDConfig, {"scale_embedding": True}),
        (T5Config, {"decoder_ffn_dim": 7}),
        (T5Config, {"relative_attention_num_buckets": 2}),
        (T5Config, {"relative_attention_max_distance": 10**9}),
        (T5Config, {"prefix": 1}),
        (T5Config, {"task_specific_params": {"summarization": 1}}),
        (MT5Config, {"scale_decoder_outputs": True}),
    ],
)
def test_invalid_field_is_rejected_by_name(config_class, fields):
    with pytest.raises(ValueError, match=f"{next(iter(fields))} must be"):
        config_class(**fields)


def test_eos_token_id_may_be_a_list(tmp_path):
    make_hf_model("t5").save_pretrained(tmp_path)
    update_json(tmp_path / "config.json", eos_token_id=[1])
    assert load_model(tmp_path).config.eos_token_id == 1


@pytest.mark.download
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-base"])
def test_pretrained_t5_matches_transformers(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["summarize: The river rose overnight, and the town closed both bridges until Friday.", "Is rain due?"]
    inputs = dict(
        tokenizer(texts, text_target=["Bridges close as river rises", "Yes"], padding=True, return_tensors="pt")
    )
    inputs["labels"][inputs["labels"] == tokenizer.pad_token_id] = -100
    model, hf_model = load_model(name), transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    assert_same_training(model, hf_model, inputs, rtol=1e-3, atol=1e-3)
    assert_same_tokens(model, hf_model, inputs, max_new_tokens=16)
    with torch.no_grad():
        assert_close(model(**inputs).loss, model.half()(**inputs).loss, rtol=0.01, atol=0)
