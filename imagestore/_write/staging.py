"""The files that a transaction has written and must make durable before it commits."""

import contextlib
import secrets
from pathlib import Path

from imagestore._base import fileio
from imagestore._base.fileio import WritableFile
from imagestore._format.manifest import INDEX_FOLDER, Manifest, by_folder
from imagestore._index.deltas import PART_NOTE
from imagestore._index.file import IndexFile
from imagestore._index.part import Part
from imagestore._index.table import Index
from imagestore._storage.local import LocalFolder
from imagestore._write import cleanup

_MAX_OPEN_FILES = 16
# Smaller parts wait in memory for the commit, since most are merged before it.
_SAVE_EARLY_FROM_BYTES = 16 << 20
_MAX_UNSAVED_BYTES = 128 << 20


class Staging:
    """Keeps each file open until it is synced: a write error is only reported to an open descriptor."""

    def __init__(self, folder: LocalFolder, base: Manifest) -> None:
        self.folder, self._uuid = folder, base.uuid
        # The commit can only leave over an index file that the base lists, or that is made here.
        self.index_file_names = {file.name for file in base.index_files}
        self._owned_folders = {INDEX_FOLDER, *base.folders}
        # A folder that holds a committed file has a durable name.
        self._durable_folders = {name for name, field in by_folder(base.fields).items() if field.segments}
        self._durable_folders |= {INDEX_FOLDER} if base.index.parts else set()
        self._open: dict[str, WritableFile] = {}
        self._unsynced_folders: set[Path] = set()

    def create(self, name: str) -> WritableFile:
        """A new, empty file, in place of any leftover of this name."""
        if name in self._open:
            self._open.pop(name).close()
        path = self.folder.path(name)
        if path.parent.name not in self._durable_folders:
            if path.parent.name not in self._owned_folders:
                cleanup.claim(self.folder, path.parent.name)
            fileio.make_folder(path.parent)
            self._durable_folders.add(path.parent.name)
        self._unsynced_folders.add(path.parent)
        return self._keep_open(name, WritableFile(path, new=True))

    def claim(self, folder: str) -> None:
        """Have a folder of pixels deleted once the manifest no longer lists it."""
        cleanup.claim(self.folder, folder)
        self._unsynced_folders.add(self.folder.root)

    def reopen(self, name: str) -> WritableFile:
        """An existing file."""
        return self._open.get(name) or self._keep_open(name, WritableFile(self.folder.path(name), new=False))

    def save_large_parts(self, index: Index, generation: int) -> Index:
        """Like `save_parts`, but only for what would take much memory until the commit."""
        unsaved = sum(file.entry.size for part in index.parts for file in part.files if not file.is_saved)
        return self.save_parts(index, generation, _SAVE_EARLY_FROM_BYTES if unsaved < _MAX_UNSAVED_BYTES else 0)

    def save_parts(self, index: Index, generation: int | str, min_bytes: int = 0) -> Index:
        """Write each part that has an unsaved file of at least `min_bytes`, and return an index that maps the files."""
        parts = list(index.parts)
        for number, part in enumerate(parts):
            if any(not file.is_saved and file.entry.size >= min_bytes for file in part.files):
                parts[number] = self._save_part(part, generation)
        return Index(index.schema, parts)

    def _save_part(self, part: Part, generation: int | str) -> Part:
        notes: dict[str, str] = {}

        def save(file: IndexFile) -> IndexFile:
            if not file.is_saved:
                entry, data = file.encode(f"{self._uuid[:8]}-{generation}-{secrets.token_hex(8)}.arrow", notes)
                self.index_file_names.add(entry.name)
                self.create(f"{INDEX_FOLDER}/{entry.name}").write(0, data)
                file = IndexFile.open(self.folder, entry)
            notes.setdefault(PART_NOTE, file.entry.name)  # The part's own file comes first.
            return file

        return part.map_files(save)

    def _keep_open(self, name: str, file: WritableFile) -> WritableFile:
        self._open[name] = file
        if len(self._open) > _MAX_OPEN_FILES:
            self._sync_and_close(next(iter(self._open)))
        return file

    def _sync_and_close(self, name: str) -> None:
        self._open[name].sync()
        self._open.pop(name).close()

    def sync(self) -> None:
        """Make everything written so far durable, contents and names."""
        for name in list(self._open):
            self._sync_and_close(name)
        for path in sorted(self._unsynced_folders):
            fileio.sync_folder(path)
        self._unsynced_folders.clear()

    def close(self) -> None:
        """Close what is still open, without syncing it."""
        while self._open:
            with contextlib.suppress(OSError):  # A network drive may report a lost write here.
                self._open.popitem()[1].close()
