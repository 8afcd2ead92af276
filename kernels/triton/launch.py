"""Kernel launches that bypass `JITFunction.run`, and queries about the current device."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret
_TRITON_VERSION = ".".join(triton.__version__.split(".")[:2])

# Triton compiles asserts only in debug mode, which by default also adds integer overflow checks.
ASSERT_OPTIONS = {"debug": True, "sanitize_overflow": False}
MAX_HEAD_WIDTH = 256  # a tile keeps the full head dimension in registers
# While plans.py records a plan, this callback receives each launch instead of the GPU.
RECORDER: ContextVar[Callable[..., None] | None] = ContextVar("recorder", default=None)


class Variant(NamedTuple):
    """A compiled kernel, loaded on one device. Call `launcher(*grid, stream, *header, *arguments)`."""

    launcher: Callable[..., None]
    header: tuple[Any, ...]
    takes_tuple: bool  # whether `launcher` takes the kernel arguments as one tuple
    kernel: Any  # keeps the CUDA module loaded, which is unloaded when this object is garbage-collected


_variants: dict[Hashable, Variant] = {}  # one for each entry of Triton's own cache
_loading_lock = threading.Lock()


def get_unsupported_reason(device_type: str, dtype: torch.dtype) -> str | None:
    """Returns why this backend cannot run on `device_type` tensors of `dtype`, or None if it can."""
    if INTERPRETED and dtype == torch.bfloat16:
        return "Triton's interpreter (TRITON_INTERPRET=1) has no bfloat16 arithmetic"
    if device_type == "cuda" or (device_type == "cpu" and INTERPRETED):
        return None
    return f"it requires CUDA tensors, or CPU tensors with TRITON_INTERPRET=1, but the device is {device_type}"


def check_width(name: str, width: int, max_width: int) -> None:
    if width > max_width:
        raise ValueError(
            f"the Triton kernels support a width of at most {max_width:,}, and {name}'s is {width:,}; "
            'summ_ops.backend("reference") supports any width'
        )


def launch_kernel(kernel: Any, program_count: int, *args: Any, **options: Any) -> None:
    """Launches `kernel` on a one-dimensional grid: only the first axis may exceed 65,535 programs.

    The kernels that pass `maxnreg` in `options` do so to stop ptxas from spilling registers to raise occupancy.
    """
    if program_count == 0:
        return
    if program_count >= 2**31:
        raise ValueError(f"the batch needs {program_count:,} Triton programs, but the limit is 2^31 - 1: split it")
    if INTERPRETED:
        with np.errstate(all="ignore"):  # the kernels compute with infinities, and discard NaN at masked positions
            kernel[(program_count,)](*args, **options)
    elif record_launch := RECORDER.get():
        record_launch(kernel, program_count, args, options)
    elif can_launch_directly():
        driver = triton.runtime.driver.active
        device = driver.get_current_device()
        variant, arguments = get_variant(kernel, device, args, options)
        if variant is not None:
            variant.launcher(program_count, 1, 1, driver.get_current_stream(device), *variant.header, *arguments)
    else:
        kernel.run(*args, grid=(program_count,), warmup=False, enable_fp_fusion=True, **options)


def bind_launch(kernel: Any, program_count: int, *args: Any, **options: Any) -> Callable[[int], None]:
    """Returns a function of `step` that is equivalent to `launch_kernel(kernel, program_count, step, *args)`.

    `kernel` must not specialize on `step`. The variant, the stream and the tensor addresses are resolved once, so the
    caller must keep the tensors alive.
    """
    if can_launch_directly() and 0 < program_count < 2**31:
        driver = triton.runtime.driver.active
        device = driver.get_current_device()
        variant, arguments = get_variant(kernel, device, (0, *args), options)
        if variant is not None:
            stream = driver.get_current_stream(device)
            launcher = functools.partial(variant.launcher, program_count, 1, 1, stream, *variant.header)
            if variant.takes_tuple:
                addresses = _replace_tensors(*arguments)[1:]
                return lambda step: launcher((step, *addresses))
            addresses = _replace_tensors(tuple(arguments))[1:]
            return lambda step: launcher(step, *addresses)
    return lambda step: launch_kernel(kernel, program_count, step, *args, **options)


def _replace_tensors(argument: Any) -> Any:
    """Replaces each tensor with its address, which spares the launcher a driver call."""
    if isinstance(argument, tuple):
        return tuple(map(_replace_tensors, argument))
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else argument


def can_launch_directly() -> bool:
    """Returns False in the interpreter, while a plan is recorded, and while a profiler hooks Triton's launches."""
    hook = triton.knobs.runtime.launch_enter_hook
    return not (INTERPRETED or RECORDER.get() or (hook.calls if type(hook) is triton.knobs.HookChain else hook))


def get_variant(
    kernel: Any, device: int, args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Variant | None, Iterable[Any]]:
    """Returns the compiled variant (None if a JIT hook skips compilation) and the arguments for its launcher.

    Triton's binder specializes the arguments, so the variant is the one that `JITFunction.run` would select.
    """
    arguments, specialization, compiler_options = kernel.device_caches[device][-1](*args, **options)
    key = kernel.fn, device, *specialization, *compiler_options.items()
    variant = _variants.get(key)
    if variant is None:
        compiled = kernel.run(*args, grid=None, warmup=True, enable_fp_fusion=True, **options)
        if compiled is None:
            return None, ()
        variant = _variants[key] = _load_variant(compiled)
    return variant, (tuple(arguments.values()),) if variant.takes_tuple else arguments.values()


def _load_variant(compiled: Any) -> Variant:
    """Loads a kernel, and selects its native launcher if the ABI is known and the kernel needs no scratch memory."""
    with _loading_lock:
        wrapper = compiled.run  # loads the module, and raises if it exceeds the device's resources
    metadata = compiled.packed_metadata, None, None, None  # no launch metadata, enter hook or exit hook
    scratch = None, None
    if _TRITON_VERSION in ("3.6", "3.9") and not (wrapper.global_scratch_size or wrapper.profile_scratch_size):
        function = compiled.function, wrapper.launch_cooperative_grid, wrapper.launch_pdl
        if _TRITON_VERSION == "3.6":
            return Variant(wrapper.launch, (*function, *scratch, *metadata), False, compiled)
        if not wrapper.gsan_enabled:
            signature = wrapper.arg_annotations, wrapper.kernel_signature
            return Variant(wrapper.launch, (*function, *metadata, *scratch, *signature), True, compiled)
    return Variant(wrapper, (compiled.function, *metadata), False, compiled)


def ceil_div(size: int, block: int) -> int:
    """Equivalent to `triton.cdiv`, whose wrapper costs microseconds of host time."""
    return -(-size // block)


def get_compute_capability() -> int:
    """Returns the current device's compute capability, such as 90. The interpreter counts as an H100."""
    return 90 if INTERPRETED else _query_compute_capability(triton.runtime.driver.active.get_current_device())


@functools.cache
def _query_compute_capability(current_device: int) -> int:
    return triton.runtime.driver.active.get_current_target().arch


def is_hopper() -> bool:
    """Returns whether the current device has `wgmma`, without which the largest tiles do not fit in registers."""
    return get_compute_capability() == 90


def get_dot_precision(dtype: torch.dtype) -> str:
    """Returns the `input_precision` of `tl.dot`: "tf32x3" for float32, unless torch allows TF32."""
    return "tf32x3" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32"
