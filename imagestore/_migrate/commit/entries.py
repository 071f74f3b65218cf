"""Makes the rows of the store's table of sources, which say how far each source has come and what it left behind."""

import os

from imagestore._migrate.common.types import Findings, Source
from imagestore._migrate.find.companion_records import are_untouched, record_companions
from imagestore._migrate.find.source_table import SourceEntry
from imagestore._migrate.find.sources import escape_path


def source_entry(source: Source, options_json: str, *, checksum: int, images: int, is_done: bool) -> SourceEntry:
    return SourceEntry(
        name=source.name,
        path=escape_path(source.path),
        size=source.size,
        mtime_ns=source.mtime_ns,
        checksum=checksum,
        images=images,
        is_done=is_done,
        options=options_json,
    )


def with_findings(entry: SourceEntry, findings: Findings) -> SourceEntry:
    """The entry with what later runs must report again, since they do not decode a finished source."""
    return entry._replace(
        left_out=_join_lines(findings.left_out),
        excepted=_join_lines(sorted(findings.excepted)) if entry.is_done else None,
        skipped=_join_lines(findings.skipped),
        labels_from=_join_lines(findings.labels_from),
        companions=findings.companions,
    )


def _join_lines(messages: list[str]) -> str:
    """One line for each message."""
    return escape_path("\n".join(" ".join(message.splitlines()) for message in messages))


def refresh_entry(entry: SourceEntry, source: Source) -> SourceEntry:
    """The entry of an unchanged source, with the paths and times of its files if they were moved or touched.

    The next run then need not read the files to recognise them.
    """
    path = escape_path(source.path)
    was_touched = path == entry.path and source.mtime_ns != entry.mtime_ns
    was_moved = path != entry.path and not os.path.lexists(entry.path)
    if was_touched or was_moved:
        entry = entry._replace(path=path, mtime_ns=source.mtime_ns)
    if source.companions and entry.path == path and not are_untouched(source, entry.companions):
        entry = entry._replace(companions=record_companions(source))
    return entry
