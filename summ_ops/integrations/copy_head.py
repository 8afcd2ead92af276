"""The copy head that `add_copy_head` adds beside the vocabulary projection of a model."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from summ_ops.ops.linear import linear

# A new head copies with probability sigmoid(-4) = 1.8%, which adds at most 0.019 to any token's loss.
_INITIAL_GATE_BIAS = 4.0
# Pretrained states have small norms. Without normalization and this gain, fine-tuning leaves the scores near uniform.
_QUERY_GAIN = 4.0
_EPSILON = 1e-6


class BilinearCopyHead(nn.Module):
    """Computes copy scores and a gate. The scores are bilinear, so generation needs no key projection or cache."""

    def __init__(self, width: int, *, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        # These are not `nn.Linear` modules, because transformers would reinitialize those.
        self.query_weight = nn.Parameter(torch.empty(width, width, device=device, dtype=dtype))
        self.gate_weight = nn.Parameter(self.query_weight.new_empty(1, width))
        self.gate_bias = nn.Parameter(self.query_weight.new_empty(1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.query_weight)
        nn.init.zeros_(self.gate_weight)
        nn.init.constant_(self.gate_bias, _INITIAL_GATE_BIAS)

    def forward(self, hidden: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the scores [B,T,S] and gate logits [B,T] of decoder states [B,T,E] and encoder states [B,S,E]."""
        hidden = F.rms_norm(hidden, hidden.shape[2:], eps=_EPSILON)
        query = hidden + _QUERY_GAIN * linear(hidden, self.query_weight)
        scores = query @ source.mT / source.norm(dim=2).clamp(min=_EPSILON)[:, None]
        return scores, linear(hidden, self.gate_weight, self.gate_bias).squeeze(2)
