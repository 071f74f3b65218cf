"""Running copies from a field's segment files, which are checked before their first use."""

import numpy as np

from imagestore._arrays import Bytes, Ints, stretches
from imagestore._errors import DamagedStoreError
from imagestore._folder import Folder, read_range
from imagestore._manifest import Segment
from imagestore._read.gather import Copies, gather
from imagestore._read.prefetch import Prefetcher
from imagestore._read.ranges import coalesce, without_long_gaps

MOST_MAPPED = 8192  # Linux allows a process 65,530 mappings in all
_BYTES_A_READ = 32 << 20
_LONGEST_GAP = 16 << 10


def check_segment(where: str, segment: Segment, size: int, stamp: bytes) -> None:
    """Refuse a file that is not the one committed: its bytes would pass for pixels, or crash a reader."""
    if size < segment.size:
        raise DamagedStoreError(
            f"{where} is {size} bytes long instead of {segment.size}. It was cut short, copied in part "
            "or rewritten by another library: restore it from a copy."
        )
    if stamp.hex() != segment.stamp:
        raise DamagedStoreError(
            f"{where} is not the file that this store wrote. If the store was overwritten, open it again; "
            "if the file was swapped or rewritten by another library, restore it from a copy."
        )


def check_file(folder: Folder, name: str, segment: Segment) -> None:
    """`check_segment` with plain reads."""
    size = folder.size(name)
    stamp = read_range(folder, name, segment.stamp_offset, len(segment.stamp) // 2) if size >= segment.size else b""
    check_segment(folder.where(name), segment, size, stamp)


class PlainSegments:
    """Reads what copies touch into a buffer. A drive that goes away is then an error, not a crash."""

    def __init__(self, folder: Folder, names: list[str], segments: tuple[Segment, ...]) -> None:
        self.folder, self.names, self.segments = folder, names, segments
        self.ends = np.array([segment.end for segment in segments], np.int64)

    def gather(self, out: Bytes, copies: Copies) -> None:
        """Run copies whose sources are segments. One outside the committed bytes raises IndexError."""
        if (copies.offset < 0).any() or (copies.offset + copies.spans() > self.ends[copies.source]).any():
            raise IndexError("a copy lies outside its segment")
        copies = without_long_gaps(copies, _LONGEST_GAP)
        for step in stretches(copies.spans() + _LONGEST_GAP // 4, _BYTES_A_READ):
            some = copies.take(step)
            ranges = coalesce(some, _LONGEST_GAP // 4)
            buffer = np.empty(ranges.length.sum(), np.uint8)
            self.folder.read_ranges(self.names, ranges.source, ranges.offset, ranges.length, buffer)
            # Files are opened anew each time, so each time another may have taken the name.
            for number in np.unique(ranges.source):
                check_file(self.folder, self.names[number], self.segments[number])
            shift = np.cumsum(ranges.length) - ranges.length - ranges.offset
            gather(out, [buffer], some._replace(source=0, offset=some.offset + shift[ranges.of_copy]))


class _Maps:
    """The segments that are mapped so far, each cut to its committed bytes."""

    def __init__(self, count: int) -> None:
        self.views: list[Bytes | None] = [None] * count
        self.addresses = np.zeros(count, np.int64)
        self.missing = count


class MappedSegments:
    """Maps each segment when it is first needed."""

    def __init__(self, folder: Folder, names: list[str], segments: tuple[Segment, ...]) -> None:
        self.folder, self.names, self.segments = folder, names, segments
        self.prefetcher = Prefetcher()
        self.release()

    def release(self) -> None:
        """Unmap everything. A read under way keeps its own references, and so cannot lose its memory."""
        self._maps = _Maps(len(self.segments))

    def inherit(self, older: "MappedSegments") -> None:
        """Keep what an older snapshot mapped, since each page of a new mapping has to be faulted in again."""
        self.prefetcher = older.prefetcher
        for number, (view, old, new) in enumerate(zip(older._maps.views, older.segments, self.segments, strict=False)):
            if view is not None and old.stamp == new.stamp and len(view.base) >= new.size:  # type: ignore[arg-type]
                self._keep(self._maps, number, view.base)  # type: ignore[arg-type]

    def _keep(self, maps: _Maps, number: int, file: Bytes) -> Bytes:
        view = file[: self.segments[number].end]
        maps.views[number] = view
        maps.addresses[number] = view.ctypes.data
        maps.missing = int(np.count_nonzero(maps.addresses == 0))
        return view

    def _map(self, maps: _Maps, number: int) -> Bytes:
        name, segment = self.names[number], self.segments[number]
        file = np.frombuffer(self.folder.load(name), np.uint8)
        size, stamp = len(file), file[segment.stamp_offset :][: len(segment.stamp) // 2].tobytes()
        if size < segment.size or stamp.hex() != segment.stamp:
            del file  # a traceback would keep it mapped, and on Windows undeletable
            check_segment(self.folder.where(name), segment, size, stamp)
        return self._keep(maps, number, file)

    def _with_room(self) -> _Maps:
        if len(self.segments) - self._maps.missing > MOST_MAPPED:
            self.release()
        return self._maps

    def view(self, number: int) -> tuple[Bytes, int]:
        """The committed bytes of one segment, and their address."""
        maps = self._maps
        view = maps.views[number]
        if view is None:
            view = self._map(self._with_room(), number)
            return view, view.ctypes.data
        return view, maps.addresses.item(number) or view.ctypes.data

    def gather(self, out: Bytes, copies: Copies) -> None:
        """Run copies whose sources are segments. One outside the committed bytes raises IndexError."""
        if len(self.segments) <= MOST_MAPPED:
            self._gather(out, copies)
            return
        for first in range(0, len(copies.offset), MOST_MAPPED):
            self._gather(out, copies.take(slice(first, first + MOST_MAPPED)))

    def _gather(self, out: Bytes, copies: Copies) -> None:
        maps = self._with_room()
        if maps.missing:
            source: Ints = copies.source
            for number in np.unique(source[maps.addresses[source] == 0]):
                self._map(maps, number)
        self.prefetcher.gather(out, maps.views, maps.addresses, copies)
