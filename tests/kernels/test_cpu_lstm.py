"""The C++ LSTM kernels, through the layers that call them."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import summ_ops
from summ_ops.nn import LSTM, BidirectionalLSTM
from tests.support import inputs
from tests.support.accuracy import assert_accurate, assert_identical, make_output_gradient


def run_layer(layer, arguments, dtype, backend):
    layer = copy.deepcopy(layer).to(dtype)
    arguments = [x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x for x in arguments]
    with summ_ops.backend(backend):
        outputs = layer(*arguments)
    leaves = [*(x for x in arguments if x.requires_grad), *layer.parameters()]
    grad_outputs = [make_output_gradient(output, index) for index, output in enumerate(outputs)]
    return [*outputs, *torch.autograd.grad(outputs, leaves, grad_outputs)]


@pytest.mark.usefixtures("poisoned_outputs")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mask", [None, "ragged", "holes"])
@pytest.mark.parametrize(("B", "T", "E", "H"), [(1, 1, 1, 1), (13, 40, 21, 35), (9, 3, 400, 32), (170, 2, 8, 16)])
def test_lstm_matches_float64_reference(B, T, E, H, mask, dtype):
    """Without a mask, the layer is unidirectional and starts from a random state."""
    layer = (BidirectionalLSTM if mask else LSTM)(E, H).to(dtype)
    mask_or_state = [inputs.make_source_mask(B, T, mask)] if mask else torch.randn(2, H, B).to(dtype).mT
    arguments = [torch.randn(T, B, E).to(dtype).transpose(0, 1), *mask_or_state]
    actual = run_layer(layer, arguments, dtype, "cpu")
    assert_identical(run_layer(layer, arguments, dtype, "cpu"), actual)
    expected = run_layer(layer, arguments, torch.float64, "reference")
    # In bfloat16, the kernel may round its GEMM operands, as torch does. In other dtypes it rounds only its results.
    eager = run_layer(layer, arguments, dtype, "reference") if dtype == torch.bfloat16 else expected
    for results in zip(actual, eager, expected, strict=True):
        assert_accurate(*results, dtype)


@pytest.mark.slow
def test_opcheck():
    tensors = [torch.randn(shape, requires_grad=True) for shape in [(3, 5, 4), (2, 8, 6), (2, 8), (2, 3, 2), (2, 3, 2)]]
    torch.library.opcheck(torch.ops.summ_ops.lstm.default, (*tensors, torch.rand(3, 5) < 0.7, False, True, "cpu"))


@pytest.mark.slow
def test_new_length_does_not_recompile():
    torch._dynamo.reset()
    layer, counter = BidirectionalLSTM(3, 4), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for length in 5, 9:
        arguments = torch.randn(2, length, 3), inputs.make_source_mask(2, length, "ragged")
        grads = [
            torch.autograd.grad(module(*arguments)[0].sum(), list(layer.parameters())) for module in (compiled, layer)
        ]
        torch.testing.assert_close(*grads)
    assert counter.frame_count == 1
