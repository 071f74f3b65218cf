"""Writes the box column, compares it with annotations, and records which annotations a store was given."""

import json
import os
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imagestore._base.errors import BadTypeError, BadValueError, SourceError
from imagestore._base.text import format_count
from imagestore._index import lists
from imagestore._index.boxes import box_members, box_type, is_box_type
from imagestore._index.table import Index
from imagestore._migrate.annotations.boxes import BoxColumn
from imagestore._migrate.annotations.table import BOX_COLUMN
from imagestore._migrate.commit.rows import positions_of
from imagestore._migrate.commit.target import Target
from imagestore._migrate.common import columns
from imagestore._migrate.common.types import Array, Findings
from imagestore._store import selection_of, transaction_on
from imagestore._write.transaction import Transaction

_RECORD = "annotations:"  # In the manifest's `migration`, the locations follow this as a JSON list.


class AnnotationRecord(NamedTuple):
    """What a store remembers of one use of --annotations. The names of its fields are written into stores."""

    arguments: list[str]
    locations: list[str]
    encoding: str | None
    folder: str  # The sources of the runs that were given these arguments all lie under this.


def annotation_records(migration: dict[str, str]) -> list[AnnotationRecord]:
    records = [json.loads(text) for key, text in migration.items() if key.startswith(_RECORD)]
    return [AnnotationRecord(*map(record.get, AnnotationRecord._fields)) for record in records]


def save_record(transaction: Transaction, record: AnnotationRecord) -> bool:
    """Save the record in place of those whose locations it has too, and return whether there were any."""
    migration, folders = transaction.migration, {record.folder}
    earlier = [each for each in annotation_records(migration) if set(each.locations) <= set(record.locations)]
    for each in earlier:
        del migration[_RECORD + json.dumps(each.locations)]
        folders.add(each.folder)
    record = record._replace(folder=common_folder(folders))
    migration[_RECORD + json.dumps(record.locations)] = json.dumps(record._asdict())
    return bool(earlier)


def common_folder(folders: set[str]) -> str:
    try:
        return os.path.commonpath(folders)
    except ValueError:  # They are on different drives, or some sources were in memory.
        return ""


def write_splits(transaction: Transaction, ids: pa.Array, split: str) -> None:
    """Give this split to those of the images that have none."""
    index = transaction.index
    if "split" in index.schema.names:
        if not columns.is_text(index.schema.field("split").type):
            return
        ids = ids.filter(index.column("split", positions_of(index, ids)).is_null())
    transaction.update(ids, {"split": pa.repeat(split, len(ids))})


def reserve_box_column(target: Target) -> None:
    """Keep the box column's name from the sources' own columns, which then overflow into another."""
    target.columns[BOX_COLUMN] = box_type()
    if target.store is None:
        return
    index = selection_of(target.store).snapshot.index
    if BOX_COLUMN in index.schema.names:
        if not is_box_type(index.schema.field(BOX_COLUMN).type):
            raise BadValueError(
                f"{target.path} has a column {BOX_COLUMN!r} that holds no boxes, so --annotations cannot apply to it. "
                "Migrate into a new store."
            )
    elif len(index) and not target.is_dry_run:
        with transaction_on(target.store) as transaction:
            transaction.update(index.column("id", np.zeros(1, np.int64)), {BOX_COLUMN: pa.nulls(1, box_type())})


def stored_boxes(index: Index, ids: pa.Array) -> pa.Array:
    if BOX_COLUMN not in index.schema.names:
        return pa.nulls(len(ids), box_type())
    return index.column(BOX_COLUMN, positions_of(index, ids))


def write_boxes(transaction: Transaction, ids: pa.Array, new: BoxColumn, findings: Findings, *, is_new: bool) -> None:
    """Write the lists that differ. An image that the annotations do not name keeps the boxes that it has."""
    old = stored_boxes(transaction.index, ids)
    is_due = are_different(old, new.values) & (new.is_annotated | _is_missing(old))
    if not is_due.any():
        return
    if replaced := np.count_nonzero(is_due & (lists.lengths_of(old) > 0)):
        report = findings.leave_out if is_new else findings.warn
        report(f"the earlier boxes of {format_count(int(replaced))}, which these replaced")
    if replaced and len(ids) == len(transaction.index) and not lists.lengths_of(old)[~is_due].any():
        # No old box remains, so the members may change their types, as when numbered labels are given names.
        transaction.update(ids.filter(is_due), {BOX_COLUMN: pa.nulls(int(is_due.sum()), old.type)})
        transaction.cast_column(BOX_COLUMN, box_type())
    try:
        transaction.update(ids.filter(is_due), {BOX_COLUMN: new.values.filter(is_due)})
    except BadTypeError as error:
        raise SourceError(
            f"The boxes do not fit those that the store has: {error.problem}",
            "Migrate all the images in one command, with all their --annotations.",
        ) from error


def _is_missing(values: pa.Array) -> Array:
    return np.asarray(values.is_null())


def are_different(stored: pa.Array, expected: pa.Array) -> Array:
    """For each image, whether the store lacks something of its expected boxes. Further members are no difference."""
    differs = _is_missing(stored) | (lists.lengths_of(stored) != lists.lengths_of(expected))
    differs &= ~_is_missing(expected)
    alike = np.flatnonzero(~differs & ~_is_missing(expected))
    rows, members = box_members(expected.take(alike))
    _, stored_members = box_members(stored.take(alike))
    for name, values in members.items():
        other = stored_members.get(name, pa.nulls(len(values), values.type))
        if (cast := columns.try_cast(values, other.type)) is None:
            cast, other = values, pa.nulls(len(values), values.type)
        is_equal = pc.equal(cast, other).fill_null(False)
        if pa.types.is_floating(cast.type):
            is_equal = pc.or_(is_equal, pc.and_(pc.is_nan(cast), pc.is_nan(other)).fill_null(False))
        differs[alike[rows[~np.asarray(is_equal) & ~_is_missing(values)]]] = True
    return np.asarray(differs)
