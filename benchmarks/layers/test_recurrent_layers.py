"""The LSTMs and GRUs against the kernels of `torch.nn.LSTM`, `GRU` and their cells, which cannot be compiled."""

import torch
import torch.nn.functional as F

from benchmarks.harness import inputs
from benchmarks.harness.cases import (
    GRAPH,
    Problem,
    Row,
    create_gpu_rows,
    create_gpu_target,
    create_wide_rows,
    include_on_gpu,
    parametrize_rows,
)
from benchmarks.harness.roofline import count_linear_work, count_matrix_weights
from benchmarks.models import eager_models
from benchmarks.recurrent import run_fused_lstm
from summ_ops import backend, nn

SEQUENCE_ROWS = Row("short", "B32 S200 E128 H128"), *create_wide_rows("B16 S48 E96 H192")
STEP_ROWS = Row("short", "B32 T16 E128 H256"), *create_wide_rows("B16 T12 E96 H192", long="T", ragged=False)


def run_fused_gru(directions, embedded):
    hidden_size = directions[0].hidden_weight.shape[1]
    weights = [
        weight
        for direction in directions
        for weight in (
            direction.input_weight,
            direction.hidden_weight,
            direction.bias[: 3 * hidden_size],
            F.pad(direction.bias[3 * hidden_size :], (2 * hidden_size, 0)),
        )
    ]
    zeros = embedded.new_zeros(2, len(embedded), hidden_size)
    return torch.gru(embedded, zeros, weights, True, 1, 0.0, torch.is_grad_enabled(), True, True)[0]


def compare_sequences(row, compare_with_reference, layer_class, run_fused):
    """With padding, the baseline is the layer's reference path: it runs torch's kernel, and is faster than packing."""

    def run_baseline(layer, inputs, mask):
        if not row.ragged:
            return run_fused([layer.left_to_right, layer.right_to_left], inputs)
        with backend("reference"):
            return layer(inputs, mask)[0]

    B, S, E, H = row.get_sizes("BSEH")
    mask = inputs.make_length_mask(B, S, True) if row.ragged else torch.ones(B, S, dtype=torch.bool)
    arguments, token_count = {"layer": layer_class(E, H), "inputs": torch.randn(B, S, E), "mask": mask}, int(mask.sum())
    work = count_linear_work(token_count, count_matrix_weights(arguments["layer"]), row.backward)
    problem = Problem(arguments, lambda layer, **batch: layer(**batch)[0], lambda _: run_baseline, token_count, work)
    compare_with_reference(problem)


@parametrize_rows(
    *SEQUENCE_ROWS,
    *create_gpu_rows("paper", "B16 S400 E128 H256", 128, create_gpu_target(1), gpu_only=True),
    implementations=eager_models.IMPLEMENTATIONS + include_on_gpu("ours" + GRAPH, "eager" + GRAPH),
)
def test_lstm_layer(row, compare_with_reference):
    """On a GPU the eager baseline is cuDNN's LSTM."""

    def run_fused(directions, embedded):
        zeros = embedded.new_zeros(2, len(embedded), row.get_sizes("H")[0])
        return run_fused_lstm(directions, embedded, zeros, zeros)[0]

    compare_sequences(row, compare_with_reference, nn.BidirectionalLSTM, run_fused)


@parametrize_rows(*SEQUENCE_ROWS, implementations=eager_models.IMPLEMENTATIONS)
def test_gru_layer(row, compare_with_reference):
    compare_sequences(row, compare_with_reference, nn.BidirectionalGRU, run_fused_gru)


def compare_steps(row, compare_with_reference, layer_class, state_count, create_torch_cell):
    """A loop of T steps. Each step takes the inputs and `state_count` state tensors, and returns the next state."""

    def run_loop(step, embedded):
        state, outputs = [embedded.new_zeros(B, H)] * state_count, []
        for token in embedded.unbind(1):
            state = step(token, *state)
            state = state if state_count > 1 else [state]
            outputs.append(state[0])
        return torch.stack(outputs, 1)

    def run_cell(cell, embedded):
        with nn.step_loop():
            return run_loop(cell, embedded)

    def run_baseline(cell, embedded):
        return run_loop(create_torch_cell(cell), embedded)

    B, T, E, H = row.get_sizes("BTEH")
    arguments = {"cell": layer_class(E, H), "embedded": torch.randn(B, T, E)}
    work = count_linear_work(B * T, count_matrix_weights(arguments["cell"]), row.backward)
    compare_with_reference(Problem(arguments, run_cell, lambda _: run_baseline, B * T, work))


@parametrize_rows(*STEP_ROWS, implementations=eager_models.IMPLEMENTATIONS)
def test_lstm_cell(row, compare_with_reference):
    compare_steps(row, compare_with_reference, nn.LSTMCell, 2, eager_models.create_lstm_cell)


@parametrize_rows(*STEP_ROWS, implementations=eager_models.IMPLEMENTATIONS)
def test_gru_cell(row, compare_with_reference):
    compare_steps(row, compare_with_reference, nn.GRUCell, 1, eager_models.create_gru_cell)
