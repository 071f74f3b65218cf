"""Formats that hold each field as one array: HDF5, Zarr and .npy."""

import math
import re
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import pyarrow as pa

from imagestore._base.arrays import Array, as_bytes
from imagestore._base.errors import BadValueError
from imagestore._base.optional import require_zarr
from imagestore._index import arrow
from imagestore._index.lists import is_list_type
from imagestore._index.types import type_name
from imagestore._ops.export.csv_index import write_csv
from imagestore._ops.export.input import ExportField, ExportInput, power_of_two_within
from imagestore._ops.export.json_text import as_hex, as_json
from imagestore._ops.export.names import Names, safe_name


class _DiskArray(Protocol):
    """What an HDF5 dataset and a Zarr array have in common."""

    @property
    def attrs(self) -> MutableMapping[str, Any]: ...

    def __setitem__(self, rows: slice, values: Any, /) -> None: ...


CreateArray: TypeAlias = Callable[[str, tuple[int, ...], np.dtype[Any], int], _DiskArray]
"""Makes an array from its name, shape and dtype, and the number of rows that are written to it at once."""

_CHUNK_BYTES = 1 << 20
_LONGEST_CHUNK_SIDE = 1024
_IMAGE_AXES = ("height", "width", "channel")


def check_one_size(export_input: ExportInput) -> None:
    for field in export_input.fields:
        if not field.shape:
            raise BadValueError(
                f"The images in {field.name!r} of {export_input.location} differ in size, and an array has one size. "
                "Write to a .parquet file or a folder, which keep each size, or cut them to one with `imagestore crop` "
                "and a region such as 0:50,0:50."
            )


def check_one_array(export_input: ExportInput) -> None:
    if len(names := [field.name for field in export_input.fields]) > 1:
        raise BadValueError(
            f"A .npy file holds one array, not the fields {names}. Write each to a file of its own with "
            f"--field {names[0]} and so on, or all to a .h5, .zarr or .parquet."
        )
    check_one_size(export_input)


def write_npy(export_input: ExportInput, path: Path, index_path: Path) -> None:
    (field,) = export_input.fields
    header = {"descr": field.dtype.str, "fortran_order": False, "shape": (len(export_input), *(field.shape or ()))}
    with open(path, "xb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for _, _, (images,) in export_input.batches(ExportField.read):
            file.write(as_bytes(np.asarray(images)).data)
    write_csv(index_path, (table for _, table in export_input.tables()))


def write_hdf5(export_input: ExportInput, path: Path) -> None:
    """The datasets are contiguous, so that they can be mapped."""
    import h5py

    def create(name: str, shape: tuple[int, ...], dtype: np.dtype[Any], _: int) -> _DiskArray:
        dataset: _DiskArray = file.create_dataset(name, shape, h5py.string_dtype() if _is_text(dtype) else dtype)
        return dataset

    def storable(values: Array) -> Array:
        if not _is_text(values.dtype):
            return values
        if "\0" in "".join(texts := values.astype(object)):
            bad = next(text for text in texts if "\0" in text)
            raise BadValueError(
                f"HDF5 cannot hold the NUL in {bad!r:.60}, in the index of {export_input.location}. "
                "Write a .zarr or .parquet."
            )
        return texts

    # Through Python's file, a full disk is a plain OSError.
    with open(path, "x+b") as stream, h5py.File(stream, "w") as file:
        _write_index(export_input, create, storable, file.flush)
        _write_pixels(export_input, create, file.flush)


def write_zarr(export_input: ExportInput, path: Path) -> None:
    require_zarr(3, "Exporting to Zarr")
    import zarr

    # Zarr writes on threads that run on after an error or Ctrl-C, and would bring back a draft that has been removed.
    # So it writes into memory, and this thread moves each batch to the disk.
    unsaved: dict[str, Any] = {}

    def save() -> None:
        while unsaved:
            key, buffer = unsaved.popitem()
            (path / key).parent.mkdir(parents=True, exist_ok=True)
            (path / key).write_bytes(buffer.to_bytes())

    def create(name: str, shape: tuple[int, ...], dtype: np.dtype[Any], rows_at_once: int) -> _DiskArray:
        row = (*(min(side, _LONGEST_CHUNK_SIDE) for side in shape[1:3]), *shape[3:])
        rows = min(power_of_two_within(_CHUNK_BYTES // (math.prod(row) * dtype.itemsize)), rows_at_once, shape[0])
        return group.create_array(
            name,
            shape=shape,
            dtype=str if _is_text(dtype) else dtype,
            chunks=(rows, *row),
            dimension_names=_dimension_names(export_input, name, shape),
            config={"write_empty_chunks": True},  # Otherwise zarr takes -0.0 for the fill value, and drops it.
        )

    group = zarr.create_group(zarr.storage.MemoryStore(unsaved))
    _write_index(export_input, create, lambda values: values, save)
    _write_pixels(export_input, create, save)


def _dimension_names(export_input: ExportInput, name: str, shape: tuple[int, ...]) -> list[str]:
    """The names of an array's axes. Arrays share a name only where they have one length, as xarray requires."""
    fields = [field.name for field in export_input.fields]
    # xarray would take an array with an axis's name for a coordinate. No array's name has a colon.
    arrays = {*fields, *map(_array_name, export_input.schema.names)}
    names = ["index:row" if "row" in arrays else "row"]
    if name not in fields:
        return names + [f"{name}:{axis}" for axis in range(1, len(shape))]
    shared = dict(zip(_IMAGE_AXES, export_input.fields[0].shape or (), strict=False))
    for axis, length in zip(_IMAGE_AXES, shape[1:], strict=False):
        names.append(axis if shared.get(axis) == length and axis not in arrays else f"{name}:{axis}")
    return names


def _write_pixels(export_input: ExportInput, create: CreateArray, flush: Callable[[], None]) -> None:
    arrays = [
        create(field.name, (len(export_input), *(field.shape or ())), field.dtype, export_input.rows_per_batch)
        for field in export_input.fields
    ]
    for rows, _, batch in export_input.batches(ExportField.read):
        for array, images in zip(arrays, batch, strict=True):
            array[rows] = images
        flush()


def _write_index(
    export_input: ExportInput, create: CreateArray, storable: Callable[[Array], Array], flush: Callable[[], None]
) -> None:
    """An array for each column, and beside one that has missing values a bool array that marks them."""
    names = Names(["zarr.json", *(field.name for field in export_input.fields)])
    stored_as = {column: names.reserve(_array_name(column)) for column in export_input.schema.names}
    arrays: dict[str, _DiskArray] = {}
    missing_masks: dict[str, _DiskArray] = {}
    for rows, table in export_input.tables():
        for column, name in stored_as.items():
            values, missing = _as_numpy(table[column].combine_chunks())
            shape = (len(export_input), *values.shape[1:])
            if column not in arrays:
                arrays[column] = create(name, shape, values.dtype, export_input.rows_per_table)
                arrays[column].attrs.update({"column": column, "type": _type_name(table[column].type)})
            if missing.any() and column not in missing_masks:
                arrays[column].attrs["missing"] = mask_name = names.reserve(f"{name}_missing")
                missing_masks[column] = create(mask_name, shape, missing.dtype, export_input.rows_per_table)
            arrays[column][rows] = storable(values)
            if column in missing_masks:
                missing_masks[column][rows] = missing
        flush()


def _is_text(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "TO"  # On NumPy 1, strings are objects.


def _array_name(column: str) -> str:
    return re.sub("^__+", "_", safe_name(column))  # Zarr reserves names that start with two underscores.


def _type_name(data_type: pa.DataType) -> str:
    if is_list_type(data_type):
        return f"{type_name(data_type)} as JSON"
    return "bytes as hex" if pa.types.is_large_binary(data_type) else type_name(data_type)


def _as_numpy(column: pa.Array) -> tuple[Array, Array]:
    """A column's values, with times as int64, and which of them are missing."""
    if pa.types.is_large_binary(column.type):
        column = as_hex(column)
    elif is_list_type(column.type):
        column = as_json(column)
    if pa.types.is_large_string(column.type):
        return arrow.to_numpy(column.fill_null("")), arrow.numbers(column.is_null())
    masked = arrow.to_numpy(column)
    values, missing = np.ma.getdata(masked), np.ma.getmaskarray(masked)
    values = values.view(np.int64) if values.dtype.kind in "mM" else values
    values[missing] = np.nan if values.dtype.kind == "f" else 0
    return values, missing
