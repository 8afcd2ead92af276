"""Groups examples of similar length into batches, and pads them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_BATCHES_PER_GROUP = 12
_GROUPS_PER_POOL = 12

Lengths = np.ndarray  # [N,2], the source and target length of each example
RowIndices = np.ndarray  # indices of examples
BatchShape = tuple[int, ...]  # the row count, and the padded lengths of the source, the target and each extra input


@dataclass(frozen=True, slots=True)
class Example:
    source_ids: Tensor  # [S], or points [S,2]
    labels: Tensor  # [T]
    extras: dict[str, Tensor] | None = None  # the model's other inputs, by name
    location: str = ""  # the file and line of its row


def to_id_tensor(ids: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.array(ids, dtype=np.int64))


def pad_sources(sources: list[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the zero-padded ids [B,S] or points [B,S,2], and the mask [B,S] of the valid positions."""
    padded, lengths = pad_sequence(sources, batch_first=True), to_id_tensor([source.shape[0] for source in sources])
    return padded.to(device), (torch.arange(padded.shape[1]) < lengths[:, None]).to(device)


class BatchSampler:
    """Yields batches of rows of similar length, in a seeded order. Every epoch has the same number of batches.

    Args:
        max_tokens: The limit per batch, including padding, or 0 for none. A longer row forms its own batch.
    """

    def __init__(self, lengths: Lengths, max_rows: int, max_tokens: int = 0) -> None:
        self.lengths, self.max_rows, self.max_tokens = lengths, max_rows, max_tokens
        if max_tokens:
            sizes = _compute_batch_sizes(lengths[np.lexsort(lengths.T[::-1])], max_rows, max_tokens)
            self._bounds = np.fromiter([0, *sizes], np.int64).cumsum()
        else:
            self._bounds = np.append(np.arange(0, len(lengths), max_rows), len(lengths))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def iterate_epoch(self, seed: int, epoch: int, *, skip: int = 0) -> Iterator[RowIndices]:
        generator = np.random.default_rng([seed, epoch])
        order = generator.permutation(len(self.lengths))
        if self.max_tokens:  # only rows of equal lengths are permuted, so the bounds remain valid
            order = order[np.lexsort(self.lengths[order].T[::-1])]
        else:
            # A step costs about its longest source times its longest target, so a random pool is sorted by target
            # length into groups, and each group by source length into batches.
            group_size = self.max_rows * _BATCHES_PER_GROUP
            for size, column in (group_size * _GROUPS_PER_POOL, 1), (group_size, 0):
                for rows in (order[start : start + size] for start in range(0, len(order), size)):
                    rows[:] = rows[self.lengths[rows, column].argsort(kind="stable")]
        return (order[self._bounds[i] : self._bounds[i + 1]] for i in generator.permutation(len(self))[skip:])


def split_microbatches(batch: RowIndices, lengths: Lengths, max_tokens: int | None) -> list[RowIndices]:
    """Splits `batch` into micro-batches of at most `max_tokens`, including padding. None means no limit."""
    if max_tokens is None or not len(batch):
        return [batch] if len(batch) else []
    batch = batch[(-lengths[batch].sum(1)).argsort(kind="stable")]
    return np.split(batch, np.cumsum(list(_compute_batch_sizes(lengths[batch], len(batch), max_tokens)))[:-1])


def batch_by_token_budget(lengths: Sequence[int], max_tokens: int, max_rows: int) -> Iterator[list[int]]:
    """Yields indices, longest first, in batches of at most `max_tokens` with padding, or of one longer row."""
    order, start = sorted(range(len(lengths)), key=lambda index: -lengths[index]), 0
    for size in _compute_batch_sizes(np.array([[lengths[index]] for index in order]), max_rows, max_tokens):
        yield order[start : start + size]
        start += size


def _compute_batch_sizes(lengths: np.ndarray, max_rows: int, max_tokens: int) -> Iterator[int]:
    """Greedily partitions consecutive rows of `lengths` [N,F], where each of the F fields is padded separately."""
    start = 0
    while start < len(lengths):
        max_size = min(max_rows, max_tokens // max(int(lengths[start].sum()), 1))
        padded_lengths = np.maximum.accumulate(lengths[start : start + max_size]).sum(1)
        size = max(int((padded_lengths * np.arange(1, len(padded_lengths) + 1) <= max_tokens).sum()), 1)
        yield size
        start += size
