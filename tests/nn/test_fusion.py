"""A fused path gives the result of calling each submodule."""

import copy
import math

import pytest
import torch
from torch.nn.utils import prune
from torch.testing import assert_close

from summ_ops import nn
from tests.support import formulas
from tests.support.layer_factories import make_layer, make_layer_inputs

SUBMODULES = [
    ("BidirectionalLSTM", "left_to_right"),
    ("BidirectionalLSTM", "right_to_left"),
    ("BidirectionalGRU", "right_to_left"),
    ("CopyHead", "vocabulary"),
    ("CopyHead", "gate"),
    *(("AttentionDecoder", name) for name in ("feed", "lstm_cell", "lstm_cell.gates", "attention")),
    ("AttentionDecoder", "attention.query_projection"),
]


def add_hook(module, calls):
    module.register_forward_hook(lambda *_: calls.append(True))


def assign_forward(module, calls):
    forward = module.forward
    module.forward = lambda *args, **kwargs: calls.append(True) or forward(*args, **kwargs)


def override_forward(module, calls):
    class Subclass(type(module)):
        def forward(self, *args, **kwargs):
            calls.append(True)
            return super().forward(*args, **kwargs)

    module.__class__ = Subclass


def add_backward_hook(module, calls):
    module.register_full_backward_pre_hook(lambda *_: calls.append(True))


def compute_results(layer, inputs, keyword_inputs):
    outputs = layer(*inputs, **keyword_inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    loss = sum(output.nan_to_num(neginf=0).square().sum() for output in outputs)
    parameters = dict(sorted(layer.named_parameters()))
    return tuple(outputs), torch.autograd.grad(loss, list(parameters.values()))


@pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:For backward hooks")
@pytest.mark.parametrize("instrument", [add_hook, assign_forward, override_forward, add_backward_hook])
@pytest.mark.parametrize(("name", "path"), SUBMODULES)
def test_an_instrumented_submodule_is_called(name, path, instrument):
    layer, arguments, calls = make_layer(name), make_layer_inputs(name), []
    expected = compute_results(layer, *arguments)
    instrument(layer.get_submodule(path), calls)
    assert_close(compute_results(layer, *arguments), expected, rtol=1e-4, atol=1e-4)
    assert calls


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("BidirectionalLSTM", "right_to_left.hidden_weight"),
        ("BidirectionalGRU", "left_to_right.input_weight"),
        ("CopyHead", "vocabulary.weight"),
        ("AttentionDecoder", "attention.score_weight"),
        ("AttentionDecoder", "attention.coverage_weight"),
        ("AttentionDecoder", "lstm_cell.gates.weight"),
    ],
)
def test_a_pruned_weight_follows_its_updates(name, path):
    expected, (inputs, keyword_inputs) = make_layer(name), make_layer_inputs(name)
    layer, (module_path, _, weight_name) = copy.deepcopy(expected), path.rpartition(".")
    module = prune.random_unstructured(layer.get_submodule(module_path), weight_name, 0.4)
    for _ in range(2):
        values = module.get_parameter(f"{weight_name}_orig").detach().normal_()
        expected.get_parameter(path).detach().copy_(values * module.get_buffer(f"{weight_name}_mask"))
        assert_close(
            compute_results(layer, inputs, keyword_inputs)[0], compute_results(expected, inputs, keyword_inputs)[0]
        )


def test_read_runs_hooks_and_may_be_called_from_an_override():
    class Reader(nn.LSTM):
        def forward(self, inputs, mask):
            return self.read(inputs, mask)

    layer, reader, (inputs, _), calls = nn.LSTM(4, 6), Reader(4, 6), make_layer_inputs("BidirectionalLSTM"), []
    reader.load_state_dict(layer.state_dict())
    add_hook(layer, calls)
    assert_close(layer.read(*inputs), reader(*inputs))
    assert calls == [True]


@pytest.mark.parametrize(("reduction", "label_smoothing"), [("mean", 0.2), ("sum", 0.0), ("none", 0.2)])
@pytest.mark.parametrize("mode", ["gate", "shared", "vocabulary"])
def test_a_wrapped_vocabulary_gives_the_formula(mode, reduction, label_smoothing):
    head = nn.CopyHead(4, 11, gated=mode == "gate")
    linear = head.vocabulary
    head.vocabulary = torch.nn.Sequential(torch.nn.Tanh(), linear)
    # Two targets for each of two sources, of which the second is empty.
    hidden, scores = torch.randn(4, 3, 4), torch.randn(4, 3, 5, requires_grad=True)
    source_ids, mask = torch.tensor([[900, 2, 900, 3, -5]] * 2), torch.arange(5) < torch.tensor([[4], [0]])
    targets = torch.tensor([[2, 900, -100], [7, 3, 900], [1, 2, 3], [4, -100, -100]])
    options = {"reduction": reduction, "label_smoothing": label_smoothing}
    if mode == "vocabulary":
        copy_inputs = formula_inputs = None, None
        targets = targets.clamp(max=10)
    else:
        copy_inputs = scores.where(mask.repeat_interleave(2, 0)[:, None], math.nan), source_ids
        formula_inputs, options["source_mask"] = (scores, source_ids.clamp(min=0)), mask
    gate = head.gate and head.gate(hidden)[..., 0]
    expected = formulas.copy_loss(
        hidden.tanh(), linear.weight, linear.bias, *formula_inputs, targets, gate=gate, **options
    )
    actual = head(hidden.where(targets[..., None] != -100, math.nan), *copy_inputs, targets, **options)
    leaves = [*head.parameters(), *([] if mode == "vocabulary" else [scores])]
    assert_close(*((loss, torch.autograd.grad(loss.sum(), leaves)) for loss in (actual, expected)))
