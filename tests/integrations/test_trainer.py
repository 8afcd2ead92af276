import pytest
import torch
from torch.testing import assert_close
from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments

from summ_ops.integrations import from_pretrained, use_fused_loss, use_window_attention
from tests.support.hf_factories import (
    add_trained_head,
    make_hf_model,
    make_patched_model,
    make_tokenizer,
    record_operators,
)
from tests.support.transformer_factories import PAD, make_sources

pytestmark = pytest.mark.slow
ROWS = [
    {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids[:target_length]}
    for source_length, target_length in [(12, 2), (17, 10), (5, 3), (9, 7)]
    for ids in make_sources([source_length]).tolist()
]


def make_trainer(model, directory, compute_metrics=None, **options):
    defaults = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "save_strategy": "no"}
    defaults |= {"per_device_train_batch_size": 4, "use_cpu": True, "disable_tqdm": True}
    arguments = Seq2SeqTrainingArguments(directory, **defaults | options)
    collator = DataCollatorForSeq2Seq(make_tokenizer(), model)
    return Seq2SeqTrainer(
        model, arguments, collator, ROWS, ROWS, processing_class=make_tokenizer(), compute_metrics=compute_metrics
    )


def collate_rows():
    return DataCollatorForSeq2Seq(make_tokenizer())(ROWS)


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: make_patched_model("bart"),
        lambda: make_patched_model("t5"),
        lambda: use_fused_loss(make_hf_model("bart")),
        lambda: use_window_attention(make_hf_model("bart"), 2),
    ],
    ids=["bart", "t5", "loss", "window"],
)
def test_gradient_accumulation_matches_one_full_batch(make_model, tmp_path):
    model, expected = make_model(), make_model().train()
    with record_operators() as operator_names:
        output = make_trainer(model, tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=4).train()
    loss = expected(**collate_rows()).loss
    loss.backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    assert operator_names
    assert output.training_loss == pytest.approx(loss.item())
    assert_close(model.state_dict(), expected.state_dict())


def test_trainer_label_smoothing_applies_to_the_mixture(model_family, tmp_path):
    model, inputs = add_trained_head(make_hf_model(model_family)), collate_rows()
    expected = torch.nn.functional.cross_entropy(model(**inputs).logits.mT, inputs["labels"], label_smoothing=0.2)
    trainer = make_trainer(model, tmp_path, label_smoothing_factor=0.2, predict_with_generate=True)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item())
    assert trainer.train().training_loss == pytest.approx(expected.item())


def test_predict_returns_logits_or_generated_tokens(model_family, tmp_path):
    model, inputs = make_patched_model(model_family), collate_rows()
    output = model(**inputs)
    assert_close(torch.tensor(make_trainer(model, tmp_path).predict(ROWS).predictions[0]), output.logits)

    options = {"num_beams": 3, "max_length": 8}
    result = make_trainer(model, tmp_path, predict_with_generate=True).predict(ROWS, **options)
    expected = model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], **options)
    expected = torch.nn.functional.pad(expected, (0, result.predictions.shape[1] - expected.shape[1]), value=PAD)
    assert result.predictions.tolist() == expected.tolist()
    assert result.metrics["test_loss"] == pytest.approx(output.loss.item())


def test_resumed_run_matches_uninterrupted_run(model_family, tmp_path):
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch"}
    model, checkpoint = make_patched_model(model_family, torch.float32), tmp_path / "checkpoint-2"
    make_trainer(model, tmp_path, **options).train()
    for resumed in make_patched_model(model_family, torch.float32), from_pretrained(checkpoint):
        make_trainer(resumed, tmp_path / "again", **options).train(resume_from_checkpoint=str(checkpoint))
        assert_close(resumed.state_dict(), model.state_dict())


def test_best_checkpoint_is_restored(model_family, tmp_path):
    model, scores = make_patched_model(model_family, torch.float32), iter([1.0, 3.0, 2.0])
    options = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    make_trainer(model, tmp_path, lambda _: {"score": next(scores)}, **options).train()
    best, last = (from_pretrained(tmp_path / f"checkpoint-{step}") for step in (2, 3))
    assert_close(model.state_dict(), best.state_dict(), rtol=0, atol=0)
    assert not torch.equal(model.copy_head.query_weight, last.copy_head.query_weight)


def test_loss_decreases_in_bfloat16_with_gradient_checkpointing(model_family, tmp_path):
    options = {"max_steps": 3, "optim": "adamw_torch", "learning_rate": 0.01}
    trainer = make_trainer(
        make_patched_model(model_family, torch.float32), tmp_path, bf16=True, gradient_checkpointing=True, **options
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
