"""PyTorch baselines for the options of `window_attention`. Each takes that op's arguments, with a pair as `radius`."""

import math

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def compute_sequence_ids(length, key_mask, cu_seqlens, device):
    """Returns [B or 1, N]: the packed sequence of each position, or -1 for padding."""
    positions = torch.arange(length, device=device)[None]
    ids = 0 * positions if cu_seqlens is None else torch.bucketize(positions, cu_seqlens.to(positions), right=True)
    return ids if key_mask is None else ids.where(key_mask.to(device), -1)


def look_up_bias(relative_bias, head, distance):
    max_distance = relative_bias.shape[1] // 2
    return relative_bias[head, distance.clamp(-max_distance, max_distance) + max_distance]


def run_blocked_attention(q, k, v, radius, key_mask, cu_seqlens=None, relative_bias=None, softcap=None, sinks=None):
    """One `scaled_dot_product_attention` (SDPA) over blocks of queries, each with the keys in its window.

    A group's heads are rows of one block, so no key is repeated. A sink is one more key, which is zero and has the sink
    as its additive mask. SDPA has no softcap, so that option uses matrix products.
    """
    (B, H, N, D), Hk = q.shape, k.shape[1]
    block_size, group_size = min(max(sum(radius) // 4, 32), N), H // Hk
    padding = -N % block_size
    left, right = (min(side, N + padding - block_size) for side in radius)
    span, key_padding = left + block_size + right, (left, right + padding)
    q = F.pad(q, (0, 0, 0, padding)) if padding else q
    q = q.reshape(B * Hk, group_size, -1, block_size, D).transpose(1, 2).flatten(2, 3)
    k, v = (F.pad(x, (0, 0, *key_padding)).flatten(0, 1).unfold(1, span, block_size).mT for x in (k, v))

    ids = compute_sequence_ids(N, key_mask, cu_seqlens, q.device)
    key_ids = F.pad(ids if len(ids) == 1 else ids.repeat_interleave(Hk, 0), key_padding, value=-1)
    key_ids = key_ids.unfold(1, span, block_size)
    query_offsets = torch.arange(block_size, device=q.device).repeat(group_size)
    distance = torch.arange(-left, block_size + right, device=q.device) - query_offsets[:, None]
    in_sequence = key_ids[..., left + query_offsets, None] == key_ids[:, :, None]  # padding is zeroed below
    visible = in_sequence & (distance >= -radius[0]) & (distance <= radius[1])  # [B*Hk or 1,blocks,rows,span]
    heads = torch.arange(H, device=q.device).repeat_interleave(block_size).view(Hk, 1, -1, 1).repeat(B, 1, 1, 1)
    mask = (q.new_zeros(()) if relative_bias is None else look_up_bias(relative_bias, heads, distance)).where(
        visible, -math.inf
    )
    if sinks is not None:
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        mask = torch.cat([x.expand(*q.shape[:3], -1) for x in (mask, sinks[heads])], 3)

    if softcap is None:
        output = F.scaled_dot_product_attention(q, k, v, mask)
    else:
        output = (softcap * torch.tanh(q * (D**-0.5 / softcap) @ k.mT) + mask).softmax(-1) @ v
    output = output.unflatten(2, (group_size, block_size)).transpose(1, 2).reshape(B, H, -1, D)[:, :, :N]
    return output if key_mask is None else output * key_mask[:, None, :, None]


def run_decoding_attention(q, k, v, radius, key_mask):
    """SDPA of one query position over the keys in its window, with a group's heads as query rows."""
    window = slice(-radius[0] - 1, None)
    mask = None if key_mask is None else key_mask[:, None, None, window]
    rows = q.view(*k.shape[:2], -1, q.shape[3])
    return F.scaled_dot_product_attention(rows, k[:, :, window], v[:, :, window], mask).view(q.shape)


def create_flex_baseline(compile, q, k, radius, key_mask, cu_seqlens=None, sinks=None, **_):
    """Takes example arguments, from which the block mask is built outside the timing. A sink is one more key."""
    (B, H, query_count, _), (_, Hk, N, _), (left, right) = q.shape, k.shape, radius
    ids = F.pad(compute_sequence_ids(N, key_mask, cu_seqlens, q.device).expand(B, -1), (0, 1))
    has_ids, has_sinks, offset = key_mask is not None or cu_seqlens is not None, sinks is not None, N - query_count

    def is_visible(b, h, i, j):
        visible = (j >= i + offset - left) & (j <= i + offset + right)
        if has_ids:
            visible = visible & (ids[b, i + offset] == ids[b, j]) & (ids[b, j] >= 0)
        return visible | (j == N) if has_sinks else visible

    batch_size = None if key_mask is None else B
    block_mask = create_block_mask(is_visible, batch_size, None, query_count, N + has_sinks, device=q.device)

    @compile
    def attend(q, k, v, relative_bias, softcap, sinks):
        def modify_score(score, b, h, i, j):
            if softcap is not None:
                score = softcap * torch.tanh(score / softcap)
            if relative_bias is not None:
                score = score + look_up_bias(relative_bias, h, j - i - offset)
            return torch.where(j == N, sinks[h], score) if has_sinks else score

        if has_sinks:
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        return flex_attention(q, k, v, modify_score, block_mask, enable_gqa=Hk != H)

    def run_baseline(q, k, v, relative_bias=None, softcap=None, sinks=None, **_):
        arguments = q, k, v, relative_bias, softcap, sinks
        is_inference = not torch.is_grad_enabled()  # on a CPU, FlexAttention refuses inputs that require a gradient
        return attend(*(x.detach() if is_inference and torch.is_tensor(x) else x for x in arguments))

    return run_baseline
