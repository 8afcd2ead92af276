"""Paths of the Triton backend that the small inputs of the op tests do not reach."""

import math
import sys

import pytest
import torch

import summ_ops
from tests.support import formulas, inputs
from tests.support.accuracy import (
    assert_identical,
    assert_matches_formula,
    make_leaf_tensors,
    make_output_gradient,
    run_forward_backward,
)
from tests.support.process import run_python

pytest.importorskip("triton")

from summ_ops.kernels.triton import get_unsupported_reason, launch, tuning
from summ_ops.kernels.triton.attention.position_index import build_position_index
from summ_ops.kernels.triton.copy_loss.workspace import pack_rows
from summ_ops.kernels.triton.plans import clear_plans

pytestmark = [
    pytest.mark.parametrize("backend", ["triton"], indirect=True),
    pytest.mark.usefixtures("poisoned_outputs"),
]


@pytest.fixture(autouse=True)
def _clear_plans():
    """These tests patch host code that a replayed plan would skip."""
    clear_plans()
    yield
    clear_plans()


def check_against_formula(name, arguments, dtype=torch.float32):
    assert_matches_formula(getattr(summ_ops, name), getattr(formulas, name), arguments, dtype)


@pytest.fixture
def chunk_starts(monkeypatch):
    """Forces chunks of 128 rows, and returns a list that receives the first row of each chunk."""
    chunks, starts = sys.modules["summ_ops.kernels.triton.copy_loss.chunks"], []
    compute_row_losses = chunks.compute_row_losses
    monkeypatch.setattr(chunks, "WORKSPACE_BYTES", 1)
    monkeypatch.setattr(
        chunks, "compute_row_losses", lambda *args: starts.append(args[0].start) or compute_row_losses(*args)
    )
    return starts


@pytest.mark.slow
def test_copy_loss_over_several_chunks(backend, device, dtype, chunk_starts):
    """The first chunk is full, the second is partly ignored, and the third is entirely ignored."""
    arguments = inputs.copy_loss(device, B=3, T=90, S=5, V=150, label_smoothing=0.1)
    arguments["target_ids"][:, ::4] = -100
    assert 128 < (arguments["target_ids"] != -100).sum() < 256
    check_against_formula("copy_loss", arguments, dtype)
    assert chunk_starts == [0, 128, 256]


def test_packing_across_blocks(backend, device):
    targets = torch.randint(-1, 3, (70, 61), device=device).T
    weights = torch.randn(61, 70, device=device).masked_fill(targets == -1, math.inf)
    packing, valid = pack_rows(targets, weights, -1), (targets != -1).flatten()
    assert packing.count == valid.sum()
    assert_identical(packing.order, torch.cat([valid.nonzero(), (~valid).nonzero().flip(0)]).flatten())
    assert_identical(packing.targets, targets.flatten()[packing.order])
    assert packing.grad_scale == weights.flatten()[valid].abs().max() / 2**14


def test_more_vocabulary_tiles_than_a_block(backend, device, monkeypatch):
    arguments = inputs.copy_loss(device, B=1, T=2, V=1100, label_smoothing=0.1)
    arguments["target_ids"] = torch.tensor([[1099, 7]], device=device)
    monkeypatch.setattr(sys.modules["summ_ops.kernels.triton.copy_loss.row_losses"], "_BLOCK", 4)
    check_against_formula("copy_loss", arguments)


@pytest.mark.slow
def test_wide_half_precision_tiles(backend, device):
    check_against_formula("copy_loss", inputs.copy_loss(device, B=1, V=1100, E=272), torch.float16)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
def test_float16_logit_gradients_at_any_scale(backend, device, scale):
    """The bias is float32, so its gradient reveals any underflow or overflow in the float16 GEMMs."""
    arguments = make_leaf_tensors(inputs.copy_loss(device, reduction="none"), torch.float16)
    arguments["bias"] = arguments["bias"].float()
    scaled = run_forward_backward(summ_ops.copy_loss, arguments, grad=lambda *args: make_output_gradient(*args) * scale)
    assert_identical(scaled["grad_bias"] / scale, run_forward_backward(summ_ops.copy_loss, arguments)["grad_bias"])


def test_float32_tanh_relative_error(backend, device):
    keys = torch.logspace(-20, 2, 1000, device=device)
    keys = torch.cat([-keys, keys, torch.linspace(0.25, 0.35, 200, device=device)]).view(1, -1, 1)
    scores = summ_ops.pointer_attention(keys.new_zeros(1, 1, 1), keys, None, keys.new_ones(1)).scores
    torch.testing.assert_close(scores.flatten().double(), keys.flatten().double().tanh(), rtol=2e-6, atol=0)


def test_token_whose_last_occurrence_is_masked(backend, device):
    arguments = inputs.copy_log_probs(device, mask=None)
    arguments["source_ids"][:, 0] = arguments["source_ids"][:, -1] = 3
    arguments["copy_scores"][:, 0, -1] = -math.inf
    check_against_formula("copy_log_probs", arguments)


@pytest.mark.slow
@pytest.mark.parametrize("causal", [False, True])
def test_window_with_outer_and_interior_padding(backend, device, causal):
    """The radius allows unmasked interior tiles, some of which span the padding at position 300."""
    arguments = inputs.window_attention(device, B=1, H=1, N=384, radius=130, global_fraction=0.01, causal=causal)
    positions = torch.arange(384, device=device)[None]
    arguments["key_mask"] = (positions >= 70) & (positions < 370) & (positions != 300)
    check_against_formula("window_attention", arguments, torch.float16)


def test_tiles_of_padding_and_distant_keys_are_skipped(backend, device, monkeypatch):
    if device == "cuda":
        pytest.skip("counts the interpreter's calls")
    monkeypatch.setattr(tuning, "TABLE", {})  # for tiles of 64 by 64, or by 32 with global tokens
    forward, inner_tiles = sys.modules["summ_ops.kernels.triton.attention.forward"], []
    accumulate_output = forward._accumulate_output
    monkeypatch.setattr(
        forward, "_accumulate_output", lambda *args: inner_tiles.append(args[3]) or accumulate_output(*args)
    )
    q, positions = torch.randn(1, 1, 640, 8, dtype=torch.float16), torch.arange(640)[None]
    summ_ops.window_attention(q, q, q, 16, global_mask=positions == 0)
    # 64 queries see at most 96 keys in their window, and then the global key. The global query sees all keys.
    assert len(inner_tiles) == 10 * (3 + 1) + 20
    inner_tiles.clear()
    summ_ops.segment_attention(q, q, q, key_mask=(positions < 32) | (positions >= 608), query_mask=positions < 128)
    assert len(inner_tiles) == 2
    inner_tiles.clear()
    summ_ops.window_attention(q, q, q, None, cu_seqlens=torch.arange(0, 641, 128))
    assert len(inner_tiles) == 10 * 2


@pytest.mark.parametrize(
    ("name", "sizes", "merge_kernel"),
    [
        ("segment_attention", {"mask": "ragged"}, "_reduce_attention_grad_kv"),
        ("window_attention", {"radius": 70, "causal": True}, "_reduce_attention_grad_kv"),
        ("window_attention", {"Nq": 2, "radius": None, "sinks": True}, "_merge_attention_outputs"),
    ],
)
def test_windows_split_among_programs(backend, device, monkeypatch, name, sizes, merge_kernel):
    splits, kernels = sys.modules["summ_ops.kernels.triton.attention.splits"], []
    monkeypatch.setattr(splits, "_MIN_SPLIT_LENGTH", 30)
    monkeypatch.setattr(
        splits, "launch_kernel", lambda *args, **kw: kernels.append(args[0]) or launch.launch_kernel(*args, **kw)
    )
    check_against_formula(name, getattr(inputs, name)(device, B=2, H=1, N=100, **sizes), torch.float16)
    assert getattr(splits, merge_kernel) in kernels


def test_position_index_across_blocks(backend, device):
    mask, second_mask = torch.rand(2, 9000, 2, device=device).permute(0, 2, 1) < 0.6
    for index, selected in zip(build_position_index(mask, second_mask).long(), mask & second_mask, strict=True):
        assert_identical(index[0], torch.nn.functional.pad(selected.cumsum(0), (1, 0)))
        assert_identical(index[1, : selected.sum()], selected.nonzero().flatten())


def test_tuning_entries_apply_only_to_their_architecture_and_dtype(backend, device, monkeypatch):
    backward, launch_options = sys.modules["summ_ops.kernels.triton.pointer_attention.backward"], []
    monkeypatch.setattr(
        backward, "launch_kernel", lambda *args, **kw: launch_options.append(kw) or launch.launch_kernel(*args, **kw)
    )
    table = {
        str(launch.get_compute_capability()): {
            "keys_grad 32-bit 0": {"BLOCK_S": 8},
            "query_grad 16-bit 0": {"BLOCK_S": 8},
        },
        "70": {"query_grad 32-bit 0": {"BLOCK_S": 8}},
    }
    monkeypatch.setattr(tuning, "TABLE", table)
    check_against_formula("pointer_attention", inputs.pointer_attention(device, B=2, T=2))
    assert launch_options[1:] == [backward._QUERY_CONFIG, backward._KEYS_CONFIG | {"BLOCK_S": 8}]


def test_unsupported_reasons(backend, monkeypatch):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    assert get_unsupported_reason("cuda", torch.bfloat16) is None
    assert "TRITON_INTERPRET=1" in get_unsupported_reason("cpu", torch.float32)
    monkeypatch.setattr(launch, "INTERPRETED", True)
    assert get_unsupported_reason("cpu", torch.float16) is None
    assert "bfloat16" in get_unsupported_reason("cpu", torch.bfloat16)
    assert "mps" in get_unsupported_reason("mps", torch.float32)


@pytest.mark.slow
def test_import_error_names_the_missing_triton_package(backend):
    result = run_python("import sys; sys.modules['triton'] = None; import summ_ops.kernels.triton")
    assert "ImportError: the triton package is not installed" in result.stderr


@pytest.mark.parametrize("relative_error", [-(2**-23), 2**-22])
def test_decoder_score_gradients_cancel_despite_approximate_division(backend, device, monkeypatch, relative_error):
    """A GPU's `div.full.f32` is accurate to 2 ulp, so its attention weights do not sum to exactly 1.

    Here the coverage exceeds every weight, so each step's coverage loss is the constant 1, and its gradient is 0.
    """
    if device == "cpu":
        from triton.runtime.interpreter import interpreter_builder as builder

        def divide_inexactly(left, right):
            return (left / right).astype(left.dtype) * left.dtype.type(1 + relative_error * (left.itemsize == 4))

        monkeypatch.setattr(
            builder, "create_fdiv", lambda left, right: builder.binary_op(left, right, divide_inexactly)
        )

    def select_loss(function):
        return lambda **arguments: function(**arguments).coverage_loss

    arguments = inputs.attention_decoder(device, B=2, T=3)
    op, formula = select_loss(summ_ops.attention_decoder), select_loss(formulas.attention_decoder)
    assert_matches_formula(op, formula, arguments, torch.float32)
