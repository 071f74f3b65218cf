"""Reading boxes resized, flipped and converted: in one pass of the kernel where it can, and otherwise in NumPy."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from imagestore._base.arrays import Allocator, Array, Ints, split_by_size
from imagestore._base.checks import check_int
from imagestore._base.errors import BadTypeError, BadValueError
from imagestore._format.field import LONGEST_SIDE, MAIN_FIELD
from imagestore._format.geometry import Boxes, Places, Size
from imagestore._native.convert import Conversion, convert
from imagestore._native.fused import FusedPass, can_fuse
from imagestore._native.resize import Strip, Viewport, resize_strip
from imagestore._read.padding import Pad, reaches_outside
from imagestore._read.reader import FieldReader

_BYTES_PER_STRIP = 16 << 20


class Transform(NamedTuple):
    """What is done to the boxes of one batch, in this order. Without a `size`, they all have one already."""

    size: Size | None
    bilinear: bool
    conversion: Conversion
    flipped: Array | None = None  # It has two bools for each box: top to bottom, and left to right.
    viewport: Viewport | None = None  # Without one, each box is resized to just `size`.


def parse_size(size: object) -> Size:
    """Check a user's `size`."""
    pair = size.tolist() if isinstance(size, np.ndarray) else size
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise BadTypeError(f"size={size!r:.60} is not a height and a width. Give both, as in size=(224, 224).")
    return check_int("size's height", pair[0], 1, LONGEST_SIDE), check_int("size's width", pair[1], 1, LONGEST_SIDE)


def is_bilinear(interpolation: object, field: str) -> bool:
    """Check a user's `interpolation`. Left out, it never blends the values of a field that may hold labels."""
    if interpolation is None:
        return field == MAIN_FIELD
    if not (isinstance(interpolation, str) and interpolation in ("bilinear", "nearest")):
        raise BadValueError(f"interpolation={interpolation!r:.60} is not offered. Use 'bilinear' or 'nearest'.")
    return interpolation == "bilinear"


def read_transformed(
    reader: FieldReader, places: Places, boxes: Boxes, pad: Pad | None, transform: Transform, allocate: Allocator
) -> Array:
    """A batch of transformed boxes. Without `pad`, they lie inside their images."""
    geometry, conversion, count = reader.geometry, transform.conversion, len(places.rows)
    size: Size = transform.size or (boxes.height, boxes.width)
    viewport = transform.viewport or Viewport(*size)
    if can_fuse(geometry.dtype, conversion.dtype):
        out = allocate(conversion.shape(count, size, geometry.channels), conversion.dtype)
        fused = FusedPass(
            out, size, geometry.dtype, conversion, transform.flipped, viewport, bilinear=transform.bilinear
        )
        _run_fused(fused, reader, places, boxes, pad)
        return out

    if transform.size and can_fuse(geometry.dtype, geometry.dtype):
        only_resizing = transform._replace(conversion=Conversion(geometry.dtype), flipped=None)
        images = read_transformed(reader, places, boxes, pad, only_resizing, allocate)
    else:
        images = allocate((count, *size, *geometry.channels), geometry.dtype)
        if transform.size:
            for strip in _read_strips(reader, places, boxes, pad):
                resize_strip(images, strip, viewport, bilinear=transform.bilinear)
        else:
            reader.crop(images, places, boxes, pad)
    return convert(images, conversion, transform.flipped, allocate)


def _run_fused(fused: FusedPass, reader: FieldReader, places: Places, boxes: Boxes, pad: Pad | None) -> None:
    """Boxes go straight from their files where they can, and otherwise through strips."""
    numbers = np.arange(len(places.rows), dtype=np.int64)
    if reader.has_windows and pad is None:
        reader.read_windows(fused.from_windows, places, boxes, numbers)
        return
    if reader.has_windows:
        is_padded = np.broadcast_to(reaches_outside(places, boxes), numbers.shape)
        inside, numbers = numbers[~is_padded], numbers[is_padded]
        if len(inside):
            reader.read_windows(fused.from_windows, places.take(inside), boxes.take(inside), inside)
    for strip in _read_strips(reader, places.take(numbers), boxes.take(numbers), pad):
        fused.from_strip(strip._replace(numbers=numbers[strip.numbers]))


def convert_images(images: Array, conversion: Conversion, flipped: Array | None) -> Array:
    """Flip and convert a batch that is in memory, and that may be overwritten."""
    count, height, width = images.shape[:3]
    is_unchanged = flipped is None and conversion == Conversion(images.dtype)
    if is_unchanged or not can_fuse(images.dtype, conversion.dtype):
        return convert(images, conversion, flipped)
    out = np.empty(conversion.shape(count, (height, width), images.shape[3:]), conversion.dtype)
    numbers, sides = np.arange(count, dtype=np.int64), np.full((2, count), [[height], [width]], np.int64)
    fused = FusedPass(out, (height, width), images.dtype, conversion, flipped, Viewport(height, width), bilinear=False)
    fused.from_strip(Strip(images.reshape(count * height, width, -1), numbers * height, sides[0], sides[1], numbers))
    return out


def _read_strips(reader: FieldReader, places: Places, boxes: Boxes, pad: Pad | None) -> Iterator[Strip]:
    """All the boxes, some megabytes at a time."""
    reader.check(places)
    boxes = Boxes(*(np.full(len(places.rows), values, np.int64) for values in boxes))
    is_padded = reaches_outside(places, boxes) if pad is not None else np.zeros(len(places.rows), bool)
    pixel_bytes = reader.geometry.pixel_bytes
    # A strip is as wide as its widest box, so boxes of similar widths go together.
    order = np.argsort(boxes.width, kind="stable").astype(np.int64)
    for numbers in _split(boxes, order[~is_padded[order]], pixel_bytes):
        yield _read_strip(reader, places.take(numbers), boxes.take(numbers), numbers)
    padded = order[is_padded[order]]
    height_class = np.frexp(boxes.height[padded])[1]
    for each in np.unique(height_class):
        for numbers in _split(boxes, padded[height_class == each], pixel_bytes):
            yield _read_padded_strip(reader, places.take(numbers), boxes.take(numbers), numbers, pad)


def _split(boxes: Boxes, numbers: Ints, pixel_bytes: int) -> Iterator[Ints]:
    """Cut boxes that are in order of width into strips, in which each is at least half as wide as the widest."""
    while len(numbers):
        widths = boxes.width[numbers]
        count = np.searchsorted(widths, 2 * widths[0], side="right")
        similar, numbers = numbers[:count], numbers[count:]
        for some in split_by_size(boxes.height[similar] * widths[:count] * pixel_bytes, _BYTES_PER_STRIP):
            yield similar[some]


def _read_strip(reader: FieldReader, places: Places, boxes: Boxes, numbers: Ints) -> Strip:
    tops, lines, widest = np.cumsum(boxes.height) - boxes.height, boxes.height.sum(), int(boxes.width.max())
    pixels = np.empty((1, lines, widest, *reader.geometry.channels), reader.geometry.dtype)
    reader.fill(pixels, places, boxes, tops * widest)
    return Strip(pixels.reshape(lines, widest, -1), tops, boxes.height, boxes.width, numbers)


def _read_padded_strip(reader: FieldReader, places: Places, boxes: Boxes, numbers: Ints, pad: Pad | None) -> Strip:
    """Padding needs crops of one size, so each box is read at the largest. That at most doubles each of its sides."""
    count, height, width = len(numbers), int(boxes.height.max()), int(boxes.width.max())
    pixels = np.empty((count, height, width, *reader.geometry.channels), reader.geometry.dtype)
    reader.crop(pixels, places, Boxes(boxes.top, boxes.left, height, width), pad)
    tops = np.arange(count, dtype=np.int64) * height
    return Strip(pixels.reshape(count * height, width, -1), tops, boxes.height, boxes.width, numbers)
