"""The accuracy requirement of every op, and helpers that run an op forward and backward."""

import contextlib

import torch

ROUNDING_STEP = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}


def assert_accurate(actual, eager, exact, dtype, name="result", min_magnitude=0.01):
    """Asserts that the error against `exact` is at most twice that of `eager` PyTorch, plus one rounding step.

    The step is relative to the largest exact value, but to at least `min_magnitude`. Infinities must match.
    """
    assert actual.shape == exact.shape, f"{name}: shape {actual.shape}, not {exact.shape}"
    actual, eager, exact = (tensor.detach().double() for tensor in (actual, eager, exact))
    finite = exact.isfinite()
    assert torch.equal(actual[~finite], exact[~finite]), f"{name}: infinities differ"
    if finite.any():
        error = (actual - exact)[finite].abs().max()
        eager_error = (eager - exact)[finite].abs().nan_to_num(0, 0, 0).max()
        allowed = 2 * eager_error + ROUNDING_STEP[dtype] * exact[finite].abs().max().clamp(min=min_magnitude)
        assert error <= allowed, f"{name}: error {error:.3g} exceeds {allowed:.3g} (eager PyTorch's: {eager_error:.3g})"


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def make_leaf_tensors(inputs, dtype=None):
    """Returns `inputs` with each floating-point tensor replaced by a new leaf that requires a gradient."""
    return {k: v.detach().to(dtype or v.dtype).requires_grad_() if is_float(v) else v for k, v in inputs.items()}


def get_named_outputs(output):
    outputs = [output] if isinstance(output, torch.Tensor) else output
    names = getattr(output, "_fields", ("output", "output_mask"))
    return {name: tensor for name, tensor in zip(names, outputs, strict=False) if tensor is not None}


def make_output_gradient(output, index):
    """Returns a seeded gradient that is exactly representable in every dtype, and 0 where `output` is -inf."""
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(index)).mul(16).round().div(16)
    return grad.to(output).masked_fill(output.detach() == -torch.inf, 0)


def run_forward_backward(function, inputs, dtype=None, grad=make_output_gradient):
    """Returns every output, and every floating-point input's gradient, by name."""
    inputs = make_leaf_tensors(inputs, dtype)
    outputs = get_named_outputs(function(**inputs))
    roots = [(output, grad(output, i)) for i, output in enumerate(outputs.values()) if output.requires_grad]
    if roots:
        torch.autograd.backward(*zip(*roots, strict=True))
    grads = {f"grad_{k}": torch.zeros_like(v) if v.grad is None else v.grad for k, v in inputs.items() if is_float(v)}
    return {name: tensor.detach() for name, tensor in (outputs | grads).items()}


def assert_matches_formula(op, formula, inputs, dtype):
    """Compares outputs and gradients, on inputs rounded to `dtype`."""
    inputs = make_leaf_tensors(inputs, dtype)
    actual, eager, exact = (
        run_forward_backward(op, inputs),
        run_forward_backward(formula, inputs),
        run_forward_backward(formula, inputs, torch.float64),
    )
    assert actual.keys() == exact.keys()
    for name in exact:
        assert_accurate(actual[name], eager[name], exact[name], dtype, name)


def with_fixed_seed(function, **options):
    """Wraps `function` so that every call samples the same dropout mask."""

    def call_with_seed(**arguments):
        torch.manual_seed(1)
        return function(**arguments, **options)

    return call_with_seed


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@contextlib.contextmanager
def use_thread_count(count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
