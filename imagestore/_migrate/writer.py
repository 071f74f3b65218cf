"""Batches go into the store, and each commit says how far their sources have come."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from imagestore._errors import BadTypeError, BadValueError, SourceError
from imagestore._layout import MAIN_FIELD, dtype_name
from imagestore._migrate import columns
from imagestore._migrate.model import Batch, Source
from imagestore._migrate.options import Options
from imagestore._migrate.record import Entry, Row, as_columns
from imagestore._migrate.report import Report
from imagestore._migrate.target import Target, migration_of
from imagestore._store import ImageStore
from imagestore._write.transaction import Transaction

# A commit costs milliseconds, so small files share one. A stopped run loses no more than this.
COMMIT_BYTES = 32 << 20
_COMMIT_BATCHES = 8192
_COMMIT_SECONDS = 5.0
_WORTH_AN_APPEND = 256  # images
_INDEX_BYTES = 40  # an image, about


class MixedModesError(BadValueError):
    """Not a fault of one file, so --skip-errors does not pass over it."""


class _Form(NamedTuple):
    dtype: np.dtype[Any]
    channels: tuple[Any, ...]
    mode: str | None

    def __str__(self) -> str:
        return self.mode or f"{self.dtype.name} (H, W{''.join(f', {size}' for size in self.channels)})"


class _Pending(NamedTuple):
    names: list[str]  # of the one source, or of each image's
    batch: Batch


class Writer:
    def __init__(self, target: Target, options: Options, report: Report, *, is_resumable: bool) -> None:
        self._target, self._options, self._report = target, options, report
        self._is_resumable = is_resumable
        self._batches: list[_Pending] = []
        self._entries: list[Row] = []
        self._bytes, self._since = 0, time.monotonic()
        self._sizes: set[tuple[int | None, ...]] = set()
        self._tile: Any = ()
        self._thread: ThreadPoolExecutor | None = None
        self._syncing: Future[None] | None = None
        self._form: _Form | None = None
        self.unwritten: list[Any] | None = None  # set it to have a dry run keep its index rows
        field = target.field
        if field and field.shape and field.dtype:
            self._form = _Form(np.dtype(field.dtype), field.shape[2:], migration_of(target.store).get("mode") or None)
            self._sizes.add(field.shape[:2])

    @property
    def has_images(self) -> bool:
        """Whether the store has some, so that its dtype and channels are settled."""
        return self._target.store is not None and bool(self._report.images or len(self._target.store))

    def take(self, source: Source, batches: Iterable[Batch], entry: Callable[[int, bool], Entry] | None) -> int:
        """Write a source's batches, or on an error as few as possible. `entry(images, is_done)` records it."""
        taken, first, bytes_before, form_before = 0, len(self._batches), self._bytes, self._form
        try:
            for batch in batches:
                self._admit(source, batch)
                if taken and self._is_due():
                    self._entries += [entry(taken, False)] if entry else []
                    first, bytes_before, form_before = 0, 0, self._form
                    self._start_commit()
                self._batches.append(_Pending([source.name], batch))
                self._bytes += batch.nbytes
                taken += len(batch)
        except BaseException:
            del self._batches[first:]
            self._bytes, self._form = bytes_before, form_before
            raise
        if entry:
            self.remember(entry(taken, True))
        return taken

    def take_samples(self, first: Source, batch: Batch, entries: list[Row]) -> None:
        """Write a batch that has one image from each of many sources."""
        self._admit(first, batch)
        self._batches.append(_Pending([entry[0] for entry in entries], batch))
        self._bytes += batch.nbytes
        self._entries += entries[:-1]
        self.remember(entries[-1])

    def remember(self, entry: Row) -> None:
        self._entries.append(entry)
        if self._is_due():
            self._start_commit()

    def _is_due(self) -> bool:
        is_full = self._bytes >= COMMIT_BYTES or max(len(self._batches), len(self._entries)) >= _COMMIT_BATCHES
        return is_full or time.monotonic() - self._since >= _COMMIT_SECONDS

    def _admit(self, source: Source, batch: Batch) -> None:
        image, known = batch.images[0], self._form
        form = (image.dtype, image.shape[2:], batch.mode)
        if form == known:
            return
        try:
            new = _Form(np.dtype(dtype_name(image.dtype)), *form[1:])
        except (BadTypeError, BadValueError) as error:
            raise SourceError(f"{source.path}: {error}") from error
        if known is None:
            self._form = new
        elif new[:2] != known[:2] or (new.mode and known.mode and new.mode != known.mode):
            raise self._mixed(source, new, known)

    def _mixed(self, source: Source, new: _Form, known: _Form) -> Exception:
        problem = f"{source.path}: has {new} images, and those before it are {known}."
        depths = {form.dtype.name for form in (new, known)}
        if (len(depths) > 1 and depths != {"uint8", "uint16"}) or max((1, *new.channels, *known.channels)) > 4:
            return SourceError(f"{problem} A store has one dtype and channel count: migrate it into another.")
        counts = [(*form.channels, 1)[0] for form in (new, known)]
        both = ("RGB" if {3, 4} & set(counts) else "L") + "A" * bool({2, 4} & set(counts))
        fix = f"Pass --mode {both}16 to keep every bit, or --mode {both}8" if len(depths) > 1 else f"Pass --mode {both}"
        if self.has_images:
            same = ("L", "LA", "RGB", "RGBA")[counts[1] - 1] + str(8 * known.dtype.itemsize) * (len(depths) > 1)
            fix = f"{fix} and a new store, or --mode {same} to go on with this one"
        is_skipped = self._options.skip_errors and not new.mode  # an odd array among many is likely no image
        return (SourceError if is_skipped else MixedModesError)(f"{problem} {fix}.")

    def commit(self) -> None:
        """Return once all that was taken is durable."""
        self._start_commit()
        self._await_commit()

    def _await_commit(self) -> None:
        syncing, self._syncing = self._syncing, None
        if syncing:
            syncing.result()

    def _start_commit(self) -> None:
        """Return once the memory of a large batch is free. The rest of the commit goes on meanwhile."""
        self._await_commit()
        batches, entries, size = self._batches, self._entries, self._bytes
        if not batches and not (entries and self._sizes):
            return  # a file of labels alone begins no store
        self._batches, self._entries, self._bytes = [], [], 0
        sizes = {sides for _, batch in batches for sides in _sizes_in(batch)}
        count = sum(len(batch) for _, batch in batches)
        mean_pixels = size / max(count, 1) / self._pixel_bytes()
        if self._target.is_dry_run:
            self._rehearse(batches, mean_pixels)
        elif self._is_resumable:
            store = self._target.opened(mean_pixels, uses_record=True)
            self._write_on_a_thread(store, batches, entries, is_large=size > 2 * COMMIT_BYTES)
        else:
            store = self._target.opened(mean_pixels, uses_record=False)
            if not self._report.images:  # all or nothing: a second try would double what was committed
                self._target.held.enter_context(store._transaction())
            with store._transaction() as transaction:
                self._write(transaction, batches, entries)
        self._sizes = {(None, None)} if len(self._sizes | sizes) > 1 else self._sizes | sizes
        self._report.images += count
        self._since = time.monotonic()

    def _write_on_a_thread(
        self, store: ImageStore, batches: list[_Pending], entries: list[Row], *, is_large: bool
    ) -> None:
        written: Future[None] = Future()

        def commit() -> None:
            with store._transaction() as transaction:
                self._write(transaction, batches, entries)
                batches.clear()
                written.set_result(None)

        if self._thread is None:
            self._thread = self._target.held.enter_context(ThreadPoolExecutor(1))
        self._syncing = self._thread.submit(commit)
        if is_large:
            wait([written, self._syncing], return_when=FIRST_COMPLETED)
            if not written.done():
                self._await_commit()

    def _write(self, transaction: Transaction, batches: list[_Pending], entries: list[Row]) -> None:
        for group in _grouped(batches):
            self._append(transaction, group)
        if entries:
            transaction.record_sources(*as_columns(entries))
        transaction.migration["options"] = self._options.to_json()
        transaction.migration["mode"] = (self._form and self._form.mode) or ""

    def _pixel_bytes(self) -> int:
        return 1 if self._form is None else self._form.dtype.itemsize * math.prod(self._form.channels)

    def _append(self, transaction: Transaction, group: list[_Pending]) -> None:
        images = group[0].batch.images if len(group) == 1 else [*chain.from_iterable(b.images for _, b in group)]
        shape = transaction.fields[MAIN_FIELD].shape
        if shape and shape[0] and any(size != shape[:2] for _, batch in group for size in _sizes_in(batch)):
            transaction.allow_any_size(MAIN_FIELD)
        values = _columns_of(group)
        fitting = columns.fitting(values, transaction.index.schema)
        self._report.notes.add(group[0].names[0], columns.displaced(values, fitting))
        layout = "HW" if images[0].ndim == 2 else "HWC"
        if self._options.ids != "keys":
            transaction.append(images, columns=fitting, layout=layout)
            return
        try:
            ids = values["key"].cast(pa.string()) if transaction.index.has_string_ids else values["key"]
            transaction.append(images, ids, columns=fitting, layout=layout)
        except (BadValueError, BadTypeError, pa.ArrowException) as error:
            names = " to ".join(dict.fromkeys((group[0].names[0], group[-1].names[-1])))
            raise BadValueError(
                f"--ids keys cannot use the keys of {names}: {str(error).partition('. ')[0]}. Migrate into a new "
                "store without --ids keys: ids then count up, and the columns source and key say which is which."
            ) from error

    def _rehearse(self, batches: list[_Pending], mean_pixels: float) -> None:
        report = self._report
        if self._tile == ():
            self._tile = self._target.tile_for(mean_pixels)
        tile = np.array(self._tile or (1, 1))
        for group in _grouped(batches):
            values = _columns_of(group)
            report.columns += [name for name in values if name not in report.columns]
            sizes = np.array([image.shape[:2] for _, batch in group for image in batch.images])
            pixels = int((-(-sizes // tile) * tile).prod(axis=1).sum())
            report.disk_bytes += pixels * self._pixel_bytes() + _INDEX_BYTES * len(sizes)
            report.disk_bytes += sum(column.nbytes for column in values.values())
            if self.unwritten is not None:
                self.unwritten.append(values)

    def described(self) -> str:
        """Such as "300x300x3 uint8"."""
        if self._form is None or not self._sizes:
            return ""
        (size,) = self._sizes
        sides = "x".join(map(str, (*(size if size[0] else ("H", "W")), *self._form.channels)))
        return f"{sides} {self._form.dtype.name}" + ("" if size[0] else ", of mixed sizes")


def _sizes_in(batch: Batch) -> set[tuple[int, ...]]:
    images = batch.images
    return {images.shape[1:3]} if isinstance(images, np.ndarray) else {image.shape[:2] for image in images}


def _grouped(batches: list[_Pending]) -> Iterator[list[_Pending]]:
    """Long batches alone, and each run of short ones together."""
    short: list[_Pending] = []
    for item in batches:
        if len(item.batch) < _WORTH_AN_APPEND:
            short.append(item)
            continue
        yield from [short, [item]] if short else [[item]]
        short = []
    if short:
        yield short


def _columns_of(group: list[_Pending]) -> dict[str, Any]:
    batches = [batch for _, batch in group]
    lengths = list(map(len, batches))
    names = chain.from_iterable(names * (len(batch) // len(names)) for names, batch in group)
    values = {
        "source": pa.array(list(names), pa.large_string()),
        "key": columns.joined([batch.keys for batch in batches]),
    }
    for name in dict.fromkeys(chain.from_iterable(batch.columns for batch in batches)):
        parts = [batch.columns.get(name, [None] * length) for batch, length in zip(batches, lengths, strict=True)]
        values[name] = columns.joined(parts)
    return values
