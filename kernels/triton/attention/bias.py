"""The relative bias of a tile of scores, and its gradient. A distance is a key's position minus a query's."""

import triton
import triton.language as tl

from summ_ops.kernels.triton.numerics import LOG2_E, gather_floats


@triton.jit
def _get_distances(tile, inner, KEYS_OUTER: tl.constexpr):
    """Returns the distances [BLOCK_OUTER,BLOCK_INNER], and the least and greatest of those in range."""
    distances = inner.positions[None, :] - (tile.positions + inner.shift)[:, None]
    least, greatest = inner.first - (tile.last + inner.shift), inner.last - (tile.first + inner.shift)
    if KEYS_OUTER:
        distances, least, greatest = -distances, -greatest, -least
    return distances, least, greatest


@triton.jit
def add_bias(scores, problem, tile, inner, head, KEYS_OUTER: tl.constexpr):
    """Adds the bias of query head `head` to scores in base 2."""
    limit = problem.max_distance
    table = problem.bias + head * (2 * limit + 1) + limit
    distances, least, greatest = _get_distances(tile, inner, KEYS_OUTER)
    if (least >= limit) | (greatest <= -limit):
        scores += tl.load(table + tl.where(least >= limit, limit, -limit)) * LOG2_E
    else:
        scores += gather_floats(table + tl.minimum(tl.maximum(distances, -limit), limit)) * LOG2_E
    return scores


@triton.jit
def accumulate_bias_grad(end_sums, grad_scores, problem, tile, inner, grad_table, DETERMINISTIC: tl.constexpr):
    """Adds the score gradients of a tile of queries to `grad_table`, which points to the entry for distance 0.

    Those of the table's two ends are added to `end_sums` instead, which is returned. If `DETERMINISTIC`, the table is
    this program's own, and barriers order the additions to each entry.
    """
    limit = problem.max_distance
    distances, least, greatest = _get_distances(tile, inner, False)
    grad_scores = tl.where(tile.valid[:, None], grad_scores, 0.0)
    low_sum, high_sum = end_sums
    if (least <= -limit) | (greatest >= limit):
        low_sum += tl.sum(tl.where(distances <= -limit, grad_scores, 0.0), 1)
        high_sum += tl.sum(tl.where(distances >= tl.maximum(limit, 1), grad_scores, 0.0), 1)
    if (least < limit) & (greatest > -limit):
        if tile.is_global | (inner.last - inner.first >= inner.count):  # the positions have gaps
            mask = (tl.abs(distances) < limit) & tile.valid[:, None] & inner.mask[None, :]
            _add_elements(grad_table + distances, grad_scores, mask, DETERMINISTIC)
        else:
            _add_diagonals(grad_table, grad_scores, inner.first - (tile.first + inner.shift), limit, DETERMINISTIC)
    return low_sum, high_sum


@triton.jit
def store_end_sums(end_sums, grad_table, problem):
    tl.atomic_add(grad_table - problem.max_distance, tl.sum(end_sums[0], 0), sem="relaxed")
    tl.atomic_add(grad_table + problem.max_distance, tl.sum(end_sums[1], 0), sem="relaxed")


@triton.jit
def _add_diagonals(grad_table, grad_scores, corner_distance, limit, DETERMINISTIC: tl.constexpr):
    """Rotates row r left by r, which turns diagonals into columns: column c holds the diagonals c - lap * WIDTH."""
    HEIGHT: tl.constexpr = grad_scores.shape[0]
    WIDTH: tl.constexpr = grad_scores.shape[1]
    columns = tl.arange(0, WIDTH)
    sources = tl.arange(0, HEIGHT)[:, None] + columns[None, :]
    rotated = tl.gather(grad_scores, sources % WIDTH, 1)
    for lap in tl.static_range((HEIGHT + WIDTH - 2) // WIDTH + 1):
        distances = corner_distance + columns - lap * WIDTH
        sums = tl.sum(tl.where(sources // WIDTH == lap, rotated, 0.0), 0)
        tl.atomic_add(grad_table + distances, sums, tl.abs(distances) < limit, sem="relaxed")
    if DETERMINISTIC:
        tl.debug_barrier()


@triton.jit
def _add_elements(pointers, values, mask, DETERMINISTIC: tl.constexpr):
    if DETERMINISTIC:  # the addresses within a row are distinct
        rows = tl.arange(0, values.shape[0])[:, None]
        for row in range(values.shape[0]):
            tl.atomic_add(pointers, values, mask & (rows == row), sem="relaxed")
            tl.debug_barrier()
    else:
        tl.atomic_add(pointers, values, mask, sem="relaxed")
