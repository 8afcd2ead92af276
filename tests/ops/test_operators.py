"""A call bypasses the dispatcher only if that has no observable effect, and operator schemas never change."""

from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.profiler import profile
from torch.testing._internal.two_tensor import TwoTensor

import summ_ops
import summ_ops.decoding
from summ_ops.ops import operators
from tests.support.accuracy import assert_identical, run_forward_backward


def run_pool(tokens, importance):
    return summ_ops.segment_pool(tokens, 3, 2, importance=importance)[0]


@pytest.fixture
def tensors():
    return {"tokens": torch.randn(2, 7, 5), "importance": torch.randn(2, 7)}


def test_the_profiler_records_the_operators(tensors):
    with profile() as profiler:
        profiled = run_forward_backward(run_pool, tensors)
    assert {"summ_ops::segment_pool", "summ_ops::segment_pool_backward"} <= {event.name for event in profiler.events()}
    assert_identical(run_forward_backward(run_pool, tensors), profiled)


def test_a_lazily_negated_view(tensors):
    lazy = torch.complex(tensors["importance"], -tensors["importance"]).conj().imag
    assert lazy.is_neg()
    assert_identical(run_pool(tensors["tokens"], lazy), run_pool(**tensors))


def test_a_subclass_in_a_later_argument(tensors):
    other = torch.randn(2, 7)
    result = run_pool(tensors["tokens"], TwoTensor(tensors["importance"], other))
    assert_identical((result.a, result.b), (run_pool(**tensors), run_pool(tensors["tokens"], other)))


def test_a_gradient_that_is_a_lazy_zero(tensors):
    tokens = tensors["tokens"].requires_grad_()
    run_pool(**tensors).sgn().sum().backward()
    assert_identical(tokens.grad, torch.zeros_like(tokens))


def test_batched_gradients(tensors):
    tokens, grads = tensors["tokens"].requires_grad_(), torch.randn(4, 2, 3, 5)
    expected = torch.stack([torch.autograd.grad(run_pool(**tensors), tokens, grad)[0] for grad in grads])
    assert_identical(torch.autograd.grad(run_pool(**tensors), tokens, grads, is_grads_batched=True)[0], expected)


def test_meta_tensors(tensors):
    assert run_pool(**{name: tensor.to("meta") for name, tensor in tensors.items()}).shape == (2, 3, 5)


@pytest.mark.slow
def test_a_new_revision_changes_the_compiled_graph(tensors, monkeypatch):
    def compile_graph():
        torch._dynamo.reset()
        counter = CompileCounterWithBackend("aot_eager")
        assert_identical(
            run_forward_backward(torch.compile(run_pool, fullgraph=True, backend=counter), tensors),
            run_forward_backward(run_pool, tensors),
        )
        return counter.graphs[0].code

    before = compile_graph()
    assert compile_graph() == before
    monkeypatch.setattr(operators, "_REVISION", "next")
    assert compile_graph() != before


def test_the_revision_covers_subpackages(tmp_path):
    module = tmp_path / "subpackage" / "op.py"
    module.parent.mkdir()
    module.write_text("version = 1")
    previous_revision = operators._compute_revision(tmp_path)
    module.write_text("version = 2")
    assert operators._compute_revision(tmp_path) != previous_revision


def test_schemas_are_unchanged():
    """`torch.export.load` matches an operator's arguments by name, so a rename would break saved programs."""
    for schema in Path(__file__).with_name("operator_schemas.txt").read_text().splitlines():
        name = schema.removeprefix("summ_ops::").partition("(")[0]
        assert str(getattr(torch.ops.summ_ops, name).default._schema) == schema


def test_a_call_without_the_optional_arguments_runs():
    """A program that was exported before an operator gained arguments passes `backend` last, by position."""
    q = torch.randn(1, 2, 5, 8, requires_grad=True)
    out, _ = torch.ops.summ_ops.attention(q, q, q, None, None, None, None, 2, False, None, 0.0, "reference")
    expected = summ_ops.window_attention(q, q, q, 2)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), q), torch.autograd.grad(expected.sum(), q))
