"""Paths of the C++ kernels that the op tests are too small to reach: threading, chunking and 64-bit offsets."""

import pytest
import torch

import summ_ops
from summ_ops.backends import get_optional_kernels
from summ_ops.nn import BidirectionalLSTM
from tests.support import formulas, inputs
from tests.support.accuracy import (
    assert_accurate,
    assert_identical,
    assert_matches_formula,
    make_leaf_tensors,
    run_forward_backward,
    use_thread_count,
)

pytestmark = pytest.mark.usefixtures("poisoned_outputs")


# With one thread per core, OpenMP busy-waits at its barriers, which is slow while other test processes are running.
@pytest.fixture(autouse=True, params=[1, pytest.param(2, marks=pytest.mark.slow), 7])
def _use_cpu_backend_and_thread_count(request):
    with use_thread_count(request.param), summ_ops.backend("cpu"):
        yield


@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        ("pointer_attention", {"B": 1, "T": 3, "S": 203, "A": 300, "C": 128}),  # splits positions and columns
        ("pointer_attention", {"B": 5, "K": 2, "T": 50, "S": 40, "A": 48, "C": 33, "mask": "ragged"}),
        ("attention_decoder", {"B": 1, "T": 4, "S": 1100, "A": 70, "E": 130, "H": 130}),  # splits each phase
        ("attention_decoder", {"B": 4, "K": 2, "T": 50, "S": 20, "A": 48, "H": 16, "mask": "ragged"}),  # row groups
        ("attention_decoder", {"B": 5, "K": 4, "T": 1, "S": 70, "A": 128, "H": 64, "lengths": False}),  # a decode step
        ("copy_loss", {"B": 9, "T": 100, "V": 1000, "E": 64, "label_smoothing": 0.1}),  # several chunks
        ("copy_loss", {"B": 9, "T": 50, "V": 700, "E": 35, "reduction": "none"}),
        ("copy_log_probs", {"B": 5, "K": 3, "S": 100, "V": 5000}),
        # With fewer heads than threads, the threads split the query tiles.
        ("window_attention", {"B": 1, "H": 1, "N": 900, "D": 24, "radius": 70, "global_fraction": 0.01}),
        ("window_attention", {"B": 1, "H": 3, "N": 700, "D": 16, "radius": 200, "global_fraction": 0, "causal": True}),
        ("segment_attention", {"B": 3, "H": 3, "N": 400, "M": 200, "D": 16}),
        ("segment_pool", {"N": 500, "E": 100, "kernel_size": 32, "stride": 3}),
    ],
)
def test_threaded_kernel_matches_formula_and_is_deterministic(op, sizes):
    arguments = getattr(inputs, op)("cpu", **sizes)
    function = getattr(summ_ops, op)
    assert_matches_formula(function, getattr(formulas, op), arguments, torch.float32)
    assert_identical(run_forward_backward(function, arguments), run_forward_backward(function, arguments))


@pytest.mark.parametrize(
    "sizes",
    [
        {"B": 9, "T": 100, "V": 401, "E": 35, "label_smoothing": 0.1},  # three chunks, and an odd last token block
        {"B": 9, "T": 50, "V": 200, "E": 32, "reduction": "none"},  # two chunks, and a weight that is readable as pairs
        {"B": 3, "T": 7, "V": 193, "E": 1},
    ],
)
def test_chunked_bfloat16_copy_loss(sizes):
    arguments = make_leaf_tensors(inputs.copy_loss("cpu", **sizes), torch.bfloat16)
    assert_matches_formula(summ_ops.copy_loss, formulas.copy_loss, arguments, torch.bfloat16)
    hidden = arguments["hidden"].masked_fill((arguments["target_ids"] == -100)[..., None], torch.nan)
    strided_arguments = {"hidden": hidden.mT.contiguous().mT, "weight": arguments["weight"].T.contiguous().T}
    assert_identical(
        run_forward_backward(summ_ops.copy_loss, arguments | strided_arguments),
        run_forward_backward(summ_ops.copy_loss, arguments),
    )


@pytest.mark.parametrize(("M", "K", "N"), [(0, 3, 5), (3, 0, 5), (3, 5, 0), (1, 1, 1), (7, 385, 17), (101, 50, 391)])
def test_matmul_supports_any_size_and_layout(M, K, N):
    a, b, bias = torch.randn(M, K), torch.randn(K, N), torch.randn(N)
    for left, right, optional_bias in (a, b, None), (a.T.contiguous().T, b.T.contiguous().T, bias):
        out, addend = torch.empty(M, N), 0 if optional_bias is None else optional_bias
        get_optional_kernels("cpu").matmul(left, right, optional_bias, out)
        assert_accurate(out, a @ b + addend, a.double() @ b.double() + addend, torch.float32)


def test_lstm_row_groups_match_reference():
    layer, mask = BidirectionalLSTM(20, 24), inputs.make_source_mask(19, 30, "ragged")
    embedded = torch.randn(19, 30, 20)

    def compute_results(dtype):
        outputs = layer.to(dtype)(embedded.to(dtype), mask)
        return [*outputs, *torch.autograd.grad(sum(x.sin().sum() for x in outputs), list(layer.parameters()))]

    actual_results = compute_results(torch.float32)
    with summ_ops.backend("reference"):
        for actual, expected in zip(actual_results, compute_results(torch.float64), strict=True):
            assert_accurate(actual, expected, expected, torch.float32)


def test_offsets_above_32_bits(poisoned_outputs):
    """The batch stride is 2^31 elements. The pages between the two rows are never touched, so they use no memory."""
    poisoned_outputs(False)
    storage = torch.empty(2**31 + 2**12, dtype=torch.float16)
    strided_argument_names = {
        "pointer_attention": "keys",
        "attention_decoder": "keys",
        "copy_loss": "hidden",
        "copy_log_probs": "logits",
        "window_attention": "k",
        "segment_pool": "tokens",
    }
    for op, name in strided_argument_names.items():
        arguments = getattr(inputs, op)("cpu", B=2, mask=None)
        arguments = {k: v.half() if torch.is_tensor(v) and v.is_floating_point() else v for k, v in arguments.items()}
        compact = arguments[name]
        strided = storage.as_strided(compact.shape, (2**31, *compact.stride()[1:])).copy_(compact)
        assert_identical(
            run_forward_backward(getattr(summ_ops, op), arguments | {name: strided}),
            run_forward_backward(getattr(summ_ops, op), arguments),
        )


def test_long_window_attention_matches_its_slices():
    """A slice's interior has the same results as the full sequence, whose N x N scores would take 100 GiB."""
    arguments = inputs.window_attention("cpu", B=1, H=1, N=163_840, D=8, radius=16, mask=None, global_fraction=0)

    def make_gradient(output, _):
        return output.detach().sin()

    full_results = run_forward_backward(summ_ops.window_attention, arguments, grad=make_gradient)
    for start in 0, 100_000, 163_640:
        sliced = arguments | {name: arguments[name][:, :, start : start + 200] for name in "qkv"}
        slice_results = run_forward_backward(formulas.window_attention, sliced, torch.float64, grad=make_gradient)
        for name, result in slice_results.items():
            actual, expected = full_results[name][:, :, start + 32 : start + 168], result[:, :, 32:168]
            assert_accurate(actual, expected, expected, torch.float32, name)


@pytest.mark.parametrize("length", [5, 40, 400])
def test_attention_recomputes_its_scores_exactly(length):
    """An error of one ulp in a score this large would change its weight by many orders of magnitude."""
    q, v = (10_000 * torch.randn(64)).expand(1, 1, length, 64), torch.randn(1, 1, length, 64, requires_grad=True)
    summ_ops.window_attention(q, q, v, length).sum().backward()
    torch.testing.assert_close(v.grad, torch.ones_like(v))


def test_uninitialized_outputs_and_scratch_are_nan():
    """An UntypedStorage comes directly from the allocator, as the kernels' scratch buffers do."""
    assert torch.empty(33, dtype=torch.bfloat16).isnan().all()
    assert torch.empty(0).set_(torch.UntypedStorage(4 * 33)).isnan().all()
