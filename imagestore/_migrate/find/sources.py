"""Expands files, folders and patterns into a stream of sources in natural order."""

import contextlib
import glob
import os
import re
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple, Protocol

from imagestore._base.errors import BadValueError, PathNotFoundError
from imagestore._format.manifest import MANIFEST
from imagestore._migrate.common.types import Findings, Source
from imagestore._migrate.common.vocabulary import IMAGE_SUFFIXES
from imagestore._migrate.find.ignored import IgnoredFiles
from imagestore._migrate.find.names import CIFAR_META, image_files_for, is_clutter, natural_key, without_digits

WILDCARD = re.compile(r"[*?[]")
# A folder with one of these is one source.
_ZARR_MARKERS = frozenset({"zarr.json", ".zarray", ".zgroup", MANIFEST})


class _NamedPath(NamedTuple):
    """A path that the user named, or that a pattern matched."""

    path: str
    base: str  # The folders below this one name classes and splits.
    is_ignored: bool = False  # A pattern matched it, and it is clutter.


OnUnclaimed = Callable[[str, Findings], None]
_ListFolder = Callable[[str], Collection[str]]


class Walk(Protocol):
    """Yields the sources. Whatever it meets and does not yield goes to `on_unclaimed`, with its name.

    `is_known` says whether the store has sources from the folder of a given name.
    """

    def __call__(
        self, on_unclaimed: OnUnclaimed | None = None, *, is_known: Callable[[str], bool] | None = None
    ) -> Iterator[Source]: ...


def find_sources(given: Sequence[str | os.PathLike[str]], *, store: str, exclude: Sequence[str] = ()) -> Walk:
    """Check the paths, and return a function that walks them with one folder in memory at a time."""
    if not given:
        raise BadValueError("There are no sources to migrate: name at least one file, folder or pattern.")
    store = os.path.realpath(store)
    named = []
    names_in = cache(lambda folder: frozenset(os.listdir(folder)))
    for argument in [os.fspath(path) for path in given]:
        paths, base = _expand_argument(argument, names_in)
        outside = [path for path in paths if not _is_within(path, store)]
        if not outside:
            raise BadValueError(
                f"{argument} is the store itself, or lies inside it. The last argument is the store to write."
            )
        is_pattern = not os.path.lexists(os.path.expanduser(argument))
        named += [_NamedPath(path, base, is_pattern and is_clutter(os.path.basename(path))) for path in outside]
    named = _sort_series(named)
    try:
        root = os.path.commonpath([entry.base for entry in named])
    except ValueError:  # The paths are on different drives.
        root = ""
    excluded = {store, *map(absolute_path, exclude)}
    return lambda on_unclaimed=None, *, is_known=None: _Walk(root, named, excluded, on_unclaimed, is_known).sources()


def absolute_path(path: str) -> str:
    """Resolve links in the folders only, since the user knows a linked file by the link's own name."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(folder), name)


def listed_path(path: str, names_in: _ListFolder = os.listdir) -> str:
    """The path with its last name as a walk finds it. On Windows and macOS, Labels.CSV also opens labels.csv."""
    folder, name = os.path.split(path)
    if name != name.swapcase() and os.path.lexists(os.path.join(folder, name.swapcase())):
        with contextlib.suppress(OSError):
            if name not in (names := names_in(folder or os.curdir)):
                return next((os.path.join(folder, each) for each in names if each.lower() == name.lower()), path)
    return path


def folder_resolver() -> Callable[[str], str]:
    """A function that resolves the links in a file's folders, and asks the system once for each folder."""
    real_folder = cache(os.path.realpath)
    return lambda path: os.path.join(real_folder(os.path.dirname(path)), os.path.basename(path))


def is_picture_file(source: Source) -> bool:
    return source.path.lower().endswith(IMAGE_SUFFIXES)


def _is_within(path: str, folder: str) -> bool:
    return (os.path.normcase(os.path.realpath(path)) + os.sep).startswith(os.path.normcase(folder) + os.sep)


def _is_link(path: str) -> bool:
    """Whether the path's last part is a symbolic link or, on Windows, a junction."""
    return os.path.normcase(os.path.realpath(path)) != os.path.normcase(absolute_path(path)) or os.path.islink(path)


def _is_zarr(folder: str) -> bool:
    return any(os.path.isfile(os.path.join(folder, marker)) for marker in _ZARR_MARKERS)


def _expand_argument(argument: str, names_in: _ListFolder) -> tuple[list[str], str]:
    """The paths that one argument names, and the folder above their classes and splits."""
    path = os.path.expanduser(argument)
    if argument and os.path.lexists(path):
        path = os.path.realpath(path) if os.path.isdir(path) else listed_path(absolute_path(path), names_in)
        return [path], path if os.path.isdir(path) and not _is_zarr(path) else os.path.dirname(path)
    wildcard = WILDCARD.search(path)
    matches = glob.glob(path, recursive=True) if wildcard else []
    if not wildcard or all(is_clutter(os.path.basename(match)) for match in matches):
        problem = "No file matches the pattern" if wildcard else "There is no file or folder"
        raise PathNotFoundError(f"{problem} {argument!r} (looking from {os.getcwd()}).")
    if not WILDCARD.search(os.path.basename(path)):
        matches = [listed_path(match, names_in) for match in matches]
    base = os.path.realpath(os.path.dirname(path[: wildcard.start()]))
    return sorted(map(absolute_path, matches), key=lambda match: [*map(natural_key, match.split(os.sep))]), base


def _sort_series(named: list[_NamedPath]) -> list[_NamedPath]:
    """Keep the user's order, but sort each numbered series, since a shell puts batch_10 before batch_2."""
    first_seen: dict[str, int] = {}
    previous, run, runs = None, 0, []
    for entry in named:
        series = without_digits(entry.path)
        run += series != previous
        previous = series
        runs.append(first_seen.setdefault(entry.path, run))
    order = sorted(range(len(named)), key=lambda i: (runs[i], natural_key(named[i].path)))
    unique = {named[i].path: named[i] for i in order}

    # Label files go last, when it is known whether their images used them.
    def holds_labels(entry: _NamedPath) -> bool:
        folder, name = os.path.split(entry.path)
        return name in CIFAR_META or any(os.path.join(folder, other) in unique for other in image_files_for(name))

    return sorted(unique.values(), key=holds_labels)


def escape_path(path: str) -> str:
    """Escape whatever is not valid Unicode, which file names may hold and Arrow strings may not."""
    return path if path.isascii() else path.encode("utf-8", "backslashreplace").decode()


def file_source(path: str, name: str, folders: tuple[str, ...]) -> Source:
    try:
        status = os.stat(path)
    except OSError:  # The error is reported, or skipped, when the file is opened.
        return Source(path=path, name=name, folders=folders, size=-1, mtime_ns=0)
    size = status.st_size if stat.S_ISREG(status.st_mode) else -1
    return Source(path=path, name=name, folders=folders, size=size, mtime_ns=status.st_mtime_ns)


class _Walk:
    def __init__(
        self,
        root: str,
        named: list[_NamedPath],
        excluded: set[str],
        on_unclaimed: OnUnclaimed | None,
        is_known: Callable[[str], bool] | None,
    ) -> None:
        self._excluded, self._on_unclaimed, self._is_known = excluded, on_unclaimed, is_known
        self._entered_as: dict[str, str] = {}  # This maps a folder to the link through which it was entered.
        self._named_paths = {entry.path for entry in named if not entry.is_ignored}
        self._root = os.path.join(root, "") if root else ""
        self._named = named
        self._visited = set(excluded)  # To bound memory, this holds only folders and the files that were named.
        self._has_several_bases = len({entry.base for entry in named}) > 1

    def sources(self) -> Iterator[Source]:
        for path, base, is_ignored in self._named:
            below = os.path.relpath(path, base).split(os.sep) if _is_within(os.path.dirname(path), base) else []
            # If several folders were named, such as cats/ and dogs/, their own names may be classes too.
            own = (os.path.basename(base),) if self._has_several_bases and base != self._root.rstrip(os.sep) else ()
            if is_ignored:
                self._report_unclaimed(path)
            elif os.path.isdir(path) and self._should_enter(path):
                yield from self._folder(path, (*own, *below))
            elif os.path.isdir(path):
                self._report_unclaimed(path)
            elif path not in self._visited and os.path.dirname(path) not in self._visited:
                self._visited.add(path)
                yield file_source(path, self._name(path), (*own, *below[:-1]))

    def _name(self, path: str) -> str:
        name = escape_path(path.removeprefix(self._root))
        return name if os.sep == "/" else name.replace(os.sep, "/")

    def _folder(self, path: str, folders: tuple[str, ...]) -> Iterator[Source]:
        real = os.path.realpath(path)
        self._visited.add(real)
        if os.path.islink(path):
            self._entered_as[real] = path
        try:
            with os.scandir(path) as listing:
                is_folder = {entry.name: entry.is_dir() for entry in listing}
        except OSError:
            yield Source(path=path, name=self._name(path), folders=folders, size=-1, mtime_ns=0)
            return
        if not _ZARR_MARKERS.isdisjoint(is_folder):
            files = [os.stat(os.path.join(top, name)) for top, _, names in os.walk(path) for name in names]
            size, changed = sum(file.st_size for file in files), max(file.st_mtime_ns for file in files)
            yield Source(
                path=path, name=self._name(path), folders=folders[:-1], size=size, mtime_ns=changed, is_folder=True
            )
            return
        if not is_folder and self._on_unclaimed:
            self._on_unclaimed(self._name(path), Findings(excepted={"empty folders"}))
        prefix = os.path.join(path, "")
        name_prefix = self._name(prefix)
        names = sorted(is_folder, key=natural_key)
        names.sort(key=lambda name: name in CIFAR_META and not is_folder[name])  # Class names follow their images.
        for name in names:
            inner = prefix + name
            if is_folder[name] and not is_clutter(name) and self._should_enter(inner):
                yield from self._folder(inner, (*folders, escape_path(name)))
            elif not is_folder[name] and not is_clutter(name) and inner not in self._visited:
                yield file_source(inner, name_prefix + escape_path(name), folders)
            else:
                self._report_unclaimed(inner)

    def _should_enter(self, folder: str) -> bool:
        """Each folder is entered once, and under its own name rather than a link's if the walk reaches both."""
        real = os.path.realpath(folder)
        if real in self._visited:
            return False
        if real == folder or not _is_link(folder) or not self._is_reached(real):
            return True
        # Release 0.1 followed whichever came first, and a class must keep the name that the store has for it.
        return self._is_known is not None and self._is_known(self._name(folder))

    def _is_reached(self, folder: str) -> bool:
        """Whether the walk comes to this folder without following a link."""
        while folder not in self._named_paths:
            folder, name = os.path.split(folder)
            if not name or is_clutter(name) or _is_zarr(folder):
                return False
        return True

    def _report_unclaimed(self, path: str) -> None:
        """Account for something that is no source, unless it is the store, the labels, or taken under its own name."""
        if self._on_unclaimed is None or path in self._excluded or os.path.realpath(path) in self._excluded:
            return
        findings = Findings()
        if path in self._entered_as:
            findings.warn(f"its files were taken through the link {self._name(self._entered_as[path])}, by that name")
        elif path in self._visited and not _is_link(path):
            return
        elif is_clutter(os.path.basename(path)):
            if os.path.isdir(path) and any(named.startswith(path + os.sep) for named in self._named_paths):
                return  # A pattern reaches into this folder, so it is not ignored.
            ignored = IgnoredFiles(findings)
            ignored.add_path(path)
            ignored.report()
        elif os.path.isdir(path) and _is_link(path):
            target = self._name(os.path.realpath(path)) or "."
            findings.leave_out(f"a link to the folder {target}, whose files are taken only once")
        self._on_unclaimed(self._name(path), findings)
