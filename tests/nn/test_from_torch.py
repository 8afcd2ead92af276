import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

from summ_ops import nn

parametrize_cell_types = pytest.mark.parametrize("name", ["LSTM", "GRU"])


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def make_state(name, *shape):
    return tuple(torch.randn(shape, requires_grad=True) for _ in range(2 if name == "LSTM" else 1))


@parametrize_cell_types
@pytest.mark.parametrize("bias", [True, False])
def test_a_layer_and_its_gradients(backend, name, bias):
    source = getattr(torch.nn, name)(3, 4, bias=bias, batch_first=True)
    inputs, state = torch.randn(2, 5, 3, requires_grad=True), make_state(name, 2, 4)
    outputs, final = source(inputs, (state[0][None], state[1][None]) if name == "LSTM" else state[0][None])
    expected = outputs, *(tensor[0] for tensor in as_tuple(final))
    layer = getattr(nn, name).from_torch(source.state_dict())
    actual = layer(inputs, *state)
    assert_close(actual, expected)
    losses = [sum(tensor.square().sum() for tensor in results) for results in (actual, expected)]
    assert_close(*(torch.autograd.grad(loss, (inputs, *state)) for loss in losses))
    assert_close(layer(inputs)[0], source(inputs)[0])


@parametrize_cell_types
def test_a_cell_keeps_the_dtype_and_shares_no_memory(name):
    source = getattr(torch.nn, f"{name}Cell")(3, 4, dtype=torch.float64)
    inputs, state = torch.randn(2, 3).double(), tuple(tensor.double() for tensor in make_state(name, 2, 4))
    expected, cell = (
        source(inputs, state if name == "LSTM" else state[0]),
        getattr(nn, f"{name}Cell").from_torch(source),
    )
    source.weight_ih.detach().zero_()
    assert_close(cell(inputs, *state), expected)


@parametrize_cell_types
def test_a_bidirectional_stack(name):
    source = getattr(torch.nn, name)(3, 4, num_layers=2, bidirectional=True, batch_first=True)
    states, lengths = torch.randn(2, 5, 3), torch.tensor([5, 2])
    expected, _ = pad_packed_sequence(source(pack_padded_sequence(states, lengths, True))[0], True)
    for index in range(2):
        layer = getattr(nn, f"Bidirectional{name}").from_torch(source, layer=index)
        states = layer(states, torch.arange(5) < lengths[:, None])[0]
    assert_close(states, expected)


@pytest.mark.parametrize(
    ("layer_class", "source", "message"),
    [
        (nn.LSTM, torch.nn.GRU(3, 4), r"weight_hh_l0 has shape \[12, 4\]"),
        (nn.GRUCell, torch.nn.LSTMCell(3, 4), r"weight_hh has shape \[16, 4\]"),
        (nn.LSTM, torch.nn.LSTM(3, 4, num_layers=2), "has 2 layers"),
        (nn.LSTM, torch.nn.LSTM(3, 4, proj_size=2), "weight_hr_l0"),
        (nn.LSTM, torch.nn.LSTM(3, 4, bidirectional=True), "use BidirectionalLSTM"),
        (nn.BidirectionalGRU, torch.nn.GRU(3, 4), "use GRU"),
        (nn.GRU, {}, "has no weight_ih"),
    ],
)
def test_a_lossy_conversion_is_rejected(layer_class, source, message):
    with pytest.raises(ValueError, match=message):
        layer_class.from_torch(source)


def test_a_mask_takes_no_initial_state():
    with pytest.raises(ValueError, match="mask cannot be combined"):
        nn.GRU(3, 4)(torch.zeros(2, 5, 3), torch.zeros(2, 4), mask=torch.ones(2, 5, dtype=torch.bool))
