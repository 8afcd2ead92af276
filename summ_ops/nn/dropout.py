"""Dropout that stores no mask."""

from torch import Tensor, nn

from summ_ops.ops.dropout import dropout


class Dropout(nn.Dropout):
    """`torch.nn.Dropout`, with the same arguments. On the C++ backend, it saves a seed instead of a mask."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return input
        return super().forward(input) if self.inplace else dropout(input, self.p)
