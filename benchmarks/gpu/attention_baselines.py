"""torch's fused attention kernels as baselines. They support only half precision on a GPU."""

import itertools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness.cases import DEVICE, GRAPH, include_on_gpu

# The memory-efficient kernel has the longest GPU time of the four, so its replay is not timed.
NAMES = include_on_gpu("cudnn", "efficient", "flash", "varlen", "cudnn" + GRAPH, "flash" + GRAPH, "varlen" + GRAPH)


def _force_sdpa_backend(backend, function):
    def run_baseline(**arguments):
        with sdpa_kernel(backend):
            return function(**arguments)

    return run_baseline


def create_fused_baselines(dtype, function, varlen_baseline, *, masked):
    """`function` calls `scaled_dot_product_attention`, whose flash kernel does not support a mask."""
    if dtype == torch.float32:
        return {}
    backends = {"cudnn": SDPBackend.CUDNN_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION}
    backends |= {} if masked else {"flash": SDPBackend.FLASH_ATTENTION}
    return {name: _force_sdpa_backend(each, function) for name, each in backends.items()} | {"varlen": varlen_baseline}


class Packing:
    """Converts between [B,H,N,D] and the [tokens,H,D] of `varlen_attn`. The indices are computed before timing."""

    def __init__(self, mask, B, N):
        lengths = [N] * B if mask is None else mask.sum(1).tolist()
        self.shape, self.max_length = (B, N), max(lengths)
        self.offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)
        self.valid_indices = None if mask is None else mask.to(DEVICE).nonzero(as_tuple=True)

    def pack_tokens(self, x):
        return x.transpose(1, 2).flatten(0, 1) if self.valid_indices is None else x.transpose(1, 2)[self.valid_indices]

    def unpack_tokens(self, x):
        if self.valid_indices is None:
            return x.unflatten(0, self.shape).transpose(1, 2)
        return x.new_zeros(*self.shape, *x.shape[1:]).index_put_(self.valid_indices, x).transpose(1, 2)


def create_varlen_baseline(query_packing, key_packing, window=(-1, -1)):
    def run_baseline(q, k, v, **_):
        from torch.nn.attention.varlen import varlen_attn

        packed = query_packing.pack_tokens(q), key_packing.pack_tokens(k), key_packing.pack_tokens(v)
        sizes = query_packing.offsets, key_packing.offsets, query_packing.max_length, key_packing.max_length
        return query_packing.unpack_tokens(varlen_attn(*packed, *sizes, window_size=window))

    return run_baseline
