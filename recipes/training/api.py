"""The entry point of training, which every rank runs."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Unpack

import torch

from summ_ops.recipes.data.pairs import PairIterable
from summ_ops.recipes.settings import ConfigError, Limits, Strategy, TrainingConfig, TrainOptions
from summ_ops.recipes.training.distributed import DistributedContext, MultiProcessContext, create_distributed_context
from summ_ops.recipes.training.execution import apply_execution_defaults
from summ_ops.recipes.training.handover import share_stage
from summ_ops.recipes.training.initialization import PreparedStage
from summ_ops.recipes.training.model_source import ModelSource
from summ_ops.recipes.training.stages import prepare_stages
from summ_ops.recipes.training.trainer import Trainer


def train(
    model_source: str | Path | ModelSource,
    pairs: PairIterable,
    output_directory: str | Path,
    *,
    valid: PairIterable = (),
    limits: Limits | None = None,
    resume: bool = False,
    device: str | torch.device | None = None,
    strategy: Strategy | None = None,
    coverage_steps: int | None = None,
    start_time: float | None = None,
    **options: Unpack[TrainOptions],
) -> None:
    """Trains a model and writes its checkpoint directory.

    Under `torchrun`, `accelerate launch`, `mpirun` or `srun`, every rank calls this. Only rank 0 reads the pairs and
    writes to `output_directory`.

    Args:
        model_source: The name of an architecture, a checkpoint directory, or a model on the Hugging Face Hub.
        pairs: (source, target) tuples, with any knowledge or question third. They are iterated once, and need not
            fit in memory.
        output_directory: A new or empty directory, or with `resume` the directory of an earlier run.
        valid: Pairs whose loss selects the model that is kept in `output_directory/best`.
        limits: When to stop. By default, those of the resumed run, or a number of epochs that suits the data.
        resume: Whether to continue the run in `output_directory`, with its settings and optimizer state.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
        strategy: For a bidirectional model: "fine-tuning" (the default), "two-pass" or "left-to-right".
        coverage_steps: For the pointer-generator: train without coverage, and then for this many steps with it.
        start_time: The `time.monotonic()` from which `limits.max_minutes` counts. By default, the time of the call.
        **options: The flags of `summ-ops train` and `summ-ops pretrain`, such as `batch_size`, as `TrainOptions`
            lists them. One that is not given comes from the earlier run, if any, or from the task's defaults.

    Raises:
        ConfigError: An option is unknown or invalid, or conflicts with the model or the resumed run. It is a
            `ValueError`.
        ValueError: A pair is invalid, or a checkpoint is corrupt.
        FloatingPointError: The loss or its gradient is not finite. The previous save is retained.
        OSError: A file could not be read or written.
        KeyboardInterrupt: SIGINT or SIGTERM arrived. If training had begun, the current step was saved.
    """
    start_time = time.monotonic() if start_time is None else start_time
    source = model_source if isinstance(model_source, ModelSource) else ModelSource(model_source)
    config = TrainingConfig.from_options(
        source.name,
        output_directory,
        resume=resume,
        limits=limits or Limits(),
        strategy=strategy,
        coverage_steps=coverage_steps,
        **options,
    )
    context = create_distributed_context(device)
    if len(set(context.gather_from_ranks(str(config.output_directory.resolve())))) > 1:
        raise ConfigError(
            "the ranks of one run need the same `output_directory`; for independent runs, set WORLD_SIZE=1"
        )
    config = apply_execution_defaults(config, context)
    with contextlib.closing(prepare_stages(config, source, pairs, valid, context.device, start_time)) as stages:
        while stage := _load_next_stage(stages, context):
            Trainer(stage, context).run_training()
            del stage  # frees its model before the next one is built


def _load_next_stage(stages: Iterator[PreparedStage], context: DistributedContext) -> PreparedStage | None:
    """The main process alone advances `stages`."""
    if not isinstance(context, MultiProcessContext):
        return next(stages, None)
    stage = None

    def prepare_stage() -> bool:
        nonlocal stage
        stage = next(stages, None)
        return stage is not None

    return share_stage(stage, context) if context.run_on_main_process(prepare_stage) else None
