"""Finds rows of the index: those of given ids, and those that labels and annotations are joined to."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imagestore._index.table import Index
from imagestore._migrate.common import columns
from imagestore._migrate.common.types import IN_MEMORY, Array
from imagestore._migrate.find.sources import escape_path
from imagestore._migrate.label.name_variants import PATH


class RunImages(NamedTuple):
    """The images that a run's labels and annotations apply to: all those of its sources, whichever run took them."""

    sources: dict[str, str]  # This maps names to paths, in the order of the run.
    count_before: int  # The store had this many images when the run began.
    dry_run_columns: Sequence[dict[str, pa.Array]]  # A dry run would have appended these rows.

    @property
    def is_from_memory(self) -> bool:
        return IN_MEMORY in self.sources

    def table(self, index: Index | None) -> pa.Table:
        """The images as `images_of_sources` gives them. `index` is None if a dry run has no store."""
        # The Python objects of all runs share one name, so only their position tells this run's from the others.
        first = self.count_before if self.is_from_memory else 0
        parts = [] if index is None else [_naming_columns(index, first)]
        for part in self.dry_run_columns:
            parts.append({name: values for name, values in part.items() if _can_name(name, values.type)})
        return _rows_of_sources(_concat_tables(parts) if self.dry_run_columns else pa.table(parts[0]), self.sources)


def images_of_sources(index: Index, sources: dict[str, str]) -> pa.Table:
    """The images of `sources`, which maps names to paths, with `PATH` and the columns that could name them."""
    return _rows_of_sources(pa.table(_naming_columns(index, 0)), sources)


def positions_of(index: Index, ids: Array | pa.Array) -> Array:
    if not index.has_string_ids:
        return index.find(np.asarray(ids))
    return index.find(ids if isinstance(ids, pa.Array) else pa.array(ids.tolist(), pa.large_string()))


def column_or_nulls(index: Index, name: str, positions: Array) -> pa.Array:
    return index.column(name, positions) if name in index.types else pa.nulls(len(positions))


def _can_name(column: str, kind: pa.DataType) -> bool:
    return bool(column == "key" or columns.is_text(kind) or pa.types.is_integer(kind))


def _naming_columns(index: Index, first: int) -> dict[str, pa.Array]:
    """The columns that a table of labels could name an image by, from the position `first` on."""
    positions = np.arange(first, len(index), dtype=np.int64)
    return {
        field.name: index.column(field.name, positions) for field in index.schema if _can_name(field.name, field.type)
    }


def _concat_tables(parts: list[dict[str, pa.Array]]) -> pa.Table:
    names = dict.fromkeys(name for part in parts for name in part if name != "id")
    blanks = [pa.nulls(len(part.get("source", ()))) for part in parts]
    return pa.table(
        {n: columns.concat_columns([p.get(n, blank) for p, blank in zip(parts, blanks, strict=True)]) for n in names}
    )


def _rows_of_sources(images: pa.Table, sources: dict[str, str]) -> pa.Table:
    """The rows of the sources with their paths, in the order of the sources, whichever run migrated each."""
    rank = pc.index_in(images["source"].cast(pa.large_string()), value_set=pa.array(list(sources), pa.large_string()))
    paths = pa.array(map(escape_path, sources.values()), pa.large_string())
    return images.append_column(PATH, paths.take(rank)).take(pc.sort_indices(rank)[: len(rank) - rank.null_count])
