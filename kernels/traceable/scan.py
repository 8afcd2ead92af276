"""A loop that is traced once, and exported as an ONNX `Scan` of any length."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def scan(
    step: Callable[..., Sequence[Tensor]],
    state: Sequence[Tensor],
    sequences: Sequence[Tensor],
    constants: Sequence[Any],
) -> Sequence[Tensor]:
    """Calls `step(*state, *elements, *constants)` for the elements along dimension 0 of `sequences`.

    `step` returns the next state, followed by its outputs. It must capture no tensor and no symbolic size. The result
    is the final state, followed by the stacked outputs.
    """
    state_count, variable_count = len(state), len(state) + len(sequences)
    tensors = [*state, *(value for value in constants if isinstance(value, Tensor))]
    # The tracer may read a symbolic size from a stride that equals it, and ONNX has no strides. An added last dimension
    # of size 2 keeps the last size of an operand from being its stride.
    is_doubled = [tensor.dim() > 1 and isinstance(tensor.shape[-1], torch.SymInt) for tensor in tensors]

    def pack_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(tensors, is_doubled, strict=False)
        return [torch.stack([x, x], -1) if doubled else _copy_contiguous(x) for x, doubled in pairs]

    def unpack_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [x.select(-1, 0) if doubled else x for x, doubled in zip(tensors, is_doubled, strict=False)]

    def run_step(*operands: Tensor) -> list[Tensor]:
        unpacked = unpack_tensors(operands[:state_count] + operands[variable_count:])
        remaining = iter(unpacked[state_count:])
        values = [next(remaining) if isinstance(value, Tensor) else value for value in constants]
        results = step(*unpacked[:state_count], *operands[state_count:variable_count], *values)
        return [*pack_tensors(results[:state_count]), *map(_copy_contiguous, results[state_count:])]

    # The exporter reruns its graph with gradients enabled, and a scan's backward graph cannot be traced there.
    packed, sequences = [x.detach() for x in pack_tensors(tensors)], [x.detach() for x in sequences]
    results = torch.ops.higher_order.scan(run_step, packed[:state_count], sequences, tuple(packed[state_count:]))
    return [*unpack_tensors(results[:state_count]), *results[state_count:]]


def _copy_contiguous(tensor: Tensor) -> Tensor:
    """The results of a step may alias neither its inputs nor each other."""
    return tensor.clone(memory_format=torch.contiguous_format)
