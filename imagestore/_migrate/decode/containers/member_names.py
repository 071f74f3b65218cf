"""Lists the paths inside an archive without decoding any member, so that its folders are known beforehand."""

import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, BinaryIO, cast

from imagestore._migrate.common import limits
from imagestore._migrate.common.folder_rule import ARCHIVE_SUFFIX
from imagestore._migrate.common.signatures import ZIP
from imagestore._migrate.decode.containers import compressed
from imagestore._migrate.decode.containers.archives import is_tar
from imagestore._migrate.decode.containers.unsupported import check_not_known_unsupported
from imagestore._migrate.decode.pickles import torch_folder

_MAX_FLAT_MEMBERS = 256  # A tar that starts with this many files outside any folder is not read to its end.


_Member = tuple[str, Callable[[], IO[bytes]]]


def member_names(stream: IO[bytes], limit: int | None, depth: int = 0) -> Iterator[str]:
    """The paths of the files in an archive and in the archives inside it, or only "" for any other file."""
    head = stream.read(tarfile.BLOCKSIZE)
    stream.seek(0)
    compression = compressed.compression_of(head)
    if depth > limits.MAX_CONTAINER_DEPTH:
        return
    if is_tar(head) or head.startswith(ZIP):
        flat = 0  # This counts the leading files that lie in no folder, and is -1 once there has been another.
        for name, open_member in _tar_members(stream) if is_tar(head) else _zip_members(stream):
            if ARCHIVE_SUFFIX.search(name):
                with open_member() as member:
                    yield from (f"{name}/{inner}" for inner in member_names(member, limit, depth + 1))
            else:
                yield name
            flat = flat + 1 if flat >= 0 and "/" not in name and not ARCHIVE_SUFFIX.search(name) else -1
            if flat == _MAX_FLAT_MEMBERS and is_tar(head):
                return
    elif compression and compression != "zlib":
        with compressed.decompress(cast(BinaryIO, stream), compression, limit) as inner_stream:
            yield from member_names(inner_stream, limit, depth + 1)
    else:
        if not depth:
            check_not_known_unsupported(head)  # A folder of such files is no class.
        yield ""


def _tar_members(stream: IO[bytes]) -> Iterator[_Member]:
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        while (member := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]
            if member.isfile():
                yield member.name.removeprefix("./"), partial(_open_in_tar, archive, member)


def _open_in_tar(archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    return cast(IO[bytes], archive.extractfile(member))


def _zip_members(stream: IO[bytes]) -> Iterator[_Member]:
    with zipfile.ZipFile(stream) as archive:
        if torch_folder(archive):
            yield "", lambda: stream
            return
        for member in archive.infolist():
            if not member.is_dir():
                yield member.filename, partial(archive.open, member)
