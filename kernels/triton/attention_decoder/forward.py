"""The decoder's forward pass: the LSTM cell, query and scores at each step, then all softmaxes and contexts at once.

A step's softmax is split over tiles of source positions. Each tile stores its maximum score and its sum of exponentials
in `statistics` [R,T,tiles,2], and its unnormalized term of `attention @ value_inputs` in `partial_inputs` [R,tiles,E].
The kernels that consume the softmax combine the tiles, so the reduction needs no separate launch.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.triton.attention_decoder.configs import get_config
from summ_ops.kernels.triton.attention_decoder.gemm_tiles import (
    BLOCK_R,
    count_tiles,
    get_chunk_columns,
    locate_tile,
    multiply_tile,
    split_columns,
)
from summ_ops.kernels.triton.attention_decoder.steps import (
    bind_launch,
    copy_coverage,
    get_valid_length,
    is_valid_step,
    wait_for_previous_kernel,
)
from summ_ops.kernels.triton.launch import ceil_div, launch_kernel
from summ_ops.kernels.triton.numerics import (
    INF,
    compute_exp,
    compute_tanh,
    get_safe_max,
    get_safe_sum,
    init_exp_sum,
    update_exp_sum,
)
from summ_ops.kernels.triton.plans import cache_launch_plan
from summ_ops.kernels.triton.pointer_attention.batched_gemm import group_rows_by_source, run_batched_gemm
from summ_ops.kernels.triton.pointer_attention.forward import compute_scores, normalize_scores, store_scores
from summ_ops.kernels.triton.views import get_pointers, get_program_id, get_valid_mask, load_float, make_view

_SOFTMAX_CONFIG = {"BLOCK_S": 512, "num_warps": 4}


def decoder_forward(token_inputs: Tensor, *arguments: Any) -> None:
    """Replays a plan for a single step, as in beam search. Longer loops use `bind_launch` and need no plan."""
    (_run_single_step if token_inputs.shape[1] == 1 else _run_steps)(token_inputs, *arguments)


def _run_steps(
    token_inputs: Tensor,
    hidden: Tensor,
    cell: Tensor,
    coverage: Tensor | None,
    target_lengths: Tensor | None,
    keys: Tensor,
    values: Tensor,
    value_inputs: Tensor | None,
    source_mask: Tensor | None,
    gate_weight: Tensor,
    gate_bias: Tensor,
    query_weight: Tensor,
    query_bias: Tensor,
    score_weight: Tensor,
    coverage_weight: Tensor | None,
    inputs: Tensor,
    states: Tensor,
    contexts: Tensor,
    scores: Tensor,
    coverage_loss: Tensor,
    final_coverage: Tensor,
    queries: Tensor | None,
    gates: Tensor | None,
    saved_activations: Tensor | None,
) -> None:
    (row_count, steps, input_size), (source_count, length, width) = inputs.shape, keys.shape
    if row_count == 0:
        return
    if steps == 0:
        copy_coverage(coverage, source_mask, final_coverage)
        return
    hidden_size, beam_count = hidden.shape[1], row_count // source_count
    cell_config, query_config, scores_config = (
        get_config(f"decoder_{name}", keys.dtype, (width, input_size, hidden_size))
        for name in ("cell", "query", "scores")
    )
    tile_count = ceil_div(length, scores_config["BLOCK_S"])

    allocate = final_coverage.new_empty
    # `attention` holds the float32 scores until `_compute_decoder_softmax` replaces them.
    if saved_activations is None:
        attention, coverages, slopes = allocate(scores.shape), allocate(scores.shape), None
    else:
        attention, coverages, slopes = saved_activations.unbind()
    queries = keys.new_empty((row_count, steps, width)) if queries is None else queries
    running_cell, statistics = allocate(cell.shape), allocate((row_count, steps, tile_count, 2))
    partial_inputs = allocate((row_count, tile_count, input_size)) if steps > 1 else None
    valid_steps = None if target_lengths is None else allocate((source_count, beam_count * steps))
    lengths, mask = make_view(target_lengths), make_view(source_mask)

    def bind_cell(previous_hidden: Tensor, previous_cell: Tensor, previous_partial_inputs: Tensor | None):
        weights = gate_weight.T[:input_size], gate_weight.T[input_size:], gate_bias
        return bind_launch(
            _compute_decoder_cell,
            count_tiles(row_count, max(hidden_size, 1), cell_config),
            *(lengths, token_inputs, previous_partial_inputs, statistics),
            *map(make_view, (previous_hidden, previous_cell, *weights)),
            *(inputs, states, gates, running_cell),
            *(row_count, steps, tile_count, input_size, hidden_size),
            **cell_config,
        )

    launch_cell = bind_cell(hidden[:, None], cell, None)
    launch_query = bind_launch(
        _compute_decoder_query,
        count_tiles(row_count, width, query_config),
        *(lengths, make_view(states), make_view(query_weight.T), make_view(query_bias), queries),
        *(row_count, steps, 2 * hidden_size, width),
        **query_config,
    )
    launch_scores = bind_launch(
        _compute_decoder_scores,
        row_count * tile_count,
        *(lengths, mask, *map(make_view, (queries, keys, score_weight, coverage_weight, coverage))),
        *(value_inputs if steps > 1 else None, attention, coverages, slopes, statistics, partial_inputs),
        *(beam_count, steps, length, width, input_size),
        **scores_config,
    )
    for step in range(steps):
        if step == 1:
            launch_cell = bind_cell(states[..., hidden_size:], running_cell, partial_inputs)
        launch_cell(step)
        launch_query(step)
        launch_scores(step)

    outputs = scores, coverage_loss, final_coverage, valid_steps
    sizes = steps, length, tile_count
    inputs_by_step = lengths, statistics, attention, coverages
    launch_kernel(_compute_decoder_softmax, row_count * steps, *inputs_by_step, *outputs, *sizes, **_SOFTMAX_CONFIG)
    run_batched_gemm(
        group_rows_by_source(attention, source_count), values, contexts, row_mask=valid_steps, inner_mask=source_mask
    )


_run_single_step = cache_launch_plan(_run_steps)


@triton.jit
def _combine_inputs(partial_inputs, statistics, rows, step, e, row_count, steps, tile_count, input_size, BLOCK_TILES):
    """Returns columns `e` of `attention[rows, step] @ value_inputs`, by an online softmax over the source tiles."""
    row_max = tl.full((BLOCK_R, 1), -INF, tl.float32)
    row_sum = tl.full((BLOCK_R, 1), 0.0, tl.float32)
    total = tl.full((BLOCK_R, e.shape[1]), 0.0, tl.float32)
    for start in range(0, tile_count, BLOCK_TILES):
        for index in tl.static_range(BLOCK_TILES):  # unrolled, so that the loads are in flight together
            tile = start + index
            mask = rows < tl.where(tile < tile_count, row_count, 0)
            terms = tl.load(partial_inputs + (rows * tile_count + tile) * input_size + e, mask & (e < input_size), 0.0)
            pairs = statistics + ((rows * steps + step) * tile_count + tile) * 2
            tile_max, tile_sum = tl.load(pairs, mask, -INF), tl.load(pairs + 1, mask, 0.0)
            new_max = tl.maximum(row_max, tile_max)
            scale = compute_exp(row_max - get_safe_max(new_max))
            tile_scale = compute_exp(tile_max - get_safe_max(new_max))
            row_max, row_sum = new_max, row_sum * scale + tile_sum * tile_scale
            total = total * scale + terms * tile_scale
    return total / get_safe_sum(row_sum)


@triton.jit(do_not_specialize=["step", "row_count", "steps", "tile_count"])
def _compute_decoder_cell(
    step,
    target_lengths,
    token_inputs,
    partial_inputs,
    statistics,
    previous_hidden,
    previous_cell,
    input_weight,
    hidden_weight,
    gate_bias,
    inputs,
    states,
    gates,
    running_cell,
    row_count,
    steps,
    tile_count,
    input_size,
    hidden_size,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):
    """Each program computes the four gates of BLOCK_N hidden units. All build the inputs, and the first stores them.

    At step 0, `previous_hidden` is the initial state [R,1,H]. At later steps it is the output [R,T,H], and
    `previous_cell` is the float32 buffer `running_cell` [R,H].
    """
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    rows, first_unit = locate_tile(row_count, BLOCK_N)
    units, row_steps = first_unit + tl.arange(0, BLOCK_N)[None, :], rows * steps + step
    mask, is_valid = (rows < row_count) & (units < hidden_size), is_valid_step(target_lengths, rows, step, row_count)
    columns, column_mask = get_chunk_columns(first_unit, hidden_size, 4, BLOCK_N)
    old_cell, bias = load_float(previous_cell, (rows, units), mask), load_float(gate_bias, (columns,), column_mask)

    previous = tl.maximum(step - 1, 0)
    logits = multiply_tile(
        previous_hidden, rows, previous, row_count, hidden_weight, columns, column_mask, hidden_size, BLOCK_K, PRECISION
    )
    for start in tl.range(0, input_size, BLOCK_E, num_stages=1):
        k = start + tl.arange(0, BLOCK_E)
        e = k[None, :]
        offsets, input_mask = row_steps * input_size + e, (rows < row_count) & (e < input_size)
        pointers = get_pointers(input_weight, (k[:, None], columns))
        weight = tl.load(pointers, (k[:, None] < input_size) & column_mask, 0.0)
        step_inputs = tl.load(token_inputs + offsets, input_mask, 0.0).to(tl.float32)
        if partial_inputs is not None:
            step_inputs += _combine_inputs(
                partial_inputs, statistics, rows, previous, e, row_count, steps, tile_count, input_size, BLOCK_TILES
            )
        operand = tl.where(is_valid, step_inputs, 0.0).to(weight.dtype)
        if first_unit == 0:
            tl.store(inputs + offsets, operand, input_mask)
        logits = tl.dot(operand, weight, logits, input_precision=PRECISION)

    first_logits, last_logits = split_columns(logits + bias)
    input_gate, forget_gate = split_columns(tl.sigmoid(first_logits))
    candidate_logits, output_logits = split_columns(last_logits)
    candidate, output_gate = compute_tanh(candidate_logits, tl.float32), tl.sigmoid(output_logits)
    new_cell = tl.where(is_valid, forget_gate * old_cell + input_gate * candidate, 0.0)
    new_hidden = tl.where(is_valid, output_gate * compute_tanh(new_cell, tl.float32), 0.0)

    tl.debug_barrier()  # all threads must read `previous_cell` before it is overwritten
    tl.store(running_cell + rows * hidden_size + units, new_cell, mask)
    tl.store(states + row_steps * 2 * hidden_size + units, new_cell, mask)
    tl.store(states + (row_steps * 2 + 1) * hidden_size + units, new_hidden, mask)
    if gates is not None:
        saved = input_gate, forget_gate, candidate, output_gate, old_cell
        for chunk in tl.static_range(5):
            tl.store(gates + (row_steps * 5 + chunk) * hidden_size + units, tl.where(is_valid, saved[chunk], 0.0), mask)


@triton.jit(do_not_specialize=["step", "row_count", "steps"])
def _compute_decoder_query(
    step,
    target_lengths,
    states,
    query_weight,
    query_bias,
    queries,
    row_count,
    steps,
    state_size,
    width,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):
    """Each program computes BLOCK_N columns of the queries."""
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    rows, first_column = locate_tile(row_count, BLOCK_N)
    a = first_column + tl.arange(0, BLOCK_N)[None, :]
    is_valid, bias = is_valid_step(target_lengths, rows, step, row_count), load_float(query_bias, (a,), a < width)
    query = multiply_tile(states, rows, step, row_count, query_weight, a, a < width, state_size, BLOCK_K, PRECISION)
    mask = (rows < row_count) & (a < width)
    tl.store(queries + (rows * steps + step) * width + a, tl.where(is_valid, query + bias, 0.0), mask)


@triton.jit
def _combine_statistics(statistics, row_step, tile_count):
    """Returns the maximum score and the sum of exponentials of one step of one row."""
    row_max, row_sum = init_exp_sum()
    for start in range(0, tile_count, 32):
        tiles = start + tl.arange(0, 32)
        pairs, mask = statistics + (row_step * tile_count + tiles) * 2, tiles < tile_count
        row_max, row_sum = update_exp_sum(row_max, row_sum, tl.load(pairs, mask, -INF), tl.load(pairs + 1, mask, 0.0))
    return row_max, row_sum


@triton.jit(do_not_specialize=["step", "beam_count", "steps", "length"])
def _compute_decoder_scores(
    step,
    target_lengths,
    source_mask,
    queries,
    keys,
    score_weight,
    coverage_weight,
    initial_coverage,
    value_inputs,
    scores,
    coverages,
    slopes,
    statistics,
    partial_inputs,
    beam_count,
    steps,
    length,
    width,
    input_size,
    BLOCK_S: tl.constexpr,
    BLOCK_A: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_E: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):
    """Each program scores BLOCK_S positions of a row. `coverages` [R,T,S] receives the coverage before each step."""
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    tile_count = tl.cdiv(length, BLOCK_S)
    row, tile = get_program_id() // tile_count, get_program_id() % tile_count
    source, row_step, positions = row // beam_count, row * steps + step, tile * BLOCK_S + tl.arange(0, BLOCK_S)
    offsets, in_source = row_step * length + positions, positions < length
    is_unmasked = get_valid_mask(source_mask, source, positions, length)
    is_valid = is_unmasked & (positions < get_valid_length(target_lengths, row, step, length))

    if step == 0:
        coverage = load_float(initial_coverage, (row, positions), is_unmasked)
    else:
        previous_scores = tl.load(scores + offsets - length, in_source, -INF)
        coverage = tl.load(coverages + offsets - length, in_source, 0.0)
        row_max, row_sum = _combine_statistics(statistics, row_step - 1, tile_count)
        coverage += normalize_scores(previous_scores, row_max, row_sum)
    tl.store(coverages + offsets, coverage, in_source)

    scored_width = width * tl.max(is_valid.to(tl.int32), 0)  # a fully masked tile loads no keys
    scoring = queries, keys, score_weight, coverage_weight
    tile_scores, tile_slopes = compute_scores(
        scoring, coverage, source, row, step, positions, length, scored_width, BLOCK_A, STAGES
    )
    store_scores(scores, slopes, offsets, tile_scores, tile_slopes, is_valid, in_source)
    tile_scores = tl.where(is_valid, tile_scores, -INF)
    tile_max = tl.max(tile_scores, 0)
    exponentials = tl.exp(tile_scores - get_safe_max(tile_max))
    pair = statistics + (row_step * tile_count + tile) * 2
    tl.store(pair, tile_max)
    tl.store(pair + 1, tl.sum(exponentials, 0))

    if partial_inputs is not None:
        for start in range(0, input_size, BLOCK_E):
            e = start + tl.arange(0, BLOCK_E)
            value_rows = value_inputs + (source * length + positions[:, None]) * input_size
            terms = tl.load(value_rows + e[None, :], is_valid[:, None] & (e[None, :] < input_size), 0.0)
            total = tl.sum(exponentials[:, None] * terms.to(tl.float32), 0)
            tl.store(partial_inputs + get_program_id() * input_size + e, total, e < input_size)


@triton.jit(do_not_specialize=["steps", "length", "tile_count"])
def _compute_decoder_softmax(
    target_lengths,
    statistics,
    attention,
    coverages,
    scores,
    coverage_loss,
    final_coverage,
    valid_steps,
    steps,
    length,
    tile_count,
    BLOCK_S: tl.constexpr,
):
    """Each program normalizes one step of one row in `attention`, and zeroes `coverages` if the step is padding."""
    row_step = get_program_id()
    row, step = row_step // steps, row_step % steps
    is_valid = get_valid_length(target_lengths, row, step, 1) > 0
    row_max, row_sum = _combine_statistics(statistics, row_step, tile_count)
    overlap = tl.full((BLOCK_S,), 0.0, tl.float32)
    for start in range(0, length, BLOCK_S):
        positions = start + tl.arange(0, BLOCK_S)
        offsets, in_source = row_step * length + positions, positions < length
        step_scores = tl.load(attention + offsets, in_source, -INF)
        coverage = tl.load(coverages + offsets, in_source, 0.0)
        tl.debug_barrier()
        weights = normalize_scores(step_scores, row_max, row_sum)
        overlap += tl.minimum(weights, coverage, propagate_nan=tl.PropagateNan.ALL)
        tl.store(scores + offsets, step_scores, in_source)
        tl.store(attention + offsets, weights, in_source)
        if not is_valid:
            tl.store(coverages + offsets, 0.0, in_source)
        if step == steps - 1:
            tl.store(final_coverage + row * length + positions, coverage + weights, in_source)
    tl.store(coverage_loss + row_step, tl.where(is_valid, tl.sum(overlap, 0), 0.0))
    if valid_steps is not None:
        tl.store(valid_steps + row_step, tl.where(is_valid, 1.0, 0.0))
