"""The Pointer Network's problems: convex hulls, Delaunay triangulations and travelling-salesman tours."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from summ_ops.models import Model, ModelConfig
from summ_ops.recipes.data.batching import Example, to_id_tensor
from summ_ops.recipes.data.pairs import Pair, Pairs, convert_pairs
from summ_ops.recipes.geometry import problems
from summ_ops.recipes.geometry.problems import Points, PointsTokenizer
from summ_ops.recipes.settings import ConfigError, Settings
from summ_ops.recipes.tasks.base import Task
from summ_ops.recipes.tasks.dataset import TrainingDataset
from summ_ops.recipes.tasks.word_generation import get_recurrent_settings
from summ_ops.recipes.utils.console import format_count, logger


class GeometryTask(Task):
    """`problem` is the model's `task`, if that is known yet."""

    output_type, target_type = "points", "list"

    def __init__(self, model_class: type[Model], problem: str | None) -> None:
        super().__init__(model_class)
        self.default_metric = problem or "convex-hull"
        self.supported_options -= {"vocab_size", "dropout", "label_smoothing", "max_source_tokens", "max_target_tokens"}

    def get_default_settings(self, device: torch.device, row_count: int, pretrained: Model | None = None) -> Settings:
        settings = get_recurrent_settings(device, row_count)
        return replace(settings, embedding_size=32, batch_size=128, learning_rate=6e-3, weight_decay=0.0)

    def build_model(self, dataset: TrainingDataset, settings: Settings) -> tuple[Model, PointsTokenizer]:
        if not (problem := settings.task or _detect_problem(dataset.pairs)):
            raise ConfigError("the answers do not identify the problem; give `task` convex-hull, delaunay or tsp")
        return self.create_model(asdict(settings) | {"vocab_size": 1, "task": problem}), PointsTokenizer()

    def get_model_settings(self, config: ModelConfig) -> dict[str, Any]:
        return {name: value for name, value in super().get_model_settings(config).items() if name != "vocab_size"}

    def load_tokenizer(self, directory: Path, config: ModelConfig) -> PointsTokenizer:
        return PointsTokenizer()

    def encode_examples(
        self, dataset: TrainingDataset, model: Any, tokenizer: PointsTokenizer, settings: Settings
    ) -> Iterator[Example]:
        problem = model.config.task

        def encode_pair(pair: Pair) -> Example:
            points, answer = _parse_pair(pair)
            points = problems.normalize_points(points)
            labels = [index + 1 for index in problems.canonicalize_answer(problem, points, answer)]
            source = torch.from_numpy(points.astype(np.float32))
            return Example(source, to_id_tensor([*labels, model.config.eos_token_id]), location=pair.location)

        yield from dataset.track_rows(convert_pairs(dataset.pairs, encode_pair))
        problems.check_task(problem, _detect_problem(dataset.pairs))
        logger.info(f"{dataset.name}: {format_count(len(dataset.pairs), 'row')} for {problem}")


def _parse_pair(pair: Pair) -> tuple[Points, list[int]]:
    points = problems.parse_points(pair.texts[0])
    return points, problems.parse_answer(pair.texts[1], len(points))


def _detect_problem(pairs: Pairs) -> str | None:
    sample = itertools.islice(pairs, problems.TASK_DETECTION_ROW_COUNT)
    return problems.detect_task(list(convert_pairs(sample, _parse_pair)))
