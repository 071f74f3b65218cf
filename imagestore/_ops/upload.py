"""Writing a new store to object storage: segment by segment from a temporary folder, and the manifest last."""

import contextlib
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from imagestore._backends import hdf5, zarr
from imagestore._base import fileio
from imagestore._base.errors import (
    DamagedStoreError,
    ImageStoreError,
    PathExistsError,
    PathNotFoundError,
    ReadOnlyError,
)
from imagestore._base.progress import progress_bar
from imagestore._format.manifest import (
    INDEX_FOLDER,
    INDEX_NAME,
    MANIFEST,
    MANIFEST_PREFIX,
    SEGMENT_NAME,
    SPARE_MANIFEST,
)
from imagestore._ops import copy
from imagestore._ops.transfer import ImageTransform
from imagestore._read.region import AnyRegion
from imagestore._read.selection import Selection
from imagestore._storage.manifests import decode_manifest
from imagestore._storage.remote.failures import RemoteError, TransientError
from imagestore._storage.remote.folder import RemoteFolder
from imagestore._write.cleanup import REPLACEMENT
from imagestore._write.lock import QUEUE_LOCK, WRITE_LOCK
from imagestore._write.transaction import Transaction

_UPLOAD_LOCK = "upload.lock"  # This object exists while an upload runs, and after one was killed.
_UPLOAD_LOCK_TEXT = b"imagestore is uploading a store here, or was stopped while it did.\n"
_WRITERS_LOCKS = (WRITE_LOCK, QUEUE_LOCK)


def upload(
    source: Selection,
    dest: RemoteFolder,
    options: Mapping[str, Any],
    region: AnyRegion | None = None,
    transform: ImageTransform | None = None,
) -> None:
    """Do what `copy.copy` does, to a URL. It needs local room for the index, and for one segment of each field."""
    if dest.url.is_http:
        raise ReadOnlyError(f"{dest.location()} can only be read. Copy to object storage, or to the server's folder.")
    uploader = _Uploader(dest, overwrite=options.get("overwrite", False))
    if MANIFEST in uploader.existing:
        copy.refuse_own_source(source, dest)
    with tempfile.TemporaryDirectory(prefix="imagestore-", ignore_cleanup_errors=True) as scratch:
        root = Path(scratch).resolve() / f"store{PurePosixPath(dest.url.path).suffix[:8]}"
        try:
            copy.copy(source, root, options, region, transform, after_batch=uploader.send_full_segments)
            uploader.send_the_rest(root)
            uploader.put_in_place()
        except BaseException:
            with contextlib.suppress(ImageStoreError):
                uploader.roll_back()
            raise
    uploader.finish()


class _Uploader:
    """The objects that were at a URL, and those that have been sent there.

    Zarr's names are fixed, so two stores cannot lie side by side. A store that replaces another is therefore sent to a
    folder inside it, and copied into place by the server once it is whole.
    """

    def __init__(self, dest: RemoteFolder, *, overwrite: bool) -> None:
        self.dest, self.call = dest, dest.client.call
        self.existing: set[str] = set(self.call("find", "", detail=True))
        self.sent: list[str] = []
        self.drafts: list[str] = []
        self._uses_drafts = False
        self._replaced: set[str] = set()  # These are the old store's files, and never other people's.
        self._has_lock = self._old_store_broken = False
        manifest = dest.read(MANIFEST) if MANIFEST in self.existing else b""
        self._old_folders: set[str] | None = None  # This stays None for a damaged store or a killed upload.
        with contextlib.suppress(DamagedStoreError):
            self._old_folders = {"", INDEX_FOLDER, *decode_manifest(manifest, MANIFEST).folders}
        if self.existing and not (manifest.startswith(MANIFEST_PREFIX) or _UPLOAD_LOCK in self.existing):
            raise PathExistsError(
                f"{dest.location()} exists and is not a store, so it is left alone. Choose a new URL."
            )
        if self.existing and not overwrite:
            what = "already a store" if MANIFEST in self.existing else "an upload that is running, or was killed,"
            raise PathExistsError(f"There is {what} at {dest.location()}. Replace it with overwrite=True.")

    def send_full_segments(self, transaction: Transaction) -> None:
        """Move each field's segments to the server, all but the one that is still being written."""
        self._plan_replacement(transaction.fields)
        sent, fields = {*self.sent, *map(_final_name, self.drafts)}, transaction.fields.items()
        names = [f"{name}/{segment.name}" for name, field in fields for segment in field.segments[:-1]]
        for name in [name for name in names if name not in sent]:
            transaction.staging.sync()  # This closes the file.
            self._send(transaction.folder.root, name)
            fileio.remove(transaction.folder.root / name)

    def send_the_rest(self, root: Path) -> None:
        """Send a committed store's files. Metadata follows what it lists, for stock libraries too."""
        files = [path for path in root.rglob("*") if path.is_file() and path.name not in _WRITERS_LOCKS]
        sizes = {path.relative_to(root).as_posix(): path.stat().st_size for path in files}
        self._plan_replacement(map(_folder_of, sizes))
        with progress_bar("Uploading", sum(sizes.values()), "B") as bar:
            for name in sorted(sizes, key=_sending_order):
                self._send(root, name)
                bar.update(sizes[name])

    def _plan_replacement(self, fields: Iterable[str]) -> None:
        """Before anything is sent, list the old store's files, and refuse a field that would replace a user's array."""
        if not self._has_lock:
            new_folders = {"", INDEX_FOLDER, *fields}
            old_folders = self._old_folders or new_folders
            for name in self.existing:
                if _folder_of(name) in new_folders and _folder_of(name) not in old_folders:
                    raise PathExistsError(f"{self.dest.location(name)} is not the store's, and is in the way. Move it.")
            self._replaced = {
                name for name in self.existing if _folder_of(name) in old_folders and _is_store_file(name)
            }

    def _send(self, root: Path, name: str) -> None:
        if not self._has_lock:
            self._take_lock()
            self._remove_all(name for name in self.existing if name.startswith(f"{REPLACEMENT}/"))
            self._uses_drafts = MANIFEST in self.existing and self._can_copy()
        if self._uses_drafts:
            self.drafts.append(f"{REPLACEMENT}/{name}")
        else:
            self._make_way(name)
        self.call("put_file", self.drafts[-1] if self._uses_drafts else name, local=str(root / name))

    def _can_copy(self) -> bool:
        """Whether the server copies files. Those of FTP and SFTP do not."""
        trial = f"{REPLACEMENT}/{_UPLOAD_LOCK}"
        try:
            self.call("cp_file", _UPLOAD_LOCK, to=trial)
        except TransientError:
            raise
        except RemoteError:
            return False
        self._remove(trial)
        return True

    def put_in_place(self) -> None:
        """Replace the old store with the drafts, if there are any."""
        for draft in self.drafts:
            self._make_way(_final_name(draft))
            self.call("cp_file", draft, to=_final_name(draft))

    def _make_way(self, name: str) -> None:
        """Note a file as sent. If it is the first to take the place of an old one, delete the whole old store."""
        if self._replaced and (name in self._replaced or name == MANIFEST):
            self._old_store_broken = True
            self._remove_all(self._replaced)
            self._replaced = set()
        self.sent.append(name)

    def _take_lock(self) -> None:
        """Keep out a second upload that also found the URL vacant, where the server can."""
        mode = "overwrite" if _UPLOAD_LOCK in self.existing else "create"
        try:
            self.call("pipe_file", _UPLOAD_LOCK, data=_UPLOAD_LOCK_TEXT, mode=mode)
        except FileNotFoundError:
            raise PathNotFoundError(f"The bucket of {self.dest.location()} does not exist. Make it first.") from None
        except RemoteError:  # Some servers refuse a write that has a condition.
            self.call("pipe_file", _UPLOAD_LOCK, data=_UPLOAD_LOCK_TEXT)
        self._has_lock = True
        if MANIFEST not in self.existing and self.call("exists", MANIFEST):
            raise PathExistsError(f"Another upload has just put a store at {self.dest.location()}. Choose a new URL.")

    def finish(self) -> None:
        """Delete the drafts and the lock, once the new store is in place."""
        self._remove_all(self.drafts)
        self._remove(_UPLOAD_LOCK)

    def _remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.call("rm_file", name)

    def _remove_all(self, names: Iterable[str]) -> None:
        """Metadata goes before what it lists, or a stock library would show new pixels or zeros as the old."""
        for name in sorted(names, key=lambda name: _sending_order(_final_name(name)), reverse=True):
            self._remove(name)

    def roll_back(self) -> None:
        """Delete what was sent, so that the same call can be made again. Drafts stay if the old store is gone."""
        for name in reversed(self.sent):
            self._remove(name)
        if not self._old_store_broken:
            self._remove_all(self.drafts)
        # The lock is what marks the remains of an earlier store or upload as ours to replace.
        if self._has_lock and not self._old_store_broken and _UPLOAD_LOCK not in self.existing:
            self._remove(_UPLOAD_LOCK)


def _sending_order(name: str) -> tuple[bool, ...]:
    """Segments and index files come first, then each folder's metadata, then the store's, and last the manifest."""
    return name == MANIFEST, "/" not in name, name.endswith(".json")


def _final_name(draft: str) -> str:
    return draft.removeprefix(f"{REPLACEMENT}/")


def _folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def _is_store_file(name: str) -> bool:
    folder, _, file = name.rpartition("/")
    if not folder:
        return file in (MANIFEST, SPARE_MANIFEST, zarr.METADATA, hdf5.VIRTUAL_FILE, *_WRITERS_LOCKS)
    pattern = INDEX_NAME if folder == INDEX_FOLDER else f"{SEGMENT_NAME}|{re.escape(zarr.METADATA)}"
    return bool(re.fullmatch(pattern, file))
