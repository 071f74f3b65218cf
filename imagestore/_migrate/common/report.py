"""The summary of a migration. Above all, it says whether everything in the sources was taken."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from imagestore._base.text import format_bytes, format_count
from imagestore._migrate.common.inventory import SYSTEM_FILES, list_names
from imagestore._migrate.common.types import Findings

_MAX_MESSAGES = 20


@dataclass
class GroupedMessages:
    """Messages about sources, grouped so that the same message from a million files takes one line."""

    # A message maps to its first source and a count.
    sources: dict[str, tuple[str, int]] = field(default_factory=dict)
    not_shown: int = 0

    def __bool__(self) -> bool:
        return bool(self.sources)

    def add(self, source: str, messages: Iterable[str], times: int = 1) -> None:
        for message in messages:
            if message in self.sources or len(self.sources) < _MAX_MESSAGES:
                first, count = self.sources.get(message, (source, 0))
                self.sources[message] = first, count + times
            else:
                self.not_shown += times

    def lines(self) -> list[str]:
        lines = [
            f"{first}{f' and {count - 1:,} more' if count > 1 else ''}: {message}"
            for message, (first, count) in self.sources.items()
        ]
        return [*lines, f"... and {self.not_shown:,} more like these"] if self.not_shown else lines


def section(title: str, lines: list[str]) -> list[str]:
    """An indented list under a title. Control characters from files are escaped, to protect the terminal."""
    return [f"{title}:", *(f"  {_escape(line)}" for line in lines)] if lines else []


def exceptions_clause(excepted: set[str]) -> str:
    """The end of a verdict, such as ", except EXIF tags; system files (.DS_Store)"."""
    litter = sorted(name.removeprefix(SYSTEM_FILES) for name in excepted if name.startswith(SYSTEM_FILES))
    names = sorted((name for name in excepted if not name.startswith(SYSTEM_FILES)), key=str.lower)
    if litter:
        names.append(f"system files ({list_names(litter, len(litter))})")
    return _escape(f", except {'; '.join(names)}") if names else ""


def _escape(line: str) -> str:
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


@dataclass
class Report:
    store: str
    is_dry_run: bool = False
    is_from_files: bool = True  # Only files can be compared with the store afterwards.
    images: int = 0
    sources: int = 0
    earlier: int = 0  # This counts the sources that an earlier run finished.
    unaccounted: int = 0  # Release 0.1 finished this many of those, and did not record all that it left out.
    total: int = 0  # This counts all the images in the store.
    shape_and_dtype: str = ""
    columns: list[str] = field(default_factory=list)
    image_bytes: int = 0  # This and the next two are estimates of what the run adds to the disk.
    column_bytes: int = 0
    bytes_as_files: int = 0  # The images would take this with --compression original. It is 0 if that cannot work.
    is_compressed: bool = False
    keeps_files: bool = False
    notes: GroupedMessages = field(default_factory=GroupedMessages)
    warnings: GroupedMessages = field(default_factory=GroupedMessages)
    left_out: GroupedMessages = field(default_factory=GroupedMessages)
    excepted: set[str] = field(default_factory=set)
    skipped: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        """Whether everything is known to have been taken."""
        return not (self._has_omissions or self.unaccounted)

    @property
    def _has_omissions(self) -> bool:
        return bool(self.left_out or self.skipped or self.changed)

    def add_findings(self, name: str, findings: Findings, times: int = 1) -> None:
        """Add what was found in the source, link or folder of this name, apart from its skipped parts."""
        self.notes.add(name, findings.notes, times)
        self.warnings.add(name, findings.warnings, times)
        self.left_out.add(name, findings.left_out, times)
        self.excepted |= findings.excepted

    def omissions(self) -> list[str]:
        be, not_be = ("would be", "would not be") if self.is_dry_run else ("were", "were not")
        return [
            *section(f"These files or parts {be} skipped", self.skipped),
            *section(
                "These files have changed since they were migrated, and the store keeps what they held then "
                "(give one a new name to add it)",
                self.changed,
            ),
            *section(f"These contents {not_be} taken", self.left_out.lines()),
        ]

    def _compression_lines(self) -> list[str]:
        if self.keeps_files:
            return [
                f"Each image's file {'would be' if self.is_dry_run else 'is'} kept byte for byte, with any EXIF tags, "
                "colour profile and trailing bytes."
            ]
        if self.is_compressed or not self.bytes_as_files or self.image_bytes <= 2 * self.bytes_as_files:
            return []
        return [
            f"As raw pixels, the images take about {format_bytes(self.image_bytes)}. A new store with --compression "
            f"original would keep their files in about {format_bytes(self.bytes_as_files)}, and save "
            f"{format_bytes(self.image_bytes - self.bytes_as_files)}. It is slower to read."
        ]

    def __str__(self) -> str:
        verb = "Would migrate" if self.is_dry_run else "Migrated"
        lines = [
            f"{verb} {format_count(self.images, 'image')} from {format_count(self.sources, 'source')} "
            f"into {self.store}."
        ]
        if self.earlier:
            lines.append(f"Already in the store: {format_count(self.earlier, 'source')}.")
        if self.shape_and_dtype:
            holds = "would hold" if self.is_dry_run else "holds"
            lines.append(f"The store {holds} {format_count(self.total, 'image')}: {self.shape_and_dtype}.")
            lines += section("Columns", [", ".join(self.columns)])
        if self.is_dry_run:
            size = format_bytes(self.image_bytes + self.column_bytes)
            lines.append(f"Size on disk: about {size}{' before compression' * self.is_compressed}.")
        lines += self._compression_lines()
        lines += section("How the sources were read", self.notes.lines())
        lines += section("Check these assumptions", self.warnings.lines())
        lines += self.omissions()
        store = f'"{self.store}"' if " " in self.store else self.store  # Every shell reads these quotes.
        verify_command = f"  imagestore verify {store} --strict --against SOURCE..."
        if self._has_omissions:
            lines.append(
                f"NOT everything {'would be' if self.is_dry_run else 'was'} taken: keep the files named above."
            )
        if self.unaccounted:
            lines.append(
                f"Release 0.1 migrated {format_count(self.unaccounted, 'source')} here, and could overlook parts of a "
                "file. To find out whether it took everything:"
            )
            lines.append(verify_command)
        if self.is_complete and not self.is_dry_run:
            lines.append(f"Everything was taken{exceptions_clause(self.excepted)}.")
            if self.is_from_files:
                unit = "byte" if self.keeps_files else "pixel"
                lines += [f"Before you delete the sources, compare every {unit}:", verify_command]
        return "\n".join([*lines, "Nothing was written."] if self.is_dry_run else lines)
