"""Bringing a store's folder in line with its manifest: the stock libraries' metadata, and the leftovers.

This only ever follows a commit. If it is cut short, the store is still whole, and the next write ends it.
"""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from imagestore import _files
from imagestore._backends import BACKENDS, hdf5, zarr
from imagestore._folder import LocalFolder
from imagestore._manifest import INDEX_FOLDER, INDEX_NAME, MANIFEST, SEGMENT_NAME, Manifest

_METADATA = (zarr.METADATA, hdf5.JOINED)
_HALF_WRITTEN = {name + _files.TEMPORARY for name in (*_METADATA, MANIFEST)}


def tidy(folder: LocalFolder, manifest: Manifest) -> None:
    """Show `manifest` to the stock library, and delete the files of ours that it does not need."""
    for name, data in BACKENDS[manifest.backend].metadata(manifest).items():
        _publish(folder.path(name), data)
    if unneeded := leftovers(folder, manifest):
        _discard(folder, unneeded)
    for name, field in manifest.fields.items():
        if field.segments:
            with contextlib.suppress(OSError):  # Windows cannot shrink a file that a reader has mapped
                _trim(folder.path(f"{name}/{field.segments[-1].name}"), manifest, name)


def _publish(path: Path, data: bytes) -> None:
    if path.is_file() and path.stat().st_size == len(data) and _files.patiently(path.read_bytes) == data:
        return
    _files.make_folder(path.parent)
    try:
        _files.replace(path, data, patience=0.5)
    except PermissionError:
        warnings.warn(
            f"{path} is open elsewhere, so other libraries will not see the latest commit until a write "
            "after it is closed. The commit itself is safe.",
            stacklevel=2,
        )


def _discard(folder: LocalFolder, paths: list[Path]) -> None:
    metadata = [path for path in paths if path.name in _METADATA]
    for path in metadata:
        _files.remove(path)
    # A power cut must not bring back a manifest or metadata that lists what is deleted here.
    for parent in sorted({folder.root, *(path.parent for path in paths if path.parent.name != INDEX_FOLDER)}):
        _files.sync_folder(parent)
    for path in paths:
        with contextlib.suppress(PermissionError):  # on Windows, a reader still has it mapped
            _files.remove(path, patience=0)
    for parent in {path.parent for path in paths if path.parent.name != INDEX_FOLDER} - {folder.root}:
        with contextlib.suppress(OSError):
            parent.rmdir()  # only if that was the last of an overwritten store's field


def _trim(path: Path, manifest: Manifest, field: str) -> None:
    """Give back the space that a rolled-back write took at the end of a field's last segment."""
    segment = manifest.fields[field].segments[-1]
    if path.stat().st_size > segment.size:
        with path.open("rb") as file:
            file.seek(segment.stamp_offset)
            ours = file.read(len(segment.stamp) // 2).hex() == segment.stamp
        if ours:
            with contextlib.closing(_files.Output(path, new=False)) as output:
                output.resize(segment.size)


def leftovers(folder: LocalFolder, manifest: Manifest) -> list[Path]:
    """The files that we wrote and that no snapshot needs. Other people's files are never among them."""
    found = []
    wanted = zarr.METADATA if manifest.backend == "zarr" else hdf5.JOINED
    for entry in _listing(folder.root):
        if entry.name in _HALF_WRITTEN or (entry.name in _METADATA and entry.name != wanted):
            found.append(Path(entry))
        elif entry.is_dir(follow_symlinks=False):
            names = [file.name for file in _listing(Path(entry)) if not file.is_dir()]
            unneeded = _in_index if entry.name == INDEX_FOLDER else _in_field
            found += [Path(entry, name) for name in unneeded(Path(entry), names, manifest)]
    return found


def _listing(path: Path) -> list[os.DirEntry[str]]:
    with contextlib.suppress(PermissionError), os.scandir(path) as entries:
        return list(entries)
    return []


def _in_index(path: Path, names: list[str], manifest: Manifest) -> Iterator[str]:
    listed = {part.name for part in (*manifest.index.parts, *manifest.sources.parts)}
    for name in names:
        if name not in listed and (match := re.fullmatch(INDEX_NAME, name)):
            # A name has the generation that made the file. Those of earlier ones serve old snapshots.
            earlier = match["generation"].isdigit() and int(match["generation"]) < manifest.generation
            has_history = manifest.oldest_generation < manifest.generation
            if not (match["store"] == manifest.uuid[:8] and earlier and has_history):
                yield name


def _in_field(path: Path, names: list[str], manifest: Manifest) -> Iterator[str]:
    field = manifest.fields.get(path.name)
    if field is None and zarr.METADATA in names and not zarr.is_ours((path / zarr.METADATA).read_bytes()):
        return
    listed = {segment.name for segment in field.segments} if field else set()
    if field and field.layout and manifest.backend == "zarr":
        listed.add(zarr.METADATA)
    for name in names:
        ours = name in (zarr.METADATA, zarr.METADATA + _files.TEMPORARY)
        if name not in listed and (ours or re.fullmatch(SEGMENT_NAME, name)):
            yield name


def is_unused(root: Path) -> bool:
    """Whether a folder holds nothing but what a killed `create` leaves."""
    return {entry.name for entry in root.iterdir()} <= {_files.LOCK, MANIFEST + _files.TEMPORARY}
