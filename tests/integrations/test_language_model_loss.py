"""`use_fused_loss` on causal and masked language models, against the unpatched models."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from summ_ops.integrations import add_copy_head, from_pretrained, use_fused_loss
from tests.support.hf_factories import compute_gradients, record_operators
from tests.support.language_model_configs import CAUSAL_CONFIGS, GROUPED, MODERNBERT, SIZES, parametrize_families

VOCAB_SIZE = 43  # no other dimension has this size
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
CONFIGS = CAUSAL_CONFIGS | {
    "gemma2": CAUSAL_CONFIGS["gemma2"] | {"final_logit_softcapping": 1.7},
    "gemma3_text": CAUSAL_CONFIGS["gemma3_text"] | {"final_logit_softcapping": 3.0},
    "gpt_oss": CAUSAL_CONFIGS["gpt_oss"] | {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "gpt2": SIZES | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "cohere": GROUPED | {"logit_scale": 0.3},
    "granite": GROUPED | {"logits_scaling": 3.0},
    "modernbert": MODERNBERT,
    "bert": SIZES | NO_DROPOUT,
}
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


def make_model(family, attention="eager", **fields):
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family] | {"vocab_size": VOCAB_SIZE} | fields)
    auto_class = transformers.AutoModelForMaskedLM if "bert" in family else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation=attention)
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return model.train()


def make_batch():
    input_ids = torch.randint(3, VOCAB_SIZE, (2, 9), generator=torch.Generator().manual_seed(0))
    attention_mask = (torch.arange(9) < torch.tensor([[9], [6]])).long()
    labels = input_ids.masked_fill((attention_mask == 0) | (torch.arange(9) == 2), -100)
    return {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}


class ShapeRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.shapes |= {tuple(x.shape) for x in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(x)}
        return result


def assert_same_training_step(model, base, **options):
    """Also asserts that the only tensors with a vocabulary dimension have the shapes of parameters."""
    inputs = make_batch() | options
    with ShapeRecorder() as recorder:
        output = model(**inputs)
        grads = compute_trainable_gradients(model, output.loss)
    expected = base(**inputs).loss
    assert output.logits is None
    parameter_shapes = {tuple(parameter.shape) for parameter in model.parameters()}
    assert {shape for shape in recorder.shapes if VOCAB_SIZE in shape} <= parameter_shapes
    assert_close((output.loss, grads), (expected, compute_trainable_gradients(base, expected)), **TOLERANCE)


def compute_trainable_gradients(model, loss):
    return torch.autograd.grad(loss, [parameter for parameter in model.parameters() if parameter.requires_grad])


@parametrize_families(CONFIGS, ["gemma2", "gpt_oss", "gpt2", "granite", "modernbert"])
def test_loss_and_gradients_match_the_plain_model(family):
    assert_same_training_step(use_fused_loss(make_model(family)), make_model(family))


@parametrize_families([*CAUSAL_CONFIGS, "gpt2", "modernbert"], ["mistral"])
def test_with_the_attention_implementation(family):
    model = use_fused_loss(make_model(family))
    model.set_attn_implementation("summ_ops")
    assert_same_training_step(model, make_model(family))
    with record_operators() as names:
        model(**make_batch())
    assert set(names) == {"attention", "copy_loss"}


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": torch.tensor(31)},
        {"shift_labels": torch.arange(18).view(2, 9), "num_items_in_batch": 5},
        {"labels": torch.arange(18).view(2, 9), "ignore_index": 4},
        {"labels": torch.arange(6).view(2, 3), "logits_to_keep": 3},
    ],
    ids=" ".join,
)
def test_loss_arguments(options):
    model, base = (make_model("llama", tie_word_embeddings=True) for _ in range(2))
    assert_same_training_step(use_fused_loss(model), base, **options)


def test_sparse_prediction():
    model, base = (make_model("modernbert", sparse_prediction=True) for _ in range(2))
    assert_same_training_step(use_fused_loss(model), base)


@pytest.mark.thorough
def test_multimodal_gemma_3():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=CONFIGS["gemma3_text"] | {"vocab_size": VOCAB_SIZE},
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=1,
    )
    base = transformers.Gemma3ForConditionalGeneration(config).train()
    base.model.vision_tower.requires_grad_(False)
    base.model.multi_modal_projector.requires_grad_(False)
    model = use_fused_loss(copy.deepcopy(base))
    assert model.config.text_config is model.model.language_model.config
    assert_same_training_step(model, base, token_type_ids=torch.zeros(2, 9, dtype=torch.long))


@pytest.mark.parametrize("case", ["training", "evaluation", "hook"])
def test_label_smoothing(case):
    model, base, inputs = use_fused_loss(make_model("gemma2"), label_smoothing=0.2), make_model("gemma2"), make_batch()
    for item in (model, base) if case == "hook" else ():
        item.lm_head.register_forward_hook(lambda module, args, output: output + output.roll(1, 2))
    output, logits = model.train(case != "evaluation")(**inputs), base(**inputs).logits
    expected = F.cross_entropy(logits[:, :-1].mT, inputs["labels"][:, 1:], label_smoothing=0.2)
    assert_close((output.loss, output.logits), (expected, None if case == "training" else logits))
    assert_close(compute_gradients(model, output.loss), compute_gradients(base, expected), **TOLERANCE)


def test_interface_is_that_of_the_plain_model():
    model, base, inputs = use_fused_loss(make_model("llama")), make_model("llama"), make_batch()
    assert inspect.signature(model.forward) == inspect.signature(base.forward)
    loss, logits, *_ = model(inputs["input_ids"], None, None, None, None, inputs["labels"], return_dict=False)
    assert logits is None
    assert_close(loss, base(inputs["input_ids"], labels=inputs["labels"]).loss)
    assert len(model(**inputs, output_hidden_states=True).hidden_states) == 3
    assert torch.equal(*(item.generate(inputs["input_ids"], max_new_tokens=2) for item in (model, base)))
    for clone in copy.deepcopy(model), pickle.loads(pickle.dumps(use_fused_loss(make_model("llama")))):
        assert_same_training_step(clone, base)
    with pytest.raises(TypeError, match="not LlamaForCausalLM"):
        add_copy_head(model)


def test_resized_embeddings_and_gradient_checkpointing():
    model = use_fused_loss(make_model("llama", vocab_size=50))
    base = make_model("llama", vocab_size=50)
    for item in model, base:
        item.resize_token_embeddings(VOCAB_SIZE)
    model.gradient_checkpointing_enable()
    model(**make_batch()).loss.backward()
    expected = compute_gradients(base, base(**make_batch()).loss)
    assert_close({name: parameter.grad for name, parameter in model.named_parameters()}, expected, **TOLERANCE)


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = (
            model(**make_batch()).loss for model in (use_fused_loss(make_model("gemma2")), make_model("gemma2"))
        )
    assert_close(actual, expected, rtol=2**-7, atol=0)


def use_loss_function(model, transform):
    def compute_loss(logits, labels, vocab_size, **_):
        return F.cross_entropy(transform(logits).reshape(-1, vocab_size), labels[:, 1:].flatten())

    model.loss_function = compute_loss
    return model


def test_custom_loss_function():
    def transform(logits):
        return (2 * (logits[..., :-1, :].contiguous() * 0.7).tanh() / 0.3).to(torch.float64)

    model, base = (use_loss_function(make_model("modernbert"), transform) for _ in range(2))
    assert_same_training_step(use_fused_loss(model), base)


@pytest.mark.parametrize(
    ("transform", "operation"),
    [
        (lambda logits: logits + 1, "add"),
        (lambda logits: torch.ones(1) - logits, "sub"),
        (lambda logits: logits * torch.ones(VOCAB_SIZE), "a factor that is not a positive number"),
        (lambda logits: logits.clamp(max=1), "clamp"),
        (lambda logits: torch.cat([logits, logits]), "cat"),
        (lambda logits: logits[..., :5], "an index into the vocabulary"),
        (lambda logits: logits.view(-1, 9), "a reshape"),
        (lambda logits: logits.tanh().tanh(), "a second tanh"),
    ],
)
def test_other_processing_is_refused_by_name(transform, operation):
    model = use_fused_loss(use_loss_function(make_model("llama"), transform))
    with pytest.raises(ValueError, match=f"loss of LlamaForCausalLM: it applies {operation}"):
        model(**make_batch())
    assert torch.is_tensor(model(make_batch()["input_ids"]).logits)


def test_loss_that_bypasses_the_logits_is_refused():
    model = use_fused_loss(make_model("llama"))
    model.loss_function = lambda **_: torch.zeros(())
    with pytest.raises(ValueError, match="LlamaForCausalLM: it is not the cross_entropy"):
        model(**make_batch())


def test_label_smoothing_of_the_config_is_not_overwritten():
    with pytest.raises(ValueError, match="LlamaConfig has its own label_smoothing"):
        use_fused_loss(make_model("llama", label_smoothing=0.1))


def test_model_without_a_vocabulary_layer_is_refused():
    with pytest.raises(TypeError, match="not LlamaForSequenceClassification"):
        use_fused_loss(transformers.LlamaForSequenceClassification(make_model("llama").config))


@parametrize_families(CONFIGS, ["gemma2", "modernbert"])
def test_saving_and_loading(family, tmp_path):
    model, inputs = use_fused_loss(make_model(family), label_smoothing=0.2), make_batch()
    model.save_pretrained(tmp_path / "patched")
    loaded = from_pretrained(tmp_path / "patched", attn_implementation="eager").train()
    assert type(loaded) is type(model)
    assert_close(loaded(**inputs).loss, model(**inputs).loss)
    base = make_model(family)
    assert_close(
        type(base).from_pretrained(tmp_path / "patched", attn_implementation="eager")(**inputs).loss,
        base(**inputs).loss,
    )
    base.save_pretrained(tmp_path / "plain")
    assert (tmp_path / "plain/model.safetensors").read_bytes() == (tmp_path / "patched/model.safetensors").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("modules_to_save", [None, ["lm_head"]])
def test_peft(modules_to_save, tmp_path):
    peft = pytest.importorskip("peft")

    def add_adapter(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, modules_to_save=modules_to_save)
        return peft.get_peft_model(model, config).train()

    make_model("mistral").save_pretrained(tmp_path / "base")
    model, base = (from_pretrained(str(tmp_path / "base")) for _ in range(2))
    model, base = add_adapter(use_fused_loss(model)), add_adapter(base)
    assert_same_training_step(model, base)
    model.save_pretrained(tmp_path / "adapter")
    output = from_pretrained(tmp_path / "adapter").train()(**make_batch())
    assert_close((output.loss, output.logits), (base(**make_batch()).loss, None))


@pytest.mark.slow
def test_trainer_with_gradient_accumulation(tmp_path):
    examples = [dict(zip(make_batch(), row, strict=True)) for row in zip(*make_batch().values(), strict=True)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_steps=2,
        optim="sgd",
        learning_rate=0.1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    results = []
    for model in use_fused_loss(make_model("gemma2", "summ_ops")), make_model("gemma2"):
        trainer = transformers.Trainer(model, arguments, train_dataset=examples)
        results.append((trainer.train().training_loss, trainer.evaluate(examples)["eval_loss"], model.state_dict()))
    assert_close(*results, **TOLERANCE)


@pytest.mark.thorough
def test_compiled_model():
    model, base = use_fused_loss(make_model("gemma2")), make_model("gemma2")
    output, expected = torch.compile(model, backend="aot_eager")(**make_batch()), base(**make_batch()).loss
    assert output.logits is None
    assert "forward" not in vars(model.lm_head)
    assert_close(output.loss, expected)
    assert_close(compute_gradients(model, output.loss), compute_gradients(base, expected), **TOLERANCE)
