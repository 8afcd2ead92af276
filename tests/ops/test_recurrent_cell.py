"""The C++ kernel for a cell's gates, compared with torch's cells in float64."""

import pytest
import torch

from summ_ops.nn import GRUCell, LSTMCell
from summ_ops.ops.recurrent_cell import apply_gru_gates, apply_lstm_gates
from tests.support.accuracy import assert_matches_formula, run_forward_backward
from tests.support.layouts import double_strides
from tests.support.operator_recorder import OperatorRecorder


def make_passthrough_weights(gates, state):
    """Weights that make torch's cell take the logits as its inputs."""
    return torch.eye(gates.shape[1], dtype=gates.dtype), gates.new_zeros(gates.shape[1], state.shape[1])


def run_torch_lstm(gates, cell):
    return torch.lstm_cell(gates, (cell, cell), *make_passthrough_weights(gates, cell))


def run_torch_gru(gates, hidden_gates, hidden):
    """Runs one row at a time, because `hidden_gates` is passed as the bias."""
    weights = make_passthrough_weights(gates, hidden)
    rows = zip(gates[:, None], hidden_gates, hidden[:, None], strict=True)
    return torch.cat([torch.gru_cell(logits, state, *weights, 0 * bias, bias) for logits, bias, state in rows])


def make_case(cell_type, B, H):
    if cell_type == "lstm":
        return apply_lstm_gates, run_torch_lstm, {"gates": 2 * torch.randn(B, 4 * H), "cell": torch.randn(B, H)}
    logits = {name: 2 * torch.randn(B, 3 * H) for name in ("gates", "hidden_gates")}
    return apply_gru_gates, run_torch_gru, logits | {"hidden": torch.randn(B, H)}


@pytest.mark.usefixtures("poisoned_outputs")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("B", "H"), [(1, 1), (3, 5), (4, 16), (70, 37)])
@pytest.mark.parametrize("cell_type", ["lstm", "gru"])
def test_matches_torch(cell_type, B, H, dtype):
    assert_matches_formula(*make_case(cell_type, B, H), dtype)


@pytest.mark.parametrize("cell_type", ["lstm", "gru"])
def test_any_strides(cell_type):
    op, _, tensors = make_case(cell_type, 3, 5)
    torch.testing.assert_close(
        run_forward_backward(op, {name: double_strides(value) for name, value in tensors.items()}),
        run_forward_backward(op, tensors),
    )


@pytest.mark.slow
@pytest.mark.parametrize("cell_type", ["lstm", "gru"])
def test_opcheck(cell_type):
    op, _, tensors = make_case(cell_type, 3, 5)
    with OperatorRecorder() as recorder:
        run_forward_backward(op, tensors)
    assert len(recorder.calls) == 2
    for index, (operator, args) in enumerate(recorder.calls):
        torch.library.opcheck(
            operator, [a.detach().requires_grad_(index == 0) if torch.is_tensor(a) else a for a in args]
        )


@pytest.mark.parametrize("output_index", [0, 1])
def test_each_lstm_output_is_differentiable_alone(output_index):
    op, torch_op, tensors = make_case("lstm", 3, 5)
    assert_matches_formula(
        lambda **x: op(**x)[output_index], lambda **x: torch_op(**x)[output_index], tensors, torch.float32
    )


def test_autocast_keeps_an_lstms_state_in_float32():
    inputs, state = torch.randn(2, 3), torch.randn(2, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert [x.dtype for x in LSTMCell(3, 4)(inputs, state, state)] == [torch.float32] * 2
        assert GRUCell(3, 4)(inputs, state).dtype == torch.bfloat16


def test_a_wrong_state_shape_is_rejected():
    with pytest.raises(ValueError, match="cell must have shape"):
        LSTMCell(3, 4)(torch.randn(2, 3), torch.randn(2, 4), torch.randn(2, 5))
