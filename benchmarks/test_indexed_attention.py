import torch
import torch.nn.functional as F

import summ_ops
from benchmarks.harness import inputs
from benchmarks.harness.cases import Problem, Row, create_wide_rows, parametrize_rows
from benchmarks.harness.roofline import count_dot_attention_work


def run_op(q, k, v, index):
    return summ_ops.indexed_attention(q, k.flatten(0, 1), v.flatten(0, 1), index)


def run_sdpa_with_beams_as_queries(q, k, v, index):
    q, k, v = (x.transpose(1, 2) for x in (q.unflatten(0, (len(k), -1)), k, v))
    return F.scaled_dot_product_attention(q, k, v, (index >= 0)[:, None, None]).transpose(1, 2).flatten(0, 1)


@parametrize_rows(
    Row("batch", "B8 K4 H16 S1024 D64", ragged=True, backward=False),
    Row("alone", "B1 K4 H16 S700 D64", backward=False),
    *create_wide_rows("B4 K5 H8 S240 D48", backward=False),
)
def test_indexed_attention(row, compare_with_reference):
    """A step of cross-attention."""
    B, K, H, S, D = row.get_sizes("BKHSD")
    mask, index = inputs.make_length_mask(B, S, row.ragged), torch.arange(B * S).view(B, S)
    arguments = {"q": torch.randn(B * K, H, D), "k": torch.randn(B, S, H, D), "v": torch.randn(B, S, H, D)}
    arguments["index"] = index if mask is None else index.where(mask, -1)
    work = count_dot_attention_work(K * H * inputs.count_valid(mask, B * S), D, backward=False)
    problem = Problem(arguments, run_op, lambda compile: compile(run_sdpa_with_beams_as_queries), B * K, work)
    compare_with_reference(problem)
