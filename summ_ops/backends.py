"""Selects and loads the backend that runs an op."""

import contextlib
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Final, Literal, cast, get_args

import torch

from summ_ops.kernels.interface import Kernels, OptionalKernels
from summ_ops.ops.torch_compat import mark_constant_result

BackendName = Literal["reference", "cpu", "triton", "cuda"]
BACKEND_NAMES: tuple[BackendName, ...] = get_args(BackendName)
AUTO: Final = "auto"
_EXPECTED_BACKENDS = {"cpu": "cpu", "cuda": "triton"}  # by device type; falling back from one emits a warning


class _BackendRequest:
    """Holds the name in an attribute, which torch.compile can guard on. It cannot read a ContextVar or thread local."""

    name = os.environ.get("SUMM_OPS_BACKEND") or AUTO


_request = _BackendRequest()
_active_contexts = {_request: _request.name}  # the environment's backend, then each open `backend` block in entry order
_contexts_lock = threading.RLock()
_loading_lock = threading.RLock()  # without it, concurrent threads would each repeat a failing build and its warning
_import_lock = threading.RLock()  # a fork waits for it: a child would block forever on a partially imported module


def _reset_locks() -> None:
    """The threads that held the locks do not exist in a forked process."""
    global _contexts_lock, _loading_lock
    _contexts_lock, _loading_lock = threading.RLock(), threading.RLock()
    _import_lock.release()


os.register_at_fork(before=_import_lock.acquire, after_in_parent=_import_lock.release, after_in_child=_reset_locks)


@contextlib.contextmanager
def backend(name: BackendName | Literal["auto"]) -> Iterator[None]:
    """Forces a backend for the ops that are called inside the `with` block, and for their backward passes.

    The setting applies to every thread. If blocks in several threads overlap, the most recently entered one that is
    still open applies. Activation checkpointing calls the ops again, so with it, call `backward()` inside the block.

    Args:
        name: `"reference"`, `"cpu"`, `"triton"` or `"cuda"`, or `"auto"` for the default selection.

    Raises:
        ValueError: If `name` is unknown.
        RuntimeError: From an op inside the block, if the backend is unavailable or does not support its tensors.
    """
    _check_backend_name(name)
    context = _BackendRequest()
    try:
        try:
            _update_contexts(context, name)
            yield
        finally:
            _update_contexts(context, None)
    finally:  # repeated, because a KeyboardInterrupt can abort the first call
        _update_contexts(context, None)


def _update_contexts(context: _BackendRequest, name: str | None) -> None:
    """Opens `context` with backend `name`, or closes it if `name` is None. It is idempotent."""
    # A traced block is closed within its trace, and torch.compile cannot acquire a lock.
    with contextlib.nullcontext() if torch.compiler.is_compiling() else _contexts_lock:
        if name is None:
            _active_contexts.pop(context, None)
        else:
            _active_contexts[context] = name
        _request.name = list(_active_contexts.values())[-1]


def get_requested_backend() -> str:
    """The name of the forced backend, or `"auto"`."""
    return _request.name


def get_unavailable_reason(name: str) -> str | None:
    """Why backend `name` cannot run on this machine, or None if it can. This may build the C++ or CUDA library."""
    with _loading_lock:
        kernels = _load_backend(name)
    return kernels if isinstance(kernels, str) else None


def get_default_backend(device: torch.device | str, dtype: torch.dtype = torch.float32) -> str:
    """The backend for `device` and `dtype`: the forced one, or else the fastest that is available."""
    return resolve_backend(_request.name, torch.device(device).type, dtype)


def find_backend_for_kernel(name: str, tensor: torch.Tensor) -> str | None:
    """The backend that is selected for `tensor` if it implements `name` of `OptionalKernels`, and otherwise None."""
    if tensor.is_cpu or tensor.is_cuda:
        return _find_backend(name, _request.name, "cpu" if tensor.is_cpu else "cuda", tensor.dtype)
    return None


@mark_constant_result  # resolving may build a library, which cannot be traced
def _find_backend(kernel_name: str, requested: str, device_type: str, dtype: torch.dtype) -> str | None:
    name = resolve_backend(requested, device_type, dtype)
    return name if kernel_name in _list_optional_kernels(name) else None


@functools.cache
def _list_optional_kernels(backend_name: str) -> frozenset[str]:
    module = _load_backend(backend_name)  # its attributes include submodules, such as `reference.dropout`
    return frozenset(name for name in vars(OptionalKernels) if callable(getattr(module, name, None)))


@functools.cache
def get_optional_kernels(backend_name: str) -> OptionalKernels:
    """The kernels of a backend that `find_backend_for_kernel` returned, for calls that bypass the operators."""
    return cast(OptionalKernels, _load_backend(backend_name))


@functools.cache
def get_kernels(requested: str, device: torch.device, dtype: torch.dtype) -> Kernels:
    return cast(Kernels, _load_backend(resolve_backend(requested, device.type, dtype)))


def _check_backend_name(name: str) -> None:
    if name != AUTO and name not in BACKEND_NAMES:
        raise ValueError(f"unknown summ_ops backend {name!r}: choose from {', '.join((AUTO, *BACKEND_NAMES))}")


@functools.cache
def _load_backend(name: str) -> Kernels | str:
    """The backend's module, or the message of the error that prevented its import."""
    _check_backend_name(name)
    try:
        if name == "cpu":  # built before the import, so that a fork does not wait for the compiler
            _import_kernel_module("native").build_cpu_library()
        module = _import_kernel_module(name)
        if name == "cuda":  # importing this package builds nothing, so that it can be tested without a GPU
            module.library.load_library()
    except ImportError as error:
        return str(error)
    return cast(Kernels, module)


def _import_kernel_module(name: str) -> ModuleType:
    with _import_lock:
        return importlib.import_module(f"summ_ops.kernels.{name}")


@functools.cache
def resolve_backend(requested: str, device_type: str, dtype: torch.dtype) -> str:
    """The name of the backend that runs tensors of `device_type` and `dtype`. `requested` may be `"auto"`."""
    if requested != AUTO:
        if reason := _get_unsupported_reason(requested, device_type, dtype):
            raise RuntimeError(f"the {requested} backend was forced, but cannot run: {reason}")
        return requested
    name = _EXPECTED_BACKENDS.get(device_type)
    if name is None or dtype == torch.float64:
        return "reference"
    with _loading_lock:
        if not _load_or_warn(name) or _get_unsupported_reason(name, device_type, dtype):
            return "reference"
        # The cuda backend requires nvcc, which is optional, so its absence emits no warning.
        return "cuda" if device_type == "cuda" and not _get_unsupported_reason("cuda", device_type, dtype) else name


@functools.cache
def _load_or_warn(name: str) -> bool:
    if reason := get_unavailable_reason(name):
        warnings.warn(f"summ_ops is using its slower reference backend in place of {name}: {reason}", stacklevel=2)
    return not reason


def _get_unsupported_reason(name: str, device_type: str, dtype: torch.dtype) -> str | None:
    if name == "reference":
        return None
    if reason := get_unavailable_reason(name):
        return reason
    if dtype == torch.float64:
        return "only the reference backend takes float64"
    return cast(str | None, _import_kernel_module(name).get_unsupported_reason(device_type, dtype))
