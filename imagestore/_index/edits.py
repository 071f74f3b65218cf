"""Making a new `Index` from an old one. Files that do not change are shared."""

from collections.abc import Callable, Mapping
from itertools import repeat

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from imagestore._base.arrays import Array, Ints
from imagestore._base.errors import BadTypeError
from imagestore._format.internal import field_columns, internal_type, is_internal
from imagestore._index import arrow, deltas
from imagestore._index.ids import Ids, to_arrow
from imagestore._index.part import Part, first_rows_of
from imagestore._index.table import NOT_FOUND, Index
from imagestore._index.types import cast_lossless, check_lists, is_supported_type, least_row_bytes, widen

Columns = dict[str, pa.Array]

# A merge holds a whole part in memory and writes it again, so parts stop growing here.
LARGEST_PART_ROWS = 1 << 20
LARGEST_PART_BYTES = 64 << 20
LARGEST_SOURCES_BYTES = 4 << 20  # No crop reads the sources table, and small parts save a migration memory.
BYTES_PER_FILE = 32 << 10  # A further file costs about as much as writing this many bytes does.


def unify_schema(schema: pa.Schema, columns: Columns) -> tuple[pa.Schema, Columns]:
    """`schema` with any new columns added and its types widened, and `columns` cast to those types."""
    types, columns = _types_of(schema), dict(columns)
    for name, values in columns.items():
        if is_internal(name):
            continue
        types[name] = widen(types.get(name, pa.null()), values.type)
        try:
            if not is_supported_type(types[name]):
                raise ValueError(f"its type would be {types[name]}")
            columns[name] = cast_lossless(name, values, types[name])
            check_lists(columns[name])
        except BadTypeError:
            raise
        except ValueError as error:
            raise BadTypeError(f"Column {name!r} cannot be stored: {error}.") from None
    return pa.schema(types), columns


def _types_of(schema: pa.Schema) -> dict[str, pa.DataType]:
    return dict(zip(schema.names, schema.types, strict=True))


def append_rows(index: Index, columns: Columns, largest_bytes: int | None = None) -> Index:
    """`index` with more rows. Each part ends up twice the length of the next, so that there are few."""
    schema, columns = unify_schema(index.schema, columns)
    parts, count, types = list(index.parts), len(columns["id"]), _types_of(schema)
    size = sum(values.nbytes for values in columns.values())
    merging = [columns]
    while parts and len(parts[-1]) < 2 * count:
        count, size = count + len(parts[-1]), size + parts[-1].rewritten_size(types)
        if count > LARGEST_PART_ROWS or size > (largest_bytes or LARGEST_PART_BYTES):
            break
        part = parts.pop()
        merging.insert(0, part.columns(types))
        if merging[0].keys() - types.keys() != columns.keys() - types.keys():
            raise part.file.damaged("its fields are not those that the manifest lists")
    if count:
        parts.append(Part.from_columns(_concatenate(types, merging)))
    return Index(schema, parts)


def _concatenate(types: Mapping[str, pa.DataType], pieces: list[Columns]) -> Columns:
    joined = {}
    for name in dict.fromkeys(name for piece in pieces for name in piece):
        data_type = internal_type(name) if is_internal(name) else types[name]
        arrays = [piece[name] if name in piece else pa.nulls(len(piece["id"]), data_type) for piece in pieces]
        joined[name] = pa.concat_arrays(arrays)
    return joined


def update_rows(index: Index, positions: Ints, columns: Columns, *, avoid_deltas: bool = False) -> Index:
    """`index` with new values at `positions`. A new column is missing in the other rows.

    With `avoid_deltas`, a part that has none is written anew whatever that costs, and so stays open to every release.
    """
    schema, columns = unify_schema(index.schema, columns)
    columns.pop("id", None)
    parts, types = list(index.parts), _types_of(schema)
    for number, which, rows in index.by_part(positions):
        part, order = parts[number], np.argsort(rows)
        chosen = arrow.from_numbers(np.arange(len(positions), dtype=np.int64)[which][order])
        updates, cost = dict(part.updates), 0
        for name, values in columns.items():
            delta = deltas.new_delta(rows[order], {name: values.take(chosen)})
            # Deltas that are replaced whole are not read, so damaged ones can be replaced.
            chain = updates.get(name, ()) if len(rows) < len(part) else ()
            updates[name] = deltas.extend(chain, delta, len(part.file), pa.field(name, values.type))
            cost += delta.entry.size + BYTES_PER_FILE
        edited = Part(part.entry, part.file, part.deleted, updates)
        must_rewrite = avoid_deltas and not part.entry.is_edited
        parts[number] = _rewrite(edited, types) if must_rewrite else _rewrite_if_cheap(edited, types, cost)
    return Index(schema, parts)


def set_source_rows(sources: Index, names: Ids, columns: Columns) -> Index:
    """The table of sources with these values, in the rows that it has for `names` and in new rows for the rest."""
    positions = sources.find(names)
    is_recorded = positions != NOT_FOUND

    def rows_where(mask: Array) -> Columns:
        chosen = arrow.from_numbers(np.flatnonzero(mask))
        return {name: column.take(chosen) for name, column in {"id": to_arrow(names), **columns}.items()}

    if is_recorded.any():
        sources = update_rows(sources, positions[is_recorded], rows_where(is_recorded), avoid_deltas=True)
    if not is_recorded.all():
        sources = append_rows(sources, rows_where(~is_recorded), LARGEST_SOURCES_BYTES)
    return sources


def delete_rows(index: Index, positions: Ints) -> Index:
    """`index` without the rows at `positions`."""
    parts: list[Part | None] = list(index.parts)
    for number, _, rows in index.by_part(np.unique(positions)):
        part = index.parts[number]
        if len(rows) == len(part):  # A part that is deleted whole is not read, so a damaged one can be deleted.
            parts[number] = None
            continue
        delta = deltas.new_delta(rows, {})
        edited = Part(part.entry, part.file, deltas.extend(part.deleted, delta, len(part.file)), part.updates)
        is_mostly_deleted = 2 * len(edited) <= len(part.file)
        cost = LARGEST_PART_BYTES if is_mostly_deleted else delta.entry.size + BYTES_PER_FILE
        parts[number] = _rewrite_if_cheap(edited, index.types, cost)
    return Index(index.schema, filter(None, parts))


def _rewrite(part: Part, types: Mapping[str, pa.DataType]) -> Part:
    return Part.from_columns(part.columns(types))


def _rewrite_if_cheap(part: Part, types: Mapping[str, pa.DataType], cost: int) -> Part:
    """The part as one file, if that takes little more than the `cost` in bytes of the deltas just added to it."""
    return _rewrite(part, types) if part.rewritten_size(types) <= min(2 * cost, LARGEST_PART_BYTES) else part


def rewrite_parts(index: Index, change: Callable[[Columns], Columns]) -> Index:
    """`index` with the columns that `change` gives in return for each part's."""
    all_columns = (part.columns(index.types) for part in index.parts)
    return Index(index.schema, [Part.from_columns(columns | change(columns)) for columns in all_columns])


def cast_column(index: Index, name: str, data_type: pa.DataType) -> Index:
    """`index` with a column in another type, which must hold all its values."""
    parts = rewrite_parts(index, lambda old: {name: old[name].cast(data_type)} if name in old else {}).parts
    return Index(pa.schema(index.types | {name: data_type}), parts)


def rename_columns(index: Index, names: Mapping[str, str | None]) -> Index:
    """`index` with some columns under new names, or dropped for None. No file is read or written."""
    types = {new: data_type for name, data_type in index.types.items() if (new := names.get(name, name))}
    parts = []
    for part in index.parts:
        moved = {in_file: new for name, new in names.items() if (in_file := part.name_in_file(name))}
        renamed = {in_file: new for in_file, new in (part.entry.renamed | moved).items() if in_file != new}
        updates = {new: chain for name, chain in part.updates.items() if (new := names.get(name, name))}
        parts.append(Part(replace(part.entry, renamed=renamed), part.file, part.deleted, updates))
    return Index(pa.schema(types), parts)


def add_field_columns(index: Index, columns: Columns) -> Index:
    """`index` with a new field's columns, which have a value for every row."""
    parts = []
    for part, start in zip(index.parts, index.starts.tolist(), strict=False):
        rows = np.arange(len(part.file), dtype=np.int64)
        # Such a column has no missing values, so a deleted row repeats a live one.
        chosen = arrow.from_numbers(start + part.stored_rows().searchsorted(rows).clip(max=len(part) - 1))
        stored = {name: values.take(chosen) for name, values in columns.items()}
        chains = {name: (deltas.new_delta(rows, {name: values}),) for name, values in stored.items()}
        entry = replace(part.entry, first_rows=part.entry.first_rows | first_rows_of(stored))
        cost = sum(delta.entry.size + BYTES_PER_FILE for (delta,) in chains.values())
        parts.append(_rewrite_if_cheap(Part(entry, part.file, part.deleted, part.updates | chains), index.types, cost))
    return Index(index.schema, parts)


def rename_fields(index: Index, names: Mapping[str, str | None]) -> Index:
    """`index` with some fields' columns under their new names, or dropped for None. No file is read or written."""
    columns: dict[str, str | None] = {}
    for old, new in names.items():
        columns |= zip(field_columns(old), field_columns(new) if new else repeat(None), strict=False)
    parts = []
    for part in rename_columns(index, columns).parts:
        first_rows = {new: first for name, first in part.entry.first_rows.items() if (new := names.get(name, name))}
        parts.append(Part(replace(part.entry, first_rows=first_rows), part.file, part.deleted, part.updates))
    return Index(index.schema, parts)


def apply_renames(index: Index, number: int) -> Index:
    """`index` with one part written anew under the present names, if it is small or is mostly dropped columns."""
    parts = list(index.parts)
    if (part := parts[number]).entry.renamed:
        dropped = [data_type for name, data_type in part.file.types.items() if not part.entry.renamed.get(name, name)]
        freed = sum(map(least_row_bytes, dropped)) * len(part.file)
        parts[number] = _rewrite_if_cheap(part, index.types, freed + BYTES_PER_FILE)
    return Index(index.schema, parts)
