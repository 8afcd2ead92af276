"""Each op's documented formula under the op's name, differentiated by autograd. No backend shares this code."""

import math

import torch
import torch.nn.functional as F

from summ_ops import AttentionDecoderOutput, PointerAttentionOutput


def repeat_for_beams(tensor, rows):
    return tensor[torch.arange(rows, device=tensor.device) // max(rows // max(len(tensor), 1), 1)]


def compute_softmax(scores):
    """Returns zeros for a row of -inf."""
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)


def compute_log(probs):
    return probs.masked_fill(probs == 0, 1).log().masked_fill(probs == 0, -math.inf)


def upcast_half(tensor):
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def pointer_attention(query, keys, values, score_weight, *, coverage_weight=None, coverage=None, source_mask=None):
    rows, steps, _ = query.shape
    keys = repeat_for_beams(keys, rows)
    mask = (
        keys.new_ones(keys.shape[:2], dtype=torch.bool) if source_mask is None else repeat_for_beams(source_mask, rows)
    )
    coverage = keys.new_zeros(mask.shape) if coverage is None else coverage * mask
    attention = scores = keys.new_zeros(rows, 0, keys.shape[1])
    losses = keys.new_zeros(rows, 0)
    for t in range(steps):
        preactivation = keys + query[:, t, None]
        if coverage_weight is not None:
            preactivation = preactivation + coverage[..., None] * coverage_weight
        score = (preactivation.tanh() @ score_weight).masked_fill(~mask, -math.inf)
        weights = compute_softmax(score)
        scores, attention = torch.cat([scores, score[:, None]], 1), torch.cat([attention, weights[:, None]], 1)
        losses = torch.cat([losses, torch.minimum(weights, coverage).sum(-1, keepdim=True)], 1)
        coverage = coverage + weights
    context = None if values is None else attention @ repeat_for_beams(values, rows)
    return PointerAttentionOutput(context, attention, scores, coverage, losses)


def attention_decoder(
    embedded,
    keys,
    values,
    hidden,
    cell,
    *,
    context=None,
    coverage=None,
    target_lengths=None,
    source_mask=None,
    **weights,
):
    rows, steps, _ = embedded.shape
    lengths = torch.full((rows,), steps, device=keys.device) if target_lengths is None else target_lengths
    context = keys.new_zeros(rows, values.shape[2]) if context is None else context
    coverage = keys.new_zeros(rows, keys.shape[1]) if coverage is None else coverage
    coverage = coverage if source_mask is None else coverage * repeat_for_beams(source_mask, rows)
    scoring = {"coverage_weight": weights.get("coverage_weight"), "source_mask": source_mask}
    widths = len(weights["feed_bias"]), 2 * hidden.shape[1], values.shape[2], keys.shape[1], 1
    history = [keys.new_zeros(rows, 0, width) for width in widths]
    for t in range(steps):
        inputs = F.linear(torch.cat([embedded[:, t], context], 1), weights["feed_weight"], weights["feed_bias"])
        logits = F.linear(torch.cat([inputs, hidden], 1), weights["gate_weight"], weights["gate_bias"])
        input_gate, forget_gate, candidate, output_gate = logits.view(rows, 4, hidden.shape[1]).unbind(1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        hidden = output_gate.sigmoid() * cell.tanh()
        state = torch.cat([cell, hidden], 1)
        query = F.linear(state, weights["query_weight"], weights["query_bias"])
        step = pointer_attention(query[:, None], keys, values, weights["score_weight"], coverage=coverage, **scoring)
        is_valid, context = (t < lengths)[:, None], step.context[:, 0]
        coverage = step.coverage.where(is_valid, coverage)
        outputs = [output.where(is_valid, 0) for output in (inputs, state, context, step.coverage_loss)]
        outputs.insert(3, step.scores[:, 0].where(is_valid, -math.inf))
        history = [torch.cat([previous, output[:, None]], 1) for previous, output in zip(history, outputs, strict=True)]
    return AttentionDecoderOutput(*history[:4], history[4][..., 0], coverage)


def compute_copy_probs(logits, copy_scores, source_ids, gate, source_mask, size):
    if copy_scores is None:
        return F.pad(upcast_half(logits).softmax(-1), (0, size - logits.shape[2]))
    scores, rows = upcast_half(copy_scores), len(copy_scores)
    logits = scores[..., :0] if logits is None else upcast_half(logits)
    if source_mask is not None:
        scores = scores.masked_fill(~repeat_for_beams(source_mask, rows)[:, None], -math.inf)
    if gate is None:
        generated, copied = compute_softmax(torch.cat([logits, scores], -1)).split(
            [logits.shape[2], scores.shape[2]], -1
        )
    else:
        is_empty = (scores == -math.inf).all(-1, keepdim=True)
        generated = upcast_half(gate)[..., None].sigmoid().masked_fill(is_empty, 1) * compute_softmax(logits)
        copied = (-upcast_half(gate))[..., None].sigmoid() * compute_softmax(scores)
    ids = repeat_for_beams(source_ids, rows)[:, None].expand_as(copied)
    return F.pad(generated, (0, size - logits.shape[2])).scatter_add(-1, ids, copied)


def copy_log_probs(logits, copy_scores, source_ids, *, gate=None, source_mask=None, extended_size=None):
    if extended_size is None:
        extended_size = logits.shape[2] + (0 if copy_scores is None else copy_scores.shape[2])
    log_probs = compute_log(compute_copy_probs(logits, copy_scores, source_ids, gate, source_mask, extended_size))
    return log_probs.to((copy_scores if logits is None else logits).dtype)


def copy_loss(
    hidden,
    weight,
    bias,
    copy_scores,
    source_ids,
    target_ids,
    *,
    gate=None,
    source_mask=None,
    ignore_index=-100,
    label_smoothing=0.0,
    reduction="mean",
    softcap=None,
    z_loss=0.0,
):
    logits = None if hidden is None else F.linear(hidden, weight, bias)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    ids = [0, *target_ids.flatten().tolist(), *([] if source_ids is None else source_ids.flatten().tolist())]
    size = max(max(ids) + 1, 0 if weight is None else len(weight))
    is_counted = target_ids != ignore_index
    probs = compute_copy_probs(logits, copy_scores, source_ids, gate, source_mask, size)
    losses = -compute_log(probs.gather(-1, (target_ids * is_counted)[..., None]))[..., 0]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * upcast_half(logits).log_softmax(-1).mean(-1)
    if z_loss:
        losses = losses + z_loss * upcast_half(logits).logsumexp(-1).square()
    losses = losses.masked_fill(~is_counted, 0)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / is_counted.sum().clamp(min=1)}[reduction]


def compute_attention(q, k, v, visible, scale, dropout_factors=1, softcap=None, bias=0, sinks=None):
    """Takes `visible` [B,1,N,M] and `bias` [H,N,M]. A sink is one more column of scores, which has no value."""
    k, v = (x.repeat_interleave(q.shape[1] // max(x.shape[1], 1), 1) for x in (k, v))
    scores = q @ k.mT * (max(q.shape[3], 1) ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = (scores + bias).masked_fill(~visible, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*q.shape[:3], 1)], 3)
    return (compute_softmax(scores)[..., : k.shape[2]].to(v.dtype) * dropout_factors) @ v


def window_attention(
    q,
    k,
    v,
    radius,
    *,
    causal=False,
    key_mask=None,
    global_mask=None,
    scale=None,
    cu_seqlens=None,
    relative_bias=None,
    softcap=None,
    sinks=None,
    mask_queries=True,
    dropout_factors=1,
):
    """Builds the [M,M] mask and bias of the whole sequence, and keeps the rows of the last N positions."""
    length, first_query = k.shape[2], k.shape[2] - q.shape[2]
    limits = radius if isinstance(radius, tuple | list) else (radius, radius)
    left, right = (length if limit is None else min(limit, length) for limit in limits)
    visible = torch.ones(len(q), 1, length, length, dtype=torch.bool, device=q.device).tril(right).triu(-left)
    if global_mask is not None:
        visible = visible | global_mask.bool()[:, None, :, None] | global_mask.bool()[:, None, None, :]
    if key_mask is not None:
        visible = visible & key_mask.bool()[:, None, None, :]
    if key_mask is not None and mask_queries:
        visible = visible & key_mask.bool()[:, None, :, None]
    if cu_seqlens is not None:
        visible = visible & torch.block_diag(*(visible.new_ones(n, n) for n in cu_seqlens.diff().tolist()))
    visible, bias = (visible.tril() if causal else visible)[:, :, first_query:], 0
    if relative_bias is not None:
        positions, max_distance = torch.arange(length, device=q.device), relative_bias.shape[1] // 2
        distances = positions - positions[first_query:, None]
        bias = relative_bias[:, distances.clamp(-max_distance, max_distance) + max_distance]
    return compute_attention(q, k, v, visible, scale, dropout_factors, softcap, bias, sinks)


def segment_attention(q, k, v, *, key_mask=None, query_mask=None, scale=None, dropout_factors=1):
    visible = torch.ones(len(q), 1, q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    if key_mask is not None:
        visible = visible & key_mask[:, None, None, :]
    if query_mask is not None:
        visible = visible & query_mask[:, None, :, None]
    return compute_attention(q, k, v, visible, scale, dropout_factors)


def segment_pool(tokens, kernel_size, stride, *, importance=None, mask=None):
    def count_segments(n):
        return math.ceil(max(n - kernel_size, 0) / stride) + 1 if n else 0

    rows, length, _ = tokens.shape
    mask = tokens.new_ones(rows, length, dtype=torch.bool) if mask is None else mask
    valid_positions = [[n for n, is_valid in enumerate(row) if is_valid] for row in mask.tolist()]
    spans = [(row[0], row[-1] + 1) if row else (0, 0) for row in valid_positions]
    segments, positions = (torch.arange(size, device=tokens.device) for size in (count_segments(length), length))
    starts = segments.new_tensor([start for start, _ in spans])[:, None, None]
    offsets = positions - starts - segments[:, None] * stride
    exists = segments < segments.new_tensor([count_segments(end - start) for start, end in spans])[:, None]
    inside = (offsets >= 0) & (offsets < kernel_size) & mask[:, None] & exists[..., None]
    scores = (tokens.new_zeros(rows, length) if importance is None else importance)[:, None].where(inside, -math.inf)
    return compute_softmax(scores) @ tokens, (scores > -math.inf).any(2)


def indexed_attention(q, k, v, index, scale=None, bias=None):
    out = torch.zeros_like(q)
    for row, keys in enumerate(repeat_for_beams(index, len(q))):
        keys, offsets = keys[keys >= 0], 0 if bias is None else bias.T[keys >= 0].to(q.dtype)
        scores = (q[row] * k[keys]).sum(2) * (max(q.shape[2], 1) ** -0.5 if scale is None else scale)
        out[row] = ((scores + offsets).softmax(0)[..., None] * v[keys]).sum(0)
    return out


def continuations(log_probs, beam_scores, histories, banned_ids, no_repeat_ngram_size):
    """[B,K*X]: the score of each beam with each token, of which a decode step returns the best."""
    (sources, count), size, n = beam_scores.shape, log_probs.shape[2], no_repeat_ngram_size
    totals = log_probs[:, 0] + beam_scores.reshape(-1, 1)
    for row, history in zip(totals, histories.flatten(0, 1).tolist(), strict=True):
        ngrams = [history[i : i + n] for i in range(len(history) - n + 1) if n]
        banned = [ngram[-1] for ngram in ngrams if ngram[:-1] == history[len(history) - n + 1 :]]
        banned += [] if banned_ids is None else banned_ids.tolist()
        row[[token for token in banned if 0 <= token < size]] = -math.inf
    return totals.view(sources, count * size)


def lstm(inputs, weight, bias, hidden, cell, mask, *, gru=False):
    (rows, length, _), results = inputs.shape, []
    mask = inputs.new_ones(rows, length, dtype=torch.bool) if mask is None else mask
    for direction, (h, c) in enumerate(zip(hidden, cell, strict=True)):
        outputs = h.new_zeros(rows, length, h.shape[1])
        for t in range(length)[:: -1 if direction else 1]:
            gates = F.linear(torch.cat([inputs[:, t], h], 1), weight[direction], bias[direction]).chunk(4, 1)
            if gru:
                new_h = new_c = torch.lerp((gates[2] + gates[0].sigmoid() * gates[3]).tanh(), h, gates[1].sigmoid())
            else:
                new_c = gates[1].sigmoid() * c + gates[0].sigmoid() * gates[2].tanh()
                new_h = gates[3].sigmoid() * new_c.tanh()
            is_valid = mask[:, t, None]
            h, c, outputs[:, t] = new_h.where(is_valid, h), new_c.where(is_valid, c), new_h * is_valid
        results.append((outputs, h, c))
    outputs, hidden, cell = zip(*results, strict=True)
    return torch.cat(outputs, 2), torch.stack(hidden), torch.stack(cell)
