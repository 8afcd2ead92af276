"""The build cache of kernels/native.py."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from summ_ops.kernels import native
from tests.support.process import ROOT, run_python

STUB_MODULE_SOURCE = """
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "summ_ops_cpu", "%s"};
PyMODINIT_FUNC PyInit_summ_ops_cpu() { return PyModule_Create(&module); }
"""


@pytest.fixture
def stub_source(tmp_path, monkeypatch):
    """Replaces csrc with one file that compiles in a second. The source and cache paths both contain a space."""
    path = tmp_path / "my sources" / "cpu" / "module.cpp"
    path.parent.mkdir(parents=True)
    path.write_text(STUB_MODULE_SOURCE % "first")
    monkeypatch.setattr(native, "SOURCE_DIRECTORY", path.parent.parent)
    monkeypatch.setattr(native, "_compute_library_name", native._compute_library_name.__wrapped__)
    monkeypatch.setenv("SUMM_OPS_CACHE", str(tmp_path / "my cache"))
    return path


def get_library_path():
    return native._get_cache_directory() / native._compute_library_name()


@pytest.mark.slow
def test_concurrent_builds_compile_once_and_remove_stale_directories(stub_source, capsys, monkeypatch):
    stale_directory = get_library_path().parent / "build-killed"
    stale_directory.mkdir(parents=True)
    (stale_directory / "lock").touch()
    compile_spy = mock.Mock(wraps=native._compile_cpu_library)
    monkeypatch.setattr(native, "_compile_cpu_library", compile_spy)
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda _: native.build_cpu_library(), range(2))) == {get_library_path()}
    assert compile_spy.call_count == 1
    assert "building the CPU kernels" in capsys.readouterr().err
    assert not list(stale_directory.parent.glob("build-*"))
    assert native.load_cpu_library().__doc__ == "first"


def test_source_change_changes_the_cache_key(stub_source):
    original_path = get_library_path()
    stub_source.write_text(STUB_MODULE_SOURCE % "second")
    assert get_library_path() != original_path


@pytest.mark.slow
def test_failed_build_reports_its_log_and_leaves_no_library(stub_source):
    stub_source.write_text("#error injected compile error")
    with pytest.raises(native.BuildError, match=r"build\.log"):
        native.build_cpu_library()
    assert "injected compile error" in get_library_path().with_name("build.log").read_text()
    assert not get_library_path().exists()


def test_unwritable_cache_raises_build_error(stub_source, monkeypatch):
    monkeypatch.setenv("SUMM_OPS_CACHE", str(stub_source))
    with pytest.raises(native.BuildError, match="SUMM_OPS_CACHE"):
        native.build_cpu_library()


@pytest.mark.slow
def test_user_flags_reach_the_compiler_and_change_the_cache_key(stub_source, monkeypatch):
    stub_source.write_text("#ifdef USER_FLAG\n#error the flag is defined\n#endif")
    original_path = get_library_path()
    monkeypatch.setenv("SUMM_OPS_CXXFLAGS", "-g -DUSER_FLAG")
    assert get_library_path() != original_path
    with pytest.raises(native.BuildError):
        native.build_cpu_library()
    assert "the flag is defined" in get_library_path().with_name("build.log").read_text()


def make_stub_compiler(content):
    """Returns a `prepare_compiler` argument whose build writes `content` as the library."""

    def compile_library(directory, log_path):
        (directory / "built").write_bytes(content)
        return directory / "built"

    return lambda: compile_library


@pytest.mark.parametrize(
    ("name", "content"), [("library", b""), ("library", b"val"), ("library", b"va\0id"), ("checksum", b"\xff")]
)
def test_corrupt_library_is_rebuilt(stub_source, capsys, name, content):
    library = native.get_cached_library("entry/library", "test", make_stub_compiler(b"valid"))
    assert native.get_cached_library("entry/library", "test", make_stub_compiler(b"unused")).read_bytes() == b"valid"
    library.with_name(name).write_bytes(content)
    assert native.get_cached_library("entry/library", "test", make_stub_compiler(b"rebuilt")).read_bytes() == b"rebuilt"
    assert "does not match its checksum" in capsys.readouterr().err


def test_unloadable_library_raises_build_error(stub_source):
    native.get_cached_library(native._compute_library_name(), "test", make_stub_compiler(b"not a library"))
    with pytest.raises(native.BuildError, match="delete it"):
        native.load_cpu_library()


# Prints a line when its build starts, and blocks until it reads the library's content from stdin.
BLOCKING_BUILD_SCRIPT = """
from summ_ops.kernels import native

def compile_library(directory, log_path):
    (directory / "built").write_text("incomplete")
    print("compiling", flush=True)
    (directory / "built").write_text(input())
    return directory / "built"

print(native.get_cached_library("entry/library", "test", lambda: compile_library).read_text())
"""


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [None, signal.SIGKILL, signal.SIGINT], ids=["none", "SIGKILL", "SIGINT"])
@pytest.mark.thorough
def test_second_process_waits_for_a_build_and_restarts_an_aborted_one(tmp_path, signal_number):
    def start_build():
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        code = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{BLOCKING_BUILD_SCRIPT}"
        environment = os.environ | {"SUMM_OPS_CACHE": str(tmp_path)}
        return subprocess.Popen([sys.executable, "-c", code], env=environment, cwd=ROOT, text=True, **pipes)

    with start_build() as first:
        assert first.stdout.readline() == "compiling\n"
        with start_build() as second:
            assert "building the test kernels" in second.stderr.readline()
            assert not (tmp_path / "entry" / "library").exists()
            first.send_signal(signal_number) if signal_number else first.communicate("first\n")
            assert second.communicate("second\n")[0] == ("compiling\nsecond\n" if signal_number else "first\n")
    assert not list(tmp_path.glob("*/build-*"))


# The capset call drops all capabilities, so that file permissions also apply to root.
READ_ONLY_CACHE_SCRIPT = """
import ctypes, torch, summ_ops
ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
print(summ_ops.copy_log_probs(torch.zeros(1, 1, 1), None, None).item(), summ_ops.backends.get_default_backend("cpu"))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux capabilities")
@pytest.mark.parametrize("state", ["populated", "empty", "truncated"])
@pytest.mark.thorough
def test_read_only_cache(tmp_path, state):
    """A populated cache needs neither a compiler nor PATH. Loading the truncated library would raise SIGBUS."""
    library = tmp_path / native.build_cpu_library().relative_to(native._get_cache_directory())
    if state != "empty":
        shutil.copytree(native.build_cpu_library().parent, library.parent)
    if state == "truncated":
        os.truncate(library, library.stat().st_size // 2)
    for path in [*tmp_path.rglob("*"), tmp_path]:
        path.chmod(0o555)
    environment = {"CXX": "no-such-compiler", "PATH": ""} if state == "populated" else {}
    result = run_python(READ_ONLY_CACHE_SCRIPT, SUMM_OPS_CACHE=tmp_path, **environment)
    if state == "populated":
        assert (result.stdout, result.stderr) == ("0.0 cpu\n", "")
    else:
        assert result.stdout == "0.0 reference\n"
        assert (
            "cannot use the build cache (set SUMM_OPS_CACHE to relocate it): [Errno 13] Permission denied"
            in result.stderr
        )
        assert ("does not match its checksum" in result.stderr) == (state == "truncated")


def test_missing_home_directory_raises_build_error(stub_source, monkeypatch):
    monkeypatch.setenv("SUMM_OPS_CACHE", "~no-such-user/cache")
    with pytest.raises(native.BuildError, match="SUMM_OPS_CACHE"):
        native.build_cpu_library()
