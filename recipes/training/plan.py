"""The options that a run was started with, and the checks that a resumed run matches them."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from summ_ops.recipes import checkpoint
from summ_ops.recipes.settings import ConfigError, Settings, TrainingConfig, rename_keys
from summ_ops.recipes.tasks.base import Overrides, Task
from summ_ops.recipes.tasks.registry import get_source_class, get_source_directory, get_task
from summ_ops.recipes.training.model_source import ModelSource, get_identifier
from summ_ops.recipes.training.run_directory import PLAN_FILE, write_json

_PLAN_PATH = Path(checkpoint.STAGES_DIRECTORY, PLAN_FILE)
_SAVED_KEYS = {"model_source": "start", "overrides": "chosen"}
_FIELD_NAMES = {key: name for name, key in _SAVED_KEYS.items()}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A `TrainingConfig` with its strategy resolved. A run of several stages saves it.

    Attributes:
        model_source: The `ModelSource.identifier` of what the run started from.
        strategy: The argument of `Task.plan_stages`, or "" for none.
        data_digest: Of the training pairs. A new plan has none until they are read.
    """

    model_source: str
    strategy: str
    data_digest: str
    overrides: dict[str, Any] = field(default_factory=dict)
    limits: dict[str, Any] = field(default_factory=dict)
    execution: dict[str, Any] = field(default_factory=dict)
    coverage_steps: int | None = None


def save_plan(plan: Plan, output_directory: Path) -> None:
    write_json(output_directory / _PLAN_PATH, rename_keys(asdict(plan), _SAVED_KEYS))


def load_plan(output_directory: Path) -> Plan:
    """A run of one stage saves no plan, so its plan is derived from its state."""
    path = output_directory / _PLAN_PATH
    if path.is_file() and checkpoint.holds_a_run(output_directory):
        try:
            plan = Plan(**rename_keys(json.loads(path.read_bytes()), _FIELD_NAMES))
            return replace(plan, model_source=get_identifier(plan.model_source))
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is corrupt: {error}") from error
    if not (state := checkpoint.load_training_state(output_directory, mmap=True)):
        raise ConfigError(
            f"{output_directory} has no {checkpoint.STATE_FILE} to resume from; omit `resume` to start a new run"
        )
    settings = Settings.from_saved(state.settings)
    return Plan(
        model_source=get_identifier(state.start),
        strategy=settings.streams or "",
        data_digest=state.data_digest,
        overrides=asdict(settings),
    )


def select_task(model_source: str, overrides: Overrides) -> Task:
    return get_task(get_source_class(model_source), overrides.get("task"), overrides.get("objective"))


def select_resumed_task(output_directory: Path, plan: Plan) -> Task:
    """Uses the run's own model, so that resuming needs neither the original checkpoint nor a network."""
    return select_task(str(next(checkpoint.iterate_saved_stages(output_directory)).resolve()), plan.overrides)


def create_plan(config: TrainingConfig, source: ModelSource) -> tuple[Plan, Task]:
    """Validates `config` against the task, and against the saved run if it resumes. It reads no pairs."""
    strategy = "coverage" if config.coverage_steps else config.strategy
    if not config.resume:
        task = select_task(source.resolved, config.overrides)
        task.validate_config(config)
        plan = Plan(
            model_source=source.identifier,
            strategy=strategy or task.get_default_strategy(get_source_directory(source.resolved)) or "",
            data_digest="",
            overrides=dict(config.overrides),
        )
    else:
        plan, owner = load_plan(config.output_directory), f"the run in {config.output_directory}"
        if not (source.names_directory(config.output_directory) or source.has_identifier(plan.model_source)):
            raise ConfigError(
                f"{owner} started from {plan.model_source}, not from {source.name}; name that model, or the run's "
                "own directory"
            )
        reject_changes(plan.overrides, config.overrides, config.overrides, owner)
        task = select_resumed_task(config.output_directory, plan)
        task.validate_config(config)
        if strategy and strategy != plan.strategy:
            name = "coverage_steps" if config.coverage_steps else "strategy"
            raise ConfigError(
                f"`{name}` cannot change the stages of {owner}; train from it into a new `output_directory`"
            )
    plan = replace(
        plan,
        limits=asdict(config.limits) if config.limits else plan.limits,
        execution={**plan.execution, **config.execution},
        coverage_steps=config.coverage_steps or plan.coverage_steps,
    )
    has_final_stage_begun = (config.output_directory / checkpoint.STATE_FILE).is_file()
    max_steps = plan.limits.get("max_steps")
    if max_steps and (plan.coverage_steps or 0) >= max_steps and not has_final_stage_begun:
        raise ConfigError(f"`coverage_steps` ({plan.coverage_steps:,}) must be fewer than `max_steps` ({max_steps:,})")
    return plan, task


def reject_changes(current: Overrides, overrides: Overrides, names: Iterable[str], owner: str) -> None:
    """Raises `ConfigError` if `overrides` changes one of `names`."""
    for name in names:
        if name in overrides and overrides[name] != (value := current.get(name)):
            raise ConfigError(f"`{name}` cannot change: it is {'the default' if value is None else value} for {owner}")


def check_data_digest(digest: str, saved_digest: str, directory: Path) -> None:
    if digest != saved_digest:
        raise ConfigError(f"the run in {directory} used other data; train from it into a new `output_directory`")
