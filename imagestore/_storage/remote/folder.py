"""A store's files in object storage or on an HTTP server."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from imagestore._base.arrays import Bytes, Ints
from imagestore._base.errors import DamagedStoreError
from imagestore._format.manifest import LARGEST_FILE, Segment
from imagestore._storage.folder import Folder, check_segment
from imagestore._storage.remote.client import Client
from imagestore._storage.remote.transports import Reply, Span
from imagestore._storage.remote.url import Url

# This is a row of small tiles, so that a crop across two such rows is one request.
_ALWAYS_JOINED_GAP = 20 << 10
_FREE_BYTES_PER_REQUEST = 26 << 10  # A reply this short costs little more than an empty one.
_LONGEST_REQUEST = 4 << 20  # A long read is faster over several connections.
_MAX_CACHED_HEADERS = 1024  # Each takes about 256 KiB.


class _SegmentRequest(NamedTuple):
    """A range of bytes to fetch from a segment's file."""

    name: str
    segment: Segment
    span: Span


class _Version(NamedTuple):
    """The object in which a segment's stamp was found, and how many bytes had been committed to it."""

    identity: Reply  # This is a reply without its data.
    end: int


_UNSEEN = Reply(b"unseen")  # A `_Version` has this identity until a reply shows which object is there.


class RemoteFolder(Folder):
    """A `Folder` that lists nothing, and asks only for ranges of segments and of large index files.

    A segment's stamp is read along with its first pixels. From then on, each reply's ETag shows that it is the
    same object, at no cost. If the server gives no strong ETag, the stamp is read again after every batch.
    """

    is_remote = True

    def __init__(self, url: Url, options: Mapping[str, Any]) -> None:
        self.url, self.client = url, Client(url, options)
        self._versions: dict[str, _Version] = {}  # The key is the segment's stamp.
        self._headers: dict[Segment, Bytes] = {}

    def to_state(self) -> dict[str, Any]:
        return {"url": self.url.with_user + self.url.query, "storage_options": self.client.options}

    def location(self, name: str = "") -> str:
        return self.url.location(name)

    def size(self, name: str) -> int:
        size = self.client.get([(name, (0, 1))])[0].size
        return int(self.client.call("size", name) if size is None else size)

    def read(self, name: str) -> bytes:
        return self.client.get([(name, None)])[0].data

    def load(self, name: str) -> pa.Buffer:
        return pa.py_buffer(self.read(name))

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        return self.client.get([(name, (offset, offset + length))])[0].data

    def read_segments(
        self, names: Sequence[str], segments: Sequence[Segment], files: Ints, offsets: Ints, lengths: Ints, out: Bytes
    ) -> None:
        touched, file_of_range = np.unique(files, return_inverse=True)
        header_ends = np.array([segments[number].stamp_offset for number in touched], np.int64)
        if (offsets + lengths <= header_ends[file_of_range]).all():
            blocks = self._read_headers([(names[number], segments[number]) for number in touched])
            block_of, starts = file_of_range, offsets
        else:
            firsts = _first_of_each_request(files, offsets, lengths)
            spans = zip(offsets[firsts].tolist(), np.maximum.reduceat(offsets + lengths, firsts).tolist(), strict=True)
            blocks = self._read(
                [_SegmentRequest(names[n], segments[n], span) for n, span in zip(files[firsts], spans, strict=True)]
            )
            block_of = firsts.searchsorted(np.arange(len(files)), "right") - 1
            starts = offsets - offsets[firsts][block_of]
        table = np.stack([block_of, starts, starts + lengths], axis=1).tolist()
        np.concatenate([blocks[block][start:end] for block, start, end in table], out=out)

    def _read_headers(self, files: list[tuple[str, Segment]]) -> list[Bytes]:
        """The indexes of compressed shards, which are kept so that a tile costs one request and not two."""
        headers = {segment: header for _, segment in files if (header := self._headers.get(segment)) is not None}
        wanted = [_SegmentRequest(name, s, (0, _stamp_span(s)[1])) for name, s in files if s not in headers]
        for (_, segment, _), header in zip(wanted, self._read(wanted), strict=True):
            if len(self._headers) >= _MAX_CACHED_HEADERS:
                self._headers.popitem()  # With random reads, any header is as good to drop as another.
            headers[segment] = self._headers[segment] = header
        return [headers[segment] for _, segment in files]

    def _read(self, wanted: list[_SegmentRequest]) -> list[Bytes]:
        """Spans of segments, each from the object that has the segment's stamp."""
        if not wanted:
            return []
        pieces = [_split_request(request) for request in wanted]
        requests = [piece for group in pieces for piece in group]
        replies = self._get_checked(requests)
        while replies is None:
            replies = self._get_checked(requests)
        data = (reply.data for reply in replies)
        return [np.frombuffer(b"".join([next(data) for _ in group]), np.uint8) for group in pieces]

    def _get_checked(self, requests: list[_SegmentRequest]) -> list[Reply] | None:
        """The replies, or None if they must be asked for again because the store has grown."""
        versions = {name: self._versions.get(segment.stamp) for name, segment, _ in requests}
        with_stamp = {request.name for request in requests if _holds_stamp(request)}
        unchecked = {
            name: s for name, s, _ in requests if name not in with_stamp and not _has_been_seen(versions[name])
        }
        answered = self._get([*requests, *_stamp_requests(unchecked)])
        # Without an ETag, only a stamp that is read after the pixels shows that they were not a newer object's.
        unproven = {name: segment for (name, segment, _), reply in answered if not reply.has_strong_etag}

        seen: dict[str, tuple[Segment, set[Reply]]] = {}
        for request, reply in (*answered, *self._get(_stamp_requests(unproven))):
            name, segment, span = request
            if _holds_stamp(request):
                stamp = reply.data[slice(*(edge - span[0] for edge in _stamp_span(segment)))]
                check_segment(self.location(name), segment, segment.size if reply.size is None else reply.size, stamp)
            seen.setdefault(name, (segment, set()))[1].add(reply._replace(data=b""))
        for name, (segment, identities) in seen.items():
            version = versions[name] or _Version(_UNSEEN, segment.end)
            if len((identities | {version.identity}) - {_UNSEEN}) > 1:
                self._versions[segment.stamp] = _Version(_UNSEEN, self._end_after_append(name, segment, version.end))
                return None
            self._versions[segment.stamp] = _Version(identities.pop(), version.end)
        return [reply for _, reply in answered[: len(requests)]]

    def _get(self, requests: list[_SegmentRequest]) -> list[tuple[_SegmentRequest, Reply]]:
        replies = self.client.get([(name, span) for name, _, span in requests]) if requests else []
        return list(zip(requests, replies, strict=True))

    def _end_after_append(self, name: str, segment: Segment, end: int) -> int:
        """Where an object that has changed now ends. Only an append to the store is a good reason for a change."""
        for field in self.manifest().fields.values():
            for latest in field.segments:
                if latest.stamp == segment.stamp and latest.end > end:
                    return latest.end
        raise DamagedStoreError(
            f"{self.location(name)} has been replaced since this handle first read it. Once no upload is under way, "
            "open the store again."
        )


def _has_been_seen(version: _Version | None) -> bool:
    return version is not None and version.identity is not _UNSEEN


def _stamp_requests(files: Mapping[str, Segment]) -> list[_SegmentRequest]:
    return [_SegmentRequest(name, segment, _stamp_span(segment)) for name, segment in files.items()]


def _stamp_span(segment: Segment) -> Span:
    return segment.stamp_offset, segment.stamp_offset + len(segment.stamp) // 2


def _holds_stamp(request: _SegmentRequest) -> bool:
    start, end = _stamp_span(request.segment)
    return request.span[0] <= start and end <= request.span[1]


def _split_request(wanted: _SegmentRequest) -> list[_SegmentRequest]:
    first, end = wanted.span
    starts = range(first, end, _LONGEST_REQUEST)
    return [wanted._replace(span=(start, min(start + _LONGEST_REQUEST, end))) for start in starts]


def _first_of_each_request(files: Ints, offsets: Ints, lengths: Ints) -> Ints:
    """Join ranges across short gaps, and then across longer ones while the requests stay short on average.

    The longer gaps never add up to more than the ranges do, so tiny crops of a large store stay cheap.
    """
    gaps = np.where(files[1:] == files[:-1], offsets[1:] - (offsets + lengths)[:-1], LARGEST_FILE)
    joined = gaps <= _ALWAYS_JOINED_GAP
    spare = _FREE_BYTES_PER_REQUEST * (len(files) - int(joined.sum())) - lengths.sum() - gaps[joined].sum()
    spare = min(spare, lengths.sum())
    longer = np.flatnonzero(~joined & (gaps <= spare))
    longer = longer[np.argsort(gaps[longer])]
    joined[longer] = np.cumsum(gaps[longer]) <= spare
    return np.flatnonzero(np.concatenate([[True], ~joined]))
