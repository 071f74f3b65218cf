"""The images that a store holds for each source, to be held against what the source gives now."""

from functools import cached_property

import numpy as np

from imagestore._migrate.limits import STREAMED_BYTES
from imagestore._migrate.model import Array
from imagestore._migrate.record import Record
from imagestore._store import ImageStore


class StoredImages:
    def __init__(self, store: ImageStore, record: Record) -> None:
        self._store, self._record = store, record

    @cached_property
    def _grouped(self) -> tuple[Array, Array]:
        """The store's ids ordered by source, and where each source's start."""
        index = self._store.index
        if "source" not in index.column_names:
            return self._store.ids[:0], np.zeros(len(self._record) + 1, np.intp)
        owners = self._record.positions_of(index["source"].combine_chunks())
        order = np.argsort(owners, kind="stable")
        return self._store.ids[order], owners[order].searchsorted(np.arange(len(self._record) + 1))

    def ids_of(self, position: int) -> Array:
        """In the order in which the source gave the images."""
        ids, starts = self._grouped
        return ids[starts[position] : starts[position + 1]]

    def differing(self, ids: Array, images: Array | list[Array]) -> list[int | str]:
        """Those ids whose pixels are not bit for bit these images'."""
        found = []
        step = max(1, STREAMED_BYTES // images[0].nbytes)
        for start in range(0, len(ids), step):
            some = ids[start : start + step]
            for id_, stored, image in zip(some.tolist(), self._store.read(some), images[start:], strict=False):
                is_alike = stored.shape == image.shape and stored.dtype == image.dtype.newbyteorder("=")
                if not is_alike or stored.tobytes() != image.astype(stored.dtype, copy=False).tobytes():
                    found.append(id_)
        return found
