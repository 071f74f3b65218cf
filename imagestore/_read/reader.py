"""Reading the pixels of one field of one snapshot."""

import math
from bisect import bisect_right
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numpy as np

from imagestore import _native
from imagestore._base.arrays import Allocator, Array, Bytes, IntOrInts, Ints, as_bytes
from imagestore._base.errors import DamagedStoreError
from imagestore._codecs import codec_for, records
from imagestore._codecs.base import Destination
from imagestore._codecs.encoded_boxes import decode_boxes
from imagestore._codecs.framing import FieldFiles
from imagestore._codecs.raw import plan_contiguous_copies
from imagestore._format.geometry import Boxes, Places
from imagestore._format.manifest import FieldEntry
from imagestore._native.gather import Copies, Run
from imagestore._read import padding
from imagestore._read.mapped import MappedSegments
from imagestore._read.plain import PlainSegments
from imagestore._storage.folder import Folder, check_segment_file

P = ParamSpec("P")
T = TypeVar("T")

_LARGE_READ_BYTES = 256 << 20  # Before a read takes this much memory, the files must show that they hold its images.
_BYTES_PER_COPY = 128  # This is the memory that one planned copy takes.
_LONGEST_UNPLANNED_CROP = 1 << 17


class FieldReader:
    """Crops and whole images by their `Places`. It knows nothing of ids."""

    def __init__(self, folder: Folder, name: str, field: FieldEntry, check_store: Callable[[], None]) -> None:
        assert field.geometry
        self.folder, self.geometry, self.codec = folder, field.geometry, codec_for(field)
        self.segments = segments = (MappedSegments if folder.mapped else PlainSegments)(
            folder, field.folder or name, field.segments, check_store
        )
        # This is None unless each image is a plain array in a mapping, which a view can show.
        self._viewable = segments if isinstance(segments, MappedSegments) and self.codec.is_contiguous else None
        planning_bytes = _BYTES_PER_COPY / math.prod(self.geometry.tile or [math.inf])
        self.large_read_pixels = _LARGE_READ_BYTES / (self.geometry.pixel_bytes + planning_bytes)
        self.own_rows = (0, field.rows, 0)  # With this numbering, `crop_directly` takes rows as ids.
        self._rows, self._starts = field.rows, [segment.start for segment in field.segments]
        self._segment_table = np.array([(each.start, each.rows, each.offset) for each in field.segments], np.int64)
        self._files = FieldFiles(field, self.segments.gather, is_mapped=folder.mapped)

    def crop(self, out: Array, places: Places, boxes: Boxes, pad: padding.Pad | None = None) -> None:
        """Fill a batch of crops. Without `pad`, the boxes lie inside their images."""
        if pad is None:
            area = boxes.height * boxes.width
            self.fill(out, places, boxes, np.arange(0, len(out) * area, area, dtype=np.int64))
        elif np.any(_has_no_pixels(places)):  # Such an image would come out as all padding, and `check` costs more.
            raise self._damaged("the index gives an image a size below 1")
        else:
            padding.fill_padded(out, places, boxes, pad, self.fill)

    def crop_directly(
        self,
        ids: Ints,
        numbering: tuple[int, int, int],
        size: tuple[IntOrInts, IntOrInts],
        boxes: Boxes,
        allocate: Allocator,
    ) -> Array | None:
        """Crops of one size that the kernel checks and plans, or None if anything about them needs `crop`.

        The ids count up with the rows. `numbering` has the first id, the number of ids, and the first row.
        """
        count, geometry = len(ids), self.geometry
        height, width = boxes.height, boxes.width
        if not (_native.kernel and self.codec.is_contiguous and 0 < count * height * width <= self.large_read_pixels):
            return None
        table, pixel = np.empty((3, count), np.int64), geometry.pixel_bytes
        units = (geometry.row_bytes, pixel)
        if not _native.kernel.locate_boxes(table, self._segment_table, units, numbering, ids, *size, *boxes):
            return None
        out = allocate((count, height, width, *geometry.channels), geometry.dtype)
        copies = Copies(table[0], table[1], size[1] * pixel, table[2], width * pixel, height, width * pixel)
        try:
            self.segments.gather(as_bytes(out), copies)
        except IndexError:
            return None
        return out

    def crop_one(self, row: int, width: int, box: Boxes) -> Array | None:
        """One small crop, copied from a view of its file, or None if it has to go through the codec."""
        geometry, number = self.geometry, bisect_right(self._starts, row) - 1
        if self._viewable is None or number < 0:
            return None
        segment, pixel = self.segments.entries[number], geometry.pixel_bytes
        start = segment.offset + (row - segment.start) * geometry.row_bytes + (box.top * width + box.left) * pixel
        length = ((box.height - 1) * width + box.width) * pixel
        if start + length > segment.end or length > _LONGEST_UNPLANNED_CROP:
            return None
        strides = (width * pixel, pixel, geometry.dtype.itemsize)[: len(geometry.shape)]
        shape = (box.height, box.width, *geometry.channels)
        return self._viewable.copy_view(number, start, length, shape, geometry.dtype, strides)

    def read(self, places: Places) -> Array:
        """Whole images of any sizes, back to back, as an array of pixels."""
        self.check(places)
        areas = np.broadcast_to(places.height * places.width, places.rows.shape)
        out = np.empty((areas.sum(dtype=np.int64), *self.geometry.channels), self.geometry.dtype)
        self._fill(
            out,
            places,
            Boxes(0, 0, places.height, places.width),
            np.cumsum(areas, dtype=np.int64) - areas,
            places.width,
        )
        return out

    def fill(self, out: Array, places: Places, boxes: Boxes, first_pixels: Ints) -> None:
        """Copy boxes that lie inside their images into a batch of crops, each starting at one of `first_pixels`."""
        self._fill(out, places, boxes, first_pixels, out.shape[2])

    @property
    def has_windows(self) -> bool:
        """Whether a box can be used where it lies, as a window on a mapped file or on a decoder's output."""
        return self.codec.holds_files or self._viewable is not None

    def read_windows(self, run: Run, places: Places, boxes: Boxes, numbers: Ints) -> None:
        """Pass `run` a window for each box, which lies inside its image. Each has one of `numbers` as its `dest`."""
        if self.codec.holds_files:
            self._report_damage(decode_boxes, self._files, places, boxes, run, numbers, 0)
            return
        assert self._viewable is not None
        copies = self._report_damage(plan_contiguous_copies, self._files, places, boxes, numbers, 0)
        self._report_damage(self._viewable.run, run, copies)

    def locate_records(self, places: Places) -> records.Records:
        """Where these images' files lie, if the codec `holds_files`."""
        return self._report_damage(records.locate_records, self._files, places)

    def read_ranges(self, segment: Ints, offset: Ints, length: Ints) -> tuple[Bytes, Ints]:
        """These ranges of segments back to back, and their edges."""
        return self._report_damage(records.read_ranges, self._files, segment, offset, length)

    def _fill(self, out: Array, places: Places, boxes: Boxes, first_pixels: Ints, out_width: IntOrInts) -> None:
        if not len(first_pixels):
            return
        pixel = self.geometry.pixel_bytes
        dest = Destination(as_bytes(out), first_pixels * pixel, out_width * pixel)
        self._report_damage(self.codec.fill, self._files, places, boxes, dest)

    def _report_damage(self, read: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        # A closure would keep the files mapped for as long as a traceback through it lives.
        try:
            return read(*args, **kwargs)
        except IndexError as error:
            why = str(error)
        raise self._damaged(why)  # Raising outside the handler chains no traceback that would keep files mapped.

    def check(self, places: Places) -> None:
        """Refuse images that the files cannot hold, before memory is set aside for them."""
        rows = self.least_rows(places)
        is_valid = not np.any(_has_no_pixels(places) | (places.rows < 0) | (places.rows > self._rows - rows))
        if not (is_valid and self._files_hold(places, np.broadcast_to(rows, places.rows.shape))):
            raise self._damaged("the index lists an image that is not in the files")

    def least_rows(self, places: Places) -> IntOrInts:
        """How many rows each image takes, as far as the index can tell. A record has at least its header."""
        return records.HEADER.itemsize if self.codec.holds_files else self.geometry.rows(places.height, places.width)

    def _files_hold(self, places: Places, rows: Ints) -> bool:
        """Whether files of the listed lengths hold these rows. A small read skips this, and finds out as it goes."""
        starts = places.rows
        if self.codec.holds_files:
            if np.broadcast_to(places.height * places.width, rows.shape).sum(dtype=float) > self.large_read_pixels:
                self.locate_records(places)
            return True
        if rows.sum(dtype=float) * math.prod(self.geometry.row_shape[:2]) <= self.large_read_pixels:
            return True
        names, entries = self.segments.names, self.segments.entries
        first, last = np.searchsorted(self._starts[1:], [starts, starts + rows - 1], "right")
        for number in {n for low, high in np.unique([first, last], axis=1).T for n in range(low, high + 1)}:
            if self.folder.size(names[number]) < entries[number].size:
                check_segment_file(self.folder, names[number], entries[number])
        rows_before = np.cumsum([0, *(segment.rows for segment in entries)], dtype=np.int64)
        return bool((rows <= rows_before[last + 1] - rows_before[first]).all())

    def _damaged(self, why: str) -> DamagedStoreError:
        return DamagedStoreError(
            f"Pixels of {self.folder.location()} cannot be read: {why}. store.verify() names the damaged ids."
        )


def _has_no_pixels(places: Places) -> IntOrInts:
    return (places.height < 1) | (places.width < 1)
