"""Properties of every patch: it modifies only one model, and survives copying, saving, resizing and compiling."""

import copy
import itertools
import logging
import pickle
import re

import pytest
import torch
import transformers
from packaging.version import Version
from torch.testing import assert_close

from summ_ops.integrations import add_copy_head, from_pretrained, use_fused_loss, use_window_attention
from tests.support.hf_factories import (
    add_trained_head,
    compute_gradients,
    make_hf_model,
    make_patched_model,
    make_tokenizer,
    record_operators,
)
from tests.support.process import ROOT, run_python
from tests.support.transformer_factories import VOCAB_SIZE, make_seq2seq_batch

HEAD_WEIGHT_NAMES = {"copy_head.query_weight", "copy_head.gate_weight", "copy_head.gate_bias"}


def assert_same_outputs(model, expected):
    inputs = make_seq2seq_batch((70, 9))
    assert_close(dict(model(**inputs)), dict(expected(**inputs)), rtol=0, atol=0)


def test_patch_order_does_not_matter():
    patches = (
        add_trained_head,
        lambda model: use_fused_loss(model, label_smoothing=0.1),
        lambda model: use_window_attention(model, 3, max_positions=100, global_tokens=1),
    )
    expected = make_patched_model("bart")
    for order in itertools.permutations(patches):
        model = make_hf_model("bart")
        assert all(patch(model) is model for patch in order)
        assert_same_outputs(model, expected)


def test_state_dict_keys_and_parameters_are_kept(model_family):
    assert (
        make_patched_model(model_family).state_dict().keys()
        == make_hf_model(model_family).state_dict().keys() | HEAD_WEIGHT_NAMES
    )
    model = make_hf_model(model_family)
    before = set(model.parameters())
    assert before < set(add_copy_head(use_fused_loss(model)).parameters())
    assert isinstance(model, type(make_hf_model(model_family)))
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize(
    "make_model",
    [make_hf_model, lambda model_family: use_fused_loss(make_hf_model(model_family))],
    ids=["unpatched", "patched"],
)
def test_model_that_shares_the_config_is_unaffected(make_model):
    model = make_model("bart")
    other = type(model)(model.config).eval()
    logits, fields = other(**make_seq2seq_batch()).logits, copy.deepcopy(vars(other.config))
    use_window_attention(add_copy_head(model), 1, max_positions=64)
    assert vars(other.config) == fields
    assert torch.equal(other(**make_seq2seq_batch()).logits, logits)
    assert type(other) is type(make_model("bart"))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_is_equal_and_independent(model_family, clone):
    model = make_patched_model(model_family)
    model_copy = clone(model)
    model.config.copying = False
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same_outputs(model_copy, make_patched_model(model_family))


@pytest.mark.parametrize("load", [from_pretrained, transformers.AutoModelForSeq2SeqLM.from_pretrained])
def test_checkpoint_round_trip_preserves_every_patch(model_variant, load, tmp_path):
    model = make_patched_model(model_variant, torch.float32)
    model.generation_config.num_beams = 3
    model.save_pretrained(tmp_path)
    loaded, report = load(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert loaded.generation_config.num_beams == 3
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == (model_variant != "t5-v1.1")
    assert_same_outputs(loaded, model)


def test_resized_model_reloads(model_family, tmp_path):
    model = make_patched_model(model_family, torch.float32)
    model.resize_token_embeddings(VOCAB_SIZE + 5, mean_resizing=False)
    model.save_pretrained(tmp_path)
    assert_same_outputs(from_pretrained(tmp_path), model)


def test_missing_head_weights_are_initialized(model_family, tmp_path):
    model = add_copy_head(make_hf_model(model_family, torch.float32))
    model.save_pretrained(
        tmp_path, state_dict={k: v for k, v in model.state_dict().items() if k not in HEAD_WEIGHT_NAMES}
    )
    loaded, report = from_pretrained(tmp_path, output_loading_info=True)
    assert set(report["missing_keys"]) == HEAD_WEIGHT_NAMES
    assert_close(loaded.state_dict(), model.state_dict())


@pytest.mark.slow
def test_transformers_rejects_patched_checkpoint_without_the_import(tmp_path):
    add_copy_head(make_hf_model("t5")).save_pretrained(tmp_path / "head")
    use_window_attention(make_hf_model("bart"), 2).save_pretrained(tmp_path / "window")
    make_tokenizer().save_pretrained(tmp_path / "window")
    result = run_python(f"""
import sys, summ_ops
assert "transformers" not in sys.modules
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
for name in "head", "window":
    try:
        AutoModelForSeq2SeqLM.from_pretrained({str(tmp_path)!r} + "/" + name)
    except ValueError as error:
        print(error)
print(AutoTokenizer.from_pretrained({str(tmp_path / "window")!r})("w5").input_ids)
""")
    assert re.findall(r"model type `(\w+)`", result.stdout) == ["summ_ops_t5", "summ_ops_bart"], result.stderr
    assert result.stdout.endswith("[5, 2]\n")


def test_base_class_warns_about_the_model_type(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    use_window_attention(make_hf_model("bart"), 2).save_pretrained(tmp_path)
    model = transformers.BartForConditionalGeneration.from_pretrained(tmp_path)
    assert "summ_ops_bart" in caplog.text
    assert_close(
        use_fused_loss(model)(**make_seq2seq_batch()).logits, make_hf_model("bart")(**make_seq2seq_batch()).logits
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_keeps_the_gradients(model_family, reentrant):
    model, expected = make_patched_model(model_family).train(), make_patched_model(model_family).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with record_operators() as operator_names:
        model(**make_seq2seq_batch()).loss.backward()
    assert operator_names.count("attention") == 2 * operator_names.count("attention_backward")
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_close(grads, compute_gradients(expected, expected(**make_seq2seq_batch()).loss))


@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "weights"])
def test_bfloat16_is_as_accurate_as_in_the_base_model(model_family, autocast):
    def compute_gradient_error(make_model):
        reference, model = (
            make_model(model_family),
            make_model(model_family, torch.float32 if autocast else torch.bfloat16),
        )
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model.train()(**make_seq2seq_batch()).loss
            assert model.eval().generate(make_seq2seq_batch()["input_ids"], num_beams=2, max_new_tokens=3).shape[0] == 3
        actual, expected = (
            compute_gradients(model, loss),
            compute_gradients(reference, reference(**make_seq2seq_batch()).loss),
        )
        actual, expected = (torch.cat([grad.flatten() for grad in grads.values()]) for grads in (actual, expected))
        return (actual - expected).norm() / expected.norm()

    assert compute_gradient_error(make_patched_model) < 2 * compute_gradient_error(make_hf_model)


@pytest.mark.slow
@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="BART's LayerDrop breaks the graph")
def test_patched_model_compiles_as_one_graph():
    model = make_patched_model("bart", torch.float32, encoder_layers=1, decoder_layers=1).train()
    assert_close(
        torch.compile(model, backend="eager", fullgraph=True)(**make_seq2seq_batch()).loss,
        model(**make_seq2seq_batch()).loss,
    )


@pytest.mark.parametrize("patch", [add_copy_head, use_fused_loss, use_window_attention])
def test_unsupported_class_or_wrapped_forward_is_rejected(patch):
    class CustomBart(transformers.BartForConditionalGeneration):
        pass

    model = make_hf_model("bart")
    for unsupported in model.model, CustomBart(model.config), torch.nn.Linear(1, 1):
        with pytest.raises(TypeError, match=f"not {type(unsupported).__name__}"):
            patch(unsupported)
    model.forward = torch.autocast("cpu")(model.forward)
    with pytest.raises(ValueError, match="forward has been wrapped"):
        patch(model)


def test_documentation_examples_run(tmp_path, monkeypatch):
    (page,) = (ROOT / "docs").rglob("hugging-face.md")
    examples = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), flags=re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples), {})
