"""`Linear` and `Dropout` against their torch.nn equivalents."""

import torch
import torch.nn.functional as F

from benchmarks.harness.cases import EndToEndCase, Problem, Row, Work, create_wide_rows, parametrize_rows
from benchmarks.harness.measurement import cast_inputs
from benchmarks.harness.roofline import count_linear_work
from benchmarks.models import eager_models
from summ_ops import nn


@parametrize_rows(
    Row("tokens", "B2048 E768 V768"),
    Row("step", "B4 E768 V50265", backward=False),
    *create_wide_rows("B96 E384 V1536", long="V", ragged=False),
    implementations=eager_models.IMPLEMENTATIONS,
)
def test_linear(row, compare_with_reference):
    def run_baseline(layer, inputs):
        return F.linear(inputs, layer.weight, layer.bias)

    B, E, V = row.get_sizes("BEV")
    arguments = {"layer": nn.Linear(E, V), "inputs": torch.randn(B, E)}
    work = count_linear_work(B, E * V, row.backward)
    compare_with_reference(Problem(arguments, lambda layer, inputs: layer(inputs), lambda _: run_baseline, B, work))


@parametrize_rows(
    Row("tokens", "B8 N512 E768"),
    *create_wide_rows("B4 N96 E384", ragged=False),
    implementations=eager_models.IMPLEMENTATIONS,
)
def test_dropout(row, implementation, compare_end_to_end):
    layer = (nn.Dropout if implementation == "ours" else torch.nn.Dropout)(0.1)
    (tokens,) = cast_inputs({"tokens": torch.ones(row.get_sizes("BNE"))}, row.dtype).values()
    if row.compiled:
        layer.compile()

    def run_layer():
        with torch.set_grad_enabled(row.backward):
            output = layer(tokens)
        return torch.autograd.grad(output, tokens, tokens)[0] if row.backward else output

    def assert_same_result(actual, expected):  # six standard deviations of the difference
        assert (actual.float().mean() - expected.float().mean()).abs() < 3 * tokens.numel() ** -0.5

    traffic = tokens.nbytes * (4 if row.backward else 2)
    case = EndToEndCase(run_layer, assert_same_result, tokens[..., 0].numel(), lambda _: [(Work(), traffic)])
    compare_end_to_end(case)
