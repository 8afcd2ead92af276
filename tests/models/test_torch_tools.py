"""Every model under padding on either side, hooks, interrupts and `torch.export`."""

import io
import itertools
import sys

import pytest
import torch
from torch.testing import assert_close

from summ_ops.models import ModelOutput
from summ_ops.models.common import eval_mode
from tests.support.model_factories import GENERATIVE_MODELS, make_batch, make_model

parametrize_models = pytest.mark.parametrize("name", GENERATIVE_MODELS)


def pad_on_the_left(batch):
    def rotate(tensor, is_valid):
        return torch.stack([row.roll(int((~valid).sum()), 0) for row, valid in zip(tensor, is_valid, strict=True)])

    padded = {}
    for name, tensor in batch.items():
        if name in ("labels", "pseudo_references"):
            rows = tensor.flatten(0, -2)
            padded[name] = rotate(rows, rows != -100).view(tensor.shape)
        else:
            padded[name] = rotate(tensor, tensor != 1 if name == "knowledge_ids" else batch["attention_mask"])
    return padded


def check_padding_sides(model, batch):
    left_padded = pad_on_the_left(batch)
    assert_close(model(**left_padded).loss, model(**batch).loss)
    outputs = [
        model.generate(**inputs, max_new_tokens=3, return_dict_in_generate=True) for inputs in (left_padded, batch)
    ]
    assert_close(*outputs)


@parametrize_models
def test_left_padding_gives_the_right_padded_result(name):
    model = make_model(name).eval()
    check_padding_sides(model, make_batch(model, [13, 6, 5]))


def test_left_padding_with_adaptive_pooling():
    model = make_model("top-down", dtype=torch.float32, pooling="adaptive").eval()
    batch = make_batch(model, [13, 6, 5])
    check_padding_sides(model, batch)
    check_padding_sides(model, batch | {"importance": batch["input_ids"] % 2})


def test_left_padded_decoder_input_ids_are_rejected():
    with pytest.raises(RuntimeError, match="decoder_input_ids must be padded on the right"):
        make_model("seq2seq")(torch.tensor([[5, 6]]), decoder_input_ids=torch.tensor([[1, 2, 7]]))


@pytest.mark.parametrize("method", ["forward", "generate"])
@parametrize_models
def test_every_module_is_called(name, method):
    model, called = make_model(name).eval(), set()
    # Containers and dropout have nothing to skip. A head's `forward` is its loss, and a search calls its layers.
    modules = {
        path: module
        for path, module in model.named_modules()
        if path
        and list(module.parameters())
        and not isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict)
        and not (method == "generate" and type(module).__name__ == "CopyHead")
    }
    for path, module in modules.items():
        module.register_forward_pre_hook(lambda *_, path=path: called.add(path))
    getattr(model, method)(**make_batch(model, [7, 5]), **({"max_new_tokens": 2} if method == "generate" else {}))
    assert set(modules) - called == set()


@pytest.mark.parametrize(
    "name",
    [name if name == "coverage" else pytest.param(name, marks=pytest.mark.thorough) for name in GENERATIVE_MODELS],
)
def test_per_example_gradients(name):
    model = make_model(name).eval()
    parameters, batch = dict(model.named_parameters()), make_batch(model, [7, 5])

    def compute_loss(parameters, row):
        return torch.func.functional_call(model, parameters, (), {key: row[key][None] for key in row}).loss

    actual = torch.vmap(torch.func.grad(compute_loss), (None, 0))(parameters, batch)
    loss = compute_loss(parameters, {key: batch[key][1] for key in batch})
    expected = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
    assert_close([grads[1] for grads in actual.values()], expected)


def test_vmap_checks_the_ids_of_every_slice():
    model = make_model("seq2seq").eval()
    with pytest.raises(RuntimeError, match="input_ids has an id outside"):
        torch.vmap(lambda ids: model(ids, labels=torch.tensor([[5]])).loss)(torch.tensor([[[5]], [[10**6]]]))


def test_an_interrupt_at_any_line_restores_training_mode():
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Dropout()).train()
    model[1].eval()
    for line_count in itertools.count():
        lines = itertools.count()

        def interrupt(frame, event, _, lines=lines, line_count=line_count):
            # CPython handles no signal between the end of a `with` block and the release of a lock.
            is_lock_statement = frame.f_lineno == frame.f_code.co_firstlineno + 1 + bool(
                frame.f_code.co_name == "_restore_training"
            )
            if (
                frame.f_code.co_filename == eval_mode.__file__
                and event == "line"
                and not is_lock_statement
                and next(lines) == line_count
            ):
                raise KeyboardInterrupt
            return interrupt

        previous_trace = sys.gettrace()
        try:
            sys.settrace(interrupt)
            assert eval_mode.run_in_eval_mode(model, lambda: model[0].training) is False
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous_trace)
            assert [module.training for module in model.modules()] == [True, True, False]
    assert line_count > 10


def test_an_interrupted_search_restores_training_mode():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = make_model("seq2seq").train()
    model.output.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.generate(torch.tensor([[5, 6]]))
    assert all(module.training for module in model.modules())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [name if name == "coverage" else pytest.param(name, marks=pytest.mark.thorough) for name in GENERATIVE_MODELS],
)
def test_a_program_with_a_dynamic_batch_size_saves_loads_and_runs(name):
    model, stream = make_model(name, dtype=torch.float32).eval(), io.BytesIO()
    batch, batch_size = make_batch(model, [7, 5]), torch.export.Dim("batch")
    batch = {key: tensor.contiguous() for key, tensor in batch.items()}
    dynamic_shapes = {key: {0: batch_size} for key in batch}
    torch.export.save(torch.export.export(model, (), batch, dynamic_shapes=dynamic_shapes), stream)
    stream.seek(0)
    batch = make_batch(model, [7, 5, 5])
    actual = torch.export.load(stream).module()(**batch)
    assert isinstance(actual, ModelOutput)
    assert_close(actual, model(**batch))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["coverage", "copynet", "bidirectional-lstm", "bart"])
def test_lora_on_every_linear_layer_equals_the_merged_model(name):
    import peft

    model = make_model(name).eval()
    batch = make_batch(model, [7, 5])
    original_loss = model(**batch).loss
    targets = [path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    actual = adapted(**batch).loss, adapted.generate(**batch)
    merged = adapted.merge_and_unload()
    assert_close(actual, (merged(**batch).loss, merged.generate(**batch)))
    assert actual[0] != original_loss
