"""Classifies a decoded value: one image, many images, something that holds images, or none of these."""

import math
import sys
from collections.abc import Mapping
from enum import Enum
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from imagestore._base.arrays import as_numpy
from imagestore._base.errors import SourceError
from imagestore._migrate.common.columns import is_missing
from imagestore._migrate.common.limits import MAX_PIXELS, MAX_VALUE_DEPTH, STREAMED_BYTES
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.signatures import SIGNATURE_BYTES, image_format
from imagestore._migrate.common.types import Array, LazyArray, Unusable
from imagestore._migrate.decode.containers.arrays import NPY
from imagestore._migrate.decode.containers.arrow_tables import column_dict_of
from imagestore._migrate.decode.pickles import ColumnDict, series_column

MAX_RECORD_FIELDS = 16  # Up to this many items may be the fields of a record. More than that are rows.
ARRAYS = (np.ndarray, LazyArray)
NUMBERS = (int, float, np.number, np.bool_)
SCALARS = (*NUMBERS, str, bytes, np.datetime64, type(None))
_PLAIN_TYPES = frozenset({int, float, bool, str, bytes, type(None)})
_NORMAL_TYPES = _PLAIN_TYPES | {dict, list, tuple, ColumnDict}


class ValueKind(Enum):
    ONE = "one image"
    EITHER = "one planar image, or a few grey ones"
    MANY = "a stack or a list of images"
    NESTED = "a dict or a sequence with images somewhere inside"


SINGLE = (ValueKind.ONE, ValueKind.EITHER)


def normalise(value: Any) -> Any:
    """Convert tensors, DataFrames, object arrays and the like into arrays, dicts and lists."""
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
        return {name: _field(array, name) for name in array.dtype.names}
    if not array.ndim:
        return normalise(array.item()) if array.dtype.kind == "O" else array[()]
    if array.dtype.kind != "O" or isinstance(array, LazyArray):
        return array
    if array.ndim > 1 and array.size and all(isinstance(item, NUMBERS) for item in array.flat):
        return np.array(array.tolist())
    return list(array) if array.ndim == 1 else [tuple(row) for row in array]


def _field(array: Any, name: str) -> Any:
    if isinstance(array, np.ndarray):
        return array[name]
    dtype = array.dtype[name]
    return LazyArray((*array.shape, *dtype.shape), dtype.base, lambda start, stop: array.read(start, stop)[name])


def is_pillow(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def encoded_bytes(value: object) -> bytes | None:
    """The value's bytes, if they are an image file's. Python 2 pickles give them as text."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        value = value["bytes"]
    if isinstance(value, np.void) and not value.dtype.names:
        value = value.tobytes()
    if isinstance(value, bytes):
        return value if _is_image_file(value[:32]) else None
    if isinstance(value, str) and len(value) > 24 and _is_image_file(value[:32].encode("latin1", "replace")):
        return None if value.isascii() else value.encode("latin1")
    if isinstance(value, ARRAYS) and value.ndim == 1 and value.dtype == np.uint8 and len(value) > 24:
        return value[:].tobytes() if _is_image_file(value[:32].tobytes()) else None
    return None


def _is_image_file(head: bytes) -> bool:
    """The bytes of a .npy file count, since `export` writes Parquet so."""
    return head.startswith(NPY) or image_format(head) is not None


def numeric_shape(value: Any) -> tuple[int, ...] | None:
    """The shape of an array of numbers, or of nested lists of numbers."""
    if isinstance(value, ARRAYS):
        return tuple(value.shape) if value.dtype.kind in "biufc" else None
    shape: list[int] = []
    while isinstance(value, list | tuple) and value and len(shape) <= 4:
        shape.append(len(value))
        if all(isinstance(item, NUMBERS) for item in value[:MAX_RECORD_FIELDS]):
            return tuple(shape)
        if not all(type(item) is type(value[0]) for item in value[:MAX_RECORD_FIELDS]):
            return None
        value = value[0]
    return None


def as_array(value: Any) -> Array:
    if isinstance(value, ARRAYS):
        return value[:]
    if math.prod(numeric_shape(value) or ()) > MAX_PIXELS:  # A few shared lists can expand to any size.
        raise SourceError(f"holds nested lists of more than {MAX_PIXELS:,} numbers.")
    try:
        array = np.array(value)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biufc":
        raise SourceError("holds nested lists whose rows differ in length or are not all numbers.")
    return array


def kind_of(value: Any, options: Options, depth: int = 0) -> ValueKind | None:
    """What images the value holds, or None if it holds none. It must have been through `normalise`."""
    if isinstance(value, NUMBERS) or value is None or isinstance(value, Unusable):
        return None
    if (shape := numeric_shape(value)) is not None:
        return ValueKind.ONE if len(shape) == 1 and encoded_bytes(value) else _kind_of_shape(shape, options)
    if is_pillow(value) or encoded_bytes(value):
        return ValueKind.ONE
    if isinstance(value, bytes):
        return ValueKind.ONE if options.shape and len(value) == math.prod(options.shape) else None
    if not isinstance(value, (dict, list, tuple, *ARRAYS)):
        return None
    if depth > MAX_VALUE_DEPTH:
        raise SourceError(f"nests lists and dicts more than {MAX_VALUE_DEPTH} deep.")
    kinds = _kinds_inside(value, options, depth)
    if not any(kinds):
        return None
    # An example is an image with None for its label.
    has_gaps = depth < 3 and len(kinds) < min(len(value), MAX_RECORD_FIELDS)
    is_record = (has_gaps or len(value) == 2) if isinstance(value, tuple) else has_gaps and len(value) == 2
    if isinstance(value, dict) or is_record:
        return ValueKind.NESTED
    # A long list with a few other things in it is a list of images, some of them broken.
    is_images = all(kind in SINGLE or (kind is None and len(value) > MAX_RECORD_FIELDS) for kind in kinds)
    return ValueKind.MANY if is_images else ValueKind.NESTED


def _kinds_inside(value: Any, options: Options, depth: int) -> list[ValueKind | None]:
    """The kinds of the first items. Deep down only two are visited, since shared lists could cost 16 ** 8 visits."""
    kinds, seen = [], {}
    for item in first_items(value):
        if id(item) not in seen:
            seen[id(item)] = (item, kind_of(normalise(item), options, depth + 1))
        kinds.append(seen[id(item)][1])
        if depth >= 3 and len(kinds) == 2:
            break
    return kinds


def first_items(value: Any) -> list[Any]:
    """The first few items that are not missing."""
    if isinstance(value, dict):
        items: Any = value.values()
    else:
        items = value[:MAX_RECORD_FIELDS] if isinstance(value, LazyArray) else value
    return list(islice((item for item in items if not is_missing(item)), MAX_RECORD_FIELDS))


def opaque_part(value: object, depth: int = 0) -> object | None:
    """Something inside a value that no column can hold, such as a Pillow image or a part that could not be read."""
    if is_pillow(value) or isinstance(value, Unusable):
        return value
    if not isinstance(value, dict | list | tuple) or depth > 3:
        return None
    items = value.values() if isinstance(value, dict) else value
    if set(map(type, items)) <= _PLAIN_TYPES:
        return None
    distinct = {id(item): item for item in items}.values()  # A few shared lists can expand to any size.
    return next((part for item in distinct if (part := opaque_part(item, depth + 1)) is not None), None)


def length_of(value: Any) -> int | None:
    return len(value) if isinstance(value, (list, tuple, pa.Array, *ARRAYS)) else None


def _kind_of_shape(shape: tuple[int, ...], options: Options) -> ValueKind | None:
    if options.shape:
        size = math.prod(options.shape)
        if len(shape) > 1 and math.prod(shape[1:]) == size and shape != options.shape:
            return ValueKind.MANY
        return ValueKind.ONE if math.prod(shape) == size else None
    if options.layout:
        return {0: ValueKind.ONE, 1: ValueKind.MANY}.get(len(shape) - len(options.layout))
    if len(shape) < 2:
        return None
    if len(shape) == 2 or (len(shape) == 3 and 0 < shape[2] <= 4):
        return ValueKind.ONE
    return ValueKind.EITHER if len(shape) == 3 and shape[0] in (1, 3, 4) else ValueKind.MANY


def is_unlikely_image(value: Any, options: Options) -> bool:
    """Whether the value looks like boxes or a camera matrix. These count as images only if nothing else does."""
    for _ in range(MAX_VALUE_DEPTH):
        if (shape := numeric_shape(value)) is not None:
            is_thin = len(shape) in (2, 3) and min(shape[-2:] if len(shape) == 2 else shape[:2]) <= 4
            is_thin = is_thin and (len(shape) == 2 or shape[2] <= 4)
            return not options.shape and (is_thin or not isinstance(value, ARRAYS))
        if not isinstance(value, dict | list | tuple) or encoded_bytes(value):
            return False
        holders = [item for item in map(normalise, first_items(value)) if kind_of(item, options)]
        if not holders:
            return False
        value = max(holders, key=lambda item: math.prod(numeric_shape(item) or (MAX_PIXELS,)))
    return False


def has_flat_images(value: Any, depth: int = 0) -> bool:
    """Whether something without images has items that are long enough to be flattened ones."""
    if (shape := numeric_shape(value)) is not None:
        return depth > 1 and shape[0] >= 64
    items = first_items(value)[:4] if isinstance(value, dict | list | tuple) and depth < 3 else []
    is_rows = depth == 0 and (len(items) > 3 or isinstance(value, list))
    return any(has_flat_images(normalise(item), depth + 1 + is_rows) for item in items)


def describe_value(value: Any) -> str:
    if isinstance(value, Unusable):
        return value.what
    if isinstance(value, ARRAYS):
        return f"an array of {'text' if value.dtype.kind in 'SUT' else value.dtype.name}, shape {tuple(value.shape)}"
    if isinstance(value, dict):
        shown = [f"{_describe_briefly(key)}{_shape_suffix(item)}" for key, item in islice(value.items(), 8)]
        noun = "a table with the columns" if isinstance(value, ColumnDict) else "a dict with the keys"
        return f"{noun} {', '.join(shown)}{', ...' * (len(value) > 8)}" if value else "an empty dict"
    if isinstance(value, list | tuple):
        inside = f" that starts with {_describe_briefly(value[0])}{_shape_suffix(value[0])}" if value else ""
        return f"a {type(value).__name__} of {len(value):,} items{inside}"
    return _describe_briefly(value)


def _describe_briefly(value: object) -> str:
    if isinstance(value, str | bytes):
        return repr(value[:40])
    if isinstance(value, ARRAYS):
        return "an array"
    is_short = isinstance(value, SCALARS) and not (isinstance(value, int) and value.bit_length() > 128)
    return str(value) if is_short else f"a value of type {type(value).__name__}"


def _shape_suffix(value: object) -> str:
    if isinstance(value, Unusable):
        return f" ({value.what})"
    return f" {tuple(value.shape)}" if isinstance(value, ARRAYS) else ""
