"""A linear layer with faster CPU kernels."""

from torch import Tensor, nn

from summ_ops.nn.initialization import Initializable
from summ_ops.ops.linear import linear


class Linear(Initializable, nn.Linear):
    """`torch.nn.Linear`, using the C++ backend's GEMM where that is faster.

    It has torch's weights, and takes torch's arguments: `in_features`, `out_features`, `bias`, `device` and `dtype`.
    """

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
