"""`PointerAttention` in a user's step loop, where each query depends on the previous context."""

import functools

import torch
from torch import nn

from benchmarks import baselines
from benchmarks.harness import inputs
from benchmarks.harness.cases import Problem, Row, create_wide_rows, parametrize_rows
from benchmarks.harness.roofline import count_additive_attention_work, count_linear_work
from summ_ops.nn import PointerAttention


def run_step_loop(prepare_step, layer, feed, embedded, source, source_mask):
    attend_step, coverage = prepare_step(layer, source, source_mask)
    context, steps = torch.zeros_like(source[:, 0]), []
    for token in embedded.unbind(1):
        context, scores, coverage, loss = attend_step((token + feed(context)).tanh(), coverage)
        steps.append((context, scores, loss))
    fields = (torch.stack(field, 1) for field in zip(*steps, strict=True))
    return dict(zip(("context", "scores", "coverage_loss"), fields, strict=True))


def prepare_memory(layer, source, source_mask):
    memory = layer.prepare(source, source_mask)

    def attend_step(query, coverage):
        output = layer(query, memory, coverage=coverage)
        return output.context, output.scores, output.coverage, output.coverage_loss

    return attend_step, None


@parametrize_rows(
    Row("short", "B16 T20 S400 A512"),
    Row("paper", "B16 T100 S400 A512", slow=True),
    Row("small", "B4 T8 S32 A64", ragged=True),
    *create_wide_rows("B8 T6 S120 A192"),
)
def test_attention_layer(row, compare_with_reference):
    B, T, S, A = row.get_sizes("BTSA")
    layer, mask = PointerAttention(A, A, A, coverage=True), inputs.make_length_mask(B, S, row.ragged)
    inputs.sharpen_attention(layer)
    position_count = inputs.count_valid(mask, B * S)
    arguments = {"embedded": torch.randn(B, T, A), "source": torch.randn(B, S, A), "source_mask": mask}
    problem = Problem(
        {"layer": layer, "feed": nn.Linear(A, A)} | arguments,
        function=functools.partial(run_step_loop, prepare_memory),
        create_baseline=lambda compile: functools.partial(run_step_loop, baselines.create_stepwise_attention(compile)),
        token_count=B * T,
        work=count_additive_attention_work(T * position_count, A, A, row.backward)
        + count_linear_work(position_count + 2 * B * T, A * A, row.backward),
    )
    compare_with_reference(problem)
