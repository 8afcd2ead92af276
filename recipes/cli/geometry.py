"""`summ-ops problems` and `summ-ops draw`, for the Pointer Network."""

__lazy_modules__ = [
    "summ_ops.recipes.geometry.plotting",
    "summ_ops.recipes.geometry.problems",
    "summ_ops.recipes.inference.solver",
]

import itertools
import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from summ_ops.recipes.cli import options
from summ_ops.recipes.cli.process import load_torch
from summ_ops.recipes.data.documents import list_files
from summ_ops.recipes.data.output_paths import check_output
from summ_ops.recipes.data.output_writer import write_rows, write_text
from summ_ops.recipes.data.rows import read_rows
from summ_ops.recipes.geometry.plotting import render_svg
from summ_ops.recipes.geometry.problems import parse_answer, parse_points
from summ_ops.recipes.inference.solver import Solver
from summ_ops.recipes.settings import GeometryTaskName
from summ_ops.recipes.utils.console import format_count, logger


def generate_problems(
    task: Annotated[GeometryTaskName, Argument()],
    points: Annotated[str, Option(metavar="N[-M]", help="The number of points per problem, or a range.")],
    rows: Annotated[int, Option(min=1, help="The number of problems.")] = 100_000,
    seed: Annotated[int, Option(min=0, help="The random seed. Use different seeds for training and testing.")] = 0,
    output: options.OutputOption = None,
) -> None:
    """Write random problems with exact answers, for a pointer-network."""
    from summ_ops.recipes.geometry.solutions import generate_rows  # needs scipy, an optional dependency

    if not (counts := re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", points)):
        raise ValueError(f"--points must be a count, or a range such as 5-10, not {points!r}")
    if output:
        check_output(output, [])
    write_rows(generate_rows(task, rows, int(counts[1]), int(counts[2] or counts[1]), seed), output)
    if output:
        logger.info(f"Wrote {format_count(rows, 'row')} to {output}")


def draw_solutions(
    context: Context,
    model: Annotated[str, Argument(metavar="MODEL", help="The directory of a pointer-network.")],
    file: options.FileArgument,
    svg: Annotated[Path, Option(metavar="FILE.svg", help="The SVG file to write.")],
    rows: Annotated[int, Option(min=1, help="The number of rows to draw, from the first.")] = 4,
    source: options.SourceOption = "source",
    target: options.TargetOption = "target",
    format: options.FormatOption = None,
    encoding: options.EncodingOption = None,
    no_header: options.NoHeaderOption = None,
    device: options.DeviceOption = None,
) -> None:
    """Draw a pointer-network's answers in blue, over any references in grey."""
    load_torch(context)
    read_options = options.get_read_options(context)
    paths = list_files([file], read_options)
    check_output(svg, paths, "--svg", models=[model])
    first_rows = list(itertools.islice((row for path in paths for row in read_rows(path, read_options)), rows))
    solver, solutions = Solver.from_pretrained(model, device=device), []
    for row, result in zip(first_rows, solver.stream(first_rows, column=source), strict=True):
        points = parse_points(row.get_text(source, "--source"))
        reference = row.get_label_text(target, "--target") if row.has_column(target) or target != "target" else ""
        try:
            solutions.append((points, parse_answer(result.text, len(points)), parse_answer(reference, len(points))))
        except ValueError as error:
            raise ValueError(f"{row.location}: {error}") from None
    write_text(render_svg(solver.model.config.task, solutions), svg)
    logger.info(f"Wrote {svg}")
