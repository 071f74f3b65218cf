"""The part of `verify --against` that compares files of labels with the store."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from imagestore._base.errors import SourceError
from imagestore._migrate.commit.label_records import label_file_names, label_records, labels_key, record_for
from imagestore._migrate.commit.labels import compare_labels
from imagestore._migrate.commit.target import migration_of, source_table_of
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import Findings, Source
from imagestore._migrate.decode.label_files import read_label_file
from imagestore._migrate.decode.sibling_labels import UsedLabelFiles
from imagestore._migrate.find.names import CIFAR_BATCHES, CIFAR_META
from imagestore._migrate.find.source_table import SourceStatus
from imagestore._migrate.find.sources import escape_path
from imagestore._migrate.label.join import LabelTable
from imagestore._store import ImageStore, selection_of


class Outcome(NamedTuple):
    """The result for one file of labels."""

    path: str
    findings: Findings
    mismatch: str | None = None
    is_compared: bool = True


class LabelFiles:
    """The files of labels among the sources, and those that the store remembers elsewhere."""

    def __init__(self, store: ImageStore, metadata: dict[str, LabelTable], *, trust: bool) -> None:
        self._store, self._metadata, self._options = store, metadata, Options(trust=trust)
        self._migration = migration_of(store)
        self._records = label_records(self._migration)
        self._names = label_file_names(self._migration)
        self._found: list[Source] = []
        self._sources: dict[str, str] = {}
        self._siblings: list[str] = []  # These hold only the labels or class names of images beside them.
        self._used_siblings = UsedLabelFiles()

    def claim(self, status: SourceStatus) -> bool:
        """Whether this source is a file of labels. Any other is noted as one whose images those may label."""
        source = status.source
        if status.entry is not None:
            self._sources[source.name] = source.path
            return False
        is_labels = source.path in self._metadata or escape_path(os.path.basename(source.path)) in self._names
        if is_labels:
            self._found.append(source)
        return is_labels

    def add_decoded(self, source: Source, findings: Findings, images: int) -> None:
        """Note a source that was compared. A sibling's labels are compared only as part of the images beside it."""
        name = os.path.basename(source.path)
        self._used_siblings.add(source, findings.labels_from)
        if images and name in CIFAR_BATCHES:  # These take the class names, or report them.
            self._used_siblings.add(source, CIFAR_META)
        elif not images and (findings.label_files or name in CIFAR_META):
            self._siblings.append(source.path)

    def compare(self) -> Iterator[Outcome]:
        """Compare each file. Call this once every source has been offered to `claim`."""
        for path in self._siblings:
            if not self._used_siblings.has(*os.path.split(path)):
                loss = "its labels, unless a comparison that also names the images beside it passes"
                yield Outcome(path, Findings(left_out=[loss]), is_compared=False)
        for source in self._found:
            yield self._compare(source.path, is_among_sources=True)
        names = {escape_path(os.path.basename(source.path)) for source in self._found}
        for path, record in self._records.items():
            if not record.is_metadata and os.path.basename(path) not in names:
                is_there = os.path.isfile(path)
                yield self._compare(path, is_among_sources=False) if is_there else _not_compared(path)
        for name in self._names - names - set(map(os.path.basename, self._records)):
            yield _not_compared(name)  # Release 0.1 did not record where the file was.

    def _compare(self, path: str, *, is_among_sources: bool) -> Outcome:
        record = record_for(path, self._records)
        try:
            labels = read_label_file(path, replace(self._options, encoding=record.encoding if record else None))
        except SourceError as error:
            return Outcome(path, Findings(), mismatch=str(error))
        if path in self._metadata:
            labels.folder, labels.is_metadata = os.path.dirname(path), True
        assert labels.checksum is not None
        was_given = labels_key(labels.checksum) in self._migration
        try:
            differing, findings = self._best_join(labels)
        except SourceError as error:
            if not was_given:
                return Outcome(path, labels.findings, mismatch=str(error))
            if not is_among_sources:
                return _not_compared(path)
            labels.findings.leave_out(
                "its labels, unless a comparison with just the sources that it was given with passes"
            )
            return _not_compared(path)._replace(findings=labels.findings)
        findings.include(labels.findings)
        if path in self._metadata:
            findings.include(self._metadata[path].findings)
        if record and not record.columns and not was_given:
            return Outcome(path, findings, mismatch=f"{path}: its list of images was changed after it was migrated")
        if differing and not was_given:
            return Outcome(path, findings, mismatch=f"{path}: differs in the column {', '.join(map(repr, differing))}")
        for name in differing:
            findings.leave_out(f"its values of {name!r}, where the store has been given others since, or none")
        return Outcome(path, findings)

    def _best_join(self, labels: LabelTable) -> tuple[list[str], Findings]:
        """Join the table to the compared sources or, since it may have been given with more, to all the store's."""
        index = selection_of(self._store).snapshot.index
        results, errors = [], []
        for sources in self._source_sets():
            try:
                results.append(compare_labels(labels, index, self._migration, sources))
            except SourceError as error:
                errors.append(error)
                continue
            if not results[-1][0] and not results[-1][1].left_out:
                break
        if not results:
            raise errors[0]
        return min(results, key=lambda result: (len(result[0]), len(result[1].left_out)))

    def _source_sets(self) -> Iterator[dict[str, str]]:
        yield self._sources
        yield {entry.name: entry.path for entry in source_table_of(self._store).all_entries()} | self._sources


def _not_compared(path: str) -> Outcome:
    return Outcome(path, Findings(), is_compared=False)
