"""Grouped heads, KV caches, asymmetric windows, packed sequences, softcap, relative bias and sinks."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from summ_ops import segment_attention, window_attention
from summ_ops.backends import get_kernels
from summ_ops.kernels.interface import AttentionOptions
from summ_ops.kernels.reference.dropout import compute_dropout_factors
from summ_ops.ops.dropout import draw_seed
from tests.support import formulas, inputs
from tests.support.accuracy import (
    assert_identical,
    assert_matches_formula,
    is_float,
    make_leaf_tensors,
    make_output_gradient,
    run_forward_backward,
    use_thread_count,
    with_fixed_seed,
)
from tests.support.gpu import HALF_DTYPE, clamp_sizes_for_dry_run
from tests.support.layouts import double_strides, offset_rows, reverse_strides
from tests.support.operator_recorder import OperatorRecorder

# On a GPU, each distinct set of options is a compilation, so the tests below reuse these sets.
PLAIN = {"B": 2, "H": 2, "N": 45, "D": 16, "radius": 6, "mask": None, "global_fraction": 0}
SCORE_OPTIONS = {"L": 4, "softcap": 1.5, "sinks": True}
COMBINED = PLAIN | SCORE_OPTIONS | {"H": 4, "Hk": 2, "radius": (9, 2), "mask": "holes", "global_fraction": 0.1}
PACKED = {"lengths": [0, 17, 1, 0, 0, 35, 9, 0]}
OPTIONS = {
    "grouped": {"H": 6, "Hk": 2},
    "one-key-head": {"H": 3, "Hk": 1, "causal": True},
    "cache": {"Nq": 19, "causal": True},
    "decoding": {"H": 4, "Hk": 2, "Nq": 1, "causal": True, "radius": None, "mask": "left"},
    "asymmetric": {"radius": (11, 2)},
    "right-only": {"radius": (0, 7)},
    "unlimited": {"radius": None},
    "packed": PACKED,
    "packed-global": PACKED | {"global_fraction": 0.1},
    "softcap": {"softcap": 1.5},
    "bias": {"L": 4},
    "bias-wider-than-window": {"L": 60},
    "constant-bias": {"L": 0, "sinks": True},  # without a sink, the softmax would cancel the bias
    "sinks": {"sinks": True},
    "unmasked-queries": COMBINED | {"mask_queries": False},
    "combined": COMBINED,
    "combined-cache": COMBINED | {"Nq": 3},
    "combined-packed": COMBINED | PACKED,
}
INTERPRETED_OPTIONS = {"decoding", "combined", "combined-packed"}
# These span several query tiles and key blocks on every backend.
LARGE_CASES = {
    "mistral": {"H": 4, "Hk": 1, "N": 600, "radius": (255, 0), "causal": True},
    "t5": {"N": 530, "radius": None, "L": 128},
    "alibi": {"N": 450, "radius": (300, 40), "L": 449},
    "packed": {"lengths": [300, 1, 0, 130, 64, 205], "radius": 100},
    "one-key-head-decoding": SCORE_OPTIONS | {"H": 3, "Hk": 1, "N": 1300, "Nq": 1, "D": 64, "radius": None},
    "decoding": {"H": 8, "Hk": 2, "N": 1500, "Nq": 1, "causal": True, "radius": None, "mask": "left"},
    "combined": COMBINED | {"N": 500, "radius": (200, 30), "L": 70, "global_fraction": 0.02},
    "combined-cache": COMBINED | {"N": 900, "Nq": 5, "radius": (700, 1), "L": 70, "global_fraction": 0.02},
}
cpu_backend_only = pytest.mark.parametrize("backend", ["cpu"], indirect=True)


@pytest.fixture
def compiled_backend(backend, device):
    """Each backend, except for Triton's interpreter."""
    if (backend, device) == ("triton", "cpu"):
        pytest.skip("too slow for the interpreter")
    return backend


def make_inputs(device, options, **changes):
    return inputs.window_attention(device, **PLAIN | options | changes)


def check_against_formula(arguments, dtype=torch.float32, dropout_p=0.0):
    q, k, dropout_factors = arguments["q"], arguments["k"], torch.ones(())
    if dropout_p:
        seed = with_fixed_seed(draw_seed)(dropout_p=dropout_p, device=q.device)
        indices = (torch.arange(tensor.shape[2], device=q.device) for tensor in (q, k))
        dropout_factors = compute_dropout_factors(seed, dropout_p, q.double(), *indices)

    def run_formula(**arguments):
        return formulas.window_attention(**arguments, dropout_factors=dropout_factors.to(arguments["q"]))

    assert_matches_formula(with_fixed_seed(window_attention, dropout_p=dropout_p), run_formula, arguments, dtype)


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(backend, device, name):
    if (backend, device) == ("triton", "cpu") and name not in INTERPRETED_OPTIONS:
        pytest.skip("too slow for the interpreter")
    check_against_formula(make_inputs(device, OPTIONS[name]))


@pytest.mark.parametrize("name", ["combined", "combined-cache"])
def test_each_dtype(compiled_backend, device, dtype, name):
    check_against_formula(make_inputs(device, OPTIONS[name]), dtype)


def test_float64(device):
    check_against_formula(make_inputs(device, COMBINED), torch.float64)


def test_bias_and_sinks_may_be_float32_beside_half_precision(compiled_backend, device):
    arguments = make_inputs(device, COMBINED)
    arguments |= {name: arguments[name].half() for name in "qkv"}
    actual = run_forward_backward(window_attention, arguments)
    assert actual["grad_relative_bias"].dtype == actual["grad_sinks"].dtype == torch.float32
    exact = run_forward_backward(formulas.window_attention, arguments, torch.float64)
    torch.testing.assert_close(actual, exact, check_dtype=False, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("name", ["combined", "combined-cache", "combined-packed"])
def test_dropout_hashes_the_query_index_and_query_head(compiled_backend, device, name):
    check_against_formula(make_inputs(device, OPTIONS[name]), dropout_p=0.25)


@pytest.mark.parametrize(("N", "M"), [(45, 7), (2, 230)])
def test_segment_attention_with_grouped_heads(compiled_backend, device, N, M):
    arguments = inputs.segment_attention(device, H=6, Hk=2, N=N, M=M, D=16)
    assert_matches_formula(segment_attention, formulas.segment_attention, arguments, torch.float32)


@cpu_backend_only
@pytest.mark.parametrize("name", LARGE_CASES)
def test_large_cases_repeat_on_several_threads(backend, name):
    arguments = make_inputs("cpu", LARGE_CASES[name], B=1)
    with use_thread_count(1):
        expected = run_forward_backward(formulas.window_attention, arguments, torch.float64)
    with use_thread_count(3):
        first, second = (run_forward_backward(window_attention, arguments) for _ in range(2))
    assert_identical(first, second)
    torch.testing.assert_close(first, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("name", LARGE_CASES)
def test_large_cases_on_a_gpu(backend, device, name):
    options = PLAIN | LARGE_CASES[name]
    arguments = make_inputs(device, options, D=64, **clamp_sizes_for_dry_run({"N": options["N"]}))
    check_against_formula(arguments, HALF_DTYPE)
    assert_identical(*(run_forward_backward(window_attention, arguments, HALF_DTYPE) for _ in range(2)))


def draw_options(rng):
    """Draws sizes near tile boundaries, and enables each option with a probability of about one half."""

    def draw_size(max_size):
        return rng.choice([rng.randint(1, min(max_size, 4)), *(rng.randint(1, max_size) for _ in range(3))])

    key_head_count, length = rng.randint(1, 2), draw_size(260)
    options = {
        "B": rng.randint(1, 2),
        "H": key_head_count * rng.choice([1, 1, 2, 3, 5]),
        "Hk": key_head_count,
        "N": length,
        "D": draw_size(40),
        "radius": rng.choice([None, draw_size(100) - 1, (draw_size(260) - 1, draw_size(50) - 1)]),
        "causal": rng.random() < 0.4,
        "mask": rng.choice([None, None, "ragged", "left", "holes", "sparse"]),
        "global_fraction": rng.choice([0, 0, 0.03, 0.5]),
        "scale": rng.choice([None, None, 0.3, -0.1]),
        "softcap": rng.choice([None, None, 0.7, 30.0]),
        "L": rng.choice([None, draw_size(20), draw_size(300)]),
        "sinks": rng.random() < 0.5,
        "mask_queries": rng.random() < 0.7,
    }
    boundaries = sorted(rng.choice([0, length, *[rng.randint(0, length)] * 6]) for _ in range(rng.randint(0, 8)))
    lengths = [end - begin for begin, end in zip([0, *boundaries], [*boundaries, length], strict=True)]
    return options | rng.choice(
        [{}, {"Nq": draw_size(length)}, {"Nq": draw_size(min(length, 8))}, {"lengths": lengths}]
    )


@pytest.mark.parametrize(
    "seed", [*range(16), *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(16, 400))]
)
def test_random_combinations(compiled_backend, device, seed):
    if compiled_backend == "triton" and 4 <= seed < 16:
        pytest.skip("each case compiles new kernels")
    rng = random.Random(seed)
    arguments = inputs.window_attention(device, **draw_options(rng))
    if rng.random() < 0.5:
        arguments |= {name: arguments[name].transpose(1, 2).contiguous().transpose(1, 2) for name in "qkv"}
    with use_thread_count(rng.choice([1, 1, 3]) if compiled_backend == "cpu" else 1):
        check_against_formula(arguments, dropout_p=rng.choice([0.0, 0.0, 0.25]))


@pytest.mark.parametrize(
    "sizes", [{"B": 0}, {"N": 0}, {"Nq": 0}, {"D": 0}, {"H": 0, "Hk": 0}, {"lengths": [0, 0]}], ids=str
)
def test_empty_inputs(backend, device, sizes):
    check_against_formula(make_inputs(device, COMBINED, **sizes))


def test_grouped_causal_attention_equals_torch(compiled_backend, device):
    def run_torch_attention(q, k, v, **_):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    arguments = make_inputs(device, {"H": 6, "Hk": 2, "causal": True, "radius": None})
    assert_matches_formula(window_attention, run_torch_attention, arguments, torch.float32)


def test_decoding_from_a_cache_equals_the_whole_sequence(compiled_backend, device):
    arguments = make_inputs(device, COMBINED, causal=True, N=12)
    expected = window_attention(**arguments)
    for end in range(1, 13):
        step = {name: arguments[name][:, :, :end] for name in "kv"} | {"q": arguments["q"][:, :, end - 1 : end]}
        step |= {name: arguments[name][:, :end] for name in ("key_mask", "global_mask")}
        torch.testing.assert_close(window_attention(**arguments | step), expected[:, :, end - 1 : end])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"radius": (2, 1)}, [0.5, 1, 1.5, 2.5, 3.5, 4]),
        ({"radius": None, "cu_seqlens": [0, 2, 2, 6]}, [0.5, 0.5, 3.5, 3.5, 3.5, 3.5]),
        ({"radius": 0, "sinks": [math.log(3)]}, [0, 0.25, 0.5, 0.75, 1, 1.25]),
        ({"radius": 1, "relative_bias": [[-math.inf, 0, math.log(3)]]}, [0.75, 1.75, 2.75, 3.75, 4.75, 5]),
    ],
    ids=["radius", "cu_seqlens", "sinks", "relative_bias"],
)
def test_uniform_scores_give_known_averages(compiled_backend, device, options, expected):
    v = torch.arange(6.0, device=device).view(1, 1, 6, 1).expand(-1, -1, -1, 16)
    tensors = {name: torch.tensor(value, device=device) for name, value in options.items() if isinstance(value, list)}
    assert window_attention(0 * v, 0 * v, v, **options | tensors)[0, 0, :, 0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["combined", "combined-cache"])
def test_a_bias_or_sink_of_minus_infinity_is_a_mask(compiled_backend, device, name):
    arguments = make_inputs(device, OPTIONS[name])
    arguments["relative_bias"][0, ::2] = arguments["relative_bias"][1:3] = arguments["sinks"][:2] = -math.inf
    check_against_formula(arguments)


def test_large_sinks_and_biases_do_not_overflow(compiled_backend, device):
    arguments = make_inputs(device, COMBINED)
    arguments["sinks"] = torch.tensor([200.0, -200.0, 0.0, 200.0], device=device)
    arguments["relative_bias"][2:] += 200
    check_against_formula(arguments)


def test_saturated_softcap(compiled_backend, device):
    arguments = make_inputs(device, COMBINED)
    check_against_formula(arguments | {"q": arguments["q"] * 30})


@pytest.mark.parametrize("name", ["decoding", "combined", "combined-cache", "combined-packed"])
def test_masked_values_do_not_affect_results(compiled_backend, device, name):
    clean = make_inputs(device, OPTIONS[name])
    no_key = ~clean["key_mask"][:, None, :, None]
    no_query = no_key[:, :, -clean["q"].shape[2] :]
    poisoned = clean | {x: clean[x].masked_fill(no_query if x == "q" else no_key, math.nan) for x in "qkv"}

    def make_poisoned_gradient(output, index):
        return make_output_gradient(output, index).masked_fill(no_query, math.nan)

    actual = run_forward_backward(window_attention, poisoned, grad=make_poisoned_gradient)
    assert_identical(actual, run_forward_backward(window_attention, clean))


def test_packed_sequences_are_independent(compiled_backend, device):
    arguments = make_inputs(device, OPTIONS["combined-packed"])
    changed = arguments | {name: arguments[name].clone() for name in "qkv"}
    for name in "qkv":
        changed[name][:, :, 18:53] *= 100
    actual, expected = (run_forward_backward(window_attention, x) for x in (changed, arguments))
    for name in "output", "grad_q", "grad_k", "grad_v":
        for positions in slice(18), slice(53, None):
            assert_identical(actual[name][:, :, positions], expected[name][:, :, positions])


@pytest.mark.parametrize("layout", [reverse_strides, double_strides, offset_rows])
@pytest.mark.parametrize("name", ["combined-cache", "combined-packed"])
def test_any_strides(compiled_backend, device, name, layout):
    arguments = make_inputs(device, OPTIONS[name])
    strided = {k: layout(v) if torch.is_tensor(v) else v for k, v in arguments.items()}
    actual = run_forward_backward(window_attention, strided, grad=lambda *args: layout(make_output_gradient(*args)))
    torch.testing.assert_close(actual, run_forward_backward(window_attention, arguments))


def test_results_have_the_layout_of_their_inputs(compiled_backend, device):
    arguments = make_inputs(device, COMBINED)
    expected = run_forward_backward(window_attention, arguments)
    q, k, v = (arguments[name].transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for name in "qkv")
    out = window_attention(**arguments | {"q": q, "k": k, "v": v})
    grads = torch.autograd.grad(out, (q, k, v), make_output_gradient(out, 0))
    for name, result in zip(("output", "grad_q", "grad_k", "grad_v"), (out, *grads), strict=True):
        assert result.transpose(1, 2).is_contiguous(), name
        torch.testing.assert_close(result, expected[name])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_integer_masks_equal_boolean_masks(dtype):
    arguments = make_inputs("cpu", COMBINED)
    masks = {name: arguments[name].to(dtype) for name in ("key_mask", "global_mask")}
    assert_identical(window_attention(**arguments | masks), window_attention(**arguments))
    arguments = inputs.segment_attention("cpu")
    masks = {name: arguments[name].to(dtype) for name in ("key_mask", "query_mask")}
    assert_identical(segment_attention(**arguments | masks), segment_attention(**arguments))


@pytest.mark.parametrize("name", ["relative_bias", "sinks", "q"])
def test_each_gradient_alone(compiled_backend, device, name):
    arguments = make_inputs(device, COMBINED)
    expected = run_forward_backward(window_attention, arguments)[f"grad_{name}"]
    leaf = arguments[name].requires_grad_()
    out = window_attention(**arguments)
    torch.testing.assert_close(torch.autograd.grad(out, leaf, make_output_gradient(out, 0))[0], expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": torch.zeros(1, 3, 62, 16), "v": torch.zeros(1, 3, 62, 16)}, r"\bk\b"),
        ({"v": torch.zeros(1, 4, 62, 16)}, r"\bv\b"),
        ({"q": torch.zeros(1, 4, 63, 16), "cu_seqlens": None}, r"\bq\b"),
        ({"radius": (3, -1)}, "radius"),
        ({"radius": (1, 2, 3)}, "radius"),
        ({"radius": (1.5, 2)}, "radius"),
        ({"key_mask": torch.ones(1, 62)}, "key_mask"),
        ({"global_mask": torch.ones(1, 61, dtype=torch.bool)}, "global_mask"),
        ({"cu_seqlens": torch.tensor([0, 40, 30, 62])}, "cu_seqlens"),
        ({"cu_seqlens": torch.tensor([1, 62])}, "cu_seqlens"),
        ({"cu_seqlens": torch.tensor([0, 61])}, "cu_seqlens"),
        ({"cu_seqlens": torch.tensor([0, 63])}, "cu_seqlens"),
        ({"cu_seqlens": torch.tensor([0, 2**32 + 62])}, "cu_seqlens"),
        ({"cu_seqlens": torch.tensor([0.0, 62.0])}, "cu_seqlens"),
        ({"cu_seqlens": torch.tensor([[0, 62]])}, "cu_seqlens"),
        ({"cu_seqlens": torch.zeros(0, dtype=torch.int32)}, "cu_seqlens"),
        ({"cu_seqlens": [0, 62]}, "cu_seqlens"),
        ({"q": torch.zeros(1, 4, 5, 16)}, "cu_seqlens"),
        ({"relative_bias": torch.zeros(4, 8)}, "relative_bias"),
        ({"relative_bias": torch.zeros(2, 9)}, "relative_bias"),
        ({"relative_bias": torch.zeros(4, 9, dtype=torch.int64)}, "relative_bias"),
        ({"relative_bias": torch.zeros(4, 9, device="meta")}, "relative_bias"),
        ({"sinks": torch.zeros(2)}, "sinks"),
        ({"sinks": 0.5}, "sinks"),
        ({"softcap": 0.0}, "softcap"),
        ({"softcap": -1.0}, "softcap"),
        ({"softcap": math.nan}, "softcap"),
        ({"softcap": torch.ones(())}, "softcap"),
    ],
)
def test_an_invalid_argument_is_named(changes, message):
    arguments = make_inputs("cpu", OPTIONS["combined-packed"])
    window_attention(**arguments)  # a cached validation must not hide the error
    with pytest.raises((TypeError, ValueError), match=message):
        window_attention(**arguments | changes)


@cpu_backend_only
@pytest.mark.parametrize("boundaries", [[0], [5, -7, 2**31 - 1, 3], [0, 30, 10, 20]], ids=str)
def test_the_kernel_writes_every_output_for_invalid_cu_seqlens(backend, boundaries):
    """The op rejects these values, so the test calls the kernel. At radius 0, the output is v for any partition."""
    v, cu_seqlens = torch.randn(1, 1, 40, 8), torch.tensor(boundaries, dtype=torch.int32)
    options = AttentionOptions(None, None, None, cu_seqlens, None, None, None, 0, 0, False, 1.0, 0.0, 0.0)
    out = torch.empty_like(v)
    get_kernels(backend, v.device, v.dtype).attention_forward(v, v, v, options, out, torch.empty(1, 1, 40, 2))
    assert_identical(out, v)


def test_packed_sequences_need_a_batch_of_one():
    with pytest.raises(ValueError, match="cu_seqlens"):
        window_attention(**make_inputs("cpu", {}), cu_seqlens=torch.tensor([0, 45]))


def test_segment_attention_rejects_heads_that_do_not_divide():
    with pytest.raises(ValueError, match=r"\bk\b"):
        segment_attention(**inputs.segment_attention("cpu", H=4, Hk=3))


@pytest.mark.slow
@cpu_backend_only
def test_opcheck(backend):
    arguments = make_inputs("cpu", COMBINED, lengths=[3, 0, 6], D=4)
    arguments |= {name: arguments[name].transpose(1, 2).contiguous().transpose(1, 2) for name in "qkv"}
    with OperatorRecorder() as recorder:
        run_forward_backward(window_attention, arguments)
    assert len(recorder.calls) >= 2
    for operator, args in recorder.calls:
        is_forward = "backward" not in operator.name()
        torch.library.opcheck(operator, [a.detach().requires_grad_(is_forward) if is_float(a) else a for a in args])


@pytest.mark.slow
@cpu_backend_only
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)])
@pytest.mark.parametrize(
    "sizes",
    [
        [{"lengths": [5, 0, 10, 2]}, {"lengths": [7, 9, 3, 2, 8]}],  # equal sizes would share one symbol
        pytest.param([{"N": 19, "Nq": 3}, {"N": 30, "Nq": 7}], marks=pytest.mark.thorough),
    ],
    ids=["packed", "cache"],
)
def test_one_compiled_graph_serves_every_length(backend, compiler, sizes):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(window_attention, fullgraph=True, dynamic=True, backend=counter)
    frame_counts = []
    for changes in sizes:
        arguments = make_leaf_tensors(make_inputs("cpu", COMBINED, **changes))
        expected = run_forward_backward(window_attention, arguments)
        torch.testing.assert_close(run_forward_backward(compiled, arguments), expected)
        frame_counts.append(counter.frame_count)
    assert frame_counts[1] == frame_counts[0] > 0
