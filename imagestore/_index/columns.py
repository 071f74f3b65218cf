"""Users' columns, checked and turned into Arrow arrays without changing a value."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import date, timedelta
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from imagestore._base.arrays import Array, Ints, as_numpy
from imagestore._base.errors import BadTypeError, BadValueError, ImageStoreError
from imagestore._format.internal import is_internal
from imagestore._index import arrow, lists
from imagestore._index.boxes import BOX_SIDES
from imagestore._index.types import (
    MAX_VECTOR_LENGTH,
    as_vectors,
    check_lists,
    has_fixed_width,
    is_number,
    is_supported_type,
)

_SUPPORTED_VALUES = (
    "numbers, bools, strings, bytes, times, lists of these or of dicts, or vectors of numbers that all have one "
    f"length, of at most {MAX_VECTOR_LENGTH:,}; anything larger belongs in a field"
)
_CONVERSION_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError, RecursionError)
# In a list that mixes one of these with anything else, Arrow would quietly make bytes of the strings, numbers of the
# bools or ints of the unusual numbers, and it would crash on the times.
_UNMIXABLE = (str, bool | np.bool_, np.datetime64 | date, np.longdouble | np.complexfloating)


def parse_column_types(columns: object) -> dict[str, pa.DataType]:
    """Check declared columns: a mapping of names to Arrow types, or an Arrow schema."""
    if columns is None:
        return {}
    if isinstance(columns, pa.Schema):
        columns = {column.name: column.type for column in columns if column.name != "id"}
    if not (isinstance(columns, Mapping) and all(isinstance(each, pa.DataType) for each in columns.values())):
        raise BadTypeError(
            f"columns must map names to Arrow types, as in {{'tags': pa.list_(pa.string())}}, not {columns!r:.60}."
        )
    types = {}
    for name, data_type in columns.items():
        check_column_name(name)
        try:
            empty = _to_stored_type(pa.nulls(0, data_type))
            _check_type(empty.type)
            check_lists(empty)
        except _CONVERSION_ERRORS as error:
            raise _cannot_store(name, error) from None
        types[name] = empty.type
    return types


def parse_columns(columns: Any, count: int, stored: Mapping[str, pa.DataType] | None = None) -> dict[str, pa.Array]:
    """Check a mapping, DataFrame or Arrow table of columns. A single value stands for every row.

    Lists of one shape become vectors, unless their column is a list column among the `stored` types.
    """
    if columns is None:
        return {}
    if isinstance(columns, pa.Table | pa.RecordBatch):
        named = list(zip(columns.column_names, columns.columns, strict=True))
    elif isinstance(columns, Mapping) or (_is_from_pandas(columns) and columns.ndim == 2):
        named = list(columns.items())
    else:
        raise BadTypeError(
            "columns must be a pandas DataFrame, an Arrow table, or map names to values, as in "
            f"{{'label': labels}}, not {columns!r:.60}."
        )
    for name, uses in Counter(name for name, _ in named).most_common(1):
        if uses > 1:
            raise BadValueError(f"There are {uses} columns called {name!r}. Give each a name of its own.")
    types = stored or {}
    return {name: _parse_column(name, values, count, types.get(name, pa.null())) for name, values in named}


def _is_from_pandas(values: object) -> bool:
    return any(base.__module__.split(".")[0] == "pandas" for base in type(values).__mro__)


def check_column_name(name: object) -> None:
    if not isinstance(name, str) or name in ("", "id") or is_internal(name) or not name.isprintable():
        raise BadValueError(
            f"{name!r} cannot name a column. Use printable text other than 'id'; ids go in the ids argument."
        )


def _check_type(data_type: pa.DataType) -> None:
    if not is_supported_type(data_type):
        raise TypeError(f"its type is {data_type}")


def _cannot_store(name: object, error: Exception) -> BadTypeError:
    return BadTypeError(f"Column {name!r} cannot be stored: {error}. A column holds {_SUPPORTED_VALUES}.")


def _parse_column(name: object, values: Any, count: int, stored_type: pa.DataType) -> pa.Array:
    check_column_name(name)
    try:
        if isinstance(values, str | bytes) or not np.iterable(values):
            values = _to_arrow([values]).take(arrow.from_numbers(np.zeros(count, np.int64)))
        array = _to_stored_type(_to_arrow(values))
        if not lists.is_list_type(stored_type):
            array = as_vectors(array)
            _check_type(array.type)
    except ImageStoreError:
        raise
    except _CONVERSION_ERRORS as error:
        raise _cannot_store(name, error) from None
    if len(array) != count:
        raise BadValueError(f"Column {name!r} has {len(array)} values for {count} ids. Give one for each.")
    return array


def _to_arrow(values: Any) -> pa.Array:
    if isinstance(values, pa.Array):
        return values
    if isinstance(values, Mapping | set | frozenset):
        raise TypeError(f"a {type(values).__name__} does not list values in the order of the ids")
    # NumPy would turn ints into floats if some are missing, so pandas and Arrow columns are converted without it.
    if _is_from_pandas(values):
        if values.ndim == 1 and values.dtype == object:
            return _from_items(values.to_numpy(na_value=None))
        if values.ndim == 1 and not (isinstance(values.dtype, np.dtype) and values.dtype.kind == "f"):
            return _to_arrow(pa.array(values, from_pandas=True))
    elif hasattr(values, "__arrow_c_stream__"):
        return (values if isinstance(values, pa.ChunkedArray) else pa.chunked_array(values)).combine_chunks()
    if hasattr(values, "__array__"):
        array = values if isinstance(values, np.ndarray) else as_numpy(values)
        return _from_items(array.tolist()) if array.dtype.kind in "OUST" else _from_numpy(array)
    return _from_items(values)


def _from_items(values: Iterable[Any]) -> pa.Array:
    items = [as_numpy(item)[()] if hasattr(item, "detach") else item for item in values]
    item_types = set(map(type, items)) - {type(None)}
    if item_types & {set, frozenset}:
        raise TypeError("a set has no order")
    # Arrow would drop masks, and the fractions of float16 among ints.
    if any(issubclass(item_type, np.ma.MaskedArray) for item_type in item_types) or (
        np.float16 in item_types and len(item_types) > 1
    ):
        return _from_items(item.tolist() if isinstance(item, np.ndarray | np.float16) else item for item in items)
    if item_types == {np.ndarray} and (array := _from_arrays(items)) is not None:
        return array
    if item_types and all(issubclass(item_type, list | tuple | np.ndarray) for item_type in item_types):
        return _from_lists(items)
    if item_types and all(issubclass(item_type, Mapping) for item_type in item_types):
        return _from_dicts(items)
    return _from_scalars(items, item_types)


def _from_scalars(items: list[Any], item_types: set[type]) -> pa.Array:
    if any(len({issubclass(item_type, kind) for item_type in item_types}) > 1 for kind in _UNMIXABLE):
        raise TypeError(f"it mixes {' and '.join(sorted(item_type.__name__ for item_type in item_types))}")
    array = pa.array(items)
    if pa.types.is_floating(array.type) and any(issubclass(item_type, np.unsignedinteger) for item_type in item_types):
        # Among floats, Arrow takes a large uint64 for a negative number. As an int, it is refused.
        array = pa.array([int(item) if isinstance(item, np.unsignedinteger) else item for item in items], array.type)
    if any(issubclass(item_type, date | timedelta) for item_type in item_types):
        for item, stored in zip(items, array.to_pylist(), strict=True):
            if item is not None and not _is_same_time(item, stored):
                raise ValueError(f"{item!r} would become {stored!r}. Give times of one kind, or an array of them")
    return array


def _lengths_and_missing(items: list[Any]) -> tuple[Ints, Array]:
    lengths = np.array([0 if item is None else len(item) for item in items], np.int64)
    return lengths, np.array([item is None for item in items], bool)


def _from_arrays(items: list[Array | None]) -> pa.Array | None:
    """Vectors or lists, with no Python object for each number. The result is None unless the arrays hold numbers."""
    arrays = [item for item in items if item is not None]
    if any(array.dtype.kind in "OUST" for array in arrays):
        return None
    if len(arrays) == len(items) and len({array.shape for array in arrays}) == 1:
        return _from_numpy(np.stack(arrays, casting="equiv"))
    filled = [array for array in arrays if len(array)] or arrays[:1]  # An empty array's dtype is often an accident.
    if len({array.shape[1:] for array in filled}) > 1:
        return None
    return lists.from_lengths(_from_numpy(np.concatenate(filled, casting="equiv")), *_lengths_and_missing(items))


def _from_lists(items: list[Any]) -> pa.Array:
    flat = list(chain.from_iterable(item for item in items if item is not None))
    is_plain = set(map(type, flat)) <= {int, float, bool, type(None)}
    return lists.from_lengths(pa.array(flat) if is_plain else _from_items(flat), *_lengths_and_missing(items))


def _from_dicts(items: list[Any]) -> pa.Array:
    members = {}
    for name in dict.fromkeys(chain.from_iterable(item for item in items if item is not None)):
        if not isinstance(name, str):
            raise TypeError(f"a dict has the key {name!r}, which is not a string")
        members[name] = _from_items(None if item is None else item.get(name) for item in items)
    return lists.from_members(members, _lengths_and_missing(items)[1])


def _is_same_time(given: Any, stored: Any) -> bool:
    if isinstance(given, np.generic):
        given = given.item()  # NumPy 1 cannot subtract one of Python's times from one of its own.
    try:
        return not given - stored  # `==` is false across time zones in the hour that clocks repeat.
    except TypeError:
        return False


def _from_numpy(values: Array) -> pa.Array:
    flat = values.reshape(-1).astype(values.dtype.newbyteorder("="))
    if flat.dtype.kind in "mM":
        # Arrow would cut a count of days to 32 bits, and beside a mask it would take NaT for a time.
        flat = np.ma.filled(flat, flat.dtype.type("NaT", np.datetime_data(flat.dtype)))
        flat = flat.astype("M8[s]") if flat.dtype == "M8[D]" else flat
    plain = flat.dtype.kind in "iuf" and not np.ma.isMaskedArray(flat)
    array = arrow.from_numbers(flat) if plain else pa.array(flat)
    for axis in range(values.ndim - 1, 0, -1):
        if values.shape[axis]:
            array = pa.FixedSizeListArray.from_arrays(array, values.shape[axis])
        else:
            array = lists.from_lengths(array, np.zeros(math.prod(values.shape[:axis]), np.int64))
    return array


def _to_stored_type(array: pa.Array) -> pa.Array:
    """The same values in the one type that we store for each kind, at every depth."""
    data_type = array.type
    if pa.types.is_dictionary(data_type):
        return _to_stored_type(array.dictionary_decode())
    if data_type in (pa.string(), pa.string_view()):
        return array.cast(pa.large_string())
    if data_type in (pa.binary(), pa.binary_view()):
        return array.cast(pa.large_binary())
    if pa.types.is_date(data_type):
        return array.cast(pa.timestamp("s"))
    if pa.types.is_fixed_size_list(data_type) and has_fixed_width(data_type):
        return as_vectors(array)
    if lists.has_items(data_type):
        return lists.with_items(array, _to_stored_type(array.flatten()))
    if pa.types.is_struct(data_type):
        members = {name: _to_stored_type(values) for name, values in lists.members_of(array).items()}
        if len(members) < data_type.num_fields:
            raise TypeError("two members of a struct have one name")
        # Boxes that happen to lie on whole pixels are boxes too, and the next batch's may not.
        if all(side in members and is_number(members[side].type) for side in BOX_SIDES):
            whole = [side for side in BOX_SIDES if pa.types.is_integer(members[side].type)]
            members |= {side: members[side].cast(pa.float64()) for side in whole}
        return lists.from_members(members, arrow.numbers(array.is_null()))
    return array
