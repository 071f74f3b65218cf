"""A store's files on this machine, read through memory maps or with plain reads."""

import contextlib
import errno
import io
import os
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from imagestore import _native
from imagestore._base import fileio
from imagestore._base.arrays import Bytes, Ints, equal_runs
from imagestore._base.errors import BadValueError, DamagedStoreError, DiskError, ImageStoreError, UnavailableError
from imagestore._format.manifest import Segment
from imagestore._storage.folder import Folder, MissingFileError, check_segment

if sys.platform == "win32":
    import msvcrt

_TIMED_READS = 8  # The time of these first reads shows whether the data comes from the drive or the cache.
_SECONDS_PER_CACHED_READ = 50e-6
_THREADS = 8


class LocalFolder(Folder):
    """A `Folder` on this machine's file system. With `follow_links`, it is only for reading."""

    def __init__(self, root: Path, *, mapped: bool = True, follow_links: bool = False) -> None:
        self.root, self.mapped, self.follow_links = root, mapped, follow_links
        self.writable = not follow_links

    def location(self, name: str = "") -> str:
        return str(self.root / name)

    def to_state(self) -> dict[str, Any]:
        return {"folder": str(self.root), "mmap": self.mapped, "follow_links": self.follow_links}

    def unmapped(self) -> "LocalFolder":
        return LocalFolder(self.root, mapped=False, follow_links=self.follow_links)

    def path(self, name: str) -> Path:
        """The path of a file, which a link must not lead out of the store unless the user allows it."""
        path = self.root / name
        if self.follow_links or os.path.realpath(path) == str(path):
            return path
        for step in (path, path.parent):
            if step != self.root and not Path(os.path.realpath(step)).is_relative_to(os.path.realpath(self.root)):
                raise UnavailableError(
                    f"{step} is a link that leads out of the store, as those of DVC, git-annex and the Hugging Face "
                    "cache do. If you trust it, read the store with ImageStore.open(path, follow_links=True) or "
                    "--follow-links. To write to it, put the files themselves in place of the links."
                )
        return path

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            path = self.path(name)
            # Opening a pipe would hang. `Path.is_file` would hide a lack of permission.
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise FileNotFoundError
            yield path
        except ImageStoreError:
            raise
        except OSError as error:
            raise self._read_error(name, error) from error

    def _read_error(self, name: str, error: OSError) -> ImageStoreError:
        location = self.location(name)
        if not isinstance(error, FileNotFoundError | NotADirectoryError) and error.errno != errno.ELOOP:
            is_denied = isinstance(error, PermissionError)
            fix = "Get permission to read it and to enter its folders" if is_denied else "Check the drive"
            return DiskError(f"Cannot read {location}: {error}. {fix}.")
        if self.follow_links and os.path.islink(location):
            return UnavailableError(
                f"{location} is a link to a file that is not there. Fetch it, as `dvc pull` or `git annex get` does."
            )
        return MissingFileError(
            f"{location} is missing. Copy the store again, whole; or, if it was moved or overwritten, open it again. "
            "If the file is lost, `imagestore repair` keeps the rest."
        )

    def stat(self, name: str) -> os.stat_result:
        """A file's size and times."""
        with self._reading(name) as path:
            return path.stat()

    def probe(self, name: str) -> os.stat_result | None:
        try:
            return os.stat(f"{self.root}/{name}")
        except OSError:
            return None

    def size(self, name: str) -> int:
        return self.stat(name).st_size

    def read(self, name: str) -> bytes:
        with self._reading(name) as path:
            return fileio.retry_while_locked(path.read_bytes)

    def load(self, name: str) -> pa.Buffer:
        with self._reading(name) as path:
            if not self.mapped or not path.stat().st_size:
                return pa.py_buffer(fileio.retry_while_locked(path.read_bytes))
            require_utf8(path, "Rename it, or open it with mmap=False.")
            # Unlike `mmap.mmap`, this keeps no descriptor open, so any number of files can be mapped.
            with fileio.retry_while_locked(lambda: pa.memory_map(str(path))) as file:
                # Arrow prefetches whatever is read, which on Windows would be gigabytes. One byte holds the mapping.
                first = file.read_buffer(1)
                return pa.foreign_buffer(first.address, file.size(), base=first)

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        with self._reading(name) as path, open(path, "rb", buffering=0) as file:
            return _read_range(file, offset, length)

    def read_segments(
        self, names: Sequence[str], segments: Sequence[Segment], files: Ints, offsets: Ints, lengths: Ints, out: Bytes
    ) -> None:
        ends = np.cumsum(lengths)
        table = np.stack([offsets, ends - lengths, ends], axis=1)

        def read(share: Ints) -> float:
            """Read some of the ranges, and return the seconds that the reads alone took."""
            seconds = 0.0
            for run in equal_runs(files[share]):
                number = files[share[run.start]]
                with self._open_segment(names[number], segments[number]) as file:
                    started = time.perf_counter()
                    _fill_ranges(file, table[share[run]], out)
                    seconds += time.perf_counter() - started
            return seconds

        first, rest = np.split(np.arange(len(files), dtype=np.int64), [_TIMED_READS])
        # Threads overlap a drive's waits, and on cached data cost more than they save.
        if read(first) < _TIMED_READS * _SECONDS_PER_CACHED_READ or len(rest) < 2:
            read(rest)
            return
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(read, np.array_split(rest, min(_THREADS, len(rest)))))

    @contextlib.contextmanager
    def _open_segment(self, name: str, segment: Segment) -> Iterator[io.FileIO]:
        """A segment's file, checked through the descriptor that will read it."""
        with self._reading(name) as path, open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            stamp = _read_range(file, segment.stamp_offset, len(segment.stamp) // 2) if size >= segment.size else b""
            check_segment(self.location(name), segment, size, stamp)
            yield file


def require_utf8(path: Path, fix: str) -> None:
    """Refuse a path that Arrow, which maps our files, cannot take."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise BadValueError(f"The path {str(path)!a} is not valid UTF-8.", fix) from None


def _read_range(file: io.FileIO, offset: int, length: int) -> bytes:
    data = bytearray(length)
    _fill(file, offset, memoryview(data))
    return bytes(data)


def _fill_ranges(file: io.FileIO, ranges: Ints, out: Bytes) -> None:
    """Read into `out[start:end]` for each (offset, start, end)."""
    if sys.platform == "win32":
        handle = msvcrt.get_osfhandle(file.fileno())
    else:
        handle = file.fileno()
    # The kernel gives up at the end of the file or a failed read. The loop then meets that too, and raises the error.
    if not (_native.kernel and len(ranges) > 1 and _native.kernel.read_ranges(handle, ranges, out)):
        for offset, start, end in ranges.tolist():
            _fill(file, offset, out.data[start:end])


def _fill(file: io.FileIO, offset: int, wanted: memoryview) -> None:
    file.seek(offset)
    while wanted:
        count = file.readinto(wanted)
        if not count:
            raise DamagedStoreError(f"{file.name} has been cut short. Restore it from a copy.")
        wanted = wanted[count:]
