"""Turns an `ImageTable` into batches of pixels. A stack is sliced, and other images are decoded one by one."""

import io
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from imagestore._base.errors import ImageStoreError, SourceError
from imagestore._migrate.common import columns
from imagestore._migrate.common.errors import prefixed_error
from imagestore._migrate.common.limits import STREAMED_BYTES
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import Array, DecodedBatch, Findings, LazyArray, Origin, Pixels
from imagestore._migrate.decode.containers.arrays import NPY, read_npy
from imagestore._migrate.decode.containers.document import StreamContext
from imagestore._migrate.decode.pictures.chunks import account_for_info
from imagestore._migrate.decode.pictures.finish import finish_array, finish_picture, require_file
from imagestore._migrate.decode.pictures.formats import read_pictures
from imagestore._migrate.decode.pictures.kept import KeptPicture
from imagestore._migrate.decode.pictures.picture import Picture
from imagestore._migrate.decode.pictures.pillow import from_pillow
from imagestore._migrate.decode.prefetch import prefetch_map
from imagestore._migrate.decode.structures.axes import Axes, image_axes, npy_axes, report_axes
from imagestore._migrate.decode.structures.normalise import normalise
from imagestore._migrate.decode.structures.table import ImageTable
from imagestore._migrate.decode.structures.values import (
    as_array,
    describe_value,
    encoded_bytes,
    is_pillow,
    numeric_shape,
)

_MAX_CHUNK_BYTES = 1 << 30


def batches_of(table: ImageTable, options: Options, findings: Findings) -> Iterator[DecodedBatch]:
    if table.axes:
        report_axes(table.images.shape[1:], table.axes, findings)
    converts = not options.takes_arrays_whole
    if table.axes and not converts:
        for rows, stack in _slices(table, table.axes):
            yield table.batch(stack, rows)
    elif table.axes:
        if options.keeps_files and len(table):  # One error does for the whole stack.
            require_file(table.axes.channels_last_view(table.images[:1], 1)[0], options)
        images = (Picture(image) for _, stack in _slices(table, table.axes) for image in stack)
        yield from _decode_one_by_one(table, images, options, findings)
    elif not converts and _are_ready(table.images, options):
        yield table.batch(list(table.images), slice(None))
    else:
        yield from _decode_one_by_one(table, _items(table.images), options, findings)


def _slices(table: ImageTable, axes: Axes) -> Iterator[tuple[slice, Array]]:
    stack, count = table.images, len(table)
    rows_per_read = max(1, count)
    if count and (isinstance(stack, LazyArray) or axes.planar or not stack.flags.c_contiguous):
        row_bytes = max(1, stack.nbytes // count)
        chunk = getattr(stack, "chunk_rows", 1)
        chunk = chunk if chunk * row_bytes <= _MAX_CHUNK_BYTES else 1
        rows_per_read = max(1, STREAMED_BYTES // row_bytes // chunk) * chunk
    for start in range(0, count, rows_per_read):
        rows = slice(start, min(start + rows_per_read, count))
        yield rows, axes.channels_last_view(stack[rows], rows.stop - start)


def _items(images: Any) -> Iterator[object]:
    for start in range(0, len(images), 64):
        yield from images[start : start + 64]


def _are_ready(images: Any, options: Options) -> bool:
    """Whether the images need no work each, as is usual: they are arrays that differ at most in their size."""
    if not isinstance(images, list) or set(map(type, images)) != {np.ndarray}:
        return False
    shapes_and_dtypes = {(image.shape, image.dtype) for image in images}
    if len({(shape[2:], dtype) for shape, dtype in shapes_and_dtypes}) > 1 or images[0].dtype.kind not in "biufc":
        return False
    if any(len(shape) == 2 and 1 in shape for shape, _ in shapes_and_dtypes):  # These may be the bytes of files.
        return False
    try:
        return all(image_axes(shape, options) == (shape, False) for shape, _ in shapes_and_dtypes)
    except SourceError:
        return False


def _decode_one_by_one(
    table: ImageTable, items: Iterator[object], options: Options, findings: Findings
) -> Iterator[DecodedBatch]:
    def is_slow(row: tuple[int, object]) -> bool:
        is_encoded_or_resized = isinstance(row[1], bytes | str | dict) or options.resizes
        return is_encoded_or_resized and len(table) > 1 and not isinstance(row[1], LazyArray)

    images: list[Pixels] = []
    rows: list[int] = []
    origins: list[Origin] = []
    pixel_format: tuple[Any, ...] = (None,)
    size = 0
    for (row, _), result in prefetch_map(partial(_decode_item, options, findings), enumerate(items), threaded=is_slow):
        try:
            picture, mode = result()
        except Exception as error:
            name = row if table.keys is None else columns.rows_of(table.keys, [row])[0]
            failure: ImageStoreError = prefixed_error(f"image {name}", error)
            if not options.skip_errors:
                raise failure from error
            findings.skipped.append(str(failure))
            continue
        item_format = (mode, picture.pixels.dtype, picture.pixels.shape[2:])
        if images and (item_format != pixel_format or size >= STREAMED_BYTES):
            yield table.batch(images, rows, pixel_format[0], origins)
            images, rows, origins, size = [], [], [], 0
        pixel_format = item_format
        images.append(picture.pixels)
        rows.append(row)
        origins.append(picture.origin)
        size += picture.pixels.nbytes
    if images:
        yield table.batch(images, rows, pixel_format[0], origins)


def _decode_item(
    options: Options, findings: Findings, row: tuple[int, Any]
) -> tuple[Picture | KeptPicture, str | None]:
    """Decode one item. Its mode is None unless it came from an image format or from Pillow."""
    if isinstance(row[1], Picture):
        return finish_array(row[1], options, findings), None
    value = normalise(row[1])
    data = encoded_bytes(value)
    if data and not data.startswith(NPY):
        picture, *more = islice(read_pictures(io.BytesIO(data), options, findings), 2)
        if more:
            raise SourceError("has several frames, where one image belongs.", "Save it as a file of its own.")
    elif is_pillow(value):
        account_for_info(value.info, findings)
        picture = from_pillow(value, options, findings)
    else:
        if data:
            value = read_npy(partial(io.BytesIO, data), StreamContext(findings))
        elif isinstance(value, bytes) and options.shape:
            value = np.frombuffer(value, np.uint8)
        if numeric_shape(value) is None:
            raise SourceError(f"is {'missing' if value is None else describe_value(value)}, not an image.")
        array = as_array(value)
        axes = (npy_axes if data else image_axes)(array.shape, options)
        report_axes(array.shape, axes, findings)
        return finish_array(Picture(axes.channels_last_view(array)), options, findings), None
    return finish_picture(picture, options, findings)
