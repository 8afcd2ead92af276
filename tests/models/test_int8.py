"""`dtype="int8"`: results against a float64 model on the same rounded weights, and the operations that it refuses."""

import copy
import pickle

import pytest
import torch

import summ_ops
from summ_ops.models import load_model
from summ_ops.ops.int8_linear import Int8Weight
from tests.support.model_factories import make_batch, make_model

GENERATIVE_NAMES = ["bart", "mbart", "pegasus", "led", "t5", "mt5", "top-down", "translator", "two-streams"]


def load_int8_and_reference(name, directory, **fields):
    """Returns the int8 model, and a float64 model whose weights have the values that it computes with."""
    reference = make_model(name, dtype=torch.float32, **fields).eval()
    reference.save_pretrained(directory)
    model = load_model(directory, dtype="int8")
    float_names = dict(model.named_parameters())
    for weight_name, weight in reference.named_parameters():
        if weight_name not in float_names:
            step = weight.detach().abs().amax(1, keepdim=True) / 127
            weight.data = (weight.detach() / step).round().nan_to_num() * step
    return model, reference.double()


@pytest.fixture
def bart(tmp_path):
    return load_int8_and_reference("bart", tmp_path / "bart")[0]


@pytest.mark.parametrize(
    ("name", "fields"),
    [*((name, {}) for name in GENERATIVE_NAMES), ("top-down", {"pooling": "adaptive"})],
)
def test_matches_float64_on_the_rounded_weights(name, fields, tmp_path):
    model, reference = load_int8_and_reference(name, tmp_path, **fields)
    matrices = [key for key, weight in model.named_parameters() if weight.dim() == 2 and min(weight.shape) > 1]
    assert all("positions" in key or "relative_bias" in key or "global_proj" in key for key in matrices)
    batch = make_batch(reference, [7, 3])
    if name == "led":
        batch["global_attention_mask"] = torch.arange(7).expand(2, -1) == 0
    with torch.no_grad():
        expected_loss, expected_ids = reference(**batch).loss.float(), reference.generate(**batch, num_beams=2)
    with summ_ops.backend("reference"):  # which does not round activations
        torch.testing.assert_close(model(**batch).loss, expected_loss)
        assert torch.equal(model.generate(**batch, num_beams=2), expected_ids)
    torch.testing.assert_close(model(**batch).loss, expected_loss, rtol=1 / 127, atol=0)  # one activation step


def test_a_classifier_keeps_its_head_in_float32(tmp_path):
    model, reference = load_int8_and_reference("bart-classifier", tmp_path)
    input_ids = torch.tensor([[0, 7, 9, 2]])
    assert model.classification_head["out_proj"].weight.dtype == torch.float32
    with summ_ops.backend("reference"):
        torch.testing.assert_close(model(input_ids).logits, reference(input_ids).logits.float())


def test_a_summary_does_not_depend_on_its_batch(bart):
    together = bart.generate(**make_batch(bart, [9, 4], labels=False))[1]
    (alone,) = bart.generate(**make_batch(bart, [4], labels=False))
    assert torch.equal(together[: len(alone)], alone)


def test_a_refused_operation_changes_nothing(bart, tmp_path):
    batch, files = make_batch(bart, [7, 3]), {path: path.read_bytes() for path in (tmp_path / "bart").iterdir()}
    expected = bart(**batch).loss
    for operation, message in [
        (bart.train, "be trained"),
        (bart.half, "be converted to torch.float16"),
        (lambda: bart.to("meta"), "move to meta"),
        (bart.decoder.state_dict, "be saved"),
        (lambda: bart.save_pretrained(tmp_path / "bart"), "be saved"),
        (lambda: bart.load_state_dict({"logits_bias": torch.randn_like(bart.logits_bias)}), "load a state dict"),
    ]:
        with pytest.raises(ValueError, match=f'dtype="int8" cannot {message}'):
            operation()
    assert not any(module.training for module in bart.modules())
    assert files == {path: path.read_bytes() for path in (tmp_path / "bart").iterdir()}
    for model in bart.to("cpu").float().eval(), copy.deepcopy(bart), pickle.loads(pickle.dumps(bart)):
        assert torch.equal(model(**batch).loss, expected)


def test_torch_int8_is_the_same_dtype(bart, tmp_path):
    assert isinstance(load_model(tmp_path / "bart", dtype=torch.int8).embedding.weight, Int8Weight)


def test_a_recurrent_model_is_refused(tmp_path):
    make_model("coverage").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r'dtype="int8" needs a Transformer .* not a pointer-generator model'):
        load_model(tmp_path, dtype="int8")
