"""Under `torch.func`, every op equals a loop over its float64 formula, or raises with its name."""

import pytest
import torch
from torch.testing import assert_close

import summ_ops
from summ_ops.nn import CopyHead, PointerAttention, WindowAttention
from tests.support.inputs import make_source_mask
from tests.support.layer_factories import make_layer, make_layer_inputs
from tests.support.op_cases import DIFFERENTIABLE_CASES, OP_CASES, compute_scalar

TOLERANCE = {"rtol": 1e-4, "atol": 1e-4, "check_dtype": False}


class Problem:
    """A scalar function of an op's floating-point tensors and its other tensors, with two samples of each."""

    def __init__(self, name):
        self.case = OP_CASES[name]
        (first, self.options), (second, _) = self.case.make_inputs(), self.case.make_inputs()
        stacked = {name: torch.stack([first[name], second[name]]) for name in first}
        self.floats = {name: x for name, x in stacked.items() if x.is_floating_point()}
        self.others = {name: x for name, x in stacked.items() if not x.is_floating_point()}

    def compute_loss(self, floats, others):
        return compute_scalar(self.case.op(**floats, **others, **self.options))

    def compute_exact_grads(self, floats, others):
        leaves = {name: x.detach().double().requires_grad_() for name, x in floats.items()}
        loss = compute_scalar(self.case.formula(**leaves, **others, **self.options))
        return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))


def select(tensors, index):
    return {name: x[index] for name, x in tensors.items()}


@pytest.mark.parametrize("name", DIFFERENTIABLE_CASES)
def test_vmap_and_grad_in_either_order_and_with_backward(name):
    problem = Problem(name)
    floats, others = problem.floats, problem.others
    samples = [problem.compute_exact_grads(select(floats, index), select(others, index)) for index in range(2)]
    expected = {name: torch.stack([sample[name] for sample in samples]) for name in floats}
    mapped_loss = torch.vmap(problem.compute_loss)
    assert_close(torch.vmap(torch.func.grad(problem.compute_loss))(floats, others), expected, **TOLERANCE)
    assert_close(torch.func.grad(lambda floats: mapped_loss(floats, others).sum())(floats), expected, **TOLERANCE)
    mapped_loss({name: x.requires_grad_() for name, x in floats.items()}, others).sum().backward()
    assert_close({name: x.grad for name, x in floats.items()}, expected, **TOLERANCE)


@pytest.mark.parametrize("name", ["window", "pool", "pointer", "loss", "lstm"])
def test_a_second_derivative_raises_with_the_name(name):
    problem = Problem(name)
    floats, others = select(problem.floats, 0), select(problem.others, 0)
    with pytest.raises(RuntimeError, match=r"summ_ops::\w+ does not support double backward"):
        torch.func.grad(lambda x: compute_scalar(torch.func.grad(problem.compute_loss)(x, others).values()))(floats)


def test_an_op_with_no_backward_pass_raises_with_its_name():
    tensors, options = OP_CASES["indexed"].make_inputs()
    queries = torch.randn(2, *tensors.pop("q").shape, requires_grad=True)
    output = torch.vmap(lambda q: summ_ops.indexed_attention(q, **tensors, **options))(queries)
    assert_close(output[1], OP_CASES["indexed"].formula(queries[1], **tensors, **options))
    with pytest.raises(RuntimeError, match="indexed_attention has no backward pass"):
        output.sum().backward()


def test_vmap_over_nothing_raises_with_the_name():
    with pytest.raises(ValueError, match="summ_ops::segment_pool"):
        torch.vmap(lambda tokens: summ_ops.segment_pool(tokens, 2, 2))(torch.randn(0, 1, 4, 3))


def test_functionalize():
    tokens = torch.randn(1, 4, 3)
    pooled, _ = torch.func.functionalize(lambda x: summ_ops.segment_pool(x, 2, 2))(tokens)
    assert_close(pooled, tokens.view(1, 2, 2, 3).mean(2))


def assert_vmap_equals_loop(layer, function, samples, transform=lambda function: function):
    results = transform(torch.vmap(function))(samples), torch.stack([function(sample) for sample in samples])
    assert_close(*((result, torch.autograd.grad(result.sin().sum(), list(layer.parameters()))) for result in results))


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("size", [1, 3])
def test_vmap_then_backward_through_a_copy_head(size, is_compiled):
    head, scores, ids = CopyHead(size, 5), torch.randn(size, size, size), torch.randint(5, (size, size))
    transform = (
        torch.compile(fullgraph=True, dynamic=False, backend="aot_eager") if is_compiled else lambda function: function
    )
    assert_vmap_equals_loop(head, lambda x: head(x, scores, ids, ids), torch.randn(size, size, size, size), transform)


def test_vmap_over_masks():
    tokens, masks = torch.randn(2, 7, 8), make_source_mask(6, 7, "ragged").view(3, 2, 7)
    window, pointer = WindowAttention(8, 2, radius=2), PointerAttention(8, 8, 4)
    assert_vmap_equals_loop(window, lambda mask: window(tokens, mask=mask), masks)
    assert_vmap_equals_loop(pointer, lambda mask: pointer(tokens[:, 0], tokens, source_mask=mask).context, masks)


@pytest.mark.parametrize("backend_name", ["reference", "cpu"])
@pytest.mark.parametrize("name", ["LSTM", "GRU", "BidirectionalLSTM", "BidirectionalGRU"])
def test_vmap_over_a_recurrent_layer(name, backend_name):
    layer, (arguments, _) = make_layer(name), make_layer_inputs(name, batch_size=6)

    def run_layer(index):
        return torch.cat([output.flatten(1) for output in layer(*(tensor[index] for tensor in arguments))], 1)

    with summ_ops.backend(backend_name):
        assert_vmap_equals_loop(layer, run_layer, torch.arange(6).view(3, 2))
