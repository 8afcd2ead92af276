"""The learning-rate schedule, the optimizers, and what a CUDA graph requires of them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from summ_ops.recipes.settings import Settings

ADAM_BETA1 = 0.9
ADAGRAD_ACCUMULATOR = 0.1  # as in See et al. (2017)
MAX_WARMUP_FRACTION = 0.1  # of the budget, under the plateau schedule


class Budget:
    """A stage's steps and time. Both include earlier calls, so a resumed schedule continues where it stopped."""

    def __init__(self, max_steps: float, deadline: float, previous_seconds: float) -> None:
        self.max_steps, self.deadline = max_steps, deadline
        self._start_time = time.monotonic() - previous_seconds

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def compute_used_fraction(self, step: int, reserved_seconds: float) -> float:
        """Returns a value from 0 to 1. `reserved_seconds` are kept for the work that follows the last step."""
        total_seconds = self.deadline - reserved_seconds - self._start_time
        if total_seconds <= 0:
            return 1.0
        return min(max(step / self.max_steps, self.elapsed_seconds / total_seconds), 1.0)


def compute_schedule_factor(settings: Settings, step: int, used_fraction: float) -> float:
    """A linear warm-up, and then the schedule. "plateau" decays to zero over the second half of the budget."""
    warmup = (step + 1) / max(settings.warmup_steps, 1)
    if settings.schedule == "plateau":
        return min(max(warmup, used_fraction / MAX_WARMUP_FRACTION), 1.0, 2 * (1 - used_fraction))
    return min(warmup, {"linear": 1 - used_fraction, "inverse-sqrt": warmup**-0.5, "constant": 1.0}[settings.schedule])


def create_optimizer(weights: list[torch.nn.Parameter], settings: Settings, *, fused: bool) -> Optimizer:
    """Adam is always fused. A fused optimizer skips an overflowed float16 update on the device, with no host sync."""
    options: dict[str, Any] = {"weight_decay": settings.weight_decay, "fused": fused or None}
    if settings.optimizer == "sgd":
        return torch.optim.SGD(weights, **options)
    if settings.optimizer == "adam":
        return torch.optim.AdamW(weights, betas=(ADAM_BETA1, settings.adam_beta2), **options | {"fused": True})
    adagrad: Any = torch.optim.Adagrad(weights, initial_accumulator_value=ADAGRAD_ACCUMULATOR, **options)
    if fused:  # torch 2.11 has the CUDA kernel with loss scaling, but its Python class declares neither
        adagrad._need_device_dtype_check_for_fused, adagrad._step_supports_amp_scaling = False, True
    return adagrad


def move_learning_rate_to_device(optimizer: Optimizer, device: torch.device) -> None:
    """A graph reads a tensor at each replay, but keeps the float that it was captured with."""
    for group in optimizer.param_groups:
        group["lr"] = torch.zeros((), dtype=torch.float32, device=device)


def set_learning_rate(optimizer: Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(learning_rate)
        else:
            group["lr"] = learning_rate


@contextmanager
def allow_capture(optimizer: Optimizer) -> Iterator[None]:
    """Adam raises in a capture without `capturable`, and warns outside one with it. Its fused kernel ignores it."""
    for group in optimizer.param_groups:
        group["capturable"] = True
    try:
        yield
    finally:
        for group in optimizer.param_groups:
            group["capturable"] = False


def initialize_optimizer_state(optimizer: Optimizer, device: torch.device) -> None:
    """Allocates a fused optimizer's state, which a graph would otherwise zero again at each replay.

    It takes a step with `found_inf` set, as `GradScaler` does after an overflow, so no value changes.
    """
    vars(optimizer)["found_inf"] = torch.ones((), dtype=torch.float32, device=device)
    try:
        optimizer.step()
    finally:
        del vars(optimizer)["found_inf"]
