"""Reading whole images, as pixels or as files, and checking them against their checksums."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from imagestore._base.arrays import Array, Bytes, Ints
from imagestore._base.checksum import crc32c
from imagestore._base.errors import BadValueError, DamagedStoreError
from imagestore._codecs.base import pixel_checksums
from imagestore._codecs.decoding import BadFileError, decode_file
from imagestore._codecs.records import ImageFile, header_checksums, unpack_record
from imagestore._codecs.seek_index import make_seek_index
from imagestore._format.compression import holds_files
from imagestore._format.internal import crc_column
from imagestore._native.threads import parallel_map
from imagestore._read.selection import Selection


class StoredFiles(NamedTuple):
    """Whole records, and which of their parts are as they were written."""

    headers: Array
    seek_indexes: list[Bytes]
    files: list[Bytes]
    is_intact: Array  # This covers the file and the header.
    is_seek_index_intact: Array


def read_checked(selection: Selection, positions: Ints) -> Array | list[Array]:
    """Whole images, checked. Copying them unchecked would give damaged pixels a fresh checksum."""
    if selection.reader.codec.holds_files and len(positions):
        return _read_checked_files(selection, positions)
    images = selection.read(positions)
    if selection.snapshot.folder.has_checksums:
        _require_intact(selection, positions, pixels_are_intact(selection, positions, images))
    return images


def _read_checked_files(selection: Selection, positions: Ints) -> Array | list[Array]:
    """Whole images, decoded from the very bytes that were checked."""
    geometry = selection.reader.geometry
    files = read_image_files(selection, positions, needs_seek_indexes=False)
    try:
        images = parallel_map(partial(decode_file, channels=geometry.channels, dtype=geometry.dtype), files)
    except BadFileError as error:
        raise DamagedStoreError(f"An image of {selection.location} {error.problem}") from None
    is_one_size = len({image.shape for image in images}) == 1
    return np.stack(images) if is_one_size else [np.array(image, order="C") for image in images]


def read_files(selection: Selection, positions: Ints) -> pa.LargeBinaryArray:
    """See `ImageStore.encoded`."""
    if not holds_files(selection.entry.compression):
        raise BadValueError(
            f"The field {selection.field!r} of {selection.location} holds pixels, not files.",
            "Use read(ids), or copy it with compression='png'.",
        )
    if not len(positions):
        return pa.nulls(0, pa.large_binary())
    records = selection.reader.locate_records(selection.places(positions))
    data, edges = selection.reader.read_ranges(records.segment, records.file_offset, records.file_length)
    _require_intact(selection, positions, _match_index(selection, positions, _checksums(np.split(data, edges[1:-1]))))
    return pa.Array.from_buffers(pa.large_binary(), len(positions), [None, pa.py_buffer(edges), pa.py_buffer(data)])


def read_image_files(selection: Selection, positions: Ints, *, needs_seek_indexes: bool = True) -> list[ImageFile]:
    """Checked files with all that their records say. A damaged or missing seek index is made anew if it can be."""
    stored = read_records(selection, positions)
    _require_intact(selection, positions, stored.is_intact)
    files = []
    for number, header in enumerate(stored.headers):
        file = unpack_record(header, stored.files[number].tobytes())
        seek_index = stored.seek_indexes[number].tobytes() if stored.is_seek_index_intact[number] else b""
        if needs_seek_indexes and not seek_index:
            seek_index = make_seek_index(file.data, file.orientation)
        files.append(file._replace(seek_index=seek_index))
    return files


def read_records(selection: Selection, positions: Ints) -> StoredFiles:
    """All that the records of these images hold. There must be at least one."""
    records = selection.reader.locate_records(selection.places(positions))
    lengths = records.seek_length + records.file_length
    data, edges = selection.reader.read_ranges(records.segment, records.seek_offset, lengths)
    pieces = np.split(data, np.stack([edges[:-1] + records.seek_length, edges[1:]], axis=1).reshape(-1)[:-1])
    headers, seek_indexes, files = records.header, pieces[::2], pieces[1::2]
    has_intact_header = header_checksums(headers) == headers["header_crc"]
    return StoredFiles(
        headers=headers,
        seek_indexes=seek_indexes,
        files=files,
        is_intact=_match_index(selection, positions, _checksums(files)) & has_intact_header,
        is_seek_index_intact=_checksums(seek_indexes) == headers["seek_crc"],
    )


def _require_intact(selection: Selection, positions: Ints, is_intact: Array) -> None:
    """Refuse to hand on damaged images, which a new store would give fresh checksums."""
    if not is_intact.all():
        raise DamagedStoreError(
            f"The image with id {selection.id_of(positions[~is_intact][0])!r} in {selection.location} is damaged. "
            "store.verify() names all such ids: delete those, and the rest can be copied."
        )


def pixels_are_intact(selection: Selection, positions: Ints, images: Array | list[Array]) -> Array:
    """Whether each of these whole images has the checksum that was committed with it."""
    return _match_index(selection, positions, pixel_checksums(images))


def _match_index(selection: Selection, positions: Ints, checksums: Array) -> Array:
    matches: Array = checksums == selection.index.numbers(crc_column(selection.field), positions)
    return matches


def _checksums(pieces: list[Bytes]) -> Array:
    return np.fromiter(map(crc32c, pieces), np.uint32, len(pieces))
