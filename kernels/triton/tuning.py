"""Launch configurations that `make gpu-tune` measured to be faster than the defaults beside each kernel."""

import json
from pathlib import Path

import torch

from summ_ops.kernels.triton.launch import get_compute_capability

PATH = Path(__file__).with_name("tuning.json")
# Keyed by compute capability, such as "90", and then by `format_entry_name`.
TABLE: dict[str, dict[str, dict[str, int]]] = json.loads(PATH.read_text(encoding="utf-8"))


def format_entry_name(kernel_name: str, dtype: torch.dtype, width: int) -> str:
    """Returns a key of tuning.json. `width` selects among a kernel's defaults, and is 0 if it has only one."""
    return f"{kernel_name} {8 * dtype.itemsize}-bit {width}"


def get_tuned_config(kernel_name: str, dtype: torch.dtype, width: int = 0) -> dict[str, int]:
    """Returns the options that override a kernel's defaults on the current device."""
    entries = TABLE.get(str(get_compute_capability())) if TABLE else None
    return {} if entries is None else entries.get(format_entry_name(kernel_name, dtype, width), {})
