"""Gradients of tensors that every step of a loop reads, computed once for the whole loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from summ_ops.ops.operators import reject_double_backward, select_input_grads
from summ_ops.ops.torch_compat import get_backward_pass_id

Record = tuple[Any, ...]
Reducer = Callable[[tuple[Any, ...], list[Record], tuple[bool, ...]], tuple[Tensor | None, ...]]


class GradientTape:
    """Collects the records that the steps' backward functions write for `defer_gradients`.

    Records are keyed by backward pass, because a pass may run the steps without reaching the shared tensors.
    """

    def __init__(self) -> None:
        self._records: dict[int, list[Record]] = {}

    def add_record(self, *record: Any) -> None:
        self._records.setdefault(get_backward_pass_id(), []).append(record)

    def pop_records(self) -> list[Record]:
        return self._records.pop(get_backward_pass_id(), [])


def defer_gradients(tape: GradientTape, reduce: Reducer, *shared: Tensor | None) -> Tensor:
    """Returns a token that represents `shared` in the autograd graph.

    Each step takes the token as an input, reads the shared tensors detached, and in backward adds a record to the
    tape. Autograd reaches the token after all steps, and then calls `reduce(shared, records, needs_input_grad)`.
    """
    return _DeferredGradients.apply(*shared, tape, reduce)


class _DeferredGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *shared, ctx.tape, ctx.reduce = inputs
        ctx.save_for_backward(*shared)
        ctx.set_materialize_grads(False)
        return shared[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: None) -> tuple[Tensor | None, ...]:
        reject_double_backward("a prepared step loop")
        records = ctx.tape.pop_records()
        if not records:
            return (None,) * len(ctx.needs_input_grad)
        return select_input_grads(ctx, *ctx.reduce(ctx.saved_tensors, records, ctx.needs_input_grad))
