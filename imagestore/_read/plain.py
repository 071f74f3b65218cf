"""Running copies from segment files that are not mapped: on a network drive, or in object storage."""

from collections.abc import Callable
from typing import Self

import numpy as np

from imagestore._base.arrays import Bytes, split_by_size
from imagestore._format.manifest import Segment
from imagestore._native.gather import Copies, gather
from imagestore._native.ranges import coalesce, without_long_gaps
from imagestore._storage.folder import Folder

_BYTES_PER_READ = 32 << 20
_GAP_BETWEEN_LINES = 16 << 10  # Reading this much in between is cheaper than a read for each line.
_GAP_BETWEEN_COPIES = 4 << 10


class PlainSegments:
    """Reads what copies touch into a buffer. A drive that goes away is then an error, not a crash.

    `check_store` is called when files are opened. The stamps cannot tell copies of one store apart.
    """

    def __init__(
        self, folder: Folder, field: str, entries: tuple[Segment, ...], check_store: Callable[[], None]
    ) -> None:
        self.folder, self.entries, self._check_store = folder, entries, check_store
        self.names = [f"{field}/{segment.name}" for segment in entries]
        self._ends = np.array([segment.end for segment in entries], np.int64)

    def inherit(self, older: Self) -> None:
        """Take over whatever an older snapshot of the same field has mapped."""

    def release(self) -> None:
        """Unmap whatever is mapped."""

    def gather(self, out: Bytes, copies: Copies) -> None:
        """Run copies whose sources are segments. One outside the committed bytes raises IndexError."""
        if (copies.offset < 0).any() or (copies.offset + copies.spans() > self._ends[copies.source]).any():
            raise IndexError("a copy lies outside its segment")
        self._check_store()
        copies = without_long_gaps(copies, _GAP_BETWEEN_LINES)
        for step in split_by_size(copies.spans() + _GAP_BETWEEN_COPIES, _BYTES_PER_READ):
            some = copies.take(step)
            ranges = coalesce(some, _GAP_BETWEEN_COPIES)
            shift = np.cumsum(ranges.length) - ranges.length - ranges.offset
            some, size = some._replace(source=0, offset=some.offset + shift[ranges.of_copy]), ranges.length.sum()
            in_place = _is_one_plain_copy(some, size)
            buffer = out[np.min(some.dest) :][:size] if in_place else np.empty(size, np.uint8)
            self.folder.read_segments(self.names, self.entries, ranges.source, ranges.offset, ranges.length, buffer)
            if not in_place:
                gather(out, [buffer], some)


def _is_one_plain_copy(copies: Copies, size: int) -> bool:
    """Whether the copies would move the whole buffer unchanged, as they do for whole images in order."""
    solid = np.all(copies.stride == copies.width) and np.all(copies.dest_stride == copies.width)
    return bool(solid and copies.spans().sum() == size and np.ptp(copies.dest - copies.offset) == 0)
