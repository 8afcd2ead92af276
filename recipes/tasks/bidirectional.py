"""Synchronous bidirectional generation (Zhang et al., 2019), which is trained in stages."""

from dataclasses import replace
from pathlib import Path

import torch

from summ_ops.models import Model
from summ_ops.models.common.transformer import TransformerConfig
from summ_ops.models.serialization.checkpoint import read_config
from summ_ops.recipes.settings import Settings
from summ_ops.recipes.tasks import base
from summ_ops.recipes.tasks.base import Overrides, Stage
from summ_ops.recipes.tasks.subword_generation import SubwordGenerationTask

_DIRECTIONS = "left-to-right", "right-to-left"


class BidirectionalTask(SubwordGenerationTask):
    may_translate = True
    skipped_label_count = 1  # each direction's start token replaces BOS

    def __init__(self, model_class: type[Model]) -> None:
        super().__init__(model_class)
        self.supported_options |= {"strategy"}

    def get_default_settings(self, device: torch.device, row_count: int, pretrained: Model | None = None) -> Settings:
        settings = replace(super().get_default_settings(device, row_count), streams="synchronous")
        is_small = base.prefers_small_model(device, row_count)
        if issubclass(self.model_class.config_class, TransformerConfig):
            return replace(settings, learning_rate=2e-3 if is_small else 5e-4)
        if is_small:
            return replace(settings, embedding_size=256, layers=1, learning_rate=5e-3)
        return replace(settings, embedding_size=256, layers=2, learning_rate=1e-3)

    def get_default_strategy(self, source_directory: Path | None) -> str | None:
        """A model that was trained in one direction keeps that direction."""
        streams = read_config(source_directory).get("streams") if source_directory else None
        return streams if streams in _DIRECTIONS else "fine-tuning"

    def plan_stages(self, strategy: str | None, overrides: Overrides) -> list[Stage]:
        def create_stage(streams: str, budget_fraction: float) -> Stage:
            return Stage(name=streams, overrides={**overrides, "streams": streams}, budget_fraction=budget_fraction)

        final_overrides = base.omit_architecture_settings(overrides) | {"streams": "synchronous"}
        if strategy == "two-pass":
            final_stage = Stage(
                overrides=final_overrides,
                budget_fraction=0.5,
                initial_stage="left-to-right",
                pseudo_reference_stages=_DIRECTIONS,
            )
            return [create_stage("left-to-right", 0.3), create_stage("right-to-left", 0.2), final_stage]
        if strategy == "fine-tuning":
            final_stage = Stage(
                overrides=final_overrides | {"learning_rate_scale": base.FINE_TUNING_RATE_SCALE},
                budget_fraction=0.15,
                initial_stage="independent",
                pseudo_reference_stages=("independent", "independent"),
                row_fraction=0.1,
            )
            return [create_stage("independent", 0.85), final_stage]
        return [Stage(overrides={**overrides, "streams": strategy})]
