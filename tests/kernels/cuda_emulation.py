"""Runs the source of csrc/cuda on the host under a sanitizer, in place of the library that nvcc builds."""

import os
import subprocess
from array import array
from pathlib import Path
from typing import NamedTuple

import torch

from summ_ops.kernels import cuda, native, reference
from summ_ops.kernels.cuda import library
from summ_ops.ops import operators
from tests.kernels.sanitize import NO_ASLR_PREFIX

HOST_DIRECTORY = Path(__file__).parent / "host"
SANITIZERS = {"address": "address,undefined", "thread": "thread"}
_SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0 detect_stack_use_after_return=0",  # fibers do not save ASan's fake stacks
    "TSAN_OPTIONS": "halt_on_error=1 history_size=0",
}
_EXIT_NOT_LAUNCHED = 3  # as in host/main.cpp


class DeviceProperties(NamedTuple):
    """The defaults are those of an H100."""

    sm_count: int = 132
    max_shared_bytes: int = 227 << 10
    max_cluster_size: int = 8


class SanitizerError(Exception):
    pass


def build_program(name, sanitizer, source_directory):
    """Returns the cached executable for launcher `name`. Each has its own, so an edit rebuilds only what it affects."""
    flags = ["-std=c++17", "-g1", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", f"-DLAUNCHER={name}"]
    flags += [f"-fsanitize={SANITIZERS[sanitizer]}", "-fno-sanitize-recover=all"]
    flags += ["-O0"]  # compiles five times as fast as -O1, and the runs are short
    (source,) = (path for path in source_directory.rglob("*.cu") if f"SUMM_EXPORT({name}," in path.read_text())
    main = HOST_DIRECTORY / "main.cpp"
    headers = [*HOST_DIRECTORY.rglob("*.cuh"), *sorted(source_directory.rglob("*.cuh"))]
    fingerprint = native.compute_fingerprint(flags, [main, source, *headers])

    def compile_program(directory, log_path):
        includes = ["-I", HOST_DIRECTORY, "-I", source_directory, "-include", source]
        command = [os.environ.get("CXX", "c++"), *flags, *includes, main, "-o", name]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return directory / name

    return native.get_cached_library(f"cuda-emulation-{fingerprint}/{name}", "emulated CUDA", lambda: compile_program)


class Emulator:
    """Replaces `library.try_launch` for CPU tensors. `calls` records each name, and whether the kernel was launched."""

    def __init__(self, properties, sanitizer, source_directory):
        self.properties, self.sanitizer, self.source_directory = properties, sanitizer, source_directory
        self.calls = []

    def __call__(self, name, *arguments):
        message, buffers = _serialize_call(arguments)
        program = build_program(name, self.sanitizer, self.source_directory)
        command = [*NO_ASLR_PREFIX, program, *map(str, self.properties)]
        process = subprocess.run(command, input=message, capture_output=True, env=os.environ | _SANITIZER_OPTIONS)
        if process.stderr or process.returncode not in (0, _EXIT_NOT_LAUNCHED):
            raise SanitizerError(f"{name} exited with status {process.returncode}: {process.stderr.decode()[:4000]}")
        was_launched = process.returncode == 0
        self.calls.append((name, was_launched))
        offset = 0
        for buffer in buffers if was_launched else ():
            buffer.numpy().data[:] = process.stdout[offset : (offset := offset + len(buffer))]
        return was_launched


def install_emulator(monkeypatch, properties=None, sanitizer="address", source_directory=native.SOURCE_DIRECTORY):
    """Dispatches every op to the cuda backend, with its kernels emulated and the reference in place of Triton."""

    def run_batched_gemm(left, right, out, inner_mask=None):
        right = right if inner_mask is None else right.where(inner_mask[..., None], 0)
        out.copy_((left.float() @ right.float()).view(out.shape))

    monkeypatch.setattr(operators, "get_kernels", lambda *_: cuda)
    for module in (cuda.pointer_attention, cuda.attention_decoder):
        monkeypatch.setattr(module, "run_batched_gemm", run_batched_gemm)
    for name in set(cuda.triton.__all__) & set(reference.__all__):
        monkeypatch.setattr(cuda.triton, name, getattr(reference, name))
    emulator = Emulator(properties or DeviceProperties(), sanitizer, source_directory)
    monkeypatch.setattr(library, "try_launch", emulator)
    return emulator


def _serialize_call(arguments):
    """Returns the standard input that host/main.cpp reads, and the tensors' distinct storages as byte tensors."""
    words, storages, relocations, word_index = library.pack_arguments(arguments), {}, array("q"), 0
    for value in arguments:
        if isinstance(value, torch.Tensor):
            storage = value.untyped_storage()
            storages.setdefault(storage.data_ptr(), torch.empty(0, dtype=torch.uint8).set_(storage))
            words[word_index] = value.storage_offset() * value.element_size()
            relocations.extend((word_index, list(storages).index(storage.data_ptr())))
        word_index += 1 if isinstance(value, int) else library.VIEW_WORDS

    fields = [_encode_bytes(words.tobytes()), _encode_int64(len(storages))]
    fields += [_encode_bytes(buffer.numpy().tobytes()) for buffer in storages.values()]
    return b"".join([*fields, _encode_int64(len(relocations) // 2), relocations]), storages.values()


def _encode_int64(value):
    return array("q", [value]).tobytes()


def _encode_bytes(content):
    return _encode_int64(len(content)) + content
