"""The commit protocol: lock, reread the manifest, write and sync, replace the manifest, tidy, unlock."""

import contextlib
import os
import secrets
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from imagestore import _files, _manifest
from imagestore._backends import BACKENDS
from imagestore._errors import BadValueError, DamagedStoreError, PathExistsError
from imagestore._folder import LocalFolder
from imagestore._index.part import Part
from imagestore._layout import MAIN_FIELD, Field
from imagestore._manifest import MANIFEST, Manifest
from imagestore._snapshot import read_manifest, unmap_store
from imagestore._write.fields import check_further_fields, new_entry
from imagestore._write.tidy import is_unused, leftovers, tidy
from imagestore._write.transaction import Transaction

TIMEOUT = 120.0


def backend_for(root: Path, backend: str | None) -> str:
    """The backend that was asked for, or else the one that the path's suffix suggests."""
    if backend is None:
        return "hdf5" if root.suffix.lower() in (".h5", ".hdf5") else "zarr"
    if backend not in list(BACKENDS):
        raise BadValueError(f"backend={backend!r} is not offered. Use 'zarr' or 'hdf5'.")
    return backend


def create(folder: LocalFolder, backend: str, image: Field, further: Mapping[str, Field], *, overwrite: bool) -> None:
    """Commit an empty store. Overwriting is a commit like any other, so it too is all or nothing."""
    root = folder.root
    check_further_fields(further, "Field()")
    fields = {name: new_entry(name, field, backend) for name, field in {MAIN_FIELD: image, **further}.items()}
    manifest = Manifest(uuid=secrets.token_hex(16), backend=backend, fields=fields)  # type: ignore[arg-type]
    with _files.explained(root):
        _check_vacant(root, overwrite)
        _files.make_folder(root)
        with _files.locked(root, TIMEOUT):
            _check_vacant(root, overwrite)
            _files.sync_folder(root.parent)
            _commit(folder, manifest)
            unmap_store(folder.where())
            _tidy_or_warn(folder)


def _check_vacant(root: Path, overwrite: bool) -> None:
    unused = not root.exists() or (root.is_dir() and is_unused(root))
    if (root / MANIFEST).is_file():
        if not overwrite:
            raise PathExistsError(
                f"There is already a store at {root}. Add to it with ImageStore.open(path, 'a'), "
                "or replace it with overwrite=True."
            )
    elif not unused:
        raise PathExistsError(f"{root} exists and is not a store, so it is left alone. Choose a new path.")


def _commit(folder: LocalFolder, manifest: Manifest) -> None:
    _files.replace(folder.root / MANIFEST, _manifest.encode(manifest))
    _files.sync_folder(folder.root)


def _tidy_or_warn(folder: LocalFolder) -> None:
    """Tidy by what is on disk, since an interrupted commit may or may not have happened."""
    try:
        tidy(folder, read_manifest(folder))
    except OSError as error:
        # An error would tell the caller that a commit which has happened had not.
        warnings.warn(
            f"The store is whole, but {folder.root} is not tidied until the next write: {error}", stacklevel=2
        )


class Writer:
    """Runs a handle's transactions. It locks for each, so an idle handle never keeps a writer out."""

    def __init__(self, folder: LocalFolder, timeout: float) -> None:
        self.folder, self.timeout = folder, timeout
        self._running: dict[tuple[int, int], Transaction] = {}
        self.known: list[Part] = []  # open and checked already

    @contextlib.contextmanager
    def transaction(
        self, uuid: str, known: list[Part], committed: Callable[[list[Part]], None]
    ) -> Iterator[Transaction]:
        """This thread's transaction on the store `uuid`. The outermost commits, and calls `committed`."""
        process = os.getpid()
        thread = process, threading.get_ident()
        if running := self._running.get(thread):
            with running.all_or_nothing():
                yield running
            return
        with _files.locked(self.folder.root, self.timeout):
            transaction = Transaction(self.folder, self._latest(uuid), known + self.known)
            known.clear()  # or merged parts would stay mapped, and undeletable on Windows
            try:
                self._running[thread] = transaction
                yield transaction
                if os.getpid() == process:
                    self._finish(transaction)
                    committed(transaction.parts())
            finally:
                self._running.pop(thread, None)
                if os.getpid() == process:  # a forked child must leave its parent's files alone
                    transaction.close()
                    _tidy_or_warn(self.folder)

    def _latest(self, uuid: str) -> Manifest:
        manifest = read_manifest(self.folder)
        if manifest.uuid != uuid:
            raise DamagedStoreError(f"{self.folder.root} has been overwritten since it was opened. Open it again.")
        with _files.explained(self.folder.root):
            if leftovers(self.folder, manifest):  # a killed writer's may fill the disk
                tidy(self.folder, manifest)
        return manifest

    def _finish(self, transaction: Transaction) -> None:
        manifest = transaction.prepare()
        if manifest != transaction.base:
            with _files.explained(self.folder.root):
                _commit(self.folder, manifest)
