"""Parquet as Hugging Face's `datasets` writes it: each field is an `Image` column, which holds image files."""

import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from imagestore._base.errors import BadValueError
from imagestore._base.text import format_count
from imagestore._native.threads import parallel_map
from imagestore._ops.export import parquet
from imagestore._ops.export.file_names import name_files
from imagestore._ops.export.image_files import FILE_TYPES, FileType
from imagestore._ops.export.input import ExportField, ExportInput

_IMAGE_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_COLOUR_MODES: dict[tuple[int, ...], str] = {(3,): "RGB", (4,): "RGBA"}


def check(export_input: ExportInput) -> None:
    for field in export_input.fields:
        _file_type(field)
    parquet.check(export_input)


def write(export_input: ExportInput, path: Path) -> None:
    features = dict(zip(parquet.image_columns(export_input), map(_feature, export_input.fields), strict=True))
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_columns(export_input, path, _batches(export_input), _IMAGE_TYPE, metadata)


def _file_type(field: ExportField) -> FileType:
    """A type of file from which Pillow, and so `datasets`, gets the field's very pixels."""
    dtype, channels = field.dtype.name, field.channel_count
    if field.holds_files or FILE_TYPES["png"].can_hold(dtype, channels):
        return FILE_TYPES["png"]
    if dtype in ("int32", "float32") and channels == 1:
        return FILE_TYPES["tiff"]
    raise BadValueError(
        f"An image column of Hugging Face's cannot hold {field.name!r} of {field.selection.location} without loss, as "
        f"it is {dtype} with {format_count(channels, 'channel')}. Pass --format parquet, which holds any array."
    )


def _feature(field: ExportField) -> dict[str, str]:
    """With a mode, `datasets` shows a grey file of a colour field in colour, as the store does."""
    mode = _COLOUR_MODES.get(field.channels) if field.holds_files else None
    return {"_type": "Image", "mode": mode} if mode else {"_type": "Image"}


def _batches(export_input: ExportInput) -> Iterator[list[pa.Array]]:
    file_types = [_file_type(field) for field in export_input.fields]
    names = [
        name_files(export_input, field, file_type.suffix, as_stored=True)
        for field, file_type in zip(export_input.fields, file_types, strict=True)
    ]
    for ordinals, positions, batch in export_input.batches(ExportField.read_as_stored):
        index = export_input.selection.table(positions)
        columns = list(index.columns)
        for file_type, file_names, images in zip(file_types, names, batch, strict=True):
            files = pa.array(parallel_map(file_type.encode, list(images)), pa.binary())
            paths = pa.array(file_names.for_rows(index, ordinals.start, images), pa.string())
            columns.append(pa.StructArray.from_arrays([files, paths], fields=list(_IMAGE_TYPE)))
        yield columns
