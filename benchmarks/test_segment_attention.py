import torch

import summ_ops
from benchmarks.baselines import run_padded_attention
from benchmarks.gpu import attention_baselines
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
    parametrize_rows,
)
from benchmarks.harness.roofline import count_dot_attention_work

PAPER_SHAPE = "B1 H16 N8192 M341 D64"


@parametrize_rows(
    Row("paper", PAPER_SHAPE, target=Target(speedup=2)),
    Row("ragged", "B4 H4 N2048 M85 D64", ragged=True),
    Row("bfloat16", "B1 H8 N1024 M43 D64", torch.bfloat16),
    *create_gpu_rows("paper", PAPER_SHAPE, 4, create_gpu_target(1.2)),
    *create_gpu_rows("ragged", "B4 H16 N8192 M341 D64", 8, create_gpu_target(1.5), ragged=True),
    Row("small", "B2 H4 N100 M4 D32"),
    *create_wide_rows("B2 H6 N640 M27 D48", long="NM"),
    implementations=IMPLEMENTATIONS + attention_baselines.NAMES,
)
def test_segment_attention(row, compare_with_reference):
    B, H, N, M, D = row.get_sizes("BHNMD")
    query_mask = inputs.make_length_mask(B, N, row.ragged)
    lengths = torch.full((B,), N) if query_mask is None else query_mask.sum(1)
    segment_counts = (lengths * M / N).ceil()
    arguments = {name: torch.randn(B, H, n, D, device=DEVICE) for name, n in {"q": N, "k": M, "v": M}.items()}
    arguments |= {
        "query_mask": query_mask,
        "key_mask": torch.arange(M) < segment_counts[:, None] if row.ragged else None,
    }
    work = count_dot_attention_work(H * int((lengths * segment_counts).sum()), D, row.backward)
    token_count = int(lengths.sum())
    key_packing = attention_baselines.Packing(arguments["key_mask"], B, M)
    varlen = attention_baselines.create_varlen_baseline(attention_baselines.Packing(query_mask, B, N), key_packing)
    extra_baselines = attention_baselines.create_fused_baselines(
        row.dtype, run_padded_attention, varlen, masked=row.ragged
    )
    problem = Problem(
        arguments,
        summ_ops.segment_attention,
        lambda compile: compile(run_padded_attention),
        token_count,
        work,
        extra_baselines=extra_baselines,
    )
    compare_with_reference(problem)
