"""Routes `summ_ops.ops.linear` to the C++ kernels regardless of the size and the CPU model."""

from summ_ops.backends import get_optional_kernels
from summ_ops.ops import linear


def force_linear_kernel(monkeypatch):
    monkeypatch.setattr(linear, "_MIN_WEIGHT_COUNT", 1)
    monkeypatch.setattr(linear, "_MIN_MULTIPLY_ADDS", 1)
    monkeypatch.setattr(linear, "_HAS_AMX", False)
    monkeypatch.setattr(get_optional_kernels("cpu"), "is_matmul_faster_than_torch", lambda: True)
