"""Turns an Arrow table, from a Parquet file or from memory, into columns in which `structures` can find images."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imagestore._base.errors import SourceError
from imagestore._migrate.common.columns import is_list
from imagestore._migrate.common.signatures import image_format
from imagestore._migrate.common.types import Array, Column
from imagestore._migrate.decode.pickles import ColumnDict


def column_dict_of(table: pa.RecordBatch, class_names: dict[str, list[str]] | None = None) -> ColumnDict:
    """The columns that are not all null. One with `class_names` is followed by a column of its numbers' names."""
    by_name: dict[str, Column] = {}
    if len(set(table.schema.names)) < table.num_columns:
        raise SourceError("has several columns of one name.", "Rename them.")
    for name, column in zip(table.schema.names, table.columns, strict=True):
        if column.null_count == len(column):
            continue
        if _is_image_struct(column.type):
            by_name[name] = _image_bytes(name, column)
            paths = pc.struct_field(column, "path")
            if paths.null_count < len(paths):
                by_name[f"{name}.path" if f"{name}_path" in table.schema.names else f"{name}_path"] = paths
        else:
            by_name[name] = _convert_column(column)
        if class_names and name in class_names and pa.types.is_integer(column.type):
            known = pc.and_(pc.greater_equal(column, 0), pc.less(column, len(class_names[name])))
            title = f"{name}.name" if f"{name}_name" in table.schema.names else f"{name}_name"
            by_name[title] = pa.array(class_names[name]).take(pc.if_else(known, column, None))
    return ColumnDict(by_name)


def _is_image_struct(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind)) and sorted(field.name for field in kind) == ["bytes", "path"]


def _image_bytes(name: str, column: pa.Array) -> list[bytes | None]:
    data = pc.struct_field(column, "bytes")
    if data.null_count == len(data):
        raise SourceError(f"has only paths, not pixels, in its column {name!r}.", "Migrate the image files instead.")
    return list(data.to_pylist())


def _convert_column(column: pa.Array) -> Column:
    """Convert tensors to NumPy and encoded images to bytes, so that `structures` finds them. The rest stays Arrow."""
    kind = column.type
    if isinstance(kind, pa.FixedShapeTensorType) and not column.null_count:
        return column.to_numpy_ndarray()
    if isinstance(kind, pa.BaseExtensionType):
        return _convert_column(column.storage)
    if pa.types.is_dictionary(kind):
        return _convert_column(column.dictionary_decode())
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind):
        return column.to_pylist()
    if not is_list(kind):
        return column
    if (stack := _to_dense_array(column)) is not None:
        return stack
    rows = [_to_dense_array(row.values) if row.is_valid else None for row in column]
    first = next((row for row in rows if row is not None), None)
    is_pixels = first is not None and (first.ndim > 1 or first.dtype == np.uint8 or image_format(first.tobytes()))
    return rows if is_pixels and sum(row is None for row in rows) == column.null_count else column


def _to_dense_array(values: pa.Array) -> Array | None:
    """Nested lists of numbers as one array, without a Python object per number; None if ragged."""
    shape = [len(values)]
    while is_list(values.type) and len(values) and not values.null_count:
        lengths = pc.min_max(pc.list_value_length(values))
        if lengths["min"] != lengths["max"]:
            return None
        shape.append(lengths["max"].as_py())
        values = values.flatten()
    kind = values.type
    if values.null_count or not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()):
        return None
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(shape)
