"""Checking a store's files against the checksums that were committed with them."""

import contextlib
import errno
from collections.abc import Container, Iterator

import numpy as np
import pyarrow as pa

from imagestore._backends import BACKENDS
from imagestore._base.arrays import Array, Ints
from imagestore._base.checksum import crc32c
from imagestore._base.errors import BadValueError, DamagedStoreError, DiskError
from imagestore._base.progress import progress_bar
from imagestore._base.text import format_count
from imagestore._codecs import codec_for
from imagestore._format.internal import is_internal
from imagestore._format.manifest import SPARE_MANIFEST, FileEntry, Manifest, PartEntry, by_folder, has_valid_checksum
from imagestore._index import arrow, deltas
from imagestore._index.file import IndexFile
from imagestore._index.part import Part
from imagestore._index.table import Index
from imagestore._ops.checked import pixels_are_intact, read_records
from imagestore._read.selection import Selection
from imagestore._read.snapshot import Snapshot, check_descends, check_field_kept, read_history
from imagestore._storage.folder import Folder, MissingFileError, check_segment_file

_MAX_LISTED = 20  # A message lists at most this many ids, and this many files.
_RETRY_PIECES = 16  # A batch that cannot be read is split into this many pieces, and each is tried alone.


def verify(selection: Selection) -> None:
    """Raise `DamagedStoreError` unless every file and each of the selection's images is as committed."""
    if not selection.snapshot.folder.has_checksums:
        raise BadValueError(
            f"{selection.snapshot.folder.location()} is a plain file with no checksums, so its pixels cannot be "
            "verified. store.copy(dest) or `imagestore migrate` makes a store that has them."
        )
    current, problems = selection.snapshot, Problems()
    folder, latest = current.folder, current.folder.manifest()
    _check_available(current, latest)
    intact: set[str] = set()
    index, rows, unindexed = _indexed_rows(selection, intact, problems)
    _check_other_index_files(folder, latest, intact, problems)
    for name in changed_metadata(folder, latest):
        harm = (
            "it cannot stand in for the manifest" if name == SPARE_MANIFEST else "other libraries may misread the store"
        )
        problems.add(f"{folder.location(name)} has changed, so {harm}. Any write makes it anew.")

    # Read afresh, since what is mapped says nothing of the files there now; and not through a map, where a
    # bad sector would kill the process.
    snapshot = Snapshot(folder.unmapped(), current.manifest, index, check_store=False)
    ids = Selection(snapshot).values("id", damaged_positions(snapshot, rows, problems))
    ids = np.sort(np.concatenate([ids, *unindexed])) if unindexed else ids
    _check_available(current, folder.manifest())
    if problems or len(ids):
        raise DamagedStoreError(problems.report(selection.location, ids), ids=ids)


def damaged_positions(snapshot: Snapshot, rows: Ints | None, problems: "Problems") -> Ints:
    """Those of `rows`, or of all, that have a damaged image in some field."""
    bad = [np.empty(0, np.int64)]
    with progress_bar("Verifying", len(Selection(snapshot, rows)) * len(snapshot.readers)) as bar:
        for field in snapshot.readers:
            images = Selection(snapshot, rows, field)
            unreadable = _unreadable_rows(snapshot, field, problems)
            for positions in images.iter_batches():
                is_lost = _overlaps_ranges(unreadable, images, positions)
                bad += [positions[is_lost], _find_damaged(images, positions[~is_lost], problems)]
                bar.update(len(positions))
    return np.unique(np.concatenate(bad))


@contextlib.contextmanager
def bad_sectors_as_damage() -> Iterator[None]:
    """Of all the reasons why a read can fail, only this one says something about the file."""
    try:
        yield
    except DiskError as error:
        if _is_bad_sector(error):
            raise DamagedStoreError(str(error)) from error
        raise


def _is_bad_sector(error: DiskError) -> bool:
    return getattr(error.__cause__, "errno", None) == errno.EIO


def _check_available(snapshot: Snapshot, latest: Manifest) -> None:
    """Refuse a snapshot that the store no longer holds, which would look like damage."""
    check_descends(snapshot.folder, latest, snapshot.ref)
    for name in snapshot.manifest.fields:
        check_field_kept(snapshot.folder, latest, snapshot.manifest, name)


class Problems(dict[str, None]):
    """What is wrong with files, each thing once."""

    def add(self, problem: object) -> None:
        self[str(problem)] = None

    def report(self, location: str, ids: Array) -> str:
        lines = [f"{location} is damaged.", *list(self)[:_MAX_LISTED]]
        if len(self) > _MAX_LISTED:
            lines.append(f"There are {len(self) - _MAX_LISTED} more such problems.")
        if len(ids):
            more = f" and {len(ids) - _MAX_LISTED} more" if len(ids) > _MAX_LISTED else ""
            lines.append(f"These ids are damaged: {ids[:_MAX_LISTED].tolist()}{more}.")
        lines.append("If you have no sound copy, `imagestore repair` keeps what is left.")
        return "\n".join(lines)


def open_checked_file(folder: Folder, entry: FileEntry, part: PartEntry) -> IndexFile:
    file = IndexFile.open(folder, entry)
    file.check()
    if entry.name != part.name:
        deltas.rows_of(file, part.count)
    return file


def _reopen_part(folder: Folder, old: Part, intact: set[str], problems: Problems) -> tuple[Part, set[str]]:
    """A part as it is on disk now, and the names of its damaged files."""
    damaged = set()

    def reopen(file: IndexFile) -> IndexFile:
        try:
            file = open_checked_file(folder, file.entry, old.entry)
        # It was merged or pruned since. If it is still needed, the check of the latest manifest says so.
        except MissingFileError:
            return IndexFile(file.entry, folder, file.data)
        except DamagedStoreError as error:
            problems.add(error)
            damaged.add(file.entry.name)
            return IndexFile(file.entry, folder)
        intact.add(file.entry.name)
        return file

    return old.map_files(reopen), damaged


def _indexed_rows(selection: Selection, intact: set[str], problems: Problems) -> tuple[Index, Ints | None, list[Ints]]:
    """The index as it is on disk now, the selection's rows in its intact parts, and the ids in the others."""
    old, parts, unindexed = selection.index, [], []
    rows = None if selection.positions is None else np.sort(selection.positions)
    for old_part, start in zip(old.parts, old.starts.tolist(), strict=False):
        part, damaged = _reopen_part(selection.snapshot.folder, old_part, intact, problems)
        parts.append(part)
        stop = start + len(part)
        edited = [name for name, chain in part.entry.updates.items() if any(delta.name in damaged for delta in chain)]
        for name in edited:
            if not is_internal(name):
                problems.add(
                    f"Only edits of the column {name!r} are lost with it. To do without them, give these rows new "
                    f"values, and prune: store.update(store.ids[{start}:{stop}], {{{name!r}: values}})"
                )
        knows_deletions = not any(delta.name in damaged for delta in part.entry.deleted)
        if knows_deletions and part.entry.name not in damaged and not any(map(is_internal, edited)):
            continue
        rows = np.arange(len(old), dtype=np.int64) if rows is None else rows
        inside = (rows >= start) & (rows < stop)
        if not knows_deletions or part.entry.name not in damaged:
            problems.add(f"Until it is mended, the {format_count(len(part))} that it is for cannot be checked.")
        elif part.entry.counted:
            unindexed.append(arrow.numbers(part.take("id", pa.int64(), part.stored_rows(rows[inside] - start))))
        else:
            problems.add(
                f"It has the only record of its ids. To keep the other rows: n = np.arange(len(store)); "
                f"store.where((n < {start}) | (n >= {stop})).copy(dest)"
            )
        rows = rows[~inside]
    return Index(old.schema, parts, len(old)), rows, unindexed


def _check_other_index_files(folder: Folder, latest: Manifest, intact: set[str], problems: Problems) -> None:
    while True:
        found = list(_index_problems(folder, latest, intact))
        # A writer may have merged or pruned a file since we read the manifest.
        tried = latest
        if found:
            latest = folder.manifest()
        if _index_files(tried) == _index_files(latest):
            break
    for problem in found:
        problems.add(problem)


def _index_files(manifest: Manifest) -> object:
    return manifest.index.parts, manifest.sources.parts, manifest.oldest_generation, manifest.tags


def _index_problems(folder: Folder, latest: Manifest, intact: set[str]) -> Iterator[str]:
    """Check the index files that are not yet among `intact`, and add to those."""

    def files_of(*parts: PartEntry) -> list[tuple[FileEntry, PartEntry]]:
        return [(file, part) for part in parts for file in (part.file, *part.deltas)]

    def check(file: FileEntry, part: PartEntry) -> None:
        if file.name not in intact:
            open_checked_file(folder, file, part)
            intact.add(file.name)

    for file, part in files_of(*latest.index.parts, *latest.sources.parts):
        try:
            check(file, part)
        except DamagedStoreError as error:
            yield str(error)
    current = {file.name for file in latest.index_files}

    def check_generation(generation: int) -> None:
        for file, part in files_of(*read_history(folder, latest, generation).index.parts):
            if file.name not in current:
                check(file, part)

    stamps = {segment.stamp for field in latest.fields.values() for segment in field.segments}
    for tag, generation in latest.tags.items():
        try:
            check_generation(generation)
            check_segments(folder, read_history(folder, latest, generation), stamps)
        except DamagedStoreError as error:
            yield f"{error} The version {tag!r} needs this file, and store.untag({tag!r}) gives that up."
    try:
        for generation in range(latest.oldest_generation, latest.generation):
            if generation not in latest.tags.values():
                check_generation(generation)
    except DamagedStoreError as error:
        yield f"{error} Only snapshots from before an edit need this file, and store.prune() gives those up."


def check_segments(folder: Folder, manifest: Manifest, skipped_stamps: Container[str]) -> None:
    """Raise `DamagedStoreError` if a segment is missing, short or foreign."""
    for name, field in by_folder(manifest.fields).items():
        for segment in field.segments:
            if segment.stamp not in skipped_stamps:
                check_segment_file(folder, f"{name}/{segment.name}", segment)


def changed_metadata(folder: Folder, latest: Manifest) -> Iterator[str]:
    """The damaged files among those that every write makes. They may lag or be missing, so each has its checksum."""
    salts = {
        name: latest.checksum_salt(name) for name in BACKENDS[latest.backend].metadata_names(by_folder(latest.fields))
    }
    for name, salt in (salts if folder.is_remote else salts | {SPARE_MANIFEST: ""}).items():
        with contextlib.suppress(MissingFileError):
            if not has_valid_checksum(folder.read(name), salt):
                yield name


def _unreadable_rows(snapshot: Snapshot, field: str, problems: Problems) -> Ints:
    """Check a field's segments, and return the start and stop of each run of rows without one, in a flat array."""
    folder, entry, edges = snapshot.folder, snapshot.manifest.fields[field], [0]
    for segment in entry.segments:
        name = f"{entry.folder or field}/{segment.name}"
        start = codec_for(entry).framing.constant_header_start(segment.stamp_offset)
        try:
            check_segment_file(folder, name, segment)
            if crc32c(folder.read_range(name, start, segment.offset - start)) != segment.header_crc:
                problems.add(
                    f"The header of {folder.location(name)} has changed. store.copy(dest) writes an intact one."
                )
        except DamagedStoreError as error:
            problems.add(error)
            continue
        stop = segment.start + segment.rows
        edges = [*edges[:-1], stop] if edges[-1] == segment.start else [*edges, segment.start, stop]
    return np.array(edges, np.int64)


def _overlaps_ranges(edges: Ints, images: Selection, positions: Ints) -> Array:
    """Whether each image has a row in one of the ranges, whose starts and stops alternate in `edges`."""
    places = images.places(positions)
    first = edges.searchsorted(places.rows, "right")
    last = edges.searchsorted(places.rows + images.reader.least_rows(places) - 1, "right")
    inside: Array = (first % 2 == 1) | (first != last)
    return inside


def _are_intact(images: Selection, positions: Ints, problems: Problems) -> Array:
    if not images.reader.codec.holds_files:
        return pixels_are_intact(images, positions, images.read(positions))
    stored = read_records(images, positions)
    for position in positions[stored.is_intact & ~stored.is_seek_index_intact]:
        problems.add(
            f"The seek index of id {images.id_of(position)!r} in the field {images.field!r} has changed, so its crops "
            "may be wrong. Its file is intact, and store.copy(dest) makes the seek index anew."
        )
    return stored.is_intact


def _find_damaged(images: Selection, positions: Ints, problems: Problems) -> Ints:
    try:
        return positions[~_are_intact(images, positions, problems)] if len(positions) else positions
    except DiskError as error:
        # Too many open files or a lost connection is no reason to tell anyone to delete an image.
        if not _is_bad_sector(error):
            raise
        problems.add(f"{error} If it was only unplugged, verify again.")
    except DamagedStoreError:
        pass
    if len(positions) == 1:
        return positions
    return np.concatenate(
        [_find_damaged(images, piece, problems) for piece in np.array_split(positions, _RETRY_PIECES)]
    )
