"""Runs the Triton backend's host code on CPU tensors, with the compiler and the native launcher stubbed out.

Argument specialization, the kernel cache and `CudaLauncher.__call__` are Triton's real code. Run it without
TRITON_INTERPRET. It prints JSON with a Python call count, and each case's launches beside those of `JITFunction.run`:

    python -m tests.kernels.triton_stub
"""

import contextlib
import json
import zlib
from unittest import mock

import torch
import triton
from triton.backends.nvidia.driver import CudaLauncher

import summ_ops
from tests.kernels.triton_compiler import (
    ALIGNED_CASES,
    ATTENTION_CASES,
    BRANCH_CASES,
    DECODER,
    SIZE_ONE_CASES,
    StubDriver,
)
from tests.support import inputs
from tests.support.accuracy import get_named_outputs, make_leaf_tensors
from tests.support.host_cost import count_calls, create_window_pass


class StubLauncher(CudaLauncher):
    global_scratch_size = global_scratch_align = profile_scratch_size = profile_scratch_align = 0
    launch_cooperative_grid, arg_annotations, kernel_signature = "cooperative", "annotations", "signature"
    gsan_enabled = False
    launch = "".format  # a native function that takes any arguments

    def __init__(self, options):
        self.launch_pdl = options.get("launch_pdl")


class StubKernel:
    """A compiled kernel whose `function` is a hash of the compiler's inputs, and so identifies the variant."""

    def __init__(self, source, target, options, **_):
        description = source.name, source.signature, source.constants, source.attrs, sorted(options.items())
        self.function, self.packed_metadata = zlib.crc32(repr(description).encode()), (options["num_warps"], 1, 0)
        self.run = StubLauncher(options)

    def launch_metadata(self, *_):
        return None


@contextlib.contextmanager
def stub_launches():
    """Yields the driver. Launches compute nothing, so results are uninitialized."""
    driver = StubDriver(90)
    driver.get_current_stream = {None: 0, 0: 0}.get  # native, as on a GPU
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch("triton.compiler.compile", StubKernel),
        mock.patch("summ_ops.kernels.triton.get_unsupported_reason", return_value=None),
        summ_ops.backend("triton"),
    ):
        yield driver


def normalize_arguments(argument, addresses):
    """Replaces each pointer with its index among the launch's distinct addresses, and its alignment."""
    if isinstance(argument, tuple):
        return [normalize_arguments(item, addresses) for item in argument]
    if isinstance(argument, torch.Tensor):
        argument = argument.data_ptr()
    if isinstance(argument, int) and argument >= 2**32:
        return f"pointer {addresses.setdefault(argument, len(addresses))} + {argument % 16}"
    return repr(None if isinstance(argument, triton.knobs.HookChain) else argument)


def contains_tensor(argument):
    return any(map(contains_tensor, argument)) if isinstance(argument, tuple) else isinstance(argument, torch.Tensor)


def capture_launches(op, arguments, captured):
    """Returns the native launcher's arguments for each launch, and whether every pointer was a raw address."""
    captured.clear()
    with torch.set_grad_enabled(op != "indexed_attention"):
        outputs = [x for x in get_named_outputs(getattr(summ_ops, op)(**arguments)).values() if x.requires_grad]
        torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
    launches = [normalize_arguments(launch, {}) for launch in captured]
    return {"launches": launches, "is_replayed": not contains_tensor(tuple(captured))}


def misalign_tensor(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.new_empty(value.numel() + 1)[1:].view(value.shape).copy_(value)


def compare_paths(driver):
    """Keeps the caches between cases, so an incomplete cache key gives one case the launches of another."""
    cases = [
        (op, sizes)
        for op, sizes, *_ in ALIGNED_CASES + BRANCH_CASES + SIZE_ONE_CASES + ATTENTION_CASES[:1] + ATTENTION_CASES[-1:]
    ]
    cases += [("attention_decoder", DECODER | {"T": steps, "E": 16, "H": 16}) for steps in (1, 3)]
    cases.append(("segment_attention", {"B": 1, "H": 1, "N": 1024, "D": 16}))
    settings = [("aligned", torch.float16, "ieee"), ("misaligned", torch.float16, "ieee")]
    settings += [("aligned", torch.float32, "ieee"), ("aligned", torch.float32, "tf32")]
    stream, captured, hook = [0], [], triton.knobs.HookChain()
    hook.add(id)  # sends launches through `JITFunction.run`
    StubLauncher.launch = lambda _, *args: captured.append(args)
    driver.get_current_stream = lambda device: stream[0]
    report = []
    for op, sizes in cases:
        sizes = sizes | {name: sizes[name] % 16 + 16 for name in "VSAC" if sizes.get(name, 0) > 32}
        values = getattr(inputs, op)("cpu", **sizes)
        for alignment, dtype, precision in settings:
            torch.backends.cuda.matmul.fp32_precision = precision
            arguments = make_leaf_tensors(values, dtype)
            if alignment == "misaligned":
                arguments = make_leaf_tensors({name: misalign_tensor(value) for name, value in arguments.items()})
            results = []
            for _ in range(3):  # unplanned, recorded and replayed
                stream[0] += 1
                with mock.patch.object(triton.knobs.runtime, "launch_enter_hook", hook):
                    expected = capture_launches(op, arguments, captured)
                results.append(capture_launches(op, arguments, captured) | {"expected": expected["launches"]})
            report.append({"op": op, "case": f"{sizes} {alignment} {dtype} {precision}", "calls": results})
    return report


def main():
    with stub_launches() as driver:
        call_count = count_calls(create_window_pass("cpu"))
        print(json.dumps({"call_count": call_count, "cases": compare_paths(driver)}))


if __name__ == "__main__":
    main()
