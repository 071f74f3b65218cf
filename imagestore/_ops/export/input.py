"""What an export holds, measured before anything is written and then read a few megabytes at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from imagestore._base.arrays import Array, Ints, split_by_size, take_or_scalar
from imagestore._base.errors import BadValueError, OutsideImageError
from imagestore._base.progress import progress_bar
from imagestore._ops.checked import read_checked, read_files
from imagestore._read import padding
from imagestore._read.crop import crop_positions
from imagestore._read.region import AnyRegion, resolve_region
from imagestore._read.selection import Selection, require_same_sizes

Images: TypeAlias = Array | list[Array]
"""One array of images, or a list of them if their sizes differ."""
PadArgument: TypeAlias = str | float | Sequence[float] | None
"""A `pad` as the user gave it: the name of a mode, a number, or a number for each channel."""
Content = TypeVar("Content")

BYTES_PER_BATCH = 16 << 20
MAX_ROWS_PER_BATCH = 1 << 16


class CropOptions(NamedTuple):
    """How to crop the images on their way out."""

    region: AnyRegion
    pad: PadArgument = None
    verify: bool = True  # A checksum covers a whole image, so verifying reads more than the crop.


def power_of_two_within(count: int) -> int:
    """The largest power of two up to `count`, and at least 1. Of two such sizes, one always divides the other."""
    return 1 << max(count, 1).bit_length() - 1


class ExportField:
    """The images of one field, whole or cropped. `shape` is that of each, or None if they differ."""

    def __init__(self, selection: Selection, crop: CropOptions | None) -> None:
        self.selection, self.crop, self.name = selection, crop, selection.field
        self.holds_files = selection.reader.codec.holds_files and not crop
        geometry = selection.reader.geometry
        self.dtype, self.channels, self._pixel_bytes = geometry.dtype, geometry.channels, geometry.pixel_bytes
        self.nbytes = self.max_image_bytes = 0
        extremes = []
        for positions in selection.iter_positions(MAX_ROWS_PER_BATCH):
            sizes = self._sizes(positions)
            image_bytes = sizes[:, 0] * sizes[:, 1] * self._pixel_bytes
            self.nbytes += int(image_bytes.sum())
            self.max_image_bytes = max(self.max_image_bytes, int(image_bytes.max()))
            extremes += [sizes.min(axis=0), sizes.max(axis=0)]
        self.shape = None if np.ptp(extremes, axis=0).any() else (*extremes[0].tolist(), *self.channels)

    @property
    def channel_count(self) -> int:
        return max(self.channels, default=1)

    def _sizes(self, positions: Ints) -> Ints:
        """The height and width of each image as it is exported, with shape (N, 2)."""
        places = self.selection.places(positions)
        height, width = places.height, places.width
        if self.crop:
            boxes = resolve_region(self.crop.region, height, width)
            is_outside = np.broadcast_to(padding.reaches_outside(places, boxes), positions.shape)
            if is_outside.any() and self.crop.pad is None:
                first = is_outside.argmax()
                raise OutsideImageError(
                    f"--region reaches outside id {self.selection.id_of(positions[first])!r} of "
                    f"{self.selection.location}, which is {take_or_scalar(height, first)} high and "
                    f"{take_or_scalar(width, first)} wide. Move the region, or pass "
                    "--pad 0, --pad edge or --pad reflect."
                )
            height, width = boxes.height, boxes.width
        return np.stack([np.full(len(positions), side, np.int64) for side in (height, width)], axis=1)

    def image_bytes(self, positions: Ints) -> Ints:
        sizes: Ints = self._sizes(positions).prod(axis=1) * self._pixel_bytes
        return sizes

    def read(self, positions: Ints) -> Images:
        """The images at these positions. They are verified now, because damage could not be found in the output."""
        if not self.crop:
            return read_checked(self.selection, positions)
        if self.crop.verify:
            for batch in self.selection.with_positions(positions).iter_batches(BYTES_PER_BATCH):
                read_checked(self.selection, batch)
        return crop_positions(self.selection, positions, self.crop.region, pad=self.crop.pad)

    def read_as_stored(self, positions: Ints) -> Images | list[bytes]:
        """The image files at these positions if the field holds files, and otherwise their pixels."""
        if not self.holds_files:
            return self.read(positions)
        files: list[bytes] = read_files(self.selection, positions).to_pylist()
        return files


class ExportInput:
    """What is to be exported: some fields of a selection, and its index."""

    def __init__(self, selection: Selection, fields: Sequence[str], crop: CropOptions | None = None) -> None:
        self.selection, self.location = selection, selection.snapshot.folder.location()
        if not len(selection):
            raise BadValueError(f"{self.location} has no images, so there is nothing to write. Append some first.")
        self.fields = [ExportField(selection.with_field(name), crop) for name in dict.fromkeys(fields)]
        if crop:
            for positions in selection.iter_positions(MAX_ROWS_PER_BATCH):
                require_same_sizes([field.selection for field in self.fields], positions, "Crop each by itself.")
        self.nbytes = sum(field.nbytes for field in self.fields)
        head = selection.table(next(selection.iter_positions(256)))
        self.schema = head.schema
        self._index_row_bytes = head.nbytes // len(head) + 1
        self.rows_per_table = self._rows_that_fit(self._index_row_bytes)
        self.rows_per_batch = self._rows_that_fit(
            self._index_row_bytes + sum(field.max_image_bytes for field in self.fields)
        )

    @staticmethod
    def _rows_that_fit(row_bytes: int) -> int:
        return power_of_two_within(min(BYTES_PER_BATCH // row_bytes, MAX_ROWS_PER_BATCH))

    def __len__(self) -> int:
        return len(self.selection)

    def tables(self) -> Iterator[tuple[slice, pa.Table]]:
        """The index in pieces, each with the ordinals of its rows."""
        for number, positions in enumerate(self.selection.iter_positions(self.rows_per_table)):
            first = number * self.rows_per_table
            yield slice(first, first + len(positions)), self.selection.table(positions)

    def batches(self, read: Callable[[ExportField, Ints], Content]) -> Iterator[tuple[slice, Ints, list[Content]]]:
        """Each batch's ordinals, its positions, and what `read` gives for each field."""
        done = 0
        with progress_bar("Writing", len(self)) as bar:
            for positions in self._batch_positions():
                yield slice(done, done + len(positions)), positions, [read(field, positions) for field in self.fields]
                done += len(positions)
                bar.update(len(positions))

    def _batch_positions(self) -> Iterator[Ints]:
        if all(field.shape for field in self.fields):
            yield from self.selection.iter_positions(self.rows_per_batch)
            return
        for positions in self.selection.iter_positions(MAX_ROWS_PER_BATCH):
            sizes = np.sum([field.image_bytes(positions) for field in self.fields], axis=0) + self._index_row_bytes
            yield from (positions[batch] for batch in split_by_size(sizes, BYTES_PER_BATCH))
