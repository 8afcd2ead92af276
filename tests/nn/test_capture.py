"""A graph that is captured in one grad mode, or at one length, may be run in another."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import summ_ops
from summ_ops.nn import LSTM, GRUCell, Linear, LSTMCell
from summ_ops.ops.lstm import lstm
from summ_ops.ops.recurrent_cell import apply_gru_gates

pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor", "ignore:.*torch.jit.trace.*deprecated")
needs_jit_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no torch.jit.trace")

LAYERS = {
    "lstm-cell": lambda: (LSTMCell(3, 4), [(2, 3), (2, 4), (2, 4)]),
    "gru-cell": lambda: (GRUCell(3, 4), [(2, 3), (2, 4)]),
    "lstm": lambda: (LSTM(3, 4), [(2, 5, 3), (2, 4), (2, 4)]),
    "linear": lambda: (Linear(256, 256), [(2, 256)]),
    "half-linear": lambda: (Linear(3, 4, dtype=torch.bfloat16), [(2, 3)]),
}


@needs_jit_trace
@pytest.mark.parametrize("grad_enabled", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_a_traced_layer_trains(name, grad_enabled):
    layer, shapes = LAYERS[name]()
    weights = list(layer.parameters())
    tensors = tuple(torch.randn(shape, dtype=weights[0].dtype) for shape in shapes)
    with torch.set_grad_enabled(grad_enabled):
        traced = torch.jit.trace(layer, tensors)
    assert_close(*(torch.autograd.grad(module(*tensors)[0].sum(), weights) for module in (traced, layer)))


@needs_jit_trace
@torch.no_grad()
def test_an_lstm_traced_on_one_step_accepts_any_length():
    layer, inputs, state = LSTM(3, 4), torch.randn(2, 5, 3), torch.randn(2, 4)
    traced = torch.jit.trace(layer, (inputs[:, :1], state, state))
    assert_close(traced(inputs, state, state), layer(inputs, state, state))


@torch.no_grad()
def test_one_step_under_vmap_of_the_state_alone():
    layer, inputs, states = LSTM(3, 4), torch.randn(2, 1, 3), torch.randn(3, 2, 4)

    def run_step(state):
        return layer(inputs, state, state)[0]

    assert_close(torch.vmap(run_step)(states), torch.stack([run_step(state) for state in states]))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (apply_gru_gates, [(2, 12), (2, 12), (2, 4)]),
        (lambda *x: lstm(*x, None), [(2, 5, 3), (1, 16, 7), (1, 16), (1, 2, 4), (1, 2, 4)]),
        (summ_ops.pointer_attention, [(2, 3, 4), (2, 5, 4), (2, 5, 6), (4,)]),
    ],
    ids=["cell", "lstm", "pointer"],
)
def test_a_graph_that_saved_no_activations_rejects_backward(function, shapes):
    tensors = [torch.randn(shape) for shape in shapes]
    graph = make_fx(lambda *x: function(*x)[0])(*tensors)
    output = graph(*(x.requires_grad_() for x in tensors))
    assert_close(output, function(*tensors)[0])
    with pytest.raises(RuntimeError, match="captured with gradients disabled"):
        output.sum().backward()
