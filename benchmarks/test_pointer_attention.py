import torch

import summ_ops
from benchmarks import baselines
from benchmarks.harness import inputs
from benchmarks.harness.cases import (
    Problem,
    Row,
    Target,
    create_gpu_rows,
    create_gpu_target,
    create_wide_rows,
    parametrize_rows,
)
from benchmarks.harness.roofline import count_additive_attention_work


def create_problem(row, function, create_baseline, **extra_arguments):
    """Values are as wide as keys, as in the paper's model."""
    B, K, T, S, A = row.get_sizes("BKTSA")
    mask = inputs.make_length_mask(B, S, row.ragged)
    arguments = {
        "query": torch.randn(B * K, T, A),
        "keys": torch.randn(B, S, A),
        "values": torch.randn(B, S, A),
        "score_weight": torch.randn(A) * A**-0.5,
        "source_mask": mask,
    }
    work = count_additive_attention_work(K * T * inputs.count_valid(mask, B * S), A, A, row.backward)
    return Problem(arguments | extra_arguments, function, create_baseline, token_count=B * K * T, work=work)


@parametrize_rows(
    Row("paper", "B16 T100 S400 A512", target=Target(speedup=5, memory=1 / 10)),
    Row("ragged", "B16 T20 S400 A512", ragged=True),
    Row("bfloat16", "B16 T10 S400 A256", torch.bfloat16),
    *create_gpu_rows("paper", "B16 T100 S400 A512", 128, create_gpu_target(3, eager_speedup=20)),
    Row("small", "B4 T8 S32 A64"),
    Row("odd", "B7 T13 S131 A97"),
    *create_wide_rows("B6 T12 S120 A192"),
)
def test_pointer_attention(row, compare_with_reference):
    (A,) = row.get_sizes("A")
    problem = create_problem(
        row, summ_ops.pointer_attention, baselines.create_coverage_attention, coverage_weight=torch.randn(A)
    )
    compare_with_reference(problem)


@parametrize_rows(
    Row("short", "B16 T20 S400 A512"),
    Row("paper", "B16 T100 S400 A512", slow=True),
    *create_wide_rows("B6 T12 S120 A192"),
)
def test_no_coverage(row, compare_with_reference):
    def run_op(**arguments):
        output = summ_ops.pointer_attention(**arguments)
        return {"context": output.context, "attention": output.attention, "scores": output.scores}

    compare_with_reference(create_problem(row, run_op, baselines.create_independent_attention))


@parametrize_rows(
    Row("paper", "B16 K4 T1 S400 A512", backward=False), *create_wide_rows("B6 K5 T1 S120 A192", backward=False)
)
def test_beam_attention(row, compare_with_reference):
    B, K, S, A = row.get_sizes("BKSA")
    problem = create_problem(
        row, summ_ops.pointer_attention, baselines.create_beam_attention, coverage_weight=torch.randn(A)
    )
    mask, coverage = problem.inputs["source_mask"], torch.rand(B * K, S) * 2 / S
    problem.inputs["coverage"] = coverage if mask is None else coverage * mask.repeat_interleave(K, 0)
    compare_with_reference(problem)
