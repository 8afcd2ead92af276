import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import summ_ops
from summ_ops.nn import BidirectionalGRU, GRUCell


def make_torch_gru(layer):
    torch_gru = nn.GRU(layer.left_to_right.input_weight.shape[1], 19, batch_first=True, bidirectional=True).double()
    weights = {}
    for suffix, direction in ("", layer.left_to_right), ("_reverse", layer.right_to_left):
        bias = direction.bias.double()
        values = direction.input_weight, direction.hidden_weight, bias[:57], torch.cat([0 * bias[:38], bias[57:]])
        names = "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"
        weights |= {name + suffix: value.double() for name, value in zip(names, values, strict=True)}
    return lambda packed: torch.func.functional_call(torch_gru, weights, (packed,))


@pytest.mark.parametrize("backend_name", ["cpu", "reference"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_equals_torch_on_packed_sequences(backend_name, side, poisoned_outputs):
    layer, lengths = BidirectionalGRU(7, 19), torch.tensor([9, 1, 5, 9, 2])
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.4)
    inputs, mask = torch.randn(5, 9, 7, requires_grad=True), torch.arange(9) < lengths[:, None]
    shift = (9 - lengths[:, None]) * (side == "left")
    rows, order = torch.arange(5)[:, None], (torch.arange(9) - shift) % 9
    with summ_ops.backend(backend_name):
        outputs, last = layer(inputs.where(mask[..., None], torch.nan)[rows, order], mask[rows, order])
    actual = outputs[rows, order.argsort(1)], last

    packed, hidden = make_torch_gru(layer)(pack_padded_sequence(inputs.double(), lengths, True, enforce_sorted=False))
    expected = pad_packed_sequence(packed, batch_first=True)[0], torch.cat(list(hidden), 1)
    output_grads, leaves = [torch.randn_like(output) for output in actual], [inputs, *layer.parameters()]
    assert_close(actual, expected, check_dtype=False, rtol=1e-5, atol=1e-5)
    assert_close(
        *(torch.autograd.grad(result, leaves, output_grads) for result in (actual, expected)), rtol=1e-4, atol=1e-4
    )


def test_the_cell_equals_torch():
    cell, inputs, hidden = GRUCell(5, 3), torch.randn(4, 5), torch.randn(4, 3)
    first, second = cell.from_inputs, cell.from_hidden
    assert_close(
        cell(inputs, hidden), torch.gru_cell(inputs, hidden, first.weight, second.weight, first.bias, second.bias)
    )
