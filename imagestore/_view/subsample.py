"""Reading a grid of pixels from one image, so that a thumbnail of a huge image costs about its own size."""

import numpy as np

from imagestore._base.arrays import Array, Ints
from imagestore._read.crop import crop_positions
from imagestore._read.region import Region
from imagestore._read.selection import Selection
from imagestore._view.style import channel_count

_MAX_BLOCK_BYTES = 1 << 19  # Up to this size, reading one block is cheaper than reading some of its lines.
_BYTES_PER_READ = 8 << 20
_SPARSE_GAP_BYTES = 256  # Pixels further apart than this are cheaper to read singly than as whole lines.


def evenly_spaced(start: int, length: int, max_count: int) -> Ints:
    """Up to `max_count` evenly spaced coordinates in a span."""
    count = min(length, max_count)
    return start + (2 * np.arange(count, dtype=np.int64) + 1) * length // (2 * count)


def read_grid(selection: Selection, position: int, ys: Ints, xs: Ints, channels: tuple[int, ...]) -> Array:
    """The pixels at these ascending coordinates, with shape (len(ys), len(xs), len(channels))."""
    geometry, positions = selection.reader.geometry, np.array([position], np.int64)
    if not (len(ys) and len(xs)):
        return np.empty((len(ys), len(xs), len(channels)), geometry.dtype)
    top, left = int(ys[0]), int(xs[0])
    height, width = int(ys[-1]) - top + 1, int(xs[-1]) - left + 1

    def read_lines(region: Region) -> Array:
        return crop_positions(selection, positions, region).reshape(-1, region.width, channel_count(selection))

    line_bytes = width * geometry.pixel_bytes
    # A file is decoded in blocks or whole, so reading only some of its lines would save nothing.
    if height * line_bytes <= _MAX_BLOCK_BYTES or selection.reader.codec.holds_files:
        block = read_lines(Region(top=top, left=left, height=height, width=width))
        return block.take(ys - top, 0).take(xs - left, 1).take(channels, 2)

    is_sparse = line_bytes > len(xs) * _SPARSE_GAP_BYTES
    bytes_read_per_line = len(xs) * geometry.pixel_bytes if is_sparse else line_bytes
    lines_per_read = max(_BYTES_PER_READ // bytes_read_per_line, 1)
    pieces = []
    for tops in np.split(ys, range(lines_per_read, len(ys), lines_per_read)):
        if is_sparse:
            pixels = read_lines(Region(top=tops.repeat(len(xs)), left=np.tile(xs, len(tops)), height=1, width=1))
        else:
            pixels = read_lines(Region(top=tops, left=left, height=1, width=width)).take(xs - left, 1)
        pieces.append(pixels.reshape(len(tops), len(xs), -1).take(channels, 2))
    return np.concatenate(pieces)
