"""A bounded cache of captured decode steps, with the buffers that they read and write, shared by all searches."""

import dataclasses
import threading
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from summ_ops.cuda_graphs import StepFunction

_MAX_WORKSPACES = 16
_MAX_MEMORY_FRACTION = 0.1


@dataclasses.dataclass
class Workspace:
    """The graphs of one signature. It refers to no model, and only the search that took it from the cache uses it."""

    device: torch.device
    buffers: dict[Hashable, Tensor] = dataclasses.field(default_factory=dict)
    # By the state's signature, which changes as the batch shrinks, and then by the step's arguments.
    graphs: dict[Hashable, dict[Hashable, StepFunction]] = dataclasses.field(default_factory=dict)
    model_reference: weakref.ref[nn.Module] | None = None

    def copy_to_buffer(self, index: int, tensor: Tensor) -> Tensor:
        """Returns the buffer for the state's tensor number `index`, with the values of `tensor`."""
        key = index, tensor.shape, tensor.dtype
        if key not in self.buffers:
            self.buffers[key] = torch.empty_like(tensor)
        buffer = self.buffers[key]
        return buffer if buffer is tensor else buffer.copy_(tensor)

    def count_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers.values())


# From the least recently used. The garbage collector may remove an entry at any time, without the lock.
_workspaces: dict[Hashable, Workspace] = {}
_eviction_lock = threading.Lock()


def get_byte_limit(device: torch.device) -> int:
    return int(_MAX_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory)


def take_workspace(signature: Hashable, device: torch.device) -> Workspace:
    """Removes the workspace of `signature` from the cache and returns it, or returns an empty one."""
    return _workspaces.pop(signature, None) or Workspace(device)


def store_workspace(signature: Hashable, workspace: Workspace, model: nn.Module) -> None:
    """Caches `workspace` until it is evicted or `model` is deleted."""
    workspace.model_reference = weakref.ref(model, lambda _: _workspaces.pop(signature, None))
    with _eviction_lock:
        _workspaces[signature] = workspace
        entries = [entry for entry in _workspaces.copy().items() if entry[1].device == workspace.device]
        byte_count, byte_limit = 0, get_byte_limit(workspace.device)
        for count, (key, entry) in enumerate(reversed(entries), start=1):
            byte_count += entry.count_bytes()
            if count > _MAX_WORKSPACES or byte_count > byte_limit:
                _workspaces.pop(key, None)


def clear_graph_cache() -> None:
    """Frees the CUDA graphs that `generate` keeps between calls, and their buffers."""
    _workspaces.clear()
