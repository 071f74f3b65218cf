"""Running copies from segment files through memory maps. Each file is checked when it is mapped."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np

from imagestore._base.arrays import Array, Bytes
from imagestore._format.manifest import Segment
from imagestore._native import paging
from imagestore._native.gather import Copies, Run, gather
from imagestore._read.hints import AdaptiveHints
from imagestore._read.plain import PlainSegments
from imagestore._storage.folder import Folder, check_segment

MOST_MAPPED = 8192  # Linux allows a process 65,530 mappings in all.


class _Maps:
    """The segments that are mapped so far, each cut to its committed bytes."""

    def __init__(self, count: int) -> None:
        self.views: list[Bytes | None] = [None] * count
        self.addresses = np.zeros(count, np.int64)
        self.inodes: dict[int, int | None] = {}


class MappedSegments(PlainSegments):
    """Maps each segment when it is first needed. Long runs from disk still go by plain reads."""

    def __init__(
        self, folder: Folder, field: str, entries: tuple[Segment, ...], check_store: Callable[[], None]
    ) -> None:
        super().__init__(folder, field, entries, check_store)
        self._hints = AdaptiveHints()
        self.release()

    def release(self) -> None:
        # A read under way keeps its own references, and so cannot lose its memory.
        self._maps = _Maps(len(self.entries))

    def inherit(self, older: Self) -> None:
        # Each page of a new mapping would have to be faulted in again.
        self._hints = older._hints
        maps = older._maps
        mapped = {older.entries[old].stamp: (maps.views[old], inode) for old, inode in maps.inodes.copy().items()}
        for number, segment in enumerate(self.entries):
            view, inode = mapped.get(segment.stamp, (None, None))
            file: Any = () if view is None else view.base
            # If a copy has taken the file's place, the pixels appended since are only in that.
            if (
                view is not None
                and len(file) >= segment.size
                and (len(view) == segment.end or inode == self._inode(number))
            ):
                self._add(self._maps, number, file, inode)

    def _inode(self, number: int) -> int | None:
        status = self.folder.probe(self.names[number])
        return status.st_ino if status else None

    def _add(self, maps: _Maps, number: int, file: Bytes, inode: int | None) -> Bytes:
        view = file[: self.entries[number].end]
        maps.views[number] = view
        maps.addresses[number] = view.ctypes.data
        maps.inodes[number] = inode
        return view

    def _map(self, maps: _Maps, number: int) -> Bytes:
        self._check_store()
        name, segment, inode = self.names[number], self.entries[number], self._inode(number)
        file = np.frombuffer(self.folder.load(name), np.uint8)
        if segment.stamp_offset < len(file):  # Without a hint, this fault would read megabytes around the stamp.
            paging.will_need_one(file.ctypes.data + segment.stamp_offset, 1)
        size, stamp = len(file), file[segment.stamp_offset :][: len(segment.stamp) // 2].tobytes()
        if size < segment.size or stamp.hex() != segment.stamp:
            del file  # A traceback would keep the file mapped, and Windows could not delete it.
            check_segment(self.folder.location(name), segment, size, stamp)
        return self._add(maps, number, file, inode)

    def _maps_with_room(self) -> _Maps:
        if len(self._maps.inodes) > MOST_MAPPED:
            self.release()
        return self._maps

    def copy_view(
        self,
        number: int,
        start: int,
        length: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...],
    ) -> Array:
        """A copy of a strided view that spans `length` bytes of one segment."""
        maps = self._maps
        file = maps.views[number]
        if file is None:
            file = self._map(self._maps_with_room(), number)
        address = maps.addresses.item(number) or file.ctypes.data
        return self._hints.copy_one(np.ndarray(shape, dtype, file, start, strides), address + start, length)

    def gather(self, out: Bytes, copies: Copies) -> None:
        self.run(partial(gather, out), copies, partial(PlainSegments.gather, self, out))

    def run(self, run: Run, copies: Copies, run_unmapped: Callable[[Copies], None] | None = None) -> None:
        """Map the segments that the copies read, and pass both to `run`, some at a time. See `AdaptiveHints.run`."""
        if len(self.entries) > MOST_MAPPED and len(copies.offset) > MOST_MAPPED:
            for first in range(0, len(copies.offset), MOST_MAPPED):
                self.run(run, copies.take(slice(first, first + MOST_MAPPED)), run_unmapped)
            return
        maps = self._maps_with_room()
        if len(maps.inodes) < len(self.entries) and not (addresses := maps.addresses[copies.source]).all():
            for number in np.unique(copies.source[addresses == 0]):
                self._map(maps, number)
        self._hints.run(run, maps.views, maps.addresses, copies, run_unmapped)
