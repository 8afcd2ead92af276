"""Removes a batch's padding, so that position-wise layers process only the valid positions."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from summ_ops.ops.torch_compat import get_tensor_version, is_transform_active

# On a GPU, below this fraction of padding, the gathers and scatters cost more than they save.
_MIN_PADDING_FRACTION = 0.1

_declared_counts = WeakIdKeyDictionary()  # mask -> (tensor version, valid count)


def declare_valid_count(mask: Tensor, valid_count: int) -> None:
    """Tells `Padding` that a GPU `mask` has `valid_count` True elements. An in-place write invalidates this."""
    _declared_counts[mask] = get_tensor_version(mask), valid_count


def get_left_aligned_positions(mask: Tensor) -> Tensor:
    """Returns the indices [...,N] that rotate each row of `mask` [...,N] until its first valid position is first."""
    offsets = (mask.cumsum(-1) == 0).sum(-1, keepdim=True)
    positions = offsets + torch.arange(length := mask.shape[-1], device=mask.device)
    return positions.where(positions < length, positions - length)


class Padding:
    """Converts between a padded batch [B,N,E] and its valid positions [P,E].

    Pass it as an attention layer's `mask`, to remove the padding once for a stack of layers. Tensors stay [B,N,E] if
    the batch has no padding, in a compiled graph, and on a GPU, where counting the valid positions is a host sync
    (unless `declare_valid_count` has recorded their number).

    Args:
        mask: [B,N], True for a valid position, or None for no padding.
        allow_sync: Whether to count the valid positions on a GPU too.
    """

    def __init__(self, mask: Tensor | None, *, allow_sync: bool = False) -> None:
        self.mask, self.shape = mask, () if mask is None else mask.shape
        self._valid_indices: Tensor | None = None  # [P], into the flattened batch
        # A compiled graph, `vmap` and a sharded mask all rule out a shape that depends on the mask's values.
        if mask is None or torch.compiler.is_compiling() or is_transform_active() or hasattr(mask, "device_mesh"):
            return
        if mask.is_cpu or allow_sync:
            if mask.all():
                self.mask = None
            else:
                self._valid_indices = mask.flatten().nonzero()[:, 0]
        elif (declared := _declared_counts.get(mask)) and declared[0] == get_tensor_version(mask):
            valid_count = declared[1]
            if valid_count == mask.numel():
                self.mask = None
            elif 0 < valid_count <= (1 - _MIN_PADDING_FRACTION) * mask.numel():
                self._valid_indices = mask.flatten().nonzero_static(size=valid_count)[:, 0]

    def remove(self, padded: Tensor) -> Tensor:
        """Gathers the valid positions [P,...] of `padded` [B,N,...], or returns it if the padding stays."""
        return padded if self._valid_indices is None else padded.flatten(0, 1).index_select(0, self._valid_indices)

    def restore(self, unpadded: Tensor) -> Tensor:
        """Inverts `remove`: returns [B,N,...], with zeros at the positions that were removed."""
        if self._valid_indices is None or self.mask is None:
            return unpadded
        padded = unpadded.new_zeros(self.mask.numel(), *unpadded.shape[1:]).index_copy_(
            0, self._valid_indices, unpadded
        )
        return padded.unflatten(0, self.mask.shape)

    def zero_padding(self, unpadded: Tensor) -> Tensor:
        """Zeros any padding that `remove` left in `unpadded`."""
        if self.mask is None or self._valid_indices is not None:
            return unpadded
        return torch.where(self.mask[..., None], unpadded, 0)
