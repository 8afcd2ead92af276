"""Solves geometry problems with a trained Pointer Network."""

from collections.abc import Sequence
from typing import Any

import torch

from summ_ops.recipes.data.batching import pad_sources
from summ_ops.recipes.data.rows import Row
from summ_ops.recipes.geometry.metrics import compute_tour_length
from summ_ops.recipes.geometry.problems import Points, format_answer, normalize_points, parse_points
from summ_ops.recipes.inference.predictor import EMPTY_SUMMARY, Input, PredictFunction, Predictor, Summary


class Solver(Predictor):
    """A result's text is the answer, for TSP the shortest tour among the beams. The only option is `num_beams`."""

    model: Any

    def _read_input(self, row: Row, column: str, second_column: str | None) -> Input:
        texts = super()._read_input(row, column, second_column)
        try:
            parse_points(texts[0])
        except ValueError as error:
            raise ValueError(f"{row.location}: {error}") from None
        return texts

    def _build_predict_function(self, **options: Any) -> PredictFunction:
        self._reject_options(name for name in options if name != "num_beams")
        beam_count = self._check_search_limits(self.model.resolve_generation_config(**options)).num_beams
        return lambda inputs: self._solve_window(
            [normalize_points(parse_points(text)) for text, _ in inputs], beam_count
        )

    def _solve_window(self, problems: Sequence[Points], beam_count: int) -> list[Summary]:
        task, results = self.model.config.task, [EMPTY_SUMMARY] * len(problems)
        sequence_count = beam_count if task == "tsp" else 1
        for batch in self._split_batches(list(map(len, problems)), beam_count):
            points, mask = pad_sources([torch.from_numpy(problems[index]).float() for index in batch], self.device)
            output = self.model.generate(
                points, mask, num_beams=beam_count, num_return_sequences=sequence_count, return_dict_in_generate=True
            )
            sequences = zip(*(field.tolist() for field in output), strict=True)
            for index in batch:
                beams = [next(sequences) for _ in range(sequence_count)]
                answers = [
                    ([slot - 1 for slot in ids[1 : length - 1]], score) for ids, score, length in beams if length
                ]
                answer, score = min(answers, key=lambda pair: round(compute_tour_length(problems[index], pair[0]), 9))
                results[index] = Summary(format_answer(task, answer), len(problems[index]), "stop", score)
        return results
