"""The launch configuration of each kernel that runs at every step."""

from typing import Any

import torch

from summ_ops.kernels.triton.launch import get_dot_precision
from summ_ops.kernels.triton.tuning import get_tuned_config

_GEMM_CONFIG = {"BLOCK_N": 16, "BLOCK_K": 256, "num_warps": 4, "num_stages": 3, "maxnreg": 255}
_DEFAULTS = {
    "decoder_cell": _GEMM_CONFIG | {"BLOCK_E": 128, "BLOCK_TILES": 8, "num_warps": 8},
    "decoder_query": _GEMM_CONFIG,
    "decoder_scores": {"BLOCK_S": 64, "BLOCK_A": 128, "BLOCK_E": 128, "STAGES": 3, "num_warps": 16, "maxnreg": 128},
    "decoder_attention_grad": {"BLOCK_S": 64, "BLOCK_E": 128, "num_warps": 8},
    "decoder_query_grad": {"BLOCK_S": 128, "BLOCK_A": 64, "STAGES": 3, "num_warps": 16, "maxnreg": 64},
    "decoder_gates_grad": _GEMM_CONFIG,
    "decoder_inputs_grad": _GEMM_CONFIG,
}
# Without vectorized loads, each element needs an address register, so larger tiles would spill.
_UNALIGNED_LIMITS = {"BLOCK_K": 64, "BLOCK_E": 64, "BLOCK_S": 64, "BLOCK_A": 32, "BLOCK_TILES": 2}
_FLOAT32_LIMITS = {"BLOCK_K": 64}  # tf32x3 keeps two copies of each operand


def get_config(kernel_name: str, dtype: torch.dtype, widths: tuple[int, ...]) -> dict[str, Any]:
    """Returns the launch options of a kernel. `widths` holds the sizes A, E and H."""
    config: dict[str, Any] = _DEFAULTS[kernel_name] | get_tuned_config(kernel_name, dtype)
    is_aligned = all(width % 16 == 0 for width in widths)
    limits = _UNALIGNED_LIMITS if not is_aligned else _FLOAT32_LIMITS if dtype == torch.float32 else {}
    config |= {name: min(config[name], limit) for name, limit in limits.items() if name in config}
    if "BLOCK_K" in config:
        config["PRECISION"] = get_dot_precision(dtype)
    return config
