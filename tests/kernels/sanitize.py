"""`make sanitize`: runs the tests of the C++ kernels under AddressSanitizer and UBSan. It needs Linux and GCC.

Arguments go to pytest in place of `DEFAULT_TEST_PATHS`. ATEN_CPU_CAPABILITY=avx2 selects that instruction set.
The module is also the pytest plugin of that run. It selects tests by path and by backend, never by test name.
"""

import os
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.process import ROOT

# Older sanitizer runtimes cannot start under the address space layout randomization (ASLR) of newer Linux kernels.
NO_ASLR_PREFIX = ["setarch", "-R"]
if not shutil.which("setarch") or subprocess.run([*NO_ASLR_PREFIX, "true"], capture_output=True).returncode:
    NO_ASLR_PREFIX = []  # a container may forbid the system call

SANITIZER_FLAGS = (
    "-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
)
DEFAULT_TEST_PATHS = ["tests/ops", "tests/nn", "tests/decoding", *sorted(ROOT.glob("tests/kernels/test_cpu*.py"))]
# These exercise torch's compiler and profiler instead of the kernels, and are very slow under the sanitizers.
SKIPPED_TORCH_FUNCTIONS = "torch.compile", "torch.library.opcheck", "torch.profiler.profile.start"

# Each fault corrupts one kernel argument, and its key must appear in the report. This proves that the checks are on.
FAULT_SCRIPT = """
import torch
from summ_ops.kernels import cpu
input, seed, out = torch.ones(2, 33), torch.zeros(2).long(), torch.empty(2, 33)
%s
cpu.dropout(input, seed, 0.5, out)
"""
INJECTED_FAULTS = {
    "heap-buffer-overflow": "out = torch.empty(1, 33)",
    "misaligned address": "seed = torch.frombuffer(bytearray(17), dtype=torch.int64, offset=1)",
}


def uses_other_backend(item):
    return hasattr(item, "callspec") and item.callspec.params.get("backend", "cpu") != "cpu"


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if uses_other_backend(item)])
    items[:] = [item for item in items if not uses_other_backend(item)]


@pytest.fixture(autouse=True)
def _skip_at_compiler_or_profiler(monkeypatch):
    for name in SKIPPED_TORCH_FUNCTIONS:
        monkeypatch.setattr(name, lambda *_, name=name, **__: pytest.skip(f"calls {name}"))


def find_runtime_library(name):
    command = [*shlex.split(os.environ.get("CXX", "c++")), f"-print-file-name={name}"]
    return subprocess.check_output(command, text=True).strip()


def run_sanitized_python(arguments, environment, **options):
    defaults = {"SUMM_OPS_CXXFLAGS": SANITIZER_FLAGS, "UBSAN_OPTIONS": "print_stacktrace=1"}
    command = [*NO_ASLR_PREFIX, sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | defaults | environment, cwd=ROOT, **options)


def main(pytest_arguments):
    # The build ends by loading the library. Preloading the ASan runtime for that would also slow down the compiler.
    build_environment = {"ASAN_OPTIONS": "detect_leaks=0 verify_asan_link_order=0"}
    if run_sanitized_python(["-m", "summ_ops", "build"], build_environment).returncode:
        return "the sanitized library could not be built"
    # Python is not instrumented, so ASan is preloaded. It needs libstdc++ at start-up to propagate C++ exceptions.
    test_environment = {
        "LD_PRELOAD": " ".join(map(find_runtime_library, ["libasan.so", "libstdc++.so"])),
        "ASAN_OPTIONS": "detect_leaks=0 malloc_fill_byte=255 max_malloc_fill_size=1048576 malloc_context_size=5",
    }
    for expected_report, fault in INJECTED_FAULTS.items():
        result = run_sanitized_python(["-c", FAULT_SCRIPT % fault], test_environment, capture_output=True, text=True)
        if result.returncode == 0 or expected_report not in result.stderr:
            return f"an injected fault was not reported as {expected_report!r}:\n{result.stderr}"
        print(f"Detected an injected fault: {expected_report}", flush=True)
    # A sanitizer report terminates the process, so pytest must not capture file descriptor 2.
    command = ["-m", "pytest", "-p", "tests.kernels.sanitize", "--capture=sys"]
    return run_sanitized_python([*command, *(pytest_arguments or DEFAULT_TEST_PATHS)], test_environment).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
