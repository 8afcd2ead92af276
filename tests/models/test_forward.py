import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from summ_ops.models import PointerGenerator, PointerGeneratorConfig, Seq2SeqConfig
from tests.support.recurrent_factories import (
    EOS,
    START,
    UNK,
    VOCAB_SIZE,
    collate_examples,
    compute_gradients,
    make_example,
    make_recurrent_model,
    parametrize_modes,
)


@parametrize_modes
@pytest.mark.parametrize("side", ["left", "right"])
def test_rows_are_independent(mode, side, device):
    model = make_recurrent_model(device, **mode)
    first = make_example(model, 5, 4)
    for other in (make_example(model, 9, 2), make_example(model, 0, 7)):
        inputs = collate_examples([first, other], device, side)
        inputs["labels"][1] = -100
        assert_close(model(**inputs).loss, model(**collate_examples([first], device)).loss)


@parametrize_modes
def test_token_weighted_microbatches_match_full_batch_gradients(mode, device):
    model = make_recurrent_model(device, **mode)
    short, long = make_example(model, 6, 2), make_example(model, 3, 10)
    accumulated_loss = (
        2 * model(**collate_examples([short], device)).loss + 10 * model(**collate_examples([long], device)).loss
    ) / 12
    assert_close(
        compute_gradients(model, accumulated_loss),
        compute_gradients(model, model(**collate_examples([short, long], device)).loss),
    )


@parametrize_modes
def test_empty_source_is_invariant_to_padding(mode, device):
    model = make_recurrent_model(device, **mode)
    inputs = collate_examples([make_example(model, 0, 3)], device)
    unpadded = model(**inputs).loss
    invalid_ids = torch.tensor([[-7, 5, 999]], device=device)
    padded = model(invalid_ids, torch.zeros_like(invalid_ids), inputs["labels"]).loss
    assert unpadded.isfinite()
    assert_close(padded, unpadded)
    assert_close(compute_gradients(model, padded), compute_gradients(model, unpadded))


@parametrize_modes
def test_fully_ignored_labels_give_zero_loss_and_gradients(mode, device):
    model = make_recurrent_model(device, **mode)
    inputs = collate_examples([make_example(model, 4, 3)], device)
    inputs["labels"].fill_(-100)
    loss = model(**inputs).loss
    assert loss == 0
    assert all((gradient == 0).all() for gradient in compute_gradients(model, loss).values())


def test_extended_ids_are_per_row(device):
    first_word, second_word, first_name, second_name = 4, 5, VOCAB_SIZE, VOCAB_SIZE + 1
    input_ids = torch.tensor([[first_name, first_word, 1], [first_name, second_word, second_name]], device=device)
    start_ids = torch.full((2, 1), START, device=device)
    probabilities = make_recurrent_model(device)(input_ids, decoder_input_ids=start_ids).log_probs[:, 0].exp()
    assert (probabilities[:, VOCAB_SIZE:] > 0).tolist() == [[True, False, False], [True, True, False]]
    assert probabilities.sum(1).tolist() == pytest.approx([1, 1])


@parametrize_modes
@pytest.mark.parametrize("autocast", [False, True], ids=["cast", "autocast"])
def test_every_dtype_trains_and_generates(mode, dtype, autocast, device):
    reference = make_recurrent_model(device, **mode)
    model = make_recurrent_model(device, torch.float32 if autocast else dtype, **mode)
    reference.load_state_dict(model.state_dict())
    inputs = collate_examples([make_example(model, 7, 3), make_example(model, 2, 6), make_example(model, 0, 2)], device)
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        torch.autocast(device, dtype, enabled=autocast and dtype != torch.float32),
    ):
        loss = model(**inputs).loss
        output = model.generate(inputs["input_ids"], max_new_tokens=4, return_dict_in_generate=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = compute_gradients(model, loss)
    reference_loss = reference(**inputs).loss
    expected = compute_gradients(reference, reference_loss)

    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    assert loss.dtype == output.sequences_scores.dtype == torch.float32
    assert output.sequences_scores.isfinite().all()
    assert loss.item() == pytest.approx(reference_loss.item(), rel=tolerance)
    actual, expected = (torch.cat([x.flatten() for x in grads.values()]) for grads in (actual, expected))
    assert (actual - expected).norm() <= tolerance * expected.norm()


@parametrize_modes
def test_forward_has_no_host_sync(mode, device):
    class NoHostReads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags), func
            return func(*args, **(kwargs or {}))

    model = make_recurrent_model(device, torch.float32, **mode)
    inputs = collate_examples([make_example(model, 4, 3), make_example(model, 2, 2)], device)
    with NoHostReads():
        loss = model(**inputs).loss
    assert loss.isfinite()


def test_each_training_option_changes_the_loss(device):
    model = make_recurrent_model(device, coverage=True, dropout=0.3).eval()
    inputs = collate_examples([make_example(model, 6, 4)], device)
    output = model(**inputs)
    losses = [output.loss, output.nll_loss, model(**inputs, label_smoothing=0.1).loss, model.train()(**inputs).loss]
    assert len({loss.item() for loss in losses}) == 4
    assert model.eval()(**inputs).loss == output.loss


def test_decoder_input_ids_replace_the_shifted_labels(device):
    model = make_recurrent_model(device)
    source, labels, decoder_ids = (torch.tensor([ids], device=device) for ids in ([4, 5], [6, EOS], [START, 9]))
    log_probs = model(source, decoder_input_ids=decoder_ids).log_probs
    assert_close(
        model(source, labels=labels, decoder_input_ids=decoder_ids).loss, -log_probs.gather(2, labels[..., None]).mean()
    )


@pytest.mark.slow
@pytest.mark.parametrize("input_feeding", [True, False])
def test_model_learns_to_copy_an_out_of_vocabulary_word(input_feeding, device):
    marker = 4

    def sample_batch(batch_size):
        """The source has four out-of-vocabulary words and a marker. The target is the word after the marker."""
        source = (VOCAB_SIZE + torch.rand(batch_size, 5).argsort(1)).to(device)
        position = torch.randint(4, (batch_size, 1)).to(device)
        answer = source.gather(1, position + 1)
        return source.scatter(1, position, marker), torch.cat([answer, torch.full_like(answer, EOS)], dim=1)

    torch.manual_seed(0)
    config = PointerGeneratorConfig(
        vocab_size=VOCAB_SIZE, embedding_size=16, hidden_size=16, input_feeding=input_feeding
    )
    model = PointerGenerator(config).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(50):
        source, labels = sample_batch(16)
        optimizer.zero_grad()
        model(source, labels=labels).loss.backward()
        optimizer.step()
    source, labels = sample_batch(32)
    assert model.generate(source, max_new_tokens=4)[:, 1:].tolist() == labels.tolist()


@pytest.mark.parametrize("name", ["input_ids", "labels", "decoder_input_ids"])
def test_seq2seq_rejects_extended_ids(name):
    inputs = {key: torch.tensor([[UNK, EOS]]) for key in ("input_ids", "labels", "decoder_input_ids")}
    inputs[name][0, 1] = VOCAB_SIZE
    with pytest.raises(RuntimeError, match=rf"^{name} has an id outside 0\.\.11.*no extended ids"):
        make_recurrent_model(architecture="seq2seq")(**inputs)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"labels": None}, ValueError, "Pass labels or decoder_input_ids"),
        ({"labels": torch.tensor([[EOS], [EOS]])}, ValueError, "labels must have shape"),
        ({"labels": torch.zeros(1, 0).long()}, ValueError, "target length is 0"),
        ({"decoder_input_ids": torch.tensor([[START, 4]])}, ValueError, "decoder_input_ids must have shape"),
        ({"attention_mask": torch.ones(1, 3)}, ValueError, "attention_mask must have shape"),
        ({"input_ids": torch.tensor([4, 5])}, ValueError, "input_ids must have shape"),
        ({"input_ids": torch.ones(1, 2)}, TypeError, "input_ids must be torch.int64"),
        ({"input_ids": torch.tensor([[4, -1]])}, RuntimeError, "input_ids has an id outside"),
    ],
)
def test_invalid_argument_error_names_the_argument(overrides, error, message):
    with pytest.raises(error, match=message):
        make_recurrent_model()(**{"input_ids": torch.tensor([[4, 5]]), "labels": torch.tensor([[EOS]])} | overrides)


@pytest.mark.parametrize(
    "fields",
    [
        {"hidden_size": 0},
        {"vocab_size": 9.5},
        {"eos_token_id": 50_000},
        {"dropout": 1},
        {"coverage": "no"},
        {"coverage_loss_weight": -1},
    ],
)
def test_invalid_config_error_names_the_field(fields):
    with pytest.raises(ValueError, match=f"{next(iter(fields))} must be"):
        PointerGeneratorConfig(**fields)


def test_config_of_another_architecture_is_rejected():
    with pytest.raises(ValueError, match=r"Seq2SeqConfig has no fields \['coverage'\]"):
        Seq2SeqConfig.from_dict({"coverage": True})
    with pytest.raises(TypeError, match="takes a PointerGeneratorConfig, not Seq2SeqConfig"):
        PointerGenerator(Seq2SeqConfig())
