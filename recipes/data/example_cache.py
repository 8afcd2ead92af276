"""Tokenized examples in unnamed temporary files, which no other user can open and which end with the process."""

import tempfile
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import IO, Self

import numpy as np
import torch
from torch import Tensor

from summ_ops.models.base import IGNORE_INDEX
from summ_ops.recipes.data.batching import BatchShape, Example, Lengths, RowIndices
from summ_ops.recipes.data.record_store import get_evenly_spaced_indices, get_temporary_directory
from summ_ops.recipes.tokenization.word_tokenizer import PAD_ID

_LOCATION_FIELD = "location"  # the only field that is not a model input
# Masked source positions do not affect any model, so their value is arbitrary.
_PADDING = {
    "source_ids": 0,
    "labels": IGNORE_INDEX,
    "importance": 0,
    "knowledge_ids": PAD_ID,
    "pseudo_references": IGNORE_INDEX,
}


class _Column:
    """One field of every example. `values` is their concatenation, followed by one padding element."""

    def __init__(self, values: np.ndarray, lengths: np.ndarray) -> None:
        self._values, self.lengths, self._ends = values, lengths, lengths.cumsum(dtype=np.int64)

    def get_row(self, row: int) -> np.ndarray:
        return self._values[self._ends[row] - self.lengths[row] : self._ends[row]]

    def gather_rows(self, rows: RowIndices, row_count: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns `rows` padded to [row_count,length,...], and the mask [row_count,length] of the valid positions."""
        lengths, ends = np.zeros((2, row_count, 1), np.int64)
        lengths[: len(rows), 0], ends[: len(rows), 0] = self.lengths[rows], self._ends[rows]
        positions = np.arange(length)
        mask = positions < lengths
        return self._values.take(np.where(mask, ends - lengths + positions, -1), axis=0), mask


class ExampleCache:
    """Each field is stored as one array, so collating a batch takes a few NumPy calls whatever its row count.

    Attributes:
        values: For each field, its values in every example and then one padding element.
        field_lengths: [N,F+1] the length of each example's fields, in the order of `values`. The location is last.
        input_lengths: [N,F] the length of each example's source, target and extra inputs, in that order.
    """

    def __init__(self, values: dict[str, np.ndarray], field_lengths: np.ndarray) -> None:
        self.values, self.field_lengths = values, field_lengths
        self._columns = {name: _Column(values[name], field_lengths[:, i]) for i, name in enumerate(values)}
        self._locations = self._columns.pop(_LOCATION_FIELD)
        self.input_lengths: np.ndarray = field_lengths[:, :-1]
        self.lengths: Lengths = field_lengths[:, :2]

    @classmethod
    def from_examples(cls, examples: Iterable[Example]) -> Self:
        """Iterates `examples` once, and maps their fields into memory."""
        try:
            return cls(*_write_examples(examples))
        except OSError as error:
            if error.errno is None:  # it comes from `examples`, and already names its cause
                raise
            raise OSError(
                f"could not store the examples in a temporary file (TMPDIR sets its location): {error.strerror}"
            ) from error

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> Example:
        tensors = {name: _to_tensor(column.get_row(row)) for name, column in self._columns.items()}
        location = self._locations.get_row(row).tobytes().decode()
        return Example(tensors.pop("source_ids"), tensors.pop("labels"), tensors, location)

    def sample_labels(self, max_count: int) -> Iterator[list[int]]:
        """Yields the labels of at most `max_count` evenly spaced examples."""
        rows = get_evenly_spaced_indices(len(self), max_count)
        return (self._columns["labels"].get_row(row).tolist() for row in rows)

    def get_batch_shape(self, rows: RowIndices) -> BatchShape:
        return len(rows), *self.input_lengths[rows].max(0).tolist()

    def collate_batch(self, rows: RowIndices, shape: BatchShape | None = None) -> dict[str, Tensor]:
        """Returns the model's inputs for `rows`, padded to `shape`. A padding row has no source and no target."""
        row_count, *lengths = shape or self.get_batch_shape(rows)
        batch: dict[str, Tensor] = {}
        for (name, column), length in zip(self._columns.items(), lengths, strict=True):
            values, mask = column.gather_rows(rows, row_count, length)
            if name == "source_ids":
                batch |= {"input_ids": _to_tensor(values), "attention_mask": torch.from_numpy(mask)}
            else:  # the length is the first dimension of an example, but the last of a batch
                batch[name] = _to_tensor(values).movedim(1, -1)
        return batch


def _to_tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.int64 if values.dtype == np.int32 else values.dtype))


def _to_arrays(example: Example) -> dict[str, np.ndarray]:
    tensors = {"source_ids": example.source_ids, "labels": example.labels, **(example.extras or {})}
    arrays = {
        name: np.ascontiguousarray(tensor.numpy(), np.int32 if tensor.dtype == torch.int64 else None)
        for name, tensor in tensors.items()
    }
    return arrays | {_LOCATION_FIELD: np.frombuffer(example.location.encode(errors="replace"), np.uint8)}


def _write_examples(examples: Iterable[Example]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    files: dict[str, IO[bytes]] = {}
    padding: dict[str, np.ndarray] = {}
    lengths = array("i")
    with ExitStack() as stack:
        for example in examples:
            for name, values in _to_arrays(example).items():
                if name not in files:
                    files[name] = stack.enter_context(tempfile.TemporaryFile(dir=get_temporary_directory()))
                    padding[name] = np.full((1, *values.shape[1:]), _PADDING.get(name, 0), values.dtype)
                files[name].write(values.data)
                lengths.append(len(values))
        if not files:
            raise ValueError("the data produces no examples")
        arrays = {}
        for name, file in files.items():
            file.write(padding[name].data)
            file.flush()
            # The mapping keeps the file's content alive after it is closed.
            arrays[name] = np.asarray(np.memmap(file, padding[name].dtype, "r")).reshape(-1, *padding[name].shape[1:])
    return arrays, np.array(lengths, np.int32).reshape(-1, len(files))
