"""The training loop: when to step, log, validate, save and stop. Every rank runs it in lockstep."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, NoReturn

from summ_ops.backends import get_default_backend
from summ_ops.recipes import checkpoint
from summ_ops.recipes.checkpoint import ValidationRecord
from summ_ops.recipes.data.batching import RowIndices
from summ_ops.recipes.settings import Execution, Limits, Settings
from summ_ops.recipes.tasks.registry import get_source_directory, get_task
from summ_ops.recipes.training.distributed import DistributedContext
from summ_ops.recipes.training.initialization import PreparedStage
from summ_ops.recipes.training.metrics_logger import MetricsLogger
from summ_ops.recipes.training.optimization import Budget, compute_schedule_factor
from summ_ops.recipes.training.signals import defer_interrupts
from summ_ops.recipes.training.train_step import LossSums, TrainStep
from summ_ops.recipes.training.transfers import PendingValues
from summ_ops.recipes.utils.console import format_count, format_locations, logger, track_progress

SAVE_INTERVAL_SECONDS = 120.0
_MAX_SAVE_TIME_FRACTION = 0.03  # a model that is slow to save is saved less often
_RUNNING_LOSS_STEPS = 50
_LOG_INTERVAL_STEPS = 10
_MAX_QUEUED_STEPS = 4  # how far the host runs ahead of a GPU, collating and copying the next batches
_EXIT_SECONDS = 3.0  # reserved before the deadline
_SAVED_PARAMETERS_PER_SECOND = 15e6  # with their optimizer state, on a slow disk


class _QueuedStep(NamedTuple):
    step: int
    batch: RowIndices
    learning_rate: float
    queue_time: float
    metrics: PendingValues


class Trainer:
    def __init__(self, stage: PreparedStage, context: DistributedContext) -> None:
        self.stage, self.context, self.model, state = stage, context, stage.model, stage.state
        self.settings, self.execution = Settings.from_saved(state.settings), Execution(**state.execution)
        parameter_count = sum(weight.numel() for weight in self.model.parameters())
        self.save_seconds = parameter_count / _SAVED_PARAMETERS_PER_SECOND
        vocabulary = "" if self.model.reads == "points" else f", {format_count(self.model.config.vocab_size, 'word')}"
        devices = context.device if context.world_size == 1 else f"{context.world_size} {context.device.type} processes"
        logger.info(f"{type(self.model).__name__}: {parameter_count:,} parameters{vocabulary}, on {devices}")

        task = get_task(type(self.model), self.settings.task, self.settings.objective)
        task.freeze_parameters(self.model, self.settings)
        collator = task.build_collator(self.model, stage.tokenizer, self.settings)
        self.train_step = TrainStep(
            self.model, self.settings, self.execution, context, stage.examples, stage.validation_examples, collator
        )
        self.train_step.load_optimizer_state(state.optimizer, state.loss_scale)
        state.optimizer = {}  # a second copy is too large to hold throughout training
        self.steps_per_epoch = len(self.train_step.batches)
        self.max_steps = Limits(**state.limits).compute_max_steps(self.steps_per_epoch)
        self.step = self.saved_step = state.step
        self.losses: deque[float] = deque(maxlen=_RUNNING_LOSS_STEPS)
        self.unlogged_steps: list[tuple[LossSums, float, float]] = []  # each step's losses, gradient norm and seconds
        self.queued_steps: deque[_QueuedStep] = deque()  # whose metrics have not been read
        self.max_queued_steps = _MAX_QUEUED_STEPS if context.device.type == "cuda" or self.train_step.uses_graphs else 0
        self.last_read_time = 0.0
        self.used_fraction = 0.0  # of the budget
        self.metrics_logger: Any = None  # a `MetricsLogger`, only on the main process

    @property
    def epoch(self) -> float:
        return self.step / self.steps_per_epoch

    def run_training(self) -> None:
        """Trains until the budget is used. SIGINT or SIGTERM finishes the step, saves and raises KeyboardInterrupt."""
        try:
            if self._start_training():
                self._train_until_stopped()
        finally:
            self.train_step.release_graphs()
            if self.metrics_logger:
                self.metrics_logger.close_writer()

    def _start_training(self) -> bool:
        """Does the work that precedes the first step. Returns False if the stage has reached its limit already."""
        get_default_backend(self.context.device)  # a first native build must not count against the schedule
        self.validated_step, self.best_step, self.best_loss = self.context.run_on_main_process(self._load_history)
        if self.step < self.max_steps:
            self.train_step.capture_graphs()
        if self.step == 0 and get_source_directory(self.stage.state.start) and (report := self._run_validation()):
            logger.info(f"Before training: {report}")
        self.budget = Budget(self.max_steps, self.stage.deadline, self.stage.state.seconds)
        self.last_save_time = time.monotonic()
        self._synchronize_progress(interrupted=False)
        if self.used_fraction < 1:
            return True
        if self.step == 0:
            logger.warning("Start-up used all of --max-minutes, so this stage trains for only one step.")
            self.used_fraction = 0.0
            return True
        self.stage.deadline = math.inf
        self._run_validation()  # in case the previous run ended before it
        logger.info(
            f"Step {self.step:,} is at the limit already. To continue, raise --max-steps, --epochs or --max-minutes."
        )
        return False

    def _load_history(self) -> tuple[int, int | None, float]:
        """Returns the last validated step, and the step and loss of the best model."""
        self.metrics_logger = MetricsLogger(self.stage.directory, self.step)
        best = checkpoint.load_best_validation(self.stage.directory, self.stage.validation_digest)
        return self.metrics_logger.validated_step, best.step if best else None, best.loss if best else math.inf

    def _train_until_stopped(self) -> None:
        with defer_interrupts() as interrupted, track_progress("Training") as update_progress:
            for batch in self._iterate_batches():
                self._validate_if_due()
                self._run_step(batch)
                should_stop, should_save = self._synchronize_progress(interrupted=interrupted.is_set())
                if should_stop or should_save:
                    self._read_queued_steps()
                    self._log_steps(self.step, self.learning_rate)
                if self.losses:
                    note = f"step {self.step:,}, epoch {self.epoch:.1f}, loss {fmean(self.losses):.3f}"
                    update_progress(self.used_fraction, note)
                # Validating before the final save ensures that a finished stage has its best model.
                report = self._run_validation() if self.used_fraction >= 1 else None
                if should_stop or should_save:
                    self._save_state()
                if should_stop:
                    break
        directory = self.stage.directory
        if self.used_fraction < 1:
            logger.info(f"Stopped at step {self.step:,} and saved to {directory}. Add --resume to continue.")
            raise KeyboardInterrupt
        results = ", ".join(filter(None, [f"loss {fmean(self.losses):.3f}", report]))
        duration = f"{format_count(self.step, 'step')} ({self.epoch:.1f} epochs)"
        logger.info(f"Trained for {duration}: {results}. Saved to {directory}")
        if self.best_step not in (None, self.step):
            logger.info(
                f"Step {self.best_step:,} had the lowest validation loss, {self.best_loss:.3f}. "
                f"Its model is in {directory / checkpoint.BEST_DIRECTORY}"
            )

    def _iterate_batches(self) -> Iterator[RowIndices]:
        while True:
            epoch, batch_index = divmod(self.step, self.steps_per_epoch)
            yield from self.train_step.batches.iterate_epoch(self.settings.seed, epoch, skip=batch_index)

    def _synchronize_progress(self, *, interrupted: bool) -> tuple[bool, bool]:
        """Sets `used_fraction` from the main process's clock. Returns whether every rank should stop, and save."""
        # The final validation is estimated at half a training row per row, and gets at most a tenth of the time.
        trained_row_count = max(self.step, 1) * len(self.stage.examples) / self.steps_per_epoch
        validation_fraction = min(0.5 * len(self.stage.validation_examples or ()) / trained_row_count, 0.1)
        save_seconds = self.save_seconds * (2 if validation_fraction else 1)  # the best model is saved too
        reserved_seconds = validation_fraction * self.budget.elapsed_seconds + save_seconds + _EXIT_SECONDS
        if self.execution.save_every:
            is_save_due = self.step % self.execution.save_every == 0
        else:
            interval = max(SAVE_INTERVAL_SECONDS, self.save_seconds // _MAX_SAVE_TIME_FRACTION)
            is_save_due = time.monotonic() - self.last_save_time >= interval
        decisions = [self.budget.compute_used_fraction(self.step, reserved_seconds), is_save_due]
        self.used_fraction, save_count, interrupt_count = self.context.sum_over_ranks(
            [*(decisions if self.context.is_main_process else (0, 0)), interrupted]
        )
        return self.used_fraction >= 1 or interrupt_count > 0, save_count > 0

    def _run_step(self, batch: RowIndices) -> None:
        queue_time = time.monotonic()
        factor = compute_schedule_factor(self.settings, self.step, self.used_fraction)
        self.learning_rate = self.settings.learning_rate * self.settings.learning_rate_scale * factor
        metrics = self.train_step.train_batch(batch, self.step, self.learning_rate)
        self.step += 1
        self.queued_steps.append(_QueuedStep(self.step, batch, self.learning_rate, queue_time, metrics))
        self._read_queued_steps(self.max_queued_steps)

    def _read_queued_steps(self, retained_count: int = 0) -> None:
        """Checks and logs all but the latest `retained_count` steps. It must precede any use of the weights."""
        while len(self.queued_steps) > retained_count:
            queued = self.queued_steps.popleft()
            metrics = self.train_step.read_step_metrics(queued.metrics)
            if metrics.has_diverged:
                self._raise_divergence(queued.step, queued.batch)
            start_time, self.last_read_time = max(queued.queue_time, self.last_read_time), time.monotonic()
            self.losses.append(metrics.sums.nll_loss / max(metrics.sums.token_count, 1))
            self.unlogged_steps.append((metrics.sums, metrics.gradient_norm, self.last_read_time - start_time))
            if queued.step % _LOG_INTERVAL_STEPS == 0:
                self._log_steps(queued.step, queued.learning_rate)

    def _raise_divergence(self, step: int, batch: RowIndices) -> NoReturn:
        locations = list(dict.fromkeys(self.stage.examples[row].location for row in sorted(batch)))
        self._write_record(step, non_finite=[Path(location).name for location in locations])  # without directories
        saved, remedy = "nothing was saved", "start again"
        if self.saved_step:
            saved, remedy = f"{self.stage.directory} keeps step {self.saved_step:,}", "start a new run from that model"
        raise FloatingPointError(
            f"the loss or its gradient is not finite at step {step:,}, on the batch of {format_locations(locations)}; "
            f"{saved}. Fix those rows or lower the learning rate, and {remedy}"
        )

    def _write_record(self, step: int, **values: Any) -> None:
        self.context.run_on_main_process(lambda: self.metrics_logger.write_record(step, **values))

    def _log_steps(self, step: int, learning_rate: float) -> None:
        if not self.unlogged_steps:
            return
        sums, gradient_norms, seconds = zip(*self.unlogged_steps, strict=True)
        total, self.unlogged_steps = _add_sums(sums), []
        token_count = max(total.token_count, 1)
        coverage = {"coverage_loss": total.coverage_loss / token_count} if self.settings.coverage else {}
        self._write_record(
            step,
            epoch=step / self.steps_per_epoch,
            loss=total.nll_loss / token_count,
            **coverage,
            learning_rate=learning_rate,
            gradient_norm=fmean(gradient_norms),
            tokens_per_second=total.token_count / max(sum(seconds), 1e-9),
        )

    def _validate_if_due(self) -> None:
        interval = self.execution.valid_every or self.steps_per_epoch
        if self.step and self.step % interval == 0 and (report := self._run_validation()):
            loss = f"loss {fmean(self.losses):.3f}, " if self.losses else ""
            logger.info(f"Step {self.step:,}, epoch {self.epoch:.1f}: {loss}{report}")

    def _run_validation(self) -> str | None:
        """Reports the loss per token, at most once for a step. It uses a random subset if time runs out."""
        if not (batches := self.train_step.validation_batches) or self.validated_step == self.step:
            return None
        self._read_queued_steps()
        queued: deque[PendingValues] = deque()
        sums, row_count = [], 0
        deadline = self.stage.deadline - self.save_seconds - _EXIT_SECONDS / 2
        for batch in batches.iterate_epoch(0, 0):
            queued.append(self.train_step.evaluate_batch(batch))
            row_count += len(batch)
            if len(queued) > self.max_queued_steps:
                sums.append(self.train_step.read_loss_sums(queued.popleft()))
            if self.context.sum_over_ranks([self.context.is_main_process and time.monotonic() > deadline])[0]:
                break
        total = _add_sums([*sums, *map(self.train_step.read_loss_sums, queued)])
        loss, is_complete = total.nll_loss / max(total.token_count, 1), row_count == len(batches.lengths)
        if self.step and is_complete and loss < self.best_loss:
            self._save_best_model(loss)
        self._write_record(self.step, validation_loss=loss, validation_rows=row_count)
        self.validated_step = self.step
        subset = "" if is_complete else f" on the {format_count(row_count, 'row')} that time allowed"
        return f"validation loss {loss:.3f}{subset}"

    def _save_best_model(self, loss: float) -> None:
        if not self.saved_step:  # with no saved state, the directory could be neither resumed nor reused
            self._save_state()
        directory, weights = self.stage.directory / checkpoint.BEST_DIRECTORY, self.train_step.get_weights()
        record = ValidationRecord(step=self.step, loss=loss, data_digest=self.stage.validation_digest)
        self.context.run_on_main_process(
            lambda: checkpoint.save_checkpoint(directory, self.model, self.stage.tokenizer, weights, record)
        )
        self.best_step, self.best_loss = self.step, loss

    def _save_state(self) -> None:
        stage = self.stage
        state = replace(
            stage.state,
            step=self.step,
            seconds=self.budget.elapsed_seconds,
            seconds_left=0.0 if self.used_fraction >= 1 else stage.deadline - time.monotonic(),
            weights=self.train_step.get_weights(),
            optimizer=self.train_step.get_optimizer_state(),
            loss_scale=self.train_step.scaler.state_dict(),
        )
        self.context.run_on_main_process(
            lambda: checkpoint.save_checkpoint(stage.directory, self.model, stage.tokenizer, state.weights, state)
        )
        self.saved_step, self.last_save_time = self.step, time.monotonic()


def _add_sums(sums: Iterable[LossSums]) -> LossSums:
    return LossSums(*map(sum, zip(*sums, strict=True)))
