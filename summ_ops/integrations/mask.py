"""Translates transformers' mask functions into the arguments of `window_attention`, with no dense mask."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils

type MaskFunction = Callable[..., Any]
_DENSE_MASK_FEATURE = "a model that applies the mask itself, outside of transformers' attention registry"


def _get_closure_code(factory: Callable[..., MaskFunction], *args: None) -> Any:
    """Returns the code object that every function from `factory` shares."""
    return factory(*args).__code__


_AND = _get_closure_code(masking_utils.and_masks)
_OR = _get_closure_code(masking_utils.or_masks)
_LEFT_WINDOW = _get_closure_code(masking_utils.sliding_window_overlay, None)
_SYMMETRIC_WINDOW = _get_closure_code(masking_utils.sliding_window_bidirectional_overlay, None)
_PACKED = _get_closure_code(masking_utils.packed_sequence_mask_function, None)
_BLOCKS = _get_closure_code(masking_utils.blockwise_overlay, None)
_CHUNKS = _get_closure_code(masking_utils.chunked_overlay, None, None)
_remap_positions = getattr(masking_utils, "remap_positions_for_packed_sequence", None)  # not in transformers 5.17
_REMAPPED = _remap_positions and _get_closure_code(_remap_positions, None, None)


def create_unsupported_error(feature: str) -> ValueError:
    return ValueError(f'attn_implementation="summ_ops" does not support {feature}; use "eager" for this call')


@dataclasses.dataclass
class WindowMask:
    """The visibility rule of one layer type in one forward pass. transformers passes it where a mask tensor would go.

    Attributes:
        left: The number of previous positions that a query sees, or None for all.
        right: The number of later positions that a query sees, or None for all.
        key_mask: [B,key_count], True for a visible key.
        key_count: The number of leading keys to read, which excludes a static cache's unused slots. None means all.
        sequence_ids: [B,N], the index of each position's sequence within its row, if the rows are packed.
        has_attention_mask: Whether the caller passed a mask, in which case `position_ids` do not imply packing.
        cu_seqlens: The boundaries in the flattened batch, which the first layer resolves for the others.
        is_packing_resolved: Whether `cu_seqlens` has been resolved.
    """

    left: int | None = None
    right: int | None = None
    key_mask: Tensor | None = None
    key_count: int | None = None
    sequence_ids: Tensor | None = None
    has_attention_mask: bool = False
    cu_seqlens: Tensor | None = None
    is_packing_resolved: bool = False

    # With a static cache, `generate` creates the mask and the model passes it through the mask functions again.
    ndim: ClassVar[int] = 4

    def restrict_window(self, left: int | None = None, right: int | None = None) -> None:
        if left is not None:
            self.left = left if self.left is None else min(self.left, left)
        if right is not None:
            self.right = right if self.right is None else min(self.right, right)

    def __getattr__(self, name: str) -> NoReturn:
        """Raises `AttributeError`, because libraries test for a tensor's methods with `hasattr`."""
        raise AttributeError(f"the mask has no attribute {name!r}: {create_unsupported_error(_DENSE_MASK_FEATURE)}")

    def __radd__(self, scores: Tensor) -> NoReturn:
        raise create_unsupported_error(_DENSE_MASK_FEATURE)


def create_window_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | WindowMask | None = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> WindowMask:
    """The function for transformers' mask registry. Query i is at position `q_offset + i`, and key j likewise.

    Raises:
        ValueError: If `window_attention` cannot express `mask_function` or `attention_mask`.
    """
    if isinstance(attention_mask, WindowMask):
        return attention_mask
    mask = WindowMask(has_attention_mask=attention_mask is not None)
    _apply_mask_function(mask, mask_function)
    if attention_mask is not None:
        if attention_mask.dim() != 2:
            raise create_unsupported_error(f"a {attention_mask.dim()}D attention_mask")
        padding_mask: Any = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        # A view's strides would grow with each decoding step, and recompile the model.
        mask.key_mask = padding_mask[:, kv_offset : kv_offset + kv_length].clone(memory_format=torch.contiguous_format)
    if mask.left is None and mask.right is None:
        return mask

    # The op aligns the last query with the last key, but a static cache has unused slots after that key.
    key_count = q_offset + q_length - kv_offset
    if isinstance(key_count, int | torch.SymInt) and key_count == kv_length:
        return mask
    if q_length == 1:  # shapes stay fixed and there is no host sync, so a CUDA graph can replay the step
        _move_window_into_key_mask(mask, torch.arange(kv_length, device=device) - (key_count - 1), batch_size)
        return mask
    mask.key_count = int(key_count)
    if mask.right != 0 or not q_length <= mask.key_count <= kv_length:
        raise create_unsupported_error("a window whose queries are not the last of the keys' positions")
    mask.key_mask = None if mask.key_mask is None else mask.key_mask[:, : mask.key_count]
    return mask


def _move_window_into_key_mask(mask: WindowMask, distances: Tensor, batch_size: int) -> None:
    """`distances` [N] holds each key's position minus that of the only query."""
    key_mask = distances.new_ones(batch_size, 1, dtype=torch.bool) if mask.key_mask is None else mask.key_mask
    if mask.left is not None:
        key_mask = key_mask & (distances >= -mask.left)
    if mask.right is not None:
        key_mask = key_mask & (distances <= mask.right)
    mask.key_mask, mask.left, mask.right = key_mask, None, None


def _get_captured_value(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _apply_mask_function(mask: WindowMask, function: MaskFunction) -> None:
    """Intersects `mask` with `function`, which is recognized by its code and never evaluated."""
    code = getattr(function, "__code__", _apply_mask_function)
    if function is masking_utils.bidirectional_mask_function:
        return
    if function is masking_utils.causal_mask_function:
        mask.restrict_window(right=0)
    elif code is _LEFT_WINDOW:  # this window counts the query's own position
        mask.restrict_window(left=_get_captured_value(function, "sliding_window") - 1)
    elif code is _SYMMETRIC_WINDOW:
        radius = _get_captured_value(function, "sliding_window")
        mask.restrict_window(radius, radius)
    elif code is _PACKED and mask.sequence_ids is None:
        mask.sequence_ids = _get_captured_value(function, "packed_sequence_mask")
    elif code is _REMAPPED:  # positions are consecutive within a sequence, so every distance stays the same
        _apply_mask_function(mask, _get_captured_value(function, "mask_function"))
    elif code is _AND:
        for operand in _get_captured_value(function, "mask_functions"):
            _apply_mask_function(mask, operand)
    elif code is _OR:
        base, *overlays = _get_captured_value(function, "mask_functions")
        _apply_mask_function(mask, base)
        for overlay in overlays:
            _check_overlay_is_empty(overlay)
    elif code is _CHUNKS:
        raise create_unsupported_error("chunked attention (attention_chunk_size)")
    else:
        raise create_unsupported_error(f"the and_mask_function {_get_name(function)}")


def _check_overlay_is_empty(overlay: MaskFunction) -> None:
    """A multimodal model adds its overlay of image blocks to text-only input too."""
    if getattr(overlay, "__code__", None) is not _BLOCKS:
        raise create_unsupported_error(f"the or_mask_function {_get_name(overlay)}")
    if (_get_captured_value(overlay, "block_sequence_ids") >= 0).any():
        raise create_unsupported_error("bidirectional blocks of image tokens (token_type_ids, block_sequence_ids)")


def _get_name(function: MaskFunction) -> str:
    return getattr(function, "__qualname__", repr(function))
