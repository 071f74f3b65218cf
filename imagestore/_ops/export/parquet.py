"""Parquet: the index, and a column for each field that holds each image as the bytes of a .npy file.

Parquet's own lists cost time and space for every pixel, and hold no complex numbers.
"""

import functools
import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from imagestore._base.arrays import as_bytes
from imagestore._base.errors import BadValueError
from imagestore._index.lists import has_items
from imagestore._ops.export.input import ExportField, ExportInput, Images
from imagestore._ops.export.names import Names

_MAX_IMAGE_BYTES = 2**30  # A Parquet page holds under 2 GiB, and may hold a batch of other images too.


def check(export_input: ExportInput) -> None:
    if (largest := max(field.max_image_bytes for field in export_input.fields)) > _MAX_IMAGE_BYTES:
        raise BadValueError(
            f"An image of {export_input.location} takes {largest:,} bytes, which is too many for Parquet. "
            "Write a folder with --format npy-files."
        )


def write(export_input: ExportInput, path: Path) -> None:
    def tables() -> Iterator[list[pa.Array]]:
        for _, positions, batch in export_input.batches(ExportField.read):
            yield [*export_input.selection.table(positions).columns, *map(_encode_npy, batch)]

    write_columns(export_input, path, tables(), pa.binary())


def image_columns(export_input: ExportInput) -> list[str]:
    """The name of each field's column."""
    names = Names(export_input.schema.names)
    return [names.reserve(field.name) for field in export_input.fields]


def write_columns(
    export_input: ExportInput,
    path: Path,
    batches: Iterable[list[pa.Array]],
    image_type: pa.DataType,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a row group for each batch, which has the index's columns and then one of `image_type` for each field."""
    import pyarrow.parquet as pq

    index = [column.with_type(_portable_type(column.type)) for column in export_input.schema]
    schema = pa.schema(index + [(name, image_type) for name in image_columns(export_input)], metadata)
    # Pixels gain nothing from dictionaries and statistics, which cost a copy of each image.
    options = {
        "use_dictionary": export_input.schema.names,
        "write_statistics": export_input.schema.names,
        "compression": "zstd",
    }
    with open(path, "xb") as file, pq.ParquetWriter(file, schema, **options) as writer:
        for columns in batches:
            columns[: len(index)] = map(_portable_column, columns[: len(index)])
            writer.write_table(pa.Table.from_arrays(columns, schema=schema))


def _portable_type(dtype: pa.DataType) -> pa.DataType:
    """The type with plain lists for fixed-length ones, because many readers fail on a missing one of those."""
    if pa.types.is_struct(dtype):
        return pa.struct({member.name: _portable_type(member.type) for member in dtype})
    return pa.list_(_portable_type(dtype.value_type)) if has_items(dtype) else dtype


def _portable_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    # After the cast a missing vector still has a length, which older pyarrow cannot write, and `take` drops it.
    return column.cast(_portable_type(column.type)).take(np.arange(len(column)))


@functools.lru_cache(1024)
def _npy_header(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()


def _encode_npy(images: Images) -> pa.Array:
    if isinstance(images, list):
        return pa.array([_npy_header(image.shape, image.dtype) + image.tobytes() for image in images], pa.binary())
    header = np.frombuffer(_npy_header(images.shape[1:], images.dtype), np.uint8)
    files = np.hstack([np.broadcast_to(header, (len(images), len(header))), as_bytes(images).reshape(len(images), -1)])
    offsets = np.arange(len(images) + 1, dtype=np.int32) * files.shape[1]
    return pa.Array.from_buffers(pa.binary(), len(images), [None, pa.py_buffer(offsets), pa.py_buffer(files)])
