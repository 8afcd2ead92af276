"""Builds the GPU tables of performance.md from the summary.json files of `make gpu-check`."""

import json
import re
import sys

from benchmarks.harness.cases import GRAPH
from benchmarks.harness.markdown import format_milliseconds, format_ratio, format_table, format_verdict
from benchmarks.harness.report import format_tally

ROW_FIELDS = ("row", "shape", "dtype", "seconds", "peer", "speedup", "replayed_peer", "replayed_speedup")
ROW_FIELDS += ("missing_peers", "target", "has_target", "met", "memory", "memory_met")
KEY_BY_SECTION = {"rows": "row", "counts": "work"}


def read_gpu_run(path, commit):
    if not re.fullmatch(r"[0-9a-f]{7,40}", commit):
        raise ValueError(f"--commit must be the hash of the commit that was measured, not {commit!r}")
    summary = json.loads(path.read_text(encoding="utf-8"))
    if not {"environment", "dry_run", "rows", "counts"} <= summary.keys() or not summary["environment"]:
        raise ValueError(f"{path} is not a complete summary.json from make gpu-check")
    if summary["dry_run"]:
        raise ValueError(f"{path} is from a dry run (--rehearse), whose times are not meaningful")
    return {
        **{name: summary["environment"][name] for name in ("device", "backend", "python", "torch", "triton")},
        "commit": commit,
        "rows": [{name: row[name] for name in ROW_FIELDS} for row in summary["rows"] if row["peer"]],
        "counts": summary["counts"],
    }


def _remove_incomplete_rows(new_run, runs):
    """A row that was interrupted before its strongest baseline would overstate the published speedup."""
    published = {row["row"]: row for run in reversed(runs) for row in run["rows"]}
    rows = []
    for row in new_run["rows"]:
        untimed = {*row["missing_peers"], "ours" + GRAPH} - row["seconds"].keys()
        if row["row"] in published and (lost := untimed & published[row["row"]]["seconds"].keys()):
            print(f"Skipped {row['row']}: the new run did not time {', '.join(sorted(lost))}", file=sys.stderr)
        else:
            rows.append(row)
    return new_run | {"rows": rows}


def _remove_superseded(runs, *, per_device):
    """Keeps each row and count only in the first of `runs` that has it, and drops the runs that become empty."""
    seen, results = set(), []
    for run in runs:
        result, device = dict(run), run["device"] if per_device else None
        for section, key in KEY_BY_SECTION.items():
            result[section] = [item for item in run[section] if (device, item[key]) not in seen]
            seen.update((device, item[key]) for item in run[section])
        results.append(result)
    return [run for run in results if run["rows"] or run["counts"]]


def merge_gpu_run(runs, new_run):
    """Returns `new_run`, followed by the rows of `runs` that it did not measure on the same device."""
    merged = {}
    for run in _remove_superseded([_remove_incomplete_rows(new_run, runs), *runs], per_device=True):
        combined = merged.setdefault(_describe_run(run), run | {"rows": [], "counts": []})
        for section in KEY_BY_SECTION:
            combined[section] += run[section]
    return list(merged.values())


def _describe_run(run):
    versions = f"Python {run['python']}, torch {run['torch']}, Triton {run['triton']}"
    return f"{run['device']}, commit `{run['commit']}`, the `{run['backend']}` backend, {versions}"


def _format_comparison(row, implementation, baseline, speedup):
    """Returns the cells for the time of summ_ops and for the speedup."""
    time = row["seconds"].get(implementation)
    comparison = baseline and f"{format_ratio(speedup)} {baseline.removesuffix(GRAPH)}"
    return time and format_milliseconds(time * 1e3), comparison


def _format_row(row):
    called = _format_comparison(row, "ours", row["peer"], row["speedup"])
    replayed = _format_comparison(row, "ours" + GRAPH, row["replayed_peer"], row["replayed_speedup"])
    return {
        "Row": f"`{row['row']}`",
        "Shape": row["shape"],
        **dict(
            zip(("Called, ms", "Called speedup", "Replayed, ms", "Replayed speedup"), called + replayed, strict=True)
        ),
        "Memory": row["memory"] and f"{row['memory']:.0%}",
        "Target": row["has_target"] and f"{row['target']}: {format_verdict(row) or 'no verdict'}",
        "Not timed": ", ".join(row["missing_peers"]),
    }


def _format_run(run):
    rows = sorted(run["rows"], key=lambda row: (not row["has_target"], row["row"]))
    counts = [
        {"Count": count["work"], "Measured": count["count"], "Target": f"{count['target']}: {format_verdict(count)}"}
        for count in run["counts"]
    ]
    tables = [format_table(lines) for lines in (list(map(_format_row, rows)), counts) if lines]
    return "\n\n".join([f"{_describe_run(run)}. {format_tally(rows)}".rstrip(), *tables])


def format_gpu_tables(runs):
    """Returns the tables by name. They show the most recent measurement of each row, on whichever device."""
    runs = _remove_superseded(runs, per_device=False)
    slower_rows = [
        {name: cells[name] for name in ("Row", "Called speedup", "Replayed speedup")}
        | {"Measured on": f"{run['device']}, `{run['commit']}`"}
        for run in runs
        for row in run["rows"]
        if min(row["speedup"], row["replayed_speedup"] or 1) < 1 and (cells := _format_row(row))
    ]
    return {
        "gpu": "\n\n".join(map(_format_run, runs)) or "Nothing has been measured.",
        "gpu_slowdowns": format_table(slower_rows),
    }
