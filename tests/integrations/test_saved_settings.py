"""A setting survives saving and loading, and the padding side does not change a result."""

import json

import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch.testing import assert_close

from summ_ops.integrations import from_pretrained, use_fused_loss
from summ_ops.models import Bart
from tests.support.hf_factories import add_trained_head, compute_gradients, make_hf_model, make_patched_model
from tests.support.transformer_factories import make_seq2seq_batch


@pytest.mark.slow
def test_fused_loss_is_restored_from_an_ordinary_checkpoint(model_family, tmp_path):
    base, inputs = make_hf_model(model_family, torch.float32), make_seq2seq_batch()
    model = use_fused_loss(make_hf_model(model_family, torch.float32), label_smoothing=0.2)
    model.save_pretrained(tmp_path / "first")
    from_pretrained(tmp_path / "first").save_pretrained(tmp_path)
    assert_close(from_pretrained(tmp_path).train()(**inputs).loss, model.train()(**inputs).loss)
    unpatched = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    assert type(unpatched) is type(base)
    assert_close(unpatched(**inputs).logits, base(**inputs).logits)
    if model_family == "bart":
        assert_close(Bart.from_pretrained(tmp_path)(**inputs).loss, base(**inputs).loss)


def test_edited_config_gives_the_same_result_before_and_after_saving(tmp_path):
    model, inputs = make_patched_model("bart", torch.float32), make_seq2seq_batch()
    model.config.update({"window_radius": 1, "global_tokens": 2, "label_smoothing": 0.3, "copying": False})
    model.save_pretrained(tmp_path)
    assert_close(from_pretrained(tmp_path)(**inputs).loss, model(**inputs).loss)


def test_corrupt_label_smoothing_is_rejected(tmp_path):
    use_fused_loss(make_hf_model("t5", torch.float32)).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"label_smoothing": 2}))
    with pytest.raises(ValueError, match=r"config\.json\. label_smoothing must be between 0 and 1"):
        from_pretrained(tmp_path)


def test_patch_applies_under_a_device_map():
    model = add_hook_to_module(make_hf_model("t5"), AlignDevicesHook("cpu", io_same_device=True))
    expected = use_fused_loss(make_hf_model("t5"), label_smoothing=0.2)(**make_seq2seq_batch()).loss
    assert_close(use_fused_loss(model, label_smoothing=0.2)(**make_seq2seq_batch()).loss, expected)


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: make_patched_model("bart"),
        lambda: make_patched_model("t5"),
        lambda: add_trained_head(make_hf_model("bart")),
        lambda: use_fused_loss(make_hf_model("bart")),
    ],
    ids=["bart", "t5", "bart-head", "bart-loss"],
)
def test_left_padding_gives_the_right_padded_result(make_model):
    model, right = make_model(), make_seq2seq_batch()
    order = right["attention_mask"].argsort(dim=1, stable=True)
    left = right | {name: right[name].gather(1, order) for name in ("input_ids", "attention_mask")}
    actual, expected = model(**left), model(**right)
    assert_close(actual.logits, expected.logits)
    assert_close(compute_gradients(model, actual.loss), compute_gradients(model, expected.loss))
    summaries = [
        model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], num_beams=2, max_new_tokens=3)
        for inputs in (left, right)
    ]
    assert torch.equal(*summaries)
