"""Converts a source's values for each image into index columns: numbers, text, bytes, vectors and missing values.

Anything else, such as a list of boxes, becomes JSON text, and `text_losses` reports what that drops. Whether bytes are
text, and whether a list of one item is that item, is decided for a column and never for one value.
"""

import json
import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imagestore._base.arrays import as_numpy
from imagestore._base.errors import SourceError
from imagestore._migrate.common.types import Array, Column, LazyArray

SCALAR_TYPES = frozenset({int, float, str, bool, type(None)})
_RESERVED_NAMES = frozenset({"id", "source", "key", ""})
_MAX_ITEMS_PER_VALUE = 1_000_000  # This limits one value, since a few shared lists can expand to any size.


def is_reserved(name: str) -> bool:
    return name in _RESERVED_NAMES or name.startswith("imagestore:")


def free_name(name: str, is_taken: Callable[[str], bool]) -> str:
    """A source's name for a column or a member, made printable, and with original_ before it while it is taken."""
    name = name if name.isprintable() else ascii(name)[1:-1]
    while is_taken(name):
        name = f"original_{name}"
    return name


def is_missing(value: object) -> bool:
    """pandas marks missing text and objects with NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def text_of(value: object) -> str:
    """A name or a value as text. Bytes that are not UTF-8 are read as Latin-1, so `_from_list` keeps them from here."""
    if type(value) is str and value.isascii():
        return value
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value.decode("latin1")
    if isinstance(value, str):
        return value.encode("utf-8", "backslashreplace").decode()
    value = _to_json_value(value, [_MAX_ITEMS_PER_VALUE])
    return text_of(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def texts_of(column: Column) -> list[str]:
    return [*map(text_of, unwrap(concat_columns([rows_of(column, slice(None))])).to_pylist())]


def keep_lists(column: Column) -> Column:
    """The column as text if it mixes lists of one item with others, since one batch may show only the former."""
    if isinstance(column, pa.Array) and is_list(column.type):
        lengths = set(pc.list_value_length(column).drop_null().unique().to_pylist())
    elif isinstance(column, list | tuple) and not set(map(type, column)) <= SCALAR_TYPES:
        lengths = {len(value) for value in column if isinstance(value, list | tuple) or _has_axes(value)}
    else:
        return column
    if 1 not in lengths or len(lengths) == 1:
        return column
    return [None if is_missing(value) else text_of(value) for value in rows_of(column, slice(None))]


def _has_axes(value: object) -> bool:
    return bool(getattr(value, "ndim", 0))


def unwrap(values: pa.Array) -> pa.Array:
    """Vectors of one number as those numbers. Any other column is returned as it is."""
    if not has_one_item(values.type):
        return values
    return _as_arrow(pc.list_element(values, 0))


def has_one_item(kind: pa.DataType) -> bool:
    return bool(pa.types.is_fixed_size_list(kind) and kind.list_size == 1)


def rows_of(column: Column, rows: slice | list[int]) -> Column:
    """These rows of a column, loaded into memory and converted to values that can be pickled."""
    if isinstance(rows, list):
        first = rows[0]
        part = rows_of(column, slice(first, rows[-1] + 1))
        if len(part) == len(rows):
            return part
        picks = [row - first for row in rows]
        if isinstance(part, list):
            return [part[pick] for pick in picks]
        return part[picks] if isinstance(part, np.ndarray) else part.take(picks)
    part = column[rows]
    if isinstance(part, range):
        return np.arange(part.start, part.stop, dtype=np.int64)
    if isinstance(part, pa.Array):
        if not _is_storable(part.type):
            return [_storable_value(value) for value in part.to_pylist()]
        return pa.concat_arrays([part])  # Copy it, since a slice is pickled with its whole buffer.
    if isinstance(part, np.ndarray) and _is_number(part.dtype) and part.ndim <= 2:
        return part
    return list(part) if set(map(type, part)) <= SCALAR_TYPES else [_storable_value(value) for value in part]


def _is_number(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.char != "g"  # Arrow has no long double.


def _is_storable(kind: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, is_text)
    return any(test(kind) for test in tests)


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_binary(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _storable_value(value: Any) -> object:
    """One value as a Python scalar, bytes, a vector of numbers or text."""
    if type(value) in SCALAR_TYPES:
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, np.void) and not value.dtype.names:
        return value.tobytes()
    if isinstance(value, LazyArray):
        value = value[:]
    if isinstance(value, np.datetime64 | np.timedelta64):
        return None if np.isnat(value) else str(value)
    if isinstance(value, list | tuple) and value and set(map(type, value)) <= {int, float, bool}:
        vector = np.array(value)
        if vector.dtype.kind == "i":
            vector = vector.astype(np.int64, copy=False)  # NumPy 1 on Windows would choose int32.
        is_rounded = vector.dtype.kind == "f" and any(type(item) is int and abs(item) > 2**53 for item in value)
        value = value if is_rounded else vector
    elif hasattr(value, "detach"):
        value = as_numpy(value)
    if isinstance(value, np.ndarray | np.generic) and _is_number(value.dtype) and value.size:
        if value.ndim <= 1:
            return value if value.ndim else value.item()
    elif isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
        if isinstance(value, bytes):
            return bytes(value)
    return text_of(value)


def _to_json_value(value: Any, budget: list[int], depth: int = 0) -> object:
    budget[0] -= math.prod(value.shape) if isinstance(value, np.ndarray | LazyArray) else 1
    if budget[0] < 0 or depth > 32:
        raise SourceError(
            f"gives one image a label of over {_MAX_ITEMS_PER_VALUE:,} parts, or one that contains itself."
        )
    if isinstance(value, LazyArray):
        value = value[:]
    elif hasattr(value, "detach"):
        value = as_numpy(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "mM" and value.size > 1000:
        value = list(value)  # NumPy would print only the ends of it.
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mM":
        value = value.tolist()
    if isinstance(value, dict):
        return {text_of(key): _to_json_value(item, budget, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [_to_json_value(item, budget, depth + 1) for item in value]
        # The order of a set differs from one process to the next, unless it holds only numbers.
        is_unordered = isinstance(value, set | frozenset) and not all(isinstance(item, int | float) for item in items)
        return sorted(items, key=repr) if is_unordered else items
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    if isinstance(value, str):
        return text_of(value)
    if type(value) in SCALAR_TYPES:
        return value
    text = str(value)
    if state := state_in_place_of(text, value):
        return _to_json_value(state, budget, depth + 1)
    return text


def state_in_place_of(text: str, value: object) -> object:
    """An object's attributes if its text is Python's default, which gives only its address. Otherwise None."""
    return value.__getstate__() if text == object.__repr__(value) else None


def concat_columns(parts: Sequence[Column]) -> pa.Array:
    """One Arrow array of the parts, in the narrowest of the usual types that holds every value."""
    if all(isinstance(part, list) for part in parts):
        return _from_list(list(chain.from_iterable(parts)))
    arrays = [_as_arrow(part) for part in parts]
    kinds = {array.type for array in arrays} - {pa.null()}
    if len(kinds) > 1:
        return _from_list([_storable_value(value) for array in arrays for value in array.to_pylist()])
    kind = kinds.pop() if kinds else pa.null()
    return pa.concat_arrays([array if array.type == kind else pa.nulls(len(array), kind) for array in arrays])


def _as_arrow(values: Column) -> pa.Array:
    """Convert to Arrow. Scalars are widened, because the first batch fixes a column's type for all later ones."""
    if isinstance(values, list):
        return _from_list(values)
    if isinstance(values, np.ndarray):
        values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
        if values.ndim == 2:
            return _vectors(values) if values.shape[1] else pa.nulls(len(values))
        values = pa.array(values)
    if pa.types.is_floating(values.type):
        return values.cast(pa.float64())
    if is_text(values.type):
        return values.cast(pa.string())
    if pa.types.is_integer(values.type):
        wide = try_cast(values, pa.int64())
        return values if wide is None else wide
    return values


def _vectors(rows: Array, missing: Array | None = None) -> pa.Array:
    mask = None if missing is None or not missing.any() else pa.array(missing)
    return pa.FixedSizeListArray.from_arrays(pa.array(rows.reshape(-1)), rows.shape[1], mask=mask)


def _from_list(values: list[Any]) -> pa.Array:
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {np.ndarray} and len({(v.shape, v.dtype) for v in values if v is not None}) == 1:
        blank = np.zeros_like(next(value for value in values if value is not None))
        rows = np.stack([blank if value is None else value for value in values])
        missing = np.array([value is None for value in values])
        return _vectors(rows.astype(rows.dtype.newbyteorder("="), copy=False), missing)
    if np.ndarray in kinds and all(value.size == 1 for value in values if type(value) is np.ndarray):
        items = _from_list([value.item() if type(value) is np.ndarray else value for value in values])
        if kinds == {np.ndarray}:
            return pa.FixedSizeListArray.from_arrays(items, 1, mask=items.is_null())
        if not is_text(items.type) and not is_binary(items.type):
            return items
    if bytes in kinds:
        return _text_or_bytes(values)
    if kinds <= {int, float} or kinds in ({bool}, {str}):
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError, UnicodeError):
            pass  # An integer beyond 64 bits, or broken Unicode, can still be stored as text.
    return pa.array([None if is_missing(value) else text_of(value) for value in values], pa.string())


def _text_or_bytes(values: list[Any]) -> pa.Array:
    """Text if every value is valid UTF-8, and otherwise the bytes as they are."""
    data = pa.array([None if is_missing(value) else _bytes_of(value) for value in values], pa.large_binary())
    try:
        return data.cast(pa.string())
    except pa.ArrowInvalid:
        return data


def _bytes_of(value: object) -> bytes:
    return value if isinstance(value, bytes) else text_of(value).encode()


def try_cast(values: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """The values as `kind`, or None if that would change any of them."""
    if values.type == kind:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if is_text(kind):
        if is_text(values.type):
            return values.cast(kind)
        return pa.array([None if value is None else text_of(value) for value in values.to_pylist()], kind)
    if is_binary(kind):
        return pa.array([None if value is None else _bytes_of(value) for value in values.to_pylist()], kind)
    if is_text(values.type) or is_binary(values.type):
        return None
    try:
        cast = values.cast(kind)
        return cast if cast.cast(values.type).equals(values) else None
    except pa.ArrowException:
        return None
