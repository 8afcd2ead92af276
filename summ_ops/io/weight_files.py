"""Reads a checkpoint's weights one tensor at a time, from any of transformers' file layouts."""

import dataclasses
import functools
import math
import struct
import sys
import weakref
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from summ_ops.io import checkpoint_files
from summ_ops.ops.torch_compat import get_checkpoint_offset

_SAFETENSORS_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_ZIP_HEADER = struct.Struct("<26xHH")  # of a record; it ends with the sizes of the name and the extra field
_MAX_ALIASES = 4  # a state dict lists a tied embedding under up to four names, and stores it once


@dataclasses.dataclass(frozen=True)
class LazyWeight:
    """A weight whose shape is known before its values are read.

    Attributes:
        shape: The weight's shape.
        dtype: The dtype that it loads in unless the caller selects one.
        read_saved: Returns the values in their saved dtype. The result must not be modified.
    """

    shape: torch.Size
    dtype: torch.dtype
    read_saved: Callable[[], Tensor]

    def read(self, dtype: torch.dtype) -> Tensor:
        """Returns the values in a new contiguous tensor, rounded at most once."""
        return torch.empty(self.shape, dtype=dtype, device="cpu").copy_(self.read_saved())

    def equals(self, other: "LazyWeight") -> bool:
        return self.shape == other.shape and torch.equal(self.read_saved(), other.read_saved())

    def flatten(self) -> "LazyWeight":
        return LazyWeight(torch.Size([math.prod(self.shape)]), self.dtype, lambda: self.read_saved().flatten())


def concatenate_weights(parts: list[LazyWeight]) -> LazyWeight:
    """Concatenates weights of one shape along their first dimension."""
    row_count, *other_sizes = parts[0].shape
    shape = torch.Size([len(parts) * row_count, *other_sizes])
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
    return LazyWeight(shape, dtype, lambda: torch.cat([part.read_saved() for part in parts]))


def count_elements(weights: dict[str, LazyWeight]) -> int:
    return sum(math.prod(weight.shape) for weight in weights.values())


def open_weights(directory: Path) -> dict[str, LazyWeight]:
    """Opens and validates the weight files in `directory`. Of a weight in two shards, the index selects one.

    Raises:
        FileNotFoundError: A file is missing.
        ValueError: A file is corrupt or quantized, or lacks a weight that the index assigns to it.
    """
    return select_indexed_weights(directory, open_shards(directory))


def open_shards(directory: Path) -> dict[str, dict[str, LazyWeight]]:
    """Returns the weights in each file, by the file's name."""
    return {
        path.name: _open_safetensors(path) if path.suffix == ".safetensors" else _PickleFile(path).open_weights()
        for path in checkpoint_files.list_weight_shards(directory)
    }


def select_indexed_weights(directory: Path, shards: dict[str, dict[str, LazyWeight]]) -> dict[str, LazyWeight]:
    weights = {name: weight for shard in shards.values() for name, weight in shard.items()}
    for name, file_name in checkpoint_files.read_weight_map(directory).items():
        if name in shards[file_name]:
            weights[name] = shards[file_name][name]
        elif name in weights:  # a weight that no shard has may be optional, which the model decides
            index_path = checkpoint_files.find_weights_file(directory)
            raise ValueError(f"{index_path} assigns {name} to {file_name}, which does not hold it.")
    return weights


def _open_safetensors(path: Path) -> dict[str, LazyWeight]:
    """The file stays open while a weight refers to it, so a concurrent save cannot mix two checkpoints."""
    try:
        file = safe_open(path, "pt", backend="pread")  # the pages of a memory map would stay resident
    except SafetensorError as error:
        raise checkpoint_files.create_corruption_error(path, error) from error
    weights = {}
    for name in file.keys():  # noqa: SIM118 (not a dict)
        header = file.get_slice(name)
        if (dtype := _SAFETENSORS_DTYPES.get(header.get_dtype())) is None:
            raise ValueError(
                f"{path} holds {name} as {header.get_dtype()}, but weights must be floats of 16 bits or more."
            )
        weights[name] = LazyWeight(torch.Size(header.get_shape()), dtype, functools.partial(file.get_tensor, name))
    return weights


class _PickleFile:
    """A state dict from `torch.save`, which stays open while a weight refers to it."""

    def __init__(self, path: Path) -> None:
        self._path, self._stream = path, path.open("rb")
        weakref.finalize(self, self._stream.close)

    def open_weights(self) -> dict[str, LazyWeight]:
        """Reads only the shapes if the file holds raw values, and otherwise all of it."""
        try:
            tensors = self._load_shapes() or self._load("cpu")
        except Exception as error:  # unpickling a truncated file can raise almost any exception type
            raise checkpoint_files.create_corruption_error(self._path, error) from error
        if not isinstance(tensors, dict) or not all(isinstance(x, str) and _is_weight(tensors[x]) for x in tensors):
            raise ValueError(f"{self._path} must hold a state dict of dense floating-point tensors of 16 bits or more.")
        _check_stored_sizes(self._path, tensors)
        return {name: LazyWeight(x.shape, x.dtype, functools.partial(self._read, x)) for name, x in tensors.items()}

    def _load(self, device: str) -> Any:
        self._stream.seek(0)
        return torch.load(self._stream, device, weights_only=True)

    def _load_shapes(self) -> dict[Any, Tensor] | None:
        """Returns meta tensors if each offset is that of a record. torch computes them, wrongly for a repacked file."""
        if not (record_sizes := self._find_raw_records()) or not isinstance(tensors := self._load("meta"), dict):
            return None
        for tensor in tensors.values():
            if not (isinstance(tensor, Tensor) and tensor.layout == torch.strided):
                return None
            if record_sizes.get(get_checkpoint_offset(tensor)) != tensor.untyped_storage().nbytes():
                return None
        return tensors

    def _find_raw_records(self) -> dict[int | None, int]:
        """Returns the size of each uncompressed record by its offset, for an archive in this machine's byte order."""
        if not zipfile.is_zipfile(self._stream):
            return {}
        with zipfile.ZipFile(self._stream) as archive:
            records = archive.infolist()
            byte_order = next((archive.read(x) for x in records if x.filename.endswith("/byteorder")), b"little")
        sizes: dict[int | None, int] = {}
        for record in records:
            if record.compress_type == zipfile.ZIP_STORED and byte_order == sys.byteorder.encode():
                self._stream.seek(record.header_offset)
                name_and_extra_size = sum(_ZIP_HEADER.unpack(self._stream.read(_ZIP_HEADER.size)))
                sizes[record.header_offset + _ZIP_HEADER.size + name_and_extra_size] = record.file_size
        return sizes

    def _read(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor.detach()
        # Many weights can be views of one large storage, so only the range that this one spans is read.
        last_index = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        values = torch.empty(last_index + 1 if tensor.numel() else 0, dtype=tensor.dtype, device="cpu")
        self._stream.seek((get_checkpoint_offset(tensor) or 0) + int(tensor.storage_offset()) * tensor.itemsize)
        if self._stream.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
            raise checkpoint_files.create_corruption_error(self._path, EOFError("a weight extends past its end"))
        return values.as_strided(tensor.shape, tensor.stride())


def _is_weight(value: object) -> bool:
    """A tensor that was saved on the meta device has no values."""
    return (
        isinstance(value, Tensor)
        and value.dtype in _SAFETENSORS_DTYPES.values()
        and value.layout == torch.strided
        and not (value.is_nested or (value.is_meta and get_checkpoint_offset(value) is None))
    )


def _check_stored_sizes(path: Path, tensors: dict[str, Tensor]) -> None:
    """Zero strides and aliases let a small file declare weights of any size."""
    file_size = path.stat().st_size
    for name, tensor in tensors.items():
        if tensor.nbytes > (stored_size := tensor.untyped_storage().nbytes()):
            raise ValueError(f"{path} gives {name} the shape {list(tensor.shape)}, but stores {stored_size:,} bytes.")
        if tensor.is_meta and stored_size > file_size:
            raise ValueError(f"{path} declares {stored_size:,} bytes for {name}, but has only {file_size:,} bytes.")
    declared_size = sum(tensor.nbytes for tensor in tensors.values())
    if declared_size > _MAX_ALIASES * file_size:
        raise ValueError(f"{path} declares {declared_size:,} bytes of weights, but has only {file_size:,} bytes.")
