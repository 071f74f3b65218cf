"""The members of tar and zip archives."""

import io
import struct
import tarfile
import zipfile
from collections.abc import Iterator
from functools import cached_property
from typing import Any, BinaryIO, Protocol

from imagestore._base.errors import SourceError
from imagestore._migrate.common.inventory import ByteInventory, Inventory
from imagestore._migrate.common.signatures import SIGNATURE_BYTES
from imagestore._migrate.common.types import Findings
from imagestore._migrate.find.ignored import IgnoredFiles, is_ignored
from imagestore._migrate.find.names import natural_key

_MAX_BUFFERED_BYTES = 16 << 20  # Members up to this size are read whole, so that they can be decoded on threads.
_ZIP_HEADER_BYTES, _ZIP_END_BYTES = 30, 22
_ZIP_HAS_DESCRIPTOR, _ZIP_HAS_UTF8_NAME = 0x08, 0x800
_MAX_DESCRIPTOR_BYTES = 24


class Archive(Protocol):
    def members(self) -> Iterator[tuple[str, BinaryIO | str]]:
        """Each file's name, and its content or the reason why there is none."""

    def has(self, name: str) -> bool: ...

    def read(self, name: str) -> bytes:
        """The content of one file. `members` is not disturbed: it seeks before each read."""


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def without_ignored(
    members: Iterator[tuple[str, BinaryIO | str]], findings: Findings
) -> Iterator[tuple[str, BinaryIO | str]]:
    """The members that are not ignored for their names. The others are accounted for."""
    ignored = IgnoredFiles(findings)
    for name, content in members:
        if is_ignored(parts := name.split("/")):
            ignored.add(parts, b"" if isinstance(content, str) else content.read(SIGNATURE_BYTES))
        else:
            yield name, content
    ignored.report()


def zip_files(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Each member that is no empty folder. Where names repeat, the last has the plain name, as it has in `zipfile`."""
    return {
        member.filename if archive.NameToInfo[member.filename] is member else f"{member.filename}#{number}": member
        for number, member in enumerate(archive.infolist(), 1)
        if member.file_size or not member.is_dir()
    }


def warn_of_doubtful_names(archive: zipfile.ZipFile, findings: Findings) -> None:
    """Names become keys and labels, and many programs write them with their own system's encoding or separator."""
    # On Windows, `zipfile` has made slashes of them already.
    if name := next((name for name in archive.namelist() if "\\" in name), None):
        findings.warn(
            f"the zip archive has backslashes in names such as {name!r}. They are not read as folders on this system, "
            "so they give no labels. If they should, unpack the archive and migrate the folder"
        )
    undeclared = (member.filename for member in archive.infolist() if not member.flag_bits & _ZIP_HAS_UTF8_NAME)
    if name := next((name for name in undeclared if not name.isascii()), None):
        findings.warn(
            f"the zip archive gives no encoding for its names, so cp437 was assumed. If {name!r} is wrong, "
            "unpack the archive and migrate the folder"
        )


def claim_zip_bytes(archive: zipfile.ZipFile, stream: BinaryIO, extent: ByteInventory) -> None:
    """Claim the members and the directory. `zipfile` passes over anything else, such as an earlier archive."""
    for member in sorted(archive.infolist(), key=lambda member: member.header_offset):
        stream.seek(member.header_offset + _ZIP_HEADER_BYTES - 4)
        size = _ZIP_HEADER_BYTES + sum(struct.unpack("<HH", stream.read(4))) + member.compress_size
        size += _MAX_DESCRIPTOR_BYTES if member.flag_bits & _ZIP_HAS_DESCRIPTOR else 0
        extent.claim(member.header_offset, member.header_offset + size)
    stream.seek(archive.start_dir)
    extent.claim(archive.start_dir, archive.start_dir + stream.read().rindex(b"PK\5\6") + _ZIP_END_BYTES)


class Zip:
    def __init__(self, archive: zipfile.ZipFile, files: dict[str, zipfile.ZipInfo], inventory: Inventory) -> None:
        self._archive, self._inventory = archive, inventory
        self._files = sorted(files.items(), key=lambda file: [*map(natural_key, file[1].filename.split("/"))])

    def members(self) -> Iterator[tuple[str, BinaryIO | str]]:
        for name, member in self._files:
            self._inventory.claim(name)
            content: Any
            try:
                content = self._archive.open(member)
                if member.file_size <= _MAX_BUFFERED_BYTES:
                    content = io.BytesIO(content.read())
            except Exception as error:  # The zip's other members can still be read.
                content = f"is encrypted, damaged or packed in an unknown way ({error})."
            yield member.filename, content

    def has(self, name: str) -> bool:
        return name in self._archive.NameToInfo

    def read(self, name: str) -> bytes:
        return self._archive.read(name)


class Tar:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def members(self) -> Iterator[tuple[str, BinaryIO | str]]:
        for archive, name, member in self._headers():
            if not member.isfile():
                yield name, "is a link or a device. Unpack the archive and migrate the folder."
            else:
                content = archive.extractfile(member)
                yield name, io.BytesIO(content.read()) if member.size <= _MAX_BUFFERED_BYTES else content

    def has(self, name: str) -> bool:
        return name in self._extents

    def read(self, name: str) -> bytes:
        offset, size = self._extents[name]
        self._stream.seek(offset)
        return self._stream.read(size)

    @cached_property
    def _extents(self) -> dict[str, tuple[int, int]]:
        """A second pass over the headers, made only when a file of labels is looked for."""
        return {name: (member.offset_data, member.size) for _, name, member in self._headers() if member.isfile()}

    def _headers(self) -> Iterator[tuple[Any, str, tarfile.TarInfo]]:
        self._stream.seek(0)
        archive: Any
        with tarfile.open(fileobj=self._stream, mode="r:") as archive:
            while (member := archive.next()) is not None:
                archive.members.clear()  # tarfile would otherwise keep an object for each member.
                if not member.isdir():
                    yield archive, member.name.removeprefix("./"), member
            # tarfile takes a cut or damaged header for the end. The real end is a block of zeros.
            self._stream.seek(archive.offset)
            if self._stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise SourceError("is a truncated or damaged tar archive: its end marker is missing.")
            while rest := self._stream.read(1 << 20):
                if rest.strip(b"\0"):
                    fix = "Unpack it with `tar --ignore-zeros -xf`."
                    raise SourceError("goes on after its end, as joined tar archives do.", fix)
