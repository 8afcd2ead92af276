"""Token rules, callbacks and config objects in `generate`, against transformers on the same checkpoint."""

import itertools
import json
import math

import pytest
import torch
from torch.testing import assert_close

from summ_ops.decoding import GenerationConfig
from summ_ops.models import Bart, BartConfig
from tests.support import model_factories

transformers = pytest.importorskip("transformers")

PAD, END, VOCAB_SIZE = 1, 2, 16
SIZES = {"vocab_size": VOCAB_SIZE, "d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "init_std": 0.4}
SIZES |= {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
INPUT_IDS = torch.randint(3, VOCAB_SIZE, (6, 12), generator=torch.Generator().manual_seed(0))
INPUT_IDS.masked_fill_(torch.arange(12) > 6 + torch.arange(6)[:, None], PAD)
MODES = {
    "greedy": {"num_beams": 1},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "sampling": {"num_beams": 1, "do_sample": True, "top_k": 1},
}
RULES = {
    "repetition": {"repetition_penalty": 1.7},
    "encoder": {"encoder_no_repeat_ngram_size": 1},
    # No sequence begins with the start token, which transformers 5.17 does not match and later versions do.
    "bad-words": {"bad_words_ids": [[END], [4], *([token, token] for token in range(3, VOCAB_SIZE))]},
    "bias": {"sequence_bias": [[[5], 1.5], [[5, 6], 4.0], [[5, 5, 6], -9.0], [[6, 7], 8.0]]},
    "eos-list": {"eos_token_id": [END, *range(8, VOCAB_SIZE)], "min_new_tokens": 2},
    "start": {"decoder_start_token_id": 0},
}
RULES["all"] = RULES["bias"] | RULES["bad-words"] | {"repetition_penalty": 0.8, "encoder_no_repeat_ngram_size": 2}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    torch.manual_seed(0)
    model, directory = Bart(BartConfig(**SIZES)).double(), tmp_path_factory.mktemp("bart")
    model.logits_bias[END] = 1.5
    model.generation_config = GenerationConfig(max_new_tokens=8)
    model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def models(directory):
    return load_models(directory)


def load_models(directory):
    hf_model = transformers.BartForConditionalGeneration.from_pretrained(directory, dtype=torch.float64)
    return Bart.from_pretrained(directory), hf_model


def generate_tokens(model, **options):
    """Returns each row's tokens. transformers pads a beam search with `pad_token_id` too."""
    return model.generate(INPUT_IDS, attention_mask=INPUT_IDS != PAD, **options).tolist()


def assert_same_tokens(models, options, mode):
    actual, expected = (generate_tokens(model, **options | MODES[mode]) for model in models)
    assert actual == expected
    assert actual != generate_tokens(models[0], **MODES[mode]), "the options have no effect on this model"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rule", RULES)
def test_rules_give_the_tokens_of_transformers(models, rule, mode):
    assert_same_tokens(models, RULES[rule], mode)


def test_beam_scores_include_the_rules_as_in_transformers(models):
    options = RULES["all"] | MODES["beams"] | {"attention_mask": INPUT_IDS != PAD, "return_dict_in_generate": True}
    expected = models[1].generate(INPUT_IDS, output_scores=True, **options).sequences_scores
    assert_close(models[0].generate(INPUT_IDS, **options).sequences_scores.float(), expected)


def test_samples_follow_the_processed_logits_of_transformers(models):
    options = {"num_beams": 1, "do_sample": True, "temperature": 1.5, "max_new_tokens": 1, "repetition_penalty": 4.0}
    options |= {"sequence_bias": {(END,): 3.0, (5,): 2.0}}
    output = models[1].generate(INPUT_IDS[-1:], output_scores=True, return_dict_in_generate=True, **options)
    tokens = models[0].generate(INPUT_IDS[-1:], num_return_sequences=3000, **options)[:, 1]
    assert_close(tokens.bincount(minlength=VOCAB_SIZE) / 3000, output.scores[0][0].softmax(0), atol=0.03, rtol=0)


@pytest.mark.parametrize("mode", MODES)
def test_logits_processors_give_the_tokens_of_transformers(models, mode):
    def list_allowed_tokens(source_index, _):
        return [token for token in range(VOCAB_SIZE) if token != 5 + source_index]

    processors = [
        transformers.EncoderRepetitionPenaltyLogitsProcessor(
            2.0, INPUT_IDS.repeat_interleave(MODES[mode]["num_beams"], 0)
        ),
        transformers.PrefixConstrainedLogitsProcessor(list_allowed_tokens, MODES[mode]["num_beams"]),
        transformers.MinLengthLogitsProcessor(3, END),
    ]
    options = {"logits_processor": transformers.LogitsProcessorList(processors), "forced_bos_token_id": 0}
    assert_same_tokens(models, options | {"repetition_penalty": 1.3}, mode)


@pytest.mark.parametrize("mode", MODES)
def test_stopping_criteria_give_the_tokens_of_transformers(models, mode):
    class StopAtMultipleOfThree(transformers.StoppingCriteria):
        def __call__(self, input_ids, scores, **kwargs):
            return input_ids.sum(1) % 3 == 0

    assert_same_tokens(
        models, {"stopping_criteria": transformers.StoppingCriteriaList([StopAtMultipleOfThree()])}, mode
    )


class RecordingStreamer(list):
    def put(self, value):
        self.append(value.tolist())

    def end(self):
        self.append("end")


def test_a_streamer_receives_what_transformers_sends(models):
    streamers = RecordingStreamer(), RecordingStreamer()
    for model, streamer in zip(models, streamers, strict=True):
        generate_tokens(
            model, num_beams=1, streamer=streamer, eos_token_id=list(range(8, VOCAB_SIZE)), repetition_penalty=9.0
        )
    assert streamers[0] == streamers[1]
    assert any(PAD in tokens for tokens in streamers[0][1:-1])


def test_a_streamer_is_ended_if_the_search_raises(models):
    streamer = RecordingStreamer()
    with pytest.raises(ValueError, match=r"logits_processor must return scores of shape \[6, 16\], not NoneType"):
        generate_tokens(models[0], num_beams=1, streamer=streamer, logits_processor=lambda *_: None)
    assert streamer[-1] == "end"


def test_a_generation_config_of_transformers_gives_its_tokens(models):
    options = {"sequence_bias": {(5,): 1.5, (5, 6): 4.0}, "max_length": 6, "cache_implementation": "dynamic"}
    config = transformers.GenerationConfig(num_beams=2, repetition_penalty=1.4, **options)
    assert_same_tokens(models, {"generation_config": config, "use_cache": True}, "beams")


def test_our_generation_config_replaces_the_defaults(models):
    config = GenerationConfig(num_beams=2, min_new_tokens=11, max_new_tokens=11, temperature=0.5)
    expected = generate_tokens(models[0], num_beams=1, min_new_tokens=11, max_new_tokens=11)
    assert generate_tokens(models[0], generation_config=config, num_beams=1) == expected


def test_a_generator_is_the_only_source_of_randomness(models):
    state, options = torch.get_rng_state(), {"do_sample": True, "temperature": 3.0}
    samples = [
        generate_tokens(models[0], generator=torch.Generator().manual_seed(seed), **options) for seed in (1, 1, 2)
    ]
    assert samples[0] == samples[1] != samples[2]
    assert torch.equal(torch.get_rng_state(), state)


def test_saved_rules_are_applied_by_both_libraries(directory, tmp_path):
    model = Bart.from_pretrained(directory)
    model.generation_config = model.generation_config.replace(**RULES["all"], eos_token_id=[END, 9])
    model.save_pretrained(tmp_path)
    loaded, hf_model = load_models(tmp_path)
    assert loaded.generation_config == model.generation_config
    assert generate_tokens(loaded) == generate_tokens(hf_model)


@pytest.mark.parametrize(
    ("file_name", "options"),
    [
        ("generation_config.json", {"decoder_start_token_id": None}),
        ("generation_config.json", {"cache_implementation": "dynamic", "disable_compile": True, "eos_token_id": [END]}),
        ("generation_config.json", {"decoder_start_token_id": "absent"}),
        ("config.json", {"eos_token_id": [END, 5]}),
        ("config.json", RULES["bias"] | RULES["repetition"] | {"decoder_start_token_id": None}),
    ],
    ids=["null-start", "harmless", "absent-start", "eos-list", "legacy"],
)
def test_saved_options_give_the_tokens_of_transformers(directory, tmp_path, file_name, options):
    for name in {"config.json", "model.safetensors", file_name}:
        (tmp_path / name).write_bytes((directory / name).read_bytes())
    saved = json.loads((tmp_path / file_name).read_text()) | options
    (tmp_path / file_name).write_text(json.dumps({name: value for name, value in saved.items() if value != "absent"}))
    actual, expected = (generate_tokens(model, max_new_tokens=8) for model in load_models(tmp_path))
    assert actual == expected


@pytest.mark.parametrize("name", [name for name in model_factories.GENERATIVE_MODELS if name not in ("hull", "tour")])
def test_every_model_obeys_the_bans(name, device):
    model = model_factories.make_model(name, device, torch.float32)
    inputs = model_factories.make_batch(model, (9, 12), labels=False)

    def list_bigrams(rows):
        return [set(itertools.pairwise(row)) for row in rows.tolist()]

    def generate_bigrams(**options):
        sequences = model.generate(
            **inputs, num_beams=4, num_return_sequences=4, min_new_tokens=4, max_new_tokens=4, **options
        )
        return list_bigrams(sequences[:, 1:])

    size = model.config.vocab_size
    banned = {pair for row in generate_bigrams() for pair in row if max(pair) < size}
    assert banned
    assert not banned & set().union(*generate_bigrams(bad_words_ids=list(banned)))
    # Without the ban, the biases would make the model repeat the first source.
    source = list_bigrams(inputs["input_ids"][:1, :9])[0]
    biases = {pair: 20.0 for pair in source if max(pair) < size}
    assert source & set().union(*generate_bigrams(sequence_bias=biases | {pair[:1]: 9.0 for pair in biases})[:4])
    options = {"sequence_bias": biases | {pair[:1]: 9.0 for pair in biases}, "encoder_no_repeat_ngram_size": 2}
    assert not source & set().union(*generate_bigrams(**options)[:4])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"length_penalty": 10**400}, ValueError, "length_penalty must be a finite number"),
        ({"max_new_tokens": 10**400, "length_penalty": 0}, ValueError, "max_new_tokens must be at most"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty must be at least"),
        ({"encoder_no_repeat_ngram_size": -1}, ValueError, "encoder_no_repeat_ngram_size must be"),
        ({"bad_words_ids": [3]}, ValueError, "bad_words_ids must be a list of non-empty lists"),
        ({"bad_words_ids": [[3, 10**30]]}, ValueError, "bad_words_ids must be ids below 16"),
        ({"sequence_bias": {(3,): math.inf}}, ValueError, "sequence_bias must be pairs"),
        ({"sequence_bias": {(16,): 1.0}}, ValueError, "sequence_bias must be ids below 16"),
        ({"eos_token_id": []}, ValueError, "eos_token_ids must be"),
        ({"decoder_start_token_id": 16}, ValueError, "decoder_start_token_id must be an id below 16"),
        ({"streamer": RecordingStreamer()}, ValueError, "streamer needs num_beams=1"),
        ({"streamer": print}, TypeError, "streamer must have put and end"),
        ({"generator": 1}, TypeError, "generator must be a torch.Generator"),
        ({"logits_processor": [1]}, TypeError, "logits_processor must be a callable"),
        ({"generation_config": {}}, TypeError, "generation_config must be a GenerationConfig"),
        ({"generation_config": transformers.GenerationConfig(num_beam_groups=2)}, ValueError, "num_beam_groups"),
    ],
)
def test_an_invalid_argument_raises_with_its_name(models, options, error, message):
    with pytest.raises(error, match=message):
        generate_tokens(models[0], **options)
