"""Records the summ_ops operators that a call dispatches."""

from torch.utils._python_dispatch import TorchDispatchMode


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "summ_ops":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))
