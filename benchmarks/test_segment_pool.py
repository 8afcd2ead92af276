import math

import torch
import torch.nn.functional as F

import summ_ops
from benchmarks.harness.cases import Problem, Row, Target, Work, create_wide_rows, parametrize_rows

KERNEL_SIZE, STRIDE = 32, 24


def unfold_windows(tensor, fill):
    """[B,N,...] -> [B,M,...,KERNEL_SIZE]"""
    length = tensor.shape[1]
    padding_length = KERNEL_SIZE - length if length < KERNEL_SIZE else -(length - KERNEL_SIZE) % STRIDE
    padding = (*(0, 0) * (tensor.dim() - 2), 0, padding_length)
    return (F.pad(tensor, padding, value=fill) if padding_length else tensor).unfold(1, KERNEL_SIZE, STRIDE)


def pool_mean(tokens, importance):
    """On this transposed view, `avg_pool1d` is several times faster than a mean over `unfold`."""
    return F.avg_pool1d(tokens.mT, KERNEL_SIZE, STRIDE, ceil_mode=True).mT


def pool_weighted(tokens, importance):
    weights = unfold_windows(importance, -math.inf).softmax(2)
    return (weights[:, :, None] @ unfold_windows(tokens, 0).mT)[:, :, 0]


@parametrize_rows(
    Row("paper", "B1 N8192 E1024", target=Target(speedup=2)),
    Row("weighted", "B1 N8192 E1024", options={"weighted": True}),
    Row("bfloat16", "B1 N8192 E1024", torch.bfloat16),
    Row("small", "B2 N104 E64"),
    *create_wide_rows("B4 N632 E320", ragged=False),
)
def test_segment_pool(row, compare_with_reference):
    B, N, E = row.get_sizes("BNE")
    weighted = row.options.get("weighted")
    arguments = {"tokens": torch.randn(B, N, E), "importance": torch.randn(B, N) if weighted else None}

    def run_op(tokens, importance):
        return summ_ops.segment_pool(tokens, KERNEL_SIZE, STRIDE, importance=importance)[0]

    def create_baseline(compile):
        if weighted:
            return compile(pool_weighted)
        # Inductor computes a wrong gradient for a partial window.
        return pool_mean if (N - KERNEL_SIZE) % STRIDE and row.backward else compile(pool_mean)

    compare_with_reference(Problem(arguments, run_op, create_baseline, B * N, Work()))
