"""Reading the files of a store, through memory maps or with plain reads."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa

from imagestore import _files
from imagestore._arrays import Bytes, Ints
from imagestore._errors import DamagedStoreError, DiskError, ImageStoreError


class MissingFileError(DamagedStoreError, FileNotFoundError):
    """A file is not there. A writer may just have merged it into another, so opening tries again."""


class Folder(Protocol):
    """The files of a store, by names relative to it, such as 'image/c.0.0.0'."""

    @property
    def mapped(self) -> bool:
        """Whether `load` maps a file, and so suits pixels too."""

    def where(self, name: str = "") -> str:
        """The path of a file, or of the store, for messages."""

    def size(self, name: str) -> int:
        """The length of a file."""

    def read(self, name: str) -> bytes:
        """The contents of a small file."""

    def load(self, name: str) -> pa.Buffer:
        """A whole file, which stays readable even if it is then deleted."""

    def read_ranges(self, names: list[str], files: Ints, offsets: Ints, lengths: Ints, out: Bytes) -> None:
        """Fill `out`, back to back, with ranges of the files `names[files[i]]`, which come in order."""


def read_range(folder: Folder, name: str, offset: int, length: int) -> bytes:
    """One range of one file."""
    out = np.empty(length, np.uint8)
    folder.read_ranges([name], np.array([0]), np.array([offset]), np.array([length]), out)
    return out.tobytes()


class LocalFolder:
    """A `Folder` on this machine's file system."""

    def __init__(self, root: Path, *, mapped: bool = True) -> None:
        self.root = root
        self.mapped = mapped

    def where(self, name: str = "") -> str:
        return str(self.root / name)

    def path(self, name: str) -> Path:
        """The path of a file, which a link must not lead out of the store."""
        path = self.root / name
        for step in (path, path.parent):
            linked = step != self.root and os.path.realpath(step) != str(step)
            if linked and not step.resolve().is_relative_to(self.root.resolve()):
                raise DamagedStoreError(
                    f"{step} is a link that leads out of the store. Put the file itself in its place."
                )
        return path

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            path = self.path(name)
            if not path.is_file():  # opening a pipe would hang
                raise FileNotFoundError
            yield path
        except ImageStoreError:
            raise
        except FileNotFoundError:
            raise MissingFileError(
                f"{self.where(name)} is missing. Copy the store again, whole; "
                "or, if it was moved or overwritten, open it again."
            ) from None
        except OSError as error:
            raise DiskError(f"Cannot read {self.where(name)}: {error}. Check the drive.") from error

    def size(self, name: str) -> int:
        with self._reading(name) as path:
            return path.stat().st_size

    def read(self, name: str) -> bytes:
        with self._reading(name) as path:
            return _files.patiently(path.read_bytes)

    def load(self, name: str) -> pa.Buffer:
        if not self.mapped or not self.size(name):
            return pa.py_buffer(self.read(name))
        # Unlike `mmap.mmap`, this keeps no descriptor open, so any number of files can be mapped.
        with self._reading(name) as path, _files.patiently(lambda: pa.memory_map(str(path))) as file:
            return file.read_buffer()

    def read_ranges(self, names: list[str], files: Ints, offsets: Ints, lengths: Ints, out: Bytes) -> None:
        rest = out.data
        for number in dict.fromkeys(files.tolist()):
            first, last = files.searchsorted([number, number + 1])
            with self._reading(names[number]) as path, open(path, "rb", buffering=0) as file:
                for offset, length in zip(offsets[first:last], lengths[first:last], strict=True):
                    file.seek(offset)
                    wanted, rest = rest[:length], rest[length:]
                    while wanted:
                        count = file.readinto(wanted)
                        if not count:
                            raise DamagedStoreError(f"{path} has been cut short. Restore it from a copy.")
                        wanted = wanted[count:]
