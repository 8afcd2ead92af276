import pytest
import torch
from torch.testing import assert_close

from summ_ops.decoding import GenerationConfig, Prediction, beam_search

transformers = pytest.importorskip("transformers")

PAD, END, VOCAB_SIZE, MAX_NEW_TOKENS = 1, 2, 24, 10
CONSTRAINTS = [
    {},
    {"min_new_tokens": 4, "no_repeat_ngram_size": 2},
    {"no_repeat_ngram_size": 3, "suppress_tokens": [PAD, 5, 7]},
]


class BartDecoder:
    """Its state is each beam's tokens, so that a wrong reorder or a wrong source changes the logits."""

    def __init__(self, bart, input_ids):
        self.bart, self.mask = bart, input_ids != PAD
        self.encoded = bart.model.encoder(input_ids, self.mask).last_hidden_state
        self.tokens = input_ids[:, :0]

    def step(self, tokens):
        self.tokens = torch.cat([self.tokens, tokens[:, None]], dim=1)
        encoded, mask = (x.repeat_interleave(len(tokens) // len(x), dim=0) for x in (self.encoded, self.mask))
        output = self.bart(
            encoder_outputs=(encoded,), attention_mask=mask, decoder_input_ids=self.tokens, use_cache=False
        )
        return Prediction(output.logits[:, -1:])

    def reorder(self, parents):
        self.tokens = self.tokens[parents]

    def keep_sources(self, sources):
        self.encoded, self.mask = self.encoded[sources], self.mask[sources]


@pytest.fixture
def bart(device):
    config = transformers.BartConfig(
        vocab_size=VOCAB_SIZE,
        d_model=16,
        encoder_layers=1,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        max_position_embeddings=16,
        init_std=0.4,
        forced_eos_token_id=None,
    )
    model = transformers.BartForConditionalGeneration(config).double().eval().requires_grad_(False)
    model.final_logits_bias[0, END] = 2.5  # so that sequences end at many lengths
    return model.to(device)


@pytest.fixture
def input_ids(device):
    ids = torch.randint(3, VOCAB_SIZE, (12, 7), generator=torch.Generator().manual_seed(0))
    return ids.masked_fill(torch.arange(7) > torch.arange(12)[:, None] % 7, PAD).to(device)


def run_beam_search(bart, input_ids, **options):
    config = GenerationConfig(max_new_tokens=MAX_NEW_TOKENS, **options)
    starts = torch.full((len(input_ids),), END, device=input_ids.device)  # BART starts with its end token
    return beam_search(BartDecoder(bart, input_ids), starts, config, eos_token_id=END, pad_token_id=PAD)


def run_hf_generate(bart, input_ids, **options):
    return bart.generate(
        input_ids,
        attention_mask=input_ids != PAD,
        max_new_tokens=MAX_NEW_TOKENS,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )


@pytest.mark.slow
@pytest.mark.parametrize("early_stopping", [True, False, "never"])
@pytest.mark.parametrize("length_penalty", [-0.5, 0.0, 1.0, 2.0])
@pytest.mark.parametrize("num_beams", [2, 3, 4, 5])
def test_beam_search_matches_transformers(bart, input_ids, num_beams, length_penalty, early_stopping):
    for constraints, count in zip(CONSTRAINTS, [num_beams, num_beams, 1], strict=True):
        options = constraints | {
            "num_beams": num_beams,
            "num_return_sequences": count,
            "length_penalty": length_penalty,
            "early_stopping": early_stopping,
        }
        actual, expected = run_beam_search(bart, input_ids, **options), run_hf_generate(bart, input_ids, **options)
        assert actual.sequences.tolist() == expected.sequences.tolist()
        assert_close(actual.sequences_scores.float(), expected.sequences_scores)


@pytest.mark.parametrize("constraints", [*CONSTRAINTS, {"no_repeat_ngram_size": 1}, {"min_new_tokens": MAX_NEW_TOKENS}])
def test_one_beam_matches_greedy_search_regardless_of_beam_options(bart, input_ids, constraints):
    actual = run_beam_search(bart, input_ids, num_beams=1, length_penalty=2.0, early_stopping="never", **constraints)
    assert actual.sequences.tolist() == run_hf_generate(bart, input_ids, num_beams=1, **constraints).sequences.tolist()


def test_each_option_changes_the_results(bart, input_ids):
    """Guards the parity tests against a fixture model that is insensitive to the options."""
    variants = [*CONSTRAINTS, {"early_stopping": True}, {"early_stopping": "never"}, {"length_penalty": 0.0}]
    outputs = [run_beam_search(bart, input_ids, num_return_sequences=4, **options) for options in variants]
    assert len({str(output.sequences.tolist()) for output in outputs}) == len(variants)
    assert len(outputs[0].lengths.unique()) >= 5
