import itertools
import math

import numpy as np
import pytest

from summ_ops.recipes.geometry import metrics, solutions
from summ_ops.recipes.geometry.problems import canonicalize_answer, detect_task, parse_answer, parse_points
from summ_ops.recipes.geometry.solutions import generate_rows, solve_problems

SQUARE = "0 0 1 1 1 0 0 1 0.5 0.25"  # its vertices, and an interior point
TASKS = ["convex-hull", "delaunay", "tsp"]


def generate_problems(task, rows, min_points, max_points):
    return [
        (points := parse_points(row["source"]), parse_answer(row["target"], len(points)))
        for row in generate_rows(task, rows, min_points, max_points)
    ]


def compute_orientation(a, b, c):
    return (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])


def test_every_point_is_left_of_each_hull_edge():
    for points, hull in generate_problems("convex-hull", 200, 3, 12):
        assert hull[0] == hull[-1] == min(hull)
        assert all(
            compute_orientation(points[a], points[b], c) >= 0 for a, b in itertools.pairwise(hull) for c in points
        )


def test_triangles_have_empty_circumcircles():
    def has_empty_circumcircle(points, triangle):
        lifted = np.c_[points, (points**2).sum(1), np.ones(len(points))]
        sides = [np.linalg.det(lifted[[*triangle, other]]) for other in set(range(len(points))) - set(triangle)]
        return all(side * compute_orientation(*points[list(triangle)]) < 0 for side in sides)

    for points, answer in generate_problems("delaunay", 30, 3, 8):
        expected = {
            triple for triple in itertools.combinations(range(len(points)), 3) if has_empty_circumcircle(points, triple)
        }
        assert set(map(tuple, np.reshape(answer, (-1, 3)).tolist())) == expected


@pytest.mark.parametrize("max_cities", [15, 0], ids=["held-karp", "integer-program"])
def test_tours_are_optimal(max_cities, monkeypatch):
    monkeypatch.setattr(solutions, "_MAX_HELD_KARP_CITIES", max_cities)
    for points, tour in generate_problems("tsp", 25, 3, 8):
        lengths = [
            sum(math.dist(points[a], points[b]) for a, b in itertools.pairwise(order))
            for order in [tour, *([0, *rest, 0] for rest in itertools.permutations(range(1, len(points))))]
        ]
        assert sorted(tour) == [0, *range(len(points))]
        assert lengths[0] == pytest.approx(min(lengths))


def test_tour_solvers_agree_on_clustered_points(monkeypatch):
    clusters = np.random.default_rng(0).random((5, 12, 2)) * 0.2 + np.arange(12)[:, None] // 4
    expected = list(solve_problems("tsp", clusters))
    monkeypatch.setattr(solutions, "_MAX_HELD_KARP_CITIES", 0)
    assert list(solve_problems("tsp", clusters)) == expected


@pytest.mark.parametrize("task", TASKS)
def test_rows_are_seeded_and_their_task_is_detected(task):
    first, repeated, other = (list(generate_rows(task, 40, 5, 7, seed)) for seed in (1, 1, 2))
    assert first == repeated != other
    assert {len(row["source"].split()) for row in first} == {10, 12, 14}
    assert detect_task(generate_problems(task, 40, 5, 7)) == task


def test_answers_are_canonicalized():
    points = parse_points(SQUARE)
    assert canonicalize_answer("convex-hull", points, [1, 2, 0, 3]) == [0, 2, 1, 3, 0]
    assert canonicalize_answer("tsp", points, [3, 1, 2, 4, 0, 3]) == [0, 4, 2, 1, 3]
    assert canonicalize_answer("delaunay", points, [4, 1, 2, 3, 4, 0]) == [0, 3, 4, 1, 2, 4]


def test_metrics():
    def score_answers(task, predictions, reference):
        return metrics.score_answers(task, [SQUARE] * len(predictions), predictions, [reference] * len(predictions))

    hulls = ["2 3 1 4", "1 3 2 1", "1 2 3 4 1", ""]
    assert score_answers("convex-hull", hulls, "1 3 2 4 1") == {"accuracy": 25, "simple": 50, "area": 75}
    assert score_answers("delaunay", ["5 4 1 2 3 5", "1 4 5 1 2 3"], "1 4 5 2 3 5") == {"accuracy": 50, "coverage": 75}
    optimal_length = 3 + 2 * math.hypot(0.5, 0.25)
    expected = {
        "valid": 50,
        "length": optimal_length + 2 * 2**0.5 - 2,
        "reference_length": optimal_length,
        "gap": 100 * (2 * 2**0.5 - 2) / optimal_length,
    }
    assert score_answers("tsp", ["1 5 3 4 2 1", "1 2 3 1"], "1 5 3 2 4 1") == pytest.approx(expected)
