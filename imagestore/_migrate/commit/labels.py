"""Writes tables of labels into the index, and compares them with it.

They are written after the pixels, so this also works on a store that was migrated earlier.
"""

import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imagestore._base.errors import SourceError
from imagestore._base.text import format_count
from imagestore._index.table import Index
from imagestore._migrate.commit.columns import fit_columns
from imagestore._migrate.commit.compare import differing_rows
from imagestore._migrate.commit.folder_labels import move_folder_labels
from imagestore._migrate.commit.label_records import (
    LabelRecord,
    label_file_names,
    label_records,
    labels_key,
    record_for,
    recorded_name,
    recorded_path,
    save_record,
)
from imagestore._migrate.commit.rows import RunImages, column_or_nulls, images_of_sources, positions_of
from imagestore._migrate.commit.target import Target, migration_of
from imagestore._migrate.common import columns
from imagestore._migrate.common.folder_rule import split_in
from imagestore._migrate.common.report import Report
from imagestore._migrate.common.types import Array, Findings
from imagestore._migrate.find.sources import escape_path
from imagestore._migrate.label.join import LabelTable
from imagestore._migrate.label.name_variants import PATH
from imagestore._store import selection_of, transaction_on
from imagestore._write.transaction import Transaction

_LISTED_IN = "listed_in"


class _Joined(NamedTuple):
    labels: LabelTable
    images: pa.Table
    values: dict[str, pa.Array]
    is_listed: Array
    findings: Findings


def apply_labels(tables: Sequence[LabelTable], run_images: RunImages, target: Target, report: Report) -> None:
    """Label the run's images, and add to the report."""
    store = target.store
    if store is None or target.is_dry_run:
        images = run_images.table(None if store is None else selection_of(store).snapshot.index)
        joins = [_join(labels, images, migration_of(store)) for labels in tables]
        report.columns = list(dict.fromkeys([*report.columns, *(name for join in joins for name in join.values)]))
    else:
        with transaction_on(store) as transaction:
            images = run_images.table(transaction.index)
            try:
                joins = [_join(labels, images, transaction.migration) for labels in tables]
            except SourceError as error:
                if run_images.is_from_memory:
                    raise
                raise SourceError(f"{error}\nThe images are in the store; the same command adds the labels.") from error
            _write_all(transaction, joins)
    _note_unlisted(joins, report)
    for join in joins:
        report.add_findings(join.labels.path, join.labels.findings)
        report.add_findings(join.labels.path, join.findings)


def _write_all(transaction: Transaction, joins: list[_Joined]) -> None:
    given = [join for join in joins if not join.labels.is_metadata]
    _unify_types([join.values for join in joins if join.labels.is_metadata])
    _unify_types([join.values for join in given])
    earlier = dict(transaction.migration)
    if given:
        labelling = [join for join in given if "label" in join.values]
        move_folder_labels(transaction, [(_ids_with(join, "label"), join.values["label"].type) for join in labelling])
    for join in joins:
        _write(transaction, join, earlier)
    _write_listings(transaction, given)


def _ids_with(join: _Joined, name: str) -> pa.Array:
    return join.images["id"].filter(join.values[name].is_valid()).combine_chunks()


def _note_unlisted(joins: list[_Joined], report: Report) -> None:
    groups = [[join] for join in joins if join.labels.is_metadata]
    for group in filter(None, [*groups, [join for join in joins if not join.labels.is_metadata]]):
        unlisted = group[0].images["source"].filter(~np.logical_or.reduce([join.is_listed for join in group]))
        if len(unlisted):
            note = f"no row for {format_count(len(unlisted), 'image')}, as in {unlisted[0]}"
            report.notes.add(group[0].labels.path, [note], times=len(group))


def _write_listings(transaction: Transaction, joins: list[_Joined]) -> None:
    """Store which files listed each image. Many data sets give a split or a fold only through such a file's name."""
    joins = [join for join in joins if join.labels.folder is not None]  # Labels from Python have no file.
    if all(join.is_listed.all() for join in joins):
        return
    joins = [join for join in joins if not join.is_listed.all() or split_in(recorded_name(join.labels.path))]
    ids, index = joins[0].images["id"].combine_chunks(), transaction.index
    positions = positions_of(index, ids)
    paths = [path for path, record in label_records(transaction.migration).items() if not record.is_metadata]
    new = {}
    if len(paths) > 1 or not joins[0].values:
        old = column_or_nulls(index, _LISTED_IN, positions).cast(pa.string())
        if not (listings := _add_listings(old, joins, paths)).equals(old):
            new[_LISTED_IN] = listings
    if columns.is_text(index.types.get("split", pa.string())):
        old = column_or_nulls(index, "split", positions).cast(pa.string())
        if not (splits := _add_splits(old, joins)).equals(old):
            new["split"] = splits
    if new:
        transaction.update(ids, new, avoid_deltas=True)
        joins[0].findings.note(f"the names of the files of labels went into {' and '.join(map(repr, new))}")


def _add_listings(listings: pa.Array, joins: list[_Joined], all_paths: list[str]) -> pa.Array:
    """Add each file's name to the images that it lists. A name that several files have gets its folder too."""
    name_counts = Counter(map(os.path.basename, all_paths))
    for join in joins:
        name = recorded_name(join.labels.path)
        if name_counts[name] > 1:
            name = f"{os.path.basename(os.path.dirname(recorded_path(join.labels.path)))}/{name}"
        has_name = pc.match_substring_regex(listings, f"(^|, ){re.escape(name)}(, |$)").fill_null(False)
        longer = pc.binary_join_element_wise(listings, name, ", ").fill_null(name)
        listings = pc.if_else(pc.and_not(pa.array(join.is_listed), has_name), longer, listings)
    return listings


def _add_splits(old: pa.Array, joins: list[_Joined]) -> pa.Array:
    """Give the images that have no split the one in their file's name, unless the files put an image into two."""
    splits = np.full(len(old), None, object)
    for join in joins:
        if split := split_in(recorded_name(join.labels.path)):
            if set(splits[join.is_listed]) - {None, split}:
                return old
            splits[join.is_listed] = split
    return pc.coalesce(old, pa.array(splits, pa.string()))


def compare_labels(
    labels: LabelTable, index: Index, migration: dict[str, str], sources: dict[str, str]
) -> tuple[list[str], Findings]:
    """The columns in which the store differs from the table, for the images of `sources`; and the join's findings."""
    join = _join(labels, images_of_sources(index, sources), migration)
    differing = []
    for name, column in join.values.items():
        positions = positions_of(index, _ids_with(join, name))
        if differing_rows(index, positions, name, column.drop_null()):
            differing.append(name)
    return differing, join.findings


def _join(labels: LabelTable, images: pa.Table, migration: dict[str, str]) -> _Joined:
    if labels.is_metadata and labels.folder:
        images = images.filter(pc.starts_with(images[PATH], escape_path(os.path.join(labels.folder, ""))))
    records = label_records(migration)
    # A column keeps the name that the store has for it.
    earlier = record_for(labels.path, records)
    is_known = recorded_name(labels.path) in label_file_names(migration)
    labels.last_is_label = earlier.last_is_label if earlier else is_known
    # The columns that this file gave the images earlier cannot say which row is whose.
    record = records.get(recorded_path(labels.path))
    own = {"id", *(record.columns if record else ())}
    findings = Findings()
    values, is_listed = labels.join(images.select([name for name in images.column_names if name not in own]), findings)
    return _Joined(labels=labels, images=images, values=values, is_listed=is_listed, findings=findings)


def _unify_types(tables: list[dict[str, pa.Array]]) -> None:
    """Give a column one type in all the tables, since one split's file may show only whole numbers."""
    for name in {name for table in tables for name in table}:
        having = [table for table in tables if name in table]
        if len({table[name].type for table in having}) > 1:
            rest = columns.concat_columns([table[name] for table in having])
            for table in having:
                table[name], rest = rest[: len(table[name])], rest[len(table[name]) :]


def _write(transaction: Transaction, join: _Joined, earlier: dict[str, str]) -> None:
    """Write the joined values. `earlier` is the manifest's `migration` from before this run's labels."""
    labels = join.labels
    record = None if labels.checksum is None else record_for(labels.path, label_records(earlier))
    is_known = labels.checksum is not None and labels_key(labels.checksum) in earlier
    # A metadata file is read unasked on every run, so it must not undo what the user has changed since.
    is_repeat = record and is_known and labels.is_metadata and labels.encoding in (None, record.encoding)
    is_new = (
        labels.checksum is not None and not is_known and recorded_name(labels.path) not in label_file_names(earlier)
    )
    replaced = list(record.replaced or ()) if record else []
    assigned, notes = fit_columns(transaction, join.values)
    join.findings.notes += notes
    for name, column in assigned.items():
        ids = join.images["id"].filter(column.is_valid()).combine_chunks()
        if _write_column(transaction, ids, name, column.drop_null(), only_missing=bool(is_repeat)):
            join.findings.note(f"its values replaced those that were in the column {name!r}")
            replaced += [name] if is_new else []
    for name in replaced:
        join.findings.leave_out(
            f"the earlier values of the column {name!r}, which it replaced (to keep both, give its column another "
            "header and use a new store)"
        )
    if labels.checksum is not None:
        record = LabelRecord(
            checksum=labels.checksum,
            encoding=labels.encoding,
            columns=list(assigned),
            is_metadata=labels.is_metadata,
            last_is_label=labels.last_is_label,
            replaced=replaced,
        )
        save_record(transaction.migration, labels.path, record)


def _write_column(transaction: Transaction, ids: pa.Array, name: str, new: pa.Array, *, only_missing: bool) -> bool:
    """Give the images these values, and return whether any earlier value was lost by that."""
    index = transaction.index
    old = column_or_nulls(index, name, positions_of(index, ids))
    if only_missing:
        ids, new, old = (values.filter(old.is_null()) for values in (ids, new, old))
    if not len(ids) or old.equals(new):
        return False
    transaction.update(ids, {name: new}, avoid_deltas=True)
    if name == "label" and old.type == index.types.get("folder"):  # A class that `folder` has too is not lost.
        is_kept = pc.equal(old, index.column("folder", positions_of(index, ids))).fill_null(False)
        old, new = (values.filter(pc.invert(is_kept)) for values in (old, new))
    return bool(old.null_count < len(old) and not old.drop_null().equals(new.filter(old.is_valid())))
