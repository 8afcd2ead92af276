import functools
import importlib.util

import torch

import summ_ops
from benchmarks.harness import inputs
from benchmarks.harness.cases import (
    DEVICE,
    IMPLEMENTATIONS,
    Problem,
    Row,
    Target,
    create_gpu_rows,
    create_gpu_target,
    create_wide_rows,
    include_on_gpu,
    parametrize_rows,
)
from benchmarks.harness.roofline import count_loss_work
from benchmarks.recurrent import compute_vocabulary_loss
from summ_ops.recipes import eager


@parametrize_rows(
    Row("paper", "B16 T100 S400 E256 V50000", target=Target(speedup=2, roofline_ratio=1.4, memory=1 / 8)),
    Row("ragged", "B16 T25 S400 E256 V50000", ragged=True),
    # A CPU without bfloat16 instructions takes minutes for the eager GEMMs at the paper's sizes.
    Row("bfloat16", "B8 T16 S100 E128 V4000", torch.bfloat16),
    *create_gpu_rows("paper", "B16 T100 S400 E256 V50000", 64, create_gpu_target(1.5, memory=1 / 4)),
    Row("small", "B4 T8 S32 E64 V1000"),
    Row("odd", "B7 T13 S131 E97 V10007"),
    *create_wide_rows("B8 T24 S120 E320 V8000", long="T"),
)
def test_copy_loss(row, compare_with_reference):
    B, T, S, E, V = row.get_sizes("BTSEV")
    batch, token_count = inputs.make_copy_batch(B, T, S, V, row.ragged)
    head = {"hidden": torch.randn(B, T, E), "weight": torch.randn(V, E) * E**-0.5, "bias": torch.randn(V)}
    arguments = head | batch | {"gate": torch.randn(B, T)}
    work = count_loss_work(token_count, E, V, row.backward)
    problem = Problem(arguments, summ_ops.copy_loss, lambda compile: compile(eager.copy_loss), token_count, work)
    compare_with_reference(problem)


def run_liger(hidden, weight, labels, **options):
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(hidden.flatten(0, 1), weight, labels.flatten(), **options)


def run_liger_unchunked(hidden, weight, labels):
    """By default Liger materializes a fraction E/V of the logits at a time, which takes many small GEMMs."""
    return run_liger(hidden, weight, labels, chunk_mem_const=len(weight))


def run_cut_cross_entropy(hidden, weight, labels):
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, weight, labels)


# Each baseline's package and function. They read the target count on the host, so CUDA graphs cannot capture them.
FUSED_BASELINES = {
    "liger": ("liger_kernel", run_liger),
    "liger-unchunked": ("liger_kernel", run_liger_unchunked),
    "cut-cross-entropy": ("cut_cross_entropy", run_cut_cross_entropy),
}


@parametrize_rows(
    *create_gpu_rows("paper", "B16 T100 E256 V50000", 64, create_gpu_target(1), gpu_only=True),
    Row("bart-bfloat16", "B32 T128 E1024 V50264", torch.bfloat16, target=create_gpu_target(1), gpu_only=True),
    implementations=IMPLEMENTATIONS + include_on_gpu(*FUSED_BASELINES),
)
def test_vocabulary_loss(row, compare_with_reference):
    """`copy_loss` without the copy mixture and the bias, which the other libraries' kernels do not all support."""

    def run_op(hidden, weight, labels):
        return summ_ops.copy_loss(hidden, weight, None, None, None, labels)

    def create_baseline(compile):
        return functools.partial(compile(compute_vocabulary_loss), bias=None)

    B, T, E, V = row.get_sizes("BTEV")
    hidden, weight = torch.randn(B, T, E, device=DEVICE), torch.randn(V, E, device=DEVICE) * E**-0.5
    arguments = {"hidden": hidden, "weight": weight, "labels": torch.randint(V, (B, T))}
    work = count_loss_work(B * T, E, V, row.backward)
    installed = {
        name: baseline for name, (package, baseline) in FUSED_BASELINES.items() if importlib.util.find_spec(package)
    }
    compare_with_reference(Problem(arguments, run_op, create_baseline, B * T, work, extra_baselines=installed))
