import json
import re
import sys

import pytest

import summ_ops
from benchmarks import gpu_check
from benchmarks.gpu import stage_runner, tune
from benchmarks.gpu.stage_runner import ROOT, Phase, Stage, compute_timeout, read_results, run_phases

HANGING_TESTS = "import time\ntime.sleep(600)"
FAULTY_TESTS = """
import os, time, pytest

@pytest.fixture
def device(): return "cpu"

def test_on_the_cpu(): assert 1 == 2
@pytest.mark.needs_gpu
def test_selected_by_marker(): pass

@pytest.mark.skipif(False, reason="GPU")
def test_not_selected_by_skip_reason(): assert 1 == 2

def test_fails(device): assert 1 == 2
def test_crash(device): os._exit(99)
def test_crash_by_deadlock(device): time.sleep(600)

@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_after_the_crash(backend, device): assert backend != "cpu"
"""
SUMMARY_TESTS = """
import json, os, pathlib, time

def test_launcher_and_environment(): assert os.environ["A"] + os.environ["B"] == "ab"

def test_the_running_stage_is_in_the_summary():
    path = pathlib.Path(__file__).with_name("out") / "summary.json"
    while not any(stage["passed"] and stage["result"] == "running" for stage in json.loads(path.read_text())["stages"]):
        time.sleep(0.05)
"""


@pytest.fixture(autouse=True)
def _skip_native_build():
    with summ_ops.backend("reference"):
        yield


def create_stage(directory, name, source, *options, **fields):
    path = directory / f"test_{name}.py"
    path.write_text(source)
    return Stage(name, [str(path), f"--rootdir={directory}", *options], **fields)


def read_verdicts(output_directory):
    return [stage["result"] for stage in json.loads((output_directory / "summary.json").read_text())["stages"]]


@pytest.mark.slow
@pytest.mark.thorough
def test_a_run_continues_after_a_timeout_a_failure_and_a_crash(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(stage_runner, "TEST_TIMEOUT_SECONDS", 2)
    (missing_package := tmp_path / "test_absent.py").write_text("import no_such_package")
    (missing_module := tmp_path / "test_broken.py").write_text("import json.no_such_module")
    phases = [
        Phase([create_stage(tmp_path, "hang", HANGING_TESTS)], 1, max_seconds=0.5),
        Phase(
            [create_stage(tmp_path, "faults", FAULTY_TESTS, str(missing_package), str(missing_module), "--on-device")],
            1,
        ),
    ]
    assert not run_phases(phases, tmp_path / "out")

    assert read_verdicts(tmp_path / "out") == ["TIMED OUT", "FAILED"]
    results = read_results(tmp_path / "out/tests.jsonl")
    assert {result["test"].rpartition("::")[2]: result["outcome"] for result in results} == {
        "test_absent.py": "skipped",
        "test_broken.py": "failed",
        "test_selected_by_marker": "passed",
        "test_fails": "failed",
        "test_crash": "started",
        "test_crash_by_deadlock": "started",
        "test_after_the_crash[triton]": "passed",
    }
    assert "unfinished: test_faults.py::test_crash" in capsys.readouterr().out


@pytest.mark.slow
def test_results_are_saved_immediately_and_skipped_stages_do_not_fail(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(stage_runner, "FIRST_VERDICT_SECONDS", 0.1)
    concurrent_stages = [
        create_stage(tmp_path, "absent", HANGING_TESTS, launcher=["no-such-sanitizer"]),
        create_stage(tmp_path, "unmatched", SUMMARY_TESTS, "-k", "nothing"),
        create_stage(tmp_path, "launched", SUMMARY_TESTS, launcher=["env", "A=a"], environment={"B": "b"}),
    ]
    phases = [
        Phase([create_stage(tmp_path, "hang", HANGING_TESTS, optional=True)], 1, max_seconds=0.5),
        Phase(concurrent_stages, 1),
    ]
    assert run_phases(phases, tmp_path / "out")
    expected = ["incomplete", "skipped: no-such-sanitizer is not installed", "no matching test", "ok"]
    assert read_verdicts(tmp_path / "out") == expected
    assert (tmp_path / "out/first-verdict.txt").read_text() in capsys.readouterr().out


@pytest.mark.parametrize(("remaining", "max_seconds", "expected"), [(100, 99, 70), (100, 50, 50), (20, 99, 5)])
def test_a_phase_gets_the_time_that_later_ones_have_not_reserved(remaining, max_seconds, expected):
    assert compute_timeout(Phase([], 10, max_seconds), [Phase([], 10), Phase([], 20)], remaining) == expected


def test_the_reservations_fit_the_deadline_and_timed_stages_run_alone():
    phases = gpu_check.create_phases()
    assert sum(phase.reserved_seconds for phase in phases) <= stage_runner.DEADLINE_SECONDS
    stage_names = [[stage.name for stage in phase.stages] for phase in phases]
    for name in ("main rows", "main rows (reduce-overhead)", "target rows", "other rows"):
        assert [name] in stage_names


def test_selecting_the_main_rows_includes_every_baseline_and_warm_up():
    phases = gpu_check.select_stages(gpu_check.create_phases(), ["main rows"])
    assert [(stage.name, phase.reserved_seconds) for phase in phases for stage in phase.stages] == [
        ("warm-up for main rows", 60),
        ("main rows", 90),
        ("warm-up for main rows (reduce-overhead)", 60),
        ("main rows (reduce-overhead)", 55),
    ]


def test_every_path_and_node_id_in_a_stage_exists():
    phases = [*gpu_check.create_phases(), *tune.PHASES]
    arguments = {argument for phase in phases for stage in phase.stages for argument in stage.arguments}
    matches = [re.fullmatch(r"(?:--\w+=)?((?:tests|benchmarks)[^:]*)(?:::(\w+))?", text) for text in arguments]
    locations = [match.groups() for match in matches if match]
    assert (gpu_check.OFFSET_TESTS, None) in locations
    for path, function_name in locations:
        assert (ROOT / path).exists(), path
        assert function_name is None or f"def {function_name}(" in (ROOT / path).read_text(encoding="utf-8"), path


def test_the_sanitizer_tests_are_found():
    assert "tests/kernels/test_triton_safety.py::test_for_the_sanitizer" in gpu_check.find_sanitizer_tests()


def test_a_missing_gpu_is_reported(monkeypatch):
    monkeypatch.setattr(stage_runner, "DEVICE", "cpu")
    monkeypatch.setattr(sys, "argv", ["gpu_check"])
    with pytest.raises(SystemExit, match="needs a GPU"):
        gpu_check.main()
