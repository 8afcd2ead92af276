"""Exact solvers, and seeded generation of random problems."""

from collections.abc import Iterator

import numpy as np

from summ_ops.recipes.geometry.problems import Points, canonicalize_answer, format_answer
from summ_ops.recipes.utils import size_limits
from summ_ops.recipes.utils.optional_dependencies import require_train_extra

with require_train_extra("scipy", "geometry"):
    import scipy  # loads each submodule on first use

_MIN_POINTS = 3
_MAX_HELD_KARP_CITIES = 15  # with more cities, the integer program is faster
_MAX_TABLE_FLOATS = 1 << 21
_MAX_BATCH_ROWS = 4_096
_DECIMALS = 6


def generate_rows(
    task: str, row_count: int, min_points: int, max_points: int, seed: int = 0
) -> Iterator[dict[str, str]]:
    """Yields rows of `min_points` to `max_points` points, uniform in the unit square, with exact answers."""
    if not _MIN_POINTS <= min_points <= max_points:
        raise ValueError(f"--points must be a count from {_MIN_POINTS} up, or a range such as 5-10")
    if task == "tsp" and max_points > size_limits.MAX_CITIES:
        raise ValueError(f"exact tours are too slow above {size_limits.MAX_CITIES} points")
    size_limits.check_size("--points", max_points, size_limits.MAX_POINTS)
    generator, batch_size = np.random.default_rng(seed), min(_MAX_BATCH_ROWS, _MAX_TABLE_FLOATS // max_points)
    for start in range(0, row_count, batch_size):
        counts = generator.integers(min_points, max_points + 1, min(batch_size, row_count - start))
        solved = {}
        for count in np.unique(counts).tolist():
            problems = generator.random(((counts == count).sum(), count, 2)).round(_DECIMALS)
            solved[count] = zip(problems, solve_problems(task, problems), strict=True)
        for points, answer in (next(solved[count]) for count in counts.tolist()):
            yield {"source": " ".join(map(str, points.flatten().tolist())), "target": format_answer(task, answer)}


def solve_problems(task: str, problems: np.ndarray) -> Iterator[list[int]]:
    """Yields the canonical answer to each of `problems` [B,n,2]."""
    if task == "tsp":
        answers = _find_shortest_tours(problems)
    elif task == "convex-hull":
        answers = (scipy.spatial.ConvexHull(points, qhull_options="QJ").vertices.tolist() for points in problems)
    else:
        answers = (_triangulate_points(points) for points in problems)
    return (canonicalize_answer(task, points, answer) for points, answer in zip(problems, answers, strict=True))


def _triangulate_points(points: Points) -> list[int]:
    return [0, 1, 2] if len(points) == _MIN_POINTS else scipy.spatial.Delaunay(points).simplices.flatten().tolist()


def _find_shortest_tours(problems: np.ndarray) -> Iterator[list[int]]:
    count = problems.shape[1]
    use_held_karp = count <= _MAX_HELD_KARP_CITIES
    batch_size = max(_MAX_TABLE_FLOATS // (count << (count - 1)), 64) if use_held_karp else 1
    for start in range(0, len(problems), batch_size):
        batch = problems[start : start + batch_size]
        distances = np.linalg.norm(batch[:, :, None] - batch[:, None], axis=3)
        yield from _run_held_karp(distances).tolist() if use_held_karp else map(_run_branch_and_cut, distances)


def _run_held_karp(distances: np.ndarray) -> np.ndarray:
    """Returns tours [B,n] for `distances` [B,n,n]. The batch is the innermost axis, so that NumPy vectorizes it."""
    batch, city_count = len(distances), distances.shape[1] - 1
    inner_distances, start_distances = np.ascontiguousarray(distances[:, :-1, :-1].T), distances[:, -1, :-1].T
    # costs[visited, j] is the minimum length of a path from the last city, through the set `visited`, to city j.
    costs = np.full((1 << city_count, city_count, batch), np.inf)
    cities = np.arange(city_count)
    costs[1 << cities, cities] = start_distances
    for visited in range(1, 1 << city_count):
        is_visited = (visited >> cities) & 1 > 0
        ends, successors = cities[is_visited], cities[~is_visited]
        extended_costs = costs[visited, ends] + inner_distances[successors[:, None], ends]
        costs[visited | 1 << successors, successors] = extended_costs.min(1)

    rows, remaining, next_distances = np.arange(batch), np.full(batch, (1 << city_count) - 1), start_distances.T
    tours = np.full((batch, city_count + 1), city_count)
    for position in range(city_count):
        tours[:, position] = city = (costs[remaining, :, rows] + next_distances).argmin(1)
        remaining, next_distances = remaining ^ 1 << city, inner_distances[city, :, rows]
    return tours


def _run_branch_and_cut(distances: np.ndarray) -> list[int]:
    """Requires two edges at each city, and adds subtour elimination constraints until one tour remains."""
    count = len(distances)
    ends = np.stack(np.triu_indices(count, 1))
    edge_count = ends.shape[1]
    incidence = scipy.sparse.coo_array((np.ones(2 * edge_count), (ends.flatten(), np.tile(np.arange(edge_count), 2))))
    constraints = [scipy.optimize.LinearConstraint(incidence, 2, 2)]
    while True:
        result = scipy.optimize.milp(
            distances[*ends], constraints=constraints, integrality=1, bounds=(0, 1), options={"mip_rel_gap": 0}
        )
        graph = scipy.sparse.csr_array((np.ones(count), ends[:, result.x > 0.5].astype(np.int32)), shape=(count, count))
        subtour_count, subtour_labels = scipy.sparse.csgraph.connected_components(graph, directed=False)
        if subtour_count == 1:
            return scipy.sparse.csgraph.depth_first_order(graph, 0, directed=False, return_predecessors=False).tolist()
        members = subtour_labels == np.arange(subtour_count)[:, None]
        constraints.append(scipy.optimize.LinearConstraint(members[:, ends].all(1), ub=members.sum(1) - 1))
