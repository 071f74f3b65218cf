"""WebDataset's samples: neighbours in an archive that differ only in their ending, as 7.cls and 7.jpg do."""

import io
import posixpath
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, BinaryIO

from imagestore._migrate.pictures import image_format

Member = tuple[str, BinaryIO | str]

_COLUMNS = {".cls": "label", ".txt": "txt", ".json": "json"}


def joined_samples(members: Iterator[Member]) -> Iterator[tuple[str, BinaryIO | str | dict[str, object]]]:
    """The same members, but an image and its labels are one record, under the image's name."""
    for stem, group in groupby(members, _stem):
        if stem is None:
            yield from group
        else:
            files = list(group)
            yield from [sample] if len(files) > 1 and (sample := _sample(files)) else files


def _stem(member: Member) -> str | None:
    """None for what must not be held: looking past a large member would rewind a compressed archive."""
    name, content = member
    stem, ending = posixpath.splitext(name)
    return stem if ending[1:].isalpha() and isinstance(content, io.BytesIO) else None


def _sample(files: list[Any]) -> tuple[str, dict[str, object]] | None:
    image_name, record = "", dict[str, object]()
    for name, content in files:
        data, column = content.getvalue(), _COLUMNS.get(posixpath.splitext(name)[1], "image")
        if column in record or (column == "image") != bool(image_format(data[:32])):
            return None
        if column == "image":
            image_name, record[column] = name, data
        else:
            record[column] = _label(data) if column == "label" else data
    return (image_name, record) if image_name else None


def _label(data: bytes) -> int | bytes:
    return int(data) if re.fullmatch(rb"\s*-?\d{1,18}\s*", data) else data.strip()
