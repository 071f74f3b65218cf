"""Bringing a store's folder in line with its manifest: the spare, the stock libraries' metadata, and the leftovers.

If this is cut short, the store is still whole, and the next write finishes the job. People keep files of their own in
a store's folder, even other stores, so we only delete names of our own making in folders of our own making.
"""

import contextlib
import os
import re
import secrets
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from imagestore._backends import BACKENDS, hdf5, zarr
from imagestore._base import fileio
from imagestore._base.errors import DamagedStoreError, PathNotFoundError
from imagestore._base.warn import warn
from imagestore._format.manifest import (
    INDEX_FOLDER,
    INDEX_NAME,
    MANIFEST,
    SEGMENT_NAME,
    SPARE_MANIFEST,
    FieldEntry,
    Manifest,
    Segment,
    by_folder,
)
from imagestore._storage.folder import check_segment_file
from imagestore._storage.local import LocalFolder
from imagestore._write.distributed.copies import LEASE_NAME, revoke
from imagestore._write.distributed.spool import SPOOL_NAME, remove_if_abandoned
from imagestore._write.lock import QUEUE_LOCK, WRITE_LOCK
from imagestore._write.tags import tagged_files

LONG_HISTORY = 32  # This counts the generations since the last prune.
REPLACEMENT = "imagestore.new"  # A copy that is to overwrite the store is written in this folder.
_CLAIM_SUFFIX = ".imagestore-claim"
_SET_ASIDE_NAME = r"[0-9a-f]{32}\.old"
_TEMPORARY_NAMES = {
    name + fileio.TEMPORARY_SUFFIX for name in (zarr.METADATA, hdf5.VIRTUAL_FILE, MANIFEST, SPARE_MANIFEST)
}


def clean_up(folder: LocalFolder, manifest: Manifest, index_names: set[str] | None = None) -> None:
    """Bring the folder in line with a durable manifest. See `remove_leftovers` for `index_names`."""
    remove_leftovers(folder, manifest, durable=True, index_names=index_names)
    write_metadata(folder, manifest)
    keep_spare(folder)


def keep_spare(folder: LocalFolder) -> None:
    """Copy the manifest to its spare, for `repair`. If that fails there is none, since a stale one would mislead."""
    path, text = folder.root / SPARE_MANIFEST, folder.read(MANIFEST)
    with contextlib.suppress(OSError):
        if folder.size(SPARE_MANIFEST) == len(text) and folder.read(SPARE_MANIFEST) == text:
            return
    try:
        fileio.replace(path, text)
    except OSError:
        with contextlib.suppress(OSError):
            fileio.remove(path, retry_seconds=0)
        raise


def write_metadata(folder: LocalFolder, manifest: Manifest) -> None:
    """Write the stock library's metadata for `manifest`, which must already be durable."""
    for name, data in BACKENDS[manifest.backend].metadata(manifest).items():
        path = folder.path(name)
        if path.is_file() and path.stat().st_size == len(data) and fileio.retry_while_locked(path.read_bytes) == data:
            continue
        if not path.parent.is_dir():
            fileio.make_folder(path.parent)
        try:
            fileio.replace(path, data, retry_seconds=0.5)
        except PermissionError:
            warn(
                f"{path} is open elsewhere, so other libraries will not see the latest commit until a write "
                "after it is closed. The commit itself is safe."
            )


def claim(folder: LocalFolder, field: str) -> None:
    """Mark a field's folder as ours to clean up, even while the manifest does not list it."""
    fileio.WritableFile(folder.root / (field + _CLAIM_SUFFIX), new=True).close()


def is_free(folder: LocalFolder, name: str) -> bool:
    """Whether a folder that the manifest does not list can take a new field, without touching a user's files."""
    path = folder.root / name
    is_empty = path.is_dir() and not path.is_symlink() and not _listing(path)
    return is_empty or not os.path.lexists(path) or (folder.root / (name + _CLAIM_SUFFIX)).exists()


def remove_metadata(folder: LocalFolder) -> None:
    """Before overwriting a store, hide it from the stock library.

    Left in place, its metadata would show the new store's uncommitted pixels, or zeros for deleted files.
    """
    try:
        old = folder.manifest()
        fields, backends = old.folders, [BACKENDS[old.backend]]
    except DamagedStoreError:
        folders = (entry for entry in _listing(folder.root) if entry.is_dir(follow_symlinks=False))
        fields = [entry.name for entry in folders if entry.name != INDEX_FOLDER and not Path(entry, MANIFEST).exists()]
        fields = [name for name in fields if _holds_our_pixels(folder.root / name)]
        backends = list(BACKENDS.values())
    for field in fields:
        claim(folder, field)
    paths = [folder.path(name) for backend in backends for name in backend.metadata_names(fields)]
    for path in paths:
        fileio.remove(path)
    for parent in sorted({path.parent for path in paths}):
        if parent.is_dir():
            fileio.sync_folder(parent)


def _holds_our_pixels(path: Path) -> bool:
    metadata = path / zarr.METADATA
    if metadata.is_file():
        return b'"imagestore":' in metadata.read_bytes()
    return any(re.fullmatch(SEGMENT_NAME, name) for name in _file_names(path))


def remove_leftovers(
    folder: LocalFolder, manifest: Manifest, *, durable: bool, index_names: set[str] | None = None
) -> None:
    """Delete the files that we wrote and that no snapshot needs. This works on a full disk.

    Unless the manifest is known to be `durable`, it is synced first. Otherwise a power cut could bring back an
    older one that lists these files. If the history is long, only the index files among `index_names` are looked at:
    listing them all at every commit would make each edit slower than the last.
    """
    root = folder.root
    settle_replacement(folder)
    _remove_leases_and_spools(root)
    names = _file_names(root)
    claimed = sorted(name.removesuffix(_CLAIM_SUFFIX) for name in names if name.endswith(_CLAIM_SUFFIX))
    leftovers = [root / name for name in sorted(names & _TEMPORARY_NAMES)]
    leftovers += _index_leftovers(folder, manifest, index_names)
    fields, dropped_arrays = by_folder(manifest.fields), []
    for name in dict.fromkeys([*manifest.folders, *filter(str.isidentifier, claimed)]):
        if name not in manifest.dropped:
            leftovers += _field_leftovers(root / name, fields.get(name))
        if name not in fields and zarr.METADATA in _file_names(root / name) and _holds_our_pixels(root / name):
            dropped_arrays.append(root / name)
    if (leftovers or claimed or dropped_arrays) and not durable:
        with contextlib.suppress(OSError):  # A killed writer may have left a spare that lists the leftovers.
            keep_spare(folder)
        fileio.sync_folder(root)
    for path in dropped_arrays:
        _hide_array(path)
    if manifest.backend == "hdf5" and not set(claimed) <= set(manifest.folders):
        _hide_datasets(folder, manifest)
    still_in_use = {path.parent.name for path in leftovers if not _try_remove(path)}
    for field in claimed:
        if field.isidentifier() and field not in still_in_use:
            _release_claim(root, field, manifest)
    for field, entry in fields.items():
        if entry.segments:
            with contextlib.suppress(OSError):  # Windows cannot shrink a file that a reader has mapped.
                _trim(folder, f"{field}/{entry.segments[-1].name}", entry.segments[-1])


def leftover_files(folder: LocalFolder, manifest: Manifest) -> list[Path]:
    """The index files and segments that `remove_leftovers` would delete from the folders that `manifest` uses."""
    fields = by_folder(manifest.fields).items()
    segments = [path for name, field in fields for path in _field_leftovers(folder.root / name, field)]
    return _index_leftovers(folder, manifest, None) + segments


def has_committed_replacement(folder: LocalFolder) -> bool:
    """Whether the manifest is that of a replacement which may still hold some of the files."""
    with contextlib.suppress(DamagedStoreError, PathNotFoundError):
        return LocalFolder(folder.path(REPLACEMENT)).manifest().uuid == folder.manifest().uuid
    return False


def settle_replacement(folder: LocalFolder) -> None:
    """Move a replacement's files into place if it was committed, and delete its folder either way."""
    replacement = folder.root / REPLACEMENT
    if not replacement.is_dir() or replacement.is_symlink():
        return
    if has_committed_replacement(folder):
        fileio.sync_folder(folder.root)  # Otherwise a power cut could bring back the old manifest without its files.
        # The index goes last, since the store does not open without it.
        for name in [*folder.manifest().folders, INDEX_FOLDER]:
            if (replacement / name).is_dir():
                _move_files(replacement / name, folder.path(name))
    _remove_tree(replacement)


def _move_files(source: Path, target: Path) -> None:
    fileio.make_folder(target)
    for name in sorted(_file_names(source) - {zarr.METADATA}):
        _try_remove(target / name)
        fileio.retry_while_locked(partial(fileio.rename, source / name, target / name))
    fileio.sync_folder(target)


def _remove_tree(path: Path) -> None:
    for entry in _listing(path):
        if entry.is_dir(follow_symlinks=False):
            _remove_tree(Path(entry))
        else:
            _try_remove(Path(entry))
    fileio.remove_folder(path)


def remove_pruned_index_files(folder: LocalFolder, pruned: Manifest) -> None:
    """Free some space for a manifest that is not committed yet, and that differs from the last only in being pruned."""
    for path in _index_leftovers(folder, pruned, None):
        _try_remove(path)


def _hide_array(path: Path) -> None:
    """Take a dropped field from stock zarr for good, which would otherwise show zeros once its shards are deleted."""
    fileio.remove(path / zarr.METADATA)
    fileio.sync_folder(path)


def _hide_datasets(folder: LocalFolder, manifest: Manifest) -> None:
    """Do the same for h5py, which finds all the fields in one file. A full disk must not keep their space taken."""
    with contextlib.suppress(OSError):
        write_metadata(folder, manifest)
        fileio.sync_folder(folder.root)


def _remove_leases_and_spools(root: Path) -> None:
    for entry in _listing(root):
        if re.fullmatch(LEASE_NAME, entry.name) and entry.is_file(follow_symlinks=False):
            revoke(Path(entry))
        elif re.fullmatch(SPOOL_NAME, entry.name) and entry.is_dir(follow_symlinks=False):
            remove_if_abandoned(Path(entry))


def _try_remove(path: Path) -> bool:
    with contextlib.suppress(PermissionError):  # On Windows, a reader may still have it mapped.
        if sys.platform == "win32" and path.name.startswith("c.") and os.path.lexists(path):
            # A new shard may need this name. A mapped file cannot be deleted there, but it can be renamed.
            aside = path.with_name(f"{secrets.token_hex(16)}.old")
            fileio.rename(path, aside)
            path = aside
        fileio.remove(path, retry_seconds=0)
        return True
    return False


def _release_claim(root: Path, field: str, manifest: Manifest) -> None:
    if field not in manifest.folders and (root / field).is_dir():
        if any(_field_leftovers(root / field, None)):
            return  # Windows may keep a deleted file, and so its folder, until the last reader lets go of it.
        fileio.sync_folder(root / field)  # Otherwise a power cut could bring its files back without the claim.
        fileio.remove_folder(root / field)
    _try_remove(root / (field + _CLAIM_SUFFIX))


def _trim(folder: LocalFolder, name: str, segment: Segment) -> None:
    """Cut off what a rolled-back write added to a field's last segment."""
    if (folder.root / name).stat().st_size > segment.size:
        check_segment_file(folder, name, segment)
        with contextlib.closing(fileio.WritableFile(folder.path(name), new=False)) as file:
            file.resize(segment.size)


def _listing(path: Path) -> list[os.DirEntry[str]]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as entries:
        return list(entries)
    return []


def _file_names(path: Path) -> set[str]:
    is_link = os.path.realpath(path) != os.path.join(os.path.realpath(path.parent), path.name)
    return set() if is_link else {entry.name for entry in _listing(path) if not entry.is_dir()}


def file_sizes(path: Path) -> dict[str, int]:
    """The size of each file in a folder, which a writer may be changing."""
    sizes = {}
    for name in _file_names(path):
        with contextlib.suppress(FileNotFoundError):
            sizes[name] = (path / name).lstat().st_size
    return sizes


def _unlisted(path: Path, listed: set[str]) -> list[str]:
    """The other files in a folder; or none if a listed one is missing, since a rescue may then need them."""
    names = _file_names(path)
    return sorted(names - listed) if listed <= names else []


def _index_leftovers(folder: LocalFolder, manifest: Manifest, names: set[str] | None) -> list[Path]:
    path, history_length = folder.root / INDEX_FOLDER, manifest.generation - manifest.oldest_generation
    listed, pattern = {file.name for file in manifest.index_files}, re.compile(INDEX_NAME)
    leftovers: list[str] = []
    earlier: list[str] = []
    for name in _unlisted(path, listed) if names is None or history_length < LONG_HISTORY else sorted(names - listed):
        if match := pattern.fullmatch(name):
            # A name has the generation that made the file. Those of earlier ones serve old snapshots.
            is_earlier = match["generation"].isdigit() and int(match["generation"]) < manifest.generation
            (earlier if is_earlier and match["store"] == manifest.uuid[:8] else leftovers).append(name)
    if earlier and not history_length:
        with contextlib.suppress(DamagedStoreError):  # A tagged version that cannot be read may need any of them.
            tagged = tagged_files(folder, manifest)
            leftovers += [name for name in earlier if f"{INDEX_FOLDER}/{name}" not in tagged]
    return [path / name for name in sorted(leftovers)]


def _field_leftovers(path: Path, field: FieldEntry | None) -> Iterator[Path]:
    for name in _unlisted(path, {segment.name for segment in field.segments} if field else set()):
        if name in _TEMPORARY_NAMES or re.fullmatch(f"{SEGMENT_NAME}|{_SET_ASIDE_NAME}", name):
            yield path / name


def is_unused(root: Path) -> bool:
    """Whether a folder holds nothing but what a killed `create` leaves, or a migration that has yet to commit."""
    names = {entry.name for entry in root.iterdir() if not re.fullmatch(SPOOL_NAME, entry.name)}
    temporary = {name + fileio.TEMPORARY_SUFFIX for name in (MANIFEST, SPARE_MANIFEST)}
    return names <= {WRITE_LOCK, QUEUE_LOCK, SPARE_MANIFEST, *temporary}
