"""Accounts for everything in a source: each part counts as not taken until something claims it.

Whoever opens a folder, a file or a value lists all its parts in an inventory, before it looks at any. The code that
takes a part claims it, and the rest goes into the report. So a reader that overlooks something cannot hide it.
"""

import re
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from typing import BinaryIO, Self

from imagestore._migrate.common.types import Findings

# A store never keeps these. They do not spoil the verdict, which names those that were met.
EXIF = "EXIF tags"
PHOTO_TAGS = "XMP and IPTC tags"
COMMENTS = "comments in image files"
COLOUR_PROFILES = "colour profiles"
TIME_ZONES = "time zones, as such times are stored in UTC"
SERIES_INDEX = "the row numbers of a pandas Series"
PALETTES = "palette colours"  # This applies where the indices are kept.
PRINT_SIZES = "print resolutions"
FRAME_DURATIONS = "frame durations"
SYSTEM_FILES = "system file "  # The file's name follows.

_MAX_NAMES_SHOWN = 8
_BLOCK_BYTES = 1 << 20
_MAX_SLACK_BYTES = 24  # Writers leave stray bytes between the parts of a file. No image file fits in so few.
_PADDING = re.compile(rb"[\0\xff\s\x1a]*")


class Inventory:
    """Named parts of one kind, such as members, pages, keys or tags.

    On leaving the block, those that were not claimed are reported as `kind (name, name, ...)`.

    Example:
        with Inventory(findings, "TIFF tags", names) as tags:
            tags.claim("ImageWidth", "ImageLength")
            tags.excuse(COLOUR_PROFILES, "InterColorProfile")
    """

    def __init__(self, findings: Findings, kind: str, parts: Iterable[Hashable]) -> None:
        self._findings, self._kind = findings, kind
        self.unclaimed = dict.fromkeys(parts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self.unclaimed and error_type is None:
            self._findings.leave_out(f"{self._kind} ({list_names(self.unclaimed, len(self.unclaimed))})")

    def claim(self, *parts: Hashable) -> None:
        """Say that these parts reach the store, or only serve to read those that do. Unlisted ones are passed over."""
        for part in parts:
            self.unclaimed.pop(part, None)

    def excuse(self, exception: str, *parts: Hashable) -> None:
        """Put these parts under one of the exceptions that the verdict names, such as `EXIF`."""
        if any(part in self.unclaimed for part in parts):
            self._findings.excepted.add(exception)
            self.claim(*parts)


class ByteInventory:
    """The bytes of a stream. On leaving the block, any that were not claimed are reported, unless they are padding.

    `content` is what the claimed bytes hold, as in "bytes that follow the image".
    """

    def __init__(self, findings: Findings, stream: BinaryIO, content: str = "data") -> None:
        self._findings, self._stream, self.content = findings, stream, content
        self._claimed: list[tuple[int, int]] = []
        self._is_all_claimed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None or self._is_all_claimed:
            return
        for start, stop in self._gaps():
            if not self._is_padding(start, stop):
                where = "follow" if stop is None else "lie before or between the parts of"
                self._findings.leave_out(f"bytes that {where} the {self.content}")

    def claim(self, start: int, stop: int) -> None:
        if self._claimed and self._claimed[-1][0] <= start <= self._claimed[-1][1]:
            start, earlier_stop = self._claimed.pop()
            stop = max(stop, earlier_stop)
        self._claimed.append((start, stop))

    def claim_all(self) -> None:
        """Claim every byte. This is for a reader that goes to the stream's end, and refuses what it cannot read."""
        self._is_all_claimed = True

    def _gaps(self) -> Iterator[tuple[int, int | None]]:
        """The unclaimed ranges. The last has no stop, since finding a compressed stream's size means reading it."""
        position = 0
        for start, stop in sorted(self._claimed):
            if start > position + _MAX_SLACK_BYTES:
                yield position, start
            position = max(position, stop)
        yield position, None

    def _is_padding(self, start: int, stop: int | None) -> bool:
        self._stream.seek(start)
        while block := self._stream.read(_BLOCK_BYTES if stop is None else min(_BLOCK_BYTES, stop - start)):
            if not _PADDING.fullmatch(block):
                return False
            start += len(block)
        return True


def list_names(names: Iterable[object], count: int) -> str:
    """The first few of `count` names, as in "a, b and 7 more"."""
    shown = ", ".join(str(name)[:80] for name in islice(names, _MAX_NAMES_SHOWN))
    return f"{shown} and {count - _MAX_NAMES_SHOWN:,} more" if count > _MAX_NAMES_SHOWN else shown
