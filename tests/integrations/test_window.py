import pytest
import torch
from torch.testing import assert_close

from summ_ops.integrations import use_window_attention
from summ_ops.models import Bart, TopDown
from tests.support.hf_factories import compute_gradients, make_hf_model, record_operators
from tests.support.transformer_factories import BART_FIELDS, make_seq2seq_batch

POSITION_COUNT, TABLE_NAME = BART_FIELDS["max_position_embeddings"], "model.encoder.embed_positions.weight"


def run_with_dense_mask(base, inputs, radius, global_tokens=0):
    """Returns an unpatched model's output under the equivalent dense attention mask."""
    mask = inputs["attention_mask"]
    i = torch.arange(mask.shape[1])
    band = ((i[:, None] - i).abs() <= radius) | (i[:, None] < global_tokens) | (i < global_tokens)
    return base(**inputs, encoder_outputs=base.get_encoder()(inputs["input_ids"], band & mask[:, None, None]))


@pytest.mark.parametrize(("radius", "global_tokens"), [(0, 0), (2, 0), (2, 2)])
def test_window_matches_dense_mask(radius, global_tokens):
    model, base = (
        use_window_attention(make_hf_model("bart"), radius, global_tokens=global_tokens),
        make_hf_model("bart"),
    )
    with record_operators() as operator_names:
        output = model(**make_seq2seq_batch())
        grads = compute_gradients(model, output.loss)
    expected = run_with_dense_mask(base, make_seq2seq_batch(), radius, global_tokens)
    assert (
        operator_names
        == ["attention"] * BART_FIELDS["encoder_layers"] + ["attention_backward"] * BART_FIELDS["encoder_layers"]
    )
    assert_close(output.logits, expected.logits)
    assert_close(grads, compute_gradients(base, expected.loss))


@pytest.mark.slow
def test_each_backend_matches_dense_mask(backend, device):
    model = use_window_attention(make_hf_model("bart", torch.float32), 2).to(device)
    assert_close(
        model(**make_seq2seq_batch(device=device)).logits.cpu(),
        run_with_dense_mask(make_hf_model("bart"), make_seq2seq_batch(), 2).logits.float(),
    )


@pytest.mark.parametrize("global_tokens", [0, 1])
def test_padding_is_not_attended_to(global_tokens):
    encoder, inputs = (
        use_window_attention(make_hf_model("bart"), 4, global_tokens=global_tokens).get_encoder(),
        make_seq2seq_batch(),
    )
    states = encoder(inputs["input_ids"], inputs["attention_mask"].long()).last_hidden_state
    assert_close(states[1, :3], encoder(inputs["input_ids"][1:2, :3]).last_hidden_state[0])


def test_source_within_the_window_matches_the_base_model():
    model, base = use_window_attention(make_hf_model("bart"), 16, max_positions=1000), make_hf_model("bart")
    assert_close(model(**make_seq2seq_batch()).logits, base(**make_seq2seq_batch()).logits)
    inputs = {
        "input_ids": make_seq2seq_batch()["input_ids"],
        "attention_mask": make_seq2seq_batch()["attention_mask"],
        "num_beams": 3,
    }
    assert torch.equal(model.generate(**inputs, max_new_tokens=6), base.generate(**inputs, max_new_tokens=6))


def test_positions_are_extended_as_in_top_down(tmp_path):
    make_hf_model("bart", torch.float32).save_pretrained(tmp_path)
    top_down = TopDown.from_bart(Bart.from_pretrained(tmp_path), max_source_positions=130)
    model = use_window_attention(make_hf_model("bart", torch.float32), max_positions=130)
    assert torch.equal(model.state_dict()[TABLE_NAME], top_down.state_dict()["encoder.positions.table.weight"])


def test_extended_positions_are_used_up_to_the_limit():
    model, inputs = use_window_attention(make_hf_model("bart"), 5, max_positions=130), make_seq2seq_batch((130, 60))
    base, weights = make_hf_model("bart", max_position_embeddings=130), model.state_dict()
    base.model.decoder.embed_positions = model.model.decoder.embed_positions
    base.load_state_dict(weights)
    assert_close(model(**inputs).logits, run_with_dense_mask(base, inputs, 5).logits)
    with pytest.raises(ValueError, match="131 tokens, but the encoder has 130 positions"):
        model(**make_seq2seq_batch((131,)))


def test_second_call_preserves_existing_positions():
    model = use_window_attention(make_hf_model("bart").requires_grad_(False), 9, max_positions=60)
    before = model.get_parameter(TABLE_NAME).normal_().clone()
    use_window_attention(model, 9, max_positions=90)
    use_window_attention(model, 2)
    assert torch.equal(model.get_parameter(TABLE_NAME), torch.cat([before, before[2:32]]))
    assert not model.get_parameter(TABLE_NAME).requires_grad
    base = make_hf_model("bart")
    base.get_parameter(TABLE_NAME).data.copy_(before[: POSITION_COUNT + 2])
    assert_close(model(**make_seq2seq_batch()).logits, run_with_dense_mask(base, make_seq2seq_batch(), 2).logits)


def test_set_attn_implementation_preserves_the_window():
    model = use_window_attention(make_hf_model("bart"), 2)
    model.set_attn_implementation("eager")
    output = model(**make_seq2seq_batch(), output_attentions=True)
    assert_close(output.logits, run_with_dense_mask(make_hf_model("bart"), make_seq2seq_batch(), 2).logits)
    assert len(output.cross_attentions) == BART_FIELDS["decoder_layers"]
    assert not output.encoder_attentions


def test_attention_dropout_applies_only_in_training():
    encoder, ids = (
        use_window_attention(make_hf_model("bart", attention_dropout=0.5), 2).get_encoder(),
        make_seq2seq_batch()["input_ids"],
    )
    assert torch.equal(encoder.eval()(ids)[0], encoder(ids)[0])
    assert not torch.equal(encoder.train()(ids)[0], encoder(ids)[0])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"radius": -1}, ValueError, "radius must be at least 0"),
        ({"radius": 2.5}, TypeError, "radius must be an integer"),
        ({"max_positions": 10}, ValueError, f"max_positions must be at least {POSITION_COUNT}"),
        ({"global_tokens": -1}, ValueError, "global_tokens must be at least 0"),
    ],
)
def test_invalid_option_raises_without_patching(options, error, message):
    model = make_hf_model("bart")
    with pytest.raises(error, match=message):
        use_window_attention(model, **options)
    assert type(model) is type(make_hf_model("bart"))


def test_t5_and_dense_masks_are_rejected():
    with pytest.raises(TypeError, match="takes a BartForConditionalGeneration, not T5"):
        use_window_attention(make_hf_model("t5"))
    with pytest.raises(ValueError, match=r"attention_mask of \[3, 17\], not \[3, 1, 17, 17\]"):
        run_with_dense_mask(use_window_attention(make_hf_model("bart")), make_seq2seq_batch(), 2)
