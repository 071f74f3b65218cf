"""What a container's reader is given, and what it gives back."""

import io
import os
import posixpath
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from imagestore._migrate.common.limits import expanded_limit
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import Findings
from imagestore._migrate.decode.containers.archives import Archive

_DEFAULTS = Options()


class ImageStream(NamedTuple):
    """An encoded image, not yet decoded."""

    stream: BinaryIO


@dataclass(slots=True)
class StreamContext:
    """Where a stream lies, what its reader may do, and where the reader reports its findings."""

    findings: Findings
    trust: bool = False
    folder: str = ""
    name: str = ""  # This is the stream's own file name.
    limit: int | None = None  # The stream may expand to this many bytes.
    archive: Archive | None = None  # `folder` is inside this archive, or on disk if this is None.
    member: str = ""  # This is the stream's path inside archives.
    depth: int = 0
    options: Options = _DEFAULTS
    labels: dict[str, object] = field(default_factory=dict)  # The members next to an image give these.
    field_values: dict[str, bytes | None] = field(default_factory=dict)  # The members that --field names give these.

    def has_sibling(self, name: str) -> bool:
        if self.archive:
            return self.archive.has(posixpath.join(self.folder, name))
        return os.path.isfile(os.path.join(self.folder, name))

    def open_sibling(self, name: str) -> tuple[BinaryIO, "StreamContext"]:
        """The content of a file beside this one, and a context of its own to read it with."""
        if self.archive:
            data = self.archive.read(posixpath.join(self.folder, name))
        else:
            data = Path(self.folder, name).read_bytes()
        limit = None if self.trust else expanded_limit(len(data))
        return io.BytesIO(data), StreamContext(Findings(), trust=self.trust, limit=limit)


class Document(NamedTuple):
    """One value from a container. It is usable until the next document is read.

    For a member of an archive that cannot be read, the value is the error.
    """

    value: object
    context: StreamContext
