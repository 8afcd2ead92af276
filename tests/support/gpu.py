"""Sizes and dtypes for tests marked `needs_gpu`. `make gpu-check ARGS=--rehearse` is their dry run on the CPU."""

import torch

HAS_GPU = torch.cuda.is_available()
HALF_DTYPE = torch.bfloat16 if HAS_GPU else torch.float16  # Triton's interpreter has no bfloat16 arithmetic
DRY_RUN_SIZES = {"B": 2, "K": 2, "T": 3, "S": 20, "V": 200, "H": 1, "N": 70, "M": 9, "L": 20, "P": 40}


def clamp_sizes_for_dry_run(sizes):
    """Returns `sizes` unchanged on a GPU. A dry run clamps all but the widths, which select launch configurations."""
    return sizes if HAS_GPU else sizes | {k: min(sizes[k], limit) for k, limit in DRY_RUN_SIZES.items() if k in sizes}
