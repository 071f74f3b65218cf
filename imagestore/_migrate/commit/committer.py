"""Buffers decoded batches and commits them, together with how far each source has come."""

from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from imagestore._base.errors import SourceError
from imagestore._format.field import MAIN_FIELD
from imagestore._migrate.commit.append import (
    DryRunIds,
    QueuedBatch,
    append_batches,
    errors_stop_the_run,
    index_columns,
    split_into_appends,
)
from imagestore._migrate.commit.palettes import record_palettes
from imagestore._migrate.commit.pixel_format import (
    RGB,
    PixelFormat,
    check_compression_holds,
    check_field_format,
    check_format,
    mixes_grey_and_colour,
)
from imagestore._migrate.commit.sizes import SizeEstimate
from imagestore._migrate.commit.target import Target, migration_of, mode_key
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.report import Report
from imagestore._migrate.common.types import DecodedBatch, Source
from imagestore._migrate.find.source_table import SourceEntry, as_columns
from imagestore._store import ImageStore, transaction_on
from imagestore._write.transaction import Transaction

# A commit takes milliseconds, so small files share one. Where a group ends can decide a column's type,
# so it depends on the sources alone, and never on the clock or on the number of workers.
COMMIT_BYTES = 32 << 20
_COMMIT_SOURCE_BYTES = 128 << 20
_COMMIT_BATCHES = 8192
# Spooled pixels take no memory, so while one commit runs, this much may gather for the next.
_SPOOLED_BYTES_PER_WORKER = 1 << 30
_SPOOLED_ENTRIES = 4 * _COMMIT_BATCHES


class _CommitGroup(NamedTuple):
    """Batches and source entries that must be committed together."""

    batches: list[QueuedBatch]
    entries: list[SourceEntry]
    size: int


class Committer:
    """Commits on a background thread while decoding goes on. In a dry run it only fills in the report."""

    def __init__(self, target: Target, options: Options, report: Report) -> None:
        self._target, self._options, self._report = target, options, report
        self._batches: list[QueuedBatch] = []
        self._entries: list[SourceEntry] = []
        self._bytes = self._source_bytes = 0
        self._waiting_groups: list[_CommitGroup] = []  # These wait for the running commit.
        self._sizes: dict[str, set[tuple[int | None, ...]]] = {}  # Each field has one size, or (None, None).
        self._tile: tuple[int, int] | None = None
        self.size = SizeEstimate()
        self._thread: ThreadPoolExecutor | None = None
        self._running_commit: Future[None] | None = None
        self._formats: dict[str, PixelFormat] = {}
        self._field_names = list(target.fields)
        self._dry_run_ids = DryRunIds(target) if target.is_dry_run and options.ids == "keys" else None
        # A dry run collects its index rows here, if this is set to a list.
        self.dry_run_columns: list[dict[str, pa.Array]] | None = None
        for name, field in target.fields.items():
            if field.shape and field.dtype:
                mode = migration_of(target.store).get(mode_key(name)) or None
                self._formats[name] = PixelFormat(dtype=np.dtype(field.dtype), channels=field.shape[2:], mode=mode)
                self._sizes[name] = {field.shape[:2]}

    @property
    def has_images(self) -> bool:
        """Whether the store has images, which fix its dtype and channels."""
        return self._target.store is not None and bool(self._report.images or len(self._target.store))

    def add_source(
        self, source: Source, batches: Iterable[DecodedBatch], make_entry: Callable[[int, bool], SourceEntry] | None
    ) -> None:
        """Add a source's batches. On an error, drop those that are not yet part of a commit group.

        `make_entry(images, is_done)` gives the source's row for the table of sources.
        """
        added = 0
        first, bytes_before, formats_before = len(self._batches), self._bytes, self._formats
        try:
            for batch in batches:
                self._check_format(source, batch)
                if added and self._is_commit_due():
                    if make_entry:
                        self._entries.append(make_entry(added, False))
                    first, bytes_before, formats_before = 0, 0, self._formats
                    self._end_group()
                self._batches.append(QueuedBatch([source.name], batch))
                self._bytes += sum(images.nbytes for images in batch.by_field().values())
                added += len(batch)
        except BaseException:
            del self._batches[first:]
            self._bytes, self._formats = bytes_before, formats_before
            raise
        if make_entry:
            self._source_bytes += source.size
            self.add_entry(make_entry(added, True))

    def add_small_files(self, first: Source, batch: DecodedBatch, entries: list[SourceEntry]) -> None:
        """Add a batch that has one image from each of many sources."""
        self._check_format(first, batch)
        self._batches.append(QueuedBatch([entry.name for entry in entries], batch))
        self._bytes += batch.nbytes
        self._entries += entries[:-1]
        self.add_entry(entries[-1])

    def add_entry(self, entry: SourceEntry) -> None:
        self._entries.append(entry)
        if self._is_commit_due():
            self._end_group()

    def commit(self) -> None:
        """Commit everything that was added, and return once it is durable."""
        self._end_group()
        self._start_commit()
        self._await_commit()

    def describe_images(self) -> str:
        """The shape and dtype of the store's images, such as "300x300x3 uint8", and of each extra field."""
        if MAIN_FIELD not in self._sizes:
            return ""
        extra = [f"the field {name!r} is {self._describe_field(name)}" for name in self._sizes if name != MAIN_FIELD]
        return "; ".join([self._describe_field(MAIN_FIELD), *extra])

    def _describe_field(self, name: str) -> str:
        (size,), pixel_format = self._sizes[name], self._formats[name]
        is_fixed_size = bool(size[0])
        shape = (*(size if is_fixed_size else ("H", "W")), *pixel_format.channels)
        description = f"{'x'.join(map(str, shape))} {pixel_format.dtype.name}"
        return description if is_fixed_size else f"{description}, of mixed sizes"

    def _check_format(self, source: Source, batch: DecodedBatch) -> None:
        self._target.require_fields(self._field_names)
        known, formats = self._formats, {MAIN_FIELD: self._main_format(source, batch)}
        for name in self._target.extra_fields:
            if name not in batch.fields:
                raise SourceError(f"{source.path}: has no partner in --field {name}.")
            formats[name] = check_field_format(known.get(name), name, source, batch.fields[name])
        self._formats = formats

    def _main_format(self, source: Source, batch: DecodedBatch) -> PixelFormat:
        known = self._formats.get(MAIN_FIELD)
        # Once a group of grey files has ended, the store has one channel for good.
        if mixes_grey_and_colour(known, batch) and (batch.mode == "L" or MAIN_FIELD not in self._sizes):
            self._report.notes.add(source.name, ["grey and colour files are mixed, so all read as RGB"])
            return RGB
        check_compression_holds(self._options.compression, source, batch)
        return check_format(known, source, batch, is_settled=self.has_images, skip_errors=self._options.skip_errors)

    def _is_commit_due(self) -> bool:
        is_large = self._bytes >= COMMIT_BYTES or self._source_bytes >= _COMMIT_SOURCE_BYTES
        return is_large or max(len(self._batches), len(self._entries)) >= _COMMIT_BATCHES

    def _end_group(self) -> None:
        """Turn what is buffered into a commit group, and start to commit it if that is due."""
        if not self._batches and not (self._entries and self._sizes):
            return  # A file that holds only labels does not create a store.
        group = _CommitGroup(batches=self._batches, entries=self._entries, size=self._bytes)
        self._batches, self._entries, self._bytes, self._source_bytes = [], [], 0, 0
        sizes = {name: set(known) for name, known in self._sizes.items()}
        for _, batch in group.batches:
            for name, images in batch.by_field().items():
                sizes.setdefault(name, set()).update(images.sizes)
        count = sum(len(batch) for _, batch in group.batches)
        pixel_bytes = sum(pixel_format.pixel_bytes for pixel_format in self._formats.values())
        mean_pixels = group.size / max(count, 1) / max(pixel_bytes, 1)
        if not self._report.images:
            self._tile = self._target.tile_for(mean_pixels)
        for _, batch in group.batches:
            self.size.add(batch, self._formats, self._tile)
        if self._target.is_dry_run:
            self._add_dry_run_columns(group)
        elif self._target.is_resumable:
            self._target.open_or_create(self._tile, self._formats)
            self._waiting_groups.append(group)
            if not self._can_buffer():
                self._start_commit()
        else:
            store = self._target.open_or_create(self._tile, self._formats)
            # Objects go in one transaction. They cannot be resumed, so a second try would add duplicates.
            if not self._report.images:
                self._target.resources.enter_context(transaction_on(store))
            with transaction_on(store) as transaction:
                self._write(transaction, group)
        self._sizes = {name: {(None, None)} if len(found) > 1 else found for name, found in sizes.items()}
        self._report.images += count

    def _can_buffer(self) -> bool:
        """Whether there is room to go on decoding rather than wait for the running commit."""
        spool = self._target.spool
        if not (spool and self._running_commit and not self._running_commit.done()):
            return False
        is_few = sum(len(group.batches) + len(group.entries) for group in self._waiting_groups) < _SPOOLED_ENTRIES
        return (
            is_few
            and sum(group.size for group in self._waiting_groups) < _SPOOLED_BYTES_PER_WORKER * spool.workers.count
        )

    def _await_commit(self) -> None:
        running, self._running_commit = self._running_commit, None
        if running:
            running.result()

    def _start_commit(self) -> None:
        """Start to commit the waiting groups. For a large one, return only once its memory is free."""
        self._await_commit()
        groups, self._waiting_groups = self._waiting_groups, []
        if not groups:
            return
        is_large = groups[0].size > 2 * COMMIT_BYTES and not self._target.spool
        written: Future[None] = Future()

        def commit(store: ImageStore) -> None:
            with transaction_on(store) as transaction:
                for group in groups:
                    self._write(transaction, group)
                    group.batches.clear()
                written.set_result(None)

        if self._thread is None:
            self._thread = self._target.resources.enter_context(ThreadPoolExecutor(1))
        assert self._target.store is not None
        self._running_commit = self._thread.submit(commit, self._target.store)
        if is_large:
            wait([written, self._running_commit], return_when=FIRST_COMPLETED)
            if not written.done():
                self._await_commit()

    def _write(self, transaction: Transaction, group: _CommitGroup) -> None:
        for batches in split_into_appends(group.batches):
            with errors_stop_the_run(batches):
                notes = append_batches(
                    transaction, batches, self._formats, self._target.spool, keys_are_ids=self._options.ids == "keys"
                )
            self._report.notes.add(batches[0].source_names[0], notes)
        if group.entries:
            transaction.record_sources(*as_columns(group.entries))
        transaction.migration["options"] = self._options.to_json()
        if group.batches:
            for name, pixel_format in self._formats.items():
                transaction.migration[mode_key(name)] = pixel_format.mode or ""
            record_palettes(transaction.migration, [batch for _, batch in group.batches])

    def _add_dry_run_columns(self, group: _CommitGroup) -> None:
        """Add the group's columns and their size to the report, and write nothing."""
        report = self._report
        for batches in split_into_appends(group.batches):
            with errors_stop_the_run(batches):
                values = index_columns(batches)
            if self._dry_run_ids:
                self._dry_run_ids.add(batches, values["key"])
            report.columns += [name for name in values if name not in report.columns]
            report.column_bytes += sum(column.nbytes for column in values.values())
            if self.dry_run_columns is not None:
                self.dry_run_columns.append(values)
