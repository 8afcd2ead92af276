"""Builds csrc/cuda with nvcc and launches its kernels. The library has a C interface, and does not link to torch."""

import ctypes
import functools
import os
import shutil
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from summ_ops.kernels import native
from summ_ops.kernels.native import BuildError

Argument = Tensor | int | None

# These match `DType` and the size of `TensorView` in view.cuh.
_DTYPE_CODES = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3, torch.int64: 4, torch.bool: 5}
VIEW_WORDS = 8
_NULL_VIEW = (0,) * VIEW_WORDS


def find_nvcc() -> str | None:
    """The absolute path of the first nvcc under CUDA_HOME, on PATH, or under /usr/local/cuda."""
    home = os.environ.get("CUDA_HOME")
    candidates = [Path(home, "bin", "nvcc")] if home else []
    found = filter(None, map(shutil.which, map(str, [*candidates, "nvcc", "/usr/local/cuda/bin/nvcc"])))
    return next((str(Path(path).absolute()) for path in found), None)


def build_library(architectures: Iterable[int]) -> Path:
    """Returns the cached library for `architectures`, such as [90]. `build.log` in its directory has ptxas's report."""
    flags = ["-O3", "-std=c++17", "--shared", "-Xcompiler=-fPIC", "-Xptxas=-v", "--threads=0"]
    flags += [f"-gencode=arch=compute_{number},code=sm_{number}" for number in sorted(set(architectures))]
    name = f"cuda-{native.compute_fingerprint(flags, native.list_sources('cuda', '*.cu', '*.cuh'))}/summ_ops_cuda.so"

    def prepare_compiler() -> native.CompileFunction:
        if not (nvcc := find_nvcc()):
            raise BuildError("no CUDA compiler: nvcc was not found (install the CUDA toolkit, or set CUDA_HOME)")

        def compile_library(directory: Path, log_path: Path) -> Path:
            sources = map(str, native.list_sources("cuda", "*.cu"))
            command = [nvcc, *flags, f"-I{native.SOURCE_DIRECTORY}", *sources, "-o", "lib.so"]
            native.run_compiler(command, "CUDA", directory, log_path)
            return directory / "lib.so"

        return compile_library

    return native.get_cached_library(name, "CUDA", prepare_compiler)


@functools.cache
def load_library() -> ctypes.CDLL:
    """Builds and loads the library for this machine's GPUs. Raises BuildError if it cannot run here."""
    if not (torch.version.cuda and torch.cuda.is_available()):
        raise BuildError("there is no NVIDIA GPU" if torch.version.cuda else "this build of torch has no CUDA")
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    path = build_library(10 * major + minor for major, minor in capabilities if major >= 8)
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"cannot load {path} (delete it to build again): {error}") from error
    library.check_driver.restype = ctypes.c_char_p
    if reason := library.check_driver():
        raise BuildError(f"the driver cannot run code from this nvcc (change CUDA_HOME): {reason.decode()}")
    return library


def pack_arguments(arguments: Sequence[Argument]) -> array:
    """Serializes a C struct as int64 words: a `TensorView` for each tensor or None, and one word for each integer."""
    words: list[int] = []
    for value in arguments:
        if value is None:
            words += _NULL_VIEW
        elif isinstance(value, int):
            words.append(value)
        else:
            padding = _NULL_VIEW[: 3 - value.ndim]
            words += value.data_ptr(), _DTYPE_CODES[value.dtype], *value.shape, *padding, *value.stride(), *padding
    return array("q", words)


def try_launch(name: str, *arguments: Argument) -> bool:
    """Launches kernel `name` on torch's current stream. Returns False if the shape does not fit the device."""
    function, words = getattr(load_library(), name), pack_arguments(arguments)
    function.restype = ctypes.c_char_p
    device_index, stream = _get_launch_context(next(value.device for value in arguments if isinstance(value, Tensor)))
    byte_count = ctypes.c_int64(len(words) * words.itemsize)
    status = function(words.tobytes(), byte_count, device_index, ctypes.c_void_p(stream))
    if status:
        raise RuntimeError(f"the CUDA kernel {name} could not be launched: {status.decode()}")
    return status is None


def _get_launch_context(device: torch.device) -> tuple[int, int]:
    return device.index, torch._C._cuda_getCurrentRawStream(device.index)
