"""The changes that will make one commit. They exist only in memory and in files that no manifest lists."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from msgspec import Raw
from msgspec.structs import replace

from imagestore._backends import BACKENDS
from imagestore._base import fileio
from imagestore._base.arrays import Array, Ints
from imagestore._base.errors import BadValueError, DiskError
from imagestore._base.interrupts import interrupt_safe_contextmanager
from imagestore._codecs.base import Codec
from imagestore._format.field import MAIN_FIELD, Field
from imagestore._format.internal import row_column, size_column
from imagestore._format.manifest import FieldEntry, Manifest, by_folder, encode_manifest
from imagestore._index import arrow, edits
from imagestore._index.columns import parse_columns
from imagestore._index.ids import Ids, are_strings, check_unique, parse_ids, to_arrow
from imagestore._index.part import Part
from imagestore._index.table import Index, require_found
from imagestore._read.snapshot import Snapshot, require_tag
from imagestore._storage.local import LocalFolder
from imagestore._write import cleanup
from imagestore._write import fields as field_entries
from imagestore._write.arguments import IDS, batches_by_field, lazy_images, lazy_values, new_ids
from imagestore._write.batch import Appendable
from imagestore._write.distributed import copies
from imagestore._write.distributed.copies import PendingCopy
from imagestore._write.distributed.spool import Spool
from imagestore._write.distributed.spooled import SpooledBatch
from imagestore._write.features import with_features
from imagestore._write.lineage import Author
from imagestore._write.pixels import PixelWriter, sizes_column
from imagestore._write.staging import Staging
from imagestore._write.tags import check_new_tag, without_history

if TYPE_CHECKING:
    import dask.array


@dataclass(frozen=True)
class _Draft:
    """All that a transaction has changed. It is immutable, so a rollback only restores the earlier draft."""

    fields: dict[str, FieldEntry]
    index: Index
    attrs: dict[str, Raw]
    tags: dict[str, int | None]  # None stands for the state that this transaction commits.
    dropped: tuple[str, ...]
    sources: Index | None = None  # Only a migration opens this table.
    # These wait for the commit, so that no worker writes pixels that are then rolled back.
    pending_copies: tuple[PendingCopy, ...] = ()
    next_id: int = 0
    edited: bool = False
    pruned: bool = False


class Transaction:
    """Changes on top of the `base` commit. The caller holds the lock, and commits what `prepare` returns."""

    def __init__(self, folder: LocalFolder, base: Manifest, open_parts: list[Part]) -> None:
        self.folder, self.base, self._open_parts = folder, base, open_parts
        self.staging = Staging(folder, base)
        self.migration = dict(base.migration)
        index = Index.open(folder, base.index, open_parts)
        self._draft = _Draft(base.fields, index, base.attrs, {**base.tags}, base.dropped, next_id=base.next_id)
        self._failure: str | None = None
        self._spool: Spool | None = None  # The pending copies read from this spool.
        self._resources = contextlib.ExitStack()

    @property
    def location(self) -> str:
        return self.folder.location()

    @property
    def fields(self) -> dict[str, FieldEntry]:
        return self._draft.fields

    @property
    def index(self) -> Index:
        return self._draft.index

    @property
    def attrs(self) -> dict[str, Raw]:
        return self._draft.attrs

    @property
    def dropped(self) -> tuple[str, ...]:
        return self._draft.dropped

    @property
    def sources(self) -> Index:
        """What migrations have taken in, keyed by the source's name."""
        if self._draft.sources is None:
            self._change(sources=Index.open(self.folder, self.base.sources, self._open_parts))
        assert self._draft.sources is not None
        return self._draft.sources

    def parts(self) -> list[Part]:
        """The parts in use, which the next transaction need not open and check again."""
        sources = self._draft.sources
        return [*self.index.parts, *(sources.parts if sources is not None else ())]

    def snapshot(self) -> Snapshot:
        """The rows as this transaction has them so far. No file is mapped, since a rollback may delete it."""
        if self._draft.pending_copies:
            raise BadValueError(
                f"The Dask arrays that this transaction appends to {self.location} cannot be read before it ends.",
                "Make this call after the block.",
            )
        return Snapshot(self.folder.unmapped(), replace(self.base, fields=self.fields), self.index, check_store=False)

    def close(self) -> None:
        """Let go of every file, which Windows could not otherwise delete."""
        self.staging.close()
        self._resources.close()
        self._open_parts = []
        self._change(index=Index(self.index.schema, ()), sources=None, pending_copies=())

    def _change(self, **changes: Any) -> None:
        self._draft = _Draft(**(vars(self._draft) | changes))

    @interrupt_safe_contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Undo the block's changes if it fails, so that the transaction can go on without them."""
        before = self._draft
        try:
            yield
        except BaseException:
            self._draft = before
            raise

    @contextlib.contextmanager
    def _track_write_errors(self) -> Iterator[None]:
        try:
            with fileio.translate_os_errors(self.folder.root):
                yield
        except OSError as error:
            self._failure = str(error)  # After a failed sync, earlier writes may be lost as well.
            raise

    def append(
        self,
        images: object,
        ids: Any = None,
        *,
        columns: Any = None,
        fields: Any = None,
        layout: str | None = None,
    ) -> Ids:
        """Check a batch whole, then write it. See `ImageStore.append`."""
        if isinstance(images, Mapping):
            if ids is not None:
                raise BadValueError("A mapping's keys are its ids. Leave ids out, or pass list(images.values()).")
            images, ids = list(images.values()), list(images)
        lazy = lazy_values(ids, columns)
        if ids is not None and IDS not in lazy:
            ids = parse_ids(ids)
        batches = batches_by_field(images, {} if fields is None else fields, ids, layout, self.fields, self.location)
        count = len(batches[MAIN_FIELD])
        if not count:
            return self._index_rows(ids, columns, count)[0]
        entries = self._settle_entries(batches)
        if isinstance(images, SpooledBatch):
            self._spool = images.spool
        elif (arrays := lazy_images(batches, entries)) or lazy:
            if not lazy:
                self._index_rows(ids, columns, count)  # Find mistakes in the ids and columns before a long computation.
            spooled, computed = self._compute(arrays, lazy)
            batches |= spooled
            ids = computed.pop(IDS, ids)
            columns = {**columns, **computed} if computed else columns
        ids, values = self._index_rows(ids, columns, count)

        pending_copies = self._draft.pending_copies
        with self._track_write_errors():
            for name, batch in batches.items():
                entries[name], field_columns, field_copies = self._write_field(name, entries[name], batch)
                values |= field_columns
                pending_copies += field_copies
            index = self.staging.save_large_parts(edits.append_rows(self.index, values), self._generation)
        self._change(fields=entries, index=index, pending_copies=pending_copies)
        if not are_strings(ids):
            self.reserve_ids_below(int(ids.max()) + 1)
        return ids

    def _write_field(
        self, name: str, entry: FieldEntry, batch: Appendable
    ) -> tuple[FieldEntry, edits.Columns, tuple[PendingCopy, ...]]:
        """Write one field's images. Returns its new entry, its index columns and the copies left to workers."""
        writer = PixelWriter(self.staging, BACKENDS[self.base.backend], name, entry)
        columns = writer.write(batch)
        return writer.field, columns, tuple(writer.pending_copies)

    def _settle_entries(self, batches: dict[str, Appendable]) -> dict[str, FieldEntry]:
        """The fields' entries once they have accepted these batches."""
        entries = dict(self.fields)
        for name, batch in batches.items():
            entries[name] = entries.get(name) or self.new_entry(name, Field(), besides=entries)
            entries[name] = self._settle_entry(name, entries[name], batch, main=entries[MAIN_FIELD])
        return entries

    def _settle_entry(self, name: str, entry: FieldEntry, batch: Appendable, main: FieldEntry) -> FieldEntry:
        subject = self.location if name == MAIN_FIELD else f"Field {name!r} of {self.location}"
        sizes_vary = None in (main.shape or ())
        return field_entries.settle_entry(entry, batch, self.base.backend, subject, sizes_vary=sizes_vary)

    def new_entry(self, name: str, options: Field, besides: Mapping[str, FieldEntry] | None = None) -> FieldEntry:
        """The entry for a further field, in a folder that no snapshot uses, nor any of the fields in `besides`."""
        taken = {*by_folder(besides or self.fields), *self.dropped}
        # A field that is added to a store with images also keeps clear of any folder that the user has put there.
        has_images = self.fields[MAIN_FIELD].rows
        folder = field_entries.choose_folder(
            name, lambda folder: folder not in taken and (not has_images or cleanup.is_free(self.folder, folder))
        )
        return replace(field_entries.new_entry(name, options, self.base.backend), folder=folder)

    def declare_field(self, name: str, options: Field) -> None:
        """Give these options to a field that has no images yet, or to a new one."""
        old = self.fields.get(name) or self.new_entry(name, options)
        entry = replace(field_entries.new_entry(name, options, self.base.backend), folder=old.folder)
        self._change(fields=self.fields | {name: entry})

    def write_field(self, name: str, entry: FieldEntry, batch: Appendable) -> tuple[FieldEntry, edits.Columns]:
        """Write images for a field that is not among `fields` yet. Returns its new entry and its index columns."""
        entry = self._settle_entry(name, entry, batch, main=self.fields[MAIN_FIELD])
        with self._track_write_errors():
            return self._write_field(name, entry, batch)[:2]

    def _index_rows(self, ids: object, columns: object, count: int) -> tuple[Ids, edits.Columns]:
        """The ids of a batch, and the ids and user's columns as the index will hold them."""
        ids = new_ids(None if ids is None else parse_ids(ids), count, self.index, self._draft.next_id, self.location)
        values = parse_columns(columns, count, self.index.types)
        if not count:
            return ids, {}
        _, unified = edits.unify_schema(self.index.schema, {"id": to_arrow(ids), **values})
        return ids, unified

    def _compute(
        self, arrays: dict[str, tuple["dask.array.Array", Codec]], values: dict[object, "dask.array.Array"]
    ) -> tuple[dict[str, SpooledBatch], dict[object, Array]]:
        """Compute Dask arrays: those of images into the spool, and those of ids and columns into memory."""
        from imagestore._write.distributed import dask_arrays

        if self._spool is None:
            workers = self._resources.enter_context(contextlib.closing(dask_arrays.current_workers()))
            self._spool = self._resources.enter_context(contextlib.closing(Spool(self.folder.root, workers)))
        return dask_arrays.compute(arrays, values, self._spool)

    def reserve_ids_below(self, next_id: int) -> None:
        """Never hand out an id below this one."""
        self._change(next_id=max(self._draft.next_id, next_id))

    def next_ids(self, count: int) -> Ids:
        """The ids that so many rows would get if none were given."""
        return new_ids(None, count, self.index, self._draft.next_id, self.location)

    def declare_columns(self, schema: pa.Schema) -> None:
        """Add columns after the others. A store that has no rows yet may get its kind of ids too."""
        self._change(index=Index(schema, self.index.parts))

    def _positions(self, ids: Ids) -> Ints:
        return require_found(self.index, ids, self.index.find(ids), self.location)

    def update(self, ids: object, columns: object, *, avoid_deltas: bool = False) -> None:
        """See `ImageStore.update`, and `edits.update_rows` for `avoid_deltas`."""
        ids = parse_ids(ids)
        check_unique(ids, "Give each id one value.")
        positions, values = self._positions(ids), parse_columns(columns, len(ids), self.index.types)
        if len(ids) and values:
            self.edit(edits.update_rows(self.index, positions, values, avoid_deltas=avoid_deltas))

    def delete(self, ids: object) -> None:
        """See `ImageStore.delete`."""
        positions = self._positions(parse_ids(ids))
        if len(positions):
            self.edit(edits.delete_rows(self.index, positions))

    def prune(self) -> None:
        """See `ImageStore.prune`."""
        self._change(pruned=True)

    def allow_variable_size(self, name: str) -> None:
        """Let a fixed-size field take images of any size. No pixel moves, since both are stored alike."""
        geometry = self.fields[name].geometry
        if not (geometry and geometry.is_fixed_size):
            return
        entry, rows_per_image = field_entries.as_variable_size(self.fields[name], self.base.backend)

        def place_columns(columns: edits.Columns) -> edits.Columns:
            rows = arrow.from_numbers(arrow.numbers(columns[row_column(name)]) * rows_per_image)
            return {
                row_column(name): rows,
                size_column(name): sizes_column(np.full((len(rows), 2), geometry.size)),
            }

        self.edit(edits.rewrite_parts(self.index, place_columns))
        self._change(fields=self.fields | {name: entry})

    def cast_column(self, name: str, data_type: pa.DataType) -> None:
        """Give a column a type that holds all its values, such as bytes in place of text."""
        self.edit(edits.cast_column(self.index, name, data_type))

    def edit(self, index: Index | None = None, **changes: Any) -> None:
        """Change the draft in a way that earlier snapshots must not see, which starts a generation."""
        self._change(edited=True, **changes)  # New files are named for that generation.
        if index is not None:
            with self._track_write_errors():
                self._change(index=self.staging.save_large_parts(index, self._generation))

    def tag(self, name: str) -> None:
        """See `ImageStore.tag`. It names the state that this transaction commits."""
        check_new_tag(self._draft.tags, name, self.location)
        self._change(tags=self._draft.tags | {name: None})

    def untag(self, name: str) -> None:
        """See `ImageStore.untag`. It counts as an edit, so that the version's files stay until the next prune."""
        require_tag(self._draft.tags, name, self.location)
        self.edit(tags={other: generation for other, generation in self._draft.tags.items() if other != name})

    def record_sources(self, names: object, columns: object) -> None:
        """Add rows to `sources`, or set these columns of the rows that it has."""
        names = parse_ids(names)
        check_unique(names, "Record each source once.")
        self._change(sources=edits.set_source_rows(self.sources, names, parse_columns(columns, len(names))))

    @property
    def _generation(self) -> int:
        return self.base.generation + self._draft.edited

    def _run_pending_copies(self) -> None:
        if self._spool:
            waits = copies.start(self.folder, self._draft.pending_copies, self._spool.workers)
            self._change(pending_copies=())
            while waits:  # Dropping each wait as it ends lets its spool files be deleted.
                waits.pop(0)()

    def prepare(self, author: Author) -> Manifest:
        """Make every change durable, and return the manifest that commits them."""
        if self._failure:
            raise DiskError(f"The transaction was rolled back, since one of its writes failed: {self._failure}")
        base = self.base
        with self._track_write_errors():
            self._change(index=self.staging.save_parts(self.index, self._generation))
            if self._draft.sources is not None:
                self._change(sources=self.staging.save_parts(self.sources, "sources"))
            if self._draft.edited:
                self._save_history(base)
            has_new_tag = None in self._draft.tags.values()
            manifest = author.sign(base, self._manifest(), ends_generation=has_new_tag)
            if has_new_tag:  # A tag ends its generation, so that no later append joins the version.
                self._save_history(manifest)
                manifest = replace(manifest, generation=manifest.generation + 1)
            if self._draft.pruned:
                manifest = self._prune(manifest)
            self.staging.sync()
            self._run_pending_copies()
        return manifest

    def _save_history(self, manifest: Manifest) -> None:
        """Save the last state of a generation."""
        self.staging.create(manifest.history_name(manifest.generation)).write(0, encode_manifest(manifest))

    def _manifest(self) -> Manifest:
        base, draft = self.base, self._draft
        manifest = replace(
            base,
            generation=self._generation,
            next_id=draft.next_id,
            fields=draft.fields,
            index=self.index.entry(),
            sources=base.sources if draft.sources is None else self.sources.entry(),
            migration=self.migration,
            attrs=draft.attrs,
            tags={name: self._generation if tagged is None else tagged for name, tagged in draft.tags.items()},
            dropped=tuple(name for name in draft.dropped if name in base.folders),
        )
        # Earlier snapshots need what they needed until they are pruned, and a reader checks their files too.
        has_history = draft.tags or base.oldest_generation < self._generation
        return with_features(manifest, self.index.features.union(base.features if has_history else ()))

    def _prune(self, manifest: Manifest) -> Manifest:
        pruned = without_history(self.folder, manifest)
        for name in set(manifest.dropped) - set(pruned.dropped):
            self.staging.claim(name)
        return pruned if pruned.tags else with_features(pruned, self.index.features)
