"""Updates the tables and the chart in docs/performance/ from benchmark results.

A CPU run replaces the rows of measured.csv that have the same name, CPU, instruction set and thread count. A GPU run
replaces the rows of measured-gpu.json that have the same name and device. The tables are generated from those files.
"""

import argparse
import csv
import json
import re
import statistics
from pathlib import Path

import jinja2

from benchmarks.gpu.tables import format_gpu_tables, merge_gpu_run, read_gpu_run
from benchmarks.harness.cases import IMPORTS
from benchmarks.harness.markdown import format_milliseconds, format_ratio, format_table, format_verdict
from benchmarks.harness.report import MIN_JUDGED_SECONDS

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs" / "performance"
NUMERIC_COLUMNS = ("ours_ms", "peer_ms", "speedup", "memory", "floor")
COLUMNS = ("cpu", "device", "threads", "torch", "row", "shape", "peer", *NUMERIC_COLUMNS, "target", "met")
CHART_LABELS = {
    "pointer_attention paper": "Attention with coverage",
    "copy_log_probs paper": "Extended-vocabulary distribution",
    "window_attention paper": "Window attention, 8,192 tokens",
    "segment_attention paper": "Token-segment attention",
    "copy_loss paper": "Copy loss, 50,000 words",
    "pointer_generator paper": "Pointer-generator, training step",
    "pointer_search paper": "Pointer-generator, beam search",
    "bart base": "BART, training step",
    "summarize batch": "bart-large-cnn, 8 articles",
}
BASELINE_LABELS = {"compiled": "torch.compile", "eager": "eager PyTorch", "ctranslate2": "CTranslate2"}
NOISE_THRESHOLD = 0.95  # two measurements of the same call can differ by this ratio
# By CPUID family and model. Cloud machines report the brand "AMD EPYC" for every generation.
EPYC_GENERATIONS = {(25, 1): "Zen 3", (25, 17): "Zen 4", (26, 2): "Zen 5"}


def describe_cpu(cpu_info):
    brand = cpu_info.get("brand_raw", "")
    generation = "EPYC" in brand and EPYC_GENERATIONS.get((cpu_info.get("family"), cpu_info.get("model")))
    return f"{brand} ({generation})" if generation else brand


def read_cpu_run(path):
    """Yields the rows of measured.csv for a file from pytest's `--benchmark-json`."""
    run = json.loads(path.read_text(encoding="utf-8"))
    if "machine_info" not in run:
        raise ValueError(f"{path} is not from pytest's --benchmark-json. Pass a summary.json with --gpu")
    machine = run["machine_info"]
    if "cuda_backend" in machine["summ_ops"]:
        raise ValueError(f"{path} was measured on a GPU. Pass the summary.json of make gpu-check with --gpu")
    if run["smoke"]:
        raise ValueError(f"{path} is a smoke run, whose times are not meaningful")
    for row in run["rows"]:
        if row["peer"] is None:
            continue
        times = [row["seconds"][name] * 1e3 for name in ("ours", row["peer"])]
        numbers = zip(NUMERIC_COLUMNS, (*times, row["speedup"], row["memory"], row["floor_share"] or None), strict=True)
        yield {
            "cpu": describe_cpu(machine["cpu"]),
            **{name: str(machine["summ_ops"][name]) for name in ("device", "threads", "torch")},
            **{name: row[name] for name in ("row", "shape", "peer")},
            **{name: number and float(f"{number:.4g}") for name, number in numbers},
            "target": row["target"] if row["has_target"] else "",
            "met": format_verdict(row),
        }


def read_measurements(path):
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row | {name: float(row[name]) if row[name] else None for name in NUMERIC_COLUMNS} for row in rows]


def write_measurements(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def merge_rows(old_rows, new_rows, replace_benchmarks):
    """Sorts the result with the widest instruction set and the most threads first."""
    if replace_benchmarks:
        replaced = set(map(get_benchmark_name, new_rows))
        old_rows = [row for row in old_rows if get_benchmark_name(row) not in replaced]
    latest = {(row["cpu"], row["device"], row["threads"], row["row"]): row for row in old_rows + new_rows}
    rows = sorted(latest.values(), key=lambda row: row["row"])
    return sorted(rows, key=lambda row: (row["device"], int(row["threads"]), row["cpu"]), reverse=True)


def group_rows(rows, get_key):
    groups = {}
    for row in rows:
        groups.setdefault(get_key(row), []).append(row)
    return groups


def get_benchmark_name(row):
    return row["row"].split()[0]


def describe_setting(row):
    threads = f"{row['threads']} thread{'s' * (row['threads'] != '1')}"
    return f"{row['cpu']}, {row['device']}, {threads}, torch {row['torch'].partition('+')[0]}"


def format_target_tables(rows):
    def format_row(row):
        return {
            "Row": f"`{row['row']}`",
            "Shape": row["shape"],
            "Time, ms": format_milliseconds(row["ours_ms"]),
            "Speedup": f"{format_ratio(row['speedup'])} {row['peer']}",
            "Memory": f"{row['memory']:.0%}" if row["memory"] else "",
            "Roofline": f"{row['floor']:.0%}" if (row["floor"] or 0) >= 0.005 else "",
            "Target": f"{row['target']}: {row['met'] or 'no verdict'}",
        }

    groups = group_rows(rows, describe_setting)
    return "\n\n".join(f"{name}:\n\n{format_table(list(map(format_row, group)))}" for name, group in groups.items())


def format_speedup_distribution(rows):
    def format_group(setting, group):
        speedups = [row["speedup"] for row in group]
        summary = {"Minimum": min(speedups), "Median": statistics.median(speedups), "Maximum": max(speedups)}
        counts = {"Rows": str(len(group)), "Below 1x": str(sum(speedup < 1 for speedup in speedups))}
        return {"Measured on": setting} | counts | {name: format_ratio(value) for name, value in summary.items()}

    return format_table([format_group(*item) for item in group_rows(rows, describe_setting).items()])


def format_slowdowns(rows):
    """One line for each benchmark that has a row below `NOISE_THRESHOLD`."""
    lines = []
    for _, group in sorted(group_rows(rows, get_benchmark_name).items()):
        if slower_rows := [row for row in group if row["speedup"] < NOISE_THRESHOLD]:
            slowest = min(slower_rows, key=lambda row: row["speedup"])
            lines.append(
                {
                    "Slowest row": f"`{slowest['row']}`",
                    "Speedup": format_ratio(slowest["speedup"]),
                    "Slower rows": f"{len(slower_rows)} of {len(group)}",
                    "Measured on": describe_setting(slowest),
                }
            )
    slower_count = sum(row["speedup"] < 1 for row in rows)
    count = f"{slower_count:,} of the {len(rows):,} rows whose baseline takes over 0.2 ms are below 1x."
    return f"{count} These benchmarks have rows below {NOISE_THRESHOLD}x:\n\n{format_table(lines)}"


def format_cpu_tables(rows):
    judged_rows = [row for row in rows if row["peer"] != IMPORTS and row["peer_ms"] > MIN_JUDGED_SECONDS * 1e3]
    return {
        "targets": format_target_tables([row for row in rows if row["target"]]),
        "wide": format_speedup_distribution([row for row in judged_rows if "wide-" in row["row"]]),
        "slowdowns": format_slowdowns(judged_rows),
    }


def replace_tables(text, tables):
    """Replaces the text between each `<!-- table: NAME -->` and the next `<!-- end -->` with `tables[NAME]`."""
    pattern = r"(<!-- table: (\w+) -->).*?(<!-- end -->)"
    return re.sub(pattern, lambda match: f"{match[1]}\n{tables[match[2]]}\n{match[3]}", text, flags=re.DOTALL)


def render_chart(rows):
    """Each bar is the first row of its name. Asterisks mark the bars whose setting differs from the first bar's."""
    rows_by_name = {row["row"]: row for row in reversed(rows)}
    chart_rows = [rows_by_name[name] for name in CHART_LABELS if name in rows_by_name]
    marks = {setting: "*" * index for index, setting in enumerate(group_rows(chart_rows, describe_setting))}
    bars = [
        {
            "label": CHART_LABELS[row["row"]] + marks[describe_setting(row)],
            "speedup": row["speedup"],
            "baseline": BASELINE_LABELS.get(row["peer"], row["peer"]),
        }
        for row in chart_rows
    ]
    template = (Path(__file__).parent / "chart.svg.jinja").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True, keep_trailing_newline=True).render(
        bars=bars, settings=[f"{mark} {setting}".lstrip() for setting, mark in marks.items()]
    )


def publish_results(cpu_paths, directory=DOCS_DIRECTORY, gpu_paths=(), commit=None, replace_benchmarks=False):
    """Writes nothing unless every input is valid."""
    new_rows = [row for path in cpu_paths for row in read_cpu_run(path)]
    rows = merge_rows(read_measurements(directory / "measured.csv"), new_rows, replace_benchmarks)
    gpu_runs = json.loads((directory / "measured-gpu.json").read_text(encoding="utf-8"))
    for path in gpu_paths:
        gpu_runs = merge_gpu_run(gpu_runs, read_gpu_run(path, commit))
    tables = format_cpu_tables(rows) | format_gpu_tables(gpu_runs)
    texts = {
        "measured-gpu.json": json.dumps(gpu_runs, indent=1) + "\n",
        "performance.md": replace_tables((directory / "performance.md").read_text(encoding="utf-8"), tables),
        "speedups.svg": render_chart(rows),
    }
    write_measurements(directory / "measured.csv", rows)
    for name, text in texts.items():
        (directory / name).write_text(text, encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN.json", help="from pytest's --benchmark-json")
    parser.add_argument(
        "--gpu", action="append", default=[], type=Path, metavar="SUMMARY.json", help="from make gpu-check; repeatable"
    )
    parser.add_argument("--commit", help="the commit that the --gpu files measured")
    parser.add_argument(
        "--replace-benchmarks",
        action="store_true",
        help="first delete every CPU row of the benchmarks in RUN.json, whatever its setting",
    )
    arguments = parser.parse_args()
    if bool(arguments.gpu) != bool(arguments.commit):
        parser.error("--gpu and --commit must be given together, because a GPU machine's source may have no .git")
    try:
        publish_results(arguments.runs, DOCS_DIRECTORY, arguments.gpu, arguments.commit, arguments.replace_benchmarks)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
