"""The part of `verify --against` that compares annotations with the store's boxes."""

import glob
import os
from collections.abc import Iterable, Iterator

import numpy as np

from imagestore._base.errors import PathNotFoundError, SourceError
from imagestore._base.text import format_count
from imagestore._index import lists
from imagestore._index.table import NOT_FOUND
from imagestore._migrate.annotations.apply import boxes_of_images
from imagestore._migrate.annotations.read import GivenAnnotations, read_annotations
from imagestore._migrate.annotations.sizes import SizeLog
from imagestore._migrate.commit.boxes import annotation_records, are_different, stored_boxes
from imagestore._migrate.commit.rows import images_of_sources
from imagestore._migrate.commit.target import migration_of, source_table_of
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import DecodedBatch, Findings, Source
from imagestore._migrate.find.source_table import SourceStatus
from imagestore._migrate.verify.labels import Outcome
from imagestore._store import ImageStore, selection_of


class AnnotationCheck:
    """Reads again all the annotations that a store was given, wherever they are."""

    def __init__(self, store: ImageStore, location: str, sources: Iterable[Source]) -> None:
        self._store, self._sizes = store, SizeLog()
        self._paths: dict[str, str] = {}  # The sources that are compared have these paths now.
        self._given: list[tuple[GivenAnnotations, str]] = []
        self._unread: list[Outcome] = []
        records = annotation_records(migration_of(store))
        old, new = _moved_folder(source_table_of(store).match(sources)) if records else ("", "")
        for record in records:
            arguments = [_relocate(argument, old, new) for argument in record.arguments]
            try:
                if not all(_exists(argument) for argument in arguments if os.path.isabs(argument)):
                    raise PathNotFoundError(arguments[0])
                given = read_annotations(arguments, Options(encoding=record.encoding, skip_errors=True), store=location)
                self._given.append((given, record.folder))
            except PathNotFoundError:
                self._unread.append(Outcome(arguments[0], Findings(), is_compared=False))
            except SourceError as error:
                self._unread.append(Outcome(arguments[0], Findings(), mismatch=str(error)))

    @property
    def files(self) -> list[str]:
        """The annotation files, which are no sources."""
        return [path for given, _ in self._given for path in given.taken]

    def watch(self, source: Source, batches: Iterator[DecodedBatch]) -> Iterator[DecodedBatch]:
        """Pass on the batches of a source that is compared."""
        if not self._given:
            return batches
        self._paths[source.name] = source.path
        return self._sizes.watch(source.name, batches)

    def compare(self) -> Iterator[Outcome]:
        """Compare the boxes. Call this once every source has been through `watch`."""
        yield from self._unread
        entries = source_table_of(self._store).all_entries() if self._given else []
        for given, folder in self._given:
            # The names are joined to all the images that they were given with, whichever of those are compared.
            paths = {entry.name: entry.path for entry in entries}
            paths = {name: path for name, path in paths.items() if path.startswith(os.path.join(folder, ""))} or paths
            try:
                yield from self._compare(given, {name: self._paths.get(name, path) for name, path in paths.items()})
            except SourceError as error:
                yield Outcome(given.arguments[0], Findings(), mismatch=str(error))

    def _compare(self, given: GivenAnnotations, sources: dict[str, str]) -> Iterator[Outcome]:
        index = selection_of(self._store).snapshot.index
        images = images_of_sources(index, sources)
        boxes, joins = boxes_of_images(given, images, self._sizes.sizes_of)
        stored = stored_boxes(index, images["id"].combine_chunks())
        differs = are_different(stored, boxes.values) & boxes.is_annotated
        for join in joins:
            path, is_own = join.annotations.path, join.entries != NOT_FOUND
            # Only the number of boxes can be compared for an image that was not decoded. An image without an entry
            # gets the extra count at the end, which is zero.
            counts = np.bincount(join.annotations.objects.entries, minlength=len(join.annotations.names) + 1)
            lacks_boxes = ~boxes.is_measured & (lists.lengths_of(stored) < counts[join.entries])
            if lacks_boxes.any():
                join.findings.leave_out(f"boxes of {format_count(int(lacks_boxes.sum()))} from other sources")
            join.findings.left_out += join.annotations.findings.skipped
            mismatch = None
            if (differing := np.flatnonzero(differs & is_own)).size:
                example = images["source"][int(differing[0])]
                mismatch = f"{path}: differs in the boxes of {format_count(len(differing))}, as in {example}"
            is_compared = bool((is_own & boxes.is_measured).any())
            yield Outcome(path, join.findings, mismatch=mismatch, is_compared=is_compared)


def _exists(path: str) -> bool:
    return os.path.exists(path) or bool(glob.glob(path, recursive=True))


def _moved_folder(statuses: Iterable[SourceStatus]) -> tuple[str, str]:
    """Where the tree of the sources was, and where it is, to judge by the first that the store knows."""
    for status in statuses:
        if status.entry:
            old, new = status.entry.path, status.source.path
            while old != new and os.path.basename(old) and os.path.basename(old) == os.path.basename(new):
                old, new = os.path.dirname(old), os.path.dirname(new)
            return os.path.join(old, ""), os.path.join(new, "")
    return "", ""


def _relocate(path: str, old: str, new: str) -> str:
    """The path in the tree's new place, if it has moved with the tree."""
    moved = os.path.normpath(new + os.path.join(path, "").removeprefix(old))
    return moved if old and os.path.join(path, "").startswith(old) and _exists(moved) else path
