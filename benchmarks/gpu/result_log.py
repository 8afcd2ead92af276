"""A pytest plugin for `stage_runner`, which appends each test's result to a JSON Lines file immediately."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

DEVICE_LOST_EXIT_STATUS = 70  # not used by pytest
NO_TESTS = "no matching test"
HAS_FAILED = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption("--result-log", type=Path, help="the JSON Lines file to append to")
    parser.addoption("--stage", help="the stage name to write in each record")
    parser.addoption("--exclude-from", type=Path, help="a JSON list of node ids to deselect")
    parser.addoption("--on-device", action="store_true", help="deselect the tests that do not use the GPU")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist forwards the workers' reports to the controller
        config.pluginmanager.register(ResultLogPlugin(config.option.result_log, config.option.stage))


def uses_gpu(item):
    """A GPU test takes the `device` fixture or is marked `needs_gpu`."""
    uses_cpu_backend = hasattr(item, "callspec") and item.callspec.params.get("backend") == "cpu"
    return not uses_cpu_backend and ("device" in item.fixturenames or item.get_closest_marker("needs_gpu") is not None)


def pytest_collection_modifyitems(config, items):
    """With --on-device, it deselects CPU tests, which would spend GPU time on building the C++ backend."""
    option = config.option
    excluded = set(json.loads(option.exclude_from.read_text(encoding="utf-8"))) if option.exclude_from else set()

    def is_selected(item):
        return item.nodeid not in excluded and (not option.on_device or uses_gpu(item))

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """With --on-device, it skips a test file that imports a missing package: a GPU machine may have no network."""
    report = yield
    if report.failed and collector.config.option.on_device:
        cause = report.call.excinfo.value.__cause__
        if isinstance(cause, ModuleNotFoundError) and cause.name and not find_spec(cause.name.partition(".")[0]):
            report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"{cause.name} is not installed")
    return report


def pytest_runtest_makereport(item, call):
    if call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
        item.stash[HAS_FAILED] = True


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    """Exits if later tests could not use the GPU, so that a new process runs them.

    After a device-side fault every CUDA call fails. A failed graph capture can leave the random generator unusable.
    """
    if torch.cuda.is_initialized():
        try:
            if item.stash.get(HAS_FAILED, False):
                torch.rand(1, device="cuda")
                torch.cuda.set_stream(torch.cuda.default_stream())
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(error, file=sys.__stderr__, flush=True)
            os._exit(DEVICE_LOST_EXIT_STATUS)


class ResultLogPlugin:
    """A test's last record is its result. If that is "started", the test crashed, hung or timed out."""

    def __init__(self, path, stage):
        self.path, self.stage = path, stage

    def write_record(self, test, outcome, **fields):
        line = json.dumps({"stage": self.stage, "test": test, "outcome": outcome} | fields)
        with self.path.open("ab", buffering=0) as file:  # a single write, because concurrent stages share the file
            file.write(f"{line}\n".encode())

    def pytest_collectreport(self, report):
        if not report.passed:
            self.write_record(report.nodeid, report.outcome, error=report.longreprtext)

    def pytest_sessionfinish(self, exitstatus):
        """compute-sanitizer replaces the exit status of a process that never used the GPU."""
        if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            self.write_record("", NO_TESTS)

    def pytest_runtest_logstart(self, nodeid):
        self.write_record(nodeid, "started")

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            error = {"error": report.longreprtext[-3000:]} if report.longrepr else {}
            self.write_record(
                report.nodeid, report.outcome, seconds=report.duration, **error, **dict(report.user_properties)
            )
