"""Maps programs to outer tiles and iterates over inner tiles. Visibility is symmetric between queries and keys.

The window, causality, packed sequences and padding all reduce to one interval of slots for each outer position. Both
ends of that interval never decrease with the position, so a tile's first and last positions bound all of them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from summ_ops.kernels.triton.attention.position_index import get_position, get_rank, is_selected

_NO_LIMIT = tl.constexpr(2**30)


class Tile(NamedTuple):
    """A program's outer tile. No reduction crosses its positions, so invalid ones may compute arbitrary values."""

    row: tl.tensor
    head: tl.tensor
    split: tl.tensor  # which part of the window this program visits
    split_count: tl.tensor
    is_global: tl.tensor
    is_empty: tl.tensor  # true for a global tile past the last global token
    has_valid: tl.tensor
    first: tl.tensor  # the least and greatest positions in range
    last: tl.tensor
    positions: tl.tensor
    origin: tl.tensor  # `positions` is `origin + offsets`; see `get_row_pointers`
    offsets: tl.tensor
    store_mask: tl.tensor  # the positions whose results this program writes
    valid: tl.tensor  # `store_mask` without padding


class Window(NamedTuple):
    """Outer position p sees the inner positions from `p + shift - before` to `p + shift + after`."""

    length: tl.tensor  # of the inner sequence
    shift: tl.tensor
    before: tl.tensor
    after: tl.tensor


class InnerTile(NamedTuple):
    positions: tl.tensor
    origin: tl.tensor  # as in `Tile`
    offsets: tl.tensor
    mask: tl.tensor  # the positions in range
    count: tl.tensor  # their number
    first: tl.tensor  # the least and greatest positions in range
    last: tl.tensor
    is_edge: tl.tensor  # false if every pair of positions is visible
    slot: tl.tensor  # the first
    visible_slots: tuple  # an interval for each outer position, optionally followed by one to exclude
    shift: tl.tensor  # as in `Window`


@triton.jit
def locate_outer_tile(indices, head_count, length, split_count, BLOCK_OUTER: tl.constexpr):
    """Locates this program's tile. Global tokens get separate tiles, which run longest and so are scheduled first."""
    tile_id, is_global = tl.program_id(0), tl.full((), False, tl.int1)
    if indices.global_tokens is not None:
        half = tl.num_programs(0) // 2
        tile_id, is_global = tile_id % half, tile_id < half
    tile_count = tl.cdiv(length, BLOCK_OUTER)
    split_count = tl.full((), 1, tl.int32) if split_count is None else split_count
    first, tile_id = tile_id % tile_count * BLOCK_OUTER, tile_id // tile_count
    split, tile_id = tile_id % split_count, tile_id // split_count
    row, head = (tile_id // head_count).to(tl.int64), (tile_id % head_count).to(tl.int64)
    positions, last = first + tl.arange(0, BLOCK_OUTER), tl.minimum(first + BLOCK_OUTER, length) - 1
    origin, offsets, store_mask, is_empty = first, tl.arange(0, BLOCK_OUTER), positions < length, is_global
    if indices.global_tokens is not None:
        index = indices.global_tokens
        count = tl.where(is_global, get_rank(index, row, length, length), 0)
        in_list, has_global = positions < count, first < count
        is_local = store_mask & ~is_selected(index, row, length, positions, store_mask)
        store_mask, is_empty = tl.where(is_global, in_list, is_local), is_global & ~has_global
        positions = tl.where(is_global, get_position(index, row, length, positions, in_list), positions)
        origin, offsets = tl.full((), 0, tl.int32), positions.to(tl.int64)
        last = tl.where(is_global, get_position(index, row, length, tl.minimum(last, count - 1), has_global), last)
        first = tl.where(is_global, get_position(index, row, length, first, has_global), first)
    valid = is_selected(indices.valid, row, length, positions, store_mask)
    has_valid = get_rank(indices.valid, row, length, last + 1) > get_rank(indices.valid, row, length, first)
    return Tile(
        row,
        head,
        split,
        split_count,
        is_global,
        is_empty,
        has_valid,
        first,
        last,
        positions,
        origin,
        offsets,
        store_mask,
        valid,
    )


@triton.jit
def _find_visible_slots(problem, index, row, positions, window, KEYS_OUTER: tl.constexpr):
    """Returns the start and end of the slots in `index` that each of the outer `positions` sees."""
    center = positions + window.shift
    start, end = center - window.before, tl.minimum(center + window.after, window.length - 1) + 1
    if problem.CAUSAL and KEYS_OUTER:
        start = center
    if problem.CAUSAL and not KEYS_OUTER:
        end = center + 1
    if problem.sequence_bounds is not None:
        bounds = problem.sequence_bounds + 2 * positions
        start, end = tl.maximum(start, tl.load(bounds)), tl.minimum(end, tl.load(bounds + 1))
    return get_rank(index, row, window.length, start), get_rank(index, row, window.length, end)


@triton.jit
def _locate_inner_tile(index, row, window, slot, end, is_edge, visible_slots, BLOCK_INNER: tl.constexpr):
    slots, count = slot + tl.arange(0, BLOCK_INNER), tl.minimum(end - slot, BLOCK_INNER)
    positions = get_position(index, row, window.length, slots, slots < end)
    first = get_position(index, row, window.length, slot, slot < end)
    last = get_position(index, row, window.length, slot + count - 1, slot < end)
    origin, offsets = slot, tl.arange(0, BLOCK_INNER)
    if index is not None:
        origin, offsets = tl.full((), 0, tl.int32), positions.to(tl.int64)
    return InnerTile(
        positions,
        origin,
        offsets,
        tl.arange(0, BLOCK_INNER) < count,
        count,
        first,
        last,
        is_edge,
        slot,
        visible_slots,
        window.shift,
    )


@triton.jit
def visit_inner_tiles(
    STEP: tl.constexpr, state, operands, problem, tile, window, BLOCK_INNER: tl.constexpr, KEYS_OUTER: tl.constexpr
):
    """Folds `STEP(state, problem, tile, inner_tile, *operands)` over the inner tiles that `tile` sees.

    Only valid positions are visited, so padding is never loaded.
    """
    indices, row = problem.queries if KEYS_OUTER else problem.keys, tile.row
    positions, unlimited = (
        tl.minimum(tile.positions, tile.last),
        Window(window.length, window.shift, _NO_LIMIT, _NO_LIMIT),
    )
    before, after = (
        tl.where(tile.is_global, _NO_LIMIT, window.before),
        tl.where(tile.is_global, _NO_LIMIT, window.after),
    )
    window = Window(window.length, window.shift, before, after)
    visible_slots = _find_visible_slots(problem, indices.valid, row, positions, window, KEYS_OUTER)
    start, interior_end = _find_visible_slots(problem, indices.valid, row, tile.first, window, KEYS_OUTER)
    interior_start, end = _find_visible_slots(problem, indices.valid, row, tile.last, window, KEYS_OUTER)
    size = tl.where(tile.has_valid, tl.maximum(end - start, 0), 0)
    split_size = tl.cdiv(tl.cdiv(size, tile.split_count), BLOCK_INNER) * BLOCK_INNER
    start += tl.minimum(tile.split * split_size, size)
    end = start + tl.minimum(split_size, end - start)
    # One loop with a branch around the mask, because a second loop would have to fill its load pipeline again.
    for slot in tl.range(start, end, BLOCK_INNER):
        is_edge = (slot < interior_start) | (slot + BLOCK_INNER > interior_end)
        inner = _locate_inner_tile(indices.valid, row, window, slot, end, is_edge, visible_slots, BLOCK_INNER)
        state = STEP(state, problem, tile, inner, *operands)

    if indices.global_tokens is not None:  # those outside the window
        index = indices.global_tokens
        reachable = _find_visible_slots(problem, index, row, positions, unlimited, KEYS_OUTER)
        visited = _find_visible_slots(problem, index, row, positions, window, KEYS_OUTER)
        global_slots = reachable[0], reachable[1], visited[0], visited[1]
        start = _find_visible_slots(problem, index, row, tile.first, unlimited, KEYS_OUTER)[0]
        end = _find_visible_slots(problem, index, row, tile.last, unlimited, KEYS_OUTER)[1]
        end = tl.where(tile.has_valid & ~tile.is_global & (tile.split == 0), end, start)
        for slot in tl.range(start, end, BLOCK_INNER, num_stages=1):
            inner = _locate_inner_tile(index, row, window, slot, end, slot < end, global_slots, BLOCK_INNER)
            state = STEP(state, problem, tile, inner, *operands)
    return state


@triton.jit
def _is_in_interval(inner, start, end):
    """One unsigned comparison tests both ends."""
    columns = tl.arange(0, inner.positions.shape[0])[None, :]
    return (columns + (inner.slot - start)[:, None]).to(tl.uint32) < tl.maximum(end - start, 0).to(tl.uint32)[:, None]


@triton.jit
def get_visibility(inner):
    """Returns which pairs attend, as [BLOCK_OUTER,BLOCK_INNER]."""
    visible = _is_in_interval(inner, inner.visible_slots[0], inner.visible_slots[1])
    if len(inner.visible_slots) == 4:
        visible &= ~_is_in_interval(inner, inner.visible_slots[2], inner.visible_slots[3])
    return visible
