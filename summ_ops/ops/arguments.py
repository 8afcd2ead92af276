"""Argument validation and dtype casts that the ops share."""

from typing import overload

import torch
from torch import Tensor
from torch.autograd import forward_ad

from summ_ops.ops.torch_compat import DENSE_TENSOR_TYPES, is_forward_ad_active, is_transform_active

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
ID_DTYPES = (torch.int64, torch.int32)
MASK_DTYPES = (torch.bool,)
MAX_SIZE = 2**30  # of any one dimension: kernels add and compare positions in 32 bits


def get_accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


@overload
def apply_autocast(tensor: Tensor) -> Tensor: ...
@overload
def apply_autocast(tensor: None) -> None: ...
def apply_autocast(tensor: Tensor | None) -> Tensor | None:
    """Casts a GEMM operand as autocast would."""
    if tensor is not None and is_autocast_applicable(tensor):
        return tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor


def is_autocast_applicable(tensor: object) -> bool:
    """Whether autocast is enabled for the device of `tensor`, and would cast its dtype."""
    return (
        isinstance(tensor, Tensor)
        and tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and not tensor.is_meta
        and torch.is_autocast_enabled(tensor.device.type)
    )


def are_dense_cpu_tensors(*tensors: Tensor) -> bool:
    """Whether a CPU kernel may replace torch's: no tensor is sharded, quantized, sparse, nested or transformed."""
    for tensor in tensors:
        is_dense = type(tensor) in DENSE_TENSOR_TYPES and tensor.layout == torch.strided and not tensor.is_nested
        if not (is_dense and tensor.is_cpu and tensor.dtype in FLOAT_DTYPES):
            return False
    return not is_transform_active()


def get_allowed_dtypes(tensor: Tensor, *dtypes: torch.dtype) -> tuple[torch.dtype, ...]:
    """`dtypes`, or the dtype of `tensor` if autocast will cast it."""
    return (tensor.dtype,) if is_autocast_applicable(tensor) else dtypes


def check_count(name: str, value: int, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    check_limit(name, value, 2**63 - 1)


def check_limit(name: str, value: int, maximum: int = MAX_SIZE) -> None:
    """Skips the check while compiling, because `torch.export` would turn it into a constraint on a dynamic size."""
    if not torch.compiler.is_compiling() and value > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, not {value:,}")


class ArgumentValidator:
    """Validates the tensors of one call: all are on one device, and each letter of a `shape` denotes one size."""

    def __init__(self) -> None:
        self._sizes: dict[str, tuple[int, str]] = {}
        self._device: tuple[torch.device, str] | None = None
        self._checks_limits = not torch.compiler.is_compiling()  # as in `check_limit`
        self._checks_tangents = is_forward_ad_active()

    def check_tensor(self, name: str, tensor: Tensor, shape: str, dtypes: tuple[torch.dtype, ...]) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.dtype not in dtypes:
            allowed = " or ".join(str(dtype) for dtype in dict.fromkeys(dtypes))
            raise TypeError(f"{name} must be {allowed}, not {tensor.dtype}")
        if self._checks_tangents and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"{name} has a tangent, but summ_ops does not support forward-mode derivatives")
        if self._device is None:
            self._device = tensor.device, name
        elif tensor.device != self._device[0]:
            raise ValueError(f"{name} is on {tensor.device}, but {self._device[1]} is on {self._device[0]}")
        sizes = tensor.shape
        if len(sizes) != len(shape):
            raise ValueError(f"{name} must have shape [{', '.join(shape)}], not {list(sizes)}")
        for letter, size in zip(shape, sizes, strict=True):
            expected, first_name = self._sizes.setdefault(letter, (size, name))
            if size != expected:
                raise ValueError(
                    f"{name} must have shape [{', '.join(shape)}] with {letter} = {expected}, as in {first_name}, "
                    f"not {list(sizes)}"
                )
        if self._checks_limits and sizes and max(sizes) > MAX_SIZE:
            raise ValueError(f"{name} has shape {list(sizes)}, but no dimension may exceed {MAX_SIZE:,}")

    def check_and_upcast(self, name: str, tensor: Tensor, shape: str, dtype: torch.dtype) -> Tensor:
        """Accepts `dtype` or its accumulation dtype, and returns `tensor` in the accumulation dtype."""
        accumulation_dtype = get_accumulation_dtype(dtype)
        self.check_tensor(name, tensor, shape, get_allowed_dtypes(tensor, dtype, accumulation_dtype))
        return tensor if tensor.dtype == accumulation_dtype else tensor.to(accumulation_dtype)

    def check_ids(self, name: str, tensor: Tensor, shape: str) -> Tensor:
        self.check_tensor(name, tensor, shape, ID_DTYPES)
        return tensor.long()

    def check_beams(self) -> None:
        """Checks that the row count R is a multiple of the source count B."""
        (rows, rows_name), (sources, sources_name) = self._sizes["R"], self._sizes["B"]
        if rows != sources and (sources == 0 or rows % sources != 0):
            raise ValueError(f"{rows_name} has {rows} rows, which is not a multiple of the {sources} in {sources_name}")

    def check_copy_inputs(
        self,
        copy_scores: Tensor | None,
        source_ids: Tensor | None,
        gate: Tensor | None,
        source_mask: Tensor | None,
        vocabulary_dtype: torch.dtype | None,
    ) -> tuple[Tensor | None, Tensor | None]:
        """Validates the copy component of a mixture. Returns `source_ids` and `gate` in the dtypes of the kernels."""
        if copy_scores is None:
            if vocabulary_dtype is None:
                raise ValueError("copy_scores is required when there is no vocabulary")
            if gate is not None:
                raise ValueError("gate requires copy_scores: it mixes the vocabulary and copy distributions")
            return None, None
        if vocabulary_dtype is None:
            self.check_tensor("copy_scores", copy_scores, "RTS", FLOAT_DTYPES)
            if gate is not None:
                raise ValueError("gate requires a vocabulary: a pure pointer has only the copy distribution")
        else:
            dtypes = get_allowed_dtypes(copy_scores, vocabulary_dtype, get_accumulation_dtype(vocabulary_dtype))
            self.check_tensor("copy_scores", copy_scores, "RTS", dtypes)
            if gate is not None:
                gate = self.check_and_upcast("gate", gate, "RT", vocabulary_dtype)
        if source_ids is None:
            raise ValueError("source_ids is required with copy_scores")
        source_ids = self.check_ids("source_ids", source_ids, "BS")
        if source_mask is not None:
            self.check_tensor("source_mask", source_mask, "BS", MASK_DTYPES)
        self.check_beams()
        return source_ids, gate
