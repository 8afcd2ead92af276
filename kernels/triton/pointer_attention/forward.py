"""The pointer attention forward pass: the scores, then a scan over steps that computes the attention and coverage."""

import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.triton.launch import ceil_div, launch_kernel
from summ_ops.kernels.triton.numerics import INF, compute_tanh, get_safe_max, get_safe_sum, init_exp_sum, update_exp_sum
from summ_ops.kernels.triton.plans import cache_launch_plan
from summ_ops.kernels.triton.pointer_attention.batched_gemm import group_rows_by_source, run_batched_gemm
from summ_ops.kernels.triton.tuning import get_tuned_config
from summ_ops.kernels.triton.views import get_program_id, get_valid_mask, load_float, make_view

# BLOCK_A keeps each position's reduction within one warp. BLOCK_A and BLOCK_S are below the thread count; otherwise
# Triton would pass the vectors through shared memory in every iteration.
_SCORES_CONFIG = {"BLOCK_S": 32, "BLOCK_A": 64, "num_warps": 4}
_SCAN_CONFIG = {"BLOCK": 512, "BLOCK_S": 0, "BLOCK_A": 0, "num_warps": 8}
_FUSED_SCAN_CONFIG = {"BLOCK": 512, "BLOCK_S": 64, "num_warps": 16, "maxnreg": 128}


@cache_launch_plan
def pointer_forward(
    query: Tensor,
    keys: Tensor,
    values: Tensor | None,
    score_weight: Tensor,
    coverage_weight: Tensor | None,
    coverage: Tensor | None,
    source_mask: Tensor | None,
    context: Tensor | None,
    attention: Tensor,
    scores: Tensor,
    final_coverage: Tensor,
    coverage_loss: Tensor,
    saved_activations: Tensor | None,
) -> None:
    row_count, steps, width = query.shape
    source_count, length, _ = keys.shape
    if row_count == 0:
        return
    # `weights` holds a step's float32 scores until the scan replaces them with its attention.
    if saved_activations is None:
        weights, coverages, slopes = final_coverage.new_empty(scores.shape), None, None
    else:
        weights, coverages, slopes = saved_activations.unbind()
    scoring = make_view(query), make_view(keys), make_view(score_weight), make_view(coverage_weight)
    sizes = row_count // source_count, steps, length, width
    arguments = make_view(coverage), make_view(source_mask), weights, slopes, *sizes

    outputs = attention, scores, final_coverage, coverage_loss, coverages
    if coverage_weight is not None and steps > 1:  # each step's scores depend on the previous attention
        block_a = 128 if width % 128 == 0 else 64
        config = _FUSED_SCAN_CONFIG | {"BLOCK_A": block_a} | get_tuned_config("scan", keys.dtype, block_a)
        launch_kernel(_scan_pointer_steps, row_count, *scoring, *arguments, *outputs, **config)
    else:
        config = _SCORES_CONFIG | get_tuned_config("score_tiles", keys.dtype)
        program_count = row_count * steps * ceil_div(length, config["BLOCK_S"])
        launch_kernel(_compute_pointer_scores, program_count, *scoring, *arguments, **config)
        launch_kernel(_scan_pointer_steps, row_count, None, None, None, None, *arguments, *outputs, **_SCAN_CONFIG)
    if values is not None and context is not None:
        run_batched_gemm(group_rows_by_source(attention, source_count), values, context, inner_mask=source_mask)


@triton.jit
def compute_scores(
    scoring, coverage, source, row, step, positions, length, width, BLOCK_A, STAGES: tl.constexpr = None
):
    """Returns one step's scores at `positions`, and their slopes `d score / d coverage`. The caller masks padding."""
    query, keys, score_weight, coverage_weight = scoring
    scores = tl.full((positions.shape[0], BLOCK_A), 0.0, tl.float32)
    slopes = tl.full((positions.shape[0], BLOCK_A), 0.0, tl.float32)
    clamped = tl.minimum(positions, length - 1)[:, None]  # cheaper than a mask
    for start in tl.range(0, width, BLOCK_A, num_stages=STAGES):
        a = start + tl.arange(0, BLOCK_A)[None, :]
        in_bounds = a < width
        total = load_float(keys, (source, clamped, a), in_bounds) + load_float(query, (row, step, a), in_bounds)
        score_scale = load_float(score_weight, (a,), in_bounds)
        if coverage_weight is not None:
            coverage_scale = load_float(coverage_weight, (a,), in_bounds)
            total += coverage[:, None] * coverage_scale
        hidden = compute_tanh(total, keys[0].dtype.element_ty)
        scores += hidden * score_scale
        if coverage_weight is not None:
            slopes += (1 - hidden * hidden) * (score_scale * coverage_scale)
    return tl.sum(scores, 1), tl.sum(slopes, 1)


@triton.jit
def normalize_scores(scores, row_max, row_sum):
    """Returns the softmax weights, given the row's maximum score and sum of exponentials."""
    return tl.where(scores == -INF, 0.0, tl.exp(scores - get_safe_max(row_max)) / get_safe_sum(row_sum))


@triton.jit
def store_scores(weights, slopes, offsets, scores, slope, valid, in_bounds):
    tl.store(weights + offsets, tl.where(valid, scores, -INF), in_bounds)
    if slopes is not None:
        tl.store(slopes + offsets, tl.where(valid, slope, 0.0), in_bounds)


@triton.jit(do_not_specialize=["beam_count", "steps", "length"])
def _compute_pointer_scores(
    query,
    keys,
    score_weight,
    coverage_weight,
    coverage,
    source_mask,
    weights,
    slopes,
    beam_count,
    steps,
    length,
    width,
    BLOCK_S: tl.constexpr,
    BLOCK_A: tl.constexpr,
):
    """Each program scores BLOCK_S positions of one step. The steps must be independent."""
    tile, tile_count = get_program_id(), tl.cdiv(length, BLOCK_S)
    row, step = tile // tile_count // steps, tile // tile_count % steps
    source, positions = row // beam_count, tile % tile_count * BLOCK_S + tl.arange(0, BLOCK_S)
    in_bounds = positions < length
    step_coverage = load_float(coverage, (row, positions), in_bounds)
    valid = get_valid_mask(source_mask, source, positions, length)
    scoring = query, keys, score_weight, coverage_weight
    scores, slope = compute_scores(scoring, step_coverage, source, row, step, positions, length, width, BLOCK_A)
    store_scores(weights, slopes, (row * steps + step) * length + positions, scores, slope, valid, in_bounds)


@triton.jit(do_not_specialize=["beam_count", "steps", "length"])
def _scan_pointer_steps(
    query,
    keys,
    score_weight,
    coverage_weight,
    coverage,
    source_mask,
    weights,
    slopes,
    beam_count,
    steps,
    length,
    width,
    attention,
    scores,
    final_coverage,
    coverage_loss,
    coverages,
    BLOCK: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_A: tl.constexpr,
):
    """Each program scans one row. It computes the scores if `query` is given, and otherwise reads them from `weights`.

    The running coverage is kept in `final_coverage`, so S is unbounded. Threads exchange data through that buffer and
    `weights`, so a barrier follows every store that is read back and every load whose address is then overwritten.
    """
    row = get_program_id()
    source, running = row // beam_count, final_coverage + row * length
    for start in range(0, length, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        initial = load_float(coverage, (row, positions), get_valid_mask(source_mask, source, positions, length))
        tl.store(running + positions, initial, positions < length)

    for step in tl.range(steps, disable_licm=True):  # hoisted addresses would use the scores' registers
        base = (row * steps + step) * length
        tl.debug_barrier()
        if query is not None:
            for start in range(0, length, BLOCK_S):
                block = start + tl.arange(0, BLOCK_S)
                block_coverage = tl.load(running + block, block < length, 0.0)
                scoring = query, keys, score_weight, coverage_weight
                block_scores, slope = compute_scores(
                    scoring, block_coverage, source, row, step, block, length, width, BLOCK_A
                )
                valid = get_valid_mask(source_mask, source, block, length)
                store_scores(weights, slopes, base + block, block_scores, slope, valid, block < length)
            tl.debug_barrier()

        row_max, row_sum = init_exp_sum()
        for start in range(0, length, BLOCK):
            positions = start + tl.arange(0, BLOCK)
            step_scores = tl.load(weights + base + positions, positions < length, -INF)
            row_max, row_sum = update_exp_sum(row_max, row_sum, step_scores, 1.0)

        overlap = tl.full((BLOCK,), 0.0, tl.float32)
        for start in range(0, length, BLOCK):
            positions = start + tl.arange(0, BLOCK)
            offsets, in_bounds = base + positions, positions < length
            step_scores = tl.load(weights + offsets, in_bounds, -INF)
            step_coverage = tl.load(running + positions, in_bounds, 0.0)
            tl.debug_barrier()
            weight = normalize_scores(step_scores, row_max, row_sum)
            overlap += tl.minimum(weight, step_coverage, propagate_nan=tl.PropagateNan.ALL)
            tl.store(scores + offsets, step_scores, in_bounds)
            tl.store(attention + offsets, weight, in_bounds)
            tl.store(running + positions, step_coverage + weight, in_bounds)
            if coverages is not None:
                tl.store(weights + offsets, weight, in_bounds)
                tl.store(coverages + offsets, step_coverage, in_bounds)
        tl.store(coverage_loss + row * steps + step, tl.sum(overlap, 0))
