"""Compiles the Triton kernels for a target GPU, which need not be present. Run it without TRITON_INTERPRET:

    python -m tests.kernels.triton_compiler ARCHITECTURE [DIRECTORY]   resource usage; DIRECTORY receives the code
    python -m tests.kernels.triton_compiler all                        the same for sm_90, with every case
    python -m tests.kernels.triton_compiler lengths                    the variant count as new lengths are seen

The public ops run on CPU tensors and Triton specializes each launch, so these are the variants that real launches
compile. The output is JSON.
"""

import contextlib
import json
import sys
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import summ_ops
from summ_ops.backends import get_optional_kernels
from summ_ops.kernels.triton import tuning
from summ_ops.kernels.triton.attention.tilings import Tilings
from tests.kernels.triton_code import describe_variant
from tests.support import inputs
from tests.support.accuracy import get_named_outputs, make_leaf_tensors
from tests.support.decode_steps import run_search_step

DTYPES = torch.bfloat16, torch.float16, torch.float32
# sm_86 has sm_80's instructions and less shared memory. float16 has bfloat16's tiles, and sm_86 compiles it.
DTYPES_BY_ARCHITECTURE = {
    80: (torch.bfloat16,),
    90: (torch.bfloat16, torch.float32),
    100: (torch.bfloat16, torch.float32),
}
POINTER = {"B": 2, "T": 20, "S": 400, "A": 512, "C": 512, "mask": "ragged"}
DECODER = POINTER | {"E": 128, "H": 256}
LOG_PROBS = {"B": 2, "T": 1, "K": 4, "S": 400, "V": 50_000}
LOSS = {"B": 2, "T": 20, "S": 400, "V": 2_000, "E": 256}
POOL = {"B": 2, "N": 400, "E": 1024, "kernel_size": 32, "stride": 24}
WINDOW = {"B": 2, "N": 400, "causal": True, "dropout_p": 0.1}  # padding and global tokens maximize register use
PLAIN_WINDOW = {"B": 1, "N": 1024, "D": 64, "mask": None, "global_fraction": 0}
PACKED_WITH_BIAS = {"lengths": [100, 300], "L": 20, "softcap": 30.0, "sinks": True}

# Every launch configuration in every dtype, at aligned sizes.
ALIGNED_CASES = [
    ("pointer_attention", POINTER),
    ("pointer_attention", POINTER | {"T": 1, "K": 4}),
    ("copy_log_probs", LOG_PROBS),
    ("copy_loss", LOSS),
    ("copy_loss", LOSS | {"E": 128, "mode": "vocabulary", "label_smoothing": 0.1}),
    ("segment_pool", POOL),
    ("indexed_attention", {"K": 4, "H": 16, "D": 64, "L": 144}),
]
# Attention compiles slowly, so each case lists its architectures. Those with a tuned entry also compile it.
ATTENTION_CASES = [
    ("window_attention", WINDOW | {"D": 64}, torch.bfloat16, (80, 86, 90, 100)),
    ("window_attention", WINDOW | {"D": 128}, torch.float16, (86,)),
    ("window_attention", WINDOW | {"D": 256}, torch.bfloat16, (86,)),
    ("window_attention", WINDOW | {"D": 32}, torch.float32, ()),
    ("window_attention", WINDOW | {"D": 64}, torch.float32, (86,)),
    ("window_attention", WINDOW | {"D": 256}, torch.float32, (86,)),
    ("window_attention", PLAIN_WINDOW, torch.bfloat16, ()),
    ("window_attention", PLAIN_WINDOW | {"D": 128, "Hk": 1, "causal": True, "mask": "left"}, torch.bfloat16, ()),
    ("window_attention", PLAIN_WINDOW | {"Nq": 1, "Hk": 1, "radius": None}, torch.bfloat16, (90,)),
    ("window_attention", PLAIN_WINDOW | PACKED_WITH_BIAS, torch.bfloat16, (86, 90)),
    ("segment_attention", {"B": 1, "H": 1, "N": 1024, "M": 43, "D": 33, "mask": None}, torch.bfloat16, (90,)),
]
# Each decoder case compiles nine variants, so these cases also list their architectures.
DECODER_CASES = [
    (DECODER, torch.bfloat16, (80, 86, 90, 100)),
    (DECODER, torch.float16, ()),
    (DECODER, torch.float32, (86,)),
    (DECODER | {"T": 1, "K": 4, "lengths": False}, torch.bfloat16, ()),
    (DECODER | {"coverage_weight": False, "state": False, "lengths": False, "mask": None}, torch.bfloat16, ()),
    (DECODER | {"S": 301, "A": 67, "C": 35, "E": 133, "H": 67}, torch.bfloat16, (90,)),
    (dict.fromkeys("BTSACEH", 1), torch.bfloat16, ()),
]
# The remaining compile-time branches, and sizes that prevent vectorized loads.
BRANCH_CASES = [
    ("pointer_attention", POINTER | {"coverage_weight": False, "coverage": False, "mask": None}),
    ("pointer_attention", POINTER | {"S": 301, "A": 67, "C": 35}),
    ("copy_log_probs", LOG_PROBS | {"mode": "shared", "S": 301, "V": 50_265}),
    ("copy_log_probs", LOG_PROBS | {"mode": "pointer", "mask": None}),
    ("copy_log_probs", LOG_PROBS | {"mode": "vocabulary"}),
    ("copy_loss", LOSS | {"mode": "shared", "S": 301, "V": 2_003, "E": 300, "reduction": "none", "bias": False}),
    ("copy_loss", LOSS | {"mode": "pointer"}),
    ("copy_loss", LOSS | {"softcap": 30.0, "z_loss": 1e-4}),
    ("copy_loss", LOSS | {"softcap": 30.0, "label_smoothing": 0.1}),
    ("copy_loss", LOSS | {"V": 2_003, "label_smoothing": 0.1}),
    ("segment_pool", POOL | {"E": 301, "importance": False, "mask": None}),
    ("indexed_attention", {"D": 256, "bias": True}),
]
# A decode step and a beam update, with every rule and with none.
SEARCH_CASES = [LOG_PROBS | {"has_rules": True}, LOG_PROBS | {"mode": "vocabulary", "K": 1, "V": 50_265}]
SIZE_ONE_CASES = [
    ("pointer_attention", dict.fromkeys("BTSAC", 1)),
    ("copy_log_probs", dict.fromkeys("BTSV", 1)),
    ("copy_loss", dict.fromkeys("BTSVE", 1)),
    ("segment_pool", dict.fromkeys("BNE", 1)),
]


class StubDriver:
    """The part of Triton's driver interface that compilation needs."""

    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def run_op(op, options, dtype):
    if op == "search_step":
        run_search_step(dtype, **options)
        return
    if op == "transformer_step":
        hidden, weight = torch.empty(options["R"], 1024, dtype=dtype), torch.empty(1001, 1024, dtype=dtype)
        kernels = get_optional_kernels("triton")
        kernels.add_layer_norm(hidden, hidden, weight[0], weight[1], 1e-5, torch.empty_like(hidden))
        kernels.project_logits(hidden, weight, weight.new_empty(1001), torch.empty(len(hidden), 1001))
        return
    arguments = make_leaf_tensors(getattr(inputs, op)("cpu", **options), dtype)
    with torch.set_grad_enabled(op != "indexed_attention"):
        outputs = [x for x in get_named_outputs(getattr(summ_ops, op)(**arguments)).values() if x.requires_grad]
    torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])


@contextlib.contextmanager
def compile_launches(architecture, kernel_name=None):
    """Makes each launch compile its kernel and append it to the yielded list. `kernel_name` filters the kernels."""
    launched, run = [], triton.JITFunction.run
    triton.runtime.driver.set_active(StubDriver(architecture))

    def compile_only(kernel, *args, **options):
        if kernel_name in (None, kernel.__name__):
            launched.append(run(kernel, *args, **options | {"warmup": True}))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros),  # no kernel runs to fill the indices
        mock.patch("summ_ops.kernels.triton.get_unsupported_reason", return_value=None),
        summ_ops.backend("triton"),
    ):
        yield launched


def list_cases(architecture, include_all=False):
    """Returns (op, options, dtype) tuples."""
    dtypes = DTYPES if include_all else DTYPES_BY_ARCHITECTURE.get(architecture, DTYPES)
    cases = [(op, options, dtype) for op, options in ALIGNED_CASES for dtype in dtypes]
    if architecture == 90:
        cases += [(op, options, torch.bfloat16) for op, options in BRANCH_CASES + SIZE_ONE_CASES]
    cases += [("search_step", options, torch.bfloat16) for options in SEARCH_CASES]
    cases += [("transformer_step", {"R": row_count}, torch.bfloat16) for row_count in (4, 128)]
    entries = tuning.TABLE.get(str(architecture), {})
    for op, options, dtype, architectures in ATTENTION_CASES:
        is_tuned = any(tuning.format_entry_name(name, dtype, options["D"]) in entries for name in Tilings._fields)
        if include_all or is_tuned or architecture in architectures:
            cases.append((op, options, dtype))
    for options, dtype, architectures in DECODER_CASES:
        if include_all or architecture in architectures:
            cases.append(("attention_decoder", options, dtype))
    return cases


def compile_cases(cases, launched, output_directory=None):
    report = {}
    for op, options, dtype in cases:
        launched.clear()
        run_op(op, options, dtype)
        for kernel in launched:
            if kernel.hash not in report:
                is_aligned = (op, options) in ALIGNED_CASES or options == DECODER
                report[kernel.hash] = describe_variant(kernel, dtype, options.get("D", 0), is_aligned)
                for stage in ("ttgir", "ptx", "cubin") if output_directory else ():
                    code = kernel.asm[stage]
                    path = Path(output_directory, f"{len(report) - 1}{kernel.name}.{stage}")
                    path.write_bytes(code if isinstance(code, bytes) else code.encode())
    return list(report.values())


class RecordingEntries(dict):
    """One architecture's entries of the tuning table, which records the names that are looked up."""

    def __init__(self, entries):
        super().__init__(entries)
        self.requested_names = set()

    def get(self, name, default=None):
        self.requested_names.add(name)
        return super().get(name, default)


def compile_all(architecture, output_directory=None, include_all=False):
    entries = tuning.TABLE[str(architecture)] = RecordingEntries(tuning.TABLE.get(str(architecture), {}))
    with compile_launches(architecture) as launched:
        variants = compile_cases(
            list_cases(architecture, include_all or bool(output_directory)), launched, output_directory
        )
    return {"variants": variants, "entries": sorted(entries.requested_names)}


def count_variants():
    """Returns the cumulative variant count after each round of new lengths. Nothing is compiled."""
    keys, counts = set(), []
    triton.knobs.runtime.jit_cache_hook = lambda key, fn, **_: keys.add((fn.name, str(key))) or True
    for lengths in (range(1, 35), range(35, 70), (127, 128, 129, 512, 513, 1000, 2048, 2049)):
        for length in lengths:
            for steps in (1, 2, 4, 8, 16, 17, 18, 20, 24, 32, length):
                sizes = {"B": 2, "T": min(steps, 130), "S": length}
                run_op("pointer_attention", sizes | {"A": 16, "C": 16}, torch.float32)
                run_op("copy_log_probs", sizes | {"V": 32}, torch.float32)
                run_op("copy_loss", sizes | {"V": 32, "E": 16}, torch.float32)
            sizes = {"B": 2, "T": 3 + 2 * len(counts), "S": length}  # a new odd number of steps in each round
            run_op("attention_decoder", sizes | dict.fromkeys("ACDEH", 16), torch.float32)
            run_op("window_attention", {"B": 2, "N": length, "radius": 40}, torch.float32)
            run_op("segment_attention", {"B": 2, "N": length, "M": length // 3 + 1}, torch.float32)
            run_op("segment_pool", {"B": 2, "N": length}, torch.float32)
            run_op("indexed_attention", {"L": length, "P": length, "K": length % 5 + 1}, torch.float32)
        for key_count in (5, 6):  # the stride of a head is a multiple of 16 for one of them
            run_op(
                "segment_attention", {"B": 2, "N": 1024 + length, "M": key_count}, torch.float32
            )  # split over queries
        run_op("segment_attention", {"B": 2, "N": 2, "M": 1024 + length}, torch.float32)  # split over keys
        counts.append(len(keys))
    return counts


def main(task, output_directory=None):
    if task == "lengths":
        with compile_launches(90):
            print(json.dumps(count_variants()))
    elif task == "all":
        print(json.dumps(compile_all(90, include_all=True)))
    else:
        print(json.dumps(compile_all(int(task), output_directory)))


if __name__ == "__main__":
    main(*sys.argv[1:])
