"""The commit protocol: lock, reread the manifest, write and sync, replace the manifest, clean up, unlock."""

import contextlib
import errno
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from imagestore._backends import BACKENDS
from imagestore._base import fileio
from imagestore._base.errors import BadValueError, DiskError, PathExistsError
from imagestore._base.interrupts import interrupt_safe_contextmanager
from imagestore._base.warn import warn
from imagestore._format.field import MAIN_FIELD, Field
from imagestore._format.manifest import MANIFEST, MANIFEST_PREFIX, BackendName, Manifest, encode_manifest
from imagestore._index.columns import parse_column_types
from imagestore._index.part import Part
from imagestore._index.table import Index
from imagestore._read.snapshot import Snapshot, SnapshotRef, check_descends, unmap_store
from imagestore._storage.folder import Folder, MissingFileError
from imagestore._storage.local import LocalFolder, require_utf8
from imagestore._storage.manifests import decode_manifest
from imagestore._write import cleanup
from imagestore._write.features import with_features
from imagestore._write.fields import check_extra_fields, new_entry
from imagestore._write.lineage import Author
from imagestore._write.lock import WRITE_LOCK, WriteLock, locked
from imagestore._write.transaction import Transaction


class Commit(NamedTuple):
    """A transaction's result. A handle can show it without reading a file, which could fail."""

    manifest: Manifest
    table: Index
    parts: list[Part]


class _RunningTransaction(NamedTuple):
    lock: WriteLock
    transaction: Transaction


def backend_for(root: Path, backend: BackendName | None) -> BackendName:
    """The backend that was asked for, or else the one that the path's suffix suggests."""
    if backend is None:
        return "hdf5" if root.suffix.lower() in (".h5", ".hdf5") else "zarr"
    if backend not in list(BACKENDS):
        raise BadValueError(f"backend={backend!r} is not offered. Use 'zarr' or 'hdf5'.")
    return backend


def create(
    folder: LocalFolder,
    backend: BackendName,
    image: Field,
    extra_fields: Mapping[str, Field],
    *,
    overwrite: bool,
    columns: object = None,
) -> None:
    """Commit an empty store. Overwriting is a commit like any other, so it too is all or nothing."""
    root = folder.root
    require_utf8(root, "Choose another name.")
    check_extra_fields(extra_fields, "Field()")
    fields = {name: new_entry(name, field, backend) for name, field in {MAIN_FIELD: image, **extra_fields}.items()}
    index = Index.empty(parse_column_types(columns))
    manifest = Manifest(uuid=secrets.token_hex(16), backend=backend, fields=fields, index=index.entry())
    manifest = with_features(manifest, index.features)
    with fileio.translate_os_errors(root):
        _check_vacant(root, overwrite)
        fileio.make_folder(root)
    with locked(folder) as lock, fileio.translate_os_errors(root):
        _check_vacant(root, overwrite)  # Another writer may have made a store meanwhile.
        _commit_new_store(lock, manifest)


@interrupt_safe_contextmanager
def replacing(folder: LocalFolder) -> Iterator[LocalFolder]:
    """Yield a folder for a new store, which takes the place of this one in one commit unless the block fails.

    It lies inside the old store, whose lock is held throughout. So a writer that finds one knows that it was abandoned.
    """
    replacement = LocalFolder(folder.path(cleanup.REPLACEMENT))
    with locked(folder) as lock:
        try:
            with fileio.translate_os_errors(folder.root):
                cleanup.settle_replacement(folder)
            yield replacement
            manifest = replacement.manifest()
        except BaseException:
            _clean_up_after_failure(lock)
            raise
        _commit_new_store(lock, manifest)


def _commit_new_store(lock: WriteLock, manifest: Manifest) -> None:
    """Commit a store's first manifest, in place of any store that the folder holds."""
    folder = lock.folder
    try:
        with fileio.translate_os_errors(folder.root):
            lock.check_held()
            if is_store(folder.root):
                cleanup.remove_metadata(folder)
            commit(folder, manifest)
    except BaseException:
        _clean_up_after_failure(lock)
        raise
    unmap_store(folder.location())
    clean_up_or_warn(folder, manifest)


def open_latest(folder: Folder, older: Snapshot | None = None) -> Snapshot:
    """The latest snapshot. If a replacement's files are not all in place, wait for its writer or finish its work."""
    try:
        return Snapshot.open(folder, older)
    except MissingFileError:
        if not (isinstance(folder, LocalFolder) and folder.writable):
            raise
    if cleanup.has_committed_replacement(folder):
        with locked(folder), fileio.translate_os_errors(folder.root):
            cleanup.settle_replacement(folder)
            clean_up_or_warn(folder, folder.manifest())
    return Snapshot.open(folder, older)


def _check_vacant(root: Path, overwrite: bool) -> None:
    """Refuse a path where a new store would destroy something."""
    if not root.exists() or (root.is_dir() and cleanup.is_unused(root)):
        return
    if not is_store(root):
        LocalFolder(root).refuse_lost_manifest(PathExistsError)
        raise PathExistsError(f"{root} exists and is not a store, so it is left alone. Choose a new path.")
    if not overwrite:
        raise PathExistsError(
            f"There is already a store at {root}. Add to it with ImageStore.open(path, 'a'), "
            "or replace it with overwrite=True."
        )


def is_store(root: Path) -> bool:
    """Whether this is a store, even a damaged one. A user's own file with the manifest's name does not count."""
    manifest = root / MANIFEST
    return manifest.is_file() and ((root / WRITE_LOCK).exists() or manifest.read_bytes().startswith(MANIFEST_PREFIX))


def commit(folder: LocalFolder, manifest: Manifest) -> None:
    """Replace the manifest. The caller holds the lock, and has synced every file that it lists."""
    text = encode_manifest(manifest)
    # A manifest that readers would refuse must never be committed.
    decode_manifest(text, f"about to replace {folder.location(MANIFEST)}")
    fileio.replace(folder.root / MANIFEST, text)
    with contextlib.suppress(OSError):  # The commit has happened. The clean-up tries again, and warns.
        cleanup.keep_spare(folder)
    _make_durable(folder)


def _commit_or_make_room(folder: LocalFolder, base: Manifest, manifest: Manifest) -> None:
    """Commit. On a full disk, a prune first deletes the index files that it gives up, to make room for its manifest."""
    try:
        commit(folder, manifest)
    except OSError as error:
        only_prunes = manifest.oldest_generation > base.oldest_generation and manifest.position == base.position
        if not (error.errno in (errno.ENOSPC, errno.EDQUOT) and only_prunes and manifest.sources == base.sources):
            raise
        _make_durable(folder)  # Otherwise a power cut could bring back a manifest that lists those files.
        cleanup.remove_pruned_index_files(folder, manifest)
        commit(folder, manifest)


def _make_durable(folder: LocalFolder) -> None:
    try:
        fileio.sync_folder(folder.root)
    except OSError as error:
        raise DiskError(
            f"This write is now in {folder.root}, but a power cut could still undo it: {error}. "
            "Check the drive, and do not repeat the write."
        ) from error


def clean_up_or_warn(folder: LocalFolder, manifest: Manifest, index_names: set[str] | None = None) -> None:
    """Clean up after a commit that has succeeded."""
    try:
        cleanup.clean_up(folder, manifest, index_names)
    except Exception as error:
        # The commit has happened, and an error would tell the caller that it had not.
        warn(f"The commit is safe, but {folder.root} is not cleaned up until the next write: {error}")


def _clean_up_after_failure(lock: WriteLock) -> None:
    """Clean up by the manifest on disk, since an interrupted commit may or may not have happened."""
    with contextlib.suppress(Exception):  # The first error is the one to report, and the next write cleans up too.
        lock.check_held()
        cleanup.settle_replacement(lock.folder)  # This works even if the manifest is damaged.
        manifest = lock.folder.manifest()
        fileio.sync_folder(lock.folder.root)
        cleanup.clean_up(lock.folder, manifest)


class StoreWriter:
    """Runs a handle's transactions. It locks for each, so an idle handle never keeps a writer out."""

    def __init__(self, folder: LocalFolder, timeout: float) -> None:
        self.folder, self.timeout = folder, timeout
        self.open_parts: list[Part] = []  # These parts are already open and checked.
        self._has_begun = False  # A handle's first write looks at every index file, however many there are.
        self._author = Author()
        self._running: _RunningTransaction | None = None

    @interrupt_safe_contextmanager
    def transaction(
        self, seen: SnapshotRef, open_parts: list[Part], on_commit: Callable[[Commit], None]
    ) -> Iterator[Transaction]:
        """This thread's transaction on the store that grew from `seen`. The outermost commits and calls `on_commit`."""
        running = self._running
        # A forked child finds the lock closed. It must neither join its parent's transaction nor end it.
        if running and running.lock.holder == threading.get_ident() and not running.lock.closed:
            with running.transaction.all_or_nothing():
                yield running.transaction
            return
        process = os.getpid()
        with locked(self.folder, self.timeout) as lock:
            transaction = self._begin(seen, open_parts)
            try:
                self._running = _RunningTransaction(lock, transaction)
                yield transaction
                if os.getpid() != process:
                    return
                manifest = self._finish(transaction, lock, on_commit)
            except BaseException:
                if os.getpid() == process:
                    self._end(transaction)
                    _clean_up_after_failure(lock)
                raise
            self._end(transaction)
            clean_up_or_warn(self.folder, manifest, transaction.staging.index_file_names)

    def _begin(self, seen: SnapshotRef, open_parts: list[Part]) -> Transaction:
        manifest = self.folder.manifest()
        check_descends(self.folder, manifest, seen)
        transaction = Transaction(self.folder, manifest, open_parts + self.open_parts)
        open_parts.clear()  # Otherwise merged parts would stay mapped, and Windows could not delete them.
        with fileio.translate_os_errors(self.folder.root):
            # A killed writer's leftovers may be filling the disk.
            cleanup.remove_leftovers(
                self.folder, manifest, durable=False, index_names=set() if self._has_begun else None
            )
        self._has_begun = True
        return transaction

    def _finish(self, transaction: Transaction, lock: WriteLock, on_commit: Callable[[Commit], None]) -> Manifest:
        manifest = transaction.prepare(self._author)
        result = Commit(manifest, transaction.index, transaction.parts())
        try:
            with fileio.translate_os_errors(self.folder.root):
                lock.check_held()
                if manifest == transaction.base:
                    # The caller may now rely on the last commit, whose writer could have died just before this.
                    _make_durable(self.folder)
                else:
                    _commit_or_make_room(self.folder, transaction.base, manifest)
            on_commit(result)
        except BaseException:
            # If the commit happened after all, the handle must show it, or its user would append the batch again.
            with contextlib.suppress(OSError):
                if self.folder.read(MANIFEST) == encode_manifest(manifest):
                    on_commit(result)
            raise
        return manifest

    def _end(self, transaction: Transaction) -> None:
        self._running = None
        transaction.close()
