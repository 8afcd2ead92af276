"""Every model's training step keeps its tensors on the GPU and makes no host sync."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from summ_ops.models import ARCHITECTURES
from summ_ops.nn.padding import declare_valid_count
from summ_ops.recipes.data.batching import Example
from summ_ops.recipes.data.example_cache import ExampleCache
from summ_ops.recipes.settings import Execution
from summ_ops.recipes.tasks.word_generation import SMALL_SETTINGS
from summ_ops.recipes.training import optimization, train_step
from summ_ops.recipes.training.distributed import DistributedContext
from tests.support import model_factories
from tests.support.fake_cuda import DEVICE, make_fake, use_fake_cuda

MODELS = model_factories.GENERATIVE_MODELS | model_factories.HEAD_MODELS
SOURCE_LENGTHS = 1, 5


def make_example(model, length):
    inputs = model_factories.make_row(model, length)
    source, labels = inputs.pop("points" if model.reads == "points" else "input_ids"), inputs.pop("labels")
    label_count = {"bart-classifier": 1, "bart-tagger": length, "bart-spans": 2}.get(model.architecture)
    if getattr(model, "tagger", None):
        inputs["importance"] = source > 10
    if model.architecture == "led":
        inputs["global_attention_mask"] = torch.arange(length) == 0
    return Example(source, torch.zeros(label_count, dtype=torch.int64) if label_count else labels, inputs)


@pytest.fixture
def run_step(tmp_path, monkeypatch):
    monkeypatch.setattr(train_step, "can_capture_graph", lambda _: False)
    monkeypatch.setattr(
        DistributedContext, "wrap_model", lambda _, model, shard: model
    )  # `Module.to` cannot swap fake weights

    def run_fake_step(model, precision="bf16", optimizer="adam"):
        examples = ExampleCache.from_examples(make_example(model, size) for size in SOURCE_LENGTHS)
        settings = replace(SMALL_SETTINGS, optimizer=optimizer)
        cpu_step = train_step.TrainStep(model, settings, Execution(), DistributedContext(torch.device("cpu")), examples)
        host_inputs, updated_names = cpu_step._collate_batch(examples, np.arange(len(examples))), []

        def record_gradients(*_):
            updated_names.extend(name for name, weight in model.named_parameters() if weight.grad is not None)

        trainable_names = [name for name, weight in model.named_parameters() if weight.requires_grad]
        with use_fake_cuda():
            model.load_state_dict(make_fake(model.state_dict()), assign=True)
            execution = Execution(mixed_precision=precision, gradient_checkpointing=False)
            gpu_step = train_step.TrainStep(model, settings, execution, DistributedContext(DEVICE), examples)
            optimization.move_learning_rate_to_device(gpu_step.optimizer, DEVICE)
            gpu_step.optimizer.register_step_pre_hook(record_gradients)
            inputs = make_fake(host_inputs)
            declare_valid_count(inputs["attention_mask"], sum(SOURCE_LENGTHS))
            assert gpu_step._update_weights([(inputs, True)]).device == DEVICE
        assert updated_names == trainable_names

    return run_fake_step


def make_model(name, **fields):
    return model_factories.make_model(name, dtype=torch.float32, **fields)


def test_every_architecture_has_a_case():
    assert {architecture for architecture, _ in MODELS.values()} == set(ARCHITECTURES)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_stays_on_the_device(run_step, name):
    run_step(make_model(name))


def test_the_importance_tagger_stays_on_the_device(run_step):
    run_step(make_model("top-down", pooling="adaptive"))


@pytest.mark.parametrize("optimizer", ["adam", "adagrad", "sgd"])
def test_loss_scaling_stays_on_the_device(run_step, optimizer):
    run_step(make_model("seq2seq", dropout=0.1), "fp16", optimizer)


@pytest.mark.parametrize(
    ("defect", "message"),
    [(lambda x: x * x.sum().item(), "_local_scalar_dense"), (lambda x: x + torch.ones(x.shape[-1]), "device")],
    ids=["host-sync", "device-mismatch"],
)
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_defect_is_detected(run_step, defect, message, in_backward):
    class Defective(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values):
            return values.clone() if in_backward else defect(values)

        @staticmethod
        def backward(ctx, gradient):
            return defect(gradient)

    model = make_model("seq2seq")
    model.embedding.register_forward_hook(lambda _, __, output: Defective.apply(output))
    with pytest.raises(RuntimeError, match=message):
        run_step(model)
