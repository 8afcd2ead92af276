"""KV caches for a decoder's attention layers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from summ_ops.ops.indexed_attention import indexed_attention
from summ_ops.ops.torch_compat import is_dispatch_intercepted


def update_static_buffer(old: Tensor, new: Tensor) -> Tensor:
    """Copies `new` into `old` if shape and dtype match, because a CUDA graph needs its state at fixed addresses."""
    if new.is_cpu and not is_dispatch_intercepted():
        return new
    return old.copy_(new) if old.shape == new.shape and old.dtype == new.dtype else new


def _attend_to_slots(
    q: Tensor, keys_values: Tensor, index: Tensor, scale: float | None = None, bias: Tensor | None = None
) -> Tensor:
    """`indexed_attention` of `q` [R,H,D] over `keys_values` [P,2,Hk,D], with `bias` [H,L] on the columns of `index`."""
    k, v = keys_values.unbind(1)
    if q.shape[1] == k.shape[1]:
        return indexed_attention(q, k, v, index, scale=scale, bias=bias)
    grouped = q.unflatten(1, (k.shape[1], -1)).transpose(1, 2)  # [R,G,Hk,D], for G query heads per key head
    if bias is None:  # the G heads become query rows, which read their keys once
        heads = indexed_attention(grouped.flatten(0, 1), k, v, index, scale=scale).view(grouped.shape)
        return heads.transpose(1, 2).flatten(1, 2)
    members = zip(grouped.unbind(1), bias.unflatten(0, (k.shape[1], -1)).unbind(1), strict=True)
    outputs = [indexed_attention(query, k, v, index, scale=scale, bias=row_bias) for query, row_bias in members]
    return torch.stack(outputs, 2).flatten(1, 2)


class BeamCache:
    """Self-attention KV cache for beam search. It reorders indices, and never moves a key or a value.

    Each beam stores the slot indices of its prefix; all layers share these indices. At each decoding step, call
    `advance`, then each layer's `step`, then `reorder`.

    Args:
        rows: The number of beams before the first `reorder`.
        steps: The maximum number of decoding steps.
        device: The device of the indices.
        prefix: Keys that precede each row's own, for a decoder-only model's prompt. They are moved into this cache.
    """

    def __init__(self, rows: int, steps: int, device: torch.device, prefix: "SourceCache | None" = None) -> None:
        self.position = torch.full((1,), -1, device=device)  # the index of the current step
        self._slot_indices = torch.full((rows, steps), -1, device=device)
        self._steps, self._prefixes = steps, prefix.keys_values if prefix is not None else {}
        if prefix is not None:  # the first `advance` offsets these indices past the steps' slots
            self._slot_indices = torch.cat([self._slot_indices, prefix.index], 1)
        self._slots_per_step: int | None = None
        self._keys_values: dict[nn.Module, Tensor] = {}  # [slots,2,Hk,D]
        self._step_bias: tuple[Tensor, Tensor] | None = None  # a relative bias table, and its entries for this step

    def reorder(self, parents: Tensor) -> None:
        """Makes row r continue the beam in row `parents[r]`.

        Raises:
            ValueError: If `parents` has more rows than the first step had, which fixed the capacity.
        """
        if self._slots_per_step is not None and parents.shape[0] > self._slots_per_step:
            raise ValueError(f"parents has {len(parents)} rows, but the cache capacity is {self._slots_per_step}")
        self._slot_indices = update_static_buffer(self._slot_indices, self._slot_indices.index_select(0, parents))

    def advance(self) -> None:
        """Begins a decoding step, by assigning a new slot to each row."""
        rows = self._slot_indices.shape[0]
        if not self._slots_per_step:
            self._slots_per_step = rows
            self._slot_indices += (self._slot_indices >= 0) * (rows * self._steps)
        self.position += 1
        self._step_bias = None
        self._slots = torch.arange(rows, device=self.position.device).add_(self.position, alpha=self._slots_per_step)
        self._slot_indices.index_copy_(1, self.position, self._slots[:, None])

    def attend(
        self,
        layer: nn.Module,
        q: Tensor,
        keys_values: Tensor,
        scale: float | None = None,
        relative_bias: Tensor | None = None,
    ) -> Tensor:
        """Stores this step's `keys_values` [R,2,Hk,D] for `layer`, and returns the attention of `q` [R*Q,H,D].

        `scale` and `relative_bias` [H,2L+1] are those of `summ_ops.window_attention`.
        """
        if layer not in self._keys_values:
            buffer = keys_values.new_empty(len(self._slot_indices) * self._steps, *keys_values.shape[1:])
            self._keys_values[layer] = torch.cat([buffer, self._prefixes.pop(layer)]) if self._prefixes else buffer
        stored = self._keys_values[layer].index_put_((self._slots,), keys_values)
        bias = None if relative_bias is None else self._compute_step_bias(relative_bias)
        return _attend_to_slots(q, stored, self._slot_indices, scale, bias)

    def attend_across(self, layer: nn.Module, q: Tensor, other_rows: Tensor) -> Tensor:
        """Attends from row r of `q` [R,H,D] to the keys of row `other_rows[r]`. Call it after `attend`."""
        return _attend_to_slots(q, self._keys_values[layer], self._slot_indices.index_select(0, other_rows))

    def _compute_step_bias(self, relative_bias: Tensor) -> Tensor:
        """Returns the bias [H,steps] of each step's key, which is computed once for the layers that share a table."""
        if self._step_bias is None or self._step_bias[0] is not relative_bias:
            if relative_bias.dim() != 2 or relative_bias.shape[1] % 2 == 0:
                raise ValueError(f"relative_bias must have shape [H, 2L+1], not {list(relative_bias.shape)}")
            if self._slot_indices.shape[1] != self._steps:  # a prefix key's distance would differ between rows
                raise ValueError("relative_bias cannot be combined with a BeamCache that has a prefix")
            max_distance = relative_bias.shape[1] // 2
            distances = torch.arange(self._steps, device=self.position.device) - self.position
            columns = distances.clamp_(-max_distance, max_distance).add_(max_distance)
            self._step_bias = relative_bias, relative_bias.index_select(1, columns)
        return self._step_bias[1]


class SourceCache:
    """Cross-attention KV cache, which stores each source's valid positions once for all of its beams.

    Args:
        states: The encoder states at the valid positions [P,E], in row-major order.
        mask: [B,S], True at those positions.
    """

    def __init__(self, states: Tensor, mask: Tensor) -> None:
        self.states = states
        self.keys_values: dict[nn.Module, Tensor] = {}  # [P,2,Hk,D]
        self.index = mask.flatten().cumsum(0).view(mask.shape) * mask - 1

    def __len__(self) -> int:
        return len(self.index)

    def keep(self, sources: Tensor) -> None:
        """Retains only the sources at the indices `sources`."""
        self.index = self.index[sources]

    def attend(self, layer: nn.Module, q: Tensor, scale: float | None = None) -> Tensor:
        """Returns the attention of `q` [B*K,H,D] over the keys and values that `layer` has stored."""
        return _attend_to_slots(q, self.keys_values[layer], self.index, scale)


class _Window(NamedTuple):
    """A layer's keys and values. Each row's padding precedes its valid positions."""

    k: Tensor  # [B,Hk,N,D]
    v: Tensor  # [B,Hk,N,D]
    mask: Tensor | None  # [B,N]


class WindowCache:
    """KV cache for causal `WindowAttention` layers, which holds only the keys that a later token can attend to.

    Pass one cache to all layers, in every call: first with the prompt, then with one or several new tokens. Padding
    takes no position in the window, wherever it is, so each row gets the result of its valid tokens alone.
    """

    def __init__(self) -> None:
        self._windows: dict[nn.Module, _Window] = {}

    def get_length(self, layer: nn.Module) -> int:
        """Returns the number of positions that are stored for `layer`, which is at most its left radius."""
        return self._windows[layer].k.shape[2] if layer in self._windows else 0

    def reorder(self, parents: Tensor) -> None:
        """Makes row r continue row `parents[r]`. Rows may be repeated or dropped."""
        for layer, window in self._windows.items():
            k, v, mask = window
            self._windows[layer] = _Window(k[parents], v[parents], None if mask is None else mask[parents])

    def attend(
        self,
        layer: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        left_radius: int | None,
        compute_attention: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor],
    ) -> Tensor:
        """Appends `k` and `v` [B,Hk,N,D] to those of `layer`, and returns the attention of `q` [B,H,N,D].

        Args:
            mask: [B,N], True for a valid position. The result is unspecified at the others.
            left_radius: The number of positions to keep afterwards, or None for all.
            compute_attention: Maps queries, keys, values and a key mask to the attention output.

        Raises:
            ValueError: If the batch size differs from that of the stored keys.
        """
        window = self._concatenate(layer, _Window(k, v, mask))
        if mask is None:
            heads = compute_attention(q, *window)
        else:
            assert window.mask is not None
            # A stable sort moves each row's padding to its start, which aligns the valid queries with their keys.
            key_mask, key_order = window.mask.sort(dim=1, stable=True)
            window = _Window(_permute(window.k, key_order), _permute(window.v, key_order), key_mask)
            query_order = mask.argsort(dim=1, stable=True)
            heads = _permute(compute_attention(_permute(q, query_order), *window), query_order.argsort(dim=1))
        self._windows[layer] = _trim(window, left_radius)  # last, so that a failed call leaves the cache unchanged
        return heads

    def _concatenate(self, layer: nn.Module, new: _Window) -> _Window:
        if layer not in self._windows:
            return new
        old = self._windows[layer]
        if len(old.k) != len(new.k):
            raise ValueError(f"tokens has {len(new.k)} rows, but cache has {len(old.k)}; call cache.reorder first")
        if old.mask is None:
            mask = None if new.mask is None else F.pad(new.mask, (old.k.shape[2], 0), value=True)
        elif new.mask is None:
            mask = F.pad(old.mask, (0, new.k.shape[2]), value=True)
        else:
            mask = torch.cat([old.mask, new.mask], 1)
        return _Window(torch.cat([old.k, new.k], 2), torch.cat([old.v, new.v], 2), mask)


def _permute(heads: Tensor, order: Tensor) -> Tensor:
    """Returns the positions `order` [B,N] of `heads` [B,H,N,D]."""
    return heads.gather(2, order[:, None, :, None].expand_as(heads))


def _trim(window: _Window, length: int | None) -> _Window:
    """Returns the last `length` positions, in tensors that do not keep a long prompt's memory alive."""
    start = 0 if length is None else max(window.k.shape[2] - length, 0)
    k, v = window.k[:, :, start:], window.v[:, :, start:]
    if start > 1:  # a single-token step drops one position, which is not worth a copy
        k, v = k.clone(), v.clone()
    return _Window(k, v, None if window.mask is None else window.mask[:, start:])
