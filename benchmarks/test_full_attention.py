"""`window_attention` with no limit on the radius, as BART's layers call it."""

import torch
import torch.nn.functional as F

import summ_ops
from benchmarks.gpu import attention_baselines
from benchmarks.harness.cases import IMPLEMENTATIONS, Problem, Row, create_wide_rows, parametrize_rows
from benchmarks.harness.roofline import count_dot_attention_work


def run_sdpa(q, k, v, radius, causal):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


@parametrize_rows(
    Row("encoder", "B1 H12 N1024 D64"),
    Row("causal", "B8 H12 N128 D64", options={"causal": True}),
    Row("encoder-bfloat16", "B8 H16 N1024 D64", torch.bfloat16, slow=True),
    *create_wide_rows("B2 H6 N192 D48", ragged=False),
    implementations=IMPLEMENTATIONS + attention_baselines.NAMES,
)
def test_full_attention(row, compare_with_reference):
    (B, H, N, D), causal = row.get_sizes("BHND"), row.options.get("causal", False)
    arguments = {name: torch.randn(B, H, N, D) for name in "qkv"} | {"radius": None, "causal": causal}
    packing = attention_baselines.Packing(None, B, N)
    varlen = attention_baselines.create_varlen_baseline(packing, packing, (-1, 0 if causal else -1))
    problem = Problem(
        arguments,
        summ_ops.window_attention,
        create_baseline=lambda compile: compile(run_sdpa),
        token_count=B * N,
        work=count_dot_attention_work(B * H * (N * (N + 1) // 2 if causal else N * N), D, row.backward),
        extra_baselines=attention_baselines.create_fused_baselines(row.dtype, run_sdpa, varlen, masked=False),
    )
    compare_with_reference(problem)
