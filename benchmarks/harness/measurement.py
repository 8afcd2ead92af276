"""Builds one call of an implementation, and measures its time and peak memory."""

import copy
import itertools
import time

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness.cases import DEVICE
from tests.support.accuracy import get_named_outputs, is_float, make_output_gradient


def cast_inputs(inputs, dtype):
    """Returns copies of `inputs` on the device, with floating-point tensors and modules in `dtype`."""

    def cast_value(value):
        if isinstance(value, nn.Module):
            return copy.deepcopy(value).to(DEVICE, dtype)
        if is_float(value):
            return value.detach().to(DEVICE, dtype, copy=True).requires_grad_()
        return value.to(DEVICE) if isinstance(value, torch.Tensor) else value

    return {name: cast_value(value) for name, value in inputs.items()}


def collect_tensors(inputs):
    """Returns the tensors and module parameters in `inputs`, by name."""
    tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
    for name, value in inputs.items():
        if isinstance(value, nn.Module):
            tensors.update(value.named_parameters(name))
    return tensors


class Call:
    """A callable that returns the outputs of `function(**inputs)` and, if `backward`, newly allocated gradients.

    Calls can share a `gradient_cache`, because generating a large output gradient takes longer than the timing.
    """

    def __init__(self, function, inputs, backward, gradient_cache=None):
        self.function, self.inputs, self.backward = function, inputs, backward
        self.leaves = {f"grad_{name}": tensor for name, tensor in collect_tensors(inputs).items() if is_float(tensor)}
        self.output_gradients, self.gradient_cache = None, {} if gradient_cache is None else gradient_cache

    def get_output_gradient(self, index, output):
        if (key := (index, output.shape, output.dtype)) not in self.gradient_cache:
            self.gradient_cache[key] = make_output_gradient(output, index)
        return self.gradient_cache[key]

    def __call__(self):
        with torch.set_grad_enabled(self.backward):
            outputs = self.function(**self.inputs)
        outputs = outputs if isinstance(outputs, dict) else get_named_outputs(outputs)
        if not self.backward:
            return outputs
        if self.output_gradients is None:
            self.output_gradients = list(itertools.starmap(self.get_output_gradient, enumerate(outputs.values())))
        grads = torch.autograd.grad(list(outputs.values()), list(self.leaves.values()), self.output_gradients)
        return {name: output.detach() for name, output in outputs.items()} | dict(zip(self.leaves, grads, strict=True))


def capture_cuda_graph(call):
    """Captures `call`, including its backward pass, and returns a function that replays the graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
        call()
    with torch.cuda.graph(graph, stream=stream):
        results = call()

    def replay_graph(_call=call):  # the reference keeps the graph's input tensors allocated
        graph.replay()
        return results

    return replay_graph


def run_synchronized(call):
    call()
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def measure_seconds(call):
    start = time.perf_counter()
    run_synchronized(call)
    return time.perf_counter() - start


def measure_peak_memory(call):
    """Returns the peak bytes that `call` takes from torch's allocator, results included, and its approximate time."""
    if DEVICE == "cuda":
        initial_bytes = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        elapsed = measure_seconds(call)
        return torch.cuda.max_memory_allocated() - initial_bytes, elapsed
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        elapsed = measure_seconds(call)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0)), elapsed
