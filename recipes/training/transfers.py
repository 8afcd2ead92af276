"""Copies between the host and a GPU that do not synchronize, so the host prepares batches while the GPU computes."""

import torch
from torch import Tensor

type Inputs = dict[str, Tensor]


def copy_to_device(inputs: Inputs, device: torch.device) -> Inputs:
    buffers = {name: torch.empty_like(tensor, device=device) for name, tensor in inputs.items()}
    copy_to_buffers(inputs, buffers)
    return buffers


def copy_to_buffers(inputs: Inputs, buffers: Inputs) -> None:
    """torch's allocator reuses a block of pinned memory only after its copy has finished."""
    for name, buffer in buffers.items():
        buffer.copy_(inputs[name].pin_memory() if buffer.is_cuda else inputs[name], non_blocking=buffer.is_cuda)


class PendingValues:
    """The values that a vector will have once the work that is queued on its device has run."""

    def __init__(self, vector: Tensor) -> None:
        self._host_copy = vector.to("cpu", non_blocking=vector.is_cuda, copy=True)  # into pinned memory
        self._copied = torch.cuda.current_stream(vector.device).record_event() if vector.is_cuda else None

    def read_values(self) -> list[float]:
        """Waits for the copy, but not for work that was queued after it."""
        if self._copied:
            self._copied.synchronize()
        return self._host_copy.tolist()
