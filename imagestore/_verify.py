"""Checking a store's files against the checksums that were committed with them."""

from collections.abc import Iterator

import google_crc32c
import numpy as np

from imagestore._arrays import Array, Ints
from imagestore._errors import BadValueError, DamagedStoreError, ImageStoreError
from imagestore._folder import read_range
from imagestore._foreign import ForeignFile
from imagestore._index.part import Part, crc_column
from imagestore._progress import progress
from imagestore._read.segments import check_file
from imagestore._selection import Selection
from imagestore._snapshot import Snapshot
from imagestore._write.pixels import checksums

_NAMED = 20


def read_checked(selection: Selection, positions: Ints) -> Array | list[Array]:
    """Whole images, checked. Copying them unchecked would give damaged pixels a fresh checksum."""
    images = selection.read(positions)
    if isinstance(selection.snapshot.folder, ForeignFile):
        return images
    if len(bad := _mismatched(selection, positions, images)):
        raise DamagedStoreError(
            f"The image with id {selection.id_of(bad[0])!r} in {selection.where} is damaged. store.verify() "
            "names all such ids: delete those, and the rest can be copied."
        )
    return images


def _mismatched(selection: Selection, positions: Ints, images: Array | list[Array]) -> Ints:
    bad: Ints = positions[checksums(images) != selection.index.numbers(crc_column(selection.field), positions)]
    return bad


def _damaged(selection: Selection, positions: Ints) -> Ints:
    try:
        return _mismatched(selection, positions, selection.read(positions))
    except DamagedStoreError:
        if len(positions) == 1:
            return positions
    return np.concatenate([_damaged(selection, half) for half in np.array_split(positions, 2)])


def _damaged_files(snapshot: Snapshot) -> Iterator[str]:
    folder, manifest = snapshot.folder, snapshot.manifest
    for name, field in manifest.fields.items():
        for segment in field.segments:
            file = f"{name}/{segment.name}"
            start = segment.stamp_offset if field.compression else 0
            try:
                check_file(folder, file, segment)
                if google_crc32c.value(read_range(folder, file, start, segment.offset - start)) != segment.header_crc:
                    yield f"The header of {folder.where(file)} has changed. store.copy(dest) writes a sound one."
            except ImageStoreError as error:
                yield str(error)


def verify(selection: Selection) -> None:
    """Raise `DamagedStoreError` unless every file and each of the selection's images is as committed."""
    if isinstance(selection.snapshot.folder, ForeignFile):
        raise BadValueError(
            f"{selection.snapshot.folder.where()} is a plain file with no checksums, so its pixels cannot be "
            "verified. store.copy(dest) or `imagestore migrate` makes a store that has them."
        )
    # Opened afresh: what is already mapped and checked says nothing about the files there now.
    snapshot = Snapshot.open(selection.snapshot.folder, pin=selection.snapshot.pin)
    parts = [Part.open(snapshot.folder, entry) for entry in snapshot.manifest.sources.parts]
    for part in (*snapshot.index.parts, *parts):
        part.columns()
    problems, bad = list(_damaged_files(snapshot)), [np.empty(0, np.int64)]
    with progress("Verifying", len(selection) * len(snapshot.readers)) as bar:
        for field in snapshot.readers:
            images = Selection(snapshot, selection.positions, field)
            for positions in images.steps():
                bad.append(_damaged(images, positions))
                bar.update(len(positions))
    snapshot.unmap_pixels()
    ids = selection.values("id", np.unique(np.concatenate(bad)))
    if len(ids):
        more = f" and {len(ids) - _NAMED} more" if len(ids) > _NAMED else ""
        problems.append(
            f"These ids are damaged: {ids[:_NAMED].tolist()}{more}. To keep the rest, delete the error's "
            "`ids` and copy the store."
        )
    if problems:
        raise DamagedStoreError("\n".join([f"{selection.where} is damaged.", *problems]), ids=ids)
