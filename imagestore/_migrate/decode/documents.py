"""Turns the documents of one source into batches, and gives each image its key and the columns from its path."""

import copy
import io
from collections.abc import Iterator
from itertools import chain, islice
from typing import BinaryIO

from imagestore._base.errors import ImageStoreError, SourceError
from imagestore._migrate.common import limits
from imagestore._migrate.common.errors import NoImagesError, prefixed_error
from imagestore._migrate.common.folder_rule import Folders, member_folders
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import IN_MEMORY, DecodedBatch, Findings, LazyArray, Source
from imagestore._migrate.decode import sibling_labels
from imagestore._migrate.decode.containers.document import Document, ImageStream, StreamContext
from imagestore._migrate.decode.pictures.finish import finish_picture
from imagestore._migrate.decode.pictures.formats import read_pictures
from imagestore._migrate.decode.prefetch import prefetch_map
from imagestore._migrate.decode.structures.batches import batches_of
from imagestore._migrate.decode.structures.kinds import SINGLE, ValueKind, kind_of
from imagestore._migrate.decode.structures.normalise import normalise
from imagestore._migrate.decode.structures.recognise import find_tables
from imagestore._migrate.decode.structures.table import ImageTable
from imagestore._migrate.decode.structures.values import ARRAYS, length_of
from imagestore._migrate.pair.doubtful_masks import members_loss

_MAX_DUMPS_WITHOUT_IMAGES = 16


class DocumentDecoder:
    """Decodes the documents of one source. It counts their images, so it must see them in order."""

    def __init__(self, source: Source, options: Options, findings: Findings) -> None:
        self._source, self._options, self._findings = source, options, findings
        self._next_key = 0  # This becomes the key of an image that has no other.
        # Images, errors, or being another file's labels all account for a source.
        self._is_accounted_for = False

    def batches(self, found: Iterator[Document]) -> Iterator[DecodedBatch]:
        imageless: list[NoImagesError] = []
        for document in _pair_images_with_labels(found, self._options):
            if document.context.member:  # This is an archive, whose images are worth prefetching.
                yield from self._decode_members(chain([document], found))
            else:
                yield from self._decode_dump(document, imageless)
            del document
        if imageless and not self._is_accounted_for:
            raise imageless[0]
        for error in imageless:
            self._findings.leave_out(f"a part that {error.problem.rstrip('.')}")
        if not self._is_accounted_for and not self._findings.left_out:
            self._findings.note("holds no images: it is an empty archive, table, list or dict")

    def _decode_dump(self, document: Document, imageless: list[NoImagesError]) -> Iterator[DecodedBatch]:
        """Decode one dump of a file. It may hold only a header or class names, so `imageless` collects such errors."""
        try:
            yield from self.document(document)
        except NoImagesError as error:
            imageless.append(copy.copy(error))  # A copy has no traceback, which would keep the value in memory.
            if len(imageless) > _MAX_DUMPS_WITHOUT_IMAGES:
                raise imageless[0] from None

    def _decode_members(self, found: Iterator[Document]) -> Iterator[DecodedBatch]:
        def is_image(document: Document) -> bool:
            return isinstance(document.value, ImageStream) and isinstance(document.value.stream, io.BytesIO)

        def start(document: Document) -> Iterator[DecodedBatch]:
            return decode_first(self.document(document)) if is_image(document) else self.document(document)

        members = []
        for document, result in prefetch_map(start, found, threaded=is_image):
            members.append(document.context.member)
            try:
                yield from result()
            except Exception as error:
                failure = error if error is document.value else prefixed_error(document.context.member, error)
                if not self._options.skip_errors:
                    raise _as_source_error(failure) from error
                self._findings.skipped.append(str(failure))
                self._is_accounted_for = True
        if self._options.images != "*" and (loss := members_loss(members)):
            self._findings.leave_out(loss)

    def document(self, document: Document) -> Iterator[DecodedBatch]:
        value, context = document
        if context.member and isinstance(value, ImageStoreError):
            raise value
        if isinstance(value, ImageStream):
            yield from self._decode_frames(value.stream, context)
            return
        if sibling_labels.looks_like_labels(value, context.name) and sibling_labels.is_sibling_label_file(
            value, context, self._options
        ):
            self._is_accounted_for = True
            return
        try:
            tables = find_tables(value, self._options, self._findings)
        except NoImagesError:
            if not sibling_labels.is_sibling_label_file(value, context, self._options):
                raise
            self._is_accounted_for = True
            return
        _check_size(tables, context)
        for table in tables:
            if table.is_single:
                self._add_key_and_folders(table, context)
                table.field_values = {key: [value] for key, value in context.field_values.items()} | table.field_values
            else:
                sibling_labels.add_labels(table, context, self._options, whole_file=len(tables) == 1)
                if context.member:
                    table.add_constant("member", context.member)
                if (split := self._options.folders.split(self._folders(context))) and "split" not in table.columns:
                    table.add_constant("split", split)
            if table.keys is None:
                table.keys = range(self._next_key, self._next_key + len(table))
            self._next_key += len(table)
            self._is_accounted_for |= len(table) > 0
            yield from batches_of(table, self._options, self._findings)

    def _decode_frames(self, stream: BinaryIO, context: StreamContext) -> Iterator[DecodedBatch]:
        self._is_accounted_for = True
        for frame, decoded in enumerate(read_pictures(stream, self._options, self._findings)):
            picture, mode = finish_picture(decoded, self._options, self._findings)
            columns = folder_columns(self._folders(context), self._options, numbered_classes=True)
            if "label" in columns and "label" in context.labels:
                columns["folder"] = columns.pop("label")
            columns |= {name: [value] for name, value in context.labels.items()}
            if frame:
                self._findings.note("each page or frame of a file became an image")
            yield DecodedBatch(
                images=[picture.pixels],
                columns=columns,
                keys=[self._single_image_key(context, frame)],
                mode=mode,
                origins=[picture.origin],
                field_values={key: [None if frame else value] for key, value in context.field_values.items()},
            )

    def _add_key_and_folders(self, table: ImageTable, context: StreamContext) -> None:
        """Give a file's only image its key from the file's name, and its label and split from the folders."""
        if table.keys is None:
            table.keys = [self._single_image_key(context, 0 if context.member else self._next_key)]
        if context.member or self._source.folders:
            for name, values in folder_columns(self._folders(context), self._options, numbered_classes=False).items():
                table.columns.setdefault(name, values)

    def _single_image_key(self, context: StreamContext, position: int) -> int | str:
        name = context.member or (self._source.name if self._options.ids == "keys" else None)
        if name is None or name == IN_MEMORY:
            return position
        return f"{name}#{position}" if position else name

    def _folders(self, context: StreamContext) -> tuple[str, ...]:
        return self._source.folders + member_folders(context.member)


def folder_columns(folders: Folders, options: Options, *, numbered_classes: bool) -> dict[str, list[object]]:
    """The label and split that the folders give an image."""
    found = options.folders.columns(folders, numbered_classes=numbered_classes)
    # With --labels, the name `label` is left for that table's column.
    return {"folder" if name == "label" and not options.sibling_labels else name: found[name] for name in found}


def decode_first(batches: Iterator[DecodedBatch]) -> Iterator[DecodedBatch]:
    """Decode the first two batches now. That is all of a single image, and only the start of an animation."""
    return chain(list(islice(batches, 2)), batches)


def _pair_images_with_labels(found: Iterator[Document], options: Options) -> Iterator[Document]:
    """Join `dump(X); dump(y)` into (X, y), for as long as the file goes on in such pairs."""
    for first in found:
        is_loaded = not first.context.member and not isinstance(first.value, LazyArray | ImageStream | dict)
        kind = kind_of(images := normalise(first.value), options) if is_loaded else None
        second = next(found, None) if kind is ValueKind.MANY or kind in SINGLE else None
        labels = second and normalise(second.value)
        if second and not kind_of(labels, options) and (kind in SINGLE or length_of(labels) == len(images)):
            yield first._replace(value=(images, labels))
            continue
        # No name may hold on to a dump once it is yielded, since the next one needs its memory.
        pending = [first] if second is None else [second, first]
        first = second = images = labels = None  # type: ignore[assignment]
        while pending:
            yield pending.pop()
        break
    yield from found


def _check_size(tables: list[ImageTable], context: StreamContext) -> None:
    """Check what a document's arrays would come to, before those that are still in their file are read."""
    if context.limit is None:
        return
    arrays = [array for t in tables for array in (t.images if isinstance(t.images, list) else [t.images])]
    sizes = [array.nbytes for array in arrays if isinstance(array, ARRAYS)]
    if any(isinstance(array, LazyArray) and array.nbytes > context.limit for array in arrays):
        raise limits.expansion_error(context.limit, "is truncated, or ")
    context.findings.budget.spend(sum(sizes))


def _as_source_error(error: Exception) -> SourceError:
    """A failed member fails its whole archive as a plain `SourceError`, whatever the member's own error was."""
    if isinstance(error, SourceError):
        return SourceError(error.problem, error.fix, flag=error.flag)
    return SourceError(str(error))
