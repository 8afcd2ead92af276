"""Renders solutions as SVG. The output contains no text from the input."""

import itertools
from collections.abc import Sequence

from summ_ops.recipes.geometry.problems import Points, drop_closing_point, normalize_points

_PANEL_SIZE, _MARGIN, _COLUMN_COUNT = 240, 20, 4


def render_svg(task: str, solutions: Sequence[tuple[Points, list[int], list[int]]]) -> str:
    """Draws a panel for each (points, prediction, reference). The prediction is blue, over the reference in grey."""
    width, height = min(len(solutions), _COLUMN_COUNT) * _PANEL_SIZE, -(-len(solutions) // _COLUMN_COUNT) * _PANEL_SIZE
    elements = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for index, (points, prediction, reference) in enumerate(solutions):
        row, column = divmod(index, _COLUMN_COUNT)
        origin = [column * _PANEL_SIZE + _MARGIN, (row + 1) * _PANEL_SIZE - _MARGIN]
        coordinates = (normalize_points(points) * (_PANEL_SIZE - 2 * _MARGIN) * [1, -1] + origin).round(1).tolist()
        for answer, color, stroke in (reference, "#ddd", 7), (prediction, "#1565c0", 1.5):
            for polygon in itertools.batched(answer, 3) if task == "delaunay" else [drop_closing_point(answer)]:
                vertices = " ".join("{},{}".format(*coordinates[vertex]) for vertex in polygon)
                elements.append(f'<polygon points="{vertices}" fill="none" stroke="{color}" stroke-width="{stroke}"/>')
        elements += [f'<circle cx="{x}" cy="{y}" r="3"/>' for x, y in coordinates]
    start_tag = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" stroke-linejoin="round">'
    return "\n".join([start_tag, *elements, "</svg>\n"])
