"""transformers' `Seq2SeqTrainer` on our own models."""

import copy
import dataclasses

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from torch.testing import assert_close

from summ_ops.models import BartConfig, load_model
from tests.support.model_factories import GENERATIVE_MODELS, make_batch, make_model

LENGTHS = [7, 5, 4, 6]
TEXT_MODELS = [name for name, (architecture, _) in GENERATIVE_MODELS.items() if architecture != "pointer-network"]


def make_tokenizer(model, **token_ids):
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(model.config.vocab_size)}, "w0"))
    token_ids = {
        name: getattr(model.config, f"{name}_id", 0) for name in ("bos_token", "eos_token", "pad_token")
    } | token_ids
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, **{name: f"w{index}" for name, index in token_ids.items()}
    )


def make_trainer(model, directory, tokenizer=None, **options):
    batch = make_batch(model, LENGTHS)
    rows = [{name: tensor[index] for name, tensor in batch.items()} for index in range(len(LENGTHS))]
    defaults = {
        "max_steps": 2,
        "save_steps": 1,
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "per_device_train_batch_size": len(rows),
        "predict_with_generate": True,
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return transformers.Seq2SeqTrainer(
        model,
        transformers.Seq2SeqTrainingArguments(str(directory), **defaults | options),
        data_collator=transformers.default_data_collator,
        train_dataset=rows,
        processing_class=tokenizer or make_tokenizer(model),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [name if name in ("bart", "coverage") else pytest.param(name, marks=pytest.mark.thorough) for name in TEXT_MODELS],
)
def test_trains_saves_resumes_and_predicts(name, tmp_path):
    model = make_model(name)
    expected, resumed, batch = copy.deepcopy(model).train(), copy.deepcopy(model), make_batch(model, LENGTHS)
    trainer = make_trainer(model, tmp_path)
    trainer.train()
    assert_close(load_file(tmp_path / "checkpoint-2" / "model.safetensors"), model.state_dict())
    make_trainer(resumed, tmp_path / "resumed").train(str(tmp_path / "checkpoint-1"))
    assert_close(resumed.state_dict(), model.state_dict())
    if name != "bidirectional-transformer":  # its partner attention applies dropout regardless of the config
        optimizer = torch.optim.SGD(expected.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            expected(**batch).loss.backward()
            optimizer.step()
        assert_close(model.state_dict(), expected.state_dict())

    output = trainer.predict(trainer.train_dataset, max_length=6, num_beams=2)
    model.save_pretrained(tmp_path / "final")
    loaded = load_model(tmp_path / "final")
    sequences = loaded.generate(**make_batch(model, LENGTHS, labels=False), max_new_tokens=5, num_beams=2)
    assert output.predictions[:, : sequences.shape[1]].tolist() == sequences.tolist()
    assert output.metrics["test_loss"] == pytest.approx(loaded(**batch).loss.item())
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(output.metrics["test_loss"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing")
def test_trainer_options(tmp_path):
    model, options = make_model("bart"), transformers.GenerationConfig(num_beams=3, max_length=5, eos_token_id=2)
    make_trainer(model, tmp_path, generation_config=options, gradient_checkpointing=True).train()
    assert (model.generation_config.num_beams, model.generation_config.max_new_tokens) == (3, 4)
    assert model.decoder.layers[0].gradient_checkpointing
    model.generation_config = transformers.GenerationConfig(eos_token_id=[2, 5])
    assert model.generation_config.eos_token_ids == (2, 5)
    with pytest.raises(dataclasses.FrozenInstanceError, match="cannot set eos_token_id to 7"):
        make_trainer(model, tmp_path, make_tokenizer(model, eos_token=7)).train()


@pytest.mark.slow
def test_label_smoothing_comes_from_the_batch(tmp_path):
    model = make_model("bart").eval()
    with pytest.raises(ValueError, match="label_smoothing_factor is not supported"):
        make_trainer(model, tmp_path, label_smoothing_factor=0.1)
    batch, trainer = make_batch(model, LENGTHS), make_trainer(model, tmp_path, max_steps=1)
    labels = batch.pop("labels")
    logits = model(**batch, decoder_input_ids=model.get_decoder_input_ids(batch["input_ids"], labels, None)).logits
    expected = torch.nn.functional.cross_entropy(logits.mT, labels, label_smoothing=0.1)
    trainer.data_collator = lambda rows: transformers.default_data_collator(rows) | {"label_smoothing": 0.1}
    assert trainer.train().training_loss == pytest.approx(expected.item())


@pytest.mark.slow
def test_a_directory_of_the_trainer_opens_with_the_model_files(tmp_path):
    model = make_model("bart")
    make_trainer(model, tmp_path).save_model()
    with pytest.raises(FileNotFoundError, match="Trainer saved only the state dict"):
        load_model(tmp_path)
    model.save_pretrained(tmp_path)
    assert_close(load_model(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["d_model", "bos_token_id", "misspelled"])
def test_a_config_stays_frozen(name):
    with pytest.raises(dataclasses.FrozenInstanceError, match=name):
        setattr(BartConfig(), name, 8)
