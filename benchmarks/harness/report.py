"""Summarizes the measurement records of a run, and formats them for the terminal."""

import dataclasses
import importlib.metadata
import io
import platform

import torch
from rich import box
from rich.console import Console
from rich.table import Table

import summ_ops
from benchmarks.harness.cases import DEVICE, GRAPH, IMPORTS, Target
from summ_ops.backends import get_default_backend, get_unavailable_reason

# A row without a target must be as fast as its fastest baseline, if that baseline takes longer than this.
MIN_JUDGED_SECONDS = 0.2e-3
VERDICTS = {True: " met", False: " MISSED", None: ""}


def get_environment():
    """Returns the hardware and the versions. On a GPU, the first call builds the CUDA library."""
    triton = next(importlib.metadata.distributions(name="triton"), None)
    return {
        "device": torch.cuda.get_device_name() if DEVICE == "cuda" else torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "backend": get_default_backend(DEVICE),
        **({"cuda_backend": get_unavailable_reason("cuda") or "built"} if DEVICE == "cuda" else {}),
        "summ_ops": summ_ops.__version__,
        "torch": torch.__version__,
        "triton": triton and triton.version,
        "python": platform.python_version(),
    }


def format_environment(environment):
    return ", ".join(f"{name} {value}" for name, value in environment.items())


def summarize_records(records, device=DEVICE):
    """Returns a summary of each row in which summ_ops was timed. Failed or deselected baselines may be missing."""
    by_row = {}
    for record in records:
        by_row.setdefault(record["row"], {})[record["implementation"]] = record
    return [_summarize_row(row_records, device) for row_records in by_row.values() if "ours" in row_records]


def _compare_with_fastest(times, suffix):
    """Compares with the fastest called baseline, or the fastest replayed one if `suffix` is `GRAPH`."""
    baselines = [name for name in times if not name.startswith("ours") and name.endswith(GRAPH) == bool(suffix)]
    if not baselines or "ours" + suffix not in times:
        return None
    fastest = min(baselines, key=times.get)
    return {"baseline": fastest, "speedup": times[fastest] / times["ours" + suffix]}


def _combine_verdicts(verdicts):
    """Three-valued AND, in which None is unknown."""
    return False if False in verdicts else None if None in verdicts else True


def _format_target(target, first_baseline):
    roofline = f" or {target['roofline_ratio']:g}x roofline" if target["roofline_ratio"] else ""
    eager = f", {target['eager_speedup']:g}x {first_baseline}" if target["eager_speedup"] else ""
    return f"{target['speedup']:g}x{roofline}{eager}"


def _summarize_row(records, device):
    """The keys are saved in JSON files and in measured.csv, where a baseline is `peer` and the roofline is `floor`."""
    record, times = records["ours"], {name: record["seconds"] for name, record in records.items()}
    baselines = [name for name in record["implementations"] if not name.startswith("ours")]
    first_baseline = baselines[0]
    missing_baselines = [name for name in baselines if name not in times]
    eager_speedup = times[first_baseline] / times["ours"] if first_baseline in times else None
    called, replayed = _compare_with_fastest(times, ""), _compare_with_fastest(times, GRAPH)
    best_seconds = min(time for name, time in times.items() if name.startswith("ours"))
    bounds = {name: min(r["roofline_seconds"][name] for r in records.values()) for name in record["roofline_seconds"]}
    resource, roofline = max(bounds.items(), key=lambda item: item[1])
    has_target = bool(record["target"]) and record["target"]["device"] == device
    target = record["target"] if has_target else dataclasses.asdict(Target(speedup=1))

    target_text, called_met, replayed_met, met = None, None, None, None
    if has_target or (called and called["baseline"] != IMPORTS and times[called["baseline"]] > MIN_JUDGED_SECONDS):
        target_text = _format_target(target, first_baseline)
        # A GPU run is too expensive to repeat for one failed baseline, so it is judged against the others.
        if called and not (has_target and device == "cpu" and missing_baselines):
            is_valid_bound = roofline <= times[called["baseline"]]  # otherwise it was measured under load
            is_near_roofline = is_valid_bound and times["ours"] <= (target["roofline_ratio"] or 0) * roofline
            called_met = is_near_roofline or called["speedup"] >= target["speedup"]
            if target["eager_speedup"]:
                called_met = _combine_verdicts([called_met, eager_speedup and eager_speedup >= target["eager_speedup"]])
        replayed_met = replayed and replayed["speedup"] >= target["speedup"]
        has_replay = "ours" + GRAPH in record["implementations"]
        met = _combine_verdicts([called_met, replayed_met]) if has_replay else called_met
    baseline_bytes = records[first_baseline]["peak_bytes"] if first_baseline in records else None
    memory = baseline_bytes and record["peak_bytes"] / baseline_bytes
    return {
        "row": record["row"],
        "shape": record["shape"],
        "dtype": record["dtype"],
        "seconds": times,
        "tokens_per_second": record["token_count"] / times["ours"],
        "peer": called and called["baseline"],
        "speedup": called and called["speedup"],
        "replayed_peer": replayed and replayed["baseline"],
        "replayed_speedup": replayed and replayed["speedup"],
        "missing_peers": missing_baselines,
        "speedup_over_eager": eager_speedup,
        "target": target_text,
        "has_target": has_target,
        "called_met": called_met,
        "replayed_met": replayed_met,
        "met": met,
        "peak_bytes": record["peak_bytes"],
        "memory": memory,
        "memory_target": target["memory"],
        "memory_met": memory <= target["memory"] if memory and target["memory"] else None,
        "floor_share": roofline / best_seconds,
        "bound": resource,
    }


def _format_cells(row):
    def format_value(value, template):
        return "" if value is None else template.format(value)

    def format_time(implementation):
        time = row["seconds"].get(implementation)
        return time and f"{time * 1e3:.{0 if time >= 0.1 else 1 if time >= 0.01 else 3}f}"

    return {
        "row": row["row"],
        "shape": row["shape"],
        "ours ms": format_time("ours"),
        "tokens/s": format_value(row["tokens_per_second"], "{:,.0f}"),
        "baseline": row["peer"],
        "baseline ms": format_time(row["peer"]),
        "speedup": format_value(row["speedup"], "{:.2f}x"),
        "vs first": format_value(row["speedup_over_eager"], "{:.2f}x"),
        "graph ms": format_time("ours" + GRAPH),
        "graph baseline": row["replayed_peer"] and row["replayed_peer"].removesuffix(GRAPH),
        "graph baseline ms": format_time(row["replayed_peer"]),
        "graph speedup": format_value(row["replayed_speedup"], "{:.2f}x"),
        "target": format_value(row["target"], "{}") + VERDICTS[row["met"]],
        "not timed": ",".join(row["missing_peers"]),
        "MiB": format_value(row["peak_bytes"] and row["peak_bytes"] / 2**20, "{:.1f}"),
        "of first": format_value(row["memory"], "{:.1%}"),
        "limit": format_value(row["memory_target"], "{:.1%}") + VERDICTS[row["memory_met"]],
        "roofline": f"{row['floor_share']:.0%} {row['bound']}",
    }


def render_table(lines):
    """Returns a plain-text table of dicts that have the same keys, without its empty columns."""
    columns = [name for name in lines[0] if any(line[name] for line in lines)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for name in columns:
        table.add_column(name, justify="left" if name in (columns[0], "shape") else "right")
    for line in lines:
        table.add_row(*(str(line[name] or "") for name in columns))
    text = io.StringIO()
    Console(file=text, width=320, markup=False, color_system=None).print(table)
    return text.getvalue()


def format_tally(summaries):
    """Counts the GPU rows with targets that are faster than their baselines, and those that meet the target."""
    rows = [row for row in summaries if row["has_target"] and row["speedup"] and row["replayed_speedup"]]
    called, replayed = (sum(row[name] > 1 for row in rows) for name in ("speedup", "replayed_speedup"))
    met = sum(row["met"] is True and row["memory_met"] is not False for row in rows)
    tally = f"{called} are faster when called, {replayed} when replayed, and {met} meet their target."
    return f"Of {len(rows)} rows with targets that were timed in both modes, {tally}" if rows else ""


def format_results(summaries, counts=()):
    sections = [render_table(list(map(_format_cells, summaries))), format_tally(summaries)] if summaries else []
    if counts:
        lines = [{**count, "target": count["target"] + VERDICTS[count["met"]], "met": None} for count in counts]
        sections.append(render_table(lines))
    return "".join(f"{section.rstrip()}\n" for section in sections if section)
