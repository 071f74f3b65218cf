"""Finds the images that a store holds for each source, and compares them with what the source gives now."""

import json
import os
import posixpath
from enum import Enum
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imagestore._index.table import NOT_FOUND, Index
from imagestore._migrate.commit.columns import BYTES_AS_TEXT_LOSS
from imagestore._migrate.commit.compare import differing_rows, homes_of
from imagestore._migrate.commit.rows import column_or_nulls, positions_of
from imagestore._migrate.common import columns
from imagestore._migrate.common.folder_rule import is_from_folders, member_folders
from imagestore._migrate.common.types import Array, DecodedBatch
from imagestore._migrate.find.fingerprint import checksum_of
from imagestore._migrate.find.source_table import SourceStatus, SourceTable
from imagestore._migrate.find.sources import escape_path
from imagestore._read.snapshot import Snapshot, read_history
from imagestore._store import ImageStore, selection_of

_FOLDER_COLUMNS = ("label", "folder", "split")


class Difference(Enum):
    """Why the store does not have a source's values in a column. Each value is a line for the report."""

    REPLACED = "its values of {!r}, where the store has been given others since"
    BYTES_AS_TEXT = BYTES_AS_TEXT_LOSS
    UNWRAPPED = "its lists of one item in the column {!r}, which the store has as that item"
    FOLDER_NOT_NAMED = "the {} that the folders give, since migrate was given a folder inside them"
    FOLDER_NOT_STORED = "the {} that the folders give"
    OVERLOOKED = "its values of {!r}, which the store lacks (a new store would have them)"
    UNEXPLAINED = "its values of {!r}"


class MigratedImages:
    def __init__(self, store: ImageStore, source_table: SourceTable) -> None:
        self.store, self._source_table = store, source_table
        self._snapshot = selection_of(store).snapshot
        # A cache of a bound method would be a reference cycle, which keeps the store's files mapped.
        self._index_of = lru_cache(maxsize=16)(partial(_open_index, self._snapshot))

    @cached_property
    def _ids_by_source(self) -> tuple[Array, Array]:
        """The store's ids ordered by source, and where each source's start."""
        index = self.store.index
        if "source" not in index.column_names:
            return self.store.ids[:0], np.zeros(len(self._source_table) + 1, np.intp)
        source_positions = self._source_table.positions_of(index["source"].combine_chunks())
        order = np.argsort(source_positions, kind="stable")
        return self.store.ids[order], source_positions[order].searchsorted(np.arange(len(self._source_table) + 1))

    def ids_of(self, position: int) -> Array:
        """The ids from the source at this position in the table of sources, in the order that it gave them."""
        ids, starts = self._ids_by_source
        return ids[starts[position] : starts[position + 1]]

    def column_differences(self, status: SourceStatus, ids: Array, batch: DecodedBatch) -> dict[str, Difference]:
        """The batch's columns, `key` among them, whose values the store does not have for these ids, and why."""
        index = self._snapshot.index
        positions = positions_of(index, ids)
        found = {}
        for name, column in {"key": batch.keys, **batch.columns}.items():
            values = columns.concat_columns([column])
            if rows := differing_rows(index, positions, name, values):
                if status.has_changed:
                    found[name] = Difference.UNEXPLAINED
                elif self._was_replaced(status, ids[rows], name, values.take(rows)):
                    found[name] = Difference.REPLACED
                elif _were_unwrapped(index, positions[rows], name, values.take(rows)):
                    found[name] = Difference.UNWRAPPED
                elif name in _FOLDER_COLUMNS and _fits_path(status, index, positions[rows], name, values.take(rows)):
                    # The migration may have been given a higher or a lower folder than this comparison.
                    if _lacks_values(index, positions[rows], name):
                        found[name] = (
                            Difference.FOLDER_NOT_NAMED if _has_new_folder(status) else Difference.FOLDER_NOT_STORED
                        )
                elif why := _explain_by_release(status, index, positions[rows], name, values.take(rows)):
                    found[name] = why
            elif columns.is_binary(values.type) and columns.is_text(index.types.get(name, pa.null())):
                found[name] = Difference.BYTES_AS_TEXT
        return found

    def _was_replaced(self, status: SourceStatus, ids: Array, name: str, values: pa.Array) -> bool:
        """Whether the store once had these very values, which an update has replaced."""
        manifest = self._snapshot.manifest
        for generation in range(manifest.oldest_generation, manifest.generation):
            index = self._index_of(generation)
            positions = positions_of(index, ids)
            rows = np.flatnonzero(positions != NOT_FOUND)
            if len(rows):
                still_differing = rows[differing_rows(index, positions[rows], name, values.take(rows))]
                rest = np.union1d(still_differing, np.flatnonzero(positions == NOT_FOUND))
                if not len(rest):
                    return True
                ids, values = ids[rest], values.take(rest)
        # Once the history is pruned, all that can be shown is that the values cannot have changed in the source.
        return manifest.oldest_generation > 0 and _is_in_place(status) and self._are_label_files_unchanged(status)

    def _are_label_files_unchanged(self, status: SourceStatus) -> bool:
        assert status.entry is not None
        for name in status.entry.labels_from.splitlines():
            path = os.path.join(os.path.dirname(status.source.path), name)
            if os.path.isfile(path):  # Otherwise it is a member of the source itself.
                stored_name = posixpath.join(posixpath.dirname(status.entry.name), name)
                (position,) = self._source_table.positions_of(pa.array([stored_name]))
                if position == NOT_FOUND:
                    return False
                (entry,) = self._source_table.entries(np.array([position]))
                if entry.checksum != checksum_of(status.source._replace(path=path, size=os.path.getsize(path))):
                    return False
        return True


def _open_index(snapshot: Snapshot, generation: int) -> Index:
    return Index.open(snapshot.folder, read_history(snapshot.folder, snapshot.manifest, generation).index)


def _were_unwrapped(index: Index, positions: Array, name: str, values: pa.Array) -> bool:
    """Whether the values are lists such as "[4]", and the store has their items, as release 0.1 left them."""
    if not columns.is_text(values.type) or not pc.all(pc.match_substring_regex(values, r"^\[[^,]+\]$")).as_py():
        return False
    return not differing_rows(index, positions, name, pc.utf8_slice_codeunits(values, 1, -1))


def _explain_by_release(
    status: SourceStatus, index: Index, positions: Array, name: str, values: pa.Array
) -> Difference | None:
    """Release 0.1 found fewer columns in some files, and wrote sets in any order. The latter is no difference."""
    assert status.entry is not None
    if status.entry.excepted is not None:
        return Difference.UNEXPLAINED
    stored = column_or_nulls(index, name, positions)
    if stored.null_count == len(stored):
        return Difference.OVERLOOKED
    return None if all(map(_differ_only_in_order, stored.to_pylist(), values.to_pylist())) else Difference.UNEXPLAINED


def _differ_only_in_order(first: Any, second: Any) -> bool:
    try:
        return _with_sorted_lists(json.loads(first)) == _with_sorted_lists(json.loads(second))
    except (TypeError, ValueError):  # One of them is not JSON text.
        return False


def _with_sorted_lists(value: object) -> object:
    if isinstance(value, dict):
        return {key: _with_sorted_lists(item) for key, item in value.items()}
    return sorted(map(_with_sorted_lists, value), key=repr) if isinstance(value, list) else value


def _has_new_folder(status: SourceStatus) -> bool:
    """Whether the source now has more folders above it than the store's name for it has."""
    assert status.entry is not None
    return len(status.source.folders) > status.entry.name.count("/")


def _is_in_place(status: SourceStatus) -> bool:
    """Whether the file is in the folders that it was migrated from, though the whole tree may have been moved."""
    assert status.entry is not None
    path, name = escape_path(status.source.path), status.entry.name
    return path == status.entry.path or (not _has_new_folder(status) and path.replace(os.sep, "/").endswith(f"/{name}"))


def _fits_path(status: SourceStatus, index: Index, positions: Array, name: str, values: pa.Array) -> bool:
    """Whether the file has not moved, and its values and the store's are missing or name folders above the images."""
    assert status.entry is not None
    if status.entry.labels_from or not _is_in_place(status):
        return False
    above = tuple(escape_path(status.source.path).split(os.sep)[:-1])
    keys, stored = (column_or_nulls(index, each, positions).to_pylist() for each in ("key", name))
    return all(
        value is None or (isinstance(value, str) and is_from_folders(value, above + member_folders(str(key))))
        for key, *pair in zip(keys, stored, values.to_pylist(), strict=True)
        for value in pair
    )


def _lacks_values(index: Index, positions: Array, name: str) -> bool:
    """Whether any of these images has no value for the column `name`."""
    is_missing = [np.asarray(column_or_nulls(index, home, positions).is_null()) for home in homes_of(name)]
    return bool(np.logical_and.reduce(is_missing).any())
