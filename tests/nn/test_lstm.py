import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.testing import assert_close

import summ_ops
from summ_ops.nn import LSTM, BidirectionalGRU, BidirectionalLSTM, LSTMCell, recurrent
from summ_ops.ops import lstm as lstm_op
from tests.support.accuracy import assert_accurate, make_output_gradient
from tests.support.fake_cuda import DEVICE, use_fake_cuda

MASKS = {
    "right": [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [1, 0, 0, 0, 0]],
    "left": [[0, 0, 1, 1, 1], [1, 1, 1, 1, 1], [0, 0, 0, 0, 1]],
    "holes": [[1, 0, 1, 0, 1], [0, 1, 1, 0, 0], [0, 1, 0, 1, 1]],
}


@pytest.fixture(autouse=True)
def _disable_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def make_torch_lstm(*directions):
    """Returns a float64 `nn.LSTM` with the weights of `directions`, and its parameters in their order."""
    input_size, hidden_size = directions[0].input_weight.shape[1], directions[0].hidden_weight.shape[1]
    lstm = nn.LSTM(input_size, hidden_size, batch_first=True, bidirectional=len(directions) == 2).double()
    for direction, torch_weights in zip(directions, lstm.all_weights, strict=True):
        for parameter, value in zip(torch_weights, [*direction.parameters(), torch.zeros(())], strict=True):
            parameter.detach().copy_(value.detach())
    return lstm, [parameter for direction in lstm.all_weights for parameter in direction[:3]]


def make_random_lstm():
    layer = BidirectionalLSTM(3, 4)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)
    return layer


def run_packed_lstm(packed_lstm, inputs, mask):
    """Runs an `nn.LSTM` on the valid positions, and returns its results in the layout of `BidirectionalLSTM`."""
    rows = pack_sequence([row[is_valid] for row, is_valid in zip(inputs, mask, strict=True)], enforce_sorted=False)
    packed, states = packed_lstm(rows)
    padded, lengths = pad_packed_sequence(packed, batch_first=True)
    valid_outputs = torch.cat([row[:length] for row, length in zip(padded, lengths, strict=True)])
    outputs = padded.new_zeros(*mask.shape, padded.shape[2]).index_put((mask,), valid_outputs)
    return [outputs, *(state.transpose(0, 1).flatten(1) for state in states)]


@pytest.fixture(params=["auto", "reference"])
def lstm_backend(request):
    """Runs the default backend's kernel, and then the masking fallback on torch's kernel."""
    with summ_ops.backend(request.param):
        yield


@pytest.mark.usefixtures("lstm_backend")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("padding", MASKS)
def test_bidirectional_equals_a_packed_lstm(padding, dtype, device, monkeypatch):
    # cuDNN's float32 LSTM has about 50 times the error of torch's native one, so the next test covers it.
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    layer = make_random_lstm()
    packed_lstm, torch_parameters = make_torch_lstm(layer.left_to_right, layer.right_to_left)
    mask = torch.tensor(MASKS[padding], dtype=torch.bool)
    inputs = torch.randn(3, 5, 3, dtype=torch.float64).masked_fill(~mask[..., None], torch.nan).requires_grad_()

    expected = run_packed_lstm(packed_lstm, inputs, mask)

    actual = layer.to(device, dtype)(inputs.to(device, dtype), mask.to(device))
    actual = [result.to("cpu", torch.float64) for result in actual]

    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    assert (actual[0][~mask] == 0).all()
    grads = [torch.randn_like(result) for result in expected]
    assert_close(
        torch.autograd.grad(actual, [inputs, *layer.parameters()], grads),
        torch.autograd.grad(expected, [inputs, *torch_parameters], grads),
        atol=tolerance,
        rtol=tolerance,
        check_dtype=False,
        check_device=False,
    )


@pytest.mark.parametrize("padding", MASKS)
def test_the_fallback_with_cudnn_is_as_accurate_as_a_packed_lstm(padding, device):
    layer, mask = make_random_lstm().to(device), torch.tensor(MASKS[padding], dtype=torch.bool, device=device)
    inputs = torch.randn(3, 5, 3, device=device)

    def compute_results(outputs, leaves):
        output_grads = [make_output_gradient(output, index) for index, output in enumerate(outputs)]
        return *outputs, *torch.autograd.grad(outputs, leaves, output_grads)

    def compute_packed_results(dtype):
        packed_lstm, parameters = make_torch_lstm(layer.left_to_right, layer.right_to_left)
        leaf = inputs.detach().to(dtype).requires_grad_()
        return compute_results(run_packed_lstm(packed_lstm.to(device, dtype), leaf, mask), [leaf, *parameters])

    with summ_ops.backend("reference"):
        actual = compute_results(layer(inputs.requires_grad_(), mask), [inputs, *layer.parameters()])
    eager, exact = compute_packed_results(torch.float32), compute_packed_results(torch.float64)
    for index, results in enumerate(zip(actual, eager, exact, strict=True)):
        assert_accurate(*results, torch.float32, f"result {index}")


@pytest.mark.parametrize(
    ("dtype", "autocast_dtype", "max_rows"),
    [(torch.float32, None, 128), (torch.bfloat16, None, 256), (torch.float32, torch.bfloat16, 256)],
)
def test_the_persistent_kernel_is_limited_by_rows_times_weight_bytes(dtype, autocast_dtype, max_rows, monkeypatch):
    monkeypatch.setattr(lstm_op, "find_backend_for_kernel", lambda *_: "cuda")
    monkeypatch.setattr(lstm_op, "_supports_clusters", lambda _: True)

    def can_use_kernel(rows, hidden_size):
        return lstm_op.can_use_lstm_kernel(torch.empty(rows, 2, 3, dtype=dtype, device=DEVICE), hidden_size)

    with use_fake_cuda(), torch.autocast("cuda", autocast_dtype, enabled=autocast_dtype is not None):
        assert can_use_kernel(max_rows, 512)
        assert can_use_kernel(4 * max_rows, 256)
        assert not any(can_use_kernel(*sizes) for sizes in [(max_rows + 1, 512), (1, 513), (0, 512), (1, 0)])


@pytest.mark.usefixtures("lstm_backend")
@pytest.mark.parametrize("length", [0, 4])
def test_an_empty_row_gives_zeros(length, device):
    mask = torch.zeros(2, length, dtype=torch.bool, device=device)
    results = BidirectionalLSTM(3, 4).to(device)(torch.randn(2, length, 3, device=device), mask)
    assert_close(
        results, [torch.zeros(shape, device=device) for shape in [(2, length, 8), (2, 8), (2, 8)]], atol=0, rtol=0
    )


@pytest.mark.usefixtures("lstm_backend")
def test_long_padding_does_not_overflow_the_gradient_of_an_unstable_recurrence(device):
    layer = BidirectionalLSTM(3, 4).to(device)
    for direction in (layer.left_to_right, layer.right_to_left):
        direction.hidden_weight.detach()[8:12] = 5 * torch.eye(4)
    inputs, mask = torch.randn(1, 1000, 3, device=device), torch.arange(1000, device=device)[None] < 3

    def compute_gradients(length):
        return torch.autograd.grad(layer(inputs[:, :length], mask[:, :length])[0].sum(), list(layer.parameters()))

    assert_close(compute_gradients(1000), compute_gradients(3))


@pytest.mark.parametrize("layer_class", [BidirectionalLSTM, BidirectionalGRU])
def test_the_fallback_gives_the_same_result_in_chunks(layer_class, monkeypatch):
    layer, inputs = layer_class(3, 4).double(), torch.randn(3, 5, 3, dtype=torch.float64, requires_grad=True)

    def compute_results():
        results = layer(inputs, torch.tensor(MASKS["holes"], dtype=torch.bool))
        return results, torch.autograd.grad(sum(x.square().sum() for x in results), [inputs, *layer.parameters()])

    expected = compute_results()
    monkeypatch.setattr(recurrent, "_MAX_CUDNN_STEPS", 2)
    assert_close(compute_results(), expected)


@pytest.mark.needs_gpu
@pytest.mark.usefixtures("lstm_backend")
@torch.no_grad()
def test_more_steps_than_cudnn_supports(device):
    layer, inputs = BidirectionalLSTM(3, 4), torch.randn(1, 66_000, 3)
    mask = torch.ones(1, 66_000, dtype=torch.bool)
    with summ_ops.backend("reference"):
        expected = layer(inputs, mask)
    actual = layer.to(device)(inputs.to(device), mask.to(device))
    assert_close(actual, expected, check_device=False, atol=1e-4, rtol=0)


def test_the_layer_and_the_cell_equal_torch(device):
    layer, step = LSTM(3, 4).double(), LSTMCell(3, 4).double()
    step.gates.load_state_dict({"weight": torch.cat([layer.input_weight, layer.hidden_weight], 1), "bias": layer.bias})
    inputs, hidden, cell = (torch.randn(shape, dtype=torch.float64) for shape in [(2, 5, 3), (2, 4), (2, 4)])
    outputs, states = make_torch_lstm(layer)[0](inputs, (hidden[None], cell[None]))
    expected = [result.to(device) for result in (outputs, states[0][0], states[1][0])]

    inputs, hidden, cell = inputs.to(device), hidden.to(device), cell.to(device)
    assert_close(layer.to(device)(inputs, hidden, cell), expected)
    for token in inputs.unbind(1):
        hidden, cell = step.to(device)(token, hidden, cell)
    assert_close([hidden, cell], expected[1:])


def test_only_the_forget_gate_starts_with_a_bias():
    assert LSTM(3, 2).bias.tolist() == LSTMCell(3, 2).gates.bias.tolist() == [0, 0, 1, 1, 0, 0, 0, 0]


@pytest.mark.usefixtures("lstm_backend")
@pytest.mark.parametrize(("shape", "state", "name"), [((2, 5, 7), (2, 4), "inputs"), ((6, 5, 3), (1, 4), "hidden")])
def test_wrong_shapes_are_rejected(shape, state, name):
    with pytest.raises(ValueError, match=name):
        LSTM(3, 4)(torch.zeros(shape), torch.zeros(state), torch.zeros(state))
    with pytest.raises(ValueError, match=r"inputs|mask"):
        BidirectionalLSTM(3, 4)(torch.zeros(shape), torch.ones(state, dtype=torch.bool))


@pytest.mark.usefixtures("lstm_backend")
def test_no_steps(device):
    empty_inputs, state = torch.zeros(2, 0, 3, device=device), torch.randn(2, 4, device=device)
    assert_close(LSTM(3, 4).to(device)(empty_inputs, state, -state), (state.new_zeros(2, 0, 4), state, -state))
    layer = BidirectionalLSTM(3, 4).to(device)
    layer(empty_inputs, empty_inputs[..., 0].bool())[1].sum().backward()
    assert not any(parameter.grad.any() for parameter in layer.parameters())
