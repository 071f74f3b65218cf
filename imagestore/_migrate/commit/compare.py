"""Compares the images and the values that a source gives now with those in the store."""

import numpy as np
import pyarrow as pa

from imagestore._codecs.decoding import decode_file
from imagestore._codecs.encoded import EncodedCodec
from imagestore._format.compression import is_lossy
from imagestore._index.table import Index
from imagestore._migrate.commit.columns import overflow_columns
from imagestore._migrate.common import columns
from imagestore._migrate.common.limits import STREAMED_BYTES
from imagestore._migrate.common.types import Array, DecodedBatch, KeptFile, Pixels
from imagestore._store import ImageStore, selection_of


def differing_ids(store: ImageStore, ids: Array, batch: DecodedBatch) -> list[int | str]:
    """The ids whose stored pixels or files, in any field of the batch, are not bit for bit equal to the batch's."""
    found = _differing_ids(store, ids, batch)
    for name, images in batch.fields.items():
        found += _differing_ids(store.field(name), ids, images)
    return list(dict.fromkeys(found))


def _differing_ids(store: ImageStore, ids: Array, batch: DecodedBatch) -> list[int | str]:
    images, selection = batch.arrays, selection_of(store)
    compression = selection.entry.compression
    found = []
    images_per_read = max(1, STREAMED_BYTES // images[0].nbytes)
    for start in range(0, len(ids), images_per_read):
        part = ids[start : start + images_per_read]
        stored_images = store.encoded(part).to_pylist() if batch.holds_files else store.read(part)
        for id_, stored, image in zip(part.tolist(), stored_images, images[start:], strict=False):
            if isinstance(image, KeptFile):
                # Another version of zlib may make another PNG file of the same pixels.
                is_same = stored == image.file.data or (not image.is_original and _has_pixels(store[id_], image, None))
            else:
                is_same = _has_pixels(stored, image, compression)
            if not is_same:
                found.append(id_)
    return found


def _has_pixels(stored: Array, image: Pixels, compression: str | None) -> bool:
    """Whether `stored` is what a field of this compression makes of the image."""
    if stored.shape != image.shape or stored.dtype != image.dtype.newbyteorder("="):
        return False
    if isinstance(image, KeptFile):
        image = decode_file(image.file, stored.shape[2:], stored.dtype)
    elif compression and is_lossy(compression):
        file = EncodedCodec(compression=compression).encode_file(np.ascontiguousarray(image))
        image = decode_file(file, stored.shape[2:], stored.dtype)
    return stored.tobytes() == image.astype(stored.dtype, copy=False).tobytes()


def homes_of(name: str) -> tuple[str, ...]:
    """The columns that may hold a source's text, its own first. A class folder's name is in `label` or in `folder`."""
    return {"label": ("label", "folder"), "folder": ("folder", "label")}.get(name, (name,))


def differing_rows(index: Index, positions: Array, name: str, values: pa.Array) -> list[int]:
    """The rows of `values` that the images at these positions do not have in the column `name`."""
    names = [other for home in homes_of(name) for other in overflow_columns(home, index.names)]
    candidates = [index.column(other, positions) for other in names]
    plain = columns.unwrap(values)
    plain = plain.cast(pa.large_string()) if columns.is_text(plain.type) else plain
    if any(candidate.equals(plain) for candidate in candidates):
        return []
    own_count = len(overflow_columns(name, index.names))
    rows = zip(values.to_pylist(), *(candidate.to_pylist() for candidate in candidates), strict=True)
    return [
        row
        for row, (value, *stored) in enumerate(rows)
        if not _matches_any(value, stored if isinstance(value, str) else stored[:own_count])
    ]


def _matches_any(value: object, stored: list[object]) -> bool:
    """Whether one of `stored` is this value, in any form that `concat_columns` and `try_cast` may have given it."""
    if columns.is_missing(value):
        return all(other is None or columns.text_of(other) == "NaN" for other in stored)
    if isinstance(value, list) and len(value) == 1 and _matches_any(value[0], stored):
        return True
    if isinstance(value, bytes) and any(isinstance(other, bytes) for other in stored):
        return value in stored
    texts = {columns.text_of(value)}
    if isinstance(value, int | float) and value % 1 == 0:
        texts |= {str(int(value)), f"{int(value)}.0"}
    return any(other == value or (other is not None and columns.text_of(other) in texts) for other in stored)
