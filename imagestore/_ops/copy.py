"""Writing a store or a view as a new store, whole, cropped or transformed."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from imagestore._base import fileio
from imagestore._base.arrays import Ints, as_numpy
from imagestore._base.errors import (
    BadTypeError,
    BadValueError,
    DamagedStoreError,
    ImageStoreError,
    PathExistsError,
    PathNotFoundError,
)
from imagestore._base.interrupts import interrupt_safe_contextmanager
from imagestore._base.progress import progress_bar
from imagestore._base.warn import warn
from imagestore._format.compression import ORIGINAL, can_hold, holds_files
from imagestore._format.field import MAIN_FIELD, Field
from imagestore._index.boxes import is_box_type
from imagestore._index.columns import parse_column_types
from imagestore._index.edits import unify_schema
from imagestore._index.table import Index
from imagestore._ops.transfer import (
    ImageTransform,
    as_appendable,
    batch_positions,
    compression_of_new_pixels,
    fields_of,
    inherited_options,
    no_files_error,
    read_transformed,
    read_unchanged,
)
from imagestore._read.crop import crop_positions
from imagestore._read.region import AnyRegion, take_region
from imagestore._read.selection import Selection, require_same_sizes
from imagestore._read.snapshot import Snapshot
from imagestore._storage.folder import Folder, MissingFileError, is_url
from imagestore._storage.local import LocalFolder
from imagestore._write import writer
from imagestore._write.attrs import replace_attrs
from imagestore._write.batch import Appendable, shape_matches
from imagestore._write.lock import TIMEOUT
from imagestore._write.transaction import Transaction

_FIELD_OPTIONS = ("shape", "dtype", "tile", "compression")
_OPTIONS = ("backend", *_FIELD_OPTIONS, "fields", "columns", "overwrite")


class _CopyBatch(NamedTuple):
    """The arguments of one append."""

    table: pa.Table
    images: Any
    fields: dict[str, Appendable]
    layout: str | None  # Only what a user's function returned needs one.


def copy(
    source: Selection,
    dest: Path,
    options: Mapping[str, Any],
    region: AnyRegion | None = None,
    transform: ImageTransform | None = None,
    after_batch: Callable[[Transaction], None] = lambda _: None,
) -> None:
    """Write `source` to `dest` in one commit. `options` are those of `ImageStore.create`."""
    selections = fields_of(source)
    _check_arguments(selections, dest, options, region)
    backend = writer.backend_for(dest, options.get("backend"))
    image, extra_fields = _choose_fields(
        selections, options, backend, cropped=region is not None, transformed=transform is not None
    )
    columns = parse_column_types(options.get("columns"))
    for name in columns.keys() & source.index.types.keys():
        unify_schema(pa.schema(columns), {name: source.column(name)})  # This refuses a type that would lose values.

    batches = _read_batches(selections, {MAIN_FIELD: image, **extra_fields}, region, transform)
    first = list(islice(batches, 1))
    sizes_may_vary = False
    if first and transform is not None:
        if "compression" not in options and not _can_hold(image, first[0].images):
            image = Field(shape=image.shape, dtype=image.dtype)
        # What the function makes of one batch of mixed sizes says nothing about the next.
        sizes_may_vary = image.shape is None and not source.reader.geometry.is_fixed_size

    with _destination(dest, overwrite=options.get("overwrite", False)) as folder:
        writer.create(folder, backend, image, extra_fields, overwrite=False)
        empty = Snapshot.open(folder).ref
        with writer.StoreWriter(folder, TIMEOUT).transaction(empty, [], lambda _: None) as transaction:
            transaction.declare_columns(pa.schema(source.index.types | columns))
            replace_attrs(transaction, source.snapshot.manifest.attrs)
            _append_batches(transaction, source, chain(first, batches), after_batch, sizes_may_vary=sizes_may_vary)
            if region is not None or transform is not None:
                _warn_of_unmoved_boxes(transaction, source)
            elif source.positions is None and source.field == MAIN_FIELD:
                _carry_migration(transaction, source)


def _choose_fields(
    selections: dict[str, Selection], options: Mapping[str, Any], backend: str, *, cropped: bool, transformed: bool
) -> tuple[Field, dict[str, Field]]:
    """How to store the copy's main field and its extra ones: as the options say, and otherwise as the source does."""
    inherited = {name: inherited_options(each.entry, backend, cropped=cropped) for name, each in selections.items()}
    image = inherited.pop(MAIN_FIELD)
    if transformed:
        image |= {"shape": None, "dtype": None, "compression": compression_of_new_pixels(image["compression"])}
    if holds_files(options.get("compression")):
        image["tile"] = None
    image |= {name: options[name] for name in _FIELD_OPTIONS if name in options}
    extra_fields = {name: Field(**each) for name, each in inherited.items()} | dict(options.get("fields") or {})
    return Field(**image), extra_fields


@interrupt_safe_contextmanager
def _destination(dest: Path, *, overwrite: bool) -> Iterator[LocalFolder]:
    """Where to write the copy. After a failure, a store that was at `dest` is still there, and a new folder is not."""
    folder, is_new = LocalFolder(dest), not os.path.exists(dest)
    with fileio.translate_os_errors(dest):
        is_replacing = overwrite and writer.is_store(dest)
    if is_replacing:
        with writer.replacing(folder) as draft:
            yield draft
        return
    try:
        yield folder
    except PathExistsError:  # Another writer has made a store here meanwhile.
        raise
    except BaseException:
        with contextlib.suppress(ImageStoreError):
            if is_new and not folder.manifest().index.count:
                shutil.rmtree(dest, ignore_errors=True)  # This lets the same call be made again.
        raise


def _check_arguments(
    selections: dict[str, Selection], dest: Path, options: Mapping[str, Any], region: AnyRegion | None
) -> None:
    source, extra_fields, fields = selections[MAIN_FIELD], list(selections)[1:], options.get("fields") or {}
    if "layout" in options:
        raise BadTypeError(
            "copy and map take no layout. Have map's function return channels last, and give shape= if that is doubted."
        )
    if unknown := options.keys() - _OPTIONS:
        raise BadTypeError(f"{unknown.pop()!r} is not an option of a new store. Those are {', '.join(_OPTIONS)}.")
    if not isinstance(fields, Mapping) or (len(source) and fields.keys() - extra_fields):
        raise BadValueError(
            f"fields={fields!r:.60} must give a Field for some of {extra_fields}, "
            f"the extra fields of {source.location}."
        )
    if os.path.exists(dest):
        refuse_own_source(source, LocalFolder(dest))
    if region is not None:
        source.require_a_box_each(region)


def refuse_own_source(source: Selection, dest: Folder) -> None:
    """Refuse a `dest` that exists if overwriting it would destroy the source."""
    source_location, dest_location, same = source.snapshot.folder.location(), dest.location(), False
    if is_url(source_location) or is_url(dest_location):  # A URL may show any folder under any name.
        with contextlib.suppress(DamagedStoreError, PathNotFoundError):
            same = dest.manifest().uuid == source.snapshot.manifest.uuid
    else:
        same = (
            os.path.exists(source_location)
            and os.path.exists(dest_location)
            and os.path.samefile(source_location, dest_location)
        )
    if same:
        raise BadValueError(
            f"{dest_location} is the store being copied, or a mirror of it, and a store cannot be copied onto itself. "
            "Copy it elsewhere, then delete the original."
        )


def _can_hold(field: Field, images: Iterable[object]) -> bool:
    """Whether a field's compression suits the first of the images that a user's function returned."""
    if not holds_files(field.compression):
        return True
    image = as_numpy(next(iter(images)))
    return image.ndim in (2, 3) and can_hold(field.compression, image.shape, image.dtype.name)


def _warn_of_unmoved_boxes(transaction: Transaction, source: Selection) -> None:
    names = [name for name, data_type in source.index.types.items() if is_box_type(data_type)]
    if names and len(source) and not np.array_equal(_sizes(source), _sizes(Selection(transaction.snapshot()))):
        warn(
            f"The new images differ in size from those of {source.location}, but the boxes in {names} are copied as "
            "they are, so they will not lie on their objects. Correct them in the copy with update."
        )


def _sizes(images: Selection) -> Ints:
    """The heights and the widths of all the images."""
    places = images.places(images.positions_at(np.arange(len(images), dtype=np.int64)))
    return np.stack(np.broadcast_arrays(*places)[1:])


def _read_batches(
    selections: dict[str, Selection],
    dests: dict[str, Field],
    region: AnyRegion | None,
    transform: ImageTransform | None,
) -> Iterator[_CopyBatch]:
    source, done = selections[MAIN_FIELD], 0
    if region is not None and any(dest.compression == ORIGINAL for dest in dests.values()):
        raise no_files_error("Crops")

    def read(name: str, positions: Ints) -> Appendable:
        field = selections[name]
        if region is None:
            return read_unchanged(field, positions, dests[name])
        boxes = take_region(region, slice(done, done + len(positions)))
        return as_appendable(field, crop_positions(field, positions, boxes))

    for positions in batch_positions(*selections.values()):
        if region is not None:
            require_same_sizes(list(selections.values()), positions, "Use map, which changes only the images.")
        if transform is None:
            images, layout = read(MAIN_FIELD, positions), None
        else:
            images, layout = read_transformed(source, positions, transform)
        extra_fields = {name: read(name, positions) for name in selections if name != MAIN_FIELD}
        yield _CopyBatch(source.table(positions), images, extra_fields, layout)
        done += len(positions)


def _append_batches(
    transaction: Transaction,
    source: Selection,
    batches: Iterable[_CopyBatch],
    after_batch: Callable[[Transaction], None],
    *,
    sizes_may_vary: bool,
) -> None:
    transaction.reserve_ids_below(source.snapshot.manifest.next_id)
    with progress_bar("Copying", len(source)) as bar:
        for table, images, fields, layout in batches:
            if sizes_may_vary and not all(
                shape_matches(np.shape(image), transaction.fields[MAIN_FIELD].shape) for image in images
            ):
                transaction.allow_variable_size(MAIN_FIELD)
            transaction.append(images, table["id"], columns=table.drop_columns("id"), fields=fields, layout=layout)
            after_batch(transaction)
            bar.update(len(table))


def _carry_migration(transaction: Transaction, source: Selection) -> None:
    """With the record of its sources, a whole copy can be migrated into, and verified against them."""
    manifest = source.snapshot.manifest
    try:
        record = Index.open(source.snapshot.folder, manifest.sources)
    except MissingFileError:
        record = None
    # A later migration's record would list images that the copy lacks.
    if record is None or (len(record) and len(source) != manifest.index.count):
        warn(
            f"{source.location} has been migrated into since this snapshot, so the copy has no record of its sources. "
            "To keep that, refresh() and copy again."
        )
        return
    transaction.migration = dict(manifest.migration)
    if len(record):
        transaction.record_sources(record.column("id"), {name: record.column(name) for name in record.schema.names[1:]})
