import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from summ_ops.integrations import use_fused_loss
from tests.support.hf_factories import compute_gradients, make_hf_model, make_patched_model, record_operators
from tests.support.transformer_factories import make_seq2seq_batch


@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
def test_loss_and_gradients_match_the_base_model(model_variant, label_smoothing):
    model, base, inputs = (
        use_fused_loss(make_hf_model(model_variant), label_smoothing=label_smoothing),
        make_hf_model(model_variant),
        make_seq2seq_batch(),
    )
    with record_operators() as operator_names:
        output = model.train()(**inputs)
    expected = F.cross_entropy(base(**inputs).logits.mT, inputs["labels"], label_smoothing=label_smoothing)
    assert operator_names == ["copy_loss"]
    assert output.logits is None
    assert_close(output.loss, expected)
    assert_close(compute_gradients(model, output.loss), compute_gradients(base, expected))


def test_eval_mode_returns_all_base_model_outputs(model_family):
    inputs = make_seq2seq_batch() | {"output_hidden_states": True, "use_cache": False}
    model, base = use_fused_loss(make_hf_model(model_family)), make_hf_model(model_family)
    assert_close(dict(model(**inputs)), dict(base(**inputs)))
    assert_close(model(**inputs, return_dict=False), base(**inputs, return_dict=False))


@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": 0}])
def test_fully_ignored_labels_give_zero_loss(model_family, options):
    inputs = make_seq2seq_batch() | {"labels": torch.full((3, 4), -100)}
    assert make_patched_model(model_family).train()(**inputs, **options).loss == 0


@pytest.mark.parametrize("wrapper", ["hook", "forward"])
def test_lm_head_hook_or_wrapper_is_applied(model_family, wrapper):
    model, expected = make_patched_model(model_family).train(), make_patched_model(model_family).train()
    expected.lm_head.weight = torch.nn.Parameter(2 * expected.lm_head.weight)
    if wrapper == "hook":
        model.lm_head.register_forward_hook(lambda module, inputs, output: output * 2)
    else:
        model.lm_head.forward = lambda hidden: 2 * F.linear(hidden, model.lm_head.weight)
    assert_close(model(**make_seq2seq_batch()).loss, expected(**make_seq2seq_batch()).loss)


def test_invalid_label_smoothing_is_rejected():
    with pytest.raises(ValueError, match="label_smoothing must be between 0 and 1"):
        use_fused_loss(make_hf_model("bart"), label_smoothing=1.5)
