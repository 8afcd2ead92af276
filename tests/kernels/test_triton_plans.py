"""A replayed plan must make the same launches as its host function. Without a GPU, the interpreter runs them."""

import ctypes
import json
import types
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

import summ_ops
from tests.support import inputs
from tests.support.accuracy import assert_identical, make_leaf_tensors, run_forward_backward
from tests.support.decode_steps import check_token_rules
from tests.support.gpu import HAS_GPU
from tests.support.host_cost import MAX_CALL_COUNT
from tests.support.process import run_python

pytest.importorskip("triton")

import triton
import triton.language as tl

from summ_ops.kernels.interface import AttentionOptions
from summ_ops.kernels.triton import attention_backward, attention_forward, launch, plans
from summ_ops.kernels.triton.copy_loss import chunks
from summ_ops.kernels.triton.plans import cache_launch_plan
from summ_ops.kernels.triton.views import get_pointers, make_view

CASES = {
    "pointer_attention": {"B": 2, "T": 2, "S": 9, "A": 8, "C": 8},
    "attention_decoder": {"B": 1, "K": 2, "T": 1, "lengths": False},
    "copy_log_probs": {"B": 2, "K": 2, "T": 1, "S": 9},
    "copy_loss": {"B": 2, "T": 3, "V": 150, "E": 16, "label_smoothing": 0.1},
    "window_attention": {"B": 1, "H": 1, "N": 40, "D": 16, "radius": 7, "dropout_p": 0.2},
    "segment_attention": {"B": 1, "H": 1, "N": 40, "M": 9, "D": 16},
    "segment_pool": {"B": 1, "N": 21, "E": 8},
    "indexed_attention": {"B": 2, "K": 3},
}
with_triton = pytest.mark.parametrize("backend", ["triton"], indirect=True)


def restore_tensors(argument, template):
    """Converts addresses back to tensors for the interpreter. `template` holds the recorded arguments."""
    if isinstance(template, tuple):
        items = map(restore_tensors, argument, template)
        return type(template)(*items) if hasattr(template, "_fields") else tuple(items)
    if isinstance(template, torch.Tensor) and isinstance(argument, int):
        return torch.frombuffer((ctypes.c_char * template.itemsize).from_address(argument), dtype=template.dtype)
    return argument


def get_interpreted_variant(kernel, device, args, options):
    def run_interpreted(programs, _y, _z, stream, *arguments):
        with pytest.importorskip("numpy").errstate(all="ignore"):
            kernel[(programs,)](*restore_tensors(arguments, args), **options)

    return launch.Variant(run_interpreted, (), False, None), args


@pytest.fixture
def recorded_plans(monkeypatch):
    """Returns a list that receives each recorded plan, or None for a function that cannot be replayed."""
    results, record_plan = [], plans._record_plan
    monkeypatch.setattr(plans, "_record_plan", lambda *args: results.append(record_plan(*args)) or results[-1])
    if not HAS_GPU:
        driver = types.SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: types.SimpleNamespace(arch=90),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(launch, "INTERPRETED", False)
        monkeypatch.setattr(launch, "get_variant", get_interpreted_variant)
        monkeypatch.setattr("summ_ops.kernels.triton.get_unsupported_reason", lambda *_: None)
    plans.clear_plans()
    yield results
    plans.clear_plans()


def run_case(op, device, seed, **sizes):
    torch.manual_seed(seed)
    arguments = make_leaf_tensors(getattr(inputs, op)(device, **CASES[op] | sizes), torch.float16)
    with torch.set_grad_enabled(op != "indexed_attention"):
        return run_forward_backward(getattr(summ_ops, op), arguments)


@pytest.mark.slow
@with_triton
@pytest.mark.parametrize("op", CASES)
def test_plan_recorded_on_other_tensors_is_bitwise_equal(backend, device, recorded_plans, poisoned_outputs, op):
    expected = run_case(op, device, seed=0)
    assert recorded_plans == []
    run_case(op, device, seed=1)
    plan_count = len(recorded_plans)
    assert_identical(run_case(op, device, seed=0), expected)
    assert 0 < plan_count == len(recorded_plans)
    assert None not in recorded_plans


@pytest.mark.slow
@with_triton
def test_a_planned_decode_step_applies_its_rules(backend, device, recorded_plans, poisoned_outputs):
    for _ in range(2):
        check_token_rules("gate", device=device, B=1, K=1, k=3)
    assert len(recorded_plans) == 1
    assert None not in recorded_plans


def run_attention_kernels(forward, backward, tensors, options):
    q, k, v, grad_out = tensors
    out, grad_q, grad_k, grad_v = map(torch.empty_like, tensors)
    statistics = q.new_empty(*q.shape[:3], 2)
    forward(q, k, v, options, out, statistics)
    backward(grad_out, out, statistics, q, k, v, options, grad_q, grad_k, grad_v, None, None)
    return {"out": out, "grad_q": grad_q, "grad_k": grad_k, "grad_v": grad_v}


@pytest.mark.slow
@pytest.mark.parametrize("field", ["query_mask", "key_mask", "global_mask", "seed"])
def test_a_replay_reads_the_new_tensors_in_attention_options(device, recorded_plans, field):
    tensors = [torch.randn(1, 1, 12, 16, device=device) for _ in range(4)]
    masks = [torch.arange(12, device=device)[None] % period > 0 for period in (5, 4, 2)]
    options = AttentionOptions(
        *masks, None, None, None, torch.tensor([1, 2], device=device), 2, 2, False, 0.25, 0.0, 0.3
    )
    for _ in range(2):
        recorded = run_attention_kernels(attention_forward, attention_backward, tensors, options)

    # `options` stays alive, so the new tensor cannot reuse the recorded one's address.
    new_options = options._replace(**{field: getattr(options, field).roll(1)})
    replayed = run_attention_kernels(attention_forward, attention_backward, tensors, new_options)
    unplanned = attention_forward.__wrapped__, attention_backward.__wrapped__
    assert_identical(replayed, run_attention_kernels(*unplanned, tensors, new_options))
    assert not any(torch.equal(replayed[name], recorded[name]) for name in recorded)
    assert len(recorded_plans) == 2
    assert None not in recorded_plans


@with_triton
def test_scratch_does_not_grow_with_the_number_of_chunks(backend, device, recorded_plans, monkeypatch):
    monkeypatch.setattr(chunks, "WORKSPACE_BYTES", 1)
    monkeypatch.setattr(launch, "get_variant", lambda *_: (launch.Variant(lambda *_: None, (), False, None), ()))
    for steps in (3, 3, 70, 70):
        run_case("copy_loss", device, seed=0, T=steps, V=20, S=2)
    one_chunk, two_chunks = recorded_plans
    assert len(two_chunks.launches) > len(one_chunk.launches)
    assert two_chunks.scratch_bytes - one_chunk.scratch_bytes <= 140 * (16 * 2 + 16)  # the packed rows, and their order


@triton.jit
def _subtract_vectors(left, right, out, scale, size, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    difference = tl.load(get_pointers(left, (i,)), i < size) - tl.load(get_pointers(right, (i,)), i < size)
    tl.store(out + i, difference * scale, i < size)


@cache_launch_plan
def subtract_neighbors(left, right, scale, out):
    """Computes `scale * (left[1:] - right[:-1]) - right[1:]`, using views and a scratch buffer."""
    scratch = out.new_empty(out.shape)
    launch.launch_kernel(
        _subtract_vectors, 1, make_view(left[1:]), make_view(right), scratch, scale, len(out), BLOCK=512
    )
    launch.launch_kernel(_subtract_vectors, 1, make_view(scratch), make_view(right[1:]), out, 1.0, len(out), BLOCK=512)


class Operand(NamedTuple):
    tensor: torch.Tensor
    scale: float


@cache_launch_plan
def subtract_operands(left, right, out):
    subtract_neighbors.__wrapped__(left.tensor, right.tensor, left.scale * right.scale, out)


def subtract_in_named_tuples(left, right, scale, out):
    subtract_operands(Operand(left, 1.0), Operand(right, scale), out)


def check_subtraction(left, right, scale=2.0, subtract=subtract_neighbors):
    out = left.new_empty(len(left) - 1)
    subtract(left, right, scale, out)
    assert_identical(out, scale * (left[1:] - right[:-1]) - right[1:])


@pytest.mark.parametrize("subtract", [subtract_neighbors, subtract_in_named_tuples])
def test_each_signature_has_its_own_plan(device, recorded_plans, subtract):
    x, y = torch.randn(2, 64, device=device)
    signatures = [
        (x[:17], y[:17]),
        (x[:16], y[:16]),
        (x[:17], y[:17], 4.0),
        (x[1:18], y[:17]),  # misaligned
        (x[:34:2], y[:17]),
        (x[:17].double(), y[:17].double()),
        (x[:17],) * 2,
    ]
    for arguments in signatures * 3:
        check_subtraction(*arguments, subtract=subtract)
    assert len(recorded_plans) == len(signatures)
    assert None not in recorded_plans


def test_plan_recorded_on_shared_storage_supports_separate_storages(device, recorded_plans):
    x, y = torch.randn(2, 17, device=device).unbind()
    for _ in range(2):
        check_subtraction(x, x.view(17))
    check_subtraction(x, y.clone())
    assert len(recorded_plans) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("extra_work", ["operator", "copy", "global"])
def test_a_function_that_does_more_than_launch_runs_each_time(device, recorded_plans, extra_work, mode):
    table = torch.randn(6, device=device)

    @cache_launch_plan
    def run_host_function(x, out):
        left = {"operator": lambda: x[0].repeat(2), "copy": lambda: x.T.reshape(-1), "global": lambda: table}
        launch.launch_kernel(
            _subtract_vectors, 1, make_view(left[extra_work]()), make_view(x.view(-1)), out, 1.0, 6, BLOCK=8
        )

    with mode():
        for _ in range(3):
            x, out, expected = torch.randn(2, 3, device=device), torch.empty_like(table), torch.empty_like(table)
            run_host_function(x, out)
            run_host_function.__wrapped__(x, expected)
            assert_identical(out, expected)
    assert recorded_plans == [None]


def test_an_error_is_raised_at_every_call(device, recorded_plans):
    q = torch.zeros(1, 1, 1, 257, device=device)
    for _ in range(3):
        with summ_ops.backend("triton"), pytest.raises(ValueError, match="at most 256"):
            summ_ops.window_attention(q, q, q, 1)
    check_subtraction(*torch.randn(2, 16, device=device))


def test_an_unnamed_or_nested_tuple_is_rejected(device, recorded_plans):
    x = torch.zeros(3, device=device)
    for argument in make_view(x), Operand((x,), 1.0), Operand(Operand(x, 1.0), 1.0):
        with pytest.raises(TypeError, match="not tuples"):
            subtract_neighbors(argument)


def test_the_cache_is_bounded(device, recorded_plans):
    do_nothing, x = cache_launch_plan(lambda tensor, length: None), torch.zeros(1, device=device)
    for length in range(plans.MAX_PLANS + 10):
        do_nothing(x, length)
    assert plans._get_entry.cache_info().currsize == plans.MAX_PLANS


@pytest.mark.needs_gpu(dry_run=False)
def test_threads_replay_on_their_own_streams(recorded_plans):
    def check_on_new_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            for length in [17, 33, 49] * 10:
                torch.cuda._sleep(100_000)  # a launch on any other stream would read its inputs too early
                check_subtraction(torch.randn(length, device="cuda"), torch.randn(length, device="cuda"))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check_on_new_stream, range(4)))


@pytest.mark.needs_gpu(dry_run=False)
@pytest.mark.parametrize("warm_up_count", [1, 2], ids=["recorded-in-capture", "recorded-before"])
def test_a_cuda_graph_captures_a_replay(recorded_plans, warm_up_count):
    left, right, out = (torch.randn(size, device="cuda") for size in (17, 17, 16))
    for _ in range(warm_up_count):
        subtract_neighbors(left, right, 2.0, out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        subtract_neighbors(left, right, 2.0, out)
    left.normal_()
    graph.replay()
    assert_identical(out, 2 * (left[1:] - right[:-1]) - right[1:])
    assert len(recorded_plans) == 1


@pytest.fixture(scope="module")
def stub_report():
    """Uses a subprocess, because Triton reads TRITON_INTERPRET once, on import."""
    result = run_python("from tests.kernels import triton_stub; triton_stub.main()", TRITON_INTERPRET=None)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
def test_launcher_arguments_equal_those_of_jit_function_run(stub_report):
    for case in stub_report["cases"]:
        for call in case["calls"]:
            assert call["launches"] == call["expected"] != [], case["case"]
    replayed_ops = {case["op"] for case in stub_report["cases"] if case["calls"][-1]["is_replayed"]}
    assert replayed_ops >= CASES.keys() - {"attention_decoder"}  # whose backward pass has no plan


@pytest.mark.slow
def test_window_attention_makes_few_python_calls(stub_report):
    assert 0 < stub_report["call_count"] < MAX_CALL_COUNT
