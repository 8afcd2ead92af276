"""The automatic values of the options in `Execution`, which depend on the device."""

import os
from dataclasses import replace
from typing import Any

import torch

from summ_ops.models import Model
from summ_ops.models.common.transformer import TransformerConfig
from summ_ops.recipes.settings import ConfigError, Execution, Precision, TrainingConfig
from summ_ops.recipes.training.distributed import DistributedContext, read_environment_flag
from summ_ops.recipes.utils.devices import get_gpu_memory

_CPU_MICROBATCH_TOKENS, _GPU_MICROBATCH_TOKENS = 4_096, 8_192
_MAX_CPU_ACTIVATION_BYTES = 8 << 30
_BYTES_PER_PARAMETER = 18  # a float32 weight, its gradient, Adam's two moments, and autocast's copy
_ACTIVATION_BYTES = 100  # that a Transformer layer saves for backward, per token and per unit of d_model


def apply_execution_defaults(config: TrainingConfig, context: DistributedContext) -> TrainingConfig:
    """Adds the options of `accelerate launch`, and the default precision. A resumed run keeps its saved precision."""
    defaults: Any = {"shard": True} if read_environment_flag("ACCELERATE_USE_FSDP") else {}
    launch_precision = os.environ.get("ACCELERATE_MIXED_PRECISION")  # the launcher always sets it, by default to "no"
    if launch_precision not in (None, "", "no") or not config.resume:
        defaults["mixed_precision"] = launch_precision or choose_precision(context.device)
    execution = defaults | config.execution
    if Execution(**execution).shard and context.world_size == 1:
        raise ConfigError(
            "`shard` needs several processes; start them with torchrun, accelerate launch, mpirun or srun"
        )
    return replace(config, execution=execution)


def choose_precision(device: torch.device) -> Precision:
    """GPUs compute in bfloat16 from compute capability 8.0."""
    return "bf16" if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8 else "no"


def choose_microbatch_tokens(model: Model, device: torch.device, execution: Execution) -> int | None:
    """Returns the token count above which a batch is split into micro-batches, whose gradients are accumulated."""
    if execution.pass_tokens or not isinstance(model.config, TransformerConfig):
        return execution.pass_tokens
    return _CPU_MICROBATCH_TOKENS if device.type == "cpu" else _GPU_MICROBATCH_TOKENS


def compute_activation_budget(device: torch.device, parameter_count: int) -> float:
    """Returns the bytes allowed for saved activations: on a GPU, half of what this rank's parameters leave free."""
    if (memory_bytes := get_gpu_memory(device)) is None:
        return _MAX_CPU_ACTIVATION_BYTES
    return (memory_bytes - _BYTES_PER_PARAMETER * parameter_count) / 2


def needs_gradient_checkpointing(config: TransformerConfig, token_count: int, budget_bytes: float) -> bool:
    encoder_count = 2 if getattr(config, "pooling", None) == "adaptive" else 1  # the importance tagger is an encoder
    return encoder_count * config.encoder_layers * token_count * config.d_model * _ACTIVATION_BYTES > budget_bytes
