"""Modules whose `reset_parameters` restores the initial values that their parent chose.

After `to_empty`, FSDP and users call each module's `reset_parameters` in no fixed order. A parent that overwrote its
child's parameters would lose to the child's own reset, so the child stores the parent's initializers instead.
"""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

type Initializer = Callable[[Tensor], Any]


class Initializable(nn.Module):
    """A mixin that records how each of the module's own parameters and buffers is initialized."""

    _initializers: Mapping[str, Initializer] = {}

    def set_initializers(self, **initializers: Initializer) -> Self:
        """Fills each named tensor with its picklable in-place initializer, now and in every `reset_parameters`."""
        self._initializers = {**self._initializers, **initializers}
        self._apply_initializers(initializers)
        return self

    def reset_parameters(self) -> None:
        """Initializes the module's own parameters as its constructor did. Each submodule resets its own."""
        tensors = *self.named_parameters(recurse=False), *self.named_buffers(recurse=False)
        is_overridden = bool(tensors) and all(name in self._initializers for name, _ in tensors)
        if not is_overridden and (reset_defaults := getattr(super(), "reset_parameters", None)):
            reset_defaults()
        self._apply_initializers(self._initializers)

    @torch.no_grad()
    def _apply_initializers(self, initializers: Mapping[str, Initializer]) -> None:
        for name, initialize in initializers.items():
            if (tensor := getattr(self, name)) is not None:
                initialize(tensor)


def copy_to_shard(parameter: Tensor, values: Tensor) -> None:
    """Copies the full `values` into `parameter`, which FSDP may have sharded. A write to its slice would be lost."""
    if (mesh := getattr(parameter, "device_mesh", None)) is not None:
        from torch.distributed.tensor import DTensor  # slow to import, and already loaded if there is a mesh

        values = DTensor.from_local(values, mesh)
    parameter.copy_(values)


class Embedding(Initializable, nn.Embedding):
    """`torch.nn.Embedding`, with `set_initializers`."""


class LayerNorm(Initializable, nn.LayerNorm):
    """`torch.nn.LayerNorm`, with `set_initializers`."""
