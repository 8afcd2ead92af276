"""Parquet, through pyarrow."""

import contextlib
import io
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from summ_ops.recipes.data.formats import NumberedRow, ReadOptions, check_unique_columns
from summ_ops.recipes.data.formats.text import convert_gzip_errors
from summ_ops.recipes.utils.optional_dependencies import require_train_extra

_ROWS_PER_BATCH, _BUFFER_BYTES = 256, 1 << 20


def read_parquet_rows(stream: IO[bytes], name: str, options: ReadOptions) -> Iterator[NumberedRow]:
    """An unused column is not read. Its cells are None, so that an error message can still list it."""
    with require_train_extra("pyarrow", "Parquet"):
        import pyarrow.parquet

    with contextlib.ExitStack() as stack:
        if not (isinstance(stream, io.BufferedReader) and stream.seekable()):  # the footer must be read first
            original, stream = stream, stack.enter_context(tempfile.TemporaryFile())
            with convert_gzip_errors(name):
                shutil.copyfileobj(original, stream)
        with _convert_errors(name):
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            names = file.schema_arrow.names
        used_columns = list(filter(options.uses_column, names))
        check_unique_columns(used_columns, name)
        empty_row, numbers = dict.fromkeys(names), itertools.count(1)
        with _convert_errors(name):
            for batch in file.iter_batches(_ROWS_PER_BATCH, columns=used_columns, use_threads=False):
                columns = dict(zip(batch.schema.names, map(_convert_column, batch.columns), strict=True))
                for index in range(batch.num_rows):
                    yield next(numbers), empty_row | {column: cells[index] for column, cells in columns.items()}


@contextlib.contextmanager
def _convert_errors(name: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise ValueError(f"{name}: invalid or truncated Parquet file: {error}") from error


def _convert_column(column: Any) -> list[Any]:
    """A time that Python cannot represent, with nanoseconds or after the year 9999, becomes a string."""
    try:
        return column.to_pylist()
    except (OverflowError, ValueError):
        if len(column) == 1:
            return column.cast(_replace_temporal_types(column.type)).to_pylist()
        return [_convert_column(column.slice(index, 1))[0] for index in range(len(column))]


def _replace_temporal_types(data_type: Any) -> Any:
    import pyarrow

    if pyarrow.types.is_temporal(data_type):
        return pyarrow.string()
    if pyarrow.types.is_struct(data_type):
        return pyarrow.struct([field.with_type(_replace_temporal_types(field.type)) for field in data_type])
    if pyarrow.types.is_map(data_type):
        return pyarrow.map_(*map(_replace_temporal_types, (data_type.key_type, data_type.item_type)))
    if pyarrow.types.is_nested(data_type):
        return pyarrow.large_list(_replace_temporal_types(data_type.value_type))
    return data_type
