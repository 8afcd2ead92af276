"""`FlopCounterMode` counts every op's matrix products. The expected counts are derived from the ops' definitions."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import summ_ops
from summ_ops.nn import BidirectionalGRU, Linear, PointerMemory
from tests.support import inputs
from tests.support.accuracy import make_leaf_tensors
from tests.support.linear_kernel import force_linear_kernel
from tests.support.op_cases import OpCase, compute_scalar
from tests.support.process import run_python


def count_multiply_adds(function):
    """Returns the counts of the forward pass and of the backward pass."""
    with FlopCounterMode(display=False) as counter:
        loss = compute_scalar(function())
        forward_flops = counter.get_total_flops()
        if loss.requires_grad:
            loss.backward()
    return forward_flops / 2, (counter.get_total_flops() - forward_flops) / 2


POINTER = 3 * 4 * 11 * (24 + 10)  # B*T*S*(A+C)
DECODER = POINTER + 3 * 4 * (6 * (5 + 10) + 4 * 7 * (6 + 7) + 24 * 2 * 7)  # B*T times the three weights
LOGITS, LSTM, POOL = 3 * 5 * 20 * 37, 2 * 3 * 5 * 4 * 7 * (6 + 7), 3 * 5 * 6 * 10
SEGMENT = 3 * 2 * 21 * 5 * 8  # B*H*N*M*D


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("pointer_attention", {}, (POINTER, 2 * POINTER)),
        ("attention_decoder", {}, (DECODER, 2 * DECODER)),
        ("copy_loss", {}, (3 * LOGITS, 0)),  # forward computes the gradients
        ("copy_loss", {"reduction": "none"}, (LOGITS, 3 * LOGITS)),  # backward recomputes the logits
        ("copy_loss", {"mode": "pointer"}, (0, 0)),
        ("lstm", {}, (LSTM, 2 * LSTM)),
        ("segment_pool", {}, (POOL, 2 * POOL)),
        ("segment_attention", {"Hk": 1}, (2 * SEGMENT, 5 * SEGMENT)),
    ],
)
def test_an_op(name, options, expected):
    case = OpCase(name, options)
    tensors, scalars = case.make_inputs()
    assert count_multiply_adds(lambda: case.op(**make_leaf_tensors(tensors), **scalars)) == expected


@pytest.mark.parametrize(
    ("options", "pair_count"),
    [
        ({"N": 5, "radius": 1}, 2 + 3 + 3 + 3 + 2),
        ({"N": 5, "radius": None}, 25),
        ({"N": 5, "radius": 2, "causal": True}, 1 + 2 + 3 + 3 + 3),
        ({"N": 5, "Nq": 2, "radius": (2, 1), "Hk": 1, "L": 2, "sinks": True, "softcap": 3.0}, 4 + 3),
        ({"lengths": (2, 0, 3), "radius": None, "causal": True}, 3 + 6),
    ],
)
def test_window_attention_counts_the_pairs_in_the_window(options, pair_count):
    arguments = make_leaf_tensors(inputs.window_attention("cpu", B=1, H=2, D=8, global_fraction=0, **options))
    product = 2 * 8 * pair_count
    assert count_multiply_adds(lambda: summ_ops.window_attention(**arguments)) == (2 * product, 5 * product)


def test_indexed_attention():
    arguments = inputs.indexed_attention("cpu", B=3, K=2, H=2, D=8, L=11)
    assert count_multiply_adds(lambda: summ_ops.indexed_attention(**arguments)) == (2 * 6 * 2 * 8 * 11, 0)


def test_a_step_loop_counts_as_one_call_does():
    query, keys, values, weight = list(make_leaf_tensors(inputs.pointer_attention("cpu")).values())[:4]
    memory = PointerMemory(keys, values, weight)
    assert count_multiply_adds(lambda: [memory.attend(x).context for x in query.unbind(1)]) == (POINTER, 2 * POINTER)


def test_a_gru_has_three_gates():
    layer, tokens, product = BidirectionalGRU(6, 7), torch.randn(3, 5, 6), 2 * 3 * 5 * 3 * 7 * (6 + 7)
    assert count_multiply_adds(lambda: layer(tokens, torch.ones(3, 5).bool())) == (product, 2 * product)


@pytest.mark.parametrize("is_training", [False, True])
def test_linear_equals_torchs(is_training, monkeypatch):
    force_linear_kernel(monkeypatch)
    tokens, layers = torch.randn(2, 3, 5, requires_grad=True), (Linear(5, 7), torch.nn.Linear(5, 7))
    with torch.set_grad_enabled(is_training):
        counts = [
            count_multiply_adds(lambda layer=layer: layer(tokens.detach() if not is_training else tokens))
            for layer in layers
        ]
    assert counts[0] == counts[1] == (210, 420 * is_training)


@pytest.mark.thorough
@pytest.mark.parametrize("imports", ["summ_ops, torch.utils.flop_counter", "torch.utils.flop_counter, summ_ops"])
def test_either_import_order(imports):
    code = f"""
import {imports}
with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
    summ_ops.segment_attention(*torch.ones(3, 1, 1, 2, 5))
print(counter.get_total_flops())
"""
    assert run_python(code).stdout == "80\n"


@pytest.mark.parametrize("backend_name", ["reference", "cpu"])
def test_an_lstm_layer(backend_name):
    layer, tokens = summ_ops.nn.LSTM(6, 7), torch.randn(3, 5, 6)
    with summ_ops.backend(backend_name):
        assert count_multiply_adds(lambda: layer(tokens))[0] == 3 * 5 * 4 * 7 * (6 + 7)
