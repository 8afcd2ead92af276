"""`summ-ops demo`: times the ops against eager PyTorch, then trains a model to copy names."""

import torch

from summ_ops import __version__, backends
from summ_ops.recipes.demo.copying import show_copying
from summ_ops.recipes.demo.timing import show_timings
from summ_ops.recipes.utils.console import format_count
from summ_ops.recipes.utils.devices import choose_device


def run_demo() -> None:
    device = choose_device(None)
    backend = backends.get_default_backend(device, torch.float32)
    threads = format_count(torch.get_num_threads(), "CPU thread")
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else threads
    print(f"summ_ops {__version__} on {hardware}, with the {backend} backend\n", flush=True)
    show_timings(device)
    show_copying(device)
