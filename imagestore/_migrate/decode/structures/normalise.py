"""Converts the values of other libraries, such as tensors and DataFrames, into arrays, dicts and lists."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from imagestore._base.arrays import as_numpy
from imagestore._base.errors import SourceError
from imagestore._migrate.common.limits import STREAMED_BYTES
from imagestore._migrate.common.signatures import SIGNATURE_BYTES, image_format
from imagestore._migrate.common.types import Array, LazyArray, Unusable
from imagestore._migrate.decode.containers.arrow_tables import column_dict_of
from imagestore._migrate.decode.pickles import ColumnDict, series_column
from imagestore._migrate.decode.structures.values import ARRAYS, NUMBERS, PLAIN_TYPES, SCALARS, is_pillow

_NORMAL_TYPES = PLAIN_TYPES | {dict, list, tuple, ColumnDict}


def normalise(value: Any) -> Any:
    """The value in the types that the rest of this package knows. The items inside it are not converted."""
    if type(value) in _NORMAL_TYPES:
        return value
    if isinstance(value, ARRAYS):
        if value.dtype == np.uint8 and value.ndim > 1:
            return _as_encoded(value)
        return value if value.dtype.kind in "biufc" and value.ndim else _normalise_array(value)
    if isinstance(value, SCALARS) or is_pillow(value) or isinstance(value, pa.Array | Unusable):
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, pa.Table | pa.RecordBatch):
        return column_dict_of(pa.record_batch([*map(_combine_chunks, value.columns)], value.schema.names))
    if hasattr(value, "iloc"):
        return _from_pandas(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if hasattr(value, "chunks") and isinstance(getattr(value, "dtype", None), np.dtype) and value.shape:
        return normalise(LazyArray(value.shape, value.dtype, lambda start, stop: np.asarray(value[start:stop])))
    if hasattr(value, "__array__"):
        return normalise(as_numpy(value))
    return list(value) if isinstance(value, range) else value


def _as_encoded(array: Array | LazyArray) -> Array | LazyArray:
    """Give bytes that are image files the shape of one file, or of a column of files. Pixels stay as they are.

    Older OpenCV returns a file as (n, 1), and files that are padded to one length make (count, n) or (count, n, 1).
    """
    count, *rest = array.shape
    if rest == [1] and count > SIGNATURE_BYTES:
        return array[:].ravel() if image_format(array[:SIGNATURE_BYTES].tobytes()) else array
    is_rows = rest[1:] in ([], [1]) and SIGNATURE_BYTES < rest[0] <= STREAMED_BYTES and count > 0
    # Looking into every grey image that is still in its file would read each twice, so its shape must be unusual.
    if not is_rows or (isinstance(array, LazyArray) and len(rest) == 1 and count / 8 < rest[0] < 8 * count):
        return array
    if not all(image_format(row[:SIGNATURE_BYTES].tobytes()) for row in array[:2]):
        return array
    dtype = np.dtype((np.void, rest[0]))
    return LazyArray(
        (count,), dtype, lambda start, stop: np.ascontiguousarray(array[start:stop]).reshape(-1).view(dtype)
    )


def _from_pandas(value: Any) -> Any:
    """Convert a DataFrame or a Series into the value that its pickle would give."""
    index = value.index
    is_default = index.names == [None] and np.array_equal(index, np.arange(len(index)))
    if value.ndim == 1:
        if is_default or not (name := series_column(value.to_numpy(), index.to_numpy())):
            return normalise(_pandas_column(value))
        value = value.to_frame(name)
    if not value.columns.is_unique:
        raise SourceError("has several columns of one name.", "Rename them.")
    by_name = ColumnDict({name: _pandas_column(value[name]) for name in value.columns})
    by_name.attribute_names = tuple(map(str, value.attrs))
    for level, title in enumerate(() if is_default else index.names):
        title = title or ("index" if index.nlevels == 1 else f"level_{level}")
        by_name[f"{title}_index" if title in by_name else title] = _pandas_column(index.get_level_values(level))
    return by_name


def _pandas_column(series: Any) -> Any:
    """The values with None for each gap, where pandas would give its own marker or turn integers into floats."""
    missing = np.asarray(series.isna())
    if not missing.any() or (isinstance(series.dtype, np.dtype) and series.dtype.kind != "O"):
        return series.to_numpy()
    return np.where(missing, None, series.astype(object).to_numpy())


def _combine_chunks(column: pa.Array) -> pa.Array:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _normalise_array(array: Any) -> Any:
    if array.dtype.names:
        return {name: _structured_part(array, name) for name in array.dtype.names}
    if not array.ndim:
        return normalise(array.item()) if array.dtype.kind == "O" else array[()]
    if array.dtype.kind != "O" or isinstance(array, LazyArray):
        return array
    if array.ndim > 1 and array.size and all(isinstance(item, NUMBERS) for item in array.flat):
        return np.array(array.tolist())
    return list(array) if array.ndim == 1 else [tuple(row) for row in array]


def _structured_part(array: Any, name: str) -> Any:
    if isinstance(array, np.ndarray):
        return array[name]
    dtype = array.dtype[name]
    return LazyArray((*array.shape, *dtype.shape), dtype.base, lambda start, stop: array.read(start, stop)[name])
