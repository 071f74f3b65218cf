"""Recognises a wide table, in which each row is an image and each pixel has a column of its own."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from imagestore._base.errors import SourceError
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.pixel_columns import named_columns, pixel_columns
from imagestore._migrate.common.types import Array, Column
from imagestore._migrate.decode.structures.axes import image_axes
from imagestore._migrate.decode.structures.kinds import ValueKind, kind_of
from imagestore._migrate.decode.structures.table import ImageTable
from imagestore._migrate.decode.structures.values import numeric_shape

_MIN_ROW_LENGTH = 64
_MAX_EXACT_INTEGER = 2**53


def wide_table(entries: dict[str, Any], options: Options) -> tuple[ImageTable, dict[str, Any]] | None:
    """The images and the other columns, or None without `--shape` or if one column holds whole images."""
    if options.shape is None:
        return None
    numeric = numeric_columns(entries)
    named = set(entries if options.images is None else named_columns(list(entries), options.images))
    if named.isdisjoint(numeric) or any(_holds_images(entries[name], options) for name in named.difference(numeric)):
        return None
    chosen = pixel_columns(numeric, options)
    table = ImageTable(_stack({name: entries[name] for name in chosen}), image_axes((len(chosen),), options))
    taken = set(chosen)
    return table, {name: column for name, column in entries.items() if name not in taken}


def numeric_columns(entries: dict[str, Any]) -> list[str]:
    return [name for name, column in entries.items() if _is_numeric(column)]


def _holds_images(column: Column, options: Options) -> bool:
    """Whether each value is an image. A column of rows of the wrong length is left for the usual error too."""
    row_shape = (numeric_shape(column) or ())[1:]
    is_rows = bool(row_shape) and math.prod(row_shape) >= min(_MIN_ROW_LENGTH, math.prod(options.shape or ()))
    return is_rows or kind_of(column, options) in (ValueKind.MANY, ValueKind.NESTED)


def _is_numeric(column: Column) -> bool:
    if isinstance(column, pa.Array):
        return bool(pa.types.is_integer(column.type) or pa.types.is_floating(column.type))
    if isinstance(column, list):
        return bool(column) and set(map(type, column)) <= {int, float}
    return isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "iuf"


def _stack(columns: dict[str, Column]) -> Array:
    arrays = {}
    for name, column in columns.items():
        if isinstance(column, pa.Array) and column.null_count:
            raise SourceError(f"has a missing value in its column {name!r}, where a pixel belongs.", "Fill it in.")
        arrays[name] = np.asarray(column)
    dtype = np.result_type(*{array.dtype for array in arrays.values()})
    for name, array in arrays.items() if dtype.kind == "f" else ():
        if array.dtype.kind in "iu" and array.size and max(int(array.max()), -int(array.min())) > _MAX_EXACT_INTEGER:
            raise SourceError(f"has integers in its column {name!r} that {dtype} cannot hold beside the other pixels.")
    return np.array(list(arrays.values()), dtype).T
