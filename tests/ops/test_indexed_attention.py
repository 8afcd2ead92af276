import math

import pytest
import torch

from summ_ops import indexed_attention
from tests.support import formulas, inputs
from tests.support.accuracy import assert_accurate, assert_identical, is_float


def cast_floats(arguments, dtype):
    return {name: value.to(dtype) if is_float(value) else value for name, value in arguments.items()}


@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"K": 4, "H": 3, "D": 64, "L": 150, "P": 300},
        {"B": 1, "K": 17, "H": 5, "D": 33},
        {"B": 1, "D": 256, "H": 1, "scale": 0.1},
        {"K": 3, "H": 5, "L": 150, "P": 300, "scale": 1.0, "bias": True},
        {"L": 0, "bias": True},
        dict.fromkeys("BKHDLP", 1),
        *({size: 0} for size in "BHDLP"),
    ],
    ids=str,
)
def test_matches_the_formula(backend, device, dtype, sizes):
    arguments = cast_floats(inputs.indexed_attention(device, **sizes), dtype)
    exact = formulas.indexed_attention(**cast_floats(arguments, torch.float64))
    assert_accurate(indexed_attention(**arguments), formulas.indexed_attention(**arguments), exact, dtype)


def test_unselected_keys_are_never_read(backend, device):
    arguments = inputs.indexed_attention(device, P=60)
    arguments["index"][arguments["index"] == 0] = -1
    expected = indexed_attention(**arguments)
    unselected = ~torch.isin(torch.arange(60, device=device), arguments["index"])
    arguments["k"][unselected] = arguments["v"][unselected] = math.nan
    assert_identical(indexed_attention(**arguments), expected)
    assert not expected[-1].any()


@pytest.mark.parametrize("order", [(1, 0, 2), (2, 1, 0)])
def test_any_strides(backend, device, order):
    arguments = inputs.indexed_attention(device)
    strided = {name: arguments[name].permute(order).contiguous().permute(order) for name in "qkv"}
    strided["index"] = arguments["index"].T.contiguous().T.int()
    torch.testing.assert_close(indexed_attention(**strided), indexed_attention(**arguments))


@pytest.mark.slow
def test_opcheck_and_compile(backend, device):
    arguments = inputs.indexed_attention(device)
    torch.library.opcheck(torch.ops.summ_ops.indexed_attention.default, (*arguments.values(), None, backend))
    compiled = torch.compile(indexed_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_identical(compiled(**arguments), indexed_attention(**arguments))


def test_invalid_arguments_raise_with_their_names():
    arguments = inputs.indexed_attention("cpu")
    with pytest.raises(RuntimeError, match=r"\bindex\b"):
        indexed_attention(**arguments | {"index": arguments["index"] + 20})
    with pytest.raises(ValueError, match="not a multiple of the 2 in index"):
        indexed_attention(**arguments | {"index": arguments["index"][:2]})
    with pytest.raises(ValueError, match="bias"):
        indexed_attention(**arguments, bias=torch.zeros(2, 3))
    with pytest.raises(RuntimeError, match="no backward"):
        indexed_attention(**arguments | {"q": arguments["q"].requires_grad_()})
