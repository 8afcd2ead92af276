"""peft's defaults work after each patch, and an adapter keeps the copy head and the patches."""

import pytest
import torch
import transformers
from torch.testing import assert_close

from summ_ops.integrations import add_copy_head, from_pretrained, use_fused_loss, use_window_attention
from tests.support.hf_factories import make_hf_model
from tests.support.transformer_factories import make_seq2seq_batch

peft = pytest.importorskip("peft")


def get_trainable_names(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def apply_patches(model):
    use_fused_loss(add_copy_head(model), label_smoothing=0.2)
    return use_window_attention(model, 2, max_positions=100) if "Bart" in type(model).__name__ else model


def train_one_step(model):
    model.train()(**make_seq2seq_batch()).loss.backward()
    torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.1).step()
    return model.eval()


def assert_same_outputs(model, expected):
    actual, expected = model(**make_seq2seq_batch()), expected(**make_seq2seq_batch())
    assert_close((actual.loss, actual.logits), (expected.loss, expected.logits), rtol=1e-4, atol=1e-4)


@pytest.fixture
def base_directory(model_family, tmp_path):
    make_hf_model(model_family, torch.float32).save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


@pytest.mark.parametrize("config_class", [peft.LoraConfig, peft.IA3Config])
@pytest.mark.parametrize(
    ("family", "patch"),
    [("t5", add_copy_head), ("bart", add_copy_head), ("bart", use_window_attention), ("t5", use_fused_loss)],
)
def test_default_targets_are_those_of_the_base_model(family, patch, config_class):
    config = config_class(task_type="SEQ_2_SEQ_LM")
    names = get_trainable_names(peft.get_peft_model(patch(make_hf_model(family)), config))
    assert not config.modules_to_save
    expected = get_trainable_names(peft.get_peft_model(make_hf_model(family), config_class(task_type="SEQ_2_SEQ_LM")))
    assert {name for name in names if "copy_head" not in name} == expected
    assert len(names - expected) == (3 if patch is add_copy_head else 0)


@pytest.mark.slow
def test_trained_head_is_saved_loaded_and_merged(base_directory, tmp_path):
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM")
    model = train_one_step(peft.get_peft_model(apply_patches(from_pretrained(base_directory)), config))
    assert model.copy_head.query_weight.any()
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(apply_patches(from_pretrained(base_directory)), tmp_path / "adapter")
    assert_same_outputs(loaded, model)
    assert_same_outputs(from_pretrained(tmp_path / "adapter"), model)

    options = {"input_ids": make_seq2seq_batch()["input_ids"], "num_beams": 2, "max_new_tokens": 3}
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = from_pretrained(tmp_path / "merged")
    assert_same_outputs(merged, model)
    assert torch.equal(merged.generate(**options), model.generate(**options))


@pytest.mark.slow
def test_transformers_add_adapter_trains_and_saves_the_head(base_directory, tmp_path):
    model = apply_patches(from_pretrained(base_directory))
    model.add_adapter(peft.LoraConfig(target_modules="all-linear"))
    train_one_step(model).save_pretrained(tmp_path / "adapter")
    assert model.copy_head.query_weight.any()
    assert_same_outputs(from_pretrained(tmp_path / "adapter"), model)


@pytest.mark.parametrize("config_class", [peft.LoraConfig, peft.IA3Config])
@pytest.mark.parametrize("model_family", ["t5"])
@pytest.mark.filterwarnings("ignore")
def test_loader_that_would_drop_the_head_raises(base_directory, config_class, tmp_path, monkeypatch):
    model = peft.get_peft_model(add_copy_head(from_pretrained(base_directory)), config_class(task_type="SEQ_2_SEQ_LM"))
    model.save_pretrained(adapter := str(tmp_path / "adapter"))
    for loader in peft.AutoPeftModelForSeq2SeqLM, transformers.AutoModelForSeq2SeqLM:
        with pytest.raises(ValueError, match="has a copy head, which this loader would drop"):
            loader.from_pretrained(adapter)
    with pytest.raises(UserWarning, match=r"unexpected adapter keys.*copy_head"):
        peft.PeftModel.from_pretrained(from_pretrained(base_directory), adapter)

    for name in peft.PEFT_TYPE_TO_CONFIG_MAPPING.keys() - set(peft.PeftType):  # as without summ_ops.integrations
        monkeypatch.delitem(peft.PEFT_TYPE_TO_CONFIG_MAPPING, name)
    with pytest.raises(KeyError, match="with a copy head: load it with"):
        peft.PeftModel.from_pretrained(from_pretrained(base_directory), adapter)


def test_adapter_of_the_unpatched_model_loads_after_a_patch(base_directory, tmp_path):
    model = peft.get_peft_model(from_pretrained(base_directory), peft.LoraConfig(task_type="SEQ_2_SEQ_LM"))
    train_one_step(model).save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(add_copy_head(from_pretrained(base_directory)), tmp_path / "adapter")
    assert_same_outputs(loaded, add_copy_head(model.merge_and_unload()))


@pytest.mark.filterwarnings("ignore:.*tie")
def test_fused_loss_applies_an_adapter_on_lm_head(model_family):
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model, inputs = peft.get_peft_model(use_fused_loss(make_hf_model(model_family)), config), make_seq2seq_batch()
    output = model(**inputs)
    assert_close(output.loss, torch.nn.functional.cross_entropy(output.logits.mT, inputs["labels"]))
