"""The guarantees that every op provides, on every backend."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import summ_ops
from tests.support import formulas, inputs
from tests.support.accuracy import (
    assert_accurate,
    assert_identical,
    get_named_outputs,
    is_float,
    make_leaf_tensors,
    run_forward_backward,
)
from tests.support.layouts import double_strides, offset_rows, reverse_strides
from tests.support.operator_recorder import OperatorRecorder
from tests.support.recording import Recording

CASES = {
    "pointer_attention": ("pointer_attention", {}),
    "attention_decoder": ("attention_decoder", {}),
    "copy_loss": ("copy_loss", {}),
    "copy_loss-unreduced": ("copy_loss", {"reduction": "none"}),
    "copy_log_probs": ("copy_log_probs", {}),
    "window_attention": ("window_attention", {}),
    "segment_attention": ("segment_attention", {}),
    "segment_pool": ("segment_pool", {}),
}
CUDA_CASES = {"pointer_attention", "attention_decoder"}
# The tests set the sizes T and S. These ops have no such sizes, so other sizes are set instead.
SIZE_ALIASES = {
    "window_attention": {"T": "H", "S": "N"},
    "segment_attention": {"T": "M", "S": "N"},
    "segment_pool": {"T": "E", "S": "N"},
}
INTERPRETED_DECODER_TESTS = {
    "test_any_strides",
    "test_expanded_inputs_and_gradients",
    "test_no_grad_and_inference_mode",
    "test_cuda_graph_capture_and_no_host_sync",
}
AUTOCAST_OUTPUTS = "context", "attention", "scores", "inputs", "states", "contexts"


class Case:
    def __init__(self, name, options, device):
        self.op, self.formula = getattr(summ_ops, name), getattr(formulas, name)
        self.name, self.options, self.device = name, options, device

    def make_inputs(self, **sizes):
        renamed = {SIZE_ALIASES.get(self.name, {}).get(size, size): value for size, value in sizes.items()}
        return getattr(inputs, self.name)(self.device, **self.options, **renamed)


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.cuda_kernel] * (name in CUDA_CASES)) for name in CASES])
def case(request, backend, device):
    is_interpreted_decoder = (request.param, backend, device) == ("attention_decoder", "triton", "cpu")
    if is_interpreted_decoder and request.node.originalname not in INTERPRETED_DECODER_TESTS:
        pytest.skip("too slow for the interpreter, and the other backends run the same code above the kernels")
    return Case(*CASES[request.param], device)


def sum_outputs(output):
    return sum(tensor.nan_to_num(neginf=0).sum() for tensor in get_named_outputs(output).values() if is_float(tensor))


@pytest.mark.slow
def test_opcheck(case):
    with OperatorRecorder() as recorder:
        run_forward_backward(case.op, case.make_inputs(B=2, T=2))
    assert recorder.calls
    for index, (operator, args) in enumerate(recorder.calls):
        # The first call is forward; the rest come from backward, which is not differentiable.
        torch.library.opcheck(operator, [a.detach().requires_grad_(index == 0) if is_float(a) else a for a in args])


@pytest.mark.slow
def test_one_compiled_graph_serves_every_size(case):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(case.op, fullgraph=True, dynamic=True, backend=counter)
    compilations = []
    for sizes in ({"B": 3, "T": 4, "S": 11}, {"B": 2, "T": 7, "S": 19}):
        arguments = case.make_inputs(**sizes)
        torch.testing.assert_close(run_forward_backward(compiled, arguments), run_forward_backward(case.op, arguments))
        compilations.append(counter.frame_count)
    assert compilations[1] == compilations[0] > 0  # torch 2.11 starts a graph twice if it has a float argument


@pytest.mark.slow
@pytest.mark.thorough
def test_compiled_float16_with_a_loss_scale(case):
    torch._dynamo.reset()

    def compute_scaled_loss(**arguments):
        return sum_outputs(case.op(**arguments)).float() * 128

    arguments = make_leaf_tensors(case.make_inputs(), torch.float16)
    compiled = torch.compile(compute_scaled_loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        run_forward_backward(compiled, arguments), run_forward_backward(compute_scaled_loss, arguments)
    )


def test_autocast(case, device, dtype):
    def with_autocast(op):
        def call_op(**arguments):
            with torch.autocast(device, dtype, enabled=dtype != torch.float32):
                return op(**arguments)

        return call_op

    arguments = make_leaf_tensors(make_leaf_tensors(case.make_inputs(), dtype), torch.float32)
    actual, eager = (
        run_forward_backward(with_autocast(case.op), arguments),
        run_forward_backward(case.formula, arguments, dtype),
    )
    for name, exact in run_forward_backward(case.formula, arguments, torch.float64).items():
        assert_accurate(actual[name], eager[name], exact, dtype, name)
        if name in AUTOCAST_OUTPUTS or (name == "output" and case.name.endswith("_attention")):
            assert actual[name].dtype == dtype
        elif is_float(exact):
            assert actual[name].dtype == torch.float32


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(case, reentrant):
    def run_checkpointed(**arguments):
        def call_op(*values):
            return sum_outputs(case.op(**dict(zip(arguments, values, strict=True))))

        return checkpoint(call_op, *arguments.values(), use_reentrant=reentrant)

    arguments = case.make_inputs()
    assert_identical(
        run_forward_backward(run_checkpointed, arguments),
        run_forward_backward(lambda **kwargs: sum_outputs(case.op(**kwargs)), arguments),
    )


def test_retain_graph(case):
    arguments = make_leaf_tensors(case.make_inputs())
    leaves, loss = [value for value in arguments.values() if is_float(value)], sum_outputs(case.op(**arguments))
    first = [grad.clone() for grad in torch.autograd.grad(2 * loss, leaves, retain_graph=True)]
    assert_identical(list(torch.autograd.grad(2 * loss, leaves)), first)


def test_each_gradient_alone(case):
    arguments = case.make_inputs()
    expected = run_forward_backward(
        lambda **kwargs: sum_outputs(case.op(**kwargs)), arguments, grad=lambda output, _: torch.ones_like(output)
    )
    for name, value in arguments.items():
        if is_float(value):
            leaf = value.detach().requires_grad_()
            sum_outputs(case.op(**arguments | {name: leaf})).backward()
            torch.testing.assert_close(leaf.grad, expected[f"grad_{name}"])


def test_no_grad_and_inference_mode(case):
    arguments = make_leaf_tensors(case.make_inputs())
    expected = get_named_outputs(case.op(**arguments))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(get_named_outputs(case.op(**arguments)), expected)


def test_double_backward_raises(case):
    arguments = make_leaf_tensors(case.make_inputs())
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(sum_outputs(case.op(**arguments)), next(iter(arguments.values())), create_graph=True)


def test_forward_mode_raises(case):
    arguments = case.make_inputs()
    name, first = next(iter(arguments.items()))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda tensor: sum_outputs(case.op(**arguments | {name: tensor})), (first,), (first,))


@pytest.mark.parametrize("layout", [reverse_strides, double_strides, offset_rows])
def test_any_strides(case, layout):
    arguments = case.make_inputs(S=16)
    strided = {k: layout(v) if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}

    def make_gradient(output, _):
        return torch.linspace(-1, 1, output.numel(), device=output.device).view(output.shape)

    actual = run_forward_backward(case.op, strided, grad=lambda *args: layout(make_gradient(*args)))
    torch.testing.assert_close(actual, run_forward_backward(case.op, arguments, grad=make_gradient))


def test_expanded_inputs_and_gradients(case):
    arguments = case.make_inputs(mask="ragged")
    if "target_ids" in arguments:
        arguments["target_ids"].clamp_(max=36)
    expanded = {k: v[:1].expand_as(v) if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}

    def make_gradient(output, _):
        return output.new_ones(()).expand_as(output)  # the gradient of sum()

    actual, exact = (
        run_forward_backward(case.op, expanded, grad=make_gradient),
        run_forward_backward(case.formula, expanded, torch.float64, grad=make_gradient),
    )
    torch.testing.assert_close(actual, exact, check_dtype=False, rtol=1e-4, atol=1e-4)


def test_inputs_are_never_written_and_results_repeat(case):
    arguments = case.make_inputs(B=4, S=70)
    before = {k: v.clone() for k, v in arguments.items() if isinstance(v, torch.Tensor)}
    assert_identical(run_forward_backward(case.op, arguments), run_forward_backward(case.op, arguments))
    assert_identical({k: arguments[k] for k in before}, before)


def test_backward_keeps_the_forced_backend(case, backend):
    loss = sum_outputs(case.op(**make_leaf_tensors(case.make_inputs())))
    with summ_ops.backend("auto"), OperatorRecorder() as recorder:
        loss.backward()
    # A reduced `copy_loss` computes its gradients in forward, so its backward calls no operator.
    is_precomputed = case.name == "copy_loss" and not case.options
    assert {arg for _, args in recorder.calls for arg in args if isinstance(arg, str)} == (
        set() if is_precomputed else {backend}
    )


def capture_graph(step, device):
    """Returns the results of `step`, and a function that recomputes them in place. A host sync would raise."""
    if device == "cpu":
        with Recording() as recording:
            return step(), torch.no_grad()(recording.replay)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        return step(), graph.replay


@pytest.mark.needs_gpu
def test_cuda_graph_capture_and_no_host_sync(case, device):
    """A replay must read the current masks and ids, as well as the current floating-point inputs."""
    arguments = make_leaf_tensors(case.make_inputs())
    leaves = [value for value in arguments.values() if is_float(value)]

    def run_step():
        loss = sum_outputs(case.op(**arguments))
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    captured, replay = capture_graph(run_step, device)
    for name, value in case.make_inputs().items():
        if isinstance(value, torch.Tensor):
            arguments[name].detach().copy_(value)
    replay()
    torch.testing.assert_close(captured, run_step())


@pytest.mark.needs_gpu(dry_run=False)
def test_a_second_gpu(case, device):
    if device != "cuda" or torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    arguments = case.make_inputs()
    torch.testing.assert_close(
        run_forward_backward(case.op, inputs.move_to_device(arguments, "cuda:1")),
        run_forward_backward(case.op, arguments),
        check_device=False,
    )


@(pytest.mark.slow if torch.cuda.is_available() else pytest.mark.thorough)  # only a GPU has a launch grid
def test_more_rows_than_a_launch_grid_axis(case, backend, device):
    if backend == "triton" and device == "cpu":
        pytest.skip("too slow for the interpreter")
    arguments = case.make_inputs(B=66_000, T=2, S=3)
    actual, eager = run_forward_backward(case.op, arguments), run_forward_backward(case.formula, arguments)
    for name, exact in run_forward_backward(case.formula, arguments, torch.float64).items():
        assert_accurate(actual[name], eager[name], exact, torch.float32, name)
