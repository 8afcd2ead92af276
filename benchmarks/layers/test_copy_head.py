import torch

from benchmarks.harness import inputs
from benchmarks.harness.cases import Problem, Row, create_wide_rows, parametrize_rows
from benchmarks.harness.roofline import count_loss_work
from summ_ops.nn import CopyHead
from summ_ops.recipes import eager


def run_baseline(head, hidden, **batch):
    weight, bias = head.vocabulary.weight, head.vocabulary.bias
    return eager.copy_loss(hidden, weight, bias, gate=head.gate(hidden)[..., 0], **batch)


@parametrize_rows(
    Row("short", "B32 T16 S200 E128 V10000"),
    *create_wide_rows("B8 T12 S120 E160 V6000", long="SV"),
)
def test_copy_head(row, compare_with_reference):
    B, T, S, E, V = row.get_sizes("BTSEV")
    batch, token_count = inputs.make_copy_batch(B, T, S, V, row.ragged)
    problem = Problem(
        {"head": CopyHead(E, V), "hidden": torch.randn(B, T, E)} | batch,
        function=lambda head, **arguments: head(**arguments),
        create_baseline=lambda compile: compile(run_baseline),
        token_count=token_count,
        work=count_loss_work(token_count, E, V, row.backward),
    )
    compare_with_reference(problem)
