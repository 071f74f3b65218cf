"""Applies `--annotations` to a run. The boxes are written after the pixels, so an earlier run's images get them too."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imagestore._base.errors import MissingExtraError, SourceError
from imagestore._base.progress import progress_bar
from imagestore._base.text import format_count
from imagestore._index import lists
from imagestore._index.table import NOT_FOUND
from imagestore._migrate.annotations.apply import boxes_of_images, stored_name_of
from imagestore._migrate.annotations.boxes import BoxColumn, Joined
from imagestore._migrate.annotations.read import GivenAnnotations
from imagestore._migrate.annotations.sizes import ImageSizes, SizeLog
from imagestore._migrate.annotations.table import BOX_COLUMN
from imagestore._migrate.commit.boxes import (
    AnnotationRecord,
    common_folder,
    reserve_box_column,
    save_record,
    stored_boxes,
    write_boxes,
    write_splits,
)
from imagestore._migrate.commit.rows import RunImages
from imagestore._migrate.commit.target import Target
from imagestore._migrate.common.folder_rule import split_in
from imagestore._migrate.common.inventory import list_names
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.report import Report
from imagestore._migrate.common.types import Array, DecodedBatch, Findings
from imagestore._migrate.decode.jpeg_size import jpeg_origin_and_size
from imagestore._migrate.decode.source import decode_sources
from imagestore._migrate.find.source_table import SourceStatus
from imagestore._migrate.find.sources import absolute_path
from imagestore._store import selection_of, transaction_on
from imagestore._write.transaction import Transaction

_FLAG = "--annotations"


class Annotator:
    """Follows a run's sources, and at its end gives their images the box column."""

    def __init__(self, given: GivenAnnotations, target: Target, options: Options) -> None:
        self._given, self._target, self._options = given, target, options
        self._sizes = SizeLog()
        self._statuses: dict[str, SourceStatus] = {}
        self._unread = set(given.others)
        reserve_box_column(target)

    def add_source(self, status: SourceStatus) -> None:
        """Note a source of the run, whether or not it is decoded."""
        source = status.source
        self._statuses[source.name] = status
        self._unread.difference_update([source.path, *(file.path for _, file in source.companions)])

    def watch(self, name: str, batches: Iterator[DecodedBatch]) -> Iterator[DecodedBatch]:
        """Pass on the batches of a source. Those of a resumed source are not all that it has."""
        is_resumed = name in self._statuses and bool((entry := self._statuses[name].entry) and entry.images)
        return batches if is_resumed else self._sizes.watch(name, batches)

    def finish(self, run_images: RunImages, report: Report, options: Options, label_files: Sequence[str]) -> None:
        """Write and report the boxes. `options` are the run's."""
        self._options = options
        self._unread.difference_update(map(absolute_path, label_files))
        store, findings = self._target.store, Findings()
        if store is None or self._target.is_dry_run:
            images = run_images.table(None if store is None else selection_of(store).snapshot.index)
            joins = self._try_dry_run(images, report, findings)
        else:
            with transaction_on(store) as transaction, _advise_rerun(is_resumable=not run_images.is_from_memory):
                images = run_images.table(transaction.index)
                joins = self._write(transaction, images, run_images.sources, findings)
        report.columns += [BOX_COLUMN]
        for join in joins:
            report.add_findings(join.annotations.path, join.findings)
            report.skipped += join.annotations.findings.skipped
        for name, ignored in self._given.ignored.items():
            report.add_findings(name, ignored)
        if unread := ["/".join(path.split(os.sep)[-2:]) for path in sorted(self._unread)]:
            findings.leave_out(f"files that are neither annotations nor sources ({list_names(unread, len(unread))})")
        report.add_findings(_FLAG, findings)

    def _try_dry_run(self, images: pa.Table, report: Report, findings: Findings) -> list[Joined]:
        if (column := self._given.column) and column.name in report.columns:
            if column.name not in images.column_names and stored_name_of(column) not in images.column_names:
                findings.note(f"a dry run does not read the column {column.name!r} of a file of labels")
                return []
            images = _with_stored_name(images, column.name, stored_name_of(column))
            report.columns.append(stored_name_of(column))
        boxes, joins = boxes_of_images(self._given, images, self._sizes_of)
        report.column_bytes += boxes.values.nbytes
        _describe(boxes, joins, images, np.zeros(len(images), bool), findings)
        return joins

    def _write(
        self, transaction: Transaction, images: pa.Table, sources: dict[str, str], findings: Findings
    ) -> list[Joined]:
        boxes, joins = boxes_of_images(self._given, images, self._sizes_of)
        ids, given = images["id"].combine_chunks(), self._given
        had_boxes = np.asarray(stored_boxes(transaction.index, ids).is_valid())
        record = AnnotationRecord(
            arguments=given.arguments,
            locations=given.locations,
            encoding=self._options.encoding,
            folder=common_folder({os.path.dirname(path) for path in sources.values()}),
        )
        was_given_before = save_record(transaction, record)
        write_boxes(transaction, ids, boxes, findings, is_new=not was_given_before)
        for join in joins:
            # Images of several splits often lie in one folder, and only their JSON files' names tell them apart.
            is_json = not (given.column or join.annotations.are_files)
            if is_json and (split := split_in(os.path.basename(join.annotations.path))):
                write_splits(transaction, ids.filter(join.entries != NOT_FOUND), split)
        _describe(boxes, joins, images, had_boxes, findings)
        if column := self._given.column:
            findings.note(f"the source's own values are in the column {stored_name_of(column)!r}, as JSON")
        return joins

    def _sizes_of(self, sources: list[str]) -> ImageSizes:
        """Sources that this run has not decoded whole are read again, since a store keeps no original sizes."""
        requests = []
        for name in dict.fromkeys(sources):
            if name in self._sizes or (status := self._statuses[name]).has_changed:
                continue
            options = self._options
            if status.entry:
                options = Options.from_json(status.entry.options, trust=options.trust)
            if found := jpeg_origin_and_size(status.source, options):
                self._sizes.add(name, [found])
            else:
                requests.append(
                    (status.source._replace(companions=()), replace(options, folders=self._options.folders))
                )
        with progress_bar("Measuring") as bar:
            for source, start in decode_sources(requests):
                with contextlib.suppress(SourceError, MissingExtraError):  # Its boxes are then reported as not taken.
                    bar.update(sum(map(len, self._sizes.watch(source.name, start()[0]))))
        return self._sizes.sizes_of(sources)


@contextlib.contextmanager
def _advise_rerun(*, is_resumable: bool) -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        if not is_resumable:
            raise
        raise SourceError(f"{error}\nThe images are in the store, and the next run adds only the boxes.") from error


def _with_stored_name(images: pa.Table, name: str, stored_name: str) -> pa.Table:
    """A dry run's new rows have a column under the source's name for it, and a store's rows under the store's."""
    if name == stored_name or name not in images.column_names:
        return images
    parts = [images[each].cast(pa.large_string()) for each in (name, stored_name) if each in images.column_names]
    others = [each for each in images.column_names if each not in (name, stored_name)]
    return images.select(others).append_column(stored_name, pc.coalesce(*parts))


def _describe(boxes: BoxColumn, joins: list[Joined], images: pa.Table, had_boxes: Array, findings: Findings) -> None:
    """Say how many boxes there are, and which images have none for want of annotations."""
    lengths = lists.lengths_of(boxes.values)
    objects, with_objects = format_count(int(lengths.sum()), "object"), format_count(int(np.count_nonzero(lengths)))
    findings.note(f"{objects} in {with_objects} went into the column {BOX_COLUMN!r}")
    if (is_unnamed := ~boxes.is_annotated & ~had_boxes).any():
        example = images["source"][int(is_unnamed.argmax())]
        findings.warn(
            f"nothing annotates {format_count(int(is_unnamed.sum()))}, as in {example}; their lists are empty"
        )
    for join in joins:
        if (is_unknown := (join.entries != NOT_FOUND) & ~boxes.is_measured & ~had_boxes).any():
            join.findings.leave_out(
                f"the boxes of {format_count(int(is_unknown.sum()))} whose source no longer gives what the store has, "
                f"as in {images['source'][int(is_unknown.argmax())]}"
            )
