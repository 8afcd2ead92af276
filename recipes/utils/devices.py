"""Device selection."""

import torch

from summ_ops import backends


def choose_device(name: str | torch.device | None) -> torch.device:
    """Returns the device `name`, by default a GPU if available, after checking it and any forced backend."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=name).item()
        if backends.get_requested_backend() != backends.AUTO:
            backends.get_default_backend(name)
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"cannot use device {name!r}: {str(error).splitlines()[0]}") from error
    return torch.device(name)


def get_gpu_memory(device: torch.device) -> int | None:
    """Returns the total bytes, which unlike the free bytes do not vary between runs, or None if not a GPU."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
