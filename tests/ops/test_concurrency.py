"""The C++ kernels under several Python threads, and in forked loader workers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import summ_ops
from summ_ops.decoding import Prediction, decode_step
from summ_ops.nn import BidirectionalLSTM, Linear, step_loop
from tests.support import inputs
from tests.support.accuracy import assert_identical, run_forward_backward, use_thread_count
from tests.support.process import run_python

# Each is large enough to start OpenMP's threads.
SIZES = {
    "pointer_attention": {"S": 100, "A": 128},
    "attention_decoder": {"S": 100, "A": 128, "H": 32},
    "copy_loss": {"V": 2000, "E": 64},
    "copy_log_probs": {"V": 5000},
    "window_attention": {"N": 200, "radius": 30},
    "segment_attention": {"N": 200, "M": 50},
    "segment_pool": {"N": 500, "E": 100},
}


def make_kernel_calls():
    """Returns functions of no arguments. They share their inputs and layers, as a server's threads would."""
    arguments = {op: getattr(inputs, op)("cpu", **sizes) for op, sizes in SIZES.items()}
    indexed, prediction = inputs.indexed_attention("cpu", D=64, L=200), inputs.copy_log_probs("cpu", T=1, V=9000)
    recurrent, linear = BidirectionalLSTM(64, 128), Linear(256, 256)
    embedded, mask = torch.randn(8, 5, 64), inputs.make_source_mask(8, 5, "ragged")

    def run_layers():
        state = recurrent(embedded, mask)[1]
        with step_loop():
            state = linear(linear(state).tanh())
        return torch.autograd.grad(state.square().sum(), [*recurrent.parameters(), *linear.parameters()])

    return [
        *(lambda op=op: run_forward_backward(getattr(summ_ops, op), arguments[op]) for op in SIZES),
        lambda: summ_ops.indexed_attention(**indexed),
        lambda: tuple(decode_step(Prediction(**prediction), torch.zeros(3, 1), torch.zeros(3, 1, 1).long(), 4)),
        run_layers,
    ]


@pytest.mark.parametrize("count", [1, 2])
def test_concurrent_calls_equal_sequential_calls(count):
    calls = make_kernel_calls()
    # torch sets a new thread's thread count only at its first parallel op, and MKL's GEMMs may run before that.
    with use_thread_count(count), ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=[count]) as pool:
        expected = [call() for call in calls]
        assert_identical(list(pool.map(lambda call: call(), calls * 4)), expected * 4)


def test_an_error_is_raised_only_in_its_thread():
    valid = inputs.copy_log_probs("cpu", V=5000, mask=None)
    invalid = valid | {"source_ids": valid["source_ids"] - 10**6}
    with use_thread_count(2), ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(summ_ops.copy_log_probs, **arguments) for arguments in [valid, invalid] * 8]
    assert_identical([future.result() for future in futures[::2]], [summ_ops.copy_log_probs(**valid)] * 8)
    assert all("source_ids" in str(future.exception()) for future in futures[1::2])


def test_a_backend_that_another_thread_forces_changes_no_result():
    """The backend may change between any two ops, and between forward and backward."""
    calls, stop_event = make_kernel_calls(), threading.Event()
    expected = [call() for call in calls]

    def toggle_backend():
        while not stop_event.wait(1e-4):
            with summ_ops.backend("reference"):
                stop_event.wait(1e-4)

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(toggle_backend) for _ in range(2)]
        try:
            actual = [call() for call in calls * 3]
        finally:
            stop_event.set()
    assert [future.result() for future in futures] == [None, None]
    torch.testing.assert_close(actual, expected * 3, rtol=1e-4, atol=1e-4)
    assert summ_ops.backends.get_requested_backend() == "auto"


FIRST_USE = """
import sys, threading, warnings, torch, summ_ops
from concurrent.futures import ThreadPoolExecutor
warnings.simplefilter("always")
sys.setswitchinterval(1e-6)
start = threading.Barrier(8)

def call_op(dtype):
    start.wait()
    return summ_ops.copy_log_probs(torch.zeros(1, 1, 1, dtype=dtype), None, None).item()

with ThreadPoolExecutor(8) as pool:
    print(sum(pool.map(call_op, [torch.float32, torch.float16] * 4)), summ_ops.backends.get_default_backend("cpu"))
"""


@pytest.mark.slow
def test_concurrent_first_calls():
    summ_ops.backends.get_default_backend("cpu")
    result = run_python(FIRST_USE)
    assert (result.stdout, result.stderr) == ("0.0 cpu\n", "")


@pytest.mark.slow
def test_concurrent_first_calls_run_a_failing_build_once(tmp_path):
    result = run_python(FIRST_USE, CXX="false", SUMM_OPS_CACHE=tmp_path)
    assert result.stdout == "0.0 reference\n"
    assert result.stderr.count("building the CPU kernels") == result.stderr.count("slower reference backend") == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_workers_forked_after_openmp_has_run():
    """OpenMP's threads do not survive a fork, so a kernel that waited for them would hang."""
    calls = make_kernel_calls()
    with use_thread_count(2):
        expected = [call() for call in calls]
        workers = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 300}
        loader = DataLoader(calls, batch_size=None, collate_fn=lambda call: call(), **workers)
        torch.testing.assert_close(list(loader), expected, rtol=1e-4, atol=1e-4)
