"""Giving an output its name only once it is whole and on disk, and replacing only what may be replaced."""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from imagestore._base import fileio
from imagestore._base.errors import BadValueError, DiskError, PathExistsError
from imagestore._base.text import format_bytes
from imagestore._format.manifest import MANIFEST

_MARKER = ".imagestore-export"
_ZARR_GROUP = "zarr.json"
_IGNORED_FILES = {_MARKER, ".DS_Store", "Thumbs.db", "desktop.ini"}  # File managers add these unasked.


@contextlib.contextmanager
def write_atomically(
    paths: list[Path], store_location: str, *, is_folder: bool, overwrite: bool, needed_bytes: int
) -> Iterator[list[Path]]:
    """Yield a draft path for the output and for each of its sidecars, and move them to `paths` on success."""
    parent = paths[0].parent
    with fileio.translate_os_errors(paths[0], "The store is unchanged."):
        for path in paths:
            _check_destination(path, store_location, is_folder, overwrite)
        fileio.make_folder(parent)
        if needed_bytes > (free := shutil.disk_usage(parent).free):
            raise DiskError(
                f"{paths[0]} needs {format_bytes(needed_bytes)}, and its disk has {format_bytes(free)} free. "
                "Free some space, or choose another disk."
            )
        drafts = [_temporary_path(path, "partial") for path in paths]
        try:
            yield drafts
            if is_folder:
                _mark_as_export(drafts[0])
            for draft, path in zip(drafts, paths, strict=True):
                _sync_tree(draft)
                # Hours may have passed since the first check.
                _check_destination(path, store_location, is_folder, overwrite)
            _move_into_place(drafts, paths)
        finally:
            for draft in drafts:
                _discard(draft)


def _temporary_path(path: Path, ending: str) -> Path:
    return path.with_name(f"{path.name[:50]}.{secrets.token_hex(3)}.{ending}")


def _check_destination(path: Path, store_location: str, is_folder: bool, overwrite: bool) -> None:
    for folder in (path, *path.parents):
        if (folder / MANIFEST).is_file():
            raise PathExistsError(f"{folder} is a store, and nothing is written in or over one. Choose another path.")
    if not path.exists():
        return
    if os.path.exists(store_location) and path.samefile(store_location):
        raise PathExistsError(f"{path} is what is being read. Choose another path.")
    if not (path.is_dir() if is_folder else path.is_file()):
        raise PathExistsError(f"{path} exists and is not a {'folder' if is_folder else 'file'}. Choose another path.")
    if is_folder:
        if Path.cwd().is_relative_to(path) or os.path.ismount(path):
            raise BadValueError(f"The output takes the place of {path}, which is in use. Give a new folder inside it.")
        if not any(path.iterdir()):
            return
        if not _is_only_an_export(path):
            raise PathExistsError(
                f"{path} holds files that are not from an earlier export, so it is left alone. Give a new folder."
            )
    if not overwrite:
        raise PathExistsError(f"{path} already exists. Choose another path, or pass --overwrite to replace it.")


def _walk(folder: str) -> Iterator[os.DirEntry[str]]:
    """Everything below a folder, one entry at a time. `os.walk` would hold a list of its millions of names."""
    with os.scandir(folder) as entries:
        for entry in entries:
            yield entry
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(entry.path)


def _fingerprint(folder: Path) -> str:
    """A text that changes when a file is added, removed or renamed."""
    names = (entry.name for entry in _walk(str(folder)) if entry.name not in _IGNORED_FILES)
    return f"{sum(zlib.crc32(os.fsencode(name)) + (1 << 32) for name in names):x}"


def _mark_as_export(folder: Path) -> None:
    """Mark a folder as one that `--overwrite` may delete.

    The marker is a file, except in a Zarr group. There it is an attribute, because zarr warns of stray files.
    """
    group = folder / _ZARR_GROUP
    if group.exists():
        metadata = json.loads(group.read_bytes()) | {"attributes": {_MARKER: _fingerprint(folder)}}
        group.write_text(json.dumps(metadata, indent=2), "utf-8")
    else:
        (folder / _MARKER).write_text(json.dumps({"attributes": {_MARKER: _fingerprint(folder)}}), "utf-8")


def _is_only_an_export(folder: Path) -> bool:
    """Whether a folder has just the names that an export left in it. The files' contents are not looked at."""
    for file in (folder / _ZARR_GROUP, folder / _MARKER):
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if file.is_file() and json.loads(file.read_bytes())["attributes"][_MARKER] == _fingerprint(folder):
                return True
    return False


def _sync_tree(path: Path) -> None:
    """Flush an output to disk. People delete the store after exporting it, so it has to survive a power cut."""
    _sync_one(path)
    if path.is_dir():
        inside = (Path(entry) for entry in _walk(str(path)))
        with ThreadPoolExecutor(16) as pool:  # The disk serves concurrent syncs with one flush.
            while batch := list(itertools.islice(inside, 4096)):
                list(pool.map(_sync_one, batch))


def _sync_one(path: Path) -> None:
    if path.is_dir():
        fileio.sync_folder(path)
    else:
        with contextlib.closing(fileio.WritableFile(path, new=False)) as file:
            file.sync()


def _move_into_place(drafts: list[Path], paths: list[Path]) -> None:
    """Replace `paths` with `drafts`, and undo every rename if one fails.

    The old output is moved away first and the new one arrives last, so that neither lies beside the other's index.
    """
    backups = [(path, _temporary_path(path, "old")) for path in paths if path.exists()]
    done: list[tuple[Path, Path]] = []
    try:
        for old_path, new_path in (*backups, *reversed(list(zip(drafts, paths, strict=True)))):
            _rename(old_path, new_path)
            done.append((old_path, new_path))
    except BaseException:
        for old_path, new_path in reversed(done):
            _rename(new_path, old_path)
        raise
    fileio.sync_folder(paths[0].parent)
    for _, backup in backups:
        _discard(backup)


def _rename(old_path: Path, new_path: Path) -> None:
    fileio.retry_while_locked(lambda: fileio.rename(old_path, new_path))


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir():
            fileio.retry_while_locked(lambda: shutil.rmtree(path))
        else:
            fileio.retry_while_locked(path.unlink)
