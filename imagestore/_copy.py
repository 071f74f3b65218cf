"""Writing a store or a view as a new store, whole, cropped or transformed."""

import contextlib
import os
import shutil
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from imagestore._arrays import Ints
from imagestore._errors import BadTypeError, BadValueError, DamagedStoreError, PathNotFoundError
from imagestore._folder import Folder, LocalFolder, MissingFileError, is_url
from imagestore._index.table import Index
from imagestore._layout import MAIN_FIELD, Field
from imagestore._manifest import FieldEntry
from imagestore._progress import progress
from imagestore._region import AnyRegion, box_count, part_of
from imagestore._selection import Selection
from imagestore._snapshot import read_manifest
from imagestore._verify import read_checked
from imagestore._write import writer
from imagestore._write.batch import fits
from imagestore._write.transaction import Transaction

_FIELD_OPTIONS = ("shape", "dtype", "tile", "compression")
_OPTIONS = ("backend", *_FIELD_OPTIONS, "fields", "overwrite")


def copy(
    source: Selection,
    dest: Path,
    options: Mapping[str, Any],
    region: AnyRegion | None = None,
    transform: Callable[[Any], Any] | None = None,
    after_step: Callable[[Transaction], None] = lambda _: None,
) -> None:
    """Write `source` to `dest` in one commit. `options` are those of `ImageStore.create`."""
    _check(source, dest, options, region)
    # A view of a further field is copied as a store of just those images.
    names = list(source.snapshot.manifest.fields) if source.field == MAIN_FIELD else [source.field]
    sources = dict(zip([MAIN_FIELD, *names[1:]], map(source.of_field, names), strict=True))
    backend = writer.backend_for(dest, options.get("backend"))
    settings = {
        name: _inherited(source.snapshot.manifest.fields[rows.field], backend, cropped=region is not None)
        for name, rows in sources.items()
    }
    if transform:
        settings[MAIN_FIELD] |= {"shape": None, "dtype": None}
    image = Field(**settings.pop(MAIN_FIELD) | {name: options[name] for name in _FIELD_OPTIONS if name in options})
    further = {name: Field(**given) for name, given in settings.items()} | dict(options.get("fields") or {})

    folder, is_new = LocalFolder(dest), not dest.exists()
    writer.create(folder, backend, image, further, overwrite=options.get("overwrite", False))
    try:
        with writer.Writer(folder, writer.TIMEOUT).transaction(read_manifest(folder).uuid, [], lambda _: None) as out:
            # What the transform makes of one batch of mixed sizes says nothing about the next.
            any_size = transform is not None and image.shape is None and len(source) and not source.reader.layout.size
            _write(out, sources, region, transform, after_step, any_size=bool(any_size))
            if source.positions is None and source.field == MAIN_FIELD and not (region or transform):
                _carry_migration(out, source)
    except BaseException:
        if is_new and not read_manifest(folder).index.count:
            shutil.rmtree(dest, ignore_errors=True)  # so that the same call can be made again
        raise


def _check(source: Selection, dest: Path, options: Mapping[str, Any], region: AnyRegion | None) -> None:
    if unknown := options.keys() - _OPTIONS:
        raise BadTypeError(f"{unknown.pop()!r} is not an option of a new store. Those are {', '.join(_OPTIONS)}.")
    if dest.exists():
        refuse_own_source(source, LocalFolder(dest))
    if region is not None and box_count(region) not in (None, len(source)):
        raise BadValueError(f"The region has {box_count(region)} boxes for {len(source)} ids. Give one for each.")


def refuse_own_source(source: Selection, dest: Folder) -> None:
    """Refuse a `dest` that exists if overwriting it would destroy the source."""
    here, there, same = source.snapshot.folder.where(), dest.where(), False
    if is_url(here):  # a server may show any folder under any name
        with contextlib.suppress(DamagedStoreError, PathNotFoundError):
            same = read_manifest(dest).uuid == source.snapshot.manifest.uuid
    else:
        same = os.path.exists(here) and os.path.exists(there) and os.path.samefile(here, there)
    if same:
        raise BadValueError(f"{there} cannot be copied onto itself. Copy it elsewhere, then delete the original.")


def _inherited(entry: FieldEntry, backend: str, *, cropped: bool) -> dict[str, Any]:
    tiled = backend == "zarr"
    return {
        "shape": None if cropped else entry.shape,
        "dtype": entry.dtype,
        "tile": entry.tile if tiled and not cropped else None,
        "compression": entry.compression if tiled else None,
    }


def _write(
    out: Transaction,
    sources: dict[str, Selection],
    region: AnyRegion | None,
    transform: Callable[[Any], Any] | None,
    after_step: Callable[[Transaction], None],
    *,
    any_size: bool,
) -> None:
    source, done = sources[MAIN_FIELD], 0
    out.declare_columns(source.index.schema)
    out.count_ids_from(source.snapshot.manifest.next_id)

    def pixels(rows: Selection, positions: Ints) -> Any:
        if region is None:
            return read_checked(rows, positions)
        return rows.crop(positions, part_of(region, slice(done, done + len(positions))))

    with progress("Copying", len(source)) as bar:
        for positions in source.steps():
            fields = {name: pixels(rows, positions) for name, rows in sources.items()}
            images, table = fields.pop(MAIN_FIELD), source.table(positions)
            layout: str | None = "HWC" if source.reader.layout.channels else "HW"
            if transform:
                images, layout = _transformed(transform, images if source.reader.layout.size else list(images), layout)
            if any_size and not all(fits(np.shape(image), out.fields[MAIN_FIELD].shape) for image in images):
                out.allow_any_size(MAIN_FIELD)
            out.append(images, table["id"], columns=table.drop_columns("id"), fields=fields, layout=layout)
            after_step(out)
            done += len(positions)
            bar.update(len(positions))


def _transformed(transform: Callable[[Any], Any], images: Any, layout: str | None) -> tuple[Any, str | None]:
    """The transform's result, and its layout where that is beyond doubt."""
    count, shape = len(images), images[0].shape
    result = transform(images)
    if not hasattr(result, "__len__") or len(result) != count:
        raise BadValueError(f"map's function got {count} images and must return as many, not {result!r:.60}.")
    returned = tuple(getattr(next(iter(result)), "shape", ()))
    return result, "HW" if len(returned) == 2 else layout if returned == shape else None


def _carry_migration(out: Transaction, source: Selection) -> None:
    """With the record of its sources, a whole copy can be migrated into, and verified against them."""
    manifest = source.snapshot.manifest
    try:
        record = Index.open(source.snapshot.folder, manifest.sources)
    except MissingFileError:
        record = None
    # A later migration's record would list images that the copy lacks.
    if record is None or (len(record) and len(source) != manifest.index.count):
        warnings.warn(
            f"{source.where} has been migrated into since this snapshot, so the copy has no record of its sources. "
            "To keep that, refresh() and copy again.",
            stacklevel=2,
        )
        return
    out.migration = dict(manifest.migration)
    if len(record):
        out.record_sources(record.column("id"), {name: record.column(name) for name in record.schema.names[1:]})
