import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import summ_ops
from benchmarks.baselines import run_banded_attention
from benchmarks.gpu import attention_baselines, cudnn_band
from benchmarks.harness import inputs
from benchmarks.harness.cases import (
    DEVICE,
    GRAPH,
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
from benchmarks.harness.roofline import count_dot_attention_work, count_window_pairs

PAPER_SHAPE = "B1 H16 N8192 D64 R512"


def create_flex_baseline(compile, B, N, radius, key_mask):
    """The block mask is built once, outside the timing."""
    valid_mask = None if key_mask is None else key_mask.to(DEVICE)

    def is_visible(b, h, i, j):
        in_window = (i - j).abs() <= radius
        return in_window if valid_mask is None else in_window & valid_mask[b, i] & valid_mask[b, j]

    block_mask = create_block_mask(is_visible, None if valid_mask is None else B, None, N, N, device=DEVICE)
    attend = compile(flex_attention)

    def run_baseline(q, k, v, radius, key_mask):
        return attend(*(x if torch.is_grad_enabled() else x.detach() for x in (q, k, v)), block_mask=block_mask)

    return run_baseline


@parametrize_rows(
    Row("forward", PAPER_SHAPE, backward=False, target=Target(speedup=2.5)),
    Row("paper", PAPER_SHAPE, target=Target(speedup=4)),
    Row("radius-32", "B1 H16 N4096 D64 R32"),
    Row("radius-128", "B1 H16 N4096 D64 R128"),
    Row("long", "B1 H1 N16384 D64 R128"),
    Row("book", "B1 H1 N163840 D64 R128"),
    Row("ragged", "B4 H4 N2048 D64 R128", ragged=True),
    Row("bfloat16", "B1 H8 N1024 D64 R128", torch.bfloat16),
    *create_gpu_rows("paper", PAPER_SHAPE, 4, create_gpu_target(1.3)),
    *create_gpu_rows("radius-128", "B1 H16 N8192 D64 R128", 4, create_gpu_target(2), gpu_only=True),
    Row("ragged-bfloat16", "B4 H16 N8192 D64 R128", torch.bfloat16, ragged=True, slow=True),
    Row("small", "B2 H4 N100 D32 R16"),
    *create_wide_rows("B2 H6 N640 D48 R48"),
    implementations=IMPLEMENTATIONS + attention_baselines.NAMES + include_on_gpu("cudnn-band", "cudnn-band" + GRAPH),
)
def test_window_attention(row, compare_with_reference):
    B, H, N, D, R = row.get_sizes("BHNDR")
    mask = inputs.make_length_mask(B, N, row.ragged)
    lengths = [N] * B if mask is None else mask.sum(1).tolist()
    pair_count = H * sum(count_window_pairs(n, R) for n in lengths)
    arguments = {name: torch.randn(B, H, N, D, device=DEVICE) for name in "qkv"} | {"radius": R, "key_mask": mask}
    has_flex = DEVICE == "cuda" or not row.backward  # FlexAttention has no backward on a CPU
    packing = attention_baselines.Packing(mask, B, N)
    varlen = attention_baselines.create_varlen_baseline(packing, packing, (R, R))
    extra_baselines = attention_baselines.create_fused_baselines(row.dtype, run_banded_attention, varlen, masked=True)
    if extra_baselines and mask is None and cudnn_band.IS_AVAILABLE:
        extra_baselines["cudnn-band"] = cudnn_band.run_cudnn_band
    problem = Problem(
        arguments,
        summ_ops.window_attention,
        create_baseline=lambda compile: compile(run_banded_attention),
        token_count=sum(lengths),
        work=count_dot_attention_work(pair_count, D, row.backward),
        create_compiled_baseline=(lambda compile: create_flex_baseline(compile, B, N, R, mask)) if has_flex else None,
        extra_baselines=extra_baselines,
    )
    compare_with_reference(problem)
