"""Builds the C++ kernels against the installed torch, and manages the build cache of the C++ and CUDA libraries."""

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType

import torch

type CompileFunction = Callable[[Path, Path], Path]  # (empty build directory, log file) -> library in that directory

_MODULE_NAME = "summ_ops_cpu"
SOURCE_DIRECTORY = Path(__file__).parent.parent / "csrc"
_INSTRUCTION_SET_FLAGS = {
    "AVX512": ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma", "-mf16c"],
    "AVX2": ["-mavx2", "-mfma", "-mf16c"],
    "DEFAULT": ["-fwrapv"],  # the dropout hash overflows, and at::vec's scalar fallback uses signed integers
}
# Runs in a subprocess, which can have its own PATH, and whose crash on loading the library does not affect the caller.
_BUILD_SCRIPT = """
import json, sys
from torch.utils.cpp_extension import load
load(**json.loads(sys.argv[1]))
"""
# Runs its arguments, and terminates its process group at the end of stdin, which also occurs if the parent is killed.
_SUPERVISOR_SCRIPT = 'exec 3<&0; { read line <&3; kill 0; } & exec "$@" </dev/null 3<&-'


class BuildError(ImportError):
    """The kernels cannot be built or loaded."""


def get_instruction_set() -> str:
    """Returns the instruction set that torch uses on this CPU. ATEN_CPU_CAPABILITY lowers it for both libraries."""
    capability = torch.backends.cpu.get_cpu_capability()
    return capability if capability in _INSTRUCTION_SET_FLAGS else "DEFAULT"


def build_cpu_library() -> Path:
    """Compiles the C++ library unless it is cached, and returns its path."""
    return get_cached_library(_compute_library_name(), "CPU", _prepare_compiler)


def load_cpu_library() -> ModuleType:
    """Imports the library by path, so that a cached one needs neither a compiler nor ninja."""
    library = build_cpu_library()
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, library)
    assert spec is not None
    assert spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise BuildError(f"cannot load {library} (delete it to rebuild it): {error}") from error
    return module


def get_cached_library(name: str, label: str, prepare_compiler: Callable[[], CompileFunction]) -> Path:
    """Returns the library at `name`, relative to the cache directory, and builds it if it is missing or corrupt.

    Concurrent callers share one build. `prepare_compiler` is called only on a cache miss. `label` appears in messages.
    """
    try:
        library = _get_cache_directory() / name
        if not _has_valid_checksum(library):
            if library.exists():
                print(f"summ_ops: {library} does not match its checksum, and must be rebuilt", file=sys.stderr)
            _build_into_cache(library, label, prepare_compiler())
    except (OSError, RuntimeError) as error:  # expanduser raises RuntimeError for a user with no home directory
        raise BuildError(f"cannot use the build cache (set SUMM_OPS_CACHE to relocate it): {error}") from error
    return library


def run_compiler(
    command: Sequence[str], label: str, directory: Path, log_path: Path, environment: Mapping[str, str] | None = None
) -> None:
    """Runs `command` in `directory`, and raises BuildError if it fails. Its subprocesses never outlive the call."""
    command = ["/bin/sh", "-c", _SUPERVISOR_SCRIPT, "sh", *command]
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=directory, env=environment, process_group=0
        ) as process,
    ):
        try:
            process.wait()
        finally:  # closing stdin is not sufficient, because a forked process may hold the pipe open
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # not SIGKILL: ninja must forward it to its own process groups
    if process.returncode != 0:
        raise BuildError(f"compiling the {label} kernels failed; the compiler's output is in {log_path}")


def list_sources(subdirectory: str, *patterns: str) -> list[Path]:
    return sorted(path for pattern in patterns for path in (SOURCE_DIRECTORY / subdirectory).rglob(pattern))


def compute_fingerprint(settings: object, files: Sequence[Path]) -> str:
    digest = hashlib.sha256(repr((settings, platform.machine())).encode())
    for path in files:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _get_cache_directory() -> Path:
    cache = os.environ.get("SUMM_OPS_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "summ_ops")
    return Path(cache).expanduser().absolute()


@functools.cache
def _compute_library_name() -> str:
    settings = torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI"), _get_compiler_flags()
    fingerprint = compute_fingerprint(settings, list_sources("cpu", "*.cpp", "*.h"))
    return f"cpu-{get_instruction_set().lower()}-{fingerprint}/{_MODULE_NAME}.so"


def _compute_checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _has_valid_checksum(library: Path) -> bool:
    """Loading a truncated library, as left by a full disk or an interrupted copy, kills the process with SIGBUS."""
    try:
        return _compute_checksum(library) == library.with_name("checksum").read_bytes()
    except FileNotFoundError:
        return False


def _build_into_cache(library: Path, label: str, compile_library: CompileFunction) -> None:
    from filelock import FileLock

    library.parent.mkdir(parents=True, exist_ok=True)
    print(f"summ_ops: building the {label} kernels, once, in {library.parent} (up to a minute)", file=sys.stderr)
    # The OS releases this lock if the process dies. torch's own lock file remains, so each build gets a new directory.
    with FileLock(library.parent / "lock"):
        if _has_valid_checksum(library):
            return
        for stale_directory in library.parent.glob("build-*"):
            shutil.rmtree(stale_directory, ignore_errors=True)
        log_path = library.with_name("build.log")
        log_path.unlink(missing_ok=True)  # the compiler of a killed build may still be writing to it
        # After Ctrl-C, a compiler may still be writing there, and a cleanup error would mask the KeyboardInterrupt.
        with tempfile.TemporaryDirectory(prefix="build-", dir=library.parent, ignore_cleanup_errors=True) as directory:
            built_library = compile_library(Path(directory), log_path)
            library.with_name("checksum").write_bytes(_compute_checksum(built_library))
            built_library.replace(library)


def _get_compiler_flags() -> list[str]:
    isa = get_instruction_set()
    isa_flags = [f"-DCPU_CAPABILITY={isa}", f"-DCPU_CAPABILITY_{isa}", *_INSTRUCTION_SET_FLAGS[isa]]
    return ["-std=c++20", "-O3", "-fopenmp", *isa_flags, *_get_user_flags()]  # torch 2.11 defaults to C++17


def _get_user_flags() -> list[str]:
    return os.environ.get("SUMM_OPS_CXXFLAGS", "").split()


def _prepare_compiler() -> CompileFunction:
    compiler = os.environ.get("CXX", "c++")
    try:
        words = shlex.split(compiler)
    except ValueError as error:
        raise BuildError(f"no C++ compiler: CXX={compiler!r} is not a valid shell command ({error})") from error
    if not words or shutil.which(words[0]) is None:
        raise BuildError(f"no C++ compiler: {compiler!r} was not found (install one, or set CXX)")
    return _compile_cpu_library


def _compile_cpu_library(directory: Path, log_path: Path) -> Path:
    import ninja
    import pybind11

    # torch names each object file after its source's base name, and several subdirectories have a forward.cpp.
    sources = [path.relative_to(SOURCE_DIRECTORY) for path in list_sources("cpu", "*.cpp")]
    wrappers = {directory / "_".join(source.parts): source for source in sources}
    for wrapper, source in wrappers.items():
        wrapper.write_text(f'#include "{source.as_posix()}"\n', encoding="utf-8")
    arguments = {
        "name": _MODULE_NAME,
        "sources": [str(wrapper) for wrapper in wrappers],
        "extra_include_paths": [str(SOURCE_DIRECTORY), pybind11.get_include()],
        "extra_cflags": _get_compiler_flags(),
        "extra_ldflags": ["-fopenmp", *_get_user_flags()],
        "build_directory": str(directory),
    }
    # ninja is not on PATH in a virtual environment that is not activated.
    environment = os.environ | {"PATH": os.pathsep.join([ninja.BIN_DIR, os.environ.get("PATH", os.defpath)])}
    run_compiler([sys.executable, "-c", _BUILD_SCRIPT, json.dumps(arguments)], "C++", directory, log_path, environment)
    return directory / f"{_MODULE_NAME}.so"
