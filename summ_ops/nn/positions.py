"""Learned position embeddings."""

import torch
from torch import Tensor


def extend_position_embeddings(table: Tensor, positions: int, offset: int) -> Tensor:
    """Tiles `table` to cover `positions` positions. Its first `offset` rows are reserved, and are not repeated."""
    rows = torch.arange(positions, device=table.device) % (len(table) - offset) + offset
    return torch.cat([table[:offset], table[rows]])
