"""The three vocabulary GEMMs. Each skips ignored rows and makes one pass over the chunk's exponentials."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from summ_ops.kernels.triton.copy_loss.workspace import (
    TILE,
    Chunk,
    Packing,
    Workspace,
    compute_cap_slope,
    count_valid_slots,
)
from summ_ops.kernels.triton.launch import ceil_div, get_dot_precision, is_hopper, launch_kernel
from summ_ops.kernels.triton.numerics import INF, compute_exp, compute_tanh, create_accumulator, get_safe_max
from summ_ops.kernels.triton.tuning import get_tuned_config
from summ_ops.kernels.triton.views import get_pointers, get_program_id, load_float, make_view

_SM_COUNT = 132  # of an H100; constant, so that every GPU sums in the same order
_MIN_TILES_PER_SPLIT = 4
_GATHER_CONFIG = {"BLOCK_N": 8, "BLOCK_E": 128}


def _get_logit_config(dtype: torch.dtype) -> dict[str, int]:
    if dtype == torch.float32:
        return {"BLOCK_N": 64, "BLOCK_E": 32, "num_warps": 8}
    # With 4 warps, two programs share an SM, so one program's GEMM overlaps the other's exponentials.
    config = {"BLOCK_N": 128, "BLOCK_E": 64, "num_warps": 4 if is_hopper() else 8}
    return config | get_tuned_config("exponentiate", dtype)


def _get_grad_config(kernel_name: str, dtype: torch.dtype, pitch: int) -> dict[str, int]:
    """Returns the launch options for an output tile [TILE,BLOCK_E]. BLOCK_L is the step along the K dimension."""
    if dtype == torch.float32:
        return {"BLOCK_E": 64, "BLOCK_L": 32, "num_warps": 8}
    width = 256 if pitch > 128 else 128
    config = {"BLOCK_E": width if is_hopper() else 128, "BLOCK_L": 64, "num_warps": 8}
    return config | get_tuned_config(kernel_name, dtype, width)


def align_matrix(matrix: Tensor) -> Tensor:
    """Returns `matrix` contiguous and 16-byte aligned, with its width padded to a multiple of 16, copied if necessary.

    Without 16-byte loads, a GEMM is not pipelined, which costs far more than the copy.
    """
    if padding := -matrix.shape[1] % 16:
        return F.pad(matrix, (0, padding)).contiguous()
    is_aligned = matrix.is_contiguous() and matrix.data_ptr() % 16 == 0
    return matrix if is_aligned else matrix.clone(memory_format=torch.contiguous_format)


def gather_rows(packing: Packing, hidden: Tensor) -> Tensor:
    """Returns the rows of `hidden` [R,T,E] in packed order, with the layout of `align_matrix`."""
    rows, steps, width = hidden.shape
    row_count, pitch = rows * steps, ceil_div(width, 16) * 16
    packed = hidden.new_empty((row_count, pitch))
    program_count = ceil_div(row_count, _GATHER_CONFIG["BLOCK_N"]) * ceil_div(pitch, _GATHER_CONFIG["BLOCK_E"])
    arguments = packing.order, make_view(hidden), packed, row_count, steps, pitch, width
    launch_kernel(_gather_rows, program_count, *arguments, **_GATHER_CONFIG)
    return packed


def compute_logit_tiles(
    chunk: Chunk, hidden: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None
) -> None:
    """Computes the chunk's logits from the packed `hidden`, and stores each tile's statistics and exponentials."""
    config = _get_logit_config(weight.dtype)
    if chunk.workspace.slopes is not None:  # with 4 warps, the second output spills registers
        config["num_warps"] = 8
    row_blocks = ceil_div(chunk.count_slots(), TILE.value) * (TILE.value // config["BLOCK_N"])
    program_count, precision = row_blocks * chunk.workspace.tile_count, get_dot_precision(weight.dtype)
    arguments = *chunk, hidden, weight, make_view(bias), softcap, row_blocks, *weight.shape
    launch_kernel(_compute_logit_tiles, program_count, *arguments, PRECISION=precision, **config)


def allocate_hidden_partials(workspace: Workspace, weight: Tensor) -> Tensor:
    """Allocates [split_count,size,pitch] for split-K, since a chunk has too few output tiles to occupy the GPU."""
    pitch = weight.shape[1]
    config = _get_grad_config("hidden_grad", weight.dtype, pitch)
    output_tiles = workspace.size // TILE.value * ceil_div(pitch, config["BLOCK_E"])
    split_count = max(min(2 * _SM_COUNT // max(output_tiles, 1), workspace.tile_count // _MIN_TILES_PER_SPLIT), 1)
    return weight.new_empty((split_count, workspace.size, pitch), dtype=torch.float32)


def compute_hidden_grad(chunk: Chunk, weight: Tensor, partials: Tensor, grad_hidden: Tensor) -> None:
    split_count, pitch, width = partials.shape[0], weight.shape[1], grad_hidden.shape[2]
    config, slot_count = _get_grad_config("hidden_grad", weight.dtype, pitch), chunk.count_slots()
    row_blocks, split_tiles = ceil_div(slot_count, TILE.value), ceil_div(chunk.workspace.tile_count, split_count)
    program_count = split_count * row_blocks * ceil_div(pitch, config["BLOCK_E"])
    arguments = *chunk, weight, partials, row_blocks, split_tiles, *weight.shape
    launch_kernel(_compute_hidden_grad, program_count, *arguments, PRECISION=get_dot_precision(weight.dtype), **config)

    program_count = ceil_div(slot_count, _GATHER_CONFIG["BLOCK_N"]) * ceil_div(width, _GATHER_CONFIG["BLOCK_E"])
    sizes = slot_count, split_count, pitch, width
    launch_kernel(_reduce_hidden_grad, program_count, *chunk, partials, grad_hidden, *sizes, **_GATHER_CONFIG)


def compute_weight_grad(
    chunk: Chunk, hidden: Tensor, vocab_size: int, grad_weight: Tensor | None, grad_bias: Tensor | None
) -> None:
    """Writes the gradients for the first chunk and accumulates for later ones. `grad_weight` has `hidden`'s pitch."""
    pitch = 0 if grad_weight is None else hidden.shape[1]
    config = _get_grad_config("weight_grad", hidden.dtype, pitch)
    column_blocks = max(ceil_div(pitch, config["BLOCK_E"]), 1)
    program_count = chunk.workspace.tile_count * column_blocks
    arguments = *chunk, hidden, grad_weight, grad_bias, column_blocks, vocab_size, pitch
    launch_kernel(_compute_weight_grad, program_count, *arguments, PRECISION=get_dot_precision(hidden.dtype), **config)


@triton.jit(do_not_specialize=["row_count", "steps"])
def _gather_rows(order, hidden, packed, row_count, steps, pitch, width, BLOCK_N: tl.constexpr, BLOCK_E: tl.constexpr):
    column_blocks = tl.cdiv(pitch, BLOCK_E)
    slots = get_program_id() // column_blocks * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    e = get_program_id() % column_blocks * BLOCK_E + tl.arange(0, BLOCK_E)[None, :]
    rows = tl.load(order + slots, slots < row_count, 0)
    values = tl.load(get_pointers(hidden, (rows // steps, rows % steps, e)), (slots < row_count) & (e < width), 0.0)
    tl.store(packed + slots * pitch + e, values, (slots < row_count) & (e < pitch))


@triton.jit
def _load_block(matrix, first_row, rows, end_row, columns, pitch):
    """Loads rows `first_row + rows` of an aligned matrix, with zeros from `end_row` on. Only the base is 64-bit."""
    row_count = tl.minimum(end_row - first_row, rows.shape[0]).to(tl.int32)
    base = matrix + tl.cast(first_row, tl.int64) * pitch
    pointers = base + rows[:, None] * pitch + columns[None, :]
    return tl.load(pointers, (rows[:, None] < row_count) & (columns[None, :] < pitch), 0.0)


@triton.jit(do_not_specialize=["row_blocks"])
def _compute_logit_tiles(
    packing,
    workspace,
    chunk_start,
    hidden,
    weight,
    bias,
    softcap,
    row_blocks,
    vocab_size,
    pitch,
    BLOCK_N: tl.constexpr,
    BLOCK_E: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Adjacent programs share a tile of `weight`, so that it is read from DRAM once."""
    tile, first_slot = get_program_id() // row_blocks, tl.program_id(0) % row_blocks * BLOCK_N
    count = count_valid_slots(packing, workspace, chunk_start)
    if first_slot // TILE * TILE >= count:  # the gradient GEMMs load TILE rows without a mask
        return
    n, tokens = tl.arange(0, BLOCK_N), tl.arange(0, TILE)
    in_vocab = tokens[None, :] < (vocab_size - tile * TILE).to(tl.int32)
    bias_row = load_float(bias, (tile * TILE + tokens[None, :],), in_vocab)
    logits = tl.where(in_vocab, bias_row, -INF).broadcast_to(BLOCK_N, TILE)
    for start in range(0, pitch, BLOCK_E):
        e = start + tl.arange(0, BLOCK_E)
        a = _load_block(hidden, chunk_start + first_slot, n, chunk_start + count, e, pitch)
        b = _load_block(weight, tile * TILE, tokens, vocab_size, e, pitch)
        logits = tl.dot(a, b.T, logits, input_precision=PRECISION)
    if softcap is not None:  # the approximate tanh would move a logit by up to softcap * 2^-11
        logits = tl.where(in_vocab, softcap * compute_tanh(logits * (1 / softcap), tl.float32), -INF)

    slots = first_slot + n
    offsets = slots.to(tl.int64) * workspace.tile_count + tile
    if workspace.logit_sums is not None:
        tl.store(workspace.logit_sums + offsets, tl.sum(tl.where(in_vocab, logits, 0.0), 1))
    column = tl.load(packing.targets + chunk_start + slots, slots < count, -1) - tile * TILE
    target_logits = tl.sum(tl.where(column.to(tl.int32)[:, None] == tokens[None, :], logits, 0.0), 1)
    tl.store(workspace.target_logits + slots, target_logits, (column >= 0) & (column < TILE))

    maxima = tl.max(logits, 1)
    tl.store(workspace.maxima + offsets, maxima)
    exponentials = compute_exp(logits - get_safe_max(maxima)[:, None])
    tl.store(workspace.exp_sums + offsets, tl.sum(exponentials, 1))
    if workspace.exponentials is not None:
        base, entries = (tile * workspace.size + first_slot) * TILE, n[:, None] * TILE + tokens[None, :]
        if softcap is not None:
            slopes = compute_cap_slope(logits, softcap)
            exponentials *= slopes
            if workspace.slopes is not None:
                tl.store(workspace.slopes + base + entries, slopes)
        tl.store(workspace.exponentials + base + entries, exponentials)


@triton.jit
def _load_logit_grads(workspace, tile, slots, count, tokens):
    """Returns part of a tile's logit gradient divided by `grad_scale`, in the input dtype. The indices broadcast."""
    base, valid = tile * workspace.size, slots < count
    exponentials = tl.load(workspace.exponentials + base * TILE + (slots * TILE + tokens))
    grads = exponentials.to(tl.float32) * tl.load(workspace.factors + base + slots, valid, 0.0)
    if workspace.offsets is not None:
        grads += tl.load(workspace.offsets + slots, valid, 0.0)
    return grads.to(exponentials.dtype)


@triton.jit(do_not_specialize=["row_blocks", "split_tiles"])
def _compute_hidden_grad(
    packing,
    workspace,
    chunk_start,
    weight,
    partials,
    row_blocks,
    split_tiles,
    vocab_size,
    pitch,
    BLOCK_E: tl.constexpr,
    BLOCK_L: tl.constexpr,
    PRECISION: tl.constexpr,
):
    block, column_blocks = tl.program_id(0), tl.cdiv(pitch, BLOCK_E)
    split, first_slot = get_program_id() // column_blocks // row_blocks, block // column_blocks % row_blocks * TILE
    count = count_valid_slots(packing, workspace, chunk_start)
    if first_slot >= count:
        return
    slots, e = first_slot + tl.arange(0, TILE)[:, None], block % column_blocks * BLOCK_E + tl.arange(0, BLOCK_E)

    total = tl.full((TILE, BLOCK_E), 0.0, tl.float32)
    first_token, k = split * split_tiles * TILE, tl.arange(0, BLOCK_L)
    for start in range(0, tl.minimum(split_tiles * TILE, vocab_size - first_token).to(tl.int32), BLOCK_L):
        token = first_token + start
        tokens = tl.multiple_of((token % TILE).to(tl.int32), BLOCK_L) + k[None, :]
        grads = _load_logit_grads(workspace, token // TILE, slots, count, tokens)
        total = tl.dot(grads, _load_block(weight, token, k, vocab_size, e, pitch), total, input_precision=PRECISION)
    tl.store(partials + (split * workspace.size + slots) * pitch + e[None, :], total, e[None, :] < pitch)


@triton.jit(do_not_specialize=["chunk_slots", "split_count"])
def _reduce_hidden_grad(
    packing,
    workspace,
    chunk_start,
    partials,
    grad_hidden,
    chunk_slots,
    split_count,
    pitch,
    width,
    BLOCK_N: tl.constexpr,
    BLOCK_E: tl.constexpr,
):
    """Sums the split-K partials in order and scatters each slot to its original row. Ignored rows get zeros."""
    column_blocks = tl.cdiv(width, BLOCK_E)
    slots = get_program_id() // column_blocks * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    e = get_program_id() % column_blocks * BLOCK_E + tl.arange(0, BLOCK_E)[None, :]
    valid = slots < count_valid_slots(packing, workspace, chunk_start)
    total = tl.full((BLOCK_N, BLOCK_E), 0.0, tl.float32)
    for split in range(split_count):
        total += tl.load(partials + (split * workspace.size + slots) * pitch + e, valid & (e < pitch), 0.0)
    rows = tl.load(packing.order + chunk_start + slots, slots < chunk_slots, 0)
    total = tl.where(valid, total * tl.load(packing.grad_scale), 0.0)
    tl.store(grad_hidden + rows * width + e, total, (slots < chunk_slots) & (e < width))


@triton.jit(do_not_specialize=["column_blocks"])
def _compute_weight_grad(
    packing,
    workspace,
    chunk_start,
    hidden,
    grad_weight,
    grad_bias,
    column_blocks,
    vocab_size,
    pitch,
    BLOCK_E: tl.constexpr,
    BLOCK_L: tl.constexpr,
    PRECISION: tl.constexpr,
):
    tile, column_block = get_program_id() // column_blocks, tl.program_id(0) % column_blocks
    count = count_valid_slots(packing, workspace, chunk_start)
    if (count == 0) & (chunk_start > 0):
        return
    tokens, e, k = tl.arange(0, TILE), column_block * BLOCK_E + tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_L)

    # The bias gradient is a GEMM with ones. `tl.sum` would reread the gradient in a layout with bank conflicts.
    ones = tl.full((BLOCK_L, 16), 1.0, hidden.dtype.element_ty)
    total, bias_totals = create_accumulator((TILE, BLOCK_E)), create_accumulator((TILE, 16))
    for start in range(0, count, BLOCK_L):
        grads = _load_logit_grads(workspace, tile, start + k[None, :], count, tokens[:, None])
        if grad_bias is not None:
            bias_totals = tl.dot(grads, ones, bias_totals, input_precision=PRECISION)
        if grad_weight is not None:
            b = _load_block(hidden, chunk_start + start, k, chunk_start + count, e, pitch)
            total = tl.dot(grads, b, total, input_precision=PRECISION)

    token_count, grad_scale = (vocab_size - tile * TILE).to(tl.int32), tl.load(packing.grad_scale)
    if grad_bias is not None:
        bias_mask = tokens < tl.where(column_block == 0, token_count, 0)
        _store_or_add(grad_bias + tile * TILE + tokens, tl.max(bias_totals, 1) * grad_scale, bias_mask, chunk_start)
    if grad_weight is not None:
        pointers = grad_weight + tile * TILE * pitch + (tokens[:, None] * pitch + e[None, :])
        _store_or_add(pointers, total * grad_scale, (tokens[:, None] < token_count) & (e[None, :] < pitch), chunk_start)


@triton.jit
def _store_or_add(pointers, values, mask, chunk_start):
    """Each element has one writer per launch, so the sum is deterministic. The atomic only saves a load's registers."""
    if chunk_start == 0:
        tl.store(pointers, values, mask)
    else:
        tl.atomic_add(pointers, values, mask, sem="relaxed")
