"""Properties that all public layers share."""

import io
import itertools

import pytest
import torch
from torch.testing import assert_close

from summ_ops import nn
from tests.support.initialization import assert_reset_equals_construction
from tests.support.layer_factories import LAYERS, LAYERS_WITH_PARAMETERS, make_layer, make_layer_inputs


def test_every_layer_is_covered():
    classes = {name: value for name in nn.__all__ if isinstance(value := getattr(nn, name), type)}
    assert {name for name, value in classes.items() if issubclass(value, torch.nn.Module)} == set(LAYERS)


@pytest.mark.parametrize("name", LAYERS_WITH_PARAMETERS)
def test_device_and_dtype(name):
    layer = make_layer(name, device="meta", dtype=torch.bfloat16)
    assert {(weight.device.type, weight.dtype) for weight in layer.parameters()} == {("meta", torch.bfloat16)}


@pytest.mark.parametrize("name", LAYERS_WITH_PARAMETERS)
def test_reset_parameters_equals_the_constructor(name, monkeypatch):
    assert_reset_equals_construction(lambda: make_layer(name), monkeypatch)


@pytest.mark.parametrize("name", [name for name, case in LAYERS.items() if len(case.inputs) > 1])
def test_swapped_arguments_are_rejected_by_name(name):
    layer, (inputs, keyword_inputs) = make_layer(name), make_layer_inputs(name)
    names = layer.forward.__code__.co_varnames[1:]
    for i, j in itertools.combinations(range(len(inputs)), 2):
        if inputs[i].shape != inputs[j].shape:
            swapped = list(inputs)
            swapped[i], swapped[j] = inputs[j], inputs[i]
            with pytest.raises((TypeError, ValueError), match=rf"\b({names[i]}|{names[j]})\b"):
                layer(*swapped, **keyword_inputs)


def test_a_cell_does_not_broadcast_its_state():
    with pytest.raises(ValueError, match="cell has 1 rows, but inputs has 2"):
        nn.LSTMCell(3, 4)(torch.zeros(2, 3), torch.zeros(2, 4), torch.zeros(1, 4))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        name if name in ("BidirectionalLSTM", "PointerAttention") else pytest.param(name, marks=pytest.mark.thorough)
        for name in LAYERS
    ],
)
def test_a_program_with_a_dynamic_batch_size_saves_loads_and_runs(name):
    layer, (inputs, keyword_inputs), stream = make_layer(name), make_layer_inputs(name), io.BytesIO()
    batch = torch.export.Dim("batch")
    dynamic_shapes = [{0: batch}] * (len(inputs) + len(keyword_inputs))
    torch.export.save(torch.export.export(layer, inputs, keyword_inputs, dynamic_shapes=dynamic_shapes), stream)
    stream.seek(0)
    inputs, keyword_inputs = make_layer_inputs(name, batch_size=5)
    actual, expected = (module(*inputs, **keyword_inputs) for module in (torch.export.load(stream).module(), layer))
    assert type(actual) is type(expected)
    assert_close(actual, expected)


@pytest.mark.parametrize("name", ["CopyHead", "PointerAttention", "AttentionDecoder"])
def test_backward_after_vmap(name):
    layer, calls = make_layer(name), [make_layer_inputs(name) for _ in range(3)]

    def compute_loss(inputs, keyword_inputs):
        output = layer(*inputs, **keyword_inputs)
        return (output[0] if isinstance(output, tuple) else output).square().sum()

    stacked = torch.utils._pytree.tree_map(lambda *tensors: torch.stack(tensors), *calls)
    losses = torch.vmap(compute_loss)(*stacked).sum(), sum(compute_loss(*call) for call in calls)
    assert_close(*((loss, torch.autograd.grad(loss, list(layer.parameters()))) for loss in losses))
