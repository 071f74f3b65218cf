"""Finds the companions of migrated sources again, from what the store recorded, so that `verify` needs no --field."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from imagestore._migrate.common.types import Companion, Source
from imagestore._migrate.find.companion_records import recorded_companions
from imagestore._migrate.find.names import is_clutter
from imagestore._migrate.find.source_table import SourceTable
from imagestore._migrate.find.sources import folder_resolver


class RecordedPairs:
    """The companions of these sources. Matching marks a table's entries, so give this a table of its own."""

    def __init__(self, source_table: SourceTable, sources: Iterable[Source]) -> None:
        self._source_table, self._resolved = source_table, folder_resolver()
        self._companions: dict[str, tuple[Companion, ...]] = {}
        for source, entry, *_ in source_table.match(sources) if source_table.has_companions else ():
            if entry and entry.companions:
                self._companions[source.path] = recorded_companions(source.path, entry.path, entry.companions)
        self._paths = {self._resolved(file.path) for each in self._companions.values() for _, file in each}
        self._seen: set[str] = set()

    def pair(self, sources: Iterator[Source]) -> Iterator[Source]:
        """The sources with their companions, which are no longer sources themselves."""
        for source in sources:
            if not self._companions:
                yield source
            elif (path := self._resolved(source.path)) in self._paths:
                self._seen.add(path)
            else:
                yield source._replace(companions=self._companions.get(source.path, ()))

    @property
    def has_unseen_companions(self) -> bool:
        """Whether some companions were not among the sources that `pair` was given."""
        return self._seen != self._paths

    def orphans(self) -> Iterator[str]:
        """The files that the store has nothing from, in the folders of companions that were not among the sources."""
        if not self.has_unseen_companions:
            return
        images, known = set(), set(self._paths)
        for entry in self._source_table.all_entries():
            images.add(self._resolved(entry.path))
            known.update(
                self._resolved(file.path) for _, file in recorded_companions(entry.path, entry.path, entry.companions)
            )
        folders = {os.path.dirname(path) for path in self._paths - self._seen}
        holding_images = {
            str(parent) for folder in set(map(os.path.dirname, images)) for parent in Path(folder, "_").parents
        }
        # Look through the field's whole tree, unless the images lie in it too, but not into a companion that is Zarr.
        with contextlib.suppress(ValueError):  # The folders may be on different drives.
            if (common := os.path.commonpath(folders)) not in holding_images:
                folders = {top for top, _, _ in os.walk(common) if known.isdisjoint(map(str, Path(top, "_").parents))}
        for folder in sorted(filter(os.path.isdir, folders)):
            for name in sorted(os.listdir(folder)):
                path = os.path.join(folder, name)
                if path not in known and path not in images and not is_clutter(name) and os.path.isfile(path):
                    yield path

    def explain(self, paths: list[str]) -> list[str]:
        """A line for each of these unknown files. Some may be the companions of images that were not given."""
        if not (paths and self._source_table.has_companions):
            return paths
        wanted, lines = set(paths), {}
        for entry in self._source_table.unmatched_entries():
            for name, file in recorded_companions(entry.path, entry.path, entry.companions):
                if file.path in wanted:
                    lines[file.path] = f"{file.path}: is the field {name!r} of {entry.path}; name that too"
        return [lines.get(path, path) for path in paths]
