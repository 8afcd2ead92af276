"""The metrics of Vinyals et al. (2015)."""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean

from summ_ops.recipes.geometry.problems import (
    TASK_DETECTION_ROW_COUNT,
    Points,
    check_task,
    compute_signed_area,
    detect_task,
    drop_closing_point,
    parse_answer,
    parse_points,
)


def score_answers(
    task: str, sources: Sequence[str], predictions: Sequence[str], references: Sequence[str]
) -> dict[str, float]:
    """Returns means over the rows, as percentages except for lengths. Areas and lengths omit invalid predictions."""
    score_row = {"convex-hull": _score_hull, "delaunay": _score_triangulation, "tsp": _score_tour}[task]
    problems = []
    for number, (source, prediction, reference) in enumerate(zip(sources, predictions, references, strict=True), 1):
        try:
            points = parse_points(source)
            problems.append((points, parse_answer(prediction, len(points)), parse_answer(reference, len(points))))
        except ValueError as error:
            raise ValueError(f"The data, row {number:,}: {error}") from error
    check_task(task, detect_task([(points, expected) for points, _, expected in problems[:TASK_DETECTION_ROW_COUNT]]))
    rows = list(itertools.starmap(score_row, problems))
    names = dict.fromkeys(name for row in rows for name in row)
    scores = {name: fmean(row[name] for row in rows if name in row) for name in names}
    if scores.get("reference_length"):
        scores["gap"] = 100 * (scores["length"] / scores["reference_length"] - 1)
    return scores


def compute_tour_length(points: Points, cycle: Sequence[int]) -> float:
    vertices = points.take(cycle, 0).tolist()
    return sum(map(math.dist, vertices, vertices[1:] + vertices[:1]))


def _score_hull(points: Points, prediction: list[int], reference: list[int]) -> dict[str, float]:
    actual, expected = drop_closing_point(prediction), drop_closing_point(reference)
    is_simple, hull_area = _is_simple_polygon(points, actual), abs(compute_signed_area(points, expected))
    is_correct = len(actual) == len(expected) and _get_edges(actual) == _get_edges(expected)
    scores = {"accuracy": 100.0 * is_correct, "simple": 100.0 * is_simple}
    if is_simple and hull_area:  # any polygon on these points lies inside the hull, so its area is the intersection
        scores["area"] = 100 * abs(compute_signed_area(points, actual)) / hull_area
    return scores


def _score_triangulation(points: Points, prediction: list[int], reference: list[int]) -> dict[str, float]:
    actual, expected = (set(map(frozenset, itertools.batched(answer, 3))) for answer in (prediction, reference))
    return {"accuracy": 100.0 * (actual == expected), "coverage": 100 * len(actual & expected) / len(expected)}


def _score_tour(points: Points, prediction: list[int], reference: list[int]) -> dict[str, float]:
    actual = drop_closing_point(prediction)
    if sorted(actual) != list(range(len(points))):
        return {"valid": 0.0}
    return {
        "valid": 100.0,
        "length": compute_tour_length(points, actual),
        "reference_length": compute_tour_length(points, drop_closing_point(reference)),
    }


def _get_edges(cycle: list[int]) -> set[frozenset[int]]:
    return set(map(frozenset, zip(cycle, cycle[1:] + cycle[:1], strict=True)))


def _is_simple_polygon(points: Points, cycle: list[int]) -> bool:
    def separates_points(line: frozenset[int], ends: frozenset[int]) -> bool:
        return math.prod(compute_signed_area(points, [*line, end]) for end in ends) < 0

    if len(cycle) < 3 or len(set(cycle)) < len(cycle):
        return False
    edge_pairs = itertools.combinations(_get_edges(cycle), 2)
    return not any(separates_points(a, b) and separates_points(b, a) for a, b in edge_pairs if not a & b)
