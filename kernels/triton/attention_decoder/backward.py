"""The decoder's backward pass: the gradients of the attention, query, gates and inputs at each step, in reverse."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.triton.attention_decoder.configs import get_config
from summ_ops.kernels.triton.attention_decoder.gemm_tiles import (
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
from summ_ops.kernels.triton.launch import ceil_div
from summ_ops.kernels.triton.numerics import compute_tanh, get_safe_sum
from summ_ops.kernels.triton.pointer_attention.backward import compute_query_grad, compute_step_grads
from summ_ops.kernels.triton.pointer_attention.batched_gemm import group_rows_by_source, run_batched_gemm
from summ_ops.kernels.triton.views import get_program_id, get_valid_mask, load_float, make_view


def decoder_backward(
    grad_inputs: Tensor | None,
    grad_states: Tensor | None,
    grad_contexts: Tensor | None,
    grad_scores: Tensor | None,
    grad_coverage_loss: Tensor | None,
    grad_final_coverage: Tensor | None,
    target_lengths: Tensor | None,
    keys: Tensor,
    values: Tensor,
    value_inputs: Tensor,
    source_mask: Tensor | None,
    gate_weight: Tensor,
    query_weight: Tensor,
    score_weight: Tensor,
    coverage_weight: Tensor | None,
    queries: Tensor,
    gates: Tensor,
    saved_activations: Tensor,
    total_grad_inputs: Tensor,
    grad_gates: Tensor,
    grad_queries: Tensor,
    total_grad_scores: Tensor,
    grad_hidden: Tensor,
    grad_cell: Tensor,
    grad_coverage: Tensor,
) -> None:
    (row_count, steps, input_size), (source_count, length, width) = total_grad_inputs.shape, keys.shape
    if row_count == 0:
        return
    copy_coverage(grad_final_coverage, source_mask, grad_coverage)
    if steps == 0:
        grad_hidden.zero_()
        grad_cell.zero_()
        return
    hidden_size, beam_count = grad_hidden.shape[1], row_count // source_count
    attention_config, query_config, gates_config, inputs_config = (
        get_config(f"decoder_{name}_grad", keys.dtype, (width, input_size, hidden_size))
        for name in ("attention", "query", "gates", "inputs")
    )
    tile_count = ceil_div(length, attention_config["BLOCK_S"])

    context_term = None
    if grad_contexts is not None:
        context_term = total_grad_scores  # `_compute_decoder_query_grad` overwrites it step by step
        run_batched_gemm(group_rows_by_source(grad_contexts, source_count), values.mT, context_term)
    allocate = grad_coverage.new_empty
    is_float32 = keys.dtype == torch.float32
    partial_means = allocate((row_count, tile_count), dtype=torch.float64 if is_float32 else torch.float32)
    partial_sums = torch.empty_like(partial_means) if is_float32 else None
    step_grads = allocate((row_count, length)), allocate((row_count, length)), partial_means, partial_sums
    running_grad_hidden, running_grad_cell = allocate(grad_hidden.shape), allocate(grad_cell.shape)
    lengths, mask = make_view(target_lengths), make_view(source_mask)

    launches = (
        bind_launch(
            _compute_decoder_attention_grad,
            row_count * tile_count,
            *(lengths, mask, *map(make_view, (context_term, grad_scores, grad_coverage_loss))),
            *map(make_view, (saved_activations, value_inputs, total_grad_inputs)),
            *(grad_coverage, *step_grads),
            *(beam_count, steps, length, input_size),
            **attention_config,
        ),
        bind_launch(
            _compute_decoder_query_grad,
            row_count * (ceil_div(width, query_config["BLOCK_A"]) + 1),
            *(lengths, mask, *map(make_view, (saved_activations, queries, keys, score_weight, coverage_weight))),
            *(*step_grads, grad_queries, total_grad_scores, grad_coverage),
            *(row_count, beam_count, steps, length, tile_count, width),
            **query_config,
        ),
        bind_launch(
            _compute_decoder_gates_grad,
            count_tiles(row_count, hidden_size, gates_config),
            *(lengths, *map(make_view, (grad_states, grad_queries, query_weight, gates))),
            *(running_grad_hidden, running_grad_cell, grad_gates, grad_cell),
            *(row_count, steps, width, hidden_size),
            **gates_config,
        ),
        bind_launch(
            _compute_decoder_inputs_grad,
            count_tiles(row_count, input_size + hidden_size, inputs_config),
            *(lengths, *map(make_view, (grad_inputs, grad_gates, gate_weight))),
            *(total_grad_inputs, running_grad_hidden, grad_hidden),
            *(row_count, steps, input_size, hidden_size),
            **inputs_config,
        ),
    )
    for step in reversed(range(steps)):
        for launch_step in launches:
            launch_step(step)


@triton.jit(do_not_specialize=["step", "beam_count", "steps", "length"])
def _compute_decoder_attention_grad(
    step,
    target_lengths,
    source_mask,
    context_term,
    grad_scores,
    grad_coverage_loss,
    activations,
    value_inputs,
    total_grad_inputs,
    grad_coverage,
    uncentered_grads,
    direct_grad_coverage,
    partial_means,
    partial_sums,
    beam_count,
    steps,
    length,
    input_size,
    BLOCK_S: tl.constexpr,
    BLOCK_E: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):
    """Each program computes the attention gradient at BLOCK_S positions of a row.

    `uncentered_grads` [R,S] receives the score gradient without its term `-attention * mean`, where `mean` is the sum
    of the row's `partial_means` [R,tiles]. `direct_grad_coverage` [R,S] receives the coverage gradient without its term
    through this step's scores.

    The attention weights sum to 1 only within the error of the GPU's approximate division. For float32 inputs that
    error would remain where the two terms cancel, so `mean` is summed in float64 and divided by the weights' actual
    sum, whose terms are `partial_sums` [R,tiles].
    """
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    tile_count = tl.cdiv(length, BLOCK_S)
    row, positions = get_program_id() // tile_count, get_program_id() % tile_count * BLOCK_S + tl.arange(0, BLOCK_S)
    source, in_source = row // beam_count, positions < length
    valid_length = get_valid_length(target_lengths, row, step, length)
    is_valid = get_valid_mask(source_mask, source, positions, length) & (positions < valid_length)

    terms = tl.full((BLOCK_S, BLOCK_E), 0.0, tl.float32)
    for start in range(0, tl.where(step + 1 < steps, input_size, 0), BLOCK_E):
        e = start + tl.arange(0, BLOCK_E)[None, :]
        value_tile = load_float(value_inputs, (source, positions[:, None], e), in_source[:, None] & (e < input_size))
        terms += value_tile * load_float(total_grad_inputs, (row, step + 1, e), e < input_size)
    d_scores = load_float(grad_scores, (row, step, positions), is_valid)
    running_grad = grad_coverage + row * length
    attention, d_attention, d_coverage = compute_step_grads(
        context_term, None, grad_coverage_loss, activations, running_grad, row, step, positions, is_valid
    )
    d_attention += tl.where(is_valid, tl.sum(terms, 1), 0.0)
    weighted_grad = attention * d_attention
    tl.store(uncentered_grads + row * length + positions, weighted_grad + d_scores, in_source)
    tl.store(direct_grad_coverage + row * length + positions, d_coverage, in_source)
    if partial_sums is not None:
        weighted_grad = attention.to(tl.float64) * d_attention.to(tl.float64)
        tl.store(partial_sums + get_program_id(), tl.sum(attention.to(tl.float64), 0))
    tl.store(partial_means + get_program_id(), tl.sum(weighted_grad, 0))


@triton.jit
def _sum_partials(partials, row, tile_count):
    sums = tl.full((32,), 0.0, partials.dtype.element_ty)
    for start in range(0, tile_count, 32):
        tiles = start + tl.arange(0, 32)
        sums += tl.load(partials + row * tile_count + tiles, tiles < tile_count, 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _compute_score_grads(operands, row, step, positions, length):
    """Completes the softmax backward pass. The result is 0 at padding, so the loop over keys loads no mask."""
    activations, row_uncentered_grads, mean = operands
    attention = load_float(activations, (0, row, step, positions), positions < length)
    grad = tl.load(row_uncentered_grads + positions, positions < length, 0.0) - attention * mean
    return grad, grad != 0


@triton.jit(do_not_specialize=["step", "row_count", "beam_count", "steps", "length", "tile_count"])
def _compute_decoder_query_grad(
    step,
    target_lengths,
    source_mask,
    activations,
    queries,
    keys,
    score_weight,
    coverage_weight,
    uncentered_grads,
    direct_grad_coverage,
    partial_means,
    partial_sums,
    grad_queries,
    total_grad_scores,
    grad_coverage,
    row_count,
    beam_count,
    steps,
    length,
    tile_count,
    width,
    BLOCK_S: tl.constexpr,
    BLOCK_A: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):
    """Each program computes BLOCK_A columns of a row's query gradient. One more per row stores its [S] gradients."""
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    row, first_column = get_program_id() % row_count, (get_program_id() // row_count).to(tl.int32) * BLOCK_A
    source, row_step = row // beam_count, row * steps + step
    valid_length = get_valid_length(target_lengths, row, step, length)
    mean = _sum_partials(partial_means, row, tile_count)
    if partial_sums is not None:
        mean /= get_safe_sum(_sum_partials(partial_sums, row, tile_count))
    operands = activations, uncentered_grads + row * length, mean.to(tl.float32)

    if first_column < width:
        a = first_column + tl.arange(0, BLOCK_A)[None, :]
        scoring = queries, keys, score_weight, coverage_weight, activations
        grad_query = compute_query_grad(
            _compute_score_grads, operands, scoring, source, row, step, a, valid_length, width, BLOCK_S, STAGES
        )
        tl.store(grad_queries + row_step * width + a, grad_query, a < width)
    else:
        for start in range(0, length, 4 * BLOCK_S):
            positions = start + tl.arange(0, 4 * BLOCK_S)
            is_valid = get_valid_mask(source_mask, source, positions, valid_length)
            grad = tl.where(is_valid, _compute_score_grads(operands, row, step, positions, length)[0], 0.0)
            d_coverage = tl.load(direct_grad_coverage + row * length + positions, is_valid, 0.0)
            d_coverage += grad * load_float(activations, (2, row, step, positions), is_valid)
            tl.store(total_grad_scores + row_step * length + positions, grad, positions < length)
            tl.store(grad_coverage + row * length + positions, d_coverage, is_valid)


@triton.jit(do_not_specialize=["step", "row_count", "steps"])
def _compute_decoder_gates_grad(
    step,
    target_lengths,
    grad_states,
    grad_queries,
    query_weight,
    gates,
    running_grad_hidden,
    running_grad_cell,
    grad_gates,
    grad_cell,
    row_count,
    steps,
    width,
    hidden_size,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):
    """Each program backpropagates through the query projection and the LSTM cell for BLOCK_N hidden units."""
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    rows, first_unit = locate_tile(row_count, BLOCK_N)
    units = first_unit + tl.arange(0, BLOCK_N)[None, :]
    offsets, mask = rows * hidden_size + units, (rows < row_count) & (units < hidden_size)
    is_valid = is_valid_step(target_lengths, rows, step, row_count)
    input_gate = load_float(gates, (rows, step, units), mask)
    forget_gate = load_float(gates, (rows, step, hidden_size + units), mask)
    candidate = load_float(gates, (rows, step, 2 * hidden_size + units), mask)
    output_gate = load_float(gates, (rows, step, 3 * hidden_size + units), mask)
    old_cell = load_float(gates, (rows, step, 4 * hidden_size + units), mask)
    running_mask = mask & (rows < tl.where(step + 1 < steps, row_count, 0))  # the last step starts from zeros
    d_cell = tl.load(running_grad_cell + offsets, running_mask, 0.0)
    d_hidden = tl.load(running_grad_hidden + offsets, running_mask, 0.0)
    d_cell += load_float(grad_states, (rows, step, units), mask)
    d_hidden += load_float(grad_states, (rows, step, hidden_size + units), mask)

    columns, column_mask = get_chunk_columns(first_unit, hidden_size, 2, BLOCK_N)
    d_query_cell, d_query_hidden = split_columns(
        multiply_tile(
            grad_queries, rows, step, row_count, query_weight, columns, column_mask, width, BLOCK_K, PRECISION
        )
    )
    tanh_cell = compute_tanh(forget_gate * old_cell + input_gate * candidate, tl.float32)
    d_hidden += d_query_hidden
    d_cell += d_query_cell + d_hidden * output_gate * (1 - tanh_cell * tanh_cell)
    d_logits = (
        d_cell * candidate * input_gate * (1 - input_gate),
        d_cell * old_cell * forget_gate * (1 - forget_gate),
        d_cell * input_gate * (1 - candidate * candidate),
        d_hidden * tanh_cell * output_gate * (1 - output_gate),
    )
    for chunk in tl.static_range(4):
        gate_offsets = ((rows * steps + step) * 4 + chunk) * hidden_size + units
        tl.store(grad_gates + gate_offsets, tl.where(is_valid, d_logits[chunk], 0.0), mask)
    d_old_cell = tl.where(is_valid, d_cell * forget_gate, 0.0)
    tl.debug_barrier()  # all threads must read `running_grad_cell` before it is overwritten
    tl.store(running_grad_cell + offsets, d_old_cell, mask)
    if step == 0:
        tl.store(grad_cell + offsets, d_old_cell, mask)


@triton.jit(do_not_specialize=["step", "row_count", "steps"])
def _compute_decoder_inputs_grad(
    step,
    target_lengths,
    grad_inputs,
    grad_gates,
    gate_weight,
    total_grad_inputs,
    running_grad_hidden,
    grad_hidden,
    row_count,
    steps,
    input_size,
    hidden_size,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
):
    """Each program computes BLOCK_N columns of `grad_gates @ gate_weight`: E input columns, then H hidden ones."""
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    rows, first_column = locate_tile(row_count, BLOCK_N)
    columns = first_column + tl.arange(0, BLOCK_N)[None, :]
    column_mask = columns < input_size + hidden_size
    input_mask = (rows < row_count) & (columns < input_size)
    hidden_mask = (rows < row_count) & (columns >= input_size) & column_mask
    is_valid = is_valid_step(target_lengths, rows, step, row_count)
    total = load_float(grad_inputs, (rows, step, columns), input_mask)
    total += multiply_tile(
        grad_gates, rows, step, row_count, gate_weight, columns, column_mask, 4 * hidden_size, BLOCK_K, PRECISION
    )
    total = tl.where(is_valid, total, 0.0)
    tl.store(total_grad_inputs + (rows * steps + step) * input_size + columns, total, input_mask)
    hidden_offsets = rows * hidden_size + columns - input_size
    tl.store(running_grad_hidden + hidden_offsets, total, hidden_mask)
    if step == 0:
        tl.store(grad_hidden + hidden_offsets, total, hidden_mask)
