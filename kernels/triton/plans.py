"""Launch plans: a host function's allocations and launches, recorded once for each signature and then replayed.

Recording runs the function on meta tensors, so it computes nothing. A replay allocates one scratch buffer, adds the
recorded offsets to the current tensor addresses, and passes the results to the native launchers.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from summ_ops.kernels.triton import launch

MAX_PLANS = 256
_POINTER_ALIGNMENT = 16  # Triton specializes on whether a pointer is a multiple of this
_SCRATCH_ALIGNMENT = 512  # the alignment of torch's CUDA allocator
_ALLOCATIONS = {getattr(torch.ops.aten, name) for name in ("empty", "empty_like", "empty_strided", "new_empty")}
_get_shape_and_dtype = operator.attrgetter("shape", "dtype")


class _Launch(NamedTuple):
    variant: launch.Variant
    program_count: int
    build_arguments: Callable[[list[int], list[Any]], tuple[Any, ...]]  # from the addresses and the constants
    constants: list[Any]


class _Plan(NamedTuple):
    launches: list[_Launch]
    scratch_bytes: int
    get_stream: Callable[[int], int]


@dataclasses.dataclass(slots=True)
class _Entry:
    """The cache entry of one signature. It needs no lock: racing threads at worst record equal plans twice."""

    is_seen: bool = False
    is_recorded: bool = False
    plan: _Plan | None = None


class _NotPlannableError(Exception):
    """The recorded function has an effect that a replay would omit."""


def cache_launch_plan[**P](function: Callable[P, None]) -> Callable[P, None]:
    """Decorates a host function so that it is replayed from a plan from the second call with a signature onward.

    A signature consists of each tensor's shape, strides, dtype and alignment, which tensors are the same object, the
    types and values of the other arguments, the device, and torch's TF32 and determinism settings. `function` takes
    tensors, hashable scalars and named tuples of both by position, and each field counts as an argument. It must depend
    only on the signature, and has no effect but its launches. The tensors must be on the current device.

    A plan holds launches, views and uninitialized allocations, which all stay allocated until the call returns. If
    `function` calls any other torch operator for a signature, that signature has no plan and `function` always runs.
    """

    @functools.wraps(function)
    def run_plan(*args: Any) -> None:
        if not launch.can_launch_directly():
            return function(*args)  # type: ignore[call-arg]
        types = tuple(map(type, args))
        flat_args, flat_types = args, types
        for index in _find_named_tuples(types):
            flat_args = flat_args[:index] + args[index] + flat_args[index + 1 :]
            flat_types = tuple(map(type, flat_args))
        tensor_mask, scalar_mask = _get_masks(flat_types)
        tensors = list(compress(flat_args, tensor_mask))
        addresses, identities = list(map(Tensor.data_ptr, tensors)), list(map(id, tensors))
        device = tensors[0].device.index
        entry = _get_entry(
            function,
            device,
            torch._C._get_fp32_precision_getter("cuda", "matmul"),
            torch._C._get_deterministic_algorithms(),
            types,
            flat_types,
            *compress(flat_args, scalar_mask),
            *map(_get_shape_and_dtype, tensors),
            *map(Tensor.stride, tensors),
            *map(identities.index, identities),
            *[address % _POINTER_ALIGNMENT for address in addresses],
        )
        if entry.is_seen and not entry.is_recorded:  # record only signatures that recur
            entry.plan, entry.is_recorded = _record_plan(function, args, tensors), True
        if entry.plan is None:
            entry.is_seen = True
            return function(*args)  # type: ignore[call-arg]

        launches, scratch_bytes, get_stream = entry.plan
        if scratch_bytes:
            scratch = tensors[0].new_empty(scratch_bytes, dtype=torch.uint8)
            addresses = [*addresses, scratch.data_ptr()]
        stream = get_stream(device)
        for (launcher, header, _, _), program_count, build_arguments, constants in launches:
            launcher(program_count, 1, 1, stream, *header, *build_arguments(addresses, constants))
        return None

    return run_plan  # type: ignore[return-value]


def clear_plans() -> None:
    """Discards every plan. Call it after changing state outside the signature, such as `tuning.TABLE`."""
    _get_entry.cache_clear()


@functools.lru_cache(MAX_PLANS)
def _get_entry(*signature: Hashable) -> _Entry:
    return _Entry()


@functools.lru_cache(MAX_PLANS)
def _find_named_tuples(types: tuple[type, ...]) -> list[int]:
    """Returns their indices in descending order, so that expanding one in place does not shift the next."""
    return [index for index in reversed(range(len(types))) if hasattr(types[index], "_fields")]


@functools.lru_cache(MAX_PLANS)
def _get_masks(types: tuple[type, ...]) -> tuple[list[bool], list[bool]]:
    """Returns a mask of the tensor arguments and a mask of the scalar arguments."""
    if any(issubclass(argument_type, (tuple, list)) for argument_type in types):
        raise TypeError("a planned function takes tensors, scalars and flat named tuples, not tuples or lists")
    tensor_mask = [issubclass(argument_type, Tensor) for argument_type in types]
    return tensor_mask, [not is_tensor for is_tensor in tensor_mask]


def _record_plan(function: Callable[..., None], args: Sequence[Any], tensors: list[Tensor]) -> _Plan | None:
    meta_tensors = {id(tensor): _make_meta_tensor(tensor) for tensor in tensors}
    recorder = _Recorder([meta_tensors[id(tensor)] for tensor in tensors])
    token = launch.RECORDER.set(recorder.record_launch)
    _push_mode(recorder)  # `with recorder` would also set process-wide flags, on which threads would race
    try:
        function(*[_replace_tensors(arg, meta_tensors) for arg in args])
    except _NotPlannableError:
        return None
    finally:
        _pop_mode()
        launch.RECORDER.reset(token)
    return _Plan(recorder.launches, recorder.scratch_bytes, triton.runtime.driver.active.get_current_stream)


def _replace_tensors(argument: Any, replacements: dict[int, Tensor]) -> Any:
    if hasattr(argument, "_fields"):
        return argument._make(_replace_tensors(field, replacements) for field in argument)
    return replacements.get(id(argument), argument)


def _make_meta_tensor(tensor: Tensor) -> Tensor:
    """Returns a meta tensor with the layout and alignment of `tensor`. Its `data_ptr` is its offset in bytes."""
    offset = tensor.data_ptr() % _POINTER_ALIGNMENT // tensor.itemsize
    span = sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    storage = torch.empty(offset + span, dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), offset)


class _Recorder(TorchDispatchMode):
    """Intercepts the torch operators and kernel launches of a function that runs on meta tensors."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.launches: list[_Launch] = []
        self.scratch_bytes = 0
        self._scratch_index = len(tensors)
        # Maps each storage to an index into `addresses` and the byte offset of its start from that address.
        self._origins = {tensor.untyped_storage(): (index, -tensor.data_ptr()) for index, tensor in enumerate(tensors)}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Prevents the first intercepted operator from importing dynamo, which takes over a second."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **kwargs or {})
        if func.overloadpacket not in _ALLOCATIONS or not (tensor := func(*args, **kwargs or {})).is_meta:
            raise _NotPlannableError
        storage = tensor.untyped_storage()
        self._origins[storage] = self._scratch_index, self.scratch_bytes
        self.scratch_bytes += launch.ceil_div(storage.nbytes(), _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return tensor

    def record_launch(self, kernel: Any, program_count: int, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        variant, arguments = launch.get_variant(
            kernel, triton.runtime.driver.active.get_current_device(), args, options
        )
        if variant is None:
            raise _NotPlannableError
        constants: list[Any] = []
        build_arguments = _compile_expression(self._format_argument(tuple(arguments), constants))
        self.launches.append(_Launch(variant, program_count, build_arguments, constants))

    def _format_argument(self, argument: Any, constants: list[Any]) -> str:
        """Returns a Python expression that builds `argument` for a launcher, and appends its values to `constants`."""
        if isinstance(argument, tuple):
            return f"({''.join([f'{self._format_argument(item, constants)}, ' for item in argument])})"
        expression = f"constants[{len(constants)}]"
        if not isinstance(argument, Tensor):
            constants.append(argument)
        elif argument.numel() == 0:
            constants.append(0)
        elif origin := self._origins.get(argument.untyped_storage()):
            constants.append(origin[1] + argument.data_ptr())
            expression += f" + addresses[{origin[0]}]"
        else:  # a global tensor, or the copy that `reshape` may make in inference mode
            raise _NotPlannableError
        return expression


@functools.lru_cache(MAX_PLANS)
def _compile_expression(expression: str) -> Any:
    """Compiles an argument builder. Generated code builds nested tuples ten times faster than recursion."""
    return eval(f"lambda addresses, constants: {expression}")
