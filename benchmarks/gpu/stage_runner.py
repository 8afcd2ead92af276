"""Runs pytest in stages that share one deadline, and saves every result as it arrives."""

import argparse
import collections
import contextlib
import dataclasses
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.gpu.result_log import NO_TESTS
from benchmarks.harness import report
from benchmarks.harness.cases import DEVICE

ROOT = Path(__file__).parents[2]
DEADLINE_SECONDS = 510  # leaves 30 s of nine minutes for start-up and the report
FIRST_VERDICT_SECONDS = 112
TEST_TIMEOUT_SECONDS = 100  # ends the process of a deadlocked kernel; a new process runs the remaining tests
POLL_SECONDS = 0.25
DRY_RUN_ENVIRONMENT = {"SUMM_OPS_DRY_RUN": "1", "TRITON_INTERPRET": "1"}


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    arguments: list[str]  # for pytest
    workers: int = 1  # the maximum number of processes; if there are several, each has one thread
    distribution: str = "worksteal"  # pytest-xdist's --dist
    optional: bool = False  # a timeout is not a failure
    resumes: Sequence[str] = ()  # earlier stages, whose tests are not repeated
    launcher: Sequence[str] = ()  # a command prefix; the stage is skipped if its program is not installed
    environment: dict = dataclasses.field(default_factory=dict)
    dry_run_arguments: Sequence[str] = ()  # added to `arguments` in a dry run


@dataclasses.dataclass(frozen=True)
class Phase:
    """Stages that run concurrently."""

    stages: list[Stage]
    reserved_seconds: float  # not available to earlier phases
    max_seconds: float = math.inf


def compute_timeout(phase, later_phases, remaining_seconds):
    """Returns the time that later phases have not reserved. Reservations that do not fit are scaled down."""
    reserved = sum(later.reserved_seconds for later in later_phases)
    proportional = remaining_seconds * phase.reserved_seconds / (phase.reserved_seconds + reserved)
    return min(max(remaining_seconds - reserved, proportional), phase.max_seconds)


def read_results(result_log, stage_names=None):
    """Returns each test's last record in each stage. A line that a killed process left incomplete is ignored."""
    lines = {}
    for text in result_log.read_text(encoding="utf-8").splitlines():
        with contextlib.suppress(json.JSONDecodeError):
            line = json.loads(text)
            if stage_names is None or line["stage"] in stage_names:
                lines[line["stage"], line["test"]] = line
    return list(lines.values())


def find_program(name):
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which(name) or shutil.which(name, path=toolkit)


def build_command(stage, result_log, dry_run):
    """Returns the stage's command line and environment."""
    launcher = [find_program(stage.launcher[0]), *stage.launcher[1:]] if stage.launcher else []
    command = [*launcher, sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "benchmarks.gpu.result_log"]
    command += ["--continue-on-collection-errors", *stage.arguments]
    command += [f"--result-log={result_log}", f"--stage={stage.name}"]
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    if dry_run:
        command += stage.dry_run_arguments
        environment |= DRY_RUN_ENVIRONMENT
    else:
        command += ["-o", f"faulthandler_timeout={TEST_TIMEOUT_SECONDS}", "-o", "faulthandler_exit_on_timeout=true"]
    if (workers := min(stage.workers, os.cpu_count() or 1)) > 1:
        # Lower the priority, or the CUDA build and the single-process stages would finish last.
        command = ["nice", *command, f"--numprocesses={workers}", f"--dist={stage.distribution}"]
        environment |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    return command, os.environ | environment | stage.environment


class StageRun:
    """A stage's pytest process. After a crash, a new process runs the tests that have not started."""

    def __init__(self, stage, output_directory, dry_run, pytest_options):
        self.stage, self.dry_run, self.pytest_options = stage, dry_run, pytest_options
        self.result_log, self.log_path = output_directory / "tests.jsonl", output_directory / "log.txt"
        self.start_time, self.end_time = time.monotonic(), None
        self.verdict, self.process, self.crashed = "running", None, False
        if stage.launcher and not find_program(stage.launcher[0]):
            self.set_verdict(f"skipped: {stage.launcher[0]} is not installed")
        else:
            self.start_process()

    def read_results(self):
        return read_results(self.result_log, [self.stage.name])

    def start_process(self):
        self.temporary_directory = tempfile.TemporaryDirectory()
        self.output_path = Path(self.temporary_directory.name, "output.txt")
        excluded_path = self.output_path.with_name("excluded.json")
        recorded_results = self.read_results()
        resumed_results = [
            result for result in read_results(self.result_log, self.stage.resumes) if not is_interrupted(result)
        ]
        excluded_tests = [result["test"] for result in recorded_results + resumed_results]
        excluded_path.write_text(json.dumps(excluded_tests), encoding="utf-8")
        self.recorded_count = len(recorded_results)
        command, environment = build_command(self.stage, self.result_log, self.dry_run)
        command += [f"--exclude-from={excluded_path}", *self.pytest_options]
        with self.output_path.open("w") as output:
            self.process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=output, stderr=output, process_group=0
            )

    def stop_process(self):
        """Kills the process group. Its output is logged in one write, because stages run concurrently."""
        if self.process is None:
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)  # until its GPU memory is free
        self.process = None
        with self.log_path.open("ab") as log:
            log.write(f"\n##### {self.stage.name}\n".encode() + self.output_path.read_bytes())
        self.temporary_directory.cleanup()

    def poll_process(self):
        if self.process is None or (status := self.process.poll()) is None:
            return
        self.stop_process()
        results = self.read_results()
        outcomes = {result["outcome"] for result in results}
        new_results = results[self.recorded_count :]
        if NO_TESTS in outcomes:
            status = pytest.ExitCode.OK
        if status not in list(pytest.ExitCode) or any(map(is_interrupted, new_results)):
            self.crashed = True
            if new_results:
                self.start_process()
                return
        if self.crashed or "failed" in outcomes or status != pytest.ExitCode.OK:
            self.set_verdict("FAILED")
        else:
            self.set_verdict("ok" if "passed" in outcomes else NO_TESTS if NO_TESTS in outcomes else "skipped")

    def cancel_stage(self):
        if self.end_time is None:
            self.stop_process()
            failed = self.crashed or any(result["outcome"] == "failed" for result in self.read_results())
            self.set_verdict("FAILED" if failed else "incomplete" if self.stage.optional else "TIMED OUT")

    def set_verdict(self, verdict):
        self.verdict, self.end_time = verdict, time.monotonic()

    def build_summary(self, results):
        counts = collections.Counter(result["outcome"] for result in results if result["stage"] == self.stage.name)
        return {
            "stage": self.stage.name,
            "passed": counts["passed"],
            "failed": counts["failed"],
            "unfinished": counts["started"],
            "skipped": counts["skipped"],
            "seconds": round((self.end_time or time.monotonic()) - self.start_time),
            "result": self.verdict,
        }


def is_interrupted(result):
    return result["outcome"] == "started"


class SummaryWriter:
    """Keeps summary.json current, and saves the first verdict."""

    def __init__(self, output_directory, dry_run):
        self.output_directory, self.dry_run = output_directory, dry_run
        self.result_log = output_directory / "tests.jsonl"
        self.runs, self.saved_state, self.start_time = [], None, time.monotonic()
        self.has_first_verdict = False
        # On a GPU this builds the CUDA library, once, while the first stages start. No timeout interrupts it.
        executor = ThreadPoolExecutor(1)
        self.environment = executor.submit(report.get_environment)
        executor.shutdown(wait=False)

    def build_summary(self):
        results = read_results(self.result_log)
        return {
            "environment": self.environment.result() if self.environment.done() else None,
            "dry_run": self.dry_run,
            "stages": [run.build_summary(results) for run in self.runs],
            "failed": [result["test"] for result in results if result["outcome"] == "failed"],
            "unfinished": [result["test"] for result in results if is_interrupted(result)],
            "rows": report.summarize_records(result["measurement"] for result in results if "measurement" in result),
            "counts": [result["count"] for result in results if "count" in result],
        }

    def write_summary(self):
        state = self.result_log.stat().st_size, self.environment.done(), [run.verdict for run in self.runs]
        if state != self.saved_state:
            self.saved_state, temporary_path = state, self.output_directory / "summary.json.tmp"
            temporary_path.write_text(json.dumps(self.build_summary(), indent=1), encoding="utf-8")
            temporary_path.replace(self.output_directory / "summary.json")
        if not self.has_first_verdict and (elapsed := time.monotonic() - self.start_time) > FIRST_VERDICT_SECONDS:
            self.has_first_verdict = True
            text = f"First verdict, after {elapsed:.0f} s:\n{format_summary(self.build_summary())}"
            (self.output_directory / "first-verdict.txt").write_text(text, encoding="utf-8")
            print(text, flush=True)


def format_summary(summary):
    lines = [f"{outcome}: {test}" for outcome in ("failed", "unfinished") for test in summary[outcome][:10]]
    lines.append(report.format_results(summary["rows"], summary["counts"]))
    if summary["dry_run"]:
        lines.append("Dry run: the times are not meaningful.")
    elif summary["environment"]:
        lines.append(report.format_environment(summary["environment"]))
    return "\n".join([*lines, report.render_table(summary["stages"])])


def run_phases(phases, output_directory, seconds=DEADLINE_SECONDS, dry_run=False, pytest_options=()):
    """Runs every phase, even after a failure. Returns whether any test ran and no stage failed."""
    deadline = time.monotonic() + seconds
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "first-verdict.txt").unlink(missing_ok=True)
    for name in ("tests.jsonl", "log.txt"):
        (output_directory / name).write_text("")
    writer = SummaryWriter(output_directory, dry_run)

    try:
        for index, phase in enumerate(phases):
            timeout = math.inf if dry_run else compute_timeout(phase, phases[index + 1 :], deadline - time.monotonic())
            print(f"{', '.join(stage.name for stage in phase.stages)}: timeout {timeout:.0f} s", flush=True)
            phase_deadline = time.monotonic() + timeout
            writer.runs.extend(StageRun(stage, output_directory, dry_run, pytest_options) for stage in phase.stages)
            while time.monotonic() < phase_deadline and any(run.end_time is None for run in writer.runs):
                writer.write_summary()
                time.sleep(POLL_SECONDS)
                for run in writer.runs:
                    run.poll_process()
            for run in writer.runs:
                run.cancel_stage()
        writer.environment.result()
    finally:
        for run in writer.runs:
            run.cancel_stage()
        writer.write_summary()
        print(f"{format_summary(writer.build_summary())}Files: {output_directory}", flush=True)
    verdicts = {run.verdict for run in writer.runs}
    return not verdicts & {"FAILED", "TIMED OUT"} and verdicts != {NO_TESTS}


def create_parser(target, description):
    """Returns a parser with the options that `make gpu-check` and `make gpu-tune` share."""
    parser = argparse.ArgumentParser(
        f"make {target}", description=description, epilog="Other options go to pytest.", allow_abbrev=False
    )
    parser.add_argument(
        "--rehearse", dest="dry_run", action="store_true", help="a dry run without a GPU, at tiny sizes"
    )
    parser.add_argument("--seconds", type=float, default=DEADLINE_SECONDS, help="the deadline (default: %(default)s)")
    return parser


def parse_arguments(parser):
    """Returns the parsed arguments, the remaining options for pytest, and the output directory."""
    arguments, pytest_options = parser.parse_known_args()
    if not arguments.seconds > 0:
        parser.error(f"--seconds must be positive, not {arguments.seconds}")
    if DEVICE != "cuda" and not arguments.dry_run:
        sys.exit(f"This needs a GPU, but torch found none. For a dry run on the CPU: {parser.prog} ARGS=--rehearse")
    if DEVICE == "cuda" and arguments.dry_run:
        sys.exit("--rehearse runs on the CPU. Hide the GPU with CUDA_VISIBLE_DEVICES=")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # SystemExit makes run_phases stop the running stages
    return arguments, pytest_options, Path(os.environ.get("OUT") or ROOT / "results").resolve()
