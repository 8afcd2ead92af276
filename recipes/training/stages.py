"""Prepares a run's stages in order, on the main process.

Each stage but the final one is a complete run under `stages/`, so it stops and resumes as any run does.
"""

import contextlib
import math
import shutil
import tempfile
import threading
import time
from collections.abc import Generator, Iterator
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from summ_ops.backends import get_default_backend
from summ_ops.recipes import checkpoint
from summ_ops.recipes.data.batching import BatchSampler
from summ_ops.recipes.data.example_cache import ExampleCache
from summ_ops.recipes.data.pairs import PairIterable, Pairs
from summ_ops.recipes.settings import ConfigError, Execution, Limits, Settings, TrainingConfig
from summ_ops.recipes.tasks.base import Stage, Task
from summ_ops.recipes.tasks.dataset import TrainingDataset
from summ_ops.recipes.tasks.registry import get_source_directory
from summ_ops.recipes.training import run_directory
from summ_ops.recipes.training.initialization import (
    InitialModel,
    PreparedStage,
    initialize_model,
    load_resumed_model,
    set_generation_defaults,
)
from summ_ops.recipes.training.model_source import ModelSource
from summ_ops.recipes.training.plan import Plan, check_data_digest, create_plan, save_plan
from summ_ops.recipes.training.pseudo_references import add_pseudo_references, delete_format_1_texts
from summ_ops.recipes.utils.console import logger

# A run with no limits takes about this many steps, within this range of epochs.
DEFAULT_STEPS, MIN_DEFAULT_EPOCHS, MAX_DEFAULT_EPOCHS = 3_000, 8, 30
DECODING_TIME_FRACTIONS = 0.5, 0.05  # of the remaining time, for the training rows and the validation rows


def prepare_stages(
    config: TrainingConfig,
    source: ModelSource,
    pairs: PairIterable,
    valid: PairIterable,
    device: torch.device,
    start_time: float,
) -> Generator[PreparedStage]:
    """Yields each unfinished stage, which the caller trains before it continues. It holds the directory locks."""
    output_directory = config.output_directory
    if not config.resume:
        run_directory.check_unused(output_directory)
    plan, task = create_plan(config, source)
    if not (config.resume or get_source_directory(source.resolved)):  # reports conflicting options before a long read
        task.apply_overrides(task.get_default_settings(device, 0), plan.overrides)
    if device.type == "cuda":  # a first nvcc build then overlaps reading and tokenizing
        threading.Thread(target=get_default_backend, args=[device], daemon=True).start()

    validation_pairs = Pairs(valid)
    if config.execution.get("valid_every") and not validation_pairs:
        raise ConfigError("`valid_every` needs `valid`")
    if not (training_pairs := Pairs(pairs)):
        raise ValueError("there are no pairs to train on")
    scheduler = _StageScheduler(
        config, source, replace(plan, data_digest=training_pairs.digest), task, device, start_time
    )
    if config.resume and scheduler.has_several_stages:  # a single stage checks this once its state is validated
        check_data_digest(training_pairs.digest, plan.data_digest, output_directory)
    yield from scheduler.iterate_stages(training_pairs, validation_pairs)


class _StageScheduler:
    """Divides the limits among the stages, skips those that have finished, and initializes the others."""

    def __init__(
        self,
        config: TrainingConfig,
        source: ModelSource,
        plan: Plan,
        task: Task,
        device: torch.device,
        start_time: float,
    ) -> None:
        self.config, self.source, self.plan, self.task, self.device = config, source, plan, task, device
        self.stages = task.plan_stages(plan.strategy or None, plan.overrides)
        self.has_several_stages = len(self.stages) > 1
        self.stages_directory = config.output_directory / checkpoint.STAGES_DIRECTORY
        self.limits = Limits(**plan.limits)
        self.deadline = config.limits.compute_deadline(start_time) if config.limits else None
        self.remaining_fraction = 1.0  # of the budget, for the current stage and the later ones
        self.finished_step_count = 0
        self.example_caches: dict[bytes, ExampleCache] = {}
        self.previous_settings: Settings  # of the latest finished stage

    def iterate_stages(self, pairs: Pairs, validation_pairs: Pairs) -> Iterator[PreparedStage]:
        with self._lock_run():
            if self.has_several_stages:
                save_plan(self.plan, self.config.output_directory)
            for index, stage in enumerate(self.stages):
                self.remaining_fraction = sum(later.budget_fraction for later in self.stages[index:])
                directory = self._get_directory(stage.name)
                if (index == 0 and self._reopen_before_coverage(directory)) or not self._has_finished(index):
                    if stage.pseudo_reference_stages:
                        pairs, validation_pairs = self._add_pseudo_references(stage, pairs, validation_pairs)
                        delete_format_1_texts(self.stages_directory)
                    resume = self._has_saved_state(stage)
                    with contextlib.ExitStack() as stack:
                        if self.has_several_stages:
                            logger.info(f"Stage {index + 1} of {len(self.stages)}: {stage.name or 'final'}")
                            stack.enter_context(run_directory.lock_run_directory(directory, resume=resume, staged=True))
                        yield self._prepare_stage(stage, pairs, validation_pairs, resume=resume)
                if stage.name and (state := checkpoint.load_training_state(directory, mmap=True)):
                    self.finished_step_count += state.step
                    self.previous_settings = Settings.from_saved(state.settings)
                    del state  # unmaps the file

    def _lock_run(self) -> contextlib.AbstractContextManager[Path]:
        lock = run_directory.lock_stages_directory if self.has_several_stages else run_directory.lock_run_directory
        return lock(self.config.output_directory, resume=self.config.resume)

    def _get_directory(self, stage_name: str | None) -> Path:
        return self.stages_directory / stage_name if stage_name else self.config.output_directory

    def _prepare_stage(self, stage: Stage, pairs: Pairs, validation_pairs: Pairs, *, resume: bool) -> PreparedStage:
        limits, deadline = self._allocate_limits(stage, resume=resume)
        # A later stage must not discard the earlier ones' work, so its tokenizing has no deadline.
        dataset = TrainingDataset(
            "Training data", pairs, self.example_caches, math.inf if stage.initial_stage else deadline
        )
        task, directory = self.task, self._get_directory(stage.name)
        model, tokenizer, state = (
            load_resumed_model(directory, pairs.digest) if resume else self._initialize_model(stage, dataset)
        )
        state.start = (
            f"{checkpoint.STAGES_DIRECTORY}/{stage.initial_stage}" if stage.initial_stage else self.plan.model_source
        )
        settings = Settings.from_saved(state.settings)
        examples, validation_examples = task.load_examples(dataset, model, tokenizer, settings), None
        if validation_pairs:
            validation_dataset = replace(dataset, name="Validation data", pairs=validation_pairs)
            validation_examples = task.load_examples(validation_dataset, model, tokenizer, settings)
        if not resume:  # a user may have edited the saved generation defaults
            set_generation_defaults(model, task.get_generation_defaults(model, examples))
            limits = limits or Limits(epochs=self._choose_default_epochs(state.start, examples, settings))
        elif not limits:
            limits, deadline = Limits(**state.limits), time.monotonic() + state.seconds_left
        state.limits, state.execution = asdict(limits), asdict(Execution(**state.execution | self.plan.execution))
        state.tokenizer_digest = checkpoint.compute_tokenizer_digest(tokenizer)
        validation_digest = validation_pairs.digest if validation_pairs else ""
        return PreparedStage(
            model, tokenizer, state, examples, validation_examples, directory, validation_digest, deadline
        )

    def _initialize_model(self, stage: Stage, dataset: TrainingDataset) -> InitialModel:
        overrides = dict(stage.overrides)
        source = (
            str(self._get_directory(stage.initial_stage).resolve()) if stage.initial_stage else self._resolve_source()
        )
        if stage.keeps_constant_rate and self.previous_settings.schedule == "constant":
            del overrides["learning_rate_scale"]
        return initialize_model(self.task, source, dataset, overrides, self.device)

    def _resolve_source(self) -> str:
        """A resumed run may be named by its own directory, which cannot replace the checkpoint that it started from."""
        if not get_source_directory(self.plan.model_source):
            return self.plan.model_source
        if not self.source.has_identifier(self.plan.model_source):
            raise ConfigError(f"the next stage starts from {self.plan.model_source}; name that model to `resume`")
        return self.source.resolved

    def _choose_default_epochs(self, model_source: str, examples: ExampleCache, settings: Settings) -> int:
        if self.task.fine_tuning_epochs and get_source_directory(model_source):
            return self.task.fine_tuning_epochs
        epochs = DEFAULT_STEPS / len(BatchSampler(examples.lengths, settings.batch_size, settings.batch_tokens))
        return min(max(math.ceil(epochs), MIN_DEFAULT_EPOCHS), MAX_DEFAULT_EPOCHS)

    def _allocate_limits(self, stage: Stage, *, resume: bool) -> tuple[Limits, float]:
        """Returns the stage's limits and deadline. Empty limits select the saved ones, or else the defaults."""
        if not self.has_several_stages:
            return self.config.limits, self.deadline or math.inf
        fraction = stage.budget_fraction / self.remaining_fraction
        max_steps, epochs, coverage_steps = self.limits.max_steps, self.limits.epochs, self.plan.coverage_steps
        is_coverage_phase = coverage_steps and stage.name is None
        if is_coverage_phase:
            max_steps, epochs = coverage_steps, None
        elif max_steps and coverage_steps:
            max_steps -= coverage_steps
        elif max_steps:
            max_steps = max(round((max_steps - self.finished_step_count) * fraction), 1)
        minutes = self._get_remaining_seconds() / 60 * fraction
        limits = Limits(max_steps=max_steps, epochs=epochs, max_minutes=minutes if minutes < math.inf else None)
        if resume and not self.config.limits and not is_coverage_phase:
            limits = Limits()
        return limits, limits.compute_deadline(time.monotonic())

    def _get_remaining_seconds(self) -> float:
        if self.deadline is None:  # a run that resumes with its saved limits gets the time of its remaining stages
            self.deadline = time.monotonic() + 60 * (self.limits.max_minutes or math.inf) * self.remaining_fraction
        return max(self.deadline - time.monotonic(), 1e-3)

    def _has_saved_state(self, stage: Stage) -> bool:
        return (self._get_directory(stage.name) / checkpoint.STATE_FILE).is_file()

    def _has_finished(self, index: int) -> bool:
        """Lower limits on resuming end a stage without a save, so a later stage's state also marks it as finished."""
        stage, *later_stages = self.stages[index:]
        state = checkpoint.load_training_state(self._get_directory(stage.name), mmap=True) if later_stages else None
        return state is not None and (state.is_finished or any(map(self._has_saved_state, later_stages)))

    def _reopen_before_coverage(self, directory: Path) -> bool:
        """If new limits extend the first stage of a finished run, archives its coverage phase and returns True."""
        coverage_steps, limits = self.plan.coverage_steps, self.config.limits
        if not (coverage_steps and limits):
            return False
        first = checkpoint.load_training_state(directory, mmap=True)
        final = checkpoint.load_training_state(self.config.output_directory, mmap=True)
        if not (first and final and final.is_finished):
            return False
        # With a time limit, the first stage may have stopped before its last epoch.
        finished_epochs = math.inf if first.limits["max_minutes"] else first.limits["epochs"]
        has_more_epochs = limits.epochs is None or limits.epochs != finished_epochs
        if not (has_more_epochs and first.step + coverage_steps < (limits.max_steps or math.inf)):
            return False
        for run in directory, self.config.output_directory:  # rejects edited weights before any file is moved
            load_resumed_model(run, first.data_digest)
        archive = tempfile.mkdtemp(prefix=f"coverage-after-{first.step}-", dir=self.stages_directory)
        shutil.copymode(self.stages_directory, archive)  # mkdtemp ignores the umask
        run_directory.archive_run(self.config.output_directory, Path(archive))
        return True

    def _add_pseudo_references(self, stage: Stage, pairs: Pairs, validation_pairs: Pairs) -> Iterator[Pairs]:
        """Yields the training pairs and then the validation pairs, shuffled since there may be time for only some."""
        generator = np.random.default_rng(self.previous_settings.seed)
        model_directories = [self._get_directory(name) for name in stage.pseudo_reference_stages or ()]
        for rows, row_fraction, time_fraction in zip(
            (pairs, validation_pairs), (stage.row_fraction, 1.0), DECODING_TIME_FRACTIONS, strict=True
        ):
            order = generator.permutation(len(rows))[: math.ceil(row_fraction * len(rows))]
            yield add_pseudo_references(
                Pairs(map(rows.__getitem__, order.tolist())),
                model_directories,
                self.stages_directory,
                max_source_tokens=self.previous_settings.max_source_tokens,
                device=self.device,
                deadline=time.monotonic() + time_fraction * self._get_remaining_seconds(),
            )
