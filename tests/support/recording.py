"""Simulates a CUDA graph on the CPU by recording and replaying operator calls."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
SYNCHRONIZING_OPERATORS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.lift_fresh, aten.is_nonzero)


class Recording(TorchDispatchMode):
    """As with a graph, `replay` runs none of the step's Python code, and uses the memory of the recorded tensors."""

    def __init__(self):
        super().__init__()
        self.calls, self._overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket not in SYNCHRONIZING_OPERATORS, operator
        if operator.overloadpacket in (aten.index, aten.index_put_):
            assert all(index is None or index.dtype != torch.bool for index in args[1])
        changes_values = not (operator.is_view or torch.Tag.inplace_view in operator.tags)
        for parameter, argument in zip(operator._schema.arguments, args, strict=False):
            if changes_values and parameter.is_write:
                self._overwritten += [(tensor.data, tensor.data.clone()) for tensor in tree_leaves(argument)]
        result = operator(*args, **kwargs or {})
        if changes_values and operator.namespace != "profiler":
            # Aliases keep their shapes through a later `squeeze_`.
            self.calls.append((operator, *tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs or {}, result))))
        return result

    def undo_writes(self):
        for tensor, previous_values in reversed(self._overwritten):
            tensor.copy_(previous_values)

    def replay(self):
        for operator, args, kwargs, result in self.calls:
            for recorded, replayed in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(recorded, torch.Tensor) and recorded.data_ptr() != replayed.data_ptr():
                    recorded.copy_(replayed)


class RecordingPool:
    """A `GraphPool` for a CPU. As on a GPU, capturing a step modifies no tensor."""

    def __init__(self, device):
        pass

    def warm_up(self, step):
        return step()

    def capture_graph(self, step):
        with Recording() as recording:
            step()
        recording.undo_writes()
        return recording.replay
