"""The result of `verify --against`, and its verdict."""

from dataclasses import dataclass, field

from imagestore._base.text import format_count
from imagestore._format.compression import ORIGINAL, is_lossy
from imagestore._migrate.common.inventory import list_names
from imagestore._migrate.common.report import GroupedMessages, exceptions_clause, section
from imagestore._migrate.common.types import Findings


@dataclass
class Comparison:
    """Each list of differences has one line for each source, which starts with its path."""

    compression: str | None = None
    images: int = 0  # This counts the images that are equal.
    sources: int = 0  # This counts the sources whose images are all equal.
    mismatching: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # These are gone from a folder that was given.
    never_migrated: list[str] = field(default_factory=list)  # This includes those migrated in part.
    left_out: GroupedMessages = field(default_factory=GroupedMessages)
    excepted: set[str] = field(default_factory=set)
    others: int = 0  # This counts the store's sources that were not asked about.
    label_files: list[str] = field(default_factory=list)  # These were compared.
    other_label_files: list[str] = field(default_factory=list)  # These are gone, or are for other sources.
    has_unlisted_fields: bool = False  # Some companions lie outside the sources, so their folders were not listed.

    @property
    def ok(self) -> bool:
        """Whether images were compared, and the store has all those that the sources give."""
        return self.images > 0 and not self._has_differences

    @property
    def is_complete(self) -> bool:
        """Whether the store matches the sources, and nothing in them was left behind."""
        return self.ok and not self.left_out

    @property
    def _has_differences(self) -> bool:
        return bool(self.mismatching or self.missing or self.never_migrated)

    @property
    def _heading(self) -> str:
        if is_lossy(self.compression):
            return f"Equal once encoded with the lossy {self.compression}"
        return "Equal in every byte" if self.compression == ORIGINAL else "Equal in every pixel"

    def add_findings(self, name: str, findings: Findings) -> None:
        self.left_out.add(name, dict.fromkeys(findings.left_out))
        self.excepted |= findings.excepted

    def __str__(self) -> str:
        lines = [f"{self._heading}: {format_count(self.images, 'image')} from {format_count(self.sources, 'source')}."]
        if self.label_files:
            lines.append(f"Labels were compared with {list_names(self.label_files, len(self.label_files))}.")
        if others := self.other_label_files:
            lines.append(f"Not compared: the labels in {list_names(others, len(others))}.")
        if self.has_unlisted_fields:
            lines.append(
                "The fields' files were compared, but their folders were not named, so other files there may have "
                "been overlooked. Name those folders too before you delete them."
            )
        if self.others:
            lines.append(f"Not compared: {format_count(self.others, 'other source')} of this store.")
        lines += section("These sources differ from the store", self.mismatching)
        lines += section("These sources were migrated and are now missing", self.missing)
        lines += section("These sources were never migrated, or only in part", self.never_migrated)
        lines += section("These contents are not in the store", self.left_out.lines())
        if self._has_differences:
            lines.append("The store does NOT match the sources. Keep them.")
        elif not self.images:
            lines.append("NOTHING was compared, since these sources hold no images. Name those that were migrated.")
        elif self.left_out:
            lines.append("The store holds the images of these sources, but not all that is in them.")
        else:
            lines.append("The store holds every image of these sources.")
            lines.append(f"Everything was taken{exceptions_clause(self.excepted)}.")
        return "\n".join(lines)
