"""Raises ImportError, with the reason, when it is imported on a machine that cannot run the Triton kernels."""

import torch

try:
    import triton
except ModuleNotFoundError as error:
    raise ImportError("the triton package is not installed (it is published for Linux only)") from error

if torch.cuda.is_available() and not triton.knobs.runtime.interpret:
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        raise ImportError("the Triton kernels need an NVIDIA GPU of compute capability 8.0 or later")
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        raise ImportError(f"Triton cannot build its launcher, which requires a C compiler: {error}") from error
