import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointError, checkpoint
from torch.utils.flop_counter import FlopCounterMode

import summ_ops
from summ_ops.backends import get_optional_kernels
from summ_ops.nn import Linear, step_loop
from summ_ops.ops import linear as linear_module
from tests.support.accuracy import assert_accurate
from tests.support.linear_kernel import force_linear_kernel
from tests.support.operator_recorder import OperatorRecorder


@pytest.fixture(autouse=True)
def _force_kernel(monkeypatch, poisoned_outputs):
    force_linear_kernel(monkeypatch)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("rows", "in_features", "out_features"),
    [
        (0, 5, 3),
        (1, 1, 1),
        (1, 1024, 100),
        (3, 67, 49),
        (4, 4100, 7),
        (9, 64, 96),
        (14, 66, 50),
        (33, 1100, 53),
        (300, 48, 400),
        (530, 19, 101),
        (9000, 3, 5),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_inference_is_as_accurate_as_torch(rows, in_features, out_features, bias, dtype):
    layer, x = Linear(in_features, out_features, bias, dtype=dtype), torch.randn(rows, 1, in_features, dtype=dtype)
    with torch.no_grad(), OperatorRecorder() as recorder:
        actual = layer(x)
    assert len(recorder.calls) == 1
    assert actual.dtype == dtype
    assert_accurate(actual, F.linear(x, layer.weight, layer.bias), layer.double()(x.double()), dtype)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("rows", "in_features", "out_features"),
    [(1, 16, 16), (7, 400, 32), (257, 32, 784), (801, 800, 48), (53, 405, 391), (9, 7, 5)],
)
def test_training_is_as_accurate_as_torch(rows, in_features, out_features, bias):
    tensors = [torch.randn(rows, in_features), torch.randn(out_features, in_features), torch.randn(out_features)][
        : 2 + bias
    ]
    output_grads = torch.randn(out_features, rows).T

    def compute_results(function, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in tensors]
        output = function(*leaves)
        return output, *torch.autograd.grad(output, leaves, output_grads.to(dtype))

    actual = compute_results(linear_module.linear, torch.float32)
    assert actual[0].grad_fn.name() == "_LinearFunctionBackward"
    for results in zip(
        actual, compute_results(F.linear, torch.float32), compute_results(F.linear, torch.float64), strict=True
    ):
        assert_accurate(*results, torch.float32)


def test_double_backward_in_place_ops_and_batched_gradients():
    x, weight = torch.randn(3, 5, 32, requires_grad=True), torch.randn(16, 32, requires_grad=True)
    batched = torch.randn(2, 3, 5, 16)

    def compute_results(function):
        (grad_input,) = torch.autograd.grad(function(x, weight).square().sum(), x, create_graph=True)
        return (
            torch.autograd.grad(grad_input.sum(), weight),
            torch.autograd.grad(function(x, weight).relu_().sum(), (x, weight)),
            torch.autograd.grad(function(x, weight).sum(), (x, weight)),
            torch.autograd.grad(function(x, weight), x, batched, is_grads_batched=True),
        )

    torch.testing.assert_close(compute_results(linear_module.linear), compute_results(F.linear), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rows", [2, 20])
@torch.no_grad()
def test_unaligned_bfloat16(rows):
    x, weight = torch.randn(rows, 65).bfloat16()[:, 1:], torch.randn(50 * 64 + 1).bfloat16()[1:].view(50, 64)
    assert_accurate(
        linear_module.linear(x, weight), F.linear(x, weight), F.linear(x.double(), weight.double()), x.dtype
    )


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2, 20])
@torch.no_grad()
def test_any_strides(rows):
    x, weight, bias = torch.randn(40, rows).T, torch.randn(80, 50)[::2].T, torch.randn(100)[::2]
    torch.testing.assert_close(linear_module.linear(x, weight, bias), F.linear(x, weight, bias))
    torch.library.opcheck(torch.ops.summ_ops.linear.default, (x, weight, bias, False, "cpu"))


@torch.no_grad()
def test_a_write_to_weight_data_takes_effect():
    layer, x = Linear(8, 8, bias=False), torch.randn(2, 8)
    before = layer(x)
    layer.weight.data.mul_(2)
    assert torch.equal(layer(x), 2 * before)


@torch.no_grad()
def test_unsupported_calls_fall_back_to_torch():
    layer = Linear(8, 4)
    with torch.autocast("cpu"):
        assert layer(torch.randn(2, 8)).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(torch.randn(2, 4))
    with pytest.raises(RuntimeError, match="dtype"):
        layer(torch.randn(2, 8).half())


@pytest.mark.parametrize("is_matmul_faster", [True, False], ids=["cpp-gemm", "torch-gemm"])
@pytest.mark.parametrize("recomputed", [False, True])
def test_a_step_loop_computes_the_same_gradients_in_one_gemm(is_matmul_faster, recomputed, monkeypatch):
    monkeypatch.setattr(get_optional_kernels("cpu"), "is_matmul_faster_than_torch", lambda: is_matmul_faster)
    layers, x = [Linear(16, 21), Linear(21, 16, bias=False)], torch.randn(3, 16, requires_grad=True)
    leaves, k_sizes, run_gemm = [x, *layers[0].parameters(), layers[1].weight], [], linear_module._run_backward_gemm
    monkeypatch.setattr(
        linear_module, "_run_backward_gemm", lambda a, *rest: k_sizes.append(a.shape[1]) or run_gemm(a, *rest)
    )

    def run_loop(state, context):
        with context():
            for _ in range(5):
                state = layers[1](layers[0](state).tanh())
            layers[0](state)  # a call that backward never reaches
        return state.square().sum()

    loss = checkpoint(run_loop, x, step_loop, use_reentrant=False) if recomputed else run_loop(x, step_loop)
    torch.autograd.grad(loss, x, retain_graph=True)  # writes records that no weight gradient consumes
    actual = torch.autograd.grad(loss, leaves)
    assert k_sizes.count(5 * 3) == (0 if recomputed else 2)
    with summ_ops.backend("reference"):
        torch.testing.assert_close(actual, torch.autograd.grad(run_loop(x, contextlib.nullcontext), leaves))


def test_make_fx_records_the_gemm():
    layer, x = Linear(16, 16), torch.randn(2, 3, 16)
    torch.testing.assert_close(make_fx(layer)(x[0])(x[1]), F.linear(x[1], layer.weight, layer.bias))


@pytest.mark.parametrize("make_context", [step_loop, lambda: FlopCounterMode(display=False)], ids=["loop", "mode"])
def test_a_call_that_is_recomputed_outside_its_context(make_context, monkeypatch):
    monkeypatch.setattr(linear_module, "_MIN_MULTIPLY_ADDS", 1 if make_context is not step_loop else 1 << 30)
    layer, x = Linear(16, 16), torch.randn(16, 16, requires_grad=True)
    with make_context():
        loss = checkpoint(lambda x: layer(x).tanh(), layer(x), use_reentrant=False).sum()
    eager = F.linear(F.linear(x, layer.weight, layer.bias), layer.weight, layer.bias).tanh().sum()
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (x, layer.weight)) for y in (loss, eager)), rtol=1e-4, atol=1e-4
    )


def test_recomputation_on_another_backend_is_rejected():
    layer, x = Linear(16, 16), torch.randn(16, 16, requires_grad=True)
    with summ_ops.backend("reference"):
        loss = checkpoint(layer, x, use_reentrant=False).sum()
    with pytest.raises(CheckpointError):
        loss.backward()


def test_backward_inside_a_loop():
    layer, x = Linear(16, 16), torch.randn(2, 16)
    with step_loop():
        for _ in range(2):
            layer(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, 2 * x.sum(0).expand(16, 16))


@pytest.mark.parametrize("has_amx", [False, True])
@pytest.mark.parametrize("rows", [4, 8, 300])
@torch.no_grad()
def test_unrounded_returns_float32(rows, has_amx, monkeypatch):
    monkeypatch.setattr(linear_module, "_HAS_AMX", has_amx)
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((rows, 64), (101, 64), 101))
    exact = F.linear(x.double(), weight.double(), bias.double())
    torch.testing.assert_close(linear_module.linear(x, weight, bias, unrounded=True), exact.float())


@pytest.mark.slow
def test_a_compiled_graph_uses_the_kernel_for_every_row_count():
    torch._dynamo.reset()
    layer, counter = Linear(190, 181), CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for rows in (5, 300, 0):
        x = torch.randn(rows, 3, 190, requires_grad=True)
        leaves, output_grads = [x, *layer.parameters()], torch.randn(rows, 3, 181)
        outputs = compiled(x), F.linear(x, layer.weight, layer.bias)
        actual, expected = ((output, *torch.autograd.grad(output, leaves, output_grads)) for output in outputs)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        assert counter.frame_count == (1 if rows else 2)  # torch specializes on a size of 0
    assert "summ_ops.linear" in counter.graphs[0].code
    assert "summ_ops" not in torch.export.export(layer, (torch.randn(5, 190),)).graph_module.code
