"""Sweeps the Triton kernels' launch configurations on a GPU, in under nine minutes, and updates tuning.json."""

import json
import statistics
import sys

from benchmarks.gpu.stage_runner import ROOT, Phase, Stage, create_parser, parse_arguments, read_results, run_phases
from benchmarks.harness.report import render_table

TABLE_PATH = ROOT / "kernels" / "triton" / "tuning.json"
MIN_MEAN_SPEEDUP, MIN_CASE_SPEEDUP = 1.02, 0.97
COMPILE_STAGE = Stage(
    "compile", ["benchmarks/gpu/tune_compile.py"], 14, optional=True, environment={"TRITON_INTERPRET": "0"}
)
MEASURE_STAGE = Stage("measure", ["benchmarks/gpu/tune_measure.py"], optional=True)
PHASES = [Phase([COMPILE_STAGE], 170), Phase([MEASURE_STAGE], 340)]


def compute_mean_speedup(trial):
    return statistics.geometric_mean(trial["speedups"])


def select_best_trials(results):
    """Returns each table entry's fastest correct trial, if it reaches both minimum speedups."""
    trials = [result["trial"] for result in results if result["outcome"] == "passed" and "trial" in result]
    accepted = [
        trial
        for trial in trials
        if compute_mean_speedup(trial) >= MIN_MEAN_SPEEDUP and min(trial["speedups"]) >= MIN_CASE_SPEEDUP
    ]
    return list({trial["entry"]: trial for trial in sorted(accepted, key=compute_mean_speedup)}.values())


def write_table(trials, *paths):
    """Writes the current table, updated with `trials`, to each of `paths`."""
    table = json.loads(TABLE_PATH.read_text(encoding="utf-8"))
    for trial in trials:
        table.setdefault(trial["architecture"], {})[trial["entry"]] = trial["configuration"]
    for path in paths:
        path.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n", encoding="utf-8")


def main():
    arguments, pytest_options, output_directory = parse_arguments(create_parser("gpu-tune", __doc__))
    try:
        passed = run_phases(PHASES, output_directory, arguments.seconds, arguments.dry_run, pytest_options)
    finally:  # an interrupted run saves its completed trials
        trials = select_best_trials(read_results(output_directory / "tests.jsonl"))
        write_table(trials, output_directory / TABLE_PATH.name, TABLE_PATH)
    lines = [
        {
            "entry": each["entry"],
            "configuration": each["configuration"],
            "speedup": f"{compute_mean_speedup(each):.2f}x",
        }
        for each in trials
    ]
    print(render_table(lines) if lines else "No configuration is faster than the current ones.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
