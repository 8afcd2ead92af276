"""`WindowAttention` and `SegmentAttention`, against `F.linear` and torch's attention with the same weights."""

import torch
import torch.nn.functional as F

from benchmarks.baselines import project_heads, run_banded_attention, run_padded_attention
from benchmarks.harness import inputs
from benchmarks.harness.cases import Problem, Row, create_wide_rows, parametrize_rows
from benchmarks.harness.roofline import count_dot_attention_work, count_linear_work, count_window_pairs
from summ_ops.nn import SegmentAttention, WindowAttention


def project_output(layer, attended, mask):
    output = F.linear(attended.transpose(1, 2).flatten(2), layer.out_proj.weight, layer.out_proj.bias)
    return output if mask is None else output * mask[..., None]


def run_layer(layer, **arguments):
    return layer(**arguments)


@parametrize_rows(Row("short", "B2 N1024 E256 H4 R128"), *create_wide_rows("B4 N384 E192 H4 R48"))
def test_window_layer(row, compare_with_reference):
    def run_baseline(layer, tokens, mask):
        return project_output(layer, run_banded_attention(*project_heads(layer, tokens, 0, 3).unbind(), R, mask), mask)

    B, N, E, H, R = row.get_sizes("BNEHR")
    mask = inputs.make_length_mask(B, N, row.ragged)
    lengths = [N] * B if mask is None else mask.sum(1).tolist()
    arguments = {"layer": WindowAttention(E, H, radius=R), "tokens": torch.randn(B, N, E), "mask": mask}
    work = count_dot_attention_work(H * sum(count_window_pairs(n, R) for n in lengths), E // H, row.backward)
    work += count_linear_work(sum(lengths), 4 * E * E, row.backward)
    compare_with_reference(Problem(arguments, run_layer, lambda compile: compile(run_baseline), sum(lengths), work))


@parametrize_rows(Row("short", "B2 N1024 M43 E256 H4"), *create_wide_rows("B4 N384 M16 E192 H4", long="NM"))
def test_segment_layer(row, compare_with_reference):
    def run_baseline(layer, tokens, segments, mask):
        (q,), (k, v) = project_heads(layer, tokens, 0, 1).unbind(), project_heads(layer, segments, 1, 3).unbind()
        attended = run_padded_attention(q, k, v, None, None)
        return project_output(layer, attended, mask)

    B, N, M, E, H = row.get_sizes("BNMEH")
    mask = inputs.make_length_mask(B, N, row.ragged)
    token_count = inputs.count_valid(mask, B * N)
    arguments = {"layer": SegmentAttention(E, H), "tokens": torch.randn(B, N, E), "segments": torch.randn(B, M, E)}
    work = count_dot_attention_work(H * token_count * M, E // H, row.backward)
    work += count_linear_work(token_count + B * M, 2 * E * E, row.backward)
    problem = Problem(arguments | {"mask": mask}, run_layer, lambda compile: compile(run_baseline), token_count, work)
    compare_with_reference(problem)
