"""What a transport is: it makes single requests, through the fsspec file system that a URL names.

fsspec's own `cat_file` hides a reply's status and headers. For HTTP and S3 we use its session instead, since
those show that a reply is the range asked for, and which version of the object it came from.
"""

import os
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from imagestore._storage.remote.failures import ReplyError

if TYPE_CHECKING:
    import fsspec

_OPEN_FILES = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 0
# Each request takes a socket. With this many, a usual batch waits for one round trip.
MAX_CONCURRENT_REQUESTS = max(_OPEN_FILES // 8, 1) if 0 < _OPEN_FILES < 2048 else 256
SECONDS_TO_CONNECT, SECONDS_OF_SILENCE = 10, 30
# botocore frames an upload as "aws-chunked". Some servers repeat that header, though they have taken the frames off.
_HARMLESS_ENCODINGS = {"identity", "aws-chunked"}

Span = tuple[int, int]


class Reply(NamedTuple):
    """Bytes of an object, and what the server said of the whole of it."""

    data: bytes
    size: int | None = None
    etag: str | None = None
    modified: str | None = None

    @property
    def has_strong_etag(self) -> bool:
        """Whether equal ETags prove equal objects. A time has whole seconds, and a weak ETag promises less."""
        return bool(self.etag and not self.etag.startswith("W/"))


class Transport(Protocol):
    """A connection to one store's files. It lives on one event loop."""

    async def get(self, name: str, span: Span | None) -> Reply:
        """A file's bytes from `span[0]` up to `span[1]`, or all of them."""

    async def call(
        self, method: str, name: str, *, local: str | None = None, data: bytes | None = None, **options: Any
    ) -> Any:
        """A method of the file system on a file, with the `local` file or `data` to put, or a name to copy `to`."""

    async def close(self) -> None: ...


def file_system(scheme: str, options: Mapping[str, Any], **overrides: object) -> "fsspec.AbstractFileSystem":
    import fsspec

    # A cached instance would be shared with other event loops, and finalised in a forked child.
    return fsspec.filesystem(scheme, **{**options, **overrides, "skip_instance_cache": True})


async def read_reply(
    status: int, headers: Mapping[str, str], span: Span | None, body: Callable[[], Awaitable[bytes]]
) -> Reply:
    """Read a reply's body, unless its head shows that it is not what was asked for."""
    if span and status == 200:
        raise ReplyError("the server ignores Range requests, and sends whole files")
    if status != (206 if span else 200):
        raise ReplyError(status=status, headers=headers)
    if not span:
        data = await body()
        return Reply(data, len(data))
    sent = re.fullmatch(r"bytes (\d+)-(\d+)/(?:(\d+)|\*)", headers.get("content-range", ""))
    size = int(sent[3]) if sent and sent[3] else None
    if size is not None and size < span[1]:
        raise ReplyError(status=416)
    if not sent or (int(sent[1]), int(sent[2]) + 1) != span:
        raise ReplyError("the server sends another Range than the one asked for")
    if set(re.findall(r"[^,\s]+", headers.get("content-encoding", "").lower())) - _HARMLESS_ENCODINGS:
        raise ReplyError("the server compresses files, which moves their Ranges")
    reply = Reply(check_length(await body(), span), size, headers.get("etag"))
    # Each of a CDN's caches may give one object another time, so the time counts only where there is nothing better.
    return reply if reply.has_strong_etag else reply._replace(modified=headers.get("last-modified"))


def check_length(data: bytes, span: Span) -> bytes:
    if len(data) != span[1] - span[0]:
        raise ReplyError(f"a reply had {len(data):,} bytes instead of {span[1] - span[0]:,}", transient=True)
    return data


def range_header(span: Span) -> str:
    return f"bytes={span[0]}-{span[1] - 1}"


def arguments(path: str, local: str | None, data: bytes | None) -> list[str | bytes]:
    """The positional arguments of a call, since file systems agree on their order but not on their names."""
    return [argument for argument in (local, path, data) if argument is not None]


def relative_names(found: Mapping[str, Any], folder: str) -> list[str]:
    """The files that `find` found, by their names within a folder. A file with the folder's own name is ''."""
    return [path[len(folder) :] for path, facts in found.items() if facts["type"] == "file" and path[-1] != "/"]
