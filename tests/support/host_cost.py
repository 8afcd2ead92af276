"""One forward and backward pass on an input so small that the host overhead dominates."""

import cProfile
import functools

import torch

import summ_ops

MAX_CALL_COUNT = 150


def create_pass(attend, device):
    """Returns a function that runs the pass. It has been called twice, so every cache is warm."""
    q, k, v, grad = (torch.randn(1, 1, 2, 16, dtype=torch.float16, device=device).requires_grad_() for _ in range(4))

    def run_pass():
        torch.autograd.grad(attend(q, k, v), (q, k, v), grad)

    run_pass()
    run_pass()
    return run_pass


def create_window_pass(device):
    return create_pass(functools.partial(summ_ops.window_attention, radius=1), device)


def count_calls(function):
    """Counts the Python and builtin calls that cProfile records inside `function`, torch's own included."""
    profile = cProfile.Profile()
    with torch.autograd.set_multithreading_enabled(False):  # keeps a GPU's backward pass on this thread
        profile.runcall(function)
    return sum(entry.callcount for entry in profile.getstats()) - 2  # excludes `function` itself, and `profile.disable`
