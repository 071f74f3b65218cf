"""The store's table of sources, and how a file on disk is matched with a row of it.

A file is matched by its path, or by its name and checksum once that path is gone. So the working directory and the
form of the command do not matter, and the sources may be moved between runs.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from imagestore._index.table import NOT_FOUND, Index
from imagestore._migrate.common.types import Array, DecodedBatch, Source
from imagestore._migrate.find import companion_records
from imagestore._migrate.find.fingerprint import checksum_of, is_exact
from imagestore._migrate.find.sources import escape_path

_SOURCES_PER_LOOKUP = 4096


class SourceEntry(NamedTuple):
    """One row of the store's table of sources. The names of its fields are written into stores."""

    name: str
    path: str
    size: int
    mtime_ns: int
    checksum: int
    images: int  # This many are committed so far.
    is_done: bool
    options: str
    left_out: str = ""  # It has a line for each thing in the file that was not taken.
    skipped: str = ""  # It has a line for each broken part.
    labels_from: str = ""  # It has a line for each sibling file that gave it labels.
    # It has a line for each exception that the verdict names. It is None unless a later release than 0.1
    # finished the source.
    excepted: str | None = ""
    companions: str | None = ""  # This is JSON, from `record_companions`.


_TYPES = {str: pa.large_string(), str | None: pa.large_string(), int: pa.int64(), bool: pa.bool_()}


def as_columns(entries: list[SourceEntry]) -> tuple[list[str], dict[str, pa.Array]]:
    """The names and the other columns, for `record_sources`."""
    names, *others = map(list, zip(*entries, strict=True))
    fields = list(SourceEntry.__annotations__.items())[1:]
    columns = {field: pa.array(values, _TYPES[kind]) for (field, kind), values in zip(fields, others, strict=True)}
    if not any(entry.companions for entry in entries):  # Only a store with pairs has this column.
        del columns["companions"]
    return names, columns


class SourceStatus(NamedTuple):
    """A source, under the name that the store has or will have for it, and what the store knows of it."""

    source: Source
    entry: SourceEntry | None = None
    position: int = NOT_FOUND  # This is the entry's position in the table.
    has_changed: bool = False
    # This drops the images that the store already has from the source's batches.
    resume: Callable[[Iterator[DecodedBatch]], Iterator[DecodedBatch]] | None = None

    def left_out(self) -> list[str]:
        """What the store lacks of a source that it has an entry for."""
        assert self.entry is not None
        lines = self.entry.left_out.splitlines()
        old_folder = self.entry.name.split("/")[-2:-1]
        if old_folder and self.source.folders and self.source.folders[-1] != old_folder[0]:
            lines.append(
                f"its move to the folder {self.source.folders[-1]!r}; the store has it under {old_folder[0]!r}"
            )
        return lines


class _HashLookup:
    """Finds positions by the hash of a key, at 16 bytes a source. Hashes can collide, so check each hit."""

    def __init__(self, hashes: Iterable[int]) -> None:
        unsorted = np.fromiter(hashes, np.int64)
        self._order = np.argsort(unsorted, kind="stable")
        self._hashes = unsorted[self._order]

    def all(self, key: object) -> Array:
        wanted = hash(key)
        return self._order[self._hashes.searchsorted(wanted) : self._hashes.searchsorted(wanted, "right")]

    def last(self, keys: Sequence[object]) -> Array:
        wanted = np.fromiter(map(hash, keys), np.int64, len(keys))
        slots = self._hashes.searchsorted(wanted, "right") - 1
        return np.where(self._hashes[slots] == wanted, self._order[slots], NOT_FOUND)


class SourceTable:
    """The sources that a store has taken. `is_matched` marks those that `match` has found on disk."""

    def __init__(self, index: Index | None) -> None:
        self._index = index
        self.is_matched = np.zeros(len(self), bool)
        self._moved: dict[str, str] = {}  # This maps a folder to where it used to be.
        self._longer_names: set[str] = set()

    def __len__(self) -> int:
        return 0 if self._index is None else len(self._index)

    @property
    def has_companions(self) -> bool:
        return self._index is not None and "companions" in self._index.schema.names

    def entries(self, positions: Array) -> list[SourceEntry]:
        if self._index is None or not len(positions):
            return []
        index = self._index
        columns: list[Any] = [
            index.column(name, positions).to_pylist() if name in index.schema.names else [None] * len(positions)
            for name in ("id", *SourceEntry._fields[1:])
        ]
        return [SourceEntry(*row) for row in zip(*columns, strict=True)]

    def all_entries(self) -> list[SourceEntry]:
        return self.entries(np.arange(len(self), dtype=np.int64))

    def unmatched_entries(self) -> Iterator[SourceEntry]:
        positions = np.flatnonzero(~self.is_matched)
        for start in range(0, len(positions), _SOURCES_PER_LOOKUP):
            yield from self.entries(positions[start : start + _SOURCES_PER_LOOKUP])

    def positions_of(self, names: pa.Array) -> Array:
        if self._index is None:
            return np.full(len(names), NOT_FOUND, np.int64)
        return self._index.find(names.cast(pa.large_string()).fill_null(""))

    def has_sources_in(self, folder: str) -> bool:
        """Whether the store has a source whose name starts with this folder's."""
        if self._index is None:
            return False
        return bool(pc.any(pc.starts_with(self._index.chunks("id"), f"{folder}/")).as_py())

    def match(self, sources: Iterable[Source]) -> Iterator[SourceStatus]:
        if not len(self):
            yield from map(SourceStatus, sources)
            return
        remaining = iter(sources)
        while group := list(islice(remaining, _SOURCES_PER_LOOKUP)):
            statuses = self._by_path(group, [escape_path(source.path) for source in group])
            new = [number for number, status in enumerate(statuses) if status.entry is None]
            alike = self._names_and_sizes.last([_name_and_size(group[n].path, group[n].size) for n in new]) != NOT_FOUND
            for number in np.array(new, np.intp)[alike]:
                statuses[number] = self._by_content(group[number])
            if self._moved:  # An unmatched file in a folder that moved may be a known file that has changed.
                new = [number for number in new if statuses[number].entry is None]
                rest = [group[number] for number in new]
                for number, status in zip(new, self._by_path(rest, [*map(self._former_path, rest)]), strict=True):
                    statuses[number] = status
            taken = self.positions_of(pa.array([status.source.name for status in statuses])) != NOT_FOUND
            for status, is_taken in zip(statuses, taken.tolist(), strict=True):
                is_taken = is_taken or status.source.name in self._longer_names
                yield SourceStatus(self._with_free_name(status.source)) if status.entry is None and is_taken else status

    def _values(self, *names: str) -> Iterator[tuple[Any, ...]]:
        assert self._index is not None
        columns = [self._index.chunks(name) for name in names]
        for start in range(0, len(self), 16 * _SOURCES_PER_LOOKUP):
            yield from zip(
                *(column.slice(start, 16 * _SOURCES_PER_LOOKUP).to_pylist() for column in columns), strict=True
            )

    @cached_property
    def _paths(self) -> _HashLookup:
        return _HashLookup(hash(path) for (path,) in self._values("path"))

    @cached_property
    def _names_and_sizes(self) -> _HashLookup:
        return _HashLookup(hash(_name_and_size(path, size)) for path, size in self._values("path", "size"))

    @cached_property
    def _contents(self) -> _HashLookup:
        rows = self._values("path", "size", "checksum")
        return _HashLookup(hash((_name_and_size(path, size), checksum)) for path, size, checksum in rows)

    def _by_path(self, sources: list[Source], paths: list[str]) -> list[SourceStatus]:
        statuses = [SourceStatus(source) for source in sources]
        positions = self._paths.last(paths)
        hits = np.flatnonzero(positions != NOT_FOUND)
        for number, entry in zip(hits.tolist(), self.entries(positions[hits]), strict=True):
            position = int(positions[number])
            if entry.path == paths[number] and not self.is_matched[position]:
                source = sources[number]
                is_same = source.size == entry.size and (
                    source.mtime_ns == entry.mtime_ns or (is_exact(source) and _checksum(source) == entry.checksum)
                )
                statuses[number] = self._claim(source, entry, position, has_changed=not is_same)
        return statuses

    def _by_content(self, source: Source) -> SourceStatus:
        """Match a file that was moved or copied, by its name, size and checksum."""
        name_and_size, checksum = _name_and_size(source.path, source.size), _checksum(source)
        candidates = self._contents.all((name_and_size, checksum))
        candidates = candidates[~self.is_matched[candidates]][:64]
        pairs = zip(candidates.tolist(), self.entries(candidates), strict=True)
        for position, entry in sorted(pairs, key=lambda pair: pair[1].name != source.name):
            # An identical file in another class folder is a new image, but a copy of the whole folder is not.
            is_moved = entry.name == source.name or not os.path.lexists(entry.path) or _is_retyped(entry, source)
            if is_moved and (_name_and_size(entry.path, entry.size), entry.checksum) == (name_and_size, checksum):
                self._moved[os.path.dirname(source.path)] = entry.path.removesuffix(_file_name(entry.path))
                return self._claim(source, entry, position, has_changed=False)
        return SourceStatus(source)

    def _former_path(self, source: Source) -> str:
        folder, name = os.path.split(source.path)
        return self._moved[folder] + escape_path(name) if folder in self._moved else ""

    def _claim(self, source: Source, entry: SourceEntry, position: int, *, has_changed: bool) -> SourceStatus:
        self.is_matched[position] = True
        has_changed = has_changed or companion_records.have_changed(source, entry.companions)
        return SourceStatus(
            source=source._replace(name=entry.name), entry=entry, position=position, has_changed=has_changed
        )

    def _with_free_name(self, source: Source) -> Source:
        """Give a source whose name is taken, as by another folder's batch_1.pkl, a longer name with more folders."""
        parts = escape_path(source.path).replace(os.sep, "/").split("/")
        own = source.name.count("/") + 1
        root = os.sep.join(source.path.split(os.sep)[:-own])
        longer = ("/".join(parts[-length:]) for length in range(own + 1, len(parts) + 1))
        for name in chain(longer, (f"{source.name}#{number}" for number in count(2))):
            is_free = name not in self._longer_names and not os.path.lexists(f"{root}{os.sep}{name}")
            if is_free and self.positions_of(pa.array([name]))[0] == NOT_FOUND:
                break
        # Beyond this, only files that the user named one by one can clash.
        if len(self._longer_names) < 16 * _SOURCES_PER_LOOKUP:
            self._longer_names.add(name)
        return source._replace(name=name)


def _file_name(path: str) -> str:
    # The path may come from another operating system.
    return escape_path(path).replace("\\", "/").rpartition("/")[2]


def _name_and_size(path: str, size: int) -> tuple[str, int]:
    return _file_name(path).lower(), size


def _is_retyped(entry: SourceEntry, source: Source) -> bool:
    """Whether the two paths name one file in different letter case, as they can on Windows and macOS."""
    with contextlib.suppress(OSError):
        return entry.path.lower() == source.path.lower() and os.path.samefile(entry.path, source.path)
    return False


def _checksum(source: Source) -> int | None:
    with contextlib.suppress(OSError):
        return checksum_of(source) if source.size >= 0 else None
    return None
