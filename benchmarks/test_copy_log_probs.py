import torch

import summ_ops
from benchmarks.harness import inputs
from benchmarks.harness.cases import Problem, Row, Target, Work, create_wide_rows, parametrize_rows
from summ_ops.recipes import eager


@parametrize_rows(
    Row("paper", "B64 T1 S400 V50000", backward=False, target=Target(speedup=2)),
    Row("backward", "B64 T1 S400 V50000"),
    Row("ragged", "B64 T1 S400 V50000", backward=False, ragged=True),
    Row("bfloat16", "B64 T1 S400 V50000", torch.bfloat16, backward=False),
    Row("small", "B4 T1 S32 V1000", backward=False),
    Row("odd", "B7 T3 S131 V10007", backward=False),
    *create_wide_rows("B12 T2 S160 V12000", long="SV"),
)
def test_copy_log_probs(row, compare_with_reference):
    B, T, S, V = row.get_sizes("BTSV")
    mask = inputs.make_length_mask(B, S, row.ragged)
    arguments = {
        "logits": torch.randn(B, T, V) * 2,
        "copy_scores": torch.randn(B, T, S),
        "source_ids": inputs.make_source_ids(B, S, V, mask),
        "gate": torch.randn(B, T),
        "source_mask": mask,
    }
    work = Work(transcendentals=B * T * V * (2 if row.backward else 1))
    problem = Problem(arguments, summ_ops.copy_log_probs, lambda compile: compile(eager.copy_log_probs), B * T, work)
    compare_with_reference(problem)
