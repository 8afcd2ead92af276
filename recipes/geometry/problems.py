"""Parses and formats points and answers, and defines the canonical order of each answer.

As in the files of Vinyals et al. (2015), points are `x1 y1 x2 y2 ...`, and an answer holds 1-based indices.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from summ_ops.recipes.tokenization.base import Tokenizer
from summ_ops.recipes.utils import size_limits

Points = np.ndarray  # [n,2]
TASK_DETECTION_ROW_COUNT, _MIN_TOUR_DETECTION_POINTS = 1_000, 30


class PointsTokenizer(Tokenizer):
    """The placeholder tokenizer of a Pointer Network, which has no vocabulary to save."""

    def __len__(self) -> int:
        return 1

    def __str__(self) -> str:
        return "points"

    def save_pretrained(self, directory: str | Path) -> None:
        pass


def parse_points(text: str) -> Points:
    numbers = text.split(maxsplit=2 * size_limits.MAX_POINTS)
    if len(numbers) > 2 * size_limits.MAX_POINTS:
        raise ValueError(f"the number of points can be at most {size_limits.MAX_POINTS:,}")
    try:
        points = np.array(numbers, dtype=np.float64).reshape(-1, 2)
    except ValueError:
        raise ValueError(f"points must be pairs of numbers, 'x1 y1 x2 y2 ...', not {text[:40]!r}") from None
    if not np.isfinite(points).all():
        raise ValueError(f"points must be finite, not {text[:40]!r}")
    return points


def parse_answer(text: str, count: int) -> list[int]:
    """Returns 0-based indices into `count` points."""
    words = text.split()
    if not all(word.isdecimal() and len(word) < 10 and 1 <= int(word) <= count for word in words):
        raise ValueError(f"an answer must be integers from 1 to {count}, not {text[:40]!r}")
    return [int(word) - 1 for word in words]


def format_answer(task: str, answer: Sequence[int]) -> str:
    """Repeats the first point of a tour at its end, as the published files do."""
    return " ".join(str(index + 1) for index in [*answer, *(answer[:1] if task == "tsp" else ())])


def normalize_points(points: Points) -> Points:
    """Maps points into the unit square, where models are trained. Answers are invariant to shift and scale."""
    if not len(points) or (points.min() >= 0 and points.max() <= 1):
        return points
    shifted = points - points.min(0)
    return shifted / (shifted.max() or 1)


def detect_task(problems: Sequence[tuple[Points, list[int]]]) -> str | None:
    """Infers the task from the answers, or returns None. With few points, a hull can be the same as a tour."""
    if all(
        len(answer) > 1 and answer[0] == answer[-1] and len(set(answer)) == len(answer) - 1 for _, answer in problems
    ):
        if any(len(answer) <= len(points) for points, answer in problems):
            return "convex-hull"
        return "tsp" if sum(max(len(points) - 3, 0) for points, _ in problems) >= _MIN_TOUR_DETECTION_POINTS else None
    if all(len(answer) % 3 == 0 for _, answer in problems) and any(len(set(a)) < len(a) - 1 for _, a in problems):
        return "delaunay"
    return None


def check_task(task: str, detected_task: str | None) -> None:
    if detected_task not in (None, task):
        raise ValueError(f"the answers are for {detected_task}, not for {task}")


def drop_closing_point(answer: Sequence[int]) -> list[int]:
    """Removes any repetition of the first point at the end of a polygon or tour."""
    return list(answer[:-1] if len(answer) > 1 and answer[0] == answer[-1] else answer)


def compute_signed_area(points: Points, cycle: Sequence[int]) -> float:
    """Positive for a counter-clockwise cycle."""
    vertices = points.take(cycle, 0).tolist()
    return sum(x * v - y * u for (x, y), (u, v) in zip(vertices, vertices[1:] + vertices[:1], strict=True)) / 2


def canonicalize_answer(task: str, points: Points, answer: Sequence[int]) -> list[int]:
    """Orders a cycle counter-clockwise from its lowest index, which a hull repeats, and triangles by incenter."""
    if task == "delaunay":
        if len(answer) % 3 or len(answer) > 3 * (2 * len(points) - 5):
            raise ValueError(f"{len(answer)} numbers cannot be the triangles of {len(points)} points")
        triangles = np.sort(np.array(answer, dtype=np.int64).reshape(-1, 3))
        vertices = points[triangles]
        sides = np.linalg.norm(vertices[:, [1, 2, 0]] - vertices[:, [2, 0, 1]], axis=2, keepdims=True)
        x, y = ((sides * vertices).sum(1) / sides.sum(1).clip(min=1e-30)).T
        return triangles[np.lexsort((y, x))].flatten().tolist()
    cycle = drop_closing_point(answer)
    if len(set(cycle)) < len(cycle) or (task == "tsp" and len(cycle) < len(points)):
        raise ValueError("a tour must visit every point once" if task == "tsp" else "a hull cannot repeat a vertex")
    if compute_signed_area(points, cycle) < 0:
        cycle.reverse()
    first = cycle.index(min(cycle))
    return cycle[first:] + cycle[: first + (task == "convex-hull")]
