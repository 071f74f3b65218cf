"""The store that a migration writes to. It is created only once there is an image for it, and locked by one run."""

import contextlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from imagestore._base import fileio
from imagestore._base.errors import BadValueError, PathExistsError
from imagestore._format.compression import ORIGINAL, holds_files
from imagestore._format.field import MAIN_FIELD, Field
from imagestore._format.manifest import MANIFEST, FieldEntry
from imagestore._index.table import Index
from imagestore._migrate.commit.pixel_format import PixelFormat
from imagestore._migrate.common.options import format_option, parse_height_and_width
from imagestore._migrate.find.source_table import SourceTable
from imagestore._storage.local import LocalFolder
from imagestore._storage.paths import local_path
from imagestore._store import ImageStore, selection_of
from imagestore._write.cleanup import is_unused
from imagestore._write.distributed.spool import Spool
from imagestore._write.distributed.workers import Workers
from imagestore._write.fields import new_entry
from imagestore._write.writer import backend_for

LOCK = "migrate.lock"
_MIN_TILED_PIXELS = 1_000_000  # By default, images with this many pixels are tiled.
_DEFAULT_TILE = (64, 64)

log = logging.getLogger("imagestore")


class ConcurrentMigrationError(Exception):
    """Another migration began the store while this one was reading its first sources."""


def source_table_of(store: ImageStore | None) -> SourceTable:
    if store is None:
        return SourceTable(None)
    snapshot = selection_of(store).snapshot
    return SourceTable(Index.open(snapshot.folder, snapshot.manifest.sources))


def migration_of(store: ImageStore | None) -> dict[str, str]:
    return {} if store is None else selection_of(store).snapshot.manifest.migration


def mode_key(field: str) -> str:
    """The key of the manifest's `migration` that holds a field's mode. Only a field that was migrated has one."""
    return "mode" if field == MAIN_FIELD else f"mode:{field}"


def compressions_of(store: ImageStore) -> dict[str, str | None]:
    return {name: field.compression for name, field in selection_of(store).snapshot.manifest.fields.items()}


class Target:
    """`location` is the path as the user gave it. A run is resumable if its sources are files."""

    def __init__(
        self,
        location: str,
        *,
        backend: str | None,
        tile: object,
        compression: Any,
        is_dry_run: bool,
        is_resumable: bool,
        extra_fields: Sequence[str],
    ) -> None:
        self.location, self.path = location, local_path(location)
        self.is_dry_run, self.is_resumable, self.extra_fields = is_dry_run, is_resumable, list(extra_fields)
        self.store: ImageStore | None = None
        self.spool: Spool | None = None
        self.columns: dict[str, pa.DataType] = {}  # A new store is created with these.
        self._requested = {
            "backend": backend,
            "tile": parse_height_and_width("--tile", tile),
            "compression": compression,
        }
        self.resources = contextlib.ExitStack()  # These are released when the run ends.
        path = self.path
        if (path / MANIFEST).is_file():
            self._lock_and_check(ImageStore.open(path, "r" if is_dry_run else "a"))
        else:
            # This checks the options before anything is decoded.
            new_entry(MAIN_FIELD, Field(tile=self._requested["tile"], compression=compression), self._backend)
            # Another migration may have created the store by now, so the manifest is looked for again.
            if path.exists() and not (path.is_dir() and is_unused(path)) and not (path / MANIFEST).is_file():
                LocalFolder(path).refuse_lost_manifest(PathExistsError)
                raise PathExistsError(
                    f"{path} exists and is not a store, so it is left alone. The last argument is the store "
                    "to write, as in: imagestore migrate batches/ photos.zarr"
                )

    @property
    def _backend(self) -> str:
        return backend_for(self.path, self._requested["backend"])

    @property
    def fields(self) -> dict[str, FieldEntry]:
        return {} if self.store is None else selection_of(self.store).snapshot.manifest.fields

    @property
    def compressions(self) -> dict[str, str | None]:
        """Each field's compression, or the one that it is to get. An extra field is never given a lossy one."""
        if self.store is None:
            main = self._requested["compression"]
            extra = "png" if holds_files(main) and main != ORIGINAL else main
            return {MAIN_FIELD: main, **dict.fromkeys(self.extra_fields, extra)}
        return compressions_of(self.store)

    def tile_for(self, mean_pixels: float) -> tuple[int, int] | None:
        if self.store is not None:
            return self.fields[MAIN_FIELD].tile
        if holds_files(self._requested["compression"]):
            return None
        is_large = mean_pixels >= _MIN_TILED_PIXELS and self._backend == "zarr"
        return self._requested["tile"] or (_DEFAULT_TILE if is_large else None)

    def open_spool(self, workers: Workers) -> None:
        """Create the spool in the store's folder. A folder made for it is removed if no store is created."""
        if not self.path.exists():
            self.resources.callback(fileio.remove_folder, self.path)
        self.spool = self.resources.enter_context(contextlib.closing(Spool(self.path, workers)))

    def open_or_create(self, tile: tuple[int, int] | None, formats: Mapping[str, PixelFormat]) -> ImageStore:
        """The store, which is created now if it does not exist. `formats` are those of the first images."""
        if self.store is None:
            options: dict[str, Any] = self._requested | {"tile": tile}
            fields = {name: self._new_field(name, tile, formats[name]) for name in self.extra_fields}
            try:
                store = ImageStore.create(self.path, fields=fields, columns=self.columns or None, **options)
            except PathExistsError:
                if not (self.path / MANIFEST).is_file():
                    raise
                store = ImageStore.open(self.path, "a")
            self._lock_and_check(store)
            if self.is_resumable and len(store):
                raise ConcurrentMigrationError
        assert self.store is not None
        return self.store

    def _new_field(self, name: str, tile: tuple[int, int] | None, pixel_format: PixelFormat) -> Field:
        compression = self.compressions[name]
        if holds_files(compression) and not pixel_format.suits("png"):
            compression = "zstd" if self._backend == "zarr" else None
        return Field(tile=tile, compression=compression)

    def require_fields(self, names: Iterable[str]) -> None:
        """Every row has every field. The folders are never inherited, since new images may have the old ones' names."""
        if missing := [name for name in names if name != MAIN_FIELD and name not in self.extra_fields]:
            flags = " ".join(f"--field {name}=..." for name in missing)
            raise BadValueError(
                f"Each image of {self.path} has the field {', '.join(map(repr, missing))}, so new ones need it too. "
                f"Pass {flags}, with its folder, key, column or member."
            )

    def _lock_and_check(self, store: ImageStore) -> None:
        self.store = store
        try:
            if not self.is_dry_run:
                self._lock()
                store.refresh()
            self._check_options(store)
            self._check_fields()
        except BaseException:
            self.resources.close()
            store.close()
            raise

    def _check_options(self, store: ImageStore) -> None:
        manifest = selection_of(store).snapshot.manifest
        field = manifest.fields[MAIN_FIELD]
        actual = {"backend": manifest.backend, "tile": field.tile, "compression": field.compression}
        for name, requested in self._requested.items():
            if requested not in (None, actual[name]):
                raise BadValueError(
                    f"{self.path} exists, with {name} {format_option(actual[name])}, "
                    f"so --{name} {format_option(requested)} cannot apply to it. "
                    f"Leave --{name} out, or migrate into a new store."
                )

    def _check_fields(self) -> None:
        """A migrated field must be given again, or a change in its files would go unseen. Others await new images."""
        stored = [name for name in self.fields if name != MAIN_FIELD]
        self.require_fields(name for name in stored if mode_key(name) in migration_of(self.store))
        if self.fields[MAIN_FIELD].rows and (new := [name for name in self.extra_fields if name not in stored]):
            raise BadValueError(
                f"The images of {self.path} have no field {new[0]!r}, so --field {new[0]} cannot apply to it. "
                "Migrate into a new store."
            )

    def _lock(self) -> None:
        """Wait for other migrations, so that each sees what the last one took. Other writers do not wait."""
        import filelock

        lock = filelock.FileLock(self.path / LOCK, fallback_to_soft=False, preserve_lock_file=True)
        with fileio.translate_os_errors(self.path):
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(timeout=1)
            if not lock.is_locked:
                log.warning("Waiting for another migration into %s to end.", self.path)
                lock.acquire()
        self.resources.callback(lock.release)
