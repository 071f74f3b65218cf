"""The disk space that a store holds beyond its latest state, and what would free it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from imagestore._base.arrays import Ints
from imagestore._format.geometry import Places
from imagestore._format.manifest import INDEX_FOLDER, INDEX_NAME, SEGMENT_NAME
from imagestore._read.selection import Selection
from imagestore._read.snapshot import Snapshot
from imagestore._storage.local import LocalFolder
from imagestore._write.cleanup import file_sizes
from imagestore._write.tags import tagged_files, without_history

_SAMPLED_BYTES = 2000


class UnusedBytes(NamedTuple):
    """The space that the latest state could do without."""

    earlier: int  # Only earlier snapshots need these files, tagged or not.
    prunable: int  # This is the share of `earlier` that no tagged version needs.
    deleted: int  # This is an estimate of what deleted rows take in the latest state's own files.


def unused_bytes(folder: LocalFolder, snapshot: Snapshot) -> UnusedBytes:
    """Measure a store at its latest snapshot."""
    manifest = snapshot.manifest
    earlier = _sizes(folder, [INDEX_FOLDER], INDEX_NAME) | _sizes(folder, manifest.dropped, SEGMENT_NAME)
    for file in manifest.index_files:
        earlier.pop(f"{INDEX_FOLDER}/{file.name}", None)
    tagged = tagged_files(folder, manifest).union(
        _sizes(folder, without_history(folder, manifest).dropped, SEGMENT_NAME)
    )
    deleted_in_index = sum(part.size * (1 - part.live_count / part.count) for part in manifest.index.parts)
    deleted_pixels = sum(_deleted_bytes(Selection(snapshot, field=field)) for field in snapshot.readers)
    return UnusedBytes(
        earlier=sum(earlier.values()),
        prunable=sum(size for name, size in earlier.items() if name not in tagged),
        deleted=round(deleted_in_index + deleted_pixels),
    )


def _sizes(folder: LocalFolder, names: Iterable[str], pattern: str) -> dict[str, int]:
    """The size of each of our files in some of a store's folders."""
    return {
        f"{name}/{file}": size
        for name in names
        for file, size in file_sizes(folder.root / name).items()
        if re.fullmatch(pattern, file)
    }


def _deleted_bytes(images: Selection) -> float:
    """The bytes of a field that no row leads to. Compressed tiles count as if they were all of one length."""
    segments = images.entry.segments
    stored_bytes = sum(segment.end - segment.offset for segment in segments)
    if not len(images):
        return stored_bytes
    places = images.places(np.arange(len(images), dtype=np.int64))
    if images.reader.codec.holds_files:
        return stored_bytes * _deleted_share_of_files(images, places)
    live_rows = np.broadcast_to(images.reader.least_rows(places), len(images)).sum(dtype=float)
    return stored_bytes * max(1 - float(live_rows) / sum(segment.rows for segment in segments), 0)


def _deleted_share_of_files(images: Selection, places: Places) -> float:
    """Only a record's header has its length. To read few of those, this looks at evenly spaced bytes of the field."""
    segments = images.entry.segments
    starts, lengths = np.array([(segment.start, segment.rows) for segment in segments], np.int64).T
    ends = lengths.cumsum()
    counted = np.linspace(0, ends[-1] - 1, _SAMPLED_BYTES).astype(np.int64)
    sampled: Ints = counted + (starts + lengths - ends)[ends.searchsorted(counted, "right")]
    # A byte can only belong to the last image that starts at or before it.
    order = np.argsort(places.rows)
    nearest = places.take(order[(places.rows[order].searchsorted(sampled, "right") - 1).clip(min=0)])
    records = images.reader.locate_records(nearest)
    record_ends = nearest.rows + images.reader.least_rows(nearest) + records.seek_length + records.file_length
    return float(np.mean((sampled < nearest.rows) | (sampled >= record_ends)))
