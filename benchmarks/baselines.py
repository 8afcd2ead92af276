"""PyTorch baselines for the attention benchmarks, built on `summ_ops.recipes.eager`.

The parameter `compile` is `torch.compile` or the identity. It is applied at the granularity that is fastest.
"""

import functools
import math

import torch
import torch.nn.functional as F

from summ_ops import PointerAttentionOutput
from summ_ops.recipes import eager


def make_zero_coverage(keys):
    """It requires a gradient, like the coverage of later steps, so that all steps share one compiled graph."""
    return keys.new_zeros(keys.shape[:2]).requires_grad_()


def create_coverage_attention(compile):
    """A loop over a compiled step. Unrolling the loop into one graph would take minutes to compile."""
    step = compile(eager.attention_step)

    def compute_attention(query, keys, values, score_weight, **options):
        return eager.pointer_attention(
            query, keys, values, score_weight, coverage=make_zero_coverage(keys), step=step, **options
        )

    return compute_attention


def create_independent_attention(compile):
    """Attention without coverage. A GPU scores all steps at once; a CPU scores one at a time, to stay in cache."""

    @compile
    def compute_scores(query, keys, score_weight):
        return (keys[:, None] + query[:, :, None]).tanh() @ score_weight

    def compute_attention(query, keys, values, score_weight, source_mask):
        query_chunks = [query] if query.is_cuda else query.split(1, dim=1)
        scores = torch.cat([compute_scores(chunk, keys, score_weight) for chunk in query_chunks], 1)
        if source_mask is not None:
            scores = scores.masked_fill(~source_mask[:, None], -math.inf)
        attention = scores.softmax(-1)
        return {"context": attention @ values, "attention": attention, "scores": scores}

    return compute_attention


def create_beam_attention(compile):
    """One decoding step, in which a source's keys and values are broadcast over its beams."""

    @compile
    def compute_attention(query, keys, values, score_weight, coverage_weight, coverage, source_mask):
        query, beam_coverage = query.view(len(keys), -1, 1, query.shape[2]), coverage.view(len(keys), -1, keys.shape[1])
        scores = (keys[:, None] + query).addcmul_(beam_coverage[..., None], coverage_weight).tanh_() @ score_weight
        if source_mask is not None:
            scores = scores.masked_fill(~source_mask[:, None], -math.inf)
        attention = scores.softmax(-1)
        context, attention, scores = (x.flatten(0, 1)[:, None] for x in (attention @ values, attention, scores))
        loss = torch.minimum(attention, coverage[:, None]).sum(-1)
        return PointerAttentionOutput(context, attention, scores, coverage + attention[:, 0], loss)

    return compute_attention


def attend_step(keys, values, score_weight, coverage_weight, source_mask, query, coverage):
    """Takes a projected query [B,A], and returns the context, scores, next coverage and coverage loss."""
    attention, scores, coverage, loss = eager.attention_step(
        query, keys, score_weight, coverage_weight, coverage, source_mask
    )
    return (attention[:, None] @ values)[:, 0], scores, coverage, loss


def attend_layer_step(layer, keys, values, source_mask, query, coverage):
    query = F.linear(query, layer.query_projection.weight, layer.query_projection.bias)
    return attend_step(keys, values, layer.score_weight, layer.coverage_weight, source_mask, query, coverage)


def create_stepwise_attention(compile):
    """The result takes a `PointerAttention` layer and a source, and returns a step function and the initial coverage.

    A step takes a query [B,Q] and the coverage. It returns the context, scores, next coverage and coverage loss.
    """
    step = compile(attend_layer_step)

    def prepare_step(layer, source, source_mask):
        keys = F.linear(source, layer.key_projection.weight)
        return functools.partial(step, layer, keys, source, source_mask), make_zero_coverage(keys)

    return prepare_step


def create_lstm_step(weight, bias):
    """Wraps `torch.lstm_cell` for a [4H,E+H] weight. The result takes the inputs, hidden state and cell state."""
    hidden_size = len(weight) // 4
    weights = [chunk.contiguous() for chunk in weight.split([weight.shape[1] - hidden_size, hidden_size], 1)]
    biases = bias, torch.zeros_like(bias)
    return lambda inputs, *state: torch.lstm_cell(inputs, state, *weights, *biases)


def decode_steps(project_inputs, lstm_step, compute_attention, embedded, hidden, cell, context, coverage):
    """The input-feeding loop. Returns (inputs, states, contexts, scores, coverage losses) and the final state."""
    steps = []
    for token in embedded.unbind(1):
        inputs = project_inputs(torch.cat([token, context], 1))
        hidden, cell = lstm_step(inputs, hidden, cell)
        query = torch.cat([cell, hidden], 1)
        context, scores, coverage, loss = compute_attention(query, coverage)
        steps.append((inputs, query, context, scores, loss))
    return [torch.stack(field, 1) for field in zip(*steps, strict=True)], (hidden, cell, context, coverage)


def run_banded_attention(q, k, v, radius, key_mask):
    """One `scaled_dot_product_attention` over blocks of queries, each with the keys within `radius` of it."""
    B, H, N, _ = q.shape
    block_size = min(max(radius // 2, 32), N)
    padding_length, margin = -N % block_size, min(radius, N - block_size + -N % block_size)
    q = F.pad(q, (0, 0, 0, padding_length)).flatten(0, 1).unflatten(1, (-1, block_size))
    key_padding, span = (margin, margin + padding_length), block_size + 2 * margin
    k, v = (F.pad(x, (0, 0, *key_padding)).flatten(0, 1).unfold(1, span, block_size).mT for x in (k, v))

    valid = q.new_ones(1, N, dtype=torch.bool) if key_mask is None else key_mask.repeat_interleave(H, 0)
    valid = F.pad(valid, key_padding).unfold(1, span, block_size)[:, :, None]
    key_positions = torch.arange(-margin, block_size + margin, device=q.device)
    distance = torch.arange(block_size, device=q.device)[:, None] - key_positions
    visible = (distance.abs() <= radius) & valid | (distance == 0)  # padding attends to itself, and is zeroed below
    output = F.scaled_dot_product_attention(q, k, v, visible).flatten(1, 2).unflatten(0, (B, H))[:, :, :N]
    return output if key_mask is None else output * key_mask[:, None, :, None]


def run_padded_attention(q, k, v, key_mask, query_mask):
    if key_mask is None:
        return F.scaled_dot_product_attention(q, k, v)
    return F.scaled_dot_product_attention(q, k, v, key_mask[:, None, None]) * query_mask[:, None, :, None]


def project_heads(layer, states, start, end):
    """Returns the slice `start:end` of the projections (q, k, v), as one [end-start,B,H,N,D] tensor."""
    weight_rows = slice(start * layer.embed_dim, end * layer.embed_dim)
    projected = F.linear(states, layer.in_proj_weight[weight_rows], layer.in_proj_bias[weight_rows])
    return projected.unflatten(2, (end - start, layer.num_heads, -1)).permute(2, 0, 3, 1, 4)
