"""A build that is interrupted, forked or misconfigured leaves no process, lock or error behind."""

import os
import signal
import subprocess
import sys

import pytest

from summ_ops.kernels import native
from tests.support.process import ROOT, run_python

# Holds the FIFO open, as does its subprocess, so the reader sees the end of the file only when both have exited.
BLOCKING_COMPILER = """#!/bin/sh
case "$*" in -v|--version|-dump*) exec c++ "$@";; esac
exec 4>"$COMPILER_FIFO"
sleep 600 &
echo started >&4
wait
"""
BUILD_COMMANDS = {
    "command": ["-m", "summ_ops", "build"],
    "cpu": ["-c", "from summ_ops.kernels import native; native.build_cpu_library()"],
    "cuda": ["-c", "from summ_ops.kernels.cuda import library; library.build_library([90])"],
}


def write_executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def test_an_interrupt_terminates_the_compiler_and_its_subprocesses(tmp_path, monkeypatch):
    compiler, fifo_path = write_executable(tmp_path / "compiler", BLOCKING_COMPILER), tmp_path / "fifo"
    os.mkfifo(fifo_path)
    readers, wait = [], subprocess.Popen.wait

    def interrupt_once(process):
        monkeypatch.setattr(subprocess.Popen, "wait", wait)
        readers.append(fifo_path.open())
        assert readers[0].readline() == "started\n"
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess.Popen, "wait", interrupt_once)
    monkeypatch.setenv("COMPILER_FIFO", str(fifo_path))
    with pytest.raises(KeyboardInterrupt):
        native.run_compiler([str(compiler)], "test", tmp_path, tmp_path / "log")
    with readers[0] as fifo:
        assert fifo.read() == ""


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "signal_number"), [("command", signal.SIGTERM), ("cpu", signal.SIGKILL), ("cuda", signal.SIGTERM)]
)
def test_a_signal_leaves_no_compiler_running(tmp_path, name, signal_number):
    compiler, fifo_path = write_executable(tmp_path / "bin" / "nvcc", BLOCKING_COMPILER), tmp_path / "fifo"
    os.mkfifo(fifo_path)
    variables = {"CXX": compiler, "CUDA_HOME": tmp_path, "SUMM_OPS_CACHE": tmp_path, "COMPILER_FIFO": fifo_path}
    with (
        subprocess.Popen([sys.executable, *BUILD_COMMANDS[name]], env={**os.environ, **variables}, cwd=ROOT) as process,
        fifo_path.open() as fifo,
    ):
        assert fifo.readline() == "started\n"
        process.send_signal(signal_number)
        assert set(fifo.read().split()) <= {"started"}


# The parent's build blocks until the fork has returned. The child must then wait for it, and load its result.
FORK_SCRIPT = """
import os, shutil, signal, tempfile, threading
from summ_ops import backends
from summ_ops.kernels import native

library, is_building, has_forked = native.build_cpu_library(), threading.Event(), threading.Event()

def compile_library(directory, log_path):
    is_building.set()
    has_forked.wait()
    return type(library)(shutil.copy(library, directory))

os.environ["SUMM_OPS_CACHE"], native._compile_cpu_library = os.environ["EMPTY_CACHE"], compile_library
threading.Thread(target=backends.get_default_backend, args=["cpu"]).start()
is_building.wait()
if os.fork() == 0:
    signal.alarm(60)
    with backends.backend("auto"):
        print(backends.get_default_backend("cpu"), flush=True)
    os._exit(0)
has_forked.set()
print(os.wait()[1], backends.get_default_backend("cpu"))
"""


@pytest.mark.slow
def test_a_fork_during_another_threads_build(tmp_path):
    result = run_python(FORK_SCRIPT, EMPTY_CACHE=tmp_path)
    assert result.stdout == "cpu\n0 cpu\n", result.stderr


@pytest.mark.parametrize("compiler", ["/opt/o'brien/g++", 'g++ "', "g++\\", " ", "''"])
def test_a_malformed_compiler_raises_build_error(tmp_path, monkeypatch, compiler):
    """`backends` falls back to the reference after a BuildError."""
    monkeypatch.setenv("SUMM_OPS_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(native.BuildError, match=r"no C\+\+ compiler"):
        native.build_cpu_library()


def test_nvcc_is_found_under_cuda_home_and_then_on_path(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    from summ_ops.kernels.cuda.library import find_nvcc

    on_path = write_executable(tmp_path / "tools" / "nvcc", "")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(on_path.parent))
    monkeypatch.setenv("CUDA_HOME", "toolkit")
    assert find_nvcc() == str(on_path)
    under_home = write_executable(tmp_path / "toolkit" / "bin" / "nvcc", "")
    assert find_nvcc() == str(under_home)
